"""Checking the configs that other libraries are built from, so that a slip in one is named before anything loads."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from components.errors import RequestError
from components.files import read_json
from components.h3.config import AUDIO_CHANNELS, VIDEO_CHANNELS

_LATENT_CHANNELS = {"vae": VIDEO_CHANNELS, "audio_vae": AUDIO_CHANNELS}
_PATCHING = {"patch_size": 16, "merge_size": 2}


def read_config(file: Path) -> dict[str, Any]:
    config = read_json(file)
    if fault := next(_faults(config, file.parent.name), None):
        raise RequestError(f"{file} {fault}. Mend it or download it again.")
    return config


def _faults(config: dict[str, Any], folder: str) -> Iterator[str]:
    yield from (f"has the number {key} in quotes" for key in _quoted_numbers(config, ""))
    for key in ("latents_mean", "latents_std") if folder in _LATENT_CHANNELS else ():
        values, channels = config.get(key), _LATENT_CHANNELS[folder]
        if values is not None and not (isinstance(values, list) and len(values) == channels):
            yield f"must list {channels} numbers as {key}"
    for key, value in _PATCHING.items() if folder == "processor" else ():
        if config.get(key) != value:
            yield f"must give {key} as {value}"


def _quoted_numbers(value: object, key: str) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (found for name, item in value.items() for found in _quoted_numbers(item, name))
    elif isinstance(value, list):
        yield from (found for item in value for found in _quoted_numbers(item, key))
    elif isinstance(value, str) and not key.endswith("version") and re.fullmatch(r"-?\d+(\.\d*)?(e-?\d+)?", value):
        yield key
