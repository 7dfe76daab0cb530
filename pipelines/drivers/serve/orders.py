"""Turns a client's order into a job: its files, its size, and what it takes over from a job that it continues."""

import math
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path

from components.h3.geometry import CHUNK_FRAMES, FPS, MAX_SIDE
from components.media.probe import VideoFile, probe
from components.prompts.check import check_prompt
from components.request.canvas import Size
from components.request.prompt import count_parts, last_prompt
from components.serving.bodies import save_upload
from components.serving.options import ServerOptions
from components.serving.shapes import (
    FIELD_OF_SETTING,
    FRAME_SETTINGS,
    LIST_SETTINGS,
    Clip,
    Extension,
    File,
    FileId,
    Model,
    Order,
    Refusal,
    Review,
    Values,
    Video,
    seconds_of,
    sides_of,
)
from components.serving.store import KEPT, UPLOAD, Files, Job, Store, with_files
from components.serving.wording import field_at_fault
from components.system.errors import H3Error, RequestError, ResourceError
from components.system.run_files import LATENTS
from components.weights.adapters.settings import AdapterLayer
from pipelines.drivers.serve.requests import Requests, earlier_clip, on_canvas, whole_song
from pipelines.runs.composing import WEIGHT_KEYS
from pipelines.runs.folder import RunFolder
from pipelines.runs.record import Record

PREPARED_AT_ONCE = 2  # A small file can decode to a large picture.
REWRITTEN_AT_ONCE = 2
# An adapter's mode says only how the same weights are applied.
_ADAPTER_KEYS = [f"adapter.{field.name}" for field in fields(AdapterLayer) if field.name != "mode"]
_WEIGHTS = {*WEIGHT_KEYS, *_ADAPTER_KEYS}
_SCHEDULE = {key: field for key, field in FIELD_OF_SETTING.items() if key.startswith("scheduler.")}


@dataclass
class _Draft:
    """Holds a job's settings while its files are still as the client sent them."""

    values: Values
    files: Files
    original_prompt: str | None
    continues: str | None = None  # a job's id
    earlier_frames: int | None = None


@dataclass(frozen=True)
class _RewriteLog:
    """Lets a rewrite outside any job speak to the operator, and stop with the server."""

    note: Callable[[str], None]
    warn: Callable[[str], None]
    store: Store

    def tick(self, done: int, total: int) -> None:
        if self.store.is_closed:
            raise ResourceError("The server is stopping.")


class Orders:
    """Prepares the jobs that clients ask for, and reviews their prompts. Many threads may call it at once."""

    def __init__(self, requests: Requests, store: Store, options: ServerOptions, warn: Callable[[str], None]) -> None:
        self._requests, self._store, self._options, self._warn = requests, store, options, warn
        self._preparing = threading.Semaphore(PREPARED_AT_ONCE)
        self._rewriting = threading.Semaphore(REWRITTEN_AT_ONCE)
        self._defaults = requests.check({})
        self.model = Model(
            id=self._defaults.model,
            created=int(time.time()),
            defaults=self._defaults,
            checks_prompts=requests.server.model.wants_form,
            rewrites_prompts=requests.server.collaborators["rewrite"] is not None,
        )

    def prepare(self, order: Order, name: str, folder: Path) -> Job:
        """Checks the order, and leaves in `folder` only copies of its files that have no metadata."""
        with self._preparing, self._refusals():
            draft = self._draft(order, folder)
            uploaded = list(folder.iterdir())
            clip = self._requests.check(with_files(draft.values, draft.files, folder))
            values = draft.values | {"seed": clip.seed}
            files = self._requests.keep(values, draft.files, folder) if draft.files else {}
        for upload in uploaded:
            upload.unlink()
        video = Video(id=name, created_at=int(time.time()), prompt=str(values["prompt"]), **dict(clip))
        video.original_prompt, video.remixed_from_video_id = draft.original_prompt, draft.continues
        if draft.earlier_frames is not None:
            video.added_seconds = seconds_of(clip.num_frames - draft.earlier_frames)
        return Job(video=video, values=values, files=files)

    def review(self, order: Order) -> Review:
        """Returns the prompt that the order's job would give the model, and what the check finds in it."""
        with tempfile.TemporaryDirectory() as name, self._refusals():
            with self._preparing:
                draft = self._draft(order, Path(name))
                settings = self._requests.settings(with_files(draft.values, draft.files, Path(name)))
                request = self._requests.resolve(settings)
            rewriter, original = settings.collaborators["rewrite"], None
            if rewriter:
                with self._turn_to_rewrite():
                    rewritten = rewriter.rewrite(request, _RewriteLog(self._warn, self._warn, self._store))
                request, original = replace(request, prompt=rewritten), request.prompt
        findings = check_prompt(request) if self.model.checks_prompts or self.model.rewrites_prompts else []
        return Review(prompt=request.prompt, original_prompt=original, findings=[*map(self._requests.public, findings)])

    @contextmanager
    def _turn_to_rewrite(self) -> Iterator[None]:
        if not self._rewriting.acquire(blocking=False):
            raise Refusal(429, "busy", "The server is rewriting other prompts. Try again in a moment.", "prompt")
        try:
            yield
        except ResourceError as error:
            self._warn(str(error))
            raise Refusal(502, "rewrite_failed", self._requests.public(str(error)), "prompt") from error
        finally:
            self._rewriting.release()

    @contextmanager
    def _refusals(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise Refusal(400, "not_found", "A video that the request names was deleted meanwhile.") from error
        except H3Error as error:
            message = self._requests.public(str(error))
            field = field_at_fault(message) if isinstance(error, RequestError) else None
            raise Refusal(400, "invalid_request", message, field) from error

    def _draft(self, order: Order, folder: Path) -> _Draft:
        if order.model not in (None, self.model.id):
            raise Refusal(400, "model_not_found", f"This server has only the model {self.model.id}.", "model")
        draft = _Draft(order.values(), {}, order.original_prompt)
        for setting, files in order.uploads().items():
            draft.files[setting] = self._save_all(files, setting, folder)
        if order.keyframe_seconds:
            timed = zip(draft.files["keyframes"], order.keyframe_seconds, strict=True)
            draft.files["keyframes"] = [f"{name}@{seconds}" for name, seconds in timed]
        if order.size:
            draft.values |= self._requests.for_size(sides_of(order.size))
        if isinstance(order, Extension):
            self._continue(order, draft, folder)
        return draft

    def _save_all(self, files: Sequence[File], setting: str, folder: Path) -> str | list[str]:
        """Saves one setting's files, and returns its value: one path from `folder`, or a list of them."""
        if setting in LIST_SETTINGS:
            return [self._save(file, f"{setting}_{number}", setting, folder) for number, file in enumerate(files, 1)]
        return self._save(files[0], setting, setting, folder)

    def _save(self, file: File, name: str, setting: str, folder: Path) -> str:
        """Returns the file's path from `folder`. A client's own file names are never used."""
        if isinstance(file, bytes):
            save_upload(folder / f"{UPLOAD}{name}", file, setting, self._options)
            return f"{UPLOAD}{name}"
        path = self._store.file(file.text)
        if path is None:
            message = "That file went with a clip that has been deleted. Send the file itself."
            raise Refusal(400, "not_found", message, FIELD_OF_SETTING.get(setting, setting))
        song = whole_song(path.parent.parent, path.name)
        return os.path.relpath(song if path.parent.name == KEPT and song.is_file() else path, folder)

    def _continue(self, order: Extension, draft: _Draft, folder: Path) -> None:
        """Completes an extension's draft. What its order names goes before what it takes over."""
        taken_over: Values = dict.fromkeys(FRAME_SETTINGS)
        if isinstance(order.video, str):
            earlier = self._completed(order.video)
            taken_over |= self._settings_of(earlier, order)
            draft.values |= _same_canvas(earlier, order.size)
            draft.continues = earlier.id
            draft.files["continue_from"] = os.path.relpath(self._store.folder / earlier.id, folder)
            draft.files |= self._files_of(earlier, order, folder)
            if not order.prompt:  # The job's prompt is the one that its model got.
                draft.values |= {"prompt": taken_over["prompt"], "rewrite": "none"}
                draft.original_prompt = earlier.original_prompt
        elif isinstance(order.video, FileId):
            sibling = self._store.get(order.video.text.partition("/")[0])  # It continued the same clip.
            draft.values |= _same_canvas(sibling, order.size)
            draft.continues = sibling.remixed_from_video_id
        else:
            taken_over |= self._requests.for_size(_size_of_video(folder / str(draft.files["continue_from"])))
        draft.values = taken_over | draft.values
        self._set_new_length(order, draft, folder)

    def _set_new_length(self, order: Extension, draft: _Draft, folder: Path) -> None:
        """Turns the length of an extension's new part into that of a window or of the whole film, as a run needs."""
        settings = self._requests.settings(
            with_files(draft.values | {"duration": None, "frames": None}, draft.files, folder)
        )
        earlier = earlier_clip(settings)
        draft.earlier_frames = earlier.frames
        new_frames = order.num_frames
        if isinstance(order.seconds, float):
            new_frames = math.ceil(round(min(order.seconds, 1e9) * FPS, 6))
        if new_frames is None:
            return
        window = settings.request.overlap + (new_frames + CHUNK_FRAMES - 1) // CHUNK_FRAMES * CHUNK_FRAMES
        is_one_window = window <= settings.model.trained_frames[1] and not count_parts(settings.request.prompt)
        if order.num_frames or is_one_window:
            draft.values |= {"duration": None, "frames": window}
        else:
            draft.values |= {"duration": (earlier.frames + new_frames) / FPS, "frames": None}

    def _completed(self, name: str) -> Video:
        """Returns the job with this id, or refuses one that cannot be continued."""
        try:
            earlier = self._store.get(name)
        except Refusal as error:
            raise Refusal(
                404, "not_found", "There is no video with that id. It may have been deleted.", "video"
            ) from error
        if earlier.status != "completed":
            raise Refusal(400, "not_ready", f"The video is {earlier.status}, so it cannot be continued.", "video")
        if not (self._store.folder / earlier.id / LATENTS).is_file():
            raise Refusal(400, "not_found", "The video's latents are gone, so it cannot be continued.", "video")
        return earlier

    def _settings_of(self, earlier: Video, order: Extension) -> Values:
        """Returns the job's last prompt and window, its next seed, and its schedule if the weights are the same."""
        record = RunFolder(self._store.folder / earlier.id).result()
        windows = record.get("windows", [])
        seed, frames = (windows[-1]["seed"], windows[-1]["frames"]) if windows else (earlier.seed, 0)
        values: Values = {
            "prompt": last_prompt(record.get("prompt") or earlier.prompt, len(windows) or 1),
            "seed": (seed + 1) % 2**64,
            "fit": earlier.fit,
            "duration": None,
            "frames": frames if frames > self._requests.server.request.overlap else None,
        }
        if self._has_same_weights(earlier, record):
            return values | self._schedule_of(earlier, record)
        if order.model is None:
            made_by = _name_of(earlier.model, record.get("choices", {}).get("adapter"))
            loaded = _name_of(self.model.id, self._defaults.adapter)
            if made_by == loaded:
                loaded = "other weights of that name"
            message = (
                f"The video was made by {made_by}, and this server now runs {loaded}. "
                f"To go on with those weights, send model={self.model.id}."
            )
            raise Refusal(400, "other_model", message, "video")
        return values

    def _has_same_weights(self, earlier: Video, record: Record) -> bool:
        server, recorded = self._requests.server, record.get("settings", {})
        adapter = record.get("choices", {}).get("adapter", earlier.adapter)
        if (earlier.model, adapter) != (self.model.id, self._defaults.adapter):
            return False
        # The bundled models move with the installation, so a file is known by the end of its path.
        now = server.values
        return all(_ending(recorded[key]) == _ending(now.get(key)) for key in _WEIGHTS if key in recorded)

    def _schedule_of(self, earlier: Video, record: Record) -> Values:
        """Returns what it takes to get the job's schedule again, whoever chose it: its client or an earlier server."""
        now = self._requests.server.values
        recorded = {key: value for key, value in record.get("settings", {}).items() if key.startswith("scheduler.")}
        values: Values = {key: value for key, value in recorded.items() if now.get(key, value) != value}
        for key, field in _SCHEDULE.items():
            if getattr(earlier, field) != getattr(self._defaults, field):
                values[key] = getattr(earlier, field)
        return values

    def _files_of(self, earlier: Video, order: Extension, folder: Path) -> Files:
        """Returns the job's files that belong to no one frame, unless the order gives others or null for them."""
        files: Files = {}
        for field, setting in order.file_fields().items():
            ids = [FileId(file.file_id) for file in earlier.files if file.field == field]
            if ids and setting not in FRAME_SETTINGS and field not in order.model_fields_set:
                files[setting] = self._save_all(ids, setting, folder)
        return files


def _same_canvas(earlier: Clip, size: str | None) -> Values:
    """Returns the settings for the earlier clip's canvas. Latents cannot be resized, so `size` is only the MP4's."""
    return on_canvas(sides_of(earlier.canvas or earlier.size), sides_of(size or earlier.size))


def _size_of_video(path: Path) -> Size:
    """Returns the nearest size to a video's own that an MP4 can have."""
    video = probe(path)
    if not isinstance(video, VideoFile):
        raise RequestError(f"{path} is not a video, so it cannot be continued. A picture can be the first_frame.")
    scale = min(1, MAX_SIDE / max(video.width, video.height))
    width, height = (max(16, 2 * round(side * scale / 2)) for side in (video.width, video.height))
    return width, height


def _name_of(model: str, adapter: str | None) -> str:
    return model if adapter in (None, "none") else f"{model} with {adapter}"


def _ending(value: object) -> object:
    return Path(value).parts[-2:] if isinstance(value, str) else value
