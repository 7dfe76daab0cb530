"""This module finds the order of a fused QKV's rows. MiniMax interleaves them by head, and ComfyUI stacks them."""

import re

from components.weights.formats.checkpoint import Checkpoint, QkvOrder
from components.weights.formats.encodings import Weight
from components.weights.formats.forms.nvfp4 import Nvfp4
from components.weights.formats.metadata import Config, not_understood

_LAYOUTS: dict[str, QkvOrder] = {"grouped": "interleaved", "interleaved": "interleaved", "stacked": "stacked"}
_WAN2GP_NAME = re.compile(r"MiniMax-H3-(FL2VA|Ref2VA)_bf16\.safetensors$")


def stated_qkv_order(name: str, metadata: Config) -> QkvOrder | None:
    """Returns the order of a fused QKV projection's rows, if the metadata states it."""
    if "qkv_layout" not in metadata:
        return None
    if (layout := str(metadata["qkv_layout"])) not in _LAYOUTS:
        raise not_understood(name, "qkv_layout", layout, "its metadata", "Set its qkv_order to stacked or interleaved.")
    return _LAYOUTS[layout]


def find_qkv_order(
    name: str, is_file: bool, checkpoint: Checkpoint, settings: Config, metadata: Config
) -> tuple[QkvOrder, str | None]:
    """Returns the order of a fused QKV projection's rows, and a finding if that is only a guess."""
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
            f"{name} was quantized from a file of Wan2GP's, and does not tell the order of its QKV rows. Give "
            "model.qkv_order=stacked if it was made for ComfyUI, or model.qkv_order=interleaved if for Wan2GP."
        )
    if checkpoint.config.adaln == "pruned" or any(weight.marker for weight in weights):
        return "stacked", None
    if not is_file and settings.get("_class_name") == "MiniMaxH3DiTModel":
        return "interleaved", None
    return "stacked", (
        f"Nothing in {name} tells the order of its QKV rows. Give model.qkv_order=stacked if it was made for "
        "ComfyUI, or model.qkv_order=interleaved if it was joined from MiniMax's original shards."
    )


def _is_restacked(weight: Weight, named_convrot: bool) -> bool:
    """Returns whether Wan2GP stacked this weight's rows, as it does for ConvRot and NVFP4.

    Until the marker is downloaded, the file's name stands in for it.
    """
    if weight.marker is None:
        return False
    marking = weight.marker.peek()
    return isinstance(weight.encoding, Nvfp4) or (named_convrot if marking is None else marking.rotation is not None)
