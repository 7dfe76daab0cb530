"""Pictures and sound on their way to the VAEs. Their sizes are known at once, and they are read when first needed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from components.h3.geometry import AUDIO_LATENTS_PER_SECOND, CHUNK_FRAMES, latent_frames_in
from components.h3.layout import Floats
from components.latents import normalized_pixels, sample_posterior
from components.media.resampling import MODEL_RATE

Encoder = Callable[[Floats], Floats]  # a back end's, for that kind of recording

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

    @property
    def kind(self) -> str:
        return "picture" if self.count == 1 else "video"

    def encode(self, encoder: Encoder, tick: Callable[[int, int], None]) -> Floats:
        """Each chunk of a video is encoded on its own, and its last frame fills up the last chunk."""
        if self.kind == "picture":
            return sample_posterior(encoder(normalized_pixels(self.pixels))[0][:, None])
        starts, chunks = range(0, self.encoded, CHUNK_FRAMES), []
        for start in starts:
            pixels = self.pixels[np.arange(start, start + CHUNK_FRAMES).clip(max=self.encoded - 1)]
            chunks.append(encoder(np.ascontiguousarray(normalized_pixels(pixels).swapaxes(0, 1))))
            tick(len(chunks), len(starts))
        return sample_posterior(np.concatenate(chunks, axis=1)[:, : latent_frames_in(self.encoded)])


@dataclass(frozen=True, eq=False)
class Waveform:
    latents: int
    read: Callable[[], Floats]  # [2, n] at the model's rate
    kind: ClassVar[str] = "audio"

    @property
    def samples(self) -> Floats:
        """Cut, or padded with silence, to a whole number of latents."""
        kept = self.read()[:, : self.latents * SAMPLES_PER_LATENT]
        return np.pad(kept, ((0, 0), (0, self.latents * SAMPLES_PER_LATENT - kept.shape[1])))

    def encode(self, encoder: Encoder, tick: Callable[[int, int], None]) -> Floats:
        latents = encoder(self.samples)
        tick(1, 1)
        return latents


def still(pixels: NDArray[np.uint8]) -> Frames:
    return Frames(1, pixels.shape[1], pixels.shape[0], 1, lambda: pixels[None])
