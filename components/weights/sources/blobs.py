"""Telling whether a file in the hub's cache is what it should be, without asking the hub."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import BinaryIO

from components.weights.formats.header import MAX_HEADER_BYTES


def blob_of(link: Path) -> Path:
    """One step only: the blob, which is named by its content, may itself be a link into Xet's shared store."""
    return Path(os.path.normpath(link.parent / link.readlink())) if link.is_symlink() else link


def is_intact(path: Path, etag: str, size: int | None = None) -> bool:
    try:
        with path.open("rb") as file:
            return size in (None, os.fstat(file.fileno()).st_size) and has_content(file, etag)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return False


def has_content(file: BinaryIO, etag: str) -> bool:
    """The hub names a large file by its SHA-256, and a small one as Git does. Some mirrors use the plain SHA-1."""
    if re.fullmatch("[0-9a-f]{64}", etag):
        digests = [hashlib.sha256()]
    elif re.fullmatch("[0-9a-f]{40}", etag):
        digests = [hashlib.sha1(b"blob %d\0" % os.fstat(file.fileno()).st_size), hashlib.sha1()]
    else:
        return True
    file.seek(0)
    while chunk := file.read(1 << 20):
        for digest in digests:
            digest.update(chunk)
    return any(digest.hexdigest() == etag for digest in digests)


def has_declared_size(path: Path) -> bool:
    """Whether a safetensors file ends where its header says. Hashing 70 GB on every run would take minutes."""
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            entries = json.loads(file.read(length if length <= MAX_HEADER_BYTES else 0))
        ends = (entry["data_offsets"][1] for name, entry in entries.items() if name != "__metadata__")
        return bool(path.stat().st_size == 8 + length + max(ends, default=0))
    except PermissionError:
        return True  # whoever reads it says so
    except (OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return False
