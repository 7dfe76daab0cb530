"""This module reads a run's saved settings and finds its given files, for a job that replays or continues it."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from components.media.pictures import Fit
from components.request.copies import FOLDER, source_of
from components.request.earlier import main_file
from components.request.keyframes import digest_on_canvas
from components.request.settings import REPLACED_BY
from components.system.errors import RequestError
from components.system.fields import Kind
from components.system.files import read_yaml, user_path
from pipelines.config.composer import Composer
from pipelines.config.folders import CIRCUMSTANCE_GROUPS, SHIPPED_GROUPS, ConfigFolders
from pipelines.config.overrides import (
    Tree,
    flatten,
    key_of,
    literal,
    readable,
    require_no_code,
    to_override,
)
from pipelines.runs import migrations
from pipelines.runs.folder import FORMAT_VERSION, with_chosen_paths

_FILM_ENDS = ("first_frame", "last_frame")  # The run's folder shows these itself, and needs no other copy.


@dataclass(frozen=True)
class GivenFiles:
    """Finds the files that a run was given, for a later run that takes over its settings."""

    folder: Path
    about: Tree
    canvas: tuple[int, int]
    fit: Fit
    prefers_originals: bool  # A copy holds only what the run used, which may be too little for another request.

    def found(self, values: Tree) -> Tree:
        """Returns the settings with each path pointing at the content that the run had."""
        values = with_chosen_paths(values, self._choose)
        for key in _FILM_ENDS:
            if values.get(key):
                original = user_path(readable(str(values[key])))
                values[key] = literal(str(self._better_of(self.folder / f"{key}.png", original, is_keyframe=True)))
        return values

    def _choose(self, name: str, original: Path) -> Path:
        copies = (self.folder / file for file in migrations.files_written(self.folder, self.about))
        copy = next((file for file in copies if file.parent.name == FOLDER and file.stem == name), None)
        return self._better_of(copy, original, is_keyframe="frame" in name)

    def _better_of(self, copy: Path | None, original: Path, is_keyframe: bool) -> Path:
        if copy is not None and copy.exists():
            return original if self.prefers_originals and self._is_unchanged(original, is_keyframe) else copy
        if self._is_unchanged(original, is_keyframe):
            return original
        fate = "has changed since" if original.exists() else "is gone"
        raise RequestError(
            f"{original} {fate}, and {self.folder} no longer has its copy of it. "
            "Put either back, or name a file on the command line."
        )

    def _is_unchanged(self, original: Path, is_keyframe: bool) -> bool:
        """Says whether a file is still the one that the run was given.

        A run's identity holds the digest of each file, or for a keyframe that of its pixels on the canvas.
        """
        try:
            if not (original.is_file() or original.is_dir()):  # Reading a pipe could block forever.
                return False
            if is_keyframe:
                digest = digest_on_canvas(original, self.canvas, self.fit)
            else:
                digest = source_of(main_file(original)).digest
        except (RequestError, OSError):
            return False
        return migrations.may_have_used(self.about, digest)


@dataclass
class RecordedRun:
    """Holds the options that a run chose, and its values by dotted key. Its `_target_`s are never used."""

    folder: Path
    about: Tree
    choices: Tree
    values: Tree
    canvas: tuple[int, int]

    def overrides(self, composer: Composer, typed: Collection[str], prefers_originals: bool) -> list[str]:
        """Returns the overrides that give these choices and values, but for the keys in `typed`."""

        def is_left_alone(key: str) -> bool:
            return not any(new in (key, REPLACED_BY.get(key)) or key.startswith(f"{new}.") for new in typed)

        chosen = [f"{group}={option}" for group, option in self.choices.items() if is_left_alone(group)]
        defaults = dict(flatten(composer.composed(tuple(chosen)).tree))
        replayed = {key: value for key, value in defaults.items() if _is_replayed(key, composer.folders)}
        deleted = [word for word in migrations.for_newer_keys(self.values, replayed) if is_left_alone(key_of(word))]
        known = {name for key in defaults for name in (key, key.rpartition(".")[0])}
        files = self.given_files(prefers_originals)
        values = files.found({key: value for key, value in self.values.items() if is_left_alone(key)})
        kept = [
            to_override(key if key in known else f"+{key}", value, interpolations=True) for key, value in values.items()
        ]
        return [*chosen, *deleted, *kept]

    def given_files(self, prefers_originals: bool) -> GivenFiles:
        return GivenFiles(self.folder, self.about, self.canvas, self.values.get("fit", "crop"), prefers_originals)

    def use_default_decoder(self, composer: Composer) -> None:
        """Forgets the run's decoder. A draft's latents are decoded in full, unless the user says otherwise."""
        self.choices["decoder"] = composer.composed(()).choices["decoder"]
        self.values = {key: value for key, value in self.values.items() if not key.startswith("decoder.")}


def read_run(folder: Path, composer: Composer) -> RecordedRun:
    """Reads a run's saved choices and values, and refuses any that could name code."""
    about_file = folder / ".hydra" / "hydra.yaml"
    if not about_file.is_file():
        raise RequestError(f"{folder} is not the folder of a run: it has no .hydra/hydra.yaml.")
    about, config = read_yaml(about_file), read_yaml(folder / ".hydra" / "config.yaml")
    try:
        version = about["h3run"]["format"]
        if version != FORMAT_VERSION:
            raise RequestError(f"{folder} is in format {version}, from a newer h3run. Upgrade to open it.")
        saved_choices = dict(about["hydra"]["runtime"]["choices"])
    except (KeyError, TypeError) as error:
        raise RequestError(f"{about_file} is damaged: it lacks {error}.") from error
    if lost := [group for group in SHIPPED_GROUPS if group in config and not saved_choices.get(group)]:
        raise RequestError(f"{about_file} is damaged: it lacks {lost[0]!r}.")

    # A group that is newer than the run gets its plain default, and not what a hardware option makes of it today.
    choices = composer.composed(()).choices | {group: option for group, option in saved_choices.items() if option}
    groups = [group for group in composer.folders.groups if group not in CIRCUMSTANCE_GROUPS]
    values = migrations.current_values(dict(flatten(config)))
    values = {key: value for key, value in values.items() if _is_replayed(key, composer.folders)}
    for key, value in values.items():
        require_no_code(key, value, str(folder / ".hydra" / "config.yaml"))
    chosen = {group: choices[group] for group in groups if choices.get(group)}
    return RecordedRun(folder, about["h3run"], chosen, values, (config.get("width", 0), config.get("height", 0)))


def _is_replayed(key: str, folders: ConfigFolders) -> bool:
    root = key.partition(".")[0]
    return root not in (*CIRCUMSTANCE_GROUPS, "hydra") and Kind.CIRCUMSTANCE not in folders.kind_of(key)
