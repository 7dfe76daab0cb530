"""This module chooses where the large models wait: the quickest arrangement in which every stage fits the memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, get_args

from components.backends.hardware import Hardware, Holding, Holdings, LargeModel, keeps_small_models
from components.h3.prompt import TEXT_ENCODER_LAYERS
from components.system.errors import ResourceError
from components.system.files import format_bytes
from components.system.memory import host_memory_free, host_memory_limit
from pipelines.graph import Graph
from pipelines.planning.footprint import Footprint
from pipelines.planning.plan import Plan

PROCESS_BYTES = 600 << 20  # Python and the libraries
RING_ROUNDING = 1.6  # PyTorch rounds the pinned buffers that layers pass through up to powers of two
# The share of memory that a plan aims to stay within. The estimates leave out fragmentation and the frameworks'
# workspaces. On a Mac it is a share of the GPU's working set, which already leaves the rest to other programs.
COMFORTABLE_SHARE = 0.9
# The relative time that a holding adds to a request, from the bytes that it moves and how often it moves them:
# staged and streamed from the host, then staged and streamed from the disk.
_COSTS: dict[LargeModel, tuple[int, ...]] = {
    "text_encoder": (3, 2, 9, 8),
    "transformer": (3, 20, 7, 80),
    "vae": (1, 15, 2, 30),
}


class Need(NamedTuple):
    device: int
    host: int


@dataclass(frozen=True)
class MemoryPlan:
    holdings: Holdings
    needs: dict[str, Need]  # of the first rank's device, and of the host for all ranks and workers together
    available: Need
    others: dict[str, Need]  # of each other rank of a split clip

    def share_used(self) -> float:
        return max(used / have for need in self.needs.values() for used, have in zip(need, self.available, strict=True))

    def require_fit(self) -> None:
        """Refuses a plan that does not fit, and names the stage that is furthest over its memory."""
        share, stage, kind, used, have = max(
            (used / have, stage, kind, used, have)
            for stage, need in self.needs.items()
            for kind, used, have in zip(Need._fields, need, self.available, strict=True)
        )
        if share > 1:
            setting = "hardware.memory_gib" if kind == "device" else "hardware.host_memory_gib"
            raise ResourceError(
                f"The stage {stage} needs about {format_bytes(used)} of {kind} memory, and there is "
                f"{format_bytes(have)}. Use a smaller canvas, fewer frames, a quantization or "
                f"hardware.placement=auto; raise {setting} to try anyway."
            )


def plan_memory(plan: Plan, graph: Graph, device_bytes: int | None, reuse: bool) -> MemoryPlan:
    """Returns the quickest placement that fits comfortably, or else the one that comes nearest to fitting.

    `device_bytes` is None where the device was not looked at. `reuse` says that more requests will follow.
    """
    hardware, footprints = plan.settings.hardware, [stage.memory(plan) for stage in graph.stages]
    available = _available(hardware, device_bytes)
    # Pinned memory cannot be paged out, so it must not count on what other programs are using.
    measures_host = device_bytes is not None and not hardware.host_memory_gib
    pinnable = host_memory_free(with_children=hardware.cards != (0,)) if measures_host else available.host
    shared = [footprint if footprint.on_every_rank else Footprint() for footprint in footprints]
    blocks = plan.files.config.blocks if plan.denoising else 1

    def estimate(holdings: Holdings) -> MemoryPlan:
        needs = dict(_needs(graph, footprints, holdings, hardware, reuse))
        others = dict(_needs(graph, shared, holdings, hardware, reuse)) if hardware.ranks > 1 else {}
        for stage, (device, host) in needs.items():
            needs[stage] = Need(
                device, plan.jobs_at_once * host + (hardware.ranks - 1) * others.get(stage, Need(0, 0)).host
            )
        return MemoryPlan(holdings, needs, available, others)

    def can_pin(memory: MemoryPlan) -> bool:
        pins = any(holding.on_host for holding in memory.holdings.values())
        return not pins or max(need.host for need in memory.needs.values()) <= COMFORTABLE_SHARE * pinnable

    def is_comfortable(memory: MemoryPlan) -> bool:
        return can_pin(memory) and memory.share_used() <= COMFORTABLE_SHARE

    options = [dict(_options(model, hardware, reuse, blocks)) for model in get_args(LargeModel)]
    tried = []
    for held in sorted(product(*options), key=lambda held: sum(map(dict.__getitem__, options, held))):
        candidate = estimate(dict(zip(get_args(LargeModel), held, strict=True)))
        if is_comfortable(candidate):
            better = map(estimate, _with_encoder_layers_kept(candidate.holdings, hardware, reuse))
            return next(filter(is_comfortable, better), candidate)
        if can_pin(candidate):
            tried.append(candidate)
    return min(tried, key=MemoryPlan.share_used)


def _with_encoder_layers_kept(holdings: Holdings, hardware: Hardware, reuse: bool) -> Iterator[Holdings]:
    """Yields ways to give the text encoder what the other models leave of a card's memory, the quickest first."""
    is_streamed_by_choice = (
        hardware.placements.text_encoder == "auto" and holdings["text_encoder"].placement == "streamed"
    )
    if not (reuse and hardware.device == "cuda" and is_streamed_by_choice):
        return
    for kept in range(TEXT_ENCODER_LAYERS - 1, 0, -1):
        share = kept / TEXT_ENCODER_LAYERS
        yield holdings | {"text_encoder": Holding("streamed", on_host=True, kept_share=share)}
        if not holdings["text_encoder"].on_host:
            yield holdings | {"text_encoder": Holding("streamed", on_host=False, kept_share=share)}


def _options(model: LargeModel, hardware: Hardware, reuse: bool, blocks: int) -> Iterator[tuple[Holding, float]]:
    """Yields each way to hold the model that the settings allow, with the relative time that it adds to a request."""
    choice = getattr(hardware.placements, model)
    if choice == "resident" or (choice == "auto" and reuse):
        yield Holding("resident"), 0
    movable = (Holding(placement, on_host) for on_host in (True, False) for placement in ("staged", "streamed"))
    for holding, cost in zip(movable, _COSTS[model], strict=True):
        # A host copy pays only if it is read again, and only where the host's memory is not the device's.
        is_read_again = reuse or (holding.placement == "streamed" and model != "text_encoder")
        host_copy_pays = is_read_again and not hardware.shares_host_memory
        if choice not in ("auto", holding.placement) or (holding.on_host and not host_copy_pays):
            continue
        if (model, choice, holding.placement) != ("transformer", "auto", "streamed"):
            yield holding, cost
            continue
        first_reading = 0 if reuse and holding.on_host else _COSTS[model][2]
        # With no request to follow, the kept blocks can make room for the video decoder, so that more of them fit.
        for_one_stage = hardware.backend == "mlx" and not reuse
        for share in (kept / blocks for kept in range(blocks)):
            yield Holding("streamed", holding.on_host, share, for_one_stage), first_reading + cost * (1 - share)


def _needs(
    graph: Graph, footprints: list[Footprint], holdings: Holdings, hardware: Hardware, reuse: bool
) -> Iterator[tuple[str, Need]]:
    """Yields each stage's peak: its own work, and whatever the other stages have left in memory by then."""
    for index, (node, footprint) in enumerate(zip(graph.nodes, footprints, strict=True)):
        device, host, still_read = footprint.working, PROCESS_BYTES + footprint.host, graph.read_from(index)
        if hardware.device == "metal":
            device += footprint.metal_scratch
        for other_index, other in enumerate(footprints if reuse else footprints[: index + 1]):
            if other_index != index and keeps_small_models(holdings):
                device += other.small_model
            if other.model:
                is_handed_on = other.handed_on and other_index < index and graph.nodes[other_index].name in still_read
                weights = _weights(other, holdings[other.model], other_index == index or is_handed_on, hardware)
                device, host = device + weights[0], host + weights[1]
        if hardware.shares_host_memory:
            host += device
        has_no_device = (hardware.backend, hardware.device) == ("torch", "cpu")
        yield node.name, Need(0 if has_no_device else int(device), int(host))


def _weights(footprint: Footprint, holding: Holding, in_use: bool, hardware: Hardware) -> tuple[float, float]:
    """Returns the bytes that a large model takes on the device and on the host."""
    if holding.placement == "resident" or (in_use and holding.placement == "staged"):
        device = footprint.weights
    elif holding.for_one_stage and not in_use:
        device = 0
    else:
        device = holding.kept_share * footprint.weights + (footprint.streamed if in_use else 0)
    host = (1 - holding.kept_share) * footprint.weights if holding.on_host else 0
    if holding.on_host or holding.placement == "resident":
        host += footprint.kept_on_host
    if in_use and not hardware.shares_host_memory:
        host += RING_ROUNDING * footprint.streamed
    return device, host


def _available(hardware: Hardware, device_bytes: int | None) -> Need:
    """Returns the memory that a plan may use. A dry run for a GPU assumes it, as it may be typed on any machine."""
    host = int(hardware.host_memory_gib * 2**30) if hardware.host_memory_gib else host_memory_limit()
    if hardware.device == "cpu":
        both = min(host, int(hardware.memory_gib * 2**30)) if hardware.memory_gib else host
        return Need(both, both)
    gib = hardware.memory_gib or (None if device_bytes else hardware.assumed_memory_gib)
    device = int(gib * 2**30) if gib else device_bytes or host
    if device_bytes is not None or hardware.host_memory_gib:
        return Need(device, host)
    if hardware.device == "metal":
        return Need(device, device * 4 // 3)  # a Mac's GPU may use three quarters of its memory
    host_gib_per_card = 128  # enough to pin every model, so the plan shows what the quickest placement needs
    return Need(device, len(hardware.cards) * host_gib_per_card * 2**30)
