"""Dense attention, and the interface that the sparse kinds share with it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel


class Attention(Protocol):
    """Made once a request. Inputs may be strided views; the result is contiguous."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, step: int, block: int) -> Tensor: ...

    def name(self) -> str:
        """What has really run so far."""

    def exact_share(self) -> float | None: ...


def batched(x: Tensor) -> Tensor:
    """The dense kernels take [rows, heads, head_dim], or a batch of those."""
    return x if x.ndim == 4 else x[None]


def sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if q.is_cpu and q.ndim == 3:
        return _sdpa_by_head(q, k, v)
    queries, keys, values = (batched(x).transpose(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(queries, keys, values)
    return out.transpose(1, 2).contiguous().view(q.shape)


@contextmanager
def without_cudnn() -> Iterator[None]:
    """For lengths that are seldom met twice: stock SDPA may pick cuDNN, which builds a plan for each."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield


def cudnn_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return sdpa(q, k, v)


def _sdpa_by_head(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """A CPU reads the keys again for every few queries, and is faster at it when they lie side by side."""
    out = q.new_empty(q.shape)
    for head in range(q.shape[1]):
        queries, keys, values = (x[:, head].contiguous()[None, None] for x in (q, k, v))
        out[:, head] = F.scaled_dot_product_attention(queries, keys, values)[0, 0]
    return out


@dataclass(frozen=True)
class DenseAttention:
    kernel_name: str = "sdpa"
    attend: Callable[[Tensor, Tensor, Tensor], Tensor] = sdpa  # there may be fewer queries than keys

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, step: int, block: int) -> Tensor:
        return self.attend(q, k, v)

    def name(self) -> str:
        return self.kernel_name

    def exact_share(self) -> float | None:
        return None


SDPA_WITHOUT_CUDNN = DenseAttention("sdpa", without_cudnn()(sdpa))
