"""A workload's forward through diffusers' transformer, with the same weights and inputs."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers.models.transformers import transformer_minimax_h3
from torch import Tensor

from benchmarks.speed.workload import Workload, layout_for
from components.h3.attention import Dense
from components.h3.config import TransformerConfig
from components.weights.formats.checkpoint import find_module

TIME_WIDTH = 64  # the time layers see one timestep, so their size does not show in the time
FLOAT32_MODULES = ("video_in", "audio_in", "video_out", "audio_out", "time_in", "time_out")


def diffusers_forward(workload: Workload) -> Callable[[], Tensor]:
    device, layout = workload.bench.device, layout_for(workload.geometry, Dense())
    model = _empty_model(workload.config)
    block = {name: tensor.to(device, workload.bench.dtype) for name, tensor in workload.block.items()}
    weights = {key: _weight(workload, block, key, empty) for key, empty in model.state_dict().items()}
    model.load_state_dict(weights, assign=True)
    model.to(device)
    rows = torch.arange(layout.rows, device=device)
    inputs = {
        "hidden_states": workload.video[None],
        "audio_hidden_states": workload.audio[None],
        "encoder_hidden_states": workload.text[None],
        "timestep": torch.zeros(1, device=device),
        "timestep_indices": torch.zeros_like(rows),
        "token_tags": torch.from_numpy(layout.slots()).to(device),
        "position_ids": torch.from_numpy(layout.positions()).to(device),
        "video_indices": rows[layout.video_start :],
        "audio_indices": rows[layout.audio_start : layout.video_start],
        "text_indices": rows[: layout.text_rows],
    }
    return lambda: model(**inputs).sample[0]


def _empty_model(config: TransformerConfig) -> Any:
    with init_empty_weights(include_buffers=False):
        return transformer_minimax_h3.MiniMaxH3Transformer3DModel(
            num_attention_heads=config.heads,
            attention_head_dim=config.head_dim,
            hidden_size=config.hidden,
            num_layers=config.blocks,
            num_refiner_layers=config.refiner_blocks,
            ffn_dim=config.ffn,
            text_dim=config.text_dim,
            time_embed_hidden_dim=TIME_WIDTH,
            time_embed_dim=TIME_WIDTH,
        )


def _weight(workload: Workload, block: dict[str, Tensor], key: str, empty: Tensor) -> Tensor:
    """The AdaLN projections are zero, and their biases are the workload's modulation."""
    module, _, kind = key.rpartition(".")
    target = find_module(module)
    assert target is not None
    name = f"{target.name.rpartition('.')[2]}.{kind}"
    tensor = ({"adaln.bias": workload.block_modulation.flatten()} | block | workload.shared).get(name)
    if tensor is None:
        tensor = torch.zeros(empty.shape)
    elif target.rows in ("q", "k", "v"):
        tensor = tensor.chunk(3)["qkv".index(target.rows)]
    return tensor.to(workload.bench.device, torch.float32 if target.name in FLOAT32_MODULES else workload.bench.dtype)
