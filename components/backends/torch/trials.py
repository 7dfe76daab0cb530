"""This module has the doctor's checks of this machine. They run at the released widths, and need no weights."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from components.backends.hardware import Holding
from components.backends.protocol import Trial, Weights
from components.backends.torch.attention.dense import DenseAttention
from components.backends.torch.build_tools import explaining_failures
from components.backends.torch.decoder_blocks import TILES_PER_BATCH, block_sizes
from components.backends.torch.driver import driver_version
from components.backends.torch.kernels.check import MATRICES, KernelCheck
from components.backends.torch.layers import Layers
from components.backends.torch.linear import TorchFormat
from components.backends.torch.operations import Operations, OperationsFor
from components.h3.attention import AttentionPolicy, Dense, Sol, Trained
from components.h3.config import TransformerConfig
from components.h3.decoding import TILE_LATENTS, WINDOW_LATENTS
from components.h3.geometry import Geometry
from components.h3.layout import Given, Layout
from components.h3.tiles import box_order
from components.system.errors import ResourceError

RELEASED = TransformerConfig(gated=True)
GPU_CLIP, CPU_CLIP = Geometry(1344, 768, 124), Geometry(192, 128, 22)
TEXT_ROWS, REGISTER_ROWS, STREAMED_LAYERS = 40, 5, 6
NOTHING_FUSED = "stock PyTorch runs here, so there is no kernel to check"


@dataclass(frozen=True)
class Trials:
    """Tries each kind of kernel on random values. A CPU takes few rows."""

    device: torch.device
    dtype: torch.dtype
    decoder_dtype: torch.dtype
    operations_for: OperationsFor

    def all(self, weight_format: TorchFormat, policy: AttentionPolicy) -> Iterator[Trial]:
        """Yields every check. Both kinds of sparse attention are tried, with the settings of `policy` where it fits."""
        precision = "auto" if isinstance(policy, Dense) else policy.precision
        trained = policy if isinstance(policy, Trained) else Trained()
        trained = replace(trained, sparsity=trained.sparsity or 0.9, precision=precision)
        sol = policy if isinstance(policy, Sol) else Sol(precision=precision)
        yield "driver", self._driver
        yield "transformer passes", lambda: self._checked(self._passes)
        yield "dense attention", lambda: self._checked(self._attention, Dense())
        yield "trained VSA", lambda: self._checked(self._attention, trained)
        yield "Sol attention", lambda: self._checked(self._attention, sol)
        yield "matrix products", lambda: self._checked(self._products, weight_format)
        yield "decoder kernels", lambda: self._checked(self._decoder)
        yield "streaming", lambda: self._checked(self._streaming)

    @property
    def _on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @cached_property
    def _operations(self) -> Operations:
        return self.operations_for(RELEASED, self.dtype)

    @cached_property
    def _layout(self) -> Layout:
        clip = GPU_CLIP if self._on_gpu else CPU_CLIP
        return Layout(clip, np.zeros(TEXT_ROWS, dtype=bool), (Given(0),), box_order(clip))

    @property
    def _check(self) -> KernelCheck:
        return KernelCheck(RELEASED, self._layout.runs(), self.device, self.dtype)

    def _checked(self, trial: Callable[..., str], *arguments: object) -> str:
        """Runs one check, and turns its failure into an error that names the way out."""
        try:
            with explaining_failures(self.device), torch.inference_mode():
                return trial(*arguments)
        except torch.OutOfMemoryError as error:
            raise ResourceError(f"{self.device} ran out of memory. Stop the other programs that use it.") from error

    def _driver(self) -> str:
        if not self._on_gpu:
            return f"none is needed: PyTorch {torch.__version__} on {torch.get_num_threads()} CPU threads"
        driver, capability = (".".join(map(str, v)) for v in (driver_version(), torch.cuda.get_device_capability()))
        return f"runs CUDA {driver}; PyTorch is built for {torch.version.cuda}; compute capability {capability}"

    def _passes(self) -> str:
        if not self._operations.fuses_passes:
            return NOTHING_FUSED
        self._check.passes(self._operations.passes, self._operations.has_fp8)
        return f"{self._operations.passes.name} agrees with PyTorch at {self._layout.rows:,} rows"

    def _attention(self, policy: AttentionPolicy) -> str:
        attention = self._operations.attention(policy, self._layout)
        self._check.attention(attention)
        if isinstance(attention, DenseAttention):
            name = attention.name()
        else:
            name = attention.reader.name + (" in fp8" if attention.policy.precision == "fp8" else "")
        return f"{name} agrees with a float64 softmax at {self._layout.rows:,} rows"

    def _products(self, weight_format: TorchFormat) -> str:
        distance = self._check.products(weight_format, self._operations.passes, MATRICES if self._on_gpu else ("out",))
        return f"{weight_format.name} is within {distance:.1e} of float32 at {self._layout.rows:,} rows"

    def _decoder(self) -> str:
        operations = self.operations_for(block_sizes(), self.decoder_dtype)
        if not operations.uses_kernels:
            return NOTHING_FUSED
        rows = REGISTER_ROWS + WINDOW_LATENTS * (TILE_LATENTS if self._on_gpu else 4) ** 2
        tiles = TILES_PER_BATCH[self.device.type]
        operations.check_decoder(tiles, rows)
        return (
            f"{operations.passes.name} passes and {operations.dense.name()} agree with PyTorch at {tiles * rows:,} rows"
        )

    def _streaming(self) -> str:
        """Streams layers of a block's size in FP8, each filled with its number, and checks what arrives."""
        size = RELEASED.matrix_weights("blocks.0") if self._on_gpu else 2**22

        def read(name: str) -> Weights:
            return {"weight": torch.full((size,), int(name), dtype=torch.uint8)}

        numbers = range(1, STREAMED_LAYERS + 1)
        holding = Holding("streamed", on_host=True)
        layers = Layers([str(n) for n in numbers], read, lambda name, weights: weights, self.device, holding)
        layers.preload()
        for _ in range(2):  # the first pass also allocates
            start = time.perf_counter()
            extremes = torch.stack([torch.stack(tuple(layer["weight"].aminmax())) for layer in layers]).tolist()
            seconds = time.perf_counter() - start
            if extremes != [[number, number] for number in numbers]:
                raise ResourceError("Streamed weights arrive changed. Set hardware.placement=resident, and report it.")
        if not self._on_gpu:
            return "layers arrive whole; a CPU reads them where they lie"
        return f"layers arrive whole from the host's memory at {size * STREAMED_LAYERS / seconds / 1e9:.1f} GB/s"
