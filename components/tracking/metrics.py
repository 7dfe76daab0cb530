"""A job's measurements, as the rows that every logger records."""

from typing import Any

SUMS_OF_STAGES = ("request", "total")


def step_metrics(record: dict[str, Any]) -> list[dict[str, Any]]:
    sigmas = record.get("sigmas") or {}
    skipped = record.get("skipped_steps")
    return [
        {"step": index + 1, "seconds": seconds}
        | ({"skipped": int(index in skipped)} if skipped else {})
        | {f"{stream}_sigma": values[index] for stream, values in sigmas.items() if index < len(values or ())}
        for index, seconds in enumerate(record.get("step_seconds") or ())
    ]


def stage_metrics(record: dict[str, Any]) -> list[dict[str, Any]]:
    memory = record.get("stage_memory_bytes") or {}
    return [
        {"stage": stage, "seconds": seconds}
        | {f"{place}_bytes": peak for place, peak in (memory.get(stage) or {}).items()}
        for stage, seconds in (record.get("seconds") or {}).items()
        if stage not in SUMS_OF_STAGES
    ]


def own_metrics(record: dict[str, Any]) -> list[dict[str, Any]]:
    """The numbers that users' stages reported."""
    return [{"metric": name, "value": value} for name, value in (record.get("metrics") or {}).items()]
