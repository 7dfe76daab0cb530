"""This module builds a library's modules without weights, and gives them the tensors of a checkpoint."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from accelerate import init_empty_weights
from torch import nn
from torch.overrides import TorchFunctionMode

from components.backends.hardware import Holding
from components.backends.protocol import Weights
from components.backends.torch.layers import Layer, Layers
from components.weights.formats.parts import Part
from components.weights.formats.tensor_io import DtypeOf, decode_weights, read_undecoded, read_weights, require

Module = TypeVar("Module", bound=nn.Module)


class _SkipEmptyWeightNorms(TorchFunctionMode):
    """Gives weight normalization its results' shapes directly, for weights that have no values yet.

    PyTorch would work those shapes out in Python, once for each of the audio VAE's convolutions.
    """

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is torch.norm_except_dim and args[0].is_meta:
            weight, _, kept_axis = args
            return weight.new_empty([size if axis == kept_axis else 1 for axis, size in enumerate(weight.shape)])
        if function is torch._weight_norm and args[0].is_meta:
            return args[0].detach()
        return function(*args, **(kwargs or {}))


def without_weights(build: Callable[[], Module]) -> Module:
    """Builds a module with its parameters on the meta device. Buffers, such as rotary frequencies, are real."""
    with init_empty_weights(include_buffers=False), _SkipEmptyWeightNorms():
        return build().eval().requires_grad_(False)


def names_for(module: nn.Module, part: Part, prefix: str) -> list[str]:
    """Returns the checkpoint's names for a module's tensors, and raises if one is missing or misshapen."""
    shapes = {prefix + name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}
    require(part, shapes)
    return list(shapes)


def load(module: nn.Module, part: Part, prefix: str, device: torch.device, dtype_of: DtypeOf) -> None:
    """Reads a module's weights from under `prefix` in the checkpoint, and moves it to the device."""
    weights = read_weights(part, names_for(module, part, prefix), _under(prefix, dtype_of))
    module.load_state_dict(_without(prefix, weights), assign=True)
    module.to(device)


def load_vae(vae_class: Any, part: Part, needed: tuple[str, ...], device: torch.device) -> Any:
    """Builds one of diffusers' VAEs, and loads only the submodules that are `needed`, in float32."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*weight_norm.*", FutureWarning)  # diffusers' use of it, not the user's
        vae = without_weights(lambda: vae_class.from_config(part.config))
    for name in needed:
        load(getattr(vae, name), part, f"{name}.", device, lambda name: torch.float32)
    return vae


class StoredLayers:
    """Reads identical layers of a checkpoint, each from its own prefix. They reach the device as stored."""

    def __init__(self, layer: nn.Module, part: Part, prefixes: list[str], dtype_of: DtypeOf) -> None:
        self.part, self.dtype_of = part, dtype_of
        self.names = {prefix: names_for(layer, part, prefix) for prefix in prefixes}

    def placed(self, build: Callable[[str, Weights], Layer], device: torch.device, holding: Holding) -> Layers[Layer]:
        """Returns the layers that `build` makes, from a prefix and its stored tensors on the device."""
        # Layers that pass straight through are read into pinned memory and cast by the GPU, which spares the host
        # two copies. Those that wait on the host are cast first, so that they take less of it.
        passes_through = device.type == "cuda" and not holding.on_host

        def read(prefix: str) -> Weights:
            dtype_of = None if passes_through else _under(prefix, self.dtype_of)
            return read_undecoded(self.part, self.names[prefix], passes_through, dtype_of)

        return Layers(list(self.names), read, build, device, holding)

    def cast(self, prefix: str, stored: Weights) -> Weights:
        """Gives the plain floats their dtype, and leaves quantized weights small."""
        dtypes = {name: self.dtype_of(name.removeprefix(prefix)) for name in self.names[prefix]}
        return {name: tensor.to(dtypes.get(name, tensor.dtype)) for name, tensor in stored.items()}

    def decode(self, prefix: str, stored: Weights) -> Weights:
        """Returns all of a layer's weights as floats, under their names within the layer."""
        dtype_of = _under(prefix, self.dtype_of)
        return _without(prefix, decode_weights(self.part, self.names[prefix], self.cast(prefix, stored), dtype_of))


def _under(prefix: str, dtype_of: DtypeOf) -> DtypeOf:
    return lambda name: dtype_of(name.removeprefix(prefix))


def _without(prefix: str, weights: Weights) -> Weights:
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items()}
