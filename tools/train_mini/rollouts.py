"""Training on a model's own sampling paths.

Flow matching shows a model only noised true clips, so it never learns to mend a ball that its earlier steps split or
lost. Here each step starts where the model's last one ended, and aims at the true clip nearest to that start.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise

import torch
from torch import Tensor

from tools.train_mini import latents, network, world
from tools.train_mini.base import Pair, error, shifted, velocity
from tools.train_mini.dataset import KEYFRAMES, REQUESTS, Request, Requests
from tools.train_mini.nearest import nearest_scene
from tools.train_mini.network import Weights

PATHS = 64  # under way at once, so that a batch's examples are unrelated


@dataclass(frozen=True)
class Ladder:
    positions: Sequence[float]  # unshifted, in thousandths
    video_shift: float
    untrained_steps: int = 0  # the first ones, which only lead to the rest

    @property
    def steps(self) -> list[tuple[tuple[float, float], tuple[float, float]]]:
        """The noise levels before and after each step."""
        return list(pairwise(shifted(position / 1000, self.video_shift) for position in (*self.positions, 0)))


@cache
def scenery_rows(ground: str, sky: str) -> Tensor:
    return latents.to_rows(latents.video_code().clip(world.scenery(ground, sky)))


def nearest_answer(request: Request, video: Tensor, sigma: float) -> world.Scene:
    """Among the scenes that the request allows, the nearest to `video`, which has noise of level `sigma`."""

    def allowed(true: str, names: Sequence[str]) -> Sequence[str]:
        return [true] if request.anchors or true in request.prompt.lower() else names

    scene = request.scene
    foregrounds = {
        (ground, sky): video - (1 - sigma) * scenery_rows(ground, sky)
        for ground in allowed(scene.ground, list(world.GROUNDS))
        for sky in allowed(scene.sky, list(world.SKIES))
    }
    ground, sky = min(foregrounds, key=lambda scenery: float(foregrounds[scenery].square().sum()))
    return nearest_scene(
        latents.video_code().frames_of(latents.from_rows(foregrounds[ground, sky])),
        replace(scene, ground=ground, sky=sky),
        allowed(scene.ball, list(world.BALLS)),
        [KEYFRAMES[anchor] for anchor in request.anchors],
    )


@dataclass(frozen=True)
class Steering:
    """Trades clean clips against varied ones. With much foresight, every ball ends up bouncing in the middle."""

    foresight: float = 0.0  # how far towards the model's own prediction the nearest clip is looked for
    guided: float = 0.0  # the share of paths that follow their targets rather than the model


class Rollouts:
    def __init__(self, requests: Requests, ladders: Sequence[Ladder], keep: int | None, steering: Steering) -> None:
        self.requests, self.ladders, self.keep, self.steering = requests, ladders, keep, steering
        self.video = torch.zeros(PATHS, network.VIDEO_ROWS, 4 * latents.CHANNELS)
        self.audio = torch.zeros(PATHS, network.AUDIO_ROWS, latents.AUDIO_CHANNELS)
        self.places = torch.zeros(PATHS, 3, dtype=torch.long)  # request, ladder, steps taken

    @property
    def state(self) -> Weights:
        """To be saved with the weights, so that a resumed run continues the same paths."""
        return {"rollouts.video": self.video, "rollouts.audio": self.audio, "rollouts.places": self.places}

    def loss(self, weights: Weights, rng: random.Random) -> Tensor:
        """Take one path a step further, and return that step's error."""
        path = rng.randrange(PATHS)
        if self.places[path, 2] == 0:
            self._begin(path, weights, rng)
        request, state, sigmas = self._at(path)
        predicted = velocity(weights, request, state, sigmas, self.keep)
        is_guided = path < self.steering.guided * PATHS
        ahead = 0.0 if is_guided else self.steering.foresight * sigmas[0]
        scene = nearest_answer(request, state[0] + ahead * predicted[0].detach(), sigmas[0] - ahead)
        video, audio = latents.rows_of(scene)
        target = (video - state[0]) / sigmas[0], (audio - state[1]) / sigmas[1]
        self._advance(path, target if is_guided else predicted)
        return error(predicted, target, request.anchors)

    @torch.no_grad()
    def _begin(self, path: int, weights: Weights, rng: random.Random) -> None:
        ladder = rng.randrange(len(self.ladders))
        self.places[path] = torch.tensor([rng.randrange(REQUESTS), ladder, 0])
        self.video[path].normal_()
        self.audio[path].normal_()
        for _ in range(self.ladders[ladder].untrained_steps):
            self._advance(path, velocity(weights, *self._at(path), self.keep))

    def _at(self, path: int) -> tuple[Request, Pair, tuple[float, float]]:
        index, ladder, taken = self.places[path].tolist()
        state = self.video[path].clone(), self.audio[path].clone()
        return self.requests[index], state, self.ladders[ladder].steps[taken][0]

    @torch.no_grad()
    def _advance(self, path: int, moves: Pair) -> None:
        _, ladder, taken = self.places[path].tolist()
        steps = self.ladders[ladder].steps
        now, then = steps[taken]
        self.video[path] += (now[0] - then[0]) * moves[0]
        self.audio[path] += (now[1] - then[1]) * moves[1]
        self.places[path, 2] = (taken + 1) % len(steps)
