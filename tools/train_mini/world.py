"""The procedural world: a ball bounces on a strip of ground, and each bounce sounds a tone."""

import math
import random
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

SIZE, FRAMES, FPS = 160, 39, 24
LATENT_FRAMES, AUDIO_LATENTS = 12, 65
SAMPLE_RATE, HOP = 32000, 800
HORIZON, RADIUS = 128, 20
MARGIN = RADIUS + 4
SHORTEST_PERIOD, LONGEST_PERIOD = 21, 26
GRAVITY = 0.8  # pixels per frame squared

BALLS = {
    "red": (230, 40, 40),
    "orange": (250, 140, 20),
    "yellow": (250, 225, 30),
    "green": (40, 200, 70),
    "blue": (30, 100, 250),
    "purple": (175, 55, 215),
}
GROUNDS = {"grass": (55, 125, 50), "sand": (215, 180, 115), "snow": (240, 243, 250), "stone": (110, 110, 118)}
SKIES = {"day": (175, 215, 240), "night": (18, 22, 55)}
# Multiples of 40 Hz start every audio hop in the same phase, so a plain waveform loss can fit the decoder.
PITCHES = dict(zip(BALLS, (320, 400, 480, 600, 720, 800), strict=True))


@dataclass(frozen=True)
class Scene:
    ball: str
    ground: str
    sky: str
    start_x: float
    end_x: float
    period: float  # frames between bounces
    first_bounce: float

    def x(self, frame: Tensor) -> Tensor:
        return self.start_x + (self.end_x - self.start_x) * frame / (FRAMES - 1)

    def y(self, frame: Tensor) -> Tensor:
        since = (frame - self.first_bounce) % self.period
        return HORIZON - RADIUS - GRAVITY / 2 * since * (self.period - since)


def motion_of(start: Any, drift: Any, pace: Any, phase: Any) -> tuple[Any, Any, Any, Any]:
    """A scene's last four fields from four dice in 0..1. Tensors of dice give many motions at once."""
    start_x = MARGIN + (SIZE - 2 * MARGIN) * start
    period = SHORTEST_PERIOD + (LONGEST_PERIOD - SHORTEST_PERIOD) * pace
    # The ball drifts towards the far side, so a first frame says where it is going.
    return start_x, start_x + (SIZE / 2 - start_x) * (1 + drift), period, period * phase


def dice_of(scene: Scene) -> tuple[float, float, float, float]:
    return (
        (scene.start_x - MARGIN) / (SIZE - 2 * MARGIN),
        (scene.end_x - scene.start_x) / (SIZE / 2 - scene.start_x) - 1,
        (scene.period - SHORTEST_PERIOD) / (LONGEST_PERIOD - SHORTEST_PERIOD),
        scene.first_bounce / scene.period,
    )


def random_scene(rng: random.Random) -> Scene:
    ball, ground, sky = (rng.choice(list(names)) for names in (BALLS, GROUNDS, SKIES))
    return Scene(ball, ground, sky, *motion_of(*(rng.random() for _ in range(4))))


def scenery(ground: str, sky: str) -> Scene:
    """A scene whose ball is out of sight."""
    return Scene("red", ground, sky, -SIZE, -SIZE, 1, 0)


def draw(scene: Scene, frames: Tensor, cell: int = 1) -> Tensor:
    """Pictures [n, 3, SIZE / cell, SIZE / cell] in 0..1, averaged over square cells."""
    x, y = scene.x(frames), scene.y(frames)
    axis = torch.arange(SIZE) + 0.5
    distance = ((axis - x[:, None, None]).square() + (axis[:, None] - y[:, None, None]).square()).sqrt_()
    cover = (RADIUS + 0.5 - distance).clamp_(0, 1)[:, None]
    if cell > 1:
        cover = torch.nn.functional.avg_pool2d(cover, cell)
    ball, ground, sky = (
        torch.tensor(colour).view(3, 1, 1) / 255
        for colour in (BALLS[scene.ball], GROUNDS[scene.ground], SKIES[scene.sky])
    )
    background = torch.where(axis[::cell, None] < HORIZON, sky, ground)
    return background + cover * (ball - background)


def picture(scene: Scene, frame: int) -> Tensor:
    """One frame as [SIZE, SIZE, 3] bytes."""
    return (draw(scene, torch.tensor([frame]))[0] * 255).round().byte().permute(1, 2, 0).contiguous()


def loudness(scene: Scene) -> Tensor:
    """The tone's envelope [2, AUDIO_LATENTS] in the left and right channels, one value a hop."""
    bounces = torch.arange(scene.first_bounce, FRAMES, scene.period)[:, None]
    since = (torch.arange(AUDIO_LATENTS) + 0.5) * HOP / SAMPLE_RATE - bounces / FPS
    envelope = (1 + since / 0.025).clamp(0, 1) * (-since.clamp(min=0) / 0.1).exp()
    pan = scene.x(bounces) / SIZE * math.pi / 2
    return torch.stack([(envelope * pan.cos()).sum(0), (envelope * pan.sin()).sum(0)])


def tone(envelope: Tensor, ball: str) -> Tensor:
    """The waveform [channels, hops * HOP] of an envelope [channels, hops]."""
    smooth = torch.nn.functional.interpolate(envelope[None], scale_factor=HOP, mode="linear")[0]
    return 0.7 * smooth * torch.sin(torch.arange(smooth.shape[1]) * (2 * math.pi * PITCHES[ball] / SAMPLE_RATE))
