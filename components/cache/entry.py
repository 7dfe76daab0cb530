"""An entry of the cache is a folder that appears whole or not at all, and that is not removed while it is in use.

Its JSON files and its tensors have checksums. Plans import this module, so it imports torch only to handle tensors.
"""

import fcntl
import hashlib
import json
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from components.backends.protocol import Weights
from components.cache import migrations
from components.system.errors import DamagedError, H3Error, ResourceError
from components.system.files import atomic, read_json, remove, write_json
from components.weights.formats.header import StoredTensor
from components.weights.formats.parsing import read_header

FORMAT_VERSION = 1
MERGE_VERSION = 2  # of the way in which adapters are merged into quantized weights
_MANIFEST = "manifest.json"

Note = dict[str, Any]  # the content of one of the cache's small JSON files, such as a manifest


class CacheUnwritable(ResourceError):
    """The cache is full or read-only. Most callers warn and go on without it."""


def cache_key(**content: object) -> str:
    """Returns a short hash of the arguments, which must be JSON values."""
    text = json.dumps({"format": FORMAT_VERSION, **content}, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


@dataclass(frozen=True)
class Entry:
    """An entry is a folder of tensor files, with a manifest that lists them."""

    folder: Path
    # Its unfinished copies, if a listing has found them. To look for them means reading the folder of all entries.
    listed_partials: tuple[Path, ...] | None = field(default=None, compare=False, repr=False)

    def manifest(self) -> Note | None:
        """Returns the manifest, or None if the entry is absent or its files do not have the listed sizes."""
        manifest = read_note(self.folder / _MANIFEST) or {}
        with suppress(OSError, KeyError, AttributeError):
            whole = all((self.folder / name).stat().st_size == size for name, size in manifest["files"].items())
            return manifest if whole and manifest.get("format") == FORMAT_VERSION else None
        return None

    def description(self) -> str:
        text = str((self.manifest() or {}).get("description", "unfinished or damaged"))
        return f"outdated: {text}" if self.is_outdated() else text

    def is_outdated(self) -> bool:
        """Returns whether an earlier release made the entry in a way that no run accepts any more."""
        return migrations.holds_outdated_merge(self.manifest() or {}, MERGE_VERSION)

    def is_whole(self, check: Callable[[Path], object]) -> bool:
        """Returns whether the entry has a manifest and `check` accepts each of its tensor files."""
        with suppress(H3Error):
            for file in self.folder.glob("*.safetensors"):
                check(file)
            return self.manifest() is not None
        return False

    def is_pinned(self) -> bool:
        """Returns whether eviction must spare the entry, because the user asked for it or it cannot be made again."""
        manifest = self.manifest()
        if manifest is None or self.is_outdated():
            return False
        if migrations.may_have_lost_its_sources(manifest, kind=self.folder.parent.name):
            return True
        if manifest.get("sources") is None:
            return False
        return self._mark("kept").exists() or not all(map(os.path.exists, manifest["sources"]))

    def keep(self) -> None:
        """Pins the entry, so that it is never evicted."""
        with suppress(OSError):  # nothing is evicted from a cache that cannot be written
            self._mark("kept").touch()

    def use(self, user: object = None) -> None:
        """Records the time of this use. For as long as the object `user` lives, no process removes the entry."""
        with suppress(OSError), ExitStack() as stack:  # a read-only cache, or a file system without locks
            self._mark("used").parent.mkdir(parents=True, exist_ok=True)
            mark = stack.enter_context(self._mark("used").open("ab"))
            os.utime(mark.fileno())
            if user is not None:
                fcntl.flock(mark, fcntl.LOCK_SH)
                weakref.finalize(user, stack.pop_all().close)

    def note_size(self, file: Path) -> None:
        """Updates the manifest after one of the entry's files was made again."""
        if manifest := read_note(self.folder / _MANIFEST):
            manifest["files"][file.name] = file.stat().st_size
            write_note(self.folder / _MANIFEST, _without_checksum(manifest))

    def last_used(self) -> float:
        latest = 0.0
        for path in (self._mark("used"), self.folder):
            with suppress(OSError):
                latest = max(latest, path.stat().st_mtime)
        return latest

    def publish(self, make_room: Callable[[], None], build: Callable[[Path], Note]) -> None:
        """Builds the entry, unless another process just did.

        `build` fills a folder, and returns what to add to the manifest.
        """
        with self.locked():
            if self.manifest() is not None:
                return
            self._clear()
            make_room()
            with atomic(self.folder, CacheUnwritable) as partial:
                partial.mkdir()
                facts = build(partial)
                files = {file.name: file.stat().st_size for file in partial.iterdir()}
                write_note(partial / _MANIFEST, {"format": FORMAT_VERSION, **facts, "files": files})

    def size(self) -> int:
        """Returns the bytes that the entry and its unfinished copies take."""
        total = 0
        for folder in (self.folder, *self._partial_folders()):
            with suppress(OSError), os.scandir(folder) as files:  # another run may be writing or removing it
                for file in files:
                    total += file.stat().st_size
        return total

    def delete(self) -> bool:
        """Deletes the entry. Returns False, and leaves it, if a run is using or writing it."""
        with suppress(Timeout, BlockingIOError), self.locked(timeout=0), self._mark("used").open("ab") as mark:
            fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._clear()
            remove(self._mark("kept"))
            return True
        return False

    def mark_damaged(self) -> None:
        """Marks the entry as damaged by removing its manifest. The next writer clears the rest."""
        remove(self.folder / _MANIFEST)

    def clear_leftovers(self) -> None:
        """Removes the unfinished files that a killed writer left."""
        if leftovers := [*self._partial_folders(), *self.folder.glob(".*.partial")]:
            with suppress(Timeout, CacheUnwritable), self.locked(timeout=0):
                for path in leftovers:
                    remove(path)

    @contextmanager
    def locked(self, timeout: float = -1) -> Iterator[None]:
        """Holds the entry's lock for writers."""
        lock = FileLock(self.folder.parent / ".locks" / self.folder.name)
        try:
            lock.acquire(timeout)
        except Timeout:
            raise
        except OSError as error:
            raise CacheUnwritable(f"Cannot write to {self.folder.parent}: {error.strerror}. Set cache_dir.") from error
        try:
            yield
        finally:
            lock.release()

    def _mark(self, name: str) -> Path:
        """Returns the path of an empty file that records a fact about the entry, such as its last use."""
        return self.folder.parent / ".locks" / f"{self.folder.name}.{name}"

    def _partial_folders(self) -> list[Path]:
        if self.listed_partials is not None:
            return list(self.listed_partials)
        return list(self.folder.parent.glob(f".{self.folder.name}.*"))

    def _clear(self) -> None:
        """Removes the entry and its unfinished copies."""
        # The manifest goes first, so that no reader trusts the rest.
        for path in (self.folder / _MANIFEST, self.folder, *self._partial_folders()):
            remove(path)


def write_note(path: Path, note: Note) -> None:
    """Writes a note together with its checksum."""
    try:
        write_json(path, note | {"checksum": cache_key(note=note)})
    except ResourceError as error:
        raise CacheUnwritable(str(error)) from error


def read_note(path: Path) -> Note | None:
    """Returns a note's content, or None if the file is absent or damaged."""
    try:
        note = read_json(path)
    except H3Error:
        return None
    if migrations.note_predates_checksums(note) or note["checksum"] == cache_key(note=_without_checksum(note)):
        return note
    return None


def _without_checksum(note: Note) -> Note:
    return {key: value for key, value in note.items() if key != "checksum"}


def save_with_checksums(path: Path, tensors: Weights) -> None:
    """Saves tensors, with the checksum of each in the file's header."""
    from components.weights.formats.tensor_io import bytes_of, checksum_of, save_tensors

    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    checksums = {name: checksum_of(name, tensor, [bytes_of(tensor)]) for name, tensor in contiguous.items()}
    save_tensors(path, contiguous, checksums)


def checksummed_tensors(path: Path) -> dict[str, StoredTensor]:
    """Returns where a file's tensors are stored. Each is verified when it is read."""
    from components.weights.formats.tensor_io import ChecksummedTensor

    try:
        header = read_header(path)
    except H3Error as error:
        raise DamagedError(f"{path} is damaged") from error
    if migrations.tensors_predate_checksums(header):
        return header.tensors
    if header.metadata.keys() != header.tensors.keys():
        raise DamagedError(f"{path} is damaged")
    return {
        name: ChecksummedTensor(stored.file, stored.dtype, stored.shape, stored.offset, name, header.metadata[name])
        for name, stored in header.tensors.items()
    }


def load_verified(path: Path, pinned: bool = False) -> Weights:
    """Reads all of a file's tensors. Raises DamagedError if one is missing or does not match its checksum."""
    from components.weights.formats.tensor_io import read_tensors

    tensors = checksummed_tensors(path)
    try:
        return read_tensors(tensors, pinned)
    except DamagedError:
        raise
    except ResourceError as error:  # another run removed or replaced the file after its header was read
        raise DamagedError(f"{path} cannot be read") from error
