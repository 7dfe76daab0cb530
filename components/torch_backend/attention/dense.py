"""Dense attention, and the interface that the sparse kinds share with it."""

from typing import Protocol

import torch.nn.functional as F
from torch import Tensor


class Attention(Protocol):
    """Made once a request. Inputs may be strided views; the result is contiguous."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, step: int, block: int) -> Tensor: ...

    def name(self) -> str:
        """What has really run so far."""

    def exact_share(self) -> float | None: ...


class DenseAttention:
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, step: int, block: int) -> Tensor:
        heads_first = (x.transpose(0, 1)[None] for x in (q, k, v))
        return F.scaled_dot_product_attention(*heads_first)[0].transpose(0, 1).contiguous()

    def name(self) -> str:
        return "sdpa"

    def exact_share(self) -> float | None:
        return None
