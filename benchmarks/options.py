"""What previews, a step cache and a warm session cost on the bundled model: `python -m benchmarks.options`.

Denoising is measured in processor time, which other programs disturb less.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h3run
from benchmarks.speed.bench import print_table

ROUNDS = 10
CLIP = {"width": 448, "height": 256, "frames": 124}
UNDECODED = {"pipeline.stages.decode_audio": None, "pipeline.stages.decode_video": None}


def denoising(session: h3run.Session, folder: Path, settings: Mapping[str, object]) -> float:
    stamps: list[float] = []

    def stamp(event: Mapping[str, Any]) -> None:
        if (event["event"], event["stage"]) == ("progress", "denoise"):
            stamps.append(time.process_time())

    session.render(
        output_dir=tempfile.mkdtemp(dir=folder), settings={**CLIP, **UNDECODED, **settings}, on_progress=stamp
    )
    return stamps[-1] - stamps[0]


def previews(session: h3run.Session, folder: Path) -> list[str]:
    rounds = [
        [denoising(session, folder, {"scheduler.steps": 1, "preview": preview}) for preview in (False, True)]
        for _ in range(ROUNDS)
    ]
    plain, previewed = map(min, zip(*rounds, strict=True))
    return ["Denoising with previews / without", f"{previewed / plain:.3f}", "1.03"]


def step_cache(session: h3run.Session, folder: Path) -> list[str]:
    whole, cached = (
        denoising(session, folder, {"scheduler.steps": 49, "step_cache": cache}) for cache in ("none", "schedule")
    )
    return ["49 steps with step_cache=schedule / without", f"{cached / whole:.2f}", "0.55"]


def overhead(session: h3run.Session, folder: Path) -> list[str]:
    def outside_stages(seed: int) -> float:
        started = time.perf_counter()
        settings = {"adapter": "turbo_lora_4step", "seed": seed}
        seconds = session.render(output_dir=folder / str(seed), settings=settings).record["seconds"]
        stages = sum(value for name, value in seconds.items() if name not in ("request", "total"))
        return float(time.perf_counter() - started - stages)

    _, *warm = map(outside_stages, range(ROUNDS))
    return ["A warm request outside its stages, ms", f"{1000 * statistics.median(warm):.0f}", "50"]


def main() -> None:
    parts = {part.__name__: part for part in (previews, step_cache, overhead)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    chosen = parser.parse_args().only
    with tempfile.TemporaryDirectory() as folder, h3run.Session({"cache_dir": f"{folder}/cache"}) as session:
        rows = [parts[name](session, Path(folder)) for name in chosen]
    print_table("Against the targets", ["", "Measured", "At most"], rows)


if __name__ == "__main__":
    main()
