"""This module says what a back end must offer, runs one forward through it, and reports its fallbacks.

An `Array` stays on the device. Other values cross over as NumPy arrays, or as CPU tensors where BF16 is needed.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from components.backends.hardware import Device, Holding
from components.h3.attention import AttentionPolicy
from components.h3.config import PATCH_WIDTH, TransformerConfig
from components.h3.layout import Floats, Layout
from components.h3.prompt import PromptTokens
from components.weights.formats.parts import Part

if TYPE_CHECKING:
    from torch import Tensor


Array = Any  # a back end's own float32 array, which supports `+` and `*`
Weights = dict[str, "Tensor"]
Tick = Callable[[int, int], None]  # (done, total)
Seen = tuple[Array, list[Array]]  # the pictures' embeddings, and what is added to them after each of the first layers
Blocks = Callable[[Array, int], Iterator[Array]]  # like `Predictor.blocks`
Trial = tuple[str, Callable[[], str]]  # a name, and a check that returns a finding or raises ResourceError


class WeightFormat(Protocol):
    """Stores a block's matrices in one format. Its back end also asks it for the layers that multiply by them."""

    def pack(self, weight: Tensor) -> Weights:
        """Rounds some float32 rows of a matrix. Each part has one entry along axis 0 for each row."""

    def unpack(self, parts: Weights) -> Tensor:
        """Returns the float32 values that the parts stand for."""


@dataclass(frozen=True)
class ModulationTable:
    """Holds all that the AdaLN weights contribute to a run. A scale s is used as 1 + s."""

    blocks: Tensor  # [step, block, Slot, (shift, scale, gate) of attention and then of the MLP, hidden]
    final: Tensor  # [step, (video, audio), (shift, scale), hidden]
    head_weights: Tensor | None = None  # of a PDD student: [step, (video, audio), head]


@dataclass(frozen=True)
class Conditioning:
    """Holds everything that stays the same through the steps of one request."""

    layout: Layout
    attention: AttentionPolicy
    text: Tensor  # [text rows, text_dim]
    given: list[Floats]  # each given block's rows, already noised: [rows, 96] of video or [rows, 32] of audio
    modulation: ModulationTable

    @property
    def steps(self) -> int:
        return len(self.modulation.final)


class Predictor(Protocol):
    """Runs a forward as `embed`, `blocks` and then `heads`, so that the caller can watch the blocks or skip them."""

    def embed(self, video: Array, audio: Array) -> Array:
        """Returns the whole packed sequence, as [rows, hidden]."""

    def blocks(self, x: Array, step: int) -> Iterator[Array]:
        """Yields the sequence after each block in turn. It may be `x` itself, changed in place."""

    def heads(self, x: Array, step: int) -> tuple[Array, Array]:
        """Returns the velocities of the generated video and audio rows."""

    def kernels(self) -> dict[str, str]:
        """Names what really ran as `attention`, `dense_attention`, `linear` and `passes`."""

    def exact_share(self) -> float | None:
        """Returns the share of key blocks that Sol read exactly, if Sol ran."""


class Releasable(Protocol):
    def release(self) -> None:
        """Leaves the device at the end of its stage, unless it is resident. It stays usable."""


@runtime_checkable
class KeepsShare(Protocol):
    def keep_share(self, share: float) -> None:
        """Changes the share of a streamed model's layers that stay on the device, without loading it again."""


class Preloadable(Releasable, Protocol):
    def preload(self) -> None:
        """Reads the weights that its holding keeps from one request to the next."""


class Transformer(Releasable, Protocol):
    def occupy(self, tick: Tick) -> None:
        """Loads the weights that its holding keeps on the device or on the host."""

    def warm_up(self, layout: Layout, attention: AttentionPolicy) -> None:
        """Compiles and checks any kernels that this request will use."""

    def predictor(self, conditioning: Conditioning) -> Predictor: ...


class TextEncoder(Preloadable, Protocol):
    def encode(self, tokens: PromptTokens, seen: Seen | None, tick: Tick) -> Tensor:
        """Returns the hidden state after layer 50, on the CPU. `seen` is the vision tower's output for any pictures."""


class VideoDecoder(Preloadable, Protocol):
    def decode(self, latents: Floats, tick: Tick) -> Iterator[NDArray[np.uint8]]:
        """Decodes [24, T, h, w] latents in the VAE's scale to successive chunks of [frames, height, width, 3]."""

    def kernels(self) -> dict[str, str]:
        """Names what really ran as `decoder`."""


class Backend(Protocol):
    """Builds each model on one device. It is made from a `Hardware`, and raises ResourceError if that is missing."""

    device: Device
    merge_device: str  # the torch device on which weights are summed and packed

    def import_libraries(self) -> None:
        """Imports the encoders' and decoders' libraries, so that a broken one fails early and no stage times it."""

    def try_device(self, config: TransformerConfig, weight_format: Any) -> None:
        """Launches one of each kind of kernel, so that a machine which cannot build them fails before any download."""

    def unquantized(self) -> WeightFormat: ...

    def transformer(
        self, config: TransformerConfig, read_unit: Callable[[str], Weights], weight_format: Any, holding: Holding
    ) -> Transformer:
        """Builds the transformer. `read_unit` gives one of `config.units` on the CPU.

        A matrix `m` arrives as `m.<part>` for each part that `pack` made, with `m.down` [r, in] and `m.up` [out, r]
        beside them if an adapter is to be added at run time. Every other tensor is float32.
        """

    def text_encoder(self, part: Part, holding: Holding) -> TextEncoder: ...

    def video_decoder(self, part: Part, holding: Holding, fp8: bool = False) -> VideoDecoder: ...

    def tiny_decoder(self, part: Part) -> VideoDecoder:
        """Loads TAEH3, which takes the transformer's latents as they are."""

    def vision_tower(self, part: Part) -> Callable[[PromptTokens], Seen]:
        """Returns a function that, like those below, holds its weights on the device for as long as it is kept."""

    def picture_encoder(self, part: Part) -> Callable[[Floats], Floats]:
        """Returns a function from normalised [n, 3, H, W] pixels to [n, 48, H/16, W/16] means and log-variances."""

    def video_encoder(self, part: Part) -> Callable[[Floats], Floats]:
        """Returns the same kind of function for one chunk of a video, from [3, 17, H, W] to [48, 5, H/16, W/16]."""

    def audio_encoder(self, part: Part) -> Callable[[Floats], Floats]:
        """Returns a function from [2, 800 A] samples to the [2, 32, A] means of their latents, in the VAE's scale."""

    def audio_decoder(self, part: Part) -> Callable[[Floats], Floats]:
        """Returns a function from [2, 32, A] latents in the VAE's scale to [2, samples]."""

    def trials(self, weight_format: Any, policy: AttentionPolicy) -> Iterator[Trial]:
        """Yields the doctor's checks, which run at the released widths. One that fails names the way out."""

    def to_device(self, values: Floats) -> Array: ...

    def to_numpy(self, values: Array) -> Floats: ...

    def all_finite(self, values: Array) -> bool:
        """Says whether the values are free of NaN and Inf. It waits for them, so it also ends a step."""

    def magnitude(self, values: Array) -> float:
        """Returns the sum of absolute values, in float32."""

    def awake(self) -> AbstractContextManager[None]:
        """Keeps the machine from going to sleep for being idle."""

    def wired(self, planned_bytes: int) -> AbstractContextManager[None]:
        """Keeps so much of the device's memory from being paged out, on a system that would do that."""

    def is_out_of_memory(self, error: Exception) -> bool: ...

    def advice_for(self, error: Exception) -> str | None:
        """Returns the cause and the way out, if the error is a known fault of the device rather than a bug."""

    def free_unused(self) -> None:
        """Gives the memory that the allocators have cached back to the system."""

    def reset_peak(self) -> None: ...

    def peak_bytes(self) -> int:
        """Waits for the device and returns its peak memory, or zero where that is not counted apart from the host's."""

    def peak_reserved_bytes(self) -> int:
        """Returns the peak with the freed memory that the allocator keeps, which is nearer to the driver's figure."""


def forward(
    predictor: Predictor,
    video: Array,
    audio: Array,
    step: int,
    after_block: Callable[[], None] = lambda: None,
    blocks: Blocks | None = None,
) -> tuple[Array, Array]:
    """Returns the velocities of both streams. `blocks` stands in for the predictor's own, so that it can skip some."""
    for x in (blocks or predictor.blocks)(predictor.embed(video, audio), step):  # noqa: B007
        after_block()
    return predictor.heads(x, step)


def input_layer(rows: Floats) -> str:
    """Names the transformer's input projection that takes rows of this width."""
    return "video_in" if rows.shape[1] == PATCH_WIDTH else "audio_in"


class Reporter(Protocol):
    """Lets long work report to the user. A tick may raise, which cancels the work."""

    def note(self, message: str) -> None: ...

    def warn(self, message: str) -> None: ...

    def tick(self, done: int, total: int) -> None: ...


# It is outside `logging`'s tree of names, so a calling program's levels and handlers neither silence nor repeat it.
_LOGGER = logging.Logger("h3run fallbacks")


def report_fallback(message: str) -> None:
    """Says what failed and what runs in its place. Outside a job, this goes to standard error."""
    _LOGGER.handle(logging.makeLogRecord({"msg": message, "levelno": logging.WARNING}))


@contextmanager
def fallbacks_reported_to(warn: Callable[[str], None]) -> Iterator[None]:
    """Hands each report that is made inside the block to `warn`."""

    def divert(record: logging.LogRecord) -> bool:
        warn(record.getMessage())
        return False

    _LOGGER.addFilter(divert)
    try:
        yield
    finally:
        _LOGGER.removeFilter(divert)
