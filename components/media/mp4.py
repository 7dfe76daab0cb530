"""Writes the clip while it is still being decoded, and reads it back."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, cast

import av
import numpy as np
from av.container import InputContainer, OutputContainer
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, Interpolation, VideoReformatter
from numpy.typing import NDArray

from components.h3.geometry import FPS
from components.media.sound import Mix, SampleReader, Samples, Sound, samples_in
from components.system.errors import RequestError
from components.system.files import atomic

# Without cpu-independent, the rate control of x264 gives different bytes from run to run on AVX-512.
_X264_OPTIONS = {"preset": "faster", "x264-params": "cpu-independent=1"}
_AAC_BITS_PER_SECOND = 192_000
_MAX_QUEUED_FRAMES = 48
# Without these flags swscale takes shortcuts that darken the picture and differ between processors.
EXACT_CONVERSION = (
    Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT | Interpolation.BITEXACT
)


class Quality(NamedTuple):
    crf: int
    pixel_format: str


FOR_PLAYERS = Quality(18, "yuv420p")
# Halving the colours' resolution a second time would cost about 3 dB, however low the CRF.
FOR_CODING_AGAIN = Quality(10, "yuv444p")


def write_mp4(
    path: Path,
    chunks: Iterable[NDArray[np.uint8]],
    width: int,
    height: int,
    sound: Sound | Mix | None,
    quality: Quality = FOR_PLAYERS,
) -> None:
    """Encodes chunks of RGB frames, each (n, height, width, 3). `chunks` is iterated on the calling thread."""
    with (
        atomic(path) as partial,
        av.open(as_url(partial), "w", format="mp4", container_options={"movflags": "+faststart"}) as container,
    ):
        encoder = _Encoder(container, width, height, sound, quality)
        # The copy lets the producer reuse its buffer while frames wait in the queue.
        _consume_in_background(encoder.add_frame, (frame.copy() for chunk in chunks for frame in chunk))
        encoder.finish()


def read_frames(path: Path) -> Iterator[NDArray[np.uint8]]:
    """Yields a rendered clip's RGB frames, each (height, width, 3)."""
    reformatter = VideoReformatter()
    with _open_clip(path) as container:
        if not container.streams.video:
            raise RequestError(f"{path} has no picture. Render it again.")
        for frame in container.decode(video=0):
            rgb = reformatter.reformat(frame, format="rgb24", interpolation=EXACT_CONVERSION)
            yield cast(NDArray[np.uint8], rgb.to_ndarray())


def read_sound(path: Path) -> tuple[NDArray[np.float32], int]:
    """Returns a rendered clip's samples, as (2, n), and their rate."""
    with _open_clip(path) as container:
        if not container.streams.audio:
            raise RequestError(f"{path} has no sound. Render it again.")
        stream = container.streams.audio[0]
        samples = np.concatenate([frame.to_ndarray() for frame in container.decode(stream)], axis=1, dtype=np.float32)
        # AAC pads its last block; the track's duration, which MP4 counts in samples, says where the sound ends.
        return samples[:, : stream.duration], stream.rate


class _Encoder:
    """Encodes frames as H.264, along with the sound that belongs to them."""

    def __init__(
        self, container: OutputContainer, width: int, height: int, sound: Sound | Mix | None, quality: Quality
    ) -> None:
        self._container = container
        self._reformatter = VideoReformatter()
        self._pixel_format = quality.pixel_format
        self._frames_written = 0
        self._video = container.add_stream("libx264", rate=FPS, options={"crf": str(quality.crf), **_X264_OPTIONS})
        codec = self._video.codec_context
        codec.width, codec.height, codec.pix_fmt = width, height, quality.pixel_format
        codec.colorspace, codec.color_range = Colorspace.ITU709, ColorRange.MPEG
        codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        codec.thread_type = "FRAME"
        self._sound_track = None
        if sound:
            self._sound_track = AudioTrack(container, "aac", sound.blocks(), sound.sample_rate)
            self._sound_track.stream.bit_rate = _AAC_BITS_PER_SECOND

    def add_frame(self, pixels: NDArray[np.uint8]) -> None:
        expected = (self._video.height, self._video.width, 3)
        if pixels.shape != expected:
            raise ValueError(f"A frame has shape {pixels.shape}, not {expected}.")
        frame = self._reformatter.reformat(
            av.VideoFrame.from_numpy_buffer(pixels, format="rgb24"),
            format=self._pixel_format,
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
            interpolation=EXACT_CONVERSION,
        )
        frame.pts = self._frames_written
        self._frames_written += 1
        self._container.mux(self._video.encode(frame))
        if self._sound_track:
            self._sound_track.write_until(self._frames_written)

    def finish(self) -> None:
        if not self._frames_written:
            raise ValueError("A clip needs at least one frame.")
        self._container.mux(self._video.encode(None))
        if self._sound_track:
            self._sound_track.finish()


class AudioTrack:
    """Adds a stereo stream to a file, and encodes the blocks of samples into it."""

    def __init__(self, container: OutputContainer, codec: str, blocks: Iterable[Samples], rate: int) -> None:
        self.stream = cast(av.AudioStream, container.add_stream(codec, rate=rate, layout="stereo"))
        self._container = container
        self._rate, self._reader = rate, SampleReader(blocks)
        self._samples_written = 0

    def write_until(self, frames: int) -> None:
        """Keeps the sound in step with the picture, so that a player can start before it has the whole file."""
        self._write(self._reader.take(samples_in(frames, self._rate) - self._samples_written))

    def finish(self) -> None:
        """Writes all the sound that is left."""
        while (rest := self._reader.take(self._rate)).size:
            self._write(rest)
        self._container.mux(self.stream.encode(None))

    def _write(self, samples: NDArray[np.float32]) -> None:
        if not samples.size:
            return
        block = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), format="fltp", layout="stereo")
        block.sample_rate, block.pts = self._rate, self._samples_written
        self._samples_written += block.samples
        self._container.mux(self.stream.encode(block))


def _consume_in_background(consume: Callable[[NDArray[np.uint8]], None], frames: Iterable[NDArray[np.uint8]]) -> None:
    """Hands each frame to `consume` on another thread. A failure on either thread drops the queue and is raised."""
    worker = ThreadPoolExecutor(max_workers=1, thread_name_prefix="mp4")
    queued: deque[Future[None]] = deque()

    def consume_after(previous: Future[None] | None, frame: NDArray[np.uint8]) -> None:
        if previous:
            previous.result()  # FFmpeg crashes if it is given more after a failed write
        consume(frame)

    try:
        for frame in frames:
            queued.append(worker.submit(consume_after, queued[-1] if queued else None, frame))
            while queued and (queued[0].done() or len(queued) > _MAX_QUEUED_FRAMES):
                queued.popleft().result()
        for remaining in queued:
            remaining.result()
    finally:
        worker.shutdown(cancel_futures=True)


@contextmanager
def _open_clip(path: Path) -> Iterator[InputContainer]:
    try:
        with av.open(as_url(path), "r", format="mp4") as container:
            yield container
    except av.FFmpegError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}. Render it again.") from error


def as_url(path: Path) -> str:
    """Names a file for FFmpeg, which would take a folder named like "12:30" for a protocol."""
    return f"file:{path}"
