"""`quantization.text_encoder` keeps the encoder's layers in a smaller form, with all else that a prompt needs."""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from components.backends.protocol import Reporter, WeightFormat, Weights
from components.cache.entry import Entry, Note, cache_key, checksummed_tensors, save_with_checksums
from components.cache.store import digests, hub_identity
from components.system.errors import RequestError
from components.weights.convert.loader import hub_addresses
from components.weights.formats.encodings import Piece, RowMap
from components.weights.formats.forms.affine import AFFINE_GROUP, Affine
from components.weights.formats.forms.scaled import Scaled
from components.weights.formats.header import StoredTensor
from components.weights.formats.parts import Part, PartName
from components.weights.model import Model
from components.weights.sources.location import Location
from components.weights.sources.part_source import PartSource

EncoderFormat = Literal["fp8", "int8", "int6", "int4"]
BITS_PER_WEIGHT: dict[EncoderFormat, float] = {"fp8": 8, "int8": 8.5, "int6": 6.5, "int4": 4.5}
_LAYER = re.compile(r"model\.language_model\.layers\.(\d+)\.")


@dataclass(frozen=True, eq=False)
class StoredEncoder:
    """This is the text encoder as a quantized copy in the cache, which is made on first use."""

    model: Model
    format: EncoderFormat

    @cached_property
    def entry(self) -> Entry:
        """Returns the cache entry. A hub encoder's key comes from its address, so that its files can be removed."""
        source: object
        if self._location.repository:
            if self._location.commit is None:
                self.model.part("text")  # opening it asks the hub for the commit
            source = hub_identity(self._location)
        else:
            source = [(digests(part.files, self.model.cache), part.open().config) for part in self._originals.values()]
        return self.model.cache.entry("encoders", cache_key(source=source, stored_as=self.format))

    @property
    def description(self) -> str:
        return f"{self._location}, {self.format}"

    def is_converted(self) -> bool:
        return self.entry.manifest() is not None

    @property
    def expected_bytes(self) -> int:
        """Estimates the copy's size. The embeddings, a thirtieth of the text's weights, stay BF16."""
        text, *vision = (part.weights for part in self._originals.values())
        return int(text * BITS_PER_WEIGHT[self.format] / 8 + 2 * (text / 30 + sum(vision)))

    def files(self) -> dict[Location, int]:
        """Returns the original files that a run needs. A hub encoder that is converted needs none."""
        originals = () if self._manifest_of_hub_copy() else self._originals.values()
        return {file: size for part in originals for file, size in part.files.items()}

    def source(self, name: PartName) -> PartSource:
        """Returns one part of the encoder. It can be opened only after `convert`."""
        weights = self._manifest_of_hub_copy().get("weights", {}).get(name) or self.model.part(name).weights
        return PartSource(self.files(), weights, cache(lambda: self._open(name)), None, BITS_PER_WEIGHT[self.format])

    def convert(self, packer: WeightFormat, require_unchanged: Callable[[], None], log: Reporter) -> None:
        """Writes the quantized copy into the cache, with one file for each layer."""

        def build(folder: Path) -> Note:
            files: dict[tuple[PartName, str], list[str]] = defaultdict(list)
            for name, original in self._originals.items():
                for key in original.open().tensors:
                    layer = _LAYER.match(key)
                    files[name, layer[1] if layer else "rest"].append(key)
            for done, ((name, unit), keys) in enumerate(files.items(), 1):
                tensors: Weights = {}
                for key in keys:
                    tensors |= self._pack(self._originals[name].open(), key, packer, log)
                save_with_checksums(folder / f"{name}.{unit}.safetensors", tensors)
                require_unchanged()
                log.tick(done, len(files))
            return {
                "description": self.description,
                "weights": {name: part.weights for name, part in self._originals.items()},
                "sources": [str(file.path) for file in self.files()],
                "replaces": hub_addresses(self.files()),
            }

        self.entry.use(self)
        self.model.cache.publish(self.entry, self.expected_bytes, build)

    def _manifest_of_hub_copy(self) -> Note:
        """Returns the manifest if the encoder is from the hub and is converted, or else nothing."""
        return (self.entry.manifest() or {}) if self._location.repository else {}

    def _pack(self, part: Part, key: str, packer: WeightFormat, log: Reporter) -> Weights:
        """Returns what to store for one tensor. Only the matrices of the layers are quantized."""
        from components.weights.formats.tensor_io import read_weights

        weight = read_weights(part, [key])[key]
        if not _LAYER.match(key) or weight.ndim != 2:
            return {key: weight.bfloat16() if isinstance(part.tensors[key], Piece) else weight}
        if self.format != "fp8" and weight.shape[1] % AFFINE_GROUP:
            log.warn(f"The text encoder's matrices of width {weight.shape[1]} cannot be {self.format}, and are copied.")
            return {key: weight}
        packed = packer.pack(weight.float())
        return {key if suffix == "weight" else f"{key}.{suffix}": tensor for suffix, tensor in packed.items()}

    def _open(self, name: PartName) -> Part:
        self.entry.use(self)
        stored: dict[str, StoredTensor] = {}
        for file in self.entry.folder.glob(f"{name}.*.safetensors"):
            stored |= checksummed_tensors(file)
        tensors: dict[str, StoredTensor | Piece] = {}
        for key, codes in stored.items():
            if scales := stored.get(f"{key}.scales"):
                encoding: Affine | Scaled
                if biases := stored.get(f"{key}.biases"):
                    encoding = Affine(int(self.format.removeprefix("int")), scales, biases)
                else:
                    encoding = Scaled(scales, (1, codes.shape[1]), None, None)
                tensors[key] = Piece(codes, RowMap(0, np.arange(codes.shape[0])), encoding)
            elif not key.endswith((".scales", ".biases")):
                tensors[key] = codes
        return Part(self.model.config_of("text_encoder"), tensors)

    @property
    def _location(self) -> Location:
        return self.model.other_components.get("text_encoder", self.model.root / "text_encoder")

    @cached_property
    def _originals(self) -> dict[PartName, PartSource]:
        originals: dict[PartName, PartSource] = {"text": self.model.part("text")}
        with suppress(RequestError):  # some files have no vision tower, which a request with a picture is then told
            originals["vision"] = self.model.part("vision")
        return originals
