"""The parent process calls and watches its workers. It holds no device, so it outlasts any fault of theirs."""

import pickle
import signal
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import NoReturn, TypeVar, cast

from components.backends.hardware import Device
from components.system.errors import Cancelled, H3Error, NumericError, ResourceError
from pipelines.devices.launch import launch, stop
from pipelines.devices.messages import Call, Ended, Pulse, Reported, Signal
from pipelines.devices.stalls import SETTING, Stalls, stall_seconds
from pipelines.runs.log import Log, LogState

Value = TypeVar("Value")

POLL_SECONDS = 0.05
DYING_SECONDS = 0.5  # A rank's death can show as another's broken collective before it shows as itself.


class Workers:
    def __init__(self, gpus: tuple[int, ...], on_cuda: bool, sharing: int, log: Log) -> None:
        """Starts one process for each of the devices. `sharing` is how many such processes the machine has in all."""
        self.gpus, self.on_cuda, self._stalls = gpus, on_cuda, Stalls(stall_seconds())
        folder = Path(tempfile.mkdtemp(prefix="h3run-ranks-"))
        self._processes = launch(gpus, on_cuda, sharing, folder)
        self.close = weakref.finalize(self, stop, self._processes, folder)
        devices = cast(list[Device], self._wait_for_all(log, log.stop_if_cancelled))
        # Every rank holds the same blocks, so the smallest and oldest device sets the plan.
        capability = min(device.capability or 0.0 for device in devices) or None
        self.device = Device(devices[0].name, min(device.memory_bytes for device in devices), capability)

    def ended(self) -> str | None:
        """Says how a worker ended, if one did while no job ran."""
        ranks = [rank for rank, process in enumerate(self._processes) if process.popen.poll() is not None]
        return self._ending(ranks[0]) if ranks else None

    def call(self, function: Callable[..., Value], log: Log, cache: Path, *arguments: object) -> list[Value]:
        """Returns `function(session, log, *arguments)` from each worker. The first one's log comes back into ours."""
        is_cancelling = False

        def pass_on_cancellation() -> None:
            nonlocal is_cancelling
            if log.is_cancelled and not is_cancelling:
                is_cancelling = True
                self._send(0, "cancel")

        call = Call(pickle.dumps((function, arguments)), log.state, log.folder, cache, Path.cwd())
        for rank in range(len(self.gpus)):
            self._send(rank, call)
        return cast(list[Value], self._wait_for_all(log, pass_on_cancellation))

    def _wait_for_all(self, log: Log, meanwhile: Callable[[], None]) -> list[object]:
        """Returns each worker's value. A cancellation leaves the workers fit for more, and a fault ends them."""
        ended: dict[int, Ended] = {}
        others_warnings = []
        try:
            for rank, message in self._messages(log, meanwhile):
                if rank == 0 and message.log:
                    log.state = message.log
                if isinstance(message, Ended):
                    if message.error and not isinstance(message.error, Cancelled):
                        # The first rank may be in another stage than the one that failed.
                        self._fail(rank, message.error, message.log or log.state)
                    ended[rank] = message
                    self._stalls.started.add(rank)
                    if len(ended) == len(self.gpus):
                        break
                elif rank == 0:
                    log.progress.repeat(message.event)
                elif message.event.event == "warning":
                    others_warnings.append((rank, message.event.message))
        except BaseException:
            self.close()
            raise
        for rank, warning in others_warnings:
            if warning not in log.facts["warnings"]:
                log.warn(f"{self._processes[rank].name}: {warning}")
        if ended[0].error:
            raise Cancelled
        return [ended[rank].value for rank in range(len(self.gpus))]

    def _messages(self, log: Log, meanwhile: Callable[[], None]) -> Iterator[tuple[int, Reported | Ended]]:
        connections, beat_at = [process.connection for process in self._processes], 0.0
        self._stalls.unchanged = 0
        while True:
            meanwhile()
            if time.monotonic() >= beat_at:
                beat_at = time.monotonic() + 1
                self._beat(log)
            ready = wait(connections, POLL_SECONDS)
            for rank, connection in enumerate(connections):
                try:
                    message = connection.recv() if connection in ready else None
                except (EOFError, OSError):
                    self._report_death(rank, log.state)
                if isinstance(message, Pulse):
                    self._stalls.hear(rank, message)
                elif message:
                    yield rank, message

    def _beat(self, log: Log) -> None:
        if stalled := self._stalls.beat():
            raise ResourceError(
                f"{self._processes[stalled[0]].name} stalled in {_stage(log.state)}: {stalled[1]}. Run the job again, "
                f"or raise {SETTING} if the machine is only slow."
            )
        for rank in set(range(len(self.gpus))) - self._stalls.silent.keys():
            self._stalls.silent[rank] = 0
            self._send(rank, "ping")

    def _send(self, rank: int, message: Call | Signal) -> None:
        with suppress(OSError):  # its death shows when its connection is read
            self._processes[rank].connection.send(message)

    def _fail(self, rank: int, error: BaseException, state: LogState) -> NoReturn:
        name = self._processes[rank].name
        if isinstance(error, MemoryError):
            raise ResourceError(
                f"{name} ran out of memory in {_stage(state)}. Close other programs, or try "
                "hardware.placement=streamed or a smaller canvas."
            )
        if isinstance(error, H3Error):  # NaN in the latents is every rank's, whichever says so first
            is_of_one_rank = rank > 0 and not isinstance(error, NumericError)
            raise type(error)(f"{name}: {error}" if is_of_one_rank else str(error))
        time.sleep(DYING_SECONDS)
        for other, process in enumerate(self._processes):
            if process.popen.poll() is not None:
                self._report_death(other, state)
        error.args = (f"{name} met {error}",)
        raise error

    def _report_death(self, rank: int, state: LogState) -> NoReturn:
        self.close()
        raise ResourceError(
            f"{self._ending(rank)} in {_stage(state)}. Check the system's log, since a lack of memory can cause that, "
            "and run the job again."
        ) from None

    def _ending(self, rank: int) -> str:
        process = self._processes[rank]
        code = process.popen.wait()
        how = f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
        return f"{process.name} {how}"


def _stage(state: LogState) -> str:
    return f"the stage {state.stage or 'start'}"
