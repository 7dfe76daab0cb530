"""Small seeded checkpoints in the released layout, made and saved by diffusers and transformers.

They keep the real geometry, and their weights are perturbed, because default initialisation hides faults.
"""

import json
import shutil

import torch
from diffusers import (
    AutoencoderKLMiniMaxH3,
    AutoencoderKLMiniMaxH3Audio,
    MiniMaxH3Scheduler,
    MiniMaxH3Transformer3DModel,
)
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel
from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration

TRANSFORMER = {
    "hidden_size": 64,
    "num_attention_heads": 2,
    "attention_head_dim": 128,
    "ffn_dim": 128,
    "num_layers": 2,
    "num_refiner_layers": 1,
    "text_dim": 32,
    "freq_dim": 32,
    "time_embed_hidden_dim": 48,
    "time_embed_dim": 40,
}
V2_RUNGS = [999, 874, 749, 624, 500, 375, 250, 125]
SPECIAL_TOKENS = ["<|endoftext|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
CONFIG_ONLY_TOKENS = ["<d>", "</d>", "<|cutoff|>"]


def perturb(module):
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if parameter.ndim == 1 or not parameter.any():
                parameter.add_(0.2 * torch.randn_like(parameter))
            if "norm_q" in name or "norm_k" in name:
                parameter.mul_(1.5)
            if "adaln_proj" in name or "norm_out.linear" in name or "time_embedder" in name:
                parameter.mul_(2)
    return module.eval()


def build_checkpoint(folder, **transformer_sizes):
    torch.manual_seed(0)
    transformer = perturb(MiniMaxH3Transformer3DModel(**(TRANSFORMER | transformer_sizes)))
    transformer.save_pretrained(folder / "transformer", max_shard_size="600KB" if not transformer_sizes else "5GB")
    _save_text_encoder(folder / "text_encoder", transformer.config.text_dim)
    _save_tokenizer(folder)
    _save_vaes(folder)
    MiniMaxH3Scheduler(shift=12.0).save_pretrained(folder / "scheduler")
    MiniMaxH3Scheduler(shift=3.0).save_pretrained(folder / "audio_scheduler")
    return folder


def build_student(base, folder):
    """FastH3 V2's counterpart: the base with gates, a sidecar and shift 10."""
    shutil.copytree(base, folder)
    tensors = transformer_tensors(base)
    generator = torch.Generator().manual_seed(1)
    for name in [name for name in tensors if name.startswith("transformer_blocks") and name.endswith("to_q.weight")]:
        tensors[name.replace("to_q", "to_gate_compress")] = 0.2 * torch.randn(tensors[name].shape, generator=generator)
    replace_transformer(folder, tensors)
    MiniMaxH3Scheduler(shift=10.0).save_pretrained(folder / "scheduler")
    sidecar = {
        "schema_version": "fasth3-inference-contract-v1",
        "task": "t2av",
        "dmd_denoising_steps": V2_RUNGS,
        "transformer_forwards": 8,
        "num_inference_steps": 9,
        "video_scheduler_shift": 10.0,
        "audio_scheduler_shift": 3.0,
        "attention_backend": "VIDEO_SPARSE_ATTN_H3",
        "vsa_sparsity": 0.8,
        "vsa_tile_size": 64,
    }
    (folder / "fastvideo_inference.json").write_text(json.dumps(sidecar))
    return folder


def transformer_tensors(folder):
    return {k: v for shard in sorted(folder.glob("transformer/*.safetensors")) for k, v in load_file(shard).items()}


def replace_transformer(folder, tensors):
    for file in folder.glob("transformer/*.safetensors*"):
        file.unlink()
    save_file(tensors, folder / "transformer" / "diffusion_pytorch_model.safetensors")


def _save_text_encoder(folder, width):
    config = Qwen3VLConfig(
        text_config={
            "hidden_size": width,
            "intermediate_size": 48,
            "num_hidden_layers": 54,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "vocab_size": 272,
            "initializer_range": 0.1,
            "rope_theta": 5000,
            "rope_scaling": {"mrope_interleaved": True, "mrope_section": [4, 2, 2], "rope_type": "default"},
        },
        vision_config={
            "depth": 3,
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_heads": 2,
            "out_hidden_size": width,
            "num_position_embeddings": 36,
            "initializer_range": 0.1,
            "deepstack_visual_indexes": [0, 1],
        },
        vision_start_token_id=257,
        vision_end_token_id=258,
        image_token_id=259,
        video_token_id=260,
    )
    tensors = perturb(Qwen3VLForConditionalGeneration(config)).state_dict()
    config.save_pretrained(folder)

    def shard(name):
        """As in the release, the vision tower's shard is the last, after one that is never needed."""
        layer = int(name.split(".")[3]) if ".layers." in name else None
        return 1 if "embed_tokens" in name else 4 if layer is None else 1 + (layer >= 25) + (layer >= 50)

    weight_map = {name: f"model-{shard(name):05}-of-00004.safetensors" for name in tensors}
    for file in set(weight_map.values()):
        save_file(
            {name: tensors[name] for name in tensors if weight_map[name] == file}, folder / file, {"format": "pt"}
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def _save_tokenizer(folder):
    vocabulary = {character: index for index, character in enumerate(sorted(ByteLevel.alphabet()))}
    files = {
        "tokenizer/vocab.json": vocabulary,
        "tokenizer/tokenizer_config.json": {
            "tokenizer_class": "Qwen2Tokenizer",
            "added_tokens_decoder": {256 + i: {"content": t, "special": True} for i, t in enumerate(SPECIAL_TOKENS)},
            "additional_special_tokens": SPECIAL_TOKENS[1:] + CONFIG_ONLY_TOKENS,
            "unk_token": None,
        },
        "processor/preprocessor_config.json": {
            "size": {"longest_edge": 16777216, "shortest_edge": 4096},
            "patch_size": 16,
            "temporal_patch_size": 2,
            "merge_size": 2,
            "image_mean": [0.5, 0.5, 0.5],
            "image_std": [0.5, 0.5, 0.5],
            "image_processor_type": "Qwen2VLImageProcessorFast",
        },
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    (folder / "tokenizer/merges.txt").write_text("#version: 0.2\n")


def _save_vaes(folder):
    def statistics(channels):
        return {
            "latents_mean": torch.randn(channels).mul(0.3).tolist(),
            "latents_std": torch.rand(channels).add(0.7).tolist(),
        }

    video = AutoencoderKLMiniMaxH3(
        block_out_channels=(4, 4, 8, 8, 8, 8),
        layers_per_block=1,
        norm_num_groups=2,
        decoder_num_layers=2,
        decoder_num_attention_heads=2,
        decoder_attention_head_dim=16,
        decoder_ffn_mult=2,
        **statistics(24),
    )
    perturb(video).save_pretrained(folder / "vae")
    audio = AutoencoderKLMiniMaxH3Audio(
        encoder_dim=2,
        latent_dim=32,
        num_attention_heads=2,
        decoder_dim=16,
        decoder_rates=(10, 10, 8),
        decoder_kernel_sizes=(20, 20, 16),
        resblock_kernel_sizes=(3,),
        resblock_dilation_sizes=((1,),),
        **statistics(32),
    )
    perturb(audio).save_pretrained(folder / "audio_vae")
