"""Writes decoded pictures and sound to new files, which carry nothing of the files that they came from."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import av
import numpy as np
from numpy.typing import NDArray

from components.h3.geometry import FPS
from components.media.mp4 import AudioTrack, as_url
from components.media.sound import Samples
from components.system.files import atomic

_SOUND_CODECS = {"wav": "pcm_f32le", "flac": "flac"}


def write_sound(path: Path, blocks: Iterable[Samples], rate: int, kind: Literal["wav", "flac"]) -> None:
    """Writes a WAV, which gives back exactly these samples, or a much smaller FLAC, which rounds them to 16 bits."""
    with atomic(path) as partial, av.open(as_url(partial), "w", format=kind) as container:
        AudioTrack(container, _SOUND_CODECS[kind], blocks, rate).finish()


def write_exact_video(path: Path, frames: NDArray[np.uint8], sound: tuple[Samples, int] | None) -> None:
    """Writes a QuickTime file that gives back exactly these RGB frames, and these samples at their rate."""
    with atomic(path) as partial, av.open(as_url(partial), "w", format="mov") as container:
        stream = container.add_stream("libx264rgb", rate=FPS, options={"qp": "0", "preset": "veryfast"})
        assert isinstance(stream, av.VideoStream)
        stream.height, stream.width, stream.pix_fmt = frames.shape[1], frames.shape[2], "rgb24"
        if sound and sound[0].size:
            AudioTrack(container, _SOUND_CODECS["wav"], [sound[0]], sound[1]).finish()
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
