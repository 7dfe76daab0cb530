"""This module has everything that it takes to read an earlier release's cache.

Such a cache differs in three ways: its files lack some facts, its keys were made from fewer settings, and a few of
its entries were made wrongly and must not be served.
"""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

from components.h3.config import TransformerConfig
from components.weights.formats.checkpoint import Checkpoint
from components.weights.formats.encodings import Piece
from components.weights.formats.header import Header
from components.weights.formats.parts import Part

# The first release put these fields of the transformer's config into its keys.
_ALWAYS_KEYED = (
    *("hidden", "heads", "head_dim", "ffn", "blocks", "refiner_blocks", "text_dim", "gated"),
    *("time_freqs", "time_hidden", "time_dim", "adaln", "adaln_width", "curve_points"),
    *("rope_freqs", "rope_theta", "norm_eps", "qk_norm_eps", "final_norm_eps"),
)


# Facts that release 0.1 did not store.


def note_predates_checksums(note: Mapping[str, Any]) -> bool:
    """Returns whether a JSON file of the cache has no checksum, and so has to be taken on trust."""
    return note.get("checksum") is None


def tensors_predate_checksums(header: Header) -> bool:
    """Returns whether a tensor file of the cache has no checksums, and so has to be taken on trust."""
    return not header.metadata


def may_have_lost_its_sources(manifest: Mapping[str, Any], kind: str) -> bool:
    """Returns whether an entry holds converted weights without naming the files that they were made from."""
    return manifest.get("sources") is None and kind in ("weights", "adaln")


# Keys that must stay as they were.


def keyed_fields(config: TransformerConfig) -> dict[str, object]:
    """Returns the config's fields for a cache key. A newer field counts only when it is not at its default."""
    keyed = {}
    for field in fields(config):
        value = getattr(config, field.name)
        if field.name in _ALWAYS_KEYED or value != field.default:
            keyed[field.name] = value
    return keyed


# Entries that were made wrongly. Release 0.1 misread some files. A "reading" is a word that says how such a file
# is read now. It goes into the file's cache keys, so that the wrong entries are never found.


def keyed_reading(*readings: str | None) -> dict[str, Any]:
    """Returns what to add to a cache key for these readings. That is nothing if the files were always read rightly."""
    return {"reading": readings} if any(readings) else {}


def transformer_reading(checkpoint: Checkpoint) -> str | None:
    """Returns a transformer's reading.

    Release 0.1 saw a rotation only at the top level of a marker tensor, and did not know SimpleTuner's flag.
    """
    corrections = []
    for marker in checkpoint.markers():
        marking = marker.peek()
        if marking and marking.rotation and (marker.tensor is None or "params" in (marker.content() or ())):
            corrections.append("rotated")
            break
    if checkpoint.gate_first:
        corrections.append("gate first")
    return " and ".join(corrections) or None


def part_reading(part: Part) -> str | None:
    """Returns the reading of a text encoder or VAE. Release 0.1 neither decoded nor reordered their tensors."""
    return "decoded" if any(isinstance(tensor, Piece) for tensor in part.tensors.values()) else None


def adapter_reading(gate_first: bool) -> str | None:
    """Returns an adapter's reading. Release 0.1 did not know SimpleTuner's flag."""
    return "gate first" if gate_first else None


def may_describe_a_misread_file(source_note: Iterable[str], is_single_file: bool, is_in_catalog: bool) -> bool:
    """Returns whether a note on a converted transformer is from release 0.1, and of a kind of file that it misread."""
    return "reading" not in source_note and is_single_file and not is_in_catalog


def holds_outdated_merge(manifest: Mapping[str, Any], merge_version: int) -> bool:
    """Returns whether an adapter was merged and quantized in an older way, which distorted small updates."""
    # Those manifests name their quantization only in the description.
    is_quantized = not str(manifest.get("description")).endswith((", none on torch", ", none on mlx"))
    return bool(manifest.get("adapters")) and is_quantized and manifest.get("merge") != merge_version
