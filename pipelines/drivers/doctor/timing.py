"""This module times a block and a decoder layer of the released width, and scales their times to a request."""

import json
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

import numpy as np
import torch
from accelerate import init_empty_weights
from diffusers.models.autoencoders.autoencoder_kl_minimax_h3 import AutoencoderKLMiniMaxH3

from components.backends.hardware import Holding
from components.backends.protocol import Backend, Conditioning, ModulationTable, WeightFormat, Weights, forward
from components.h3.attention import AttentionPolicy, Dense, Trained
from components.h3.config import AUDIO_CHANNELS, PATCH_WIDTH, TransformerConfig, is_matrix
from components.h3.decoding import TILE_LATENTS, chunk_windows, tile_spans
from components.h3.geometry import MIN_FRAMES, Geometry
from components.h3.layout import Layout, Slot
from components.h3.tiles import box_order
from components.tracking.progress import time_in_words
from components.weights.formats.parsing import read_header
from components.weights.formats.parts import Part

TEXT_ROWS = 100
DISTINCT_ROWS = 128  # of a generated matrix, which repeats them
SOL_SHARE = 0.2  # of the blocks that Sol reads on noise
DECODER_LAYER_WEIGHTS = 16 * 2048**2
CPU_CLIP = Geometry(96, 96, 22)  # the request's own size would take a CPU many minutes


@dataclass(frozen=True)
class Workload:
    """Describes the work of a request, as far as its time depends on it."""

    film: Geometry  # the whole clip, which is decoded
    window: Geometry  # the part of it that one loop denoises
    rows: int  # of an average window
    config: TransformerConfig
    block_calls: Mapping[AttentionPolicy, int]  # over all steps and windows, for each kind of attention
    decoder_weights: int
    fp8_decoder: bool


@dataclass(frozen=True)
class Estimate:
    denoising_seconds: float
    decoding_seconds: float
    measured: str  # the timings that it was scaled from, in words


def estimate(backend: Backend, weight_format: WeightFormat, on_cpu: bool, work: Workload) -> Estimate:
    """Times a block and a decoder layer, and scales each by the arithmetic that the request does."""
    timed, timings, denoising = CPU_CLIP if on_cpu else work.window, [], 0.0
    timed_rows = TEXT_ROWS + timed.audio_rows + timed.video_rows
    for policy, calls in work.block_calls.items():
        if not calls:
            continue
        seconds = _block_seconds(backend, weight_format, policy, timed)
        timings.append(f"a block with {policy.name} attention takes {time_in_words(seconds)}")
        released = TransformerConfig(gated=isinstance(policy, Trained))
        requested_arithmetic = _arithmetic(work.config, policy, work.window, work.rows)
        denoising += calls * seconds * requested_arithmetic / _arithmetic(released, policy, timed, timed_rows)
    layer = _decoder_layer_seconds(backend, timed, work.fp8_decoder)
    chunks = _decoder_rows(work.film) / _decoder_rows(replace(timed, frames=MIN_FRAMES))
    decoding = layer * chunks * work.decoder_weights / DECODER_LAYER_WEIGHTS
    measured = (
        f"at the released width and {timed.width}x{timed.height}x{timed.frames}, {', '.join(timings)}, "
        f"and a decoder layer {time_in_words(layer)} a chunk"
    )
    return Estimate(denoising, decoding, measured)


def _block_seconds(backend: Backend, weight_format: WeightFormat, policy: AttentionPolicy, geometry: Geometry) -> float:
    config = TransformerConfig(blocks=1, refiner_blocks=0, gated=isinstance(policy, Trained))
    policy = policy if isinstance(policy, Dense) else replace(policy, dense_steps=0, dense_layers=())
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator)

    def unit(name: str) -> Weights:
        weights: Weights = {}
        for tensor, shape in config.unit_shapes(name).items():
            if is_matrix(tensor):
                rows = weight_format.pack(noise(DISTINCT_ROWS, shape[1]) / shape[1] ** 0.5)
                copies = shape[0] // DISTINCT_ROWS
                weights |= {tensor.replace("weight", key): torch.cat([part] * copies) for key, part in rows.items()}
            else:
                weights[tensor] = torch.ones(shape) if "norm" in tensor else noise(*shape) / shape[-1] ** 0.5
        return weights

    order = box_order(geometry) if config.gated else np.arange(geometry.video_rows)
    layout = Layout(geometry, np.zeros(TEXT_ROWS, dtype=bool), (), order)
    table = ModulationTable(0.1 * noise(1, 1, len(Slot), 6, config.hidden), torch.zeros(1, 2, 2, config.hidden))
    model = backend.transformer(config, unit, weight_format, Holding("resident"))
    model.occupy(lambda done, total: None)
    model.warm_up(layout, policy)
    predictor = model.predictor(Conditioning(layout, policy, noise(TEXT_ROWS, config.text_dim), [], table))
    shapes = (geometry.video_rows, PATCH_WIDTH), (geometry.audio_rows, AUDIO_CHANNELS)
    video, audio = (backend.to_device(noise(*shape).numpy()) for shape in shapes)
    return _seconds(lambda: backend.all_finite(forward(predictor, video, audio, 0)[0]))


def _arithmetic(config: TransformerConfig, policy: AttentionPolicy, geometry: Geometry, rows: int) -> float:
    """Returns the floating-point operations of one block."""
    share = 1 if isinstance(policy, Dense) else SOL_SHARE
    if isinstance(policy, Trained):
        share = 1 - (policy.sparsity or 0)
    video, prefix = geometry.video_rows, rows - geometry.video_rows
    attention = 4 * config.inner * (prefix * rows + video * (prefix + share * video))
    return 2 * rows * config.matrix_weights("blocks.0") + attention


def _decoder_layer_seconds(backend: Backend, canvas: Geometry, fp8: bool) -> float:
    """Returns the time that a second layer adds to a decoder of one, for one chunk of frames."""
    latents = np.random.default_rng(0).standard_normal(replace(canvas, frames=MIN_FRAMES).video_shape, np.float32)

    def seconds(layers: int, folder: Path) -> float:
        part = _decoder_of(layers, folder / f"{layers}.safetensors")
        decoder = backend.video_decoder(part, Holding("resident"), fp8)
        decoder.preload()
        return _seconds(lambda: list(decoder.decode(latents, lambda done, total: None)))

    with tempfile.TemporaryDirectory() as folder:
        one, two = (seconds(layers, Path(folder)) for layers in (1, 2))
    return two - one if two > one else two / 2  # on a busy machine the first timing can be the longer


def _decoder_rows(geometry: Geometry) -> int:
    _, frames, *sides = geometry.video_shape
    return len(chunk_windows(frames)) * prod(len(tile_spans(side)) * min(side, TILE_LATENTS) for side in sides)


def _decoder_of(layers: int, file: Path) -> Part:
    """Writes a decoder of the released width, which is diffusers' default. All tensors share one stretch of noise."""
    with init_empty_weights():
        vae = AutoencoderKLMiniMaxH3(decoder_num_layers=layers)
    shapes = {name: x.shape for name, x in vae.state_dict().items() if name.startswith(("decoder", "post_quant"))}
    header = {name: {"dtype": "F16", "shape": s, "data_offsets": [0, 2 * prod(s)]} for name, s in shapes.items()}
    text, count = json.dumps(header).encode(), max(map(prod, shapes.values()))
    noise = np.resize((0.01 * np.random.default_rng(0).standard_normal(1_000_003)).astype(np.float16), count)
    file.write_bytes(len(text).to_bytes(8, "little") + text + noise.tobytes())
    return Part(json.loads(vae.to_json_string()), read_header(file).tensors)


def _seconds(work: Callable[[], object]) -> float:
    """Times the work. A short run is repeated, because the first also sets things up."""
    for _ in range(2):
        started = time.perf_counter()
        work()
        if (seconds := time.perf_counter() - started) > 20:
            break
    return seconds
