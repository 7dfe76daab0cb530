"""This module says what differs between the jobs of a sweep, in the fewest words that tell them apart."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

from components.report.jobs import JobRow
from components.request.settings import REMOVED_KEYS, RequestSettings, RunSettings
from components.system.fields import Kind, fields_of_kind

# Jobs that differ only in these two kinds of key are one configuration.
_REQUEST_KEYS = {*fields_of_kind(RequestSettings, Kind.REQUEST), *fields_of_kind(RunSettings, Kind.REQUEST)}
_CIRCUMSTANCES = {"logger", "scores", "prompt_cache", *fields_of_kind(RunSettings, Kind.BOOKKEEPING), *REMOVED_KEYS}
MEDIA_KEYS = [key for key in fields_of_kind(RequestSettings, Kind.FILE) if key != "prompt_file"]

_EXPERIMENT = "choices.experiment"
_GIVEN_NAME = "choices.configuration"  # of clips that were rendered elsewhere
_OUTPUT_DIR = "settings.output_dir"
_MAX_VALUE, _KEPT_START = 40, 14
_FOLDERS = re.compile(r'(^|")[^"\[]*/')


def short_name(key: str) -> str:
    """Returns a key as it is typed on the command line."""
    return key.removeprefix("choices.").removeprefix("settings.")


def configures(key: str) -> bool:
    """Says whether a key belongs to the configuration, and not to the request or the circumstances."""
    root = short_name(key).partition(".")[0]
    return root not in _REQUEST_KEYS and root not in _CIRCUMSTANCES


def differing(tables: Sequence[Mapping[str, object]]) -> list[str]:
    """Lists the keys whose values differ. An empty table is a job that recorded nothing, and is left out."""
    tables = [table for table in tables if table]
    keys = [key for key in dict.fromkeys(chain.from_iterable(tables)) if key != _OUTPUT_DIR]
    return [key for key in keys if (values := [table.get(key) for table in tables]).count(values[0]) < len(values)]


def typed_keys(jobs: Sequence[JobRow]) -> set[str]:
    return {override.lstrip("+~").partition("=")[0] for job in jobs for override in job.texts("overrides")}


def by_prominence(keys: Iterable[str], jobs: Sequence[JobRow]) -> list[str]:
    """Sorts keys: the experiment, then what was typed, then what may only follow from those."""
    typed = typed_keys(jobs)
    return sorted(keys, key=lambda key: (key != _GIVEN_NAME, key != _EXPERIMENT, short_name(key) not in typed))


def label_jobs(jobs: Sequence[JobRow]) -> list[str]:
    """Returns a label for each job. No two are the same."""
    keys = by_prominence(differing([job.options for job in jobs]), jobs)
    overrides = [set(job.texts("overrides")) for job in jobs if job.texts("overrides")]
    shared = set.intersection(*overrides) if overrides else set()
    labels = [
        label or _label_by_overrides(job, shared) or job.text(_EXPERIMENT)
        for job, label in zip(jobs, tell_apart(jobs, keys, [job.text("name") for job in jobs]), strict=True)
    ]
    return made_distinct(labels, jobs)


def tell_apart(jobs: Sequence[JobRow], keys: Sequence[str], names: Sequence[str]) -> list[str]:
    """Labels each job by its name, then by those of `keys` that it takes to tell it from the rest."""
    parts = [[name] if name else [] for name in names]
    namesakes = defaultdict(list)
    for index, job in enumerate(jobs):
        if job.options:
            namesakes[names[index]].append(index)
    look_alikes = list(namesakes.values())
    for key in keys:
        values = [job.options.get(key, "") for job in jobs]
        short = shorten(values)
        splits = [_split(group, values) for group in look_alikes if len(group) > 1]
        for index in (index for split in splits if len(split) > 1 for group in split for index in group):
            parts[index].append(label_part(key, short[values[index]]))
        look_alikes = [group for split in splits for group in split]
    return [" ".join(words) for words in parts]


def made_distinct(labels: Sequence[str], jobs: Sequence[JobRow]) -> list[str]:
    """Adds the job's name to each label that is not the only one of its kind, and uses it for an empty one."""
    counts = Counter(labels)
    distinct = []
    for label, job in zip(labels, jobs, strict=True):
        if not label:
            distinct.append(f"job {job.name}")
        else:
            distinct.append(label if counts[label] == 1 else f"{label} (job {job.name})")
    return distinct


def label_part(key: str, value: str) -> str:
    if short_name(key) == "configuration" and value:
        return value
    return (value or "no experiment") if short_name(key) == "experiment" else f"{short_name(key)}={value or 'null'}"


def shorten(values: Iterable[str]) -> dict[str, str]:
    """Maps each value to a short form, which keeps the place where it departs from the value most like it."""
    forms = {value: " ".join(value.split()) for value in values}
    if all(len(form) <= _MAX_VALUE for form in forms.values()):
        return forms
    file_names = {value: _FOLDERS.sub(r"\1…/", form) if _is_path(form) else form for value, form in forms.items()}
    if len(set(file_names.values())) == len(forms):
        forms = file_names
    ordered = ["", *sorted(set(forms.values())), ""]
    excerpts = {
        form: _excerpt(form, max(_shared_start(form, before), _shared_start(form, after)))
        for before, form, after in zip(ordered, ordered[1:], ordered[2:], strict=False)
    }
    return {value: excerpts[form] for value, form in forms.items()}


def _shared_start(a: str, b: str) -> int:
    return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _is_path(text: str) -> bool:
    return text.startswith(("/", "~/", '["')) or " " not in text


def _excerpt(text: str, departs_at: int) -> str:
    if len(text) <= _MAX_VALUE:
        return text
    if departs_at < _MAX_VALUE - 5:
        return f"{text[:_MAX_VALUE]}…"
    word = max(text.rfind(" ", 0, departs_at) + 1, text.rfind("/", 0, departs_at) + 1, departs_at - _KEPT_START)
    end = word + _MAX_VALUE - _KEPT_START
    return f"{text[:_KEPT_START]}…{text[word:end]}{'…' if end < len(text) else ''}"


def _split(indices: Sequence[int], values: Sequence[str]) -> list[list[int]]:
    groups = defaultdict(list)
    for index in indices:
        groups[values[index]].append(index)
    return list(groups.values())


def _label_by_overrides(job: JobRow, shared: set[str]) -> str:
    """Labels a job that failed before it recorded its settings."""
    pairs = (override.partition("=") for override in job.texts("overrides") if override not in shared)
    return " ".join(label_part(key, shorten([value])[value]) for key, _, value in pairs if key != "output_dir")
