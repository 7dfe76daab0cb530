"""This module prints a dry run's plan: the job's details, each stage's memory, the downloads and a verdict."""

import re
from collections.abc import Iterator

from rich.console import Console
from rich.table import Table

from components.backends.hardware import Hardware
from components.backends.shares import length, shares
from components.h3.geometry import FPS
from components.request.condition import Line
from components.system.files import format_bytes
from components.system.machine import Disk, disks
from components.weights.adapters.adapter import Adapter
from components.weights.formats.parts import PARTS
from components.weights.sources.location import Location
from pipelines.graph import INPUTS, Graph
from pipelines.planning import advice
from pipelines.planning.placement import COMFORTABLE_SHARE, MemoryPlan, Need
from pipelines.planning.plan import Download, Plan

_COMPONENT_NAMES = {"text_encoder": "text encoder", "vae": "video VAE", "audio_vae": "audio VAE"}

TOO_LITTLE_DISK = "TOO LITTLE DISK"  # in capitals, to stand out in a log that has no colour


def print_plan(plan: Plan, graph: Graph, memory: MemoryPlan) -> None:
    """Prints the details of the job, then each stage's memory, and last the advice and the verdict."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    geometry, downloads = plan.request.geometry, downloads_by_part(plan, graph)
    needed_disks = disks(plan.disk_needs(memory.holdings["transformer"].reads_every_step))
    details = [
        ("Choices", " ".join(f"{group}={option}" for group, option in plan.settings.choices.items() if option)),
        ("Canvas", f"{geometry.width}x{geometry.height}, {geometry.frames} frames ({geometry.frames / FPS:.2f} s)"),
        *_output_lines(plan),
        *_device_lines(plan),
    ]
    if plan.denoising:
        details += _denoising_lines(plan, graph, memory)
    details += _download_lines(plan, downloads)
    details += [("Disk", f"{TOO_LITTLE_DISK}: {disk}" if disk.missing else str(disk)) for disk in needed_disks]
    _print_lines(console, details)
    console.print()
    console.print(_stage_table(plan, graph, memory), soft_wrap=False)
    console.print()
    _print_lines(console, _under("Faster", advice.faster_settings(plan, graph)))
    _print_lines(console, _under("Verdict", verdict(plan, memory, downloads, needed_disks)))


def _print_lines(console: Console, lines: list[Line]) -> None:
    for label, text in lines:
        console.print(f"{label:<13}{text}".rstrip(), style="bold red" if TOO_LITTLE_DISK in text else None)


def _under(label: str, texts: list[str]) -> list[Line]:
    """Puts the label before the first text only."""
    return [("" if index else label, text) for index, text in enumerate(texts)]


def _output_lines(plan: Plan) -> Iterator[Line]:
    if sides := plan.settings.request.output_sides:
        yield "Output", f"{sides[0]}x{sides[1]}"


def _device_lines(plan: Plan) -> Iterator[Line]:
    hardware = plan.settings.hardware
    cards = f"{'GPUs' if hardware.device == 'cuda' else 'processes'} {', '.join(map(str, hardware.cards))}"
    if plan.jobs_at_once > 1:
        yield "Devices", f"{cards} take one job each. The host's memory is that of them all."
    elif hardware.ranks > 1:
        yield "Devices", f"{cards} share the clip. The host's memory is that of them all."
        if plan.denoising:
            heads = shares(plan.files.config.heads, hardware.ranks)
            yield "", f"Heads of each: {', '.join(str(length(share)) for share in heads)}"
    elif hardware.cards != (0,):
        yield "Devices", f"{'GPU' if hardware.device == 'cuda' else 'process'} {hardware.cards[0]}"


def _denoising_lines(plan: Plan, graph: Graph, memory: MemoryPlan) -> list[Line]:
    film, files, schedule = plan.request.film, plan.files, plan.transformer.schedule
    rows = f"{film.window.video_rows:,} video, {film.window.audio_rows:,} audio, "
    rows += f"{max(map(film.given_rows, film.windows)):,} given"
    options = (f"{key}={value}" for key, value in plan.attention_options.items() if value != ())
    placements = []
    for model, holding in memory.holdings.items():
        kept = f" ({holding.kept_share:.0%} of it stays)" if holding.kept_share else ""
        placements.append(f"{model} {holding.placement}{kept}")
    return [
        *(line for condition in film.conditions for line in condition.description(files.config, plan.estimated_rows)),
        ("Rows", f"about {plan.estimated_rows:,}: {rows}, about {plan.estimated_text_rows:,} text"),
        ("Weights", f"{files.source.location}: {files.config.blocks} blocks of width {files.config.hidden}"),
        *_under("", advice.on_capability(plan)),
        *(("Adapter", _describe(adapter)) for adapter in files.adapters),
        ("Schedule", str(schedule)),
        *_under("Recipe", [_describe_recipe(plan)] if files.governing_recipe.distilled else []),
        ("Video sigmas", " ".join(f"{sigma:.6g}" for sigma in schedule.video_sigmas)),
        ("Audio sigmas", " ".join(f"{sigma:.6g}" for sigma in schedule.audio_sigmas)),
        ("Attention", " ".join([plan.transformer.attention.name, *options])),
        *_under("Placement", [", ".join(placements), *advice.on_placement(plan, graph, memory)]),
    ]


def _download_lines(plan: Plan, downloads: list[Download]) -> list[Line]:
    if not downloads:
        return [("To download", "nothing")]
    texts = [format_bytes(sum(download.size for download in downloads))]
    for download in downloads:
        noun = "file" if download.file_count == 1 else "files"
        amount = f"{download.file_count:>2} {noun:<5} {format_bytes(download.size):>10}"
        texts.append(f"{download.part:<13}{amount}  {download.source}")
    if plan.settings.hardware.device == "metal" and plan.settings.choices["model"] == "fasth3_v2" and plan.downloads():
        texts.append("model=fasth3_v2_compact needs about a third of this download.")
    return _under("To download", texts)


def _stage_table(plan: Plan, graph: Graph, memory: MemoryPlan) -> Table:
    hardware = plan.settings.hardware
    has_other_gpus = bool(memory.others) and hardware.device != "cpu"
    devices = [f"GPU {hardware.cards[0]}", "Others"] if has_other_gpus else ["Device (estimate)"]
    table = Table("Stage", "Follows", *devices, "Host (estimate)", box=None, pad_edge=False)
    for stage in graph.nodes:
        follows = ", ".join(sorted({*stage.sources, *stage.after} - set(INPUTS)))
        need = memory.needs[stage.name]
        sizes = (need.device, memory.others[stage.name].device, need.host) if has_other_gpus else need
        table.add_row(stage.name, follows, *(format_bytes(size) if size else "" for size in sizes))
    device, host = map(format_bytes, memory.available)
    if hardware.device == "cpu":
        table.add_row("available", "", "", host)
    else:
        table.add_row("assumed", "", *[device] * len(devices), host)
    return table


def _describe_recipe(plan: Plan) -> str:
    recipe = plan.files.governing_recipe
    return f"{recipe.source}, following {recipe.basis}"


def _describe(adapter: Adapter) -> str:
    if not adapter.tensors:
        return f"{adapter.file} (its tensors are checked before it is downloaded)"
    scale = f", scale from {adapter.scale_source}" if adapter.scale_source else ""
    changed = f"{len(adapter.tensors)} tensors, which change {len(adapter.targets)} of the model's weights"
    return f"{adapter.file}: {changed}{scale}"


def downloads_by_part(plan: Plan, graph: Graph) -> list[Download]:
    """Returns one download for each part that has files missing. A file that two parts share counts once."""
    missing, downloads = plan.downloads(), []
    for part, files in _files_by_part(plan).items():
        sizes = {file: missing.pop(file) for file in files if file in missing}
        if sizes:
            file_count = sum(map(_files_meant_by, sizes))
            places = list(sizes) if file_count == 1 else [file.parent for file in sizes]
            source = ", ".join(dict.fromkeys(map(str, places)))
            downloads.append(Download(part, file_count, sum(sizes.values()), source))
    return downloads + [download for stage in graph.stages for download in stage.other_downloads(plan)]


def _files_meant_by(file: Location) -> int:
    """Counts the files behind a name. An offline plan that knows only their total size has one name for all shards."""
    all_shards = re.search(r"\*-of-(\d+)", file.name)
    return int(all_shards[1]) if all_shards else 1


def _files_by_part(plan: Plan) -> dict[str, list[Location]]:
    files: dict[str, list[Location]] = {part: [] for part in ("transformer", *_COMPONENT_NAMES.values(), "adapter")}
    for name, part in plan.parts.items():
        component, _ = PARTS[name]
        files[_COMPONENT_NAMES[component]].extend(part.source.files)
    if plan.denoising:
        files["transformer"].extend(plan.files.source.files)
        files["adapter"].extend(adapter.file for adapter in plan.files.adapters)
    return files


def verdict(plan: Plan, memory: MemoryPlan, downloads: list[Download], disks: list[Disk]) -> list[str]:
    """Returns one line about the memory and one about the disk."""
    return [_on_memory(plan.settings.hardware, memory), _on_disk(downloads, disks)]


def peak_need(memory: MemoryPlan) -> Need:
    """Returns the most that any stage needs of a device, and the most that any needs of the host."""
    needs = memory.needs.values()
    return Need(max(need.device for need in needs), max(need.host for need in needs))


def _on_memory(hardware: Hardware, memory: MemoryPlan) -> str:
    peak, available, share = peak_need(memory), memory.available, memory.share_used()
    fits = _how_it_fits(share)
    device_need, host_need = map(format_bytes, peak)
    device, host = map(format_bytes, available)
    if hardware.device == "cpu":
        return f"The job {fits} in the {host} of memory that it may use here: it needs an estimated {host_need}."
    host_is_tighter = peak.host / available.host > peak.device / available.device
    if share > COMFORTABLE_SHARE and host_is_tighter:
        return f"The job {fits} in the assumed {host} of host memory: it needs an estimated {host_need}."
    if hardware.device == "metal":
        return (
            f"The job {fits} the assumed Mac of {host}: it needs an estimated {host_need}, "
            f"and {peak.device / available.device:.0%} of the {device} that the GPU may use."
        )
    if not peak.device:
        return f"The job {fits}: it puts nothing on the GPU, and needs an estimated {host_need} of host memory."
    gpus, where = ("GPUs", "on each") if len(hardware.cards) > 1 else ("GPU", "there")
    return (
        f"The job {fits} the assumed {gpus} of {device}: it needs an estimated {device_need} {where}, "
        f"and {host_need} of host memory."
    )


def _how_it_fits(share_used: float) -> str:
    if share_used > 1:
        return "does not fit"
    return "only just fits" if share_used > COMFORTABLE_SHARE else "fits"


def _on_disk(downloads: list[Download], disks: list[Disk]) -> str:
    size = format_bytes(sum(download.size for download in downloads)) if downloads else "nothing"
    if remedies := [disk.remedy() for disk in disks if disk.missing]:
        return f"It downloads {size}, and this machine has {TOO_LITTLE_DISK}. {' '.join(remedies)}"
    return f"It downloads {size}, and this machine's disk has room."
