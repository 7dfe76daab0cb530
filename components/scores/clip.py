"""This module shows the scorers a finished clip: its frames one at a time, its sound, and where it cuts."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import cast

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from numpy.typing import NDArray

from components.h3.geometry import FPS
from components.media.container import open_container
from components.media.mp4 import EXACT_CONVERSION
from components.system.errors import RequestError

# It matches `[Shot 2] At 00:03.000, ...` and `[Shot 2] 1.2 to 2.4 seconds: ...`.
_SHOT_START = re.compile(r"\[Shot (\d+)\]\s*(?:(?:At|From)\s+)?(?:(\d+):)?(\d+(?:\.\d+)?)", re.IGNORECASE)
_CUT_TOLERANCE_SECONDS = 0.5
_THUMBNAIL_EDGE = 32
_LEAST_DEVIATION = 1.0  # in levels of luma, so that a flat frame's rounding is not blown up


class Frame:
    """Holds one frame. Each form of it is computed when a scorer first asks, and is then shared."""

    def __init__(self, index: int, decoded: av.VideoFrame, reformatter: VideoReformatter) -> None:
        self.index = index
        self._decoded, self._reformatter = decoded, reformatter

    @cached_property
    def luma(self) -> NDArray[np.uint8]:
        """Returns the brightness of each pixel, from 0 to 255."""
        # FFmpeg's grey is BT.601. Naming that for the source too keeps the luma that the file has.
        grey = self._reformatter.reformat(
            self._decoded,
            format="gray",
            src_colorspace=Colorspace.ITU601,
            dst_colorspace=Colorspace.ITU601,
            dst_color_range=ColorRange.JPEG,
        )
        return cast(NDArray[np.uint8], grey.to_ndarray())

    @cached_property
    def normalized(self) -> NDArray[np.float32]:
        """Returns the luma less its mean, over its standard deviation, so that exposure and contrast do not count."""
        values = self.luma.astype(np.float32)
        values -= values.mean()
        values /= max(float(np.sqrt(np.square(values).mean())), _LEAST_DEVIATION)
        return values

    def rgb(self) -> NDArray[np.uint8]:
        return cast(NDArray[np.uint8], self._decoded.to_ndarray(format="rgb24", interpolation=EXACT_CONVERSION))


@dataclass(frozen=True)
class Clip:
    path: Path
    prompt: str = ""
    joins: Sequence[int] = ()  # the frames that are known to follow a cut
    given_prompt: str = ""  # as the user wrote it, which a rewrite may have made into `prompt`

    def frames(self) -> Iterator[Frame]:
        reformatter = VideoReformatter()
        for index, decoded in enumerate(self._decoded_frames()):
            yield Frame(index, decoded, reformatter)

    @cached_property
    def frame_rate(self) -> float:
        with open_container(self.path) as container:
            return float(self._picture_of(container).average_rate or FPS)

    @cached_property
    def size(self) -> tuple[int, int]:
        """Returns the width and the height."""
        with open_container(self.path) as container:
            picture = self._picture_of(container)
            return picture.width, picture.height

    @cached_property
    def frame_count(self) -> int:
        with open_container(self.path) as container:
            return sum(packet.size > 0 for packet in container.demux(self._picture_of(container)))

    @cached_property
    def cuts(self) -> frozenset[int]:
        """Returns the frames that follow a cut.

        The model keeps the prompt's times only roughly, so each is moved to the largest change of picture near it.
        """
        announced = [
            60 * int(minutes or 0) + float(seconds)
            for number, minutes, seconds in _SHOT_START.findall(self.prompt)
            if int(number) > 1
        ]
        cuts = set(self.joins)
        changes = self._changes_by_frame() if announced else {}
        for seconds in announced:
            near = [index for index in changes if abs(index / self.frame_rate - seconds) <= _CUT_TOLERANCE_SECONDS]
            if near:
                cuts.add(max(near, key=changes.__getitem__))
        return frozenset(cuts)

    @cached_property
    def sound(self) -> tuple[NDArray[np.float32], int] | None:
        """Returns the samples, as (channels, n), and their rate, or None for a clip that has no sound track."""
        with open_container(self.path) as container:
            if not container.streams.audio:
                return None
            stream = container.streams.audio[0]
            converter = av.AudioResampler(format="fltp", layout="mono" if stream.channels == 1 else "stereo")
            blocks = [block.to_ndarray() for frame in container.decode(stream) for block in converter.resample(frame)]
            if not blocks:
                return None
            samples = np.concatenate(blocks, axis=1, dtype=np.float32)
            if stream.duration and stream.time_base:  # AAC pads its last block
                samples = samples[:, : round(stream.duration * stream.time_base * stream.rate)]
            return samples, stream.rate

    def _changes_by_frame(self) -> dict[int, float]:
        reformatter = VideoReformatter()
        thumbnails = (
            reformatter.reformat(frame, _THUMBNAIL_EDGE, _THUMBNAIL_EDGE, "rgb24").to_ndarray().astype(np.float32)
            for frame in self._decoded_frames()
        )
        pairs = enumerate(pairwise(thumbnails), 1)
        return {index: float(np.abs(after - before).mean()) for index, (before, after) in pairs}

    def _decoded_frames(self) -> Iterator[av.VideoFrame]:
        with open_container(self.path) as container:
            stream = self._picture_of(container)
            stream.thread_type = "AUTO"
            yield from container.decode(stream)

    def _picture_of(self, container: InputContainer) -> av.VideoStream:
        if not container.streams.video:
            raise RequestError(f"{self.path} has no picture. Give a video.")
        return container.streams.video[0]
