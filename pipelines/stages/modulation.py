"""The AdaLN rows of a job's timesteps: cached, computed from the source, or taken from an MLX conversion."""

from __future__ import annotations

from typing import TYPE_CHECKING

from components.errors import H3Error
from components.weights.cache.store import CacheUnwritable
from components.weights.sources.transformer_source import TransformerSource
from pipelines.log import Log
from pipelines.planning.plan import Plan
from pipelines.stages.files import Files

if TYPE_CHECKING:
    from components.weights.cache.adaln import TimestepRows
    from components.weights.cache.prepared import CachedRows


def timestep_rows(plan: Plan, log: Log, files: Files) -> TimestepRows:
    """The keyframe's timestep is cached with the others, so that a picture never needs the source again."""
    source, timesteps = plan.transformer.source, plan.transformer.schedule.distinct_timesteps()
    if source.baked_timesteps:
        return _baked_rows(plan, log, files, timesteps)
    return _source_rows(plan, log, source, files.rows, timesteps, files.merge_device)


def describe_weights(plan: Plan) -> str:
    adapters = (f"{a.file.name} x{a.settings.strength:g}" for a in plan.transformer.adapters)
    return " + ".join([str(plan.transformer.source.location), *adapters])


def _source_rows(
    plan: Plan, log: Log, source: TransformerSource, cached: CachedRows, timesteps: list[float], device: str
) -> TimestepRows:
    from components.weights.cache.prepared import compute_rows

    settings = plan.settings
    missing = cached.missing(timesteps) if settings.run.weight_cache else timesteps
    rows = compute_rows(source, plan.transformer.adapters, missing, settings.hardware.dtype, device, log.tick)
    try:
        if rows and settings.run.weight_cache:
            cached.add(rows, describe_weights(plan))
    except CacheUnwritable as error:
        if settings.task == "convert":
            raise
        log.warn(f"The AdaLN rows are not cached. {error}")
    return rows | cached.load([timestep for timestep in timesteps if timestep not in rows])


def _baked_rows(plan: Plan, log: Log, files: Files, timesteps: list[float]) -> TimestepRows:
    import torch

    from components.weights.cache.baked_adaln import approximate, read_baked

    source, dtype = plan.transformer.source, getattr(torch, plan.settings.hardware.dtype)
    baked = read_baked(source)
    indices = {timestep: source.baked_index(timestep) for timestep in timesteps}
    rows = {
        t: {name: table[index] for name, table in baked.items()} for t, index in indices.items() if index is not None
    }
    # Planning has checked the ladder, so only the keyframe's timestep can be left.
    for timestep in indices.keys() - rows.keys() if plan.request.keyframes else ():
        cached = plan.settings.run.weight_cache and not files.rows.missing([timestep])
        if original := source if cached else _original_of(plan):
            rows |= _source_rows(plan, log, original, files.rows, [timestep], files.merge_device)
            log.fields["keyframe_modulation"] = {"method": "exact", "error": 0.0}
            continue
        rows[timestep], error = approximate(source, baked, timestep)
        log.fields["keyframe_modulation"] = {"method": "approximate", "error": error}
        log.warn(
            f"{source.location} has no AdaLN row for keyframes, and its source weights are not in model.path. The row "
            f"is fitted from the baked ones, with a relative error of {error:.1e} on the final layer."
        )
    return {timestep: {name: row.to(dtype) for name, row in tensors.items()} for timestep, tensors in rows.items()}


def _original_of(plan: Plan) -> TransformerSource | None:
    """The model's own transformer, if it is on this machine and the conversion was made from it."""
    from components.weights.cache.baked_adaln import was_converted_from

    try:
        original = plan.model.downloaded_own_transformer()
    except H3Error:
        return None  # deleted in part, which the caller's warning covers
    return original if original and was_converted_from(plan.transformer.source, original) else None
