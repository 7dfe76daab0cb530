"""One percentage for a whole job, which rises between its steps too."""

import time
from collections.abc import Callable, Mapping

from components.tracking.progress import Event


class Meter:
    """The stages' `expected` seconds weigh them, and pace each until one of its own steps has been timed."""

    def __init__(self, expected: Mapping[str, float], clock: Callable[[], float] = time.monotonic) -> None:
        self.previews = 0
        self._expected, self._clock = dict(expected), clock
        self._whole = sum(expected.values()) or 1.0
        self._share = 0.0
        self._stage_at = clock()
        self._step = (0, 1, self._stage_at)  # done, total and when; one value, since another thread reads it
        self._span = (0.0, 0.0)  # the seconds of the earlier stages, and of the current one

    def observe(self, event: Event) -> None:
        now = self._clock()
        if event.event == "stage":
            self._stage_at, self._step = now, (0, 1, now)
            self._span = (sum(self._span), self._expected.pop(str(event.stage), 0.0))
        elif event.event == "progress" and event.total:
            self._step = (event.done or 0, event.total, now)
        self.previews += event.event == "preview"

    def percent(self) -> int:
        (before, weight), (done, total, at) = self._span, self._step
        pace = (at - self._stage_at) / done if done else weight / total
        ahead = min(1.0, (self._clock() - at) / pace) if pace > 0 else 0.0
        self._share = max(self._share, (before + weight * min(1.0, (done + ahead) / total)) / self._whole)
        return min(99, int(100 * self._share))

    def seconds_left(self) -> float:
        return (1 - self._share) * self._whole
