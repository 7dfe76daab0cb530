"""`pipeline=doctor` tries this machine with no download, and says what works and how fast."""

import tempfile
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, TypeVar, cast

from components.backends.hardware import require_hardware
from components.backends.protocol import WeightFormat
from components.h3.attention import AttentionPolicy, Dense, Sol, Trained
from components.system import machine
from components.system.errors import H3Error, ResourceError
from components.system.files import format_bytes
from components.tracking.progress import Progress, duration, time_in_words
from pipelines.config.composer import Composer
from pipelines.config.overrides import ROOT, to_override
from pipelines.config.settings import Settings
from pipelines.engine import Engine
from pipelines.graph import Graph
from pipelines.planning.choices import check_backend
from pipelines.planning.display import downloads_by_part, peak_need
from pipelines.planning.placement import plan_memory
from pipelines.planning.plan import Plan, check_device
from pipelines.runs.log import Log
from pipelines.runs.record import Finding, Record
from pipelines.session import Session, build_graph

if TYPE_CHECKING:
    from pipelines.devices.several_ranks import SeveralRanks

Result = TypeVar("Result")

MIN_KEYFRAME_PSNR = 25  # the bundled models reach 30 dB and more


def examine(
    session: Session, settings: Settings, folder: Path, progress: Progress, cancel: threading.Event | None
) -> Record:
    """Runs every check, and returns them as the record's findings. The last finding is the verdict."""
    if settings.run.dry_run:
        return session.run(settings, folder, progress, cancel)
    check_backend(settings)
    settings = replace(settings, hardware=replace(settings.hardware, split="clip"))  # so that every device is tried
    log, graph = Log(folder, progress, cancel), build_graph(settings)
    plan = session.plan(settings, settings.resolve_request(), graph, offline=True)
    log.add({"choices": settings.choices, "findings": []})
    _try(log, "machine", machine.system)
    _try(log, "packages", machine.packages)
    _try(log, "disk", lambda: machine.require_disks(plan.disk_needs()))
    seconds = None
    try:
        require_hardware(settings.hardware, settings.choices["hardware"])
        portable = settings.for_another_process(plan.request.prompt)

        def on_the_device(check: Callable[[Session, Log, Settings], Result]) -> Result:
            if workers := session.workers(settings, log):
                return workers.call(check, log, settings.run.cache.folder, portable)[0]
            return check(session, log, settings)

        if on_the_device(_check_device):
            _try(log, "bundled model", lambda: _render_bundled_model(session, plan))
            seconds = on_the_device(_estimate)
    except Exception as error:
        _add_finding(log, "device", False, _words_for(error))
    session.unload()
    failures = [finding for finding in log.facts["findings"] if not finding["ok"]]
    if not failures:
        assert seconds is not None  # the estimate is one of the checks that passed
        _add_finding(log, "verdict", True, _ready(plan, graph, seconds))
        return log.record("ok")
    failures.sort(key=lambda finding: finding["name"] == "disk")  # room is of no use until the device works
    _add_finding(log, "verdict", False, _not_ready(failures))
    message = " ".join(f"{finding['name']}: {finding['text']}" for finding in failures)
    return log.record("failed", {"kind": "resource", "message": message})


def _ready(plan: Plan, graph: Graph, seconds: float) -> str:
    time = "less than a second" if seconds < 1 else f"about {duration(seconds)}"
    if plan.settings.hardware.ranks > 1:
        time += f" on one of the {plan.settings.hardware.ranks} devices alone"
    text = f"This machine is ready. The request should take {time}. That is an estimate, and loading adds to it."
    if size := sum(download.size for download in downloads_by_part(plan, graph)):
        text += f" The first run also downloads {format_bytes(size)}."
    return text


def _not_ready(failures: list[Finding]) -> str:
    first, *later = (f'"{finding["name"]}"' for finding in failures)
    order = f"{first} first, then {', '.join(later)}" if later else first
    return f"This machine is not ready. Mend what failed under {order}, and run the doctor again."


def _check_device(session: Session, log: Log, settings: Settings) -> bool:
    """Runs the checks of the device, its memory and its kernels. Returns False if it cannot be used at all."""
    ranks = session.ranks
    doctor = _Doctor(session, settings)
    if not ranks.from_first(lambda: _try(log, "device", doctor.device)):
        return False
    if ranks.is_first:
        _try(log, "memory", doctor.memory)
    if ranks.size > 1:
        _try(log, "collective", cast("SeveralRanks", ranks).try_collective)
    if ranks.is_first:
        for name, trial in doctor.engine.backend.trials(doctor.weight_format, doctor.plan.transformer.attention):
            _try(log, name, trial)
    return True


def _estimate(session: Session, log: Log, settings: Settings) -> float | None:
    """Returns the request's estimated seconds, unless timing it fails."""
    doctor = _Doctor(session, settings)
    if session.ranks.is_first:
        _try(log, "estimate", doctor.estimate)
    return doctor.estimated_seconds


def _render_bundled_model(session: Session, plan: Plan) -> str:
    """Renders a first frame on the same path as the request, and says how near the clip came to it."""
    settings, attention = plan.settings, plan.transformer.attention
    chosen: dict[str, object] = {group: settings.choices[group] for group in ("hardware", "quantization")}
    chosen |= {"model": "mini", "adapter": "fasth3_vsa" if isinstance(attention, Trained) else "turbo_lora_4step"}
    if isinstance(attention, Sol):
        chosen["vsa"] = "sol"
    if settings.choices["decoder"] == "fp8":
        chosen["decoder"] = "fp8"
    hardware_keys = (f"hardware.{key}" for key in ("dtype", "kernels", "fuse_passes", "dense_attention", "devices"))
    copied = (*hardware_keys, "quantization.", "vsa.precision")
    chosen |= {key: value for key, value in settings.values.items() if key.startswith(copied)}
    with tempfile.TemporaryDirectory() as folder:
        chosen |= {"first_frame": ROOT / "bundled/sample.png", "cache_dir": Path(folder, "cache")}
        composer = Composer(settings.origin.config_dir, settings.origin.search_path)
        small = composer.settings([to_override(key, value) for key, value in chosen.items()])
        # The workers stay for the estimate, since starting them again would take longer than it does.
        kept_models = session.keeps_models
        session.keeps_models = kept_models or settings.hardware.cards != (0,)
        try:
            record = session.run(small, Path(folder, "run"), Progress())
        finally:
            session.keeps_models, session.job = kept_models, None
    if record["error"]:
        raise ResourceError(record["error"]["message"])
    psnr, kernels = record["keyframe_psnr"]["first"], (record["kernels"] or {}).items()
    if psnr < MIN_KEYFRAME_PSNR:
        raise ResourceError(f"Its first frame is only {psnr:.1f} dB from its picture. Try hardware.kernels=plain.")
    return f"first frame at {psnr:.1f} dB; " + "; ".join(f"{work}: {kernel}" for work, kernel in kernels)


def _try(log: Log, name: str, check: Callable[[], str]) -> bool:
    """Runs a check, records its finding, and returns whether it passed."""
    try:
        with log.stage(name, once=True, backend=None):
            return _add_finding(log, name, True, check())
    except Exception as error:  # a broken driver or library raises almost anything, and the report must go on
        return _add_finding(log, name, False, _words_for(error))


def _add_finding(log: Log, name: str, ok: bool, text: str) -> bool:
    log.facts["findings"].append({"name": name, "ok": ok, "text": machine.anonymous(text)})
    return ok


def _words_for(error: Exception) -> str:
    return str(error) if isinstance(error, H3Error) else f"{error!r:.300} Please report it with this output."


class _Doctor:
    """Holds the checks that need the device. Each returns what it found, or raises."""

    def __init__(self, session: Session, settings: Settings) -> None:
        self.session, self.graph = session, build_graph(settings)
        self.plan = session.plan(settings, settings.resolve_request(), self.graph, offline=True)
        self.estimated_seconds: float | None = None

    @cached_property
    def engine(self) -> Engine:
        return self.session.engine(self.plan.settings)

    @cached_property
    def weight_format(self) -> WeightFormat:
        settings = self.plan.settings
        return settings.quantization.build(settings.hardware.dtype) or self.engine.backend.unquantized()

    def device(self) -> str:
        device = self.engine.backend.device
        check_device(self.plan, self.graph, device)
        self.plan.settings.quantization.build(self.plan.settings.hardware.dtype)  # refuses if its package is missing
        return f"{device.name}, with {format_bytes(device.memory_bytes)} to use"

    def memory(self) -> str:
        memory = plan_memory(self.plan, self.graph, self.engine.backend.device.memory_bytes, reuse=False)
        memory.require_fit()
        placements = ", ".join(f"{model} {holding.placement}" for model, holding in memory.holdings.items())
        peak, available = peak_need(memory), memory.available
        needed = f"{format_bytes(peak.host)} of the host's {format_bytes(available.host)}"
        if self.plan.settings.hardware.device != "cpu":
            needed = f"{format_bytes(peak.device)} of the GPU's {format_bytes(available.device)}, and {needed}"
        return f"the request needs an estimated {needed} ({placements})"

    def estimate(self) -> str:
        from pipelines.drivers.doctor import timing

        plan, attention = self.plan, self.plan.transformer.attention
        film, geometry, config = plan.request.film, plan.request.geometry, plan.files.config
        calls = list(product(range(plan.transformer.schedule.steps), range(config.blocks))) * len(film.windows)
        dense = sum(isinstance(attention, Dense) or attention.is_dense(*call) for call in calls)
        block_calls: dict[AttentionPolicy, int] = {attention: len(calls) - dense, Dense(): dense}
        given_rows = round(fmean(map(film.given_rows, film.windows)))  # the first window has no overlap to read
        rows = plan.estimated_text_rows + given_rows + film.window.audio_rows + film.window.video_rows
        decoder_weights, fp8_decoder = plan.weights_of("video_decoder"), plan.settings.choices["decoder"] == "fp8"
        work = timing.Workload(geometry, film.window, rows, config, block_calls, decoder_weights, fp8_decoder)
        hardware = plan.settings.hardware
        estimate = timing.estimate(self.engine.backend, self.weight_format, hardware.device == "cpu", work)
        self.estimated_seconds = estimate.denoising_seconds + estimate.decoding_seconds
        text = (
            f"{estimate.measured}. Estimated from these, not measured: "
            f"{time_in_words(estimate.denoising_seconds)} of denoising and "
            f"{time_in_words(estimate.decoding_seconds)} of decoding for "
            f"{geometry.width}x{geometry.height}x{geometry.frames}, without loading, streaming or the prompt."
        )
        return f"on one of the devices, {text}" if hardware.ranks > 1 else text
