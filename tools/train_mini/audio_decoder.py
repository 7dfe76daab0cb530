"""Fits the audio decoder by regression from slightly noisy latents to tones. The unused encoder stays random."""

import random
from pathlib import Path
from typing import Any

import diffusers
import torch

from tools.train_mini import latents, world
from tools.train_mini.loop import Plan, train

PLAN = Plan({300: 4e-3, 1000: 0})
BATCH, HOPS = 6, 10


def new_audio_vae() -> Any:
    library: Any = diffusers
    return library.AutoencoderKLMiniMaxH3Audio(
        encoder_dim=1,
        latent_dim=32,
        num_attention_heads=1,
        decoder_dim=32,
        decoder_rates=(50, 4, 4),
        decoder_kernel_sizes=(100, 12, 8),
        resblock_kernel_sizes=(3,),
        resblock_dilation_sizes=((1,),),
        latents_mean=[0.0] * latents.AUDIO_CHANNELS,
        latents_std=[1.0] * latents.AUDIO_CHANNELS,
    )


def train_audio_vae(state: Path) -> Any:
    torch.manual_seed(0)
    vae = new_audio_vae()

    def backward(step: int, rng: random.Random) -> float:
        inputs, targets = [], []
        for _ in range(BATCH):
            scene, start = world.random_scene(rng), rng.randrange(world.AUDIO_LATENTS - HOPS)
            envelope = world.loudness(scene)[rng.randrange(2), None, start : start + HOPS]
            clean = latents.audio_latents(envelope, scene.ball).mT
            inputs.append(clean + rng.uniform(0, 0.15) * torch.randn_like(clean))
            targets.append(world.tone(envelope, scene.ball))
        decoded = vae.decode(torch.cat(inputs)).sample
        loss = torch.nn.functional.smooth_l1_loss(decoded, torch.stack(targets), beta=0.05)
        torch.autograd.backward(loss)
        return loss.item()

    train(state, {name: p for name, p in vae.named_parameters() if name.startswith("dec")}, PLAN, backward)
    return vae
