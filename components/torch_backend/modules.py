"""Giving a library's modules, built without weights, the tensors of a checkpoint."""

from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import torch
from accelerate import init_empty_weights
from torch import nn

from components.backend import Weights
from components.errors import RequestError
from components.hardware import Holding
from components.torch_backend.layers import Layers
from components.weights.formats.header import Part, StoredTensor
from components.weights.formats.reader import DTYPES, read_tensors

Module = TypeVar("Module", bound=nn.Module)
DtypeOf = Callable[[str], torch.dtype]


def without_weights(build: Callable[[], Module]) -> Module:
    """Parameters are on the meta device. Buffers, such as rotary frequencies, are real."""
    with init_empty_weights(include_buffers=False):
        return build().eval().requires_grad_(False)


def stored_for(module: nn.Module, part: Part, prefix: str) -> dict[str, StoredTensor]:
    stored = {}
    for name, expected in module.state_dict().items():
        found = part.tensors.get(prefix + name)
        if found is None or found.shape != expected.shape:
            raise RequestError(
                f"The checkpoint lacks {prefix + name!r} of shape {list(expected.shape)}, which its config calls for. "
                "Download that part again."
            )
        stored[name] = found
    return stored


def load(module: nn.Module, part: Part, prefix: str, device: torch.device, dtype_of: DtypeOf) -> nn.Module:
    module.load_state_dict(_read(stored_for(module, part, prefix), dtype_of, pinned=False), assign=True)
    return module.to(device)


class LayerStack(nn.Module):
    """Stands in for a list of identical layers: one module takes each layer's weights in turn."""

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
        stored = {prefix: stored_for(layer, part, prefix) for prefix in prefixes}
        self.unregistered = (layer, layer.state_dict())  # hidden from `state_dict` and `to`
        pinned = device.type == "cuda" and not holding.on_host  # `Layers` pins what it keeps in its own way
        self.layers = Layers(prefixes, lambda prefix: _read(stored[prefix], dtype_of, pinned), dict, device, holding)

    def __iter__(self) -> Iterator[nn.Module]:
        layer, empty = self.unregistered
        try:
            for weights in self.layers:
                layer.load_state_dict(weights, assign=True)
                yield layer
        finally:
            layer.load_state_dict(empty, assign=True)


def _read(stored: Mapping[str, StoredTensor], dtype_of: DtypeOf, pinned: bool) -> Weights:
    pinned = pinned and all(DTYPES[tensor.dtype] == dtype_of(name) for name, tensor in stored.items())  # a cast unpins
    return {name: tensor.to(dtype_of(name)) for name, tensor in read_tensors(stored, pinned).items()}
