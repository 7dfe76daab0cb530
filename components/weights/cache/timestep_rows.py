"""The AdaLN rows of a job's timesteps: cached, computed from the source, or taken from an MLX conversion."""

import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from components.backend import Reporter
from components.errors import H3Error
from components.files import PARTIAL_SUFFIX, atomic, remove
from components.weights.adapters.adapter import Adapter
from components.weights.cache.adaln import AdaLn, TimestepRows
from components.weights.cache.baked_adaln import approximate, read_baked, was_converted_from
from components.weights.cache.store import CacheUnwritable, Entry
from components.weights.formats.header import read_header
from components.weights.formats.tensor_files import load_tensors, save_tensors
from components.weights.sources.transformer_source import TransformerSource


@dataclass(frozen=True)
class CachedRows:
    """One file a timestep, each added atomically, so that schedules share the timesteps they have in common."""

    entry: Entry

    def missing(self, timesteps: Sequence[float]) -> list[float]:
        def is_whole(timestep: float) -> bool:
            with suppress(H3Error):
                return read_header(self._file(timestep)).tensors.keys() == {"blocks", "final"}
            return False

        return [timestep for timestep in timesteps if not is_whole(timestep)]

    def load(self, timesteps: Sequence[float]) -> TimestepRows:
        return {timestep: load_tensors(self._file(timestep)) for timestep in timesteps}

    def add(self, rows: TimestepRows, description: str) -> None:
        self.entry.publish(0, lambda folder: {"description": description})
        with self.entry.locked():
            for left_by_a_killed_run in self.entry.folder.glob(f".*{PARTIAL_SUFFIX}"):
                remove(left_by_a_killed_run)
            for timestep, tensors in rows.items():
                with atomic(self._file(timestep), CacheUnwritable) as partial:
                    save_tensors(partial, tensors)

    def _file(self, timestep: float) -> Path:
        return self.entry.folder / f"{struct.pack('>f', timestep).hex()}.safetensors"


@dataclass(frozen=True)
class RowSupply:
    source: TransformerSource
    adapters: Sequence[Adapter]
    cached: CachedRows | None
    description: str
    dtype: str
    device: str

    def missing(self, timesteps: Sequence[float]) -> list[float]:
        return self.cached.missing(timesteps) if self.cached else list(timesteps)

    def rows(self, timesteps: Sequence[float], log: Reporter, source: TransformerSource | None = None) -> TimestepRows:
        rows: TimestepRows = {}
        if missing := self.missing(timesteps):
            adaln = AdaLn((source or self.source).checkpoint(), self.adapters, self.device)
            rows = adaln.rows(missing, getattr(torch, self.dtype), log.tick)
        if self.cached is None:
            return rows
        try:
            if rows:
                self.cached.add(rows, self.description)
        except CacheUnwritable as error:
            log.warn(f"The AdaLN rows are not cached. {error}")
        return rows | self.cached.load([timestep for timestep in timesteps if timestep not in rows])

    def baked_rows(
        self, timesteps: Sequence[float], own: Callable[[], TransformerSource | None], log: Reporter
    ) -> tuple[TimestepRows, float | None]:
        """Planning has checked the ladder, so only a keyframe's timestep can be lacking.

        That row comes from the model's `own` transformer if the conversion was made from it, and is fitted otherwise.
        The second value is its relative error, if it was needed.
        """
        baked, error = read_baked(self.source), None
        rows: TimestepRows = {}
        for timestep in timesteps:
            if (index := self.source.baked_index(timestep)) is not None:
                rows[timestep] = {name: table[index] for name, table in baked.items()}
            elif original := self._original(own) if self.missing([timestep]) else self.source:
                rows, error = rows | self.rows([timestep], log, original), error or 0.0
            else:
                rows[timestep], error = approximate(self.source, baked, timestep)
                log.warn(
                    f"{self.source.location} has no AdaLN row for keyframes, and its source weights are not in "
                    f"model.path. The row is fitted from the baked ones, with a relative error of {error:.1e} on the "
                    "final layer."
                )
        dtype = getattr(torch, self.dtype)
        return {t: {name: row.to(dtype) for name, row in tensors.items()} for t, tensors in rows.items()}, error

    def _original(self, own: Callable[[], TransformerSource | None]) -> TransformerSource | None:
        try:
            original = own()
        except H3Error:
            return None  # deleted in part, which the caller's warning covers
        return original if original and was_converted_from(self.source, original) else None
