"""This module runs the audio VAE's encoder and decoder, from mlx-vlm's modules.

They stay in float32, as BF16 degrades the sound audibly.
"""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn.layers.base import Module
from mlx_vlm.models.minimax_h3.audio_vae import (
    MiniMaxH3AudioAttnProjection,
    MiniMaxH3AudioBigVGANDecoder,
    MiniMaxH3AudioConv1d,
    MiniMaxH3AudioEncoder,
    MiniMaxH3AudioVAE,
)
from mlx_vlm.models.minimax_h3.config import MiniMaxH3AudioVAEConfig

from components.backends.mlx.arrays import evaluated
from components.backends.mlx.audio_layers import AntiAliasedSnake, Upsampler
from components.backends.mlx.modules import eager, parameter_shapes, read_array, reading_config
from components.h3.config import Shape
from components.h3.layout import Floats
from components.weights.formats.parts import Part
from components.weights.formats.tensor_io import require


class AudioEncoder(Module):
    """Encodes one channel of a waveform to latents."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        sizes = asdict(MiniMaxH3AudioVAEConfig()) | config
        width, channels = sizes["latent_dim"], sizes["latent_channels"]
        self.encoder = MiniMaxH3AudioEncoder(sizes["encoder_dim"], sizes["encoder_rates"], width)
        self.pre_block = MiniMaxH3AudioAttnProjection(width, channels, sizes["num_attention_heads"])
        self.mean_proj = MiniMaxH3AudioConv1d(channels, channels, 1)

    def __call__(self, samples: mx.array) -> mx.array:
        features = self.encoder(samples[None, None]).swapaxes(1, 2)
        return self.mean_proj(self.pre_block(features).swapaxes(1, 2))[0]


class AudioDecoder(Module):
    """Decodes one channel's latents to a waveform."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # mlx-vlm's config class would refuse some sizes of the encoder, which is never built.
        sizes: Any = SimpleNamespace(**asdict(MiniMaxH3AudioVAEConfig()) | config)
        self.dec_in_proj = MiniMaxH3AudioConv1d(sizes.latent_channels, sizes.latent_dim, 1)
        self.decoder = MiniMaxH3AudioBigVGANDecoder(sizes)

    def __call__(self, latents: mx.array) -> mx.array:
        return self.decoder(self.dec_in_proj(latents[None]))[0, 0]


def audio_encoder(part: Part) -> Callable[[Floats], Floats]:
    """Loads the encoder, and returns a function from waveforms to latents."""
    with reading_config("audio VAE"):
        model = AudioEncoder(part.config)
    _load_weights(model, part)
    stack: Any = model.encoder
    stack["block"] = list(map(eager, stack.block))
    return partial(_run_each_channel, model)


def audio_decoder(part: Part) -> Callable[[Floats], Floats]:
    """Loads the decoder, and returns a function from latents to waveforms."""
    with reading_config("audio VAE"):
        model = AudioDecoder(part.config)
    _load_weights(model, part)
    for block in model.decoder.resblocks:
        block["activations"] = list(map(AntiAliasedSnake, block.activations))
    model.decoder.activation_post = AntiAliasedSnake(model.decoder.activation_post)  # type: ignore[assignment]
    model.decoder["ups"] = [[Upsampler(layer)] for (layer,) in model.decoder.ups]
    return partial(_run_each_channel, model)


def released_audio_shapes(model: Module) -> dict[str, Shape]:
    """Returns the shapes of the model's weights in the released files.

    There, kernels have their length last. Those in `encoder` and `decoder` are split into a direction and a gain.
    """
    shapes = parameter_shapes(model)
    kernel_names = [name for name, shape in shapes.items() if name.endswith(".weight") and len(shape) == 3]
    for name in kernel_names:
        outputs, length, inputs = shapes.pop(name)
        kernel = (inputs, outputs, length) if name.startswith("decoder.ups.") else (outputs, inputs, length)
        if name.startswith(("encoder.", "decoder.")):
            shapes |= {f"{name}_v": kernel, f"{name}_g": (kernel[0], 1, 1)}
        else:
            shapes[name] = kernel
    return shapes


def _load_weights(model: Module, part: Part) -> None:
    shapes = released_audio_shapes(model)
    require(part, shapes)
    weights = MiniMaxH3AudioVAE.sanitize({name: read_array(part, name, mx.float32) for name in shapes})
    model.load_weights([(name, evaluated(weight)) for name, weight in weights.items()])


def _run_each_channel(model: AudioEncoder | AudioDecoder, channels: Floats) -> Floats:
    return np.stack([np.array(model(mx.array(channel))) for channel in channels])
