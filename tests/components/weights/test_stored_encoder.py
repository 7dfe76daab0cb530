"""`quantization.text_encoder`, and removing the downloads that the cache replaces."""

import re
import shutil

import mlx.core as mx
import numpy as np
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

import h3run
from tests.support.hub import point_client_at, serve
from tests.support.runs import Runner, distance, identical, latents_of, picture

TINY = {"width": 32, "height": 32}


def through_fp8(weight):
    scales = weight.abs().amax(1, keepdim=True) / 448
    return (weight / scales).to(torch.float8_e4m3fn).float() * scales


def through_int4(weight):
    if weight.shape[1] % 64:
        return weight
    codes, *groups = mx.quantize(mx.array(weight.numpy()), 64, 4)
    rounded = (own.astype(mx.bfloat16).astype(mx.float32) for own in groups)
    return torch.from_numpy(np.array(mx.dequantize(codes, *rounded, 64, 4)))


@pytest.mark.parametrize(
    ("hardware", "stored", "rounded"), [("cpu", "fp8", through_fp8), ("mlx_cpu", "int4", through_int4)]
)
def test_it_gives_the_latents_of_its_dequantized_twin_even_after_damage(
    run, base_model, tmp_path, hardware, stored, rounded
):
    twin = shutil.copytree(base_model / "text_encoder", tmp_path / "twin")
    for file in twin.glob("*.safetensors"):
        tensors = load_file(file)
        matrices = [k for k, v in tensors.items() if re.search(r"language_model\.layers", k) and v.ndim == 2]
        save_file(tensors | {key: rounded(tensors[key].float()) for key in matrices}, file)
    request = {"hardware": hardware, "first_frame": picture(tmp_path / "p.png"), **TINY}
    quantized = run(quantization__text_encoder=stored, reference=True, **request)
    assert distance(latents_of(quantized), run.latents(model__text_encoder=twin, **request)) < 1e-5
    assert quantized.record["distances"]["video_latent"] > 1e-4

    (file,) = (tmp_path / "cache/encoders").glob("*/text.7.safetensors")
    file.write_bytes(file.read_bytes()[:-50] + bytes(50))
    mended = run(quantization__text_encoder=stored, prompt_cache=False, **request)
    assert identical(latents_of(mended), latents_of(quantized))
    assert any("made again" in warning for warning in mended.record["warnings"])


def test_a_format_that_cannot_work_is_refused(run):
    assert "can be fp8" in run.refusal(quantization__text_encoder="int4")
    assert "one of fp8, int8" in run.refusal(quantization__text_encoder="int5")
    assert "weight_cache=true" in run.refusal(quantization__text_encoder="fp8", weight_cache=False)


def test_removing_sources_frees_their_space_and_the_model_still_runs_offline(base_model, tmp_path, monkeypatch):
    def downloaded():
        return sum(
            file.stat().st_size for file in (tmp_path / "hub").rglob("*") if file.is_file() and not file.is_symlink()
        )

    from_hub, small = Runner(tmp_path, "acme/h3"), {"quantization": "fp8", "quantization__text_encoder": "fp8", **TINY}
    request = {"first_frame": picture(tmp_path / "p.png"), "prompt_cache": False, **small}
    with serve({"acme/h3": base_model}) as hub:
        point_client_at(hub, tmp_path / "hub", monkeypatch)
        from_hub(pipeline="convert", **small)
        expected, before = from_hub.latents(**request), downloaded()
        h3run.render(settings={"pipeline": "cache", "pipeline.remove": "sources"})
        replaced = [n for n in hub.sent if re.fullmatch(r"(transformer|text_encoder)/.*\.safetensors", n)]
        assert before - downloaded() > 0.99 * sum((base_model / name).stat().st_size for name in replaced) > 0
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert from_hub(dry_run=True, **request).record["downloads"] == {}
    assert identical(from_hub.latents(**request), expected)

    Runner(tmp_path, base_model)(pipeline="convert", **small)
    h3run.render(settings={"pipeline": "cache", "pipeline.remove": "sources"})
    assert list(base_model.glob("transformer/*.safetensors"))
