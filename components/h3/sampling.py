"""The denoising loop. It needs only `+` and `*` of its arrays, so it serves both back ends."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from components.h3.schedule import Schedule


class Streams(NamedTuple):
    """Rows in a back end's own float32 arrays."""

    video: Any
    audio: Any


Forward = Callable[[Any, Any, int], tuple[Any, Any]]  # from both streams' rows and the step, to their velocities


@dataclass(frozen=True)
class Step:
    index: int
    rows: Streams  # after the step
    clean: Streams  # where the model expects the rows to end


def sample(
    forward: Forward, rows: Streams, schedule: Schedule, draw_noise: Callable[[], Streams], start: int = 0
) -> Iterator[Step]:
    """One forward a step gives both streams' velocities, which point at the data. Each has its own sigmas.

    With `start`, `rows` are those that the step before it gave.
    """
    for _ in range(start if schedule.renoise else 0):
        draw_noise()
    sigmas = list(zip(schedule.video_sigmas, schedule.audio_sigmas, strict=True))
    for index in range(start, schedule.steps):
        now, following, velocities = sigmas[index], sigmas[index + 1], forward(rows.video, rows.audio, index)
        clean = Streams(*(rows[i] + now[i] * velocities[i] for i in range(2)))
        if schedule.renoise:
            noise = draw_noise()
            rows = Streams(*((1 - following[i]) * clean[i] + following[i] * noise[i] for i in range(2)))
        else:
            rows = Streams(*(rows[i] + (now[i] - following[i]) * velocities[i] for i in range(2)))
        yield Step(index, rows, clean)
