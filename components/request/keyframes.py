"""Keyframes are pictures that the film should pass through: at its ends, or at given times."""

import hashlib
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from components.h3.config import TransformerConfig
from components.h3.geometry import FPS, MIN_FRAMES, Geometry
from components.h3.layout import Floats, Given
from components.h3.prompt import PICTURE_EXTRA_ROWS, Shown
from components.h3.windows import Window
from components.media.pictures import Fit, fit_picture, load_picture, save_png
from components.request.canvas import Size, choose_canvas
from components.request.condition import Condition, Encoded, Line, Remarks, Streams
from components.request.copies import FOLDER, Copy, source_of
from components.request.recordings import Recording, still
from components.request.settings import RequestSettings, Shot
from components.system.errors import RequestError
from components.system.files import FileState, file_state, user_path

MOST_IN_A_WINDOW = 9

Anchor = Literal["first", "last"] | int  # one of the film's ends, or a frame between them


class KeyframeFile(NamedTuple):
    anchor: Anchor
    path: Path
    setting: str  # as a message names it
    copy_name: str | None  # None for the film's two ends, which a replay finds among the run's pictures


@dataclass(frozen=True, eq=False)
class Keyframe:
    anchor: Anchor
    frame: int  # of the film
    pixels: NDArray[np.uint8]  # [height, width, 3], on the canvas
    file: KeyframeFile

    @property
    def name(self) -> str:
        return f"{self.anchor}_frame"

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.pixels.tobytes()).hexdigest()


@dataclass(frozen=True, eq=False)
class Keyframes(Condition):
    """A keyframe enters twice: as vision tokens in the prompt, and as latents at its place in the clip."""

    keyframes: tuple[Keyframe, ...]  # in the order of time
    windows: tuple[Window, ...]
    with_references: tuple[Window, ...]  # Beside references, the text encoder does not see them.

    def __post_init__(self) -> None:
        if any(len(self.blocks(window)) > MOST_IN_A_WINDOW for window in self.windows):
            raise RequestError(
                f"A window takes at most {MOST_IN_A_WINDOW} keyframes. Leave some out, or use more windows."
            )

    def recordings(self) -> dict[str, Recording]:
        return {keyframe.name: still(keyframe.pixels) for keyframe in self.keyframes}

    def blocks(self, window: Window) -> list[Given]:
        return [Given(keyframe.frame - window.start) for keyframe in keyframes_in(window, self.keyframes)]

    def latents(self, window: Window, encoded: Encoded, so_far: Streams | None) -> list[Floats]:
        return [encoded[keyframe.name] for keyframe in keyframes_in(window, self.keyframes)]

    def shown(self, window: Window) -> list[Shown]:
        return [Shown((f"{label}: ",), (keyframe.pixels,)) for keyframe, label in self._labelled(window).items()]

    def shown_rows(self, window: Window) -> int:
        return len(self._labelled(window)) * (window.geometry.frame_rows + PICTURE_EXTRA_ROWS)

    def labels(self, window: Window) -> list[str]:
        return list(self._labelled(window).values())

    def copies(self) -> list[Copy]:
        return [
            Copy(
                f"{name}.png",
                keyframe.file.path,
                source_of(keyframe.file.path),
                partial(save_png, pixels=keyframe.pixels),
            )
            for keyframe in self.keyframes
            if (name := keyframe.file.copy_name)
        ]

    def identity(self) -> dict[str, object]:
        return {keyframe.name: keyframe.digest for keyframe in self.keyframes}

    def description(self, config: TransformerConfig, rows: int) -> list[Line]:
        lines = []
        for window in self.windows:
            for keyframe in keyframes_in(window, self.keyframes):
                label, anchor = self._labelled(window).get(keyframe, ""), keyframe.anchor
                when = f"at {anchor / FPS:.2f} s" if isinstance(anchor, int) else f"as the {anchor} frame"
                lines.append(("Keyframe", f"{label} {when}: adds {window.geometry.frame_rows:,} given rows".lstrip()))
        return lines

    def _labelled(self, window: Window) -> dict[Keyframe, str]:
        shown = [] if window in self.with_references else keyframes_in(window, self.keyframes)
        return {keyframe: f"<Picture {number}>" for number, keyframe in enumerate(shown, 1)}


def keyframes_in(window: Window, keyframes: Sequence[Keyframe]) -> list[Keyframe]:
    return [keyframe for keyframe in keyframes if window.makes(keyframe.frame)]


def keyframe_files(
    asked: RequestSettings, shots: Sequence[tuple[Shot, range]], frames: int, earlier_frames: int
) -> list[KeyframeFile]:
    """Returns the pictures in the order of time. Each shot comes with the frames that it adds to the film."""
    ends: dict[Anchor, str | None] = {"first": asked.first_frame, "last": asked.last_frame}
    named = [KeyframeFile(anchor, user_path(path), f"{anchor}_frame", None) for anchor, path in ends.items() if path]
    for number, entry in enumerate(asked.keyframes or (), 1):
        path = user_path(path_and_time(entry)[0])
        named.append(KeyframeFile(anchor_at(entry, frames), path, entry, f"keyframes_{number}"))
    for number, (shot, span) in enumerate(shots, 1):
        for key, text, frame in (("first_frame", shot.first_frame, span[0]), ("last_frame", shot.last_frame, span[-1])):
            if text:
                setting, copy_name = f"Shot {number}'s {key}", f"shot_{number}_{key}_1"
                named.append(KeyframeFile(_anchor_of(frame, frames), user_path(text), setting, copy_name))
    files: dict[Anchor, KeyframeFile] = {}
    for file in sorted(named, key=lambda file: frame_of(file.anchor, frames)):
        if file.anchor in files:
            raise RequestError(
                f"{file.setting} and {files[file.anchor].path} fall on the same frame. Keep one of them."
            )
        if frame_of(file.anchor, frames) < earlier_frames:
            raise RequestError(
                f"{file.setting} falls within the clip that is continued, which lasts {earlier_frames / FPS:.2f} s. "
                "Times count from that clip's start."
            )
        files[file.anchor] = file
    return list(files.values())


def fit_keyframes(
    files: Sequence[KeyframeFile], asked: RequestSettings, frames: int, default_canvas: Size, remarks: Remarks
) -> tuple[Size, tuple[Keyframe, ...]]:
    """Returns the canvas, which follows the first picture unless the user chose it, and the pictures fitted to it."""
    canvas_keys = RequestSettings(
        width=asked.width, height=asked.height, aspect_ratio=asked.aspect_ratio, fit=asked.fit
    )
    states = tuple((file, _state(file.path)) for file in files)
    canvas, keyframes, said = _fit_keyframes(states, canvas_keys, frames, default_canvas)
    remarks.notes += said.notes
    remarks.warnings += said.warnings
    return canvas, keyframes


def digest_on_canvas(path: Path, canvas: Size, fit: Fit) -> str:
    """Returns the digest by which a run's identity knows this picture."""
    return hashlib.sha256(fit_picture(load_picture(path).image, *canvas, fit)[0].tobytes()).hexdigest()


def frame_of(anchor: Anchor, frames: int) -> int:
    if anchor == "first":
        return 0
    return frames - 1 if anchor == "last" else anchor


def path_and_time(entry: str) -> tuple[str, float]:
    path, _, time = entry.rpartition("@")
    try:
        seconds = float(time)
    except ValueError:
        seconds = math.nan
    if not path or not 0 <= seconds < math.inf:
        raise RequestError(f"The keyframe {entry!r} needs a file and a time in seconds from 0, as in a.png@1.5.")
    return path, seconds


def anchor_at(entry: str, frames: int) -> Anchor:
    """Returns the frame nearest to the entry's time. The film's very end counts as its last frame."""
    frame = round(min(path_and_time(entry)[1], 1e9) * FPS)
    if frame > frames:
        raise RequestError(
            f"The keyframe {entry} is past the clip's end at {frames / FPS:.2f} s. Give an earlier time."
        )
    return _anchor_of(frame, frames)


def _anchor_of(frame: int, frames: int) -> Anchor:
    if frame == 0:
        return "first"
    return "last" if frame >= frames - 1 else frame


@lru_cache(maxsize=16)  # a sweep asks for the same photo in every job
def _fit_keyframes(
    files: tuple[tuple[KeyframeFile, FileState | None], ...], asked: RequestSettings, frames: int, default_canvas: Size
) -> tuple[Size, tuple[Keyframe, ...], Remarks]:
    pictures = [load_picture(file.path) for file, _ in files]
    canvas = choose_canvas(asked, pictures[0].image.size if pictures else None, default_canvas)
    Geometry(*canvas, MIN_FRAMES)  # refuses a wrong size before any picture is resized to it
    keyframes, remarks = [], Remarks()
    for (file, _), picture in zip(files, pictures, strict=True):
        anchor, path = file.anchor, file.path
        pixels, change = fit_picture(picture.image, *canvas, asked.fit)
        keyframes.append(Keyframe(anchor, frame_of(anchor, frames), pixels, file))
        remarks.warnings += picture.warnings
        if change:
            remarks.notes.append(f"{path if isinstance(anchor, int) else keyframes[-1].name}: {change}")
        run_folder = path.parent.parent if path.parent.name == FOLDER else path.parent
        if picture.image.size != canvas and (run_folder / ".hydra").is_dir():
            remarks.warnings.append(
                f"{path} is an earlier run's copy at {picture.image.width}x{picture.image.height}, and is resized. "
                "If its original has moved or changed, give that instead."
            )
    return canvas, tuple(keyframes), remarks


def _state(path: Path) -> FileState | None:
    with suppress(OSError):  # loading the picture names the fault
        return file_state(path)
    return None
