"""The `model` group, and the files of a checkpoint that one request needs."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Literal

from components.errors import RequestError, ResourceError
from components.h3.config import TransformerConfig
from components.h3.prompt import TEXT_ENCODER_LAYERS
from components.h3.schedule import MAX_STEPS, Recipe, Schedule, ladder, uniform
from components.weights.cache.store import Cache
from components.weights.formats.header import Part
from components.weights.sources.addresses import locate
from components.weights.sources.catalog import released_model, released_parts
from components.weights.sources.library_configs import read_config
from components.weights.sources.location import Location, required
from components.weights.sources.recipes import checkpoint_recipe, own_recipe
from components.weights.sources.shards import find_shards
from components.weights.sources.transformer_source import TransformerSource, open_transformer

PartName = Literal["text", "vision", "picture_encoder", "video_decoder", "audio_decoder"]

_TEXT_LAYERS = "|".join(map(str, range(TEXT_ENCODER_LAYERS)))
_PARTS: dict[PartName, tuple[str, str]] = {  # its folder, and how the names of its tensors start
    "text": ("text_encoder", rf"model\.language_model\.(embed_tokens|layers\.({_TEXT_LAYERS}))\."),
    "vision": ("text_encoder", r"model\.visual\."),
    "picture_encoder": ("vae", r"(encoder|quant_conv)\."),
    "video_decoder": ("vae", r"(decoder|post_quant_conv)\."),
    "audio_decoder": ("audio_vae", r"(decoder|dec_in_proj)\."),
}
_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json")


@dataclass(frozen=True)
class ModelSettings:
    path: str
    width: int
    height: int
    frames: int
    steps: int
    trained_frames: tuple[int, int]
    prompt: str
    keyframe_prompt: str
    transformer: str | None = None
    qkv_order: Literal["auto", "stacked", "interleaved"] = "auto"
    download_again: bool = False
    adapters: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if min(self.width, self.height) <= 0 or not 1 <= self.steps <= MAX_STEPS:
            raise RequestError(f"model.width and model.height must be positive, and model.steps from 1 to {MAX_STEPS}.")


@dataclass(frozen=True)
class PartSource:
    files: dict[Location, int]  # with their sizes
    weights: int  # the parameters that a run uses
    open: Callable[[], Part]


class Model:
    """With `offline`, a released model is described from the catalog instead of from its files."""

    def __init__(self, settings: ModelSettings, cache: Cache, offline: bool) -> None:
        self.settings, self.cache = settings, cache
        self.root, self.own_transformer = _folders(locate(settings.path, "model.path"))
        self.released = released_model(self.root) if offline else None
        self.other_transformer = locate(settings.transformer, "model.transformer") if settings.transformer else None

    def transformer(self) -> TransformerSource:
        location = self.other_transformer or self.own_transformer
        if self.released and not self.other_transformer:
            files = {location / name: size for name, size in self.released["transformer"].items()}
            if (location / "diffusion_pytorch_model.safetensors.index.json").is_downloaded():
                # For a student the catalog has only the total. Its index names the shards.
                shards = find_shards(location)
                files = {shard: files.get(shard, sum(files.values()) // len(shards)) for shard in shards}
            config = TransformerConfig(gated=self.released["sparsity"] is not None)
            return TransformerSource(location, files, config, "stacked", lambda: self._open(location).checkpoint())
        if location.commit and self.settings.qkv_order == "auto":
            return self.cache.remembered_source(location, lambda: self._open(location))
        return self._open(location)

    def downloaded_own_transformer(self) -> TransformerSource | None:
        whole = all(file.is_downloaded() for file in find_shards(self.own_transformer))
        return self._open(self.own_transformer) if whole else None

    def recipe(self) -> Recipe:
        if self.other_transformer and (recipe := own_recipe(self.other_transformer)):
            return recipe
        if not self.released:
            return checkpoint_recipe(self.root, self.settings.steps)
        rungs = self.released["rungs"]
        schedule = Schedule(ladder(rungs) if rungs else uniform(self.settings.steps), *self.released["shifts"])
        return Recipe(str(self.root), schedule, distilled=bool(rungs), sparsity=self.released["sparsity"])

    def part(self, name: PartName) -> PartSource:
        folder, pattern = self.root / _PARTS[name][0], re.compile(_PARTS[name][1])

        def open_part() -> Part:
            config = read_config(required(folder / "config.json"))
            files = find_shards(folder, lambda key: bool(pattern.match(key)))
            tensors = {key: stored for file in files for key, stored in file.header().tensors.items()}
            if not any(map(pattern.match, tensors)):
                raise RequestError(f"{folder} has no {name.replace('_', ' ')} in the released diffusers layout.")
            return Part(config, {key: stored for key, stored in tensors.items() if pattern.match(key)})

        if self.released:
            facts = released_parts()[name]
            return PartSource(
                {folder / file: size for file, size in facts["files"].items()}, facts["weights"], open_part
            )
        part = open_part()
        files = {file: file.size() for file in find_shards(folder, lambda key: bool(pattern.match(key)))}
        return PartSource(files, sum(prod(stored.shape) for stored in part.tensors.values()), lambda: part)

    def tokenizer_files(self) -> list[Path]:
        folder = self.root / "tokenizer"
        found = {name: path for name in _TOKENIZER_FILES if (path := (folder / name).small_file())}
        if "tokenizer.json" not in found and not {"vocab.json", "merges.txt"} <= found.keys():
            raise ResourceError(f"{folder} needs tokenizer.json, or vocab.json and merges.txt. Download it again.")
        return [required(folder / "tokenizer_config.json"), *found.values()]

    def processor_config(self) -> Path:
        file = required(self.root / "processor" / "preprocessor_config.json")
        read_config(file)
        return file

    def _open(self, location: Location) -> TransformerSource:
        return open_transformer(location, self.settings.qkv_order)


def _folders(given: Location) -> tuple[Location, Location]:
    """The folder with the encoder and VAEs, and the transformer's. MiniMax keeps its original shards in `FL2VA`."""
    if given.is_file():
        raise RequestError(f"model.path must be a whole model's folder. Give the file {given} as model.transformer.")
    if given.name in ("FL2VA", "Ref2VA") and not (given / "vae" / "config.json").small_file():
        return given.parent, given / "transformer"
    if not given.repository and not (given.path / "transformer").exists() and (given.path / "FL2VA").exists():
        return given, given / "FL2VA" / "transformer"
    return given, given / "transformer"
