"""A worker process answers its parent from the first moment, and imports what is slow only after that."""

import os
import pickle
import shutil
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import TYPE_CHECKING

from components.system.errors import Cancelled, H3Error, RequestError, is_out_of_memory
from components.system.files import discard_partial_files
from components.tracking.progress import Event, Progress
from pipelines.devices.messages import Call, Ended, Place, Pulse, Reported
from pipelines.runs.log import Log

if TYPE_CHECKING:
    from pipelines.devices.several_ranks import SeveralRanks
    from pipelines.session import Session


class Worker:
    def __init__(self, parent: Connection) -> None:
        self.parent, self.sending = parent, threading.Lock()
        self.place: Place = parent.recv()
        self.calls: SimpleQueue[Call] = SimpleQueue()
        self.cancel = threading.Event()
        self.log = Log(self.place.folder, Progress(self._report), self.cancel)
        self.call: Call | None = None
        self.ranks: SeveralRanks | None = None
        self.events, self.is_working = 0, True

    def run(self) -> None:
        listener = threading.Thread(target=self._listen, name="parent")
        listener.start()
        try:
            session = self._start()
            while True:
                self.is_working = False
                self.call = self.calls.get()
                self.is_working = True
                self._answer(self.call, session)
        except (Exception, SystemExit) as error:
            self._send(Ended(self.log.state, error=_portable(error)))
        listener.join()  # Leaving now would break the others' collectives, and they would be blamed.

    def _start(self) -> "Session":
        """Finds the device, meets the other ranks, and tells the parent of the device."""
        import torch

        from components.backends.torch.backend import find_device
        from components.backends.torch.parallel.group import Group
        from pipelines.devices.ranks import Ranks
        from pipelines.devices.several_ranks import SeveralRanks
        from pipelines.session import Session

        place = self.place
        find_device(place.on_cuda, place.rank)
        if place.size > 1:
            device = torch.device("cuda", place.rank) if place.on_cuda else torch.device("cpu")
            group = Group(place.rank, place.size, place.folder / "meeting", device)
            self.ranks = SeveralRanks(group, [Connection(pipe) for pipe in place.pipes])
        self._send(Ended(None, find_device(place.on_cuda)))  # with the memory that NCCL has left
        return Session(ranks=self.ranks or Ranks())

    def _answer(self, call: Call, session: "Session") -> None:
        os.chdir(call.working_directory)
        self.log.folder, self.log.state = call.folder, call.log
        function, arguments = _unpickled(call.work)
        try:
            value = function(session, self.log, *arguments)
            session.ranks.go_on_together()  # so that the others hear of a cancellation that comes after their work
        except Cancelled as cancelled:
            if session.ranks.is_first:
                session.ranks.hand_on(cancelled)
            session.release()
            self._send(Ended(self.log.state, error=cancelled))
        else:
            self._send(Ended(self.log.state, value))

    def _pulse(self) -> Pulse:
        if self.ranks is None:
            return Pulse(0, self.events, is_busy=self.place.size > 1)
        # The first rank may work alone for hours, as in a download, so only the others count as busy.
        is_busy = self.is_working and not self.ranks.is_first and not self.ranks.is_waiting
        return Pulse(self.ranks.group.collectives, self.events, is_busy)

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while message := self.parent.recv():
                if isinstance(message, Call):
                    self.cancel.clear()
                    self.calls.put(message)
                elif message == "cancel":
                    self.cancel.set()
                else:
                    self._send(self._pulse())
        # The parent is done with this worker, or was killed.
        for folder in (self.call.folder, self.call.cache) if self.call else ():
            discard_partial_files(folder)
        shutil.rmtree(self.place.folder, ignore_errors=True)
        os._exit(0)

    def _report(self, event: Event) -> None:
        if event.event != "heartbeat":
            self.events += 1
            self._send(Reported(event, self.log.state))

    def _send(self, message: Reported | Ended | Pulse) -> None:
        with self.sending, suppress(OSError):  # the listener ends the process
            self.parent.send(message)


def _unpickled(work: bytes) -> tuple[Callable[..., object], tuple[object, ...]]:
    try:
        function, arguments = pickle.loads(work)
    except (ImportError, AttributeError) as error:
        raise RequestError(
            f"With hardware.devices, other processes must be able to import your classes ({error}). "
            "Put them in a module on PYTHONPATH."
        ) from error
    return function, arguments


def _portable(error: BaseException) -> BaseException:
    """Returns an error that the parent can unpickle without the libraries."""
    for kind in H3Error.__subclasses__():  # A narrower class may take other arguments than a message.
        if isinstance(error, kind):
            return kind(str(error))
    if is_out_of_memory(error):
        return MemoryError()
    described = RuntimeError(f"{type(error).__name__}: {error}")
    described.add_note("".join(traceback.format_exception(error)))
    return described


if __name__ == "__main__":
    Worker(Connection(int(sys.argv[1]))).run()
