"""A search runs the ordinary jobs of a sweep, each in a folder that is named after its settings."""

import re
import threading
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from components.cache.entry import cache_key
from components.report.sweep_summary import SweepSummary
from components.scores.distances import MAX_PSNR_DB
from components.system.errors import Cancelled, H3Error, RequestError
from components.tracking.progress import Progress
from pipelines.config.composer import Composer
from pipelines.config.hydra_keys import SweepPlace
from pipelines.config.job_list import ListedJob, list_jobs
from pipelines.config.overrides import key_of, protect, without
from pipelines.config.settings import Settings
from pipelines.drivers.exact import REFERENCES, ExactRun
from pipelines.drivers.search.strategy import BASELINE, Candidate, Measurement
from pipelines.drivers.single import follow_up
from pipelines.drivers.sweep.jobs import SweepJob, check_job, require_same_files, swept_values
from pipelines.planning.choices import check_backend
from pipelines.planning.plan import Plan
from pipelines.runs.identity import identify
from pipelines.runs.record import Record
from pipelines.session import Session, build_graph

# Without the prompt cache, every candidate does the same work for a request.
_FOR_EVERY_JOB = ("pipeline=generate", "prompt_cache=false", "reference=false")
_CONTROL_STAGES = ("encode_prompt", "decode_audio", "decode_video")
_CONTROL_NOISE = 1.2  # These stages are short, so correcting for a smaller difference would only add noise.


def label(candidate: Candidate) -> str:
    return " ".join(candidate) or "the baseline"


def _folder_name(candidate: Candidate) -> str:
    if not candidate:
        return "baseline"
    values = "_".join(re.findall(r"=([\w.]+)", label(candidate)))
    return f"{values[:60]}_{cache_key(candidate=list(candidate))[:6]}"


def distance_of(record: Record) -> float:
    """Returns the largest error of the video's latents, the sound's and the pixels. Only the last shows a decoder's."""
    distances = {name: value for name, value in record["distances"].items() if isinstance(value, int | float)}
    pixels = 0.0 if distances["psnr_db"] == MAX_PSNR_DB else 10 ** (-distances["psnr_db"] / 20)
    return max(distances["video_latent"], distances["audio_latent"], float(pixels))


def slowdown_of(record: Record, baseline: Record) -> float:
    """Returns how much slower the machine was for a job than for the baseline, going by the work that they share.

    It is the median over three stages, since a setting may change one of them.
    """
    ratio = median(record["seconds"][stage] / baseline["seconds"][stage] for stage in _CONTROL_STAGES)
    return ratio if max(ratio, 1 / ratio) > _CONTROL_NOISE else 1.0


class SearchJobs:
    """Renders candidates for the search, and finds those that an earlier attempt rendered."""

    def __init__(
        self, session: Session, settings: Settings, progress: Progress, cancel: threading.Event | None
    ) -> None:
        self.session, self.folder, self.progress, self.cancel = session, settings.folder, progress, cancel
        self.composer = Composer(settings.origin.config_dir, settings.origin.search_path)
        typed = [word for word in settings.origin.overrides if key_of(word).partition(".")[0] != "pipeline"]
        typed = without(["scores", "baseline", *map(key_of, _FOR_EVERY_JOB)], typed)
        self.shared = ListedJob([f"scores={settings.choices['scores']}", *typed, *_FOR_EVERY_JOB])
        self.requests = list_jobs(self.composer, self.shared.overrides)
        self.baselines = [self._compose(BASELINE, number) for number in range(len(self.requests))]
        if any(job.settings.drew_seed for job in self.baselines):
            raise RequestError(
                "A search renders each request several times, so seed=random cannot be used. Give seeds."
            )
        self.summary = SweepSummary(self.folder, [self.baselines[0].folder.path])  # The first job is the baseline.
        self.records: dict[tuple[Candidate, str], Record] = {}
        self._contents: set[tuple[str, str]] = set()  # the local files that the jobs used, with their digests

    def settings(self, candidate: Candidate, listed: ListedJob, place: SweepPlace) -> Settings:
        """Returns the settings with the candidate's. Another option of a group sets aside that group's keys."""
        changes = self.overrides(candidate)
        keys = set(map(key_of, changes))
        kept = [word for word in listed.overrides if not {key_of(word), key_of(word).partition(".")[0]} & keys]
        return replace(listed, overrides=[*kept, *changes]).settings(self.composer, place)

    def overrides(self, candidate: Candidate) -> list[str]:
        return [
            protect(word, self.composer.folders.kind_of, multirun=False) for rung in candidate for word in rung.split()
        ]

    def plan(self, job: SweepJob) -> Plan:
        check_backend(job.settings)
        return self.session.plan(job.settings, job.settings.resolve_request(), build_graph(job.settings), offline=True)

    def obstacle(self, rung: str) -> str | None:
        """Says why a rung is not worth a render, if so. A mistake in its spelling is raised."""
        job, baseline = self._compose((rung,), 0), self.baselines[0]
        try:
            request = self.plan(job).request
        except H3Error as error:
            return str(error)
        is_baseline = identify(job.settings, request) == identify(baseline.settings, request)
        return "The baseline has it already." if is_baseline else None

    def measure(self, candidate: Candidate, request: int) -> Measurement | None:
        key = candidate, str(request)
        if key not in self.records:
            # Every candidate is measured against the baseline's exact run, even one that has another schedule.
            exact = ExactRun.of(self.baselines[request].settings, self.composer, self.folder)
            record = self.records[key] = self._finish(self._compose(candidate, request), candidate, exact)
            if "distances" in record:
                found = f"{record['seconds']['request']:.3g} s, distance {distance_of(record):.3g}"
                self.progress.note(f"Request {request + 1} with {label(candidate)}: {found}")
        record = self.records[key]
        if "distances" not in record:
            return None
        slowdown = slowdown_of(record, self.records[BASELINE, str(request)])
        return Measurement(record["seconds"]["request"], distance_of(record), slowdown)

    def time_pair(self, candidate: Candidate, request: int, turn: int) -> tuple[float, float] | None:
        """Times the candidate and the baseline, which take turns at going first. The report leaves these out."""
        race = self.folder / REFERENCES / "races" / _folder_name(candidate)
        seconds = {}
        for runner in (BASELINE, candidate) if turn % 2 else (candidate, BASELINE):
            job = self._compose(runner, request)
            job.settings = replace(job.settings, job_folder=race / f"{turn}_of_{request}" / _folder_name(runner))
            record = self.records[runner, job.name] = self._render(job, runner)
            if record["error"]:
                return None
            seconds[runner] = record["seconds"]["request"]
        times = f"{seconds[candidate]:.3g} s against the baseline's {seconds[BASELINE]:.3g} s"
        self.progress.note(f"Turn {turn + 1} with {label(candidate)}: {times}")
        return seconds[candidate], seconds[BASELINE]

    def worse_on(self, candidate: Candidate) -> Sequence[str]:
        return self.verdict(candidate)[1]

    def verdict(self, candidate: Candidate) -> tuple[str, Sequence[str]]:
        """Returns the report's verdict on the candidate, and the scores that are worse."""
        # These bring pandas and SciPy, which refusals do without.
        from components.report.summary import compare_jobs, load_jobs
        from components.report.verdict import FEWEST_SCENES

        if self.baselines[0].settings.collaborators["scores"]:
            self._render_second_seeds(FEWEST_SCENES)
        jobs = load_jobs(self.folder, job_folders=[self.baselines[0].folder.path])
        comparison = compare_jobs(self.folder, jobs)
        verdict = comparison.verdicts[comparison.configuration_of[self._compose(candidate, 0).name]]
        return verdict.outcome, verdict.worse_on

    def _render_second_seeds(self, fewest_scenes: int) -> None:
        """Renders the baseline with a second seed, since the scores' margins come from how much the two differ."""
        unused_seed = max(job.settings.request.seed for job in self.baselines) + 1
        scenes = [frozenset(without(["seed", "name"], listed.overrides)) for listed in self.requests]
        if len(set(scenes)) < fewest_scenes:
            return  # the scores could not judge in any case
        for number, listed in enumerate(self.requests):
            key = BASELINE, f"{number}_second_seed"
            if key not in self.records and scenes.count(scenes[number]) == 1:
                reseeded = replace(listed, overrides=[*without(["seed"], listed.overrides), f"seed={unused_seed}"])
                settings = self.settings(BASELINE, reseeded, SweepPlace(self.folder, number))
                job = SweepJob(replace(settings, job_folder=self.folder / "baseline" / key[1]))
                self.records[key] = self._finish(job, BASELINE, None)

    def _compose(self, candidate: Candidate, request: int) -> SweepJob:
        settings = self.settings(candidate, self.requests[request], SweepPlace(self.folder, request))
        job_folder = self.folder / _folder_name(candidate) / str(request)
        return SweepJob(replace(settings, job_folder=job_folder), swept_values(self.overrides(candidate)))

    def _finish(self, job: SweepJob, candidate: Candidate, exact: ExactRun | None) -> Record:
        """Does whatever the job still lacks, and returns its record."""
        was_finished = job.folder.is_finished()
        record = self._render(job, candidate)
        if record["error"]:
            return record
        if was_finished:
            job.catch_up(self.session, exact, self.progress, self.cancel)
            record = job.folder.result()
        else:
            record = follow_up(
                self.session, job.settings, job.folder, record, exact, self.folder.name, self.progress, self.cancel
            )
        self.summary.refresh()
        return record

    def _render(self, job: SweepJob, candidate: Candidate) -> Record:
        """Renders the job unless it is finished, and returns its record."""
        check_job(job, self.session, self.composer, self.progress)
        record = job.folder.result()
        if not job.folder.is_finished():
            self.progress.note(f"Render {len(self.records) + 1} of the search: {label(candidate)}, in {job.name}")
            record = job.render(self.session, self.progress, self.cancel)
        if not record["error"]:
            self._contents |= record.get("contents", {}).items()
            require_same_files(self._contents, job.settings)
        elif record["error"]["kind"] == "cancelled":
            raise Cancelled
        return record
