"""Films of several windows on a bundled model: how time and memory grow, and how well the joins hold.

Prints each figure beside its target, and exits with 1 if any is missed.
"""

import argparse
import math
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import chain, count, pairwise
from pathlib import Path

import numpy as np
from PIL import Image

import h3run
from benchmarks.mini_quality import Figure, held_out_scenes, prompt_for
from components.media.mp4 import read_frames, read_sound
from tools.train_mini import judge, world


class Films:
    def __init__(self, session: h3run.Session, folder: Path) -> None:
        self.session, self.folders = session, (folder / str(number) for number in count())

    def render(self, **settings: object) -> h3run.Result:
        return self.session.render(settings={**settings, "output_dir": next(self.folders)})

    def frames(self, **settings: object) -> judge.Array:
        video = self.render(**settings).video_path
        assert video is not None
        return judge.read_clip(video).frames


def growth(films: Films) -> Iterator[Figure]:
    seconds, peaks = {}, {}
    for windows in (2, 1, 2, 6, 10):  # the first one loads the models
        started = time.process_time()
        result = films.render(windows=windows, prompt_cache=False)
        seconds[windows], peaks[windows] = time.process_time() - started, result.record["peak_memory_bytes"]["host"]
    assert result.video_path is not None
    (sound, rate), frames = read_sound(result.video_path), sum(1 for _ in read_frames(result.video_path))
    yield Figure(
        "Ten windows: frames between the ends of sound and picture", abs(sound.shape[1] / rate * 24 - frames), at_most=1
    )
    later = (seconds[10] - seconds[6]) / (seconds[6] - seconds[2])
    yield Figure("CPU time of windows 7 to 10, over that of 3 to 6", later, at_most=1.15)
    yield Figure("Peak memory of ten windows, over that of one", peaks[10] / peaks[1], at_most=1.1)


def holds(frames: judge.Array) -> bool:
    """Whether the ball is whole at the join, and steps no further there than it does somewhere else."""
    balls = pairwise(map(judge.find_ball, frames))
    steps = [math.hypot(a.x - b.x, a.y - b.y) if a and b else math.nan for a, b in balls]
    join = slice(world.FRAMES - 2, world.FRAMES + 1)  # with a step on either side, over which a decoder may spread it
    at_join, steps[join] = steps[join], []
    return all(step <= np.nanmax([0, *steps]) for step in at_join)


def held_out_requests(requests: int) -> list[tuple[str, int]]:
    """Prompts and seeds. A film's second window takes the seed in between."""
    return [(prompt_for(scene), 1000 + 2 * index) for index, scene in enumerate(held_out_scenes(requests))]


def joins(films: Films, requests: int) -> Iterator[Figure]:
    held = {"overlap=22": 0, "overlap=5": 0, "last-frame chaining": 0}
    for prompt, seed in held_out_requests(requests):
        first = films.render(prompt=prompt, seed=seed)
        following = {"prompt": prompt, "seed": seed + 1}
        for overlap in (22, 5):
            held[f"overlap={overlap}"] += holds(
                films.frames(continue_from=first.output_dir, overlap=overlap, **following)
            )
        before, last = judge.read_clip(first.output_dir / "video.mp4").frames, first.output_dir / "last.png"
        Image.fromarray(before[-1].astype(np.uint8)).save(last)
        held["last-frame chaining"] += holds(np.concatenate([before, films.frames(first_frame=last, **following)[1:]]))
    for method, hits in held.items():
        target = 0.8 * requests if method == "overlap=22" else None
        yield Figure(f"Joins that hold, of {requests}: {method}", hits, at_least=target)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="mini_long", choices=["mini", "mini_fast", "mini_long"])
    parser.add_argument("--requests", type=int, default=20)
    arguments, missed = parser.parse_args(), False
    with (
        tempfile.TemporaryDirectory() as folder,
        h3run.Session({"model": arguments.model, "cache_dir": folder}) as session,
    ):
        films = Films(session, Path(folder))
        for figure in chain(growth(films), joins(films, arguments.requests)):
            print(figure, flush=True)
            missed |= not figure.met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
