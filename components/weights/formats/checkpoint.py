"""This module works out from a transformer's headers what its sizes are, and where each of our tensors is.

This module knows every published spelling of the transformer's modules. Adapters use the same spellings.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from components.h3.config import PATCH_WIDTH, Shape, TransformerConfig
from components.system.errors import RequestError
from components.weights.formats.encodings import Piece, RowMap, Weight, check_metadata, find_weights
from components.weights.formats.header import StoredTensor
from components.weights.formats.metadata import Config, Marker, check_config, declared_storage, flag

QkvOrder = Literal["stacked", "interleaved"]
QkvSetting = Literal["auto", "stacked", "interleaved"]  # what the user says of it
Rows = Literal["all", "q", "k", "v", "fused", "gate first"]

_WRAPPERS = ("base_model.model.", "model.diffusion_model.", "diffusion_model.", "transformer.", "transformer_ref.")
FLATTENED_WRAPPER = "lora_unet_"

# Whole paths are looked up, never substrings: `proj_in` is both a patch projection and the end of a time layer's name.
_TOP_LEVEL = {
    "video_in": ("proj_in", "video_patch_proj"),
    "audio_in": ("audio_proj_in", "audio_patch_proj"),
    "text_in": ("context_embedder", "condition_proj"),
    "time_in": ("time_embedder.linear_1", "time_embedder.proj_in"),
    "time_out": ("time_embedder.linear_2", "time_embedder.proj_out"),
    "adaln_basis": ("adaln_basis",),
    "refiner_norm": ("token_refiner.final_norm",),
    "final_norm": ("norm_out.norm", "final_layer.norm"),
    "final_adaln": ("norm_out.linear", "final_layer.adaln_proj.linear"),
    "video_out": ("proj_out", "final_layer.video_out"),
    "audio_out": ("audio_proj_out", "final_layer.audio_out"),
}
_STACKS = {
    "blocks": ("transformer_blocks", "blocks"),
    "refiner": ("token_refiner.refiner_blocks", "token_refiner.blocks", "refiner"),
}
_IN_BLOCK: dict[str, tuple[str, Rows]] = {
    "norm1": ("norm1", "all"),
    "norm2": ("norm2", "all"),
    "adaln_proj.linear": ("adaln", "all"),
    "attn.to_gate_compress": ("gate", "all"),
    # diffusers
    "attn.to_q": ("qkv", "q"),
    "attn.to_k": ("qkv", "k"),
    "attn.to_v": ("qkv", "v"),
    "attn.norm_q": ("q_norm", "all"),
    "attn.norm_k": ("k_norm", "all"),
    "attn.to_out.0": ("out", "all"),
    "ff.net.0.proj": ("fc1", "all"),
    "ff.net.2": ("fc2", "all"),
    # MiniMax and ComfyUI
    "attn.qkv_proj": ("qkv", "fused"),
    "attn.q_norm": ("q_norm", "all"),
    "attn.k_norm": ("k_norm", "all"),
    "attn.out_proj": ("out", "all"),
    "mlp.fc1": ("fc1", "gate first"),
    "mlp.fc2": ("fc2", "all"),
    # Wan2GP, which splits the fused projection as it loads
    "attn.q_proj": ("qkv", "q"),
    "attn.k_proj": ("qkv", "k"),
    "attn.v_proj": ("qkv", "v"),
}

_BAKED_PREFIX = "__adaln_cache."
GATE_FIRST = "swiglu_gate_first"
_CURVE = "adaln_t_table"
_ROPE = "rope.inv_freq"
_UNUSED = (_ROPE, "adaln_basis", "adaln_mean")  # derivable, or only notes on how a file was pruned
_SIZE_KEYS = (  # which the tensors' shapes tell too
    *("hidden_size", "num_layers", "num_refiner_layers", "token_refiner_num_layers", "num_attention_heads"),
    *("attention_head_dim", "ffn_dim", "ffn_hidden_size", "in_channels", "latents_dim", "audio_in_channels"),
    *("audio_latents_dim", "text_dim", "freq_dim", "timestep_input_dim", "time_embed_dim", "time_embed_hidden_dim"),
    *("time_embed_hidden_size", "adaln_out_features", "final_adaln_out_features", "adaln_rank", "adaln_curve_grid"),
    *("time_table_size", "gate_compress", "kept_block_indices", "pdd_steps"),
)
_OTHER_KEYS = ("quantization_config", GATE_FIRST, "musubi_blocks_to_swap", "musubi_block_swap_device")
_ALLOWED_VALUES: dict[str, tuple[object, ...]] = {
    "patch_size": ([1, 2, 2],),
    "image_model": ("minimax_h3",),
    "sigma_shift_video": (12,),
    "sigma_shift_audio": (3,),
}
_CONFIG_KEYS = {
    "rope_freq_dim": "rope_freqs",
    "rope_inv_freq_len": "rope_freqs",
    **{key: key for key in ("rope_theta", "norm_eps", "qk_norm_eps", "final_norm_eps")},
}


@dataclass(frozen=True)
class Target:
    """A target is our name for a stored module or tensor, with which of our rows are stored there."""

    name: str
    rows: Rows = "all"

    def parameter(self, kind: str) -> "Target":
        return Target(f"{self.name}.{kind}", self.rows)

    def with_gate_first(self) -> "Target":
        """Returns the target for SimpleTuner's files, which may keep MiniMax's SwiGLU order."""
        return Target(self.name, "gate first") if "fc1" in self.name.split(".") else self

    def stored_shape(self, whole: Shape) -> Shape:
        return (whole[0] // 3, *whole[1:]) if self.rows in ("q", "k", "v") else whole

    def row_map(self, whole: Shape, config: TransformerConfig, qkv_order: QkvOrder) -> RowMap:
        """Returns where the stored rows go in our tensor, whose shape is `whole`."""
        order = np.arange(self.stored_shape(whole)[0])
        if self.rows in ("q", "k", "v"):
            return RowMap("qkv".index(self.rows) * config.inner, order)
        if self.rows == "gate first":
            return RowMap(0, np.roll(order, config.ffn))
        if self.rows == "fused" and qkv_order == "interleaved":
            return RowMap(0, order.reshape(config.heads, 3, config.head_dim).transpose(1, 0, 2).ravel())
        return RowMap(0, order)


def find_module(path: str) -> Target | None:
    """Returns the target for a module's name in any known spelling, or None if H3 has no such module."""

    def spell(name: str) -> str:
        """Drops the difference between dots and underscores, since converters turn each into the other."""
        return name.replace(".", "_")

    path = spell(_unwrapped(path, (*_WRAPPERS, FLATTENED_WRAPPER)))
    for our_name, spellings in _TOP_LEVEL.items():
        if path in map(spell, spellings):
            return Target(our_name)
    match = re.fullmatch(r"(\D+)_(\d{1,4})_(.+)", path, re.ASCII)
    if match is None:
        return None
    stack = next((our_name for our_name, spellings in _STACKS.items() if match[1] in map(spell, spellings)), None)
    inner = next((target for spelling, target in _IN_BLOCK.items() if match[3] == spell(spelling)), None)
    return Target(f"{stack}.{match[2]}.{inner[0]}", inner[1]) if stack and inner else None


def _unwrapped(key: str, wrappers: Sequence[str] = _WRAPPERS) -> str:
    """Removes the prefix that a tool puts before all of the model's names."""
    return key.removeprefix(next((wrapper for wrapper in wrappers if key.startswith(wrapper)), ""))


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint maps each tensor of our transformer to the stored pieces that it is made of."""

    config: TransformerConfig
    pieces: dict[str, list[Piece]]
    baked: dict[str, StoredTensor] = field(default_factory=dict)
    rope: StoredTensor | None = None
    gate_first: bool = False  # by its config, under diffusers' names

    def markers(self) -> list[Marker]:
        """Returns ComfyUI's markers of all the quantized weights."""
        weights = [piece.weight for pieces in self.pieces.values() for piece in pieces]
        return [weight.marker for weight in weights if weight.marker]


@dataclass(frozen=True)
class _Entry:
    """This is one stored weight, with its name in the file and its place in our transformer."""

    key: str
    target: Target
    weight: Weight

    @property
    def shape(self) -> Shape:
        return self.weight.shape


def is_transformer_config(config: Config) -> bool:
    """Returns whether a config describes H3's transformer, and not something else that lies beside it."""
    transformer_keys = {*_SIZE_KEYS, *_CONFIG_KEYS, *_ALLOWED_VALUES}
    return str(config.get("_class_name")).startswith("MiniMaxH3") or bool(config.keys() & transformer_keys)


def resolve_checkpoint(
    name: str,
    tensors: dict[str, StoredTensor],
    settings: dict[str, Any],
    qkv_order: QkvOrder,
    metadata: Sequence[Config] = (),
) -> Checkpoint:
    """Finds the place of every stored tensor, or refuses the file.

    `settings` is the checkpoint's config, which gives what the shapes cannot tell.
    """
    wrapper = next((w for w in _WRAPPERS if all(key.startswith(w) for key in tensors)), "")
    tensors = {key.removeprefix(wrapper): stored for key, stored in tensors.items()}
    unbaked = {key: stored for key, stored in tensors.items() if not key.startswith(_BAKED_PREFIX)}
    baked = {key.removeprefix(_BAKED_PREFIX): stored for key, stored in tensors.items() if key not in unbaked}
    declared = declared_storage(name, metadata, settings, _unwrapped)
    weights = find_weights(name, unbaked, declared)
    entries = [_entry(name, key, weight) for key, weight in weights.items() if key not in _UNUSED]
    check_metadata(name, metadata, tensors, declared, known=[GATE_FIRST, "qkv_layout"])
    if _ROPE in tensors and len(tensors[_ROPE].shape) == 1:
        settings = {**settings, "rope_inv_freq_len": tensors[_ROPE].shape[0]}
    config = _config(name, entries, settings, bool(baked))
    check_config(name, settings, (*_SIZE_KEYS, *_CONFIG_KEYS, *_OTHER_KEYS), _ALLOWED_VALUES)
    gate_first = any(flag(name, GATE_FIRST, notes.get(GATE_FIRST)) for notes in (settings, *metadata))
    gate_first = gate_first and any(".ff.net.0.proj." in key for key in weights)
    if gate_first:
        entries = [replace(entry, target=entry.target.with_gate_first()) for entry in entries]
    return Checkpoint(config, _pieces(name, entries, config, qkv_order), baked, tensors.get(_ROPE), gate_first)


def _entry(name: str, key: str, weight: Weight) -> _Entry:
    module, _, kind = key.rpartition(".")
    if key == _CURVE:
        return _Entry(key, Target("adaln_curve"), weight)
    target = find_module(module)
    if target is None:
        hint = " It looks like an adapter: give it as adapter.path." if "lora" in key.lower() else ""
        raise RequestError(f"{name} has {key!r}, which is no part of an H3 transformer.{hint}")
    return _Entry(key, target.parameter(kind), weight)


def _config(name: str, entries: list[_Entry], settings: dict[str, Any], baked: bool) -> TransformerConfig:
    """Works out the transformer's sizes from the shapes of its tensors."""
    shapes = {entry.target.name: entry.shape for entry in entries}

    def size(our_name: str, axis: int) -> int:
        if len(shapes.get(our_name, ())) <= axis or shapes[our_name][axis] == 0:
            raise RequestError(f"{name} is not a whole H3 transformer: it lacks the tensor {our_name!r}.")
        return shapes[our_name][axis]

    def depth(stack: str) -> int:
        return len({our_name.split(".")[1] for our_name in shapes if our_name.startswith(f"{stack}.")})

    output_heads = max(1, size("video_out.weight", 0) // PATCH_WIDTH)
    is_comfyuis = any(entry.key.startswith("final_layer.video_out.") for entry in entries)
    if len(shapes["video_out.weight"]) > 2 or (output_heads > 1 and is_comfyuis):
        raise RequestError(
            f"{name} is a converted PDD checkpoint. Such copies may store their output heads as differences, which "
            "would be misread. Use model=fasth3_omni, or the base model with Alibaba's own Acc adapter."
        )
    config = TransformerConfig(
        hidden=size("video_in.weight", 0),
        heads=size("blocks.0.out.weight", 1) // size("blocks.0.q_norm.weight", 0),
        head_dim=size("blocks.0.q_norm.weight", 0),
        ffn=size("blocks.0.fc2.weight", 1),
        blocks=depth("blocks"),
        refiner_blocks=depth("refiner"),
        text_dim=size("text_in.weight", 1),
        gated=any(our_name.endswith(".gate.weight") for our_name in shapes),
        output_heads=output_heads,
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
    """Returns the settings that only the config can give, under our names for them."""
    stated = {}
    for key, our_name in _CONFIG_KEYS.items():
        if key in settings:
            kinds = (int,) if our_name == "rope_freqs" else (int, float)
            if type(settings[key]) not in kinds or not settings[key] > 0:
                raise RequestError(f"The config of {name} gives {key} as {settings[key]!r}, not a positive number.")
            stated[our_name] = settings[key] if our_name == "rope_freqs" else float(settings[key])
    return stated


def _pieces(name: str, entries: list[_Entry], config: TransformerConfig, qkv_order: QkvOrder) -> dict[str, list[Piece]]:
    """Returns the pieces of each of our tensors, and refuses a file in which they do not cover its rows exactly."""
    shapes = config.shapes()
    pieces: dict[str, list[Piece]] = {our_name: [] for our_name in shapes}
    for entry in entries:
        if entry.target.name not in shapes:
            raise RequestError(f"{name} has {entry.key!r}, which is no part of this H3 transformer.")
        whole = shapes[entry.target.name]
        expected = entry.target.stored_shape(whole)
        if entry.shape != expected:
            raise RequestError(f"{name}: {entry.key!r} has shape {list(entry.shape)}, where {list(expected)} belongs.")
        rows = entry.target.row_map(whole, config, qkv_order)
        pieces[entry.target.name].append(Piece(entry.weight.stored, rows, entry.weight.encoding))
    for our_name, found in pieces.items():
        found.sort(key=lambda piece: piece.rows.offset)
        starts = [piece.rows.offset for piece in found]
        ends = [piece.rows.offset + len(piece.rows.order) for piece in found]
        if [*starts, shapes[our_name][0]] != [0, *ends]:
            raise RequestError(f"{name} lacks or repeats some of the tensor {our_name!r}. Download it again.")
    return pieces
