"""One job with all that follows it: its distance from the exact run, and its logger."""

import threading
from pathlib import Path

from components.tracking.progress import Progress
from pipelines import run_folder
from pipelines.configuration.settings import Settings
from pipelines.configuration.typing import import_target
from pipelines.drivers.exact import measure_distances
from pipelines.record import Record
from pipelines.session import Session


def drive(
    session: Session, settings: Settings, folder: Path, progress: Progress, cancel: threading.Event | None = None
) -> Record:
    """With the driver that the pipeline names, which is `run_job` unless it names one."""
    record: Record = import_target(settings.driver)(session, settings, folder, progress, cancel)
    return record


def run_job(
    session: Session,
    settings: Settings,
    folder: Path,
    progress: Progress,
    cancel: threading.Event | None = None,
    sweep: Path | None = None,
) -> Record:
    record = session.run(settings, folder, progress, cancel, refused="skipped" if sweep else "failed")
    error, job = record["error"], session.job
    assert job is not None
    is_saved = job.owns_folder or run_folder.read_result(folder).get("seconds") == record["seconds"]
    if (
        not is_saved
        or not (job.backend or (sweep and not settings.run.dry_run))
        or (error and error["kind"] == "cancelled")
    ):
        return record
    warnings = len(record["warnings"])
    if settings.run.reference and record["video_path"] and "denoise" in {stage.name for stage in settings.stages}:
        record |= measure_distances(session, settings, folder, (sweep or folder) / "references", job.log, cancel)
        run_folder.save_result(folder, record, job.log.warn)
    settings.logger.log(folder, dict(record), (sweep or folder).name, job.log.warn)
    return record if len(record["warnings"]) == warnings else run_folder.save_result(folder, record, job.log.warn)
