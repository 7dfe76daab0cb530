"""A back end, with the large models that it keeps from one stage or job to the next."""

import ctypes
import importlib.util
import platform
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from components.backend import Backend
from components.errors import ResourceError
from components.hardware import Hardware, Holding
from components.tracking.memory import trim_host_memory
from pipelines.planning.memory import Holdings, LargeModel

Model = TypeVar("Model")


class Engine:
    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self.backend = _open_backend(hardware)
        self.holdings: Holdings = {}
        self._kept: dict[LargeModel, tuple[object, Any]] = {}

    def place(self, holdings: Holdings) -> None:
        self._drop([name for name in self._kept if self.holdings[name] != holdings[name]])
        self.holdings = holdings

    def has(self, name: LargeModel, identity: object) -> bool:
        """Also drops another model that is kept in its place, so call it before anything else is loaded."""
        if name in self._kept and self._kept[name][0] != identity:
            self._drop([name])
        return name in self._kept

    def model(self, name: LargeModel, identity: object, build: Callable[[Holding], Model]) -> Model:
        if not self.has(name, identity):
            self._kept[name] = identity, build(self.holdings[name])
        model: Model = self._kept[name][1]
        return model

    def unload(self) -> None:
        self._drop(list(self._kept))

    def _drop(self, names: list[LargeModel]) -> None:
        for name in names:
            del self._kept[name]
        if names:
            trim_host_memory()
            self.backend.free_unused()


_engines: list[Engine] = []  # at most one


def engine_for(hardware: Hardware) -> Engine:
    hardware = replace(hardware, placement="auto")
    if _engines and _engines[0].hardware != hardware:
        _engines.pop().unload()
    if not _engines:
        _engines.append(Engine(hardware))
    return _engines[0]


def unload_models() -> None:
    for engine in _engines:
        engine.unload()
    trim_host_memory()


def require_hardware(hardware: Hardware, name: str | None) -> None:
    """The absences that show without importing a framework."""
    absent = f"hardware={name} needs {{}}. Use dry_run=true to see its plan, or hardware={{}} to run here."
    if hardware.device == "cuda":
        try:
            ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise ResourceError(
                absent.format("an NVIDIA GPU, and this machine has no driver for one", "cpu")
            ) from error
    if hardware.device == "metal" and (platform.system(), platform.machine()) != ("Darwin", "arm64"):
        raise ResourceError(absent.format("a Mac with Apple Silicon and a native Python", "mlx_cpu"))
    if hardware.backend == "mlx" and not all(map(importlib.util.find_spec, ("mlx", "mlx_vlm"))):
        raise ResourceError(f"hardware={name} needs MLX and mlx-vlm. Install them with: pip install '.[mlx]'")


def _open_backend(hardware: Hardware) -> Backend:
    if hardware.backend == "mlx":
        from components.mlx_backend.backend import MlxBackend

        return MlxBackend(hardware)
    from components.torch_backend.backend import TorchBackend

    return TorchBackend(hardware)
