"""This module lists a sweep's jobs: the rows of a request list, times Hydra's product of the swept values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep
from hydra.errors import HydraException

from components.system.errors import RequestError
from components.system.files import user_path
from pipelines.config.composer import Composer, hydra_config, request_list_path
from pipelines.config.hydra_internals import split_sweep
from pipelines.config.hydra_keys import SweepPlace
from pipelines.config.overrides import key_of, protect, superseded, without
from pipelines.config.request_list import read_requests
from pipelines.config.settings import Settings
from pipelines.runs.composing import job_settings

MAX_JOBS = 10_000
SWEEP_MACHINERY = ("hydra/", "hydra.sweeper.", "hydra.launcher.", "hydra.mode")  # Keys that start so concern no job.


@dataclass(frozen=True)
class ListedJob:
    overrides: list[str]
    row: str = ""  # its place in a request list, for messages

    def settings(self, composer: Composer, place: SweepPlace | None = None) -> Settings:
        try:
            return job_settings(composer, self.overrides, place)
        except RequestError as error:
            raise RequestError(f"{self.row}: {error}" if self.row else str(error)) from error


def list_jobs(composer: Composer, overrides: Sequence[str]) -> list[ListedJob]:
    """Returns every job of a sweep, in the order in which they are numbered."""
    overrides = _for_the_jobs(composer, overrides)
    path = request_list_path(composer, overrides)
    rows = read_requests(user_path(path), composer) if path else [("", [])]
    try:
        count = len(rows) * math.prod(_count(composer.parse(override)) for override in overrides)
        if count > MAX_JOBS:
            raise RequestError(f"The sweep has {count:,} jobs, past the limit of {MAX_JOBS:,}. Split it up.")
        product = split_sweep(composer.folders.loader, overrides)
    except (HydraException, RecursionError) as error:
        raise composer.explain(error, overrides) from error
    if not product:
        raise RequestError("The sweep has no jobs: one of its ranges is empty.")

    jobs = []
    for typed in product:
        for row, cells in rows:
            kept = [override for override in typed if not superseded(key_of(override), map(key_of, cells))]
            jobs.append((kept, cells, row))
    optional = _keys_of_only_some(composer, [[*typed, *cells] for typed, cells, _ in jobs])
    return [ListedJob([*_made_optional(optional, typed), *cells], row) for typed, cells, row in jobs]


def sample_job(composer: Composer, overrides: Sequence[str]) -> list[str]:
    """Returns the overrides of one job that a sweeper could choose. Each swept key has its first value."""
    words = []
    for word in _for_the_jobs(composer, overrides):
        override = composer.parse(word)
        if isinstance(values := override.value(), IntervalSweep):
            word = f"{override.get_key_element()}={values.start}"
        elif override.is_sweep_override():
            word = f"{override.get_key_element()}={next(override.sweep_string_iterator(), 'null')}"
        words.append(word)
    return _made_optional(_optional_keys(composer, overrides), words)


def for_a_sweeper(composer: Composer, overrides: Sequence[str]) -> list[str]:
    """Returns the overrides in a form that suits every option which the sweeper may choose."""
    return _made_optional(_optional_keys(composer, overrides), overrides)


def _for_the_jobs(composer: Composer, overrides: Sequence[str]) -> list[str]:
    """Returns the overrides with those of `hydra.sweeper.params`, and without those that only steer the sweep."""
    params = hydra_config(composer, overrides)["sweeper"].get("params") or {}
    from_file = [protect(f"{key}={value}", composer.folders.kind_of, multirun=True) for key, value in params.items()]
    overrides = [*without(map(key_of, overrides), from_file), *overrides]
    return [override for override in overrides if not key_of(override).startswith(SWEEP_MACHINERY)]


def _optional_keys(composer: Composer, overrides: Sequence[str]) -> set[str]:
    choices = [word for word in _for_the_jobs(composer, overrides) if key_of(word) in composer.folders.groups]
    return _keys_of_only_some(composer, split_sweep(composer.folders.loader, choices))


def _made_optional(keys: set[str], overrides: Sequence[str]) -> list[str]:
    """Puts `++` before the keys that only some jobs' options have, as in `adapter=none,lora adapter.path=...`.

    The composer then drops such a key from the other jobs.
    """
    return [f"++{word}" if word.partition("=")[0] in keys else word for word in overrides]


def _keys_of_only_some(composer: Composer, jobs: list[list[str]]) -> set[str]:
    choices = {tuple(word for word in job if key_of(word) in composer.folders.groups) for job in jobs}
    if len(choices) == 1:
        return set()
    keys = [set(composer.keys(chosen)) for chosen in choices]
    return set.union(*keys) - set.intersection(*keys)


def _count(override: Override) -> int:
    """Returns how many values an override sweeps over, without listing those of a huge range."""
    if not override.is_sweep_override():
        return 1
    if override.is_interval_sweep():
        raise RequestError(f"{override.input_line} needs a sweeper that samples, such as hydra/sweeper=optuna.")
    values = override.value()
    if isinstance(values, RangeSweep):
        steps = ((values.stop or 0) - (values.start or 0)) / values.step if values.step else math.inf
        return max(0, math.ceil(min(steps, 1e18))) if steps > MAX_JOBS else len(list(values.range()))
    return len(list(islice(override.sweep_iterator(), MAX_JOBS + 1)))
