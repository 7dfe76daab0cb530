"""This module reads the blind votes that the report's page exports as votes.csv, and says what they show."""

import csv
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from components.report.configurations import Configuration
from components.report.timing import CHANCE, sign_test
from components.system.errors import RequestError
from components.system.files import MAX_JSON_BYTES, read_text

VOTES = "votes.csv"
_COLUMNS = ["left_job", "right_job", "choice"]
_CHOICES = ("left", "right", "same")
_WAY_OUT = "Export it again from this sweep's report, or remove it."


@dataclass(frozen=True)
class Vote:
    left_job: str
    right_job: str
    choice: str


@dataclass(frozen=True)
class Tally:
    """Counts the votes between two configurations, as the first of them sees them."""

    wins: int
    losses: int
    same: int

    @property
    def probability(self) -> float:
        return sign_test(self.wins, self.wins + self.losses)

    @property
    def is_clear(self) -> bool:
        return self.probability < CHANCE


def read_votes(sweep_dir: Path, configuration_of: Mapping[str, Configuration]) -> list[Vote]:
    """Reads the sweep's votes.csv, if it has one. Of several votes on one pair of clips, the last counts."""
    path = sweep_dir / VOTES
    if not path.is_file():
        return []
    finished = {job.name: one.label for one in set(configuration_of.values()) for job in one.finished}
    votes = {}
    for number, row in _rows(path):
        # The page puts an apostrophe before a name that a spreadsheet would take for a formula.
        left, right = (row[key] if row[key] in finished else row[key].removeprefix("'") for key in _COLUMNS[:2])
        choice = row["choice"].lower()
        if not {left, right} <= finished.keys() or choice not in _CHOICES:
            raise RequestError(
                f"Row {number} of {VOTES} must name two finished jobs, and choose left, right or same. {_WAY_OUT}"
            )
        # Every sweep has jobs of the same numbers and exports a file of the same name, so files are easily mixed up.
        for job, label in ((left, row.get("left_configuration")), (right, row.get("right_configuration"))):
            if label and finished[job] not in (label, label.removeprefix("'")):
                raise RequestError(
                    f"Row {number} of {VOTES} is from another sweep: job {job} is {finished[job]}, and not {label}. "
                    f"{_WAY_OUT}"
                )
        votes[frozenset((left, right))] = Vote(left, right, choice)
    return list(votes.values())


def _rows(path: Path) -> list[tuple[int, dict[str, str]]]:
    """Returns the rows below the header that are not empty, with their numbers, however a spreadsheet saved them."""
    text = read_text(path, MAX_JSON_BYTES)
    for delimiter in ",;\t":
        try:
            table = list(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            continue
        rows = ((number, [cell.strip() for cell in cells]) for number, cells in enumerate(table, 1))
        for _, cells in rows:
            header = [cell.lower().replace(" ", "_") for cell in cells]
            if set(_COLUMNS) <= set(header):
                filled = ((number, cells + [""] * len(header)) for number, cells in rows if any(cells))
                return [(number, dict(zip(header, cells, strict=False))) for number, cells in filled]
    raise RequestError(f"{VOTES} is not a table with the columns {', '.join(_COLUMNS)}. {_WAY_OUT}")


def count_votes(
    votes: Sequence[Vote], configuration_of: Mapping[str, Configuration]
) -> dict[tuple[Configuration, Configuration], Tally]:
    """Returns a tally for each two configurations that met, in both of their orders."""
    outcomes: dict[tuple[Configuration, Configuration], list[str]] = {}
    for vote in votes:
        left, right = configuration_of[vote.left_job], configuration_of[vote.right_job]
        if left is not right:
            mirrored = {"left": "right", "right": "left", "same": "same"}[vote.choice]
            outcomes.setdefault((left, right), []).append(vote.choice)
            outcomes.setdefault((right, left), []).append(mirrored)
    return {pair: Tally(*(choices.count(choice) for choice in _CHOICES)) for pair, choices in outcomes.items()}
