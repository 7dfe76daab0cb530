"""One job, from its settings to its result."""

import traceback
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from components.errors import H3Error, ResourceError
from components.files import write_json
from components.tracking.progress import Progress
from pipelines import run_folder
from pipelines.configuration.saved import config_files, fingerprint, save_config
from pipelines.configuration.settings import Settings
from pipelines.engine import Engine, engine_for, require_hardware, unload_models
from pipelines.log import Log
from pipelines.planning.choices import check_backend
from pipelines.planning.display import plan_fields, print_plan
from pipelines.planning.placement import plan_memory
from pipelines.planning.plan import Plan, make_plan
from pipelines.request import Request, resolve_request


@dataclass
class Job:
    settings: Settings
    folder: Path
    progress: Progress
    sweep: Path | None = None

    def __post_init__(self) -> None:
        self.log = Log(self.folder, self.progress)
        self.owns_folder = self.started = False
        self.reuse = self.sweep is not None or self.settings.run.keep_loaded or self.settings.run.repeats > 1

    def run(self) -> dict[str, Any]:
        """The result, for a failure too. Only cancellation is raised, once it is recorded."""
        settings = self.settings
        self.log.fields |= {"choices": settings.choices, "overrides": settings.overrides, "settings": settings.values}
        with ExitStack() as self.held:
            try:
                return self._conclude(self._carry_out())
            except KeyboardInterrupt:
                self.cancelled()
                raise
            except Exception as error:
                failure = self._describe(error)
            # Outside the handler, so that the traceback no longer holds what the job was working on.
            if self.started:
                unload_models()
            return self._conclude("skipped" if self.sweep and not self.started else "failed", failure)

    def cancelled(self) -> dict[str, Any]:
        """Records the cancellation, without waiting for a logger."""
        error = {"kind": "cancelled", "message": f"Cancelled.{self._way_to_finish()}"}
        if self.owns_folder and not run_folder.is_finished(self.folder):
            return self._save("failed", error)
        return self.log.record("failed", error)

    def _carry_out(self) -> str:
        settings, log = self.settings, self.log
        if settings.task == "tool":
            settings.graph.run({"settings": settings, "log": log}, lambda name: nullcontext())
            return "ok"
        if settings.task == "decode":
            self._continue_earlier_result()
        request = self._resolve_request()
        if not settings.run.dry_run:
            require_hardware(settings.hardware, settings.choices["hardware"])
            settings.logger.check()
        self._check_folder(request)
        plan = make_plan(settings, request, offline=settings.run.dry_run)
        for warning in plan.warnings:
            log.warn(warning)
        if settings.run.dry_run:
            self._place(plan, None)
            return "planned"

        log.progress.stage("start")
        with log.loading():
            engine = engine_for(settings.hardware)
        self._check_capability(engine)
        self._place(plan, engine)
        if settings.task != "convert":
            self._claim_folder(request)
            with log.loading():
                engine.backend.import_libraries()
        self.started, log.backend = True, engine.backend
        self._run_requests(plan, engine)
        return "ok"

    def _resolve_request(self) -> Request:
        settings, log = self.settings, self.log
        log.fields |= {"prompt": settings.request.prompt, "seed": settings.request.seed}
        if settings.task != "decode":
            check_backend(settings)
        request = resolve_request(settings.request, settings.model, settings.hardware.default_canvas_limit)
        geometry = request.geometry
        log.fields |= {
            "prompt": request.prompt,
            "width": geometry.width,
            "height": geometry.height,
            "frames": geometry.frames,
        }
        for note in request.notes if settings.task == "generate" else ():
            log.note(note)
        for warning in request.warnings:
            log.warn(warning)
        return request

    def _continue_earlier_result(self) -> None:
        earlier = run_folder.read_result(Path(self.settings.run.replay or self.folder))
        self.log.fields |= {key: value for key, value in earlier.items() if key not in ("schema", "status")}
        self.log.seconds |= {k: v for k, v in (earlier.get("seconds") or {}).items() if k not in ("request", "total")}
        self.log.memory |= earlier.get("stage_memory_bytes") or {}
        self.log.warnings += earlier.get("warnings") or []

    def _finishes_in_place(self) -> bool:
        return (
            self.settings.task == "decode" and Path(self.settings.run.replay or "").resolve() == self.folder.resolve()
        )

    def _check_folder(self, request: Request) -> None:
        if self.settings.task != "convert":
            run_folder.refuse_overwriting(
                self.folder, None if self._finishes_in_place() else fingerprint(self.settings, request)
            )
            run_folder.require_space(self.folder, request.geometry)

    def _claim_folder(self, request: Request) -> None:
        self.held.enter_context(run_folder.claim(self.folder))
        self._check_folder(request)  # another run may have finished there while this one was planning
        self.log.config_files = config_files(self.settings, request)
        if not self._finishes_in_place():
            save_config(self.folder, self.log.config_files)
        self.owns_folder = True

    def _check_capability(self, engine: Engine) -> None:
        device, quantization = engine.backend.device, self.settings.quantization
        self.log.fields["device"] = device.name
        if self.settings.task != "decode" and (device.capability or 99) < quantization.needs.min_capability:
            raise ResourceError(
                f"quantization={quantization.name} needs compute capability {quantization.needs.min_capability}, and "
                f"the {device.name} has {device.capability}. Use quantization=none."
            )

    def _place(self, plan: Plan, engine: Engine | None) -> None:
        memory = plan_memory(plan, engine.backend.device.memory_bytes if engine else None, self.reuse)
        self.log.fields |= plan_fields(plan, memory)
        if engine:
            engine.place(memory.holdings)
        elif self.settings.run.progress == "bar":
            print_plan(plan, memory)
        memory.require_fit()

    def _run_requests(self, plan: Plan, engine: Engine) -> None:
        settings, log = self.settings, self.log
        inputs = {"settings": settings, "plan": plan, "engine": engine, "log": log}
        settings.graph.run(inputs, log.stage)
        if settings.run.repeats > 1 and settings.task == "generate":
            # A timed request has a new prompt, so it must not find this one in the cache.
            inputs["plan"] = replace(plan, settings=replace(settings, run=replace(settings.run, prompt_cache=False)))
            warm_up, first_fields, timed = log.request_seconds(), dict(log.fields), []
            for _ in range(settings.run.repeats):
                settings.graph.run(inputs, log.stage)
                timed.append(log.request_seconds())
            log.fields["weight_cache"] = first_fields.get("weight_cache")
            log.summarize_repeats(warm_up, timed)
        if not (self.sweep or settings.run.keep_loaded):
            engine.unload()

    def _describe(self, error: Exception) -> dict[str, str]:
        log = self.log
        if isinstance(error, H3Error):
            kind, message = error.kind, str(error)
        elif isinstance(error, MemoryError) or (log.backend and log.backend.is_out_of_memory(error)):
            kind = "resource"
            message = (
                f"The stage {log.current_stage} ran out of memory. Close other programs, or try "
                "hardware.placement=streamed or a smaller canvas."
            )
        else:
            described = {"kind": "bug", "message": f"{type(error).__name__}: {error}{self._way_to_finish()}"}
            return described | {"traceback": "".join(traceback.format_exception(error))}
        return {"kind": kind, "message": message + self._way_to_finish()}

    def _way_to_finish(self) -> str:
        if self.owns_folder and (self.folder / run_folder.LATENTS).exists() and not run_folder.is_finished(self.folder):
            command = run_folder.finishing_command(self.folder, self.settings.config_dir)
            return f" The latents are saved. To finish the run: {command}"
        return ""

    def _conclude(self, status: str, error: dict[str, str] | None = None) -> dict[str, Any]:
        settings, log = self.settings, self.log
        # A refusal leaves no folder behind unless one was asked for, and never touches another run's result.
        asked_for = settings.run.output_dir is not None and settings.task != "tool"
        if self.owns_folder or (asked_for and self._is_free()):
            record = self._save(status, error)
            if status == "ok" and settings.run.reference and settings.task == "generate":
                from pipelines.reference import measure_distances  # it runs a job of its own

                measure_distances(self)
                record = self._save(status, error)
            if self.started or (self.sweep and not settings.run.dry_run):
                settings.logger.log(self.folder, record, (self.sweep or self.folder).name, log.warn)
                return self._save(status, error)  # with what the logger had to say
        return log.record(status, error)

    def _is_free(self) -> bool:
        with suppress(H3Error, OSError), run_folder.claim(self.folder):
            return not run_folder.holds_work(self.folder)
        return False

    def _save(self, status: str, error: dict[str, str] | None) -> dict[str, Any]:
        record = self.log.record(status, error)
        try:
            write_json(self.folder / run_folder.RESULT, record)
        except ResourceError as unwritten:
            self.log.warn(str(unwritten))
        return record
