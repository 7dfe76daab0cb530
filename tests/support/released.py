"""The released files' names and shapes, and sparse files that open like them."""

import json
from math import prod
from pathlib import Path

from components.weights.formats.header import ITEM_BYTES

DATA = Path(__file__).parents[1] / "data"
PARTS = json.loads((DATA / "released_parts.json").read_text())
FILES = json.loads((DATA / "released_tensors.json").read_text())
COMFY_PARTS = json.loads((DATA / "released_comfy_parts.json").read_text())


def expand(rows):
    names = {}
    for pattern, ranges, value in rows:
        spans = [map(int, span.split("-")) for span in ranges.split(",")] if ranges else [(0, 0)]
        names |= {pattern.replace("#", str(n)): value for first, last in spans for n in range(first, last + 1)}
    return names


def shard_of(part):
    """Tensor name -> shard number, for `transformer`, `original`, `text_encoder` or `vae`."""
    return expand(PARTS[part]["shard_of"])


def write_sparse(path, tensors, metadata=None):
    """A safetensors file of zeros that takes no space. `tensors` maps a name to (dtype, shape)."""
    header, end = {"__metadata__": metadata} if metadata else {}, 0
    for name, (dtype, shape) in tensors.items():
        begin, end = end, end + prod(shape) * ITEM_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return path


def released_file(name, folder):
    return write_sparse(folder / f"{name}.safetensors", expand(FILES[name]["tensors"]), FILES[name]["metadata"])


def write_sparse_shards(folder, stem, tensors, shards):
    names = {name: f"{stem}-{shard:05}-of-{max(shards.values()):05}.safetensors" for name, shard in shards.items()}
    for file in set(names.values()):
        write_sparse(folder / file, {name: tensors[name] for name in names if names[name] == file})
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
