"""Dense attention, and the interface that the sparse kinds share with it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch.nn.functional as F
from torch import Tensor


class Attention(Protocol):
    """Made once a request. Inputs may be strided views; the result is contiguous."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, step: int, block: int) -> Tensor: ...

    def name(self) -> str:
        """What has really run so far."""

    def exact_share(self) -> float | None: ...


def sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if q.is_cpu:
        return _sdpa_by_head(q, k, v)
    q, k, v = (x[None].transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).contiguous()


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
