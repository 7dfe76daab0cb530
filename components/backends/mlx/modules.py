"""This module fills mlx-vlm's modules from released tensors. They are built lazily, so no random weights are made."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import prod
from typing import Any, TypeVar

import mlx.core as mx
import torch
from mlx.nn.layers.base import Module
from mlx.utils import tree_flatten

from components.backends.mlx.arrays import dtype_name, evaluated, from_torch
from components.backends.mlx.stored_weights import decode_in_mlx
from components.h3.config import Shape
from components.system.errors import RequestError
from components.system.memory import trim_heap
from components.weights.formats.encodings import Piece
from components.weights.formats.forms.affine import AFFINE_GROUP, Affine
from components.weights.formats.parts import Part
from components.weights.formats.tensor_io import ChecksummedTensor, read_tensor, read_weights, require

Loaded = TypeVar("Loaded", bound=Module)
TRIM_FROM_WEIGHTS = 1 << 21  # beside reading this much, a trim is quick


@contextmanager
def reading_config(owner: str) -> Iterator[None]:
    """Turns the errors of a bad config.json into a refusal that names the model."""
    try:
        yield
    except (KeyError, TypeError, ValueError) as error:
        raise RequestError(
            f"The {owner}'s config.json cannot be used ({type(error).__name__}: {error}). Check model.path."
        ) from error


def parameter_shapes(module: Module) -> dict[str, Shape]:
    parameters: Any = tree_flatten(module.parameters())  # type: ignore[no-untyped-call]
    return {name: parameter.shape for name, parameter in parameters}


def released_shapes(module: Module, prefix: str) -> dict[str, Shape]:
    """Returns the shapes in the released files, where a 3-D convolution's input channels come second."""
    return {
        prefix + name: (shape[0], shape[4], *shape[1:4]) if len(shape) == 5 else shape
        for name, shape in parameter_shapes(module).items()
    }


def read_array(part: Part, name: str, dtype: mx.Dtype) -> mx.array:
    """Reads one tensor as an MLX array, in MLX's order of axes."""
    if prod(part.tensors[name].shape) >= TRIM_FROM_WEIGHTS:
        trim_heap()
    match part.tensors[name]:
        case Piece(ChecksummedTensor() as codes, _, Affine(bits, scales, biases)):
            # Our cache stores these in MLX's form.
            words, scale, bias = (from_torch(read_tensor(stored)) for stored in (codes, scales, biases))
            return evaluated(mx.dequantize(words, scale.astype(dtype), bias.astype(dtype), AFFINE_GROUP, bits))
        case Piece() as piece if (matrix := decode_in_mlx(piece, dtype)) is not None:
            return matrix
    array = from_torch(read_weights(part, [name], dtype_of=lambda _: getattr(torch, dtype_name(dtype)))[name])
    return evaluated(mx.contiguous(mx.moveaxis(array, 1, 4)) if array.ndim == 5 else array)


def eager(module: Callable[..., mx.array]) -> Callable[..., mx.array]:
    """Wraps a loaded module so that each result is evaluated at once, which bounds the work that is pending."""
    return lambda *arguments, **options: evaluated(module(*arguments, **options))


def load(module: Loaded, part: Part, prefix: str, dtype_of: Callable[[str], mx.Dtype] = lambda _: mx.float32) -> Loaded:
    """Loads a module's weights one tensor at a time, so that only one is ever in memory twice."""
    shapes = released_shapes(module, prefix)
    require(part, shapes)
    module.load_weights([(name.removeprefix(prefix), read_array(part, name, dtype_of(name))) for name in shapes])
    module.eval()
    return module
