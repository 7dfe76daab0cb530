"""A replay keeps its run's weights and schedule, even where a new run would be refused or would get another."""

from dataclasses import replace
from pathlib import Path

from components.cache.store import changed_since
from components.h3.schedule import Schedule, uniform
from components.system.errors import RequestError
from pipelines.config.overrides import key_of
from pipelines.config.settings import Settings
from pipelines.graph import Graph
from pipelines.runs.composing import WEIGHT_KEYS, replays_unchanged
from pipelines.runs.folder import RunFolder
from pipelines.runs.log import Log

_SCHEDULE_KEYS = (*WEIGHT_KEYS, "model.steps", "adapter.recipe", "scheduler.")


def replays_same_weights(settings: Settings) -> bool:
    """Returns whether the job replays a run without naming another transformer or adapter."""
    return replays_unchanged(settings, WEIGHT_KEYS)


def replays_references(settings: Settings) -> bool:
    """Returns whether the job replays a run that had references."""
    return bool(settings.run.replay and RunFolder(Path(settings.run.replay)).result().get("references"))


def check_replayed_weights(settings: Settings, graph: Graph, log: Log) -> None:
    """Refuses a replay whose weights have changed, unless the user has named weights for it."""
    keys = [key_of(override) for override in settings.origin.overrides]
    typed = keys[keys.index("replay") + 1 :] if "replay" in keys else keys  # The recorded settings come first.
    names_weights = any(key.partition(".")[0] in ("model", "adapter", "extra_adapters") for key in typed)
    recorded = RunFolder(Path(str(settings.run.replay))).result().get("contents", {})
    for file in changed_since(recorded, settings.run.cache):
        if graph.needs_transformer and not names_weights:
            raise RequestError(
                f"{file} has changed since the run that is replayed, so the clip would be another. "
                "To use it as it is now, name it on the command line, as model.path or adapter.path."
            )
        log.warn(f"{file} has changed since the run that is replayed.")


def recorded_schedule(settings: Settings, known: Schedule) -> Schedule | None:
    """Returns the schedule of the run that is replayed, unless the user changed something that decides it.

    `known` is the schedule of today's recipe for the same weights.
    """
    if not replays_unchanged(settings, _SCHEDULE_KEYS):
        return None
    record = RunFolder(Path(settings.run.replay or "")).result()
    if replays_references(settings) != settings.model.for_references:  # which chooses the adapter's file
        return None
    try:
        resolved, sigmas = record["resolved"], (record["sigmas"] or {})["video"]
        video_shift, audio_shift = (float(str(resolved[f"{stream}_shift"])) for stream in ("video", "audio"))
        sigmas = [sigma / known.max_sigma for sigma in sigmas[:-1]]
        positions = tuple(round(sigma / (video_shift - (video_shift - 1) * sigma), 12) for sigma in sigmas)
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return None
    # Undoing the shift loses the last bits, which decide whether the cache's entries are found.
    for exact in (known.positions, uniform(len(positions))):
        if positions == tuple(round(position, 12) for position in exact):
            positions = exact
    # Runs that did not record it re-noised only under these two names.
    names = [f"{layer.path} {layer.recipe}".lower() for layer in settings.adapters]
    was_pika = any("pika-h3-flex/" in name or name.endswith(" pika") for name in names)
    renoise = bool(resolved.get("renoise", known.renoise and was_pika))
    shifted = replace(known, positions=positions, video_shift=video_shift, audio_shift=audio_shift)
    return replace(shifted, renoise=renoise, sampler=settings.scheduler.sampler)
