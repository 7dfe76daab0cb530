"""This module knows the published tensor names of the text encoder and the VAEs, and finds which a file holds."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from components.h3.layout import Indices
from components.h3.prompt import TEXT_ENCODER_LAYERS
from components.system.errors import RequestError
from components.weights.formats.encodings import Piece, RowMap, Weight, check_metadata, find_weights
from components.weights.formats.forms.unfolded import Unfolded
from components.weights.formats.header import Header, StoredTensor
from components.weights.formats.metadata import WAY_OUT, declared_storage, flag

GATE_FIRST = "decoder_swiglu_gate_first"  # SimpleTuner's

_STACKS = {  # where the config counts them
    r"decoder\.transformer_blocks\.(\d+)\.": ("decoder_num_layers",),
    r"model\.visual\.blocks\.(\d+)\.": ("vision_config", "depth"),
}

ComponentName = Literal["text_encoder", "vae", "audio_vae"]
PartName = Literal["text", "vision", "picture_encoder", "video_decoder", "audio_encoder", "audio_decoder"]


@dataclass(frozen=True)
class Component:
    """This describes the tensor names of the text encoder or of one VAE."""

    renamed: dict[str, str]  # patterns, applied in turn
    names: str  # a pattern for every weight that one of its parts may have
    unused: str  # and one for how the other tensors of a published file start

    def rename(self, key: str) -> str:
        """Returns the released diffusers name for a tensor name in any known spelling."""
        for pattern, replacement in self.renamed.items():
            key = re.sub(pattern, replacement, key)
        return key


_AFFINE = r"\.(weight|bias)"
_KERNEL = r"\.(weight|weight_g|weight_v|bias)"
_SNAKE = r"\.(act\.(alpha|beta)|upsample\.filter|downsample\.lowpass\.filter)"
_TEXT_LAYERS = "|".join(map(str, range(TEXT_ENCODER_LAYERS)))

_COMPONENTS: dict[ComponentName, Component] = {
    "text_encoder": Component(
        renamed={
            r"^(model\.)?(language_model\.)?(?=(layers|embed_tokens|norm)\.)": "model.language_model.",
            r"^visual\.": "model.visual.",
        },
        names=(
            r"model\.language_model\.(embed_tokens|layers\.\d+\.((input|post_attention)_layernorm"
            r"|self_attn\.([qkvo]_proj|[qk]_norm)|mlp\.(gate|up|down)_proj))\.weight"
            r"|model\.visual\.(pos_embed\.weight|(patch_embed\.proj|blocks\.\d+\.(norm[12]|attn\.(qkv|proj)"
            rf"|mlp\.linear_fc[12])|(merger|deepstack_merger_list\.\d+)\.(norm|linear_fc[12])){_AFFINE})"
        ),
        unused=r"lm_head\.|model\.language_model\.(norm|layers\.\d+)\.",
    ),
    "vae": Component(
        renamed={
            r"^encoder\.down\.(\d+)\.block\.": r"encoder.down_blocks.\1.resnets.",
            r"^encoder\.down\.(\d+)\.downsample\.": r"encoder.down_blocks.\1.downsamplers.0.",
            r"\.nin_shortcut\.": ".conv_shortcut.",
            r"^decoder\.x_embedder\.": "decoder.proj_in.",
            r"\.attn\.to_out\.(?!0\.)": ".attn.to_out.0.",
            r"\.ff\.w2\.": ".ff.net.2.",
        },
        names=(
            r"((post_)?quant_conv|encoder\.(conv_in|conv_out|norm_out|down_blocks\.\d+\.(downsamplers\.0\.conv"
            r"|resnets\.\d+\.(norm[12]|conv[12]|conv_shortcut)))|decoder\.(proj_in|proj_out|norm_out"
            rf"|transformer_blocks\.\d+\.(attn\.to_(q|k|v|qkv|out\.0)|ff\.(w1|net\.0\.proj|net\.2)))){_AFFINE}"
            r"|decoder\.(register_tokens|transformer_blocks\.\d+\.(scale[12]|norm[12]\.weight))"
        ),
        unused=r"(decoder\.mask_token|latents_mean|latents_std)$",
    ),
    "audio_vae": Component(
        renamed={
            r"parametrizations\.weight\.original0$": "weight_g",
            r"parametrizations\.weight\.original1$": "weight_v",
        },
        names=(
            rf"dec_in_proj{_AFFINE}|decoder\.((conv_pre|ups\.\d+\.0|resblocks\.\d+\.convs[12]\.\d+){_KERNEL}"
            rf"|conv_post\.weight(_g|_v)?|(activation_post|resblocks\.\d+\.activations\.\d+){_SNAKE})"
            rf"|encoder(\.block\.\d+)+({_KERNEL}|\.alpha)|(mean|logs)_proj{_AFFINE}|pre_block\.(attn\.([qv]|zero_k)_bias"
            rf"|(norm[123]|proj|attn\.(qkv|proj)|mlp\.(norm|w[012])){_AFFINE})"
        ),
        unused=r"latents_(mean|std)$",
    ),
}
PARTS: dict[PartName, tuple[ComponentName, str]] = {  # with how the names of its tensors start
    "text": ("text_encoder", rf"model\.language_model\.(embed_tokens|layers\.({_TEXT_LAYERS}))\."),
    "vision": ("text_encoder", r"model\.visual\."),
    "picture_encoder": ("vae", r"(encoder|quant_conv)\."),
    "video_decoder": ("vae", r"(decoder\.(?!mask_token$)|post_quant_conv\.)"),
    "audio_encoder": ("audio_vae", r"(encoder|pre_block|mean_proj|logs_proj)\."),
    "audio_decoder": ("audio_vae", r"(decoder|dec_in_proj)\."),
}


@dataclass(frozen=True)
class Part:
    """A part is one network of the text encoder or a VAE: its config, and its tensors under diffusers' names."""

    config: dict[str, Any]
    tensors: Mapping[str, StoredTensor | Piece]  # a piece has to be decoded or reordered; `tensor_io` reads both


def stored_tensors(weight: StoredTensor | Piece) -> list[StoredTensor]:
    """Returns all that must be read to have a weight: its own tensor, and any scales."""
    if isinstance(weight, StoredTensor):
        return [weight]
    encoding = vars(weight.encoding).values() if weight.encoding else ()
    return [weight.stored, *(value for value in encoding if isinstance(value, StoredTensor))]


def belongs_to(part: PartName, key: str) -> bool:
    """Returns whether a tensor's name, in any known spelling, is one of this part's."""
    component, start = PARTS[part]
    return bool(re.match(start, _COMPONENTS[component].rename(key)))


def resolve_part(name: str, part: PartName, headers: Sequence[Header], config: dict[str, Any]) -> Part:
    """Picks one part's tensors out of the headers, and refuses a file with a tensor that is not known."""
    component_name, start_pattern = PARTS[part]
    component, start = _COMPONENTS[component_name], re.compile(start_pattern)
    tensors: dict[str, StoredTensor] = {}
    for key, stored in (item for header in headers for item in header.tensors.items()):
        if tensors.setdefault(component.rename(key), stored) is not stored:
            raise RequestError(f"{name} has {key!r} twice, or under two names. {WAY_OUT}")
    if not any(map(start.match, tensors)):
        raise RequestError(f"{name} has no {part.replace('_', ' ')} of H3's. {WAY_OUT}")

    metadata = [header.metadata for header in headers]
    declared = declared_storage(name, metadata, config, component.rename)
    siblings = [other for owner, other in PARTS.values() if _COMPONENTS[owner] is component]
    known_names = re.compile("|".join([component.unused, "scaled_fp8$", *siblings]))
    for key in (*tensors, *(f"{module}.weight" for module in declared.markers)):
        if not known_names.match(key):
            raise _unknown(name, key, part)
    part_markers = {module: marker for module, marker in declared.markers.items() if start.match(f"{module}.")}
    part_tensors = {key: stored for key, stored in tensors.items() if start.match(key)}
    weights = find_weights(name, part_tensors, replace(declared, markers=part_markers))
    check_metadata(name, metadata, tensors, declared)

    found: dict[str, StoredTensor | Piece] = {}
    for key, weight in weights.items():
        if not re.fullmatch(component.names, key) or not weight.shape or 0 in weight.shape:
            raise _unknown(name, key, part)
        for released_name, tensor in _released_tensors(name, part, key, weight, config):
            if found.setdefault(released_name, tensor) is not tensor:
                raise RequestError(f"{name} has {key!r} twice, or under two names. {WAY_OUT}")
    _check_depth(name, list(found), config)
    return Part(config, found)


def _released_tensors(
    name: str, part: PartName, key: str, weight: Weight, config: dict[str, Any]
) -> Iterator[tuple[str, StoredTensor | Piece]]:
    """Yields the tensors of the diffusers layout that one stored weight supplies."""

    def piece(order: Indices) -> Piece:
        return Piece(weight.stored, RowMap(0, order), weight.encoding)

    rows = np.arange(weight.shape[0])
    if ".to_qkv." in key:  # ComfyUI keeps MiniMax's interleaved rows here, unlike in the transformer
        head_dim = config.get("decoder_attention_head_dim", 64)
        if not isinstance(head_dim, int) or head_dim < 1 or len(rows) % (3 * head_dim):
            raise RequestError(f"{name}: {key!r} does not divide into its config's heads of {head_dim}. {WAY_OUT}")
        for index, letter in enumerate("qkv"):
            yield key.replace("to_qkv", f"to_{letter}"), piece(rows.reshape(-1, 3, head_dim)[:, index].ravel())
    elif ".ff.w1." in key or (".ff.net.0.proj." in key and flag(name, GATE_FIRST, config.get(GATE_FIRST))):
        yield key.replace(".w1.", ".net.0.proj."), piece(np.roll(rows, len(rows) // 2))
    elif PARTS[part][0] == "audio_vae" and re.fullmatch(r"(de|en)coder\..*\.weight", key) and weight.encoding is None:
        yield f"{key}_g", replace(piece(rows), encoding=Unfolded("gain"))
        yield f"{key}_v", replace(piece(rows), encoding=Unfolded("direction"))
    else:
        yield key, piece(rows) if weight.encoding else weight.stored


def _check_depth(name: str, keys: list[str], config: dict[str, Any]) -> None:
    """Refuses files that have another number of layers than their config gives."""
    for pattern, path in _STACKS.items():
        depth = len({found[1] for key in keys if (found := re.match(pattern, key))})
        stated: Any = config
        for step in path:
            stated = stated.get(step) if isinstance(stated, dict) else None
        if depth and stated not in (None, depth):
            raise RequestError(
                f"{name} has {depth} layers, where the config gives {'.'.join(path)} as {stated}. "
                "Download it again, or give a folder that holds it with its own config.json."
            )


def _unknown(name: str, key: str, part: PartName) -> RequestError:
    return RequestError(f"{name} has {key!r}, which is no part of H3's {PARTS[part][0].replace('_', ' ')}. {WAY_OUT}")
