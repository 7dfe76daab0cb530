"""The audio VAE's decoder, from mlx-vlm's modules. It stays in float32, because BF16 degrades it audibly."""

from collections.abc import Callable
from functools import partial

import mlx.core as mx
import numpy as np
from mlx_vlm.models.minimax_h3.audio_vae import MiniMaxH3AudioVAE
from mlx_vlm.models.minimax_h3.config import MiniMaxH3AudioVAEConfig

from components.h3.config import Shape
from components.h3.layout import Floats
from components.mlx_backend.arrays import evaluated
from components.mlx_backend.modules import parameter_shapes, read_array, reading_config, released_shapes, require
from components.weights.header import Part


def decode_audio(part: Part, latents: Floats) -> Floats:
    with reading_config("audio VAE"):
        vae = MiniMaxH3AudioVAE(MiniMaxH3AudioVAEConfig.from_dict(part.config))
    shapes = decoder_shapes(vae)
    require(part, shapes)
    weights = evaluated(vae.sanitize({name: read_array(part.tensors[name], mx.float32) for name in shapes}))
    vae.load_weights(list(weights.items()), strict=False)  # the encoder is never run
    # Each resampling filter unfolds its input twelvefold, so only a few may be pending at once.
    vae.decoder["resblocks"] = [partial(_run_now, block) for block in vae.decoder.resblocks]
    return np.stack([np.array(vae.decode(mx.array(channel[None])).sample[0, 0]) for channel in latents])


def decoder_shapes(vae: MiniMaxH3AudioVAE) -> dict[str, Shape]:
    """As released: kernels have their length last, and the decoder's are split into a direction and a gain."""
    shapes = released_shapes(vae.dec_in_proj, "dec_in_proj.")
    outputs, length, inputs = shapes["dec_in_proj.weight"]
    shapes["dec_in_proj.weight"] = (outputs, inputs, length)
    for name, shape in parameter_shapes(vae.decoder).items():
        if name.endswith(".weight"):
            outputs, length, inputs = shape
            kernel = (inputs, outputs, length) if name.startswith("ups.") else (outputs, inputs, length)
            shapes |= {f"decoder.{name}_v": kernel, f"decoder.{name}_g": (kernel[0], 1, 1)}
        else:
            shapes[f"decoder.{name}"] = shape
    return shapes


def _run_now(block: Callable[[mx.array], mx.array], x: mx.array) -> mx.array:
    return evaluated(block(x))
