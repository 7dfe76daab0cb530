"""diffusers' own H3 pipeline, with a plain masked statement of VSA and of a ladder where a test needs them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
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
from diffusers.modular_pipelines.minimax_h3.before_denoise import patchify_video_latents
from diffusers.modular_pipelines.minimax_h3.encoders import (
    MiniMaxH3Ref2VATextEncoderStep,
    encode_vae_condition,
    get_qwen3vl_prompt_embeds,
)
from PIL import Image
from transformers import Qwen2Tokenizer, Qwen2VLImageProcessorPil, Qwen3VLForConditionalGeneration

from tests.support.checkpoints import transformer_tensors


@dataclass
class Clip:
    video_latents: torch.Tensor
    audio_latents: torch.Tensor
    decode: Callable  # called only if a test looks at the frames or the sound

    @property
    def frames(self):
        """[frame, height, width, 3] from 0 to 1"""
        return self.decode().get("videos")[0].permute(0, 2, 3, 1)

    @property
    def sound(self):
        """[2, samples]"""
        return self.decode().get("audio")[0]


class VideoProcessor:
    """Qwen3-VL's, with its own sizing and patching. Only its calls of torchvision are restated."""

    temporal_patch_size = 2
    budget = 25_165_824

    def __call__(self, videos, do_sample_frames, return_tensors):
        from transformers.models.qwen3_vl.video_processing_qwen3_vl import Qwen3VLVideoProcessor, smart_resize

        patches, grids = [], []
        for video in videos:
            size = smart_resize(*video.shape[:3], 2, 32, 4096, self.budget)
            frames = torch.from_numpy(video).permute(0, 3, 1, 2)
            frames = torch.nn.functional.interpolate(frames, size, mode="bicubic", antialias=True).contiguous()
            own, *grid = Qwen3VLVideoProcessor.patchify(None, frames[None] / 127.5 - 1, 16, 2, 2)
            patches.append(own[0])
            grids.append(grid)
        return {"pixel_values_videos": torch.cat(patches), "video_grid_thw": torch.tensor(grids)}


@cache
def _fixed_components(folder):
    """All pipelines of a folder share these, so a test must change neither them nor their files."""
    return {
        "text_encoder": Qwen3VLForConditionalGeneration.from_pretrained(folder / "text_encoder", dtype=torch.float32),
        "tokenizer": Qwen2Tokenizer.from_pretrained(folder / "tokenizer"),
        "vae": AutoencoderKLMiniMaxH3.from_pretrained(folder / "vae"),
        "audio_vae": AutoencoderKLMiniMaxH3Audio.from_pretrained(folder / "audio_vae"),
    }


def load_pipeline(folder, tensors=None):
    """`tensors` replaces the transformer's own. Gates, which diffusers does not know, are left out."""
    pipeline = MiniMaxH3Blocks().init_pipeline()
    fixed = _fixed_components(folder)
    tokenizer = fixed["tokenizer"]
    transformer = MiniMaxH3Transformer3DModel.from_config(
        MiniMaxH3Transformer3DModel.load_config(folder / "transformer")
    )
    tensors = tensors or transformer_tensors(folder)
    transformer.load_state_dict({name: tensor for name, tensor in tensors.items() if "to_gate_compress" not in name})
    own = folder / "transformer_ref"
    pipeline.update_components(
        transformer=transformer.eval(),
        transformer_ref=MiniMaxH3Transformer3DModel.from_pretrained(own) if own.exists() else transformer,
        **fixed,
    )
    # The real processor cannot be built without torchvision, and the pipeline uses only this much of it.
    kinds = {tokenizer.convert_tokens_to_ids(pad): n for n, pad in enumerate(("<|image_pad|>", "<|video_pad|>"), 1)}
    pipeline.processor = SimpleNamespace(
        image_processor=Qwen2VLImageProcessorPil.from_pretrained(folder / "processor"),
        create_mm_token_type_ids=lambda batch: [[kinds.get(token, 0) for token in ids] for ids in batch],
        video_processor=VideoProcessor(),
    )
    pipeline.set_progress_bar_config(disable=True)
    pipeline.decode_step = pipeline._blocks.sub_blocks.pop("decode")
    return pipeline


def generate(pipeline, request, steps=2, shifts=(12, 3), rungs=None, renoise=False, **inputs):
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
        **pictures,
        **inputs,
    )
    state.set("output_type", "pt")
    decode = cache(lambda: pipeline.decode_step(pipeline, state)[1])
    return Clip(state.get("latents")[0], state.get("audio_latents"), decode)


@torch.no_grad()
def by_hand(pipeline, request, shown=(), pictures=(), sounds=(), held=None, steps=2):
    """diffusers' transformer on a layout that is spelt out row by row. A given block is (latents, frame)."""
    text, tags = encode_prompt(pipeline, request["prompt"], shown)
    down, across, start = request["height"] // 32, request["width"] // 32, len(tags)
    length, audio_length = (request["frames"] - 5) // 17 * 5 + 2, round(request["frames"] * 5 / 3)
    side = math.sqrt(down * across)
    ys, xs = ([32 * ((1 - n / side) / 2 + i / side) for i in range(n)] for n in (down, across))

    def picture_places(latent_frames, frame):
        frames = [frame + 17 * (k // 5) + (0, 1, 5, 9, 13)[k % 5] for k in range(latent_frames)]
        return [(start + 5 / 3 * f, y, x) for f in frames for y in ys for x in xs]

    def sound_places(count, frame):
        return [(start + 5 / 3 * frame + j, 0, x) for x in (xs[0], xs[-1]) for j in range(count)]

    def rows(latents):
        return patchify_video_latents(latents[None], (1, 2, 2)).reshape(-1, 96)

    generator = torch.Generator().manual_seed(request["seed"])
    given_video = [rows(0.999 * z + 0.001 * torch.randn(z.shape, generator=generator)) for z, _ in pictures]
    given_audio = [z.mT.reshape(-1, 32) for z, _ in sounds]
    video = rows(torch.randn(24, length, 2 * down, 2 * across, generator=generator))
    audio = torch.randn(2 * audio_length, 32, generator=generator) if held is None else held.mT.reshape(-1, 32)
    sigmas = [[s * p / (1 + (s - 1) * p) for p in (1 - i / steps for i in range(steps + 1))] for s in (12, 3)]
    for (sigma, following), (audio_sigma, audio_following) in zip(*map(pairwise, sigmas), strict=True):
        table = [((i, 0, 0), tag, 1 - sigma) for i, tag in enumerate(tags)]  # each row's place, tag and timestep
        table += [(place, 0, 0.999) for z, frame in pictures for place in picture_places(z.shape[1], frame)]
        table += [(place, 0, 1 - sigma) for place in picture_places(length, 0)]
        first_audio = len(table)
        table += [(place, 2, 1.0) for z, frame in sounds for place in sound_places(z.shape[2], frame)]
        table += [(place, 2, 1 - audio_sigma if held is None else 1.0) for place in sound_places(audio_length, 0)]
        places, row_tags, timesteps = (torch.tensor(column) for column in zip(*table, strict=True))
        every = torch.arange(len(table))
        velocity, audio_velocity = pipeline.transformer(
            *(torch.cat([*given_video, video])[None], torch.cat([*given_audio, audio])[None], text),
            *(*timesteps.unique(return_inverse=True), row_tags, places),
            *(every[start:first_audio], every[first_audio:], every[:start]),
            return_dict=False,
        )
        video = video + (sigma - following) * velocity[0, -len(video) :]
        audio = audio + (held is None) * (audio_sigma - audio_following) * audio_velocity[0, -len(audio) :]
    video = video.view(length, down, across, 24, 2, 2).permute(3, 0, 1, 4, 2, 5).reshape(24, length, 2 * down, -1)
    return {"video": video, "audio": audio.view(2, -1, 32).mT}


def encode_prompt(pipeline, prompt, pictures):
    seen = pipeline.processor.image_processor(images=list(pictures), return_tensors="pt") if pictures else {}
    counts = [int(grid.prod()) // 4 for grid in seen.get("image_grid_thw", ())]
    stills = [SimpleNamespace(kind="image", has_audio=False) for _ in counts]
    ids, tags = MiniMaxH3Ref2VATextEncoderStep._build_presentation(pipeline.tokenizer, prompt, stills, counts, [], [])
    return get_qwen3vl_prompt_embeds(pipeline.text_encoder, pipeline.processor, ids, dict(seen)), tags


@torch.no_grad()
def encode_frames(pipeline, frames):
    pixels = torch.tensor(frames).permute(3, 0, 1, 2)[None]
    return encode_vae_condition(pipeline.vae, pixels, pipeline.pixel_mean, pipeline.pixel_std)[0]


@torch.no_grad()
def encode_sound(pipeline, samples):
    config, latents = pipeline.audio_vae.config, pipeline.audio_vae.encode(torch.tensor(samples)[:, None])[0].mode()
    return (latents - torch.tensor(config.latents_mean)[:, None]) / torch.tensor(config.latents_std)[:, None]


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
        self.keyframe_rows = keyframes * self.grid[1] * self.grid[2] + request.get("given_rows", 0)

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
