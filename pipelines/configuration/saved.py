"""A run's `.hydra/` folder, and replaying a run from it."""

import hashlib
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import yaml

from components.errors import RequestError
from components.files import MAX_JSON_BYTES, read_text, user_path, write_text
from components.weights.cache.store import cache_key
from pipelines.configuration.overrides import GROUPS, flatten, key_of, literal, readable, to_override
from pipelines.configuration.settings import Settings
from pipelines.request import Request

FORMAT_VERSION = 1

# These say where and how a run is carried out, not what it makes. A replay takes them afresh.
_CIRCUMSTANCES = (
    *("output_dir", "cache_dir", "replay", "dry_run", "progress", "weight_cache", "prompt_cache", "keep_loaded"),
    *("logger", "pipeline", "model.download_again"),
)
_REPLACED_BY = {"prompt": "prompt_file", "frames": "duration", "width": "aspect_ratio", "height": "aspect_ratio"}


def pinned_config(settings: Settings, request: Request) -> dict[str, Any]:
    """The config with the request as it was resolved, and with paths that work from any folder."""
    config = deepcopy(settings.unresolved)
    geometry = request.geometry
    config |= {
        "prompt": literal(request.prompt),
        "width": geometry.width,
        "height": geometry.height,
        "frames": geometry.frames,
    }
    config |= {"prompt_file": None, "keyframe_opening": False, "aspect_ratio": None, "duration": None}
    paths = [
        (config["model"], "path", settings.model.path),
        (config["model"], "transformer", settings.model.transformer),
    ]
    layers = config["adapter"].get("layers", [config["adapter"]])
    paths += [(node, "path", layer.path) for node, layer in zip(layers, settings.adapters, strict=True)]
    for node, key, path in paths:
        if path and not readable(node[key]).startswith("${") and user_path(path).exists():
            node[key] = literal(str(user_path(path)))
    return config


def fingerprint(settings: Settings, request: Request) -> str:
    """Equal for two runs that make the same thing in the same way."""
    values = {key: value for key, value in _own_values(pinned_config(settings, request)) if not key.endswith("_frame")}
    pictures = {frame.anchor: hashlib.sha256(frame.pixels.tobytes()).hexdigest() for frame in request.keyframes}
    kinds = {"vsa": settings.attention.name, "quantization": settings.quantization.name}
    return cache_key(values=values, pictures=pictures, kinds=kinds)


def config_files(settings: Settings, request: Request) -> dict[str, object]:
    about = {"format": FORMAT_VERSION, "fingerprint": fingerprint(settings, request)}
    return {
        "config.yaml": pinned_config(settings, request),
        "overrides.yaml": settings.overrides,
        "hydra.yaml": {"hydra": {"runtime": {"choices": settings.choices}}, "h3run": about},
    }


def save_config(folder: Path, files: dict[str, object]) -> None:
    for name, content in files.items():
        write_text(folder / ".hydra" / name, yaml.safe_dump(content, sort_keys=False, width=120))


def saved_fingerprint(folder: Path) -> str | None:
    try:
        return str(_read_yaml(folder / ".hydra" / "hydra.yaml")["h3run"]["fingerprint"])
    except (RequestError, KeyError, TypeError):
        return None


def with_replay(overrides: Sequence[str]) -> list[str]:
    """If the overrides replay or decode a run: its recorded choices and values, under what the user now says."""
    given = {key_of(override): readable(override.partition("=")[2]) for override in overrides}
    decoding = given.get("pipeline") == "decode"
    source = given.get("replay", given.get("output_dir") if decoding else None)
    if source in (None, "null"):
        if decoding:
            raise RequestError("pipeline=decode needs the folder of the run to finish: give it as output_dir.")
        return list(overrides)
    if given.get("experiment", "null") != "null":
        raise RequestError(
            "A replay's recorded settings would override the experiment. Name the groups to change instead."
        )
    folder = user_path(str(source))
    recorded = {**_recorded(folder), "replay": literal(str(folder))}

    def is_superseded(key: str) -> bool:
        return any(key == own or key.startswith(f"{own}.") or _REPLACED_BY.get(key) == own for own in given)

    kept = [to_override(key, value, interpolations=True) for key, value in recorded.items() if not is_superseded(key)]
    return [*kept, *overrides]


def _recorded(folder: Path) -> dict[str, Any]:
    if not (folder / ".hydra" / "hydra.yaml").is_file():
        raise RequestError(f"{folder} is not the folder of a run: it has no .hydra/hydra.yaml.")
    about, config = (_read_yaml(folder / ".hydra" / name) for name in ("hydra.yaml", "config.yaml"))
    try:
        if about["h3run"]["format"] != FORMAT_VERSION:
            raise RequestError(
                f"{folder} is in format {about['h3run']['format']}, from a newer h3run. Upgrade to open it."
            )
        choices = {group: about["hydra"]["runtime"]["choices"][group] for group in GROUPS if group != "experiment"}
    except (KeyError, TypeError) as error:
        raise RequestError(f"{folder / '.hydra' / 'hydra.yaml'} is damaged: it lacks {error}.") from error
    recorded = dict(_own_values(choices)) | dict(_own_values(config))
    for key in ("first_frame", "last_frame"):
        if recorded.get(key) and (folder / f"{key}.png").is_file():
            recorded[key] = literal(str(folder / f"{key}.png"))
    return recorded


def _own_values(config: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(key, value) for key, value in flatten(config) if not {key, key.partition(".")[0]} & {*_CIRCUMSTANCES}]


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(read_text(path, MAX_JSON_BYTES))
    except yaml.YAMLError as error:
        raise RequestError(f"{path} is not valid YAML: {' '.join(str(error).split())}.") from error
    if not isinstance(content, dict):
        raise RequestError(f"{path} must hold keys and values.")
    return content
