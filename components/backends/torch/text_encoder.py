"""This module runs Qwen3-VL up to its 50th layer, from the modules of `transformers`."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Qwen3VLConfig, vision_utils
from transformers.models.qwen3_vl.modeling_qwen3_vl import (
    Qwen3VLTextDecoderLayer,
    Qwen3VLTextRotaryEmbedding,
    Qwen3VLVisionModel,
)

from components.backends.hardware import Holding
from components.backends.protocol import Seen, Tick
from components.backends.torch.attention.dense import without_cudnn
from components.backends.torch.modules import StoredLayers, load, without_weights
from components.h3.layout import Indices
from components.h3.prompt import TEXT_ENCODER_LAYERS, PromptTokens
from components.weights.formats.parts import Part
from components.weights.formats.tensor_io import read_rows, read_weights

TEXT = "model.language_model."
TABLE = f"{TEXT}embed_tokens.weight"


class TextEncoder:
    """Encodes a prompt's tokens, with its layers kept wherever `holding` says."""

    def __init__(self, part: Part, device: torch.device, dtype: torch.dtype, holding: Holding) -> None:
        self.part, self.device, self.dtype = part, device, dtype
        text_config = _config(part).text_config
        self.layer = without_weights(lambda: Qwen3VLTextDecoderLayer(text_config, 0))
        self.no_weights = self.layer.state_dict()
        prefixes = [f"{TEXT}layers.{index}." for index in range(TEXT_ENCODER_LAYERS)]
        self.stored = StoredLayers(self.layer, part, prefixes, lambda name: dtype)
        self.layers = self.stored.placed(self.stored.cast, device, holding)
        self.rotary = Qwen3VLTextRotaryEmbedding(text_config).to(device)
        self.keeps_table = holding.placement == "resident" or holding.on_host
        self.table: Tensor | None = None  # on the host

    @torch.no_grad()
    @without_cudnn()
    def encode(self, tokens: PromptTokens, seen: Seen | None, tick: Tick) -> Tensor:
        """Returns the hidden states on the host. `seen` is the vision tower's output for the prompt's pictures."""
        x = self._embed(tokens.ids).to(self.device, self.dtype)[None]
        picture_rows = torch.from_numpy(tokens.picture_rows).to(self.device)
        deep_features: list[Tensor] = []
        if seen:
            x[0, picture_rows], deep_features = seen
        positions = torch.from_numpy(tokens.positions).to(self.device)[:, None]
        rotary = self.rotary(x, positions)
        for index, layer in enumerate(self._each_layer()):
            x = layer(x, position_embeddings=rotary)  # causal, since there is no mask
            if index < len(deep_features):
                x[0, picture_rows] += deep_features[index]
            tick(index + 1, TEXT_ENCODER_LAYERS)
        return x[0].cpu()

    def preload(self) -> None:
        self._keep_table()
        self.layers.preload()

    def release(self) -> None:
        self.layers.release()

    def keep_share(self, share: float) -> None:
        self.layers.keep_share(share)

    def _each_layer(self) -> Iterator[Qwen3VLTextDecoderLayer]:
        """Yields the one module with each layer's weights in turn. Quantized ones are decoded only at their turn."""
        try:
            for prefix, weights in zip(self.layers.names, self.layers, strict=True):
                self.layer.load_state_dict(self.no_weights, assign=True)  # so that only one layer is ever decoded
                self.layer.load_state_dict(self.stored.decode(prefix, weights), assign=True)
                yield self.layer
        finally:
            self.layer.load_state_dict(self.no_weights, assign=True)

    def _keep_table(self) -> None:
        if self.keeps_table and self.table is None:
            self.table = read_weights(self.part, [TABLE])[TABLE].to(self.dtype)

    def _embed(self, ids: Indices) -> Tensor:
        """Looks the tokens up in the embedding table. If the table is not kept, only their rows are read."""
        self._keep_table()
        if self.table is not None:
            return self.table[torch.from_numpy(ids)]
        distinct, places = np.unique(ids, return_inverse=True)
        return read_rows(self.part, TABLE, distinct)[torch.from_numpy(places)]


class VisionTower:
    """Turns a prompt's pictures into embeddings, and into features for the text encoder's first layers."""

    def __init__(self, part: Part, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype, self.vision_config = device, dtype, _config(part).vision_config
        self.tower = without_weights(lambda: Qwen3VLVisionModel(self.vision_config))
        load(self.tower, part, "model.visual.", device, lambda name: dtype)

    @torch.no_grad()
    @without_cudnn()
    def __call__(self, tokens: PromptTokens) -> Seen:
        tower = self.tower
        # The tower's indices are worked out on the host, which spares it a dozen device synchronisations.
        grids, merge = torch.from_numpy(tokens.grids), self.vision_config.spatial_merge_size
        indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(
            grids, tower.num_grid_per_side, tower.interpolation_mode, tower.interpolation_align_corners, merge
        )
        seen = tower(
            torch.from_numpy(tokens.patches).to(self.device, self.dtype),
            grid_thw=grids,
            interp_indices=indices.to(self.device),
            interp_weights=weights.to(self.device),
            position_ids=vision_utils.get_vision_position_ids(grids, merge).to(self.device),
        )
        return seen.pooler_output, seen.deepstack_features


def _config(part: Part) -> Any:
    return Qwen3VLConfig.from_dict(deepcopy(part.config), attn_implementation="sdpa")
