"""Times the loading of one stored text encoder layer of the released width, decoded by PyTorch and by MLX."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import mlx.core as mx
import numpy as np
import torch

from benchmarks.mlx.__main__ import preload_openblas
from components.backends.mlx.arrays import from_torch
from components.backends.mlx.modules import read_array
from components.weights.formats.encodings import Piece, RowMap, find_weights
from components.weights.formats.metadata import DeclaredStorage
from components.weights.formats.parsing import read_header
from components.weights.formats.parts import Part
from components.weights.formats.tensor_io import read_weights, save_tensors

# Each shape of matrix in a layer of Qwen3-VL-32B, with how many of it there are.
MATRICES = {(8192, 5120): 1, (1024, 5120): 2, (5120, 8192): 1, (25600, 5120): 2, (5120, 25600): 1}


def report() -> list[str]:
    lines = [
        "| One layer to BF16 | By PyTorch | By MLX | Outside MLX | Share of PyTorch's |",
        "|---" * 5 + "|",
    ]
    for form in ("nvfp4", "int8_convrot"):
        seconds = np.zeros(3)
        for shape, count in MATRICES.items():
            with TemporaryDirectory() as folder:
                seconds += count * np.array(_time_matrix(_stored_matrix(form, *shape, Path(folder))))
        by_torch, by_mlx, outside = seconds
        lines.append(f"| {form} | {by_torch:.2f} s | {by_mlx:.2f} s | {outside:.2f} s | {outside / by_torch:.2f} |")
    return lines


def _time_matrix(part: Part) -> tuple[float, float, float]:
    """Returns the seconds by PyTorch, those by MLX, and those of the latter that are not spent in `mx.eval`."""
    by_torch = _seconds(lambda: from_torch(read_weights(part, ["m"], lambda _: torch.bfloat16)["m"]))
    evaluate, waits = mx.eval, []
    with patch.object(mx, "eval", lambda *arrays: waits.append(_seconds(lambda: evaluate(*arrays)))):
        by_mlx = _seconds(lambda: read_array(part, "m", mx.bfloat16))
    return by_torch, by_mlx, by_mlx - sum(waits)


def _stored_matrix(form: str, rows: int, columns: int, folder: Path) -> Part:
    codes = torch.randint(0, 256, (128, columns // 2 if form == "nvfp4" else columns), dtype=torch.uint8)
    codes = codes.repeat(rows // 128, 1)
    marker: dict[str, object]
    if form == "nvfp4":
        marker = {"format": "nvfp4"}
        scales = torch.full((rows, columns // 16), 0x38, dtype=torch.uint8)  # 1 in FP8
        tensors = {"weight": codes, "weight_scale": scales, "weight_scale_2": torch.ones(())}
        tensors["pre_quant_scale"] = torch.ones(columns)
    else:
        marker = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256}
        tensors = {"weight": codes.view(torch.int8), "weight_scale": torch.ones(rows, 1)}
    tensors["comfy_quant"] = torch.tensor(list(json.dumps(marker).encode()), dtype=torch.uint8)
    file = folder / "matrix.safetensors"
    save_tensors(file, {f"m.{name}": tensor for name, tensor in tensors.items()})
    (weight,) = find_weights(file.name, read_header(file).tensors, DeclaredStorage()).values()
    return Part({}, {"m": Piece(weight.stored, RowMap(0, np.arange(rows)), weight.encoding)})


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


if __name__ == "__main__":
    preload_openblas()
    print(*report(), sep="\n")
