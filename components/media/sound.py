"""The decoder's waveform, made as long as the picture and safe to encode."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from components.errors import NumericError
from components.h3.geometry import FPS

_AUDIBLE_CLIPPING = 1e-4  # of the samples


@dataclass(frozen=True)
class Sound:
    samples: NDArray[np.float32]  # (2, n), within [-1, 1]
    sample_rate: int
    warnings: tuple[str, ...]
    gain: ClassVar[float] = 1.0  # loudness is never changed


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
    # The decoder ends in a clamp, so a sample at full scale is one that was cut off.
    if (clipped := np.count_nonzero(np.abs(kept) >= 1) / max(kept.size, 1)) >= _AUDIBLE_CLIPPING:
        warnings.append(
            f"The sound is clipped: {clipped:.2%} of its samples are at full scale. Likely causes are too few steps, "
            "a schedule or adapter strength that does not suit the weights, or a prompt that asks for loud sound."
        )

    samples = np.zeros((2, length), np.float32)
    samples[:, : kept.shape[1]] = kept.clip(-1, 1)
    return Sound(samples, sample_rate, tuple(warnings))


def samples_in(frames: int, sample_rate: int) -> int:
    """Rounded up, in integers: with floats, a whole number of samples can come out one too many."""
    return -(-frames * sample_rate // FPS)
