"""Pictures and sound on their way to the VAEs. Their sizes are known at once, and they are read when first needed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from components.h3.geometry import AUDIO_LATENTS_PER_SECOND, CHUNK_FRAMES, latent_frames_in
from components.h3.layout import Floats
from components.latents import normalized_pixels
from components.media.resampling import MODEL_RATE

SAMPLES_PER_LATENT = MODEL_RATE // AUDIO_LATENTS_PER_SECOND


@dataclass(frozen=True, eq=False)
class Frames:
    count: int
    width: int
    height: int
    encoded: int  # how many of them, from the first, the VAE gets
    read: Callable[[], NDArray[np.uint8]]

    @cached_property
    def pixels(self) -> NDArray[np.uint8]:
        """[count, height, width, 3]"""
        return self.read()


@dataclass(frozen=True, eq=False)
class Waveform:
    latents: int
    read: Callable[[], Floats]  # [2, n] at the model's rate

    @property
    def samples(self) -> Floats:
        """Cut, or padded with silence, to a whole number of latents."""
        kept = self.read()[:, : self.latents * SAMPLES_PER_LATENT]
        return np.pad(kept, ((0, 0), (0, self.latents * SAMPLES_PER_LATENT - kept.shape[1])))


def video_moments(frames: Frames, encode_chunk: Callable[[Floats], Floats], tick: Callable[[int, int], None]) -> Floats:
    """Each chunk of 17 frames is encoded on its own. The last frame fills up the last chunk."""
    starts, chunks = range(0, frames.encoded, CHUNK_FRAMES), []
    for start in starts:
        pixels = frames.pixels[np.arange(start, start + CHUNK_FRAMES).clip(max=frames.encoded - 1)]
        chunks.append(encode_chunk(np.ascontiguousarray(normalized_pixels(pixels).swapaxes(0, 1))))
        tick(len(chunks), len(starts))
    return np.concatenate(chunks, axis=1)[:, : latent_frames_in(frames.encoded)]
