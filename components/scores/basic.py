"""These scores need no model. They measure how the picture moves and looks, and the health of the sound."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from components.scores.scoring import Direction

if TYPE_CHECKING:
    from components.scores.clip import Clip, Frame

SILENCE_LUFS = -70.0  # the absolute gate of BS.1770
SILENCE_DB = -120.0


@dataclass(frozen=True)
class Motion:
    """Measures how much the picture changes from one frame to the next."""

    direction: Direction = "steady"

    def of_frames(self, recent: Sequence["Frame"]) -> float | None:
        if len(recent) < 2:
            return None
        change = recent[-1].normalized - recent[-2].normalized
        return float(np.abs(change, out=change).mean())


@dataclass(frozen=True)
class Jitter:
    """Measures how much that change itself changes, which even motion does not and flicker does."""

    direction: Direction = "lower"

    def of_frames(self, recent: Sequence["Frame"]) -> float | None:
        if len(recent) < 3:
            return None
        before, middle, after = (frame.normalized for frame in recent[-3:])
        change = before + after
        change -= middle
        change -= middle
        return float(np.abs(change, out=change).mean())


@dataclass(frozen=True)
class Detail:
    """Measures the variance of the picture's Laplacian. Blur lowers it, and grain raises it."""

    every: int = 8
    direction: Direction = "steady"

    def of_frames(self, recent: Sequence["Frame"]) -> float | None:
        if recent[-1].index % self.every:
            return None
        padded = np.pad(recent[-1].normalized, 1, mode="edge")
        neighbours = padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]
        return float((neighbours - 4 * recent[-1].normalized).var())


@dataclass(frozen=True)
class Brightness:
    """Measures the mean luma, from 0 to 255."""

    direction: Direction = "steady"

    def of_frames(self, recent: Sequence["Frame"]) -> float | None:
        return float(recent[-1].luma.mean())


@dataclass(frozen=True)
class Loudness:
    """Measures the integrated loudness of ITU-R BS.1770, in LUFS."""

    direction: Direction = "steady"

    def of_clip(self, clip: "Clip") -> float | None:
        import pyloudnorm  # It brings SciPy's signal module, which is slow to import.

        if clip.sound is None:
            return None
        samples, rate = clip.sound
        meter = pyloudnorm.Meter(rate)
        if samples.shape[1] <= meter.block_size * rate:
            return None
        return max(float(meter.integrated_loudness(samples.T)), SILENCE_LUFS)


@dataclass(frozen=True)
class ClippedShare:
    """Measures the share of the samples that reach full scale."""

    level: float = 0.999
    direction: Direction = "lower"

    def of_clip(self, clip: "Clip") -> float | None:
        if clip.sound is None:
            return None
        samples, _ = clip.sound
        return float(np.mean(np.abs(samples) >= self.level))


@dataclass(frozen=True)
class NoiseFloor:
    """Measures the level of the quiet moments, in decibels below full scale."""

    block_seconds: float = 0.05
    percentile: float = 10.0
    direction: Direction = "lower"

    def of_clip(self, clip: "Clip") -> float | None:
        if clip.sound is None:
            return None
        samples, rate = clip.sound
        block = round(self.block_seconds * rate)
        count = samples.shape[1] // block
        if not count:
            return None
        power = np.square(samples[:, : count * block]).reshape(len(samples), count, block).mean(axis=(0, 2))
        levels = 10 * np.log10(np.maximum(power, 10 ** (SILENCE_DB / 10)))
        return float(np.percentile(levels, self.percentile))
