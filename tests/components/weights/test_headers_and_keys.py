"""Any input gives a complete plan or a clear refusal."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save

from components.h3.config import TransformerConfig
from components.system.errors import RequestError
from components.system.files import contained_name
from components.weights.adapters.adapter import resolve_adapter
from components.weights.adapters.settings import AdapterLayer
from components.weights.formats.checkpoint import resolve_checkpoint
from components.weights.formats.header import Header, StoredTensor
from components.weights.formats.parsing import parse_header, read_header
from components.weights.sources.location import Local
from components.weights.sources.recipes import shipped_table
from tests.support.released import FILES, expand

CONFIG = TransformerConfig(hidden=4, heads=2, head_dim=2, ffn=4, blocks=1, refiner_blocks=1, adaln_width=4)
VALID = save({"a": torch.zeros(2, 3), "b": torch.ones(4, dtype=torch.bfloat16)}, {"k": "v"})
json_values = st.recursive(
    st.none() | st.integers(-2, 30) | st.sampled_from(["F32", "BF16", "x", 1.5, True]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["dtype", "shape", "data_offsets", "__metadata__", "a"]), inner)
    ),
)


def parse_or_refuse(data):
    try:
        header = parse_header("file", len(data), lambda offset, count: data[offset : offset + count])
    except RequestError as error:
        assert "file" in str(error)
        return None
    assert all(0 < stored.offset <= stored.offset + stored.nbytes <= len(data) for stored in header.tensors.values())
    return header


@given(st.integers(0, len(VALID) - 1), st.binary(max_size=4), st.booleans())
@settings(max_examples=400)
def test_a_damaged_file(position, replacement, truncate):
    header = parse_or_refuse(
        VALID[:position] + (b"" if truncate else replacement + VALID[position + len(replacement) :])
    )
    assert not (truncate and header)


@given(json_values)
@settings(max_examples=300)
def test_any_json_as_a_header(content):
    text = json.dumps(content).encode()
    header = parse_or_refuse(len(text).to_bytes(8, "little") + text + bytes(64))
    assert header is None or header.tensors.keys() == content.keys() - {"__metadata__"}


@pytest.mark.parametrize(
    ("data", "finding"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b"PK\x03\x04" + bytes(40), "pickle"),
        (pickle.dumps({"weights": [1.0] * 40}), "not a safetensors file"),
        (b"", "not a safetensors file"),
        ((1 << 40).to_bytes(8, "little") + b"{}", "past the limit"),
    ],
)
def test_look_alike_files(tmp_path, data, finding):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(RequestError, match=finding):
        read_header(tmp_path / "file")


@pytest.mark.parametrize("name", ["../x", "/etc/x", "a/../../x", "a\\..\\x", "", None, 3])
def test_an_index_cannot_reach_outside_its_folder(name):
    with pytest.raises(RequestError, match="not a file inside its folder"):
        contained_name(name, "index")


modules = st.tuples(
    st.sampled_from(["", "", "", "diffusion_model.", "transformer.", "diffusion_model.diffusion_model."]),
    st.sampled_from(
        [
            *("blocks.0.attn.qkv_proj", "transformer_blocks.0.attn.to_q", "blocks.0.mlp.fc2", "blocks.0.norm1"),
            *("lora_unet_blocks_0_attn_out_proj", "blocks.1.mlp.fc2", "blocks.0.attn.to_gate_compress", "proj_out"),
        ]
    )
    | st.text(max_size=6),
).map("".join)
suffixes = st.sampled_from(
    [
        ".lora_A.weight",
        ".lora_down.weight",
        ".lora_B.weight",
        ".alpha",
        ".diff",
        ".diff_b",
        ".diff_m",
        ".set_weight",
        ".weight.diff_param",
        "",
    ]
)
shapes = st.lists(st.sampled_from([0, 1, 4, 4, 4, 4, 12]), max_size=3).map(tuple)
entries = st.one_of(
    st.builds(lambda module, suffix, shape: {module + suffix: shape}, modules, suffixes, shapes),
    st.builds(
        lambda m, rows: {f"{m}.lora_A.weight": (1, 4), f"{m}.lora_B.weight": (rows, 1)},
        modules,
        st.sampled_from([4, 12]),
    ),
)


@given(
    st.lists(entries, max_size=3),
    st.dictionaries(
        st.sampled_from(["alpha", "lora_adapter_metadata", "base_schedule"]), st.text(max_size=3), max_size=1
    ),
)
@settings(max_examples=600)
def test_every_key_is_used_or_the_file_is_refused(groups, metadata):
    shapes = {key: shape for group in groups for key, shape in group.items()}
    tensors = {key: StoredTensor(key, "F32", shape, 0) for key, shape in shapes.items()}
    try:
        file, header = Local(Path("a.safetensors")), Header(tensors, metadata)
        adapter = resolve_adapter(file, header, AdapterLayer("a"), CONFIG, shipped_table())
    except RequestError as error:
        assert "\n" not in str(error)
        return
    used = [part for pairs in adapter.pairs.values() for pair in pairs for part in (pair.down, pair.up, pair.scale)]
    used += [delta.stored for deltas in adapter.deltas.values() for delta in deltas]
    assert sorted(part.file for part in used if isinstance(part, StoredTensor)) == sorted(tensors)


RELEASED = expand(FILES["minimax_h3_fl2va_pruned_fp8_scaled"]["tensors"])


@given(st.sampled_from(sorted(k for k in RELEASED if k.endswith((".weight", ".bias", "table")))), st.none() | shapes)
@settings(max_examples=40)
def test_a_checkpoint_with_one_tensor_lost_or_misshapen_is_refused(key, shape):
    tensors = {
        name: StoredTensor("file", dtype, tuple(own), 0) for name, (dtype, own) in RELEASED.items() if name != key
    }
    if shape is not None:
        tensors[key] = StoredTensor("file", RELEASED[key][0], shape, 0)
    with pytest.raises(RequestError):
        resolve_checkpoint("file", tensors, {}, "stacked")
