"""How much memory each MLX stage needs, for the planner. Imports no tensor framework.

Each figure adds up the arrays of the largest single evaluation, and those that wait for it. `python -m benchmarks.mlx`
compares them with measurements.
"""

import math

from components.h3.config import TransformerConfig
from components.h3.decoding import TILE_LATENTS, WINDOW_LATENTS, tile_spans
from components.h3.geometry import PIXELS_PER_LATENT, Geometry
from components.h3.tiles import TILE_ROWS
from components.mlx_backend.chunks import GATHER_BYTES, longest_chunk

FLOAT32_BYTES = 4


def activation_bytes(config: TransformerConfig, rows: int, item_bytes: int, quantized: bool, on_metal: bool) -> int:
    """The peak of a forward, above the weights."""
    hidden, inner, ffn, chunk = config.hidden, config.inner, config.ffn, longest_chunk(rows)
    projections = 4 if config.gated else 3
    projecting = rows * projections * inner + chunk * (3 * hidden + 6 * inner)
    joining = 2 * rows * projections * inner
    attending = rows * (projections + 2) * inner + (0 if on_metal else config.heads * chunk * rows)
    finishing = rows * (hidden + inner) + chunk * (7 * hidden + 3 * ffn)
    if quantized:
        projecting += projections * inner * hidden
        finishing += (inner + 3 * ffn) * hidden
    if config.gated:
        attending += min(GATHER_BYTES // item_bytes, math.ceil(rows / TILE_ROWS) * rows * config.head_dim)
    return (rows * hidden + max(projecting, joining, attending, finishing)) * item_bytes


def text_encoder_bytes(layer_weights: int, vision_weights: int, tokens: int, item_bytes: int) -> int:
    """The peak of the streamed encoder. The vision tower is gone before the first layer is read."""
    return int(max(1.3 * layer_weights, 1.1 * vision_weights) + tokens * 6 * math.sqrt(layer_weights)) * item_bytes


def video_decoder_bytes(decoder_weights: int, geometry: Geometry, item_bytes: int) -> int:
    _, _, height, width = geometry.video_shape
    tiles = len(tile_spans(height)) * len(tile_spans(width))
    pixels = tiles * 4 * WINDOW_LATENTS * _tile_pixels(geometry)
    return decoder_weights * item_bytes + 5 * 3 * pixels * FLOAT32_BYTES


def picture_encoder_bytes(encoder_weights: int, geometry: Geometry) -> int:
    return (encoder_weights + 40 * 128 * _tile_pixels(geometry)) * FLOAT32_BYTES


def _tile_pixels(geometry: Geometry) -> int:
    side = TILE_LATENTS * PIXELS_PER_LATENT
    return min(geometry.height, side) * min(geometry.width, side)
