"""Flow matching for `mini`."""

import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import Tensor

from tools.train_mini import network
from tools.train_mini.dataset import REQUESTS, Request, Requests
from tools.train_mini.loop import Plan, train
from tools.train_mini.network import Weights
from tools.train_mini.world import LATENT_FRAMES

PLAN = Plan({3000: 3e-3, 3700: 2.58e-3, 4300: 2.16162e-3, 5800: 4.55078e-4, 5850: 1.1e-3, 7600: 0}, warmup=50)
BATCH = 6
# Leaving rows out makes a step cheaper. The first and last steps see whole requests.
THINNED_STEPS = range(1600, 7400)
# From this step on, the latent frames that a keyframe pins count more.
HOLDING_FROM, HOLDING_WEIGHT = 3700, 6.0
VIDEO_SHIFT, AUDIO_SHIFT = 12.0, 3.0
AUDIO_WEIGHT = 0.5

Pair = tuple[Tensor, Tensor]


def new_transformer() -> Any:
    library: Any = diffusers
    return library.MiniMaxH3Transformer3DModel(**network.CONFIG)


def initial_weights() -> Weights:
    torch.manual_seed(0)
    weights: Weights = dict(new_transformer().state_dict())
    for name, weight in weights.items():
        if "adaln_proj" in name or name.startswith(("norm_out.linear", "proj_out", "audio_proj_out")):
            weight.zero_()
        if name.endswith("adaln_proj.linear.bias"):
            weight.view(3, 6, -1)[:, 2::3] = 0.5  # Open gates let the blocks learn from the first step.
        if name.endswith(("norm_q.weight", "norm_k.weight")):
            weight.fill_(1.3)
    weights["time_embedder.linear_1.weight"] *= 4  # Timesteps span only 0..1, where the sinusoids barely move.
    return weights


def shifted(position: float, video_shift: float) -> tuple[float, float]:
    """The video and audio noise levels at one position of the unshifted schedule."""
    video, audio = (shift * position / (1 + (shift - 1) * position) for shift in (video_shift, AUDIO_SHIFT))
    return video, audio


def noised(clean: Pair, noise: Pair, sigmas: tuple[float, float]) -> Pair:
    return clean[0].lerp(noise[0], sigmas[0]), clean[1].lerp(noise[1], sigmas[1])


def velocity(
    weights: Weights,
    request: Request,
    state: Pair,
    sigmas: tuple[float, float],
    keep: int | None,
    present: Tensor | None = None,
) -> Pair:
    keyframes = request.keyframes.lerp(torch.randn_like(request.keyframes), 1 - network.KEYFRAME_TIME)
    given = keyframes, request.given_sound
    return network.forward(weights, request.layout, request.text, given, state, sigmas, keep, present)


def error(predicted: Pair, target: Pair, held: tuple[str, ...]) -> Tensor:
    by_frame = (predicted[0] - target[0]).square().view(LATENT_FRAMES, -1).mean(1)
    emphasis = torch.ones(LATENT_FRAMES)
    for anchor in held:
        emphasis[0 if anchor == "first" else -1] = HOLDING_WEIGHT
    return (by_frame * emphasis).mean() + AUDIO_WEIGHT * (predicted[1] - target[1]).square().mean()


def thinned(request: Request) -> Tensor:
    """A random mask without most of the rows that teach least: vision tokens, sound, the ground and the high sky."""
    video = torch.tensor([0.3, 1, 1, 1, 0.2]).repeat_interleave(network.GRID).repeat(LATENT_FRAMES)
    chances = torch.cat([request.layout.groups[: -len(video)] @ torch.tensor([0.2, 1, 0.35, 1, 0.35]), video])
    return torch.rand_like(chances) < chances


def backward_batch(weights: Weights, loss_of: Callable[[Weights, int], Tensor], batch: int) -> float:
    """Backpropagate the mean of `batch` losses, casting the weights once for all of them."""
    stored = network.as_stored(weights, network.FASTEST_DTYPE)
    leaves = {name: weight.detach().requires_grad_() for name, weight in stored.items()}
    total = 0.0
    for item in range(batch):
        loss = loss_of(leaves, item) / batch
        torch.autograd.backward(loss)
        total += loss.item()
    trained = [(stored[name], leaf.grad) for name, leaf in leaves.items() if stored[name].requires_grad]
    torch.autograd.backward([weight for weight, _ in trained], [g for _, g in trained if g is not None])
    return total


def flow_loss(weights: Weights, request: Request, sigmas: tuple[float, float], thin: bool, hold: bool) -> Tensor:
    clean = request.video, request.audio
    noise = torch.randn_like(clean[0]), torch.randn_like(clean[1])
    target = clean[0] - noise[0], clean[1] - noise[1]
    present = thinned(request) if thin else None
    video, audio = velocity(weights, request, noised(clean, noise, sigmas), sigmas, None, present)
    if present is not None:
        _, heard, seen = present[:, None].tensor_split([-len(video) - len(audio), -len(video)])
        video, audio = video.where(seen, target[0]), audio.where(heard, target[1])
    return error((video, audio), target, request.anchors if hold else ())


def train_base(state: Path, requests: Requests) -> Weights:
    weights = {name: weight.requires_grad_() for name, weight in initial_weights().items()}

    def backward(step: int, rng: random.Random) -> float:
        def loss_of(stored: Weights, item: int) -> Tensor:
            request = requests[rng.randrange(REQUESTS)]
            # Each item takes its own part of the schedule. The shifts cover those that the students will use.
            sigmas = shifted(0.02 + 0.98 * (item + rng.random()) / BATCH, rng.choice([12, 12, 10, 6]))
            thin = step in THINNED_STEPS and rng.random() < 0.85
            return flow_loss(stored, request, sigmas, thin, hold=step >= HOLDING_FROM)

        return backward_batch(weights, loss_of, BATCH)

    train(state, weights, PLAN, backward)
    return network.as_stored({name: weight.detach() for name, weight in weights.items()})
