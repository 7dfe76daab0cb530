"""A plan holds a job's request, the files that its stages declare, and what each `auto` became."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from components.backends.hardware import Device
from components.cache.store import Cache
from components.h3.attention import AttentionPolicy, Regional, Trained
from components.h3.prompt import MAX_PROMPT_TOKENS
from components.h3.schedule import Schedule
from components.h3.tiles import BOX_SIDE, count_video_tiles
from components.request.film import Film
from components.request.prompt import split_prompt
from components.request.resolve import Request
from components.system.errors import RequestError
from components.system.files import on_one_disk
from components.system.machine import DiskNeeds
from components.weights.convert.loader import Packing, description_of
from components.weights.formats.parts import PartName
from components.weights.inventory import Inventory, ModelPart
from components.weights.sources.address import hub_cache
from components.weights.sources.location import Location
from pipelines.config.settings import Quantization, Settings
from pipelines.graph import Graph
from pipelines.planning.choices import (
    check_capability,
    check_widths,
    choose_attention,
    choose_packing,
    choose_schedule,
    task_warnings,
)
from pipelines.planning.footprint import TransformerSize, output_bytes

BYTES_PER_TOKEN = 4


class Download(NamedTuple):
    """Describes the files of one part of the model that are still to be fetched."""

    part: str
    file_count: int
    size: int
    source: str  # the file, or the folders of several


@dataclass(frozen=True)
class TransformerPlan:
    files: Inventory
    quantization: Quantization
    packing: Packing
    schedule: Schedule
    attention: AttentionPolicy
    size: TransformerSize
    use_cache: bool


@dataclass(frozen=True)
class Plan:
    settings: Settings
    request: Request
    files: Inventory
    parts: Mapping[PartName, ModelPart]  # those that the stages declare
    denoising: TransformerPlan | None  # None if no stage declares the transformer
    warnings: tuple[str, ...]
    jobs_to_come: int = 1  # this one among them
    jobs_at_once: int = 1  # the jobs that run on this machine at once, each taken to need what this one does

    @cached_property
    def cache(self) -> Cache:
        """Returns the cache, which must leave room for the outputs if they share its disk."""
        cache, (folder, size) = self.settings.run.cache, self._output
        return replace(cache, reserved_bytes=size * self.jobs_to_come if on_one_disk(cache.folder, folder) else 0)

    @property
    def _output(self) -> tuple[Path, int]:
        return self.settings.folder, output_bytes(self.request.film)

    @property
    def transformer(self) -> TransformerPlan:
        """Returns `denoising`, and refuses a pipeline that has none."""
        if self.denoising is None:
            raise RequestError("A stage reads plan.transformer, but no stage of this pipeline loads the transformer.")
        return self.denoising

    @property
    def estimated_text_rows(self) -> int:
        """Estimates the longest prompt's rows.

        Counting exactly would take the tokenizer, which may not be downloaded and is slow to import.
        """
        film = self.request.film
        prompts = zip(film.windows, split_prompt(self.request.prompt, len(film.windows)), strict=True)
        return max(
            film.shown_rows(window) + math.ceil(len(text.encode()) / BYTES_PER_TOKEN) for window, text in prompts
        )

    @property
    def estimated_rows(self) -> int:
        """Estimates the rows in the largest window's sequence."""
        film = self.request.film
        given = max(map(film.given_rows, film.windows))
        return self.estimated_text_rows + given + film.window.audio_rows + film.window.video_rows

    @property
    def attention_options(self) -> dict[str, object]:
        """Returns the attention's settings, and under trained VSA how many of the video's tiles a query reads."""
        attention = self.transformer.attention
        if not isinstance(attention, Trained):
            return asdict(attention)
        box_side = 2 * BOX_SIDE if isinstance(attention, Regional) else BOX_SIDE
        tiles = count_video_tiles(self.request.film.window, box_side)
        return asdict(attention) | {"video_tiles": tiles, "kept_tiles": attention.kept_tiles(tiles)}

    def weights_of(self, name: PartName) -> int:
        """Returns how many parameters a part has, or 0 if no stage reads it."""
        return self.parts[name].source.weights if name in self.parts else 0

    def stored_bits_of(self, name: PartName) -> float | None:
        """Returns the bits that a weight of this part's layers takes, or None if they are not quantized."""
        return self.parts[name].source.quantized_bits if name in self.parts else None

    def downloads(self) -> dict[Location, int]:
        """Returns the model's and the adapters' files that this machine lacks, with their sizes."""
        files = {file: size for part in self.parts.values() for file, size in part.source.files.items()}
        if self.denoising:
            source, model = self.files.source, self.files.model
            files |= {adapter.file: adapter.size for adapter in self.files.adapters}
            if model.settings.download_again or not model.cache.was_converted(source.location):
                files |= source.files
        return {file: files[file] for file in sorted(files, key=str) if not file.is_downloaded()}

    def contents(self) -> dict[str, str]:
        """Returns the digest of each local file that the job reads."""
        weights = [file for part in self.parts.values() for file in part.source.files]
        weights += [*self.files.source.files, *(a.file for a in self.files.adapters)] if self.denoising else []
        return self.files.contents(weights)

    def disk_needs(self, streams_from_disk: bool = False) -> DiskNeeds:
        """Returns what the job will add. An unquantized transformer is cached only if each step reads it from disk."""
        cache, transformer, needs = self.settings.run.cache, self.denoising, {}
        if downloads := self.downloads():
            needs["download"] = hub_cache(), sum(downloads.values())
        if transformer and transformer.use_cache and not transformer.packing.as_arrived:
            description = description_of(self.files.source, self.files.adapters, transformer.packing)
            if (transformer.packing.quantized or streams_from_disk) and not cache.holds("weights", description):
                needs["cache"] = cache.folder, transformer.size.stored_bytes
        encoder = self.files.prompt.stored if "text" in self.parts else None
        if encoder and not cache.holds("encoders", encoder.description):
            needs["encoder's cache"] = cache.folder, encoder.expected_bytes
        return needs | {"output": self._output}


def make_plan(
    settings: Settings, request: Request, files: Inventory, graph: Graph, jobs_to_come: int, jobs_at_once: int
) -> Plan:
    """Opens the headers of all that the stages need, decides each `auto`, and refuses what cannot work."""
    warnings: list[str] = []
    denoising = _plan_transformer(settings, request.film, files, warnings) if graph.needs_transformer else None
    parts = {name: files.part(name) for stage in graph.stages for name in stage.parts(request)}
    if "text" in parts:
        _check_prompt(request, files, "vision" in parts)
    for part in parts.values():
        part.find()
    plan = Plan(settings, request, files, parts, denoising, (), jobs_to_come, jobs_at_once)
    warnings += [warning for stage in graph.stages for warning in stage.check(plan)]
    return replace(plan, warnings=tuple(warnings))


def check_device(plan: Plan, graph: Graph, device: Device) -> None:
    """Refuses a plan that the device is too old for."""
    for stage in graph.stages:
        stage.check_device(device)
    if plan.denoising:
        check_capability(plan.settings, plan.denoising.attention, device)


def _check_prompt(request: Request, files: Inventory, has_pictures: bool) -> None:
    """Refuses a model that lacks its tokenizer or processor, and a prompt with too many tokens."""
    if not files.model.released:
        files.prompt.find(has_pictures)
    if len(request.prompt.encode()) > MAX_PROMPT_TOKENS:  # a token is at least a byte, so a shorter one is safe
        from components.request.tokenizer import Tokenizer

        tokenizer = Tokenizer(files.prompt.tokenizer[0].parent)
        for text in set(split_prompt(request.prompt, len(request.film.windows))):
            tokenizer.text(text)


def _plan_transformer(settings: Settings, film: Film, files: Inventory, warnings: list[str]) -> TransformerPlan:
    recipe = files.recipe  # first, as a sidecar is the quickest way to tell a model that we cannot run
    source, adapters, hardware = files.source, files.adapters, settings.hardware
    check_widths(files.config, settings.quantization)
    if source.task == "Ref2VA" and film.references and str(settings.choices["adapter"]).startswith("fasth3"):
        raise RequestError(
            f"adapter={settings.choices['adapter']} was trained on the FL2VA transformer, and references need the "
            "Ref2VA one. Use adapter=turbo_lora_4step, which has a file for references, or leave the references out."
        )
    warnings += [*source.warnings, *(warning for adapter in adapters for warning in adapter.warnings)]
    schedule = choose_schedule(settings, recipe, source, adapters, warnings.append)
    schedule = replace(schedule, given_sound=film.gives_sound)
    warnings += task_warnings(bool(film.references), source, adapters)
    attention = choose_attention(settings, recipe, source, adapters, schedule.steps, warnings.append)
    packing = choose_packing(settings, source, adapters, warnings.append)

    auto_may_branch = packing.as_arrived or (not packing.quantized and hardware.item_bytes == 2)
    branching = ("branch", "auto") if auto_may_branch else ("branch",)
    branch_bytes = sum(adapter.size for adapter in adapters if adapter.settings.mode in branching)
    size = TransformerSize(
        files.config, hardware, settings.quantization.needs.bits_per_weight, branch_bytes, schedule.steps
    )
    return TransformerPlan(files, settings.quantization, packing, schedule, attention, size, settings.run.weight_cache)
