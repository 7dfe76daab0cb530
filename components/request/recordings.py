"""A recording is a picture, video or sound for the VAEs. Its size is known at once, and it is read when needed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from components.h3.geometry import AUDIO_LATENTS_PER_SECOND
from components.h3.layout import Floats
from components.media.sound import MODEL_RATE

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
        """Returns the frames, as [count, height, width, 3]."""
        return self.read()

    def load(self) -> NDArray[np.uint8]:
        return self.pixels

    @property
    def kind(self) -> str:
        return "picture" if self.count == 1 else "video"


@dataclass(frozen=True, eq=False)
class Waveform:
    latents: int
    read: Callable[[], Floats]  # [2, n] at the model's rate
    kind: ClassVar[str] = "audio"

    @property
    def samples(self) -> Floats:
        """Returns the samples, cut or padded with silence to a whole number of latents."""
        kept = self.read()[:, : self.latents * SAMPLES_PER_LATENT]
        return np.pad(kept, ((0, 0), (0, self.latents * SAMPLES_PER_LATENT - kept.shape[1])))

    def load(self) -> Floats:
        return self.samples


Recording = Frames | Waveform


def still(pixels: NDArray[np.uint8]) -> Frames:
    return Frames(1, pixels.shape[1], pixels.shape[0], 1, lambda: pixels[None])
