"""This module runs Qwen3-VL up to its 50th layer, from mlx-vlm's layers and vision tower."""

from typing import Any

import mlx.core as mx
import numpy as np
import torch
from mlx_vlm.models.qwen3_vl.config import TextConfig, VisionConfig
from mlx_vlm.models.qwen3_vl.language import Qwen3VLDecoderLayer, Qwen3VLRotaryEmbedding
from mlx_vlm.models.qwen3_vl.vision import VisionModel

from components.backends.hardware import Holding
from components.backends.mlx.arrays import evaluated, from_torch, to_torch
from components.backends.mlx.layers import Layers
from components.backends.mlx.modules import eager, load, read_array, reading_config, released_shapes
from components.backends.protocol import Seen, Tick
from components.h3.layout import Indices
from components.h3.prompt import TEXT_ENCODER_LAYERS, PromptTokens
from components.system.errors import RequestError
from components.system.memory import trim_host_memory
from components.weights.formats.parts import Part
from components.weights.formats.tensor_io import read_rows, require

EMBEDDINGS = "model.language_model.embed_tokens.weight"
LAYERS = [f"model.language_model.layers.{index}." for index in range(TEXT_ENCODER_LAYERS)]
VISION_TOWER = "model.visual."


class TextEncoder:
    """Encodes a prompt's tokens, with its layers kept wherever `holding` says."""

    def __init__(self, part: Part, dtype: mx.Dtype, holding: Holding) -> None:
        with reading_config("text encoder"):
            config = text_config(part.config)
            layer = Qwen3VLDecoderLayer(config, 0)
        require(part, {EMBEDDINGS: (config.vocab_size, config.hidden_size)})
        for prefix in LAYERS:
            require(part, released_shapes(layer, prefix))
        self.part, self.vocabulary, self.dtype = part, config.vocab_size, dtype
        self.rotary: Qwen3VLRotaryEmbedding = layer.self_attn.rotary_emb
        self.is_resident = holding.placement == "resident"
        self.table: mx.array | None = None

        def load_layer(prefix: str) -> Qwen3VLDecoderLayer:
            return load(Qwen3VLDecoderLayer(config, 0), part, prefix, lambda _: dtype)

        self.layers = Layers(LAYERS, lambda prefix: prefix, load_layer, holding)  # `load` reads a tensor at a time

    def encode(self, tokens: PromptTokens, seen: Seen | None, tick: Tick) -> torch.Tensor:
        x, picture_rows = self._embed(tokens.ids), mx.array(tokens.picture_rows, mx.int32)
        deepstack: list[mx.array] = []
        if seen:
            x[picture_rows], deepstack = seen
            mx.clear_cache()
            trim_host_memory()  # the tower's many small tensors would otherwise stay with the allocator
        # Without the angles, a layer on a Mac would launch a custom Metal kernel, even on the CPU device.
        angles = self.rotary(x, mx.array(tokens.positions[:, None], mx.int32))
        causal: Any = "causal"  # the layer's annotation omits the strings that MLX accepts
        layers = iter(self.layers)  # a loop variable would keep one layer in memory while the next is read
        for index in range(len(self.layers)):
            x = evaluated(next(layers)(x[None], causal, position_embeddings=angles)[0])
            if index < len(deepstack):
                x[picture_rows] += deepstack[index]
            tick(index + 1, len(self.layers))
        return to_torch(x)

    def preload(self) -> None:
        self._keep_table()
        self.layers.preload()

    def release(self) -> None:
        self.layers.release()

    def _keep_table(self) -> None:
        if self.is_resident and self.table is None:
            self.table = read_array(self.part, EMBEDDINGS, self.dtype)

    def _embed(self, ids: Indices) -> mx.array:
        if ids.max() >= self.vocabulary:
            raise RequestError(
                f"The tokenizer gave token {ids.max()}, but the text encoder knows only {self.vocabulary}. "
                "Take both from one model."
            )
        self._keep_table()
        if self.table is not None:
            return self.table[mx.array(ids, mx.int32)]
        distinct, places = np.unique(ids, return_inverse=True)
        return from_torch(read_rows(self.part, EMBEDDINGS, distinct)).astype(self.dtype)[mx.array(places, mx.int32)]


class VisionTower:
    """Turns a prompt's pictures into embeddings, and into features for the text encoder's first layers."""

    def __init__(self, part: Part, dtype: mx.Dtype) -> None:
        with reading_config("text encoder"):
            tower: Any = VisionModel(vision_config(part.config))
        load(tower, part, VISION_TOWER, lambda _: dtype)
        tower.blocks = list(map(eager, tower.blocks))
        self.tower, self.dtype = tower, dtype

    def __call__(self, tokens: PromptTokens) -> Seen:
        seen: Seen = evaluated(self.tower(mx.array(tokens.patches, self.dtype), mx.array(tokens.grids, mx.int32)))
        return seen


def text_config(config: dict[str, Any]) -> TextConfig:
    """Returns mlx-vlm's config for the text model.

    The released file has `rope_scaling` and `rope_theta`, while transformers now writes both into `rope_parameters`.
    """
    text = config["text_config"]
    rope = dict(text.get("rope_parameters") or text["rope_scaling"])
    theta = rope["rope_theta"] if "rope_theta" in rope else text["rope_theta"]
    values = text | {"rope_scaling": rope, "rope_theta": theta}
    return TextConfig.from_dict(values)  # type: ignore[no-any-return, no-untyped-call]


def vision_config(config: dict[str, Any]) -> VisionConfig:
    """Returns mlx-vlm's config for the tower, which it knows only by the released `model_type`."""
    values = config["vision_config"] | {"model_type": "qwen3_vl"}
    return VisionConfig.from_dict(values)  # type: ignore[no-any-return, no-untyped-call]
