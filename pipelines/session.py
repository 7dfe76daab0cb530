"""A session owns the back end and the loaded models, and takes one job at a time from its settings to its record."""

import threading
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from components.hardware import require_hardware
from components.request import Request, resolve_request
from components.tracking.progress import Progress
from components.weights.cache.digests import changed_since
from components.weights.inventory import Inventory
from components.weights.sources.location import outages_noted
from pipelines import run_folder
from pipelines.cancellation import Cancelled
from pipelines.configuration.settings import Settings
from pipelines.engine import Engine
from pipelines.graph import Graph
from pipelines.job import Job
from pipelines.log import Log
from pipelines.planning.choices import check_backend, check_capability
from pipelines.planning.display import plan_facts, print_plan
from pipelines.planning.placement import plan_memory
from pipelines.planning.plan import Plan, make_plan
from pipelines.record import Record, Status


def wire(settings: Settings) -> Graph:
    return Graph(settings.stages, {"settings": Settings, "plan": Plan, "engine": Engine, "log": Log})


class Session:
    """With `keeps_models` they stay loaded until `unload`; otherwise only a job's `keep_loaded` keeps them."""

    def __init__(self, keeps_models: bool = True) -> None:
        self.keeps_models = keeps_models
        self.job: Job | None = None
        self.jobs_to_come = 1  # whose outputs the cache must leave room for
        self._engine: Engine | None = None
        self._inventories: dict[str, Inventory] = {}

    def run(
        self,
        settings: Settings,
        folder: Path,
        progress: Progress,
        cancel: threading.Event | None = None,
        refused: Status = "failed",
        facts: Record | None = None,
    ) -> Record:
        """The record, of a failure too. Only a signal's cancellation is raised, once it is recorded."""
        job = self.job = Job(settings, Log(folder, progress, cancel))
        job.log.add({"choices": settings.choices, "overrides": settings.overrides, "settings": settings.values})
        job.log.add({"name": settings.run.name, **(facts or {})})
        keep = self.keeps_models or settings.run.keep_loaded
        with job.held:
            try:
                status, failure = self._carry_out(job, reuse=keep or settings.run.repeats > 1), None
            except KeyboardInterrupt as interrupt:
                status, failure = "failed", (record := job.cancelled())["error"]
                if not isinstance(interrupt, Cancelled) or interrupt.signal_number:
                    raise
            except Exception as error:
                status, failure = "failed" if job.backend else refused, job.describe(error)
            # Outside the handlers, so that no traceback holds what the job was working on.
            cancelled = failure is not None and failure["kind"] == "cancelled"
            if job.backend and self._engine:
                self._engine.release() if keep and (cancelled or not failure) else self.unload()
            elif not keep or failure:
                self._inventories.clear()
            return record if cancelled else job.conclude(status, failure)

    def unload(self) -> None:
        self._inventories.clear()
        if self._engine:
            self._engine.unload()

    def plan(self, settings: Settings, request: Request, graph: Graph, offline: bool) -> Plan:
        opened = settings.model, settings.adapters, settings.run.cache, offline, settings.quantization.text_encoder
        key = repr((opened, Path.cwd()))
        if key not in self._inventories or self._inventories[key].changed_files():
            self._inventories[key] = Inventory(*opened)
        return replace(
            make_plan(settings, request, self._inventories[key], graph.declared), jobs_to_come=self.jobs_to_come
        )

    def engine(self, settings: Settings) -> Engine:
        hardware = replace(settings.hardware, placement="auto")
        if self._engine is None or self._engine.hardware != hardware:
            if self._engine:
                self._engine.unload()
            self._engine = Engine(hardware, settings.run.cache.folder)
        return self._engine

    def _carry_out(self, job: Job, reuse: bool) -> Status:
        settings, log, graph = job.settings, job.log, wire(job.settings)
        if not graph.read_from(0) & {"plan", "engine"}:
            graph.run({"settings": settings, "log": log}, lambda stage: nullcontext(), log.add)
            return "ok"
        job.wants_result, writes = settings.run.output_dir is not None, any(own.writes for own in graph.declared)
        request = _resolve_request(job, graph)
        if not settings.run.dry_run:
            require_hardware(settings.hardware, settings.choices["hardware"])
            settings.logger.check()
        if writes:
            job.check_folder(request)
        with outages_noted(log.warn):
            plan, engine = self.plan(settings, request, graph, offline=settings.run.dry_run), None
        for warning in plan.warnings:
            log.warn(warning)
        if plan.denoising and writes and not settings.run.dry_run:
            request.film.read()
        if not settings.run.dry_run:
            log.progress.stage("start")
            with log.loading():
                engine = self.engine(settings)
            log.add({"device": engine.backend.device.name})
            if plan.denoising:
                check_capability(settings, plan.denoising.attention, engine.backend.device)

        memory = plan_memory(plan, graph, engine.backend.device.memory_bytes if engine else None, reuse)
        log.add(plan_facts(plan, memory))
        if engine is None and settings.run.progress == "bar":
            print_plan(plan, graph, memory)
        memory.require_fit()
        if engine is None:
            return "planned"
        engine.place(memory.holdings)
        if writes:
            job.claim_folder(request)
        job.backend = engine.backend
        with log.loading():
            log.add({"contents": plan.contents()})
        with outages_noted(log.warn), engine.backend.awake():
            _run_requests(graph, plan, engine, log, settings.run.repeats if writes and plan.denoising else 1)
        return "ok"


def _resolve_request(job: Job, graph: Graph) -> Request:
    settings, log = job.settings, job.log
    continues = any(own.continues for own in graph.declared)
    if continues:
        earlier = Path(settings.run.replay or job.folder)
        job.finishes_in_place = earlier.resolve() == job.folder.resolve()
        log.go_on_from(run_folder.read_result(earlier))
    log.add({"prompt": settings.request.prompt, "seed": settings.request.seed})
    if any("transformer" in own.files for own in graph.declared):
        check_backend(settings)
    request = resolve_request(settings.request, settings.model, settings.hardware.default_canvas_limit)
    geometry = request.geometry
    log.add({"prompt": request.prompt, "width": geometry.width, "height": geometry.height, "frames": geometry.frames})
    for note in request.notes if any("text" in own.files for own in graph.declared) else ():
        log.note(note)
    recorded = run_folder.read_result(Path(settings.run.replay)).get("contents", {}) if settings.run.replay else {}
    changed = changed_since(recorded, settings.run.cache)
    for warning in (*request.warnings, *(f"{file} has changed since the run that is replayed." for file in changed)):
        log.warn(warning)
    return request


def _run_requests(graph: Graph, plan: Plan, engine: Engine, log: Log, repeats: int) -> None:
    def run(settings: Settings) -> dict[str, float]:
        inputs = {"settings": settings, "plan": plan, "engine": engine, "log": log}
        graph.run(inputs, lambda stage: log.stage(stage.name, stage.declared.once, engine.backend), log.add)
        return log.request_seconds()

    first = run(plan.settings)
    if repeats > 1:
        weight_cache = log.record("ok")["weight_cache"]
        # A timed request has a new prompt, so it must not find this one in the cache.
        afresh = replace(plan.settings, run=replace(plan.settings.run, prompt_cache=False))
        log.summarize_repeats(first, [run(afresh) for _ in range(repeats)])
        log.add({"weight_cache": weight_cache})
