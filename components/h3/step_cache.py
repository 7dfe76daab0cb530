"""This module has the `step_cache` options. A skipped step adds what the blocks added at the last computed one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from components.system.errors import RequestError

FEW_STEPS = 16  # below this, neighbouring steps differ too much
# SGLang's list for 50 grid points, which are 49 forwards here.
_PUBLISHED = frozenset((*range(15), 16, 18, 20, 22, 24, 32, 40, 48))

Array = Any  # a back end's own


class StepCache(Protocol):
    """An option of the group decides which steps may be skipped. The first and the last never are."""

    name: ClassVar[str]
    leading_blocks: ClassVar[int]  # 1 if the first block runs in every step, to judge by, and otherwise 0

    def may_skip(self, step: int, steps: int, skipped_running: int) -> bool:
        """Says whether to skip `step` of `steps`, when the `skipped_running` before it were skipped too."""


@dataclass(frozen=True)
class FixedSteps:
    """Computes a fixed list of steps."""

    name: ClassVar[str] = "schedule"
    leading_blocks: ClassVar[int] = 0
    computed: tuple[int, ...] | None = None  # None: the published list, stretched to the schedule

    def __post_init__(self) -> None:
        if min(self.computed or (0,)) < 0:
            raise RequestError("step_cache.computed lists steps, which count from 0.")

    def may_skip(self, step: int, steps: int, skipped_running: int) -> bool:
        if self.computed is not None:
            return step not in self.computed
        return (step if steps == 49 else step * 50 // steps) not in _PUBLISHED


@dataclass(frozen=True)
class FirstBlock:
    """Skips while the first block's own residual is within `threshold` of what it was at the last computed step."""

    name: ClassVar[str] = "first_block"
    leading_blocks: ClassVar[int] = 1
    threshold: float = 0.08
    warm_up_steps: int = 4
    max_skips: int = 3

    def __post_init__(self) -> None:
        if not min(self.threshold, self.warm_up_steps, self.max_skips) >= 0:
            raise RequestError("step_cache.threshold, warm_up_steps and max_skips cannot be negative.")

    def may_skip(self, step: int, steps: int, skipped_running: int) -> bool:
        return step >= self.warm_up_steps and skipped_running < self.max_skips


@dataclass
class ResidualReuse:
    """Wraps a forward's blocks. It copies what it keeps, since a back end may change the rows in place."""

    decider: StepCache
    steps: int
    streams: tuple[slice, ...]  # the generated audio and video rows
    magnitude: Callable[[Array], float]  # the sum of absolute values
    skipped: list[int] = field(default_factory=list)
    _computed_at: int = 0
    _leading: Array = None
    _rest: Array = None

    def may_skip(self, step: int) -> bool:
        return 0 < step < self.steps - 1 and self.decider.may_skip(step, self.steps, step - self._computed_at - 1)

    def needs_history(self, step: int) -> bool:
        """Says whether the step could differ in a process that has not run the steps before it."""
        return bool(self.decider.leading_blocks) or self.may_skip(step)

    def blocks(self, blocks: Callable[[Array, int], Iterator[Array]], x: Array, step: int) -> Iterator[Array]:
        entering, leading, following = x * 1, None, blocks(x, step)
        if self.decider.leading_blocks:
            yield (x := next(following))
            entering, leading = x * 1, x - entering
        if self._rest is not None and self.may_skip(step) and self._is_close(leading):
            self.skipped.append(step)
            yield x + self._rest
            return
        self._rest = None
        for x in following:
            yield x
        self._computed_at, self._leading, self._rest = step, leading, x - entering

    def _is_close(self, leading: Array) -> bool:
        """Says whether the first block's residual has changed little enough to skip the step.

        Audio and video are judged apart: the video's rows would outvote a change in the sound.
        """
        if not isinstance(self.decider, FirstBlock):
            return True
        return all(
            self.magnitude(leading[rows] - self._leading[rows])
            < self.decider.threshold * self.magnitude(self._leading[rows])
            for rows in self.streams
        )
