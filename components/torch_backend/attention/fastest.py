"""The fastest dense attention that a CUDA device and the installed packages offer, timed once for each card."""

import hashlib
import importlib
import importlib.metadata
import os
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from components.errors import ResourceError
from components.torch_backend.attention.dense import SDPA_WITHOUT_CUDNN, DenseAttention, batched, cudnn_attention

PROBE_SHAPE = (3, 16384, 16)  # Q, K and V; rows; heads. Enough to fill the largest card many times over.
CLEAR_LEAD = 0.95  # what a later candidate's time must beat, so that noise does not choose


class FlashPackage(NamedTuple):
    name: str
    distribution: str
    module: str
    generations: tuple[int, ...]  # the major compute capabilities that it is tuned for


# Found by distribution, because FlashAttention 2 can also install a `flash_attn.cute`, without what that imports.
FLASH_PACKAGES = (
    FlashPackage("flash attention 4", "flash-attn-4", "flash_attn.cute", (9, 10, 11)),
    FlashPackage("flash attention 3", "flash-attn-3", "flash_attn_interface", (9,)),
)
Candidates = Mapping[str, Callable[[], DenseAttention]]  # each loads a kernel; its key holds its version


def fastest_dense(device: torch.device, dtype: torch.dtype, head_dim: int, folder: Path | None) -> DenseAttention:
    if dtype == torch.float32:  # only stock SDPA takes it
        return DenseAttention()
    candidates = flash_candidates(FLASH_PACKAGES, torch.cuda.get_device_capability(device)[0])
    candidates[f"sdpa {torch.__version__}"] = lambda: SDPA_WITHOUT_CUDNN
    probe = torch.empty(1, 1, 128, head_dim, dtype=dtype, device=device)
    call = torch.backends.cuda.SDPAParams(probe, probe, probe, None, 0.0, False, False)
    if torch.backends.cuda.can_use_cudnn_attention(call):  # last, because it builds a plan for each new length
        version = torch.backends.cudnn.version()  # type: ignore[no-untyped-call]
        candidates[f"cudnn {version}"] = lambda: DenseAttention("cudnn", cudnn_attention)
    question = f"{torch.cuda.get_device_name(device)} {dtype} {head_dim}"
    return choose(candidates, partial(_seconds, device, dtype, head_dim), question, folder)


def choose(
    candidates: Candidates, seconds: Callable[[DenseAttention], float], question: str, folder: Path | None
) -> DenseAttention:
    """The answer is kept in `folder`, so that later processes neither wait for it nor round differently."""
    digest = hashlib.sha256(repr((question, *candidates)).encode()).hexdigest()[:16]
    file = folder and folder / f"dense-attention-{digest}.txt"
    if file and file.is_file() and (kept := file.read_text(errors="replace")) in candidates:
        return candidates[kept]()
    times = {name: seconds(load()) for name, load in candidates.items()}
    best = next(name for name in times if times[name] * CLEAR_LEAD <= min(times.values()))
    if file:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(best)
    return candidates[best]()


def flash_candidates(packages: Iterable[FlashPackage], generation: int) -> dict[str, Callable[[], DenseAttention]]:
    return {
        f"{package.name} {installed.version}": partial(_load, package)
        for package in packages
        if generation in package.generations
        for installed in importlib.metadata.distributions(name=package.distribution)
    }


def _load(package: FlashPackage) -> DenseAttention:
    # FlashAttention 4 reads this as it is imported. Without it, every process compiles its kernels again.
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    try:
        function = importlib.import_module(package.module).flash_attn_func
    except Exception as error:  # a mismatched build raises almost anything
        raise ResourceError(
            f"{package.distribution} is installed but does not load ({error!r}). "
            "Reinstall it, uninstall it, or set hardware.kernels=plain."
        ) from error

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        result: Tensor | tuple[Tensor, ...] = function(*map(batched, (q, k, v)))
        batch = result[0] if isinstance(result, tuple) else result  # 4, and older builds of 3, add the log-sum-exp
        return batch.contiguous().view(q.shape)

    return DenseAttention(package.name, attend)


@torch.inference_mode()
def _seconds(device: torch.device, dtype: torch.dtype, head_dim: int, dense: DenseAttention) -> float:
    generator = torch.Generator(device).manual_seed(0)
    q, k, v = torch.randn(*PROBE_SHAPE, head_dim, generator=generator, dtype=dtype, device=device)

    def once() -> float:
        torch.cuda.synchronize(device)
        start = time.perf_counter()
        dense.attend(q, k, v)
        torch.cuda.synchronize(device)
        return time.perf_counter() - start

    return min(once() for _ in range(10))  # the first compiles, and the next few bring the clocks up
