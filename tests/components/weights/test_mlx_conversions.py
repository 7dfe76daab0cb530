"""Checkpoints as FastVideo's MLX converter writes them."""

import json
import shutil

import mlx.core as mx
import pytest
import torch

from tests.support import oracle
from tests.support.checkpoints import transformer_tensors
from tests.support.dialects import LINEARS, plain_lora, random_pairs
from tests.support.hub import point_client_at, serve
from tests.support.recipes import FASTH3_V2
from tests.support.runs import distance, identical, latents_of, picture

pytestmark = pytest.mark.usefixtures("known_prompts")
V2_TIMESTEPS = sorted({1.0, *(t for forward in FASTH3_V2.timesteps() for t in forward[:2])})
INT6 = {"hardware": "mlx_cpu", "quantization": "int6", "width": 64, "height": 32}


def convert(model, folder, timesteps=V2_TIMESTEPS):
    transformer, arrays = oracle.load_pipeline(model).transformer, {}
    for name, tensor in transformer_tensors(model).items():
        key = name.replace("transformer_blocks", "blocks").replace("token_refiner.refiner_blocks", "refiner")
        if name.removesuffix(".weight").endswith((*LINEARS, "to_gate_compress")):
            arrays[key], arrays[f"{key}.scales"], arrays[f"{key}.biases"] = mx.quantize(mx.array(tensor.numpy()), 64, 6)
        elif "adaln_proj" not in name:
            arrays[key] = mx.array(tensor.numpy())
    with torch.no_grad():
        embedding = transformer.time_embedder(transformer.time_proj(torch.tensor(timesteps)))
        final = transformer.norm_out.linear(torch.nn.functional.silu(embedding)).chunk(2, -1)
        tables = dict(zip(("norm_out_shift", "norm_out_scale"), final, strict=True))
        for index, block in enumerate(transformer.transformer_blocks):
            tables |= {f"block.{index}.table.{n}": table for n, table in enumerate(block.adaln_proj(embedding))}
    arrays |= {f"__adaln_cache.{name}": mx.array(table.contiguous().numpy()) for name, table in tables.items()}
    folder.mkdir()
    mx.save_safetensors(str(folder / "mlx_h3_dit.safetensors"), arrays)
    # Converters differ in the last bit of a timestep.
    cache = {"timesteps": [t + 3e-8 * (t > 0) for t in timesteps], "num_blocks": 2, "tables_per_block": 6}
    config = json.loads((model / "transformer/config.json").read_text())
    (folder / "mlx_h3_dit.json").write_text(json.dumps({"format_version": 1, "config": config, "adaln_cache": cache}))
    return folder


@pytest.fixture(scope="module")
def conversion(student_model, tmp_path_factory):
    return convert(student_model, tmp_path_factory.mktemp("portos") / "int6")


def test_it_equals_our_own_conversion_and_is_left_untouched(run_student, conversion, tmp_path):
    before = {file.name: file.read_bytes() for file in conversion.iterdir()}
    for keyframe in ({}, {"first_frame": picture(tmp_path / "first.png")}):
        result = run_student(model__transformer=conversion, **INT6, **keyframe)
        assert distance(latents_of(result), run_student.latents(**INT6, **keyframe)) < 1e-5
    assert result.record["keyframe_modulation"]["method"] == "exact"
    assert {file.name: file.read_bytes() for file in conversion.iterdir()} == before


def test_without_the_source_the_keyframe_row_is_fitted_and_reported(run_student, student_model, conversion, tmp_path):
    settings = {
        "model.transformer": conversion / "mlx_h3_dit.safetensors",
        "first_frame": picture(tmp_path / "f.png"),
        **INT6,
    }
    bare = shutil.copytree(student_model, tmp_path / "bare", ignore=shutil.ignore_patterns("transformer"))
    fitted = run_student(model__path=bare, **settings)
    assert fitted.record["keyframe_modulation"]["method"] == "approximate"
    assert 0 < fitted.record["keyframe_modulation"]["error"] < 2e-3  # the rounding of a BF16 table
    assert any("fitted from the baked ones" in warning for warning in fitted.record["warnings"])
    exact = run_student.latents(**settings)
    assert distance(latents_of(fitted), exact) < 1e-4
    assert identical(run_student.latents(model__path=bare, **settings), exact)  # the exact row is now cached


def test_another_baked_ladder_is_refused(run_student, student_model, tmp_path):
    uniform = convert(student_model, tmp_path / "early", [0, 0.0140845, 0.0322581, 0.0454546, 1])
    assert "uniform grid" in run_student.refusal(model__transformer=uniform, **INT6)


def test_it_can_be_unpacked_for_torch(run_student, conversion):
    result = run_student(model__transformer=conversion, width=64, height=32)
    assert any("already int6" in warning for warning in result.record["warnings"])
    assert distance(latents_of(result), run_student.latents(model__transformer=conversion, **INT6)) < 1e-4


def test_an_adapter_becomes_a_branch(run_student, base_model, conversion, tmp_path):
    weights, file = transformer_tensors(base_model), tmp_path / "style.safetensors"
    settings = {"adapter": "lora", "adapter.path": plain_lora(file, random_pairs(weights)), **INT6}
    result = run_student(model__transformer=conversion, **settings)
    assert result.record["adapters"][0]["mode"] == "branch"
    assert distance(latents_of(result), run_student.latents(adapter__mode="branch", **settings)) < 1e-5
    assert "run-time branch" in run_student.refusal(model__transformer=conversion, adapter__mode="merge", **settings)
    plain_lora(file, random_pairs(weights, ("adaln_proj.linear",)))
    assert "baked" in run_student.refusal(model__transformer=conversion, **settings)


@pytest.fixture
def unpacked_from_the_hub(run_student, conversion, tmp_path, monkeypatch):
    """Yields the settings of a conversion that was downloaded, and then converted again for torch."""
    settings = {"model.transformer": "hf://acme/int6", "width": 64, "height": 32}
    with serve({"acme/int6": conversion}) as hub:
        point_client_at(hub, tmp_path / "hub", monkeypatch)
        run_student(pipeline="convert", **settings)
        yield settings


def test_removing_sources_spares_the_file_with_the_baked_tables(run_student, unpacked_from_the_hub, tmp_path):
    run_student(pipeline="cache", pipeline__remove="sources")
    assert run_student(**unpacked_from_the_hub).record["weight_cache"]["hit"]
    assert list(tmp_path.glob("hub/**/mlx_h3_dit.safetensors"))


def test_a_deleted_conversion_can_be_downloaded_again(run_student, unpacked_from_the_hub, conversion, tmp_path):
    [file] = tmp_path.glob("hub/**/mlx_h3_dit.safetensors")
    file.resolve().unlink()
    result = run_student(model__download_again=True, **unpacked_from_the_hub)
    assert result.record["weight_cache"]["hit"]
    assert distance(latents_of(result), run_student.latents(model__transformer=conversion, **INT6)) < 1e-4
