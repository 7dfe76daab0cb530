"""A transformer with its adapters and quantization: from the cache where it is in it, else from the source.

Importing this loads no tensor framework, since a pipeline's wiring names `Prepared`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from components.backend import Reporter, WeightFormat, Weights
from components.files import read_ahead
from components.h3.config import TransformerConfig
from components.h3.schedule import Schedule
from components.tracking.memory import host_memory_free
from components.weights.adapters.adapter import Adapter
from components.weights.adapters.report import MergeReport
from components.weights.cache.keys import Packing, description_of, transformer_entries
from components.weights.cache.store import MERGE_VERSION, Cache, Entry
from components.weights.sources.transformer_source import TransformerSource

if TYPE_CHECKING:
    from components.weights.cache.conversion import Converter
    from components.weights.cache.timestep_rows import RowSupply

READ_AHEAD_FROM_BYTES = 1 << 30


@dataclass(frozen=True)
class Units:
    read: Callable[[str], Weights]
    reports: Callable[[], list[MergeReport]]  # for each adapter


@dataclass(frozen=True, eq=False)
class Prepared:
    source: TransformerSource
    adapters: Sequence[Adapter]
    config: TransformerConfig
    packing: Packing
    weight_format: WeightFormat
    device: str  # where weights are summed and packed
    cache: Cache
    use_cache: bool
    supplied: set[Schedule] = field(default_factory=set)  # whose AdaLN rows are known to be at hand

    @property
    def entry(self) -> Entry:
        return self._entries[0]

    @property
    def identity(self) -> object:
        """Equal wherever the same transformer would be built."""
        return self.entry, self.weight_format

    @cached_property
    def row_supply(self) -> RowSupply:
        from components.weights.cache.timestep_rows import CachedRows, RowSupply

        cached = CachedRows(self._entries[1]) if self.use_cache else None
        return RowSupply(
            self.source,
            self.adapters,
            cached,
            description_of(self.source, self.adapters),
            self.packing.dtype,
            self.device,
        )

    @cached_property
    def scales(self) -> list[list[float]]:
        """For each adapter, the distinct scales of its pairs."""
        from components.weights.adapters.merging import pair_scale

        return [sorted({pair_scale(pair) for pairs in a.pairs.values() for pair in pairs}) for a in self.adapters]

    def missing_rows(self, schedule: Schedule) -> list[float]:
        return [] if schedule in self.supplied else self.row_supply.missing(schedule.distinct_timesteps())

    def is_converted(self) -> bool:
        return self.use_cache and self.entry.manifest() is not None

    def check_adapters(self) -> None:
        from components.weights.adapters import merging

        for adapter in () if self.is_converted() else self.adapters:
            merging.check_finite(adapter)

    def read_ahead(self) -> None:
        """So that the disk works while libraries are imported and the prompt is encoded."""
        if self.is_converted() and READ_AHEAD_FROM_BYTES <= self.entry.size() <= host_memory_free() / 2:
            read_ahead([self.entry.folder / f"{unit}.safetensors" for unit in self.config.units])

    def convert(self, expected_bytes: int, log: Reporter) -> None:
        """Fill the cache entry, unless it is there. Raises CacheUnwritable."""
        from components.weights.formats.tensor_files import save_tensors

        def build(folder: Path) -> dict[str, object]:
            converter = self._converter()
            for done, unit in enumerate(self.config.units, 1):
                save_tensors(folder / f"{unit}.safetensors", converter.unit(unit))
                log.tick(done, len(self.config.units))
            description = description_of(self.source, self.adapters, self.packing)
            return {"description": description, "adapters": converter.report(), "merge": MERGE_VERSION}

        if not self.is_converted():
            if self.entry.folder.exists():
                log.warn(f"The cache entry {self.entry.folder} is damaged, and is made again.")
            self.entry.publish(expected_bytes, build)
        if self.source.location.repository:
            self.cache.remember_source(self.source)

    def units(self, pinned: bool) -> Units:
        from components.weights.formats.tensor_files import load_tensors

        if self.use_cache and (manifest := self.entry.manifest()):
            folder, reports = self.entry.folder, manifest["adapters"]
            return Units(lambda unit: load_tensors(folder / f"{unit}.safetensors", pinned), lambda: reports)
        converter = self._converter()
        return Units(converter.unit, converter.report)

    def _converter(self) -> Converter:
        import torch

        from components.weights.cache.conversion import Converter

        weights, packing = (self.config, self.source.checkpoint(), self.adapters, self.weight_format), self.packing
        return Converter(*weights, getattr(torch, packing.dtype), self.device, packing.quantized, packing.as_arrived)

    @cached_property
    def _entries(self) -> tuple[Entry, Entry]:
        return transformer_entries(self.source, self.adapters, self.packing, self.cache)
