"""This form is ComfyUI's W4A8 and W6A8: rotated 4- or 6-bit codes that expand to int8 in small groups."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from components.h3.config import Shape
from components.h3.layout import Indices
from components.system.errors import RequestError
from components.weights.formats.forms.arithmetic import pick_rows, split_bytes, unrotated
from components.weights.formats.forms.base import Encoding, Fetch, StoredModule
from components.weights.formats.header import FLOAT_DTYPES, StoredTensor
from components.weights.formats.metadata import WAY_OUT, Marker, MarkerFormat, MarkerFormats

if TYPE_CHECKING:
    from torch import Tensor

_DEFAULT_GROUP = 16
_FORMAT_NAMES = {4: ("asym_w4a8_int8",), 6: ("w6a8_int8", "asym_w4a8_int8")}  # by the bits of a code


@dataclass(frozen=True)
class GroupedInt8(Encoding):
    """In this encoding, a code's value times its group's scale is rounded to int8, and then scaled for its row."""

    ROLES: ClassVar[Mapping[str, str]] = {
        ".weight_s_rel": "group_scale",
        ".weight_s_channel": "row_scale",
        ".weight_codebook": "codebook",
        ".weight_correction": "correction",
    }
    WORDS: ClassVar[tuple[str, ...]] = ("w4a8", "w6a8")

    bits: int
    group_scale: StoredTensor
    row_scale: StoredTensor
    codebook: StoredTensor | None  # without one, the codes are evenly spaced around zero
    correction: StoredTensor | None  # an offset for each group, stored as groups by rows
    marker: Marker

    @classmethod
    def recognise(cls, module: StoredModule) -> GroupedInt8 | None:
        if module.codes.dtype != "I8" or module.marker is None or "group_scale" not in module.companions:
            return None
        bits, groups, group_size = _layout(module, module.marker)
        rows = module.codes.shape[0]
        options = {"group_size": (group_size,), "bits": (bits,), "symmetric": (True, False), "codebook": (True, False)}
        formats: MarkerFormats = dict.fromkeys(_FORMAT_NAMES[bits], MarkerFormat(("I8",), "always", options))
        marker = module.checked_marker(formats, groups * group_size)
        codebook = module.take_optional("codebook", (16,)) if bits == 4 else None
        correction = module.take_optional("correction", (groups, rows)) if bits == 4 else None
        return cls(bits, module.take("group_scale"), module.take("row_scale"), codebook, correction, marker)

    def shape(self, codes: StoredTensor) -> Shape:
        return codes.shape[0], codes.shape[1] * 8 // self.bits

    def decode(self, codes: StoredTensor, rows: Indices, fetch: Fetch) -> Tensor:
        import torch

        packed, nibble_bytes = fetch(codes, rows), self.shape(codes)[1] // 2
        unpacked = split_bytes(packed[:, :nibble_bytes], 4)
        if self.bits == 6:  # The top two bits of each code follow the row's nibbles.
            unpacked |= split_bytes(packed[:, nibble_bytes:], 2) << 4
        if self.codebook:
            values = fetch(self.codebook, None).float().index_select(0, unpacked.flatten().int())
        else:
            values = unpacked.float().sub_(1 << (self.bits - 1))
        group_scale = fetch(self.group_scale, rows)
        if group_scale.dtype == torch.uint8:
            group_scale = group_scale.view(torch.float8_e4m3fn)
        groups = values.view(*group_scale.shape, -1).mul_(group_scale.float()[..., None])
        groups.round_().clamp_(-127, 127).mul_(fetch(self.row_scale, rows).float().view(-1, 1, 1))
        if self.correction:
            groups.add_(pick_rows(fetch(self.correction, None).t(), rows).float()[..., None])
        return unrotated(groups.flatten(1), self.marker)


def _layout(module: StoredModule, marker: Marker) -> tuple[int, int, int]:
    """Returns the bits of a code, the groups in a row and the size of a group. It refuses shapes that do not fit."""
    (rows, row_bytes), scale = module.codes.shape, module.companions["group_scale"]
    groups = scale.shape[1] if len(scale.shape) == 2 else 0
    statement = marker.statement()
    # Until the marker is downloaded, the shapes tell: only one width of code fits a group that is a power of two.
    sizes = (4, 8, 16, 32, 64, 128, 256) if statement is None else (statement.get("group_size", _DEFAULT_GROUP),)
    has_group_scales = module.has("group_scale", (rows, groups), dtypes=("F8_E4M3", "U8", *FLOAT_DTYPES))
    if groups and has_group_scales and module.has("row_scale", (rows,), (rows, 1)):
        for bits in _FORMAT_NAMES:
            for size in sizes:
                if type(size) is int and size % 4 == 0 and groups * size * bits == 8 * row_bytes:
                    return bits, groups, size
    raise RequestError(
        f"{module.codes.file} stores {module.name!r} as {list(module.codes.shape)} with a weight_s_rel of "
        f"{list(scale.shape)}. That is not W4A8 or W6A8 in its marker's groups, with a weight_s_channel. {WAY_OUT}"
    )
