"""This module decides which settings a search tries, and which it keeps. Nothing here renders or reads a file."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, product
from statistics import median
from typing import Protocol

from components.system.errors import RequestError

Candidate = tuple[str, ...]  # at most one rung of each ladder, where a rung is one or more overrides
BASELINE: Candidate = ()
# The wins that settle a race after no loss, and after one. Between equals, 1% of races end so. Each later race takes
# one win more, which about halves its chance, so that many finalists do not add up to a lucky one.
_WINS_NEEDED = (7, 10)
_FAILED = "a job failed or was refused"


@dataclass(frozen=True)
class Measurement:
    seconds: float
    distance: float
    slowdown: float = 1.0  # how much slower the machine was than when it rendered the baseline


class Renderer(Protocol):
    def measure(self, candidate: Candidate, request: int) -> Measurement | None:
        """Renders one request, unless that was done before. Returns None if it failed."""

    def time_pair(self, candidate: Candidate, request: int, turn: int) -> tuple[float, float] | None:
        """Returns the candidate's seconds and the baseline's, from two new renders in a row. None if one failed."""

    def worse_on(self, candidate: Candidate) -> Sequence[str]:
        """Returns the scores on which the candidate's clips are worse than the baseline's."""


@dataclass(frozen=True)
class Budget:
    """Exactly one of the two limits is set, and every request must keep it."""

    max_distance: float | None
    max_seconds: float | None
    min_gain: float

    def __post_init__(self) -> None:
        if (self.max_distance is None) == (self.max_seconds is None):
            raise RequestError(
                "pipeline=search needs one budget: pipeline.max_distance for the fastest settings within it, or "
                "pipeline.max_seconds for the closest."
            )
        if not 0 <= (self.max_distance or self.max_seconds or 0) < math.inf or not 0 <= self.min_gain < 1:
            raise RequestError("The search's budget cannot be negative, and pipeline.min_gain is a share below 1.")

    def excess(self, worst: Measurement) -> float:
        if self.max_distance is not None:
            return max(0.0, worst.distance - self.max_distance)
        return max(0.0, worst.seconds - (self.max_seconds or 0))


@dataclass(frozen=True)
class Trial:
    """Holds a candidate's results on several requests. It may have stopped early, at one that broke the budget."""

    candidate: Candidate
    worst: Measurement  # the longest time and the largest distance
    time_share: float  # of the baseline's time on the same requests, at equal machine speed


class Search:
    def __init__(
        self,
        renderer: Renderer,
        ladders: Mapping[str, Sequence[str]],
        budget: Budget,
        tuning: Sequence[int],
        held_out: Sequence[int],
        max_combinations: int,
    ) -> None:
        self.renderer, self.ladders, self.budget = renderer, ladders, budget
        self.tuning, self.held_out, self.max_combinations = list(tuning), held_out, max_combinations
        self.trials: dict[Candidate, Trial] = {}  # on the tuning requests
        self.confirmations: dict[Candidate, Trial] = {}  # on those that were held out
        self.rejections: dict[Candidate, str] = {}
        self._lost_races = 0

    def run(self) -> Candidate | None:
        """Returns the winner, which may be the baseline, or None if nothing keeps the budget."""
        baseline = self._try(BASELINE)
        if baseline is None:
            return None
        is_exact_and_quick_enough = self.budget.max_seconds and self._fits(baseline) and not baseline.worst.distance
        if is_exact_and_quick_enough and self._confirm(baseline):
            return BASELINE
        while True:  # A rung that fails its confirmation no longer ends its ladder, so there may be more to try.
            self._combine([self._climb(rungs) for rungs in self.ladders.values()])
            finalists = sorted((trial for trial in self.trials.values() if self._is_open(trial)), key=self._rank)
            if not finalists:
                return None
            for trial in finalists:
                if self._confirm(trial):
                    return BASELINE if self._baseline_fits_after_all(trial) else trial.candidate

    def _climb(self, rungs: Sequence[str]) -> list[Trial]:
        """Tries one ladder alone, and returns the rungs that are worth combining."""
        useful = []
        for rung in rungs:
            trial = self._try((rung,))
            if trial is None:
                continue
            if self.budget.max_distance is not None and not self._fits(trial):
                break  # a stronger rung is further still
            if self._gains(trial):
                useful.append(trial)
            if self.budget.max_seconds is not None and self._is_open(trial):
                break  # a stronger rung is only further
        return useful

    def _combine(self, useful: Sequence[Sequence[Trial]]) -> None:
        """Measures the most promising combinations, for as long as one promises to beat the best so far."""
        for expected in sorted(self._expectations(useful), key=self._rank)[: self.max_combinations]:
            if any(self._rank(trial) <= self._rank(expected) for trial in self._unrefuted()):
                break
            self._try(expected.candidate)

    def _unrefuted(self) -> list[Trial]:
        """Returns the trials but for those that kept the budget and then failed their confirmation."""
        return [trial for trial in self.trials.values() if self._is_open(trial) or not self._fits(trial)]

    def _expectations(self, useful: Sequence[Sequence[Trial]]) -> Iterator[Trial]:
        """Yields each combination as it would be if its savings multiplied and its errors were independent."""
        baseline = self.trials[BASELINE].worst
        for choice in product(*([None, *trials] for trials in useful)):
            parts = [trial for trial in choice if trial]
            if len(parts) > 1:
                share = math.prod(part.time_share for part in parts)
                added = sum(max(0.0, part.worst.distance**2 - baseline.distance**2) for part in parts)
                worst = Measurement(share * baseline.seconds, math.sqrt(baseline.distance**2 + added))
                yield Trial(tuple(part.candidate[0] for part in parts), worst, share)

    def _confirm(self, trial: Trial) -> bool:
        """Says whether the trial holds on the held-out requests, since the best of many noisy trials is flattered."""
        if reason := self._objection(trial):
            self.rejections[trial.candidate] = reason
        return reason is None

    def _objection(self, trial: Trial) -> str | None:
        candidate, baseline = trial.candidate, self.trials[BASELINE]
        # A candidate may be wanted only for being closer than the baseline. Otherwise it is there to be faster.
        if self.budget.max_distance is not None:
            must_gain = bool(candidate) and self._fits(baseline)
        else:
            must_gain = bool(candidate) and trial.worst.distance >= baseline.worst.distance
        if must_gain and not self._gains(trial):
            return "no faster than the baseline"
        confirmation = self._measure(candidate, self.held_out)
        if confirmation is None:
            return _FAILED
        self.confirmations[candidate] = confirmation
        if not self._fits(confirmation):
            return "over the budget on a held-out request"
        if candidate and (scores := self.renderer.worse_on(candidate)):
            return f"worse on {', '.join(scores)}"
        return self._race(confirmation) if must_gain else None

    def _race(self, confirmation: Trial) -> str | None:
        """Times the candidate and the baseline in turns, and returns why the candidate lost, if it did.

        The earlier times were taken long after the baseline's, so a machine that has since grown quieter flatters them.
        """
        candidate, pairs = confirmation.candidate, []
        for turn in count():
            pair = self.renderer.time_pair(candidate, self.held_out[turn % len(self.held_out)], turn)
            if pair is None:
                return _FAILED
            pairs.append(pair)
            losses = sum(seconds >= baseline_seconds for seconds, baseline_seconds in pairs)
            if losses == len(_WINS_NEEDED) or len(pairs) - losses == _WINS_NEEDED[losses] + self._lost_races:
                break
        share = median(seconds / baseline_seconds for seconds, baseline_seconds in pairs)
        self.confirmations[candidate] = raced = replace(confirmation, time_share=share)
        if losses == len(_WINS_NEEDED) or not self._gains(raced):
            self._lost_races += 1
            return "not clearly faster when timed in turns with the baseline"
        return None

    def _baseline_fits_after_all(self, winner: Trial) -> bool:
        """Times the baseline again where it was too slow, so that a cold start or a busy moment costs no quality."""
        limit = self.budget.max_seconds
        if limit is None or not winner.candidate or winner.worst.distance < self.trials[BASELINE].worst.distance:
            return False
        for request in (*self.tuning, *self.held_out):
            measured = self.renderer.measure(BASELINE, request)
            if measured is None or measured.seconds > limit:
                pair = self.renderer.time_pair(winner.candidate, request, turn=0)
                if pair is None or pair[1] > limit:
                    return False
        self.rejections.pop(BASELINE, None)
        self.rejections[winner.candidate] = "not needed, since the baseline kept the budget when timed again"
        return True

    def _try(self, candidate: Candidate) -> Trial | None:
        trial = self._measure(candidate, self.tuning)
        if trial:
            self.trials[candidate] = trial
            if not self._fits(trial):
                self.rejections[candidate] = "over the budget"
        return trial

    def _measure(self, candidate: Candidate, requests: Sequence[int]) -> Trial | None:
        worst, seconds, baseline_seconds = Measurement(0.0, 0.0), 0.0, 0.0
        for request in requests:
            baseline = self.renderer.measure(BASELINE, request)
            measured = self.renderer.measure(candidate, request) if baseline else None
            if baseline is None or measured is None:
                self.rejections[candidate] = _FAILED
                return None
            worst = Measurement(max(worst.seconds, measured.seconds), max(worst.distance, measured.distance))
            seconds += measured.seconds / measured.slowdown
            baseline_seconds += baseline.seconds
            # One that is too slow is measured in full, since it may yet be a part of a combination.
            if candidate and self.budget.max_distance is not None and self.budget.excess(worst):
                break
        return Trial(candidate, worst, seconds / baseline_seconds)

    def _fits(self, trial: Trial) -> bool:
        return not self.budget.excess(trial.worst)

    def _is_open(self, trial: Trial) -> bool:
        """Says whether the trial kept the budget, and nothing has spoken against it since."""
        return trial.candidate not in self.rejections

    def _gains(self, trial: Trial) -> bool:
        return trial.time_share < 1 - self.budget.min_gain

    def _rank(self, trial: Trial) -> tuple[float, float]:
        """Returns a key under which the better trial comes first."""
        aim = trial.time_share if self.budget.max_distance is not None else trial.worst.distance
        return self.budget.excess(trial.worst), aim
