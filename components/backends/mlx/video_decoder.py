"""This module runs the video VAE's decoder, from mlx-vlm's modules, one chunk of 17 frames and one layer at a time."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

import mlx.core as mx
import numpy as np
from mlx_vlm.models.minimax_h3.config import MiniMaxH3VideoVAEConfig
from mlx_vlm.models.minimax_h3.visual_vae import MiniMaxH3VideoTransformerBlock, MiniMaxH3VideoVAE
from numpy.typing import NDArray

from components.backends.hardware import Holding
from components.backends.mlx.arrays import all_finite, dtype_name, evaluated, joined
from components.backends.mlx.layers import Layers
from components.backends.mlx.modules import load, reading_config, released_shapes
from components.backends.mlx.tiling import Tiling, cross_fade
from components.backends.protocol import Tick
from components.h3.decoding import KEPT_FRAMES, PIXEL_MEAN, PIXEL_STD, TRAILING_FRAMES, chunk_windows
from components.h3.geometry import PIXELS_PER_LATENT
from components.h3.layout import Floats
from components.system.errors import NumericError
from components.weights.formats.parts import Part
from components.weights.formats.tensor_io import require

Rotary = tuple[mx.array, mx.array]


class VideoDecoder:
    """Decodes video latents to frames. Only the layers' products use `dtype`, and all the rest is float32."""

    def __init__(self, part: Part, dtype: mx.Dtype, holding: Holding) -> None:
        with reading_config("video VAE"):
            config = MiniMaxH3VideoVAEConfig.from_dict(part.config)
            whole = MiniMaxH3VideoVAE(config)
        require(part, released_shapes(whole.decoder, "decoder."))
        self.dtype = dtype
        self.around_layers = MiniMaxH3VideoVAE(replace(config, decoder_num_layers=0))  # small, and so always in memory
        load(self.around_layers.post_quant_conv, part, "post_quant_conv.")
        load(self.around_layers.decoder, part, "decoder.")

        def load_layer(prefix: str) -> MiniMaxH3VideoTransformerBlock:
            heads, head_dim = config.decoder_num_attention_heads, config.decoder_attention_head_dim
            layer = MiniMaxH3VideoTransformerBlock(
                heads * head_dim, heads, head_dim, config.decoder_ffn_mult, config.decoder_norm_eps
            )
            return load(layer, part, prefix, lambda name: dtype if ".attn." in name or ".ff." in name else mx.float32)

        prefixes = [f"decoder.transformer_blocks.{index}." for index in range(config.decoder_num_layers)]
        self.layers = Layers(prefixes, lambda prefix: prefix, load_layer, holding)  # `load` reads a tensor at a time

    def decode(self, latents: Floats, tick: Tick) -> Iterator[NDArray[np.uint8]]:
        windows, tiling = chunk_windows(latents.shape[1]), Tiling(*latents.shape[2:])
        done = count(1)

        def run_layers(tiles: mx.array, rotary: Rotary) -> mx.array:
            for layer in self.layers:
                tiles = self._run_layer(layer, tiles, rotary)
                tick(next(done), len(windows) * len(self.layers))
            return tiles

        vae = self.around_layers
        vae.decoder["transformer_blocks"] = [run_layers]
        trailing = None
        for window in windows:
            chunk, next_trailing = _decode_window(vae, mx.array(latents[None, :, window]), tiling)
            if trailing is not None:
                chunk = cross_fade(trailing, chunk, trailing.shape[1], axis=-3)
            frames, trailing = _to_pixels(chunk), next_trailing
            del chunk
            yield frames
        assert trailing is not None
        yield _to_pixels(trailing)

    def kernels(self) -> dict[str, str]:
        return {"decoder": f"mlx {dtype_name(self.dtype)}"}

    def preload(self) -> None:
        self.layers.preload()

    def release(self) -> None:
        self.layers.release()

    def _run_layer(self, layer: MiniMaxH3VideoTransformerBlock, tiles: mx.array, rotary: Rotary) -> mx.array:
        """Passes all of a chunk's tiles through one layer, so that streaming reads it once a chunk."""
        shared_rotary = rotary[0][:1], rotary[1][:1]

        def run(x: mx.array) -> mx.array:
            x = x + layer.attn(layer.norm1(x).astype(self.dtype), shared_rotary) * layer.scale1
            return x + layer.ff(layer.norm2(x).astype(self.dtype)) * layer.scale2

        return joined(run(tiles[tile, None]) for tile in range(len(tiles)))


def _decode_window(vae: MiniMaxH3VideoVAE, latents: mx.array, tiling: Tiling) -> tuple[mx.array, mx.array]:
    """Returns a chunk's frames, and those that fade into the next chunk, as [3, frames, height, width]."""
    tiles = evaluated(vae.decoder(mx.concatenate(tiling.cut(vae.post_quant_conv(latents), 1))))
    chunk, trailing = (
        tiling.stitch([tiles[tile, :, frames] for tile in range(len(tiles))], PIXELS_PER_LATENT)
        for frames in (KEPT_FRAMES, TRAILING_FRAMES)
    )
    return chunk, trailing


def _to_pixels(frames: mx.array) -> NDArray[np.uint8]:
    if not all_finite(frames):
        raise NumericError("The video decoder gave NaN or Inf. Check the VAE's files, or use hardware.dtype=float32.")
    colours = mx.moveaxis(frames, 0, -1) * mx.array(PIXEL_STD) + mx.array(PIXEL_MEAN)
    return np.array(mx.contiguous(mx.round(mx.clip(colours, 0, 1) * 255).astype(mx.uint8)))
