"""This form is int8 or FP8 codes times a scale for the whole weight, for each row or for each block."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from components.h3.config import Shape
from components.h3.layout import Indices
from components.system.errors import RequestError
from components.weights.formats.forms.arithmetic import pick_rows, unrotated, widened
from components.weights.formats.forms.base import Encoding, Fetch, StoredModule
from components.weights.formats.header import FLOAT_DTYPES, StoredTensor
from components.weights.formats.metadata import WAY_OUT, Marker, MarkerFormat, MarkerFormats

if TYPE_CHECKING:
    from torch import Tensor

_FP8 = ("F8_E4M3", "F8_E5M2")
_FORMATS: MarkerFormats = {
    None: MarkerFormat(("I8", *_FP8)),  # the INT8-Fast nodes name no format
    **dict.fromkeys(("int8_tensorwise", "int8_rowwise", "int8_blockwise"), MarkerFormat(("I8",))),
    **dict.fromkeys(("float8_e4m3fn", "float8_e4m3fn_rowwise", "float8_e4m3fn_blockwise"), MarkerFormat(("F8_E4M3",))),
    "float8_e5m2": MarkerFormat(("F8_E5M2",)),
}


@dataclass(frozen=True)
class Scaled(Encoding):
    """This encoding is int8 or FP8 codes times a scale for each block. The weight may also have been rotated."""

    ROLES: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys((".weight_scale", ".weight_scale_inv", ".scale_weight", ".weight._scale"), "scale"),
        ".pre_quant_scale": "column_scale",
    }
    WORDS: ClassVar[tuple[str, ...]] = ("convrot",)

    scale: StoredTensor
    block: tuple[int, int] | None  # None: the marker tells
    marker: Marker | None
    column_scale: StoredTensor | None  # AWQ's, for the layer's input

    @classmethod
    def recognise(cls, module: StoredModule) -> Scaled | None:
        codes, scale = module.codes, module.companions.get("scale")
        if codes.dtype not in ("I8", *_FP8) or scale is None or scale.dtype not in FLOAT_DTYPES:
            return None
        columns = codes.shape[1]
        marker = module.checked_marker(_FORMATS, columns) if module.marker else None
        column_scale = module.take_optional("column_scale", (columns,))
        scaled = cls(module.take("scale"), _block(module, scale), marker, column_scale)
        if marker and marker.peek():
            scaled.block_size(codes)  # refuses scales that the marker does not explain
        return scaled

    def decode(self, codes: StoredTensor, rows: Indices, fetch: Fetch) -> Tensor:
        block_rows, block_columns = self.block_size(codes)
        if self.scale.shape in ((), (1,)):
            scale = fetch(self.scale, None).float()
        else:
            bands, places = np.unique(rows // block_rows, return_inverse=True)
            scale = fetch(self.scale, bands).float().view(len(bands), -1)
            if scale.shape[1] > 1:
                scale = scale.repeat_interleave(block_columns, dim=1)[:, : codes.shape[1]]
            scale = pick_rows(scale, places)
        weight = unrotated(widened(fetch(codes, rows)).mul_(scale), self.marker)
        return weight.mul_(fetch(self.column_scale, None).float()) if self.column_scale else weight

    def block_size(self, codes: StoredTensor) -> tuple[int, int]:
        """Returns how many rows and columns share one scale."""
        if self.block:
            return self.block
        group = self.marker and self.marker.read().group
        if not group or grid(codes.shape, (group, group)) != self.scale.shape:
            raise RequestError(
                f"{codes.file} has scales of shape {list(self.scale.shape)} for a weight of {list(codes.shape)}, "
                f"which its marker's group_size does not explain. {WAY_OUT}"
            )
        return group, group


def _block(module: StoredModule, scale: StoredTensor) -> tuple[int, int] | None:
    """Works out the block that shares a scale from the shapes. Returns None if only the marker can tell."""
    codes, declared = module.codes, module.declared.block
    rows, columns = codes.shape
    if declared and scale.shape == grid(codes.shape, declared):
        return declared
    if prod(scale.shape) == 1:
        return rows, columns
    if scale.shape in ((rows,), (rows, 1)):
        return 1, columns
    if module.marker and len(scale.shape) == 2:
        return None
    raise RequestError(
        f"{codes.file} has scales of shape {list(scale.shape)} for {module.name!r} of {list(codes.shape)}. That is not "
        f"one, one a row, or one for each weight_block_size of a quantization_config in its config.json. {WAY_OUT}"
    )


def grid(shape: Shape, block: tuple[int, int]) -> Shape:
    """Returns how many blocks cover a shape along each axis."""
    return tuple(-(-size // side) for size, side in zip(shape, block, strict=True))
