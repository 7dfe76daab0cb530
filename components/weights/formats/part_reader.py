"""Reading the weights of the text encoder and the VAEs. Both back ends read them through here alone."""

from collections.abc import Iterable

from torch import Tensor

from components.h3.layout import Indices
from components.weights.formats.header import Part
from components.weights.formats.reader import read_tensor, read_tensors


def read_weights(part: Part, names: Iterable[str], pinned: bool = False) -> dict[str, Tensor]:
    return read_tensors({name: part.tensors[name] for name in names}, pinned)


def read_rows(part: Part, name: str, rows: Indices) -> Tensor:
    return read_tensor(part.tensors[name], rows)
