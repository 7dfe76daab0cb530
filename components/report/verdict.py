"""This module judges whether a configuration's clips score worse than the baseline's, each score by itself.

A score's margin is how much the baseline differs from itself between two seeds. The evidence is counted in scenes,
because the seeds of one prompt are not independent of each other.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from scipy import stats

from components.report.configurations import Configuration, paired, request_of
from components.report.jobs import JobRow, keys_in
from components.report.votes import Tally

Outcome = Literal["baseline", "no worse", "worse", "unknown"]

FEWEST_SCENES = 5
_MARGIN_QUANTILE = 0.9
_RESAMPLES = 2000
# These vary by factors from scene to scene, so they are compared as logarithms. A frozen clip's are zero.
_COMPARED_AS_RATIOS = ("motion", "jitter", "detail", "brightness")
_LEAST_POSITIVE = 1e-6
# A baseline that hardly varies would otherwise make a difference count that nobody can see or hear.
_LEAST_MARGINS = dict.fromkeys(_COMPARED_AS_RATIOS, 0.02) | {
    "loudness_lufs": 1.0,
    "noise_floor_db": 1.0,
    "clipped_share": 0.001,
    "word_error": 0.02,
}


@dataclass(frozen=True)
class ScoreChange:
    """Compares one score of a configuration with the baseline's. For a ratio, `mean` and `margin` are logarithms."""

    name: str
    is_ratio: bool
    mean: float | None
    margin: float | None
    outcome: Outcome
    advice: str = ""  # what would settle an unknown outcome
    worst_job: JobRow | None = None


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    changes: Sequence[ScoreChange] = ()
    worse_on: Sequence[str] = ()
    worst_job: JobRow | None = None
    advice: str = ""


def score_directions(jobs: Sequence[JobRow]) -> dict[str, str]:
    """Returns for each score whether it should be higher, lower or steady."""
    directions = {}
    for name in (key.removeprefix("scores.") for key in keys_in(jobs, "scores")):
        recorded = (job.text(f"score_directions.{name}") for job in jobs)
        directions[name] = next(filter(None, recorded), "steady")
    return directions


def judge(one: Configuration, baseline: Configuration, directions: Mapping[str, str], votes: Tally | None) -> Verdict:
    """Returns the verdict on a configuration. One worse score, or a clearly lost vote, makes it worse."""
    if one is baseline:
        return Verdict("baseline")
    names = [name for name in directions if baseline.spread(f"scores.{name}")]
    changes = [_change(one, baseline, name, directions[name]) for name in names]
    worse = [change for change in changes if change.outcome == "worse"]
    worse_on = [change.name for change in worse]
    if votes and votes.is_clear and votes.losses > votes.wins:
        worse_on.append("votes")
    if worse_on:
        furthest = max(worse, key=lambda change: abs(change.mean or 0) / (change.margin or 1e-9), default=None)
        return Verdict("worse", changes, worse_on, furthest.worst_job if furthest else None)
    if not one.finished or not baseline.finished:
        return Verdict("unknown", advice=f"finish the jobs of {baseline.label if one.finished else one.label}")
    if not changes:
        return Verdict("unknown", advice="score the clips with pipeline=score")
    unsettled: dict[str, list[str]] = {}
    for change in changes:
        if change.outcome == "unknown":
            unsettled.setdefault(change.advice, []).append(change.name)
    # A setting that overflows or runs out of memory on the hard requests must not pass on the easy ones.
    lost = [job for job in one.jobs if job.status in ("failed", "skipped")]
    lost = [job for job in lost if request_of(job) in baseline.requests.keys() - one.requests.keys()]
    if not unsettled and lost:
        return Verdict("unknown", changes, advice=f"mend job {lost[0].name}, whose request the baseline finished")
    if not unsettled:
        return Verdict("no worse", changes)
    advice, names = next(iter(unsettled.items()))
    return Verdict(
        "unknown", changes, advice=advice if len(names) == len(changes) else f"{advice} ({', '.join(names)})"
    )


def _change(one: Configuration, baseline: Configuration, name: str, direction: str) -> ScoreChange:
    key, is_ratio = f"scores.{name}", name in _COMPARED_AS_RATIOS

    def scaled(values: pd.Series) -> pd.Series:
        return np.log(values.clip(lower=_LEAST_POSITIVE)) if is_ratio else values

    values, baseline_values = paired(one, baseline, key)
    differences = scaled(values) - scaled(baseline_values)
    by_scene = differences.groupby("scene").mean()
    mean = float(by_scene.mean()) if len(by_scene) else None
    all_of_baseline = scaled(baseline.by_request(key))
    takes = all_of_baseline[~all_of_baseline.index.isin(baseline.repeated_takes)]
    noise = takes.groupby("scene").diff().dropna().abs()
    margin = max(float(noise.quantile(_MARGIN_QUANTILE)), _LEAST_MARGINS.get(name, 0)) if len(noise) else None

    def unknown(advice: str) -> ScoreChange:
        return ScoreChange(name, is_ratio, mean, margin, "unknown", advice)

    scenes_with_noise = noise.index.get_level_values("scene").nunique()
    if name == "detail" and _differs(one, baseline, lambda job: job.size):
        return unknown("render at the baseline's size")
    if name in ("motion", "jitter") and _differs(one, baseline, lambda job: job.number("resolved.frame_rate")):
        return unknown("render at the baseline's frame rate")
    # A silent clip has no loudness, and must not pass for lack of one.
    lacks_score = len(differences) < sum(request in one.requests for request in all_of_baseline.index)
    if margin is None or mean is None or min(scenes_with_noise, len(by_scene)) < FEWEST_SCENES:
        if lacks_score:
            return unknown("check the clips that have no such score")
        if len(by_scene) < FEWEST_SCENES <= min(one.scene_count, baseline.scene_count):
            return unknown("render the same prompts and seeds as the baseline")
        if len(by_scene) < FEWEST_SCENES:
            return unknown(f"render at least {FEWEST_SCENES} prompts with two seeds each")
        if baseline.repeated_takes:
            return unknown("make the seeds give different clips, which they do not if each shot has a seed of its own")
        return unknown("add a second seed for each prompt")

    low, high = _interval(by_scene)
    if direction == "higher":
        harm, least_harm, most_harm = -differences, -high, -low
    elif direction == "lower":
        harm, least_harm, most_harm = differences, low, high
    else:
        harm, least_harm, most_harm = differences * np.sign(mean), max(low, -high), max(high, -low)
    if least_harm > margin:
        return ScoreChange(name, is_ratio, mean, margin, "worse", worst_job=one.requests[harm.idxmax()][0])
    if lacks_score:
        return unknown("check the clips that have no such score")
    if most_harm > margin:
        return unknown("add more prompts")
    return ScoreChange(name, is_ratio, mean, margin, "no worse")


def _interval(differences: pd.Series) -> tuple[float, float]:
    """Returns the bootstrap's 95% interval of the mean. Its seed is fixed, so a report can be made again."""
    samples = (differences.to_numpy(),)
    result = stats.bootstrap(samples, np.mean, n_resamples=_RESAMPLES, method="percentile", rng=0)
    return float(result.confidence_interval.low), float(result.confidence_interval.high)


def _differs(one: Configuration, baseline: Configuration, fact: Callable[[JobRow], object]) -> bool:
    """Says whether the two differ in this fact on any request that they share."""
    shared = one.requests.keys() & baseline.requests.keys()
    return any(set(map(fact, one.requests[case])) != set(map(fact, baseline.requests[case])) for case in shared)
