"""This module describes each adapter, for a run's result and for its user."""

from typing import TypedDict

from components.backends.protocol import Reporter
from components.weights.adapters.adapter import Adapter

KEPT_TOLERANCE = 0.1


class MergeReport(TypedDict, total=False):
    mode: str
    branched_matrices: int
    kept: float | None
    kept_if_merged: float | None


class AdapterReport(MergeReport, total=False):
    file: str
    tensors: int | None
    strength: float
    scales: list[float]
    scale_source: str | None
    qkv_order: str | None
    gates: bool


def planned(adapter: Adapter) -> AdapterReport:
    """Returns what is known about an adapter before its weights are read."""
    return {
        "file": str(adapter.file),
        "tensors": len(adapter.tensors) or None,
        "strength": adapter.settings.strength,
        "mode": adapter.settings.mode,
        "scale_source": adapter.scale_source,
        "qkv_order": adapter.qkv_order,
        "gates": adapter.gated,
    }


def applied(adapter: Adapter, merge: MergeReport, scales: list[float], log: Reporter) -> AdapterReport:
    """Tells the user how an adapter was applied, and returns the same for the run's record."""
    count, kept = len(adapter.tensors), merge["kept"]
    details = [f"all {count} tensors applied at strength {adapter.settings.strength:g}"]
    if scales:
        scale = f"{scales[0]:g}" if len(scales) == 1 else f"{scales[0]:g} to {scales[-1]:g}"
        details.append(f"scale {scale} from {adapter.scale_source}")
    if merge["kept_if_merged"] is not None:
        details.append(f"a merge keeps {merge['kept_if_merged']:.0%} of the update")
    if merge["branched_matrices"]:
        details.append(f"{merge['branched_matrices']} matrices take it as a run-time branch")
    log.note(f"{adapter.file.name}: {'; '.join(details)}.")
    if kept is not None and abs(kept - 1) > KEPT_TOLERANCE:
        share = f"only {kept:.0%}" if kept < 1 else f"{kept:.0%}"
        log.warn(f"Rounding keeps {share} of {adapter.file.name}. Try adapter.mode=auto, or another quantization.")
    return {**planned(adapter), **merge, "scales": scales}
