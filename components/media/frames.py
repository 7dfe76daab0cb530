"""Turns a video's decoded frames into the pictures that a player shows."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache
from itertools import groupby
from typing import cast

import av
import numpy as np
from av.filter import Graph
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from components.media.colour import on_white
from components.media.container import Decoded
from components.media.hdr import ToneMapper, is_srgb
from components.media.mp4 import EXACT_CONVERSION

_UNSPECIFIED_MATRIX = 2  # ITU-T H.273


class FrameConverter:
    """Converts the frames of one video to opaque 8-bit RGB."""

    def __init__(self) -> None:
        self._reformatter = VideoReformatter()
        self._tone_mapper_for = lru_cache(maxsize=1)(ToneMapper)

    def __call__(self, frame: av.VideoFrame) -> Image.Image:
        if is_srgb(frame.color_primaries, frame.color_trc):
            colours = Image.fromarray(_as_rgb(frame, "rgb24", self._reformatter))
        else:
            colours = Image.fromarray(self._tone_mapped(frame))
        alpha = transparency_of(frame)
        return colours if alpha is None else on_white(colours, alpha)

    def _tone_mapped(self, frame: av.VideoFrame) -> NDArray[np.uint8]:
        tone_mapper = self._tone_mapper_for(frame.width, frame.height, frame.color_primaries, frame.color_trc)
        return tone_mapper(cast(NDArray[np.uint16], _as_rgb(frame, "rgb48le", self._reformatter)))


def transparency_of(frame: av.VideoFrame) -> Image.Image | None:
    """Returns the frame's alpha channel, or None if the frame is opaque."""
    if not frame.format.has_palette and not any(component.is_alpha for component in frame.format.components):
        return None
    alpha = _as_rgb(frame, "rgba", VideoReformatter())[..., 3]
    return Image.fromarray(alpha) if alpha.min() < 255 else None


def _as_rgb(frame: av.VideoFrame, pixel_format: str, reformatter: VideoReformatter) -> NDArray[np.generic]:
    # Where a file names no matrix, players take BT.709 for HD and BT.601 below it. FFmpeg alone always takes BT.601.
    is_unnamed_hd = frame.colorspace == _UNSPECIFIED_MATRIX and (frame.width >= 1280 or frame.height > 576)
    rgb = reformatter.reformat(
        frame,
        format=pixel_format,
        src_colorspace=Colorspace.ITU709 if is_unnamed_hd else None,
        src_color_range=ColorRange(frame.color_range),
        interpolation=EXACT_CONVERSION,
    )
    return rgb.to_ndarray()


def deinterlaced(frames: Iterable[Decoded[av.VideoFrame]]) -> Iterator[Decoded[av.VideoFrame]]:
    """Yields one whole picture for each frame. Those that are not interlaced pass through untouched."""

    def kind_of(decoded: Decoded[av.VideoFrame]) -> tuple[bool, int, int, str]:
        frame = decoded.frame
        return frame.interlaced_frame, frame.width, frame.height, frame.format.name

    for (is_interlaced, width, height, pixel_format), run in groupby(frames, kind_of):
        if is_interlaced:
            yield from _through_bwdif(run, width, height, pixel_format)
        else:
            yield from run


def _through_bwdif(
    frames: Iterable[Decoded[av.VideoFrame]], width: int, height: int, pixel_format: str
) -> Iterator[Decoded[av.VideoFrame]]:
    """Runs FFmpeg's deinterlacer, which gives each frame back once it has seen the next."""
    graph = Graph()
    source = graph.add_buffer(width=width, height=height, format=av.VideoFormat(pixel_format), time_base=Fraction(1))
    graph.link_nodes(source, graph.add("bwdif", "mode=send_frame"), graph.add("buffersink")).configure()
    waiting: deque[Decoded[av.VideoFrame]] = deque()

    def finished() -> Iterator[Decoded[av.VideoFrame]]:
        with suppress(av.BlockingIOError, av.EOFError):
            while True:
                whole = cast(av.VideoFrame, graph.pull())
                yield replace(waiting.popleft(), frame=whole)

    for number, decoded in enumerate(frames):
        decoded.frame.pts = number  # the filter drops a frame that has no timestamp
        waiting.append(decoded)
        graph.push(decoded.frame)
        yield from finished()
    graph.push(None)
    yield from finished()
