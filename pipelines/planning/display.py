"""A plan as a person reads it, and as fields of the result."""

from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.table import Table

from components.files import format_bytes
from components.h3.attention import Trained
from components.h3.geometry import FPS
from components.h3.tiles import count_video_tiles
from components.weights.adapters.adapter import Adapter
from components.weights.sources.location import Location
from pipelines.configuration.settings import JOB_INPUTS
from pipelines.planning.placement import MemoryPlan
from pipelines.planning.plan import Plan


def plan_fields(plan: Plan, memory: MemoryPlan) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "estimated_memory_bytes": {stage: need._asdict() for stage, need in memory.needs.items()},
        "available_memory_bytes": memory.available._asdict(),
        "revisions": _revisions(plan),
        "downloads": {str(file): size for file, size in _downloads(plan).items()},
    }
    if denoising := plan.denoising:
        schedule = denoising.schedule
        fields |= {
            "steps": schedule.steps,
            "sigmas": {"video": schedule.video_sigmas, "audio": schedule.audio_sigmas},
            "adapters": [adapter_fields(adapter) for adapter in denoising.adapters],
            "resolved": {
                "scheduler": schedule.kind,
                "video_shift": schedule.video_shift,
                "audio_shift": schedule.audio_shift,
                "attention": denoising.attention.name,
                "vsa": asdict(denoising.attention) | _tile_counts(plan),
                "placement": {model: held.placement for model, held in memory.holdings.items()},
                "kept_on_host": [model for model, held in memory.holdings.items() if held.on_host],
                "qkv_order": denoising.source.qkv_order,
            },
        }
    return fields


def adapter_fields(adapter: Adapter) -> dict[str, Any]:
    return {
        "file": str(adapter.file),
        "tensors": len(adapter.tensors) or None,
        "strength": adapter.settings.strength,
        "mode": adapter.settings.mode,
        "scale_source": adapter.scale_source,
        "qkv_order": adapter.qkv_order,
        "gates": adapter.gated,
    }


def print_plan(plan: Plan, memory: MemoryPlan) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    settings, geometry = plan.settings, plan.request.geometry
    lines = [
        ("Choices", " ".join(f"{group}={option}" for group, option in settings.choices.items() if option)),
        ("Canvas", f"{geometry.width}x{geometry.height}, {geometry.frames} frames ({geometry.frames / FPS:.2f} s)"),
    ]
    if denoising := plan.denoising:
        rows = f"{geometry.video_rows:,} video, {geometry.audio_rows:,} audio, "
        rows += (
            f"{len(plan.request.keyframes) * geometry.frame_rows:,} keyframe, about {plan.estimated_text_rows:,} text"
        )
        options = asdict(denoising.attention) | _tile_counts(plan)
        lines += [
            ("Rows", f"about {plan.estimated_rows:,}: {rows}"),
            (
                "Weights",
                f"{denoising.source.location}: {denoising.config.blocks} blocks of width {denoising.config.hidden}",
            ),
            *(("Adapter", _describe(adapter)) for adapter in denoising.adapters),
            ("Schedule", str(denoising.schedule)),
            ("Video sigmas", " ".join(f"{sigma:.6g}" for sigma in denoising.schedule.video_sigmas)),
            ("Audio sigmas", " ".join(f"{sigma:.6g}" for sigma in denoising.schedule.audio_sigmas)),
            (
                "Attention",
                " ".join(
                    [denoising.attention.name, *(f"{key}={value}" for key, value in options.items() if value != ())]
                ),
            ),
            ("Placement", ", ".join(f"{model} {held.placement}" for model, held in memory.holdings.items())),
        ]
    downloads = _downloads(plan)
    lines.append(("To download", format_bytes(sum(downloads.values())) if downloads else "nothing"))
    lines += [("", f"{format_bytes(size):>10}  {file}") for file, size in downloads.items()]
    for label, text in lines:
        console.print(f"{label:<13}{text}")
    console.print()
    console.print(_stage_table(plan, memory), soft_wrap=False)


def _stage_table(plan: Plan, memory: MemoryPlan) -> Table:
    table = Table("Stage", "Reads", "Device (estimate)", "Host (estimate)", box=None, pad_edge=False)
    for stage in plan.settings.graph.stages:
        reads = ", ".join(source for source in stage.reads.values() if source not in JOB_INPUTS)
        table.add_row(
            stage.name, reads, *(format_bytes(size) if size else "" for size in memory.needs.get(stage.name, ()))
        )
    on_cpu = plan.settings.hardware.device == "cpu"
    table.add_row(
        "available", "", "" if on_cpu else format_bytes(memory.available.device), format_bytes(memory.available.host)
    )
    return table


def _describe(adapter: Adapter) -> str:
    if not adapter.tensors:
        return f"{adapter.file} (its tensors are checked before it is downloaded)"
    scale = f", scale from {adapter.scale_source}" if adapter.scale_source else ""
    return f"{adapter.file}: {len(adapter.tensors)} of {len(adapter.tensors)} tensors have a place{scale}"


def _tile_counts(plan: Plan) -> dict[str, int]:
    attention, tiles = plan.transformer.attention, count_video_tiles(plan.request.geometry)
    return {"video_tiles": tiles, "kept_tiles": attention.kept_tiles(tiles)} if isinstance(attention, Trained) else {}


def _downloads(plan: Plan) -> dict[Location, int]:
    source = plan.denoising and plan.denoising.source
    converted = bool(source and plan.settings.run.cache.was_converted(source.location))
    return plan.downloads(with_transformer=not converted or plan.settings.model.download_again)


def _revisions(plan: Plan) -> dict[str, str]:
    own = plan.denoising
    locations = [plan.model.root, *([own.source.location, *(adapter.file for adapter in own.adapters)] if own else [])]
    return {place.repository: place.commit for place in locations if place.repository and place.commit}
