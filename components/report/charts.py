"""This module works out the geometry of the report's charts. The templates draw them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

from components.report.comparison import Family, Standing
from components.report.configurations import Configuration
from components.report.jobs import SPEED, SUMS_OF_STAGES, JobRow

SETUP_STAGES = ("download", "load", "warm_up")
_NOT_IN_A_REQUEST = (*SUMS_OF_STAGES, *SETUP_STAGES, "rewrite", "fit_preview")

_STAGE_COLOURS = {
    "denoise": "#3b6fd4",
    "decode_video": "#e8912d",
    "decode_audio": "#d1558f",
    "encode_prompt": "#23a585",
}
_OTHER_COLOURS = ("#8b6bd1", "#6cc0e5", "#b5b83a", "#a8684a", "#e5695b", "#2f7686")
_VISIBLE_SHARE = 0.002


@dataclass(frozen=True)
class Segment:
    name: str
    seconds: float
    colour: str
    share: float  # of the chart's longest bar


@dataclass(frozen=True)
class BarChart:
    legend: dict[str, str]
    bars: dict[Configuration, list[Segment]]


@dataclass(frozen=True)
class Point:
    standing: Standing
    x: float  # both from 0 to 1 along their axes
    y: float


@dataclass(frozen=True)
class Scatter:
    family: Family
    points: list[Point]  # fastest first
    x_ticks: list[float]
    y_ticks: list[float]


def request_chart(configurations: Sequence[Configuration]) -> BarChart:
    """Builds one bar for each configuration, with a segment for each stage's median time."""
    jobs = [job for configuration in configurations for job in configuration.finished]
    stages = list(dict.fromkeys(name for job in jobs for name in _request_stages(job)))
    if not all(one.times_prompt_encoding for one in configurations):
        stages = [name for name in stages if name != "encode_prompt"]
    medians = {
        one: {name: spread.median for name in stages if (spread := one.spread(f"seconds.{name}")) and spread.median > 0}
        for one in configurations
    }
    longest = max((sum(parts.values()) for parts in medians.values()), default=0)
    visible = {name for parts in medians.values() for name, value in parts.items() if value > _VISIBLE_SHARE * longest}
    spare = cycle(_OTHER_COLOURS)
    legend = {name: _STAGE_COLOURS.get(name) or next(spare) for name in stages if name in visible}
    bars = {
        one: [Segment(name, value, legend[name], value / longest) for name, value in parts.items() if name in legend]
        for one, parts in medians.items()
    }
    return BarChart(legend, bars)


def _request_stages(job: JobRow) -> list[str]:
    """Returns the stages that make up the job's request, without those that measured its finished clip."""
    stages = [key.removeprefix("seconds.") for key in job.keys_under("seconds")]
    stages = [name for name in stages if name not in _NOT_IN_A_REQUEST]
    until_clip = stages[: stages.index("decode_video") + 1] if "decode_video" in stages else stages
    seconds = sum(job.number(f"seconds.{name}") or 0 for name in until_clip)
    return until_clip if math.isclose(seconds, job.number(SPEED) or 0) else stages


def scatter_chart(family: Family) -> Scatter:
    """Places a family's configurations by their time and their distance from the reference runs."""
    x_ticks = _ticks(max(standing.seconds for standing in family.standings))
    y_ticks = _ticks(max(standing.distance for standing in family.standings))
    points = [Point(one, one.seconds / x_ticks[-1], one.distance / y_ticks[-1]) for one in family.standings]
    return Scatter(family, points, x_ticks, y_ticks)


def _ticks(largest: float) -> list[float]:
    """Returns up to six round steps from zero, ending beyond `largest`."""
    largest = max(largest, 1e-3)
    magnitude = 10.0 ** math.floor(math.log10(largest / 5))
    step = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= largest / 5)
    return [index * step for index in range(math.floor(largest / step) + 2)]
