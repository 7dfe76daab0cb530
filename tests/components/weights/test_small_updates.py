"""An update as small as the released Turbo LoRA's, on a BF16 base."""

import mlx.core as mx
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from components.backends.mlx.affine import Affine
from components.backends.torch.fp8 import Fp8
from components.backends.torch.fp8_te import TransformerEngineFp8
from components.h3.config import TransformerConfig
from components.weights.adapters.adapter import open_adapter
from components.weights.adapters.settings import AdapterLayer
from components.weights.convert.conversion import Converter
from components.weights.formats.checkpoint import Checkpoint
from components.weights.formats.encodings import Piece, RowMap
from components.weights.formats.parsing import read_header
from tests.support.checkpoints import build_checkpoint, replace_transformer, transformer_tensors
from tests.support.dialects import plain_lora, random_pairs
from tests.support.runs import Runner, distance

pytestmark = pytest.mark.usefixtures("known_prompts")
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


def kept_share(with_update, without, update):
    return float(((with_update - without).double() * update).sum() / update.double().square().sum())


def test_a_cached_fp8_matrix_holds_the_update_at_its_strength(wide, tmp_path):
    folder, weight, update, adapter = wide
    record = Runner(tmp_path, folder)(pipeline="convert", quantization="fp8", **adapter).record
    stored = load_file(tmp_path / "cache/weights" / record["weight_cache"]["key"] / "blocks.0.safetensors")
    assert {
        name for name, part in stored.items() if part.ndim == 2 and part.shape[1] > 1 and part.element_size() > 1
    } == set()
    merged, base = stored["fc2.weight"].float() * stored["fc2.scales"], torch.mul(*fp8(weight))
    assert 0.9 < kept_share(merged, base, update) < 1.1
    assert record["adapters"][0]["kept"] == pytest.approx(kept_share(merged, base, update), rel=1e-3)
    assert record["adapters"][0]["mode"] == "merge"
    assert torch.dist(merged, weight + update) < 1.002 * torch.dist(base, weight)
    # The plain sum stores far too much of it, and the two wrong orders lose it.
    assert kept_share(torch.mul(*fp8(weight + update)), base, update) > 1.3
    assert kept_share(torch.mul(*fp8((weight + update).bfloat16().float())), base, update) < 0.3
    assert kept_share(torch.mul(*fp8(base + update)), base, update) < 0.3


def stored_values(parts, weight_format):
    if "fc2.biases" not in parts:
        return parts["fc2.weight"].float() * parts["fc2.scales"]
    arrays = (mx.array(parts[f"fc2.{name}"].numpy()) for name in ("weight", "scales", "biases"))
    return torch.from_numpy(np.array(mx.dequantize(*arrays, group_size=64, bits=weight_format.bits)))


@pytest.mark.parametrize("distribution", ["gaussian", "uniform"])
@pytest.mark.parametrize(
    "weight_format", [Fp8(), TransformerEngineFp8(), *(Affine(bits, dtype="float32") for bits in (8, 6, 4))], ids=repr
)
def test_every_quantization_keeps_the_update_or_branches(tmp_path, weight_format, distribution):
    """One matrix of 2M weights. The released ones are 20 to 70 times as large, and their shares scatter less."""
    torch.manual_seed(0)
    shape, name = (512, 4096), "blocks.0.fc2.weight"
    config = TransformerConfig(hidden=512, ffn=4096, heads=1, head_dim=64, blocks=1)
    weight = (0.02 * torch.randn(shape) if distribution == "gaussian" else 0.07 * (torch.rand(shape) - 0.5)).bfloat16()
    save_file({"weight": weight}, tmp_path / "base.safetensors")
    piece = Piece(read_header(tmp_path / "base.safetensors").tensors["weight"], RowMap(0, np.arange(shape[0])))
    checkpoint = Checkpoint(config, {name: [piece]})  # the block's other tensors are zeros

    def convert(*adapters):
        return Converter(config, checkpoint, adapters, weight_format, torch.float32, "cpu").unit("blocks.0")

    base, a, b = stored_values(convert(), weight_format), torch.randn(16, shape[1]), torch.randn(shape[0], 16)
    for size in (1e-4, 1e-3, 1e-2):
        b *= size * weight.float().norm() / (b @ a).norm()
        file = plain_lora(tmp_path / f"{size}.safetensors", {MODULE: (a, b)})
        parts = convert(open_adapter(AdapterLayer(str(file)), config, offline=False))
        branch = parts["fc2.up"] @ parts["fc2.down"] if "fc2.up" in parts else 0
        assert 0.9 <= kept_share(stored_values(parts, weight_format) + branch, base, b @ a) <= 1.1
        assert "fc2.up" not in parts or (size, weight_format) == (1e-4, Affine(4, dtype="float32"))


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
