"""This module has the quantizations' options, apart from their arithmetic so that a plan can check them."""

from dataclasses import dataclass
from typing import Literal

from components.backends.mlx.chunks import CHUNK_ROWS
from components.system.errors import RequestError


@dataclass(frozen=True)
class NoOptions:
    pass


@dataclass(frozen=True)
class EngineOptions:
    scaling: Literal["block", "current"] = "block"


@dataclass(frozen=True)
class AffineOptions:
    bits: int
    dequantize_from_rows: int | None = 768
    dtype: str = "bfloat16"  # of the scales and biases

    def __post_init__(self) -> None:
        if self.bits not in (4, 6, 8):
            raise RequestError(f"quantization.bits must be 4, 6 or 8, not {self.bits!r}.")
        rows = self.dequantize_from_rows
        if rows is not None and not 1 <= rows <= CHUNK_ROWS:
            raise RequestError(
                f"quantization.dequantize_from_rows must be from 1 to {CHUNK_ROWS}, the most rows in one product, "
                f"not {rows!r}. Use null to never dequantize."
            )
        if self.dtype not in ("bfloat16", "float32"):
            raise RequestError(f"Quantization scales are stored as bfloat16 or float32, not {self.dtype!r}.")
