"""What a back end must offer. Values cross this boundary as NumPy arrays, or as CPU tensors where BF16 is needed."""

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

# It is outside `logging`'s tree of names, so a calling program's levels and handlers neither silence nor repeat it.
_LOGGER = logging.Logger("h3run fallbacks")


class Reporter(Protocol):
    """How long work tells its user of itself. A tick may raise, which cancels the work."""

    def note(self, message: str) -> None: ...

    def warn(self, message: str) -> None: ...

    def tick(self, done: int, total: int) -> None: ...


class WeightFormat(Protocol):
    """How a block's matrices are stored. Its back end also asks it for the layers that multiply by them."""

    def pack(self, weight: Tensor) -> Weights:
        """Round some float32 rows of a matrix. Each part has one entry along axis 0 for each row."""

    def unpack(self, parts: Weights) -> Tensor:
        """The float32 values that the parts stand for."""


@dataclass(frozen=True)
class ModulationTable:
    """All that the AdaLN weights contribute to a run. A scale s is used as 1 + s."""

    blocks: Tensor  # [step, block, Slot, (shift, scale, gate) of attention and then of the MLP, hidden]
    final: Tensor  # [step, (video, audio), (shift, scale), hidden]
    head_weights: Tensor | None = None  # of a PDD student: [step, (video, audio), head]


@dataclass(frozen=True)
class Conditioning:
    """Everything that stays the same through the steps of one request."""

    layout: Layout
    attention: AttentionPolicy
    text: Tensor  # [text rows, text_dim]
    given: list[Floats]  # each given block's rows, already noised: [rows, 96] of video or [rows, 32] of audio
    modulation: ModulationTable

    @property
    def steps(self) -> int:
        return len(self.modulation.final)


class Predictor(Protocol):
    """A forward is `heads` of the last of `blocks` of `embed`. Blocks are watched or skipped from outside."""

    def embed(self, video: Array, audio: Array) -> Array:
        """The whole packed sequence, [rows, hidden]."""

    def blocks(self, x: Array, step: int) -> Iterator[Array]:
        """The sequence after each block in turn. It may be `x` itself, changed in place."""

    def heads(self, x: Array, step: int) -> tuple[Array, Array]:
        """The velocities of the generated video and audio rows."""

    def kernels(self) -> dict[str, str]:
        """What really ran as `attention`, `dense_attention`, `linear` and `passes`."""

    def exact_share(self) -> float | None:
        """The share of key blocks that Sol read exactly, if Sol ran."""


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
    """Which of the transformer's input projections takes rows of this width."""
    return "video_in" if rows.shape[1] == PATCH_WIDTH else "audio_in"


class Releasable(Protocol):
    def release(self) -> None:
        """Its stage is over: leave the device, unless it is resident. It stays usable."""


@runtime_checkable
class KeepsShare(Protocol):
    def keep_share(self, share: float) -> None:
        """Change the share of a streamed model's layers that stay on the device, without loading it again."""


class LargeModel(Releasable, Protocol):
    def preload(self) -> None:
        """Read the weights that its holding keeps from one request to the next."""


class Transformer(Releasable, Protocol):
    def occupy(self, tick: Tick) -> None:
        """Bring in the weights that its holding keeps on the device or on the host."""

    def warm_up(self, layout: Layout, attention: AttentionPolicy) -> None:
        """Compile and check any kernels that this request will use."""

    def predictor(self, conditioning: Conditioning) -> Predictor: ...


class TextEncoder(LargeModel, Protocol):
    def encode(self, tokens: PromptTokens, seen: Seen | None, tick: Tick) -> Tensor:
        """The hidden state after layer 50, on the CPU. `seen` is the vision tower's output, if there are pictures."""


class VideoDecoder(LargeModel, Protocol):
    def decode(self, latents: Floats, tick: Tick) -> Iterator[NDArray[np.uint8]]:
        """[24, T, h, w] in the VAE's own scale, to successive chunks of [frames, height, width, 3]."""

    def kernels(self) -> dict[str, str]:
        """What really ran as `decoder`."""


class Backend(Protocol):
    """Built from a `Hardware`. Building one raises ResourceError if its package or device is missing."""

    device: Device
    merge_device: str  # the torch device on which weights are summed and packed

    def import_libraries(self) -> None:
        """Those of the encoders and decoders: so that a broken one stops a run early, and no stage is timed with it."""

    def try_device(self, config: TransformerConfig, weight_format: Any) -> None:
        """Launch one of each kind of kernel, so that a machine which cannot build them fails before any download."""

    def unquantized(self) -> WeightFormat: ...

    def transformer(
        self, config: TransformerConfig, read_unit: Callable[[str], Weights], weight_format: Any, holding: Holding
    ) -> Transformer:
        """`read_unit` gives one of `config.units` on the CPU.

        A matrix `m` arrives as `m.<part>` for each part that `pack` made, with `m.down` [r, in] and `m.up` [out, r]
        beside them if an adapter is to be added at run time. Every other tensor is float32.
        """

    def text_encoder(self, part: Part, holding: Holding) -> TextEncoder: ...

    def video_decoder(self, part: Part, holding: Holding, fp8: bool = False) -> VideoDecoder: ...

    def tiny_decoder(self, part: Part) -> VideoDecoder:
        """TAEH3, which takes the transformer's latents as they are."""

    def vision_tower(self, part: Part) -> Callable[[PromptTokens], Seen]:
        """Like those below, it holds its weights on the device for as long as the function is kept."""

    def picture_encoder(self, part: Part) -> Callable[[Floats], Floats]:
        """Normalised [n, 3, H, W] pictures to the [n, 48, H/16, W/16] means and log-variances of their latents."""

    def video_encoder(self, part: Part) -> Callable[[Floats], Floats]:
        """The same for one chunk of a video: [3, 17, H, W] to [48, 5, H/16, W/16]."""

    def audio_encoder(self, part: Part) -> Callable[[Floats], Floats]:
        """[2, 800 A] samples to the [2, 32, A] means of their latents, in the VAE's own scale."""

    def audio_decoder(self, part: Part) -> Callable[[Floats], Floats]:
        """[2, 32, A] in the VAE's own scale, to [2, samples]."""

    def trials(self, weight_format: Any, policy: AttentionPolicy) -> Iterator[tuple[str, Callable[[], str]]]:
        """Named checks at the released widths. Each returns a finding, or raises ResourceError with the way out."""

    def to_device(self, values: Floats) -> Array: ...

    def to_numpy(self, values: Array) -> Floats: ...

    def all_finite(self, values: Array) -> bool:
        """Waits for the values, so it also ends a step."""

    def magnitude(self, values: Array) -> float:
        """The sum of absolute values, in float32."""

    def awake(self) -> AbstractContextManager[None]:
        """Inside it, the machine does not go to sleep for being idle."""

    def wired(self, planned_bytes: int) -> AbstractContextManager[None]:
        """Keeps so much of the device's memory from being paged out, on a system that would do that."""

    def is_out_of_memory(self, error: Exception) -> bool: ...

    def advice_for(self, error: Exception) -> str | None:
        """The cause and the way out, if it is a known fault of the device rather than a bug."""

    def free_unused(self) -> None:
        """Return what the allocators have cached to the system."""

    def reset_peak(self) -> None: ...

    def peak_bytes(self) -> int:
        """Waits for the device. Zero where its memory is not counted apart from the host's."""

    def peak_reserved_bytes(self) -> int:
        """The same, with the freed memory that the allocator keeps. This is nearer to what the driver reports."""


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
