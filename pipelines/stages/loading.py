"""The transformer, with its adapters and quantization, by way of the weight cache."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from components.backend import ModulationTable, Transformer
from components.errors import RequestError
from components.hardware import Holding
from components.weights.cache.store import CacheUnwritable
from pipelines.engine import Engine
from pipelines.log import Log
from pipelines.planning.display import adapter_fields
from pipelines.planning.memory import transformer_bytes
from pipelines.planning.plan import Plan
from pipelines.stages.files import Files
from pipelines.stages.modulation import describe_weights, timestep_rows

if TYPE_CHECKING:
    from components.weights.cache.conversion import Converter

AdapterReports = Callable[[], list[dict[str, Any]]]


@dataclass(frozen=True)
class LoadedTransformer:
    transformer: Transformer
    modulation: ModulationTable


def load_transformer(plan: Plan, engine: Engine, log: Log, files: Files) -> LoadedTransformer:
    from components.weights.cache.adaln import modulation_table

    table = modulation_table(timestep_rows(plan, log, files), plan.transformer.schedule, bool(plan.request.keyframes))
    identity = (files.units.entry, files.weight_format)
    _record_cache(plan, log, files, in_memory=engine.has("transformer", identity))

    def build(holding: Holding) -> tuple[Transformer, AdapterReports]:
        if manifest := _cached(plan, log, files):
            reports: AdapterReports = lambda: manifest["adapters"]  # noqa: E731
            read_unit = files.units.reader(pinned=plan.settings.hardware.device == "cuda")
        else:
            converter = _converter(plan, files)
            read_unit, reports = converter.unit, converter.report
        return engine.backend.transformer(plan.transformer.config, read_unit, files.weight_format, holding), reports

    transformer, reports = engine.model("transformer", identity, build)
    transformer.occupy(log.tick)
    _report_adapters(plan, log, reports())
    return LoadedTransformer(transformer, table)


def convert(plan: Plan, log: Log, files: Files) -> None:
    if plan.transformer.as_arrived or not plan.settings.run.weight_cache:
        reason = (
            f"{plan.transformer.source.location} is used as it is"
            if plan.transformer.as_arrived
            else "weight_cache=false"
        )
        raise RequestError(f"There is nothing for pipeline=convert to do: {reason}.")
    _record_cache(plan, log, files, in_memory=False)
    timestep_rows(plan, log, files)
    manifest = _cached(plan, log, files)
    assert manifest is not None
    _report_adapters(plan, log, manifest["adapters"])
    log.note(f"The converted weights are in {files.units.entry.folder}.")


def _cached(plan: Plan, log: Log, files: Files) -> dict[str, Any] | None:
    """The cache entry's manifest, once it is filled. None if this job does without one."""
    settings, entry = plan.settings, files.units.entry
    if not settings.run.weight_cache or plan.transformer.as_arrived:
        return None
    # An unquantized copy is nearly as large as its source and no quicker to read, so it is made only on request.
    if entry.manifest() is None and (settings.quantization.target or settings.task == "convert"):
        if entry.folder.exists():
            log.warn(f"The cache entry {entry.folder} is damaged, and is made again.")
        try:
            description = f"{describe_weights(plan)}, {settings.quantization.name} on {settings.hardware.backend}"
            files.units.fill(_converter(plan, files), transformer_bytes(plan), description, log.tick)
        except CacheUnwritable as error:
            if settings.task == "convert":
                raise
            log.warn(f"The converted weights are not cached. {error}")
    manifest = entry.manifest()
    if manifest and plan.transformer.source.location.repository:
        settings.run.cache.remember_source(plan.transformer.source)
    return manifest


def _converter(plan: Plan, files: Files) -> Converter:
    import torch

    from components.weights.cache.conversion import Converter

    own, dtype = plan.transformer, getattr(torch, plan.settings.hardware.dtype)
    checkpoint = own.source.checkpoint()
    return Converter(
        own.config, checkpoint, own.adapters, files.weight_format, dtype, files.merge_device, own.as_arrived
    )


def _record_cache(plan: Plan, log: Log, files: Files, in_memory: bool) -> None:
    hit = plan.settings.run.weight_cache and files.units.entry.manifest() is not None
    log.fields["weight_cache"] = {"key": files.units.entry.folder.name, "hit": hit, "in_memory": in_memory}


def _report_adapters(plan: Plan, log: Log, reports: list[dict[str, Any]]) -> None:
    from components.weights.adapters.merging import pair_scale
    from components.weights.cache.conversion import MIN_KEPT

    log.fields["adapters"] = []
    for adapter, report in zip(plan.transformer.adapters, reports, strict=True):
        scales = sorted({pair_scale(pair) for pairs in adapter.pairs.values() for pair in pairs})
        log.fields["adapters"].append(adapter_fields(adapter) | report | {"scales": scales})
        count, kept = len(adapter.tensors), report["kept"]
        details = [f"{count} of {count} tensors applied at strength {adapter.settings.strength:g}"]
        if scales:
            scale = f"{scales[0]:g}" if len(scales) == 1 else f"{scales[0]:g} to {scales[-1]:g}"
            details.append(f"scale {scale} from {adapter.scale_source}")
        if report["kept_if_merged"] is not None:
            details.append(f"a merge keeps {min(report['kept_if_merged'], 1):.0%} of the update")
        if report["branched_matrices"]:
            details.append(f"{report['branched_matrices']} matrices take it as a run-time branch")
        log.note(f"{adapter.file.name}: {'; '.join(details)}.")
        if kept is not None and kept < MIN_KEPT:
            log.warn(
                f"Rounding keeps only {kept:.0%} of {adapter.file.name}. Try adapter.mode=auto, or a quantization."
            )
