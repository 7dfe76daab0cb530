"""The decoder's waveform, made as long as the picture and safe to encode."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from components.errors import NumericError
from components.h3.geometry import FPS


@dataclass(frozen=True)
class Sound:
    samples: NDArray[np.float32]  # (2, n), within [-1, 1]
    sample_rate: int
    gain: float
    warnings: tuple[str, ...]


def fit_sound(waveform: NDArray[np.float32], frames: int, sample_rate: int) -> Sound:
    if not np.isfinite(waveform).all():
        raise NumericError(
            "The decoded sound holds NaN or Inf. Check the audio decoder's weights, or try another seed."
        )
    length = samples_in(frames, sample_rate)
    kept = waveform[:, :length]

    warnings = []
    if (kept == kept[:, :1]).all():
        warnings.append("The decoded waveform is constant, so the clip is silent.")
    peak = float(np.abs(kept).max(initial=1.0))
    if peak > 1:
        warnings.append(f"The sound peaked at {peak:.3g}, so a gain of {1 / peak:.3g} keeps it from clipping.")

    samples = np.zeros((2, length), np.float32)
    samples[:, : kept.shape[1]] = kept / peak
    return Sound(samples, sample_rate, 1 / peak, tuple(warnings))


def samples_in(frames: int, sample_rate: int) -> int:
    """Rounded up, in integers: with floats, a whole number of samples can come out one too many."""
    return -(-frames * sample_rate // FPS)
