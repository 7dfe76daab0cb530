"""This benchmark loads and merges weights at the released width: `python -m benchmarks.loading`.

It needs 6 GiB of disk and 8 GiB of memory. With `--gguf` it only compares a Q4_K file with its safetensors twin.
Each case runs in a process of its own. Memory is the rise of its peak resident size, mapped files included.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from math import prod
from pathlib import Path
from timeit import timeit
from typing import Any

import diffusers
import gguf
import numpy as np
import psutil
import torch
from safetensors.torch import save_file

from benchmarks.speed.bench import print_table
from components.backends.hardware import Hardware, Holding
from components.backends.torch.backend import TorchBackend
from components.backends.torch.fp8 import Fp8
from components.cache.entry import load_verified, save_with_checksums
from components.h3.config import TransformerConfig
from components.h3.schedule import Schedule, uniform
from components.system.files import format_bytes
from components.system.memory import HostPeak
from components.weights.adapters.adapter import open_adapter
from components.weights.adapters.settings import AdapterLayer
from components.weights.convert.adaln import AdaLn
from components.weights.convert.conversion import Converter
from components.weights.formats.parsing import read_header
from components.weights.formats.tensor_io import read_tensor
from components.weights.sources.location import Local
from components.weights.sources.transformer_source import open_transformer

CONFIG = TransformerConfig(blocks=2)
RANK = 128
ROUNDS = 3
ADAPTER = "adapter.safetensors"
TWIN = "transformer/diffusion_pytorch_model.safetensors"
Q4_K = "transformer/Q4_K.gguf"
Diffusers: Any = diffusers.MiniMaxH3Transformer3DModel


def write_files(folder: Path) -> None:
    """Writes a BF16 transformer of noise, and an adapter for it."""
    with torch.device("meta"):
        model = Diffusers(num_layers=CONFIG.blocks)
    torch.manual_seed(0)
    noise = torch.randn(2**24).mul_(0.02).bfloat16()

    def random(*shape: int) -> torch.Tensor:
        return noise.repeat(-(-prod(shape) // len(noise)))[: prod(shape)].view(shape)

    model.save_config(folder / "transformer")
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    save_file(
        {name: random(*shape) for name, shape in shapes.items()},
        folder / TWIN,
    )
    pairs: dict[str, torch.Tensor] = {}
    for name, shape in shapes.items():
        if ".attn.to_" in name or ".ff." in name:
            module = f"transformer.{name.removesuffix('.weight')}"
            pairs |= {
                f"{module}.lora_A.weight": random(RANK, shape[1]),
                f"{module}.lora_B.weight": random(shape[0], RANK),
            }
    save_file({name: factor.clone() for name, factor in pairs.items()}, folder / ADAPTER)


def write_gguf(folder: Path) -> None:
    """Writes the same tensors as GGUF. The `gguf` package cannot quantize to Q4_K, so those blocks are noise."""
    writer = gguf.GGUFWriter(folder / Q4_K, "minimax_h3", use_temp_file=True)
    for name, stored in read_header(folder / TWIN).tensors.items():
        if len(stored.shape) != 2 or "blocks." not in name:
            writer.add_tensor(name, read_tensor(stored).float().numpy())
            continue
        # The rows of the AdaLN matrices do not divide into Q4_K's blocks.
        ggml_type = gguf.GGMLQuantizationType["Q4_0" if stored.shape[1] % 256 else "Q4_K"]
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
        blocks = np.random.default_rng(0).integers(0, 256, (prod(stored.shape) // block_weights, block_bytes), np.uint8)
        blocks[:, :4] = np.full(2, 1e-4, np.float16).view(np.uint8)  # a block starts with its scales
        writer.add_tensor(name, blocks.reshape(stored.shape[0], -1), raw_dtype=ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def ours(folder: Path, fp8: bool, adapted: bool, file: str = TWIN) -> object:
    """Loads the transformer, with the AdaLN table for Turbo's eight steps, which diffusers leaves to every forward."""
    backend = TorchBackend(Hardware("torch", "cpu", "bfloat16"))
    source = open_transformer(Local(folder / file), "auto")
    adapters = [open_adapter(AdapterLayer(str(folder / ADAPTER), mode="merge"), source.config, False)] * adapted
    timesteps = Schedule(uniform(8), 6.0, 3.0).distinct_timesteps()
    rows = AdaLn(source.checkpoint(), adapters, "cpu").rows(timesteps, torch.bfloat16, lambda done, total: None)
    weight_format = Fp8() if fp8 else backend.unquantized()
    converter = Converter(source.config, source.checkpoint(), adapters, weight_format, torch.bfloat16, "cpu")
    transformer = backend.transformer(source.config, converter.unit, weight_format, Holding("resident"))
    transformer.occupy(lambda done, total: None)
    return transformer, rows


def theirs(folder: Path) -> object:
    model = Diffusers.from_pretrained(folder / "transformer", torch_dtype=torch.bfloat16)
    model.load_lora_adapter(str(folder), weight_name=ADAPTER)
    model.fuse_lora()
    return model


def cost_of_checksums(folder: Path) -> float:
    """Returns how much checksums slow the reading of one cached FP8 block, from memory, where no disk hides it."""
    source = open_transformer(Local(folder / "transformer"), "auto")
    unit = Converter(source.config, source.checkpoint(), [], Fp8(), torch.bfloat16, "cpu").unit("blocks.0")
    files = folder / "checked.safetensors", folder / "unchecked.safetensors"
    save_with_checksums(files[0], unit)
    save_file(unit, files[1])
    rounds = [[timeit(partial(load_verified, file), number=1) for file in files] for _ in range(15)]
    checked, unchecked = map(statistics.median, zip(*rounds, strict=True))
    return float(checked / unchecked)


def _measure(load: Callable[..., object], *arguments: object) -> tuple[float, int]:
    import peft  # noqa: F401  (imported beforehand, so that diffusers is not charged for it)

    before, started = psutil.Process().memory_info().rss, time.perf_counter()
    with HostPeak() as peak:
        load(*arguments)
    return time.perf_counter() - started, peak.bytes - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gguf", action="store_true", help="run only the Q4_K file and its twin")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    arguments = parser.parse_args()
    cases: dict[str, tuple[Any, ...]] = {"FP8": (ours, True, False), "FP8, from Q4_K": (ours, True, False, Q4_K)}
    if not arguments.gguf:
        cases |= {
            "FP8, adapter merged": (ours, True, True),
            "BF16": (ours, False, False),
            "BF16, adapter merged": (ours, False, True),
            "diffusers: BF16, load and fuse": (theirs,),
        }
    runs: dict[str, list[tuple[float, int]]] = {case: [] for case in cases}
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh,
    ):
        fresh.submit(write_files, Path(folder)).result()
        fresh.submit(write_gguf, Path(folder)).result()
        checksums = None if arguments.gguf else fresh.submit(cost_of_checksums, Path(folder)).result()
        for _ in range(arguments.rounds):
            for case, (load, *options) in cases.items():
                runs[case].append(fresh.submit(_measure, load, Path(folder), *options).result())
    seconds = {case: statistics.median(time for time, _ in found) for case, found in runs.items()}
    memory = {case: max(peak for _, peak in found) for case, found in runs.items()}
    rows = ([case, f"{seconds[case]:.1f}", format_bytes(memory[case])] for case in cases)
    print_table(
        "Loading two blocks and the refiner at the released width", ["Case", "Seconds", "Added peak memory"], rows
    )

    ratios = [("Peak from Q4_K / peak from safetensors", memory["FP8, from Q4_K"] / memory["FP8"], 1.2)]
    if checksums is not None:
        fp8_size, largest = sum(map(CONFIG.matrix_weights, CONFIG.units)), 4 * 2 * CONFIG.ffn * CONFIG.hidden
        merging = max(memory[f"{kind}, adapter merged"] - memory[kind] for kind in ("FP8", "BF16"))
        merge_time = seconds["BF16, adapter merged"] / seconds["diffusers: BF16, load and fuse"]
        ratios += [
            ("Peak with FP8 / size of the FP8 matrices", memory["FP8"] / fp8_size, 1.5),
            ("Peak added by merging / largest float32 tensor", merging / largest, 2),
            ("Our load and merge / diffusers' load and fuse", merge_time, 1),
            ("Loading cached weights with checksums / without", checksums, 1.1),
        ]
    print_table(
        "Against the targets",
        ["Ratio", "Measured", "At most"],
        ([name, f"{x:.2f}", f"{limit:g}"] for name, x, limit in ratios),
    )


if __name__ == "__main__":
    main()
