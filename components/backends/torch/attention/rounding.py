"""This module defines `vsa.precision=fp8` in stock PyTorch: what a sparse call rounds to E4M3, and with which scale.

Queries and keys have a scale for each head and tile, and values one for each head and channel. Sol's pooled keys and
values are rounded again in the same way, 64 to a tile. The softmax weights are rounded for their product with the
values, but not for their sum.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from components.backends.torch.attention.tiled import Pooled
from components.backends.torch.passes import FP8_MAX
from components.h3.tiles import TILE_ROWS

MIN_AMAX = 1e-6
# A row's largest weight is brought to between 2**7 and 2**8 by a power of two. So a kernel that meets the keys a tile
# at a time rounds each weight as one pass over them all does, unless it underflows.
WEIGHT_BITS = 8


def channel_scales(v: Tensor) -> Tensor:
    """Returns a float32 [heads, head_dim] scale for each channel of the [rows, heads, head_dim] values."""
    largest: Tensor = torch.linalg.vector_norm(v, torch.inf, dim=0)
    return largest.float().clamp_min(MIN_AMAX) / FP8_MAX


def round_by_tile(x: Tensor, tile_of_row: Tensor, tiles: int) -> Tensor:
    """Rounds queries or keys to E4M3, with one scale for each head and tile."""
    by_row = x.abs().amax(2).float()
    largest = by_row.new_full((tiles, x.shape[1]), MIN_AMAX)
    largest.scatter_reduce_(0, tile_of_row[:, None].expand_as(by_row), by_row, "amax")
    return rounded(x, largest[tile_of_row, :, None] / FP8_MAX)


def round_pooled(pooled: Pooled, value_scales: Tensor) -> Pooled:
    """Rounds Sol's pooled keys and values, 64 to a tile."""
    tiles = pooled.keys.shape[1]
    groups = torch.arange(tiles, device=value_scales.device) // TILE_ROWS
    keys = round_by_tile(pooled.keys.transpose(0, 1), groups, -(-tiles // TILE_ROWS))
    return Pooled(keys.transpose(0, 1), rounded(pooled.values, value_scales[:, None]))


def rounded(x: Tensor, scales: Tensor) -> Tensor:
    """Rounds `x` to E4M3, and returns the values that the codes stand for, in the dtype of `x`."""
    return (x / scales).clamp_(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).float().mul_(scales).to(x.dtype)


def attend_with_rounded_weights(q: Tensor, keys: Tensor, values: Tensor, rows: Tensor, bias: Tensor) -> Tensor:
    """Attends like `gathered.attend_fused`, but rounds the softmax weights to E4M3."""
    keys, values = (F.embedding(rows, x).float() for x in (keys, values))
    logits = torch.baddbmm(bias[:, None].float(), q.float(), keys.mT, alpha=q.shape[2] ** -0.5).mul_(math.log2(math.e))
    weights = logits.sub_(logits.amax(2, keepdim=True).ceil_() - WEIGHT_BITS).exp2_()
    return (weights.to(torch.float8_e4m3fn).float() @ values / weights.sum(2, keepdim=True)).to(q.dtype)
