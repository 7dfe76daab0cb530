"""Tells a person or a program, on standard error, how far a run has come."""

import io
import json
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Literal, TextIO

HEARTBEAT_SECONDS = 2.0
PLAIN_LINE_SECONDS = 3.0

EventKind = Literal["stage", "progress", "preview", "note", "warning", "heartbeat"]

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+")


@dataclass(frozen=True)
class Event:
    event: EventKind
    stage: str | None
    done: int | None
    total: int | None
    message: str | None
    elapsed: float
    remaining: float | None  # seconds of this stage, at the pace so far


Observer = Callable[[Event], object]


class Progress:
    """Turns calls from any thread, and a heartbeat, into one orderly series of events for its observers."""

    def __init__(self, *observers: Observer) -> None:
        self._observers = observers
        self._started = time.monotonic()
        self._stage: str | None = None
        self._done: int | None = None
        self._total: int | None = None
        self._shown_percent: int | None = None
        self._first_count = (0, 0.0)  # how much was done, and when; the pace is measured from here
        self._last_count = (0, 0.0)
        self._lock = threading.RLock()  # re-entrant, because a signal handler may report too
        self._closed = threading.Event()
        if observers:
            threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    def stage(self, name: str) -> None:
        """Announces that a stage begins."""
        with self._lock:
            self._stage, self._done, self._total, self._shown_percent = name, None, None, None
            self._emit("stage")

    @contextmanager
    def showing(self, name: str) -> Iterator[None]:
        """Shows another stage's name for a while, and then the earlier one again."""
        before = self._stage
        self.stage(name)
        yield
        self.stage(before or "start")

    def advance(self, done: int, total: int) -> None:
        """Reports how far the current stage has come, in any unit."""
        with self._lock:
            self._last_count = done, time.monotonic()
            if self._done is None or done < self._done or total != self._total:
                self._first_count = self._last_count
            self._done, self._total = int(done), int(total)
            # Byte counts arrive by the thousand.
            percent = 100 * done // total if total else 0
            if percent != self._shown_percent:
                self._shown_percent = percent
                self._emit("progress")

    def preview(self, done: int, total: int, path: str) -> None:
        """Reports progress, and that a new preview is at `path`."""
        with self._lock:
            self.advance(done, total)
            self._emit("preview", path)

    def note(self, message: str) -> None:
        self._emit("note", message)

    def warn(self, message: str) -> None:
        self._emit("warning", message)

    def repeat(self, event: Event) -> None:
        """Passes on an event from another process as if it had happened here."""
        with self._lock:
            if event.event == "stage":
                self.stage(event.stage or "")
            elif event.event == "progress":
                self.advance(event.done or 0, event.total or 0)
            else:
                self._emit(event.event, event.message)

    def close(self) -> None:
        """Stops the heartbeat. Other events still reach the observers."""
        with self._lock:
            self._closed.set()

    def _beat(self) -> None:
        while not self._closed.wait(HEARTBEAT_SECONDS):
            with self._lock:
                if not self._closed.is_set():
                    self._emit("heartbeat")

    def _emit(self, kind: EventKind, message: str | None = None) -> None:
        with self._lock:
            elapsed = round(time.monotonic() - self._started, 3)
            for observer in self._observers:
                observer(Event(kind, self._stage, self._done, self._total, message, elapsed, self._remaining()))

    def _remaining(self) -> float | None:
        """Estimates the seconds left in this stage, at the pace so far."""
        first_done, first_time = self._first_count
        last_done, last_time = self._last_count
        if self._total is None or last_done == first_done:
            return None
        seconds_per_unit = (last_time - first_time) / (last_done - first_done)
        expected_end = last_time + (self._total - last_done) * seconds_per_unit
        return round(max(0.0, expected_end - time.monotonic()), 1)


class ForgivingStream(io.StringIO):
    """Passes each write on at once, and carries on when the reader has gone."""

    def __init__(self, stream: TextIO | None) -> None:
        super().__init__()
        self._stream = stream

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return getattr(self._stream, "encoding", None) or "utf-8"

    def isatty(self) -> bool:
        return self._stream is not None and not self._stream.closed and self._stream.isatty()

    def write(self, text: str) -> int:
        if self._stream is not None and not self._stream.closed:
            try:
                self._stream.write(text.encode(self.encoding, "backslashreplace").decode(self.encoding))
                self._stream.flush()
            except BlockingIOError:
                pass  # the reader is only slow, and may take the next line
            except OSError:
                _send_to_null(self._stream)
        return len(text)


def _send_to_null(stream: TextIO) -> None:
    # Python flushes the stream again at exit, and a failure there would replace the exit code with 120.
    with suppress(OSError), open(os.devnull, "wb") as null:  # noqa: PTH123
        os.dup2(null.fileno(), stream.fileno())


class Display:
    """Shows events on standard error. Jobs that run at once share one display, which names each of them.

    The kind `json` prints one object a line. `bar` is a bar on a terminal, and plain lines in a pipe or a log file.
    """

    def __init__(self, kind: str) -> None:
        self._kind, self._stream = kind, ForgivingStream(sys.stderr)
        self._bars = _Bars(self._stream) if kind == "bar" and _can_redraw(self._stream) else None

    @contextmanager
    def progress(self, job: str = "", *observers: Observer) -> Iterator[Progress]:
        """Opens one job's progress, whose events go to this display and to the other observers."""
        prefix = f"job {job}: " if job else ""
        if self._bars:
            observers = (partial(self._bars.show, prefix), *observers)
        elif self._kind == "bar":
            observers = (_PlainLines(self._stream, prefix).show, *observers)
        elif self._kind == "json":
            observers = (partial(self._print_json, job), *observers)
        progress = Progress(*observers)
        try:
            yield progress
        finally:
            progress.close()
            if self._bars:
                self._bars.finish_stage(prefix)

    def _print_json(self, job: str, event: Event) -> None:
        fields = asdict(event)
        if job:
            fields["job"] = job
        self._stream.write(json.dumps(fields) + "\n")  # one write, so that two jobs' lines cannot mix


def open_progress(kind: str, *observers: Observer) -> AbstractContextManager[Progress]:
    """Opens the progress of a job that has the display to itself."""
    return Display(kind).progress("", *observers)


class _PlainLines:
    """Prints a line for each event, but routine events only every few seconds."""

    def __init__(self, stream: ForgivingStream, prefix: str) -> None:
        self._stream, self._prefix = stream, prefix
        self._last_line_at = 0.0

    def show(self, event: Event) -> None:
        is_midway = event.event == "progress" and event.done != event.total
        is_routine = is_midway or event.event in ("heartbeat", "preview")
        if is_routine and event.elapsed - self._last_line_at < PLAIN_LINE_SECONDS:
            return
        self._last_line_at = event.elapsed
        self._stream.write(f"[{event.elapsed:6.1f}s] {self._prefix}{_describe(event)}\n")


class _Bars:
    """Draws a bar for each job's current stage. A finished stage leaves a line with its time behind."""

    def __init__(self, stream: ForgivingStream) -> None:
        # Imported here, since only a terminal needs it and refusals should be quick.
        from rich import progress
        from rich.console import Console

        self._lock = threading.RLock()
        self._tasks: dict[str, progress.Task] = {}  # by the job's prefix
        self._bar = progress.Progress(
            progress.TextColumn("{task.description:<17}", markup=False),
            progress.BarColumn(bar_width=28),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            console=Console(file=stream, markup=False, emoji=False, highlight=False),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            refresh_per_second=4,
            speed_estimate_period=3600,  # the default of 30 s never sees two slow steps
        )

    def show(self, prefix: str, event: Event) -> None:
        with self._lock:
            if event.event == "stage":
                self.finish_stage(prefix)
                self._bar.add_task(prefix + printable(event.stage or ""), total=None)
                self._tasks[prefix] = self._bar.tasks[-1]
                self._bar.start()
            elif event.event in ("note", "warning"):
                style = "yellow" if event.event == "warning" else None
                self._bar.console.print(prefix + _describe(event), style=style, soft_wrap=True)
            elif event.total and prefix in self._tasks:
                self._bar.update(self._tasks[prefix].id, completed=event.done, total=event.total)

    def finish_stage(self, prefix: str) -> None:
        with self._lock:
            if task := self._tasks.pop(prefix, None):
                if not self._tasks:
                    self._bar.stop()
                self._bar.remove_task(task.id)
                self._bar.console.print(f"{task.description:<17} {task.elapsed:6.1f} s", style="dim")


def _can_redraw(stream: ForgivingStream) -> bool:
    return stream.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")


def _describe(event: Event) -> str:
    """Returns an event as text for a person."""
    if event.message is not None and event.event != "preview":
        prefix = "Warning: " if event.event == "warning" else ""
        return prefix + "\n".join(printable(line) for line in event.message.splitlines())
    stage = printable(event.stage or "starting")
    left = f", about {duration(event.remaining)} left" if event.remaining else ""
    if event.done is not None and event.total:
        return f"{stage}: {event.done:,} of {event.total:,} ({100 * event.done // event.total}%){left}"
    return f"{stage}: still working" if event.event == "heartbeat" else stage


def printable(text: str) -> str:
    """Returns one line, without the escape sequences or undecodable bytes that a prompt or path may hold."""
    return _CONTROL_CHARACTERS.sub(" ", text).encode("utf-8", "backslashreplace").decode()


def duration(seconds: float) -> str:
    """Formats a length of time roughly, in seconds, minutes or hours."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def time_in_words(seconds: float) -> str:
    """Gives a short time in seconds, and one of 100 s or more in minutes or hours."""
    if seconds >= 100:
        return duration(seconds)
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds:.3f} s"  # a GPU runs one layer in a few thousandths
