"""This module reads a transformer with its adapters and quantization, from the cache or else from the source.

A cache key changes only when the bytes under it would. Plans import this module, so it imports a tensor framework only
inside its functions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from components.backends.protocol import ModulationTable, Reporter, WeightFormat, Weights
from components.cache.entry import MERGE_VERSION, CacheUnwritable, Entry, cache_key, load_verified, save_with_checksums
from components.cache.migrations import keyed_fields, keyed_reading
from components.cache.store import Cache, digests
from components.h3.config import TransformerConfig
from components.h3.schedule import GIVEN_SOUND_TIMESTEP, Schedule
from components.system.errors import DamagedError
from components.system.files import atomic
from components.system.read_ahead import Span, whole_files
from components.weights.adapters.adapter import Adapter
from components.weights.adapters.report import MergeReport
from components.weights.sources.location import Location
from components.weights.sources.transformer_source import TransformerSource, remember_source, require_source

if TYPE_CHECKING:
    from components.weights.convert.adaln import RowSupply
    from components.weights.convert.conversion import Converter

_RUN_TIME_OPTIONS = ("dequantize_from_rows",)  # of a quantization; they leave the stored bytes as they are


@dataclass(frozen=True)
class Packing:
    """A packing says what the transformer's matrices are turned into."""

    backend: str
    dtype: str
    quantization: str
    options: dict[str, object]
    quantized: bool
    as_arrived: bool  # an MLX conversion that is used without requantizing

    @property
    def keyed(self) -> dict[str, object]:
        """Returns the settings that affect the stored bytes."""
        options = {key: value for key, value in self.options.items() if key not in _RUN_TIME_OPTIONS}
        return {"backend": self.backend, "dtype": self.dtype, "quantization": self.quantization, "options": options}


@dataclass(frozen=True)
class Units:
    """This reads the converted weights, one unit at a time, and then says how the adapters were merged."""

    read: Callable[[str], Weights]
    reports: Callable[[], list[MergeReport]]  # for each adapter


@dataclass(eq=False)
class TransformerLoader:
    """A loader supplies a transformer's converted weights and its AdaLN table.

    A session keeps it from job to job, as a streamed transformer goes on reading through it.
    """

    source: TransformerSource
    adapters: Sequence[Adapter]
    config: TransformerConfig
    packing: Packing
    weight_format: WeightFormat
    device: str  # where weights are summed and packed
    use_cache: bool
    require_unchanged: Callable[[], None]  # raises if a source was replaced since it was opened
    cache: Cache
    log: Reporter
    supplied: set[Schedule] = field(default_factory=set)  # whose AdaLN rows are known to be at hand

    def start_job(self, cache: Cache, log: Reporter) -> None:
        """Sends all that follows to this job's log, and keeps to its limits on the cache."""
        self.cache, self.log = cache, log

    @property
    def entry(self) -> Entry:
        return self._entries.weights

    @property
    def identity(self) -> object:
        """Returns a value that is equal wherever the same transformer would be built."""
        return self.entry, self.weight_format

    @cached_property
    def warnings(self) -> list[str]:
        """Returns the warnings that only the adapters' values can give. An adapter that holds NaN is refused."""
        from components.weights.adapters.merging import check_finite

        if self.use_cache and "warnings" in (manifest := self.entry.manifest() or {}):
            return list(manifest["warnings"])
        return [warning for adapter in self.adapters for warning in check_finite(adapter)]

    @cached_property
    def scales(self) -> list[list[float]]:
        """Returns the distinct scales of each adapter's pairs."""
        from components.weights.adapters.merging import pair_scale

        return [sorted({pair_scale(pair) for pairs in a.pairs.values() for pair in pairs}) for a in self.adapters]

    def missing_timesteps(self, schedule: Schedule) -> list[float]:
        """Returns the schedule's timesteps whose AdaLN rows still have to be computed from the source."""
        return [] if schedule in self.supplied else self._row_supply.missing(schedule.distinct_timesteps())

    def modulation(
        self, schedule: Schedule, gives_pictures: bool, original: Callable[[], TransformerSource | None]
    ) -> tuple[ModulationTable, float | None]:
        """Returns the AdaLN table, and the error of a keyframe's rows if they had to be derived from a baked table.

        `original` finds the transformer that a baked one was made from. The timesteps of given blocks are cached with
        the others, so that no later request with a keyframe or a sound needs the source again.
        """
        from components.weights.convert.adaln import modulation_table

        error = None
        if self.source.baked_timesteps:
            used = 3 if gives_pictures else 2  # of a forward's timesteps: the video's, the audio's and a keyframe's
            timesteps = sorted({timestep for forward in schedule.timesteps() for timestep in forward[:used]})
            if schedule.given_sound:
                timesteps.append(GIVEN_SOUND_TIMESTEP)
            rows, error = self._row_supply.baked_rows(timesteps, original, self.cache, self.log)
        else:
            timesteps = schedule.distinct_timesteps()
            if self.missing_timesteps(schedule):
                timesteps = sorted({*timesteps, GIVEN_SOUND_TIMESTEP})
            rows = self._row_supply.rows(timesteps, self.cache, self.log)
        self.supplied.add(schedule)
        return modulation_table(rows, schedule, gives_pictures), error

    def is_converted(self) -> bool:
        return self.use_cache and self.entry.manifest() is not None

    def spans(self) -> list[Span]:
        """Returns what loading will read from the disk, in its order. The source must be there unless it is cached."""
        if self.is_converted():
            return whole_files(self.entry.folder / f"{unit}.safetensors" for unit in self.config.units)
        pieces = self.source.checkpoint().pieces
        stored = (piece.stored for name in self.config.shapes() for piece in pieces.get(name, ()))
        return [Span(tensor.file, tensor.offset, tensor.nbytes) for tensor in dict.fromkeys(stored)]

    def convert(self, expected_bytes: int) -> None:
        """Fills the cache entry, unless it is there. Raises CacheUnwritable."""

        def build(folder: Path) -> dict[str, object]:
            converter, warnings = self._converter(), self.warnings
            for done, unit in enumerate(self.config.units, 1):
                save_with_checksums(folder / f"{unit}.safetensors", converter.unit(unit))
                self.require_unchanged()
                self.log.tick(done, len(self.config.units))
            return {
                "description": description_of(self.source, self.adapters, self.packing),
                "sources": _source_paths(self.source, self.adapters),
                # Baked AdaLN tables are not cached, so their file stays in use.
                "replaces": [] if self.source.baked_timesteps else hub_addresses(self.source.files),
                "adapters": converter.report(),
                "warnings": warnings,
                "merge": MERGE_VERSION,
            }

        if not self.is_converted():
            if self.entry.folder.exists():
                self.log.warn(f"The cache entry {self.entry.folder} is damaged, and is made again.")
            self.cache.publish(self.entry, expected_bytes, build)
        if self.source.location.repository:
            remember_source(self.source, self.cache)

    def keep(self) -> None:
        """Pins the cached weights and AdaLN rows, so that they are never evicted."""
        for entry in self._entries:
            entry.keep()

    def units(self, pinned: bool) -> Units:
        """Returns a reader of the cached weights, or else one that converts each unit as it is read."""
        if self.use_cache and (manifest := self.entry.manifest()):
            reports = manifest["adapters"]
            return Units(lambda unit: self._read_cached(unit, pinned), lambda: reports)
        converter = self._converter()
        return Units(lambda unit: self._convert_unit(converter, unit), converter.report)

    def _read_cached(self, unit: str, pinned: bool) -> Weights:
        """Reads a unit from the cache. A damaged one is converted again, and its file is replaced."""
        file = self.entry.folder / f"{unit}.safetensors"
        try:
            return load_verified(file, pinned)
        except DamagedError as error:
            self.log.warn(f"{error}, and is made again.")
        if not self.source.is_downloaded():
            self.entry.mark_damaged()
            require_source(self.source)
        weights = self._convert_unit(self._converter(), unit)
        with suppress(CacheUnwritable), self.entry.locked():  # the next run would say so again
            with atomic(file, CacheUnwritable) as partial:
                save_with_checksums(partial, weights)
            self.entry.note_size(file)
        return weights

    def _convert_unit(self, converter: Converter, unit: str) -> Weights:
        weights = converter.unit(unit)
        self.require_unchanged()
        return weights

    def _converter(self) -> Converter:
        import torch

        from components.weights.convert.conversion import Converter

        return Converter(
            self.config,
            self.source.checkpoint(),
            self.adapters,
            self.weight_format,
            getattr(torch, self.packing.dtype),
            self.device,
            self.packing.quantized,
            self.packing.as_arrived,
        )

    @cached_property
    def _row_supply(self) -> RowSupply:
        from components.weights.convert.adaln import RowSupply

        entry = self._entries.adaln if self.use_cache else None
        source, adapters = self.source, self.adapters
        manifest = {"description": description_of(source, adapters), "sources": _source_paths(source, adapters)}
        return RowSupply(source, adapters, entry, manifest, self.packing.dtype, self.device, self.require_unchanged)

    @cached_property
    def _entries(self) -> _Entries:
        entries = _entries_for(self.source, self.adapters, self.packing, self.cache)
        if self.use_cache:
            for entry in entries:
                entry.use(self)
        return entries


class _Entries(NamedTuple):
    weights: Entry
    adaln: Entry


def _entries_for(source: TransformerSource, adapters: Sequence[Adapter], packing: Packing, cache: Cache) -> _Entries:
    """Returns the cache entries for the converted weights and for the AdaLN rows."""
    base = {"source": digests(source.files, cache), "config": keyed_fields(source.config), "order": source.qkv_order}
    base |= keyed_reading(source.reading)
    updates = [_adapter_identity(adapter, cache) for adapter in adapters]
    adaln_names = source.config.adaln_shapes().keys()
    adaln_updates = [update for update, adapter in zip(updates, adapters, strict=True) if adapter.targets & adaln_names]
    merging: dict[str, object] = {"adapters": updates, "modes": [adapter.settings.mode for adapter in adapters]}
    if adapters and packing.quantized:
        merging["merge"] = MERGE_VERSION
    return _Entries(
        cache.entry("weights", cache_key(**base, **packing.keyed, **merging)),
        cache.entry("adaln", cache_key(**base, dtype=packing.dtype, adapters=adaln_updates)),
    )


def _adapter_identity(adapter: Adapter, cache: Cache) -> dict[str, object]:
    """Returns everything about an adapter that affects the merged weights."""
    from components.weights.adapters.merging import pair_scale  # it needs torch, and a plan does not get this far

    return {
        "content": digests([adapter.file], cache),
        "strength": float(adapter.settings.strength),
        "scales": {name: [pair_scale(pair) for pair in pairs] for name, pairs in adapter.pairs.items()},
        "order": adapter.qkv_order,
        **keyed_reading(adapter.reading),
        **({"time_embedder": adapter.time_embedder.identity} if adapter.time_embedder else {}),
    }


def description_of(source: TransformerSource, adapters: Sequence[Adapter], packing: Packing | None = None) -> str:
    """Returns the name under which a listing of the cache shows an entry."""
    adapter_names = [f"{adapter.file.name} x{adapter.settings.strength:g}" for adapter in adapters]
    weights = " + ".join([str(source.location), *adapter_names])
    return f"{weights}, {packing.quantization} on {packing.backend}" if packing else weights


def _source_paths(source: TransformerSource, adapters: Sequence[Adapter]) -> list[str]:
    """Returns the files that an entry is made from. Once one of them is gone, the entry is never evicted."""
    return [str(file.path) for file in (*source.files, *(adapter.file for adapter in adapters))]


def hub_addresses(files: Iterable[Location]) -> list[str]:
    """Returns the addresses, pinned to their commits, of those files that came from the hub."""
    addresses = []
    for file in files:
        if file.repository:
            inside = str(file).removeprefix(file.repository)
            addresses.append(f"hf://{file.repository}@{file.commit}{inside}")
    return addresses
