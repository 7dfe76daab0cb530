"""This machine in words: its system, packages and disks."""

import os
import platform
from collections.abc import Mapping
from pathlib import Path

from components.errors import ResourceError
from components.files import format_bytes, free_bytes, nearest_existing
from components.tracking.memory import host_memory_free, host_memory_limit
from components.tracking.versions import versions

DiskNeeds = Mapping[str, tuple[Path, int]]  # for each purpose, its folder and its bytes


def system() -> str:
    memory = f"{format_bytes(host_memory_limit())} of memory, {format_bytes(host_memory_free())} of it free"
    return f"{platform.platform()}; {os.cpu_count()} processors; {memory}"


def packages() -> str:
    return ", ".join(f"{name} {version}" for name, version in versions().items())


def disks(needs: DiskNeeds) -> list[tuple[str, bool]]:
    """For each disk: what it must take, and whether that fits."""
    disk_of = {purpose: nearest_existing(folder).stat().st_dev for purpose, (folder, _) in needs.items()}
    lines = []
    for disk in dict.fromkeys(disk_of.values()):
        own = {purpose: needs[purpose] for purpose in needs if disk_of[purpose] == disk}
        free, total = free_bytes(next(iter(own.values()))[0]), sum(size for _, size in own.values())
        shares = " + ".join(f"{purpose} {format_bytes(size)}" for purpose, (_, size) in own.items())
        lines.append(
            (f"{shares}{f' = {format_bytes(total)}' * (len(own) > 1)}; {format_bytes(free)} free", total <= free)
        )
    return lines


def require_disks(needs: DiskNeeds) -> str:
    lines = disks(needs)
    text = ". ".join(line for line, _ in lines)
    if not all(fits for _, fits in lines):
        raise ResourceError(f"There is too little space: {text}. Free some, or move HF_HOME, cache_dir or output_dir.")
    return text


def anonymous(text: str) -> str:
    """For a bug report, which should not name its writer's home folder."""
    return text.replace(f"{Path.home()}/", "~/")
