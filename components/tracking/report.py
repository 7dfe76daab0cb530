"""A sweep's report: one HTML file that needs nothing but the clips beside it."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from components.files import format_bytes, write_text
from components.tracking import charts
from components.tracking.comparison import DISTANCE, differing_keys, pareto_front, short_name
from components.tracking.jobs import JobRow


def write_report(sweep_dir: Path, jobs: Sequence[JobRow]) -> Path:
    # Imported here, since only the end of a sweep needs it and refusals should be quick.
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    templates = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "bytes": format_bytes,
        "seconds": _format_seconds,
        "short_name": short_name,
        "link": _link,
        "peak_stage": _peak_stage,
    }

    finished = [job for job in jobs if job.status == "ok"]
    prompts = {job.text("prompt") for job in jobs} - {""}
    page = templates.get_template("report.html").render(
        title=sweep_dir.resolve().name,
        jobs=jobs,
        finished=finished,
        status_counts=Counter(job.status for job in jobs),
        shared_prompt=prompts.pop() if len(prompts) == 1 else None,
        front=pareto_front(jobs),
        request_chart=charts.request_chart(finished),
        setup_chart=charts.setup_chart(finished),
        device_chart=charts.memory_chart(finished, "device"),
        host_chart=charts.memory_chart(finished, "host"),
        scatter_charts=charts.scatter_charts(jobs),
        measured=[job for job in finished if job.number(DISTANCE) is not None],
        setting_keys=differing_keys(jobs),
        outcome_keys=differing_keys(jobs, ("kernels", "resolved")),
        jobs_by_warning=_jobs_by_warning(jobs),
    )
    path = sweep_dir / "report.html"
    write_text(path, page)
    return path


def _jobs_by_warning(jobs: Sequence[JobRow]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for job in jobs:
        for warning in dict.fromkeys(job.texts("warnings")):
            names.setdefault(warning, []).append(job.name)
    return names


def _peak_stage(job: JobRow, place: str) -> str:
    """The stage that used the most device or host memory."""
    keys = [key for key in job.keys_under("stage_memory_bytes") if key.endswith(f".{place}")]
    largest = max(keys, key=lambda key: job.number(key) or 0, default="")
    return largest.removeprefix("stage_memory_bytes.").removesuffix(f".{place}")


def _format_seconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds:.{2 if seconds < 10 else 1}f} s"


def _link(relative_path: str) -> str:
    return quote(os.fsencode(relative_path))
