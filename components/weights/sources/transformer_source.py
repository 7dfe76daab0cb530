"""Finding a transformer's files in any published layout."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from components.cache import migrations
from components.cache.migrations import keyed_fields as keyed_fields
from components.cache.migrations import keyed_reading as keyed_reading
from components.h3.config import TransformerConfig
from components.system.errors import RequestError, ResourceError
from components.system.files import read_json
from components.weights.formats.checkpoint import (
    GATE_FIRST,
    Checkpoint,
    QkvOrder,
    is_transformer_config,
    resolve_checkpoint,
)
from components.weights.formats.encodings import AFFINE_GROUP, Affine
from components.weights.formats.header import FLOAT_DTYPES, Header, read_bytes, read_numbers
from components.weights.formats.metadata import check_config, check_notes
from components.weights.formats.qkv_order import find_qkv_order
from components.weights.sources.location import Location, find_shards
from components.weights.sources.recipes import Task, named_task

if TYPE_CHECKING:
    pass


MLX_WEIGHTS, MLX_MANIFEST = "mlx_h3_dit.safetensors", "mlx_h3_dit.json"
REF2VA_CURVE_SHA256 = "c02a6c11888297688c1e6278185ea1f947023acfc69f9003bbcdcec9a229a8e7"


@dataclass(frozen=True)
class TransformerSource:
    """This describes a transformer's files, as far as their headers and configs tell."""

    location: Location
    files: dict[Location, int]  # with their sizes
    config: TransformerConfig
    qkv_order: QkvOrder
    checkpoint: Callable[[], Checkpoint]  # deferred, since a converted hub model runs without its source
    baked_timesteps: tuple[float, ...] = ()
    packed_bits: int | None = None  # of an MLX conversion
    warnings: tuple[str, ...] = ()  # what had to be guessed, which planning refuses except in a replay
    stated_task: Task | None = None  # the user's word, which goes before the name
    reading: str | None = None  # goes into cache keys; see `cache.migrations`
    stored_bits: float = 16  # for each weight of its first attention matrix

    @cached_property
    def task(self) -> Task:
        """Returns the task that it was trained for, judging by its name or by a pruned file's AdaLN table."""
        if named := self.stated_task or named_task(self.location):
            return named
        if self.config.adaln != "pruned" or not all(file.is_downloaded() for file in self.files):
            return "FL2VA"
        for piece in self.checkpoint().pieces.get("adaln_curve", ()):
            curve = read_bytes(Path(piece.stored.file), piece.stored.offset, piece.stored.nbytes)
            if hashlib.sha256(curve).hexdigest() == REF2VA_CURVE_SHA256:
                return "Ref2VA"
        return "FL2VA"

    def baked_index(self, timestep: float) -> int | None:
        """Returns a timestep's place among the baked ones, which converters round by up to 1e-7."""
        return next((i for i, baked in enumerate(self.baked_timesteps) if abs(baked - timestep) < 1e-6), None)


def open_transformer(location: Location, qkv_order: Literal["auto", "stacked", "interleaved"]) -> TransformerSource:
    """Reads the headers and configs at a location. The weights need not be downloaded yet."""
    if location.name == MLX_MANIFEST:
        location = location.parent
    folder = location.parent if location.is_file() else location
    is_conversion = location.name == MLX_WEIGHTS or (not location.is_file() and (folder / MLX_MANIFEST).small_file())
    manifest = _mlx_manifest(folder / MLX_MANIFEST) if is_conversion else {}
    if manifest:
        files = [folder / MLX_WEIGHTS]
    elif location.is_file():
        files = [location]
    else:
        files = find_shards(location)
    headers = {file: file.header() for file in files}
    tensors = {key: stored for header in headers.values() for key, stored in header.tensors.items()}
    metadata = [header.metadata for header in headers.values()]
    settings = manifest.get("config") or _embedded_config(location, headers[files[0]]) or _config_beside(folder)

    warnings: tuple[str, ...] = ()
    order: QkvOrder = "stacked" if qkv_order == "auto" else qkv_order
    checkpoint = resolve_checkpoint(str(location), tensors, settings, order, metadata)
    if qkv_order == "auto" and any(".attn.qkv_proj.weight" in key for key in tensors):
        order, doubt = find_qkv_order(str(location), location.is_file(), checkpoint, settings, metadata[0])
        if doubt:
            warnings = (doubt,)
        if order != "stacked":
            checkpoint = resolve_checkpoint(str(location), tensors, settings, order, metadata)
    encoding = checkpoint.pieces["blocks.0.out.weight"][0].encoding
    return TransformerSource(
        location=location,
        files={file: file.size() for file in files},
        config=checkpoint.config,
        qkv_order=order,
        checkpoint=lambda: checkpoint,
        baked_timesteps=_baked_timesteps(location, manifest, checkpoint),
        packed_bits=encoding.bits if isinstance(encoding, Affine) else None,
        warnings=warnings,
        reading=migrations.transformer_reading(checkpoint),
        stored_bits=checkpoint.pieces["blocks.0.qkv.weight"][0].weight.bits,
    )


def check_payload(source: TransformerSource) -> None:
    """Makes the checks that need a few bytes beyond the headers, once the files are downloaded."""
    checkpoint = source.checkpoint()
    for marker in checkpoint.markers():
        marker.read()
    if checkpoint.rope and (stored := read_numbers(checkpoint.rope)) is not None:
        theta, count = checkpoint.config.rope_theta, checkpoint.config.rope_freqs
        if len(stored) != count or not np.allclose(stored, theta ** (-np.arange(count) / count), rtol=1e-2, atol=0):
            raise RequestError(
                f"{source.location} has a 'rope.inv_freq' that rope_theta={theta:g} does not give. "
                "Put a config.json with its rope_theta beside it."
            )


def require_source(source: TransformerSource) -> TransformerSource:
    """Returns the source, which is needed to repair a damaged entry, or refuses if it was deleted."""
    if not all(file.is_downloaded() for file in source.files):
        raise ResourceError(
            f"A cache entry was damaged, and its source in {source.location} was deleted. "
            "Run again with model.download_again=true."
        )
    return source


def _embedded_config(location: Location, header: Header) -> dict[str, Any]:
    """Returns the config that ComfyUI stores in a file's metadata, if there is one."""
    try:
        config = dict(json.loads(header.metadata["config"]))
        config = dict(config.get("transformer", config))
    except (KeyError, ValueError, TypeError, RecursionError):
        return {}  # the key is ComfyUI's; other tools use it for other things
    return _about_the_transformer(location, config)


def _config_beside(folder: Location) -> dict[str, Any]:
    path = (folder / "config.json").small_file()
    return _about_the_transformer(folder / "config.json", read_json(path)) if path else {}


def _about_the_transformer(file: Location, config: dict[str, Any]) -> dict[str, Any]:
    """Returns a transformer's config whole. Of any other config, it keeps only the keys on storage."""
    if is_transformer_config(config):
        return config
    stated = {key: config[key] for key in config.keys() & {"quantization_config", GATE_FIRST}}
    check_notes(str(file), config, known=stated)
    return stated


def _mlx_manifest(file: Location) -> dict[str, Any]:
    if (path := file.small_file()) is None:
        raise ResourceError(
            f"{file} is missing, so the conversion beside it is incomplete. Convert or download it again."
        )
    manifest = read_json(path)
    if manifest.get("format_version") != 1 or not isinstance(manifest.get("config"), dict):
        raise RequestError(
            f"{file} has format_version {manifest.get('format_version')!r}. Only version 1, with its config, is "
            "supported: use an int8, int6 or int4 conversion."
        )
    if isinstance(quantization := manifest.get("quantization"), dict):
        check_config(str(file), quantization, ["bits"], {"mode": ("affine",), "group_size": (AFFINE_GROUP,)})
    check_notes(str(file), manifest, known=["quantization", "quantized_keys"])
    return manifest


def _baked_timesteps(location: Location, manifest: dict[str, Any], checkpoint: Checkpoint) -> tuple[float, ...]:
    """Returns the timesteps of an MLX conversion's AdaLN tables, after checking the tables' shapes."""
    if checkpoint.config.adaln != "baked":
        return ()
    cache = manifest.get("adaln_cache")
    timesteps = cache.get("timesteps") if isinstance(cache, dict) else None
    if not isinstance(timesteps, list) or not all(type(timestep) in (int, float) for timestep in timesteps):
        raise RequestError(f"{location} has baked AdaLN tables, but its {MLX_MANIFEST} does not list their timesteps.")
    config = checkpoint.config
    expected = {f"block.{block}.table.{vector}": 3 for block in range(config.blocks) for vector in range(6)}
    expected |= {"norm_out_shift": 1, "norm_out_scale": 1}
    for name in {**expected, **checkpoint.baked}:
        table, shape = checkpoint.baked.get(name), (expected.get(name, 0) * len(timesteps), config.hidden)
        if table is None or table.shape != shape or table.dtype not in FLOAT_DTYPES:
            raise RequestError(f"{location}: the baked table {name!r} does not match {MLX_MANIFEST}. Convert it again.")
    return tuple(timesteps)
