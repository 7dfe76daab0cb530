"""Attention for a few query tiles, each over its own list of key rows. There is one way for a GPU and one for a CPU.

`q` is [tiles, size, head_dim], `keys` and `values` are [rows, head_dim], and `rows` and `bias` are [tiles, width].
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

# Not cuDNN, which builds a plan for each shape, and nearly every chunk has a new one.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
PIECE_ROWS = 512  # stays in a core's cache from the gather to the product


def attend_fused(q: Tensor, keys: Tensor, values: Tensor, rows: Tensor, bias: Tensor) -> Tensor:
    keys, values = (_gather(x, rows)[:, None] for x in (keys, values))
    with sdpa_kernel(BACKENDS):
        return F.scaled_dot_product_attention(q[:, None], keys, values, bias[:, None, None])[:, 0]


def attend_in_pieces(q: Tensor, keys: Tensor, values: Tensor, rows: Tensor, bias: Tensor) -> Tensor:
    """An online softmax over plain products. With so few queries, a CPU's fused attention runs at half their rate."""
    queries = (q.float() * q.shape[2] ** -0.5).mT.contiguous()
    out = torch.zeros_like(q, dtype=torch.float32)
    total = out.new_zeros(len(q), 1, q.shape[1])
    peak = torch.full_like(total, -torch.inf)
    for piece, piece_bias in zip(rows.split(PIECE_ROWS, 1), bias.float().split(PIECE_ROWS, 1), strict=True):
        logits = torch.bmm(_gather(keys, piece).float(), queries).add_(piece_bias[..., None])
        earlier, peak = peak, torch.maximum(peak, logits.amax(1, keepdim=True))
        fade, weights = (earlier - peak).exp_(), logits.sub_(peak).exp_()
        total = torch.addcmul(weights.sum(1, keepdim=True), total, fade)
        out.mul_(fade.mT).baddbmm_(weights.mT, _gather(values, piece).float())
    return out.div_(total.mT).to(q.dtype)


def _gather(x: Tensor, rows: Tensor) -> Tensor:
    return x.index_select(0, rows.flatten()).view(*rows.shape, -1)
