"""This module downloads weights through the hub's client, several files at a time, and removes them again."""

import threading
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from pathlib import Path

from huggingface_hub import DeleteCacheStrategy
from huggingface_hub.utils import _xet, tqdm  # type: ignore[attr-defined]

from components.backends.protocol import Tick
from components.system.errors import ResourceError
from components.system.files import format_bytes, free_bytes
from components.weights.sources import hub_client
from components.weights.sources.hub import HubPath
from components.weights.sources.hub_answers import HubUnreachable, blob_of

_PARALLEL_FILES = 8
_MAX_RESTARTS = 6
_TICK_SECONDS = 0.25


def download(files: Sequence[HubPath], tick: Tick) -> None:
    """Downloads the files, and reports the bytes to `tick`. If `tick` raises, the downloads are stopped."""
    transfers = [_Transfer(file) for file in files]
    total = sum(transfer.remote.size for transfer in transfers)
    if transfers:
        _require_space(transfers, total)
    with ThreadPoolExecutor(_PARALLEL_FILES) as pool:
        futures = {pool.submit(transfer.run): transfer for transfer in transfers}
        pending = set(futures)
        try:
            while pending:
                finished, pending = wait(pending, timeout=_TICK_SECONDS, return_when=FIRST_EXCEPTION)
                for future in finished:
                    future.result()
                tick(sum(transfer.received for transfer in transfers), total)
        finally:
            _stop(futures)


class _Transfer:
    """This is one file's download, which runs on a thread of its own."""

    def __init__(self, file: HubPath) -> None:
        self.file = file
        self.remote = hub_client.describe(file)
        self.cancelled = threading.Event()
        self.received = 0
        self.restarts = 0

    def run(self) -> None:
        transfer = self

        class ProgressBar(tqdm):
            """The client reports its progress to this bar, which draws nothing."""

            def __init__(self, **options: object) -> None:
                super().__init__(disable=True)  # type: ignore[no-untyped-call]

            def update(self, count: int = 1) -> None:
                transfer.add_progress(count)

            # Without these two methods, Xet would count the network's bytes on a second bar of this class.
            def update_transfer(self, *report: object, **options: object) -> None:
                pass

            set_transfer_postfix_str = update_transfer

        self._raise_if_cancelled()
        hub_client.fetch(self.file, ProgressBar)
        self.received = self.remote.size

    def add_progress(self, count: int) -> None:
        """Counts bytes that arrived. The count is negative when the client has to start the file again."""
        self._raise_if_cancelled()
        self.received = min(self.received + count, self.remote.size)
        if count < 0:
            self.restarts += 1
        if self.restarts > _MAX_RESTARTS:  # the client would start again for ever
            raise HubUnreachable(self.file, "the server keeps cutting the connection, and cannot send part of a file")

    def _raise_if_cancelled(self) -> None:
        if self.cancelled.is_set():
            raise ResourceError(f"The download of {self.file} was stopped.")


def _require_space(transfers: Sequence[_Transfer], total: int) -> None:
    folder = transfers[0].file.source.folder.parent
    free = free_bytes(folder)
    if total <= free:
        return
    needed = sum(transfer.remote.size for transfer in transfers if hub_client.needs_transfer(transfer.file))
    if needed > free:
        raise ResourceError(
            f"The download needs {format_bytes(needed)}, and {folder} has {format_bytes(free)} free. "
            "Free some space, or set HF_HOME to a folder on a larger disk."
        )


def _stop(futures: dict[Future[None], _Transfer]) -> None:
    """Stops the transfers that are still running. One over HTTP stops when it next reports progress."""
    for transfer in futures.values():
        transfer.cancelled.set()
    # Xet runs outside Python, so it has to be aborted, as the client itself does on Ctrl-C.
    over_xet = {future for future, transfer in futures.items() if transfer.remote.uses_xet and not future.done()}
    while over_xet:
        _xet.abort_xet_session()  # type: ignore[no-untyped-call]
        over_xet = wait(over_xet, timeout=_TICK_SECONDS).not_done


def remove_download(files: Sequence[HubPath]) -> int:
    """Removes files from the hub's cache and returns the bytes freed. Content that other files use is kept."""
    repository_folders = {file.path: file.source.folder for file in files if file.commit}
    try:
        return sum(_remove(link, folder) for link, folder in repository_folders.items())
    except OSError as error:
        raise ResourceError(f"Cannot remove {error.filename}: {error.strerror}. Check its permissions.") from error


def _remove(link: Path, repository_folder: Path) -> int:
    if not (link.is_symlink() or link.is_file()):
        return 0
    blobs = _blobs_used_only_by(link, repository_folder)
    candidates = {link, *(blob.resolve() for blob in blobs)}
    stats = {path: path.lstat() for path in candidates if not path.is_symlink()}

    link.unlink()
    nothing: frozenset[Path] = frozenset()
    # The client also clears Xet's shared store, under that store's locks.
    DeleteCacheStrategy(
        0, blobs=blobs, refs=nothing, repos=nothing, snapshots=nothing, cache_dir=repository_folder.parent
    ).execute()

    # Earlier releases made hard links between repositories. Their space is freed only with the last of them.
    removed = [stat for path, stat in stats.items() if not path.exists()]
    inodes = [stat.st_ino for stat in removed]
    freed = {stat.st_ino: stat.st_size for stat in removed if inodes.count(stat.st_ino) == stat.st_nlink}
    return sum(freed.values())


def _blobs_used_only_by(link: Path, repository_folder: Path) -> frozenset[Path]:
    """Returns the blobs, in any repository, that have this link's content and that no other link uses."""
    blob = blob_of(link)
    if blob.parent.resolve() != (repository_folder / "blobs").resolve():
        return frozenset()  # it is a plain file, or a link that the user pointed at a file of theirs
    unused = set()
    for copy in repository_folder.parent.glob(f"*--*/blobs/{blob.name}"):
        other_links = (path for path in (copy.parents[1] / "snapshots").rglob("*") if path != link)
        if copy.exists() and not any(blob_of(path).name == blob.name for path in other_links):
            unused.add(copy)
    return frozenset(unused)
