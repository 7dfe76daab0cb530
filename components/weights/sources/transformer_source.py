"""This module finds a transformer's files in any published layout, and remembers them once they may be deleted."""

import functools
import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from components.cache import migrations
from components.cache.entry import FORMAT_VERSION, read_note, write_note
from components.cache.store import Cache
from components.h3.config import TransformerConfig
from components.system.errors import RequestError, ResourceError
from components.system.files import read_json
from components.weights.formats.checkpoint import (
    GATE_FIRST,
    Checkpoint,
    QkvOrder,
    QkvSetting,
    is_transformer_config,
    resolve_checkpoint,
)
from components.weights.formats.forms.affine import AFFINE_GROUP, Affine
from components.weights.formats.header import FLOAT_DTYPES, Header, read_bytes, read_numbers
from components.weights.formats.metadata import check_config, check_notes
from components.weights.formats.qkv_order import find_qkv_order
from components.weights.sources.catalog import released_file
from components.weights.sources.location import Location, find_shards, folder_of
from components.weights.sources.recipes import Task, named_task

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
    had_ref2va_curve: bool = False  # as was noted before its files were removed

    @functools.cached_property
    def task(self) -> Task:
        """Returns the task that it was trained for, judging by its name or by a pruned file's AdaLN table."""
        return self.stated_task or named_task(self.location) or ("Ref2VA" if self.has_ref2va_curve() else "FL2VA")

    def has_ref2va_curve(self) -> bool:
        """Says whether it is pruned, with the AdaLN table of the released Ref2VA transformer."""
        if self.config.adaln != "pruned" or not self.is_downloaded():
            return self.had_ref2va_curve
        curves = (piece.stored for piece in self.checkpoint().pieces.get("adaln_curve", ()))
        contents = (read_bytes(Path(curve.file), curve.offset, curve.nbytes) for curve in curves)
        return any(hashlib.sha256(content).hexdigest() == REF2VA_CURVE_SHA256 for content in contents)

    def is_downloaded(self) -> bool:
        return all(file.is_downloaded() for file in self.files)

    def baked_index(self, timestep: float) -> int | None:
        """Returns a timestep's place among the baked ones, which converters round by up to 1e-7."""
        return next((i for i, baked in enumerate(self.baked_timesteps) if abs(baked - timestep) < 1e-6), None)


def open_transformer(location: Location, qkv_order: QkvSetting) -> TransformerSource:
    """Reads the headers and configs at a location. The weights need not be downloaded yet."""
    if location.name == MLX_MANIFEST:
        location = location.parent
    folder = folder_of(location)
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
    if not source.is_downloaded():
        raise ResourceError(
            f"A cache entry was damaged, and its source in {source.location} was deleted. "
            "Run again with model.download_again=true."
        )
    return source


def remember_source(source: TransformerSource, cache: Cache) -> None:
    """Saves a description of a converted hub transformer, so that its files can be deleted."""
    folder = folder_of(source.location).path
    note = {
        "format": FORMAT_VERSION,
        "files": {str(file.path.relative_to(folder)): size for file, size in source.files.items()},
        "config": asdict(source.config),
        "qkv_order": source.qkv_order,
        "reading": source.reading,
        "warnings": list(source.warnings),
        "ref2va_curve": source.has_ref2va_curve(),
    }
    with suppress(ResourceError):  # the entry that this serves is already in a read-only cache
        write_note(cache.source_note(source.location), note)


def remembered_source(location: Location, cache: Cache, qkv_order: QkvSetting) -> TransformerSource | None:
    """Returns the saved description of a hub transformer whose files are gone, or None if they have to be opened."""
    try:
        note = read_note(cache.source_note(location)) or {}
        files = {folder_of(location) / name: size for name, size in note["files"].items()}
        config, noted_order = TransformerConfig(**note["config"]), note["qkv_order"]
    except (KeyError, TypeError, AttributeError):
        return None
    is_in_catalog = released_file(location, "transformer") is not None
    if migrations.may_describe_a_misread_file(note, location.is_file(), is_in_catalog):
        return None
    if config.adaln == "baked":  # such tables are read from their file in every run
        return None
    if qkv_order not in ("auto", noted_order) or all(file.is_downloaded() for file in files):
        return None
    checkpoint = functools.cache(lambda: open_transformer(location, qkv_order).checkpoint())
    # The user's word on the order settles what may once have been guessed.
    warnings = tuple(note.get("warnings", ())) if qkv_order == "auto" else ()
    source = TransformerSource(location, files, config, noted_order, checkpoint, warnings=warnings)
    return replace(source, reading=note.get("reading"), had_ref2va_curve=bool(note.get("ref2va_curve")))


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
    """Reads and checks the JSON file that FastVideo's converter writes beside an MLX conversion."""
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
    tables = manifest.get("adaln_cache")
    timesteps = tables.get("timesteps") if isinstance(tables, dict) else None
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
