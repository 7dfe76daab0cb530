"""A session owns the back end and the loaded models, and takes one job at a time from its settings to its record."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from components.backends.hardware import Device, Holdings, require_hardware
from components.backends.protocol import Backend, fallbacks_reported_to
from components.h3.config import TransformerConfig
from components.request.resolve import Request
from components.system.errors import Cancelled
from components.tracking.progress import Progress
from components.weights.inventory import Inventory
from components.weights.sources.location import outages_noted
from components.weights.sources.recipes import Rows, table_with
from pipelines.config.settings import Settings
from pipelines.devices.ranks import Ranks
from pipelines.devices.workers import Workers
from pipelines.engine import Engine
from pipelines.graph import Graph, Node, build_node
from pipelines.planning.display import print_plan
from pipelines.planning.placement import MemoryPlan, plan_memory
from pipelines.planning.plan import Plan, check_device, make_plan
from pipelines.runs.composing import recipe_rows
from pipelines.runs.job import Job, plan_facts
from pipelines.runs.log import Log
from pipelines.runs.record import DeviceFacts, Failure, Record, Status


class SharedMachine(NamedTuple):
    """Says that a session is one of several which each run a sweep's jobs on a device of their own."""

    gpu: int
    sessions: int


class Session:
    def __init__(
        self, keeps_models: bool = True, shared: SharedMachine | None = None, ranks: Ranks | None = None
    ) -> None:
        """Starts an empty session. With `keeps_models`, they stay loaded until `unload`. A worker gives its `ranks`."""
        self.keeps_models, self.shared = keeps_models, shared
        self.is_worker, self.ranks = ranks is not None, ranks or Ranks()
        self.job: Job | None = None
        self.on_stop: Callable[[], str] | None = None  # set by a driver that a signal ends normally; returns its notice
        self.jobs_to_come = 1  # whose outputs the cache must leave room for
        self._engine: Engine | None = None
        self._workers: Workers | None = None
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
        """Runs one job and returns its record, for a failure too. Only a signal's cancellation is raised.

        `refused` is the status of a job that is refused before its first stage, and `facts` go into its record.
        """
        job = self.job = Job(settings, Log(folder, progress, cancel))
        job.log.add({"choices": settings.choices, "overrides": settings.overrides, "settings": settings.values})
        job.log.add({"name": settings.run.name, **(facts or {})})
        if settings.origin.config_dir:
            job.log.add({"config_dir": settings.origin.config_dir})
        status: Status = "planned" if settings.run.dry_run else "ok"
        failure: Failure | None = None
        is_a_run = False
        with job.cleanup:
            try:
                graph = build_graph(settings)
                is_a_run = bool(graph.read_from(0) & {"plan", "engine"})
                if is_a_run:
                    self._plan_and_run(job, graph)
                else:  # a tool such as `pipeline=cache`, which needs neither a request nor a device
                    graph.run({"settings": settings, "log": job.log}, lambda node: nullcontext(), self.ranks)
                    status = "ok"
            except KeyboardInterrupt as interrupt:
                cancelled = job.cancelled()
                if not isinstance(interrupt, Cancelled) or interrupt.signal_number:
                    raise
                failure = cancelled["error"]
            except Exception as error:
                backend = self._engine.backend if self._engine and job.has_started and not self._workers else None
                status, failure = "failed" if job.has_started else refused, job.describe(error, backend)
            # This is outside the handlers, so that no traceback still holds what the job was working on.
            self._tidy_up(job, failure)
            if failure and failure["kind"] == "cancelled":
                return cancelled
            return job.conclude(status, failure, is_a_run)

    def plan(
        self, settings: Settings, request: Request, graph: Graph, offline: bool, user_recipes: Rows | None = None
    ) -> Plan:
        """Plans a job, and keeps what it has read of the weights' files for the next one.

        With `offline`, the released models are described from the catalog, without the network.
        Without `user_recipes`, it reads the recipes that the job adds to the shipped ones.
        """
        opened = settings.model, settings.adapters, settings.run.cache, offline, settings.quantization.text_encoder
        recipes = table_with(recipe_rows(settings) if user_recipes is None else user_recipes)
        key = repr((opened, recipes, Path.cwd()))
        if key not in self._inventories or self._inventories[key].changed_files():
            self._inventories[key] = Inventory(*opened, recipes)
        jobs_at_once = self.shared.sessions if self.shared else 1
        return make_plan(settings, request, self._inventories[key], graph, self.jobs_to_come, jobs_at_once)

    def engine(self, settings: Settings) -> Engine:
        """Returns the engine for these settings, in place of one for other hardware."""
        hardware = replace(settings.hardware, placement="auto", devices=settings.hardware.ranks, split="auto")
        if self._engine is None or self._engine.hardware != hardware:
            if self._engine:
                self._engine.unload()
            self._engine = Engine(hardware, settings.run.cache.folder, self.ranks)
        return self._engine

    def workers(self, settings: Settings, log: Log) -> Workers | None:
        """Returns the processes that do the job's work, or None if this one does."""
        gpus, on_cuda = self._gpus(settings), settings.hardware.device == "cuda"
        needs_workers = not self.is_worker and (self.shared is not None or gpus != (0,))
        if self._workers:
            ended = self._workers.close.alive and self._workers.ended()
            if ended:
                log.warn(f"{ended} after the last job, so the weights are loaded again.")
            still_suit = needs_workers and (self._workers.gpus, self._workers.on_cuda) == (gpus, on_cuda)
            if ended or not self._workers.close.alive or not still_suit:
                self._workers.close()
                self._workers = None
        if needs_workers and not self._workers:
            if self._engine:
                self._engine.unload()
            self._workers = Workers(gpus, on_cuda, self.shared.sessions if self.shared else len(gpus), log)
        return self._workers

    def device(self, settings: Settings, log: Log) -> Device:
        workers = self.workers(settings, log)
        return workers.device if workers else self.engine(settings).backend.device

    def release(self) -> None:
        """Takes the models off the device, unless they are resident. They stay loaded."""
        if self._engine:
            self._engine.release()

    def unload(self) -> None:
        self._inventories.clear()
        if self._workers:
            self._workers.close()
        if self._engine:
            self._engine.unload()

    def _plan_and_run(self, job: Job, graph: Graph) -> None:
        settings, log = job.settings, job.log
        finishes_in_place = False
        if any(stage.finishes_earlier_run for stage in graph.stages):
            finishes_in_place = job.go_on_from_earlier_run()
        request = job.read_request(graph)
        if not settings.run.dry_run:
            require_hardware(settings.hardware, settings.choices["hardware"])
            settings.logger.check()
        if graph.writes:
            job.check_folder(request, finishes_in_place)
        user_recipes = recipe_rows(settings)
        with outages_noted(log.warn):
            plan = self.plan(settings, request, graph, offline=settings.run.dry_run, user_recipes=user_recipes)
        for warning in plan.warnings:
            log.warn(warning)
        if not self.shared and len(settings.hardware.cards) > settings.hardware.ranks:
            log.warn("With hardware.split=jobs this job has one of the devices. For all of them: hardware.split=clip")

        if settings.run.dry_run:
            memory = self._place(plan, graph, None, log)
            if settings.run.progress == "bar":
                print_plan(plan, graph, memory)
            memory.require_fit()
            return
        if plan.denoising and graph.writes:
            request.film.read()
        memory = self._place(plan, graph, self._open_device(plan, graph, log), log)
        memory.require_fit()
        if graph.writes:
            job.claim_folder(request, user_recipes, finishes_in_place)
        job.has_started = True
        self._run_here_or_in_workers(job, graph, plan, user_recipes, memory.holdings)

    def _open_device(self, plan: Plan, graph: Graph, log: Log) -> Device:
        log.progress.stage("start")
        with log.loading():
            device = self.device(plan.settings, log)
        log.add({"device": device.name})
        check_device(plan, graph, device)
        return device

    def _place(self, plan: Plan, graph: Graph, device: Device | None, log: Log) -> MemoryPlan:
        is_reused = self.keeps_models or plan.settings.run.repeats > 1
        memory = plan_memory(plan, graph, device.memory_bytes if device else None, is_reused)
        log.add(plan_facts(plan, memory))
        return memory

    def _run_here_or_in_workers(
        self, job: Job, graph: Graph, plan: Plan, user_recipes: Rows, holdings: Holdings
    ) -> None:
        settings, log, gpus = job.settings, job.log, self._gpus(job.settings)
        with log.loading():
            log.add({"contents": plan.contents()})
        if self._workers is None:
            log.add({"devices": [run_stages(graph, plan, holdings, gpus[0], self.engine(settings), log)]})
            return
        if job.owns_folder:  # a worker that is killed cannot remove its own
            job.cleanup.callback(job.folder.remove_partial_files)
        arguments = settings.for_another_process(plan.request.prompt), user_recipes, holdings, gpus, self.jobs_to_come
        log.add({"devices": self._workers.call(_run_in_worker, log, settings.run.cache.folder, *arguments)})

    def _tidy_up(self, job: Job, failure: Failure | None) -> None:
        """Keeps the models only if more jobs may follow, and if no fault has left them in doubt."""
        has_failed = failure is not None and failure["kind"] != "cancelled"
        if not self.keeps_models or (has_failed and job.has_started):
            self.unload()
        elif job.has_started:
            self.release()
        elif failure:
            self._inventories.clear()

    def _gpus(self, settings: Settings) -> tuple[int, ...]:
        return (self.shared.gpu,) if self.shared else settings.hardware.cards[: settings.hardware.ranks]


def build_graph(settings: Settings) -> Graph:
    """Has Hydra build the pipeline's stages, and wires them."""
    nodes = [build_node(name, node) for name, node in settings.stage_nodes.items()]
    return Graph(nodes, {"settings": Settings, "plan": Plan, "engine": Engine, "log": Log})


def run_stages(graph: Graph, plan: Plan, holdings: Holdings, gpu: int, engine: Engine, log: Log) -> DeviceFacts:
    """Runs the graph once, or as often as `repeats` says. Returns what was measured on this device."""
    settings, ranks = plan.settings, engine.ranks
    renders, decodes = plan.denoising is not None and graph.writes, "video_decoder" in plan.parts
    ranks.start_job(decodes)
    engine.place(holdings)
    if renders or decodes:
        with log.loading(), fallbacks_reported_to(log.warn):
            # The first rank goes first, so that the others find its choice of the dense kernel in the cache.
            ranks.from_first(lambda: _try_device(plan, engine.backend))
            if not ranks.is_first:
                _try_device(plan, engine.backend)

    planned_bytes = max((need["device"] for need in log.facts.get("estimated_memory_bytes", {}).values()), default=0)
    with outages_noted(log.warn), engine.backend.awake(), engine.backend.wired(planned_bytes):
        first_seconds = _run_once(graph, settings, plan, engine, log)
        if renders and settings.run.repeats > 1:
            weight_cache = log.facts["weight_cache"]
            # A timed request has a new prompt, so it must not find this one in the cache.
            afresh = settings.changed({"prompt_cache": False}, {}, settings.origin.overrides)
            afresh = replace(afresh, request=settings.request, run=replace(settings.run, prompt_cache=False))
            graph = build_graph(afresh)
            timed = [_run_once(graph, afresh, plan, engine, log) for _ in range(settings.run.repeats)]
            log.summarize_repeats(first_seconds, timed)
            log.add({"weight_cache": weight_cache})
    name, peaks = engine.backend.device.name, log.facts["stage_memory_bytes"]
    return {"index": gpu, "name": name, "stage_memory_bytes": peaks, "exchanged_bytes": ranks.exchanged_bytes}


def _run_once(graph: Graph, settings: Settings, plan: Plan, engine: Engine, log: Log) -> dict[str, float]:
    """Returns the seconds of each stage, and of the request."""

    def watch(node: Node) -> AbstractContextManager[None]:
        still_to_read: list[str] = []
        for stage in graph.stages[graph.nodes.index(node) :]:
            still_to_read += ["transformer"] if stage.needs_transformer else []
            still_to_read += stage.parts(plan.request)
        engine.read_ahead.want(still_to_read)
        return log.stage(node.name, node.stage.once, engine.backend, node.stage.shown)

    try:
        graph.run({"settings": settings, "plan": plan, "engine": engine, "log": log}, watch, engine.ranks)
    finally:
        engine.read_ahead.want([])
    return log.request_seconds()


def _try_device(plan: Plan, backend: Backend) -> None:
    """Launches a few kernels, so that a machine which cannot build them is spared the download."""
    if plan.denoising is None:
        backend.try_device(TransformerConfig(), backend.unquantized())
        return
    weight_format = plan.denoising.quantization.build(plan.settings.hardware.dtype)
    backend.try_device(plan.files.config, weight_format or backend.unquantized())


def _run_in_worker(
    session: Session,
    log: Log,
    settings: Settings,
    user_recipes: Rows,
    holdings: Holdings,
    gpus: tuple[int, ...],
    jobs_to_come: int,
) -> DeviceFacts:
    """Runs a job that the parent process has planned, and whose notes and refusals it has given."""
    session.jobs_to_come, graph = jobs_to_come, build_graph(settings)
    plan = session.plan(settings, settings.resolve_request(), graph, offline=False, user_recipes=user_recipes)
    facts = run_stages(graph, plan, holdings, gpus[session.ranks.rank], session.engine(settings), log)
    session.release()
    return facts
