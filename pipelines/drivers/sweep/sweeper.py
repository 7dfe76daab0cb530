"""A sweep that one of Hydra's sweeper plugins drives, such as Optuna's. Each job returns its `optimized_metric`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig

from components.report.jobs import find_jobs, flatten
from components.report.sweep_summary import SweepSummary
from components.system.errors import RequestError
from components.tracking.progress import open_progress
from pipelines.config.composer import Composer, hydra_settings, request_list
from pipelines.config.hints import nearest
from pipelines.config.hydra_internals import CONFIG_NAME, application
from pipelines.config.hydra_keys import SweepPlace
from pipelines.config.job_list import SWEEP_MACHINERY, ListedJob, for_a_sweeper, sample_job
from pipelines.config.overrides import key_of, to_override, without
from pipelines.config.settings import Origin
from pipelines.drivers.sweep.defaults import with_sweep_defaults
from pipelines.drivers.sweep.driver import conclude_sweep, kept_current, run_alone, sweep_folder
from pipelines.drivers.sweep.jobs import check_job, compose_job, require_same_files, swept_values
from pipelines.drivers.sweep.launchers import let_other_processes_find_the_code
from pipelines.runs.folder import RunFolder
from pipelines.runs.record import Record
from pipelines.session import Session

_HOW_TO_RESUME = "A sweeper chooses the same jobs again only if it had a seed, such as hydra.sweeper.sampler.seed=1."


class _JobFailed(Exception):
    """Tells the sweeper that a job gave no value. The job's own record says why."""


def names_a_sweeper(composer: Composer, overrides: Sequence[str]) -> bool:
    return not hydra_settings(composer, overrides)["sweeper"]["_target_"].endswith(".BasicSweeper")


def run_sweeper(
    session: Session, composer: Composer, overrides: Sequence[str], starting: Callable[[Path], None]
) -> Record:
    if request_list(composer, overrides):
        raise RequestError("A sweeper judges each job by one clip, so it takes no request list. Leave requests out.")
    try:
        # The config may refer to a swept key, so it cannot be resolved from the fixed ones alone.
        settings = composer.settings(sample_job(composer, overrides), SweepPlace())
        overrides = for_a_sweeper(composer, overrides)
        fixed = [override for override in overrides if not composer.parse(override).is_sweep_override()]
    except HydraException as error:
        raise composer.explain(error, overrides) from error
    fixed = [override for override in fixed if not key_of(override).startswith(SWEEP_MACHINERY)]
    if not settings.run.optimized_metric or settings.run.dry_run:
        raise RequestError(
            "A sweeper needs jobs that run, and the value to optimize. Leave dry_run out, and give a dotted name of "
            "result.json, such as optimized_metric=seconds.request."
        )
    folder = sweep_folder(settings)
    summary = SweepSummary(folder.path)
    summary.check(planned={})
    shared = replace(settings.origin, overrides=tuple(fixed))
    trials = _Trials(shared, folder.path, _InThisProcess(session, composer, summary))
    # A sweeper spells its fixed values anew, which would change text, so it never sees those that hold any.
    for_sweeper = [override for override in overrides if override not in fixed or "${text:" not in override]
    for_sweeper = without(["hydra.sweep.dir", "hydra.sweep.subdir"], for_sweeper)
    for_sweeper += [to_override("hydra.sweep.dir", folder.path), "hydra.sweep.subdir=."]
    let_other_processes_find_the_code()
    with folder.claim():
        starting(folder.path)
        has_given_up = False
        try:
            with kept_current(summary):
                application(composer.folders.loader).multirun(CONFIG_NAME, trials, for_sweeper, False)
        except _JobFailed:
            has_given_up = True
        except HydraException as error:
            raise composer.explain(error, overrides) from error
        finally:
            session.unload()
        jobs = trials.local.folders or [RunFolder(path) for path in find_jobs(folder.path)]
        record = conclude_sweep(settings, jobs, trials.local.summary)
    if has_given_up and record["error"]:
        record["error"]["message"] += " The sweeper stopped there."
    return record


@dataclass
class _InThisProcess:
    session: Session
    composer: Composer
    summary: SweepSummary
    folders: list[RunFolder] = field(default_factory=list)
    contents: set[tuple[str, str]] = field(default_factory=set)  # the local files that the jobs used, with digests


@dataclass
class _Trials:
    """The function that Hydra's launcher calls for each job."""

    origin: Origin  # of the settings that all jobs share
    folder: Path
    local: _InThisProcess

    def __call__(self, config: DictConfig) -> float | list[float]:
        hydra, local = HydraConfig.get(), self.local
        chosen = without(map(key_of, self.origin.overrides), hydra.overrides.task)
        [listed] = with_sweep_defaults([ListedJob([*self.origin.overrides, *chosen])], local.composer, compares=True)
        job = compose_job(listed, local.composer, SweepPlace(self.folder, hydra.job.num))
        if job.folder in local.folders:
            raise RequestError(f"hydra.sweep.subdir gives {job.name} twice. Add ${{hydra.job.num}} to it.")
        local.folders.append(job.folder)
        with open_progress(job.settings.run.progress) as progress:
            progress.note(f"Job {job.name}: {' '.join(chosen)}")
            try:
                check_job(job, local.session, local.composer, progress)
            except RequestError as error:
                if job.folder.holds_work():
                    raise RequestError(f"{error} {_HOW_TO_RESUME}") from error
                raise
        require_same_files(local.contents, job.settings)
        run_alone(job.settings, swept_values(chosen), local.session)
        local.summary.refresh()
        result = job.folder.result()
        if result.get("status") != "ok":
            raise _JobFailed(job.name)
        local.contents |= result.get("contents", {}).items()
        names = job.settings.run.optimized_metric or ()
        return _metric(result, names) if isinstance(names, str) else [_metric(result, name) for name in names]

    def __getstate__(self) -> dict[str, Any]:
        """A launcher may send this to another process, which gets a session of its own."""
        return {"origin": self.origin, "folder": self.folder}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.origin, self.folder = state["origin"], state["folder"]
        composer = Composer(self.origin.config_dir, self.origin.search_path)
        self.local = _InThisProcess(Session(), composer, SweepSummary(self.folder))


def _metric(result: Record, name: str) -> float:
    numbers = {key: value for key, value in flatten(result).items() if isinstance(value, int | float)}
    if name not in numbers or not math.isfinite(numbers[name]):
        raise RequestError(f"optimized_metric={name} is no number in the job's result.json.{nearest(name, numbers)}")
    return float(numbers[name])
