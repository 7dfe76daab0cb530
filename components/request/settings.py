"""These are the top-level settings. `RequestSettings` says which clip is wanted, and `RunSettings` how it is made."""

import math
import os
import re
from dataclasses import dataclass
from typing import Annotated, Literal

import platformdirs

from components.cache.store import Cache
from components.h3.geometry import CHUNK_FRAMES, CHUNK_LATENTS, FPS, MAX_SIDE
from components.system.errors import RequestError
from components.system.fields import Kind, fields_of_kind
from components.system.files import user_path
from components.weights.adapters.settings import AdapterLayer

MAX_WINDOWS = 200
MIN_REFERENCE_EDGE = 64
RELEASED_PICTURE_EDGE = 2048
# These settings place something at the start of a film, so they do not hold once an earlier clip is put before it.
AT_THE_START = ("first_frame", "soundtrack_start")
# Each key's recorded value is dropped when the user sets the key that it maps to.
REPLACED_BY = {
    "prompt": "prompt_file",
    "frames": "duration",
    "windows": "duration",
    "width": "aspect_ratio",
    "height": "aspect_ratio",
    "shot_list": "shots",
    "remake_earlier": "continue_from",
    "soundtrack_start": "soundtrack",
}

_FILE = Kind.FILE | Kind.REQUEST | Kind.RESOLVED

REMOVED_KEYS = ("keep_loaded",)  # Runs of earlier releases recorded these, and they never changed a clip.


@dataclass(frozen=True, kw_only=True)
class Shot:
    """A shot is one row of a shot list. What it leaves out comes from the film's settings."""

    prompt: Annotated[str | None, Kind.TEXT] = None
    frames: int | None = None
    duration: float | None = None
    seed: int | None = None
    first_frame: Annotated[str | None, Kind.FILE, Kind.COPIED] = None
    last_frame: Annotated[str | None, Kind.FILE, Kind.COPIED] = None
    references: Annotated[tuple[str, ...] | None, Kind.FILE, Kind.COPIED] = None
    join: Literal["cut", "continue"] = "cut"

    def __post_init__(self) -> None:
        _check_length_and_seed(self.frames, self.duration, self.seed)
        if self.join == "continue" and self.first_frame:
            raise RequestError("A shot that continues the one before has no first_frame. Remove it, or join by a cut.")


@dataclass(frozen=True, kw_only=True)
class RequestSettings:
    prompt: Annotated[str | None, Kind.TEXT, Kind.REQUEST, Kind.RESOLVED] = None
    prompt_file: Annotated[str | None, _FILE] = None
    keyframe_opening: Annotated[bool, Kind.RESOLVED] = False
    seed: Annotated[int, Kind.REQUEST, Kind.RESOLVED] = 0
    # What the model is given:
    first_frame: Annotated[str | None, _FILE] = None
    last_frame: Annotated[str | None, _FILE] = None
    references: Annotated[tuple[str, ...] | None, _FILE, Kind.COPIED] = None
    keyframes: Annotated[tuple[str, ...] | None, _FILE, Kind.COPIED, Kind.TIMED] = None
    soundtrack: Annotated[str | None, _FILE, Kind.COPIED] = None
    soundtrack_start: Annotated[float | None, Kind.RESOLVED] = None
    continue_from: Annotated[str | None, _FILE, Kind.COPIED] = None
    remake_earlier: Annotated[bool, Kind.RESOLVED] = False
    shots: Annotated[str | None, _FILE] = None  # a file, whose rows become `shot_list`
    shot_list: Annotated[tuple[Shot, ...], Kind.REQUEST, Kind.RESOLVED] = ()
    fit: Annotated[Literal["crop", "pad", "stretch"], Kind.RESOLVED] = "crop"
    reference_image_edge: Annotated[int | Literal["auto", "match", "pika"], Kind.RESOLVED] = "auto"
    reference_video_edge: Annotated[int, Kind.RESOLVED] = 768
    # The size and the length:
    width: Annotated[int | None, Kind.RESOLVED] = None
    height: Annotated[int | None, Kind.RESOLVED] = None
    aspect_ratio: Annotated[str | float | None, Kind.RESOLVED] = None
    output_size: str | None = None
    frames: Annotated[int | None, Kind.RESOLVED] = None
    duration: Annotated[float | Literal["soundtrack"] | None, Kind.RESOLVED] = None
    windows: Annotated[int | None, Kind.RESOLVED] = None
    overlap: Annotated[int, Kind.RESOLVED] = 22

    def __post_init__(self) -> None:
        for key in fields_of_kind(RequestSettings, Kind.FILE):
            value = getattr(self, key)
            if value == "" or (isinstance(value, tuple) and "" in value):
                raise RequestError(f"{key} has an empty path. Give a file, or leave it out.")
        if None not in (self.prompt, self.prompt_file):
            raise RequestError("Give prompt or prompt_file, not both.")
        if None not in (self.width, self.height, self.aspect_ratio) and self.aspect_ratio != "auto":
            raise RequestError("Give at most two of width, height and aspect_ratio.")
        if self.duration == "soundtrack" and self.soundtrack is None:
            raise RequestError("duration=soundtrack needs a soundtrack. Give one, or a number of seconds.")
        _check_length_and_seed(self.frames, None if isinstance(self.duration, str) else self.duration, self.seed)
        if self.soundtrack_start is not None and not 0 <= self.soundtrack_start < 1e6:
            raise RequestError(f"soundtrack_start must be a time in seconds from 0, not {self.soundtrack_start}.")
        if self.output_size is not None and not _is_output_size(self.output_size):
            raise RequestError(
                f"output_size is a width and a height, such as 1920x1080, not {self.output_size}. "
                f"Each is even and from 16 to {MAX_SIDE}."
            )
        for key, most in (("reference_image_edge", RELEASED_PICTURE_EDGE), ("reference_video_edge", MAX_SIDE // 2)):
            edge = getattr(self, key)
            if isinstance(edge, int) and not MIN_REFERENCE_EDGE <= edge <= most:
                raise RequestError(f"{key} is a short edge from {MIN_REFERENCE_EDGE} to {most} pixels, not {edge}.")
        if self.windows is not None and not 1 <= self.windows <= MAX_WINDOWS:
            raise RequestError(f"windows must be from 1 to {MAX_WINDOWS}, not {self.windows}.")
        if self.overlap < 0 or self.overlap % CHUNK_FRAMES != CHUNK_LATENTS:
            raise RequestError(f"overlap must be 17n+5 frames, such as 5, 22 or 39, not {self.overlap}.")

    @property
    def output_sides(self) -> tuple[int, int] | None:
        """Returns the MP4's width and height, if they were asked for."""
        return _sides(self.output_size) if self.output_size else None


def _sides(size: str) -> tuple[int, int] | None:
    found = re.fullmatch(r"(\d{1,5})[xX\u00d7](\d{1,5})", size, re.ASCII)
    return (int(found[1]), int(found[2])) if found else None


def _is_output_size(size: str) -> bool:
    sides = _sides(size)
    return sides is not None and all(16 <= side <= MAX_SIDE and side % 2 == 0 for side in sides)


def _check_length_and_seed(frames: int | None, duration: float | None, seed: int | None) -> None:
    if duration is not None and not 0 < duration < math.inf:
        raise RequestError(f"duration must be a positive number of seconds, not {duration}.")
    if frames is not None and duration is not None and duration * FPS <= frames:
        raise RequestError("Give frames or duration, not both, unless the film is longer than one window of frames.")
    if seed is not None and not 0 <= seed < 2**64:
        raise RequestError(f"seed must be from 0 to 2^64 - 1, not {seed}.")


_UNSEEN = Kind.CIRCUMSTANCE | Kind.BOOKKEEPING


@dataclass(frozen=True)
class RunSettings:
    output_dir: Annotated[str | None, Kind.FILE, _UNSEEN, Kind.WHOLE_SWEEP] = None
    cache_dir: Annotated[str | None, Kind.FILE, _UNSEEN] = None
    cache_limit_gib: Annotated[float | None, _UNSEEN] = None
    replay: Annotated[str | None, Kind.FILE, _UNSEEN, Kind.WHOLE_SWEEP] = None
    requests: Annotated[str | None, Kind.FILE, Kind.CIRCUMSTANCE, Kind.REQUEST, Kind.WHOLE_SWEEP] = None
    name: Annotated[str | None, Kind.TEXT, Kind.CIRCUMSTANCE, Kind.REQUEST] = None
    dry_run: Annotated[bool, _UNSEEN, Kind.WHOLE_SWEEP] = False
    progress: Annotated[Literal["bar", "json", "none"], _UNSEEN, Kind.WHOLE_SWEEP] = "bar"
    optimized_metric: Annotated[str | tuple[str, ...] | None, _UNSEEN, Kind.WHOLE_SWEEP] = None
    baseline: Annotated[str | None, Kind.TEXT, _UNSEEN, Kind.WHOLE_SWEEP] = None
    preview: Annotated[bool, Kind.CIRCUMSTANCE] = False
    weight_cache: Annotated[bool, Kind.CIRCUMSTANCE] = True
    prompt_cache: Annotated[bool, Kind.CIRCUMSTANCE] = True
    reference: Annotated[bool, Kind.BOOKKEEPING] = False
    repeats: int = 1
    extra_adapters: Annotated[tuple[AdapterLayer, ...], Kind.RESOLVED] = ()

    def __post_init__(self) -> None:
        if self.repeats < 1:
            raise RequestError(f"repeats must be at least 1, not {self.repeats}.")
        if self.cache_limit_gib is not None and not 0 <= self.cache_limit_gib < 2**30:
            raise RequestError(f"cache_limit_gib must be a number of GiB, not {self.cache_limit_gib}.")

    @property
    def cache(self) -> Cache:
        folder = self.cache_dir or os.environ.get("H3RUN_CACHE_DIR") or platformdirs.user_cache_dir("h3run")
        limit_bytes = None if self.cache_limit_gib is None else int(self.cache_limit_gib * 2**30)
        return Cache(user_path(folder), limit_bytes)
