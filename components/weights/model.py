"""This module has the `model` group's settings, and finds the files of a checkpoint that one request needs."""

import shlex
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from components.cache.store import Cache
from components.h3.config import TransformerConfig
from components.h3.schedule import MAX_STEPS, Recipe, Schedule, ladder, uniform
from components.system.errors import RequestError, ResourceError
from components.system.fields import WEIGHTS, Kind
from components.weights.formats.checkpoint import QkvSetting
from components.weights.formats.parts import PARTS, ComponentName, PartName
from components.weights.sources.address import locate
from components.weights.sources.catalog import (
    ReleasedFile,
    released_config,
    released_file,
    released_model,
    released_parts,
    released_student,
)
from components.weights.sources.location import Location, find_shards, required
from components.weights.sources.part_source import PartSource, open_part, part_config, read_config
from components.weights.sources.recipes import (
    BASE_SHIFTS,
    RecipeTable,
    checkpoint_recipe,
    named_recipe,
    named_task,
    shipped_table,
    sidecar_recipe,
    transformer_recipe,
)
from components.weights.sources.time_embedder import TimeEmbedder
from components.weights.sources.transformer_source import TransformerSource, open_transformer, remembered_source

_FOLDERS = ("scheduler", "audio_scheduler", "tokenizer", "processor", "text_encoder", "vae", "audio_vae")
_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json")


@dataclass(frozen=True)
class ModelSettings:
    """These are the keys of the `model` group."""

    path: Annotated[str, WEIGHTS]
    width: Annotated[int, Kind.RESOLVED]
    height: Annotated[int, Kind.RESOLVED]
    frames: Annotated[int, Kind.RESOLVED]
    steps: int
    trained_frames: Annotated[tuple[int, int], Kind.RESOLVED]
    prompt: Annotated[str, Kind.TEXT, Kind.RESOLVED]
    keyframe_prompt: Annotated[str, Kind.TEXT, Kind.RESOLVED]
    transformer: Annotated[str | None, WEIGHTS] = None
    qkv_order: QkvSetting = "auto"
    download_again: Annotated[bool, Kind.CIRCUMSTANCE] = False
    adapters: Annotated[dict[str, str], Kind.RESOLVED] = field(default_factory=dict)
    text_encoder: Annotated[str | None, WEIGHTS] = None
    vae: Annotated[str | None, WEIGHTS] = None
    audio_vae: Annotated[str | None, WEIGHTS] = None
    task: Literal["auto", "FL2VA", "Ref2VA"] = "auto"
    wants_form: Annotated[bool, Kind.CIRCUMSTANCE, Kind.BOOKKEEPING] = False  # It was trained on prompts in H3's form.
    for_references: bool = False  # no key: a request with references sets it

    def __post_init__(self) -> None:
        if min(self.width, self.height) <= 0 or not 1 <= self.steps <= MAX_STEPS:
            raise RequestError(f"model.width and model.height must be positive, and model.steps from 1 to {MAX_STEPS}.")


class Model:
    """A model says where its transformer and its other parts are, and reads their headers.

    With `offline`, what is released is described from the catalog instead of from its files.
    """

    def __init__(self, settings: ModelSettings, cache: Cache, offline: bool, table: RecipeTable | None = None) -> None:
        self.table = table or shipped_table()
        self.settings, self.cache, self.offline = settings, cache, offline
        self.root, self._first_transformer = _folders(locate(settings.path, "model.path"))
        self.released = released_model(self.root) if offline else None
        self.other_transformer = locate(settings.transformer, "model.transformer") if settings.transformer else None
        self.other_components: dict[ComponentName, Location] = {
            name: locate(address, f"model.{name}")
            for name in get_args(ComponentName)
            if (address := getattr(settings, name))
        }

    def transformer(self) -> TransformerSource:
        """Describes the transformer to run: from the catalog, from the cache's note on it, or from its files."""
        location = self.other_transformer or self._default_transformer
        if catalogued := self._catalogued_transformer(location):
            config, files = catalogued
            return TransformerSource(location, files, config, "stacked", lambda: self._open(location).checkpoint())
        if location.commit and (source := remembered_source(location, self.cache, self.settings.qkv_order)):
            return source
        return self._open(location)

    def downloaded_own_transformer(self) -> TransformerSource | None:
        """Returns the transformer in the model's folder, whatever `model.transformer` says, if it is downloaded."""
        is_downloaded = all(file.is_downloaded() for file in find_shards(self._default_transformer))
        return self._open(self._default_transformer) if is_downloaded else None

    def time_embedder(self, pruned: TransformerSource) -> TimeEmbedder:
        """Returns the time embedder of the model's transformer from which a pruned one was made."""
        facts = released_model(self.root)
        if pruned.task == "both" or (facts and pruned.config.gated != (facts["sparsity"] is not None)):
            raise RequestError(
                f"Full-width AdaLN updates need the time embedder that {pruned.location} was pruned from. Choose that "
                "model with model=, and if it is a hybrid, say whose AdaLN it has with model.task=FL2VA or Ref2VA."
            )
        return TimeEmbedder(self._transformer_for(pruned.task == "Ref2VA"), self.cache, facts is not None)

    def recipe(self) -> Recipe:
        """Returns what the transformer was trained for. One from elsewhere that says nothing takes the model's."""
        if other := self.other_transformer:
            if student := released_student(other):
                return sidecar_recipe(str(other), student["sidecar"], BASE_SHIFTS)
            find_recipe = named_recipe if released_file(other, "transformer") else transformer_recipe
            if recipe := find_recipe(other, self.table):
                return recipe
        if not self.released:
            self._check_layout("scheduler")
            return checkpoint_recipe(self.root, self.settings.steps)
        rungs = self.released["rungs"]
        schedule = Schedule(ladder(rungs) if rungs else uniform(self.settings.steps), *self.released["shifts"])
        return Recipe(str(self.root), schedule, distilled=bool(rungs), sparsity=self.released["sparsity"])

    def part(self, name: PartName) -> PartSource:
        """Describes a part from its files, or offline from the catalog, which leaves opening them for later."""
        component = PARTS[name][0]
        folder, other = self.root / component, self.other_components.get(component)
        opened = cache(lambda: open_part(name, other or folder, folder))
        quantized_bits = None
        if other and (facts := self._catalogued(other, component)):
            files, quantized_bits = {other: facts.size}, facts.quantized_bits
        elif other and self.released:
            source = open_part(name, other, folder, released_config(component))
            files, quantized_bits = source.files, source.quantized_bits
        elif self.released:
            files = {folder / file: size for file, size in released_parts()[name]["files"].items()}
        else:
            self._check_layout(component)
            return opened()
        return PartSource(files, released_parts()[name]["weights"], lambda: opened().open(), None, quantized_bits)

    def config_of(self, component: ComponentName) -> dict[str, Any]:
        folder = self.root / component
        return part_config(component, self.other_components.get(component, folder), folder)

    def tokenizer_files(self) -> list[Path]:
        self._check_layout("tokenizer")
        folder = self.root / "tokenizer"
        found = {name: path for name in _TOKENIZER_FILES if (path := (folder / name).small_file())}
        if "tokenizer.json" not in found and not {"vocab.json", "merges.txt"} <= found.keys():
            raise ResourceError(f"{folder} needs tokenizer.json, or vocab.json and merges.txt. Download it again.")
        return [required(folder / "tokenizer_config.json"), *found.values()]

    def processor_config(self) -> Path:
        file = required(self.root / "processor" / "preprocessor_config.json")
        read_config(file, "processor")
        return file

    @cached_property
    def _default_transformer(self) -> Location:
        return self._transformer_for(self.settings.for_references)

    def _transformer_for(self, references: bool) -> Location:
        """Returns the transformer's folder. References take the model's second transformer, if it has one."""
        first, second = self._first_transformer, self.root / "transformer_ref"
        if not references or named_task(first) == "Ref2VA":
            return first
        if facts := released_model(self.root):
            return second if facts.get("has_transformer_ref") else first
        folders = second, self.root / "Ref2VA" / "transformer"
        return next((folder for folder in folders if (folder / "config.json").small_file()), first)

    def _catalogued_transformer(self, location: Location) -> tuple[TransformerConfig, dict[Location, int]] | None:
        """Returns a transformer's config and the sizes of its files, if the catalog is used and has them."""
        if self.released and not self.other_transformer:
            config = TransformerConfig(gated=self.released["sparsity"] is not None)
            return config, _shard_sizes(location, self.released["transformer"])
        if self.offline and (student := released_student(location)):
            return TransformerConfig(**student["config"]), _shard_sizes(location, {"*.safetensors": student["size"]})
        if (facts := self._catalogued(location, "transformer")) and self.settings.qkv_order != "interleaved":
            return TransformerConfig(**facts.config or {}), {location: facts.size}
        return None

    def _catalogued(self, file: Location, holds: str) -> ReleasedFile | None:
        return released_file(file, holds) if self.offline else None

    def _check_layout(self, needed: str) -> None:
        """Refuses a local folder in MiniMax's original layout that lacks the `needed` subfolder."""
        if self.root.repository or (self.root.path / needed).exists() or not (self.root.path / "FL2VA").exists():
            return
        missing = [name for name in _FOLDERS if not (self.root.path / name).exists()]
        patterns = " ".join(f'--include "{name}/*"' for name in missing)
        raise ResourceError(
            f"{self.root} is in MiniMax's original layout, of which only FL2VA/transformer is used. It lacks these "
            f"folders of the diffusers layout: {', '.join(missing)}. Fetch them with: "
            f"hf download MiniMaxAI/MiniMax-H3 {patterns} --local-dir {shlex.quote(str(self.root))}"
        )

    def _open(self, location: Location) -> TransformerSource:
        return open_transformer(location, self.settings.qkv_order)


def _shard_sizes(folder: Location, catalogued: dict[str, int]) -> dict[Location, int]:
    """Returns the size of each shard. For a student the catalog has only the total, and its index names the shards."""
    sizes = {folder / name: size for name, size in catalogued.items()}
    if not (folder / "diffusion_pytorch_model.safetensors.index.json").is_downloaded():
        return sizes
    shards = find_shards(folder)
    return {shard: sizes.get(shard, sum(sizes.values()) // len(shards)) for shard in shards}


def _folders(given: Location) -> tuple[Location, Location]:
    """Returns the folder with the encoder and VAEs, and the transformer's. MiniMax's original shards are in `FL2VA`."""
    if given.is_file():
        raise RequestError(f"model.path must be a whole model's folder. Give the file {given} as model.transformer.")
    if given.name in ("FL2VA", "Ref2VA") and not (given / "vae" / "config.json").small_file():
        return given.parent, given / "transformer"
    if not given.repository and not (given.path / "transformer").exists() and (given.path / "FL2VA").exists():
        return given, given / "FL2VA" / "transformer"
    return given, given / "transformer"
