"""This module reads tensors as floats, whole or some rows at a time, and saves them. Both back ends use it.

Files are read and not mapped, because the pages of a mapped file count against the process until the shard is closed.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from math import prod
from pathlib import Path

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from components.backends.protocol import Weights, report_fallback
from components.h3.config import Shape
from components.h3.layout import Indices
from components.system.errors import DamagedError, RequestError, ResourceError
from components.weights.formats.encodings import Piece
from components.weights.formats.forms.arithmetic import pick_rows
from components.weights.formats.forms.base import Fetch
from components.weights.formats.forms.nvfp4 import NVFP4_TILE
from components.weights.formats.header import FLOAT_DTYPES, ITEM_BYTES, StoredTensor
from components.weights.formats.parts import Part, stored_tensors

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U16": torch.uint16,
    "I16": torch.int16,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "F32": torch.float32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F64": torch.float64,
}
_MAX_READ = 1 << 30  # macOS refuses reads of 2 GiB or more
_THREADS_FROM_BYTES = 64 << 20
_STRETCH_BYTES = 32 << 20
_CHECKED_READ = 512 << 10  # so that the hash finds each chunk still in the core's cache

DtypeOf = Callable[[str], torch.dtype]

# Small enough for a CPU's cache; large enough to keep a GPU busy.
CPU_CHUNK_ELEMENTS = 1 << 21
ACCELERATOR_CHUNK_ELEMENTS = 1 << 25


@dataclass(frozen=True)
class ChecksummedTensor(StoredTensor):
    """This is a tensor of our cache. It is always read whole, and its checksum is verified as it is read."""

    name: str
    checksum: str


def require(part: Part, shapes: Mapping[str, Shape]) -> None:
    """Refuses a part that lacks one of these tensors, or has it in another shape."""
    for name, shape in shapes.items():
        found = part.tensors.get(name)
        if found is None:
            raise RequestError(f"The checkpoint has no tensor {name!r}. Check its files, or download them again.")
        stored = found.stored if isinstance(found, Piece) else found
        if found.shape != tuple(shape) or (stored is found and stored.dtype not in FLOAT_DTYPES):
            raise RequestError(
                f"{stored.file} stores {name!r} as {stored.dtype} {list(found.shape)}, but its config.json calls for "
                f"floats of shape {list(shape)}. Check that both are of one model, or download them again."
            )


def read_weights(part: Part, names: Iterable[str], dtype_of: DtypeOf | None = None) -> dict[str, Tensor]:
    """Reads and decodes weights. Without `dtype_of`, floats keep their stored type and the rest become float32."""
    tensors = {name: part.tensors[name] for name in names}
    weights = _read_floats(tensors, False, dtype_of)
    for name, piece in tensors.items():
        if isinstance(piece, Piece):
            whole = torch.empty(piece.shape, dtype=dtype_of(name) if dtype_of else torch.float32)
            weights[name] = _decode_into(whole, piece, partial(_from_file, "cpu"))
    return {name: weights[name] for name in tensors}


def read_rows(part: Part, name: str, rows: Indices) -> Tensor:
    """Reads and decodes some rows of one weight."""
    found = part.tensors[name]
    return read_decoded(found, found.rows.order[rows], "cpu") if isinstance(found, Piece) else read_tensor(found, rows)


def read_undecoded(part: Part, names: Iterable[str], pinned: bool, dtype_of: DtypeOf | None) -> dict[str, Tensor]:
    """Reads weights without decoding them, so that quantized ones stay small until they are on their device."""
    tensors = {name: part.tensors[name] for name in names}
    pieces = [piece for piece in tensors.values() if isinstance(piece, Piece)]
    coded = {_address(stored): stored for piece in pieces for stored in stored_tensors(piece)}
    return _read_floats(tensors, pinned, dtype_of) | read_tensors(coded, pinned)


def decode_weights(
    part: Part, names: Iterable[str], read: Mapping[str, Tensor], dtype_of: DtypeOf
) -> dict[str, Tensor]:
    """Decodes the result of `read_undecoded`, on the device that it was moved to."""

    def fetch(stored: StoredTensor, rows: Indices | None) -> Tensor:
        return read[_address(stored)] if rows is None else pick_rows(read[_address(stored)], rows)

    def weight(name: str) -> Tensor:
        piece = part.tensors[name]
        if not isinstance(piece, Piece):
            return read[name]
        return _decode_into(fetch(piece.stored, None).new_empty(piece.shape, dtype=dtype_of(name)), piece, fetch)

    return {name: weight(name) for name in names}


def read_decoded(piece: Piece, stored_rows: Indices, device: str) -> Tensor:
    """Reads some rows of a weight from its file, and returns them in float32 on `device`."""
    return decode(piece, stored_rows, partial(_from_file, device))


def decode(piece: Piece, rows: Indices, fetch: Fetch) -> Tensor:
    """Returns some rows of a weight in float32. `fetch` supplies the stored codes and scales."""
    if piece.encoding is None:
        return fetch(piece.stored, rows).float()
    return piece.encoding.decode(piece.stored, rows, fetch)


def _decode_into(whole: Tensor, piece: Piece, fetch: Fetch) -> Tensor:
    """Decodes a weight into `whole` a chunk at a time, so that only one chunk is ever in float32."""
    elements = CPU_CHUNK_ELEMENTS if whole.device.type == "cpu" else ACCELERATOR_CHUNK_ELEMENTS
    step = max(1, elements // prod(piece.shape[1:]) // NVFP4_TILE[0]) * NVFP4_TILE[0]
    for start in range(0, len(whole), step):
        whole[start : start + step] = decode(piece, piece.rows.order[start : start + step], fetch)
    return whole


def _read_floats(tensors: Mapping[str, object], pinned: bool, dtype_of: DtypeOf | None) -> dict[str, Tensor]:
    """Reads those of the tensors that need no decoding."""
    floats = {name: stored for name, stored in tensors.items() if isinstance(stored, StoredTensor)}
    read = read_tensors(floats, pinned)
    return {name: tensor.to(dtype_of(name)) for name, tensor in read.items()} if dtype_of else read


def _from_file(device: str | torch.device, stored: StoredTensor, rows: Indices | None) -> Tensor:
    return read_tensor(stored, rows).to(device)


def _address(stored: StoredTensor) -> str:
    """Returns a name for a stored tensor that no other tensor of the part has."""
    return f"{stored.file}@{stored.offset}"


def read_tensor(stored: StoredTensor, rows: Indices | None = None) -> Tensor:
    """Reads the whole tensor, or the given rows in the given order."""
    if isinstance(stored, ChecksummedTensor) and rows is not None:
        whole = read_tensor(stored)
        return whole.view(torch.uint8)[torch.from_numpy(rows)].view(whole.dtype)
    shape = stored.shape if rows is None else (len(rows), *stored.shape[1:])
    tensor = torch.empty(shape, dtype=DTYPES[stored.dtype])
    if tensor.numel():
        fill(tensor, stored, rows)
    return tensor


def read_tensors(tensors: Mapping[str, StoredTensor], pinned: bool = False) -> dict[str, Tensor]:
    """Reads whole tensors. Large ones are shared among threads, since one thread cannot keep a fast disk busy."""
    read = {name: empty_on_host(stored.shape, DTYPES[stored.dtype], pinned) for name, stored in tensors.items()}
    stretches = [found for name, stored in tensors.items() if stored.nbytes for found in _stretches(read[name], stored)]
    if sum(stored.nbytes for stored in tensors.values()) < _THREADS_FROM_BYTES:
        for target, stored in stretches:
            fill(target, stored, None)
    else:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda stretch: fill(stretch[0], stretch[1], None), stretches))
    return read


def _stretches(tensor: Tensor, stored: StoredTensor) -> Iterator[tuple[Tensor, StoredTensor]]:
    """Yields stretches of the tensor that can be filled at the same time, each with its place in the file."""
    # A checksum takes the bytes in their order, so such a tensor is not split.
    if isinstance(stored, ChecksummedTensor) or stored.nbytes <= _STRETCH_BYTES:
        yield tensor, stored
        return
    for index, stretch in enumerate(torch.split(tensor.view(-1).view(torch.uint8), _STRETCH_BYTES)):
        yield stretch, StoredTensor(stored.file, "U8", tuple(stretch.shape), stored.offset + index * _STRETCH_BYTES)


def fill(tensor: Tensor, stored: StoredTensor, rows: Indices | None) -> None:
    """Reads a stored tensor into `tensor`, and verifies its checksum if it has one."""
    if isinstance(stored, ChecksummedTensor):
        chunks = _read_into(bytes_of(tensor), stored, None, _CHECKED_READ)
        if checksum_of(stored.name, tensor, chunks) != stored.checksum:
            raise DamagedError(f"{stored.file} is damaged")
    else:
        for _ in _read_into(bytes_of(tensor), stored, rows, _MAX_READ):
            pass


def _read_into(target: memoryview, stored: StoredTensor, rows: Indices | None, at_once: int) -> Iterator[memoryview]:
    """Yields each chunk of `target` as it is filled."""
    spans = [(0, 0, len(target))]
    if rows is not None:
        row_bytes = prod(stored.shape[1:]) * ITEM_BYTES[stored.dtype]
        breaks = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist(), len(rows)]
        spans = [(int(rows[a]) * row_bytes, a * row_bytes, b * row_bytes) for a, b in pairwise(breaks)]
    try:
        with Path(stored.file).open("rb", buffering=0) as file:
            for offset, begin, end in spans:
                file.seek(stored.offset + offset)
                while begin < end:
                    count = file.readinto(target[begin : min(end, begin + at_once)])
                    if not count:
                        raise ResourceError(f"{stored.file} became shorter while it was being read. Run again.")
                    yield target[begin : begin + count]
                    begin += count
    except OSError as error:
        raise ResourceError(f"Cannot read {stored.file}: {error.strerror}. Check the file and run again.") from error


def empty_on_host(shape: Sequence[int], dtype: torch.dtype, pinned: bool) -> Tensor:
    """Returns an uninitialised tensor, which is pinned if that is asked for and the system allows it."""
    if pinned:
        try:
            return torch.empty(shape, dtype=dtype, pin_memory=True)
        except RuntimeError:
            report_refused_pinning()
    return torch.empty(shape, dtype=dtype)


def report_refused_pinning() -> None:
    report_fallback(
        "The system refuses to pin more memory, so some copies to and from the GPU are slower. The clip is the same."
    )


def save_tensors(path: Path, tensors: Weights, metadata: dict[str, str] | None = None) -> None:
    try:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, metadata)
    except SafetensorError as error:  # it wraps a full disk like any other fault
        if (found := re.search(r"os error (\d+)", str(error))) is None:
            raise
        raise OSError(int(found[1]), os.strerror(int(found[1]))) from error


def checksum_of(name: str, tensor: Tensor, chunks: Iterable[memoryview]) -> str:
    """Returns the checksum of a tensor's name, type, shape and bytes. The bytes come in `chunks`."""
    digest = xxhash.xxh3_64(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
