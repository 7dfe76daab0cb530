"""A job records its request and its plan, claims its folder, and puts its outcome into words and into result.json."""

import shlex
import sys
import traceback
from contextlib import ExitStack, suppress
from pathlib import Path

from components.backends.protocol import Backend
from components.request.resolve import Request
from components.system.errors import H3Error, RequestError
from components.system.files import user_path
from components.weights.adapters.report import planned
from components.weights.sources.recipes import Rows
from pipelines.config.settings import Settings
from pipelines.graph import Graph
from pipelines.planning.choices import check_backend
from pipelines.planning.footprint import output_bytes
from pipelines.planning.placement import MemoryPlan
from pipelines.planning.plan import Plan
from pipelines.planning.replayed import check_replayed_weights
from pipelines.runs import migrations
from pipelines.runs.folder import RunFolder, save_config
from pipelines.runs.identity import difference, identify
from pipelines.runs.log import Log
from pipelines.runs.record import Failure, Record, Status


class Job:
    def __init__(self, settings: Settings, log: Log) -> None:
        self.settings, self.log, self.folder = settings, log, RunFolder(log.folder)
        self.cleanup = ExitStack()  # holds the folder's lock until the job ends
        self.has_started = False  # Its stages have begun, so a failure is no mere refusal.
        self.owns_folder = False
        self.has_saved = False  # its result.json

    def go_on_from_earlier_run(self) -> bool:
        """Takes over the record of the run that this job finishes. Returns whether it does so in the same folder."""
        earlier = RunFolder(Path(self.settings.run.replay or self.folder.path))
        self.log.go_on_from(earlier.result())
        return earlier.path.resolve() == self.folder.path.resolve()

    def read_request(self, graph: Graph) -> Request:
        """Resolves the request, records it, and tells the user what there is to say of it."""
        settings, log = self.settings, self.log
        rewritten = log.facts["prompt"] if "original_prompt" in log.facts else None  # by the run that this one finishes
        log.add({"prompt": rewritten or settings.request.prompt, "seed": settings.request.seed})
        if graph.needs_transformer:
            check_backend(settings)
        ignores_rewrite = "encode_prompt" in settings.stage_nodes and "rewrite" not in graph.read_from(0)
        if settings.collaborators["rewrite"] and ignores_rewrite:
            raise RequestError(
                "No stage of this pipeline reads the stage rewrite. Wire it as generate.yaml does, or use rewrite=none."
            )
        request = settings.resolve_request()
        geometry = request.geometry
        log.add({"prompt": rewritten or request.prompt})
        log.add({"width": geometry.width, "height": geometry.height, "frames": geometry.frames})
        if graph.needs_transformer and graph.writes:
            for note in request.remarks.notes:
                log.note(note)
        for warning in request.remarks.warnings:
            log.warn(warning)
        if len(request.film.scenes) > 1:
            log.add({"cuts": [scene.start for scene in request.film.scenes[1:]]})
        if settings.request.output_size:
            log.add({"output_size": list(request.film.output_size)})
        if settings.run.replay:
            check_replayed_weights(settings, graph, log)
        return request

    def check_folder(self, request: Request, finishes_in_place: bool) -> None:
        """Refuses a folder with other work in it. An unfinished run may be tried again with the same settings."""
        path = self.folder.path
        if self.folder.is_finished():
            raise RequestError(f"{path} holds a finished run, which is never overwritten. Choose another output_dir.")
        if not finishes_in_place and self.folder.holds_work():
            differs = difference(self.folder, identify(self.settings, request), self.settings.origin)
            if differs:
                raise RequestError(
                    f"{path} holds files of another run ({differs}), which would be overwritten. "
                    "Choose another output_dir."
                )
        about = self.folder.about()
        written_before = migrations.files_written(path, about) if about else []
        for file in self.folder.others_files(name for name in request.film.file_names if name not in written_before):
            raise RequestError(f"{file} was not written by h3run, and would be overwritten. Choose another output_dir.")
        self.folder.require_space(output_bytes(request.film))

    def claim_folder(self, request: Request, user_recipes: Rows, finishes_in_place: bool) -> None:
        """Locks the folder for this job, and saves in it the config and the recipes that the user added."""
        self.cleanup.enter_context(self.folder.claim())
        self.check_folder(request, finishes_in_place)  # another run may have finished there while this one planned
        if not finishes_in_place:
            save_config(self.folder, self.settings, request, identify(self.settings, request))
            self.folder.save_recipe_rows(user_recipes)
        self.owns_folder = True
        self.log.state.finishing_command = self._command(
            "pipeline=decode", f"output_dir={self.folder.path}", *self._decoder()
        )

    def conclude(self, status: Status, error: Failure | None, is_a_run: bool = True) -> Record:
        """Returns the record, and saves it. A refusal leaves a folder behind only if the user named one that is free.

        A pipeline that is no run, such as `pipeline=report`, saves nothing.
        """
        record = self.log.record(status, error)
        if self.owns_folder or (is_a_run and self.settings.run.output_dir and self._folder_is_free()):
            self.folder.save_result(record, self.log.warn)
            self.has_saved = True
        return record

    def cancelled(self) -> Record:
        error: Failure = {"kind": "cancelled", "message": f"Cancelled.{self._way_to_finish()}"}
        if self.owns_folder and not self.folder.is_finished():
            return self.conclude("failed", error)
        return self.log.record("failed", error)

    def describe(self, error: Exception, backend: Backend | None) -> Failure:
        """Puts an error into words. `backend` is the one that ran the stages, if they ran in this process."""
        if isinstance(error, H3Error):
            return {"kind": error.kind, "message": f"{error}{self._way_to_finish()}"}
        if isinstance(error, MemoryError) or (backend and backend.is_out_of_memory(error)):
            placements = self.log.facts.get("resolved", {}).get("placement")
            is_all_streamed = isinstance(placements, dict) and set(placements.values()) == {"streamed"}
            ways_out = "a smaller canvas" if is_all_streamed else "hardware.placement=streamed or a smaller canvas"
            message = f"The stage {self.log.current_stage} ran out of memory. Close other programs, or try {ways_out}."
            if "kIOGPU" in str(error):  # Programs that call us recognise Metal's faults by these names.
                message += f" Metal said: {error}"
            return {"kind": "resource", "message": message + self._way_to_finish()}
        if backend and (advice := backend.advice_for(error)):
            return {"kind": "resource", "message": advice + self._way_to_finish()}
        message = f"{type(error).__name__}: {error}{self._way_to_finish()}"
        return {"kind": "bug", "message": message, "traceback": "".join(traceback.format_exception(error))}

    def _way_to_finish(self) -> str:
        if not self.owns_folder or self.folder.is_finished():
            return ""
        if self.folder.has_latents():
            return f" The latents are saved. To finish the run: {self.log.finishing_command}"
        if done := self.log.facts.get("saved_steps"):
            path, pipeline = self.folder.path, self.settings.choices["pipeline"]
            again = self._command(f"pipeline={pipeline}", f"replay={path}", f"output_dir={path}")
            return f" {done} steps are saved. To finish the run: {again}"
        return ""

    def _decoder(self) -> list[str]:
        """Returns the words that choose this job's decoder again, since `pipeline=decode` would take the full one."""
        option, path = self.settings.choices["decoder"], self.settings.values.get("decoder.path")
        words = [] if option == "full" else [f"decoder={option}"]
        return [*words, f"decoder.path={user_path(str(path))}"] if path else words

    def _command(self, *words: str) -> str:
        """Returns a command line, with whatever else it takes to find this job's options and cache."""
        run, origin = self.settings.run, self.settings.origin
        more = [f"cache_dir={run.cache.folder}"] if run.cache_dir else []
        more += ["--config-dir", origin.config_dir] if origin.config_dir else []
        return f"{program()} {shlex.join([*words, *more, *origin.search_path])}"

    def _folder_is_free(self) -> bool:
        with suppress(H3Error, OSError), self.folder.claim():
            if self.settings.run.dry_run and self.folder.about() is not None:
                return False  # The record of an unfinished run is worth more than a plan.
            return not self.folder.holds_work() and not self.folder.others_files()
        return False


def plan_facts(plan: Plan, memory: MemoryPlan) -> Record:
    """Returns the fields of the record that say what was planned."""
    files = plan.files
    places = [files.model.root, *(file for part in plan.parts.values() for file in part.source.files)]
    places += [files.source.location, *(adapter.file for adapter in files.adapters)] if plan.denoising else []
    facts: Record = {
        "estimated_memory_bytes": {
            stage: need._asdict() | ({"other_devices": memory.others[stage].device} if memory.others else {})
            for stage, need in memory.needs.items()
        },
        "available_memory_bytes": memory.available._asdict(),
        "revisions": {place.repository: place.commit for place in places if place.repository and place.commit},
        "downloads": {str(file): size for file, size in plan.downloads().items()},
    }
    if plan.denoising is None:
        return facts
    schedule, references = plan.denoising.schedule, plan.request.film.references
    return facts | {
        "steps": schedule.steps,
        "references": [facts for some in references for facts in some.facts(files.config, plan.estimated_rows)],
        "sigmas": {"video": schedule.video_sigmas, "audio": schedule.audio_sigmas},
        "adapters": [planned(adapter) for adapter in files.adapters],
        "resolved": {
            "scheduler": schedule.kind,
            "sampler": schedule.sampler,
            "video_shift": schedule.video_shift,
            "audio_shift": schedule.audio_shift,
            "attention": plan.denoising.attention.name,
            "vsa": plan.attention_options,
            "placement": {model: held.placement for model, held in memory.holdings.items()},
            "kept_on_host": [model for model, held in memory.holdings.items() if held.on_host],
            "kept_blocks": memory.holdings["transformer"].kept_layers(files.config.blocks),
            "qkv_order": files.source.qkv_order,
            "recipe": files.governing_recipe.basis,
            "renoise": schedule.renoise,
        },
    }


def program() -> str:
    """Returns how the user starts this program, for the commands that it prints."""
    return f"python {shlex.quote(sys.argv[0])}" if Path(sys.argv[0]).name == "run.py" else "h3run"
