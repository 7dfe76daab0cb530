"""A checkpoint of noise in the released layout, with adapters: at the released sizes, or at those of `mini`.

The layers of a stack all point at the same bytes of their file, so the released sizes take 5 GB of disk and not 130.
h3run reads such a file; the safetensors library, which wants each byte used once, does not.
"""

import json
import re
import shutil
import warnings
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from accelerate import init_empty_weights

from components.h3.config import Shape, TransformerConfig

MINI = Path(__file__).parents[2] / "bundled" / "mini"
ADAPTER_RANK = 64
_STACK_INDEX = re.compile(r"(blocks|layers)\.\d+\.")
_ADAPTED = re.compile(r".*blocks\.\d+\.(attn\.to_|ff\.).*\.weight")

# diffusers' defaults are the released sizes. The encoder keeps the vocabulary of the tokenizer that it is given.
_RELEASED_TEXT = {
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_scaling": {"mrope_interleaved": True, "mrope_section": [24, 20, 20], "rope_type": "default"},
}
_RELEASED_VISION = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "out_hidden_size": 5120,
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": [8, 16, 24],
}


def write_checkpoint(folder: Path, released: bool) -> None:
    for name in ("tokenizer", "processor", "scheduler", "audio_scheduler"):
        shutil.copytree(MINI / name, folder / name)
    _write_text_encoder(folder / "text_encoder", released)
    write_video_vae(folder, released)
    statistics = {"latents_mean": [0.0] * 32, "latents_std": [1.0] * 32}
    _write_module(folder / "audio_vae", "AutoencoderKLMiniMaxH3Audio", released, torch.float32, **statistics)
    shapes = _write_module(folder / "transformer", "MiniMaxH3Transformer3DModel", released, torch.bfloat16)
    _write_adapters(folder, shapes)


def write_video_vae(folder: Path, released: bool) -> None:
    _write_module(folder / "vae", "AutoencoderKLMiniMaxH3", released, torch.float32)


def write_transformer(folder: Path, config: TransformerConfig) -> None:
    """One that goes with the other parts of `mini`."""
    sizes = {"hidden_size": config.hidden, "num_attention_heads": config.heads, "attention_head_dim": config.head_dim}
    sizes |= {"ffn_dim": config.ffn, "num_layers": config.blocks}
    _write_module(folder, "MiniMaxH3Transformer3DModel", True, torch.bfloat16, **_mini_config("transformer") | sizes)


def _write_module(folder: Path, kind: str, released: bool, dtype: torch.dtype, **settings: Any) -> dict[str, Shape]:
    with init_empty_weights(), warnings.catch_warnings(action="ignore", category=FutureWarning):
        module = getattr(diffusers, kind).from_config(settings if released else _mini_config(folder.name))
    module.save_config(folder)
    shapes = _shapes(module)
    _write_noise(folder / "diffusion_pytorch_model.safetensors", shapes, dtype)
    return shapes


def _write_text_encoder(folder: Path, released: bool) -> None:
    config = _mini_config(folder.name)
    if released:
        config["text_config"] |= _RELEASED_TEXT
        config["vision_config"] |= _RELEASED_VISION
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    with init_empty_weights():
        module = transformers.Qwen3VLForConditionalGeneration(transformers.Qwen3VLConfig.from_dict(config))
    _write_noise(folder / "model.safetensors", _shapes(module), torch.bfloat16)


def _write_adapters(folder: Path, shapes: dict[str, Shape]) -> None:
    pairs: dict[str, Shape] = {}
    gates: dict[str, Shape] = {}
    for name in filter(_ADAPTED.fullmatch, shapes):
        module, (outputs, inputs) = name.removesuffix(".weight"), shapes[name]
        pairs[f"{module}.lora_A.weight"] = (ADAPTER_RANK, inputs)
        pairs[f"{module}.lora_B.weight"] = (outputs, ADAPTER_RANK)
        if name.startswith("transformer_blocks") and module.endswith("to_q"):
            gates[f"{module.removesuffix('q')}gate_compress.set_weight"] = (outputs, inputs)
    for name, tensors in {"dense": pairs, "vsa": pairs | gates}.items():
        _write_noise(folder / f"{name}_adapter.safetensors", tensors, torch.bfloat16, {"format": "fastvideo-lora-v2"})


def _write_noise(file: Path, shapes: dict[str, Shape], dtype: torch.dtype, metadata: Any = None) -> None:
    header: dict[str, Any] = {"__metadata__": metadata or {}}
    payloads: dict[tuple[str, Shape], list[int]] = {}
    size, code = 0, {torch.float32: "F32", torch.bfloat16: "BF16"}[dtype]
    for name, shape in shapes.items():
        shared = _STACK_INDEX.sub("", name), shape
        if shared not in payloads:
            payloads[shared] = [size, size := size + torch.Size(shape).numel() * dtype.itemsize]
        header[name] = {"dtype": code, "shape": shape, "data_offsets": payloads[shared]}
    text = json.dumps(header).encode()
    torch.manual_seed(0)
    with file.open("wb") as out:
        out.write(len(text).to_bytes(8, "little") + text)
        for name, shape in payloads:
            out.write(_noise(name, shape).to(dtype).flatten().view(torch.uint8).numpy().data)


def _noise(name: str, shape: Shape) -> torch.Tensor:
    """Scaled so that activations stay near 1, which half precision needs."""
    if len(shape) > 1:
        return torch.randn(shape).mul_(0.5 * torch.Size(shape[1:]).numel() ** -0.5)
    return torch.full(shape, 1.0 if name.endswith("weight") else 0.01)


def _shapes(module: torch.nn.Module) -> dict[str, Shape]:
    return {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}


def _mini_config(part: str) -> dict[str, Any]:
    config: dict[str, Any] = json.loads((MINI / part / "config.json").read_text())
    return config
