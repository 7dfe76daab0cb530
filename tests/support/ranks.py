"""Finding the processes that a session started."""

from contextlib import suppress

import psutil


def ranks(parent=None):
    """The living ones, in the order of their start."""
    found = []
    for child in psutil.Process(parent).children():
        with suppress(psutil.Error):
            found += [child] * ("pipelines.ranks.rank" in child.cmdline())
    return sorted(found, key=lambda process: (process.create_time(), process.pid))
