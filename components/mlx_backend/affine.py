"""`quantization=int8`, `int6` and `int4`: each group of 64 weights is `scale * code + bias`.

A row's codes are one little-endian stream of bits in uint32 words, as MLX and FastVideo's conversions store them.
"""

from dataclasses import dataclass
from functools import partial

import mlx.core as mx
import torch
import torch.nn.functional as F

from components.backend import Weights
from components.errors import RequestError
from components.mlx_backend.arrays import DTYPES, Arrays, evaluated, joined
from components.mlx_backend.chunks import CHUNK_ROWS, CPU_DEQUANTIZED_WEIGHTS, even_chunks
from components.mlx_backend.linear import Linear

GROUP = 64
MIN_SCALE = 1e-20  # keeps a constant group finite


@dataclass(frozen=True)
class Affine:
    bits: int
    dequantize_from_rows: int | None = 768
    dtype: str = "bfloat16"  # of the scales and biases

    def __post_init__(self) -> None:
        if type(self.bits) is not int or self.bits not in (4, 6, 8):
            raise RequestError(f"quantization.bits must be 4, 6 or 8, not {self.bits!r}.")
        rows = self.dequantize_from_rows
        if rows is not None and (type(rows) is not int or not 1 <= rows <= CHUNK_ROWS):
            raise RequestError(
                f"quantization.dequantize_from_rows must be from 1 to {CHUNK_ROWS}, the most rows in one product, "
                f"not {rows!r}. Use null to never dequantize."
            )
        if self.dtype not in DTYPES:
            raise RequestError(f"Quantization scales are stored as bfloat16 or float32, not {self.dtype!r}.")

    def name(self, rows: int) -> str:
        return f"int{self.bits} {'dequantize + matmul' if self._dequantizes(rows) else 'quantized_matmul'}"

    def pack(self, weight: torch.Tensor) -> Weights:
        """Unlike `mx.quantize`, this picks the codes after it has rounded the scales, so they absorb that error."""
        if weight.shape[1] % GROUP:
            raise RequestError(
                f"int{self.bits} needs widths that are multiples of {GROUP}, not {weight.shape[1]}. "
                "Use quantization=none."
            )
        dtype, top_code = getattr(torch, self.dtype), 2**self.bits - 1
        groups = weight.reshape(len(weight), -1, GROUP)
        biases = groups.amin(2).to(dtype)
        scales = ((groups.amax(2) - biases) / top_code).clamp_min(MIN_SCALE).to(dtype)
        codes = (groups - biases[..., None]).div_(scales[..., None]).round_().clamp_(0, top_code).to(torch.uint8)
        return {"weight": self._to_words(codes.flatten(1)), "scales": scales, "biases": biases}

    def unpack(self, parts: Weights) -> torch.Tensor:
        codes = self._to_codes(parts["weight"])
        groups = codes.view(len(codes), -1, GROUP).float()
        return groups.mul_(parts["scales"][..., None]).add_(parts["biases"][..., None]).flatten(1)

    def linear(self, parts: Arrays) -> Linear:
        return partial(self._multiply, parts["weight"], parts["scales"], parts["biases"])

    def _multiply(self, words: mx.array, scales: mx.array, biases: mx.array, x: mx.array) -> mx.array:
        if not self._dequantizes(len(x)):
            return evaluated(mx.quantized_matmul(x, words, scales, biases, group_size=GROUP, bits=self.bits))
        rows_at_once = len(words) if mx.default_device() == mx.gpu else CPU_DEQUANTIZED_WEIGHTS // x.shape[1]
        matrices = (
            mx.dequantize(words[rows], scales[rows], biases[rows], group_size=GROUP, bits=self.bits)
            for rows in even_chunks(len(words), rows_at_once)
        )
        return joined((x @ matrix.T for matrix in matrices), axis=1)

    def _dequantizes(self, rows: int) -> bool:
        return self.dequantize_from_rows is not None and rows >= self.dequantize_from_rows

    def _to_words(self, codes: torch.Tensor) -> torch.Tensor:
        """Four codes fill a whole number of bytes: bits / 2."""
        fours = codes.view(len(codes), -1, 4)
        stream = fours[..., :1].int()
        for place in (1, 2, 3):
            stream |= fours[..., place, None].int() << place * self.bits
        return stream.view(torch.uint8)[..., : self.bits // 2].flatten(1).view(torch.uint32)

    def _to_codes(self, words: torch.Tensor) -> torch.Tensor:
        fours = words.view(torch.uint8).view(len(words), -1, self.bits // 2)
        stream = F.pad(fours, (0, 4 - self.bits // 2)).view(torch.int32)
        return (stream >> self.bits * torch.arange(4, dtype=torch.int32)).bitwise_and_(2**self.bits - 1).flatten(1)
