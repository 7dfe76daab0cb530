"""What an AVIF file says of its picture and Pillow does not pass on: its crop, and its colour space by number."""

import math
import struct
from collections.abc import Iterator
from fractions import Fraction

Box = tuple[int, int, int, int]


def primary_properties(content: bytes) -> list[tuple[bytes, memoryview]]:
    """The kind and content of each property of the main picture. A thumbnail, a tile or an alpha plane has its own."""
    if (meta := next((body for kind, body in _boxes(memoryview(content)) if kind == b"meta"), None)) is None:
        return []  # a sequence need not have a still picture
    parts = dict(_boxes(meta[4:]))
    primary, tables = int.from_bytes(parts[b"pitm"][4:]), list(_boxes(parts[b"iprp"]))
    properties = list(_boxes(dict(tables)[b"ipco"]))
    links = (link for kind, table in tables if kind == b"ipma" for link in _associations(table))
    return [properties[index - 1] for item, index in links if item == primary and index]


def clean_aperture(clap: memoryview, width: int, height: int) -> Box:
    """`clap` holds the size that is shown and its offset from the centre, as four fractions (ISO/IEC 14496-12)."""
    numbers = struct.unpack(">IIIIiIiI", clap)
    if all(numbers[1::2]):
        wide, high, right, down = map(Fraction, numbers[::2], numbers[1::2])
        left, top = math.floor((width - wide) / 2 + right), math.floor((height - high) / 2 + down)
        if 0 <= left < left + round(wide) <= width and 0 <= top < top + round(high) <= height:
            return left, top, left + round(wide), top + round(high)
    raise ValueError("its crop is no area inside the picture")


def _boxes(content: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    while len(content) >= 8:
        (size, kind), start = struct.unpack_from(">I4s", content), 8
        if size == 1:
            size, start = int.from_bytes(content[8:16]), 16
        size = size or len(content)
        yield kind, content[start:size]
        content = content[max(size, start) :]


def _associations(table: memoryview) -> Iterator[tuple[int, int]]:
    """Pairs of an item and the number of one of its properties, counted from 1."""
    item_bytes, index_bytes = 4 if table[0] else 2, 1 + (table[3] & 1)
    position = 8
    for _ in range(int.from_bytes(table[4:8])):
        item, count = int.from_bytes(table[position : position + item_bytes]), table[position + item_bytes]
        position += item_bytes + 1
        for _ in range(count):
            # The top bit only says whether the property is essential.
            yield item, int.from_bytes(table[position : position + index_bytes]) % (1 << 8 * index_bytes - 1)
            position += index_bytes
