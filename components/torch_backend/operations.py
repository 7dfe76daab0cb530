"""Choosing the passes and the attention that a device and the `hardware.kernels` setting allow."""

from collections.abc import Callable, Hashable

import torch

from components.errors import ResourceError
from components.h3.attention import AttentionPolicy, Sol, Trained
from components.h3.config import TransformerConfig
from components.h3.layout import Layout
from components.h3.tiles import Tiles, sequential_tiles, trained_tiles
from components.torch_backend.attention.dense import DenseAttention
from components.torch_backend.attention.fastest import fastest_dense
from components.torch_backend.attention.gathered import GatheredReader
from components.torch_backend.attention.sol import SolAttention
from components.torch_backend.attention.tiled import TileReader
from components.torch_backend.attention.vsa import TrainedAttention
from components.torch_backend.kernels.check import KernelCheck
from components.torch_backend.passes import Passes

KERNEL_HEAD_DIMS = (16, 32, 64, 128)
FP8_CAPABILITY = (8, 9)

_checked: set[Hashable] = set()


class Operations:
    """Stock PyTorch, unless `fast` is asked for on a CUDA device. Without `fuse_passes`, only attention is fast."""

    def __init__(
        self, config: TransformerConfig, device: torch.device, dtype: torch.dtype, fast: bool, fuse_passes: bool = True
    ) -> None:
        self.config, self.device, self.dtype = config, device, dtype
        self.passes, self.dense = Passes(), DenseAttention()
        self.reader: Callable[[Tiles, torch.device], TileReader] = GatheredReader
        self.uses_kernels = False
        if fast and device.type == "cuda":
            self.use_triton(fuse_passes)
            self.dense = fastest_dense(device, dtype, config.head_dim)

    def use_triton(self, fuse_passes: bool = True) -> None:
        if self.config.head_dim not in KERNEL_HEAD_DIMS:
            raise ResourceError(
                f"The fast kernels take heads of {KERNEL_HEAD_DIMS} channels, not {self.config.head_dim}. "
                "Set hardware.kernels=plain."
            )
        try:
            from components.torch_backend.kernels.passes import FusedPasses
            from components.torch_backend.kernels.reader import KernelReader
        except Exception as error:  # a mismatched build raises almost anything
            raise ResourceError(
                f"The fast kernels need Triton, which does not load ({error!r}). "
                "Install triton, or set hardware.kernels=plain."
            ) from error
        self.reader, self.uses_kernels = KernelReader, True
        if fuse_passes:
            self.passes = FusedPasses()

    def attention(self, policy: AttentionPolicy, layout: Layout) -> DenseAttention | TrainedAttention | SolAttention:
        if isinstance(policy, Trained):
            tiles = trained_tiles(layout)
            return TrainedAttention(policy, tiles, self.reader(tiles, self.device), self.dense)
        if isinstance(policy, Sol):
            dense_rows = layout.video_start if policy.dense_prefix else 0
            tiles = sequential_tiles(layout.rows, dense_rows)
            return SolAttention(policy, tiles, dense_rows, self.reader(tiles, self.device), self.dense)
        return self.dense

    def check(self, policy: AttentionPolicy, layout: Layout) -> None:
        """Compile each fast kernel and compare it with its PyTorch statement, once for each device and shape."""
        sizes = self.config, layout.geometry, layout.given  # not the prompt, or every request would pay for a check
        shape = self.device, self.dtype, self.passes.name, policy, sizes
        if not self.uses_kernels or shape in _checked:
            return
        try:
            self._check(policy, layout)
        except (ResourceError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # Triton needs a C compiler, a writable cache and a matching driver
            raise ResourceError(
                f"A fast kernel cannot be built or run on {self.device} ({error!r:.300}). Set hardware.kernels=plain."
            ) from error
        _checked.add(shape)

    @torch.inference_mode()
    def _check(self, policy: AttentionPolicy, layout: Layout) -> None:
        check, attention = KernelCheck(self.config, layout, self.device, self.dtype), self.attention(policy, layout)
        lacks_fp8 = self.device.type == "cuda" and torch.cuda.get_device_capability(self.device) < FP8_CAPABILITY
        if type(self.passes) is not Passes:
            check.passes(self.passes, fp8=not lacks_fp8)
        if isinstance(attention, DenseAttention) or attention.is_ever_dense:
            check.dense(self.dense, layout.rows)
        if not isinstance(attention, DenseAttention):
            check.sparse(attention)
            if attention.dense_rows:
                check.dense(self.dense, attention.dense_rows)
