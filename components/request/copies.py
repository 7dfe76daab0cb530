"""A run keeps copies of the given files, so that it can be replayed when the originals have moved or changed.

A copy holds only the pixels and samples that were used, and none of the original's metadata.
"""

import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from components.system.errors import RequestError
from components.system.files import atomic, read_json, sha256, write_json

FOLDER = "given"
INDEX = "h3run-copies.json"


@dataclass(frozen=True)
class Source:
    """Describes a given file. If that is a run's copy, this describes the original that it stands for."""

    digest: str
    is_whole: bool = True  # False for a copy of only the start
    size: tuple[int, int] | None = None  # the original's width and height, if the copy has others


@dataclass(frozen=True)
class Copy:
    name: str  # its setting and its place in that setting's list, as in `references_2.png`
    original: Path
    source: Source
    write: Callable[[Path], None]


def source_of(path: Path) -> Source:
    """Describes a file, and refuses a run's copy that has changed since it was written."""
    digest, index = sha256(path), path.with_name(INDEX)
    listed = read_json(index).get(path.name) if index.is_file() else None
    if listed is None:
        return Source(digest)
    try:
        if listed["checksum"] != digest:
            raise RequestError(f"{path} has changed since its run wrote it. Remove it, so that the original is used.")
        size = (int(listed["size"][0]), int(listed["size"][1])) if listed["size"] else None
        return Source(str(listed["digest"]), bool(listed["is_whole"]), size)
    except (LookupError, TypeError, ValueError) as error:
        raise RequestError(f"{index} is damaged. Remove its folder, so that the originals are used.") from error


def keep_copies(copies: Sequence[Copy], folder: Path) -> None:
    """Writes the copies into `folder`, with an index that ties each to its original."""
    index = {}
    for copy in copies:
        path, source = folder / copy.name, copy.source
        if path.exists() and path.samefile(copy.original):  # a run that is tried again in its own folder
            source = source_of(path) if path.is_file() else source
        else:
            copy.write(path)
        if path.is_file():
            index[copy.name] = asdict(source) | {"checksum": sha256(path)}
    if index:
        write_json(folder / INDEX, index)


def too_short(path: Path, setting: str) -> RequestError:
    """Returns the refusal for a request that needs more of a file than a run kept of it."""
    return RequestError(
        f"{path} holds only the part that its run used, and the original has moved or changed. "
        f"Give the original as {setting}, or go without: {setting}=null."
    )


def link_or_copy(original: Path, path: Path) -> None:
    """Gives a file that an earlier run wrote a second name, so that a chain of runs stores its footage once."""
    with atomic(path) as partial:
        try:
            os.link(original, partial)
        except OSError:
            shutil.copyfile(original, partial)
