"""This module holds what the hub says about a file, and checks a copy in the hub's cache against that."""

import hashlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from components.system.errors import ResourceError

COMMIT_PATTERN = re.compile("[0-9a-f]{40}")


class HubUnreachable(ResourceError):
    """The hub gave no usable answer, so it is not known whether it has the file."""

    def __init__(self, name: object, reason: str) -> None:
        super().__init__(
            f"Cannot fetch {name} from the hub ({reason}). Check the connection and run again, which keeps the "
            "finished files, or give the path of a copy on this machine."
        )
        self.reason = reason


class RemoteFile(NamedTuple):
    """This is what the hub says about one of its files."""

    size: int
    checksum: str
    uses_xet: bool


def blob_of(link: Path) -> Path:
    """Returns the blob that a snapshot's file links to. The blob's name is the file's checksum."""
    if not link.is_symlink():
        return link
    # Only one link is followed, because the blob may itself link into Xet's shared store.
    return Path(os.path.normpath(link.parent / link.readlink()))


def has_checksum(path: Path, checksum: str) -> bool:
    """Returns whether a file matches the hub's checksum. A checksum of an unknown kind is taken on trust."""
    if re.fullmatch("[0-9a-f]{64}", checksum):
        digests = [hashlib.sha256()]
    elif re.fullmatch("[0-9a-f]{40}", checksum):
        # The hub hashes a small file as Git does. Some mirrors use the plain SHA-1.
        digests = [hashlib.sha1(b"blob %d\0" % path.stat().st_size), hashlib.sha1()]
    else:
        return True
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            for digest in digests:
                digest.update(chunk)
    return any(digest.hexdigest() == checksum for digest in digests)
