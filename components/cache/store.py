"""The cache folder holds each entry under a key made from its content, and limits the room that they take.

Beside the entries it keeps notes: the digests of large files, and descriptions of converted hub transformers.
"""

import re
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Literal, get_args

from components.cache.entry import CacheUnwritable, Entry, Note, cache_key, read_note, write_note
from components.system.errors import ResourceError
from components.system.files import PARTIAL_SUFFIX, format_bytes, free_bytes, remove, sha256
from components.weights.sources.location import Location

Kind = Literal["weights", "encoders", "adaln", "time_embedders", "prompts", "previews", "steps", "windows"]

ENTRY_LIST = "cache_entries.txt"  # in a run's folder: the entries that are to be removed with the run
REMEMBER_FROM_BYTES = 16 << 20  # a smaller file is hashed anew each time
_ENTRY_NAME = re.compile(rf"\.?([0-9a-f]{{24}})(\.\w+{PARTIAL_SUFFIX})?")
_NOTE_WRITING_SECONDS = 60


@dataclass(frozen=True)
class Cache:
    """The cache is a folder with one subfolder for each kind of entry."""

    folder: Path
    limit_bytes: int | None = field(default=None, repr=False)
    reserved_bytes: int = field(default=0, repr=False)  # of its disk, for the outputs that are still to come

    def entry(self, kind: Kind, key: str) -> Entry:
        return Entry(self.folder / kind / key)

    def entries(self) -> list[Entry]:
        """Returns all entries, including unfinished ones, since those take space too."""
        partials: dict[tuple[str, str], list[Path]] = {}
        for kind in get_args(Kind):
            with suppress(OSError):  # no entry of this kind was made yet
                for path in (self.folder / kind).iterdir():
                    # Only names that we made: `cache_dir` may be a folder that holds other things.
                    if found := _ENTRY_NAME.fullmatch(path.name):
                        copies = partials.setdefault((kind, found[1]), [])
                        if path.name.startswith("."):
                            copies.append(path)
        return [Entry(self.folder / kind / key, tuple(copies)) for (kind, key), copies in sorted(partials.items())]

    def publish(self, entry: Entry, expected_bytes: int, build: Callable[[Path], Note]) -> None:
        """Makes room for an entry and builds it. See `Entry.publish`."""
        entry.publish(lambda: self.make_room(expected_bytes), build)

    def make_room(self, needed: int) -> None:
        """Makes room for `needed` bytes, or raises CacheUnwritable. The least recently used entries go first."""
        if self.limit_bytes is not None:
            self._evict_down_to(self.limit_bytes - needed, needed)
        free = free_bytes(self.folder)
        if needed + self.reserved_bytes > free:
            outputs = f", the outputs {format_bytes(self.reserved_bytes)}," if self.reserved_bytes else ""
            raise CacheUnwritable(
                f"The cache needs {format_bytes(needed)}{outputs} and {self.folder} has {format_bytes(free)} free. "
                "Free some space, or set cache_dir or cache_limit_gib."
            )

    def _evict_down_to(self, allowed: int, needed: int) -> None:
        sizes = {entry: entry.size() for entry in self.entries()}
        excess = sum(sizes.values()) - allowed
        if excess <= 0:
            return
        oldest_first = sorted(sizes, key=Entry.last_used)

        def evictable() -> Iterable[Entry]:
            return (entry for entry in oldest_first if not entry.is_pinned())

        # It is tried only if enough can go, since entries would otherwise be lost for nothing.
        if any(freed >= excess for freed in accumulate(sizes[entry] for entry in evictable())):
            for entry in evictable():
                if entry.delete():
                    excess -= sizes[entry]
                if excess <= 0:
                    return
        raise CacheUnwritable(
            f"Another {format_bytes(needed)} would take the cache past cache_limit_gib, and too little of "
            "it can go. Raise the limit, or remove entries with pipeline=cache."
        )

    def clear_leftovers(self) -> None:
        """Removes the unfinished files that killed runs left."""
        partials = [*self.folder.glob(f"*/.*{PARTIAL_SUFFIX}"), *self.folder.glob(f"*/*/.*{PARTIAL_SUFFIX}")]
        if not partials:
            return
        for entry in self.entries():
            entry.clear_leftovers()
        for note in (path for path in partials if path.parent.name in ("digests", "sources")):
            with suppress(OSError):
                if time.time() - note.stat().st_mtime > _NOTE_WRITING_SECONDS:
                    remove(note)

    def holds(self, kind: Kind, description: str) -> bool:
        """Returns whether an entry has this description. A plan asks this way, as a key needs the weights hashed."""
        return any(Entry(folder).description() == description for folder in self.folder.glob(f"{kind}/[!.]*"))

    def forget_notes(self) -> None:
        """Removes the remembered digests of files and the descriptions of converted hub models."""
        for note in (*self.folder.glob("digests/*.json"), *self.folder.glob("sources/*.json")):
            if _ENTRY_NAME.fullmatch(note.stem):
                remove(note)

    def was_converted(self, location: Location) -> bool:
        """Returns whether this hub transformer was converted before."""
        return location.commit is not None and self.source_note(location).is_file()

    def source_note(self, location: Location) -> Path:
        """Returns the path of the note that describes a converted hub transformer."""
        return self.folder / "sources" / f"{cache_key(source=hub_identity(location))}.json"


def hub_identity(location: Location) -> str:
    """Returns a name that stands for a hub file's content, since a commit never changes."""
    return f"{location}@{location.commit}"


def digests(files: Iterable[Location], cache: Cache) -> list[str]:
    """Returns a text for each file that stands for its content. Only local files have to be hashed."""

    def digest(file: Location) -> str:
        return hub_identity(file) if file.repository else file_digest(file.path, cache)

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(digest, files))


def file_digest(path: Path, cache: Cache) -> str:
    """Returns a file's SHA-256. A large file's is remembered in the cache."""
    stat = path.stat()
    if stat.st_size < REMEMBER_FROM_BYTES:
        return sha256(path)
    # The change time catches a replacement that kept the size and the modification time.
    state = cache_key(path=str(path.resolve()), size=stat.st_size, modified=stat.st_mtime_ns, changed=stat.st_ctime_ns)
    return _remembered(path, cache.folder / "digests" / f"{state}.json")


@lru_cache(maxsize=256)
def _remembered(path: Path, note: Path) -> str:
    if digest := (read_note(note) or {}).get("sha256"):
        return str(digest)
    digest = sha256(path)
    with suppress(ResourceError):  # a read-only cache is reported where it costs more than a hash
        write_note(note, {"sha256": digest})
    return digest


def changed_since(contents: Mapping[str, str], cache: Cache) -> list[str]:
    """Returns the files that still exist and no longer have the digests that a run recorded."""
    return [
        name for name, digest in contents.items() if Path(name).is_file() and file_digest(Path(name), cache) != digest
    ]


def list_entries(run_folder: Path, *entries: Entry) -> None:
    """Adds entries to the run's list, if it keeps one. Call it before they are written."""
    path = run_folder / ENTRY_LIST
    if path.is_file():
        with suppress(OSError), path.open("a") as file:  # a full disk is reported by the run's own files
            file.writelines(f"{entry.folder.parent.name}/{entry.folder.name}\n" for entry in entries)


def remove_listed_entries(run_folder: Path, cache: Cache) -> None:
    """Removes the entries on the run's list. Another run that shared one makes it again."""
    with suppress(OSError):
        listed = (run_folder / ENTRY_LIST).read_text(errors="replace")
        for name in {*re.findall(r"(?m)^(?:prompts|windows|steps)/[0-9a-f]{24}$", listed)}:
            if (cache.folder / name).exists():
                with suppress(CacheUnwritable):
                    Entry(cache.folder / name).delete()
