"""This module measures how far a run lies from the exact run of the same request. It does not measure quality."""

import math
from itertools import zip_longest
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from components.media.mp4 import read_frames, read_sound
from components.system.errors import RequestError
from components.system.run_files import LATENTS, VIDEO

MAX_PSNR_DB = 100.0

_BT709_LUMA = np.array([0.2126, 0.7152, 0.0722], np.float32)
_SSIM_WINDOW, _SSIM_SIGMA = 11, 1.5
_SSIM_C1, _SSIM_C2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
_FFT_SIZE, _FFT_HOP = 1024, 256
_SPECTRUM_FLOOR = 1e-5  # 100 dB below a full-scale sine, so that inaudible bins do not dominate


def compare_runs(folder: Path, reference: Path) -> dict[str, float]:
    clip, reference_clip = folder / VIDEO, reference / VIDEO
    squared_errors, similarities = [], []
    for frame, exact in zip_longest(read_frames(clip), read_frames(reference_clip)):
        if frame is None or exact is None or frame.shape != exact.shape:
            raise _mismatch(folder, reference, "frame counts or sizes")
        squared_errors.append(_mean_squared_error(frame, exact))
        similarities.append(ssim(frame, exact))

    distances = {
        "psnr_db": _decibels(float(np.mean(squared_errors))),
        "ssim": float(np.mean(similarities)),
        "first_frame_psnr_db": _decibels(squared_errors[0]),
    }
    for stream in ("video", "audio"):
        latent, exact_latent = _read_latent(folder, stream), _read_latent(reference, stream)
        if latent.shape != exact_latent.shape:
            raise _mismatch(folder, reference, f"{stream} latent shapes")
        distances[f"{stream}_latent"] = _relative_l2(latent, exact_latent)

    (sound, rate), (exact_sound, exact_rate) = read_sound(clip), read_sound(reference_clip)
    if (sound.shape, rate) != (exact_sound.shape, exact_rate):
        raise _mismatch(folder, reference, "sound lengths or rates")
    return distances | {"audio_spectral_db": log_spectral_distance(sound, exact_sound)}


def psnr(a: NDArray[np.uint8], b: NDArray[np.uint8]) -> float:
    """Returns the PSNR in decibels, capped so that identical pictures give a number that JSON can hold."""
    return _decibels(_mean_squared_error(a, b))


def ssim(a: NDArray[np.uint8], b: NDArray[np.uint8]) -> float:
    """Returns the SSIM (Wang et al., 2004) of two RGB pictures' luma, over the windows that lie wholly inside."""
    x, y = a.astype(np.float32) @ _BT709_LUMA, b.astype(np.float32) @ _BT709_LUMA
    mean_x, mean_y = _window_means(x), _window_means(y)
    mean_product, mean_squares = mean_x * mean_y, mean_x**2 + mean_y**2
    covariance = _window_means(x * y) - mean_product
    variances = _window_means(x**2 + y**2) - mean_squares
    luminance = (2 * mean_product + _SSIM_C1) / (mean_squares + _SSIM_C1)
    structure = (2 * covariance + _SSIM_C2) / (variances + _SSIM_C2)
    return float(np.mean(luminance * structure, dtype=np.float64))


def log_spectral_distance(a: NDArray[np.float32], b: NDArray[np.float32]) -> float:
    """Returns the RMS over frequency of the level difference in decibels, averaged over time and channels."""
    difference = _spectrogram_db(a) - _spectrogram_db(b)
    return float(np.sqrt(np.mean(difference**2, axis=-1)).mean())


def _mean_squared_error(a: NDArray[np.uint8], b: NDArray[np.uint8]) -> float:
    return float(np.square(np.subtract(a, b, dtype=np.int32)).mean())


def _decibels(mean_squared_error: float) -> float:
    return min(MAX_PSNR_DB, 10 * math.log10(255**2 / mean_squared_error)) if mean_squared_error else MAX_PSNR_DB


def _window_means(plane: NDArray[np.floating]) -> NDArray[np.floating]:
    offsets = np.arange(_SSIM_WINDOW, dtype=np.float32) - _SSIM_WINDOW // 2
    weights = np.exp(-0.5 * (offsets / _SSIM_SIGMA) ** 2)
    weights /= weights.sum()
    # Windows that slide down the rows are matrices that BLAS can take, so each pass transposes for the next.
    for _ in range(2):
        plane = np.ascontiguousarray((sliding_window_view(plane, _SSIM_WINDOW, axis=0) @ weights).T)
    return plane


def _spectrogram_db(sound: NDArray[np.float32]) -> NDArray[np.float64]:
    window = np.hanning(_FFT_SIZE)
    padded = np.pad(sound, ((0, 0), (0, max(0, _FFT_SIZE - sound.shape[1]))))
    blocks = sliding_window_view(padded, _FFT_SIZE, axis=1)[:, ::_FFT_HOP]
    amplitudes = np.abs(np.fft.rfft(blocks * window)) * 2 / window.sum()
    return np.asarray(20 * np.log10(np.maximum(amplitudes, _SPECTRUM_FLOOR)))


def _relative_l2(values: NDArray[np.float64], exact: NDArray[np.float64]) -> float:
    return float(np.linalg.norm(values - exact)) / max(float(np.linalg.norm(exact)), 1e-12)


def _read_latent(folder: Path, stream: str) -> NDArray[np.float64]:
    path = folder / LATENTS
    try:
        with safe_open(path, framework="numpy") as file:
            return np.asarray(file.get_tensor(stream), np.float64)
    except (OSError, SafetensorError) as error:
        raise RequestError(f"Cannot read the {stream} latents in {path} ({error}). Render that run again.") from error


def _mismatch(folder: Path, reference: Path, what: str) -> RequestError:
    return RequestError(f"{folder} and {reference} have different {what}. Compare runs of the same request.")
