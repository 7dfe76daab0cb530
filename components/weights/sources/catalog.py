"""The catalog has facts about the released repositories, so that they can be planned for with no network."""

import json
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from components.weights.sources.location import Location


class ReleasedAdapter(NamedTuple):
    size: int
    gated: bool


class ReleasedFile(NamedTuple):
    size: int
    holds: str  # the `model` key that takes it
    config: dict[str, Any] | None = None  # where a transformer differs from the base model
    quantized_bits: float | None = None  # for each weight of a text encoder's layers


def released_adapter(file: Location) -> ReleasedAdapter | None:
    """Returns the catalog's facts about an adapter, or None if it is not listed."""
    facts = _look_up("adapters", file)
    return ReleasedAdapter(**facts) if facts else None


def released_file(file: Location, holds: str) -> ReleasedFile | None:
    """Returns the catalog's facts about a single file, if it is listed for the `model` key in `holds`."""
    facts = _look_up("files", file)
    return ReleasedFile(**facts) if facts and facts["holds"] == holds else None


def released_model(root: Location) -> dict[str, Any] | None:
    """Returns the catalog's facts about a whole model, or None if it is not listed."""
    return _look_up("models", root)


def released_student(transformer: Location) -> dict[str, Any] | None:
    """Returns the catalog's facts about a transformer's folder that is published without the other parts."""
    return _look_up("students", transformer)


def is_released(repository: str) -> bool:
    """Returns whether the catalog lists this repository or a file in it."""
    listed = (*_catalog()["models"], *_catalog()["students"], *_catalog()["adapters"], *_catalog()["files"])
    return any(f"{address}/".startswith(f"{repository}/") for address in listed)


def released_parts() -> dict[str, Any]:
    """Returns the facts about the text encoder and VAEs, which all released models share.

    The sizes leave out the files' small headers.
    """
    return dict(_catalog()["parts"])


def released_config(component: str) -> dict[str, Any]:
    """Returns as much of a component's config as is needed to check a file's header."""
    return dict(_catalog()["configs"][component])


def _look_up(section: str, location: Location) -> dict[str, Any] | None:
    return _catalog()[section].get(str(location)) if location.repository else None


@cache
def _catalog() -> Any:
    return json.loads(Path(__file__).with_suffix(".json").read_text())
