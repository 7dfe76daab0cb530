"""This module adds the adapters to one tensor of the model, in float32 and some rows at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
import torch
from torch import Tensor

from components.h3.config import Shape
from components.h3.layout import Indices
from components.system.errors import RequestError
from components.weights.adapters.adapter import Adapter, Pair
from components.weights.formats.checkpoint import Checkpoint
from components.weights.formats.encodings import Piece, RowMap
from components.weights.formats.tensor_io import (
    ACCELERATOR_CHUNK_ELEMENTS,
    CPU_CHUNK_ELEMENTS,
    read_decoded,
    read_tensor,
)

ROW_MULTIPLE = 128  # formats that scale blocks of rows need whole blocks


@dataclass(frozen=True)
class Factors:
    """This is a low-rank pair in float32, with the strength and the scale multiplied into `up`."""

    adapter: Adapter
    down: Tensor
    up: Tensor
    rows: RowMap


class MergedTensor:
    """This is one tensor of the model together with the adapters' updates to it. Rows are read on demand."""

    def __init__(self, name: str, shape: Shape, base: Checkpoint, adapters: Sequence[Adapter], device: str) -> None:
        self.shape, self.device = shape, device
        banks = [adapter.banks[name] for adapter in adapters if name in adapter.banks]
        self.pieces = banks or base.pieces.get(name, [])
        active = [adapter for adapter in adapters if adapter.settings.strength]
        self.factors = [_factors(adapter, pair, device) for adapter in active for pair in adapter.pairs.get(name, ())]
        self.deltas = [
            (delta, adapter.settings.strength) for adapter in active for delta in adapter.deltas.get(name, ())
        ]

    def row_chunks(self) -> Iterator[Indices]:
        """Yields the row indices in chunks that suit the device."""
        elements = CPU_CHUNK_ELEMENTS if self.device == "cpu" else ACCELERATOR_CHUNK_ELEMENTS
        step = max(1, elements // prod(self.shape[1:]) // ROW_MULTIPLE) * ROW_MULTIPLE
        return (np.arange(start, min(start + step, self.shape[0])) for start in range(0, self.shape[0], step))

    def base(self, rows: Indices) -> Tensor:
        """Returns the checkpoint's rows. A tensor that only an adapter brings starts as zeros."""
        if not self.pieces:
            return self._zeros(rows)
        found = [block for piece in self.pieces for _, block in self._read(piece, rows)]
        return found[0] if len(found) == 1 else torch.cat(found)

    def update(self, rows: Indices, factors: Sequence[Factors]) -> Tensor:
        """Returns the sum of the deltas and the given pairs, without the base."""
        return self._add_updates(self._zeros(rows), rows, factors)

    def sum(self, rows: Indices, factors: Sequence[Factors] | None = None) -> Tensor:
        """Returns the sum of the base, the deltas and the given pairs, which by default are all of them."""
        return self._add_updates(self.base(rows), rows, self.factors if factors is None else factors)

    def whole(self) -> Tensor:
        return self.sum(np.arange(self.shape[0]))

    def _add_updates(self, total: Tensor, rows: Indices, factors: Sequence[Factors]) -> Tensor:
        for pair in factors:
            span, stored_rows = pair.rows.select(rows)
            if len(stored_rows):
                total[span].addmm_(pair.up[torch.from_numpy(stored_rows).to(self.device)], pair.down)
        for delta, strength in self.deltas:
            for span, block in self._read(delta, rows):
                total[span].add_(block, alpha=strength)
        return total

    def _zeros(self, rows: Indices) -> Tensor:
        return torch.zeros(len(rows), *self.shape[1:], device=self.device)

    def _read(self, piece: Piece, rows: Indices) -> Iterator[tuple[slice, Tensor]]:
        span, stored_rows = piece.rows.select(rows)
        if len(stored_rows):
            yield span, read_decoded(piece, stored_rows, self.device)


def pair_scale(pair: Pair) -> float:
    """Returns a pair's scale, reading its alpha tensor if it has one."""
    return pair.scale if isinstance(pair.scale, float) else float(read_tensor(pair.scale).item()) / pair.down.shape[0]


def check_finite(adapter: Adapter) -> tuple[str, ...]:
    """Refuses an adapter with NaN or Inf. Returns a warning if all its updates are zero."""
    nonzero = set()
    for key, stored in adapter.tensors.items():
        extremes = torch.aminmax(read_tensor(stored))  # they carry NaN along, and are far quicker than a mask
        if not all(extreme.isfinite() for extreme in extremes):
            raise RequestError(f"{adapter.file} has NaN or Inf in {key!r}. Download it again, or use an earlier save.")
        if any(extremes):
            nonzero.add(stored)
    if adapter.banks:
        return ()
    pairs = (pair for pairs in adapter.pairs.values() for pair in pairs)
    deltas = (delta.stored for deltas in adapter.deltas.values() for delta in deltas)
    if any({pair.down, pair.up} <= nonzero and pair_scale(pair) for pair in pairs) or nonzero.intersection(deltas):
        return ()
    return (f"{adapter.file.name} changes nothing: all its updates are zero. Check the training run that saved it.",)


def _factors(adapter: Adapter, pair: Pair, device: str) -> Factors:
    down, up = (read_tensor(stored).to(device).float() for stored in (pair.down, pair.up))
    return Factors(adapter, down, up.mul_(adapter.settings.strength * pair_scale(pair)), pair.rows)
