"""A sweep's CSV files and report, kept current while it runs.

The modules that make them are imported late, because pandas and SciPy would slow down help and refusals.
"""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from components.report.jobs import JOB_LIST, JobRow, flatten, without_home, write_job_list
from components.system.errors import RequestError

if TYPE_CHECKING:
    from components.report.comparison import Comparison

PAUSE_FACTOR = 20  # so that rewriting takes at most a twentieth of the sweep's time
# What stands near the start of each file if this program wrote it.
_SIGNATURES = {
    "summary.csv": b"job,label,status,error,",
    "configurations.csv": b"configuration,jobs,finished,",
    "report.html": b"h3run sweep</title>",
    JOB_LIST: b'"h3run_sweep"',
}


class SweepSummary:
    def __init__(
        self, folder: Path, job_folders: Sequence[Path] = (), baseline: str | None = None, dry_run: bool = False
    ) -> None:
        """Takes the sweep's folder, and its jobs' folders in order. Other jobs are found by their files.

        Without `baseline`, the one that the sweep recorded holds. A dry run replaces no earlier summary.
        """
        self._folder = folder
        self._job_folders = job_folders
        self._baseline = baseline
        self._may_write = not (dry_run and any((folder / name).exists() for name in _SIGNATURES))
        self._due = 0.0
        self._jobs: list[JobRow] = []

    def check(self, planned: Mapping[str, Mapping[str, Any]]) -> None:
        """Refuses files that are not ours to replace, and a baseline that is none of the planned jobs."""
        self._require_our_files()
        if self._baseline and planned:
            from components.report.comparison import Comparison

            jobs = [
                JobRow(name, self._folder / name, "waiting", fields=without_home(flatten(record)))
                for name, record in planned.items()
            ]
            Comparison(jobs, self._baseline)

    def start(self, planned: Mapping[str, Mapping[str, Any]]) -> None:
        """Lists the jobs and writes the files, so that the first job's peak memory includes pandas too."""
        if self._may_write:
            write_job_list(self._folder, planned)
        self.update()

    def refresh(self) -> None:
        """Rewrites the files, unless that was done too recently."""
        started = time.monotonic()
        if started >= self._due:
            self.update()
            self._due = time.monotonic() + PAUSE_FACTOR * (time.monotonic() - started)

    def update(self) -> None:
        """Rewrites the files now, with the jobs that have no result as waiting."""
        self._write(running=True)

    def finish(self, show: bool) -> tuple[Path, Path]:
        """Writes the files for the last time, and returns the paths of summary.csv and of the report."""
        comparison = self._write(running=False)
        if show:
            from components.report.table import print_table

            print_table(comparison)
        return self._folder / "summary.csv", self._folder / "report.html"

    def _write(self, running: bool) -> "Comparison":
        from components.report.report import write_report
        from components.report.summary import compare_jobs, load_jobs, write_csv

        self._require_our_files()
        earlier = self._jobs if running else []
        self._jobs = load_jobs(self._folder, running=running, earlier=earlier, job_folders=self._job_folders)
        comparison = compare_jobs(self._folder, self._jobs, self._baseline)
        if self._may_write:
            write_csv(self._folder, comparison)
            write_report(self._folder, comparison)
        return comparison

    def _require_our_files(self) -> None:
        for name, signature in _SIGNATURES.items():
            path = self._folder / name
            if path.is_file():
                with path.open("rb") as file:
                    # A spreadsheet may have saved our table again, with quotes or with semicolons.
                    start = file.read(4096).replace(b";", b",")
                if signature not in start and signature not in start.replace(b'"', b""):
                    raise RequestError(
                        f"{path} was not written by a sweep, and would be overwritten. "
                        "Move it, or choose another output_dir."
                    )
