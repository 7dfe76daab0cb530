"""What a transformer checkpoint holds, worked out from its headers: its sizes, and where each of our tensors is."""

from dataclasses import dataclass, field, replace
from typing import Any

from components.errors import RequestError
from components.h3.config import PATCH_WIDTH, Shape, TransformerConfig
from components.weights.formats.header import FLOAT_DTYPES, StoredTensor
from components.weights.formats.names import WRAPPERS, QkvOrder, RowMap, Target, find_module
from components.weights.formats.stored_formats import COMPANIONS, Encoding, encoding_of, logical_shape

BAKED_PREFIX = "__adaln_cache."
_CURVE = "adaln_t_table"
_ROPE = "rope.inv_freq"
_UNUSED = (_ROPE, "adaln_basis", "adaln_mean")  # derivable, or only notes on how a file was pruned
_CONFIG_KEYS = {
    "rope_freq_dim": "rope_freqs",
    "rope_inv_freq_len": "rope_freqs",
    **{key: key for key in ("rope_theta", "norm_eps", "qk_norm_eps", "final_norm_eps")},
}


@dataclass(frozen=True)
class Piece:
    """One stored tensor that supplies some or all of the rows of one of ours."""

    stored: StoredTensor
    rows: RowMap
    encoding: Encoding | None = None


@dataclass(frozen=True)
class Checkpoint:
    config: TransformerConfig
    pieces: dict[str, list[Piece]]
    baked: dict[str, StoredTensor] = field(default_factory=dict)


@dataclass(frozen=True)
class _Entry:
    key: str
    target: Target
    stored: StoredTensor
    encoding: Encoding | None

    @property
    def shape(self) -> Shape:
        return logical_shape(self.stored, self.encoding)


def resolve_checkpoint(
    name: str, tensors: dict[str, StoredTensor], settings: dict[str, Any], qkv_order: QkvOrder
) -> Checkpoint:
    """Account for every tensor, or refuse. `settings` is the checkpoint's config, for what shapes cannot tell."""
    wrapper = next((w for w in WRAPPERS if all(key.startswith(w) for key in tensors)), "")
    tensors = {key.removeprefix(wrapper): stored for key, stored in tensors.items()}
    baked = {key.removeprefix(BAKED_PREFIX): stored for key, stored in tensors.items() if key.startswith(BAKED_PREFIX)}
    entries = [_entry(name, key, tensors) for key in tensors if _is_weight(key, tensors)]
    if _ROPE in tensors and len(tensors[_ROPE].shape) == 1:
        settings = {**settings, "rope_inv_freq_len": tensors[_ROPE].shape[0]}
    config = _config(name, entries, settings, bool(baked))

    shapes = config.shapes()
    pieces: dict[str, list[Piece]] = {ours: [] for ours in shapes}
    for entry in entries:
        if entry.target.name not in shapes:
            raise RequestError(f"{name} has {entry.key!r}, which is no part of this H3 transformer.")
        whole = shapes[entry.target.name]
        if entry.shape != (expected := entry.target.stored_shape(whole)):
            raise RequestError(f"{name}: {entry.key!r} has shape {list(entry.shape)}, where {list(expected)} belongs.")
        pieces[entry.target.name].append(
            Piece(entry.stored, entry.target.row_map(whole, config, qkv_order), entry.encoding)
        )
    for ours, found in pieces.items():
        found.sort(key=lambda piece: piece.rows.offset)
        if [piece.rows.offset for piece in found] + [shapes[ours][0]] != _row_bounds(found):
            raise RequestError(f"{name} lacks or repeats some of the tensor {ours!r}. Download it again.")
    return Checkpoint(config, pieces, baked)


def _row_bounds(pieces: list[Piece]) -> list[int]:
    return [0, *(piece.rows.offset + len(piece.rows.order) for piece in pieces)]


def _is_weight(key: str, tensors: dict[str, StoredTensor]) -> bool:
    is_companion = any(key.endswith(end) and f"{key.removesuffix(end)}.weight" in tensors for end in COMPANIONS)
    return not (is_companion or key in _UNUSED or key.startswith(BAKED_PREFIX))


def _entry(name: str, key: str, tensors: dict[str, StoredTensor]) -> _Entry:
    module, _, kind = key.rpartition(".")
    target = Target("adaln_curve") if key == _CURVE else (found := find_module(module)) and found.parameter(kind)
    if target is None:
        hint = " It looks like an adapter: give it as adapter.path." if "lora" in key.lower() else ""
        raise RequestError(f"{name} has {key!r}, which is no part of an H3 transformer.{hint}")
    encoding = encoding_of(module, tensors) if kind == "weight" else None
    if encoding is None and tensors[key].dtype not in FLOAT_DTYPES:
        raise RequestError(f"{name} stores {key!r} as {tensors[key].dtype} with no scale. Use a BF16 or ComfyUI file.")
    return _Entry(key, target, tensors[key], encoding)


def _config(name: str, entries: list[_Entry], settings: dict[str, Any], baked: bool) -> TransformerConfig:
    shapes = {entry.target.name: entry.shape for entry in entries}

    def size(ours: str, axis: int) -> int:
        if len(shapes.get(ours, ())) <= axis or shapes[ours][axis] == 0:
            raise RequestError(f"{name} is not a whole H3 transformer: it lacks the tensor {ours!r}.")
        return shapes[ours][axis]

    def depth(stack: str) -> int:
        return len({ours.split(".")[1] for ours in shapes if ours.startswith(f"{stack}.")})

    if size("video_out.weight", 0) != PATCH_WIDTH or len(shapes["video_out.weight"]) > 2:
        raise RequestError(
            f"{name} has an output head of shape {list(shapes['video_out.weight'])}: it looks like a PDD checkpoint, "
            "which needs a head for each step and its own sampler. Use base H3 or FastH3 V1 or V2."
        )
    config = TransformerConfig(
        hidden=size("video_in.weight", 0),
        heads=size("blocks.0.out.weight", 1) // size("blocks.0.q_norm.weight", 0),
        head_dim=size("blocks.0.q_norm.weight", 0),
        ffn=size("blocks.0.fc2.weight", 1),
        blocks=depth("blocks"),
        refiner_blocks=depth("refiner"),
        text_dim=size("text_in.weight", 1),
        gated=any(ours.endswith(".gate.weight") for ours in shapes),
        adaln_width=size("final_adaln.weight", 1),
        **_stated_settings(name, settings),
    )
    if 6 * config.rope_freqs > config.head_dim:
        raise RequestError(f"{name} has heads too small for its rotary embedding. Put its config.json beside it.")
    if "adaln_curve" in shapes:
        return replace(config, adaln="pruned", curve_points=size("adaln_curve", 0))
    return replace(
        config,
        adaln="baked" if baked else "low_rank" if "adaln_basis.weight" in shapes else "full",
        time_freqs=size("time_in.weight", 1),
        time_hidden=size("time_in.weight", 0),
        time_dim=size("time_out.weight", 0),
    )


def _stated_settings(name: str, settings: dict[str, Any]) -> dict[str, Any]:
    stated = {}
    for key, ours in _CONFIG_KEYS.items():
        if key in settings:
            kinds = (int,) if ours == "rope_freqs" else (int, float)
            if type(settings[key]) not in kinds or not settings[key] > 0:
                raise RequestError(f"The config of {name} gives {key} as {settings[key]!r}, not a positive number.")
            stated[ours] = settings[key] if ours == "rope_freqs" else float(settings[key])
    return stated
