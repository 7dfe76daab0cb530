"""This module sends our requests to the hub through `huggingface_hub`, and puts its errors into plain words."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
    tqdm,
)

from components.system.errors import H3Error, ResourceError
from components.weights.formats.forms.int4_convrot import with_int4_markers
from components.weights.formats.header import MAX_HEADER_BYTES, Header
from components.weights.formats.parsing import parse_header
from components.weights.sources.hub_answers import COMMIT_PATTERN, HubUnreachable, RemoteFile, blob_of, has_checksum

if TYPE_CHECKING:
    from components.weights.sources.hub import HubPath, HubRepository

_BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
_DISK_FAULTS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO, errno.ENOTDIR}


def resolve_commit(repository: HubRepository) -> str:
    """Asks the hub which commit a branch or tag is at."""
    with _plain_errors(repository.id):
        # Any file's answer names the commit, and this also works on mirrors that serve only files.
        url = huggingface_hub.hf_hub_url(repository.id, "README.md", revision=repository.revision)
        try:
            commit = _file_metadata(url).commit_hash
        except errors.RemoteEntryNotFoundError as error:
            commit = error.response.headers.get("X-Repo-Commit")
        commit = commit or str(huggingface_hub.model_info(repository.id, revision=repository.revision).sha)
    if not COMMIT_PATTERN.fullmatch(commit):
        raise HubUnreachable(repository.id, f"it gave {commit!r} as a commit")
    return commit


def list_files(repository: HubRepository) -> list[str]:
    with _plain_errors(repository.id):
        return huggingface_hub.list_repo_files(repository.id, revision=repository.commit)


def cached_listing(repository: HubRepository) -> frozenset[str] | None:
    """Returns the commit's file names as the client saved them, or None if it did not."""
    try:
        files = huggingface_hub.get_cached_repo_tree(
            repository.id, revision=repository.commit, cache_dir=repository.folder.parent
        )
    except errors.CachedRepoTreeNotFoundError:
        return None
    return frozenset(file.path for file in files)


def is_known_absent(file: HubPath) -> bool:
    """Returns whether the client has noted that the commit has no such file."""
    source = file.source
    found = huggingface_hub.try_to_load_from_cache(source.id, str(file.inside), source.folder.parent, source.commit)
    return found is huggingface_hub._CACHED_NO_EXIST  # the documented value, despite its underscore


def look_up(file: HubPath) -> RemoteFile | None:
    """Returns what the hub says about a file, or None if it has no such file."""
    answers = file.source.remote_files
    if file.inside not in answers:
        with _plain_errors(file):
            try:
                metadata = _file_metadata(_url(file))
                uses_xet = metadata.xet_file_data is not None
                answers[file.inside] = RemoteFile(metadata.size or 0, metadata.etag or "", uses_xet)
            except errors.RemoteEntryNotFoundError:
                answers[file.inside] = None
                # A failed download makes the client note the absence, which lets later runs work offline.
                with suppress(errors.RemoteEntryNotFoundError):
                    _download(file)
    return answers[file.inside]


def describe(file: HubPath) -> RemoteFile:
    """Returns what the hub says about a file that must exist."""
    remote = look_up(file)
    if remote is None:
        raise _not_on_hub(file)
    return remote


def read_remote_header(file: HubPath) -> Header:
    """Reads a file's header without downloading the weights."""
    read = partial(_read_range, file)
    return with_int4_markers(parse_header(str(file.path), describe(file).size, read), read)


def read_span(file: HubPath, offset: int, count: int) -> bytes:
    """Reads exactly these bytes of a file, without downloading the rest."""
    data = _read_range(file, offset, count, most_skipped=offset)
    if len(data) != count:
        raise HubUnreachable(file, "its answer was cut short")
    return data


def needs_transfer(file: HubPath) -> bool:
    """Returns False if the cache has the file's content already, as when another repository has the same file."""
    if file.path.exists():
        return True  # a damaged copy has to be replaced
    source = file.source
    with _plain_errors(file):
        return huggingface_hub.hf_hub_download(
            source.id, str(file.inside), revision=source.commit, cache_dir=source.folder.parent, dry_run=True
        ).will_download


def fetch(file: HubPath, progress_bar: type[tqdm] | None = None) -> Path:
    """Downloads a file into the hub's cache and returns its path. A file with the wrong checksum gets a second try."""
    remote = describe(file)
    file.source.pin(file.source.commit)
    with _plain_errors(file):
        # The client checks only the size of what arrives, and trusts whatever it finds in the cache.
        for force in (False, True):
            _download(file, progress_bar, force)
            has_size = remote.size in (0, file.path.stat().st_size)  # 0 if the server did not say
            if has_size and has_checksum(file.path, remote.checksum):
                return file.path
            (file.source.folder / "blobs" / blob_of(file.path).name).unlink(missing_ok=True)
            file.path.unlink(missing_ok=True)
    raise ResourceError(
        f"{file} arrived damaged and was discarded. Check any proxy or mirror (HF_ENDPOINT), and run again."
    )


def _download(file: HubPath, progress_bar: type[tqdm] | None = None, force: bool = False) -> None:
    huggingface_hub.hf_hub_download(
        file.source.id,
        str(file.inside),
        revision=file.source.commit,
        cache_dir=file.source.folder.parent,
        force_download=force,
        tqdm_class=progress_bar,
    )


def _url(file: HubPath) -> str:
    return huggingface_hub.hf_hub_url(file.source.id, str(file.inside), revision=file.source.commit)


def _file_metadata(url: str) -> huggingface_hub.HfFileMetadata:
    """Asks about a file. The client retries only a busy hub, so that a machine with no network is told at once."""
    try:
        return huggingface_hub.get_hf_file_metadata(url)
    except errors.HfHubHTTPError as error:
        if error.response.status_code not in _BUSY_STATUSES:
            raise
    return huggingface_hub.get_hf_file_metadata(url, retry_on_errors=True)


def _read_range(file: HubPath, offset: int, count: int, most_skipped: int = MAX_HEADER_BYTES) -> bytes:
    """Reads some bytes of a file. It returns none if the server cannot seek, and more than `most_skipped` come first.

    The answer is streamed because a mirror may ignore the range. `HfFileSystem` would then hold a whole shard.
    """
    headers = {**build_hf_headers(), "Range": f"bytes={offset}-{offset + count - 1}"}
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    received = bytearray()
    with _plain_errors(file), http_stream_backoff("GET", _url(file), headers=headers, timeout=timeout) as response:
        hf_raise_for_status(response)
        to_skip = 0 if response.status_code == HTTPStatus.PARTIAL_CONTENT else offset
        if to_skip > most_skipped:
            return b""
        for chunk in response.iter_bytes():
            received += chunk[to_skip:]
            to_skip = max(0, to_skip - len(chunk))
            if len(received) >= count:
                break
    return bytes(received[:count])


def _not_on_hub(name: object) -> ResourceError:
    return ResourceError(f"The hub has no {name} at that revision. Check the path and the revision.")


@contextmanager
def _plain_errors(name: object) -> Iterator[None]:
    """Turns the client's exceptions into errors that give the cause and the way out."""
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
        raise _not_on_hub(name) from error
    except Exception as error:  # the client raises its HTTP library's exceptions as well as its own
        if isinstance(error, OSError) and error.errno in _DISK_FAULTS:
            raise ResourceError(
                f"Cannot store {name}: {error.strerror}. Free some space and run again, "
                "or set HF_HOME to a folder that can be written."
            ) from error
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in _BUSY_STATUSES:
            raise HubUnreachable(name, f"it is busy or down: HTTP {error.response.status_code}") from error
        lines = str(error).strip().splitlines()
        raise HubUnreachable(name, lines[0] if lines else type(error).__name__) from error
