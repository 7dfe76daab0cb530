"""The parent process and its workers send each other these messages."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from components.tracking.progress import Event
from pipelines.runs.log import LogState


@dataclass(frozen=True)
class Place:
    """This is the first message to a worker, which tells it where it stands."""

    rank: int
    size: int
    on_cuda: bool
    folder: Path  # private to these workers
    pipes: tuple[int, ...]  # descriptors: the first rank has one for each other rank, and they have one for it


@dataclass(frozen=True)
class Call:
    work: bytes  # a function and its arguments. Unpickling imports them, which the listening thread has no time for.
    log: LogState
    folder: Path
    cache: Path
    working_directory: Path


Signal = Literal["ping", "cancel"]


@dataclass(frozen=True)
class Pulse:
    """This answers a ping."""

    collectives: int
    progress: int
    is_busy: bool  # with work that the other ranks will wait for


@dataclass(frozen=True)
class Reported:
    """Carries a worker's progress event, with its log at that moment."""

    event: Event
    log: LogState


@dataclass(frozen=True)
class Ended:
    """Carries the outcome of a worker's start, or of a call."""

    log: LogState | None
    value: object = None
    error: BaseException | None = None
