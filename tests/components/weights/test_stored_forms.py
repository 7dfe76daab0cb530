"""The one decoding path: each stored form against its twin, and nothing beside a weight ignored."""

import json
import random
import shutil

import numpy as np
import pytest
import torch

from components.h3.config import TransformerConfig
from components.system.errors import RequestError
from components.weights.adapters.adapter import open_adapter
from components.weights.adapters.settings import AdapterLayer
from components.weights.formats import tensor_io
from components.weights.formats.encodings import Piece, RowMap, find_weights
from components.weights.formats.metadata import DeclaredStorage
from components.weights.formats.parsing import read_header
from components.weights.formats.parts import PARTS, Part, belongs_to
from components.weights.sources.location import Local
from components.weights.sources.part_source import open_part
from components.weights.sources.transformer_source import open_transformer
from tests.support.dialects import dialects, random_pairs, save_adapter, to_native
from tests.support.stored_forms import (
    BLOCK,
    FORMS,
    PACKED_FORMS,
    comfy_audio_vae,
    comfy_video_vae,
    marker,
    markers_in_header,
    quantize,
    tensors_in,
)


def weights_of(tmp_path, stored):
    file = save_adapter(tmp_path / "w.safetensors", {f"m.{suffix}": tensor for suffix, tensor in stored.items()})
    return find_weights("w", read_header(file).tensors, DeclaredStorage(block=tuple(BLOCK)))


@pytest.mark.parametrize("form", FORMS | PACKED_FORMS)
def test_any_rows_of_each_form_are_its_twins(tmp_path, monkeypatch, form):
    monkeypatch.setattr(tensor_io, "CPU_CHUNK_ELEMENTS", 1)
    generator = torch.Generator().manual_seed(0)
    width = 192 if form in PACKED_FORMS else 80
    sizes = torch.rand(304, 1, generator=generator) * torch.rand(width, generator=generator)
    stored, twin = (FORMS | PACKED_FORMS)[form](torch.randn(304, width, generator=generator) * sizes)
    (weight,) = weights_of(tmp_path, stored).values()
    for order in (np.arange(304), np.random.default_rng(0).permutation(304)[:200]):
        part = Part({}, {"m": Piece(weight.stored, RowMap(0, order), weight.encoding)})
        whole = tensor_io.read_weights(part, ["m"])["m"]
        torch.testing.assert_close(whole, twin[order], rtol=1e-5, atol=1e-6)
        torch.testing.assert_close(tensor_io.read_rows(part, "m", np.array([3, 150])), whole[[3, 150]])

        undecoded = tensor_io.read_undecoded(part, ["m"], False, lambda name: torch.bfloat16)
        assert sum(tensor.nbytes for tensor in undecoded.values()) < twin.nbytes / 3
        decoded = tensor_io.decode_weights(part, ["m"], undecoded, lambda name: torch.bfloat16)["m"]
        assert torch.equal(decoded, whole.bfloat16())
        on_meta = {key: tensor.to("meta") for key, tensor in undecoded.items()}
        assert tensor_io.decode_weights(part, ["m"], on_meta, lambda name: torch.bfloat16)["m"].is_meta


@pytest.mark.parametrize(
    ("form", "change", "named"),
    [
        ("int8_convrot", {"comfy_quant": marker(format="asym_w4a8_int8")}, "asym_w4a8"),
        ("w4a8", {"comfy_quant": None}, "beside a weight of I8"),
        ("w4a8", {"weight_s_channel": None}, "weight_s_channel"),
        ("w4a8", {"weight_codebook": torch.ones(8)}, "weight_codebook"),
        ("w4a8", {"comfy_quant": marker(format="asym_w4a8_int8", group_size=32)}, "marker's groups"),
        ("w4a8", {"comfy_quant": marker(format="w6a8_int8", convrot_groupsize=64)}, "w6a8_int8"),
        ("w4a8", {"comfy_quant": marker(format="asym_w4a8_int8", convrot=False)}, "convrot"),
        ("w6a8", {"weight_codebook": torch.ones(16)}, "weight_codebook"),
        ("int4_convrot", {"comfy_quant": marker(format="convrot_w4a4")}, "groups of 256"),
        ("int4_convrot", {"weight_scale": torch.ones(32, 2)}, "convrot_w4a4"),
        ("int8_convrot", {"comfy_quant": marker(quarot=True)}, "quarot"),
        ("int8_convrot", {"comfy_quant": marker(convrot=True, convrot_groupsize=32)}, "groups of 32"),
        ("int8_convrot", {"comfy_quant": marker(format="int8_tensorwise", symmetric=False)}, "symmetric"),
        ("int8_convrot", {"weight_scale": torch.ones(2, 2)}, "group_size"),
        ("int8_rows", {"weight_scale": None}, "I8 with no scale"),
        ("int8_rows", {"weight_scale": torch.ones(1, 64)}, "weight_block_size"),
        ("int8_rows", {"weight_scale": torch.ones(32, 1, dtype=torch.uint8)}, "weight_scale"),
        ("int8_rows", {"input_scale": torch.ones(64)}, "input_scale"),
        ("int8_rows", {"weight_scale_inv": torch.ones(32, 1)}, "mean the same"),
        ("int8_rows", {"weight": torch.ones(32, 64)}, "weight_scale"),
        ("nvfp4", {"comfy_quant": None}, "weight_scale"),
    ],
)
def test_a_form_that_is_not_known_is_named(tmp_path, form, change, named):
    stored = (FORMS | PACKED_FORMS)[form](torch.randn(32, 64))[0] | change
    with pytest.raises(RequestError, match=named):
        weights_of(tmp_path, {suffix: tensor for suffix, tensor in stored.items() if tensor is not None})


@pytest.fixture(scope="module")
def kinds(base_model):
    """Each kind of file: its tensors and its config."""

    def own(folder):
        return tensors_in(base_model / folder), json.loads((base_model / folder / "config.json").read_text())

    (transformer, config), (encoder, encoder_config) = own("transformer"), own("text_encoder")
    first_layer = {name: t for name, t in encoder.items() if "layers." not in name or "layers.0." in name}
    encoder = quantize(first_layer, r"q_proj|blocks\.0\.attn\.qkv", FORMS["int8_convrot"])[0], encoder_config
    vae = quantize(comfy_video_vae(*own("vae")), "w2", FORMS["int8_convrot"])[0], own("vae")[1]
    return {
        "transformer": (quantize(to_native(transformer, False), "fc2", FORMS["int8_convrot"])[0], config),
        "adapter": (dialects(random_pairs(transformer))["peft"][0], {"lora_alpha": 4}),
        "text": encoder,
        "vision": encoder,
        "picture_encoder": own("vae"),
        "video_decoder": vae,
        "audio_encoder": (comfy_audio_vae(*own("audio_vae")), own("audio_vae")[1]),
        "audio_decoder": (comfy_audio_vae(*own("audio_vae")), own("audio_vae")[1]),
    }


def open_kind(kind, folder, tensors, config, metadata):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    save_adapter(folder / "adapter_model.safetensors", tensors, **metadata)
    (folder / ("adapter_config.json" if kind == "adapter" else "config.json")).write_text(json.dumps(config))
    if kind == "adapter":
        base = TransformerConfig(hidden=64, heads=2, head_dim=128, ffn=128, blocks=2, refiner_blocks=1)
        return open_adapter(AdapterLayer(str(folder)), base, offline=False)
    return open_transformer(Local(folder), "auto") if kind == "transformer" else open_part(kind, *[Local(folder)] * 2)


KINDS = ["transformer", "adapter", *PARTS]
COMPANIONS = ["weight_zero_point", "qzeros", "g_idx", "SCB", "weight.absmax", "smooth.weight", "scales", "weight_v2"]


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_unknown_is_ever_ignored(kinds, tmp_path, kind):
    chance = random.Random(kind)
    for attempt in range(18):
        (tensors, config), metadata = map(dict, kinds[kind]), {}
        word = "".join(chance.choices("bcdfghjklmnpq", k=7))
        used = [name for name in tensors if name.endswith(".weight") and (kind not in PARTS or belongs_to(kind, name))]
        module = chance.choice(used).removesuffix(".weight")
        marked = [name for name in used if name.replace(".weight", ".comfy_quant") in tensors]
        named = f"quant_{word}"
        match attempt % 6:
            case 0 | 1:
                named = f"{module}.{chance.choice([*COMPANIONS, word, word])}"
                tensors[named] = torch.ones(chance.choice([(), (4,), (4, 4)]), dtype=chance.choice([torch.int8, None]))
                named = named.rpartition(".")[2]
            case 2:
                config[named] = chance.choice([True, 4, word])
            case 3:
                config["quantization_config"] = chance.choice(
                    [{"quant_method": named}, {"quant_method": "fp8", named: 1}]
                )
                named = "quantization_config"
            case 4:
                metadata[named] = chance.choice(["true", "4", word])
            case 5 if marked:
                tensors[marked[0].replace(".weight", ".comfy_quant")] = marker(format="int8_tensorwise", **{named: 0})
                if chance.random() < 0.5:
                    tensors, metadata = markers_in_header(tensors)
            case 5:
                metadata["_quantization_metadata"] = json.dumps({"layers": {module: {"format": named}}})
                named = "_quantization_metadata" if kind == "adapter" else named
        with pytest.raises(RequestError, match=named) as caught:
            open_kind(kind, tmp_path / "files", tensors, config, metadata)
        assert "\n" not in str(caught.value)


@pytest.mark.parametrize("kind", KINDS)
def test_what_real_files_say_of_themselves_is_harmless(kinds, tmp_path, kind):
    tensors, config = kinds[kind]
    metadata = {
        "format": "pt",
        "modelspec.title": "A quantized rotation",
        "ss_minimax_h3_convrot_int8": "True",
        "software": '{"name": "ai-toolkit"}',
        "workflow": "{}",
        "quantized_by": "a converter",
        "qkv_conversion": "three pairs joined along the diagonal",
    }
    if any(name.endswith("comfy_quant") for name in tensors):
        metadata |= {"quantization_format": "int8_convrot", "convrot_format": "comfy_quant_v1"}
    labels = {"_name_or_path": "somewhere", "torch_dtype": "bfloat16", "quantization_config": None, "new_option": False}
    assert open_kind(kind, tmp_path / "files", tensors, config | labels, metadata)


@pytest.mark.parametrize(
    ("kind", "setting"),
    [
        ("transformer", {"deltatime_type": "r"}),
        ("transformer", {"enable_time_sign_embed": True}),
        ("transformer", {"patch_size": [1, 4, 1]}),
        ("adapter", {"fan_in_fan_out": True}),
        ("adapter", {"init_lora_weights": "pissa"}),
        ("adapter", {"flowmap_deltatime_type": "r"}),
        ("text", {"text_config": {"hidden_act": "gelu"}}),
        ("video_decoder", {"clip_length": 33}),
        ("video_decoder", {"decoder_num_layers": 1}),
        ("audio_decoder", {"scaling_factor": 0.5}),
    ],
)
def test_a_setting_that_is_not_followed_is_named(kinds, tmp_path, kind, setting):
    with pytest.raises(RequestError, match="hidden_act" if kind == "text" else next(iter(setting))):
        open_kind(kind, tmp_path / "files", kinds[kind][0], kinds[kind][1] | setting, {})
