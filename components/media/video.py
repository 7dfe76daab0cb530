"""The first or last frames of a user's video, at 24 fps."""

from collections.abc import Iterator
from fractions import Fraction
from typing import cast

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from components.h3.geometry import FPS
from components.media.container import damaged, decode_from
from components.media.mp4 import EXACT_CONVERSION
from components.media.pictures import Fit, fit_picture
from components.media.probe import VideoFile

_UNSPECIFIED_MATRIX = 2  # ITU-T H.273


def read_video(
    video: VideoFile, count: int, width: int, height: int, *, last: bool = False, fit: Fit = "stretch"
) -> NDArray[np.uint8]:
    """The first or last `count` frames, or all if it has fewer, as upright RGB: (n, height, width, 3)."""
    count = min(count, video.frames)
    first = video.frames - count if last else 0
    pixels, reformatter = np.empty((count, height, width, 3), np.uint8), VideoReformatter()
    for frame, begin, end in _shown(video, first, first + count):
        image = _to_rgb(frame, reformatter)
        image = image if video.turn is None else image.transpose(video.turn)
        if fit != "stretch":  # which needs no square pixels
            image = image.resize((video.width, video.height), Image.Resampling.LANCZOS)
        pixels[begin - first : end - first] = fit_picture(image, width, height, fit)[0]
    return pixels


def _shown(video: VideoFile, first: int, stop: int) -> Iterator[tuple[av.VideoFrame, int, int]]:
    """Each frame that is shown between two slots, with its slots. A slot shows the latest frame that has started."""
    current, filled, until = None, first, video.clock.start
    for time, frame in decode_from(
        video.path, video.stream, video.clock.start + Fraction(first, FPS) if first else None
    ):
        slot = min(video.clock.slot(time), stop)
        if current is not None and slot > filled:
            yield current, filled, slot
            filled = slot
        if filled == stop:
            return
        current, until = cast(av.VideoFrame, frame), time + (frame.duration * video.clock.tick or 1 / video.clock.rate)
    if current is None or video.clock.slot(until) < stop - FPS // 2:
        raise damaged(video.path, f"its picture ends after {float(until - video.clock.start):.1f} s")
    yield current, filled, stop


def _to_rgb(frame: av.VideoFrame, reformatter: VideoReformatter) -> Image.Image:
    # Where a file names no matrix, players take BT.709 for HD and BT.601 below it. FFmpeg alone always takes BT.601.
    is_unnamed_hd = frame.colorspace == _UNSPECIFIED_MATRIX and (frame.width >= 1280 or frame.height > 576)
    rgb = reformatter.reformat(
        frame,
        format="rgb24",
        src_colorspace=Colorspace.ITU709 if is_unnamed_hd else None,
        src_color_range=ColorRange(frame.color_range),
        interpolation=EXACT_CONVERSION,
    )
    return Image.fromarray(rgb.to_ndarray())
