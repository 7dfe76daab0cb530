"""Keeps the server's jobs and their queue. A job is a run's folder with a `job.json` in it; there is no database."""

import os
import re
import secrets
import threading
import time
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel, ValidationError

from components.cache.store import ENTRY_LIST
from components.serving.meter import Meter
from components.serving.shapes import FIELD_OF_SETTING, Fault, GivenFile, Refusal, Values, Video
from components.system.errors import ResourceError
from components.system.files import PARTIAL_SUFFIX, atomic, remove, write_text

JOB = "job.json"
DELETED = "job.deleted"  # what job.json is renamed to when a client deletes the job
STARTS = "job.starts"  # one byte for each time that the job was started and the server then died
MOST_STARTS = 2  # One death may have any cause, such as a power cut.
UPLOAD = "upload_"  # starts the name of each file that a client sent
KEPT = f"{UPLOAD}files"  # the folder with what a job uses of those files, once they have been checked
_ID = re.compile(r"video_([0-9a-f]{16})[0-9a-f]{8}")  # the time, so that ids sort by age, and a random part

Files = dict[str, str | list[str]]  # by setting


class Job(BaseModel):
    """Holds the content of job.json: what clients see of a job, and all that it takes to run it."""

    video: Video
    values: Values
    files: Files  # relative to the job's folder, so that the store can be moved

    def files_by_id(self) -> dict[str, tuple[str, str]]:
        """Returns each file's setting and name. A keyframe's name ends in its time."""
        found = {}
        for setting, names in self.files.items():
            for number, name in enumerate([names] if isinstance(names, str) else names, 1):
                found[f"{self.video.id}/{setting}_{number}"] = setting, name
        return found

    def model_post_init(self, context: object) -> None:
        self.video.files = []
        for file_id, (setting, name) in self.files_by_id().items():
            seconds = float(name.rpartition("@")[2]) if setting == "keyframes" else None
            field_name = FIELD_OF_SETTING.get(setting, setting)
            self.video.files.append(GivenFile(field=field_name, file_id=file_id, seconds=seconds))


def with_files(values: Values, files: Files, folder: Path) -> Values:
    """Returns the settings with the job's files added, as paths in `folder`."""
    paths: Values = {}
    for key, names in files.items():
        if isinstance(names, str):
            paths[key] = os.path.normpath(folder / names)
        else:
            paths[key] = [os.path.normpath(folder / name) for name in names]
    return values | paths


@dataclass
class Unfinished:
    """Tracks a job that is waiting or running."""

    job: Job
    folder: Path
    cancel: threading.Event = field(default_factory=threading.Event)
    meter: Meter = field(default_factory=lambda: Meter({}))

    @property
    def values(self) -> Values:
        return with_files(self.job.values, self.job.files, self.folder)

    def clear(self) -> None:
        """Removes whatever an interrupted attempt left in the folder."""
        for path in self.folder.iterdir():
            if not path.name.startswith((JOB, DELETED, STARTS, ENTRY_LIST, UPLOAD)):
                remove(path)


class Store:
    """Holds the jobs. Only their ids, in order, and the unfinished jobs are kept in memory."""

    def __init__(
        self, folder: Path, max_queue: int, warn: Callable[[str], None], forget: Callable[[Path], None] | None = None
    ) -> None:
        """`forget` is given the folder of a deleted job, to remove what the job left elsewhere."""
        self.folder = folder
        self._max_queue = max_queue
        self._warn = warn
        self._forget = forget
        self._arriving = 0  # jobs that are being prepared, and have a place in the queue
        self._latest_time = 0
        self._changed = threading.Condition()
        self._ids: list[str] = []
        self._unfinished: dict[str, Unfinished] = {}
        self._unreadable: set[str] = set()  # ids whose job.json could not be read, at the start or for a listing
        self.is_closed = False
        for job_folder in sorted(path for path in folder.iterdir() if _ID.fullmatch(path.name)):
            if job := self._read(job_folder.name):
                self._enter(job)
            elif (job_folder / DELETED).exists():
                self._discard(job_folder)
            else:
                self._unreadable.add(job_folder.name)
                warn(f"{job_folder} is not listed, since its {JOB} is missing or damaged. It can be deleted.")
        for entry in self.waiting():
            self._fail_if_fatal(entry)

    def add(self, prepare: Callable[[str, Path], Job]) -> Video:
        """Queues the job that `prepare` makes from a new id and an empty folder.

        The job is on disk before this returns. If `prepare` raises, nothing is left behind.
        """
        with self._changed:
            self.require_room()
            self._arriving += 1
            self._latest_time = max(time.time_ns(), self._latest_time + 1)  # Ids must rise if the clock is set back.
            name = f"video_{self._latest_time:016x}{secrets.token_hex(4)}"
        try:
            with atomic(self.folder / name) as partial:  # No lock is held, since copying a video takes long.
                partial.mkdir()
                job = prepare(name, partial)
                (partial / JOB).write_bytes(job.model_dump_json(indent=2).encode())
            acknowledged = job.video.model_copy()
            with self._changed:
                self._enter(job)
                self._changed.notify()
            return acknowledged
        finally:
            with self._changed:
                self._arriving -= 1

    def require_room(self) -> None:
        """Refuses the request if the queue is full."""
        if len(self.waiting()) + self._arriving >= self._max_queue:
            raise Refusal(429, "queue_full", f"The queue is full, at {self._max_queue}. Send it again later.")

    def waiting(self) -> list[Unfinished]:
        return [entry for entry in list(self._unfinished.values()) if entry.job.video.status == "queued"]

    def get(self, name: str) -> Video:
        if video := self._find(name):
            return video
        raise Refusal(404, "not_found", "There is no video with that id.")

    def file(self, file_id: str) -> Path | None:
        """Returns the path of a file that a job was given, if the job is still there."""
        name = file_id.partition("/")[0]
        job = self._read(name) if _ID.fullmatch(name) else None
        found = job.files_by_id().get(file_id) if job else None
        return self.folder / name / found[1].partition("@")[0] if found else None

    def count_unfinished(self) -> int:
        return len(self._unfinished)

    def seconds_left(self, name: str) -> float | None:
        """Estimates how long a running job still takes. Returns None for any other job."""
        entry = self._unfinished.get(name)
        return entry.meter.seconds_left() if entry and entry.job.video.status == "in_progress" else None

    def page(self, after: str | None, limit: int, newest_first: bool) -> list[Video]:
        """Lists up to `limit` jobs that follow the id `after`, which may have been deleted since."""
        if after is not None and not _ID.fullmatch(after):
            raise Refusal(400, "invalid_value", "after must be a video's id.", "after")
        with self._changed:
            if newest_first:
                places = range((bisect_left(self._ids, after) if after else len(self._ids)) - 1, -1, -1)
            else:
                places = range(bisect_right(self._ids, after) if after else 0, len(self._ids))
            videos: list[Video] = []
            for place in places:
                if len(videos) == limit:
                    break
                if video := self._find(self._ids[place]):
                    videos.append(video)
                else:
                    self._unreadable.add(self._ids[place])
            return videos

    def damaged(self) -> list[str]:
        """Returns the ids of the jobs that were found to be unreadable, and still are. They can only be deleted."""
        with self._changed:
            return sorted(filter(self._is_damaged, self._unreadable))

    def delete(self, name: str, only_unfinished: bool = False) -> None:
        """Deletes a job. Clients lose it at once, but a running job's files stay until its work has stopped."""
        folder = self.folder / name
        with self._changed:
            status = "failed" if self._is_damaged(name) else self.get(name).status
            if only_unfinished and status in ("completed", "failed"):
                raise Refusal(409, "finished", f"The video has {status}, so it was not cancelled.")
            with suppress(FileNotFoundError):
                (folder / JOB).replace(folder / DELETED)
            del self._ids[bisect_left(self._ids, name) : bisect_right(self._ids, name)]
            if entry := self._unfinished.pop(name, None):
                entry.cancel.set()
        if status != "in_progress":
            self._discard(folder)

    def take(self) -> Iterator[Unfinished]:
        """Yields each job in its turn, and waits for more, until `close` is called."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.is_closed or self.waiting())
                if self.is_closed:
                    return
                entry = self.waiting()[0]
                entry.job.video.status = "in_progress"
                with suppress(OSError), (entry.folder / STARTS).open("ab") as starts:
                    starts.write(b".")
            yield entry

    def finish(self, entry: Unfinished, error: Fault | None) -> None:
        """Records a job's outcome. A job that `close` interrupted stays unfinished, for the next start."""
        with self._changed:
            if entry.folder.name not in self._unfinished:
                self._discard(entry.folder)
            elif not (error and entry.cancel.is_set()):
                outcome = {
                    "status": "failed" if error else "completed",
                    "error": error,
                    "progress": entry.meter.percent() if error else 100,
                    "completed_at": int(time.time()),
                }
                entry.job.video = entry.job.video.model_copy(update=outcome)
                try:
                    write_text(entry.folder / JOB, entry.job.model_dump_json(indent=2))
                    del self._unfinished[entry.folder.name]
                except ResourceError as write_error:  # on a full disk, clients still learn the outcome from memory
                    self._warn(str(write_error))
                remove(entry.folder / STARTS)

    def close(self) -> None:
        """Stops the running job and ends `take`. Such a stop is not held against the job."""
        with self._changed:
            self.is_closed = True
            for entry in self._unfinished.values():
                entry.cancel.set()
                if entry.job.video.status == "in_progress":
                    remove(entry.folder / STARTS)
            self._changed.notify()

    def _is_damaged(self, name: str) -> bool:
        folder = self.folder / name
        has_folder = _ID.fullmatch(name) and folder.is_dir() and not (folder / DELETED).exists()
        return bool(has_folder) and self._find(name) is None

    def _fail_if_fatal(self, entry: Unfinished) -> None:
        """Fails a job during which the server keeps dying, so that the others get their turn."""
        starts = entry.folder / STARTS
        if starts.is_file() and starts.stat().st_size >= MOST_STARTS:
            message = (
                f"The server died twice while it ran {entry.folder.name}, most likely for lack of memory, so that job "
                "is not tried again. Ask for a smaller size, fewer seconds or fewer references."
            )
            self._warn(message)
            entry.clear()
            self.finish(entry, Fault(code="killed", message=message))

    def _discard(self, folder: Path) -> None:
        """Removes a folder. It is first renamed as partial, so that the next start clears whatever a kill leaves."""
        if self._forget:
            self._forget(folder)
        with suppress(FileNotFoundError):
            remove(folder.replace(folder.with_name(f".{folder.name}.deleting{PARTIAL_SUFFIX}")))

    def _enter(self, job: Job) -> None:
        insort(self._ids, job.video.id)
        self._latest_time = max(self._latest_time, _time_of(job.video.id))
        if job.video.status == "queued":
            self._unfinished[job.video.id] = Unfinished(job, self.folder / job.video.id)

    def _find(self, name: str) -> Video | None:
        """Returns a job's current state: from memory if it is unfinished, and otherwise from its folder."""
        entry = self._unfinished.get(name)
        if entry is None:
            job = self._read(name) if _ID.fullmatch(name) else None
            return job.video if job else None
        video = entry.job.video.model_copy()
        if video.status == "in_progress":
            video.progress = entry.meter.percent()
            video.previews = entry.meter.previews
        return video

    def _read(self, name: str) -> Job | None:
        try:
            job = Job.model_validate_json((self.folder / name / JOB).read_bytes())
        except (OSError, ValidationError):
            return None
        return job if job.video.id == name else None


def _time_of(name: str) -> int:
    """Returns the nanoseconds that a job's id starts with."""
    return int(name.removeprefix("video_")[:16], 16)
