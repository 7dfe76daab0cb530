"""The log tells the user how a job is going, and gathers the times and facts that make its record."""

import math
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import SupportsFloat, cast

from components.backends.protocol import Backend, fallbacks_reported_to
from components.system.errors import Cancelled, NumericError
from components.system.machine import versions
from components.system.memory import HostPeak
from components.tracking.progress import Progress
from pipelines.runs.record import SCHEMA, Failure, Record, Status


def _no_facts() -> Record:
    facts: Record = {"video_path": None, "prompt": None, "seed": None, "width": None, "height": None}
    facts |= {"frames": None, "steps": None, "sigmas": None, "weight_cache": None, "kernels": None}
    return facts | {"adapters": [], "metrics": {}, "notes": [], "warnings": [], "stage_memory_bytes": {}}


@dataclass
class LogState:
    """Holds all that a log has gathered. It passes to the workers that run the stages, and back."""

    facts: Record = field(default_factory=_no_facts)
    seconds: dict[str, float] = field(default_factory=dict)
    once: set[str] = field(default_factory=set)
    loading: float = 0.0
    stage: str | None = None
    finishing_command: str = ""  # for a message, once the latents are saved


class Log:
    def __init__(self, folder: Path, progress: Progress, cancel: threading.Event | None = None) -> None:
        self.folder, self.progress, self._cancel = folder, progress, cancel
        self.state, self._started = LogState(), time.perf_counter()

    @property
    def facts(self) -> Record:
        return self.state.facts

    @property
    def finishing_command(self) -> str:
        """Returns the command that decodes the run, for a message once its latents are saved."""
        return self.state.finishing_command

    @property
    def current_stage(self) -> str | None:
        return self.state.stage

    @property
    def is_cancelled(self) -> bool:
        return self._cancel is not None and self._cancel.is_set()

    def note(self, message: str) -> None:
        if message not in self.facts["notes"]:
            self.facts["notes"].append(message)
            self.progress.note(message)

    def warn(self, message: str) -> None:
        if message not in self.facts["warnings"]:
            self.facts["warnings"].append(message)
            self.progress.warn(message)

    def metric(self, name: str, value: SupportsFloat) -> None:
        if not math.isfinite(value):
            raise NumericError(f"The stage {self.current_stage} reported {value} as {name}. A metric must be finite.")
        self.facts["metrics"][str(name)] = float(value)
        if self.facts["video_path"] and self.state.stage:
            self.state.once.add(self.state.stage)  # It measures the finished clip, which is no part of a request.

    def tick(self, done: int, total: int) -> None:
        """Shows the stage's progress. This is also where a cancelled job stops."""
        self.progress.advance(done, total)
        self.stop_if_cancelled()

    def stop_if_cancelled(self) -> None:
        if self.is_cancelled:
            raise Cancelled

    def add(self, facts: Record) -> None:
        """Records fields of the result. Each replaces any earlier value, but `kernels` gathers those of all stages."""
        kernels = {**(self.facts["kernels"] or {}), **(facts.get("kernels") or {})}
        self.state.facts |= facts
        self.facts["kernels"] = kernels or None

    def go_on_from(self, earlier: Record) -> None:
        """Takes over the times and facts of the run that this job finishes, but for those of its decoding."""
        self.state.seconds |= {
            name: s for name, s in earlier.get("seconds", {}).items() if name not in ("request", "total")
        }
        self.state.once |= {"load", "warm_up"}
        choices, settings = self.facts["choices"], self.facts["settings"]
        self.add(_without_its_decoding(earlier) | {"notes": [], "warnings": [*earlier.get("warnings", ())]})
        self.facts["choices"] = self.facts["choices"] | {"decoder": choices["decoder"]}
        self.facts["settings"] |= {key: value for key, value in settings.items() if key.startswith("decoder.")}

    @contextmanager
    def stage(self, name: str, once: bool, backend: Backend | None, shown: bool = True) -> Iterator[None]:
        """Times and measures a stage. With `once`, its time is no part of the request's."""
        self.stop_if_cancelled()
        self.state.stage = name
        if shown:
            self.progress.stage(name)
        started, loading_before = time.perf_counter(), self.state.loading
        if backend:
            backend.reset_peak()
        with HostPeak() as host, fallbacks_reported_to(self.warn):
            yield
            device, reserved = (backend.peak_bytes(), backend.peak_reserved_bytes()) if backend else (0, 0)
        self.state.seconds[name] = time.perf_counter() - started - (self.state.loading - loading_before)
        if once:
            self.state.once.add(name)
        self.facts["stage_memory_bytes"][name] = {
            "device": device,
            "device_reserved": reserved,
            "host": host.bytes,
        }

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Marks work that a process does once. Its time goes to `load`, whichever stage it falls in."""
        started = time.perf_counter()
        yield
        self.state.loading += time.perf_counter() - started

    def request_seconds(self) -> dict[str, float]:
        request = sum(seconds for stage, seconds in self.state.seconds.items() if stage not in self.state.once)
        return self.state.seconds | {"request": request}

    def summarize_repeats(self, warm_up: dict[str, float], timed: list[dict[str, float]]) -> None:
        """Replaces each stage's time with its median over the timed requests.

        The first request loaded and compiled, so it supplies those times and is left out of the rest.
        """
        times = {name: [seconds[name] for seconds in timed] for name in timed[0] if name not in self.state.once}
        spreads = {
            name: {"median": statistics.median(values), "min": min(values), "max": max(values)}
            for name, values in times.items()
        }
        self.facts["repeats"] = {"count": len(timed), "warm_up_seconds": warm_up["request"], "seconds": spreads}
        self.state.seconds = {
            name: spreads[name]["median"] if name in spreads else warm_up[name] for name in self.state.seconds
        }

    def record(self, status: Status, error: Failure | None = None) -> Record:
        seconds = self.request_seconds() | {"total": time.perf_counter() - self._started}
        seconds["load"] = seconds.get("load", 0.0) + self.state.loading
        if repeats := self.facts.get("repeats"):
            seconds["request"] = repeats["seconds"]["request"]["median"]
        steps, denoise = len(self.facts.get("step_seconds", ())), seconds.get("denoise")
        stages = self.facts["stage_memory_bytes"].values()
        kinds = ("device", "device_reserved", "host")
        peaks = {kind: max((stage.get(kind, 0) for stage in stages), default=0) for kind in kinds}
        heading: Record = {"schema": SCHEMA, "status": status, "error": error, "output_dir": str(self.folder)}
        measured: Record = {"seconds": seconds, "forwards_per_second": steps / denoise if steps and denoise else None}
        # The heading stands first, and also replaces that of a run which this job has gone on from.
        record = heading | self.facts | heading | measured | {"peak_memory_bytes": peaks, "versions": versions()}
        return cast(Record, _finite(record))


def _without_its_decoding(record: Record) -> Record:
    """Returns a run's record without its MP4, what was measured on it, and its decoder's kernels and settings."""
    kept = record | {"video_path": None}
    if record.get("video_path"):
        kept["metrics"] = {}
        kept.pop("scores", None)
        kept.pop("score_directions", None)
        kept.pop("distances", None)
    kernels = record.get("kernels") or {}
    kept["kernels"] = {name: kernel for name, kernel in kernels.items() if not name.startswith("decoder")}
    if "settings" in record:
        kept["settings"] = {key: value for key, value in record["settings"].items() if not key.startswith("decoder.")}
    return kept


def _finite(value: object) -> object:
    """Returns the value with null for each NaN or infinity in it, which JSON cannot hold."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
