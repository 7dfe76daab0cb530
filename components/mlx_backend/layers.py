"""A stack of layers whose weights are in memory for good, for one stage, or one layer at a time."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import mlx.core as mx

from components.backend import Tick
from components.hardware import Holding

Layer = TypeVar("Layer")


class Layers(Generic[Layer]):
    """Indexing gives a layer. A streamed one is read for that use, and freed when the caller lets go of it."""

    def __init__(self, names: Sequence[str], load: Callable[[str], Layer], holding: Holding) -> None:
        self.names, self.load, self.placement = names, load, holding.placement
        self.held: dict[str, Layer] = {}

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> Layer:
        name = self.names[index]
        if self.placement == "streamed":
            return self.load(name)
        if name not in self.held:
            self.held[name] = self.load(name)
        return self.held[name]

    def occupy(self, tick: Tick = lambda done, total: None) -> None:
        if self.placement != "streamed":
            for done, _ in enumerate(map(self.__getitem__, range(len(self))), 1):
                tick(done, len(self))

    def preload(self) -> None:
        if self.placement == "resident":
            self.occupy()

    def release(self) -> None:
        if self.placement != "resident":
            self.held.clear()
        mx.clear_cache()
