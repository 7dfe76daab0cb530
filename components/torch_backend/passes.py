"""The element-wise passes between a block's products, in stock PyTorch. Fused kernels are checked against these."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from components.h3.layout import Run

FP8_MAX = 448.0
MIN_AMAX = 1e-12  # keeps an all-zero row finite


class Fp8Rows(NamedTuple):
    codes: Tensor  # [rows, width], E4M3
    scales: Tensor  # [rows, 1], float32


Rows = Tensor | Fp8Rows


@dataclass(frozen=True)
class RowSlots:
    """Which row of a table of modulation vectors each sequence row uses, as runs and row by row."""

    runs: tuple[Run, ...]
    of_row: Tensor  # int32

    @staticmethod
    def of(runs: tuple[Run, ...], device: torch.device) -> "RowSlots":
        of_row = torch.cat([torch.full((stop - start,), slot, dtype=torch.int32) for start, stop, slot in runs])
        return RowSlots(runs, of_row.to(device))


def quantize_rows(x: Tensor) -> Fp8Rows:
    """E4M3 with one scale a row: a token of the activations, or an output channel of a weight."""
    x = x.float()
    scales = x.abs().amax(dim=1, keepdim=True).clamp_min(MIN_AMAX) / FP8_MAX
    return Fp8Rows((x / scales).clamp_(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn), scales)


class Passes:
    """`scale`, `shift` and `gate` are float32 [slots, hidden] tables. With `fp8`, the result is quantized."""

    name = "plain"

    def quantize(self, x: Tensor) -> Fp8Rows:
        return quantize_rows(x)

    def norm_modulate(self, x: Tensor, scale: Tensor, shift: Tensor, slots: RowSlots, eps: float, fp8: bool) -> Rows:
        y = F.rms_norm(x.float(), x.shape[-1:], eps=eps)
        for start, stop, slot in slots.runs:
            torch.addcmul(shift[slot], y[start:stop], scale[slot], out=y[start:stop])
        return quantize_rows(y) if fp8 else y.to(x.dtype)

    def norm_rotate_(self, x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, eps: float) -> None:
        """QK-norm and RoPE, in place on a [rows, heads, head_dim] view of the QKV product. `cos` is [rows, n]."""
        y = F.rms_norm(x.float(), x.shape[-1:], weight, eps)
        n = cos.shape[1]
        first, second, cos, sin = y[..., :n], y[..., n : 2 * n], cos[:, None], sin[:, None]
        x[..., :n] = torch.addcmul(first * cos, second, sin, value=-1)
        x[..., n : 2 * n] = torch.addcmul(second * cos, first, sin)
        x[..., 2 * n :] = y[..., 2 * n :]

    def swiglu(self, x: Tensor, fp8: bool) -> Rows:
        value, gate = x.chunk(2, dim=1)
        y = F.silu(gate).mul_(value)
        return quantize_rows(y) if fp8 else y

    def gated_add_(self, x: Tensor, update: Tensor, gate: Tensor, slots: RowSlots) -> None:
        for start, stop, slot in slots.runs:
            x[start:stop].addcmul_(update[start:stop], gate[slot].to(x.dtype))
