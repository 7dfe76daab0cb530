"""Writes checkpoints and adapters as the released ones are laid out and spelt."""

import shutil
from pathlib import Path

from tools.train_mini.base import AUDIO_SHIFT, new_transformer
from tools.train_mini.files import write_json, write_model, write_tensors
from tools.train_mini.network import TILE, Weights
from tools.train_mini.students import Student

COMPONENTS = {
    "text_encoder": ("transformers", "Qwen3VLForConditionalGeneration"),
    "tokenizer": ("transformers", "Qwen2TokenizerFast"),
    "processor": ("transformers", "Qwen3VLProcessor"),
    "vae": ("diffusers", "AutoencoderKLMiniMaxH3"),
    "audio_vae": ("diffusers", "AutoencoderKLMiniMaxH3Audio"),
    "transformer": ("diffusers", "MiniMaxH3Transformer3DModel"),
    "scheduler": ("diffusers", "MiniMaxH3Scheduler"),
    "audio_scheduler": ("diffusers", "MiniMaxH3Scheduler"),
}


def write_checkpoint(folder: Path, components: Path, weights: Weights, video_shift: float) -> None:
    shutil.copytree(components, folder, dirs_exist_ok=True)
    write_model(folder / "transformer", new_transformer(), weights)
    for name, shift in (("scheduler", video_shift), ("audio_scheduler", AUDIO_SHIFT)):
        write_json(folder / name / "scheduler_config.json", {"_class_name": "MiniMaxH3Scheduler", "shift": shift})
    source = {"pretrained_model_name_or_path": f"bundled/{folder.name}", "variant": None, "revision": None}
    index = {name: [*kind, {"type_hint": kind, "subfolder": name, **source}] for name, kind in COMPONENTS.items()}
    write_json(
        folder / "modular_model_index.json",
        {"_class_name": "MiniMaxH3ModularPipeline", "_blocks_class_name": "MiniMaxH3Blocks", **index},
    )


def write_fast(folder: Path, components: Path, weights: Weights, student: Student) -> None:
    write_checkpoint(folder, components, weights, student.video_shift)
    (rungs,) = student.ladders
    write_json(
        folder / "fastvideo_inference.json",
        {
            "schema_version": "fasth3-inference-contract-v1",
            "model_id": "h3run/mini-FastH3-8-Step-V2",
            "task": "t2av",
            "dmd_denoising_steps": rungs,
            "transformer_forwards": len(rungs),
            "num_inference_steps": len(rungs) + 1,
            "video_scheduler_shift": student.video_shift,
            "audio_scheduler_shift": AUDIO_SHIFT,
            "guidance_scale": 1.0,
            "attention_backend": "VIDEO_SPARSE_ATTN_H3",
            "vsa_sparsity": student.sparsity,
            "vsa_tile_size": TILE,
        },
    )


def write_int8_transformer(folder: Path, weights: Weights) -> None:
    """The blocks' matrices in int8 with a scale for each row, which halves the file."""
    tensors = dict(weights)
    for name, weight in weights.items():
        if weight.ndim == 2 and "blocks." in name:
            scale = weight.float().abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
            tensors |= {name: (weight / scale).round().char(), f"{name}_scale": scale}
    write_model(folder, new_transformer(), tensors)


def rank_of(adapter: Weights) -> int:
    return next(len(tensor) for name, tensor in adapter.items() if ".lora_A." in name)


def write_turbo(path: Path, adapter: Weights) -> None:
    """LightX2V's spelling. Alpha is half the rank and B is doubled, so a loader that ignores alpha is found out."""
    tensors = {
        name.replace(".weight", ".default.weight"): (2 * tensor if ".lora_B." in name else tensor).bfloat16()
        for name, tensor in adapter.items()
    }
    metadata = {
        "format": "pt",
        "floating_dtype": "bfloat16",
        "alpha": str(rank_of(adapter) // 2),
        "key_format": "minimax-h3-diffusers",
    }
    write_tensors(path, tensors, metadata)


def write_fastvideo(path: Path, adapter: Weights, finetuned_model: str) -> None:
    def count(*suffixes: str) -> str:
        return str(sum(name.endswith(suffixes) for name in adapter))

    metadata = {
        "format": "fastvideo-lora-v2",
        "base_model": "h3run/mini",
        "finetuned_model": finetuned_model,
        "rank": str(rank_of(adapter)),
        "low_rank_tensors": count(".lora_A.weight", ".lora_B.weight"),
        "diff_tensors": count(".diff", ".diff_b"),
        "set_weight_tensors": count(".set_weight"),
        "application": "W = W_base + lora_B @ lora_A; then .diff/.diff_b added and .set_weight assigned",
    }
    write_tensors(path, {name: tensor.bfloat16() for name, tensor in adapter.items()}, metadata)
