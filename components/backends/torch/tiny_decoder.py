"""This module runs TAEH3.

Each frame passes through all layers before the next, so memory does not grow with the clip.
"""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from components.backends.protocol import Tick
from components.h3.layout import Floats
from components.h3.tiny_decoder import FIRST, LAST, LATENT_LIMIT, STAGES, Stage, clip_chunks
from components.weights.formats.parts import Part
from components.weights.formats.tensor_io import read_weights


class TinyVideoDecoder:
    """Decodes latents with TAEH3, as [1, channels, height, width] frames.

    All weights and activations have `dtype`. Its author runs it in float16.
    """

    def __init__(self, part: Part, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.weights = {name: t.to(device, self.dtype) for name, t in read_weights(part, part.tensors).items()}

    def decode(self, latents: Floats, tick: Tick) -> Iterator[NDArray[np.uint8]]:
        """Yields chunks of frames. Unlike the full decoder, it takes the transformer's normalised latents."""
        frames: Iterator[Tensor] = map(self._enter, torch.from_numpy(latents).to(self.device).unbind(1))
        for stage in STAGES:
            frames = self._stage(stage, frames)
        return clip_chunks(frames, latents.shape[1], self._to_pixels, tick)

    def kernels(self) -> dict[str, str]:
        return {"decoder": f"tiny, torch {str(self.dtype).removeprefix('torch.')}"}

    def preload(self) -> None:
        """Does nothing, because the weights are small and are on the device from the start."""

    def release(self) -> None:
        """Does nothing, because the weights stay on the device for as long as the decoder is kept."""

    def _enter(self, latent: Tensor) -> Tensor:
        limited = torch.tanh(latent[None] / LATENT_LIMIT) * LATENT_LIMIT
        return self._convolve(FIRST, limited.to(self.dtype)).relu_()

    def _stage(self, stage: Stage, frames: Iterator[Tensor]) -> Iterator[Tensor]:
        earlier: dict[str, Tensor] = {}
        for x in frames:
            for block in stage.blocks:
                y = torch.cat([x, earlier[block] if block in earlier else torch.zeros_like(x)], dim=1)
                y = self._convolve(f"{block}.conv.0", y).relu_()
                y = self._convolve(f"{block}.conv.2", y).relu_()
                earlier[block], x = x, self._convolve(f"{block}.conv.4", y).add_(x).relu_()
            # A 1x1 convolution gives the same before the enlargement as after it, for a quarter of the work.
            for frame in self._convolve(stage.grow, x).chunk(stage.frames, dim=1):
                yield self._convolve(stage.narrow, functional.interpolate(frame, scale_factor=2))

    def _to_pixels(self, x: Tensor) -> NDArray[np.uint8] | None:
        """Returns a frame as bytes, or None if it has a NaN or an Inf."""
        colours = functional.pixel_shuffle(self._convolve(LAST, x.relu()), 2)[0].permute(1, 2, 0).float()
        if not colours.isfinite().all():
            return None
        return colours.clamp_(0, 1).mul_(255).round_().to(torch.uint8).contiguous().cpu().numpy()

    def _convolve(self, name: str, x: Tensor) -> Tensor:
        return functional.conv2d(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"), padding="same")
