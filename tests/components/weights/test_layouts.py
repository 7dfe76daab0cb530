"""One model, written in each published checkpoint layout."""

import hashlib
import json
import shutil

import pytest
import torch
from comfy_kitchen.backends.eager import quantization as comfy
from safetensors.torch import save_file

from components.cache.store import Cache
from components.weights.sources import transformer_source
from components.weights.sources.address import locate
from components.weights.sources.time_embedder import TimeEmbedder
from tests.support import oracle
from tests.support.checkpoints import replace_transformer, transformer_tensors
from tests.support.dialects import merged, plain_lora, random_pairs, to_native
from tests.support.hub import point_client_at, serve
from tests.support.runs import BACKENDS, SMALL, Runner, distance, distance_from_clip, picture

pytestmark = pytest.mark.usefixtures("known_prompts")
MATRICES = ("qkv_proj.weight", "out_proj.weight", "fc1.weight", "fc2.weight", "to_gate_compress.weight")


def native(model, interleaved=False):
    return to_native(transformer_tensors(model), interleaved) | {"rope.inv_freq": 10000 ** (-torch.arange(16) / 16)}


def single_file(path, tensors, **metadata):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, metadata or None)
    return path


def marker(**content):
    return torch.tensor(list(json.dumps(content).encode()), dtype=torch.uint8)


def prune(model, width):
    """The construction of ComfyUI's pruned files, on diffusers' own time embedding."""
    transformer, tensors = oracle.load_pipeline(model).transformer, native(model)
    with torch.no_grad():
        curve = torch.nn.functional.silu(transformer.time_embedder(transformer.time_proj(torch.linspace(0, 1, 1025))))
    mean = curve.mean(0)
    basis = torch.linalg.svd(curve - mean, full_matrices=False).Vh[:width]
    for name in [name for name in tensors if name.endswith("adaln_proj.linear.weight")]:
        tensors[name.replace("weight", "bias")] += tensors[name] @ mean
        tensors[name] = tensors[name] @ basis.T
    return {k: v for k, v in tensors.items() if "time_embedder" not in k} | {"adaln_t_table": (curve - mean) @ basis.T}


def test_unquantized_layouts(run, base_model, tmp_path):
    request = SMALL | {"first_frame": picture(tmp_path / "first.png")}
    expected = oracle.generate(oracle.load_pipeline(base_model), request)

    original = tmp_path / "release/FL2VA/transformer"
    shutil.copytree(base_model, tmp_path / "release", ignore=shutil.ignore_patterns("transformer"))
    original.mkdir(parents=True)
    interleaved = native(base_model, interleaved=True)
    weight_map = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(interleaved)}
    for file in set(weight_map.values()):
        single_file(original / file, {name: tensor for name, tensor in interleaved.items() if weight_map[name] == file})
    (original / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (original / "config.json").write_text(json.dumps({"_class_name": "MiniMaxH3DiTModel"}))
    comfy_config = json.dumps({"transformer": {"image_model": "minimax_h3"}})
    by_hand = single_file(tmp_path / "by_hand.safetensors", interleaved)

    for layout in (
        {"model.transformer": original},
        {"model.path": tmp_path / "release"},
        {"model.path": tmp_path / "release/FL2VA"},
        {"model.transformer": single_file(tmp_path / "comfy.safetensors", native(base_model), config=comfy_config)},
        {
            "model.transformer": single_file(tmp_path / "pruned.safetensors", prune(base_model, 8)),
            "hardware": "mlx_cpu",
        },
        {"model.transformer": by_hand, "model.qkv_order": "interleaved"},
    ):
        assert distance_from_clip(run.latents(**request, **layout), expected) < 1e-4, layout
    assert "model.qkv_order=interleaved" in run.refusal(model__transformer=by_hand)


def test_fastvideos_low_rank_adaln(run, base_model, tmp_path):
    tensors = transformer_tensors(base_model)
    basis = torch.linalg.qr(torch.randn(40, 40, generator=torch.Generator().manual_seed(0))).Q
    tensors |= {
        k: v @ basis.T for k, v in tensors.items() if k.endswith(("adaln_proj.linear.weight", "norm_out.linear.weight"))
    }
    file = single_file(tmp_path / "trim.safetensors", tensors | {"adaln_basis.weight": basis})
    assert distance(run.latents(model__transformer=file), run.latents()) < 1e-4


@pytest.mark.parametrize("stored_as", ["int8_convrot", "fp8_scaled"])
def test_comfyui_quantized_files_are_their_dequantized_weights(run_student, student_model, tmp_path, stored_as):
    plain = prune(student_model, 8)
    quantized = dict(plain)
    for name in [name for name in plain if name.endswith(MATRICES)]:
        module, group = name.removesuffix(".weight"), 256 if plain[name].shape[1] == 256 else 64
        if stored_as == "int8_convrot":
            codes, scale = comfy.quantize_int8_convrot_weight(plain[name], group)
            plain[name] = comfy.dequantize_int8_convrot_weight(codes, scale, group).float()
            quantized[f"{module}.comfy_quant"] = marker(format="int8_tensorwise", convrot=True, convrot_groupsize=group)
        else:
            scale = plain[name].abs().max() / 448
            codes = (plain[name] / scale).to(torch.float8_e4m3fn)
            plain[name] = codes.float() * scale
            quantized |= {
                f"{module}.comfy_quant": marker(format="float8_e4m3fn"),
                f"{module}.input_scale": torch.tensor(1.0),
            }
        quantized |= {name: codes, f"{module}.weight_scale": scale}
    file, reference = (single_file(tmp_path / f"{n}.safetensors", t) for n, t in (("q", quantized), ("p", plain)))
    expected = run_student.latents(model__transformer=reference)
    assert distance(run_student.latents(model__transformer=file), expected) < 1e-5
    assert (
        distance(run_student.latents(model__transformer=file, hardware="mlx_cpu", quantization="int8"), expected) < 0.05
    )

    quantized["blocks.0.mlp.fc2.comfy_quant"] = marker(format="nvfp4")
    assert "nvfp4" in run_student.refusal(model__transformer=single_file(tmp_path / "q.safetensors", quantized))


def test_adapters_on_a_pruned_base(run, base_model, tmp_path):
    weights, pruned = (
        transformer_tensors(base_model),
        single_file(tmp_path / "pruned.safetensors", prune(base_model, 8)),
    )
    settings = {"adapter": "lora", "adapter.path": plain_lora(tmp_path / "a.safetensors", random_pairs(weights))}
    assert distance(run.latents(model__transformer=pruned, **settings), run.latents(**settings)) < 1e-4
    plain_lora(tmp_path / "a.safetensors", random_pairs(weights, ("time_embedder.linear_1",)))
    assert "pruned to width 8" in run.refusal(model__transformer=pruned, **settings)


def test_full_width_adaln_updates_on_a_pruned_base_match_merged_weights(run, base_model, tmp_path):
    weights, tensors = transformer_tensors(base_model), prune(base_model, 8)
    pairs = random_pairs(weights, ("adaln_proj.linear", "norm_out.linear", "ff.net.2"), size=0.5)
    settings = {
        "model.transformer": single_file(tmp_path / "pruned.safetensors", tensors),
        "adapter": "lora",
        "adapter.path": plain_lora(tmp_path / "a.safetensors", pairs),
        "adapter.strength": 0.5,
    }
    expected = oracle.generate(oracle.load_pipeline(base_model, merged(weights, pairs, 0.5)), SMALL)
    for hardware in BACKENDS:
        assert distance_from_clip(run.latents(hardware=hardware, **settings), expected) < 1e-4
    single_file(tmp_path / "pruned.safetensors", tensors | {"adaln_t_table": 1.05 * tensors["adaln_t_table"]})
    assert "was not made from" in run.refusal(**settings)


@pytest.mark.parametrize("ranges", [True, False])
def test_only_the_time_embedder_is_fetched_and_only_once(base_model, tmp_path, monkeypatch, ranges):
    cache = Cache(tmp_path / "cache")

    def embedder():
        return TimeEmbedder(locate("hf://acme/h3/transformer", "model.path"), cache, is_released=False)

    expected = transformer_tensors(base_model)["time_embedder.linear_2.weight"]
    with serve({"acme/h3": base_model}) as hub:
        point_client_at(hub, tmp_path / "hub", monkeypatch)
        hub.ranges = ranges
        assert torch.equal(embedder().weights["time_out.weight"], expected)
        assert not list(tmp_path.glob("hub/**/*.safetensors"))
        hub.unavailable = ".*"
        assert (embedder().width, torch.equal(embedder().weights["time_out.weight"], expected)) == (40, True)
    assert "the time embedder of acme/h3/transformer" in [entry.description() for entry in cache.entries()]


def test_ref2va_is_told_by_its_folder_or_its_table(run, base_model, tmp_path, monkeypatch):
    def warns(transformer):
        return "is a Ref2VA transformer" in " ".join(
            run(model__transformer=transformer, dry_run=True).record["warnings"]
        )

    assert warns(shutil.copytree(base_model / "transformer", tmp_path / "transformer_ref"))
    tensors = prune(base_model, 8)
    digest = hashlib.sha256(tensors["adaln_t_table"].contiguous().numpy().tobytes()).hexdigest()
    assert not warns(single_file(tmp_path / "other.safetensors", tensors))
    monkeypatch.setattr(transformer_source, "REF2VA_CURVE_SHA256", digest)
    assert warns(single_file(tmp_path / "renamed.safetensors", tensors))


def test_damaged_and_foreign_checkpoints(student_model, base_model, tmp_path):
    run = Runner(tmp_path, shutil.copytree(base_model, tmp_path / "model"))
    shard = sorted(run.model.glob("transformer/*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-1])
    assert f"{shard} is truncated" in run.refusal()
    shard.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in run.refusal()
    shard.unlink()
    assert f"{shard} is missing" in run.refusal("resource")
    replace_transformer(run.model, transformer_tensors(base_model) | {"proj_out.weight": torch.zeros(32, 96, 64)})
    assert "PDD" in run.refusal()
    replace_transformer(run.model, transformer_tensors(student_model))
    assert "no sidecar gives its schedule" in run.refusal()
    assert "has no gates" in run.refusal(model__path=student_model, model__transformer=base_model / "transformer")


def test_ref2va_is_still_told_by_its_table_once_the_download_is_removed(run, base_model, tmp_path, monkeypatch):
    tensors = prune(base_model, 8)
    digest = hashlib.sha256(tensors["adaln_t_table"].contiguous().numpy().tobytes()).hexdigest()
    monkeypatch.setattr(transformer_source, "REF2VA_CURVE_SHA256", digest)
    (tmp_path / "published").mkdir()
    single_file(tmp_path / "published/renamed.safetensors", tensors)
    settings = {"model.transformer": "hf://acme/pruned/renamed.safetensors", "quantization": "fp8"}
    with serve({"acme/pruned": tmp_path / "published"}) as hub:
        point_client_at(hub, tmp_path / "hub", monkeypatch)
        run(pipeline="convert", **settings)
        run(pipeline="cache", pipeline__remove="sources")
        assert not list(tmp_path.glob("hub/**/renamed.safetensors"))
        for _ in range(2):  # Each run describes the source anew.
            assert "is a Ref2VA transformer" in " ".join(run(**settings).record["warnings"])
