"""This module reads runs as earlier releases wrote them. `components/cache/migrations.py` does so for the cache."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from pathlib import Path

from components.request.copies import FOLDER
from components.request.prompt import last_prompt
from components.request.settings import REMOVED_KEYS, RequestSettings, RunSettings
from components.system.files import contained_name, read_yaml
from pipelines.config.folders import SHIPPED_GROUPS
from pipelines.config.overrides import Tree, flatten, readable
from pipelines.runs.folder import IDENTITY_VERSION, RunFolder
from pipelines.runs.record import Record


def saved_identity(folder: RunFolder, about: Tree, current: Tree, by_replaying: Callable[[], Tree]) -> Tree:
    """Returns a run's identity in today's form. What its release did not record is taken to be as in `current`."""
    version = _identity_version(about)
    if version == 0:
        return by_replaying() | {key: value for key, value in current.items() if key.startswith("pipeline.")}
    identity = dict(about["identity"])
    if version == 1:
        identity |= _users_keys(read_yaml(folder.path / ".hydra" / "config.yaml"), current)
        if "pipeline.stages" in identity:
            identity["pipeline.stages"] = [_stage_entry(*entry) for entry in identity["pipeline.stages"]]
    return identity


def without_rewrite_wire(node: Tree) -> Tree:
    """Returns a stage as it was wired before there was a stage `rewrite`, which is how a run's identity knows it."""
    reads = node.get("reads") if isinstance(node, dict) else None
    if isinstance(reads, dict) and reads.get("prompt") == "rewrite":
        return node | {"reads": reads | {"prompt": "plan.request.prompt"}}
    return node


def folders_named_otherwise(references: Path) -> Iterator[RunFolder]:
    """Yields the reference runs whose folders are not named by today's form of their identity."""
    for folder in map(RunFolder, references.glob("*")):
        about = folder.about()
        if about is not None and _identity_version(about) < IDENTITY_VERSION:
            yield folder


def current_values(saved: Tree) -> Tree:
    """Returns a run's saved settings without those that no longer exist, and with those that give its old result."""
    values = {key: value for key, value in saved.items() if key not in REMOVED_KEYS}
    if "remake_earlier" not in saved:  # A continued video passed through the VAEs, and a song began with the film.
        values |= {"remake_earlier": True} if saved.get("continue_from") else {}
        values |= {"soundtrack_start": 0} if saved.get("soundtrack") else {}
    return values


def files_written(folder: Path, about: Tree) -> list[str]:
    """Returns the pictures and copies that a run wrote. Without a list, all that are there count as its own."""
    if "files" in about:
        return [contained_name(name, f"{folder}/.hydra/hydra.yaml") for name in about["files"]]
    return [
        str(file.relative_to(folder)) for pattern in ("*_frame.png", f"{FOLDER}/*") for file in folder.glob(pattern)
    ]


def may_have_used(about: Tree, digest: str) -> bool:
    """Says whether a run used the file with this digest. One that kept only a hash of its identity cannot say no."""
    return _identity_version(about) == 0 or digest in str(about["identity"])


def predates_scores(record: Record) -> bool:
    """Says whether a run is from before there was a group `scores`."""
    return not record["choices"].get("scores")


def last_window(about: Tree, values: Tree) -> Tree:
    """Returns the prompt, the seed and the frames of a run's last window. `values` are its saved settings."""
    if "last_window" in about:
        return dict(about["last_window"])
    windows = values.get("windows") or 1
    prompt = last_prompt(readable(str(values["prompt"])), windows)
    return {"prompt": prompt, "seed": values["seed"] + windows - 1, "frames": values["frames"]}


def for_newer_keys(saved: Tree, defaults: Tree) -> list[str]:
    """Returns the overrides that give each setting that was added after the run the value that reproduces it.

    That is the default of its field, whatever an option's file says today, so the key is deleted from the config.
    """
    newer = [key for key in defaults if not {key, key.rpartition(".")[0]} & saved.keys()]
    return [f"~{key}" for key in newer if defaults[key] is not None and not key.startswith("model.adapters.")]


def _identity_version(about: Tree) -> int:
    """Returns the form of a run's identity.

    Form 0 is only a hash. Form 1 spells out the standard stages, and leaves out the user's own keys.
    """
    return int(about.get("identity_version", 1)) if "identity" in about else 0


def _users_keys(config: Tree, current: Tree) -> Tree:
    known = {
        *SHIPPED_GROUPS,
        *REMOVED_KEYS,
        *(field.name for kind in (RequestSettings, RunSettings) for field in fields(kind)),
    }
    added = {key: value for key, value in config.items() if key not in known}
    values = dict(flatten(added | {"pipeline": config.get("pipeline", {})}))
    values = {key: readable(value) if isinstance(value, str) else value for key, value in values.items()}
    # Neither the option of a user's group nor the value of an interpolation was recorded.
    unrecorded = [key for key in current if key in added.keys() - values.keys() or "${" in str(values.get(key))]
    return values | {key: current[key] for key in unrecorded}


def _stage_entry(name: str, target: str, *wiring: object) -> Sequence[object]:
    return [name] if target.startswith("pipelines.stages.") else [name, target, *wiring]
