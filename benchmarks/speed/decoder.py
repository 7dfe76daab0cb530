"""The video decoder from latents to bytes on the host, beside diffusers' on the same weights."""

import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from accelerate import init_empty_weights
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.speed.bench import Bench, print_table
from benchmarks.speed.checkpoint import write_video_vae
from benchmarks.speed.workload import GPU_CLIP
from components.backends.hardware import Hardware, Holding
from components.backends.torch.backend import TorchBackend
from components.h3.decoding import PIXEL_MEAN, PIXEL_STD, TILE_LATENTS, WINDOW_LATENTS, chunk_windows, tile_spans
from components.h3.geometry import Geometry
from components.weights.formats.parsing import read_header
from components.weights.formats.parts import Part
from components.weights.formats.tensor_io import read_weights

CPU_CLIP = Geometry(448, 256, 56)
Frames = NDArray[np.uint8]
Decode = Callable[[Tensor], list[Frames]]


def run(bench: Bench) -> None:
    clip = GPU_CLIP if bench.on_gpu else CPU_CLIP
    latents = torch.randn(clip.video_shape)
    with tempfile.TemporaryDirectory() as name:
        write_video_vae(Path(name), released=bench.on_gpu)
        folder = Path(name) / "vae"
        config = json.loads((folder / "config.json").read_text())
        part = Part(config, read_header(folder / "diffusion_pytorch_model.safetensors").tensors)
        hardware = Hardware("torch", "cuda", "bfloat16") if bench.on_gpu else Hardware("torch", "cpu", "float32")
        backend = TorchBackend(hardware)
        decoders: dict[str, Decode] = {"diffusers": _diffusers_decoder(part, bench)}
        decoders["h3run"] = _our_decoder(backend, part, fp8=False)
        if bench.on_gpu and bench.has_fp8:
            decoders["h3run, FP8"] = _our_decoder(backend, part, fp8=True)
        chunks: dict[str, list[Frames]] = {}

        def keep(decoder: str) -> None:
            chunks[decoder] = decoders[decoder](latents)

        seconds = bench.race({decoder: partial(keep, decoder) for decoder in decoders})
    rows = []
    for name, taken in seconds.items():
        difference = np.abs(np.concatenate(chunks[name]).astype(np.int16) - chunks["diffusers"][0]).max()
        ratio, rate = f"{taken / seconds['diffusers']:.2f}", bench.flop_rate(_flops(config, clip), taken)
        rows.append([name, f"{taken:.3f}", ratio, rate, str(difference)])
    title = f"Video decoder of {config['decoder_num_layers']} layers, {clip.width}x{clip.height}x{clip.frames}"
    print_table(title, ["Decoder", "Seconds", "Ratio", "Rate (of ceiling)", "Pixels differ by at most"], rows)


def _our_decoder(backend: TorchBackend, part: Part, fp8: bool) -> Decode:
    decoder = backend.video_decoder(part, Holding("resident"), fp8)
    return lambda latents: list(decoder.decode(latents.numpy(), lambda done, total: None))


def _diffusers_decoder(part: Part, bench: Bench) -> Decode:
    kind: Any = diffusers.AutoencoderKLMiniMaxH3
    with init_empty_weights():
        vae = kind.from_config(part.config)
    vae.load_state_dict(read_weights(part, part.tensors), assign=True)
    vae.to(bench.device)
    mean, std = (torch.tensor(values, device=bench.device) for values in (PIXEL_MEAN, PIXEL_STD))

    def decode(latents: Tensor) -> list[Frames]:
        with torch.autocast(bench.device.type, torch.float16, enabled=bench.on_gpu):
            video: Tensor = vae.decode(latents[None].to(bench.device)).sample[0]
        return [(video.permute(1, 2, 3, 0) * std + mean).clamp_(0, 1).mul_(255).round_().byte().cpu().numpy()]

    return decode


def _flops(config: dict[str, Any], clip: Geometry) -> float:
    """Of the decoder's layers, for a clip that is at least one tile each way."""
    _, frames, height, width = clip.video_shape
    tiles = len(chunk_windows(frames)) * len(tile_spans(height)) * len(tile_spans(width))
    rows, hidden = (
        WINDOW_LATENTS * TILE_LATENTS**2,
        config["decoder_num_attention_heads"] * config["decoder_attention_head_dim"],
    )
    per_row = 2 * (4 + 3 * config["decoder_ffn_mult"]) * hidden**2 + 4 * rows * hidden
    return float(tiles * config["decoder_num_layers"] * rows * per_row)
