"""Previews: a linear map from a latent to its colour, fitted to a checkpoint's own decoder."""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from components.h3.config import VIDEO_CHANNELS
from components.h3.decoding import TILE_LATENTS, WINDOW_LATENTS
from components.h3.geometry import CHUNK_FRAMES, CHUNK_LATENTS, PIXELS_PER_LATENT
from components.h3.layout import Floats, Indices

FIT_VERSION = 1
STRIP_FRAMES = 6
ENLARGEMENT = 4
PATCH_LATENTS = 4

Bytes = NDArray[np.uint8]


def fit_colours(decode: Callable[[Floats], Iterable[Bytes]]) -> Floats:
    """[25, 3]: least squares of the decoded, pooled pixels against their latents and a constant."""
    random, patches = np.random.default_rng(0), TILE_LATENTS // PATCH_LATENTS
    # Like a real clip's, these latents are alike over some distance and time, and seldom leave the range of colours.
    coarse = (
        random.standard_normal((VIDEO_CHANNELS, 1, patches, patches)).repeat(PATCH_LATENTS, 2).repeat(PATCH_LATENTS, 3)
    )
    fine = random.standard_normal((VIDEO_CHANNELS, WINDOW_LATENTS, TILE_LATENTS, TILE_LATENTS))
    latents = (0.5 * coarse + 0.3 * fine).astype(np.float32)
    colours = pooled(np.concatenate(list(decode(latents))))
    inputs = np.concatenate([latents.reshape(VIDEO_CHANNELS, -1), np.ones((1, latents[0].size))]).T
    return np.asarray(np.linalg.lstsq(inputs, colours.reshape(-1, 3), rcond=None)[0], np.float32)


def pooled(frames: Bytes) -> Floats:
    """[frames, H, W, 3] to the mean colour under each latent, [T, H/16, W/16, 3]."""
    count, height = frames.shape[:2]
    cells = frames.reshape(count, height // PIXELS_PER_LATENT, PIXELS_PER_LATENT, -1, PIXELS_PER_LATENT, 3).mean((2, 4))
    covered = np.where(np.arange(count // CHUNK_FRAMES * CHUNK_LATENTS + 2) % CHUNK_LATENTS, 4, 1)
    sums = np.add.reduceat(cells, covered.cumsum() - covered)
    return np.asarray(sums / covered[:, None, None, None], dtype=np.float32)


def strip_frames(latent_frames: int) -> Indices:
    return np.linspace(0, latent_frames - 1, STRIP_FRAMES).round().astype(np.int64)


def strip(latents: Floats, colours: Floats) -> Bytes:
    """Evenly spaced frames of [24, T, h, w], side by side."""
    frames = np.tensordot(latents[:, strip_frames(latents.shape[1])], colours[:-1], axes=(0, 0)) + colours[-1]
    pixels: Bytes = np.concatenate(list(frames), axis=1).clip(0, 255).round().astype(np.uint8)
    return pixels.repeat(ENLARGEMENT, 0).repeat(ENLARGEMENT, 1)
