"""This module describes the machine in words: its system, its packages and its disks."""

import os
import platform
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

from components.system.errors import ResourceError
from components.system.files import format_bytes, free_bytes, nearest_existing
from components.system.memory import host_memory_free, host_memory_limit

DiskNeeds = Mapping[str, tuple[Path, int]]  # for each purpose, its folder and its bytes
_FOLDER_SETTINGS = {"download": "HF_HOME", "cache": "cache_dir", "encoder's cache": "cache_dir", "output": "output_dir"}

_PACKAGES = ("h3run", "torch", "triton", "diffusers", "transformers", "mlx", "mlx-vlm", "av", "hydra-core")


@dataclass(frozen=True)
class Disk:
    """Holds what a job adds to one disk, and the room that the disk has."""

    needs: Mapping[str, int]  # bytes for each purpose
    free: int

    @property
    def missing(self) -> int:
        """Returns how many more bytes the job needs than the disk has."""
        return max(0, sum(self.needs.values()) - self.free)

    def __str__(self) -> str:
        text = " + ".join(f"{purpose} {format_bytes(size)}" for purpose, size in self.needs.items())
        if len(self.needs) > 1:
            text += f" = {format_bytes(sum(self.needs.values()))}"
        return f"{text}; {format_bytes(self.free)} free"

    def remedy(self) -> str:
        """Says how to make room, naming the settings that move the largest needs until the rest fits."""
        settings, moved = [], 0
        for purpose in sorted(self.needs, key=self.needs.__getitem__, reverse=True):
            if moved < self.missing:
                settings.append(_FOLDER_SETTINGS[purpose])
                moved += self.needs[purpose]
        return f"Free {format_bytes(self.missing)}, or point {' and '.join(dict.fromkeys(settings))} at a larger disk."


def system() -> str:
    """Describes the operating system, the processors and the memory in one line."""
    memory = f"{format_bytes(host_memory_limit())} of memory, {format_bytes(host_memory_free())} of it free"
    return f"{platform.platform()}; {os.cpu_count()} processors; {memory}"


def packages() -> str:
    """Lists the versions of the main packages in one line."""
    return ", ".join(f"{name} {version}" for name, version in versions().items())


def disks(needs: DiskNeeds) -> list[Disk]:
    """Groups the needs by the disk that their folders are on."""
    purposes_by_disk: dict[int, list[str]] = {}
    for purpose, (folder, _) in needs.items():
        purposes_by_disk.setdefault(nearest_existing(folder).stat().st_dev, []).append(purpose)
    found = []
    for purposes in purposes_by_disk.values():
        folder, _ = needs[purposes[0]]
        found.append(Disk({purpose: needs[purpose][1] for purpose in purposes}, free_bytes(folder)))
    return found


def require_disks(needs: DiskNeeds) -> str:
    """Describes the disks, or raises if one of them has too little room."""
    found = disks(needs)
    shortages = [f"{disk}. {disk.remedy()}" for disk in found if disk.missing]
    if shortages:
        raise ResourceError(f"There is too little space: {' '.join(shortages)}")
    return ". ".join(map(str, found))


def anonymous(text: str) -> str:
    """Hides the home folder, which a bug report should not name."""
    return text.replace(f"{Path.home()}/", "~/")


@cache
def versions() -> dict[str, str]:
    """Returns the version of Python, and of each of `_PACKAGES` that is installed."""
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found
