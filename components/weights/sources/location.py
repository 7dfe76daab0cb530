"""A location says where weights are, on this machine or on the hub. This module finds and watches the files there."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from components.system.errors import H3Error, RequestError, ResourceError
from components.system.files import FileState, contained_name, file_state, read_json, user_path
from components.weights.formats.header import Header
from components.weights.formats.parsing import read_header

_unconfirmed: ContextVar[dict[str, str]] = ContextVar("unconfirmed")  # why each file was taken to be absent

_STEMS = ("diffusion_pytorch_model", "model")
_IN_A_FOLDER = ("*", "*/*", "FL2VA/*/*", "Ref2VA/*/*")
_NEARBY = ("*.json", "*scheduler/*.json")  # configs and sidecars, beside a transformer or an adapter or one folder up


class Location(Protocol):
    """A location is a file or a folder, either local (`Local`) or on the hub (`HubPath`)."""

    @property
    def name(self) -> str: ...

    @property
    def parent(self) -> "Location": ...

    @property
    def path(self) -> Path:
        """Returns where it is on this machine, or will be once it is downloaded."""

    @property
    def repository(self) -> str | None:
        """Returns the repository's name, or None for a local path."""

    @property
    def commit(self) -> str | None:
        """Returns the hub commit, if that is known without asking the hub."""

    def __truediv__(self, name: str) -> "Location": ...

    def is_file(self) -> bool:
        """Returns whether it is a file of weights rather than a folder."""

    def is_downloaded(self) -> bool:
        """Returns whether the file is on this machine. A download of the wrong size does not count."""

    def small_file(self) -> Path | None:
        """Returns the path of a small file such as a config, fetching it if need be. None means it is absent."""

    def header(self) -> Header:
        """Returns the safetensors header, without downloading the weights."""

    def size(self) -> int: ...

    def safetensors_files(self) -> list["Location"]:
        """Returns the safetensors files directly inside this folder."""


@dataclass(frozen=True)
class Local:
    """This is a `Location` on this machine."""

    path: Path
    repository = commit = None

    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parent(self) -> "Local":
        return Local(self.path.parent)

    def __truediv__(self, name: str) -> "Local":
        return Local(self.path / name)

    def is_file(self) -> bool:
        return self.path.is_file()

    def is_downloaded(self) -> bool:
        return self.path.is_file()

    def small_file(self) -> Path | None:
        return self.path if self.path.is_file() else None

    def header(self) -> Header:
        return read_header(self.path)

    def size(self) -> int:
        return self.path.stat().st_size

    def safetensors_files(self) -> list[Location]:
        # macOS leaves a `._name` twin beside each file on a foreign disk.
        return [Local(path) for path in sorted(self.path.glob("*.safetensors")) if not path.name.startswith("._")]


def folder_of(location: Location) -> Location:
    """Returns the folder that holds a file of weights. A folder is returned as it is."""
    return location.parent if location.is_file() else location


def required(file: Location) -> Path:
    """Returns the path of a small file that must exist."""
    path = file.small_file()
    if path is None:
        raise ResourceError(f"{file} is missing. The checkpoint must be complete, in the released diffusers layout.")
    return path


def take_for_absent(file: Location, reason: str) -> None:
    """Records that a file was assumed to be absent, because the hub could not be asked."""
    _unconfirmed.get({})[str(file)] = reason


@contextmanager
def outages_noted(warn: Callable[[str], None]) -> Iterator[None]:
    """Tells the user which files were assumed absent inside the block, in its error or else in a warning."""
    files: dict[str, str] = {}
    token = _unconfirmed.set(files)

    def note() -> str:
        return (
            f"The hub could not be reached ({next(iter(files.values()))}), so what is not on this machine was taken "
            f"to be absent: {', '.join(files)}. Run again once the hub answers, to be sure."
        )

    try:
        yield
    except H3Error as error:
        if files and not any(reason in str(error) for reason in files.values()):
            error.args = (f"{error} {note()}",)
        raise
    finally:
        _unconfirmed.reset(token)
    if files:
        warn(note())


def find_shards(
    folder: Location, needed: Callable[[str], bool] = lambda name: True, usual_stem: str = _STEMS[0]
) -> list[Location]:
    """Returns the safetensors files of a folder that hold the tensors whose names `needed` accepts."""
    for stem in _STEMS:
        index = folder / f"{stem}.safetensors.index.json"
        if (path := index.small_file()) is not None:
            weight_map = read_json(path).get("weight_map")
            if not isinstance(weight_map, dict) or not weight_map:
                raise RequestError(f"{index} has no weight_map. Download it again.")
            names = {contained_name(shard, str(index)) for name, shard in weight_map.items() if needed(name)}
            return [folder / name for name in sorted(names)]
    for stem in _STEMS:
        if (folder / f"{stem}.safetensors").is_downloaded():
            return [folder / f"{stem}.safetensors"]
    if folder.repository:
        return [folder / f"{usual_stem}.safetensors"]
    if len(files := folder.safetensors_files()) == 1:
        return files
    raise ResourceError(
        f"{folder} has {len(files)} safetensors files and no index. Download it again, or name one file itself."
    )


def states_at(addresses: Iterable[str]) -> dict[Path, FileState]:
    """Returns the state of each local file at these addresses, so that a change can be noticed later."""
    states = {}
    for address in addresses:
        for path in _paths_to_watch(user_path(address)):
            with suppress(OSError):
                if path.is_file():
                    states[path] = file_state(path)
    return states


def _paths_to_watch(path: Path) -> Iterator[Path]:
    with suppress(OSError):
        if not path.exists():
            return
        folder = path.parent if path.is_file() or path.name in ("FL2VA", "Ref2VA") else path
        if path.is_file():
            yield path
        else:
            for pattern in _IN_A_FOLDER:
                yield from folder.glob(pattern)
        for pattern in _NEARBY:
            yield from folder.glob(pattern)
            yield from folder.parent.glob(pattern)
