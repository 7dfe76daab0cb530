"""This module has the doctor's checks on MLX.

Each operation runs at the released width on random values, and is compared with a plain one.
"""

import os
import platform
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib import metadata

import mlx.core as mx
import numpy as np
import torch
from numpy.typing import NDArray

from components.backends.hardware import Device, Hardware, Holding
from components.backends.mlx import passes
from components.backends.mlx.affine import Affine
from components.backends.mlx.arrays import DTYPES, evaluated, to_device
from components.backends.mlx.attention.dense import Attention, DenseAttention
from components.backends.mlx.attention.trained import TrainedAttention
from components.backends.mlx.chunks import CHUNK_ROWS
from components.backends.mlx.layers import Layers
from components.backends.mlx.linear import MlxFormat, build_linear
from components.backends.protocol import Trial, Weights
from components.h3.attention import AttentionPolicy, Trained
from components.h3.config import TransformerConfig
from components.h3.geometry import Geometry
from components.h3.layout import Indices, Layout, Slot
from components.h3.tiles import Tiles, box_order, trained_tiles
from components.system.errors import ResourceError
from components.system.files import format_bytes

Doubles = NDArray[np.float64]

CONFIG = TransformerConfig()
TOLERANCE = {"float32": 1e-4, "bfloat16": 3e-2}
CHECKED_ROWS = 256  # of attention's queries, spread over the sequence
DISTINCT_ROWS = 64  # of a matrix, which repeats them
STREAMED_LAYERS = 4
REPORT = "Update macOS and MLX; if it persists, report it with this output."


def trials(hardware: Hardware, device: Device, weight_format: MlxFormat, policy: AttentionPolicy) -> Iterator[Trial]:
    """Yields each check's name, with a function that returns its finding or raises ResourceError."""
    yield "system", partial(_system, hardware, device)
    if hardware.kernels == "fast":
        yield "compiled passes", partial(_passes, hardware)
    yield "dense attention", partial(_attention, hardware, None)
    if isinstance(policy, Trained):
        sparsity = 0.8 if policy.sparsity is None else policy.sparsity
        yield "sparse attention", partial(_attention, hardware, Trained(sparsity=sparsity))
    if isinstance(weight_format, Affine):
        # The route that is switched off is not tried: it may be off because it stalls.
        for from_rows in (None, 1) if weight_format.dequantize_from_rows else (None,):
            route = replace(weight_format, dequantize_from_rows=from_rows)
            yield route.name(1), partial(_product, hardware, route)
    else:
        yield f"{weight_format.name(1)} product", partial(_product, hardware, weight_format)
    yield "streamed layers", partial(_streaming, hardware, weight_format)


def _system(hardware: Hardware, device: Device) -> str:
    found = f"MLX {metadata.version('mlx')} on {device.name}"
    if hardware.device != "metal":
        return found
    version, info = platform.mac_ver()[0], mx.device_info(mx.gpu)
    if int(version.partition(".")[0]) < 14:
        raise ResourceError(f"This is macOS {version}, and MLX needs 14 or later. Update macOS.")
    return (
        f"{found} ({info['architecture']}), macOS {version}; Metal recommends {format_bytes(device.memory_bytes)} of "
        f"{format_bytes(int(info['memory_size']))}, in buffers of up to {format_bytes(int(info['max_buffer_length']))}"
        f"; AGX_RELAX_CDM_CTXSTORE_TIMEOUT={os.environ.get('AGX_RELAX_CDM_CTXSTORE_TIMEOUT')}"
    )


def _passes(hardware: Hardware) -> str:
    rows, random = _rows(hardware), partial(_random, DTYPES[hardware.dtype])
    x, table, slots = random(rows, CONFIG.hidden), random(len(Slot), CONFIG.hidden), mx.arange(rows) % len(Slot)
    angles = _random(mx.float32, rows, 1, 3 * CONFIG.rope_freqs)
    heads, weight = random(rows, CONFIG.heads, CONFIG.head_dim), random(CONFIG.head_dim)
    calls: list[Callable[[], mx.array]] = [
        partial(passes.norm_modulate, x, table, 1 - table, slots, CONFIG.norm_eps),
        partial(passes.norm_rotate, heads, weight, mx.cos(angles), mx.sin(angles), CONFIG.qk_norm_eps),
        partial(passes.swiglu, random(rows, 2 * CONFIG.ffn)),
        partial(passes.gated_add, x, x * x, table, slots),
    ]
    compiled = [evaluated(call()) for call in calls]
    mx.disable_compile()
    try:
        plain = [evaluated(call()) for call in calls]
    finally:
        mx.enable_compile()
    distances = [_check(hardware, a, b, "Use hardware.kernels=plain.") for a, b in zip(compiled, plain, strict=True)]
    return f"within {max(distances):.0e} of the uncompiled passes"


def _attention(hardware: Hardware, policy: Trained | None) -> str:
    geometry = Geometry(832, 480, 124) if hardware.device == "metal" else Geometry(160, 128, 22)
    layout = Layout(geometry, np.zeros(20, bool), (), box_order(geometry))
    tiles, shape = trained_tiles(layout), (layout.rows, CONFIG.heads, CONFIG.head_dim)
    q, k, v, gate = (_random(DTYPES[hardware.dtype], *shape, seed=seed) for seed in range(4))
    attention: Attention = TrainedAttention(policy, tiles) if policy else DenseAttention()
    output, seconds = _timed(hardware, lambda: attention(q, k, v, gate, 0, 0))

    rows, head = mx.array(np.linspace(0, layout.rows - 1, CHECKED_ROWS).astype(np.int32)), CONFIG.heads - 1
    expected = _plain_attention([x[:, head] for x in (q, k, v, gate)], np.array(rows), tiles, policy)
    distance = _check(hardware, output[:, head][rows], mx.array(expected), REPORT)
    return f"{layout.rows:,} rows in {seconds:.2f} s, within {distance:.0e} of the plain statement"


def _plain_attention(inputs: list[mx.array], rows: Indices, tiles: Tiles, policy: Trained | None) -> Doubles:
    """Works out some rows of one head in NumPy, with the tiles that are not read masked out."""
    q, k, v, gate = (np.array(x.astype(mx.float32)).astype(np.float64) for x in inputs)
    scale = CONFIG.head_dim**-0.5
    scores = q[rows] @ k.T * scale
    if policy is None:
        return _softmax(scores) @ v
    tile = np.repeat(np.arange(len(tiles.sizes)), tiles.sizes)
    q_means, k_means, v_means = (np.add.reduceat(x, tiles.starts) / tiles.sizes[:, None] for x in (q, k, v))
    coarse = q_means @ k_means.T * scale
    reads, among_video = np.ones_like(coarse, bool), coarse[tiles.prefix :, tiles.prefix :]
    threshold = np.sort(among_video)[:, -policy.kept_tiles(tiles.video), None]
    reads[tiles.prefix :, tiles.prefix :] = among_video >= threshold
    fine = _softmax(np.where(reads[tile[rows]][:, tile], scores, -np.inf)) @ v
    return np.asarray(fine + gate[rows] * (_softmax(coarse) @ v_means)[tile[rows]])


def _product(hardware: Hardware, weight_format: MlxFormat) -> str:
    dtype, outputs = DTYPES[hardware.dtype], _outputs(hardware)
    x, (parts, distinct) = _random(dtype, _rows(hardware), CONFIG.hidden), _matrix(weight_format, outputs, 0)
    linear = build_linear(to_device(parts), "matrix", weight_format, dtype)
    product, seconds = _timed(hardware, lambda: linear(x))

    expected = mx.tile(mx.array(np.array(x.astype(mx.float32)) @ distinct.numpy().T), outputs // DISTINCT_ROWS)
    way_out = REPORT
    if isinstance(weight_format, Affine):
        way_out = f"Use quantization.dequantize_from_rows={'null' if weight_format.dequantize_from_rows else 1}."
    distance = _check(hardware, product, expected, way_out)
    rate = 2 * x.size * outputs / seconds / 1e9
    return f"{len(x):,} rows at {rate:,.1f} GFLOP/s, within {distance:.0e} of the product in float32"


def _streaming(hardware: Hardware, weight_format: MlxFormat) -> str:
    dtype, outputs = DTYPES[hardware.dtype], _outputs(hardware)
    x, matrices = _random(dtype, 2, CONFIG.hidden), [_matrix(weight_format, outputs, n)[0] for n in range(2)]

    def run(holding: Holding) -> tuple[mx.array, int]:
        layers = Layers(
            [str(index) for index in range(STREAMED_LAYERS)],
            lambda name: {part: tensor.clone() for part, tensor in matrices[int(name) % 2].items()},
            lambda weights: build_linear(to_device(weights), "matrix", weight_format, dtype),
            holding,
        )
        mx.synchronize()
        before = mx.get_active_memory()
        products = [evaluated(layer(x)) for layer in layers]
        mx.synchronize()
        return mx.stack(products), mx.get_active_memory() - before

    (streamed, leftover_bytes), (resident, resident_bytes) = run(Holding("streamed")), run(Holding("resident"))
    if not mx.array_equal(streamed, resident) or leftover_bytes > resident_bytes / STREAMED_LAYERS:
        raise ResourceError(
            "Streamed layers differ from resident ones, or stay in memory. Use hardware.placement=staged."
        )
    layer_size = format_bytes(resident_bytes / STREAMED_LAYERS)
    return f"{STREAMED_LAYERS} layers of {layer_size} equal the resident ones, and are freed"


def _rows(hardware: Hardware) -> int:
    return CHUNK_ROWS if hardware.device == "metal" else 16


def _outputs(hardware: Hardware) -> int:
    return 2 * CONFIG.ffn if hardware.device == "metal" else 8 * DISTINCT_ROWS


def _random(dtype: mx.Dtype, *shape: int, seed: int = 0) -> mx.array:
    values = np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)
    return evaluated(mx.array(values).astype(dtype))


def _matrix(weight_format: MlxFormat, outputs: int, seed: int) -> tuple[Weights, torch.Tensor]:
    """Returns a random matrix's stored parts, and the values of its distinct rows."""
    rows = torch.randn(DISTINCT_ROWS, CONFIG.hidden, generator=torch.Generator().manual_seed(seed))
    parts = weight_format.pack(rows * CONFIG.hidden**-0.5)
    whole = {f"matrix.{name}": torch.cat([part] * (outputs // DISTINCT_ROWS)) for name, part in parts.items()}
    return whole, weight_format.unpack(parts)


def _timed(hardware: Hardware, work: Callable[[], mx.array]) -> tuple[mx.array, float]:
    if hardware.device == "metal":
        mx.eval(work())  # the first call builds the kernels
    start = time.perf_counter()
    return evaluated(work()), time.perf_counter() - start


def _check(hardware: Hardware, actual: mx.array, expected: mx.array, way_out: str) -> float:
    """Returns the relative distance of a result from the expected one, and raises if that is too large."""
    actual, expected = actual.astype(mx.float32), expected.astype(mx.float32)
    distance, limit = float(mx.linalg.norm(actual - expected) / mx.linalg.norm(expected)), TOLERANCE[hardware.dtype]
    if not distance <= limit:  # NaN fails too
        raise ResourceError(f"The result is {distance:.1e} from the plain one, past {limit:.0e}. {way_out}")
    return distance


def _softmax(scores: Doubles) -> Doubles:
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True))
