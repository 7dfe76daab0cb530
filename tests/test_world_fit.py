"""The search for the nearest true clip is the yardstick of the bundled models, so it is checked on known answers."""

import random
from dataclasses import replace

import numpy as np
import pytest

from tools.train_mini import judge, world


def clip_of(scene):
    frames = np.stack([world.picture(scene, frame).numpy() for frame in range(world.FRAMES)])
    return judge.Clip(frames.astype(np.float64), np.zeros((2, 0)))


@pytest.mark.parametrize("seed", range(4))
def test_finds_the_motion_of_a_true_clip(seed):
    scene = world.random_scene(random.Random(seed))
    found = judge.nearest_true(clip_of(scene), replace(scene, start_x=30, end_x=100, period=22, first_bounce=1))
    assert (found.x(judge.FRAMES) - scene.x(judge.FRAMES)).abs().max() < 1
    assert (found.y(judge.FRAMES) - scene.y(judge.FRAMES)).abs().max() < 1


def test_a_jump_and_a_lost_ball_both_cost():
    scene = world.Scene("yellow", "grass", "night", start_x=30, end_x=120, period=24, first_bounce=9)
    whole = judge.truth(clip_of(scene), scene)
    for other in (replace(scene, start_x=130), world.scenery("grass", "night")):
        broken = clip_of(scene)
        broken.frames[:8] = clip_of(other).frames[:8]
        assert judge.truth(broken, scene) < whole - 10


def test_one_motion_has_no_variety():
    scene = world.random_scene(random.Random(0))
    assert judge.variety([scene, scene]) == 0
    moved = replace(scene, start_x=scene.start_x + 10, end_x=scene.end_x + 10)
    assert judge.variety([scene, moved]) == pytest.approx(10 / 2**0.5)
