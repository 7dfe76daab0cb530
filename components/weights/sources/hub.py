"""Files on the Hugging Face hub, kept in the hub's own cache so that other tools share them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path, PurePosixPath

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from components.errors import H3Error, ResourceError
from components.files import write_text
from components.weights.formats.header import Header, parse_header, read_header
from components.weights.sources.location import Location


class HubUnreachable(ResourceError):
    pass


@dataclass(frozen=True)
class HubRepository:
    id: str
    revision: str
    folder: Path
    outages: list[HubUnreachable] = field(default_factory=list, compare=False)  # so that a job waits only once

    @staticmethod
    def named(repository: str, revision: str) -> "HubRepository":
        return HubRepository(
            repository, revision, Path(constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"
        )

    def known_commit(self) -> str | None:
        """A branch stays at the commit that h3run first used, so a new upload never costs 140 GB unasked.

        That takes a reference of our own, because any other tool's download moves the hub client's.
        """
        if re.fullmatch("[0-9a-f]{40}", self.revision):
            return self.revision
        references = (self._own_reference, self.folder / "refs" / self.revision)
        return next((file.read_text().strip() for file in references if file.is_file()), None)

    @cached_property
    def commit(self) -> str:
        commit = self.known_commit() or self._ask_for_commit()
        if commit != self.revision and not self._own_reference.is_file():
            with suppress(ResourceError):  # nothing can move a reference in a read-only cache
                write_text(self._own_reference, commit)
        return commit

    @property
    def _own_reference(self) -> Path:
        return self.folder / "refs" / f"h3run-{self.revision}"

    def _ask_for_commit(self) -> str:
        with hub_errors(self.id):
            try:
                commit = hub.get_hf_file_metadata(
                    hub.hf_hub_url(self.id, "README.md", revision=self.revision)
                ).commit_hash
            except errors.RemoteEntryNotFoundError as error:
                commit = error.response.headers.get("X-Repo-Commit")
            return commit or str(hub.model_info(self.id, revision=self.revision).sha)


@dataclass(frozen=True)
class HubPath:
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
        return self.source.folder / "snapshots" / self.source.commit / self.inside

    @property
    def repository(self) -> str:
        return self.source.id

    @property
    def commit(self) -> str | None:
        return self.source.known_commit()

    @property
    def url(self) -> str:
        return hub.hf_hub_url(self.source.id, str(self.inside), revision=self.source.commit)

    def __truediv__(self, name: str) -> "HubPath":
        return HubPath(self.source, self.inside / name)

    def is_file(self) -> bool:
        return self.inside.suffix in (".safetensors", ".gguf", ".bin", ".pt", ".ckpt")

    def is_downloaded(self) -> bool:
        return self.commit is not None and self.path.is_file()

    def small_file(self) -> Path | None:
        if self.path.is_file():
            return self.path
        absence = self.source.folder / ".no_exist" / self.source.commit / self.inside  # the hub client's own mark
        if absence.exists() or self.source.outages:
            return None
        try:
            with hub_errors(str(self)):
                try:
                    hub.get_hf_file_metadata(self.url)  # unlike a download, this does not retry for minutes
                except errors.RemoteEntryNotFoundError:
                    with suppress(ResourceError):
                        write_text(absence, "")
                    return None
        except HubUnreachable as outage:
            # Offline, a snapshot whose weights were downloaded by another tool is taken as it is, like any folder.
            if not any((self.source.folder / "snapshots" / self.source.commit).rglob("*.safetensors")):
                raise
            self.source.outages.append(outage)
            return None
        with hub_errors(str(self)):
            return self.fetch()

    def fetch(self) -> Path:
        return Path(
            hub.hf_hub_download(
                self.source.id, str(self.inside), revision=self.source.commit, cache_dir=self.source.folder.parent
            )
        )

    def header(self) -> Header:
        if self.is_downloaded():
            return read_header(self.path)
        return parse_header(str(self.path), self.size(), self._read_remote)

    def size(self) -> int:
        return self.path.stat().st_size if self.is_downloaded() else remote_metadata(self.url, str(self)).size or 0

    def safetensors_files(self) -> list[Location]:
        with hub_errors(str(self)):
            names = hub.list_repo_files(self.source.id, revision=self.source.commit)
        paths = sorted(PurePosixPath(name) for name in names if name.endswith(".safetensors"))
        return [HubPath(self.source, path) for path in paths if path.parent == self.inside]

    def _read_remote(self, offset: int, count: int) -> bytes:
        headers = {**build_hf_headers(), "Range": f"bytes=0-{offset + count - 1}"}
        received = bytearray()
        with (
            hub_errors(str(self)),
            hub.get_session().stream("GET", self.url, headers=headers, follow_redirects=True, timeout=30) as response,
        ):
            hf_raise_for_status(response)
            for chunk in response.iter_bytes():
                received += chunk
                if len(received) >= offset + count:  # a mirror may ignore the range
                    break
        return bytes(received[offset : offset + count])


@cache
def remote_metadata(url: str, name: str) -> hub.HfFileMetadata:
    with hub_errors(name):
        return hub.get_hf_file_metadata(url)


@contextmanager
def hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except H3Error:
        raise
    except errors.GatedRepoError as error:
        raise ResourceError(
            f"{name} is gated. Accept its licence on its hub page, then run `hf auth login` or set HF_TOKEN."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise ResourceError(
            f"{name} is neither a path on this machine nor on the hub. Check the spelling; if it is private, "
            "run `hf auth login` or set HF_TOKEN."
        ) from error
    except (errors.RevisionNotFoundError, errors.RemoteEntryNotFoundError) as error:
        raise ResourceError(f"The hub has no {name} at that revision. Check the path and the revision.") from error
    except Exception as error:  # the client raises its HTTP library's exceptions as well as its own
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise HubUnreachable(
            f"Cannot fetch {name} from the hub ({reason}). Check the connection and run again, which resumes, "
            "or give the path of a copy on this machine."
        ) from error
