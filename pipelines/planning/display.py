"""A plan as a person reads it, and as fields of the result."""

from collections.abc import Iterator
from dataclasses import asdict, replace

from rich.console import Console
from rich.table import Table

from components.files import format_bytes
from components.h3.attention import Trained
from components.h3.geometry import FPS
from components.h3.tiles import count_video_tiles
from components.machine import disks
from components.shares import length, shares
from components.weights.adapters.adapter import Adapter
from components.weights.adapters.report import planned
from components.weights.sources.tiny_decoder import ADDRESS, DOWNLOAD_BYTES
from components.weights.stored_encoder import BITS_PER_WEIGHT
from pipelines.configuration.stages import INPUTS
from pipelines.graph import Graph
from pipelines.planning.given import given_lines, reference_facts
from pipelines.planning.placement import MemoryPlan, plan_memory
from pipelines.planning.plan import Plan
from pipelines.record import Record


def plan_facts(plan: Plan, memory: MemoryPlan) -> Record:
    files = plan.files
    places = [files.model.root, *(file for part in plan.parts.values() for file in part.source.files)]
    places += [files.source.location, *(adapter.file for adapter in files.adapters)] if plan.denoising else []
    facts: Record = {
        "estimated_memory_bytes": {
            stage: need._asdict() | ({"other_devices": memory.others[stage].device} if memory.others else {})
            for stage, need in memory.needs.items()
        },
        "available_memory_bytes": memory.available._asdict(),
        "revisions": {place.repository: place.commit for place in places if place.repository and place.commit},
        "downloads": {str(file): size for file, size in plan.downloads().items()},
    }
    if plan.denoising is None:
        return facts
    schedule = plan.denoising.schedule
    return facts | {
        "steps": schedule.steps,
        "references": reference_facts(plan.request.film, files.config, plan.estimated_rows),
        "sigmas": {"video": schedule.video_sigmas, "audio": schedule.audio_sigmas},
        "adapters": [planned(adapter) for adapter in files.adapters],
        "resolved": {
            "scheduler": schedule.kind,
            "video_shift": schedule.video_shift,
            "audio_shift": schedule.audio_shift,
            "attention": plan.denoising.attention.name,
            "vsa": _attention_options(plan),
            "placement": {model: held.placement for model, held in memory.holdings.items()},
            "kept_on_host": [model for model, held in memory.holdings.items() if held.on_host],
            "kept_blocks": memory.holdings["transformer"].kept_layers(files.config.blocks),
            "qkv_order": files.source.qkv_order,
        },
    }


def print_plan(plan: Plan, graph: Graph, memory: MemoryPlan) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    geometry, files, downloads = plan.request.geometry, plan.files, plan.downloads()
    lines = [
        ("Choices", " ".join(f"{group}={option}" for group, option in plan.settings.choices.items() if option)),
        ("Canvas", f"{geometry.width}x{geometry.height}, {geometry.frames} frames ({geometry.frames / FPS:.2f} s)"),
    ]
    lines += _device_lines(plan)
    if denoising := plan.denoising:
        film = plan.request.film
        rows = f"{film.window.video_rows:,} video, {film.window.audio_rows:,} audio, "
        rows += f"{max(map(film.given_rows, film.windows)):,} {'given' if film.identity() else 'keyframe'}"
        options = (f"{key}={value}" for key, value in _attention_options(plan).items() if value != ())
        placements = (
            f"{model} {held.placement}" + f" ({held.kept_share:.0%} of it stays)" * bool(held.kept_share)
            for model, held in memory.holdings.items()
        )
        lines += [
            *given_lines(film, reference_facts(film, files.config, plan.estimated_rows)),
            ("Rows", f"about {plan.estimated_rows:,}: {rows}, about {plan.estimated_text_rows:,} text"),
            ("Weights", f"{files.source.location}: {files.config.blocks} blocks of width {files.config.hidden}"),
            *(("Adapter", _describe(adapter)) for adapter in files.adapters),
            ("Schedule", str(denoising.schedule)),
            ("Video sigmas", " ".join(f"{sigma:.6g}" for sigma in denoising.schedule.video_sigmas)),
            ("Audio sigmas", " ".join(f"{sigma:.6g}" for sigma in denoising.schedule.audio_sigmas)),
            ("Attention", " ".join([denoising.attention.name, *options])),
            ("Placement", ", ".join(placements)),
        ]
        lines += [("", advice) for advice in _to_keep_in_memory(plan, graph, memory)]
    if (tiny := plan.settings.decoder) and not tiny.is_downloaded(plan.cache.folder):
        lines.append(("Decoder", f"TAEH3, {format_bytes(DOWNLOAD_BYTES)} from {ADDRESS}"))
    lines.append(("To download", format_bytes(sum(downloads.values())) if downloads else "nothing"))
    lines += [("", f"{format_bytes(size):>10}  {file}") for file, size in downloads.items()]
    lines += [("Disk", line + ("" if fits else ": too little")) for line, fits in disks(plan.disk_needs())]
    if plan.settings.hardware.device == "metal" and downloads and plan.settings.choices["model"] == "fasth3_v2":
        lines.append(("", "model=fasth3_v2_compact needs about a third of this download."))
    for label, text in [*lines, ("", "")]:
        console.print(f"{label:<13}{text}".rstrip())

    hardware = plan.settings.hardware
    first, others = hardware.cards[0], bool(memory.others) and hardware.device != "cpu"
    devices = [f"GPU {first}", "Others"] if others else ["Device (estimate)"]
    table = Table("Stage", "Follows", *devices, "Host (estimate)", box=None, pad_edge=False)
    for stage in graph.stages:
        follows = ", ".join(sorted({*stage.sources, *stage.after} - set(INPUTS)))
        need = memory.needs[stage.name]
        sizes = (need.device, memory.others[stage.name].device, need.host) if others else need
        table.add_row(stage.name, follows, *(format_bytes(size) if size else "" for size in sizes))
    device, host = map(format_bytes, memory.available)
    table.add_row("available", "", *["" if hardware.device == "cpu" else device] * len(devices), host)
    console.print(table, soft_wrap=False)


def _device_lines(plan: Plan) -> Iterator[tuple[str, str]]:
    hardware = plan.settings.hardware
    cards = f"{'GPUs' if hardware.device == 'cuda' else 'processes'} {', '.join(map(str, hardware.cards))}"
    if plan.workers > 1:
        yield "Devices", f"{cards} take one job each. The host's memory is that of them all."
    elif hardware.ranks > 1:
        yield "Devices", f"{cards} share the clip. The host's memory is that of them all."
        if plan.denoising:
            heads = shares(plan.files.config.heads, hardware.ranks)
            yield "", f"Heads of each: {', '.join(str(length(own)) for own in heads)}"
    elif hardware.cards != (0,):
        yield "Devices", f"{'GPU' if hardware.device == 'cuda' else 'process'} {hardware.cards[0]}"


def _to_keep_in_memory(plan: Plan, graph: Graph, memory: MemoryPlan) -> Iterator[str]:
    """On a Mac, the finest quantization with which no block is streamed."""
    own, hardware = plan.transformer, plan.settings.hardware
    if hardware.device != "metal" or hardware.placements.transformer != "auto":
        return
    if memory.holdings["transformer"].placement != "streamed":
        yield f"quantization={own.quantization.name} keeps the transformer in memory."
        return
    for name in ("int8", "int6", "int4"):
        size = replace(own.size, bits_per_weight=BITS_PER_WEIGHT[name])
        other = plan_memory(replace(plan, denoising=replace(own, size=size)), graph, memory.available.device, False)
        if other.holdings["transformer"].placement != "streamed":
            yield f"quantization={name} would keep the transformer in memory."
            return


def _describe(adapter: Adapter) -> str:
    if not adapter.tensors:
        return f"{adapter.file} (its tensors are checked before it is downloaded)"
    scale = f", scale from {adapter.scale_source}" if adapter.scale_source else ""
    return f"{adapter.file}: {len(adapter.tensors)} of {len(adapter.tensors)} tensors have a place{scale}"


def _attention_options(plan: Plan) -> dict[str, object]:
    attention, tiles = plan.transformer.attention, count_video_tiles(plan.request.film.window)
    counts = {"video_tiles": tiles, "kept_tiles": attention.kept_tiles(tiles)} if isinstance(attention, Trained) else {}
    return asdict(attention) | counts
