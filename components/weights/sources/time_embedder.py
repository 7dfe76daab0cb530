"""This module gets the time embedder that a pruned checkpoint lacks, for an adapter's full-width AdaLN updates.

It is four small tensors inside a large shard. If that shard is not on this machine, only their bytes are fetched.
"""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from components.backends.protocol import Weights
from components.cache.entry import (
    CacheUnwritable,
    Entry,
    Note,
    cache_key,
    checksummed_tensors,
    load_verified,
    save_with_checksums,
)
from components.cache.store import Cache
from components.h3.config import TransformerConfig
from components.system.errors import DamagedError, RequestError
from components.weights.formats.checkpoint import find_module
from components.weights.formats.header import FLOAT_DTYPES, StoredTensor, read_bytes
from components.weights.sources.hub import HubPath
from components.weights.sources.location import Location, find_shards

_TENSORS = ("time_in.weight", "time_in.bias", "time_out.weight", "time_out.bias")
_FILE = "embedder.safetensors"


@dataclass(frozen=True)
class TimeEmbedder:
    """This reads the time embedder of an unpruned transformer, from its files, the cache or the hub."""

    transformer: Location  # the folder of the unpruned transformer
    cache: Cache
    is_released: bool  # so that its sizes are known without asking the hub

    @property
    def width(self) -> int:
        """Returns the width of the embedding."""
        if self.is_released:
            return TransformerConfig().time_dim
        if self._is_fetched:
            with suppress(DamagedError):
                return checksummed_tensors(self._entry.folder / _FILE)["time_out.bias"].shape[0]
        return self._stored["time_out.bias"][1].shape[0]

    @cached_property
    def identity(self) -> str:
        """Returns a text that stands for its weights in cache keys."""
        if isinstance(self.transformer, HubPath):
            return f"{self.transformer}@{self.transformer.source.commit}"
        digest = hashlib.sha256()
        for name in _TENSORS:
            file, stored = self._stored[name]
            digest.update(read_bytes(file.path, stored.offset, stored.nbytes))
        return digest.hexdigest()

    @cached_property
    def weights(self) -> Weights:
        """Returns its tensors in float32, under our names. What had to be fetched is kept in the cache."""
        if self._is_fetched:
            try:
                self._entry.use()
                return load_verified(self._entry.folder / _FILE)
            except DamagedError:
                self._entry.mark_damaged()
        weights = self._read()

        def build(folder: Path) -> Note:
            save_with_checksums(folder / _FILE, weights)
            return {"description": f"the time embedder of {self.transformer}"}

        if self.transformer.repository:
            with suppress(CacheUnwritable):
                self.cache.publish(self._entry, sum(tensor.nbytes for tensor in weights.values()), build)
        return weights

    def _read(self) -> Weights:
        import torch

        from components.weights.formats.tensor_io import DTYPES, read_tensor
        from components.weights.sources import hub_client

        weights = {}
        for name, (file, stored) in self._stored.items():
            if isinstance(file, HubPath) and not file.is_downloaded():
                data = bytearray(hub_client.read_span(file, stored.offset, stored.nbytes))
                weights[name] = torch.frombuffer(data, dtype=DTYPES[stored.dtype]).view(stored.shape).float()
            else:
                weights[name] = read_tensor(stored).float()
        return weights

    @property
    def _is_fetched(self) -> bool:
        return self.transformer.commit is not None and self._entry.manifest() is not None

    @property
    def _entry(self) -> Entry:
        return self.cache.entry("time_embedders", cache_key(source=self.identity))

    @cached_property
    def _stored(self) -> dict[str, tuple[Location, StoredTensor]]:
        """Returns the file that holds each tensor, and the tensor's place in it."""
        found = {}
        for file in find_shards(self.transformer, lambda key: "time_embedder." in key):
            for key, stored in file.header().tensors.items():
                module, _, parameter = key.rpartition(".")
                target = find_module(module) if "time_embedder." in key else None
                if target and stored.dtype in FLOAT_DTYPES:
                    found[target.parameter(parameter).name] = file, stored
        if not found.keys() >= set(_TENSORS):
            raise RequestError(
                f"{self.transformer} has no time embedder in floats, which full-width AdaLN updates need on a pruned "
                "checkpoint. Give the unpruned model as model.path."
            )
        return {name: found[name] for name in _TENSORS}
