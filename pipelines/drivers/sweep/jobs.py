"""This module composes and checks a sweep's jobs before the first one runs, and renders and scores each."""

import os
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from components.cache.entry import cache_key
from components.cache.store import changed_since
from components.report.jobs import WAS_FINISHED
from components.scores.scoring import Scores
from components.system.errors import H3Error, RequestError
from components.system.files import format_bytes, free_bytes, write_json
from components.system.run_files import RESULT, VIDEO
from components.tracking.progress import Progress
from pipelines.config.composer import Composer
from pipelines.config.hydra_keys import SweepPlace
from pipelines.config.job_list import ListedJob
from pipelines.config.overrides import key_of, readable, without
from pipelines.config.settings import Settings
from pipelines.drivers.exact import REFERENCES, ExactRun
from pipelines.drivers.single import follow_up, measure_scores, wants_distances
from pipelines.planning.choices import check_backend
from pipelines.planning.plan import Plan
from pipelines.runs import migrations
from pipelines.runs.composing import recipe_rows
from pipelines.runs.folder import RunFolder
from pipelines.runs.identity import difference, identify
from pipelines.runs.record import Record
from pipelines.session import Session, build_graph


@dataclass(eq=False)
class SweepJob:
    settings: Settings
    swept: dict[str, object] = field(default_factory=dict)  # what sets it apart from the others
    plan: Plan | None = None  # None if it will be skipped
    exact: ExactRun | None = None

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.settings.job_folder)

    @property
    def name(self) -> str:
        """Returns its folder within the sweep's, which by default is its number."""
        return os.path.relpath(self.settings.job_folder, self.settings.folder)

    def planned_record(self) -> dict[str, object]:
        """Returns the fields of its result.json that are known before it runs."""
        settings = self.settings
        prompt = self.plan.request.prompt if self.plan else settings.request.prompt
        record: dict[str, object] = {"prompt": prompt, "seed": settings.request.seed, "name": settings.run.name}
        record |= {WAS_FINISHED: True} if self.folder.is_finished() else {}
        return record | {"choices": settings.choices, "settings": settings.values}

    def render(self, session: Session, progress: Progress, cancel: threading.Event | None = None) -> Record:
        """Runs the job and returns its record. A failure is only a warning, since the other jobs go on."""
        record = session.run(self.settings, self.folder.path, progress, cancel, "skipped", {"swept": self.swept})
        error = record["error"]
        if error and error["kind"] != "cancelled":
            progress.warn(f"Job {self.name}: {error.get('traceback', '')}{error['message']}")
        return record

    def follow_up(
        self,
        session: Session,
        record: Record,
        exact: ExactRun | None,
        progress: Progress,
        cancel: threading.Event | None = None,
    ) -> None:
        """Scores, measures and logs the job, if `record` is the one in its folder."""
        was_saved = self.folder.result().get("seconds") == record["seconds"]
        if was_saved and not self.settings.run.dry_run:
            follow_up(session, self.settings, self.folder, record, exact, self.settings.folder.name, progress, cancel)

    def catch_up(
        self, session: Session, exact: ExactRun | None, progress: Progress, cancel: threading.Event | None = None
    ) -> None:
        """Gives a job that an earlier attempt finished the distances and the scores that it lacks."""
        record, scores = self.folder.result(), self.settings.collaborators["scores"]
        if migrations.predates_scores(record):
            scores = None  # Such a job stays as it was stored.
        was_interrupted = scores and record["choices"]["scores"] != "none" and "scores" not in record
        if was_interrupted or (exact and "distances" not in record):
            self.follow_up(session, record, exact, progress, cancel)
        elif scores and not self.settings.run.dry_run:
            missing = {name: scorer for name, scorer in scores.active.items() if name not in record.get("scores", {})}
            if missing:  # The logger has had this job, and does not get it again.
                progress.stage("score")
                try:
                    add_scores(self.folder, Scores(missing), progress)
                except H3Error as error:
                    progress.warn(f"Job {self.name} was not scored: {error}")


def add_scores(job: RunFolder, scores: Scores, progress: Progress) -> None:
    """Adds the scores to the job's record. Those that it has from other scorers stay."""
    record = job.result()
    warnings = record.setdefault("warnings", [])

    def warn(message: str) -> None:
        progress.warn(f"Job {job.path.name}: {message}")
        if message not in warnings:
            warnings.append(message)

    record |= measure_scores(scores, job.path / VIDEO, record, warn)
    write_json(job.path / RESULT, record)


def compose_job(listed: ListedJob, composer: Composer, place: SweepPlace) -> SweepJob:
    settings = listed.settings(composer, place)
    if settings.drew_seed:  # once, so that a resumed sweep does not draw again
        identity = (RunFolder(settings.job_folder).about() or {}).get("identity") or {}
        listed = _with(listed, f"seed={identity.get('seed', settings.request.seed)}")
        settings = listed.settings(composer, place)
    if settings.hardware.split == "auto" and settings.hardware.ranks > 1:
        settings = _with(listed, "++hardware.split=jobs").settings(composer, place)
    return SweepJob(settings)


def compose_jobs(listed: Sequence[ListedJob], composer: Composer, folder: Path) -> list[SweepJob]:
    jobs = [compose_job(job, composer, SweepPlace(folder, number)) for number, job in enumerate(listed)]
    shared = set.intersection(*(set(job.settings.origin.overrides) for job in jobs))
    for job in jobs:
        job.swept = swept_values(override for override in job.settings.origin.overrides if override not in shared)
    require_separate_folders(jobs)
    return jobs


def swept_values(overrides: Iterable[str]) -> dict[str, object]:
    return {key_of(override): readable(override.partition("=")[2]) for override in overrides}


def require_separate_folders(jobs: Sequence[SweepJob]) -> None:
    counts = Counter(job.folder.path for job in jobs)
    for job in jobs:
        path = job.folder.path
        if counts[path] > 1 or counts.keys() & path.parents or Path(job.name).parts[0] == REFERENCES:
            raise RequestError(
                f"hydra.sweep.subdir does not give each job a folder of its own: {path} is taken. "
                "Add ${hydra.job.num} to it."
            )


def check_jobs(jobs: Sequence[SweepJob], session: Session, composer: Composer, progress: Progress) -> None:
    """Plans each job without the hardware, since they may run on other machines."""
    first_with: dict[str, SweepJob] = {}
    for done, job in enumerate(jobs, 1):
        if identity := check_job(job, session, composer, progress):
            twin = first_with.setdefault(identity, job)
            if twin is not job:
                progress.warn(f"Job {job.name} has the same request and settings as job {twin.name}.")
        progress.advance(done, len(jobs))


def check_job(job: SweepJob, session: Session, composer: Composer, progress: Progress) -> str | None:
    """Returns a key for the job's identity, or None if it will be skipped. The job itself then records why."""
    settings, graph, has_work = job.settings, build_graph(job.settings), job.folder.holds_work()
    if not graph.needs_transformer or "driver" in settings.resolved["pipeline"]:
        raise RequestError("A sweep takes pipeline=generate or convert. Run the others without -m.")
    differs: str | None = "it cannot run now"
    key = None
    try:
        check_backend(settings)
        request = settings.resolve_request()
        identity = identify(settings, request)
        differs = difference(job.folder, identity, settings.origin) if has_work else None
        job.plan = session.plan(settings, request, graph, offline=True)
        if has_work and not differs and _had_other_recipe(job.folder, job.plan, session):
            differs = "its weights had another recipe (its .hydra folder keeps any recipes.yaml that it ran with)"
        if wants_distances(settings):
            job.exact = ExactRun.of(settings, composer, settings.folder)
        key = cache_key(identity=identity)
    except H3Error as error:
        progress.warn(f"Job {job.name} will be skipped: {error}")
    if has_work and differs:
        raise RequestError(
            f"{job.folder.path} holds a job with other settings: {differs}. "
            "Repeat that sweep exactly, or change output_dir."
        )
    return key


def _had_other_recipe(folder: RunFolder, plan: Plan, session: Session) -> bool:
    """Says whether the user's recipes have changed for this job's weights. Rows for other files may come and go."""
    settings, earlier_rows = plan.settings, folder.recipe_rows()
    if earlier_rows == recipe_rows(settings):
        return False
    try:
        earlier = session.plan(settings, plan.request, build_graph(settings), offline=True, user_recipes=earlier_rows)
    except H3Error:
        return True
    return _decided_by_recipes(earlier) != _decided_by_recipes(plan)


def _decided_by_recipes(plan: Plan) -> list[object]:
    decided: list[object] = [plan.transformer.schedule, plan.transformer.attention]
    for adapter in plan.files.adapters:
        decided += [adapter.qkv_order, *(pair.scale for pairs in adapter.pairs.values() for pair in pairs)]
    return decided


def _with(listed: ListedJob, override: str) -> ListedJob:
    return replace(listed, overrides=[*without([key_of(override)], listed.overrides), override])


def require_same_files(contents: Iterable[tuple[str, str]], settings: Settings) -> None:
    """Refuses to mix old and new weights. `contents` are the files that the finished jobs used, with digests."""
    for file, digest in contents:
        if changed_since({file: digest}, settings.run.cache):
            raise RequestError(
                f"{file} has changed since some of this sweep's jobs were rendered, and old and new would be mixed. "
                "Put the earlier file back, or change output_dir."
            )


def cache_growth(jobs: Sequence[SweepJob]) -> str | None:
    """Says how much the sweep will add to the weight cache, if anything."""
    plans = {weights_of(job.settings): job.plan for job in jobs if job.plan}
    sizes = [needs["cache"][1] for plan in plans.values() if "cache" in (needs := plan.disk_needs())]
    if not sizes:
        return None
    cache = jobs[0].settings.run.cache
    limit = "" if cache.limit_bytes is None else f", and a limit of {format_bytes(cache.limit_bytes)}"
    sets = "1 set" if len(sizes) == 1 else f"{len(sizes)} sets"
    return (
        f"The sweep converts {sets} of weights, {format_bytes(sum(sizes))} in all. The cache has "
        f"{format_bytes(free_bytes(cache.folder))} free{limit}. A set that does not fit is not cached."
    )


def weights_of(settings: Settings) -> str:
    """Returns a text that is equal for jobs which can use the same loaded weights."""
    hardware = replace(settings.hardware, placement="auto")
    weights = settings.model.path, settings.model.transformer, settings.adapters, settings.quantization
    return repr((hardware, hardware.cards, hardware.ranks, *weights))


def workers_of(settings: Settings) -> tuple[int, ...]:
    """Returns the devices that take one job each, if there are several."""
    return settings.hardware.cards if len(settings.hardware.cards) > settings.hardware.ranks else ()


def gpus_of(settings: Settings) -> int:
    """Returns how many GPUs must be visible to the job."""
    return max(settings.hardware.cards[: settings.hardware.ranks]) + 1 if settings.hardware.device == "cuda" else 0
