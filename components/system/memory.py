"""This module looks after host memory: how much there is, how much some work used, and what can be given back."""

import ctypes
import gc
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Self

import psutil

_PROC = Path("/proc/self")
_CGROUPS = Path("/sys/fs/cgroup")
_SAMPLE_SECONDS = 0.005


class HostPeak:
    """Measures the process's peak resident memory within a `with` block, and leaves it in `bytes`.

    Blocks do not nest, since the kernel keeps one high-water mark a process.
    """

    def __init__(self) -> None:
        self.bytes = 0
        self._finished = threading.Event()
        self._sampler: threading.Thread | None = None

    def __enter__(self) -> Self:
        if not _reset_high_water_mark():
            self._sample()
            self._sampler = threading.Thread(target=self._keep_sampling, name="host-peak", daemon=True)
            self._sampler.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._sampler:
            self._finished.set()
            self._sampler.join()
            self._sample()
        else:
            self.bytes = _high_water_mark()

    def _keep_sampling(self) -> None:
        while not self._finished.wait(_SAMPLE_SECONDS):
            self._sample()

    def _sample(self) -> None:
        self.bytes = max(self.bytes, psutil.Process().memory_info().rss)


def host_memory_limit() -> int:
    """Returns the physical memory, or less where a container or a Slurm job is limited to less."""
    texts = [_read_if_present(file).strip() for file in _cgroup_limit_files()]
    limits = [int(text) for text in texts if text.isdigit()]  # A group without a limit says "max".
    return min([int(psutil.virtual_memory().total), *limits])


def host_memory_free(with_children: bool = False) -> int:
    """Returns the memory that this process has, plus what it could take without pushing other programs out."""
    resident = psutil.Process().memory_info().rss
    if with_children:
        for child in psutil.Process().children():
            with suppress(psutil.Error):  # The child has just ended.
                resident += child.memory_info().rss
    return min(host_memory_limit(), int(psutil.virtual_memory().available + resident))


def host_memory_spare() -> int:
    """Returns the memory that this process could still take, which is what the page cache may use."""
    return host_memory_free() - psutil.Process().memory_info().rss


def trim_host_memory() -> None:
    """Hands freed memory back to the system, so that it does not count towards the next job's peak."""
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    """Makes glibc give back freed blocks, which it otherwise keeps once its heap has holes that fit them."""
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if malloc_trim is not None:
        malloc_trim(ctypes.c_size_t(0))


def _high_water_mark() -> int:
    """Returns the kernel's record of the peak resident memory, or zero where it keeps none."""
    mark = re.search(r"VmHWM:\s*(\d+) kB", _read_if_present(_PROC / "status"))
    return int(mark[1]) * 1024 if mark else 0


def _reset_high_water_mark() -> bool:
    """Resets the kernel's record of the peak, and says whether that record can be used."""
    try:
        (_PROC / "clear_refs").write_text("5")
    except OSError:
        return False
    return _high_water_mark() > 0


def _cgroup_limit_files() -> list[Path]:
    """Lists the limit files of the process's control group and of each one above it, as any may apply."""
    files: list[Path] = []
    for membership in _read_if_present(_PROC / "cgroup").splitlines():
        _, controllers, name = membership.split(":", 2)
        group = PurePosixPath(name.lstrip("/"))
        if not controllers:
            files += [_CGROUPS / level / "memory.max" for level in (group, *group.parents)]
        elif "memory" in controllers.split(","):
            files += [_CGROUPS / "memory" / level / "memory.limit_in_bytes" for level in (group, *group.parents)]
    return files


def _read_if_present(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses Python's garbage collector during a large import, of which it would take a fifth of the time."""
    was_enabled, modules_before = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        # Freezing and thawing moves all objects to the oldest generation, without walking them once for each younger
        # one. It is left out if the program has frozen objects of its own, which must stay so.
        if len(sys.modules) > modules_before and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
