"""diffusers' own H3 pipeline, with a plain masked statement of VSA and of a ladder where a test needs them."""

import math
from dataclasses import dataclass
from itertools import pairwise, product
from types import SimpleNamespace

import torch
from diffusers import (
    AutoencoderKLMiniMaxH3,
    AutoencoderKLMiniMaxH3Audio,
    MiniMaxH3Blocks,
    MiniMaxH3Scheduler,
    MiniMaxH3Transformer3DModel,
)
from diffusers.models.transformers.transformer_minimax_h3 import _apply_rotary_emb
from PIL import Image
from transformers import Qwen2Tokenizer, Qwen2VLImageProcessorPil, Qwen3VLForConditionalGeneration

from tests.support.checkpoints import transformer_tensors


@dataclass
class Clip:
    video_latents: torch.Tensor
    audio_latents: torch.Tensor
    frames: torch.Tensor  # [frame, height, width, 3] from 0 to 1
    sound: torch.Tensor  # [2, samples]


def load_pipeline(folder, tensors=None):
    """`tensors` replaces the transformer's own. Gates, which diffusers does not know, are left out."""
    pipeline = MiniMaxH3Blocks().init_pipeline()
    tokenizer = Qwen2Tokenizer.from_pretrained(folder / "tokenizer")
    transformer = MiniMaxH3Transformer3DModel.from_config(
        MiniMaxH3Transformer3DModel.load_config(folder / "transformer")
    )
    tensors = tensors or transformer_tensors(folder)
    transformer.load_state_dict({name: tensor for name, tensor in tensors.items() if "to_gate_compress" not in name})
    pipeline.update_components(
        transformer=transformer.eval(),
        text_encoder=Qwen3VLForConditionalGeneration.from_pretrained(folder / "text_encoder", dtype=torch.float32),
        tokenizer=tokenizer,
        vae=AutoencoderKLMiniMaxH3.from_pretrained(folder / "vae"),
        audio_vae=AutoencoderKLMiniMaxH3Audio.from_pretrained(folder / "audio_vae"),
    )
    # The real processor cannot be built without torchvision, and the pipeline uses only this much of it.
    pad = tokenizer.convert_tokens_to_ids("<|image_pad|>")
    pipeline.processor = SimpleNamespace(
        image_processor=Qwen2VLImageProcessorPil.from_pretrained(folder / "processor"),
        create_mm_token_type_ids=lambda batch: [[int(token == pad) for token in ids] for ids in batch],
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def generate(pipeline, request, steps=2, shifts=(12, 3), rungs=None, renoise=False):
    """`request` has h3run's keys: prompt, width, height, frames, seed, and perhaps first_frame and last_frame."""
    for name, shift in zip(("scheduler", "audio_scheduler"), shifts, strict=True):
        scheduler = MiniMaxH3Scheduler(shift=shift, shift_provided_sigmas=True, stochastic_sampling=renoise)
        if rungs:
            sigmas = [rung / 1000 for rung in (*rungs, 0)]
            scheduler.set_timesteps = lambda _, device, s=scheduler.set_timesteps, sigmas=sigmas: s(sigmas=sigmas)
        setattr(pipeline, name, scheduler)
    generator = torch.Generator().manual_seed(request["seed"])
    for scheduler in (pipeline.scheduler, pipeline.audio_scheduler) if renoise else ():
        scheduler.step = lambda *args, step=scheduler.step, **kwargs: step(*args, **kwargs | {"generator": generator})
    pictures = {
        theirs: Image.open(request[ours]).convert("RGB")
        for ours, theirs in (("first_frame", "image"), ("last_frame", "last_image"))
        if request.get(ours)
    }
    type(pipeline).min_duration = 0  # short clips keep the tests quick
    state = pipeline(
        prompt=request["prompt"],
        width=request["width"],
        height=request["height"],
        num_frames=request["frames"],
        num_inference_steps=steps + 1,
        generator=generator,
        output_type="pt",
        **pictures,
    )
    frames = state.get("videos")[0].permute(0, 2, 3, 1)
    return Clip(state.get("latents")[0], state.get("audio_latents"), frames, state.get("audio")[0])


def install_vsa(pipeline, tensors, request, sparsity):
    for index, block in enumerate(pipeline.transformer.transformer_blocks):
        gate = tensors[f"transformer_blocks.{index}.attn.to_gate_compress.weight"]
        block.attn.set_processor(MaskedVsa(gate, request, sparsity))


class MaskedVsa:
    def __init__(self, gate, request, sparsity):
        self.gate, self.sparsity = gate, sparsity
        self.grid = ((request["frames"] - 5) // 17 * 5 + 2, request["height"] // 32, request["width"] // 32)
        self.audio_rows = 2 * round(request["frames"] / 24 * 40)
        keyframes = sum(bool(request.get(key)) for key in ("first_frame", "last_frame"))
        self.keyframe_rows = keyframes * self.grid[1] * self.grid[2]

    def __call__(self, attn, x, rotary_emb, attention_mask=None):
        q, k, v = (layer(x).unflatten(-1, (attn.heads, -1)) for layer in (attn.to_q, attn.to_k, attn.to_v))
        q, k = _apply_rotary_emb(attn.norm_q(q), *rotary_emb), _apply_rotary_emb(attn.norm_k(k), *rotary_emb)
        q, k, v = (tensor[0].transpose(0, 1) for tensor in (q, k, v))
        prefix, video = self.tiles(x.shape[1])
        tile_of_row = torch.empty(x.shape[1], dtype=torch.long)
        for number, rows in enumerate(prefix + video):
            tile_of_row[rows] = number
        q_mean, k_mean, v_mean = (torch.stack([t[:, rows].mean(1) for rows in prefix + video], 1) for t in (q, k, v))
        scores = q_mean @ k_mean.mT / math.sqrt(q.shape[-1])

        allowed = torch.ones_like(scores, dtype=torch.bool)
        among_video = scores[:, len(prefix) :, len(prefix) :]
        kept = math.ceil((1 - self.sparsity) * len(video))
        allowed[:, len(prefix) :, len(prefix) :] = among_video >= among_video.topk(kept).values[..., -1:]
        logits = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(~allowed[:, tile_of_row][:, :, tile_of_row], -math.inf)
        fine, pooled = logits.softmax(-1) @ v, (scores.softmax(-1) @ v_mean)[:, tile_of_row]
        merged = fine.transpose(0, 1).flatten(1) + (x[0] @ self.gate.T) * pooled.transpose(0, 1).flatten(1)
        return attn.to_out[0](merged[None])

    def tiles(self, rows):
        first_video = rows - math.prod(self.grid)
        first_audio = first_video - self.audio_rows
        edges = [0, first_audio - self.keyframe_rows, first_audio, first_video]
        prefix = [list(range(a, min(a + 64, end))) for begin, end in pairwise(edges) for a in range(begin, end, 64)]
        numbers = first_video + torch.arange(math.prod(self.grid)).view(self.grid)
        corners = product(*(range(0, extent, 4) for extent in self.grid))
        return prefix, [numbers[t : t + 4, h : h + 4, w : w + 4].flatten().tolist() for t, h, w in corners]
