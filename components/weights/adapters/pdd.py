"""Alibaba's PDD adapters are a LoRA, with a bank of output layers that take the place of the model's."""

from dataclasses import dataclass, replace

import numpy as np

from components.h3.config import OUTPUT_LAYERS, TransformerConfig
from components.h3.schedule import MAX_STEPS, Recipe, Schedule, uniform
from components.system.errors import RequestError
from components.system.files import read_json
from components.weights.adapters.settings import AdapterLayer
from components.weights.formats.encodings import Piece, RowMap
from components.weights.formats.header import FLOAT_DTYPES, Header
from components.weights.sources.location import Location
from components.weights.sources.recipes import BASE_SHIFTS

_BANKS = {
    f"{stored_name}.{parameter}": f"{our_name}.{parameter}"
    for stored_name, our_name in zip(("proj_out", "audio_proj_out"), OUTPUT_LAYERS, strict=True)
    for parameter in ("weight", "bias")
}
_SETTINGS = ("pdd_num_steps", "pdd_block_size", "lora_alpha")
_WAY_OUT = "Use the file as alibaba-pai/MiniMax-H3-Acc-LoRAs publishes it."


@dataclass(frozen=True)
class Pdd:
    recipe: Recipe
    banks: dict[str, Piece]  # by the name of the tensor that each replaces, with its heads one after another
    lora: Header  # the rest of the file, which is an ordinary LoRA


def read_pdd(file: Location, header: Header, settings: AdapterLayer, base: TransformerConfig) -> Pdd | None:
    """Splits a PDD adapter into its banks and its LoRA. Returns None for any other adapter."""
    marks = (".lora_down", ".lora_up", "_out.reshape_weight")
    if "pdd_num_steps" not in header.metadata and not any(key.endswith(marks) for key in header.tensors):
        return None
    if not header.tensors.keys() >= _BANKS.keys():
        raise RequestError(
            f"{file} is a converted PDD adapter. Such copies store their output heads as whole layers or as "
            f"differences, and do not say which. {_WAY_OUT}"
        )
    if settings.strength != 1:
        raise RequestError(f"{file.name} is a PDD adapter, whose heads replace the model's. Use adapter.strength=1.")
    metadata = _with_config(file, header.metadata)
    heads, heads_per_step = (_count(file, metadata, key) for key in ("pdd_num_steps", "pdd_block_size"))
    if heads < 2 or heads % heads_per_step:
        raise RequestError(f"{file} cannot share {heads} PDD heads among steps of {heads_per_step}. {_WAY_OUT}")

    banks, shapes = {}, replace(base, output_heads=1).shapes()
    for key, name in _BANKS.items():
        stored, (outputs, *inputs) = header.tensors[key], shapes[name]
        if stored.shape != (heads, outputs, *inputs) or stored.dtype not in FLOAT_DTYPES:
            raise RequestError(f"{file}: {key!r} is no PDD bank of {[heads, outputs, *inputs]} floats. {_WAY_OUT}")
        banks[name] = Piece(replace(stored, shape=(heads * outputs, *inputs)), RowMap(0, np.arange(heads * outputs)))
    schedule = Schedule(uniform(heads // heads_per_step), *BASE_SHIFTS, output_heads=heads)
    lora = replace(header, tensors={k: v for k, v in header.tensors.items() if k not in _BANKS}, metadata=metadata)
    return Pdd(Recipe(file.name, schedule, basis="its PDD settings"), banks, lora)


def _with_config(file: Location, metadata: dict[str, str]) -> dict[str, str]:
    """Adds the settings that the metadata lacks from the config beside the file, where the trainer writes them."""
    if not metadata.keys() >= set(_SETTINGS) and (path := (file.parent / "pdd_config.json").small_file()):
        metadata = {key: str(value) for key, value in read_json(path).items() if key in _SETTINGS} | metadata
    for key in _SETTINGS:
        if key not in metadata:
            raise RequestError(f"{file} is a PDD adapter with no {key} in its metadata or pdd_config.json. {_WAY_OUT}")
    return metadata


def _count(file: Location, metadata: dict[str, str], key: str) -> int:
    text = metadata[key]
    if not (text.isdecimal() and len(text) < 10 and 1 <= int(text) <= MAX_STEPS):
        raise RequestError(f"{file} gives {key} as {text!r:.40}, which is no count of PDD heads. {_WAY_OUT}")
    return int(text)
