"""This form is GGUF: a file with a header of its own kind, whose tensors are floats or blocks of quantized codes.

The `gguf` package parses the header and decodes the blocks. It is imported only once such a file is met.
"""

from __future__ import annotations

import re
from collections import OrderedDict
from dataclasses import dataclass
from functools import cache
from math import lcm, prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from components.h3.config import Shape
from components.h3.layout import Indices
from components.system.errors import RequestError
from components.weights.formats.forms.arithmetic import pick_rows
from components.weights.formats.forms.base import EncodedTensor, Encoding, Fetch
from components.weights.formats.header import (
    FLOAT_DTYPES,
    MAX_HEADER_BYTES,
    Header,
    ReadBytes,
    StoredTensor,
    require_size,
)

if TYPE_CHECKING:
    from torch import Tensor

_MAX_ENTRIES = 1 << 16  # of tensors, and of metadata; H3's files have about a thousand tensors
_MAX_AXES = 5
_FIRST_READ_BYTES = 1 << 20
_WAY_OUT = "Use a GGUF file of a standard type, such as Q4_K or Q8_0."

_ORIGINAL_SHAPE = "comfy.gguf.orig_shape."
_PRIVATE_QUANTIZATION = "comfy.gguf.quant."
_PRIVATE_MIX = re.compile(r"(?<![a-z0-9])(Q\d_CR|U\d\dG)(?![a-z0-9])", re.IGNORECASE)
# These keys give the file's origin, its tokenizer and how its types were chosen. None changes a weight's meaning.
_DESCRIPTIVE_KEYS = ("general.", "tokenizer.", "quantize.", "split.", _ORIGINAL_SHAPE)

_QWEN_ARCHITECTURES = ("qwen3vl", "qwen3")  # llama.cpp reorders the rows of Q and K for some others
_LLAMA_CPP_TOP_LEVEL = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LLAMA_CPP_IN_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


@dataclass(frozen=True)
class GgufBlocks(Encoding):
    """This encoding is one of GGUF's quantized types, in which each block of codes carries its own scales.

    A block may run over the end of a row. So the stored tensor's rows are bands: the fewest rows of the weight that
    fill whole blocks. Usually a band is one row.
    """

    type_name: str
    weight_shape: Shape
    band_rows: int

    def shape(self, codes: StoredTensor) -> Shape:
        return self.weight_shape

    def decode(self, codes: StoredTensor, rows: Indices, fetch: Fetch) -> Tensor:
        if self.band_rows == 1:
            return self._dequantize(fetch(codes, rows))
        bands, places = np.unique(rows // self.band_rows, return_inverse=True)
        return pick_rows(self._dequantize(fetch(codes, bands)), places * self.band_rows + rows % self.band_rows)

    def _dequantize(self, bands: Tensor) -> Tensor:
        import gguf
        import torch

        ggml_type = gguf.GGMLQuantizationType[self.type_name]
        values = None if bands.is_cpu else dequantize_on_device(bands, self.type_name)
        if values is None:
            values = torch.from_numpy(gguf.dequantize(bands.cpu().numpy(), ggml_type)).to(bands.device)
        return values.reshape(-1, *self.weight_shape[1:])


def dequantize_on_device(bands: Tensor, type_name: str) -> Tensor | None:
    """Decodes blocks with diffusers' PyTorch port of `gguf`'s NumPy code. Returns None for a type that it lacks."""
    import gguf
    import torch
    from diffusers.quantizers.gguf.utils import dequantize_functions

    ggml_type = gguf.GGMLQuantizationType[type_name]
    dequantize: Any = dequantize_functions.get(ggml_type)
    if dequantize is None:
        return None
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    values: Tensor = dequantize(bands.reshape(-1, block_bytes), block_weights, block_bytes, torch.float32)
    return values


def parse_gguf_header(file: str, size: int, read: ReadBytes) -> Header:
    """Parses and checks the header of a GGUF file of `size` bytes. Its tensors get their safetensors names."""
    try:
        fields, listing, data_start = _read_tables(_HeaderBytes(file, size, read))
        _refuse_private_and_split_files(file, fields)
        architecture = fields.get("general.architecture")
        tensors: dict[str, StoredTensor] = {}
        for name, axes, type_number, offset in listing:
            stored = _stored_tensor(file, name, _shape(name, axes, fields), type_number, data_start + offset)
            if tensors.setdefault(_usual_name(file, name, architecture), stored) is not stored:
                raise ValueError(f"{name!r} appears twice")
    except (ValueError, KeyError) as error:
        raise RequestError(f"{file} has a damaged header ({error}). Download it again.") from error
    require_size(file, size, max((stored.offset + stored.nbytes for stored in tensors.values()), default=0))
    descriptive = (*_DESCRIPTIVE_KEYS, f"{architecture}.")
    return Header(tensors, {key: str(value) for key, value in fields.items() if not key.startswith(descriptive)})


@dataclass
class _HeaderBytes:
    """Supplies the start of a file, from a disk or the hub, and refuses to go past the limit for a header."""

    file: str
    size: int
    read: ReadBytes
    fetched: bytes = b""

    def span(self, offset: int, count: int) -> bytes:
        end = offset + count
        if end > MAX_HEADER_BYTES:
            raise RequestError(f"{self.file} declares a header past the limit of {MAX_HEADER_BYTES:,} bytes.")
        if end > len(self.fetched):
            require_size(self.file, self.size, end)
            new_length = min(max(end, 4 * len(self.fetched), _FIRST_READ_BYTES), MAX_HEADER_BYTES, self.size)
            self.fetched += self.read(len(self.fetched), new_length - len(self.fetched))
            require_size(self.file, len(self.fetched), end)
        return self.fetched[offset:end]

    def integer(self, offset: int, width: int) -> int:
        return int.from_bytes(self.span(offset, width), "little")


def _read_tables(source: _HeaderBytes) -> tuple[dict[str, Any], list[tuple[str, list[int], int, int]], int]:
    """Returns the metadata, each tensor's name, axes, type and offset, and where the tensors' data starts."""
    import gguf

    class BoundedReader(gguf.GGUFReader):
        """This reader takes its bytes from `source`. The package's own maps a whole file, and trusts its counts."""

        def __init__(self) -> None:
            self.fields = OrderedDict()

        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: object = None) -> Any:
            return np.frombuffer(source.span(offset, int(count) * np.dtype(dtype).itemsize), dtype)

        def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
            if raw_type != gguf.GGUFValueType.ARRAY:
                return super()._get_field_parts(orig_offs, raw_type)
            item_type, length = gguf.GGUFValueType(source.integer(orig_offs, 4)), source.integer(orig_offs + 4, 8)
            if item_type == gguf.GGUFValueType.ARRAY:
                raise ValueError("it has an array of arrays")
            if 0 < length <= _MAX_AXES:
                return super()._get_field_parts(orig_offs, raw_type)
            # Only shapes are needed. The package would make an object for each token of a vocabulary.
            end = orig_offs + 12
            if item_type == gguf.GGUFValueType.STRING:
                source.span(end, 8 * length)  # refuses a count that cannot fit
                for _ in range(length):
                    end += 8 + source.integer(end, 8)
            else:
                end += length * np.dtype(self.gguf_scalar_to_np[item_type]).itemsize
            return end - orig_offs, [], [], []

    version, tensor_count, field_count = source.integer(4, 4), source.integer(8, 8), source.integer(16, 8)
    if version not in gguf.READER_SUPPORTED_VERSIONS:
        raise RequestError(f"{source.file} is not a little-endian GGUF file of version 2 or 3. {_WAY_OUT}")
    if max(tensor_count, field_count) > _MAX_ENTRIES:
        raise RequestError(
            f"{source.file} declares {tensor_count:,} tensors and {field_count:,} keys, past the limit of "
            f"{_MAX_ENTRIES:,}. Download it again."
        )
    reader = BoundedReader()
    end, entries = reader._build_tensor_info(reader._build_fields(24, field_count), tensor_count)
    fields = {key: field.contents() for key, field in reader.fields.items()}
    alignment = fields.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise ValueError("its alignment is not a power of two")
    listing = []
    for entry in entries:
        *_, axes, type_number, offset = entry.parts
        listing.append((entry.name, axes.tolist(), int(type_number[0]), int(offset[0])))
    return fields, listing, end + -end % alignment


def _refuse_private_and_split_files(file: str, fields: dict[str, Any]) -> None:
    mix = _PRIVATE_MIX.search(Path(file).name)
    private = mix[0] if mix else next((key for key in fields if key.startswith(_PRIVATE_QUANTIZATION)), None)
    if private:
        raise RequestError(f"{file} uses {private}, a quantization that only its maker's loader reads. {_WAY_OUT}")
    if fields.get("split.count", 1) not in (0, 1):
        raise RequestError(f"{file} is one part of a split GGUF file. Join the parts with `llama-gguf-split --merge`.")


def _shape(name: str, axes: list[int], fields: dict[str, Any]) -> Shape:
    """Returns a tensor's shape in PyTorch's order, with the reshaping of GGUF's converters undone."""
    shape = fields.get(_ORIGINAL_SHAPE + name, axes[::-1])
    is_shape = isinstance(shape, list) and all(type(size) is int and size > 0 for size in shape)
    if not is_shape or len(axes) > _MAX_AXES or prod(shape) != prod(axes):
        raise ValueError(f"{name!r} has an impossible shape")
    # ggml has four axes, so stable-diffusion.cpp merges the output and colour axes of the one kernel that has five.
    if name.endswith("visual.patch_embed.proj.weight") and len(shape) == 4 and shape[0] % 3 == 0:
        return shape[0] // 3, 3, *shape[1:]
    return tuple(shape)


def _stored_tensor(file: str, name: str, shape: Shape, type_number: int, offset: int) -> StoredTensor:
    import gguf

    type_name = next((known.name for known in gguf.GGMLQuantizationType if known == type_number), str(type_number))
    if type_name in FLOAT_DTYPES:
        return StoredTensor(file, type_name, shape, offset)
    if not _can_decode(type_name):
        raise RequestError(f"{file} stores {name!r} as GGUF's type {type_name}, which is not supported. {_WAY_OUT}")
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    if prod(shape) % block_weights:
        raise ValueError(f"{name!r} does not fill whole blocks of {type_name}")
    row_weights = prod(shape[1:])
    band_weights = lcm(row_weights, block_weights)
    bands = prod(shape) // band_weights, band_weights // block_weights * block_bytes
    return EncodedTensor(file, "U8", bands, offset, GgufBlocks(type_name, shape, band_weights // row_weights))


@cache
def _can_decode(type_name: str) -> bool:
    """Returns whether the `gguf` package decodes a type. It has no list of those, so it is given an empty block."""
    import gguf

    try:
        ggml_type = gguf.GGMLQuantizationType[type_name]
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[ggml_type][1], np.uint8), ggml_type)
    except (KeyError, NotImplementedError):
        return False
    return True


def _usual_name(file: str, name: str, architecture: object) -> str:
    """Translates llama.cpp's names for the text encoder into ComfyUI's. Any other name stays as it is."""
    module, _, kind = name.rpartition(".")
    in_layer = re.fullmatch(r"blk\.(\d+)\.(\w+)", module)
    if in_layer and in_layer[2] in _LLAMA_CPP_IN_LAYER:
        module = f"model.layers.{in_layer[1]}.{_LLAMA_CPP_IN_LAYER[in_layer[2]]}"
    elif module in _LLAMA_CPP_TOP_LEVEL:
        module = _LLAMA_CPP_TOP_LEVEL[module]
    else:
        return name
    if architecture not in _QWEN_ARCHITECTURES:
        raise RequestError(
            f"{file} has llama.cpp's tensor names, and its general.architecture is {architecture!r:.40}, so the order "
            "of its rows is not known. Use a GGUF file of Qwen3-VL."
        )
    return f"{module}.{kind}"
