"""Fits the video decoder by regression from slightly noisy latents to frames."""

import random
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tools.train_mini import latents, world
from tools.train_mini.loop import Plan, train
from tools.train_mini.video_encoder import new_vae

PLAN = Plan({2000: 4e-3, 3800: 2.2e-3, 4000: 0}, warmup=50)
BATCH = 2
CHUNK = 7  # The VAE decodes seven latent frames at a time, five apart.


def example(rng: random.Random) -> tuple[Tensor, Tensor]:
    """One chunk's latents [CHANNELS, CHUNK, h, w] and normalized pixels [3, 4 * CHUNK, H, W]."""
    code, start = latents.video_code(), rng.choice([0, 5])
    frames = world.draw(world.random_scene(rng), latents.FRAME_TABLE[start : start + CHUNK].flatten())
    clean = code.normalized(latents.patches(torch.unflatten(F.avg_pool2d(frames, latents.CELL), 0, (CHUNK, 4))))
    # The transformer's samples are never exact, so the decoder learns to clean them.
    noisy = clean + rng.uniform(0, 0.35) * torch.randn_like(clean)
    pixels = frames.sub_(latents.PIXEL_MEAN).div_(latents.PIXEL_STD).transpose(0, 1)
    return noisy * code.std.view(-1, 1, 1, 1) + code.mean.view(-1, 1, 1, 1), pixels


def train_video_vae(state: Path) -> Any:
    torch.manual_seed(0)
    vae, code = new_vae(), latents.video_code()
    with torch.no_grad():
        vae.post_quant_conv.weight[..., 0, 0, 0] = torch.diag(1 / code.std)
        vae.post_quant_conv.bias[:] = -code.mean / code.std
        vae.decoder.proj_out.weight.zero_()
        vae.decoder.proj_out.bias.zero_()
        vae.decoder.proj_in.bias.normal_()  # Without an offset the norms would erase brightness.
        for block in vae.decoder.transformer_blocks:
            block.scale1.fill_(0.5)
            block.scale2.fill_(1)

    def backward(step: int, rng: random.Random) -> float:
        total = 0.0
        for _ in range(BATCH):
            noisy, pixels = example(rng)
            loss = F.smooth_l1_loss(vae.decoder(vae.post_quant_conv(noisy[None]))[0], pixels, beta=0.2) / BATCH
            torch.autograd.backward(loss)
            total += loss.item()
        return total

    train(state, dict(vae.decoder.named_parameters()), PLAN, backward)
    return vae
