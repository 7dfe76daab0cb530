"""One of Hydra's sweeper plugins, such as Optuna's, can drive a sweep. Each job returns its `optimized_metric`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import cast

import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from components.report.jobs import find_jobs, flatten
from components.report.sweep_summary import SweepSummary
from components.system.errors import RequestError
from components.system.files import read_yaml, write_text
from components.tracking.progress import open_progress
from pipelines.config.composer import Composer, hydra_config, request_list_path
from pipelines.config.hints import nearest
from pipelines.config.hydra_internals import CONFIG_NAME, application
from pipelines.config.hydra_keys import SweepPlace
from pipelines.config.job_list import SWEEP_MACHINERY, ListedJob, for_a_sweeper, sample_job
from pipelines.config.overrides import key_of, map_texts, readable, to_override, without
from pipelines.config.settings import Origin
from pipelines.drivers.sweep.defaults import with_sweep_defaults
from pipelines.drivers.sweep.driver import conclude_sweep, kept_current, run_alone, sweep_folder
from pipelines.drivers.sweep.jobs import check_job, compose_job, require_same_files, swept_values
from pipelines.drivers.sweep.launchers import let_other_processes_find_the_code
from pipelines.runs.folder import RunFolder
from pipelines.runs.record import Record
from pipelines.session import Session

_BEST_VALUES = "optimization_results.yaml"  # as Hydra's sweeper plugins name it
_HOW_TO_RESUME = "A sweeper chooses the same jobs again only if it had a seed, such as hydra.sweeper.sampler.seed=1."


class _JobFailed(Exception):
    """Tells the sweeper that a job gave no value. The job's own record says why."""


def names_a_sweeper(composer: Composer, overrides: Sequence[str]) -> bool:
    """Says whether the config names a sweeper plugin, and not Hydra's plain grid."""
    return not hydra_config(composer, overrides)["sweeper"]["_target_"].endswith(".BasicSweeper")


def run_sweeper(
    session: Session, composer: Composer, overrides: Sequence[str], starting: Callable[[Path], None]
) -> Record:
    if request_list_path(composer, overrides):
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
    trials = _Trials(shared, folder.path, session, composer, summary)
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
                _decode_texts_in(folder.path / _BEST_VALUES)
        except _JobFailed:
            has_given_up = True
        except HydraException as error:
            raise composer.explain(error, overrides) from error
        finally:
            session.unload()
        jobs = trials.job_folders or [RunFolder(path) for path in find_jobs(folder.path)]
        record = conclude_sweep(settings, jobs, summary)
    if has_given_up and record["error"]:
        record["error"]["message"] += " The sweeper stopped there."
    return record


@dataclass
class _Trials:
    """Hydra's launcher calls this for each job."""

    origin: Origin  # of the settings that all jobs share
    folder: Path
    session: Session
    composer: Composer
    summary: SweepSummary
    job_folders: list[RunFolder] = field(default_factory=list)
    contents: set[tuple[str, str]] = field(default_factory=set)  # the local files that the jobs used, with digests

    def __call__(self, config: DictConfig) -> float | list[float]:
        hydra = HydraConfig.get()
        # Reading the list item by item would decode the texts in it, which would then be taken for Hydra's grammar.
        given = cast(list[str], OmegaConf.to_container(hydra.overrides.task, resolve=False))
        chosen = without(map(key_of, self.origin.overrides), given)
        [listed] = with_sweep_defaults([ListedJob([*self.origin.overrides, *chosen])], self.composer, compares=True)
        job = compose_job(listed, self.composer, SweepPlace(self.folder, hydra.job.num))
        if job.folder in self.job_folders:
            raise RequestError(f"hydra.sweep.subdir gives {job.name} twice. Add ${{hydra.job.num}} to it.")
        self.job_folders.append(job.folder)
        with open_progress(job.settings.run.progress) as progress:
            progress.note(f"Job {job.name}: {readable(' '.join(chosen))}")
            try:
                check_job(job, self.session, self.composer, progress)
            except RequestError as error:
                if job.folder.holds_work():
                    raise RequestError(f"{error} {_HOW_TO_RESUME}") from error
                raise
        require_same_files(self.contents, job.settings)
        run_alone(job.settings, swept_values(chosen), self.session)
        self.summary.refresh()
        result = job.folder.result()
        if result.get("status") != "ok":
            raise _JobFailed(job.name)
        self.contents |= result.get("contents", {}).items()
        names = job.settings.run.optimized_metric or ()
        return _metric(result, names) if isinstance(names, str) else [_metric(result, name) for name in names]

    def __reduce__(self) -> tuple[object, ...]:
        """Pickles it as a plain function, for a launcher that sends it to another process."""
        return partial, (_trial_in_another_process, self.origin, self.folder)


def _trial_in_another_process(origin: Origin, folder: Path, config: DictConfig) -> float | list[float]:
    # The launcher replaces Hydra's global state after it has unpickled the job, which breaks an earlier composer.
    composer = Composer(origin.config_dir, origin.search_path)
    return _Trials(origin, folder, Session(), composer, SweepSummary(folder))(config)


def _decode_texts_in(path: Path) -> None:
    """Writes the prompts and paths in the sweeper's results as the user typed them. The sweeper got them encoded."""
    if path.is_file() and b"${text:" in path.read_bytes():
        write_text(path, yaml.safe_dump(map_texts(read_yaml(path), readable), sort_keys=False, allow_unicode=True))


def _metric(result: Record, name: str) -> float:
    numbers = {key: value for key, value in flatten(result).items() if isinstance(value, int | float)}
    if name not in numbers or not math.isfinite(numbers[name]):
        raise RequestError(f"optimized_metric={name} is no number in the job's result.json.{nearest(name, numbers)}")
    return float(numbers[name])
