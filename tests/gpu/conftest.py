"""These tests need a CUDA device. With TRITON_INTERPRET=1, those that ask for `device` run on a CPU instead."""

import os
from typing import Any

import numpy as np
import pytest
import torch


@pytest.fixture
def cuda() -> torch.device:
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return torch.device("cuda")


@pytest.fixture
def device(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> torch.device:
    torch.manual_seed(0)
    if os.environ.get("TRITON_INTERPRET") != "1":
        cuda: torch.device = request.getfixturevalue("cuda")
        return cuda
    mend_interpreter(monkeypatch)
    return torch.device("cpu")


def mend_interpreter(monkeypatch: pytest.MonkeyPatch) -> None:
    """Triton's interpreter truncates to BF16, drops a carry when it rounds to FP8, and multiplies BF16 as integers."""
    import triton.language as tl
    from triton.runtime import interpreter

    dtypes = {tl.float32: torch.float32, tl.bfloat16: torch.bfloat16, tl.float8e4nv: torch.float8_e4m3fn}
    multiply = interpreter.InterpreterBuilder.create_dot

    def convert(bits: Any, source: Any, target: Any, rounding: Any = None) -> Any:
        values = torch.from_numpy(np.array(bits, ndmin=1)).view(dtypes[source]).to(dtypes[target])
        return values.view(getattr(torch, f"uint{target.primitive_bitwidth}")).numpy().reshape(np.shape(bits))

    def dot(builder: Any, a: Any, b: Any, *rest: Any) -> Any:
        a, b = (interpreter.TensorHandle(convert(x.data, x.dtype, tl.float32).view("f4"), tl.float32) for x in (a, b))
        return multiply(builder, a, b, *rest)

    monkeypatch.setattr(interpreter, "_convert_float", convert)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)
