"""`quantization=fp8`: E4M3 weights with a scale for each output channel, and activations with one for each token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from components.backend import Weights
from components.torch_backend.linear import Linear
from components.torch_backend.passes import Fp8Rows, Passes, Rows, quantize_rows

# Fast accumulation gains nothing on a few rows, and CUDA 12.9 can refuse it there.
FAST_ACCUMULATION_FROM_ROWS = 1024


def has_row_wise_product(device: torch.device) -> bool:
    """On Ada it is reported to be slower than BF16, and an older PyTorch has none for a CPU."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) != (8, 9)
    return device.type != "cpu" or torch.__version__ >= "2.13"


@dataclass(frozen=True)
class Fp8Linear:
    weight: Fp8Rows
    dtype: torch.dtype
    passes: Passes
    row_wise: bool  # the product applies the scales; otherwise a pass after it does
    takes_fp8 = True

    def __call__(self, x: Rows) -> Tensor:
        codes, scales = x if isinstance(x, Fp8Rows) else self.passes.quantize(x)
        if self.row_wise:
            return self._multiply(codes, scales, self.weight.scales.view(1, -1))
        one = scales.new_ones(())
        y = self._multiply(codes, one, one)
        self.passes.rescale_(y, scales, self.weight.scales)
        return y

    def _multiply(self, codes: Tensor, scales: Tensor, weight_scales: Tensor) -> Tensor:
        return torch._scaled_mm(
            codes,
            self.weight.codes.T,
            scales,
            weight_scales,
            out_dtype=torch.bfloat16 if codes.is_cuda else self.dtype,  # CUDA before 12.9 offers no float32
            use_fast_accum=len(codes) >= FAST_ACCUMULATION_FROM_ROWS,
        ).to(self.dtype)


@dataclass(frozen=True)
class Fp8:
    name = "fp8 row-wise scaled_mm"

    def pack(self, weight: Tensor) -> Weights:
        codes, scales = quantize_rows(weight)
        return {"weight": codes, "scales": scales}

    def unpack(self, parts: Weights) -> Tensor:
        return parts["weight"].float() * parts["scales"]

    def linear(self, parts: Weights, dtype: torch.dtype, passes: Passes) -> Linear:
        weight = Fp8Rows(parts["weight"], parts["scales"])
        return Fp8Linear(weight, dtype, passes, has_row_wise_product(weight.codes.device))
