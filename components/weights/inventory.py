"""The files of a model and its adapters, each opened when it is first needed and then not again."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path

from components.h3.config import TransformerConfig
from components.h3.schedule import Recipe
from components.weights.adapters.adapter import Adapter
from components.weights.adapters.files import open_adapter
from components.weights.adapters.settings import AdapterLayer
from components.weights.cache.digests import digests, file_digest
from components.weights.cache.store import Cache
from components.weights.formats.header import Part
from components.weights.model import Model, ModelSettings, PartName, PartSource
from components.weights.sources.transformer_source import TransformerSource
from components.weights.sources.watch import states_at

ADDRESS_KEYS = ("path", "transformer", "text_encoder", "vae", "audio_vae")  # of the `model` group


@dataclass(frozen=True, eq=False)
class PartFiles:
    model: Model
    name: PartName

    @cached_property
    def source(self) -> PartSource:
        return self.model.part(self.name)

    @cached_property
    def part(self) -> Part:
        """Only once it is downloaded."""
        return self.source.open()

    @cached_property
    def content(self) -> list[str]:
        return digests(self.source.files, self.model.cache)

    @property
    def identity(self) -> object:
        """Equal wherever the same model would be built."""
        return self.content, self.part.config


@dataclass(frozen=True, eq=False)
class PromptFiles:
    """All that turns a prompt and its pictures into the transformer's text rows."""

    model: Model
    text: PartFiles
    vision: PartFiles

    @cached_property
    def tokenizer(self) -> list[Path]:
        return self.model.tokenizer_files()

    @cached_property
    def processor(self) -> Path:
        return self.model.processor_config()

    @cached_property
    def tokenizer_content(self) -> list[str]:
        return [file_digest(file, self.model.cache) for file in self.tokenizer]

    @cached_property
    def processor_content(self) -> str:
        return file_digest(self.processor, self.model.cache)


class Inventory:
    """With `offline`, released models and adapters are described from the catalog, with no network."""

    def __init__(self, settings: ModelSettings, layers: Sequence[AdapterLayer], cache: Cache, offline: bool) -> None:
        own = (getattr(settings, field.name) for field in fields(settings) if field.name in ADDRESS_KEYS)
        self._addresses = [address for address in (*own, *(layer.path for layer in layers)) if address]
        self._states = states_at(self._addresses)
        self._layers, self._offline = layers, offline
        self.model = Model(settings, cache, offline)
        self.prompt = PromptFiles(self.model, PartFiles(self.model, "text"), PartFiles(self.model, "vision"))
        self._parts: dict[PartName, PartFiles] = {"text": self.prompt.text, "vision": self.prompt.vision}

    def changed_files(self) -> list[Path]:
        """Since this was made."""
        return sorted({path for path, _ in self._states.items() ^ states_at(self._addresses).items()})

    def part(self, name: PartName) -> PartFiles:
        return self._parts.setdefault(name, PartFiles(self.model, name))

    @property
    def picture_encoder(self) -> PartFiles:
        return self.part("picture_encoder")

    @property
    def video_decoder(self) -> PartFiles:
        return self.part("video_decoder")

    @property
    def audio_decoder(self) -> PartFiles:
        return self.part("audio_decoder")

    @cached_property
    def recipe(self) -> Recipe:
        return self.model.recipe()

    @cached_property
    def source(self) -> TransformerSource:
        return self.model.transformer()

    @cached_property
    def adapters(self) -> tuple[Adapter, ...]:
        return tuple(open_adapter(layer, self.source.config, self._offline) for layer in self._layers)

    @cached_property
    def config(self) -> TransformerConfig:
        """The source's, with the gates that an adapter brings."""
        return replace(self.source.config, gated=self.source.config.gated or any(a.gated for a in self.adapters))
