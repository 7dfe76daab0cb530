"""An update as small as the released Turbo LoRA's, on a BF16 base."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support.checkpoints import build_checkpoint, replace_transformer, transformer_tensors
from tests.support.dialects import plain_lora, random_pairs
from tests.support.runs import Runner, distance

MODULE = "transformer_blocks.0.ff.net.2"
TINY = {"width": 32, "height": 32, "scheduler.steps": 1}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Wide enough for a kept share to be measured. Whole-number factors make B @ A exact in any order of summation."""
    folder = build_checkpoint(tmp_path_factory.mktemp("wide") / "model", hidden_size=512, ffn_dim=2048, num_layers=1)
    weights = {name: tensor.bfloat16() for name, tensor in transformer_tensors(folder).items()}
    weight = weights[f"{MODULE}.weight"] = (0.02 * torch.randn(512, 2048)).bfloat16()
    replace_transformer(folder, weights)
    a, b = (torch.randint(-8, 9, shape).float() for shape in ((16, 2048), (512, 16)))
    b *= 2.0 ** (1.4e-4 * weight.float().norm() / (b @ a).norm()).log2().round()
    assert 1e-4 < (b @ a).norm() / weight.float().norm() < 2e-4
    return (
        folder,
        weight.float(),
        b @ a,
        {"adapter": "lora", "adapter.path": plain_lora(folder / "a.safetensors", {MODULE: (a, b)})},
    )


def fp8(weight):
    scales = weight.abs().amax(1, keepdim=True) / 448
    return (weight / scales).clamp(-448, 448).to(torch.float8_e4m3fn).float(), scales


def test_fp8_codes_and_scales_are_those_of_the_float32_sum(wide, tmp_path):
    folder, weight, update, adapter = wide
    record = Runner(tmp_path, folder)(quantization="fp8", **adapter, **TINY).record
    stored = load_file(tmp_path / "cache/weights" / record["weight_cache"]["key"] / "blocks.0.safetensors")
    codes, scales = fp8(weight + update)
    assert torch.equal(stored["fc2.weight"].float(), codes)
    assert torch.equal(stored["fc2.scales"], scales)
    assert {
        name for name, part in stored.items() if part.ndim == 2 and part.shape[1] > 1 and part.element_size() > 1
    } == set()

    def kept(quantized):
        return float(((torch.mul(*quantized) - torch.mul(*fp8(weight))) * update).sum() / update.square().sum())

    assert kept((codes, scales)) >= 0.9
    assert record["adapters"][0]["kept"] == pytest.approx(kept((codes, scales)), rel=1e-3)
    assert record["adapters"][0]["mode"] == "merge"
    # The two wrong orders give other codes, and lose the update.
    assert kept(fp8((weight + update).bfloat16().float())) < 0.3
    assert kept(fp8(torch.mul(*fp8(weight)) + update)) < 0.3


def test_bfloat16_branches_by_itself_and_warns_if_made_to_merge(wide, tmp_path):
    folder, _, _, adapter = wide
    run, settings = Runner(tmp_path, folder), {"hardware.dtype": "bfloat16", **adapter, **TINY}
    (auto,) = run(**settings).record["adapters"]
    assert (auto["mode"], auto["branched_matrices"]) == ("branch", 1)
    assert auto["kept_if_merged"] < 0.2
    forced = run(adapter__mode="merge", **settings).record
    assert forced["adapters"][0]["kept"] == auto["kept_if_merged"]
    assert any("Rounding keeps only" in warning for warning in forced["warnings"])


@pytest.mark.parametrize(("hardware", "quantization"), [("cpu", "fp8"), ("mlx_cpu", "int8")])
def test_a_branch_beside_quantized_weights_is_close_to_a_merge(run, base_model, tmp_path, hardware, quantization):
    file = plain_lora(tmp_path / "a.safetensors", random_pairs(transformer_tensors(base_model), size=1))
    settings = {"hardware": hardware, "quantization": quantization, **TINY}
    merge, branch = (
        run.latents(adapter="lora", adapter__path=file, adapter__mode=m, **settings) for m in ("merge", "branch")
    )
    assert 0 < distance(branch, merge) < 0.3 * distance(run.latents(**settings), merge)
