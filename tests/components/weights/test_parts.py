"""The text encoder and the VAEs from other files than the release's."""

import json
import shutil
from copy import deepcopy

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKLMiniMaxH3, AutoencoderKLMiniMaxH3Audio
from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration

import h3run
from components.backends.hardware import Hardware, Holding
from components.backends.mlx.backend import MlxBackend
from components.backends.torch.backend import TorchBackend
from components.weights.formats.parsing import read_header
from components.weights.formats.parts import PARTS, belongs_to
from components.weights.formats.tensor_io import read_weights
from components.weights.sources.address import locate
from components.weights.sources.catalog import released_file, released_parts
from components.weights.sources.location import Local
from components.weights.sources.part_source import open_part
from components.weights.sources.transformer_source import open_transformer
from tests.support import released
from tests.support.dialects import save_adapter
from tests.support.runs import BACKENDS, distance, picture
from tests.support.stored_forms import (
    BLOCK_CONFIG,
    FORMS,
    comfy_audio_vae,
    comfy_encoder,
    comfy_video_vae,
    int8_rows,
    marker,
    quantize,
    tensors_in,
    with_companions,
)

TINY = {"width": 64, "height": 64, "model.steps": 1, "prompt": "A cat"}
PROJECTIONS = r"language_model\.layers.*_proj"


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def bf16(weight):
    return {"weight": weight.bfloat16()}, weight.bfloat16().float()


def marked_rows(weight):
    return with_companions(int8_rows(weight), comfy_quant=marker(format="int8_tensorwise"))


def layers_in_turn(base_model, forms):
    """An encoder whose layers take the forms in turn, so that one render shows them all, and its twin."""
    stored, twin = {}, {}
    for name, tensor in tensors_in(base_model / "text_encoder").items():
        turn = int(name.split(".")[3]) % len(forms) if ".layers." in name else 0
        new = quantize({name: tensor}, PROJECTIONS, forms[turn])
        stored.update(new[0])
        twin.update(new[1])
    return stored, twin


def assert_twins_latents(run, tmp_path, settings, twin):
    twin_file = save_adapter(tmp_path / "twin.safetensors", twin)
    for request in (TINY, TINY | {"first_frame": picture(tmp_path / "first.png", 64, 64)}):
        expected = run.latents(model__text_encoder=twin_file, **request)
        for hardware in BACKENDS:
            assert distance(run.latents(hardware=hardware, **settings, **request), expected) < 1e-4


def test_comfyuis_encoders_give_their_twins_latents(run, base_model, comfy_vaes, tmp_path):
    stored, twin = layers_in_turn(base_model, [bf16, FORMS["int8_convrot"], FORMS["nvfp4"], FORMS["nvfp4_awq"]])
    stored = quantize(stored, "embed_tokens", marked_rows)[0]
    settings = {
        "model.text_encoder": save_adapter(tmp_path / "te.safetensors", comfy_encoder(stored)),
        "model.vae": comfy_vaes["int8"].path,
        "model.audio_vae": comfy_vaes["audio_vae"].path,
    }
    assert_twins_latents(run, tmp_path, settings, quantize(twin, "embed_tokens", marked_rows)[1])
    assert "no part of H3's audio vae" in run.refusal(model__audio_vae=settings["model.vae"], dry_run=True)


def test_a_quantized_encoder_in_the_models_folder_gives_its_twins_latents(run, base_model, tmp_path):
    stored, twin = layers_in_turn(base_model, [FORMS["fp8_blocks"], FORMS["fp8_scalar"], FORMS["int8_rows"]])
    model = shutil.copytree(base_model, tmp_path / "model", ignore=shutil.ignore_patterns("model-*", "model.*"))
    own, other = Local(base_model / "text_encoder"), Local(model / "text_encoder")
    save_adapter(other.path / "model.safetensors", stored)
    (other.path / "config.json").write_text(json.dumps(config_of(own.path) | {"quantization_config": BLOCK_CONFIG}))
    assert_twins_latents(run, tmp_path, {"model.path": model}, twin)

    for location in (other, other / "model.safetensors"):
        assert open_part("text", location, own).reading == "decoded"
    assert open_part("text", own, own).reading is open_part("vision", other, own).reading is None


def test_an_encoder_without_its_tower_serves_text_alone(run, base_model, tmp_path):
    tensors = {name: t for name, t in tensors_in(base_model / "text_encoder").items() if "visual" not in name}
    settings = {"model.text_encoder": save_adapter(tmp_path / "te.safetensors", tensors), "dry_run": True}
    run(**settings)
    assert "has no vision" in run.refusal(first_frame=picture(tmp_path / "first.png"), **settings)


@pytest.fixture(scope="module")
def comfy_vaes(base_model, tmp_path_factory):
    folder, video, audio = tmp_path_factory.mktemp("vaes"), base_model / "vae", base_model / "audio_vae"
    native = comfy_video_vae(tensors_in(video), config_of(video))
    stored, twin = quantize(native, "to_qkv|to_out|w1|w2", FORMS["int8_convrot"])
    files = {
        "vae": native,
        "int8": stored,
        "twin": twin,
        "audio_vae": comfy_audio_vae(tensors_in(audio), config_of(audio)),
    }
    return {name: Local(save_adapter(folder / f"{name}.safetensors", tensors)) for name, tensors in files.items()}


@pytest.mark.parametrize("kind", [TorchBackend, MlxBackend])
def test_comfyuis_vaes_encode_and_decode_like_the_releases(base_model, comfy_vaes, kind):
    backend = kind(Hardware("torch" if kind is TorchBackend else "mlx", "cpu", "float32", "plain"))
    noise = np.random.default_rng(0).standard_normal
    video, sound, pixels = (noise(shape, np.float32) for shape in ((24, 7, 2, 2), (2, 32, 5), (1, 3, 32, 32)))
    uses = {
        "video_decoder": lambda part: np.concatenate(
            list(backend.video_decoder(part, Holding("staged")).decode(video, lambda *_: None))
        ).astype(int),
        "audio_decoder": lambda part: backend.audio_decoder(part)(sound),
        "picture_encoder": lambda part: backend.picture_encoder(part)(pixels),
    }

    def result(name, location=None):
        own = Local(base_model / PARTS[name][0])
        return uses[name](open_part(name, location or own, own).open())

    for name in uses:
        np.testing.assert_allclose(result(name, comfy_vaes[PARTS[name][0]]), result(name), atol=1e-5)
    np.testing.assert_allclose(*(result("video_decoder", comfy_vaes[name]) for name in ("int8", "twin")), atol=1)


def test_a_vaes_own_statistics_and_order_go_before_the_models(base_model, tmp_path):
    own, config, tensors = Local(base_model / "vae"), config_of(base_model / "vae"), tensors_in(base_model / "vae")
    native = comfy_video_vae(tensors, config | {"latents_std": [2.0] * 24})
    part = open_part("video_decoder", Local(save_adapter(tmp_path / "vae.safetensors", native)), own).open()
    assert (part.config["latents_mean"], part.config["latents_std"]) == (config["latents_mean"], [2.0] * 24)

    name = "decoder.transformer_blocks.0.ff.net.0.proj.weight"
    save_adapter(tmp_path / "vae.safetensors", tensors | {name: torch.cat(tensors[name].chunk(2)[::-1])})
    (tmp_path / "config.json").write_text(json.dumps(config | {"decoder_swiglu_gate_first": True}))
    for location in (tmp_path, tmp_path / "vae.safetensors"):
        part = open_part("video_decoder", Local(location), own).open()
        assert torch.equal(read_weights(part, [name])[name], tensors[name])


@pytest.fixture(scope="module")
def released_shapes():
    """From the libraries' modules, built from the released configs."""
    builders = {
        "text_encoder": lambda config: Qwen3VLForConditionalGeneration(Qwen3VLConfig.from_dict(config)),
        "vae": AutoencoderKLMiniMaxH3.from_config,
        "audio_vae": AutoencoderKLMiniMaxH3Audio.from_config,
    }
    with torch.device("meta"):
        states = {
            name: build(deepcopy(released.PARTS[name]["config"])).state_dict() for name, build in builders.items()
        }
    return {name: {key: tuple(tensor.shape) for key, tensor in state.items()} for name, state in states.items()}


@pytest.mark.parametrize("name", released.COMFY_PARTS)
def test_comfyuis_released_files_resolve(released_shapes, tmp_path, name):
    facts = released.COMFY_PARTS[name]
    component = facts["holds"]
    file = released.write_sparse(
        tmp_path / "comfy/file.safetensors", released.expand(facts["tensors"]), facts["metadata"]
    )
    (tmp_path / "config.json").write_text(json.dumps(released.PARTS[component]["config"]))
    size = released_file(locate(f"hf://Comfy-Org/MiniMax-H3/{name}", "test"), component).size
    assert 0 < size - sum(stored.nbytes for stored in read_header(file).tensors.values()) < 250_000  # its header
    for part in (part for part in PARTS if PARTS[part][0] == component):
        source = open_part(part, Local(file), Local(tmp_path))
        expected = {key: shape for key, shape in released_shapes[component].items() if belongs_to(part, key)}
        assert {key: tensor.shape for key, tensor in source.open().tensors.items()} == expected
        assert source.weights == released_parts()[part]["weights"]
    if "nvfp4" in name or "vae_int8" in name:
        record = h3run.render(settings={"hardware": "h100", f"model.{component}": file, "dry_run": True}).record
        assert not any(f"/{component}/" in download for download in record["downloads"])


def test_the_compact_preset_is_planned_with_no_network(tmp_path):
    settings = {"hardware": "apple_silicon", "model": "fasth3_v2_compact", "dry_run": True}
    record = h3run.render(settings=settings | {"first_frame": picture(tmp_path / "first.png")}).record
    assert len(record["downloads"]) == 4
    assert 41e9 < sum(record["downloads"].values()) < 42e9
    assert (record["steps"], record["resolved"]["attention"], record["warnings"]) == (8, "trained", [])


@pytest.mark.parametrize("name", [name for name in released.FILES if "fl2va" in name or "fasth3_8step" in name])
def test_the_catalog_knows_comfyuis_transformers(tmp_path, name):
    repository = "FastVideo/FastVideo-FastH3-Comfy" if "fasth3" in name else "Comfy-Org/MiniMax-H3"
    facts = released_file(locate(f"hf://{repository}/diffusion_models/{name}.safetensors", "test"), "transformer")
    source = open_transformer(Local(released.released_file(name, tmp_path)), "auto")
    assert source.config == type(source.config)(**facts.config or {})
    assert facts.size == pytest.approx(sum(source.files.values()), rel=1e-6)
