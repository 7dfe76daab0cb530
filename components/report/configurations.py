"""A configuration is the jobs of a sweep that differ only in their request."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import pandas as pd

from components.report.jobs import SPEED, JobRow
from components.report.labels import (
    MEDIA_KEYS,
    by_prominence,
    configures,
    differing,
    made_distinct,
    short_name,
    tell_apart,
    typed_keys,
)
from components.system.errors import RequestError

Request = tuple[str, str]  # The scene, which is the prompt with its pictures and sounds, and the seed.
REQUEST_PARTS = ("prompt", *MEDIA_KEYS, "seed")
TIME = "compared_seconds"  # A request's time, as it counts in a comparison.


class Spread(NamedTuple):
    median: float
    low: float
    high: float


@dataclass(frozen=True, eq=False)
class Configuration:
    label: str
    jobs: Sequence[JobRow]
    times_prompt_encoding: bool = True

    @cached_property
    def finished(self) -> list[JobRow]:
        """Returns the jobs that ended well. Only these are measured, since a failed job is quick and small."""
        return [job for job in self.jobs if job.status == "ok"]

    @property
    def unfinished(self) -> Counter[str]:
        return Counter(job.status for job in self.jobs if job.status != "ok")

    @cached_property
    def requests(self) -> dict[Request, list[JobRow]]:
        requests = defaultdict(list)
        for job in self.finished:
            requests[request_of(job)].append(job)
        return dict(requests)

    @property
    def scene_count(self) -> int:
        return len({scene for scene, _ in self.requests})

    @cached_property
    def repeated_takes(self) -> list[Request]:
        """Returns the requests whose scores all equal those of another seed. Their seed made no difference."""
        scores = self._request_medians.filter(regex=r"^scores\.")
        return list(scores.index[scores.reset_index("scene").duplicated().to_numpy()])

    @cached_property
    def table(self) -> pd.DataFrame:
        """Returns the measurements, with a row for each finished job under its scene and seed."""
        index = pd.MultiIndex.from_tuples(map(request_of, self.finished), names=["scene", "seed"])
        return pd.DataFrame([self._measurements(job) for job in self.finished], index=index, dtype=float)

    def spread(self, key: str) -> Spread | None:
        return self._spreads.get(key)

    def by_request(self, key: str) -> pd.Series:
        """Returns the value of `key` for each request. A request that ran twice counts once, with its median."""
        table = self._request_medians
        return table[key].dropna() if key in table else pd.Series(index=table.index[:0], dtype=float)

    @cached_property
    def _request_medians(self) -> pd.DataFrame:
        return self.table.groupby(["scene", "seed"], sort=False).median()

    @cached_property
    def _spreads(self) -> dict[str, Spread]:
        columns = zip(self.table, self.table.median(), self.table.min(), self.table.max(), strict=True)
        return {key: Spread(*values) for key, *values in columns}

    def _measurements(self, job: JobRow) -> dict[str, float]:
        numbers = job.measurements()
        if SPEED in numbers:
            left_out = 0 if self.times_prompt_encoding else numbers.get("seconds.encode_prompt", 0)
            numbers[TIME] = numbers[SPEED] - left_out
        return numbers


def request_parts(job: JobRow) -> tuple[str, ...]:
    """Returns the values of REQUEST_PARTS. The prompt is taken as it was given, since a setting may add words."""
    media = (job.text(f"settings.{key}") for key in MEDIA_KEYS)
    prompt = job.text("settings.prompt") or job.text("original_prompt") or job.text("prompt")
    return (prompt, *media, job.text("seed") or job.text("settings.seed"))


def request_of(job: JobRow) -> Request:
    *scene, seed = request_parts(job)
    return json.dumps(scene), seed


def paired(first: Configuration, second: Configuration, key: str) -> tuple[pd.Series, pd.Series]:
    """Returns the two configurations' values of `key` on the requests for which both have one."""
    first_values, second_values = first.by_request(key), second.by_request(key)
    shared = first_values.index.intersection(second_values.index, sort=False)
    return first_values.loc[shared], second_values.loc[shared]


def configuration_keys(jobs: Sequence[JobRow]) -> list[str]:
    """Lists the keys that tell the jobs' configurations apart, with the most prominent first."""
    keys = [key for key in differing([job.options for job in jobs]) if configures(key)]
    return by_prominence([key for key in keys if not _differs_only_by_release(key, jobs)], jobs)


def _differs_only_by_release(key: str, jobs: Sequence[JobRow]) -> bool:
    """Says whether some release did not have the key, and the others left it alone, as in a folder of runs."""
    values = defaultdict(set)
    for job in jobs:
        if release := job.text("versions.h3run"):
            values[release].add(job.options.get(key))
    if len(values) < 2 or {None} not in values.values() or len(set.union(*values.values())) > 2:
        return False
    is_steady_in_each = all(len(found) == 1 for found in values.values())
    return is_steady_in_each and short_name(key) not in typed_keys(jobs)


def group_jobs(jobs: Sequence[JobRow], keys: Sequence[str]) -> list[Configuration]:
    """Groups the jobs by their values of `keys`. A job whose settings are not known is in no group."""
    groups = defaultdict(list)
    for job in jobs:
        if job.options or job.status == "ok":
            groups[tuple(job.options.get(key, "") for key in keys)].append(job)
    firsts = [group[0] for group in groups.values()]
    if len(firsts) == 1:
        labels = [firsts[0].text("choices.configuration") or firsts[0].text("choices.experiment") or "all jobs"]
    else:
        labels = made_distinct(tell_apart(firsts, keys, [""] * len(firsts)), firsts)
    # If the cache spared any job the encoding of its prompt, that stage counts for none.
    times_encoding = len(groups) == 1 or not any(job.found_prompt_encoded for job in jobs)
    return [Configuration(label, group, times_encoding) for label, group in zip(labels, groups.values(), strict=True)]


def find_configuration(name: str, configurations: Sequence[Configuration], keys: Sequence[str]) -> Configuration:
    """Returns the configuration with this label, or else the first that has all the settings in `name`."""
    matches = [one for one in configurations if one.label == name]
    matches += [one for one in configurations if all(_has(one.jobs[0], word, keys) for word in name.split())]
    if not matches:
        labels = "; ".join(one.label for one in configurations[:12])
        raise RequestError(f"baseline={name} names none of the configurations. They are: {labels}.")
    return matches[0]


def _has(job: JobRow, setting: str, swept_keys: Sequence[str]) -> bool:
    """Says whether the job has a setting, which is written as `key=value` or as the bare value of a swept key."""
    name, _, value = setting.rpartition("=")
    keys = [key for key in job.options if short_name(key) == name] if name else swept_keys
    return any(_is_same_value(job.options.get(key, "null"), value) for key in keys)


def _is_same_value(recorded: str, typed: str) -> bool:
    try:
        return float(recorded) == float(typed)
    except ValueError:
        return recorded == typed or recorded.endswith(f"/{typed}")
