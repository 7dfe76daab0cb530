"""Downloading weights, several files at a time, so that an interrupted file continues where it stopped."""

import re
import threading
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import BinaryIO

import huggingface_hub as hub
from filelock import FileLock
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from components.backend import Tick
from components.errors import ResourceError
from components.files import contained_name, format_bytes, free_bytes, sha256
from components.weights.sources.hub import HubPath, HubUnreachable, hub_errors, remote_metadata

PARALLEL_FILES = 8
RETRY_PAUSES = (1, 2, 4, 8, 15, 30)  # seconds, for as long as nothing arrives


def download(files: Sequence[HubPath], tick: Tick) -> None:
    transfers = [_Transfer(file) for file in files]
    total = sum(transfer.size for transfer in transfers)
    needed, folder = total - sum(transfer.received() for transfer in transfers), files[0].source.folder.parent
    if needed > (free := free_bytes(folder)):
        raise ResourceError(
            f"The download needs {format_bytes(needed)}, and {folder} has {format_bytes(free)} free. "
            "Free some space, or set HF_HOME to a folder on a larger disk."
        )
    with ThreadPoolExecutor(PARALLEL_FILES) as pool:
        pending = {pool.submit(transfer.run) for transfer in transfers}
        try:
            while pending:
                finished, pending = wait(pending, timeout=0.25, return_when=FIRST_EXCEPTION)
                for future in finished:
                    future.result()
                tick(sum(transfer.received() for transfer in transfers), total)
        finally:
            for transfer in transfers:
                transfer.cancelled.set()


class _Transfer:
    """Fills the file's blob in the hub's cache, because the hub's client discards a partial file when it stops."""

    def __init__(self, file: HubPath) -> None:
        metadata = remote_metadata(file.url, str(file))
        self.file, self.size = file, metadata.size or 0
        self.blob = file.source.folder / "blobs" / contained_name(metadata.etag, f"The hub's answer for {file}")
        self.partial = self.blob.with_name(f"{self.blob.name}.resumable")
        self.cancelled = threading.Event()

    def received(self) -> int:
        with suppress(FileNotFoundError):
            return self.partial.stat().st_size
        return self.size if self.blob.exists() else 0

    def run(self) -> None:
        # The hub serves larger files only through its own client.
        if self.size <= constants.MAX_HTTP_DOWNLOAD_SIZE:
            with hub_errors(str(self.file)):
                self.blob.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.file.source.folder.parent / ".locks" / f"h3run-{self.blob.name}.lock"):
                if not self.blob.exists() and not self._link_twin():
                    self._complete_blob()
        if not self.cancelled.is_set():
            with hub_errors(str(self.file)):
                self.file.fetch()  # finds the blob, and links it into the snapshot

    def _link_twin(self) -> bool:
        """A student's repository repeats the base model's encoder and VAEs, and a blob is named by its content."""
        for twin in self.file.source.folder.parent.glob(f"models--*/blobs/{self.blob.name}"):
            with suppress(OSError):  # not every file system has hard links
                self.blob.hardlink_to(twin.resolve())
                return True
        return False

    def _complete_blob(self) -> None:
        pauses = list(RETRY_PAUSES)
        while (before := self.received()) < self.size and not self.cancelled.is_set():
            failure = HubUnreachable(f"The hub sent only part of {self.file}. Run again, which resumes.")
            try:
                self._receive(before)
            except HubUnreachable as error:
                failure = error
            if self.received() > before:
                pauses = list(RETRY_PAUSES)
            elif not pauses:
                raise failure
            else:
                self.cancelled.wait(pauses.pop(0))
        if self.cancelled.is_set():
            return
        if re.fullmatch("[0-9a-f]{64}", self.blob.name) and sha256(self.partial) != self.blob.name:
            self.partial.unlink()
            raise ResourceError(f"{self.file} arrived damaged and was discarded. Run again to download it afresh.")
        self.partial.replace(self.blob)

    def _receive(self, offset: int) -> None:
        headers = {**build_hf_headers(), "Range": f"bytes={offset}-"}
        with (
            hub_errors(str(self.file)),
            hub.get_session().stream(
                "GET", self.file.url, headers=headers, follow_redirects=True, timeout=30
            ) as answer,
        ):
            hf_raise_for_status(answer)
            with self.partial.open("ab" if answer.status_code == 206 else "wb", buffering=0) as target:
                for chunk in answer.iter_bytes():
                    _write(target, chunk)
                    if self.cancelled.is_set():
                        return


def _write(target: BinaryIO, chunk: bytes) -> None:
    try:
        while chunk:
            chunk = chunk[target.write(chunk) :]
    except OSError as error:
        raise ResourceError(
            f"Cannot write {target.name}: {error.strerror}. Free some space and run again, which resumes."
        ) from error
