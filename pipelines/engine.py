"""The engine holds a back end, and keeps its models loaded from one stage or job to the next."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, TypeVar, get_args

from components.backends.hardware import Hardware, Holding, Holdings, LargeModel, keeps_small_models
from components.backends.protocol import Backend, KeepsShare, Releasable
from components.system.memory import collector_paused, trim_host_memory
from components.system.read_ahead import ReadAhead
from pipelines.devices.ranks import Ranks

Value = TypeVar("Value")
Large = TypeVar("Large", bound=Releasable)


class Slot(Generic[Value]):
    """Keeps one value, for as long as it is asked for with the same ingredients."""

    def __init__(self, after_drop: Callable[[], None] = lambda: None) -> None:
        self._filled: tuple[object, Value] | None = None
        self._after_drop = after_drop

    @property
    def value(self) -> Value | None:
        return self._filled[1] if self._filled else None

    def holds(self, ingredients: object) -> bool:
        return self._filled is not None and self._filled[0] == ingredients

    def get(self, ingredients: object, build: Callable[[], Value]) -> Value:
        self.make_room_for(ingredients)
        if self._filled is None:
            self._filled = ingredients, build()
        return self._filled[1]

    def make_room_for(self, ingredients: object) -> None:
        """Drops a value that was made from anything else."""
        if not self.holds(ingredients):
            self.drop()

    def drop(self) -> None:
        if self._filled is not None:
            self._filled = None
            self._after_drop()


class Engine:
    """Holds a back end, and a slot for each model that it may keep loaded."""

    def __init__(self, hardware: Hardware, cache_folder: Path, ranks: Ranks) -> None:
        self.hardware, self.ranks, self.backend = hardware, ranks, _open_backend(hardware, cache_folder)
        self.holdings: Holdings = {}
        self.read_ahead = ReadAhead()
        self.large_models: dict[LargeModel, Slot[Any]] = {name: Slot(self._free) for name in get_args(LargeModel)}
        self._small_models: defaultdict[str, Slot[Any]] = defaultdict(lambda: Slot(self._free))
        self._helpers: defaultdict[str, Slot[Any]] = defaultdict(Slot)

    def place(self, holdings: Holdings) -> None:
        """Drops each model that must wait somewhere else. One that only keeps more or fewer layers stays loaded."""
        for name, before in self.holdings.items():
            slot, after = self.large_models[name], holdings[name]
            if before == after:
                continue
            if isinstance(slot.value, KeepsShare) and replace(before, kept_share=after.kept_share) == after:
                slot.value.keep_share(after.kept_share)
                self.backend.free_unused()
                continue
            slot.drop()
            if name == "vae":  # the small models are kept only if the video decoder is
                for small_model in self._small_models.values():
                    small_model.drop()
        self.holdings = holdings

    def large_model(self, name: LargeModel, ingredients: object, build: Callable[[Holding], Large]) -> Large:
        """Returns one of the three models whose placement is planned, building it unless it is loaded."""
        slot: Slot[Large] = self.large_models[name]
        return slot.get(ingredients, lambda: build(self.holdings[name]))

    def small_model(self, name: str, ingredients: object, build: Callable[[], Value]) -> Value:
        """Returns a small network, which is kept for later jobs only if the plan has room for it."""
        slot: Slot[Value] = self._small_models[name]
        return slot.get(ingredients, build) if keeps_small_models(self.holdings) else build()

    def helper(self, name: str, ingredients: object, build: Callable[[], Value]) -> Value:
        """Returns something that is slow to make and takes little memory, such as the tokenizer."""
        slot: Slot[Value] = self._helpers[name]
        return slot.get(ingredients, build)

    def release(self) -> None:
        """Takes the large models off the device, unless they are resident."""
        for slot in self.large_models.values():
            if slot.value is not None:
                slot.value.release()

    def unload(self) -> None:
        self._helpers.clear()
        has_models = any(slot.value for slot in (*self.large_models.values(), *self._small_models.values()))
        self.large_models = {name: Slot(self._free) for name in self.large_models}
        self._small_models.clear()
        if has_models:
            self._free()

    def _free(self) -> None:
        trim_host_memory()
        self.backend.free_unused()


def _open_backend(hardware: Hardware, cache_folder: Path) -> Backend:
    if hardware.backend == "mlx":
        from components.backends.mlx.backend import MlxBackend

        return MlxBackend(hardware)
    with collector_paused():
        from components.backends.torch.backend import TorchBackend

    return TorchBackend(hardware, cache_folder)
