"""A job's account of itself: what it tells the user as it runs, and the fields of its result."""

import platform
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from components.backend import Backend
from components.tracking.memory import HostPeak
from components.tracking.progress import Progress

SCHEMA = 1
NOT_PART_OF_A_REQUEST = ("download", "load", "convert", "warm_up")
_PACKAGES = ("h3run", "torch", "triton", "diffusers", "transformers", "mlx", "mlx-vlm", "av", "hydra-core")
_EMPTY_UNTIL_KNOWN = (
    "video_path",
    "prompt",
    "seed",
    "width",
    "height",
    "frames",
    "steps",
    "sigmas",
    "weight_cache",
    "kernels",
)


class Log:
    def __init__(self, folder: Path, progress: Progress) -> None:
        self.folder, self.progress = folder, progress
        self.started = time.perf_counter()
        self.fields: dict[str, Any] = {}
        self.warnings: list[str] = []
        self.notes: list[str] = []
        self.seconds: dict[str, float] = {}
        self.other_loading = 0.0
        self.memory: dict[str, dict[str, int]] = {}
        self.config_files: dict[str, object] = {}
        self.backend: Backend | None = None
        self.current_stage: str | None = None

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            self.progress.warn(message)

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)
            self.progress.note(message)

    def tick(self, done: int, total: int) -> None:
        self.progress.advance(done, total)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self.current_stage = name
        self.progress.stage(name)
        started, loading_before = time.perf_counter(), self.other_loading
        if self.backend:
            self.backend.reset_peak()
        with HostPeak() as host:
            yield
            device = self.backend.peak_bytes() if self.backend else 0
        self.seconds[name] = time.perf_counter() - started - (self.other_loading - loading_before)
        self.memory[name] = {"device": device, "host": host.bytes}

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Work that a process does once. Its time goes to `load`, whichever stage it falls in."""
        started = time.perf_counter()
        yield
        self.other_loading += time.perf_counter() - started

    def request_seconds(self) -> dict[str, float]:
        # With the weights already loaded, what `load` still does, such as staging them, is done for every request.
        in_memory = (self.fields.get("weight_cache") or {}).get("in_memory")
        apart = set(NOT_PART_OF_A_REQUEST) - ({"load"} if in_memory else set())
        request = sum(seconds for stage, seconds in self.seconds.items() if stage not in apart)
        return self.seconds | {"request": request}

    def summarize_repeats(self, warm_up: dict[str, float], timed: list[dict[str, float]]) -> None:
        """The first request loaded and compiled, so it supplies those times and is left out of the rest."""
        spreads = {
            name: {"median": statistics.median(values), "min": min(values), "max": max(values)}
            for name in timed[0]
            if name not in NOT_PART_OF_A_REQUEST and (values := [seconds[name] for seconds in timed])
        }
        self.fields["repeats"] = {"count": len(timed), "warm_up_seconds": warm_up["request"], "seconds": spreads}
        self.seconds = {name: spreads[name]["median"] if name in spreads else warm_up[name] for name in self.seconds}

    def record(self, status: str, error: dict[str, str] | None = None) -> dict[str, Any]:
        seconds = self.request_seconds() | {"total": time.perf_counter() - self.started}
        seconds["load"] = seconds.get("load", 0.0) + self.other_loading
        if repeats := self.fields.get("repeats"):
            seconds["request"] = repeats["seconds"]["request"]["median"]
        steps, denoise = self.fields.get("steps"), seconds.get("denoise")
        return {
            "schema": SCHEMA,
            "status": status,
            **dict.fromkeys(_EMPTY_UNTIL_KNOWN),
            "adapters": [],
            **self.fields,
            "output_dir": str(self.folder),
            "seconds": seconds,
            "forwards_per_second": steps / denoise if steps and denoise else None,
            "peak_memory_bytes": {
                kind: max((m[kind] for m in self.memory.values()), default=0) for kind in ("device", "host")
            },
            "stage_memory_bytes": self.memory,
            "notes": self.notes,
            "warnings": self.warnings,
            "versions": _versions(),
            "error": error,
        }


@cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
