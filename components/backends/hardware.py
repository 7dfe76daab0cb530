"""This module has the `hardware` group: where a run computes, in what precision, and where its large models wait."""

import ctypes
import importlib.util
import platform
from dataclasses import dataclass, field
from typing import Annotated, Literal

from components.system.errors import RequestError, ResourceError
from components.system.fields import Kind

MAX_DEVICES = 64

LargeModel = Literal["text_encoder", "transformer", "vae"]
Placement = Literal["resident", "staged", "streamed"]
PlacementChoice = Literal["auto", "resident", "staged", "streamed"]
DenseKernelName = Literal["flash_attention_4", "flash_attention_3", "cudnn", "sdpa"]


@dataclass(frozen=True)
class PlacementChoices:
    text_encoder: PlacementChoice = "auto"
    transformer: PlacementChoice = "auto"
    vae: PlacementChoice = "auto"


@dataclass(frozen=True)
class Holding:
    """Says where one large model's layers are.

    Resident ones stay on the device. Staged ones are all on it during their stage, and streamed ones one at a time;
    otherwise both wait in host memory, or on disk without `on_host`. The first `kept_share` of a streamed model's
    layers stay on the device from their first use on, as resident ones do. With `for_one_stage`, which only MLX
    follows, they leave it when their stage ends.
    """

    placement: Placement
    on_host: bool = False
    kept_share: float = 0.0
    for_one_stage: bool = False

    @property
    def reads_every_step(self) -> bool:
        return self.placement == "streamed" and not self.on_host

    def kept_layers(self, layers: int) -> int:
        return layers if self.placement == "resident" else int(self.kept_share * layers + 1e-9)


Holdings = dict[LargeModel, Holding]


def keeps_small_models(holdings: Holdings) -> bool:
    """Says whether small models, such as the vision tower, outlive a request. They do if the video decoder does."""
    return holdings["vae"].placement == "resident" or holdings["vae"].on_host


@dataclass(frozen=True)
class Hardware:
    backend: Literal["torch", "mlx"]
    device: Literal["cpu", "cuda", "metal"]
    dtype: Literal["bfloat16", "float32"]
    kernels: Literal["fast", "plain"] = "fast"
    fuse_passes: bool = True  # with fast kernels; without it only attention has them
    placement: PlacementChoices | PlacementChoice = "auto"
    memory_gib: float | None = None  # what a plan may use, in place of what is found
    host_memory_gib: float | None = None
    assumed_memory_gib: Annotated[float | None, Kind.RESOLVED] = None  # for a dry run, which looks at no device
    default_canvas_limit: Annotated[tuple[int, int] | None, Kind.RESOLVED] = None  # replaces a model's larger default
    # Cache keys hold the repr. Of the fields below, they get only what `rounding_choices` gives.
    devices: Annotated[int | tuple[int, ...], Kind.RESOLVED] = field(default=1, repr=False)  # a count, or indices
    split: Annotated[Literal["auto", "clip", "jobs"], Kind.RESOLVED] = field(default="auto", repr=False)
    dense_attention: Literal["auto", DenseKernelName] = field(default="auto", repr=False)
    wire_memory: Annotated[bool, Kind.CIRCUMSTANCE] = field(default=True, repr=False)  # on Metal

    def __post_init__(self) -> None:
        if (self.backend, self.device) in (("torch", "metal"), ("mlx", "cuda")):
            raise RequestError(f"hardware.backend={self.backend} does not run on hardware.device={self.device}.")
        if any(not 0 < gib < 2**20 for gib in (self.memory_gib, self.host_memory_gib) if gib is not None):
            raise RequestError("hardware.memory_gib and hardware.host_memory_gib must be positive numbers of GiB.")
        count = self.devices if isinstance(self.devices, int) else len(self.devices)
        if not 0 < count <= MAX_DEVICES or len(set(self.cards)) < count or min(self.cards) < 0:
            raise RequestError(
                f"hardware.devices is a count from 1 to {MAX_DEVICES}, or a list of different indices such as [2,3]."
            )
        if self.backend == "mlx" and self.cards != (0,):
            raise RequestError("MLX runs on one device. Leave hardware.devices at 1.")
        if self.device != "cuda" and self.dense_attention not in ("auto", "sdpa"):
            raise RequestError(f"hardware.dense_attention={self.dense_attention} needs an NVIDIA GPU. Use auto.")

    @property
    def cards(self) -> tuple[int, ...]:
        return tuple(range(self.devices)) if isinstance(self.devices, int) else self.devices

    @property
    def ranks(self) -> int:
        """Returns how many devices work on one clip."""
        return 1 if self.split == "jobs" else len(self.cards)

    @property
    def rounding_choices(self) -> tuple[object, ...]:
        """Returns the number of ranks and the dense kernel, if not the default. Each changes a clip's last bits."""
        return tuple(choice for choice in (self.ranks, self.dense_attention) if choice not in (1, "auto"))

    @property
    def placements(self) -> PlacementChoices:
        choice = self.placement
        return PlacementChoices(choice, choice, choice) if isinstance(choice, str) else choice

    @property
    def shares_host_memory(self) -> bool:
        return self.device != "cuda"

    @property
    def item_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2


def require_hardware(hardware: Hardware, name: str | None) -> None:
    """Raises ResourceError if a driver, a device or a package is missing. It imports no framework to find out."""
    absent = f"hardware={name} needs {{}}. Use dry_run=true to see its plan, or hardware={{}} to run here."
    if hardware.device == "cuda":
        try:
            driver = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            lacking = (
                "an NVIDIA GPU, and this machine has no driver for one. Install NVIDIA's driver (on Ubuntu: sudo "
                "ubuntu-drivers install), or start the container with --gpus all"
            )
            raise ResourceError(absent.format(lacking, "cpu")) from error
        if last := max(hardware.cards):
            found = ctypes.c_int(0)
            if not (driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(found))) and found.value <= last:
                raise ResourceError(
                    f"hardware.devices asks for GPU {last}, counting from 0, and only {found.value} can be seen. "
                    "Lower it, or check CUDA_VISIBLE_DEVICES."
                )
    if hardware.device == "metal" and (platform.system(), platform.machine()) != ("Darwin", "arm64"):
        raise ResourceError(absent.format("a Mac with Apple Silicon and a native Python", "mlx_cpu"))
    if hardware.backend == "mlx" and not all(map(importlib.util.find_spec, ("mlx", "mlx_vlm"))):
        raise ResourceError(f"hardware={name} needs MLX and mlx-vlm. Install them with: pip install 'h3run[mlx]'")


@dataclass(frozen=True)
class Device:
    """Describes the device that was found at run time."""

    name: str
    memory_bytes: int
    capability: float | None = None  # CUDA's compute capability
