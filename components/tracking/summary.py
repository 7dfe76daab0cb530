"""A sweep's jobs, as a CSV file and as a table in the terminal."""

import csv
import io
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from components.errors import RequestError
from components.files import format_bytes, write_text
from components.tracking.comparison import DISTANCE, SPEED, differing_keys, keys_in, label_jobs, pareto_front
from components.tracking.jobs import JobRow, read_job
from components.tracking.terminal import ForgivingStream, printable

__all__ = ["JobRow", "load_jobs", "print_table", "write_csv"]

_REQUEST_COLUMNS = ("prompt", "seed", "width", "height", "frames", "steps")
_HEADLINE_COLUMNS = (
    SPEED,
    "seconds.total",
    "forwards_per_second",
    "peak_memory_bytes.device",
    "peak_memory_bytes.host",
)
_DETAIL_SECTIONS = (
    "seconds",
    "repeats",
    "peak_memory_bytes",
    "metrics",
    "distances",
    "keyframe_psnr",
    "kernels",
    "resolved",
)
_DETAIL_COLUMNS = ("exact_share", "weight_cache.hit", "prompt_cache.hit", "skipped_steps", "name")
_FORMULA_START = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # also the full-width signs
_STATUS_STYLES = {"ok": "green", "failed": "red", "skipped": "yellow", "planned": "blue", "waiting": "dim"}


def load_jobs(sweep_dir: Path, *, running: bool = False) -> list[JobRow]:
    """The numbered folders in order, then any other folder that holds a result."""
    try:
        folders = sorted(path for path in sweep_dir.iterdir() if path.is_dir())
    except OSError as error:
        raise RequestError(f"Cannot read {sweep_dir}: {error.strerror}. Give a folder of runs.") from error
    numbered = sorted((path for path in folders if path.name.isdecimal()), key=lambda path: int(path.name))
    named = [path for path in folders if not path.name.isdecimal() and any(path.glob("result.json"))]
    jobs = [read_job(folder, running) for folder in numbered + named]
    return [replace(job, label=label) for job, label in zip(jobs, label_jobs(jobs), strict=True)]


def write_csv(sweep_dir: Path, jobs: Sequence[JobRow]) -> Path:
    details = [key for section in _DETAIL_SECTIONS for key in keys_in(jobs, section)]
    keys = dict.fromkeys([*_REQUEST_COLUMNS, *_HEADLINE_COLUMNS, *details, *_DETAIL_COLUMNS, *differing_keys(jobs)])
    front = pareto_front(jobs)
    rows: list[list[object]] = [["job", "label", "status", "error", *keys, "pareto", "warnings", "video"]]
    for job in jobs:
        values = [job.text(key) if job.number(key) is None else job.number(key) for key in keys]
        warnings = "\n".join(job.texts("warnings"))
        rows.append([job.name, job.label, job.status, job.reason, *values, job.name in front, warnings, job.clip])

    table = io.StringIO()
    csv.writer(table).writerows([_defused(cell) for cell in row] for row in rows)
    path = sweep_dir / "summary.csv"
    write_text(path, "\ufeff" + table.getvalue())  # without the mark, Excel does not read it as UTF-8
    return path


def print_table(jobs: Sequence[JobRow]) -> None:
    # Imported here, since only the end of a sweep needs it and refusals should be quick.
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    front = pareto_front(jobs)
    measures = [_measures(job, job.name in front) for job in jobs]
    headings = [heading for heading in (measures[0] if jobs else ()) if any(row[heading] for row in measures)]

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("job", overflow="fold")
    table.add_column("differs by", overflow="fold")
    table.add_column("status", no_wrap=True)
    for heading in headings:
        table.add_column(heading, justify="right", no_wrap=True)
    for job, row in zip(jobs, measures, strict=True):
        status = Text(job.status, style=_STATUS_STYLES[job.status])
        table.add_row(printable(job.name), printable(job.label), status, *(row[heading] for heading in headings))

    console = Console(file=ForgivingStream(sys.stdout), markup=False, emoji=False, highlight=False)
    console.print(table)
    if front:
        console.print("* on the Pareto front of the jobs that share its reference", style="dim")
    for job in jobs:
        if job.reason:
            console.print(printable(f"Job {job.name} {job.status}: {job.reason}"), soft_wrap=True)


def _measures(job: JobRow, is_on_front: bool) -> dict[str, str]:
    def shown(key: str, pattern: str) -> str:
        return "" if (value := job.number(key)) is None else pattern.format(value)

    device, host = job.number("peak_memory_bytes.device"), job.number("peak_memory_bytes.host")
    return {
        "request": shown(SPEED, "{:.2f} s"),
        "load": shown("seconds.load", "{:.1f} s"),
        "device": format_bytes(device) if device else "",
        "host": format_bytes(host) if host else "",
        "distance": shown(DISTANCE, "*{:.4f}" if is_on_front else "{:.4f}"),
    }


def _defused(cell: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA_START.match(cell) else cell
