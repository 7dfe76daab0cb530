"""This module runs the video VAE's encoder on pictures and on chunks of video, from mlx-vlm's modules, in float32."""

from collections.abc import Callable
from functools import partial

import mlx.core as mx
import numpy as np
from mlx_vlm.models.minimax_h3.config import MiniMaxH3VideoVAEConfig
from mlx_vlm.models.minimax_h3.visual_vae import MiniMaxH3VideoCausalConv3d, MiniMaxH3VideoVAE

from components.backends.mlx import chunks
from components.backends.mlx.arrays import evaluated, joined
from components.backends.mlx.modules import eager, load, reading_config
from components.backends.mlx.tiling import Tiling
from components.h3.geometry import PIXELS_PER_LATENT
from components.h3.layout import Floats
from components.system.memory import trim_host_memory
from components.weights.formats.parts import Part


def picture_encoder(part: Part) -> Callable[[Floats], Floats]:
    """Loads the encoder, and returns a function from pictures to their latents' means and log-variances."""
    vae = _load_encoder(part, single_frames=True)
    return lambda pictures: np.stack([_encode(vae, picture[:, None])[:, 0] for picture in pictures])


def video_encoder(part: Part) -> Callable[[Floats], Floats]:
    """Loads the encoder, and returns a function from a chunk of frames to its latents' means and log-variances."""
    return partial(_encode, _load_encoder(part, single_frames=False))


def _encode(vae: MiniMaxH3VideoVAE, frames: Floats) -> Floats:
    """Encodes [3, frames, height, width] pixels, one tile at a time."""
    tiling = Tiling(*(side // PIXELS_PER_LATENT for side in frames.shape[2:]))
    tiles = tiling.cut(mx.array(frames[None]), PIXELS_PER_LATENT)
    return np.array(tiling.stitch([evaluated(vae.quant_conv(vae.encoder(tile))[0]) for tile in tiles], 1))


class ConvolutionInPieces:
    """Runs a causal 3-D convolution a few frames at a time.

    Metal runs a Winograd convolution for each time tap, and keeps scratch memory of several times the input for each.
    """

    def __init__(self, convolution: MiniMaxH3VideoCausalConv3d) -> None:
        self.convolution, self.leading_zeros = convolution, convolution.temporal_padding
        convolution.temporal_padding = 0  # Only the first pieces need it.

    def __call__(self, x: mx.array) -> mx.array:
        """Takes and returns [batch, channels, frames, height, width]."""
        mx.eval(x)
        _, inputs, frames, height, width = x.shape
        outputs, taps = self.convolution.weight.shape[:2]
        stride = self.convolution.stride[0]

        def convolve(span: slice) -> mx.array:
            first = span.start * stride - self.leading_zeros
            stop = (span.stop - 1) * stride - self.leading_zeros + taps
            zeros_before = [(0, 0), (0, 0), (max(0, -first), 0), (0, 0), (0, 0)]
            return mx.moveaxis(self.convolution(mx.pad(x[:, :, max(0, first) : stop], zeros_before)), 1, -1)

        result_frames = (frames + self.leading_zeros - taps) // stride + 1
        frames_at_once = max(1, chunks.CONVOLVED_VALUES // (max(inputs, outputs) * height * width))
        return mx.moveaxis(joined(map(convolve, chunks.even_chunks(result_frames, frames_at_once)), axis=1), -1, 1)


def _load_encoder(part: Part, single_frames: bool) -> MiniMaxH3VideoVAE:
    """Loads the video VAE's encoder.

    With `single_frames`, each causal convolution keeps only its last time slice, because it sees only zeros before a
    lone frame.
    """
    with reading_config("video VAE"):
        vae = MiniMaxH3VideoVAE(MiniMaxH3VideoVAEConfig.from_dict(part.config))
    load(vae.encoder, part, "encoder.")
    load(vae.quant_conv, part, "quant_conv.")
    for module in vae.encoder.modules():
        if single_frames and isinstance(module, MiniMaxH3VideoCausalConv3d):
            module.weight, module.temporal_padding = evaluated(mx.contiguous(module.weight[:, -1:])), 0
    for module in vae.encoder.modules():
        for name, child in list(module.items()):
            if isinstance(child, MiniMaxH3VideoCausalConv3d):
                module[name] = eager(child) if single_frames else ConvolutionInPieces(child)
    trim_host_memory()
    return vae
