"""A multirun: every job is checked first, a launcher runs them, and their folders become the summary."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from components.errors import H3Error, RequestError
from components.request import resolve_request
from components.tracking.progress import Progress, open_progress
from pipelines import run_folder
from pipelines.configuration.composer import Composer
from pipelines.configuration.hydra_internals import multirun
from pipelines.configuration.identity import difference, identify
from pipelines.configuration.overrides import ROOT, key_of, readable, to_override
from pipelines.configuration.settings import Settings
from pipelines.drivers.single import run_job
from pipelines.planning.choices import check_backend
from pipelines.record import SCHEMA, Failure, Record
from pipelines.session import Session, wire
from pipelines.stages.tools import summarize_sweep
from pipelines.terminal import print_failure


def run_sweep(
    session: Session, composer: Composer, overrides: Sequence[str], starting: Callable[[Path], None]
) -> Record:
    overrides = composer.for_every_job(overrides)
    jobs = [composer.settings(own) for own in composer.expand(overrides)]
    first = jobs[0].run
    if not all(any("transformer" in stage.declared.files for stage in job.stages) for job in jobs):
        raise RequestError("A sweep takes pipeline=generate or convert. Run the others without -m.")
    folder = run_folder.chosen_folder(first.output_dir)
    if run_folder.holds_work(folder):
        raise RequestError(f"{folder} holds a single run. Choose another output_dir for the sweep.")
    with open_progress(first.progress) as progress:
        for number, settings in enumerate(jobs):
            _check_job(session, settings, folder / str(number), progress)

    with run_folder.claim(folder):
        starting(folder)
        for number in range(len(jobs)):
            (folder / str(number)).mkdir(exist_ok=True)  # a job that dies without a word still gets its row
        own = [override for override in overrides if key_of(override) != "output_dir"]
        _launch(session, composer, [*own, to_override("output_dir", folder)])
        session.unload()
        paths = summarize_sweep(folder, show=first.progress == "bar")
    results = [run_folder.read_result(folder / str(number)) for number in range(len(jobs))]
    lost = sum(result.get("status") not in ("ok", "planned") for result in results)
    error: Failure = {"kind": "sweep", "message": f"{lost} of {len(jobs)} jobs failed or were skipped."}
    outcome: Record = {"status": "failed" if lost else "planned" if first.dry_run else "ok"}
    return {
        "schema": SCHEMA,
        **outcome,
        "output_dir": str(folder),
        **paths,
        "jobs": results,
        "error": error if lost else None,
    }


def _check_job(session: Session, settings: Settings, folder: Path, progress: Progress) -> None:
    """Without the hardware, since the jobs may run on other machines. The job itself records why it is skipped."""
    graph = wire(settings)
    differs: str | bool | None = "it cannot run now"
    try:
        check_backend(settings)
        request = resolve_request(settings.request, settings.model, settings.hardware.default_canvas_limit)
        differs = run_folder.holds_work(folder) and difference(folder, identify(settings, request), settings.config_dir)
        session.plan(settings, request, graph, offline=True)
    except H3Error as error:
        progress.warn(f"Job {folder.name} will be skipped: {error}")
    if run_folder.holds_work(folder) and differs:
        raise RequestError(
            f"{folder} holds a job with other settings: {differs}. Repeat that sweep exactly, or change output_dir."
        )


def _launch(session: Session, composer: Composer, overrides: list[str]) -> None:
    # A launcher's workers are new processes, which must find this code.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    here = not any(key_of(override) == "hydra/launcher" for override in overrides)
    try:
        multirun(
            composer.loader,
            partial(_run_job, session if here else None, composer.expand(overrides), composer.config_dir),
            overrides,
        )
    except Exception as error:
        if not type(error).__module__.startswith("submitit"):
            raise
        message = f"A worker was lost: {readable(str(error)).splitlines()[0]} Run the sweep again to resume it."
        print_failure({"kind": "resource", "message": message})


def _run_job(session: Session | None, jobs: list[list[str]], config_dir: str | None, config: DictConfig) -> None:
    """Never raises for a failed job, which would end the sweep."""
    hydra = HydraConfig.get()
    settings = Composer(config_dir).settings(jobs[int(hydra.job.num)])
    sweep, number = Path(str(settings.run.output_dir)), int(hydra.job.num)
    folder = sweep / str(number)
    with open_progress(settings.run.progress) as progress:
        chosen = " ".join(override[:60] for override in settings.overrides if key_of(override) != "output_dir")
        finished = run_folder.is_finished(folder)
        progress.note(f"Job {number} ({number + 1} of {len(jobs)}){' is already done' if finished else ''}: {chosen}")
        if not finished and (error := run_job(session or Session(), settings, folder, progress, sweep=sweep)["error"]):
            progress.warn(f"Job {number}: {error.get('traceback', '')}{error['message']}")
