"""A sweep over a grid checks every job, runs them here or through a launcher, and then writes the report."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import groupby
from pathlib import Path

from components.report.sweep_summary import SweepSummary
from components.system.errors import H3Error, RequestError
from components.tracking.progress import Display, Progress, duration, open_progress
from pipelines.config.composer import Composer
from pipelines.config.hydra_keys import SweepPlace
from pipelines.config.job_list import list_jobs
from pipelines.config.settings import Settings
from pipelines.drivers.exact import ExactRun, arithmetic_of
from pipelines.drivers.single import wants_distances
from pipelines.drivers.sweep.defaults import with_sweep_defaults
from pipelines.drivers.sweep.jobs import (
    SweepJob,
    cache_growth,
    check_jobs,
    compose_jobs,
    gpus_of,
    require_same_files,
    weights_of,
    workers_of,
)
from pipelines.drivers.sweep.launchers import Launcher
from pipelines.drivers.sweep.workers import share_out
from pipelines.runs.folder import RunFolder
from pipelines.runs.log import Log
from pipelines.runs.record import SCHEMA, Record
from pipelines.session import Session, build_graph
from pipelines.stages.download import download

Work = SweepJob | ExactRun


def run_sweep(
    session: Session, composer: Composer, overrides: Sequence[str], starting: Callable[[Path], None]
) -> Record:
    """Runs the sweep and returns its record. `starting` is told the folder when the first job is about to run."""
    listed = with_sweep_defaults(list_jobs(composer, overrides), composer)
    first = listed[0].settings(composer, SweepPlace())
    folder = sweep_folder(first)
    with open_progress(first.run.progress) as progress:
        progress.stage("check")
        jobs, launcher = compose_jobs(listed, composer, folder.path), Launcher.of(composer, overrides, folder.path)
        check_jobs(jobs, session, composer, progress)
        summary = SweepSummary(folder.path, [job.folder.path for job in jobs], first.run.baseline, first.run.dry_run)
        planned = {job.name: job.planned_record() for job in jobs}
        summary.check(planned)
        sweep = _Sweep(session, jobs, summary)
        require_same_files(sweep.contents, jobs[0].settings)
        if growth := cache_growth(jobs):
            progress.note(growth)
        has_workers = any(workers_of(job.settings) for job in jobs)
        if launcher and has_workers:
            progress.warn("The launcher runs each job on one device. To give a job several: hardware.split=clip")
        if (launcher or has_workers) and not first.run.dry_run:
            _download_for_workers(session, jobs, progress)

    with folder.claim():
        starting(folder.path)
        for job in jobs:  # so that a job which dies without a word still gets its row
            job.folder.create()
        summary.start(planned)
        with kept_current(summary):
            sweep.score_finished_jobs()
            if launcher:
                sweep.launch(launcher)
            else:
                sweep.run()
        session.unload()
        return conclude_sweep(first, [job.folder for job in jobs], summary)


@contextmanager
def kept_current(summary: SweepSummary) -> Iterator[None]:
    """Rewrites the summary if the sweep is cancelled or breaks off, so that it shows every finished job."""
    try:
        yield
    except BaseException:
        with suppress(H3Error):  # the reason why the sweep ended matters more
            summary.update()
        raise


def sweep_folder(settings: Settings) -> RunFolder:
    """Returns the folder for a sweep, and refuses one that holds a single run."""
    folder = RunFolder(settings.folder)
    if folder.holds_work():
        raise RequestError(f"{folder.path} holds a single run. Choose another output_dir for the sweep.")
    return folder


def conclude_sweep(settings: Settings, jobs: Sequence[RunFolder], summary: SweepSummary) -> Record:
    """Writes the summary and the report for the last time, and returns the sweep's record."""
    summary_path, report_path = summary.finish(show=settings.run.progress == "bar")
    results = [job.result() for job in jobs]
    record: Record = {"schema": SCHEMA, "status": "planned" if settings.run.dry_run else "ok", "error": None}
    if lost := sum(result.get("status") not in ("ok", "planned") for result in results):
        way_out = " Run it again to resume the lost ones." if {} in results else ""
        message = f"{lost} of {len(jobs)} jobs failed or were skipped.{way_out}"
        record |= {"status": "failed", "error": {"kind": "sweep", "message": message}}
    record |= {"output_dir": str(settings.folder), "summary_path": str(summary_path), "report_path": str(report_path)}
    return record | {"jobs": results}


def run_alone(settings: Settings, swept: dict[str, object], session: Session | None = None) -> None:
    """Does whatever one job of a sweep still lacks, for a caller that knows nothing of the other jobs."""
    # Making the composer also registers the resolvers, which a launcher's new process lacks.
    composer = Composer(settings.origin.config_dir, settings.origin.search_path)
    job, session = SweepJob(settings, swept), session or Session()
    with open_progress(settings.run.progress) as progress:
        was_finished = job.folder.is_finished()
        record = job.folder.result() if was_finished else job.render(session, progress)
        is_measured = record["status"] == "ok" and wants_distances(settings)
        exact = ExactRun.of(settings, composer, settings.folder) if is_measured else None
        if was_finished:
            job.catch_up(session, exact, progress)
        else:
            job.follow_up(session, record, exact, progress)


class _Sweep:
    """Runs the jobs in this process, on one worker for each device, or through a launcher."""

    def __init__(self, session: Session, jobs: list[SweepJob], summary: SweepSummary) -> None:
        self.session, self.jobs, self.summary = session, jobs, summary
        self._lock, self._begun, self._done = threading.Lock(), 0, 0
        finished = [(job, job.folder.result()) for job in jobs if job.folder.is_finished()]
        self.contents = {item for _, record in finished for item in record.get("contents", {}).items()}
        # These are finished, and wait for their exact run.
        self.unmeasured = [job for job, record in finished if job.exact and "distances" not in record]

    def score_finished_jobs(self) -> None:
        with open_progress(self.jobs[0].settings.run.progress) as progress:
            for job in self.jobs:
                if job.folder.is_finished() and job not in self.unmeasured:  # Those are scored with their distances.
                    job.catch_up(self.session, None, progress)

    def launch(self, launcher: Launcher) -> None:
        jobs = [job for job in self.jobs if not job.folder.is_finished()]
        jobs += [job for job in self.unmeasured if not job.settings.run.dry_run]
        tasks = [partial(run_alone, job.settings, job.swept) for job in jobs]
        launcher.run(tasks, [gpus_of(job.settings) for job in jobs], self.summary.refresh)

    def run(self) -> None:
        work, display = self._in_order(), Display(self.jobs[0].settings.run.progress)
        self._total, self._started = len(work), time.monotonic()
        for gpus, items in groupby(work, lambda item: workers_of(item.settings)):
            if gpus:
                self.session.unload()
                share_out([partial(self._do, display, item) for item in items], gpus, self.summary.refresh)
            else:
                for item in items:
                    self._do(display, item, self.session, None)
                    self.summary.refresh()
        with display.progress() as progress:
            self._measure(self.session, lambda exact: True, progress)

    def _do(self, display: Display, item: Work, session: Session, cancel: threading.Event | None) -> None:
        with self._lock:
            self._begun += 1
            number, done, contents = self._begun, self._done, set(self.contents)
        session.jobs_to_come = self._total - done
        name = item.name if isinstance(item, SweepJob) else item.folder.path.name[:8]
        with display.progress(name if session.shared else "") as progress:
            require_same_files(contents, item.settings)
            if isinstance(item, ExactRun):
                with suppress(H3Error):  # each of its jobs tries again, and records why it failed
                    item.render_unshared(session, progress, cancel)
            else:
                pace = (time.monotonic() - self._started) / max(done, 1)
                left = f", about {duration(pace * (self._total - done))} left" if done else ""
                shown = " ".join(f"{key}={value}"[:60] for key, value in item.swept.items())
                progress.note(f"Job {name} ({number} of {self._total}{left}): {shown}")
                self._render(session, item, progress, cancel)
            self._measure(session, lambda exact: exact.folder.is_finished(), progress)
        with self._lock:
            self._done += 1

    def _in_order(self) -> list[Work]:
        """Returns what is left to do, grouped by weights. That includes each exact run that no job is already."""
        waiting = [job for job in self.jobs if not job.folder.is_finished()]
        measured = [job for job in (*waiting, *self.unmeasured) if job.exact and not job.settings.run.dry_run]
        supplied = {arithmetic_of(job.settings) for job in measured}
        exact = {job.exact.folder: job.exact for job in measured if job.exact and job.exact.arithmetic not in supplied}
        work: list[Work] = [*waiting, *(run for run in exact.values() if not run.folder.is_finished())]
        by_weights: dict[str, list[Work]] = {}
        for item in work:
            by_weights.setdefault(weights_of(item.settings), []).append(item)
        return [item for items in by_weights.values() for item in items]

    def _render(self, session: Session, job: SweepJob, progress: Progress, cancel: threading.Event | None) -> None:
        record = job.render(session, progress, cancel)
        is_ok = record["status"] == "ok"
        if is_ok:
            with self._lock:
                self.contents |= record.get("contents", {}).items()
        if job.exact and is_ok:
            if arithmetic_of(job.settings) == job.exact.arithmetic:
                job.exact.take_from(job.folder)
            with self._lock:
                self.unmeasured.append(job)
        elif not (cancel and cancel.is_set()):
            job.follow_up(session, record, None, progress)

    def _measure(self, session: Session, is_ready: Callable[[ExactRun], bool], progress: Progress) -> None:
        """Measures the finished jobs whose exact run `is_ready` accepts."""
        with self._lock:
            jobs = [job for job in self.unmeasured if job.exact and is_ready(job.exact)]
            self.unmeasured = [job for job in self.unmeasured if job not in jobs]
        for job in jobs:
            job.follow_up(session, job.folder.result(), job.exact, progress)


def _download_for_workers(session: Session, jobs: Sequence[SweepJob], progress: Progress) -> None:
    """Downloads once, and here: a cluster's nodes may have no network, and its disks no working locks."""
    for job in jobs:
        if job.plan and job.plan.downloads():
            plan = session.plan(job.settings, job.plan.request, build_graph(job.settings), offline=False)
            download(plan.downloads(), Log(job.folder.path, progress))
