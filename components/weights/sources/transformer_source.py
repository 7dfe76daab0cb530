"""Finding a transformer's files in any published layout."""

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from components.errors import RequestError, ResourceError
from components.files import read_json
from components.h3.config import TransformerConfig
from components.weights.formats.checkpoint import Checkpoint, resolve_checkpoint
from components.weights.formats.header import Header, StoredTensor, read_bytes
from components.weights.formats.names import QkvOrder
from components.weights.formats.stored_formats import Affine, Scaled
from components.weights.sources.location import Location
from components.weights.sources.shards import find_shards

MLX_WEIGHTS, MLX_MANIFEST = "mlx_h3_dit.safetensors", "mlx_h3_dit.json"
REF2VA_CURVE_SHA256 = "c02a6c11888297688c1e6278185ea1f947023acfc69f9003bbcdcec9a229a8e7"


@dataclass(frozen=True)
class TransformerSource:
    location: Location
    files: dict[Location, int]  # with their sizes
    config: TransformerConfig
    qkv_order: QkvOrder
    checkpoint: Callable[[], Checkpoint]  # deferred, since a converted hub model runs without its source
    baked_timesteps: tuple[float, ...] = ()
    packed_bits: int | None = None  # of an MLX conversion
    warnings: tuple[str, ...] = ()

    def baked_index(self, timestep: float) -> int | None:
        """Converters round their timesteps differently, by up to 1e-7."""
        return next((i for i, baked in enumerate(self.baked_timesteps) if abs(baked - timestep) < 1e-6), None)


def open_transformer(location: Location, qkv_order: Literal["auto", "stacked", "interleaved"]) -> TransformerSource:
    if location.name == MLX_MANIFEST:
        location = location.parent
    _refuse_ref2va_names(location)
    folder = location.parent if location.is_file() else location
    is_conversion = location.name == MLX_WEIGHTS or (not location.is_file() and (folder / MLX_MANIFEST).small_file())
    manifest = _mlx_manifest(folder / MLX_MANIFEST) if is_conversion else {}
    files = [folder / MLX_WEIGHTS] if manifest else [location] if location.is_file() else find_shards(location)
    headers = {file: file.header() for file in files}
    tensors = {key: stored for header in headers.values() for key, stored in header.tensors.items()}
    settings = manifest.get("config") or _embedded_config(headers[files[0]]) or _config_beside(folder)

    order, warnings = _qkv_order(location, tensors, settings) if qkv_order == "auto" else (qkv_order, ())
    checkpoint = resolve_checkpoint(str(location), tensors, settings, order)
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
    )


def check_payload(source: TransformerSource) -> None:
    """The refusals that need a few bytes beyond the headers, and so the files themselves."""
    checkpoint = source.checkpoint()
    for pieces in checkpoint.pieces.values():
        for piece in pieces:
            if isinstance(piece.encoding, Scaled):
                piece.encoding.rotation_group(piece.stored)
    for piece in checkpoint.pieces.get("adaln_curve", ()):
        curve = read_bytes(Path(piece.stored.file), piece.stored.offset, piece.stored.nbytes)
        if hashlib.sha256(curve).hexdigest() == REF2VA_CURVE_SHA256:
            raise _ref2va(source.location, "its AdaLN table")


def _refuse_ref2va_names(location: Location) -> None:
    if re.search("ref2va|transformer_ref", location.name.lower()) or location.parent.name.lower() == "ref2va":
        raise _ref2va(location, "its name")


def _ref2va(location: Location, evidence: str) -> RequestError:
    return RequestError(
        f"{location} is a Ref2VA transformer, going by {evidence}. Text and keyframes need the FL2VA one."
    )


def _qkv_order(
    location: Location, tensors: dict[str, StoredTensor], settings: dict[str, Any]
) -> tuple[QkvOrder, tuple[str, ...]]:
    """MiniMax's shards and ComfyUI's BF16 file have the same names and shapes, and different row orders."""
    fused = any(key.endswith("attn.qkv_proj.weight") for key in tensors)
    from_comfy = "image_model" in settings or any(key.endswith(("adaln_t_table", ".comfy_quant")) for key in tensors)
    if not fused or from_comfy:
        return "stacked", ()
    if not location.is_file() and settings.get("_class_name") == "MiniMaxH3DiTModel":
        return "interleaved", ()
    return "stacked", (
        f"Nothing in {location} tells the order of its QKV rows, so ComfyUI's is assumed. If it was made from "
        "MiniMax's original shards, set model.qkv_order=interleaved; model.qkv_order=stacked silences this.",
    )


def _embedded_config(header: Header) -> dict[str, Any]:
    try:
        return dict(json.loads(header.metadata["config"])["transformer"])
    except (KeyError, ValueError, TypeError):
        return {}  # the key is ComfyUI's; other tools use it for other things


def _config_beside(folder: Location) -> dict[str, Any]:
    path = (folder / "config.json").small_file()
    return read_json(path) if path else {}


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
    return manifest


def _baked_timesteps(location: Location, manifest: dict[str, Any], checkpoint: Checkpoint) -> tuple[float, ...]:
    if checkpoint.config.adaln != "baked":
        return ()
    cache = manifest.get("adaln_cache")
    timesteps = cache.get("timesteps") if isinstance(cache, dict) else None
    if not isinstance(timesteps, list) or not all(type(timestep) in (int, float) for timestep in timesteps):
        raise RequestError(f"{location} has baked AdaLN tables, but its {MLX_MANIFEST} does not list their timesteps.")
    config = checkpoint.config
    expected = {f"block.{block}.table.{vector}": 3 for block in range(config.blocks) for vector in range(6)}
    for name, per_timestep in (expected | {"norm_out_shift": 1, "norm_out_scale": 1}).items():
        if name not in checkpoint.baked or checkpoint.baked[name].shape != (
            per_timestep * len(timesteps),
            config.hidden,
        ):
            raise RequestError(f"{location}: the baked table {name!r} does not match {MLX_MANIFEST}. Convert it again.")
    return tuple(timesteps)
