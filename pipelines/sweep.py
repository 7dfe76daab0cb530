"""A multirun: every job is checked first, Hydra's launcher runs them, and their folders become the summary."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from hydra._internal.hydra import Hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from components.errors import H3Error, RequestError
from components.tracking.progress import Progress
from pipelines import run_folder
from pipelines.configuration.composer import CONFIG_NAME, Composer
from pipelines.configuration.overrides import ROOT, key_of, readable, to_override
from pipelines.configuration.saved import fingerprint, saved_fingerprint
from pipelines.configuration.settings import Settings
from pipelines.engine import unload_models
from pipelines.job import Job
from pipelines.log import SCHEMA
from pipelines.planning.choices import check_backend
from pipelines.planning.plan import make_plan
from pipelines.request import resolve_request
from pipelines.stages.tools import summarize_sweep
from pipelines.terminal import open_progress, print_failure


def run_sweep(composer: Composer, overrides: Sequence[str], starting: Callable[[Path], None]) -> dict[str, Any]:
    overrides = composer.for_every_job(overrides)
    jobs = [composer.settings(own) for own in composer.expand(overrides)]
    first = jobs[0].run
    if any(job.task not in ("generate", "convert") for job in jobs):
        raise RequestError("A sweep takes pipeline=generate or convert. Run the others without -m.")
    folder = run_folder.chosen_folder(first.output_dir)
    if run_folder.holds_work(folder):
        raise RequestError(f"{folder} holds a single run. Choose another output_dir for the sweep.")
    with open_progress(first.progress) as progress:
        for number, settings in enumerate(jobs):
            _check_job(settings, folder / str(number), progress)

    with run_folder.claim(folder):
        starting(folder)
        for number in range(len(jobs)):
            (folder / str(number)).mkdir(exist_ok=True)  # a job that dies without a word still gets its row
        own = [override for override in overrides if key_of(override) != "output_dir"]
        _launch(composer, [*own, to_override("output_dir", folder)], len(jobs))
        unload_models()
        paths = summarize_sweep(folder, show=first.progress == "bar")
    results = [run_folder.read_result(folder / str(number)) for number in range(len(jobs))]
    lost = sum(result.get("status") not in ("ok", "planned") for result in results)
    error = {"kind": "sweep", "message": f"{lost} of {len(jobs)} jobs failed or were skipped."} if lost else None
    status = "failed" if lost else "planned" if first.dry_run else "ok"
    return {"schema": SCHEMA, "status": status, "output_dir": str(folder), **paths, "jobs": results, "error": error}


def _check_job(settings: Settings, folder: Path, progress: Progress) -> None:
    """Without the hardware, since the jobs may run on other machines. The job itself records why it is skipped."""
    same = False
    try:
        check_backend(settings)
        request = resolve_request(settings.request, settings.model, settings.hardware.default_canvas_limit)
        same = saved_fingerprint(folder) == fingerprint(settings, request)
        make_plan(settings, request, offline=True)
    except H3Error as error:
        progress.warn(f"Job {folder.name} will be skipped: {error}")
    if run_folder.holds_work(folder) and not same:
        raise RequestError(
            f"{folder} holds a job with other settings. Repeat that sweep exactly, or change output_dir."
        )


def _launch(composer: Composer, overrides: list[str], count: int) -> None:
    # A launcher's workers are new processes, which must find this code.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    task = partial(_run_job, count=count, config_dir=composer.config_dir)
    try:
        Hydra("h3run", composer.loader).multirun(CONFIG_NAME, task, overrides, with_log_configuration=False)
    except Exception as error:
        if not type(error).__module__.startswith("submitit"):
            raise
        message = f"A worker was lost: {readable(str(error)).splitlines()[0]} Run the sweep again to resume it."
        print_failure({"kind": "resource", "message": message})


def _run_job(config: DictConfig, count: int, config_dir: str | None) -> None:
    """Never raises for a failed job, which would end the sweep."""
    hydra = HydraConfig.get()
    settings = Composer(config_dir).typed(config, hydra.runtime.choices, hydra.overrides.task)
    sweep, number = Path(str(settings.run.output_dir)), int(hydra.job.num)
    folder = sweep / str(number)
    with open_progress(settings.run.progress) as progress:
        chosen = " ".join(override[:60] for override in settings.overrides if key_of(override) != "output_dir")
        finished = run_folder.is_finished(folder)
        progress.note(f"Job {number} ({number + 1} of {count}){' is already done' if finished else ''}: {chosen}")
        if finished:
            return
        error = Job(settings, folder, progress, sweep).run()["error"]
        if error:
            progress.warn(f"Job {number}: {error.get('traceback', '')}{error['message']}")
