"""Choosing where the large models wait: the quickest arrangement that the memory allows."""

from dataclasses import dataclass
from itertools import product
from typing import get_args

from components.errors import ResourceError
from components.files import format_bytes
from components.hardware import Hardware, Holding
from components.tracking.memory import host_memory_limit
from pipelines.planning.memory import Holdings, LargeModel, Need, estimate
from pipelines.planning.plan import Plan

# The share of memory that a plan aims to stay within. The estimates leave out fragmentation and the frameworks'
# workspaces, and a Mac also runs its owner's other programs.
COMFORTABLE_SHARE = {"cpu": 0.9, "cuda": 0.9, "metal": 0.8}

# The relative time that a holding adds to a request, from the bytes that it moves and how often it moves them.
_COSTS: dict[LargeModel, dict[Holding, int]] = {
    "text_encoder": {
        Holding("streamed", True): 2,
        Holding("staged", True): 3,
        Holding("streamed"): 8,
        Holding("staged"): 9,
    },
    "transformer": {
        Holding("staged", True): 3,
        Holding("staged"): 7,
        Holding("streamed", True): 20,
        Holding("streamed"): 80,
    },
    "vae": {Holding("staged", True): 1, Holding("staged"): 2, Holding("streamed", True): 15, Holding("streamed"): 30},
}


@dataclass(frozen=True)
class MemoryPlan:
    holdings: Holdings
    needs: dict[str, Need]
    available: Need

    def share_used(self) -> float:
        return max(used / have for need in self.needs.values() for used, have in zip(need, self.available, strict=True))

    def require_fit(self) -> None:
        for stage, need in self.needs.items():
            for kind, used, have in zip(Need._fields, need, self.available, strict=True):
                if used > have:
                    setting = "hardware.memory_gib" if kind == "device" else "hardware.host_memory_gib"
                    raise ResourceError(
                        f"The stage {stage} needs about {format_bytes(used)} of {kind} memory, and there is "
                        f"{format_bytes(have)}. Use a smaller canvas, fewer frames, a quantization or "
                        f"hardware.placement=auto; raise {setting} to try anyway."
                    )


def plan_memory(plan: Plan, device_bytes: int | None, reuse: bool) -> MemoryPlan:
    """`device_bytes` is None where the device was not looked at. `reuse` says that more requests will follow."""
    hardware = plan.settings.hardware
    available = _available(hardware, device_bytes)
    models: tuple[LargeModel, ...] = get_args(LargeModel)
    arrangements = [
        dict(zip(models, held, strict=True)) for held in product(*(_options(m, hardware, reuse) for m in models))
    ]
    arrangements.sort(key=lambda holdings: sum(_COSTS[model].get(held, 0) for model, held in holdings.items()))
    candidates = [MemoryPlan(holdings, estimate(plan, holdings, reuse), available) for holdings in arrangements]
    return min(candidates, key=lambda candidate: max(candidate.share_used(), COMFORTABLE_SHARE[hardware.device]))


def _options(model: LargeModel, hardware: Hardware, reuse: bool) -> list[Holding]:
    choice = getattr(hardware.placements, model)

    def is_useful(holding: Holding) -> bool:
        """A host copy pays only if it is read again, and only where the host's memory is not the device's."""
        read_again = reuse or (holding.placement == "streamed" and model != "text_encoder")
        return not holding.on_host or (read_again and not hardware.shares_host_memory)

    options = [Holding("resident")] if choice == "resident" or (choice == "auto" and reuse) else []
    return options + [held for held in _COSTS[model] if choice in ("auto", held.placement) and is_useful(held)]


def _available(hardware: Hardware, device_bytes: int | None) -> Need:
    host = int(hardware.host_memory_gib * 2**30) if hardware.host_memory_gib else host_memory_limit()
    if hardware.device == "cpu":
        both = min(host, int(hardware.memory_gib * 2**30)) if hardware.memory_gib else host
        return Need(both, both)
    gib = hardware.memory_gib or (None if device_bytes else hardware.assumed_memory_gib)
    device = int(gib * 2**30) if gib else device_bytes or host
    if hardware.device == "metal" and device_bytes is None and not hardware.host_memory_gib:
        host = device * 4 // 3  # the Mac that is assumed, not the machine that plans for it
    return Need(device, host)
