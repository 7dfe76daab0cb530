"""Giving a library's modules, built without weights, the tensors of a checkpoint."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TypeVar

import torch
from accelerate import init_empty_weights
from torch import nn

from components.backend import Weights
from components.hardware import Holding
from components.torch_backend.layers import Layers
from components.weights.formats.part_reader import DtypeOf, decode_weights, read_undecoded, read_weights, require
from components.weights.formats.parts import Part

Module = TypeVar("Module", bound=nn.Module)


def without_weights(build: Callable[[], Module]) -> Module:
    """Parameters are on the meta device. Buffers, such as rotary frequencies, are real."""
    with init_empty_weights(include_buffers=False):
        return build().eval().requires_grad_(False)


def names_for(module: nn.Module, part: Part, prefix: str) -> list[str]:
    shapes = {prefix + name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}
    require(part, shapes)
    return list(shapes)


def load(module: nn.Module, part: Part, prefix: str, device: torch.device, dtype_of: DtypeOf) -> nn.Module:
    weights = read_weights(part, names_for(module, part, prefix), dtype_of=_under(prefix, dtype_of))
    module.load_state_dict(_without(prefix, weights), assign=True)
    return module.to(device)


class LayerStack(nn.Module):
    """Stands in for a list of identical layers: one module takes each layer's weights in turn.

    Quantized weights are held and copied as they are stored, and decoded on the device when their turn comes.
    """

    def __init__(
        self,
        layer: nn.Module,
        part: Part,
        prefixes: list[str],
        device: torch.device,
        dtype_of: DtypeOf,
        holding: Holding,
    ) -> None:
        super().__init__()
        self.part, self.dtype_of = part, dtype_of
        self.names = {prefix: names_for(layer, part, prefix) for prefix in prefixes}
        self.unregistered = (layer, layer.state_dict())  # hidden from `state_dict` and `to`
        pinned = device.type == "cuda" and not holding.on_host  # `Layers` pins what it keeps in its own way
        self.layers = Layers(prefixes, partial(_read, part, self.names, pinned, dtype_of), dict, device, holding)

    def __iter__(self) -> Iterator[nn.Module]:
        layer, empty = self.unregistered
        try:
            for (prefix, names), read in zip(self.names.items(), self.layers, strict=True):
                layer.load_state_dict(empty, assign=True)  # so that only one layer is ever decoded
                dtype_of = _under(prefix, self.dtype_of)
                layer.load_state_dict(_without(prefix, decode_weights(self.part, names, read, dtype_of)), assign=True)
                yield layer
        finally:
            layer.load_state_dict(empty, assign=True)


def _read(part: Part, names: Mapping[str, list[str]], pinned: bool, dtype_of: DtypeOf, prefix: str) -> Weights:
    return read_undecoded(part, names[prefix], pinned, _under(prefix, dtype_of))


def _under(prefix: str, dtype_of: DtypeOf) -> DtypeOf:
    return lambda name: dtype_of(name.removeprefix(prefix))


def _without(prefix: str, weights: Weights) -> Weights:
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items()}
