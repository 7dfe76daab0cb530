"""This module reads the text files that people edit, and writes files so that nobody sees half of one."""

import codecs
import errno
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from components.system.errors import RequestError, ResourceError

MAX_JSON_BYTES = 64 << 20
MAX_YAML_DEPTH, MAX_YAML_VALUES = 32, 20_000
PARTIAL_SUFFIX = ".partial"

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_DOCUMENT_SIGNATURES = {
    b"PK\x03\x04": "a spreadsheet, a document or an archive, such as .xlsx, .ods, .numbers or .docx",
    b"\xd0\xcf\x11\xe0": "a spreadsheet or a document, such as .xls or .doc",
    b"%PDF-": "a PDF",
    b"{\\rtf": "a rich text document",
}
_DISK_FAULTS = {
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EFBIG,
    errno.EROFS,
    errno.EACCES,
    errno.EPERM,
    errno.EIO,
    errno.ENOTDIR,
    errno.EEXIST,
}
_PROCESS_MARK = uuid.uuid4().hex[:4]  # in the names of this process's partial files

FileState = tuple[int, int, int]


def user_path(text: str) -> Path:
    """Returns an absolute path with `~` expanded. `Path.expanduser` would raise on a name such as `~photo.jpg`."""
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111


def exists(path: str) -> bool:
    """Says whether a path that the user typed exists.

    Unlike `Path.exists`, this does not raise on a long list, which is too long for a file's name.
    """
    return os.path.exists(user_path(path))  # noqa: PTH110


def decode_text(data: bytes, name: str) -> str:
    """Decodes UTF-8, or whatever a byte-order mark says, and turns every kind of line end into a newline."""
    for signature, kind in _DOCUMENT_SIGNATURES.items():
        if data.startswith(signature):
            raise RequestError(f"{name} is {kind}. Export it as CSV or as plain text, in UTF-8.")
    encoding = next((encoding for mark, encoding in _BYTE_ORDER_MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise RequestError(
            f"{name} is not UTF-8, or UTF-16 with a byte-order mark (see byte {error.start}). Save it as UTF-8."
        ) from error
    if "\0" in text:
        raise RequestError(f"{name} is binary, or UTF-16 without a byte-order mark. Save it as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, max_bytes: int) -> str:
    """Reads a text file, and refuses one that is larger than `max_bytes`."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(data) > max_bytes:
        raise RequestError(f"{path} is larger than the limit of {max_bytes:,} bytes. Check that it is the right file.")
    return decode_text(data, str(path))


def read_json(path: Path) -> dict[str, Any]:
    """Reads a file that must hold a JSON object."""
    try:
        content = json.loads(read_text(path, MAX_JSON_BYTES))
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{path} is not valid JSON ({error}). Mend it or download it again.") from error
    if not isinstance(content, dict):
        raise RequestError(f"{path} must hold a JSON object. Mend it or download it again.")
    return content


def read_yaml(path: Path) -> dict[str, Any]:
    """Reads a YAML mapping that may come from someone else, such as a replayed run's settings."""
    text = read_text(path, MAX_JSON_BYTES)
    try:
        require_modest_yaml(text, str(path))
        content = yaml.load(text, yaml.CSafeLoader)
    except yaml.YAMLError as error:
        raise RequestError(f"{path} is not valid YAML: {' '.join(str(error).split())}.") from error
    if not isinstance(content, dict):
        raise RequestError(f"{path} must hold keys and values.")
    return content


def require_modest_yaml(text: str | bytes, name: str) -> None:
    """Refuses YAML that is nested too deeply, or that its aliases would expand to too many values.

    It counts the parser's events, so nothing is built from a file that is refused.
    """
    values = 0
    opened: list[tuple[str | None, int]] = []  # each open collection's anchor, and the count when it began
    anchored: dict[str | None, int] = {}  # how many values each anchor stands for
    for event in yaml.parse(text, yaml.CSafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            anchored[event.anchor] = MAX_YAML_VALUES  # until it is closed, an alias of it is a loop
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            anchored[anchor] = values - before
        values += anchored.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_YAML_DEPTH:
            raise RequestError(f"{name} is nested more than {MAX_YAML_DEPTH} deep. Check that it is the right file.")
        if values > MAX_YAML_VALUES:
            raise RequestError(f"{name} has more than {MAX_YAML_VALUES:,} values, counting its aliases. Shorten it.")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def contained_name(name: object, listed_in: str) -> str:
    """Returns a file name from an index or manifest, and refuses one that could reach outside its folder."""
    parts = PurePosixPath(name).parts if isinstance(name, str) else ()
    if not parts or parts[0].startswith("/") or ".." in parts or {"\\", "\0"} & set(str(name)):
        raise RequestError(f"{listed_in} names {name!r}, which is not a file inside its folder. Download it again.")
    return str(name)


@contextmanager
def atomic(path: Path, failure: type[ResourceError] = ResourceError) -> Iterator[Path]:
    """Yields a path at which to build a file or a folder. It takes the name `path` only if the block completes."""
    partial = path.with_name(f".{path.name}.{_PROCESS_MARK}{uuid.uuid4().hex[:4]}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        files = filter(Path.is_file, partial.rglob("*")) if partial.is_dir() else [partial]
        for written in files:
            with written.open("rb") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if _has_vanished(partial, error):
            raise failure(f"Cannot write {path}: its folder was removed meanwhile. Run again.") from error
        if error.errno not in _DISK_FAULTS:
            raise
        raise failure(f"Cannot write {path}: {error.strerror}. Free some space or use another folder.") from error
    finally:
        remove(partial)


def _has_vanished(partial: Path, error: OSError) -> bool:
    """Says whether an error means that a partial file or its folder is gone, rather than some other file."""
    if error.errno != errno.ENOENT:
        return False
    if error.filename is None:  # some writers do not name their file
        return not partial.exists()
    missing = Path(os.fsdecode(error.filename))
    return missing.is_relative_to(partial) or partial.is_relative_to(missing)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_bytes(text.encode("utf-8", "backslashreplace"))


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def remove(path: Path) -> None:
    """Removes a file or a folder if it can, and otherwise does nothing."""
    with suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def discard_partial_files(folder: Path) -> None:
    """Removes this process's partial files, for when it must end without unwinding its stack."""
    with suppress(OSError):
        for partial in list(folder.rglob(f".*.{_PROCESS_MARK}????{PARTIAL_SUFFIX}")):
            remove(partial)


def file_state(path: Path) -> FileState:
    """Returns a file's size and times. The change time catches a replacement that kept the other two."""
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def free_bytes(path: Path) -> int:
    """Returns the free space on the disk that holds `path`, which need not exist yet."""
    return shutil.disk_usage(nearest_existing(path)).free


def on_one_disk(first: Path, second: Path) -> bool:
    return nearest_existing(first).stat().st_dev == nearest_existing(second).stat().st_dev


def nearest_existing(path: Path) -> Path:
    """Returns `path` if it exists, and otherwise the nearest folder above it that does."""
    return next(folder for folder in (path.absolute(), *path.absolute().parents) if os.path.exists(folder))  # noqa: PTH110


def format_bytes(count: float) -> str:
    """Gives a size in the largest binary unit that it fills, from KiB to GiB."""
    for unit, size in (("GiB", 2**30), ("MiB", 2**20)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count / 2**10:.1f} KiB"
