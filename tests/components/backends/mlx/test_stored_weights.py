import mlx.core as mx
import numpy as np
import pytest
import torch

from components.backends.mlx import stored_weights
from components.backends.mlx.modules import read_array
from components.weights.formats import tensor_io
from components.weights.formats.encodings import Piece, RowMap
from components.weights.formats.parts import Part
from tests.components.weights.test_stored_forms import weights_of
from tests.support.stored_forms import BLOCK, FORMS


def int8_with_scales(weight, block):
    codes = torch.randint(-127, 128, weight.shape, dtype=torch.int8)
    scales = torch.rand([-(-size // side) for size, side in zip(weight.shape, block, strict=True)])
    spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: len(weight), : weight.shape[1]]
    return {"weight": codes, "weight_scale": scales.squeeze()}, codes * spread


DECODED_BY_MLX = {name: FORMS[name] for name in ("nvfp4", "nvfp4_awq", "int8_convrot", "int8_flat_rows", "quanto")}
DECODED_BY_MLX["int8_blocks"] = lambda weight: int8_with_scales(weight, BLOCK)
DECODED_BY_MLX["int8_scalar"] = lambda weight: int8_with_scales(weight, weight.shape)


@pytest.mark.parametrize("form", DECODED_BY_MLX)
def test_mlx_decodes_a_weight_to_its_twin_without_pytorch(tmp_path, monkeypatch, form):
    monkeypatch.setattr(stored_weights, "CPU_DEQUANTIZED_WEIGHTS", 1000)
    monkeypatch.setattr(stored_weights, "_READ_BYTES", 2000)
    monkeypatch.setattr(tensor_io, "decode", lambda *_: pytest.fail("PyTorch decoded the weight"))
    generator = torch.Generator().manual_seed(0)
    sizes = torch.rand(304, 1, generator=generator) ** 4  # small enough for subnormal scales
    stored, twin = DECODED_BY_MLX[form](torch.randn(304, 80, generator=generator) * sizes)
    (weight,) = weights_of(tmp_path, stored).values()
    for order in (np.arange(304), np.random.default_rng(0).permutation(304)[:200]):
        part = Part({}, {"m": Piece(weight.stored, RowMap(0, order), weight.encoding)})
        exact, rounded = (read_array(part, "m", dtype) for dtype in (mx.float32, mx.bfloat16))
        np.testing.assert_allclose(np.array(exact), twin[order].numpy(), rtol=1e-5, atol=1e-6)
        assert mx.array_equal(rounded, exact.astype(mx.bfloat16))
