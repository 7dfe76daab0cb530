"""This module tells from the ranks' answers to pings which of them has stalled."""

import os
from dataclasses import dataclass, field

from components.system.errors import RequestError
from pipelines.devices.messages import Pulse

SETTING, DEFAULT_SECONDS = "H3RUN_STALL_SECONDS", 60
# A rank gets this many times as long while it still answers, since it may be compiling. So does one that is starting:
# loading PyTorch's libraries and initialising CUDA hold the interpreter's lock, so it cannot answer meanwhile.
PATIENCE = 5


def stall_seconds() -> int:
    if not (text := os.environ.get(SETTING) or str(DEFAULT_SECONDS)).isdecimal() or not int(text):
        raise RequestError(f"{SETTING} must be a whole number of seconds above 0, not {text!r}.")
    return int(text)


@dataclass
class Stalls:
    """Finds a stalled rank. It counts beats and not the clock, so a sleeping machine or stopped parent is no stall."""

    limit: int
    silent: dict[int, int] = field(default_factory=dict)  # for each rank that owes an answer, the beats since its ping
    pulses: dict[int, Pulse] = field(default_factory=dict)
    started: set[int] = field(default_factory=set)  # the ranks that have found their device
    unchanged: int = 0

    def hear(self, rank: int, pulse: Pulse) -> None:
        self.silent.pop(rank, None)
        if self.pulses.get(rank) != pulse:
            self.pulses[rank], self.unchanged = pulse, 0

    def beat(self) -> tuple[int, str] | None:
        """Counts one second. Returns the rank that has stalled, if any, and how that shows."""
        self.silent = {rank: beats + 1 for rank, beats in self.silent.items()}
        self.unchanged += 1
        for rank, beats in self.silent.items():
            if beats >= (self.limit if rank in self.started else PATIENCE * self.limit):
                return rank, f"it has not answered for {beats} s"
        if self.unchanged >= PATIENCE * self.limit and any(pulse.is_busy for pulse in self.pulses.values()):
            last = min(self.pulses, key=lambda rank: (self.pulses[rank].collectives, not self.pulses[rank].is_busy))
            return last, f"no rank has advanced for {self.unchanged} s, and it is the furthest behind"
        return None
