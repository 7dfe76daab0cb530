"""This module is the PyTorch back end's entry point. It builds each model on the chosen device."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from torch import Tensor

from components.backends import protocol
from components.backends.hardware import Device, Hardware, Holding
from components.backends.protocol import Trial, Weights
from components.backends.torch.driver import find_gpu
from components.backends.torch.linear import TorchFormat, Unquantized
from components.backends.torch.operations import Findings, Operations
from components.backends.torch.transformer import Transformer
from components.backends.torch.trials import Trials
from components.h3.attention import AttentionPolicy
from components.h3.config import TransformerConfig
from components.h3.layout import Floats
from components.h3.prompt import PromptTokens
from components.system.errors import is_out_of_memory
from components.system.memory import collector_paused, host_memory_limit
from components.weights.formats.parts import Part


class TorchBackend:
    """Implements the `Backend` protocol with PyTorch.

    The encoders' and decoders' libraries are imported on first use, because they take seconds to import and converting
    weights needs none of them.
    """

    def __init__(self, hardware: Hardware, cache_folder: Path | None = None) -> None:
        self.hardware = hardware
        self.findings = Findings(cache_folder / "kernels" if cache_folder else None)
        self.dtype: torch.dtype = getattr(torch, hardware.dtype)
        self.on_cuda = hardware.device == "cuda"
        self.device = find_device(self.on_cuda)
        self.merge_device: str = hardware.device
        self.target = torch.device("cuda", torch.cuda.current_device()) if self.on_cuda else torch.device("cpu")

    @property
    def decoder_dtype(self) -> torch.dtype:
        """Returns the dtype of the video decoder's matrices."""
        return torch.float32 if self.target.type == "cpu" or self.dtype == torch.float32 else torch.float16

    def operations(self, config: TransformerConfig, dtype: torch.dtype) -> Operations:
        """Returns the kernels that the hardware settings allow for a model of these sizes."""
        fast, fuse_passes = self.hardware.kernels == "fast", self.hardware.fuse_passes
        dense_kernel = None if self.hardware.dense_attention == "auto" else self.hardware.dense_attention
        return Operations(config, self.target, dtype, fast, fuse_passes, self.findings, dense_kernel)

    def try_device(self, config: TransformerConfig, weight_format: TorchFormat) -> None:
        self.operations(config, self.dtype).try_out(weight_format)

    def trials(self, weight_format: TorchFormat, policy: AttentionPolicy) -> Iterator[Trial]:
        return Trials(self.target, self.dtype, self.decoder_dtype, self.operations).all(weight_format, policy)

    def import_libraries(self) -> None:
        with collector_paused():
            from components.backends.torch import decoders, text_encoder  # noqa: F401

    def unquantized(self) -> Unquantized:
        return Unquantized(self.dtype)

    def transformer(
        self,
        config: TransformerConfig,
        read_unit: Callable[[str], Weights],
        weight_format: TorchFormat,
        holding: Holding,
    ) -> protocol.Transformer:
        return Transformer(read_unit, weight_format, self.operations(config, self.dtype), holding)

    def text_encoder(self, part: Part, holding: Holding) -> protocol.TextEncoder:
        from components.backends.torch.text_encoder import TextEncoder

        return TextEncoder(part, self.target, self.dtype, holding)

    def video_decoder(self, part: Part, holding: Holding, fp8: bool = False) -> protocol.VideoDecoder:
        from components.backends.torch.decoders import VideoDecoder

        return VideoDecoder(part, self.target, self.decoder_dtype, holding, self.operations, fp8)

    def tiny_decoder(self, part: Part) -> protocol.VideoDecoder:
        from components.backends.torch.tiny_decoder import TinyVideoDecoder

        return TinyVideoDecoder(part, self.target, self.decoder_dtype)

    def vision_tower(self, part: Part) -> Callable[[PromptTokens], protocol.Seen]:
        from components.backends.torch.text_encoder import VisionTower

        return VisionTower(part, self.target, self.dtype)

    def picture_encoder(self, part: Part) -> Callable[[Floats], Floats]:
        from components.backends.torch.encoders import PictureEncoder

        return PictureEncoder(part, self.target)

    def video_encoder(self, part: Part) -> Callable[[Floats], Floats]:
        from components.backends.torch.encoders import VideoEncoder

        return VideoEncoder(part, self.target)

    def audio_encoder(self, part: Part) -> Callable[[Floats], Floats]:
        from components.backends.torch.encoders import AudioEncoder

        return AudioEncoder(part, self.target)

    def audio_decoder(self, part: Part) -> Callable[[Floats], Floats]:
        from components.backends.torch.decoders import AudioDecoder

        return AudioDecoder(part, self.target)

    def to_device(self, values: Floats) -> Tensor:
        return torch.from_numpy(values).to(self.target)

    def to_numpy(self, values: Tensor) -> Floats:
        return values.cpu().numpy()

    def all_finite(self, values: Tensor) -> bool:
        return bool(values.isfinite().all())

    def magnitude(self, values: Tensor) -> float:
        return float(values.abs().sum(dtype=torch.float32))

    def wired(self, planned_bytes: int) -> AbstractContextManager[None]:
        return nullcontext()

    def awake(self) -> AbstractContextManager[None]:
        return nullcontext()

    def advice_for(self, error: Exception) -> str | None:
        return None

    def is_out_of_memory(self, error: Exception) -> bool:
        return is_out_of_memory(error)

    def free_unused(self) -> None:
        if self.on_cuda:
            torch.cuda.empty_cache()
            # Pinned blocks are otherwise kept for the life of the process. Only a newer PyTorch has a public name.
            empty_host_cache = getattr(torch.accelerator, "empty_host_cache", None) or torch._C._host_emptyCache
            empty_host_cache()

    def reset_peak(self) -> None:
        if self.on_cuda:
            torch.cuda.reset_peak_memory_stats(self.target)

    def peak_bytes(self) -> int:
        if not self.on_cuda:
            return 0
        torch.cuda.synchronize(self.target)
        return torch.cuda.max_memory_allocated(self.target)

    def peak_reserved_bytes(self) -> int:
        return torch.cuda.max_memory_reserved(self.target) if self.on_cuda else 0


def find_device(on_cuda: bool, index: int | None = None) -> Device:
    """Describes the current device. With `index`, it first makes that GPU this thread's device."""
    return find_gpu(index) if on_cuda else Device("CPU", host_memory_limit())
