"""The order of a fused projection's rows. MiniMax interleaves them and ComfyUI stacks them, under the same names."""

import re

from components.weights.formats.checkpoint import Checkpoint
from components.weights.formats.declarations import Config, not_understood
from components.weights.formats.names import QkvOrder
from components.weights.formats.stored_formats import Nvfp4, Weight

_LAYOUTS: dict[str, QkvOrder] = {"grouped": "interleaved", "interleaved": "interleaved", "stacked": "stacked"}
_WAN2GP_NAME = re.compile(r"MiniMax-H3-(FL2VA|Ref2VA)_bf16\.safetensors$")


def stated_qkv_order(name: str, metadata: Config) -> QkvOrder | None:
    if "qkv_layout" not in metadata:
        return None
    if (layout := str(metadata["qkv_layout"])) not in _LAYOUTS:
        raise not_understood(name, "qkv_layout", layout, "its metadata", "Set its qkv_order to stacked or interleaved.")
    return _LAYOUTS[layout]


def find_qkv_order(
    name: str, is_file: bool, checkpoint: Checkpoint, settings: Config, metadata: Config
) -> tuple[QkvOrder, str | None]:
    """With a warning where it is a guess."""
    weights = [piece.weight for pieces in checkpoint.pieces.values() for piece in pieces]
    if stated := stated_qkv_order(name, metadata):
        return stated, None
    if "image_model" in settings or "ai-toolkit" in str(metadata.get("software")):
        return "stacked", None
    if "adaln_curve_centered" in metadata or _WAN2GP_NAME.search(name):
        if not any(weight.encoding for weight in weights):
            return "interleaved", None
        named = "convrot" in f"{name.rpartition('/')[2]} {metadata}".lower()
        if any(_is_restacked(weight, named) for weight in weights):
            return "stacked", None
        return "interleaved", (
            f"{name} was quantized from a file of Wan2GP's, so its interleaved QKV rows are assumed. If it was made "
            "for ComfyUI, set model.qkv_order=stacked; model.qkv_order=interleaved silences this."
        )
    if checkpoint.config.adaln == "pruned" or any(weight.marker for weight in weights):
        return "stacked", None
    if not is_file and settings.get("_class_name") == "MiniMaxH3DiTModel":
        return "interleaved", None
    return "stacked", (
        f"Nothing in {name} tells the order of its QKV rows, so ComfyUI's is assumed. If it was made from "
        "MiniMax's original shards, set model.qkv_order=interleaved; model.qkv_order=stacked silences this."
    )


def _is_restacked(weight: Weight, named_convrot: bool) -> bool:
    """Wan2GP stacks the rows for ConvRot and NVFP4. Until a marker can be read, the file's name stands in for it."""
    if weight.marker is None:
        return False
    marking = weight.marker.peek()
    return isinstance(weight.encoding, Nvfp4) or (named_convrot if marking is None else marking.rotation is not None)
