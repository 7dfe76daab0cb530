"""The options of the `adapter` group say which files to apply, and how."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from components.system.errors import RequestError
from components.system.fields import WEIGHTS
from components.weights.formats.checkpoint import QkvSetting

Mode = Literal["auto", "merge", "branch"]


@dataclass(frozen=True)
class AdapterLayer:
    """These are the settings of one adapter file."""

    path: Annotated[str | None, WEIGHTS] = None
    strength: float = 1.0
    alpha: float | None = None
    mode: Mode = "auto"
    qkv_order: QkvSetting = "auto"
    recipe: str | None = None  # for a file whose own name and metadata tell none
    swiglu_order: Literal["auto", "value_first", "gate_first"] = "auto"

    def __post_init__(self) -> None:
        if not self.path:
            raise RequestError("This adapter needs a file: give adapter.path=<a file, a folder or a file on the hub>.")
        if not math.isfinite(self.strength) or not (self.alpha is None or 0 < self.alpha < math.inf):
            raise RequestError("adapter.strength must be a finite number, and adapter.alpha a positive one.")

    @property
    def layers(self) -> tuple["AdapterLayer", ...]:
        return (self,)


@dataclass(frozen=True)
class AdapterStack:
    """A stack is any number of adapters, which are applied together."""

    layers: tuple[AdapterLayer, ...] | None = ()

    def __post_init__(self) -> None:
        if self.layers is None:
            raise RequestError(
                "adapter=stack needs its list: "
                "'adapter.layers=[{path: a.safetensors}, {path: b.safetensors, strength: 0.5}]'."
            )
