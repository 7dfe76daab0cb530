"""This module finds what an adapter's file leaves open although the result depends on it.

Each finding is a sentence that names the key which settles it. Planning refuses a run that has any.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from components.h3.schedule import Recipe
from components.weights.adapters.dialects import ALPHA_TENSORS, NO_ALPHA, Key, Notes, is_taomate
from components.weights.adapters.settings import AdapterLayer
from components.weights.formats.checkpoint import FLATTENED_WRAPPER
from components.weights.formats.header import Header
from components.weights.sources.location import Location
from components.weights.sources.recipes import NO_RECIPE, RecipeTable, Row, looks_distilled

# These tools always record an alpha, so a file in their spelling that has none has lost it.
_RECORDS_ALPHA = {
    ".to_q.lora_A.default.": "LightX2V",
    "base_model.model.": "PEFT",
    FLATTENED_WRAPPER: "kohya",
    ".lora_a": "TaoMate",
}


def is_in_diffsynths_spelling(keys: Sequence[Key]) -> bool:
    """Returns whether a fused QKV is spelt as DiffSynth does, whose rows follow the checkpoint that it trained on."""
    return any(key.target.rows == "fused" and ".default." in key.text for key in keys)


def about_rows(
    name: str, header: Header, keys: Sequence[Key], notes: Notes, settings: AdapterLayer, row: Row
) -> Iterator[str]:
    """Yields a finding for each order of rows that two tools spell alike."""
    is_settled = settings.qkv_order != "auto" or "qkv_layout" in header.metadata or row.qkv_order is not None
    if is_in_diffsynths_spelling(keys) and not is_settled:
        yield (
            f"{name} is in DiffSynth's spelling, which does not tell the order of its QKV rows. Give "
            "adapter.qkv_order=interleaved if it was trained on MiniMax's own files, or stacked if on ComfyUI's."
        )
    is_simpletuners = header.metadata.get("modelspec.architecture", "").startswith("minimaxh3")
    is_settled = settings.swiglu_order != "auto" or notes.gate_first is not None
    if is_simpletuners and not is_settled and any(key.module.endswith("ff.net.0.proj") for key in keys):
        yield (
            f"{name} is from a SimpleTuner that did not record the order of the SwiGLU halves. Give "
            "adapter.swiglu_order=value_first if it was trained on the diffusers files, or gate_first if on ComfyUI's."
        )


def about_scale(name: str, header: Header, notes: Notes, scale_sources: Collection[str]) -> Iterator[str]:
    """Yields a finding if the file has lost its alpha, or gives its scale in two ways."""
    if NO_ALPHA in scale_sources:
        tools = [tool for mark, tool in _RECORDS_ALPHA.items() if any(mark in key for key in header.tensors)]
        stated_scale = header.metadata.get("lora_scale", "1")
        if stated_scale not in ("1", "1.0"):
            yield f"{name} has a lora_scale of {stated_scale:.20} and no alpha. Give adapter.alpha as scale x rank."
        elif tools:
            yield (
                f"{name} is in {tools[0]}'s spelling but has no alpha, which {tools[0]} records. "
                "Give adapter.alpha, or use the file as it was published, with its metadata and config."
            )
    if ALPHA_TENSORS in scale_sources and any(config.get("use_rslora") for config in notes.configs.values()):
        yield (
            f"{name} has alpha tensors, which are divided by the rank, and also use_rslora, which divides by its root. "
            "Give adapter.alpha, which is divided by the rank."
        )


def about_schedule(file: Location, header: Header, settings: AdapterLayer, row: Row | None) -> str | None:
    """Returns a finding if an adapter without a recipe seems to need one. Giving the steps settles it too."""
    if row is not None or settings.recipe == NO_RECIPE:
        return None
    way_out = (
        "scheduler.steps with scheduler.video_shift and scheduler.audio_shift. "
        f"If it is an ordinary LoRA, give adapter.recipe={NO_RECIPE}."
    )
    if is_taomate(header):
        return f"{file.name} is in TaoMate's spelling. Give adapter.recipe=taomate for their student, or {way_out}"
    if looks_distilled(file, header.metadata):
        return f"{file.name} looks like a few-step adapter of unknown schedule. Give adapter.recipe, or {way_out}"
    return None


def about_named_recipe(
    name: str, settings: AdapterLayer, row: Row, recipe: Recipe | None, table: RecipeTable
) -> str | None:
    """Returns a finding if `adapter.recipe` asks for another schedule than the one that the file is known to have."""
    if not settings.recipe or settings.recipe == NO_RECIPE:
        return None
    named = table.named(settings.recipe)
    asked = named.recipe(name)
    is_same_row = replace(row, steps=named.steps) == named  # The file's name may have given other steps.
    if asked is None or is_same_row or (recipe and recipe.schedule == asked.schedule):
        return None
    return (
        f"{name} is a known file with another schedule than that of adapter.recipe={settings.recipe}. Leave that key "
        "out. To change its schedule, give scheduler.steps and the shifts, or a row in your recipes.yaml."
    )
