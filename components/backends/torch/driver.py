"""This module finds the GPU, or the reason that PyTorch cannot use one."""

import ctypes
import warnings

import torch

from components.backends.hardware import Device
from components.system.errors import ResourceError

Version = tuple[int, int]


def find_gpu(index: int | None = None) -> Device:
    """Describes the current GPU. With `index`, it first makes that GPU this thread's device."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # the error below says it in one line
        if not torch.cuda.is_available():
            raise ResourceError(
                f"This hardware option needs CUDA, but {why_no_gpu(torch.version.cuda, driver_version())}. "
                "Use dry_run=true to see the plan, or hardware=cpu."
            )
    if index is not None:
        torch.cuda.set_device(index)
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    free, _ = torch.cuda.mem_get_info()
    return Device(properties.name, free + torch.cuda.memory_reserved(), properties.major + properties.minor / 10)


def driver_version() -> Version:
    """Returns the newest CUDA version that the installed driver runs, or (0, 0) without a driver."""
    version = ctypes.c_int(0)
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 0, 0
    return version.value // 1000, version.value % 1000 // 10


def why_no_gpu(built_for: str | None, driver: Version) -> str:
    """Gives the likely reason that PyTorch sees no GPU, as the second half of a sentence."""
    if built_for is None:
        return "this PyTorch was built without CUDA. Install the CUDA build that pytorch.org lists for your driver"
    major, minor = driver
    if 0 < major < int(built_for.split(".")[0]):  # a driver runs every release of its own major version
        return (
            f"the NVIDIA driver is too old: it runs CUDA {major}.{minor}, and this PyTorch was built for {built_for}. "
            f"Update the driver, or install a PyTorch built for CUDA {major}"
        )
    return "no NVIDIA GPU was found"
