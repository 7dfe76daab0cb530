"""Estimates of the memory that each stage needs, for given holdings of the three large models."""

from dataclasses import dataclass
from math import prod
from typing import Literal, NamedTuple

from components.h3.config import SHARED_UNIT, VECTORS_PER_MODALITY, TransformerConfig
from components.h3.decoding import TILE_LATENTS, WINDOW_LATENTS, tile_spans
from components.h3.geometry import PIXELS_PER_LATENT
from components.h3.layout import Slot
from components.h3.prompt import TEXT_ENCODER_LAYERS
from components.hardware import Holding
from components.mlx_backend import footprint as mlx
from pipelines.planning.plan import Plan

LargeModel = Literal["text_encoder", "transformer", "vae"]
Holdings = dict[LargeModel, Holding]

PROCESS_BYTES = 600 << 20  # Python and the libraries
# PyTorch rounds each pinned tensor up to a power of two. These are the results at the released sizes.
PINNED_SIZE: dict[LargeModel, float] = {"text_encoder": 1.14, "transformer": 1.58, "vae": 1.0}
SCRATCH_BYTES = 750 << 20  # the chunks that the plain passes and sparse attention work on
LAYERS_IN_FLIGHT = 3
VAE_LAYERS = 36


class Need(NamedTuple):
    device: int
    host: int


@dataclass(frozen=True)
class _StageCost:
    name: str
    working: float  # on the device, beside the model's weights
    model: LargeModel | None = None
    weights: float = 0
    streamed: float = 0  # what is on the device of `weights` when they are streamed
    host: float = 0


def estimate(plan: Plan, holdings: Holdings, reuse: bool) -> dict[str, Need]:
    hardware, costs = plan.settings.hardware, _stage_costs(plan)
    sizes = {cost.model: cost.weights for cost in costs if cost.model}
    loaded = set(sizes) if reuse else set()
    needs = {}
    for cost in costs:
        device = cost.working
        if cost.model:
            loaded.add(cost.model)
            device += cost.streamed if holdings[cost.model].placement == "streamed" else cost.weights
        device += sum(sizes[model] for model in loaded - {cost.model} if holdings[model].placement == "resident")
        host = PROCESS_BYTES + cost.host + sum(PINNED_SIZE[m] * sizes[m] for m in loaded if holdings[m].on_host)
        host += device if hardware.shares_host_memory else max(PINNED_SIZE.values()) * cost.streamed
        needs[cost.name] = Need(
            0 if (hardware.backend, hardware.device) == ("torch", "cpu") else int(device), int(host)
        )
    return needs


def unit_bytes(plan: Plan, unit: str) -> int:
    config, needs = plan.transformer.config, plan.settings.quantization.needs
    matrices = config.matrix_weights(unit)
    others = sum(prod(shape) for shape in config.unit_shapes(unit).values()) - matrices
    return int(matrices * (needs.bits_per_weight or 8 * plan.settings.hardware.item_bytes) / 8) + 4 * others


def transformer_bytes(plan: Plan) -> int:
    return sum(unit_bytes(plan, unit) for unit in plan.transformer.config.units)


def _stage_costs(plan: Plan) -> list[_StageCost]:
    costs = []
    if "text" in plan.parts:
        costs.append(_encode_prompt(plan))
    if "picture_encoder" in plan.parts:
        costs.append(_StageCost("encode_keyframes", _picture_encoder_bytes(plan)))
    if plan.denoising:
        costs += _transformer_stages(plan)
    if "video_decoder" in plan.parts:
        audio = 4 * (plan.parts["audio_decoder"].weights + 2 * plan.request.geometry.audio_latents * 800 * 128)
        costs += [_StageCost("decode_audio", audio), _decode_video(plan)]
    return costs


def _encode_prompt(plan: Plan) -> _StageCost:
    item, tokens, on_mlx = plan.settings.hardware.item_bytes, plan.estimated_text_rows, _on_mlx(plan)
    layer = plan.parts["text"].weights // (TEXT_ENCODER_LAYERS + 2)  # the embedding table is about two layers
    vision = plan.parts["vision"].weights if "vision" in plan.parts else 0
    streamed = layer * item * (1 if on_mlx else LAYERS_IN_FLIGHT)
    working = (
        mlx.text_encoder_bytes(layer, vision, tokens, item) - streamed
        if on_mlx
        else item * (vision + 6 * tokens * layer**0.5)
    )
    return _StageCost("encode_prompt", working, "text_encoder", TEXT_ENCODER_LAYERS * layer * item, streamed)


def _picture_encoder_bytes(plan: Plan) -> int:
    # Both back ends run the same convolutions on one float32 tile at a time.
    return mlx.picture_encoder_bytes(plan.parts["picture_encoder"].weights, plan.request.geometry)


def _transformer_stages(plan: Plan) -> list[_StageCost]:
    config, hardware, steps = plan.transformer.config, plan.settings.hardware, plan.transformer.schedule.steps
    block = unit_bytes(plan, config.block_units[0])
    branches = sum(adapter.size for adapter in plan.transformer.adapters if _may_branch(plan, adapter.settings.mode))
    table = steps * config.blocks * len(Slot) * VECTORS_PER_MODALITY * config.hidden * hardware.item_bytes
    if plan.settings.task == "convert":
        # One unit is packed at a time, from a few float32 rows at a time.
        return [_StageCost("convert", 0, host=1.2 * block + 4 * table)]
    weights, streamed = transformer_bytes(plan) + branches, unit_bytes(plan, SHARED_UNIT) + LAYERS_IN_FLIGHT * block
    quantized = plan.settings.quantization.target is not None
    activations = (
        mlx.activation_bytes(config, plan.estimated_rows, hardware.item_bytes, quantized, hardware.device == "metal")
        if _on_mlx(plan)
        else _torch_activation_bytes(plan, config)
    )
    return [
        _StageCost("load", 0, "transformer", weights, streamed, host=1.4 * block + 4 * table),
        _StageCost("denoise", activations + table, "transformer", weights, streamed, host=table),
    ]


def _may_branch(plan: Plan, mode: str) -> bool:
    rounds_to_bfloat16 = plan.settings.quantization.target is None and plan.settings.hardware.dtype == "bfloat16"
    return mode == "branch" or (mode == "auto" and (rounds_to_bfloat16 or plan.transformer.as_arrived))


def _torch_activation_bytes(plan: Plan, config: TransformerConfig) -> int:
    widest = max(6 * config.inner + 2 * config.hidden, 3 * config.ffn + 3 * config.hidden)
    activations = plan.estimated_rows * widest * plan.settings.hardware.item_bytes
    return activations + min(activations, SCRATCH_BYTES)


def _decode_video(plan: Plan) -> _StageCost:
    hardware, geometry, weights = plan.settings.hardware, plan.request.geometry, plan.parts["video_decoder"].weights
    item = hardware.item_bytes if _on_mlx(plan) or hardware.device == "cuda" else 4
    if _on_mlx(plan):
        working: float = mlx.video_decoder_bytes(weights, geometry, item) - weights * item
    else:
        tiles = prod(len(tile_spans(latents)) for latents in geometry.video_shape[2:])
        batch_rows = (min(tiles, 28) if hardware.device == "cuda" else 1) * WINDOW_LATENTS * TILE_LATENTS**2
        width = (weights / VAE_LAYERS / 16) ** 0.5  # a layer has 16 width^2 weights
        chunk = (
            4
            * WINDOW_LATENTS
            * 3
            * 4
            * min(tiles * (TILE_LATENTS * PIXELS_PER_LATENT) ** 2, 2 * geometry.width * geometry.height)
        )
        working = batch_rows * width * (16 * item + 12) + 2.5 * chunk
    return _StageCost("decode_video", working, "vae", weights * item, LAYERS_IN_FLIGHT * weights * item / VAE_LAYERS)


def _on_mlx(plan: Plan) -> bool:
    return plan.settings.hardware.backend == "mlx"
