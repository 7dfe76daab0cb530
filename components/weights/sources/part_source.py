"""This module finds the text encoder's or a VAE's files and config: in the model's folder, another, or one file.

Other libraries build these networks from their configs. So a config is checked here, where a slip in it can be named.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from components.cache import migrations
from components.h3.config import AUDIO_CHANNELS, VIDEO_CHANNELS
from components.system.errors import RequestError
from components.system.files import read_json
from components.weights.formats.encodings import Piece
from components.weights.formats.header import Header, read_numbers
from components.weights.formats.metadata import check_config, check_notes, json_object, not_understood
from components.weights.formats.parts import (
    GATE_FIRST,
    PARTS,
    ComponentName,
    Part,
    PartName,
    belongs_to,
    resolve_part,
    stored_tensors,
)
from components.weights.sources.location import Location, find_shards, required

_LAYER = re.compile(r"(layers|blocks)\.\d+\.")
_STATISTICS = ("latents_mean", "latents_std")

# What a file's metadata may say, with the key of the config that each note overrides.
_VAE_NOTES = ("minimax_h3_video_vae", "minimax_h3_audio_vae")  # ComfyUI's copies of MiniMax's configs
_NOTED = {"vae_clip_length": "clip_length", "vae_token_drop": "token_drop", **{key: key for key in _STATISTICS}}
_NOTED_OF_DECODER = {
    "heads": "decoder_num_attention_heads",
    "dim_head": "decoder_attention_head_dim",
    "rope_theta": "decoder_rope_theta",
    "rope_dim_ratio": "decoder_rope_dim_ratio",
}
_ENCODER_NOTE, _ENCODER_OUTPUT = "minimax_h3_te", "unnormalized_hidden_after_layer_50"

# What a config may say.
_LATENT_CHANNELS = {"vae": VIDEO_CHANNELS, "audio_vae": AUDIO_CHANNELS}
_PATCHING = {"patch_size": 16, "merge_size": 2}
_VAE_KEYS = ("latent_channels", *_STATISTICS, "quantization_config")
_KNOWN_KEYS = {
    "vae": (
        *("in_channels", "out_channels", "block_out_channels", "layers_per_block", "norm_num_groups", "norm_eps"),
        *("spatial_downsample_factors", "temporal_downsample_factors", "spatial_padding_mode", "decoder_num_layers"),
        *("decoder_num_attention_heads", "decoder_attention_head_dim", "decoder_num_register_tokens", GATE_FIRST),
        *("decoder_ffn_mult", "decoder_rope_theta", "decoder_rope_dim_ratio", "decoder_norm_eps", *_VAE_KEYS),
    ),
    "audio_vae": (
        *("encoder_dim", "encoder_rates", "latent_dim", "decoder_dim", "decoder_rates", "decoder_kernel_sizes"),
        *("num_attention_heads", "resblock_kernel_sizes", "resblock_dilation_sizes", "sampling_rate", *_VAE_KEYS),
    ),
}
_CHUNKING: dict[str, tuple[object, ...]] = {"clip_length": (17,), "token_drop": (3,)}
# What only one of the two back ends' libraries would follow.
_ENCODER_SECTIONS: dict[str, dict[str, tuple[object, ...]]] = {
    "text_config": {"hidden_act": ("silu",), "attention_bias": (False,)},
    "vision_config": {"hidden_act": ("gelu_pytorch_tanh",)},
}


@dataclass(frozen=True)
class PartSource:
    """This describes the files of one part of the model, such as the video decoder, and can open them."""

    files: dict[Location, int]  # with their sizes
    weights: int  # the parameters that a run uses
    open: Callable[[], Part]
    reading: str | None = None  # goes into cache keys; see `cache.migrations`
    quantized_bits: float | None = None  # what a weight of its quantized matrices takes, with its scales


def open_part(
    name: PartName, location: Location, model_folder: Location, model_config: dict[str, Any] | None = None
) -> PartSource:
    """Reads the headers and the config of one part of the model.

    Files without a config use the one in `model_folder`, or `model_config` if that is given.
    """
    component = PARTS[name][0]
    config = part_config(component, location, model_folder, model_config)
    stem = "model" if component == "text_encoder" else "diffusion_pytorch_model"
    files = [location] if location.is_file() else find_shards(location, partial(belongs_to, name), stem)

    def resolve() -> Part:
        headers = [file.header() for file in files]
        part = resolve_part(str(location), name, headers, _with_file_metadata(str(location), config, headers))
        _check_library_config(str(location), part.config, component)
        return part

    part = resolve()
    return PartSource(
        files={file: file.size() for file in files},
        weights=sum(prod(tensor.shape) for tensor in part.tensors.values()),
        # Markers and statistics lie beyond the headers, so a file that is still to come is looked at again.
        open=(lambda: part) if all(file.is_downloaded() for file in files) else cache(resolve),
        reading=migrations.part_reading(part),
        quantized_bits=_quantized_bits(part),
    )


def part_config(
    component: ComponentName, location: Location, model_folder: Location, model_config: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Returns a component's config. A single file takes only the keys on storage from the config beside it."""
    if location == model_folder or (not location.is_file() and (location / "config.json").small_file()):
        return read_config(required(location / "config.json"), component)
    config = read_config(required(model_folder / "config.json"), component) if model_config is None else model_config
    beside = (location.parent / "config.json").small_file() if location.is_file() else None
    file_config = read_json(beside) if beside else {}
    about_storage = {key for key in (*config, *file_config) if "quantiz" in key or key == GATE_FIRST}
    architecture = {key: value for key, value in config.items() if key not in about_storage}
    storage = {key: value for key, value in file_config.items() if key in about_storage}
    return architecture | storage


def read_config(file: Path, kind: str) -> dict[str, Any]:
    """Reads and checks a config. `kind` is the name of its folder in the released layout."""
    config = read_json(file)
    _check_library_config(str(file), config, kind)
    return config


def _with_file_metadata(name: str, config: dict[str, Any], headers: Sequence[Header]) -> dict[str, Any]:
    """Returns the config, overridden by what the files say about themselves."""
    config = dict(config)
    for header in headers:
        notes = {
            key: json_object(name, key, header.metadata[key])
            for key in header.metadata.keys() & {_ENCODER_NOTE, *_VAE_NOTES}
        }
        output = notes.pop(_ENCODER_NOTE, {}).get("output", _ENCODER_OUTPUT)
        if output != _ENCODER_OUTPUT:
            raise not_understood(name, "output", output, _ENCODER_NOTE)
        for note in notes.values():
            config |= {config_key: note[key] for key, config_key in _NOTED.items() if key in note}
            match note:
                case {"source_config": {"vit_decoder_kwargs": dict(decoder)}}:
                    config |= {
                        config_key: decoder[key] for key, config_key in _NOTED_OF_DECODER.items() if key in decoder
                    }
        for key in header.tensors.keys() & _STATISTICS:
            values, stated = read_numbers(header.tensors[key]), config.get(key) or []
            # Where they agree, the tensor is only a rounded copy.
            if values is not None and not (len(values) == len(stated) and np.allclose(values, stated, 1e-2, 1e-4)):
                config[key] = values.tolist()
    return config


def _quantized_bits(part: Part) -> float | None:
    """Returns the average bits for each weight of the layers' matrices, or None if none is quantized."""
    matrices = [tensor for name, tensor in part.tensors.items() if _LAYER.search(name) and len(tensor.shape) == 2]
    if not any(isinstance(matrix, Piece) and matrix.encoding for matrix in matrices):
        return None
    stored = {tensor for matrix in matrices for tensor in stored_tensors(matrix)}
    return 8 * sum(tensor.nbytes for tensor in stored) / sum(prod(matrix.shape) for matrix in matrices)


def _check_library_config(name: str, config: dict[str, Any], kind: str) -> None:
    """Refuses a config that is malformed, or that sets something which we would not follow."""
    if fault := next(_faults(config, kind), None):
        raise RequestError(f"{name} {fault}. Mend it or download it again.")
    if kind in _KNOWN_KEYS:
        check_config(name, config, _KNOWN_KEYS[kind], _CHUNKING)
    if kind == "text_encoder":  # transformers writes dozens of keys for generating text, so most are free text here
        check_notes(name, config, known=["quantization_config"])
        for key, only in _ENCODER_SECTIONS.items():
            if isinstance(section := config.get(key), dict):
                check_notes(name, section)
                check_config(name, section, section, only)


def _faults(config: dict[str, Any], kind: str) -> Iterator[str]:
    """Yields what is malformed in a config, as the rest of a sentence that starts with its name."""
    yield from (f"has the number {key} in quotes" for key in _quoted_numbers(config, ""))
    if kind in _LATENT_CHANNELS:
        channels = _LATENT_CHANNELS[kind]
        for key in _STATISTICS:
            values = config.get(key)
            if values is not None and not (isinstance(values, list) and len(values) == channels):
                yield f"must list {channels} numbers as {key}"
    if kind == "processor":
        for key, value in _PATCHING.items():
            if config.get(key) != value:
                yield f"must give {key} as {value}"


def _quoted_numbers(value: object, key: str) -> Iterator[str]:
    """Yields the keys, at any depth, whose value is a number written as a string."""
    if isinstance(value, dict):
        yield from (found for name, item in value.items() for found in _quoted_numbers(item, name))
    elif isinstance(value, list):
        yield from (found for item in value for found in _quoted_numbers(item, key))
    elif isinstance(value, str) and not key.endswith("version") and re.fullmatch(r"-?\d+(\.\d*)?(e-?\d+)?", value):
        yield key
