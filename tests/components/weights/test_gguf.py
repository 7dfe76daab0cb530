"""These tests hold GGUF files and ComfyUI's 4- and 6-bit files to their twins, and give the reader bad headers."""

import re
import struct

import numpy as np
import pytest
import torch

from components.system.errors import RequestError
from components.weights.formats import tensor_io
from components.weights.formats.encodings import Piece, RowMap, find_weights
from components.weights.formats.forms.gguf_file import dequantize_on_device
from components.weights.formats.metadata import DeclaredStorage
from components.weights.formats.parsing import parse_header, read_header
from components.weights.formats.parts import Part
from components.weights.sources.location import Local
from components.weights.sources.part_source import open_part
from tests.components.weights.test_layouts import native, prune, single_file
from tests.support.runs import BACKENDS, distance, picture
from tests.support.stored_forms import PACKED_FORMS, comfy_encoder, gguf_blocks, quantize, tensors_in, write_gguf

TYPES = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
TINY = {"width": 32, "height": 32, "model__steps": 1}
LLAMA_CPP = {
    "model.layers.": "blk.",
    "model.embed_tokens": "token_embd",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{letter}_proj": f"attn_{letter}" for letter in "qkv"},
    **{f"self_attn.{letter}_norm": f"attn_{letter}_norm" for letter in "qk"},
    **{f"mlp.{word}_proj": f"ffn_{word}" for word in ("gate", "up", "down")},
}


@pytest.mark.parametrize("shape", [(144, 512), (160, 40), (512,)])
@pytest.mark.parametrize("type_name", TYPES)
def test_any_rows_of_each_type_are_its_twins(tmp_path, monkeypatch, type_name, shape):
    monkeypatch.setattr(tensor_io, "CPU_CHUNK_ELEMENTS", 1)
    twin = write_gguf(tmp_path / "w.gguf", {"m.weight": torch.randn(shape)}, lambda name: type_name)["m.weight"]
    (weight,) = find_weights("w", read_header(tmp_path / "w.gguf").tensors, DeclaredStorage()).values()
    order = np.random.default_rng(0).permutation(shape[0])[:140]
    part = Part({}, {"m": Piece(weight.stored, RowMap(0, order), weight.encoding)})
    assert torch.equal(tensor_io.read_weights(part, ["m"])["m"], twin[order])
    undecoded = tensor_io.read_undecoded(part, ["m"], False, None)
    assert torch.equal(tensor_io.decode_weights(part, ["m"], undecoded, lambda name: torch.float32)["m"], twin[order])
    on_meta = {key: tensor.to("meta") for key, tensor in undecoded.items()}
    assert tensor_io.decode_weights(part, ["m"], on_meta, lambda name: torch.bfloat16)["m"].is_meta


@pytest.mark.parametrize("type_name", TYPES)
def test_a_devices_decoder_agrees_with_the_gguf_package(type_name):
    blocks, twin = gguf_blocks(torch.randn(8, 512), type_name)
    decoded = dequantize_on_device(torch.from_numpy(blocks).view(8, -1), type_name)
    torch.testing.assert_close(decoded.reshape(8, 512), twin, rtol=1e-6, atol=0)


def a_mix_of_types(name):
    types = {"qkv_proj|q_proj|linear_fc1": "Q4_K", r"out_proj|o_proj|embed_tokens": "Q8_0", r"\.fc\d|up_proj": "Q6_K"}
    return next((types[pattern] for pattern in types if re.search(rf"({pattern})\.weight$", name)), None)


@pytest.fixture(scope="module")
def encoder(base_model):
    return comfy_encoder(tensors_in(base_model / "text_encoder"))


@pytest.fixture(scope="module")
def transformer(base_model):
    return prune(base_model, 8)


@pytest.fixture(scope="module", params=["gguf", "packed"])
def files(request, transformer, encoder, tmp_path_factory):
    """Returns the settings for a transformer and an encoder in a mix of stored forms, and those for their twins."""
    folder, stored, twins = tmp_path_factory.mktemp("forms"), {}, {}
    for key, tensors in {"model__transformer": transformer, "model__text_encoder": encoder}.items():
        if request.param == "gguf":
            kernel = "visual.patch_embed.proj.weight"
            folded = {kernel: tensors[kernel].flatten(0, 1)} if kernel in tensors else {}
            stored[key] = folder / f"{key}.gguf"
            twin = write_gguf(stored[key], tensors | folded, a_mix_of_types) | {name: tensors[name] for name in folded}
        else:
            packed, twin = dict(tensors), dict(tensors)
            forms = {
                "qkv_proj|q_proj": "w4a8",
                r"mlp\.fc1|up_proj": "w6a8",
                r"out_proj|mlp\.fc2|o_proj": "int4_convrot",
            }
            for pattern, form in forms.items():
                packed, decoded = quantize(packed, pattern, PACKED_FORMS[form])
                twin |= {name: decoded[name] for name in twin if re.search(rf"({pattern})\.weight$", name)}
            stored[key] = single_file(folder / f"{key}.safetensors", packed)
        twins[key] = single_file(folder / f"{key}_twin.safetensors", twin)
    return stored, twins


@pytest.mark.parametrize("hardware", BACKENDS)
def test_a_clip_from_stored_forms_is_that_of_their_twins(run, files, tmp_path, hardware):
    request = {"hardware": hardware, "first_frame": picture(tmp_path / "p.png"), **TINY}
    stored, twins = files
    assert distance(run.latents(**stored, **request), run.latents(**twins, **request)) < 1e-4


def test_a_full_transformer_needs_its_row_order(run, base_model, tmp_path):
    write_gguf(tmp_path / "full.gguf", native(base_model), a_mix_of_types)
    request = {"model__transformer": tmp_path / "full.gguf", "dry_run": True}
    assert "model.qkv_order" in run.refusal(**request)
    assert run(model__qkv_order="interleaved", **request).record["resolved"]["qkv_order"] == "interleaved"


def test_llama_cpps_names_are_read_for_qwen_only(base_model, encoder, tmp_path):
    renamed = {}
    for name, tensor in encoder.items():
        if re.match(r"model\.(embed_tokens|layers\.[01]\.)", name):
            for ours, theirs in LLAMA_CPP.items():
                name = name.replace(ours, theirs)
            renamed[name] = tensor
    fields = {"tokenizer.ggml.tokens": ["a", "bc"] * 50, "tokenizer.ggml.token_type": [1] * 100}
    fields |= {"quantize.imatrix.file": "imatrix.dat", "general.quantization_version": 2}
    write_gguf(tmp_path / "qwen.gguf", renamed, architecture="qwen3vl", fields=fields)
    part = open_part("text", Local(tmp_path / "qwen.gguf"), Local(base_model / "text_encoder")).open()
    assert len(part.tensors) == len(renamed)
    for name, tensor in tensor_io.read_weights(part, part.tensors).items():
        assert torch.equal(tensor, encoder[name.replace("language_model.", "")])
    write_gguf(tmp_path / "llama.gguf", renamed, architecture="llama")
    with pytest.raises(RequestError, match="'llama'"):
        read_header(tmp_path / "llama.gguf")


def text(word):
    return struct.pack("<Q", len(word)) + word


def header(fields=(), tensors=(), version=3):
    return b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(fields)) + b"".join([*fields, *tensors])


def tensor(axes=(32,), type_number=0, offset=0):
    return text(b"w") + struct.pack(f"<I{len(axes)}QIQ", len(axes), *axes, type_number, offset)


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (header(version=1), "version 2 or 3"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "past the limit"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 2**60), "past the limit"),
        (header([struct.pack("<Q", 2**63)]), "past the limit"),
        (header([text(b"k") + struct.pack("<IIQ", 9, 8, 2**60)]), "past the limit"),
        (header([text(b"k") + struct.pack("<IIQ", 9, 0, 2**60)], [tensor()]), "past the limit"),
        (header([text(b"k") + struct.pack("<IIQ", 9, 9, 1)]), "array of arrays"),
        (header([text(b"k") + struct.pack("<I", 99)]), "damaged"),
        (header([text(b"general.alignment") + struct.pack("<II", 4, 0)]), "alignment"),
        (header([text(b"split.count") + struct.pack("<IH", 2, 3)]), "split"),
        (header([text(b"comfy.gguf.quant.w") + struct.pack("<I", 8) + text(b"{}")]), "comfy.gguf.quant.w"),
        (header([text(b"comfy.gguf.orig_shape.w") + struct.pack("<IIQi", 9, 5, 1, 31)], [tensor()]), "shape"),
        (header(tensors=[tensor(offset=2**64 - 1)]), "truncated"),
        (header(tensors=[tensor((2**63, 2**63))]), "truncated"),
        (header(tensors=[tensor((0,))]), "shape"),
        (header(tensors=[tensor((33,), type_number=8)]), "whole blocks"),
        (header(tensors=[tensor(type_number=999)]), "type 999"),
        (header(tensors=[tensor(type_number=9)]), "Q8_1"),
        (header(tensors=[tensor(), tensor()]), "twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_is_refused_with_its_cause(data, named):
    data += bytes(1024)
    with pytest.raises(RequestError, match=named):
        parse_header("w.gguf", len(data), lambda offset, count: data[offset : offset + count])


def test_a_file_that_is_cut_anywhere_or_of_a_private_mix_is_refused():
    data = header([text(b"k") + struct.pack("<I", 8) + text(b"v")], [tensor()]).ljust(96 + 128, b"\0")

    def parse(name, size):
        return parse_header(name, size, lambda offset, count: data[:size][offset : offset + count])

    assert parse("w.gguf", len(data)).metadata == {"k": "v"}
    for size in range(4, len(data)):
        with pytest.raises(RequestError, match="truncated"):
            parse("w.gguf", size)
    with pytest.raises(RequestError, match="Q8_CR"):
        parse("minimax_h3_fl2va_pruned_fp8_Q8_CR.gguf", len(data))
