"""This module runs TAEH3 in float32.

Each frame passes through all layers before the next, so memory does not grow with the clip.
"""

from collections.abc import Iterator

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from components.backends.mlx.arrays import all_finite, evaluated, from_torch
from components.backends.protocol import Tick
from components.h3.layout import Floats
from components.h3.tiny_decoder import FIRST, LAST, LATENT_LIMIT, STAGES, Stage, clip_chunks
from components.weights.formats.parts import Part
from components.weights.formats.tensor_io import read_weights


class TinyVideoDecoder:
    """Decodes latents with TAEH3, as [1, height, width, channels] frames."""

    def __init__(self, part: Part) -> None:
        self.weights = {
            name: from_torch((tensor.movedim(1, 3) if tensor.ndim == 4 else tensor).float().contiguous())
            for name, tensor in read_weights(part, part.tensors).items()
        }

    def decode(self, latents: Floats, tick: Tick) -> Iterator[NDArray[np.uint8]]:
        """Yields chunks of frames. Unlike the full decoder, it takes the transformer's normalised latents."""
        frames: Iterator[mx.array] = map(self._enter, latents.transpose(1, 2, 3, 0))
        for stage in STAGES:
            frames = self._stage(stage, frames)
        return clip_chunks(frames, latents.shape[1], self._to_pixels, tick)

    def kernels(self) -> dict[str, str]:
        return {"decoder": "tiny, mlx float32"}

    def preload(self) -> None:
        """Does nothing, because the weights are small and are on the device from the start."""

    def release(self) -> None:
        mx.clear_cache()

    def _enter(self, latent: Floats) -> mx.array:
        return _relu(self._convolve(FIRST, mx.tanh(mx.array(latent[None]) / LATENT_LIMIT) * LATENT_LIMIT))

    def _stage(self, stage: Stage, frames: Iterator[mx.array]) -> Iterator[mx.array]:
        earlier: dict[str, mx.array] = {}
        for x in frames:
            for block in stage.blocks:
                y = mx.concatenate([x, earlier.get(block, mx.zeros_like(x))], axis=-1)
                y = _relu(self._convolve(f"{block}.conv.0", y))
                y = _relu(self._convolve(f"{block}.conv.2", y))
                earlier[block], x = x, evaluated(_relu(x + self._convolve(f"{block}.conv.4", y)))
            # A 1x1 convolution gives the same before the enlargement as after it, for a quarter of the work.
            for frame in mx.split(self._convolve(stage.grow, x), stage.frames, axis=-1):
                yield evaluated(self._convolve(stage.narrow, mx.repeat(mx.repeat(frame, 2, axis=1), 2, axis=2)))

    def _to_pixels(self, x: mx.array) -> NDArray[np.uint8] | None:
        _, height, width, _ = x.shape
        patches = self._convolve(LAST, _relu(x)).reshape(height, width, 3, 2, 2)
        colours = patches.transpose(0, 3, 1, 4, 2).reshape(2 * height, 2 * width, 3)
        return np.array(mx.round(mx.clip(colours, 0, 1) * 255).astype(mx.uint8)) if all_finite(colours) else None

    def _convolve(self, name: str, x: mx.array) -> mx.array:
        kernel, bias = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        y = mx.conv2d(x, kernel, padding=kernel.shape[1] // 2)
        return y if bias is None else y + bias


def _relu(x: mx.array) -> mx.array:
    return mx.maximum(x, 0)
