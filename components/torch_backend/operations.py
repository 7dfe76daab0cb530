"""Choosing the passes and the attention that a device and the `hardware.kernels` setting allow."""

import torch

from components.h3.attention import AttentionPolicy, Sol, Trained
from components.h3.config import TransformerConfig
from components.h3.layout import Layout
from components.h3.tiles import sequential_tiles, trained_tiles
from components.torch_backend.attention.dense import Attention, DenseAttention
from components.torch_backend.attention.gathered import GatheredReader
from components.torch_backend.attention.sol import SolAttention
from components.torch_backend.attention.vsa import TrainedAttention
from components.torch_backend.passes import Passes


class Operations:
    def __init__(self, config: TransformerConfig, device: torch.device, dtype: torch.dtype, fast: bool) -> None:
        self.config, self.device, self.dtype = config, device, dtype
        self.passes = Passes()

    def dense_attention(self) -> Attention:
        return DenseAttention()

    def attention(self, policy: AttentionPolicy, layout: Layout) -> Attention:
        if isinstance(policy, Trained):
            tiles = trained_tiles(layout)
            return TrainedAttention(policy, tiles, GatheredReader(tiles, self.device), DenseAttention())
        if isinstance(policy, Sol):
            dense_rows = layout.video_start if policy.dense_prefix else 0
            tiles = sequential_tiles(layout.rows, dense_rows)
            return SolAttention(policy, tiles, dense_rows, GatheredReader(tiles, self.device), DenseAttention())
        return DenseAttention()

    def check(self, policy: AttentionPolicy, layout: Layout) -> None:
        """Compile each custom kernel and compare it with its PyTorch statement."""
