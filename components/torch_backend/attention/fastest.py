"""The fastest dense attention that a CUDA device and the installed packages offer."""

import importlib
import importlib.metadata
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from components.errors import ResourceError
from components.torch_backend.attention.dense import DenseAttention, sdpa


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


def fastest_dense(device: torch.device, dtype: torch.dtype, head_dim: int) -> DenseAttention:
    generation, _ = torch.cuda.get_device_capability(device)
    if dtype == torch.float32 or generation < 9:  # stock SDPA already picks the best that there is for these
        return DenseAttention()
    if flash := installed_flash_attention(FLASH_PACKAGES, generation):
        return flash
    probe = torch.empty(1, 1, 128, head_dim, dtype=dtype, device=device)
    call = torch.backends.cuda.SDPAParams(probe, probe, probe, None, 0.0, False, False)
    return DenseAttention("cudnn", _cudnn) if torch.backends.cuda.can_use_cudnn_attention(call) else DenseAttention()


def installed_flash_attention(packages: Iterable[FlashPackage], generation: int) -> DenseAttention | None:
    for package in packages:
        if generation in package.generations and list(importlib.metadata.distributions(name=package.distribution)):
            return _load(package)
    return None


def _load(package: FlashPackage) -> DenseAttention:
    try:
        function = importlib.import_module(package.module).flash_attn_func
    except Exception as error:  # a mismatched build raises almost anything
        raise ResourceError(
            f"{package.distribution} is installed but does not load ({error!r}). "
            "Reinstall it, uninstall it, or set hardware.kernels=plain."
        ) from error

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        result: Tensor | tuple[Tensor, ...] = function(q[None], k[None], v[None])
        batch = result[0] if isinstance(result, tuple) else result  # 4, and older builds of 3, add the log-sum-exp
        return batch[0].contiguous()

    return DenseAttention(package.name, attend)


def _cudnn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return sdpa(q, k, v)
