"""The geometry of the report's charts. The templates draw them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

from components.tracking.comparison import comparable_groups, keys_in, pareto_front, speed_and_distance
from components.tracking.jobs import JobRow
from components.tracking.metrics import SUMS_OF_STAGES

_SETUP_COLOURS = {"download": "#c3c9d4", "load": "#8d97a8", "warm_up": "#5d6778"}
_STAGE_COLOURS = {
    "denoise": "#3b6fd4",
    "decode_video": "#e8912d",
    "decode_audio": "#d1558f",
    "encode_prompt": "#23a585",
}
_OTHER_COLOURS = ("#8b6bd1", "#6cc0e5", "#b5b83a", "#a8684a", "#e5695b", "#2f7686")
_MEMORY_COLOURS = {"device": "#3b6fd4", "host": "#23a585"}


@dataclass(frozen=True)
class Segment:
    name: str
    value: float
    colour: str
    percent: float  # of the chart's longest bar


@dataclass(frozen=True)
class BarChart:
    legend: dict[str, str]
    bars: dict[str, list[Segment]]  # by job name


@dataclass(frozen=True)
class Point:
    job: JobRow
    x: float  # both from 0 to 1 along their axes
    y: float
    is_on_front: bool


@dataclass(frozen=True)
class Scatter:
    reference: str
    points: list[Point]  # fastest first
    x_ticks: list[float]
    y_ticks: list[float]


def request_chart(jobs: Sequence[JobRow]) -> BarChart:
    stages = [key.removeprefix("seconds.") for key in keys_in(jobs, "seconds")]
    spare = cycle(_OTHER_COLOURS)
    colours = {
        name: _STAGE_COLOURS.get(name) or next(spare)
        for name in stages
        if name not in (*SUMS_OF_STAGES, *_SETUP_COLOURS)
    }
    return _stack(jobs, "seconds", colours)


def setup_chart(jobs: Sequence[JobRow]) -> BarChart:
    return _stack(jobs, "seconds", _SETUP_COLOURS)


def memory_chart(jobs: Sequence[JobRow], place: str) -> BarChart:
    return _stack(jobs, "peak_memory_bytes", {place: _MEMORY_COLOURS[place]})


def scatter_charts(jobs: Sequence[JobRow]) -> list[Scatter]:
    front = pareto_front(jobs)
    charts = []
    for reference, group in comparable_groups(jobs).items():
        measured = [(job, *speed_and_distance(job)) for job in sorted(group, key=speed_and_distance)]
        x_ticks = _ticks(max(seconds for _, seconds, _ in measured))
        y_ticks = _ticks(max(distance for _, _, distance in measured))
        points = [Point(job, x / x_ticks[-1], y / y_ticks[-1], job.name in front) for job, x, y in measured]
        charts.append(Scatter(reference, points, x_ticks, y_ticks))
    return charts


def _stack(jobs: Sequence[JobRow], section: str, colours: dict[str, str]) -> BarChart:
    values = {job.name: {name: value for name in colours if (value := job.number(f"{section}.{name}"))} for job in jobs}
    longest = max((sum(map(abs, parts.values())) for parts in values.values()), default=0)
    bars = {
        job: [Segment(name, value, colours[name], 100 * value / longest) for name, value in parts.items()]
        for job, parts in values.items()
    }
    legend = {name: colour for name, colour in colours.items() if any(name in parts for parts in values.values())}
    return BarChart(legend, bars)


def _ticks(largest: float) -> list[float]:
    """Up to six round steps from zero, ending beyond `largest`."""
    largest = largest if largest > 0 else 1
    magnitude = 10.0 ** math.floor(math.log10(largest / 5))
    step = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= largest / 5)
    return [index * step for index in range(math.floor(largest / step) + 2)]
