"""What the bundled models draw and sound, measured on the MP4s that the runner writes.

Prints each figure beside its target, and exits with 1 if any is missed.
"""

import argparse
import importlib.util
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import h3run
from tools.train_mini import judge, world
from tools.train_mini.judge import Clip

Settings = dict[str, Any]

MINI: Settings = {"model": "mini"}
FAST: Settings = {"model": "mini_fast"}
FAST_MLX: Settings = {**FAST, "hardware": "mlx_cpu", "quantization": "int6", "quantization.dequantize_from_rows": 1}
# Each adapter's forwards.
ADAPTERS = {"turbo_lora": 8, "turbo_lora_4step": 4, "fasth3_dense": 4, "fasth3_vsa": 4}
# One memorised motion would be very near a true clip, so nearness counts only beside variety.
LEAST_VARIETY = 50
KEYFRAMES = {"first_frame": 0, "last_frame": world.FRAMES - 1}


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool:
        return (self.at_least is None or self.value >= self.at_least) and (
            self.at_most is None or self.value <= self.at_most
        )

    def __str__(self) -> str:
        bounds = [f"{sign} {bound:g}" for sign, bound in ((">=", self.at_least), ("<=", self.at_most)) if bound]
        return f"  {self.name:<62}{self.value:8.2f}  {' '.join(bounds)}{'' if self.met else '  MISSED'}".rstrip()


def prompt_for(scene: world.Scene) -> str:
    """Known words, in an order that no training prompt has."""
    sky = "at night" if scene.sky == "night" else "by day"
    return f"The {scene.ball} ball {sky}, bouncing on {scene.ground}"


def held_out_scenes(count: int) -> list[world.Scene]:
    rng = random.Random("held-out requests")
    return [world.random_scene(rng) for _ in range(count)]


def percent(hits: list[bool]) -> float:
    return 100 * statistics.mean(hits)


class Trial:
    """Requests that training never saw: new scenes, seeds and wording. Each clip is rendered once."""

    def __init__(self, folder: Path, count: int) -> None:
        self.folder = folder
        self.scenes = held_out_scenes(count)
        self.videos: dict[str, Path] = {}

    def clip(self, index: int, settings: Settings, keyframe: str | None, prompt: str | None) -> Clip:
        key, scene = repr((index, settings, keyframe, prompt)), self.scenes[index]
        if key not in self.videos:
            pictures: dict[str, Any] = {}
            if keyframe:
                pictures[keyframe] = self.folder / f"{keyframe}_{index}.png"
                Image.fromarray(world.picture(scene, KEYFRAMES[keyframe]).numpy()).save(pictures[keyframe])
            result = h3run.render(
                prompt or prompt_for(scene),
                output_dir=self.folder / f"clip_{len(self.videos)}",
                settings={**settings, "seed": 1000 + index},
                **pictures,
            )
            assert result.video_path is not None
            self.videos[key] = result.video_path
        return judge.read_clip(self.videos[key])

    def clips(self, settings: Settings, keyframe: str | None = None, prompt: str | None = None) -> list[Clip]:
        return [self.clip(index, settings, keyframe, prompt) for index in range(len(self.scenes))]

    def share(self, clips: list[Clip], right: Callable[[Clip, world.Scene], bool]) -> float:
        return percent([right(clip, scene) for clip, scene in zip(clips, self.scenes, strict=True)])

    def colour(self, clips: list[Clip]) -> float:
        return self.share(clips, lambda clip, scene: judge.ball_colour(clip) == scene.ball)

    def truths(self, clips: list[Clip]) -> list[float]:
        return list(map(judge.truth, clips, self.scenes))

    def variety(self, clips: list[Clip]) -> float:
        """Of the clips' motion, as a percentage of the world's."""
        return 100 * judge.variety(list(map(judge.nearest_true, clips, self.scenes))) / judge.variety(self.scenes)

    def likeness(self, clips: list[Clip], keyframe: str) -> float:
        """Mean PSNR between each scene's keyframe and the frame of its clip that should show it."""
        at = KEYFRAMES[keyframe]
        pictures = (world.picture(scene, at).numpy().astype(np.float64) for scene in self.scenes)
        return statistics.mean(judge.psnr(c.frames[at], picture) for c, picture in zip(clips, pictures, strict=True))


def median_gap(pictures: list[Clip], sounds: list[Clip]) -> float:
    return statistics.median(gap for pair in zip(pictures, sounds, strict=True) for gap in judge.sync_gaps(*pair))


def text_figures(trial: Trial, settings: Settings) -> Iterator[Figure]:
    clips = trial.clips(settings)
    yield Figure("ball has the prompted colour, %", trial.colour(clips), at_least=90)
    yield Figure("  and is one whole ball, %", trial.share(clips, lambda c, s: judge.whole_ball_colour(c) == s.ball))
    yield Figure(
        "ground and sky as prompted, %", trial.share(clips, lambda c, s: judge.scenery(c) == (s.ground, s.sky))
    )
    yield Figure("pitch follows the colour, %", trial.share(clips, lambda c, s: judge.pitch_colour(c) == s.ball))
    yield Figure("median gap from bounce to tone, frames", median_gap(clips, clips), at_most=2)
    yield Figure("  with another clip's sound", median_gap(clips, clips[1:] + clips[:1]))
    yield Figure("against the nearest true clip, dB", statistics.mean(trial.truths(clips)))
    yield Figure("variety of motion, % of the world's", trial.variety(clips), at_least=LEAST_VARIETY)


def first_frame_figures(trial: Trial, settings: Settings) -> Iterator[Figure]:
    clips = trial.clips(settings, "first_frame")
    held, free = (trial.likeness(group, "first_frame") for group in (clips, trial.clips(settings)))
    yield Figure("frame 0 against the first frame, dB", held, at_least=25)
    yield Figure("  closer than the same prompt and seed without it, dB", held - free, at_least=6)
    yield Figure("  median gap from bounce to tone, frames", median_gap(clips, clips), at_most=2)


def model_figures(trial: Trial, settings: Settings) -> Iterator[Figure]:
    yield from text_figures(trial, settings)
    yield from first_frame_figures(trial, settings)


def picture_figures(trial: Trial) -> Iterator[Figure]:
    unnamed = trial.clips(MINI, "first_frame", "A ball bouncing")
    yield Figure("ball has the first frame's colour when none is named, %", trial.colour(unnamed))
    yield Figure(
        "final frame against the last frame, dB", trial.likeness(trial.clips(MINI, "last_frame"), "last_frame")
    )
    unknown = trial.clips(MINI, prompt="Waves break under a lighthouse, gulls cry")
    yield Figure("unknown words still give a ball, %", percent([judge.ball_colour(c) is not None for c in unknown]))


def adapter_figures(trial: Trial, adapter: str) -> Iterator[Figure]:
    steps = ADAPTERS[adapter]
    adapted, plain = trial.clips({**MINI, "adapter": adapter}), trial.clips({**MINI, "scheduler.steps": steps})
    with_it, without = trial.truths(adapted), trial.truths(plain)
    gains = [a - b for a, b in zip(with_it, without, strict=True)]
    yield Figure("against the nearest true clip, dB", statistics.mean(with_it))
    yield Figure(f"  plain mini at {steps} steps", statistics.mean(without))
    yield Figure("  gain, in standard errors", statistics.mean(gains) / statistics.stdev(gains) * len(gains) ** 0.5, 2)
    yield Figure("variety of motion, % of the world's", trial.variety(adapted), at_least=LEAST_VARIETY)
    yield Figure(f"  plain mini at {steps} steps", trial.variety(plain))
    for label, clips in (("", adapted), (f"  plain mini at {steps} steps: ", plain)):
        yield Figure(f"{label}prompted colour, %", trial.colour(clips))
        yield Figure(f"{label}median gap, frames", median_gap(clips, clips))
        pairs = zip(clips, trial.clips(MINI), strict=True)
        likeness = statistics.mean(judge.psnr(clip.frames, full.frames) for clip, full in pairs)
        yield Figure(f"{label}against mini's 16-step clip, dB", likeness)


def time_figures(trial: Trial) -> Iterator[Figure]:
    began = time.monotonic()
    script = Path(__file__).resolve().parents[1] / "run.py"
    subprocess.run([sys.executable, script], cwd=trial.folder, check=True, capture_output=True)
    yield Figure("python run.py, seconds", time.monotonic() - began, at_most=30)


SECTIONS: dict[str, Callable[[Trial], Iterator[Figure]]] = {
    "mini": lambda trial: model_figures(trial, MINI),
    "pictures": picture_figures,
    "mini_fast": lambda trial: model_figures(trial, FAST),
    "mlx_int6": lambda trial: model_figures(trial, FAST_MLX),
    **{name: partial(adapter_figures, adapter=name) for name in ADAPTERS},
    "time": time_figures,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.mini_quality", description=__doc__)
    parser.add_argument("--requests", type=int, default=20, help="requests behind each figure, at least 2")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    arguments = parser.parse_args()
    if arguments.requests < 2:
        parser.error("--requests must be at least 2")
    if "mlx_int6" in arguments.only and importlib.util.find_spec("mlx") is None:
        parser.error("mlx_int6 needs MLX: install it, or choose other sections with --only")
    met = True
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(Path(folder), arguments.requests)
        for section in arguments.only:
            figures = list(SECTIONS[section](trial))
            print(section, *figures, sep="\n", flush=True)
            met &= all(figure.met for figure in figures)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
