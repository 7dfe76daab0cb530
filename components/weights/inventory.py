"""This module opens the files of a model and its adapters, each when it is first needed and then not again."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from components.cache.store import Cache, digests, file_digest
from components.h3.config import TransformerConfig
from components.h3.schedule import Recipe
from components.system.errors import RequestError, ResourceError
from components.system.fields import Kind, fields_of_kind
from components.system.files import file_state
from components.system.read_ahead import Span, whole_files
from components.weights.adapters.adapter import Adapter, open_adapter
from components.weights.adapters.settings import AdapterLayer
from components.weights.formats.parts import Part, PartName, stored_tensors
from components.weights.model import Model, ModelSettings
from components.weights.sources.location import Local, Location, states_at
from components.weights.sources.part_source import PartSource
from components.weights.sources.recipes import RecipeTable
from components.weights.sources.transformer_source import TransformerSource
from components.weights.stored_encoder import EncoderFormat, StoredEncoder

_CONFIG_NAMES = (
    *("config.json", "adapter_config.json", "scheduler_config.json", "preprocessor_config.json"),
    *("fastvideo_inference.json", "mlx_h3_dit.json", "pdd_config.json"),
)


@dataclass(frozen=True, eq=False)
class ModelPart:
    """This is a network other than the transformer: the text encoder, its vision tower, or half a VAE.

    Nothing is read until it is asked for, so a model need not have a part that the job does not use.
    """

    model: Model
    name: PartName

    @cached_property
    def source(self) -> PartSource:
        """Returns its files and sizes, which a plan can know before the download."""
        return self.model.part(self.name)

    @cached_property
    def part(self) -> Part:
        """Returns its config and tensors, which can be opened only once it is downloaded."""
        return self.source.open()

    @cached_property
    def content(self) -> list[str]:
        """Returns the digests of its files."""
        return digests(self.source.files, self.model.cache)

    @property
    def identity(self) -> object:
        """Returns a value that is equal wherever the same network would be built."""
        return self.content, self.part.config

    def find(self) -> PartSource:
        """Looks for its files now, so that a plan refuses a part that is missing or wrong."""
        return self.source

    def reopen(self) -> None:
        """Forgets what was read of its files, which have been made again."""
        for name in ("source", "part"):
            vars(self).pop(name, None)

    def spans(self) -> list[Span]:
        """Returns what using the part will read from the disk, layer by layer."""
        names = [name for name in self.part.tensors if "embed_tokens" not in name]  # a prompt reads few of its rows
        stored = (
            tensor for name in sorted(names, key=_numbers_in) for tensor in stored_tensors(self.part.tensors[name])
        )
        return [Span(tensor.file, tensor.offset, tensor.nbytes) for tensor in dict.fromkeys(stored)]


@dataclass(frozen=True, eq=False)
class StoredPart(ModelPart):
    """This is a part of a text encoder that is read from its quantized copy in the cache."""

    encoder: StoredEncoder

    @cached_property
    def source(self) -> PartSource:
        return self.encoder.source(self.name)

    @cached_property
    def content(self) -> list[str]:
        return [self.encoder.entry.folder.name]

    @property
    def identity(self) -> object:
        return self.source

    def spans(self) -> list[Span]:
        files = self.encoder.entry.folder.glob(f"{self.name}.[0-9]*.safetensors")
        return whole_files(sorted(files, key=lambda file: _numbers_in(file.name)))


@dataclass(frozen=True, eq=False)
class PromptFiles:
    """These files turn a prompt and its pictures into the transformer's text rows."""

    model: Model
    text: ModelPart
    vision: ModelPart
    require_unchanged: Callable[[], None]
    stored: StoredEncoder | None

    def find(self, has_pictures: bool) -> list[Path]:
        """Looks for the tokenizer's files now, and with pictures for the processor's, so that a plan can refuse."""
        return [*self.tokenizer, self.processor] if has_pictures else self.tokenizer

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
    """An inventory opens the files of one model and its adapters, and notices when a local one changes.

    With `offline`, released models and adapters are described from the catalog, with no network.
    """

    def __init__(
        self,
        settings: ModelSettings,
        layers: Sequence[AdapterLayer],
        cache: Cache,
        offline: bool,
        encoder_format: EncoderFormat | None = None,
        table: RecipeTable | None = None,
    ) -> None:
        model_addresses = (getattr(settings, name) for name in fields_of_kind(ModelSettings, Kind.FILE))
        self._addresses = [address for address in (*model_addresses, *(layer.path for layer in layers)) if address]
        self._states = states_at(self._addresses)
        self._contents: dict[Path, str] = {}
        self._layers, self._offline = layers, offline
        self.model = Model(settings, cache, offline, table)
        stored = StoredEncoder(self.model, encoder_format) if encoder_format else None
        part = partial(StoredPart, self.model, encoder=stored) if stored else partial(ModelPart, self.model)
        self.prompt = PromptFiles(self.model, part("text"), part("vision"), self.require_unchanged, stored)
        self._parts: dict[PartName, ModelPart] = {"text": self.prompt.text, "vision": self.prompt.vision}

    def changed_files(self) -> list[Path]:
        """Returns the local files that have changed since this inventory was made."""
        before, now = self._states, states_at(self._addresses)
        return sorted(path for path in before.keys() | now.keys() if before.get(path) != now.get(path))

    def require_unchanged(self) -> None:
        """Refuses to go on if a file was replaced. It is called before anything made from it is used or stored."""
        for path, state in self._states.items():
            if path in self._contents and (not path.exists() or file_state(path) != state):
                raise ResourceError(f"{path} was replaced while it was being read, so nothing was stored. Run again.")

    def contents(self, weights: Iterable[Location]) -> dict[str, str]:
        """Returns the digests of the local files among these, and of the configs that say what they mean."""
        configs = [path for path in self._states if path.name in _CONFIG_NAMES or path.parent.name == "tokenizer"]
        paths = [*(file.path for file in weights if not file.repository), *configs]
        new = [path for path in paths if path not in self._contents]
        self._contents |= zip(new, digests(map(Local, new), self.model.cache), strict=True)
        return {str(path): self._contents[path] for path in paths}

    def part(self, name: PartName) -> ModelPart:
        return self._parts.setdefault(name, ModelPart(self.model, name))

    @property
    def picture_encoder(self) -> ModelPart:
        return self.part("picture_encoder")

    @property
    def video_decoder(self) -> ModelPart:
        return self.part("video_decoder")

    @property
    def audio_encoder(self) -> ModelPart:
        return self.part("audio_encoder")

    @property
    def audio_decoder(self) -> ModelPart:
        return self.part("audio_decoder")

    @cached_property
    def recipe(self) -> Recipe:
        return self.model.recipe()

    @property
    def governing_recipe(self) -> Recipe:
        """Returns the recipe that gives the schedule: a few-step adapter's, or else the checkpoint's."""
        return next((adapter.recipe for adapter in self.adapters if adapter.recipe), self.recipe)

    @cached_property
    def source(self) -> TransformerSource:
        source, task = self.model.transformer(), self.model.settings.task
        return source if task == "auto" else replace(source, stated_task=task)

    @cached_property
    def adapters(self) -> tuple[Adapter, ...]:
        opened = (open_adapter(layer, self.source.config, self._offline, self.model.table) for layer in self._layers)
        return tuple(self._with_time_embedder(adapter) if adapter.full_width else adapter for adapter in opened)

    def _with_time_embedder(self, adapter: Adapter) -> Adapter:
        embedder = self.model.time_embedder(self.source)
        for name, width in adapter.full_width.items():
            if width != embedder.width:
                raise RequestError(
                    f"{adapter.file} changes {name} at width {width}. This transformer is pruned to width "
                    f"{self.source.config.adaln_width}, and the full one has {embedder.width}. Give the checkpoint "
                    "that it was made for as model.transformer."
                )
        return replace(adapter, time_embedder=embedder)

    @cached_property
    def config(self) -> TransformerConfig:
        """Returns the transformer's config, with the gates or the PDD heads that an adapter brings."""
        config = self.source.config
        gated = config.gated or any(adapter.gated for adapter in self.adapters)
        output_heads = max([config.output_heads, *(adapter.output_heads for adapter in self.adapters)])
        return replace(config, gated=gated, output_heads=output_heads)


def _numbers_in(name: str) -> list[int]:
    """Serves as a sort key that puts layer 10 after layer 9."""
    return [int(number) for number in re.findall(r"\.(\d+)\.", name)]
