"""Finds the scene of the world that a noisy, blurred or broken clip comes nearest to."""

from collections.abc import Sequence
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from tools.train_mini import world
from tools.train_mini.latents import CELL
from tools.train_mini.world import Scene

GUESSES, ROUNDS, PARENTS, CHILDREN = 2048, 8, 8, 16
# What a squared pixel between the ball and a keyframe's ball costs in the last round. The best guess scores 1.
PIN_COST = 0.2


def centres(dice: Tensor) -> Tensor:
    """[n, 4] dice to the ball's (x, y) in every frame, [FRAMES, n, 2]."""
    scenes, frames = Scene("", "", "", *world.motion_of(*dice.T)), torch.arange(world.FRAMES)[:, None]
    return torch.stack([scenes.x(frames), scenes.y(frames)], -1)


@cache
def guesses() -> Tensor:
    dice: Tensor = torch.quasirandom.SobolEngine(4).draw(GUESSES)  # type: ignore[no-untyped-call]
    return dice


@cache
def discs() -> Tensor:
    """[cells, cells]: the share of each cell that a ball covers when it is centred on another."""
    axis = (torch.arange(world.SIZE // CELL) + 0.5) * CELL
    cells = torch.cartesian_prod(axis, axis)
    return ((world.RADIUS - torch.cdist(cells, cells)) / CELL + 0.5).clamp(0, 1)


def overlap(maps: Tensor, points: Tensor, mode: str) -> Tensor:
    grid = points[:, None] * (2 / world.SIZE) - 1
    return F.grid_sample(maps[:, None], grid, mode, align_corners=False).sum((0, 1, 2))


def nearest_scene(foreground: Tensor, like: Scene, balls: Sequence[str], pinned: Sequence[int] = ()) -> Scene:
    """The scene whose ball best overlaps `foreground`: a clip less its scenery, as cells [FRAMES, 3, h, w].

    It has the scenery of `like` and one of the colours `balls`. In the frames `pinned`, its ball is where that of
    `like` is.
    """
    contrasts = torch.tensor([world.BALLS[ball] for ball in balls]) - torch.tensor(world.SKIES[like.sky])
    evidence = torch.einsum("bc,fcyx->bfyx", F.normalize(contrasts.float()), foreground)
    maps = (evidence.flatten(2) @ discs()).view_as(evidence)
    own = torch.tensor([world.dice_of(like)])
    dice = torch.cat([guesses(), own]) if pinned else guesses()
    points, pins = centres(dice), centres(own)[list(pinned)]
    by_colour = torch.stack([overlap(colour_maps, points, "bilinear") for colour_maps in maps])
    colour = int(by_colour.amax(1).argmax())
    scores, best = by_colour[colour], by_colour[colour].abs().max() + 1e-9

    generator = torch.Generator().manual_seed(0)
    for done in range(ROUNDS + 1):
        strain = (points[list(pinned)] - pins).square().sum((0, 2)) * PIN_COST * 0.5 ** (ROUNDS - done)
        parents = dice[(scores / best - strain).topk(PARENTS).indices]
        if done < ROUNDS:
            steps = torch.randn(CHILDREN, PARENTS, 4, generator=generator) * torch.tensor([1, 3, 3, 0.5])
            children = (parents + steps * 0.05 * 0.7**done).flatten(0, 1)
            dice = torch.cat([parents, torch.cat([children[:, :3].clamp(0, 1), children[:, 3:] % 1], 1)])
            points = centres(dice)
            scores = overlap(maps[colour], points, "bicubic")
    return Scene(balls[colour], like.ground, like.sky, *world.motion_of(*parents[0].tolist()))
