"""What differs between the jobs of a sweep, and which of them no other job beats."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import PurePath

from components.tracking.jobs import JobRow

SPEED = "seconds.request"
DISTANCE = "distances.video_latent"

_EXPERIMENT = "choices.experiment"
_BOOKKEEPING = {"settings.output_dir"}
_MAX_LABEL_VALUE = 40


def keys_in(jobs: Sequence[JobRow], section: str) -> list[str]:
    return list(dict.fromkeys(key for job in jobs for key in job.keys_under(section)))


def differing_keys(jobs: Sequence[JobRow], sections: Iterable[str] = ("choices", "settings")) -> list[str]:
    differing = []
    for section in sections:
        # A job that failed before it recorded a section says nothing about what differs there.
        described = [job for job in jobs if job.keys_under(section)]
        differing += [key for key in keys_in(described, section) if len({job.text(key) for job in described}) > 1]
    return [key for key in differing if key not in _BOOKKEEPING]


def short_name(key: str) -> str:
    """As it is typed on the command line."""
    return key.removeprefix("choices.").removeprefix("settings.")


def label_jobs(jobs: Sequence[JobRow]) -> list[str]:
    """The fewest options that tell each job from the rest; one that follows from an earlier one is left out."""
    typed = {override.lstrip("+~").partition("=")[0] for job in jobs for override in job.texts("overrides")}
    parts: dict[str, tuple[str, ...]] = {job.name: () for job in jobs}
    for key in sorted(differing_keys(jobs), key=lambda key: (key != _EXPERIMENT, short_name(key) not in typed)):
        look_alikes = defaultdict(list)
        for job in jobs:
            if job.keys_under(key.partition(".")[0]):
                look_alikes[parts[job.name]].append(job)
        for group in look_alikes.values():
            if len({job.text(key) for job in group}) > 1:
                for job in group:
                    parts[job.name] += (_label_part(key, job.text(key)),)
    return [" ".join(parts[job.name] or _own_overrides(job, jobs)) or job.text(_EXPERIMENT) for job in jobs]


def comparable_groups(jobs: Sequence[JobRow]) -> dict[str, list[JobRow]]:
    """Finished jobs by the exact run they were measured against. Distances from two such runs do not compare."""
    groups = defaultdict(list)
    for job in jobs:
        is_measured = job.number(SPEED) is not None and job.number(DISTANCE) is not None
        if job.status == "ok" and is_measured and (reference := job.text("distances.reference")):
            groups[reference].append(job)
    return {reference: group for reference, group in groups.items() if len(group) > 1}


def speed_and_distance(job: JobRow) -> tuple[float, float]:
    return job.fields[SPEED], job.fields[DISTANCE]


def pareto_front(jobs: Sequence[JobRow]) -> set[str]:
    """The names of the jobs that no comparable job beats on one count without losing on the other."""
    front: set[str] = set()
    for group in comparable_groups(jobs).values():
        points = {job.name: speed_and_distance(job) for job in group}
        for name, point in points.items():
            if not any(other != point and other[0] <= point[0] and other[1] <= point[1] for other in points.values()):
                front.add(name)
    return front


def _label_part(key: str, value: str) -> str:
    if key == _EXPERIMENT:
        return value or "no experiment"
    value = " ".join(value.split()) or "null"
    if len(value) > _MAX_LABEL_VALUE:
        # Paths differ at their ends, prompts usually at their starts.
        is_path = PurePath(value).is_absolute() or " " not in value
        value = f"…{value[-_MAX_LABEL_VALUE:]}" if is_path else f"{value[:_MAX_LABEL_VALUE]}…"
    return f"{short_name(key)}={value}"


def _own_overrides(job: JobRow, jobs: Sequence[JobRow]) -> list[str]:
    """For a job that failed before it recorded its settings."""
    others = [overrides for other in jobs if (overrides := other.texts("overrides"))]
    own = [override for override in job.texts("overrides") if not all(override in overrides for overrides in others)]
    pairs = (override.partition("=") for override in own)
    return [_label_part(key, value) for key, _, value in pairs if f"settings.{key}" not in _BOOKKEEPING]
