"""Reading rows of a checkpoint's tensor as float32, whatever form they are stored in."""

from functools import cache

import torch
from torch import Tensor

from components.h3.layout import Indices
from components.weights.formats.checkpoint import Piece
from components.weights.formats.reader import read_tensor
from components.weights.formats.stored_formats import AFFINE_GROUP, Affine, Scaled


def read_decoded(piece: Piece, stored_rows: Indices, device: str) -> Tensor:
    codes, encoding = read_tensor(piece.stored, stored_rows).to(device), piece.encoding
    if isinstance(encoding, Affine):
        scales, biases = (
            read_tensor(part, stored_rows).to(device).float() for part in (encoding.scales, encoding.biases)
        )
        groups = _unpack_bits(codes, encoding.bits).view(len(codes), -1, AFFINE_GROUP)
        return (groups * scales[..., None] + biases[..., None]).flatten(1)
    if isinstance(encoding, Scaled):
        scale = read_tensor(encoding.scale, stored_rows if len(encoding.scale.shape) == 2 else None)
        weight = codes.float() * scale.to(device).float()
        if group := encoding.rotation_group(piece.stored):
            return (weight.view(-1, group) @ _rotation(group).to(device)).view(weight.shape)
        return weight
    return codes.float()


@cache
def _rotation(group: int) -> Tensor:
    """ConvRot's regular Hadamard matrix, which is its own inverse. It is not the Sylvester one."""
    factor = (1 - 2 * torch.eye(4).flip(0)) / 2
    return factor if group == 4 else torch.kron(factor, _rotation(group // 4))


def _unpack_bits(words: Tensor, bits: int) -> Tensor:
    """A row is one little-endian stream of codes, and three bytes always hold a whole number of 6-bit ones."""
    width = 3 if bits == 6 else 1
    places = torch.arange(width, device=words.device, dtype=torch.int32) * 8
    packets = (words.view(torch.uint8).view(len(words), -1, width).int() << places).sum(
        -1, keepdim=True, dtype=torch.int32
    )
    shifts = torch.arange(0, 8 * width, bits, device=words.device, dtype=torch.int32)
    return ((packets >> shifts) & ((1 << bits) - 1)).flatten(1).float()
