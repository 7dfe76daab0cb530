"""The cache folder: converted weights, AdaLN rows and prompt encodings, each under a key made from its content."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, get_args

from filelock import FileLock

from components.errors import H3Error, ResourceError
from components.files import PARTIAL_SUFFIX, atomic, format_bytes, free_bytes, read_json, remove, write_json
from components.h3.config import TransformerConfig
from components.weights.sources.location import Location
from components.weights.sources.transformer_source import TransformerSource

FORMAT_VERSION = 1
MERGE_VERSION = 2  # in the first, a quantization distorted the strength of a small update
MANIFEST = "manifest.json"

_ENTRY_NAME = re.compile(rf"\.?([0-9a-f]{{24}})(\.\w+{PARTIAL_SUFFIX})?")

Kind = Literal["weights", "adaln", "prompts"]


class CacheUnwritable(ResourceError):
    pass


def cache_key(**content: object) -> str:
    text = json.dumps({"format": FORMAT_VERSION, **content}, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


@dataclass(frozen=True)
class Entry:
    """A folder that appears whole or not at all. Its manifest lists its files' sizes."""

    folder: Path

    def manifest(self) -> dict[str, Any] | None:
        """None if the entry is absent or damaged."""
        try:
            manifest = read_json(self.folder / MANIFEST)
            whole = all((self.folder / name).stat().st_size == size for name, size in manifest["files"].items())
        except (H3Error, OSError, KeyError, AttributeError):
            return None
        return manifest if whole and manifest.get("format") == FORMAT_VERSION else None

    def description(self) -> str:
        text = str((self.manifest() or {}).get("description", "unfinished or damaged"))
        return f"outdated: {text}" if self.is_outdated() else text

    def is_outdated(self) -> bool:
        """Whether it holds an adapter that an earlier version merged and quantized. No run reads it any more."""
        manifest = self.manifest() or {}
        quantized = not str(manifest.get("description")).endswith((", none on torch", ", none on mlx"))
        return bool(manifest.get("adapters")) and quantized and manifest.get("merge") != MERGE_VERSION

    def publish(self, expected_bytes: int, build: Callable[[Path], dict[str, Any]]) -> None:
        """Unless another process just did. `build` fills a folder, and returns what to add to the manifest."""
        with self.locked():
            if self.manifest() is not None:
                return
            self._clear()
            if expected_bytes > (free := free_bytes(self.folder)):
                raise CacheUnwritable(
                    f"The cache needs {format_bytes(expected_bytes)} and {self.folder.parent} has "
                    f"{format_bytes(free)} free. Free some space or set cache_dir."
                )
            with atomic(self.folder, CacheUnwritable) as partial:
                partial.mkdir()
                facts = build(partial)
                files = {file.name: file.stat().st_size for file in partial.iterdir()}
                write_json(partial / MANIFEST, {"format": FORMAT_VERSION, **facts, "files": files})

    def size(self) -> int:
        folders = (self.folder, *self.folder.parent.glob(f".{self.folder.name}.*"))
        return sum(file.stat().st_size for folder in folders for file in folder.glob("*"))

    def delete(self) -> None:
        with self.locked():
            self._clear()

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = FileLock(self.folder.parent / ".locks" / self.folder.name)
        try:
            lock.acquire()
        except OSError as error:
            raise CacheUnwritable(f"Cannot write to {self.folder.parent}: {error.strerror}. Set cache_dir.") from error
        try:
            yield
        finally:
            lock.release()

    def _clear(self) -> None:
        """Also what a killed writer left. The manifest goes first, so that no reader trusts the rest."""
        for path in (self.folder / MANIFEST, self.folder, *self.folder.parent.glob(f".{self.folder.name}.*")):
            remove(path)


@dataclass(frozen=True)
class Cache:
    folder: Path

    def entry(self, kind: Kind, key: str) -> Entry:
        return Entry(self.folder / kind / key)

    def entries(self) -> list[Entry]:
        """Unfinished ones too, since they take space."""
        paths = [path for kind in get_args(Kind) for path in (self.folder / kind).glob("*")]
        # Only names that we made: `cache_dir` may be a folder that holds other things.
        folders = {path.with_name(found[1]) for path in paths if (found := _ENTRY_NAME.fullmatch(path.name))}
        return [Entry(folder) for folder in sorted(folders)]

    def holds(self, description: str) -> bool:
        """For a plan, which has no time to work out a key from the content of 60 GB."""
        return any(Entry(folder).description() == description for folder in self.folder.glob("weights/[!.]*"))

    def forget_notes(self) -> None:
        """What is remembered of files' digests and of converted hub models."""
        for note in (*self.folder.glob("digests/*.json"), *self.folder.glob("sources/*.json")):
            if _ENTRY_NAME.fullmatch(note.stem):
                remove(note)

    def was_converted(self, location: Location) -> bool:
        return location.commit is not None and self._source_note(location).is_file()

    def remember_source(self, source: TransformerSource) -> None:
        """Note what a converted hub transformer is, so that its files can be deleted."""
        inside = {
            str(file.path.relative_to(_folder_of(source.location).path)): size for file, size in source.files.items()
        }
        note = {
            "format": FORMAT_VERSION,
            "files": inside,
            "config": asdict(source.config),
            "qkv_order": source.qkv_order,
        }
        with suppress(ResourceError):  # the entry that this serves is already in a read-only cache
            write_json(self._source_note(source.location), note)

    def remembered_source(self, location: Location, open_source: Callable[[], TransformerSource]) -> TransformerSource:
        try:
            note = read_json(self._source_note(location))
            files = {_folder_of(location) / name: size for name, size in note["files"].items()}
            config, qkv_order = TransformerConfig(**note["config"]), note["qkv_order"]
        except (H3Error, KeyError, TypeError, AttributeError):
            return open_source()
        if all(file.is_downloaded() for file in files):
            return open_source()
        return TransformerSource(location, files, config, qkv_order, cache(lambda: open_source().checkpoint()))

    def _source_note(self, location: Location) -> Path:
        return self.folder / "sources" / f"{cache_key(source=hub_identity(location))}.json"


def hub_identity(location: Location) -> str:
    """A hub commit never changes, so its name stands for the content."""
    return f"{location}@{location.commit}"


def _folder_of(location: Location) -> Location:
    return location.parent if location.is_file() else location
