"""This module finds files on the Hugging Face hub, and their copies in the hub's cache, which other tools share.

Looking into the cache needs neither the network nor the hub's client, which is slow to import. So `hub_client` is
imported only by the methods that have a question for the hub.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath

from components.system.errors import ResourceError
from components.system.files import write_text
from components.weights.formats.header import MAX_HEADER_BYTES, Header
from components.weights.formats.parsing import read_header
from components.weights.sources.catalog import is_released, released_model
from components.weights.sources.hub_answers import COMMIT_PATTERN, HubUnreachable, RemoteFile, blob_of, has_checksum
from components.weights.sources.location import Location, take_for_absent
from components.weights.sources.recipes import SIDECAR

_WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".bin", ".pt", ".ckpt")
# Weights load without these files, but may then mean something else.
_DECISIVE_CONFIGS = ("config.json", "adapter_config.json", "scheduler_config.json", SIDECAR, "pdd_config.json")


@dataclass(frozen=True)
class HubRepository:
    """This is one revision of a repository, with the repository's folder in the hub's cache."""

    id: str
    revision: str
    folder: Path
    # The hub's answers are remembered, so that a job asks about each file once and waits out an outage once.
    remote_files: dict[PurePosixPath, RemoteFile | None] = field(default_factory=dict, compare=False)
    outages: list[HubUnreachable] = field(default_factory=list, compare=False)

    def known_commit(self) -> str | None:
        """Returns the revision's commit, if that is known without asking the hub."""
        if COMMIT_PATTERN.fullmatch(self.revision):
            return self.revision
        for reference in (self._pin_file, self.folder / "refs" / self.revision):
            if reference.is_file():
                commit = reference.read_text(errors="replace").strip()
                if COMMIT_PATTERN.fullmatch(commit):
                    return commit
        return None

    @cached_property
    def commit(self) -> str:
        """Returns the revision's commit, asking the hub if need be, and pins the revision to it."""
        commit = self.known_commit()
        if commit is None:
            from components.weights.sources import hub_client

            commit = hub_client.resolve_commit(self)
        # A commit that the user typed may not exist, so it is pinned only once it has a snapshot.
        if commit != self.revision or (self.folder / "snapshots" / commit).is_dir():
            self.pin(commit)
        return commit

    @property
    def snapshot(self) -> Path:
        return self.folder / "snapshots" / self.commit

    def pin(self, commit: str) -> None:
        """Keeps the revision at this commit, so that a new upload never starts a large download unasked.

        The client has no call for this. Its own reference moves with any other tool's download, and it makes none
        for a commit, whose files `hf cache prune` would then delete. So we add a reference of our own.
        """
        with suppress(OSError, ResourceError):  # nothing can move or prune a read-only cache
            # The client takes a reference without a snapshot for damage.
            (self.folder / "snapshots" / commit).mkdir(parents=True, exist_ok=True)
            if not self._pin_file.is_file() or self._pin_file.read_bytes() != commit.encode():
                write_text(self._pin_file, commit)

    @cached_property
    def cached_listing(self) -> frozenset[str] | None:
        """Returns the names of all the commit's files, if the client saved them during another tool's download."""
        from components.weights.sources import hub_client

        return hub_client.cached_listing(self)

    @property
    def _pin_file(self) -> Path:
        return self.folder / "refs" / f"h3run-{self.revision.replace('/', '-')}"


@dataclass(frozen=True)
class HubPath:
    """This is a `Location` on the hub: a file or a folder inside one revision of a repository."""

    source: HubRepository
    inside: PurePosixPath

    def __str__(self) -> str:
        return str(self.source.id / self.inside)

    @property
    def name(self) -> str:
        return self.inside.name

    @property
    def parent(self) -> "HubPath":
        return HubPath(self.source, self.inside.parent)

    @property
    def path(self) -> Path:
        return self.source.snapshot / self.inside

    @property
    def repository(self) -> str:
        return self.source.id

    @property
    def commit(self) -> str | None:
        return self.source.known_commit()

    def __truediv__(self, name: str) -> "HubPath":
        return HubPath(self.source, self.inside / name)

    def is_file(self) -> bool:
        return self.inside.suffix in _WEIGHT_SUFFIXES

    def is_downloaded(self) -> bool:
        if self.commit is None or not self.path.is_file():
            return False
        # Hashing weights on every run would take minutes, so only small files are hashed.
        if self.inside.suffix == ".safetensors":
            return _has_declared_size(self.path)
        return self.is_file() or has_checksum(self.path, blob_of(self.path).name)

    def small_file(self) -> Path | None:
        # Reading the source's commit asks the hub for it if need be, without which nothing counts as downloaded.
        if self.source.commit and self.is_downloaded():
            return self.path
        has_damaged_copy = self.path.is_file()
        if not has_damaged_copy and self._is_absent():
            return None

        from components.weights.sources import hub_client

        try:
            return hub_client.fetch(self)
        except HubUnreachable as outage:
            if has_damaged_copy:
                raise HubUnreachable(f"{self}, whose copy on this machine is damaged,", outage.reason) from outage
            raise

    def header(self) -> Header:
        if self.is_downloaded():
            return read_header(self.path)

        from components.weights.sources import hub_client

        return hub_client.read_remote_header(self)

    def size(self) -> int:
        if self.is_downloaded():
            return self.path.stat().st_size

        from components.weights.sources import hub_client

        return hub_client.describe(self).size

    def safetensors_files(self) -> list[Location]:
        from components.weights.sources import hub_client

        names = self.source.cached_listing or hub_client.list_files(self.source)
        paths = sorted(PurePosixPath(name) for name in names if name.endswith(".safetensors"))
        return [HubPath(self.source, path) for path in paths if path.parent == self.inside]

    def _is_absent(self) -> bool:
        """Returns whether the repository lacks this file, which is not in the cache."""
        from components.weights.sources import hub_client

        source = self.source
        is_listed = str(self.inside) in (source.cached_listing or ())
        if hub_client.is_known_absent(self) or (source.cached_listing and not is_listed):
            return True
        if not source.outages:
            try:
                return hub_client.look_up(self) is None
            except HubUnreachable as outage:
                source.outages.append(outage)

        # The hub cannot be asked. A snapshot with weights in it is taken as it is, like a local folder,
        # unless the file is known to be missing from a folder that was otherwise downloaded.
        should_exist = is_listed or self.path.is_symlink()
        has_neighbours = any(file.is_file() for file in self.path.parent.glob("*"))
        has_weights = any(file.suffix in (".safetensors", ".gguf") for file in source.snapshot.rglob("*"))
        if (should_exist and has_neighbours) or not has_weights:
            raise HubUnreachable(self, source.outages[0].reason)
        # The released weights mean what the catalog says without such files, but a student needs its own schedule.
        is_beside_a_student = bool((facts := released_model(self.parent)) and facts["rungs"])
        is_students_schedule = is_beside_a_student and self.name == SIDECAR
        if is_students_schedule or (self.name in _DECISIVE_CONFIGS and not is_released(source.id)):
            raise HubUnreachable(f"{self}, which may say how to run the weights,", source.outages[0].reason)
        take_for_absent(self, source.outages[0].reason)
        return True


def _has_declared_size(path: Path) -> bool:
    """Returns whether a safetensors file ends where its header says."""
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > MAX_HEADER_BYTES:
                return False
            entries = json.loads(file.read(length))
        ends = (entry["data_offsets"][1] for name, entry in entries.items() if name != "__metadata__")
        return bool(path.stat().st_size == 8 + length + max(ends, default=0))
    except PermissionError:
        return True  # downloading would not help, and the code that reads the file reports it
    except (OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return False
