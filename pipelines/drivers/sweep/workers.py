"""`hardware.split=jobs` keeps a warm session on each device, which takes the next task when it is free."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from queue import SimpleQueue

from pipelines.session import Session, SharedMachine

Task = Callable[[Session, threading.Event], None]


def share_out(tasks: Sequence[Task], gpus: Sequence[int], after_each: Callable[[], None]) -> None:
    """Runs all the tasks. The threads only plan and wait: each session's stages run in a process of its own."""
    sessions = [Session(shared=SharedMachine(gpu, min(len(gpus), len(tasks)))) for gpu in gpus[: len(tasks)]]
    free, cancel = SimpleQueue[Session](), threading.Event()
    for session in sessions:
        free.put(session)

    def do(task: Task) -> None:
        session = free.get()
        try:
            task(session, cancel)
        finally:
            free.put(session)

    pool = ThreadPoolExecutor(len(sessions), "worker")
    try:
        for finished in as_completed([pool.submit(do, task) for task in tasks]):
            finished.result()
            after_each()
    finally:
        cancel.set()
        pool.shutdown(cancel_futures=True)
        for session in sessions:
            session.unload()
