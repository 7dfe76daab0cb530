"""A run's folder keeps its config and its record. This module writes them, and makes sure that it destroys nothing."""

import fcntl
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

import yaml

from components.request.copies import FOLDER
from components.request.keyframes import path_and_time
from components.request.prompt import last_prompt
from components.request.resolve import Request
from components.request.settings import RequestSettings, Shot
from components.system.errors import H3Error, RequestError, ResourceError
from components.system.fields import Kind, fields_of_kind, kind_within
from components.system.files import (
    PARTIAL_SUFFIX,
    contained_name,
    exists,
    format_bytes,
    free_bytes,
    read_json,
    read_yaml,
    remove,
    user_path,
    write_json,
    write_text,
)
from components.system.run_files import LATENTS, PREVIEW, RESULT, VIDEO
from components.weights.sources.recipes import Rows, rows_in, save_rows
from pipelines.config.folders import ConfigFolders
from pipelines.config.instantiation import with_checkout_names
from pipelines.config.overrides import (
    Tree,
    as_literals,
    flatten,
    literal,
    readable,
    set_value,
)
from pipelines.config.settings import Settings
from pipelines.runs.record import Record

_PARTIAL = f".*.????????{PARTIAL_SUFFIX}"
PICTURE_ONLY = "picture_only.mp4"
REWRITE = ".hydra/rewrite.json"
_METRICS = "metrics.jsonl"
_CONFIG_FILES = (".hydra/config.yaml", ".hydra/overrides.yaml", ".hydra/hydra.yaml", ".hydra/recipes.yaml")

FORMAT_VERSION = 1  # of `.hydra/`
IDENTITY_VERSION = 2  # `migrations.py` reads the earlier forms

Choose = Callable[[str, Path], Path]  # from the name of a file's copy and the file, to the path that takes its place

_COPIED_KEYS = fields_of_kind(RequestSettings, Kind.COPIED)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def result(self) -> Record:
        """Returns its result.json, or an empty record if that is absent or unreadable."""
        with suppress(H3Error):
            return cast(Record, read_json(self.path / RESULT))
        return {}

    def save_result(self, record: Record, warn: Callable[[str], None]) -> None:
        try:
            write_json(self.path / RESULT, record)
        except ResourceError as unwritten:
            warn(str(unwritten))

    def about(self) -> Tree | None:
        """Returns our own section of its hydra.yaml, or None if the folder is not a run's."""
        try:
            return dict(read_yaml(self.path / ".hydra" / "hydra.yaml")["h3run"])
        except (RequestError, KeyError, TypeError, ValueError):
            return None

    def recipe_rows(self) -> Rows:
        """Returns the rows of the user's recipes.yaml that the run had."""
        return rows_in(self.path / ".hydra")

    def save_recipe_rows(self, rows: Rows) -> None:
        save_rows(self.path / ".hydra", rows)

    def is_finished(self) -> bool:
        return self.result().get("status") == "ok" and (self.path / VIDEO).exists()

    def has_latents(self) -> bool:
        return (self.path / LATENTS).exists()

    def holds_work(self) -> bool:
        """Says whether it has a clip or latents, or files under our names that are not ours."""
        if self.has_latents() or (self.path / VIDEO).exists():
            return True
        has_pictures = any((self.path / name).exists() for name in ("first_frame.png", "last_frame.png", PREVIEW))
        has_foreign_result = (self.path / RESULT).exists() and "schema" not in self.result()
        return (has_pictures or has_foreign_result) and self.about() is None

    def others_files(self, names: Iterable[str] = ()) -> list[Path]:
        """Returns the files that a run would overwrite, and that no run wrote. `names` are beside the usual ones."""
        if self.about() is None:
            names = [*names, PREVIEW, PICTURE_ONLY, *_CONFIG_FILES]
            names += [] if "schema" in self.result() else [RESULT, _METRICS]
        return [self.path / name for name in names if os.path.lexists(self.path / name)]

    def require_space(self, needed: int) -> None:
        free = free_bytes(self.path)
        if needed > free:
            raise ResourceError(
                f"The run needs up to {format_bytes(needed)} in {self.path}, which has {format_bytes(free)} free. "
                "Free some space or choose another output_dir."
            )

    def create(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise self._unusable(error) from error

    @contextmanager
    def claim(self, wait: bool = False) -> Iterator[None]:
        """Creates the folder, and keeps other runs out of it."""
        self.create()
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise self._unusable(error) from error
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise RequestError(f"Another run is writing to {self.path}. Choose another output_dir.") from error
            except OSError:
                pass  # some network file systems cannot lock a folder
            self.remove_partial_files()
            yield
        finally:
            os.close(descriptor)

    def remove_partial_files(self) -> None:
        """Removes what a killed process left half written. The caller must have claimed the folder."""
        for partial in (*self.path.glob(_PARTIAL), *self.path.glob(f".hydra/{_PARTIAL}")):
            remove(partial)

    def _unusable(self, error: OSError) -> ResourceError:
        return ResourceError(f"Cannot use {self.path}: {error.strerror}. Choose another output_dir.")


def save_config(folder: RunFolder, settings: Settings, request: Request, identity: Tree) -> None:
    """Writes `.hydra/` and the copies of the given files, in place of those of an earlier attempt."""
    film, earlier_attempt = request.film, folder.about()
    stale = {*(earlier_attempt or {}).get("files", ())} - {*film.file_names}
    last_window = {"prompt": last_prompt(request.prompt, len(film.windows)), "seed": film.seeds[-1]}
    about: Tree = {"format": FORMAT_VERSION, "identity": identity, "identity_version": IDENTITY_VERSION}
    about |= {"files": film.file_names, "last_window": last_window | {"frames": film.windows[-1].geometry.frames}}
    files = {
        "hydra.yaml": {"hydra": {"runtime": {"choices": settings.choices}}, "h3run": about},  # first, as the claim
        "config.yaml": with_checkout_names(_config_for_replay(settings, request)),
        "overrides.yaml": settings.overrides,
    }
    for name, content in files.items():
        text = yaml.dump(content, Dumper=yaml.CSafeDumper, sort_keys=False, width=120)
        write_text(folder.path / ".hydra" / name, text)
    if settings.choices["pipeline"] == "decode" and settings.run.replay:
        rewrite = user_path(settings.run.replay) / REWRITE
        if rewrite.is_file():  # No stage of that pipeline saves it, and a replay must get the same text.
            write_json(folder.path / REWRITE, read_json(rewrite))
    film.keep_copies(folder.path / FOLDER)
    originals = [copy.original.resolve() for copy in film.copies] + [key.file.path.resolve() for key in film.keyframes]
    for name in [contained_name(name, f"{folder.path}/.hydra/hydra.yaml") for name in stale]:
        if (folder.path / name).resolve() not in originals:
            remove(folder.path / name)


def _config_for_replay(settings: Settings, request: Request) -> Tree:
    """Returns the config with the request as it was resolved, and with paths that work from any folder."""
    config = deepcopy(settings.written)
    for key, path in _local_paths(settings):
        set_value(config, key, literal(str(user_path(path))))
    given = {key: settings.resolved[key] for key in ("shot_list", *_COPIED_KEYS) if key in config}
    replayed = user_path(settings.run.replay) if settings.run.replay else None
    config |= with_original_paths(as_literals(given), replayed) | request.pinned_settings
    if isinstance(config["prompt"], str):
        config["prompt"] = literal(config["prompt"])
    return config


def _local_paths(settings: Settings) -> Iterator[tuple[str, str]]:
    """Yields each key that names an existing file in so many words, with that path."""
    origin = settings.origin
    for key, value in _leaves(settings.written):
        path = readable(value) if isinstance(value, str) else None
        # Asking for a key's kind reads its group's files, so only those that could be paths are asked about.
        if path and not path.startswith("${") and exists(path):
            kind = _kind_of(key, origin.choices.get(key.split(".")[0]), origin.config_dir, origin.search_path)
            if Kind.FILE in kind and not kind & (Kind.CIRCUMSTANCE | Kind.COPIED):
                yield key, path


@lru_cache(maxsize=256)
def _kind_of(key: str, option: str | None, config_dir: str | None, search_path: tuple[str, ...]) -> Kind:
    """Returns a key's kind. A warm process asks once for each `option` of its group, which may have new fields."""
    return ConfigFolders(config_dir, search_path).kind_of(key)


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, object]]:
    """Is like `flatten`, but also goes into lists."""
    if isinstance(value, dict | list):
        for name, item in flatten(value if isinstance(value, dict) else {str(i): item for i, item in enumerate(value)}):
            yield from _leaves(item, f"{key}.{name}" if key else name)
    else:
        yield key, value


def with_original_paths(values: Tree, replayed: Path | None) -> Tree:
    """Returns the settings with absolute paths, and with the originals in place of the replayed run's copies.

    A copy may hold only a song's start, so a later run that needs more must be able to find the original.
    """
    if replayed is None:
        return with_chosen_paths(values, lambda name, path: path)
    originals: dict[str, Path] = {}
    with_chosen_paths(read_yaml(replayed / ".hydra" / "config.yaml"), originals.setdefault)

    def original_of(name: str, path: Path) -> Path:
        return originals.get(path.stem, path) if path.parent == replayed / FOLDER else path

    return with_chosen_paths(values, original_of)


def with_chosen_paths(values: Tree, choose: Choose) -> Tree:
    """Returns the settings with the path that `choose` gives in place of each file that a run keeps a copy of."""
    values = _in_one_node(values, RequestSettings, "", choose)
    if values.get("shot_list"):
        shots = enumerate(values["shot_list"], 1)
        values["shot_list"] = [_in_one_node(shot, Shot, f"shot_{number}_", choose) for number, shot in shots]
    return values


def _in_one_node(values: Tree, settings_class: type, prefix: str, choose: Choose) -> Tree:
    def chosen(key: str, number: int, entry: str) -> str:
        path = path_and_time(entry)[0] if Kind.TIMED in kind_within(settings_class, [key]) else entry
        return literal(f"{choose(f'{prefix}{key}_{number}', user_path(path))}{entry.removeprefix(path)}")

    values = dict(values)
    for key in fields_of_kind(settings_class, Kind.COPIED):
        value = values.get(key)
        if isinstance(value, str):
            values[key] = chosen(key, 1, readable(value))
        elif value:
            values[key] = [chosen(key, number, readable(entry)) for number, entry in enumerate(value, 1)]
    return values
