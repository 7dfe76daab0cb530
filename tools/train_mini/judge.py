"""Reads the world back out of a clip: the ball, its bounces and their tones."""

import math
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from tools.train_mini import world
from tools.train_mini.latents import CELL
from tools.train_mini.nearest import nearest_scene

Array = NDArray[np.float64]
BALL_AREA = math.pi * world.RADIUS**2
FRAMES = torch.arange(world.FRAMES)


@dataclass(frozen=True)
class Clip:
    frames: Array  # [frames, height, width, 3] in 0..255
    sound: Array  # [channels, samples]


@dataclass(frozen=True)
class Ball:
    colour: str
    x: float
    y: float


def read_clip(path: Path) -> Clip:
    with av.open(str(path)) as container:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    with av.open(str(path)) as container:
        sound = np.concatenate([frame.to_ndarray() for frame in container.decode(audio=0)], axis=1)
    return Clip(frames.astype(np.float64), sound.astype(np.float64))


def psnr(a: Array, b: Array) -> float:
    return 10 * math.log10(255**2 / max(float(np.mean((a - b) ** 2)), 1e-6))


def nearest(pixels: Array, palette: dict[str, tuple[int, int, int]]) -> str:
    colour = np.median(pixels.reshape(-1, 3), axis=0)
    return min(palette, key=lambda name: float(np.linalg.norm(colour - palette[name])))


def foreground(frame: Array) -> NDArray[np.bool_]:
    """What stands out from the sky, above the horizon."""
    above = frame[: world.HORIZON]
    mask: NDArray[np.bool_] = np.linalg.norm(above - np.median(above[::4, ::4], axis=(0, 1)), axis=-1) > 80
    return mask


def find_ball(frame: Array) -> Ball | None:
    """The foreground, if it has about a ball's area and is about as compact as a disc."""
    ys, xs = np.nonzero(foreground(frame))
    if not 0.6 < len(xs) / BALL_AREA < 1.5 or xs.var() + ys.var() > 0.75 * world.RADIUS**2:
        return None
    return Ball(nearest(frame[ys, xs], world.BALLS), float(xs.mean()) + 0.5, float(ys.mean()) + 0.5)


def prevailing(colours: list[str], clip: Clip) -> str | None:
    return next((name for name in world.BALLS if colours.count(name) >= 0.8 * len(clip.frames)), None)


def ball_colour(clip: Clip) -> str | None:
    """The foreground's colour in at least 80% of the frames, whatever its shape. A quarter of a ball must show."""
    shown = (frame[: world.HORIZON][foreground(frame)] for frame in clip.frames)
    return prevailing([nearest(pixels, world.BALLS) for pixels in shown if len(pixels) > BALL_AREA / 4], clip)


def whole_ball_colour(clip: Clip) -> str | None:
    """As `ball_colour`, but counting only the frames that show one whole ball."""
    return prevailing([ball.colour for ball in map(find_ball, clip.frames) if ball], clip)


def scenery(clip: Clip) -> tuple[str, str]:
    """The ground and the sky."""
    ground, sky = clip.frames[:, world.HORIZON :: 4, ::4], clip.frames[:, : world.HORIZON : 4, ::4]
    return nearest(ground, world.GROUNDS), nearest(sky, world.SKIES)


def peaks(values: Array, reach: int, floor: float) -> list[int]:
    """Where `values` is above `floor` and highest within `reach` on either side."""
    starts = [max(at - reach, 0) for at in range(len(values))]
    return [at for at, s in enumerate(starts) if values[at] > floor and s + values[s : at + reach + 1].argmax() == at]


def bounces(clip: Clip) -> list[int]:
    """The frames in which the ball turns round near the ground. The clip's ends show no turn."""
    depth = np.array([ball.y if ball else 0.0 for ball in map(find_ball, clip.frames)])
    return [at for at in peaks(depth, 5, world.HORIZON - world.RADIUS - 12) if 0 < at < len(depth) - 1]


def tones(clip: Clip) -> list[float]:
    """When the loudness peaks, in frames."""
    window = world.SAMPLE_RATE // 80
    power = (clip.sound**2).sum(0)
    loudness = np.sqrt(power[: len(power) // window * window].reshape(-1, window).mean(1))
    return [(at + 0.5) * window / world.SAMPLE_RATE * world.FPS for at in peaks(loudness, 16, 0.1)]


def sync_gaps(picture: Clip, sound: Clip) -> list[float]:
    """Frames from each visible bounce to the nearest tone. A clip without either counts as infinitely far off."""
    heard = tones(sound)
    return [min((abs(tone - at) for tone in heard), default=math.inf) for at in bounces(picture)] or [math.inf]


def pitch_colour(clip: Clip) -> str:
    """The ball whose pitch is nearest to the strongest frequency."""
    mono = clip.sound.sum(0)
    strongest = float(np.abs(np.fft.rfft(mono)).argmax()) * world.SAMPLE_RATE / len(mono)
    return min(world.PITCHES, key=lambda ball: abs(world.PITCHES[ball] - strongest))


def nearest_true(clip: Clip, asked: world.Scene) -> world.Scene:
    """Among the world's scenes in the colours asked for, the one whose motion fits the clip best."""
    cells = F.avg_pool2d(torch.from_numpy(clip.frames).float().permute(0, 3, 1, 2) / 255, CELL)
    return nearest_scene(cells - world.draw(world.scenery(asked.ground, asked.sky), FRAMES, CELL), asked, [asked.ball])


def truth(clip: Clip, asked: world.Scene) -> float:
    """PSNR against the nearest true clip. Blur, a wrong colour, and a ball that splits, jumps or fades all cost."""
    drawn = world.draw(nearest_true(clip, asked), FRAMES)
    return psnr(clip.frames, drawn.permute(0, 2, 3, 1).double().numpy() * 255)


def variety(scenes: list[world.Scene]) -> float:
    """How far a ball is from the mean of all the scenes' balls in the same frame: the root mean square, in pixels."""
    centres = torch.stack([torch.stack([scene.x(FRAMES), scene.y(FRAMES)]) for scene in scenes])
    return float(centres.var(0).sum(0).mean().sqrt())
