"""This module reads a sweep's jobs from their folders, and writes one CSV file by job and one by configuration."""

import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from components.report.comparison import Comparison
from components.report.configurations import TIME
from components.report.jobs import (
    MEASURED_SECTIONS,
    MEMORY,
    REFERENCE,
    SPEED,
    WAS_FINISHED,
    JobRow,
    find_jobs,
    keys_in,
    read_job,
    read_job_list,
    without_home,
)
from components.report.labels import configures, differing, label_jobs
from components.report.votes import VOTES, read_votes
from components.system.errors import RequestError
from components.system.files import write_text

Row = dict[str, object]

# The columns of a file that has no rows.
_JOB_HEADING = ["job", "label", "status", "error", "prompt"]
_CONFIGURATION_HEADING = ["configuration", "jobs", "finished", "baseline"]
_REQUEST_COLUMNS = ("prompt", "seed", "width", "height", "frames", "steps")
_HEADLINE_COLUMNS = (SPEED, "seconds.total", "forwards_per_second", *MEMORY.values())
_DETAIL_SECTIONS = ("seconds", "repeats", *MEASURED_SECTIONS, "kernels", "resolved")  # A column's first place counts.
_DETAIL_COLUMNS = ("exact_share", "weight_cache.hit", "prompt_cache.hit", "skipped_steps", "name")
_FORMULA_START = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # also the full-width signs


def load_jobs(
    sweep_dir: Path, *, running: bool = False, earlier: Sequence[JobRow] = (), job_folders: Sequence[Path] = ()
) -> list[JobRow]:
    """Reads the jobs in `job_folders`, in that order, then those that the sweep listed, and then any other.

    While the sweep is `running`, a job without a result is waiting. What an `earlier` call read is not read again.
    """
    already_read = {job.folder: job for job in earlier}
    listed = read_job_list(sweep_dir)
    jobs = []
    for folder in dict.fromkeys([*job_folders, *(sweep_dir / name for name in listed), *find_jobs(sweep_dir)]):
        name = folder.relative_to(sweep_dir).as_posix()
        planned = listed.get(name, {})
        job = read_job(name, folder, running, already_read.get(folder), planned)
        if planned.get(WAS_FINISHED) and job is not already_read.get(folder):
            # It may have recorded the same model under another path, or come from a release with fewer keys.
            keys = [key for key in planned if key.startswith(("choices.", "settings.")) and configures(key)]
            job.fields = {**job.fields, **without_home({key: planned[key] for key in keys})}
        jobs.append(job)
    for job, label in zip(jobs, label_jobs(jobs), strict=True):
        job.label = label
    return jobs


def compare_jobs(sweep_dir: Path, jobs: Sequence[JobRow], baseline: str | None = None) -> Comparison:
    """Compares the jobs with `baseline`, or else with the one that their sweep named, and takes in its votes."""
    if baseline:
        comparison = Comparison(jobs, baseline)
    else:
        recorded = [*read_job_list(sweep_dir).values(), *(job.fields for job in jobs)]
        name = without_home(recorded[0]).get("settings.baseline") if recorded else None
        try:
            comparison = Comparison(jobs, None if name is None else str(name))
        except RequestError as error:
            comparison = Comparison(jobs)
            comparison.problems.append(f"{error} The first is used.")
    try:
        comparison.votes = read_votes(sweep_dir, comparison.configuration_of)
    except RequestError as error:  # which must not cost a finished sweep its report
        reason = str(error).replace(str(sweep_dir / VOTES), VOTES)  # since its path may hold the user's name
        comparison.problems.append(f"No votes were counted. {reason}")
    return comparison


def write_csv(sweep_dir: Path, comparison: Comparison) -> Path:
    """Writes summary.csv and configurations.csv, and returns the path of the first."""
    _write_rows(sweep_dir / "configurations.csv", _configuration_rows(comparison), _CONFIGURATION_HEADING)
    return _write_rows(sweep_dir / "summary.csv", _job_rows(comparison), _JOB_HEADING)


def _job_rows(comparison: Comparison) -> list[Row]:
    jobs = comparison.jobs
    details = [key for section in _DETAIL_SECTIONS for key in keys_in(jobs, section)]
    options = [
        key
        for section in ("choices", "settings")
        for key in differing([{key: job.fields[key] for key in job.keys_under(section)} for job in jobs])
    ]
    keys = dict.fromkeys([*_REQUEST_COLUMNS, *_HEADLINE_COLUMNS, *details, *_DETAIL_COLUMNS, *options])
    rows = []
    for job in jobs:
        one = comparison.configuration_of.get(job.name)
        row: Row = {"job": job.name, "label": job.label, "status": job.status, "error": job.reason}
        row |= {key: _number_or(job, key, job.text(key)) for key in keys}
        row |= {"pareto": job.status == "ok" and one in comparison.front, "warnings": "\n".join(job.texts("warnings"))}
        rows.append(row | {"video": job.clip, "configuration": one.label if one else None})
    return rows


def _configuration_rows(comparison: Comparison) -> list[Row]:
    found = [key for section in MEASURED_SECTIONS for key in keys_in(comparison.jobs, section) if key != REFERENCE]
    measures = dict.fromkeys([TIME, *_HEADLINE_COLUMNS, *found])
    times = comparison.against_baseline(TIME)
    memory = {place: comparison.against_baseline(key) for place, key in MEMORY.items()}
    rows = []
    for one, verdict in comparison.verdicts.items():
        ratio, shared = times.get(one, (None, 0))
        family = comparison.family_of.get(one)
        tally = comparison.tallies.get((one, comparison.baseline)) if comparison.baseline else None
        row: Row = {"configuration": one.label, "jobs": len(one.jobs), "finished": len(one.finished)}
        row |= {"baseline": one is comparison.baseline, "shared_requests": shared, "speed_up": ratio and 1 / ratio}
        row |= {"verdict": verdict.outcome, "worse_on": " ".join(verdict.worse_on), "advice": verdict.advice}
        row["worst_clip"] = verdict.worst_job.clip if verdict.worst_job else None
        row |= {f"votes.{part}": getattr(tally, part, None) for part in ("wins", "losses", "same", "probability")}
        row |= {f"{place}_memory_ratio": ratios[one][0] if one in ratios else None for place, ratios in memory.items()}
        row |= {"family": family and family.number, "pareto": one in comparison.front}
        row["prompt_cache.hits"] = sum(job.found_prompt_encoded for job in one.finished)
        for key in measures:
            median, low, high = one.spread(key) or (None, None, None)
            row |= {f"{key}.median": median, f"{key}.min": low, f"{key}.max": high}
        job = one.jobs[0]
        rows.append(row | {key: _number_or(job, key, job.options.get(key)) for key in comparison.keys})
    return rows


def _number_or(job: JobRow, key: str, text: str | None) -> object:
    """Returns a field as a number where it is one, so that a negative one is not taken for a formula."""
    number = job.number(key)
    return text if number is None else number


def _write_rows(path: Path, rows: Sequence[Row], first_columns: Sequence[str]) -> Path:
    # As objects, whole numbers stay whole in a column that has gaps.
    cells = [{key: _defused(cell) for key, cell in row.items()} for row in rows]
    table = pd.DataFrame(cells, columns=list(rows[0]) if rows else first_columns, dtype=object)
    text = table.to_csv(index=False, lineterminator="\r\n")
    write_text(path, "\ufeff" + text)  # without the mark, Excel does not read it as UTF-8
    return path


def _defused(cell: object) -> object:
    """Puts an apostrophe before text that starts like a formula, which a spreadsheet would otherwise run."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA_START.match(cell) else cell
