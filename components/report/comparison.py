"""This module compares configurations only on the requests, or the exact runs, that they share."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import pandas as pd

from components.report.configurations import (
    TIME,
    Configuration,
    Request,
    configuration_keys,
    find_configuration,
    group_jobs,
    paired,
)
from components.report.jobs import DISTANCE, REFERENCE, JobRow
from components.report.verdict import Outcome, Verdict, judge, score_directions
from components.report.votes import Tally, Vote, count_votes

Case = TypeVar("Case", bound=Hashable)


@dataclass(frozen=True)
class Cohort(Generic[Case]):
    """Holds two or more configurations that each have a value for every one of `cases`, or else none."""

    members: list[Configuration]
    cases: frozenset[Case]


@dataclass(frozen=True)
class Standing:
    configuration: Configuration
    seconds: float
    distance: float
    is_on_front: bool


@dataclass(frozen=True)
class Family:
    """Configurations measured against the same exact runs. Another adapter or schedule has other exact runs."""

    number: int
    exact_runs: int
    standings: list[Standing]  # fastest first


class Comparison:
    def __init__(self, jobs: Sequence[JobRow], baseline: str | None = None) -> None:
        """Compares the jobs' configurations with the one that `baseline` names, which by default is the first."""
        self.jobs = jobs
        self.keys = configuration_keys(jobs)
        self.configurations = group_jobs(jobs, self.keys)
        self.configuration_of = {job.name: one for one in self.configurations for job in one.jobs}
        self.measured = [configuration for configuration in self.configurations if configuration.finished]
        self.baseline = next(iter(self.measured or self.configurations), None)
        if baseline:
            self.baseline = find_configuration(baseline, self.configurations, self.keys)
        self.directions = score_directions(jobs)
        self.votes: Sequence[Vote] = ()
        self.problems: list[str] = []  # with the inputs of the comparison, for the reader

    @cached_property
    def timed(self) -> Cohort[Request]:
        """Returns the configurations that can be ranked by time, with the requests on which they all were timed."""
        return largest_cohort({one: one.by_request(TIME).index for one in self.measured})

    @cached_property
    def tallies(self) -> dict[tuple[Configuration, Configuration], Tally]:
        return count_votes(self.votes, self.configuration_of)

    @cached_property
    def verdicts(self) -> dict[Configuration, Verdict]:
        baseline = self.baseline
        if baseline is None:
            return {}
        tallies, directions = self.tallies, self.directions
        return {one: judge(one, baseline, directions, tallies.get((one, baseline))) for one in self.configurations}

    def with_outcome(self, outcome: Outcome) -> list[Configuration]:
        return [one for one, verdict in self.verdicts.items() if verdict.outcome == outcome]

    @cached_property
    def families(self) -> list[Family]:
        runs_of = {configuration: _by_exact_run(configuration) for configuration in self.measured}
        uses = Counter(run for runs in runs_of.values() for run in runs)
        remaining = {member: runs for member, runs in runs_of.items() if any(uses[run] > 1 for run in runs)}
        families: list[Family] = []
        while remaining:
            first = next(iter(remaining))
            related = {member: runs for member, runs in remaining.items() if runs.keys() & remaining[first].keys()}
            if (cohort := largest_cohort(related)).members:
                families.append(Family(len(families) + 1, len(cohort.cases), _standings(cohort, related)))
            for member in cohort.members or [first]:
                del remaining[member]
        return families

    @cached_property
    def family_of(self) -> dict[Configuration, Family]:
        return {standing.configuration: family for family in self.families for standing in family.standings}

    @cached_property
    def front(self) -> set[Configuration]:
        """Returns the configurations on the Pareto front of their family."""
        return {one.configuration for family in self.families for one in family.standings if one.is_on_front}

    def against_baseline(self, key: str) -> dict[Configuration, tuple[float, int]]:
        """Returns each configuration's median over the baseline's, and on how many shared requests that rests."""
        if self.baseline is None:
            return {}
        ratios = {}
        for configuration in self.measured:
            values, baseline_values = paired(configuration, self.baseline, key)
            if values.median() > 0 and baseline_values.median() > 0:
                ratios[configuration] = (float(values.median() / baseline_values.median()), len(values))
        return ratios


def largest_cohort(values: Mapping[Configuration, Iterable[Case]]) -> Cohort[Case]:
    """Finds the cohort of most jobs, so that a configuration that has hardly begun does not shrink the evidence."""
    covered = {member: frozenset(cases) for member, cases in values.items()}
    covered = {member: cases for member, cases in covered.items() if cases}
    sets = Counter(covered.values())
    best, most = frozenset[Case](), 0
    for cases in (frozenset.intersection(*sets), *sets) if sets else ():
        count = sum(members for finished, members in sets.items() if cases <= finished)
        if count > 1 and count * len(cases) > most:
            best, most = cases, count * len(cases)
    return Cohort([member for member, finished in covered.items() if best and best <= finished], best)


def _by_exact_run(configuration: Configuration) -> dict[str, list[int]]:
    """Returns the rows of the configuration's table that were measured against each exact run."""
    rows = defaultdict(list)
    is_complete = configuration.table.reindex(columns=[TIME, DISTANCE]).notna().all(axis=1)
    for row, job in enumerate(configuration.finished):
        if job.text(REFERENCE) and is_complete.iloc[row]:
            rows[job.text(REFERENCE)].append(row)
    return rows


def _standings(cohort: Cohort[str], rows: Mapping[Configuration, Mapping[str, list[int]]]) -> list[Standing]:
    def middle(member: Configuration, key: str) -> float:
        values = member.table[key]
        return float(pd.Series([values.iloc[rows[member][run]].median() for run in cohort.cases]).median())

    points = {member: (middle(member, TIME), middle(member, DISTANCE)) for member in cohort.members}
    front: list[tuple[float, float]] = []
    for point in sorted(set(points.values())):
        if not front or point[1] < front[-1][1]:
            front.append(point)
    # Where each only trades time for distance, none is beaten, and so none wins.
    winners = set(front) if len(front) < len(set(points.values())) else set()
    ranked = sorted(points.items(), key=lambda item: item[1])
    return [Standing(member, *point, is_on_front=point in winners) for member, point in ranked]
