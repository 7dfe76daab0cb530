"""Operations that allocate what Metal's kernels do, and compute nothing, so that a CPU can walk a full-size forward."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import mlx.core as mx

from components.mlx_backend.affine import Affine
from components.mlx_backend.arrays import evaluated
from components.mlx_backend.transformer import Transformer


@contextmanager
def allocating_like_metal() -> Iterator[None]:
    with (
        patch.object(mx.fast, "scaled_dot_product_attention", _attention),
        patch.object(mx.fast, "rms_norm", lambda x, weight, eps: _result(x.shape, x)),
        patch.object(Affine, "_multiply", _dequantize_and_multiply),
        patch.object(Transformer, "project", _project),
    ):
        yield


def _result(shape: tuple[int, ...], *operands: mx.array) -> mx.array:
    """A new buffer, which keeps its operands alive until it is filled."""
    result: mx.array = mx.depends(mx.contiguous(mx.zeros(shape, operands[0].dtype)), list(operands))
    return result


def _attention(q: mx.array, k: mx.array, v: mx.array, **options: object) -> mx.array:
    batch, heads, rows, head_dim = q.shape
    return _result((batch, rows, heads, head_dim), q, k, v).swapaxes(1, 2)


def _dequantize_and_multiply(_: Affine, words: mx.array, scales: mx.array, biases: mx.array, x: mx.array) -> mx.array:
    return evaluated(_result((len(x), len(words)), x, _result((len(words), x.shape[1]), scales)))


def _project(model: Transformer, name: str, x: mx.array) -> mx.array:
    return _result((len(x), len(model.shared[f"{name}.bias"])), x.astype(mx.float32))
