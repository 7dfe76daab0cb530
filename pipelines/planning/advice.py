"""This module suggests settings that are faster, or that suit another card or another amount of memory."""

from dataclasses import replace

from components.h3.attention import Dense, Sol
from components.weights.stored_encoder import BITS_PER_WEIGHT
from pipelines.config.settings import Settings
from pipelines.graph import Graph
from pipelines.planning.choices import FP8_CAPABILITY
from pipelines.planning.placement import MemoryPlan, plan_memory
from pipelines.planning.plan import Plan

# `experiment=fastest` brings an adapter in place of these. It cannot stand in for a user's LoRA.
_REPLACEABLE_ADAPTERS = ("turbo_lora", "turbo_lora_4step", "fasth3_dense")


def faster_settings(plan: Plan, graph: Graph) -> list[str]:
    """Returns a heading and a line for each faster, lossy setting that a CUDA job could use and does not."""
    settings = plan.settings
    renders = plan.denoising is not None and graph.writes
    if settings.hardware.device != "cuda" or not renders:
        return []
    options = _faster_attention(plan)
    if _has_fp8(settings) and settings.choices["decoder"] == "full" and "video_decoder" in plan.parts:
        options["decoder=fp8"] = "the full video decoder with FP8 products"
    options |= _faster_adapter(plan)
    if not options:
        return []
    width = max(map(len, options))
    lines = [f"{option:<{width}}  {meaning}" for option, meaning in options.items()]
    return ["These settings should be faster. They are lossy: each changes the clip.", *lines]


def on_capability(plan: Plan) -> list[str]:
    """Says what the quantization asks of a card that the plan does not know, since a dry run cannot check it."""
    quantization = plan.settings.quantization
    if plan.settings.choices["hardware"] != "cuda" or not quantization.needs.min_capability:
        return []
    needs = f"quantization={quantization.name} needs compute capability {quantization.needs.min_capability}"
    return [f"{needs}. On an older card, such as an RTX 3090, use quantization=none."]


def on_placement(plan: Plan, graph: Graph, memory: MemoryPlan) -> list[str]:
    """Says how the placement would change with another quantization on a Mac, or other host memory on CUDA."""
    hardware = plan.settings.hardware
    if hardware.device == "metal" and hardware.placements.transformer == "auto":
        return _quantization_that_stays_in_memory(plan, graph, memory)
    if hardware.device == "cuda" and memory.holdings["transformer"].reads_every_step:
        return ["The streamed blocks are read from disk in every step. With more host memory they would wait there."]
    if not hardware.host_memory_gib and any(holding.on_host for holding in memory.holdings.values()):
        return ["With less host memory, weights wait on disk, which is slower. Set hardware.host_memory_gib to see."]
    return []


def _quantization_that_stays_in_memory(plan: Plan, graph: Graph, memory: MemoryPlan) -> list[str]:
    """Names the finest quantization with which no block is streamed."""
    transformer = plan.transformer
    if memory.holdings["transformer"].placement != "streamed":
        return [f"quantization={transformer.quantization.name} keeps the transformer in memory."]
    for name in ("int8", "int6", "int4"):
        size = replace(transformer.size, bits_per_weight=BITS_PER_WEIGHT[name])
        quantized = replace(plan, denoising=replace(transformer, size=size))
        holdings = plan_memory(quantized, graph, device_bytes=None, reuse=False).holdings
        if holdings["transformer"].placement != "streamed":
            return [f"quantization={name} would keep the transformer in memory."]
    return []


def _has_fp8(settings: Settings) -> bool:
    """Tells whether the card is known to have FP8. One that runs `quantization=none` may be too old for it."""
    if settings.choices["hardware"] in ("h100", "h200"):
        return settings.hardware.dtype == "bfloat16"
    return settings.quantization.needs.min_capability >= FP8_CAPABILITY


def _faster_attention(plan: Plan) -> dict[str, str]:
    settings, attention = plan.settings, plan.transformer.attention
    if settings.hardware.kernels != "fast":
        return {}
    if not isinstance(attention, Dense):
        can_round = _has_fp8(settings) and attention.precision != "fp8"
        return {"vsa.precision=fp8": "the sparse attention in FP8"} if can_round else {}
    if isinstance(settings.attention, Sol) or plan.transformer.schedule.steps == 1:  # Sol's first step is dense
        return {}
    if _has_fp8(settings):
        return {"vsa=sol vsa.precision=fp8": "sparse attention in FP8, with the same weights"}
    return {"vsa=sol": "sparse attention, with the same weights"}


def _faster_adapter(plan: Plan) -> dict[str, str]:
    """Names FastH3's sparse adapter, which was made for the released base model and for no references."""
    choices = plan.settings.choices
    is_base_model = choices["model"] == "minimax_h3" and plan.files.model.other_transformer is None
    if not is_base_model or plan.request.film.references or choices.get("experiment") == "fastest":
        return {}
    replaceable_count = 1 if choices["adapter"] in _REPLACEABLE_ADAPTERS else 0
    if len(plan.files.adapters) > replaceable_count:
        return {}
    meaning = "FastH3's adapter: 4 sparse forwards"
    # A group that is typed wins over an experiment's choice, so these have to go.
    defaults = {"experiment": None, "adapter": "none", "scheduler": "auto", "vsa": "auto"}
    if replaced := [f"{group}={choices[group]}" for group in defaults if choices.get(group) != defaults[group]]:
        meaning += f", in place of {' '.join(replaced)}"
    return {"experiment=fastest" if _has_fp8(plan.settings) else "adapter=fasth3_vsa": meaning}
