"""This module is the MLX back end's entry point.

MLX's device, limits and compile switch belong to the process, so the newest back end sets them.
"""

import platform
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import mlx.core as mx
import numpy as np

from components.backends.hardware import Device, Hardware, Holding
from components.backends.mlx.arrays import DTYPES, all_finite
from components.backends.mlx.audio_vae import audio_decoder, audio_encoder
from components.backends.mlx.linear import MlxFormat, Unquantized
from components.backends.mlx.macos import can_wire_memory, watchdog_advice, without_idle_sleep
from components.backends.mlx.text_encoder import TextEncoder, VisionTower
from components.backends.mlx.tiny_decoder import TinyVideoDecoder
from components.backends.mlx.transformer import Transformer
from components.backends.mlx.trials import trials
from components.backends.mlx.video_decoder import VideoDecoder
from components.backends.mlx.video_encoder import picture_encoder, video_encoder
from components.backends.protocol import Trial, Weights
from components.h3.attention import AttentionPolicy
from components.h3.config import TransformerConfig
from components.h3.layout import Floats
from components.system.errors import ResourceError
from components.system.memory import host_memory_limit
from components.weights.formats.parts import Part

METAL_CACHE_BYTES = 2 << 30  # enough for one evaluation to reuse the buffers of the one before
CPU_CACHE_BYTES = 64 << 20
OUT_OF_MEMORY_MARKS = ("malloc]", "Insufficient Memory", "OutOfMemory", "bad_alloc", "DefaultCPUAllocator")


class MlxBackend:
    """Implements the `Backend` protocol with MLX."""

    merge_device = "cpu"

    def __init__(self, hardware: Hardware) -> None:
        self.hardware, self.dtype = hardware, DTYPES[hardware.dtype]
        # The decoders' values are small, and float16 keeps three more bits of them than BF16.
        self.decoder_dtype = mx.float32 if hardware.dtype == "float32" else mx.float16
        on_metal = hardware.device == "metal"
        self.device = _metal_device() if on_metal else Device(f"{platform.machine()} CPU (MLX)", host_memory_limit())
        mx.set_default_device(mx.gpu if on_metal else mx.cpu)
        if hardware.kernels == "fast":
            mx.enable_compile()
        else:
            mx.disable_compile()

        limit = self.device.memory_bytes
        if hardware.memory_gib is not None:
            limit = min(limit, int(hardware.memory_gib * 2**30))
        self.memory_limit = limit
        mx.set_memory_limit(limit)  # a guideline: above it MLX waits for queued work, and then allocates all the same
        mx.set_cache_limit(min(limit // 8, METAL_CACHE_BYTES if on_metal else CPU_CACHE_BYTES))

    def import_libraries(self) -> None:
        """Does nothing, because this module has already imported mlx-vlm."""

    def awake(self) -> AbstractContextManager[None]:
        return without_idle_sleep() if self.hardware.device == "metal" else nullcontext()

    @contextmanager
    def wired(self, planned_bytes: int) -> Iterator[None]:
        """Keeps what the plan needs from being paged out during a job, and leaves the rest of the memory to macOS."""
        if not (self.hardware.device == "metal" and self.hardware.wire_memory and can_wire_memory()):
            yield
            return
        before = mx.set_wired_limit(min(planned_bytes, self.memory_limit))
        try:
            yield
        finally:
            mx.synchronize()  # MLX asks that the limit not change while work is queued
            mx.set_wired_limit(before)

    def advice_for(self, error: Exception) -> str | None:
        return watchdog_advice(error)

    def trials(self, weight_format: MlxFormat, policy: AttentionPolicy) -> Iterator[Trial]:
        return trials(self.hardware, self.device, weight_format, policy)

    def try_device(self, config: TransformerConfig, weight_format: object) -> None:
        """Does nothing, because MLX brings its kernels with it and none can be missing."""

    def unquantized(self) -> Unquantized:
        return Unquantized(self.hardware.dtype)

    def transformer(
        self, config: TransformerConfig, read_unit: Callable[[str], Weights], weight_format: MlxFormat, holding: Holding
    ) -> Transformer:
        return Transformer(config, read_unit, weight_format, self.hardware, holding)

    def text_encoder(self, part: Part, holding: Holding) -> TextEncoder:
        return TextEncoder(part, self.dtype, holding)

    def video_decoder(self, part: Part, holding: Holding, fp8: bool = False) -> VideoDecoder:
        assert not fp8, "planning refuses decoder=fp8 on MLX"
        return VideoDecoder(part, self.decoder_dtype, holding)

    def tiny_decoder(self, part: Part) -> TinyVideoDecoder:
        return TinyVideoDecoder(part)

    def vision_tower(self, part: Part) -> VisionTower:
        return VisionTower(part, self.dtype)

    def picture_encoder(self, part: Part) -> Callable[[Floats], Floats]:
        return picture_encoder(part)

    def video_encoder(self, part: Part) -> Callable[[Floats], Floats]:
        return video_encoder(part)

    def audio_encoder(self, part: Part) -> Callable[[Floats], Floats]:
        return audio_encoder(part)

    def audio_decoder(self, part: Part) -> Callable[[Floats], Floats]:
        return audio_decoder(part)

    def to_device(self, values: Floats) -> mx.array:
        return mx.array(values, mx.float32)

    def to_numpy(self, values: mx.array) -> Floats:
        return np.array(values)

    def all_finite(self, values: mx.array) -> bool:
        return all_finite(values)

    def magnitude(self, values: mx.array) -> float:
        return float(mx.abs(values).astype(mx.float32).sum())

    def is_out_of_memory(self, error: Exception) -> bool:
        if isinstance(error, RuntimeError):
            return any(mark in str(error) for mark in OUT_OF_MEMORY_MARKS)
        return isinstance(error, MemoryError)

    def free_unused(self) -> None:
        mx.synchronize()
        mx.clear_cache()

    def reset_peak(self) -> None:
        self.free_unused()
        mx.reset_peak_memory()

    def peak_bytes(self) -> int:
        mx.synchronize()
        return max(mx.get_peak_memory(), mx.get_active_memory())  # the peak moves only on an allocation

    def peak_reserved_bytes(self) -> int:
        return max(self.peak_bytes(), mx.get_active_memory() + mx.get_cache_memory())


def _metal_device() -> Device:
    if not mx.metal.is_available():
        raise ResourceError(
            "hardware.device=metal needs a Mac with Apple Silicon, and MLX finds no Metal device here. "
            "Add dry_run=true to see the plan, or use hardware=mlx_cpu."
        )
    info = mx.device_info(mx.gpu)
    return Device(str(info["device_name"]), int(info["max_recommended_working_set_size"]))
