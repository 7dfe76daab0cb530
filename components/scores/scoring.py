"""This module defines the two kinds of scorer, and the set of them that an option of the group `scores` builds."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Literal, Protocol, get_args, runtime_checkable

from components.system.errors import RequestError

if TYPE_CHECKING:
    from components.scores.clip import Clip, Frame

Direction = Literal["higher", "lower", "steady"]  # which way is better; a steady score should not move either way
RECENT_FRAMES = 3


@runtime_checkable
class FrameScorer(Protocol):
    """Its score is the mean of its values over the frames. All such scorers share one pass over the clip."""

    @property
    def direction(self) -> Direction: ...

    def of_frames(self, recent: Sequence["Frame"]) -> float | None:
        """Takes the last few frames of the current shot, with the newest last. None leaves this frame out."""


@runtime_checkable
class ClipScorer(Protocol):
    @property
    def direction(self) -> Direction: ...

    def of_clip(self, clip: "Clip") -> float | None:
        """Returns the score, or None if it does not apply to this clip."""


@dataclass(frozen=True)
class Scores:
    scorers: Mapping[str, FrameScorer | ClipScorer | None]  # by the score's name; None leaves one out

    def __post_init__(self) -> None:
        for name, scorer in self.active.items():
            if not isinstance(scorer, FrameScorer | ClipScorer) or scorer.direction not in get_args(Direction):
                raise RequestError(
                    f"scores.scorers.{name} is no scorer. Give it a _target_ that has of_clip or of_frames, and a "
                    "direction of higher, lower or steady."
                )

    @property
    def active(self) -> dict[str, FrameScorer | ClipScorer]:
        return {name: scorer for name, scorer in self.scorers.items() if scorer is not None}

    def measure(self, clip: "Clip", warn: Callable[[str], None]) -> dict[str, float]:
        """Returns the scores that apply to the clip. A scorer that fails costs only its own score."""
        values = self._means_over_frames(clip, warn)
        for name, scorer in self.active.items():
            if isinstance(scorer, ClipScorer):
                with _failure_noted(name, warn):
                    value = scorer.of_clip(clip)
                    if value is not None:
                        values[name] = _finite(value)
        return {name: values[name] for name in self.active if name in values}

    def _means_over_frames(self, clip: "Clip", warn: Callable[[str], None]) -> dict[str, float]:
        scorers = {name: scorer for name, scorer in self.active.items() if isinstance(scorer, FrameScorer)}
        if not scorers:
            return {}
        series: dict[str, list[float]] = {name: [] for name in scorers}
        recent: deque[Frame] = deque(maxlen=RECENT_FRAMES)
        for frame in clip.frames():
            if frame.index in clip.cuts:
                recent.clear()
            recent.append(frame)
            for name in list(series):
                values = series.pop(name)  # which is put back unless the scorer fails
                with _failure_noted(name, warn):
                    value = scorers[name].of_frames(tuple(recent))
                    if value is not None:
                        values.append(_finite(value))
                    series[name] = values
        return {name: fmean(values) for name, values in series.items() if values}


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise ValueError(f"it gave {value}")
    return float(value)


@contextmanager
def _failure_noted(name: str, warn: Callable[[str], None]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn(f"The score {name} was not measured: {' '.join(str(error).split()) or repr(error)}")
