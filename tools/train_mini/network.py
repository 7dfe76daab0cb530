"""The H3 transformer as a function of its weights, for training on one request at a time.

It computes what `MiniMaxH3Transformer3DModel` does, and adds what that class lacks: sparse attention with gates.
Taking weights as a dictionary lets an adapter be trained as a sum on top of frozen ones.
"""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.modular_pipelines.minimax_h3.before_denoise import MiniMaxH3PrepareLayoutStep
from torch import Tensor

from tools.train_mini.world import AUDIO_LATENTS, LATENT_FRAMES, SIZE

Weights = dict[str, Tensor]

HIDDEN, HEADS, HEAD_DIM, BLOCKS = 192, 3, 64, 4
ROPE_FREQUENCIES = 8
# The released 10000 would leave most frequencies unturned across so small a clip.
ROPE_THETA = 100.0
CONFIG: dict[str, Any] = {
    "num_attention_heads": HEADS,
    "attention_head_dim": HEAD_DIM,
    "hidden_size": HIDDEN,
    "num_layers": BLOCKS,
    "num_refiner_layers": 1,
    "ffn_dim": 320,
    "text_dim": 64,
    "freq_dim": 64,
    "time_embed_hidden_dim": 128,
    "time_embed_dim": 64,
    "rope_freq_dim": ROPE_FREQUENCIES,
    "rope_theta": ROPE_THETA,
}
FLOAT32_MODULES = ("proj_in", "audio_proj_in", "time_embedder", "proj_out", "audio_proj_out")
FASTEST_DTYPE = torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32
GATE = "attn.to_gate_compress.weight"
KEYFRAME_TIME = 0.999
TILE, BOX = 64, 4
GRID = SIZE // 32
VIDEO_ROWS, AUDIO_ROWS = LATENT_FRAMES * GRID * GRID, 2 * AUDIO_LATENTS
VIDEO_TILES = math.ceil(LATENT_FRAMES / BOX) * math.ceil(GRID / BOX) ** 2
# Rows share their modulation in five groups: video, text, audio, given pictures and given sound.
GROUP_TAGS = [0, 1, 2, 0, 2]  # each one's modality
GROUPS = len(GROUP_TAGS)


@dataclass(frozen=True)
class Layout:
    """What the order of the packed rows determines."""

    cos: Tensor
    sin: Tensor
    groups: Tensor  # [rows, GROUPS], one-hot
    tiles: Tensor  # [rows], the sparse-attention tile of each row
    pooling: Tensor  # [tiles, rows], the mean over each tile


@cache
def layout_of(text_tags: tuple[int, ...], anchors: tuple[str, ...]) -> Layout:
    positions, tags, *_ = MiniMaxH3PrepareLayoutStep.build_packed_sequence(
        torch.tensor(text_tags), LATENT_FRAMES, 2 * GRID, 2 * GRID, AUDIO_LATENTS, (1, 2, 2), 2, 2, 0, anchors
    )
    frequencies = ROPE_THETA ** -(torch.arange(ROPE_FREQUENCIES) / ROPE_FREQUENCIES)
    angles = (positions.float()[:, :, None] * frequencies).flatten(1)[:, None]
    text_rows, keyframe_rows = len(text_tags), len(anchors) * GRID * GRID
    tags[text_rows : text_rows + keyframe_rows] = 3

    runs, count = [], 0
    for rows in (text_rows, keyframe_rows, AUDIO_ROWS):
        runs.append(count + torch.arange(rows) // TILE)
        count += math.ceil(rows / TILE)
    t, h, w = torch.meshgrid(*(torch.arange(n) // BOX for n in (LATENT_FRAMES, GRID, GRID)), indexing="ij")
    across = math.ceil(GRID / BOX)
    tiles = torch.cat([*runs, count + ((t * across + h) * across + w).flatten()])
    members = F.one_hot(tiles).T.float()
    groups = F.one_hot(tags, GROUPS).float()
    return Layout(angles.cos(), angles.sin(), groups, tiles, members / members.sum(1, keepdim=True))


def with_guide(layout: Layout, video: Tensor, audio: Tensor) -> Layout:
    """For dense attention. Each row of the guide lies where its twin does, which the masks mark among the clip's."""
    before, heard, seen = torch.arange(len(layout.groups)).tensor_split([-AUDIO_ROWS - VIDEO_ROWS, -VIDEO_ROWS])
    rows = torch.cat([before, seen[video], heard[audio], heard, seen])
    groups, own = layout.groups[rows], torch.tensor([3] * int(video.sum()) + [4] * int(audio.sum()))
    groups[len(before) : len(before) + len(own)] = F.one_hot(own, GROUPS).float()
    return replace(layout, cos=layout.cos[rows], sin=layout.sin[rows], groups=groups)


def kept_tiles(sparsity: float) -> int:
    return math.ceil((1 - sparsity) * VIDEO_TILES)


def linear(x: Tensor, weights: Weights, name: str) -> Tensor:
    weight = weights[f"{name}.weight"]
    return F.linear(x.to(weight.dtype), weight, weights.get(f"{name}.bias"))


def norm(x: Tensor, weight: Tensor) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5) * weight


def rotate(x: Tensor, layout: Layout) -> Tensor:
    half = 3 * ROPE_FREQUENCIES
    a, b, rest = torch.split(x, [half, half, HEAD_DIM - 2 * half], -1)
    return torch.cat([a * layout.cos - b * layout.sin, b * layout.cos + a * layout.sin, rest], -1)


def select_tiles(q: Tensor, k: Tensor, v: Tensor, layout: Layout, keep: int) -> tuple[Tensor, Tensor]:
    """The additive mask [heads, rows, rows] of sparse attention, and its pooled output [rows, heads * head_dim]."""
    q, k, v = ((layout.pooling @ x.float().flatten(1)).view(-1, HEADS, HEAD_DIM).transpose(0, 1) for x in (q, k, v))
    scores = q @ k.mT / math.sqrt(HEAD_DIM)
    among_video = scores.detach()[:, -VIDEO_TILES:, -VIDEO_TILES:]
    dropped = among_video < among_video.topk(keep).values[..., -1:]
    prefix = scores.shape[-1] - VIDEO_TILES
    mask = F.pad(dropped * -1e4, (prefix, 0, prefix, 0))
    pooled = (scores.softmax(-1) @ v).transpose(0, 1).flatten(1)
    return mask[:, layout.tiles][:, :, layout.tiles], pooled[layout.tiles]


def attention(x: Tensor, weights: Weights, layout: Layout | None, keep: int | None) -> Tensor:
    q, k, v = (linear(x, weights, f"attn.to_{part}").view(-1, HEADS, HEAD_DIM) for part in "qkv")
    q, k = norm(q, weights["attn.norm_q.weight"]), norm(k, weights["attn.norm_k.weight"])
    mask = pooled = None
    if layout is not None:
        q, k = rotate(q, layout), rotate(k, layout)
        if keep is not None:
            mask, pooled = select_tiles(q, k, v, layout, keep)
    # At this size plain products are several times faster than torch's fused CPU attention.
    q, k, v = (part.to(v.dtype).transpose(0, 1).contiguous() for part in (q / math.sqrt(HEAD_DIM), k, v))
    scores = torch.bmm(q, k.mT).float()
    shares = (scores if mask is None else scores + mask).softmax(-1)
    out = torch.bmm(shares.to(v.dtype), v).transpose(0, 1).flatten(1)
    if pooled is not None:
        out = out + linear(x, weights, "attn.to_gate_compress") * pooled
    return linear(out, weights, "attn.to_out.0")


def feed_forward(x: Tensor, weights: Weights) -> Tensor:
    value, gate = linear(x, weights, "ff.net.0.proj").chunk(2, -1)
    return linear(value * F.silu(gate), weights, "ff.net.2")


def block(x: Tensor, weights: Weights, table: Tensor, layout: Layout, keep: int | None) -> Tensor:
    shift1, scale1, gate1, shift2, scale2, gate2 = (layout.groups @ part for part in table.chunk(6, -1))
    x = x + gate1 * attention(norm(x, weights["norm1.weight"]) * (1 + scale1) + shift1, weights, layout, keep)
    return x + gate2 * feed_forward(norm(x, weights["norm2.weight"]) * (1 + scale2) + shift2, weights)


compiled_block = torch.compile(block, dynamic=True)


def under(weights: Weights, prefix: str) -> Weights:
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}


def forward(
    weights: Weights,
    layout: Layout,
    text: Tensor,
    given: tuple[Tensor, Tensor],
    state: tuple[Tensor, Tensor],
    sigmas: tuple[float, float],
    keep: int | None = None,
    present: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The video and audio velocities of one request.

    Each video tile reads `keep` others, or all when it is None. Only the rows in the mask `present` go through the
    blocks, and the velocities of the rest mean nothing.
    """
    video_time, audio_time = 1 - sigmas[0], 1 - sigmas[1]
    times = torch.tensor([video_time, video_time, audio_time, max(video_time, KEYFRAME_TIME), 1])
    half = CONFIG["freq_dim"] // 2
    angles = times[:, None] * 10000.0 ** -(torch.arange(half) / half)
    time = linear(torch.cat([angles.cos(), angles.sin()], 1), weights, "time_embedder.linear_1")
    time = F.silu(linear(F.silu(time), weights, "time_embedder.linear_2"))

    refiner = under(weights, "token_refiner.refiner_blocks.0.")
    text = linear(text, weights, "context_embedder").float()
    text = text + attention(norm(text, refiner["norm1.weight"]), refiner, None, None)
    text = text + feed_forward(norm(text, refiner["norm2.weight"]), refiner)
    x = torch.cat(
        [
            norm(text, weights["token_refiner.final_norm.weight"]),
            linear(given[0], weights, "proj_in"),
            linear(given[1], weights, "audio_proj_in"),
            linear(state[1], weights, "audio_proj_in"),
            linear(state[0], weights, "proj_in"),
        ]
    )
    embedded = x
    if present is not None:
        x = x[present]
        layout = replace(layout, cos=layout.cos[present], sin=layout.sin[present], groups=layout.groups[present])
    for index in range(BLOCKS):
        own = under(weights, f"transformer_blocks.{index}.")
        table = linear(time, own, "adaln_proj.linear").view(GROUPS, 3, -1)[range(GROUPS), GROUP_TAGS].float()
        x = compiled_block(x, own, table, layout, keep)
    if present is not None:
        x = embedded.index_put((present,), x)

    shift, scale = linear(time, weights, "norm_out.linear").float().chunk(2, -1)
    audio, video = norm(x[-AUDIO_ROWS - VIDEO_ROWS :], weights["norm_out.norm.weight"]).tensor_split([AUDIO_ROWS])
    return (
        linear(video * (1 + scale[0]) + shift[0], weights, "proj_out"),
        linear(audio * (1 + scale[2]) + shift[2], weights, "audio_proj_out"),
    )


def as_stored(weights: Weights, dtype: torch.dtype = torch.bfloat16) -> Weights:
    """The released precisions."""
    return {name: value if name.startswith(FLOAT32_MODULES) else value.to(dtype) for name, value in weights.items()}
