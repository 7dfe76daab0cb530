"""This module implements `quantization=fp8`.

Weights are E4M3 with a scale for each output channel, and activations have a scale for each token.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from components.backends.protocol import Weights, report_fallback
from components.backends.torch.linear import Linear
from components.backends.torch.passes import Fp8Rows, Passes, Rows, quantize_rows

# Fast accumulation gains nothing on a few rows, and CUDA 12.9 can refuse it there.
FAST_ACCUMULATION_FROM_ROWS = 1024
TRIAL_WIDTH = 128


@cache
def has_row_wise_product(device: torch.device) -> bool:
    """Says whether the product can apply the scales itself. Otherwise a pass applies the same ones after it."""
    if device.type != "cuda":
        return device.type != "cpu" or torch.__version__ >= "2.13"
    if torch.cuda.get_device_capability(device) == (8, 9):  # on Ada it is reported to be slower than BF16
        return False
    rows = quantize_rows(torch.ones(FAST_ACCUMULATION_FROM_ROWS, TRIAL_WIDTH, device=device))
    weight = quantize_rows(torch.ones(TRIAL_WIDTH, TRIAL_WIDTH, device=device))
    trial = Fp8Linear(weight, None, torch.bfloat16, Passes(), row_wise=True)
    try:
        for count in (1, FAST_ACCUMULATION_FROM_ROWS):
            trial(Fp8Rows(rows.codes[:count], rows.scales[:count]))
    except RuntimeError as error:
        report_fallback(
            f"This card or PyTorch has no row-wise FP8 product ({str(error).splitlines()[0]:.200}), so the same "
            "scales are applied after a per-tensor product."
        )
        return False
    return True


@dataclass(frozen=True)
class Fp8Linear:
    """Multiplies rows by an FP8 matrix, and quantizes the rows first unless they arrive quantized."""

    weight: Fp8Rows
    bias: Tensor | None
    dtype: torch.dtype
    passes: Passes
    row_wise: bool  # the product applies the scales; otherwise a pass after it does
    takes_fp8 = True

    def __call__(self, x: Rows) -> Tensor:
        codes, scales = x if isinstance(x, Fp8Rows) else self.passes.quantize(x)
        if self.row_wise:
            return self._multiply(codes, scales, self.weight.scales.view(1, -1), self.bias)
        one = scales.new_ones(())
        y = self._multiply(codes, one, one, None)
        self.passes.rescale_(y, scales, self.weight.scales)
        return y if self.bias is None else y.add_(self.bias)

    def _multiply(self, codes: Tensor, scales: Tensor, weight_scales: Tensor, bias: Tensor | None) -> Tensor:
        out_dtype = torch.bfloat16 if codes.is_cuda else self.dtype  # CUDA before 12.9 offers no float32
        return torch._scaled_mm(
            codes,
            self.weight.codes.T,
            scales,
            weight_scales,
            bias=None if bias is None else bias.to(out_dtype),
            out_dtype=out_dtype,
            use_fast_accum=len(codes) >= FAST_ACCUMULATION_FROM_ROWS,
        ).to(self.dtype)


@dataclass(frozen=True)
class Fp8:
    """Packs matrices to FP8, and builds linear layers from them."""

    name = "fp8 row-wise scaled_mm"

    def pack(self, weight: Tensor) -> Weights:
        codes, scales = quantize_rows(weight)
        return {"weight": codes, "scales": scales}

    def unpack(self, parts: Weights) -> Tensor:
        return parts["weight"].float() * parts["scales"]

    def linear(self, parts: Weights, dtype: torch.dtype, passes: Passes) -> Linear:
        weight, bias = Fp8Rows(parts["weight"], parts["scales"]), parts.get("bias")
        bias = None if bias is None else bias.to(dtype)
        return Fp8Linear(weight, bias, dtype, passes, has_row_wise_product(weight.codes.device))
