"""This module writes a sweep's report, which is one HTML file that needs nothing but the clips beside it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from components.report import charts, findings
from components.report.comparison import Comparison
from components.report.configurations import TIME, Configuration
from components.report.findings import format_seconds
from components.report.grid import clip_grid, link
from components.report.jobs import DISTANCE, MEMORY, SPEED, JobRow, keys_in
from components.report.labels import configures, differing, short_name, shorten
from components.system.files import format_bytes, write_text
from components.system.run_files import RESULT, VIDEO


@dataclass(frozen=True)
class Column:
    heading: str
    key: str
    show: Callable[[float], str]


_TIMES = (Column("Request", SPEED, format_seconds), Column("Denoising", "seconds.denoise", format_seconds))
_PEAKS = tuple(Column(f"{place.capitalize()} memory", key, format_bytes) for place, key in MEMORY.items())
_DISTANCE = Column("Distance", DISTANCE, "{:.3f}".format)
_DETAILS = (
    Column("Load", "seconds.load", format_seconds),
    Column("Reserved on device", "peak_memory_bytes.device_reserved", format_bytes),
    Column("Audio latent", "distances.audio_latent", "{:.3f}".format),
    Column("PSNR", "distances.psnr_db", "{:.1f} dB".format),
    Column("First frame", "distances.first_frame_psnr_db", "{:.1f} dB".format),
    Column("SSIM", "distances.ssim", "{:.4f}".format),
    Column("Spectral", "distances.audio_spectral_db", "{:.2f} dB".format),
)


def write_report(sweep_dir: Path, comparison: Comparison) -> Path:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "seconds": format_seconds,
        "counted": findings.counted,
        "link": link,
        "change": findings.format_change,
        "margin": findings.format_margin,
        "detail": findings.verdict_detail,
        "peak_stage": _peak_stage,
    }

    jobs = comparison.jobs
    metrics = [Column(key.removeprefix("metrics."), key, "{:.4g}".format) for key in keys_in(jobs, "metrics")]
    columns = _with_values([*_TIMES, *_PEAKS, _DISTANCE, *metrics], jobs)
    scores = [Column(name, f"scores.{name}", "{:.3g}".format) for name in comparison.directions]
    job_columns = columns + _with_values([*scores, *_DETAILS], jobs)
    times_encoding = all(one.times_prompt_encoding for one in comparison.measured)
    compared_time = Column("Request" if times_encoding else "Request without prompt encoding", TIME, format_seconds)
    columns = [compared_time if column.key == SPEED else column for column in columns]
    prompts = {job.text("prompt") for job in jobs} - {""}
    page = templates.get_template("report.html").render(
        title=sweep_dir.resolve().name,
        comparison=comparison,
        status_counts=Counter(job.status for job in jobs),
        shared_prompt=prompts.pop() if len(prompts) == 1 else None,
        conclusion=findings.conclusion(comparison),
        findings=findings.further_findings(comparison),
        cautions=list(findings.cautions(comparison)),
        blind_spots=findings.blind_spots(comparison),
        circumstances=_circumstances(comparison),
        columns=columns,
        samples=_samples(comparison),
        grid=clip_grid(comparison) if any(job.clip for one in comparison.measured for job in one.finished) else None,
        request_chart=charts.request_chart(comparison.measured),
        setup_stages=charts.SETUP_STAGES,
        scatter_charts=[charts.scatter_chart(family) for family in comparison.families],
        settings=_settings(comparison),
        shared_settings=_shared_settings(comparison),
        job_columns=job_columns,
        job_rows=[(job, [_cell(job, column) for column in job_columns]) for job in jobs],
        problems=_problems(jobs),
    )
    path = sweep_dir / "report.html"
    write_text(path, page)
    return path


def _with_values(columns: Iterable[Column], jobs: Sequence[JobRow]) -> list[Column]:
    """Returns the columns in which some job has a value. A peak of zero bytes means that there is no such device."""

    def is_shown(column: Column) -> bool:
        values = (job.number(column.key) for job in jobs)
        return any(values) if column.show is format_bytes else any(value is not None for value in values)

    return list(filter(is_shown, columns))


def _cell(job: JobRow, column: Column) -> tuple[float | str, str]:
    value = job.number(column.key) if job.status == "ok" else None
    return ("", "") if value is None else (value, column.show(value))


def _circumstances(comparison: Comparison) -> dict[str, str]:
    """Says what was measured, on what and when, for a reader who did not run the sweep."""
    jobs = [job for one in comparison.measured for job in one.finished]
    sized = [job for job in jobs if job.number("width") and job.number("height") and job.number("frames")]
    requests = {request for one in comparison.measured for request in one.requests}
    # The clip tells when a job ran. Its result.json is written again whenever it is scored.
    files = [job.folder / (VIDEO if job.clip else RESULT) for job in jobs if job.stamp]
    days = sorted({date.fromtimestamp(file.stat().st_mtime).isoformat() for file in files if file.exists()})
    facts = {
        "Device": [job.text("device") for job in jobs],
        "Model": [job.text("choices.model") for job in jobs],
        "Clips": [f"{job.size}, {job.text('frames')} frames" for job in sized],
        "Requests": [f"{len(requests)}, of {findings.counted(len(dict(requests)), 'prompt')}"] if requests else [],
        "Date": [" to ".join(dict.fromkeys(days[:1] + days[-1:]))],
        "h3run": [job.text("versions.h3run") for job in jobs],
    }
    return {name: "; ".join(filter(None, dict.fromkeys(texts))) for name, texts in facts.items() if any(texts)}


def _samples(comparison: Comparison) -> dict[str, list[dict[int, float]]]:
    """Returns the values that the page compares with any baseline, by key, configuration and request number."""
    requests = dict.fromkeys(request for one in comparison.measured for request in one.requests)
    numbers = {request: number for number, request in enumerate(requests)}
    return {
        key: [
            {numbers[case]: value for case, value in one.by_request(key).items()} for one in comparison.configurations
        ]
        for key in (TIME, *MEMORY.values())
    }


def _settings(comparison: Comparison) -> dict[str, list[tuple[str, str]]]:
    """Returns the settings and outcomes that differ, with each configuration's value both short and whole."""
    configurations = comparison.configurations
    by_group = sorted(comparison.keys, key=lambda key: (key != "choices.experiment", short_name(key)))
    values = {short_name(key): [one.jobs[0].options.get(key, "") for one in configurations] for key in by_group}
    keys = ["device", *keys_in(comparison.jobs, "kernels"), *keys_in(comparison.jobs, "resolved"), "steps"]
    outcomes = [_outcomes(one, keys) for one in configurations]
    for key in differing(outcomes):
        name, texts = key.removeprefix("resolved."), [outcome.get(key, "") for outcome in outcomes]
        if texts not in (values.get(name), values.get(f"hardware.{name}")):
            values[f"ran: {name}"] = texts
    return {key: [(short[text], text) for text in texts] for key, texts in values.items() if (short := shorten(texts))}


def _outcomes(configuration: Configuration, keys: Sequence[str]) -> dict[str, str]:
    if not (jobs := configuration.finished):
        return {}
    outcomes = {key: ", ".join(filter(None, dict.fromkeys(job.text(key) for job in jobs))) for key in keys}
    skipped = sorted({len(job.texts("skipped_steps")) for job in jobs})
    return outcomes | {"skipped steps": ", ".join(map(str, skipped))}


def _shared_settings(comparison: Comparison) -> dict[str, str]:
    options = comparison.configurations[0].jobs[0].options if comparison.configurations else {}
    shared = {short_name(key): text for key, text in options.items() if configures(key) and key not in comparison.keys}
    return dict(sorted(shared.items()))


def _problems(jobs: Sequence[JobRow]) -> dict[tuple[str, str], list[JobRow]]:
    """Groups the jobs by status and reason, and then by warning."""
    problems = defaultdict(list)
    for job in jobs:
        if job.status in ("failed", "skipped"):
            problems[job.status, job.reason].append(job)
    for job in jobs:
        for warning in dict.fromkeys(job.texts("warnings")):
            problems["warning", warning].append(job)
    return problems


def _peak_stage(configuration: Configuration, place: str) -> str:
    """Names the stage that used the most device or host memory, in the job that used the most."""
    job = max(configuration.finished, key=lambda job: job.number(MEMORY[place]) or 0)
    keys = [key for key in job.keys_under("stage_memory_bytes") if key.endswith(f".{place}") and job.number(key)]
    largest = max(keys, key=lambda key: job.number(key) or 0, default="")
    return largest.removeprefix("stage_memory_bytes.").removesuffix(f".{place}")
