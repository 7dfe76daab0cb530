"""The quantized forms in which other tools store a matrix, recognised from the header."""

import json
from dataclasses import dataclass
from pathlib import Path

from components.errors import RequestError
from components.h3.config import Shape
from components.weights.formats.header import StoredTensor, read_bytes

COMPANIONS = (".weight_scale", ".input_scale", ".comfy_quant", ".weight.scales", ".weight.biases")
AFFINE_GROUP = 64
_COMFY_FORMATS = {"int8_tensorwise": "I8", "float8_e4m3fn": "F8_E4M3"}
_MAX_MARKER_BYTES = 4096


@dataclass(frozen=True)
class Scaled:
    """ComfyUI: codes times a scale for each row or for the whole tensor, of a weight that may have been rotated."""

    module: str
    scale: StoredTensor
    marker: StoredTensor | None

    def rotation_group(self, weight: StoredTensor) -> int | None:
        """Reads the marker, and refuses a format that we do not know."""
        if self.marker is None:
            return None
        marker = _read_marker(self.marker)
        if marker is None:
            raise RequestError(f"{weight.file} has a damaged marker for {self.module!r}. Download it again.")
        if _COMFY_FORMATS.get(str(marker.get("format"))) != weight.dtype:
            raise _unsupported(weight, self.module, marker)
        group = marker.get("convrot_groupsize", 256) if marker.get("convrot") else None
        if group is not None and (group not in (4, 16, 64, 256, 1024) or weight.shape[1] % int(str(group))):
            raise RequestError(f"{weight.file} rotates {self.module!r} in impossible groups of {group!r}.")
        return None if group is None else int(str(group))


@dataclass(frozen=True)
class Affine:
    """MLX: packed codes, with a scale and a bias for each group of 64 columns."""

    bits: int
    scales: StoredTensor
    biases: StoredTensor


Encoding = Scaled | Affine


def encoding_of(module: str, tensors: dict[str, StoredTensor]) -> Encoding | None:
    weight, marker = tensors[f"{module}.weight"], tensors.get(f"{module}.comfy_quant")
    if (scales := tensors.get(f"{module}.weight.scales")) is not None:
        return _affine(module, weight, scales, tensors.get(f"{module}.weight.biases"))
    scale = tensors.get(f"{module}.weight_scale")
    if scale is None and marker is None:
        return None
    if (
        scale is None
        or len(weight.shape) != 2
        or weight.dtype not in _COMFY_FORMATS.values()
        or scale.shape not in ((), (1,), (weight.shape[0], 1))
    ):
        raise _unsupported(weight, module, _read_marker(marker) if marker else None)
    return Scaled(module, scale, marker)


def logical_shape(weight: StoredTensor, encoding: Encoding | None) -> Shape:
    return (weight.shape[0], encoding.scales.shape[1] * AFFINE_GROUP) if isinstance(encoding, Affine) else weight.shape


def _affine(module: str, weight: StoredTensor, scales: StoredTensor, biases: StoredTensor | None) -> Affine:
    for bits in (4, 6, 8):
        rows, groups = scales.shape if len(scales.shape) == 2 else (0, 0)
        packed = ("U32", (rows, groups * AFFINE_GROUP * bits // 32))
        if biases is not None and biases.shape == scales.shape and (weight.dtype, weight.shape) == packed:
            return Affine(bits, scales, biases)
    raise RequestError(
        f"{weight.file} stores {module!r} in an MLX format other than int8, int6 or int4 in groups of 64."
    )


def _read_marker(marker: StoredTensor) -> dict[str, object] | None:
    try:
        content = json.loads(read_bytes(Path(marker.file), marker.offset, min(marker.nbytes, _MAX_MARKER_BYTES)))
    except (OSError, ValueError):
        return None
    return content if isinstance(content, dict) else None


def _unsupported(weight: StoredTensor, module: str, marker: dict[str, object] | None) -> RequestError:
    found = marker.get("format") if marker else weight.dtype
    return RequestError(
        f"{weight.file} stores {module!r} as {found!r}, which is not supported. "
        "Use the BF16, int8_convrot or fp8_scaled file."
    )
