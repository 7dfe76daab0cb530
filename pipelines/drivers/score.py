"""`pipeline=score` gives clips that exist already their scores, a verdict and a report."""

import os
import shutil
import threading
from dataclasses import dataclass
from pathlib import Path

from components.report.jobs import find_jobs
from components.report.sweep_summary import SweepSummary
from components.scores.scoring import Scores
from components.system.errors import Cancelled, RequestError
from components.system.files import atomic, user_path, write_json
from components.system.run_files import RESULT, VIDEO
from components.tracking.progress import Progress
from pipelines.config.request_list import number_in, read_rows
from pipelines.config.settings import Settings
from pipelines.drivers.sweep.driver import sweep_folder
from pipelines.drivers.sweep.jobs import add_scores
from pipelines.runs.folder import RunFolder
from pipelines.runs.record import SCHEMA, Record
from pipelines.session import Session

_NEEDED_COLUMNS = ("video", "configuration", "prompt")
_COLUMNS = (*_NEEDED_COLUMNS, "seed", "seconds")


@dataclass(frozen=True)
class _ListedClip:
    """Holds a row of the list: a video from any runner, and the job folder that it gets."""

    video: Path
    folder: RunFolder
    record: Record


def score_clips(
    session: Session, settings: Settings, folder: Path, progress: Progress, cancel: threading.Event | None = None
) -> Record:
    scores: Scores | None = settings.collaborators["scores"]
    if scores is None:
        raise RequestError("pipeline=score has nothing to measure with scores=none. Use scores=basic or scores=full.")
    clips = _read_list(user_path(settings.run.requests), settings) if settings.run.requests else []
    is_one_run = not clips and RunFolder(folder).is_finished()
    if clips:
        _require_no_other_jobs(sweep_folder(settings), clips)
        jobs = [clip.folder for clip in clips]
    else:
        jobs = [RunFolder(folder)] if is_one_run else _finished_runs(settings)
    summary = SweepSummary(folder, [clip.folder.path for clip in clips], settings.run.baseline)
    if not is_one_run:
        summary.check({clip.folder.path.name: clip.record for clip in clips})
    record: Record = {"schema": SCHEMA, "status": "ok", "error": None, "output_dir": str(folder)}
    if settings.run.dry_run:
        progress.note(f"{len(jobs)} clips would be scored.")
        return record | {"status": "planned"}

    unreadable = 0
    with RunFolder(folder).claim():
        for clip in clips:
            _copy_into_job(clip)
        progress.stage("score")
        for done, job in enumerate(jobs, 1):
            if cancel is not None and cancel.is_set():
                raise Cancelled
            try:
                add_scores(job, scores, progress)
            except RequestError as error:
                progress.warn(f"Job {job.path.name} was not scored: {error}")
                unreadable += 1
            progress.advance(done, len(jobs))
        if is_one_run:
            measured = jobs[0].result().get("scores", {})
            progress.note(", ".join(f"{name} {value:.4g}" for name, value in measured.items()))
            record |= {"video_path": None, "scores": measured}
        else:
            summary_path, report_path = summary.finish(show=settings.run.progress == "bar")
            record |= {"summary_path": str(summary_path), "report_path": str(report_path)}
            record["jobs"] = [job.result() for job in jobs]
    if unreadable:
        message = f"{unreadable} of {len(jobs)} clips could not be read, and have no scores."
        record |= {"status": "failed", "error": {"kind": "sweep", "message": message}}
    return record


def _finished_runs(settings: Settings) -> list[RunFolder]:
    runs = map(RunFolder, find_jobs(settings.folder) if settings.run.output_dir else ())
    finished = [run for run in runs if run.is_finished()]
    if not finished:
        raise RequestError(
            "pipeline=score needs output_dir=<a folder of finished runs>, or requests=<a list with the columns video, "
            "configuration and prompt>."
        )
    return finished


def _read_list(path: Path, settings: Settings) -> list[_ListedClip]:
    from components.scores.clip import Clip  # It brings FFmpeg, which help and refusals do without.

    clips = []
    for number, (place, cells) in enumerate(read_rows(path, _COLUMNS.__contains__, _COLUMNS)):
        for column in _NEEDED_COLUMNS:
            if column not in cells:
                raise RequestError(f"{place} has no {column}. Each row needs video, configuration and prompt.")
        seed, seconds = number_in(cells.get("seed")), number_in(cells.get("seconds"))
        if "seed" in cells and not isinstance(seed, int):
            raise RequestError(f"{place}: the seed {cells['seed']!r:.40} is no whole number.")
        if "seconds" in cells and (seconds is None or seconds <= 0):
            raise RequestError(f"{place}: seconds must be a number above 0, and not {cells['seconds']!r:.40}.")
        name = str(cells["video"])
        video = user_path(name if name.startswith("~") else str(path.parent / name))
        try:
            clip = Clip(video)
            (width, height), frames, frame_rate = clip.size, clip.frame_count, clip.frame_rate
        except RequestError as error:
            raise RequestError(f"{place}: {error}") from error
        folder = RunFolder(settings.folder / str(number))
        record: Record = {
            "schema": SCHEMA,
            "status": "ok",
            "error": None,
            "output_dir": str(folder.path),
            "video_path": str(folder.path / VIDEO),
            "source_video": str(video),
            "prompt": str(cells["prompt"]),
            "seed": None if seed is None else int(seed),
            "width": width,
            "height": height,
            "frames": frames,
            "resolved": {"frame_rate": round(frame_rate)},
            "choices": {"configuration": str(cells["configuration"])},
            "settings": {"baseline": settings.run.baseline},
            "seconds": {} if seconds is None else {"request": float(seconds)},
        }
        clips.append(_ListedClip(video, folder, record))
    if not clips:
        raise RequestError(f"{path} has no clips. Give one a row, below the header video,configuration,prompt.")
    return clips


def _require_no_other_jobs(folder: RunFolder, clips: list[_ListedClip]) -> None:
    """Refuses jobs that are not in the list, which would be overwritten or join the report. A list may grow."""
    sources = {clip.folder.path: str(clip.video) for clip in clips}
    for path in find_jobs(folder.path) if folder.path.exists() else ():
        is_listed = path in sources and RunFolder(path).result().get("source_video") == sources[path]
        if not is_listed and any(path.iterdir()):
            raise RequestError(f"{path} holds something that is not in this list. Choose another output_dir.")


def _copy_into_job(clip: _ListedClip) -> None:
    """Copies the video, so that the report still plays when its folder is moved or sent on."""
    write_json(clip.folder.path / RESULT, clip.record)
    with atomic(clip.folder.path / VIDEO) as partial:
        shutil.copyfile(clip.video, partial)
        source = clip.video.stat()
        os.utime(partial, ns=(source.st_atime_ns, source.st_mtime_ns))  # for the report's date
