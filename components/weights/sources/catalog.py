"""Facts about the released repositories, so that they can be planned for with no network."""

import json
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from components.weights.sources.location import Location


class ReleasedAdapter(NamedTuple):
    size: int
    gated: bool


def released_adapter(file: Location) -> ReleasedAdapter | None:
    facts = _catalog()["adapters"].get(str(file)) if file.repository else None
    return facts and ReleasedAdapter(**facts)


def released_model(root: Location) -> dict[str, Any] | None:
    facts: dict[str, Any] | None = _catalog()["models"].get(str(root)) if root.repository else None
    return facts


def released_parts() -> dict[str, Any]:
    """The text encoder and VAEs, which every released model shares. Sizes leave out the files' small headers."""
    return dict(_catalog()["parts"])


@cache
def _catalog() -> Any:
    return json.loads(Path(__file__).with_suffix(".json").read_text())
