"""`pipeline=doctor`: tries this machine with no download, and says what works and how fast."""

import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from components import machine
from components.backend import WeightFormat
from components.errors import H3Error, ResourceError
from components.files import format_bytes
from components.h3.attention import AttentionPolicy, Dense, Sol, Trained
from components.hardware import require_hardware
from components.request import resolve_request
from components.tracking.progress import Progress
from pipelines.configuration.composer import Composer
from pipelines.configuration.overrides import ROOT, to_override
from pipelines.configuration.settings import Settings
from pipelines.engine import Engine
from pipelines.log import Log
from pipelines.planning.choices import check_backend, check_capability
from pipelines.planning.placement import plan_memory
from pipelines.planning.plan import Plan
from pipelines.record import Finding, Record
from pipelines.session import Session, wire

MIN_KEYFRAME_PSNR = 25  # the bundled models reach 30 dB and more


def examine(
    session: Session, settings: Settings, folder: Path, progress: Progress, cancel: threading.Event | None
) -> Record:
    if settings.run.dry_run:
        return session.run(settings, folder, progress, cancel)
    check_backend(settings)
    request = resolve_request(settings.request, settings.model, settings.hardware.default_canvas_limit)
    plan, log = session.plan(settings, request, wire(settings), offline=True), Log(folder, progress, cancel)
    findings: list[Finding] = []
    for name, check in _Doctor(session, plan).checks():
        try:
            with log.stage(name, once=True, backend=None):
                findings.append({"name": name, "ok": True, "text": machine.anonymous(check())})
        except Exception as error:  # a broken driver or library raises almost anything, and the report must go on
            text = str(error) if isinstance(error, H3Error) else f"{error!r:.300} Please report it with this output."
            findings.append({"name": name, "ok": False, "text": machine.anonymous(text)})
            if name == "device":
                break
    session.unload()
    log.add({"choices": settings.choices, "findings": findings})
    failed = [f"{finding['name']}: {finding['text']}" for finding in findings if not finding["ok"]]
    return log.record("failed", {"kind": "resource", "message": " ".join(failed)}) if failed else log.record("ok")


@dataclass
class _Doctor:
    session: Session
    plan: Plan

    def checks(self) -> Iterator[tuple[str, Callable[[], str]]]:
        yield from (("machine", machine.system), ("packages", machine.packages))
        yield "disk", lambda: machine.require_disks(self.plan.disk_needs())
        yield from (("device", self.device), ("memory", self.memory))
        yield from self.engine.backend.trials(self.weight_format, self.plan.transformer.attention)
        yield from (("bundled model", self.render), ("estimate", self.estimate))

    @cached_property
    def engine(self) -> Engine:
        require_hardware(self.plan.settings.hardware, self.plan.settings.choices["hardware"])
        return self.session.engine(self.plan.settings)

    @cached_property
    def weight_format(self) -> WeightFormat:
        settings = self.plan.settings
        return settings.quantization.build(settings.hardware.dtype) or self.engine.backend.unquantized()

    def device(self) -> str:
        device = self.engine.backend.device
        check_capability(self.plan.settings, self.plan.transformer.attention, device)
        _ = self.weight_format
        return f"{device.name}, with {format_bytes(device.memory_bytes)} to use"

    def memory(self) -> str:
        memory = plan_memory(self.plan, wire(self.plan.settings), self.engine.backend.device.memory_bytes, reuse=False)
        memory.require_fit()
        placements = ", ".join(f"{model} {held.placement}" for model, held in memory.holdings.items())
        return f"the request needs an estimated {memory.share_used():.0%} of it ({placements})"

    def render(self) -> str:
        settings, attention = self.plan.settings, self.plan.transformer.attention
        chosen: dict[str, object] = {group: settings.choices[group] for group in ("hardware", "quantization")}
        chosen |= {"model": "mini", "adapter": "fasth3_vsa" if isinstance(attention, Trained) else "turbo_lora_4step"}
        chosen |= {"vsa": "sol"} if isinstance(attention, Sol) else {}
        own = ("hardware.dtype", "hardware.kernels", "hardware.fuse_passes", "quantization.", "vsa.precision")
        chosen |= {key: value for key, value in settings.values.items() if key.startswith(own)}
        with tempfile.TemporaryDirectory() as folder:
            chosen |= {"first_frame": ROOT / "bundled/sample.png", "cache_dir": Path(folder, "cache")}
            small = Composer(settings.config_dir, settings.search_path).settings(
                [to_override(key, value) for key, value in chosen.items()]
            )
            record = self.session.run(small, Path(folder, "run"), Progress())
        if record["error"]:
            raise ResourceError(record["error"]["message"])
        psnr, kernels = record["keyframe_psnr"]["first"], (record["kernels"] or {}).items()
        if psnr < MIN_KEYFRAME_PSNR:
            raise ResourceError(f"Its first frame is only {psnr:.1f} dB from its picture. Try hardware.kernels=plain.")
        return f"first frame at {psnr:.1f} dB; " + "; ".join(f"{work}: {kernel}" for work, kernel in kernels)

    def estimate(self) -> str:
        from components import timing

        plan, own = self.plan, self.plan.transformer
        calls = [(step, block) for step in range(own.schedule.steps) for block in range(plan.files.config.blocks)]
        dense = sum(isinstance(own.attention, Dense) or own.attention.is_dense(*call) for call in calls)
        blocks: dict[AttentionPolicy, int] = {own.attention: len(calls) - dense, Dense(): dense}
        work = (
            plan.request.film.window,
            plan.estimated_rows,
            plan.files.config,
            blocks,
            plan.weights_of("video_decoder"),
        )
        return timing.estimate(self.engine.backend, self.weight_format, plan.settings.hardware.device == "cpu", *work)
