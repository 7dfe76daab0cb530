"""This form is NVFP4, as ComfyUI stores it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from components.h3.config import Shape
from components.h3.layout import Indices
from components.weights.formats.forms.arithmetic import pick_rows, widened
from components.weights.formats.forms.base import Encoding, Fetch, StoredModule
from components.weights.formats.forms.scaled import grid
from components.weights.formats.header import StoredTensor
from components.weights.formats.metadata import Marker, MarkerFormat, MarkerFormats

if TYPE_CHECKING:
    import torch
    from torch import Tensor

NVFP4_GROUP = 16
NVFP4_TILE = (128, 4)  # of scales
_FORMATS: MarkerFormats = {"nvfp4": MarkerFormat(("U8",), "never", {"group_size": (NVFP4_GROUP,)})}


@dataclass(frozen=True)
class Nvfp4(Encoding):
    """This encoding has two 4-bit floats a byte, an FP8 scale for each 16 of them, and a scale for the whole weight."""

    ROLES: ClassVar[Mapping[str, str]] = {
        ".weight_scale": "scale",
        ".weight_scale_2": "whole_scale",
        ".pre_quant_scale": "column_scale",
    }
    WORDS: ClassVar[tuple[str, ...]] = ("nvfp4",)

    scale: StoredTensor
    whole_scale: StoredTensor
    marker: Marker
    column_scale: StoredTensor | None

    @classmethod
    def recognise(cls, module: StoredModule) -> Nvfp4 | None:
        rows, columns = module.codes.shape[0], 2 * module.codes.shape[1]
        # Only the marker tells ComfyUI's NVFP4 from other tools', which has the same names and another order.
        if module.codes.dtype != "U8" or module.marker is None or columns % NVFP4_GROUP:
            return None
        tiles = grid((rows, columns // NVFP4_GROUP), NVFP4_TILE)
        scale_shape = (tiles[0] * NVFP4_TILE[0], tiles[1] * NVFP4_TILE[1])
        if not (module.has("scale", scale_shape, dtypes=("F8_E4M3", "U8")) and module.has("whole_scale", (), (1,))):
            return None
        marker = module.checked_marker(_FORMATS, columns)
        column_scale = module.take_optional("column_scale", (columns,))
        return cls(module.take("scale"), module.take("whole_scale"), marker, column_scale)

    def shape(self, codes: StoredTensor) -> Shape:
        return codes.shape[0], 2 * codes.shape[1]

    def decode(self, codes: StoredTensor, rows: Indices, fetch: Fetch) -> Tensor:
        """Decodes some rows. The scales lie in cuBLAS's tiles, with row r and column c at [r % 32, r // 32, c]."""
        import torch

        self.marker.read()  # refuses a marker that could not be checked before the download
        height, width = NVFP4_TILE
        bands, places = np.unique(rows // height, return_inverse=True)
        tiles = fetch(self.scale, (bands[:, None] * height + np.arange(height)).ravel())
        tiles = widened(tiles.view(torch.float8_e4m3fn)).view(len(bands), -1, 32, height // 32, width)
        scale = tiles.permute(0, 3, 2, 1, 4).reshape(len(bands) * height, -1)
        scale = pick_rows(scale, places * height + rows % height)[:, : 2 * codes.shape[1] // NVFP4_GROUP, None]
        packed = fetch(codes, rows)
        values = _byte_values(packed.device).index_select(0, packed.flatten().int()).view(torch.float32)
        groups = values.view(len(rows), -1, NVFP4_GROUP)
        weight = groups.mul_(scale * fetch(self.whole_scale, None).float()).flatten(1)
        return weight.mul_(fetch(self.column_scale, None).float()) if self.column_scale else weight


@cache
def _byte_values(device: torch.device) -> Tensor:
    """Returns a table of each byte's two E2M1 values, high nibble first, packed so that one look-up finds both."""
    import torch

    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([magnitudes, -magnitudes])
    return torch.stack([values.repeat_interleave(16), values.repeat(16)], 1).view(torch.int64).flatten().to(device)
