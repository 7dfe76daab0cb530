"""The video decoder's blocks, on the transformer's passes. diffusers' modules hold the weights and multiply."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from components.h3.config import TransformerConfig
from components.h3.layout import Run
from components.torch_backend.operations import Operations
from components.torch_backend.passes import RowSlots

TILES_PER_BATCH = {"cpu": 1, "cuda": 28}  # 28 tiles are one chunk of 1344x768


def block_sizes(
    heads: int = 32, head_dim: int = 64, ffn_mult: int = 4, rope_ratio: float = 0.75, eps: float = 1e-5
) -> TransformerConfig:
    """The defaults are those of the released decoder."""
    hidden, rope_freqs = heads * head_dim, int(head_dim * rope_ratio) // 6
    return TransformerConfig(
        hidden, heads, head_dim, ffn_mult * hidden, rope_freqs=rope_freqs, norm_eps=eps, qk_norm_eps=eps
    )


def run_blocks(
    layers: Iterable[Any],
    operations: Operations,
    after_layer: Callable[[], None],
    x: Tensor,
    rotary: tuple[Tensor, ...],
) -> Tensor:
    """`x` is float32 [tiles, rows, hidden], and is changed in place. The products run in the operations' dtype.

    Each branch's output is added to `x` by the pass that normalizes it for the next branch.
    """
    config, passes = operations.config, operations.passes
    tiles, rows, _ = x.shape
    operations.check_decoder(tiles, rows)
    stream, slots = x.view(tiles * rows, -1), RowSlots.of((Run(0, tiles * rows, 0),), x.device)
    cos, sin = (table.flatten(0, 2).chunk(2, dim=1)[0].contiguous() for table in rotary)  # each angle comes twice
    no_shift, no_weight = x.new_zeros(1, config.hidden), x.new_ones(config.head_dim)

    def add_and_normalize(update: Tensor, gate: Tensor, weight: Tensor) -> object:
        return passes.add_norm_modulate_(
            stream, update, gate[None], weight[None], no_shift, slots, config.norm_eps, False
        )

    def attend(attention: Any, h: object) -> Tensor:
        products = attention.to_q, attention.to_k, attention.to_v
        q, k, v = (product(h).view(tiles, rows, config.heads, -1) for product in products)
        for turned in (q, k):
            passes.norm_rotate_(turned.flatten(0, 1), no_weight, cos, sin, config.qk_norm_eps)
        return operations.dense.attend(q, k, v).view_as(stream)

    update, gate = torch.zeros_like(stream, dtype=operations.dtype), no_shift[0]
    for layer in layers:
        h = add_and_normalize(update, gate, layer.norm1.weight)
        h = add_and_normalize(layer.attn.to_out[0](attend(layer.attn, h)), layer.scale1, layer.norm2.weight)
        update, gate = layer.ff.net[2](passes.swiglu(layer.ff.net[0].proj(h), False)), layer.scale2
        after_layer()
    passes.gated_add_(stream, update, gate[None], slots)
    return x
