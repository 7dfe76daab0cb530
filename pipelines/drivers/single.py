"""This module runs one job, and then scores it, measures its distance from the exact run, and logs it."""

import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from components.scores.scoring import Scores
from components.system.errors import H3Error
from components.system.run_files import VIDEO
from components.tracking.progress import Progress
from pipelines.config.composer import Composer
from pipelines.config.instantiation import instantiate
from pipelines.config.settings import Settings
from pipelines.drivers.exact import ExactRun, measure_distances
from pipelines.runs.folder import RunFolder
from pipelines.runs.record import Record
from pipelines.session import Session


def drive(session: Session, settings: Settings, progress: Progress, cancel: threading.Event | None = None) -> Record:
    """Hands the settings to the pipeline's `driver`, or to `run_job` if it names none."""
    node = settings.resolved["pipeline"].get("driver")
    driver = instantiate(node, "pipeline.driver") if node else run_job
    record: Record = driver(session, settings, settings.folder, progress, cancel)
    return record


def run_job(
    session: Session, settings: Settings, folder: Path, progress: Progress, cancel: threading.Event | None = None
) -> Record:
    """Runs one job, and measures and logs it if it got as far as its stages."""
    record = session.run(settings, folder, progress, cancel)
    job, error = session.job, record["error"]
    if not (job and job.has_started and job.has_saved) or (error and error["kind"] == "cancelled"):
        return record
    exact = None
    if wants_distances(settings) and not error:
        composer = Composer(settings.origin.config_dir, settings.origin.search_path)
        exact = ExactRun.of(settings, composer, folder)
    record = follow_up(session, settings, job.folder, record, exact, folder.name, progress, cancel)
    if cancel is not None and cancel.is_set() and exact and "distances" not in record:
        return record | {"error": {"kind": "cancelled", "message": "Cancelled after the clip, in its exact run."}}
    return record


def follow_up(
    session: Session,
    settings: Settings,
    folder: RunFolder,
    record: Record,
    exact: ExactRun | None,
    group: str,
    progress: Progress,
    cancel: threading.Event | None = None,
) -> Record:
    """Measures and logs a job whose record is saved in its folder. `group` names the runs that belong together."""
    warnings = list(record["warnings"])

    def warn(message: str) -> None:
        warnings.append(message)
        progress.warn(message)

    scores = settings.collaborators["scores"]
    if scores and record["status"] == "ok" and (folder.path / VIDEO).exists():
        progress.stage("score")
        try:
            record = record | measure_scores(scores, folder.path / VIDEO, record, warn)
        except H3Error as error:
            warn(f"The clip was not scored: {error}")
        record = record | {"warnings": list(warnings)}
        folder.save_result(record, warn)
    if exact:
        measured = measure_distances(session, settings, folder, exact, progress, cancel)
        for warning in measured.get("warnings", ()):
            warn(warning)
        record = record | measured | {"warnings": list(warnings)}
        folder.save_result(record, warn)
    settings.logger.log(folder.path, dict(record), group, warn)
    if warnings != record["warnings"]:
        record = record | {"warnings": warnings}
        folder.save_result(record, warn)
    return record


def wants_distances(settings: Settings) -> bool:
    return settings.run.reference and {"denoise", "decode_video"} <= settings.stage_nodes.keys()


def measure_scores(scores: Scores, video: Path, record: Record, warn: Callable[[str], None]) -> Record:
    """Returns the fields of the record that hold the clip's scores. Those that it has from other scorers stay."""
    from components.scores.clip import Clip  # It brings FFmpeg, which help and refusals do without.

    windows = record.get("windows", [])
    has_one_prompt = len({window.get("shot") for window in windows}) < 2
    clip = Clip(video, joins=record.get("cuts", ()))
    if has_one_prompt:
        given = record.get("settings", {}).get("prompt") or record.get("original_prompt")
        clip = replace(clip, prompt=record.get("prompt") or "", given_prompt=str(given or ""))
    values = scores.measure(clip, warn)
    directions = {name: scores.active[name].direction for name in values}
    return {
        "scores": record.get("scores", {}) | values,
        "score_directions": record.get("score_directions", {}) | directions,
    }
