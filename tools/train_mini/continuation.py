"""`mini_long`: `mini`, taught to go on from the end of a clip that it is given as a guide."""

import random
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from tools.train_mini import latents, network, world
from tools.train_mini.base import VIDEO_SHIFT, backward_batch, flow_loss, shifted
from tools.train_mini.dataset import REQUESTS, Request, Requests, anchors_of
from tools.train_mini.loop import Plan, train
from tools.train_mini.network import Weights
from tools.train_mini.polish import ENDING
from tools.train_mini.rollouts import Rollouts, Steering

PLAN = Plan({200: 8e-4, 900: 0}, warmup=30)
GUIDED_EXAMPLES, BATCH = 4, 6  # The other two keep up what `mini` knows: one of flow matching, and one rollout.
OVERLAPS = {22: 7, 5: 2}  # frames, and the latent frames that hold them
GUIDE_NOISE = 0.15  # at most. A film's own end is less clean than the world's.


@dataclass(frozen=True)
class Later(world.Scene):
    """A scene from a later frame on. The ball turns back at the picture's sides."""

    elapsed: int

    def x(self, frame: Tensor) -> Tensor:
        room = world.SIZE - 2 * world.MARGIN
        return world.MARGIN + room - ((super().x(frame + self.elapsed) - world.MARGIN) % (2 * room) - room).abs()


def continued(request: Request, rng: random.Random) -> Request:
    """One of the request's next three windows."""
    (overlap,) = rng.choices(list(OVERLAPS), [4, 1])
    elapsed = (world.FRAMES - overlap) * rng.choice([1, 1, 2, 3])
    scene = replace(request.scene, first_bounce=(request.scene.first_bounce - elapsed) % request.scene.period)
    video, audio = latents.rows_of(Later(**asdict(scene), elapsed=elapsed))
    seen = torch.arange(network.VIDEO_ROWS) < OVERLAPS[overlap] * network.GRID**2
    heard = (torch.arange(world.AUDIO_LATENTS) < round(overlap * world.AUDIO_LATENTS / world.FRAMES)).repeat(2)
    return replace(
        request,
        layout=network.with_guide(request.layout, seen, heard),
        keyframes=video[seen] + GUIDE_NOISE * rng.random() ** 2 * torch.randn_like(video[seen]),
        given_sound=audio[heard],
        video=video,
        audio=audio,
    )


def teach_continuation(state: Path, base: Weights, requests: Requests) -> Weights:
    weights = {name: weight.float().clone().requires_grad_() for name, weight in base.items()}
    rollouts = Rollouts(requests, [ENDING], None, Steering())
    text_only = [index for index in range(REQUESTS) if not anchors_of(index)]

    def backward(step: int, rng: random.Random) -> float:
        def loss_of(stored: Weights, item: int) -> Tensor:
            if item > GUIDED_EXAMPLES:
                return rollouts.loss(stored, rng)
            if item == GUIDED_EXAMPLES:
                request, position = requests[rng.randrange(REQUESTS)], rng.random()
            else:
                request = continued(requests[rng.choice(text_only)], rng)
                position = (item + rng.random()) / GUIDED_EXAMPLES
            sigmas = shifted(0.05 + 0.95 * position, VIDEO_SHIFT)
            return flow_loss(stored, request, sigmas, thin=rng.random() < 0.5, hold=True)

        return backward_batch(weights, loss_of, BATCH)

    train(state, weights | rollouts.state, PLAN, backward)
    return network.as_stored({name: weight.detach() for name, weight in weights.items()})
