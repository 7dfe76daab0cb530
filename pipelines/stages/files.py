"""Getting the files that a job needs onto this machine, and no others."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from components.backend import WeightFormat
from components.errors import ResourceError
from components.files import format_bytes
from components.weights.cache.digests import digests
from components.weights.sources.location import Location
from components.weights.sources.transformer_source import check_payload
from pipelines.engine import Engine
from pipelines.log import Log
from pipelines.planning.plan import Plan

if TYPE_CHECKING:
    from components.weights.cache.prepared import CachedRows, CachedUnits


@dataclass(frozen=True)
class Files:
    """The content of a job's files, as the cache knows it."""

    units: CachedUnits
    rows: CachedRows
    weight_format: WeightFormat
    merge_device: str
    text_encoder: list[str]


def download_parts(plan: Plan, log: Log) -> None:
    _download(plan.downloads(with_transformer=False), log)


def gather_files(plan: Plan, engine: Engine, log: Log) -> Files:
    from components.weights.adapters.merging import check_finite
    from components.weights.cache.prepared import cache_entries

    settings, source, adapters = plan.settings, plan.transformer.source, plan.transformer.adapters
    hardware, quantization, cache = settings.hardware, settings.quantization, settings.run.cache
    weight_format = quantization.build(hardware.dtype) or engine.backend.unquantized()

    # Adapters come first: they are small, and one that is refused should not cost the other downloads.
    _download({adapter.file: adapter.size for adapter in adapters if not adapter.file.is_downloaded()}, log)
    stored_options = {key: value for key, value in quantization.options.items() if key != "dequantize_from_rows"}
    variant = {"backend": hardware.backend, "quantization": quantization.name, "options": stored_options}
    units, rows = cache_entries(source, adapters, hardware.dtype, variant, cache)
    in_memory = engine.has("transformer", (units.entry, weight_format))
    converted = settings.run.weight_cache and units.entry.manifest() is not None
    if not (in_memory or converted):
        for adapter in adapters:
            check_finite(adapter)

    missing_rows = rows.missing(plan.transformer.schedule.distinct_timesteps())
    needs_source = not converted or bool(missing_rows)
    absent = [file for file in source.files if not file.is_downloaded()]
    if needs_source and absent and cache.was_converted(source.location) and not settings.model.download_again:
        lacking = f"the AdaLN rows of timestep {missing_rows[0]:.6g}" if converted else "weights for these settings"
        raise ResourceError(
            f"The cache lacks {lacking}, and their source in {source.location} was deleted: "
            f"{', '.join(file.name for file in absent)}. Use the settings that were converted, or add "
            f"model.download_again=true to fetch {format_bytes(sum(source.files[file] for file in absent))}."
        )
    _download(plan.downloads(with_transformer=needs_source), log)
    if needs_source and not in_memory:
        check_payload(source)

    text_encoder = digests(plan.parts["text"].files, cache) if "text" in plan.parts else []
    engine.has("text_encoder", text_encoder)
    return Files(units, rows, weight_format, engine.backend.merge_device, text_encoder)


def _download(files: dict[Location, int], log: Log) -> None:
    if files:
        from components.weights.sources.download import download
        from components.weights.sources.hub import HubPath

        log.note(f"Downloading {len(files)} files ({format_bytes(sum(files.values()))}).")
        download([file for file in files if isinstance(file, HubPath)], log.tick)
