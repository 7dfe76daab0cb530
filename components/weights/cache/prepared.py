"""A transformer's converted units and AdaLN rows: from the cache where they are in it, else from the source."""

import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from components.backend import Tick, Weights
from components.errors import H3Error
from components.files import PARTIAL_SUFFIX, atomic, remove
from components.weights.adapters.adapter import Adapter
from components.weights.adapters.merging import pair_scale
from components.weights.cache.adaln import AdaLn, TimestepRows
from components.weights.cache.conversion import Converter
from components.weights.cache.digests import digests
from components.weights.cache.store import Cache, CacheUnwritable, Entry, cache_key
from components.weights.formats.header import read_header
from components.weights.formats.tensor_files import load_tensors, save_tensors
from components.weights.sources.transformer_source import TransformerSource


@dataclass(frozen=True)
class CachedUnits:
    entry: Entry

    def fill(self, converter: Converter, expected_bytes: int, description: str, tick: Tick) -> None:
        def build(folder: Path) -> dict[str, Any]:
            for done, unit in enumerate(converter.config.units, 1):
                save_tensors(folder / f"{unit}.safetensors", converter.unit(unit))
                tick(done, len(converter.config.units))
            return {"description": description, "adapters": converter.report()}

        self.entry.publish(expected_bytes, build)

    def reader(self, pinned: bool) -> Callable[[str], Weights]:
        return lambda unit: load_tensors(self.entry.folder / f"{unit}.safetensors", pinned)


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


def cache_entries(
    source: TransformerSource, adapters: Sequence[Adapter], dtype: str, variant: dict[str, Any], cache: Cache
) -> tuple[CachedUnits, CachedRows]:
    """`variant` is whatever else changes the units' bytes: the back end and the quantization."""
    base = {
        "source": digests(source.files, cache),
        "config": asdict(source.config),
        "order": source.qkv_order,
        "dtype": dtype,
    }
    updates = [_identity(adapter, cache) for adapter in adapters]
    adaln_names = source.config.adaln_shapes().keys()
    adaln_updates = [update for update, adapter in zip(updates, adapters, strict=True) if adapter.targets & adaln_names]
    modes = [adapter.settings.mode for adapter in adapters]
    return (
        CachedUnits(cache.entry("weights", cache_key(**base, **variant, adapters=updates, modes=modes))),
        CachedRows(cache.entry("adaln", cache_key(**base, adapters=adaln_updates))),
    )


def compute_rows(
    source: TransformerSource,
    adapters: Sequence[Adapter],
    timesteps: Sequence[float],
    dtype: str,
    device: str,
    tick: Tick,
) -> TimestepRows:
    return (
        AdaLn(source.checkpoint(), adapters, device).rows(timesteps, getattr(torch, dtype), tick) if timesteps else {}
    )


def _identity(adapter: Adapter, cache: Cache) -> dict[str, object]:
    return {
        "content": digests([adapter.file], cache),
        "strength": float(adapter.settings.strength),
        "scales": {name: [pair_scale(pair) for pair in pairs] for name, pairs in adapter.pairs.items()},
        "order": adapter.qkv_order,
    }
