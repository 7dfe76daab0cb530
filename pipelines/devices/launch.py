"""This module starts one process for each device.

Not through multiprocessing, which would run the caller's script again in each, nor torchrun, which listens on every
interface and whose workers outlive it.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from pipelines.devices.messages import Place

LEAVING_SECONDS = 1.0


@dataclass(frozen=True)
class Process:
    name: str
    popen: subprocess.Popen[bytes]
    connection: Connection


def launch(gpus: Sequence[int], on_cuda: bool, sharing: int, folder: Path) -> list[Process]:
    """Starts a worker for each device. `sharing` is how many such processes the machine has in all."""
    pipes_from_first = [Pipe() for _ in gpus[1:]]
    processes = []
    for rank, gpu in enumerate(gpus):
        ours, theirs = Pipe()
        ends = [pipes_from_first[rank - 1][1]] if rank else [first_end for first_end, _ in pipes_from_first]
        descriptors = tuple(end.fileno() for end in ends)
        with theirs:
            popen = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.worker", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=(theirs.fileno(), *descriptors),
                env=environment(gpus, on_cuda, sharing),
                start_new_session=True,  # so that Ctrl-C reaches only the parent
            )
        ours.send(Place(rank, len(gpus), on_cuda, folder, descriptors))
        processes.append(Process(_name(rank, gpu, len(gpus), on_cuda), popen, ours))
    for pipe in pipes_from_first:
        for end in pipe:
            end.close()
    return processes


def environment(gpus: Sequence[int], on_cuda: bool, sharing: int) -> dict[str, str]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    cores = len(psutil.Process().cpu_affinity()) if sys.platform == "linux" else os.cpu_count() or 1
    required = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    required["PYTHONPATH"] = os.pathsep.join(str(Path(folder).absolute()) for folder in sys.path)
    if on_cuda:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        required["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[gpu] if visible else str(gpu) for gpu in gpus)
    # NVLS speeds up only reductions, which we do not use, and where it cannot start, NCCL fails or hangs.
    defaults = {"OMP_NUM_THREADS": str(max(1, cores // sharing)), "NCCL_NVLS_ENABLE": "0"}
    return {**defaults, **os.environ, **required}


def _name(rank: int, gpu: int, size: int, on_cuda: bool) -> str:
    if size == 1:
        return f"The worker on {'GPU' if on_cuda else 'device'} {gpu}"
    return f"Rank {rank} (GPU {gpu})" if on_cuda else f"Rank {rank}"


def stop(processes: Sequence[Process], folder: Path) -> None:
    """Closes the connections, so that each worker removes its partial files and leaves. Kills those that do not."""
    for process in processes:
        process.connection.close()
    with suppress(subprocess.TimeoutExpired):
        for process in processes:
            process.popen.wait(LEAVING_SECONDS)
    for process in processes:
        process.popen.kill()
    for process in processes:
        process.popen.wait()
    shutil.rmtree(folder, ignore_errors=True)
