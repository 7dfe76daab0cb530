"""This module prints a sweep's table in the terminal: by configuration where that is shorter, and else by job."""

import sys
from collections import defaultdict
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from components.report.comparison import Comparison
from components.report.configurations import TIME, Configuration
from components.report.findings import blind_spots, cautions, conclusion, verdict_detail
from components.report.jobs import DISTANCE, MEMORY, SPEED, keys_in
from components.system.files import format_bytes
from components.tracking.progress import ForgivingStream, printable

_STATUS_STYLES = {"ok": "green", "failed": "red", "skipped": "yellow", "planned": "blue", "waiting": "dim"}
_WORDS = ("job", "differs by", "configuration")
_LEAST_LABEL_WIDTH = 16


def print_table(comparison: Comparison) -> None:
    is_shorter = any(len(configuration.jobs) > 1 for configuration in comparison.configurations)
    rows = _by_configuration(comparison) if is_shorter else _by_job(comparison)
    console = Console(file=ForgivingStream(sys.stdout), markup=False, emoji=False, highlight=False)
    headings = _fitting(rows, console.width)

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        if heading in _WORDS:
            table.add_column(heading, overflow="fold")
        else:
            table.add_column(_title(heading), justify="left" if heading == "status" else "right", no_wrap=True)
    for row in rows:
        styles = {"status": _STATUS_STYLES.get(row.get("status", ""), "")}
        table.add_row(*(Text(printable(row[heading]), style=styles.get(heading, "")) for heading in headings))

    console.print(table)
    if left_out := [heading for heading in _filled(rows) if heading not in headings]:
        console.print(printable(f"No room here for {', '.join(map(_title, left_out))}: see the report."), style="dim")
    if comparison.front:
        console.print("* on the Pareto front of the configurations that share its exact runs", style="dim")
    if len(comparison.measured) > 1:
        details = [
            f"{one.label} is worse {verdict_detail(comparison.verdicts[one])}."
            for one in comparison.with_outcome("worse")
        ]
        for sentence in (*cautions(comparison), *details, blind_spots(comparison), conclusion(comparison)):
            console.print(printable(sentence))
    names_by_reason = defaultdict(list)
    for job in comparison.jobs:
        if job.reason:
            names_by_reason[f"{job.status}: {job.reason}"].append(job.name)
    for reason, names in names_by_reason.items():
        console.print(printable(f"Job{'s' if len(names) > 1 else ''} {', '.join(names)} {reason}"), soft_wrap=True)


def _filled(rows: Sequence[dict[str, str]]) -> list[str]:
    return [heading for heading in (rows[0] if rows else ()) if any(row[heading] for row in rows)]


def _fitting(rows: Sequence[dict[str, str]], room: int) -> list[str]:
    """Returns the headings that fit in `room`. Whole columns give way, so that no number is cut short."""
    widths = {key: 1 + max(len(_title(key)), *(len(row[key]) for row in rows)) for key in _filled(rows)}
    widths |= {key: min(widths[key], _LEAST_LABEL_WIDTH) for key in _WORDS if key in widths}
    metrics = [key for key in reversed(widths) if key.startswith("metrics.")]
    for key in [*metrics[:-1], "host" if "device" in widths else "", "load", "range", *metrics[-1:], "distance"]:
        if sum(widths.values()) + len(widths) > room:
            widths.pop(key, None)
    return list(widths)


def _title(heading: str) -> str:
    return printable(heading.removeprefix("metrics."))


def _by_configuration(comparison: Comparison) -> list[dict[str, str]]:
    times = comparison.against_baseline(TIME) if len(comparison.measured) > 1 else {}
    is_judged = bool(comparison.directions) and len(comparison.measured) > 1
    metrics = keys_in(comparison.jobs, "metrics")
    return [
        {
            "configuration": one.label,
            "ok": f"{len(one.finished)}/{len(one.jobs)}",
            "median": _shown(one, TIME, "{:.2f} s"),
            "range": f"{spread.low:.2f}-{spread.high:.2f}" if (spread := one.spread(TIME)) else "",
            "speed": f"{1 / times[one][0]:.2f}x" if one in times else "",
            "verdict": comparison.verdicts[one].outcome if is_judged else "",
            **_outcomes(one, one in comparison.front, metrics),
        }
        for one in comparison.configurations
    ]


def _by_job(comparison: Comparison) -> list[dict[str, str]]:
    front = {job.name for one in comparison.front for job in one.finished}
    metrics = keys_in(comparison.jobs, "metrics")
    alone = [(job, Configuration(job.label, [job])) for job in comparison.jobs]
    return [
        {
            "job": job.name,
            "differs by": job.label,
            "status": job.status,
            "request": _shown(one, SPEED, "{:.2f} s"),
            "load": _shown(one, "seconds.load", "{:.1f} s"),
            **_outcomes(one, job.name in front, metrics),
        }
        for job, one in alone
    ]


def _outcomes(one: Configuration, is_on_front: bool, metrics: Sequence[str]) -> dict[str, str]:
    peaks = {place: one.spread(key) for place, key in MEMORY.items()}
    return {
        **{place: format_bytes(peak.median) if peak and peak.median else "" for place, peak in peaks.items()},
        "distance": _shown(one, DISTANCE, "*{:.4f}" if is_on_front else "{:.4f}"),
        **{key: _shown(one, key, "{:.4g}") for key in metrics},
    }


def _shown(one: Configuration, key: str, pattern: str) -> str:
    return pattern.format(spread.median) if (spread := one.spread(key)) else ""
