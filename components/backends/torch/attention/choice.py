"""This module chooses the dense kernel for a CUDA device: the one that the user names, or the fastest that works."""

import importlib
import importlib.metadata
import math
import os
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from components.backends.hardware import DenseKernelName
from components.backends.protocol import report_fallback
from components.backends.torch.attention import timing
from components.backends.torch.attention.dense import (
    DenseAttention,
    batched,
    cudnn_attention,
    sdpa_without_cudnn,
    within_32_bits,
)
from components.system.errors import ResourceError

Result = TypeVar("Result")


class Candidate(NamedTuple):
    """Names a dense kernel that may work here. Nothing is imported until `load` is called."""

    name: DenseKernelName
    version: str
    load: Callable[[], DenseAttention]


class FlashPackage(NamedTuple):
    """Says where one release of FlashAttention is installed."""

    name: DenseKernelName
    distribution: str
    module: str
    generations: tuple[int, ...]  # the major compute capabilities that it is tuned for


# Found by distribution, because FlashAttention 2 can also install a `flash_attn.cute`, without what that imports.
FLASH_PACKAGES = (
    FlashPackage("flash_attention_4", "flash-attn-4", "flash_attn.cute", (9, 10, 11)),
    FlashPackage("flash_attention_3", "flash-attn-3", "flash_attn_interface", (9,)),
)


class FirstThatWorks(DenseAttention):
    """Attends with the first of several kernels. One that raises or fails a check gives way to the next."""

    def __init__(self, candidates: list[Candidate]) -> None:
        self.candidates = candidates
        super().__init__(
            attend=lambda q, k, v: self._use(lambda kernel: kernel.attend(q, k, v)),
            attend_prefix=lambda q, k, v: self._use(lambda kernel: kernel.attend_prefix(q, k, v)),
        )

    def name(self) -> str:
        return self._use(DenseAttention.name)

    def verify(self, check: Callable[[DenseAttention], None]) -> None:
        self._use(check)

    def _use(self, work: Callable[[DenseAttention], Result]) -> Result:
        while True:
            candidate, *others = self.candidates
            try:
                return work(candidate.load())
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # a mismatched build raises almost anything
                if not others:
                    raise ResourceError(
                        f"{_failure(candidate, error)} Choose another with hardware.dense_attention, "
                        "or try another release of PyTorch."
                    ) from error
                report_fallback(f"{_failure(candidate, error)} The run uses {others[0].name} instead.")
                self.candidates = others


def choose_dense(
    kernel_name: DenseKernelName | None, device: torch.device, dtype: torch.dtype, head_dim: int, folder: Path | None
) -> DenseAttention:
    """Returns the kernel called `kernel_name`, or else all that the device offers, with the fastest first."""
    candidates = available(device, dtype, head_dim)
    if kernel_name:
        named = [candidate for candidate in candidates if candidate.name == kernel_name]
        if not named:
            raise ResourceError(
                f"hardware.dense_attention={kernel_name} is not installed, or does not run on this card in {dtype}. "
                f"Use auto, or one of: {', '.join(candidate.name for candidate in candidates)}."
            )
        return FirstThatWorks(named)
    by_label = {f"{candidate.name} {candidate.version}": candidate for candidate in candidates}

    def seconds(label: str) -> float:
        try:
            return timing.seconds_a_call(by_label[label].load(), device, dtype, head_dim)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            report_fallback(f"{_failure(by_label[label], error)} The run uses another.")
            return math.inf

    setup = f"{torch.cuda.get_device_name(device)} {dtype} {head_dim}"
    return FirstThatWorks([by_label[label] for label in timing.fastest_first([*by_label], seconds, setup, folder)])


def available(device: torch.device, dtype: torch.dtype, head_dim: int) -> list[Candidate]:
    """Returns the kernels that are installed and are made for this card. Of equally fast ones, the first is best."""
    stock = Candidate("sdpa", torch.__version__, DenseAttention)
    if dtype == torch.float32:  # no other kernel takes it
        return [stock]
    generation = torch.cuda.get_device_capability(device)[0]
    flash = [
        Candidate(package.name, installed.version, cache(partial(_load_flash, package)))
        for package in FLASH_PACKAGES
        if generation in package.generations
        for installed in importlib.metadata.distributions(name=package.distribution)
    ]
    return [*flash, stock, *_cudnn(device, dtype, head_dim)]


def _cudnn(device: torch.device, dtype: torch.dtype, head_dim: int) -> list[Candidate]:
    """Returns cuDNN's kernel in a list, which is empty if cuDNN cannot run these heads."""
    probe = torch.empty(1, 1, 128, head_dim, dtype=dtype, device=device)
    call = torch.backends.cuda.SDPAParams(probe, probe, probe, None, 0.0, False, False)
    try:
        version = torch.backends.cudnn.version()  # type: ignore[no-untyped-call]
    except RuntimeError as error:  # another cuDNN is on LD_LIBRARY_PATH
        report_fallback(f"cuDNN does not load ({_first_line(error)}), so attention runs without it.")
        return []
    # cuDNN takes about as long to plan for a new length as the prefix rows of a whole request take to attend.
    cudnn = Candidate("cudnn", str(version), partial(DenseAttention, "cudnn", cudnn_attention, sdpa_without_cudnn))
    return [cudnn] if torch.backends.cuda.can_use_cudnn_attention(call) else []


def _load_flash(package: FlashPackage) -> DenseAttention:
    # FlashAttention 4 reads this as it is imported. Without it, every process compiles its kernels again.
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    function = importlib.import_module(package.module).flash_attn_func

    @within_32_bits
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        result: Tensor | tuple[Tensor, ...] = function(*map(batched, (q, k, v)))
        batch = result[0] if isinstance(result, tuple) else result  # 4, and older builds of 3, add the log-sum-exp
        return batch.contiguous().view(q.shape)

    return DenseAttention(package.name.replace("_", " "), attend)


def _failure(candidate: Candidate, error: Exception) -> str:
    return f"The dense attention kernel {candidate.name} fails here ({_first_line(error)})."


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200].rstrip(".")
