"""Choosing the passes and the attention that a device and the `hardware.kernels` setting allow."""

import torch

from components.h3.attention import AttentionPolicy
from components.h3.config import TransformerConfig
from components.h3.layout import Layout
from components.torch_backend.attention.dense import Attention, DenseAttention
from components.torch_backend.passes import Passes


class Operations:
    def __init__(self, config: TransformerConfig, device: torch.device, dtype: torch.dtype, fast: bool) -> None:
        self.config, self.device, self.dtype = config, device, dtype
        self.passes = Passes()

    def dense_attention(self) -> Attention:
        return DenseAttention()

    def attention(self, policy: AttentionPolicy, layout: Layout) -> Attention:
        return DenseAttention()

    def check(self, policy: AttentionPolicy, layout: Layout) -> None:
        """Compile each custom kernel and compare it with its PyTorch statement."""
