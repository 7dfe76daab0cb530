"""What previews, a step cache and a warm session cost on the bundled model: `python -m benchmarks.options`.

Denoising is measured in processor time, which other programs disturb less.
"""

import statistics
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h3run
from benchmarks.speed.bench import print_table

ROUNDS = 3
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


def outside_stages(session: h3run.Session, folder: Path, seed: int) -> float:
    started = time.perf_counter()
    settings = {"adapter": "turbo_lora_4step", "seed": seed}
    seconds = session.render(output_dir=folder / str(seed), settings=settings).record["seconds"]
    stages = sum(value for name, value in seconds.items() if name not in ("request", "total"))
    return float(time.perf_counter() - started - stages)


def main() -> None:
    with tempfile.TemporaryDirectory() as name, h3run.Session({"cache_dir": f"{name}/cache"}) as session:
        folder = Path(name)
        overhead = statistics.median([outside_stages(session, folder, seed) for seed in range(8)][1:])
        rounds = [
            [denoising(session, folder, {"scheduler.steps": 2, "preview": preview}) for preview in (False, True)]
            for _ in range(ROUNDS)
        ]
        plain, previewed = map(min, zip(*rounds, strict=True))
        whole, cached = (
            denoising(session, folder, {"scheduler.steps": 49, "step_cache": cache}) for cache in ("none", "schedule")
        )
    rows = [
        ["Denoising with previews / without", f"{previewed / plain:.3f}", "1.03"],
        ["49 steps with step_cache=schedule / without", f"{cached / whole:.2f}", "0.55"],
        ["A warm request outside its stages, ms", f"{1000 * overhead:.0f}", "50"],
    ]
    print_table("Against the targets", ["", "Measured", "At most"], rows)


if __name__ == "__main__":
    main()
