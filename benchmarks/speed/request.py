"""Whole requests with a new prompt, from the call to the MP4: in a process that is warm, and in a fresh one."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.speed.bench import Bench, print_table
from benchmarks.speed.checkpoint import MINI, write_checkpoint
from benchmarks.speed.workload import GPU_CLIP

ROOT = Path(__file__).parents[2]
PROMPT = "A red ball bouncing on grass at night"
# Renders each prompt in turn, and prints the last one's record.
PROCESS = """
import h3run, json, sys, time
settings, folder, *prompts = sys.argv[1:]
for prompt in prompts:
    start = time.perf_counter()
    record = h3run.render(prompt, output_dir=f"{folder}/{len(prompt)}", settings=json.loads(settings)).record
print(json.dumps(record | {"call_seconds": time.perf_counter() - start}))
"""


def run(bench: Bench) -> None:
    title = f"Whole requests, at the {'released' if bench.on_gpu else 'bundled'} model's sizes; one run each"
    columns = ["Settings", "Process", "Denoising, s", "Request, s", "Peak GiB", "Attention"]
    with tempfile.TemporaryDirectory() as name:
        model = Path(name) / "model"
        write_checkpoint(model, released=bench.on_gpu)
        machine: dict[str, Any] = {"hardware": "cpu", "model.path": str(model), "quantization": "fp8"}
        if bench.on_gpu:  # the canvas is stated, or it would follow the first frame
            machine |= {"hardware": "h100", "width": GPU_CLIP.width, "height": GPU_CLIP.height}
        rows = (row for case, settings in cases(model).items() for row in _measure(bench, case, machine | settings))
        print_table(title, columns, rows)


def cases(model: Path) -> dict[str, dict[str, str]]:
    dense, gated = (str(model / f"{name}_adapter.safetensors") for name in ("dense", "vsa"))
    picture = str(MINI.parent / "sample.png")
    return {
        "FastH3 VSA adapter": {"experiment": "fastest", "adapter.path": gated},
        "FastH3 dense adapter, Sol": {"adapter": "fasth3_dense", "adapter.path": dense, "vsa": "sol"},
        "Turbo LoRA, first frame, Sol": {
            "adapter": "turbo_lora",
            "adapter.path": dense,
            "vsa": "sol",
            "first_frame": picture,
        },
    }


def _measure(bench: Bench, case: str, settings: dict[str, Any]) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as folder:  # one case's weight cache at a time: each takes 20 GB at full size
        settings = settings | {"cache_dir": f"{folder}/cache"}
        warm = _render(settings | {"keep_loaded": True}, folder, PROMPT, f"{PROMPT}, slowly")
        yield _row(bench, case, "warm", warm, warm["call_seconds"])

        start = time.perf_counter()
        fresh = _render(settings, folder, f"{PROMPT}, seen from above")
        assert fresh["weight_cache"]["hit"]
        yield _row(bench, case, "fresh, weights cached", fresh, time.perf_counter() - start)


def _render(settings: dict[str, Any], folder: str, *prompts: str) -> dict[str, Any]:
    command = [sys.executable, "-c", PROCESS, json.dumps(settings), folder, *prompts]
    record: dict[str, Any] = json.loads(subprocess.check_output(command, cwd=ROOT))
    return record


def _row(bench: Bench, case: str, process: str, record: dict[str, Any], seconds: float) -> list[str]:
    peak = record["peak_memory_bytes"]["device" if bench.on_gpu else "host"]
    times = f"{record['seconds']['denoise']:.2f}", f"{seconds:.2f}"
    return [case, process, *times, f"{peak / 2**30:.1f}", record["kernels"]["attention"]]
