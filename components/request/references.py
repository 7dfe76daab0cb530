"""This module opens Ref2VA's pictures, videos and sounds, and gives them their limits, sizes and labels."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal, TypedDict

import numpy as np

from components.h3.config import TransformerConfig
from components.h3.geometry import (
    AUDIO_LATENTS_PER_SECOND,
    FPS,
    MAX_ASPECT,
    MIN_FRAMES,
    PIXELS_PER_ROW,
    Geometry,
    canvas_for,
    latent_frames_in,
    nearest_side,
    round_down_frames,
)
from components.h3.layout import Floats, Given
from components.h3.prompt import PICTURE_EXTRA_ROWS, VIDEO_STRIDE, Shown, frame_pairs, pair_size
from components.h3.windows import Window, longest_of
from components.media.audio import read_audio
from components.media.pictures import Picture, fit_picture, load_picture, save_png
from components.media.probe import PictureFile, SoundFile, VideoFile, probe
from components.media.sound import resample
from components.media.untagged import write_exact_video, write_sound
from components.media.video import read_video
from components.request.canvas import Size
from components.request.condition import Condition, Encoded, Line, Remarks, Streams
from components.request.copies import Copy, Source, source_of, too_short
from components.request.recordings import Frames, Recording, Waveform
from components.request.settings import RELEASED_PICTURE_EDGE, RequestSettings
from components.system.errors import RequestError
from components.system.files import user_path

Kind = Literal["picture", "video", "sound"]
Say = Callable[[str], None]

MOST_FILES = 12
MOST_OF_A_KIND: dict[Kind, int] = {"picture": 9, "video": 3, "sound": 3}
VIDEO_AREA = 1.75  # at most, in squares of the short edge
TRAINED_SECONDS = (2, 15)
_KINDS: dict[type, Kind] = {PictureFile: "picture", VideoFile: "video", SoundFile: "sound"}


@dataclass(frozen=True, eq=False)
class Reference:
    path: Path
    source: Source
    kind: Kind
    labels: tuple[str, ...]  # as a prompt names it. A video's sound has its own, which comes first.
    frames: Frames | None
    sound: Waveform | None
    copy_name: str
    write_copy: Callable[[Path], None]

    @property
    def given(self) -> Given:
        frames, audio_latents = self.frames, self.sound.latents if self.sound else 0
        if frames is None:
            return Given(None, 0, audio_latents)
        size = frames.height // PIXELS_PER_ROW, frames.width // PIXELS_PER_ROW
        return Given(None, latent_frames_in(frames.encoded), audio_latents, size)

    @property
    def text_rows(self) -> int:
        """Estimates the rows that it adds to the prompt."""
        if self.frames is None:
            return PICTURE_EXTRA_ROWS
        count, size = self.frames.count, (self.frames.width, self.frames.height)
        pixels = math.prod(pair_size(count, *size) if self.kind == "video" else size)
        return len(frame_pairs(count)) * (pixels // PIXELS_PER_ROW**2 + PICTURE_EXTRA_ROWS)

    def shown(self) -> list[Shown]:
        labels, frames = tuple(f"{label}: " for label in self.labels), self.frames
        if frames is None or self.kind == "picture":
            return [Shown(labels, tuple(frames.pixels) if frames else ())]
        size = pair_size(frames.count, frames.width, frames.height)
        return [Shown(labels)] + [
            Shown((f"<{(a + b) / 2 / FPS:.1f} seconds>",), (frames.pixels[a], frames.pixels[b]), size)
            for a, b in frame_pairs(frames.count)
        ]


class ReferenceFacts(TypedDict):
    """Holds what `result.json` says of one reference."""

    path: str
    kind: str
    labels: list[str]
    size: list[int] | None  # width, height and frames
    rows: int
    added_cost: float


@dataclass(frozen=True, eq=False)
class References(Condition):
    """References lie before the clip, each on its own grid, and each of their windows reads all of them."""

    items: tuple[Reference, ...]
    windows: tuple[Window, ...]
    name: str  # `references`, or `shot_2_references` for one shot's own

    @property
    def window(self) -> Geometry:
        return longest_of(self.windows)

    def recordings(self) -> dict[str, Recording]:
        recordings: list[Recording | None] = [part for item in self.items for part in (item.sound, item.frames)]
        labels = [f"{self.name} {label}" for reference in self.items for label in reference.labels]
        return dict(zip(labels, (recording for recording in recordings if recording), strict=True))

    def blocks(self, window: Window) -> list[Given]:
        return [reference.given for reference in self._read_in(window)]

    def latents(self, window: Window, encoded: Encoded, so_far: Streams | None) -> list[Floats]:
        return [encoded[f"{self.name} {label}"] for label in self.labels(window)]

    def shown(self, window: Window) -> list[Shown]:
        return [item for reference in self._read_in(window) for item in reference.shown()]

    def shown_rows(self, window: Window) -> int:
        return sum(reference.text_rows for reference in self._read_in(window))

    def labels(self, window: Window) -> list[str]:
        return [label for reference in self._read_in(window) for label in reference.labels]

    def copies(self) -> list[Copy]:
        return [Copy(item.copy_name, item.path, item.source, item.write_copy) for item in self.items]

    def _read_in(self, window: Window) -> tuple[Reference, ...]:
        return self.items if window in self.windows else ()

    def identity(self) -> dict[str, object]:
        return {self.name: [[reference.source.digest, astuple(reference.given)] for reference in self.items]}

    def description(self, config: TransformerConfig, rows: int) -> list[Line]:
        lines = []
        for facts in self.facts(config, rows):
            size = "" if facts["size"] is None else " at {}x{}".format(*facts["size"])
            cost = f"adds about {facts['rows']:,} rows, and {facts['added_cost']:.0%} to a dense forward"
            lines.append(("Reference", f"{' and '.join(facts['labels'])} {facts['path']}{size}: {cost}"))
        return lines

    def facts(self, config: TransformerConfig, rows: int) -> list[ReferenceFacts]:
        """Describes each reference, and what it alone would add to a dense forward. `rows` counts all references."""

        def rows_of(reference: Reference) -> int:
            return reference.text_rows + reference.given.rows(self.window)

        def arithmetic(count: int) -> float:
            return count * (config.matrix_weights("blocks.0") + 2 * count * config.inner)

        def size_of(frames: Frames | None) -> list[int] | None:
            return [frames.width, frames.height, frames.count] if frames else None

        without = rows - sum(map(rows_of, self.items))
        return [
            {
                "path": str(reference.path),
                "kind": reference.kind,
                "labels": list(reference.labels),
                "size": size_of(reference.frames),
                "rows": rows_of(reference),
                "added_cost": round(arithmetic(without + rows_of(reference)) / arithmetic(without) - 1, 3),
            }
            for reference in self.items
        ]


def open_references(
    asked: RequestSettings, entries: Sequence[str], windows: tuple[Window, ...], name: str, remarks: Remarks
) -> References:
    paths, clip = [user_path(entry) for entry in entries], longest_of(windows)
    if len(paths) > MOST_FILES:
        raise RequestError(f"references takes at most {MOST_FILES} files, and {paths[MOST_FILES]} is one more.")
    files, references = [probe(path) for path in paths], []
    _check_counts(files)
    _remark_on_lengths(files, clip.frames, len(windows), remarks.notes.append, remarks.warnings.append)
    numbers: Counter[str] = Counter()
    for number, file in enumerate(files, 1):
        reference = _open(file, f"{name}_{number}", asked, clip, remarks)
        numbers.update(reference.labels)
        references.append(replace(reference, labels=tuple(f"<{kind} {numbers[kind]}>" for kind in reference.labels)))
    return References(tuple(references), windows, name)


def _open(
    file: PictureFile | VideoFile | SoundFile, name: str, asked: RequestSettings, clip: Geometry, remarks: Remarks
) -> Reference:
    """Returns the reference, with labels that have no numbers yet."""
    path, source = file.path, source_of(file.path)
    if isinstance(file, PictureFile):
        picture = load_picture(path)
        remarks.warnings += picture.warnings
        size = source.size or picture.image.size
        source, still = replace(source, size=size), _picture(picture, path, size, clip, _picture_edge(asked, clip))

        def write_picture(copy: Path) -> None:
            is_enlarged = still.width > picture.image.width  # Then the picture itself is the smaller thing to keep.
            save_png(copy, np.array(picture.image) if is_enlarged else still.pixels[0])

        return Reference(path, source, "picture", ("Picture",), still, None, f"{name}.png", write_picture)

    if not source.is_whole and file.duration < (clip.frames - 0.5) / FPS:
        raise too_short(path, "references")
    source = replace(source, is_whole=source.is_whole and file.duration <= clip.frames / FPS)
    if isinstance(file, SoundFile):
        samples, rate = _sound(file, clip.frames)
        write = partial(write_sound, blocks=[samples], rate=rate, kind="wav")
        return Reference(path, source, "sound", ("Audio",), None, _waveform(samples, rate), f"{name}.wav", write)

    remarks.warnings += file.warnings
    size = source.size or (file.width, file.height)
    frames = _video(file, size, clip.frames, asked.reference_video_edge)
    sound = _sound(file.sound, clip.frames) if file.sound else None
    labels, waveform = (("Audio", "Video"), _waveform(*sound)) if sound else (("Video",), None)

    def write_video(copy: Path) -> None:
        write_exact_video(copy, frames.pixels, sound)

    return Reference(path, replace(source, size=size), "video", labels, frames, waveform, f"{name}.mov", write_video)


def _picture_edge(asked: RequestSettings, clip: Geometry) -> int | Literal["match"]:
    edge = asked.reference_image_edge
    if edge == "pika":  # Pika Flex was trained with smaller pictures on its 480p and 544p canvases.
        return 1024 if min(clip.width, clip.height) <= 544 else RELEASED_PICTURE_EDGE
    return RELEASED_PICTURE_EDGE if edge == "auto" else edge


def _check_counts(files: Sequence[PictureFile | VideoFile | SoundFile]) -> None:
    for kind, most in MOST_OF_A_KIND.items():
        paths = [file.path for file in files if _KINDS[type(file)] == kind]
        if len(paths) > most:
            raise RequestError(f"references takes at most {most} {kind}s, and {paths[most]} is one more. Leave it out.")


def _remark_on_lengths(
    files: Sequence[PictureFile | VideoFile | SoundFile], frames: int, windows: int, note: Say, warn: Say
) -> None:
    shortest, longest = TRAINED_SECONDS
    for kind in (VideoFile, SoundFile):
        used = []
        for file in (file for file in files if isinstance(file, kind) and not isinstance(file, PictureFile)):
            used.append(min(file.duration, frames / FPS))
            if file.duration > (frames + 1) / FPS:
                why = "which is the clip's own length" if windows == 1 else "and each window gets that same start"
                note(f"{file.path}: only its first {frames / FPS:.2f} s are read, {why}.")
            elif file.duration < shortest:
                warn(f"{file.path} lasts {file.duration:.1f} s. H3's references last {shortest} s or more.")
        if sum(used) > longest + 0.1:
            warn(f"The reference {_KINDS[kind]}s last {sum(used):.1f} s together. H3's limit is {longest} s.")


def _picture(picture: Picture, path: Path, size: Size, clip: Geometry, edge: int | Literal["match"]) -> Frames:
    _check_aspect(path, *size)
    scale = min(1, math.sqrt(clip.width * clip.height / math.prod(size))) if edge == "match" else edge / min(size)
    width, height = (nearest_side(side * scale) for side in size)
    return Frames(1, width, height, 1, lambda: fit_picture(picture.image, width, height, "stretch")[0][None])


def _video(video: VideoFile, original_size: Size, most_frames: int, edge: int) -> Frames:
    _check_aspect(video.path, *original_size)
    if video.frames <= VIDEO_STRIDE:
        raise RequestError(
            f"{video.path} lasts {video.duration:.2f} s, and a reference video needs {VIDEO_STRIDE + 1} frames at "
            f"{FPS} fps ({(VIDEO_STRIDE + 1) / FPS:.2f} s). Give a longer one, or one frame as a picture."
        )
    count = min(video.frames, most_frames)
    size = canvas_for(original_size[0] / original_size[1], VIDEO_AREA * edge, edge)
    encoded = count if count < MIN_FRAMES else round_down_frames(count)
    return Frames(count, *size, encoded, partial(read_video, video, count, *size))


def _sound(sound: SoundFile, frames: int) -> tuple[Floats, int]:
    samples, rate = read_audio(sound, 0, frames / FPS), sound.sample_rate
    if not samples.size:
        raise RequestError(f"{sound.path} has a sound track with nothing in it. Export it again.")
    return samples, rate


def _waveform(samples: Floats, rate: int) -> Waveform:
    return Waveform(-(-samples.shape[1] * AUDIO_LATENTS_PER_SECOND // rate), partial(resample, samples, rate))


def _check_aspect(path: Path, width: int, height: int) -> None:
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise RequestError(
            f"{path} is {width}x{height}, and a reference must be from 1:{MAX_ASPECT} to {MAX_ASPECT}:1. Crop it."
        )
