"""`Ranks` is what the stages ask of the devices that work on one clip. This module answers for a single device."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from components.backends.protocol import Array, Backend, Conditioning, Predictor, Tick, Transformer, VideoDecoder
from components.h3.attention import AttentionPolicy
from components.h3.layout import Floats, Layout

Value = TypeVar("Value")


class ShareOfForward(NamedTuple):
    predictor: Predictor
    generated_rows: tuple[slice, ...]  # this rank's rows of the audio, unless that is given, and of the video
    magnitude: Callable[[Array], float]  # the sum of absolute values, over all the ranks


class Ranks:
    rank, size = 0, 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def exchanged_bytes(self) -> int:
        """Returns how much this rank has sent around attention in this job."""
        return 0

    def start_job(self, decodes: bool) -> None:
        """Gets ready for a job, in which the video decoder runs if `decodes` is set."""

    def hand_on(self, value: Value) -> Value:
        """Returns the first rank's value on every rank. The others wait for it."""
        return value

    def from_first(self, compute: Callable[[], Value]) -> Value:
        """Calls `compute` on the first rank only, and returns its result on every rank."""
        return self.hand_on(compute() if self.is_first else None)  # type: ignore[return-value]

    def go_on_together(self) -> None:
        """Holds the other ranks until the first gets here. Each stretch of collectives starts with this.

        So they wait on a pipe, where a cancellation can reach them, and not in a collective, which spins on a GPU.
        """
        self.hand_on(None)

    def warm_up(self, transformer: Transformer, layout: Layout, attention: AttentionPolicy) -> None:
        transformer.warm_up(layout, attention)

    def share_of_forward(
        self, transformer: Transformer, conditioning: Conditioning, backend: Backend
    ) -> ShareOfForward:
        layout = conditioning.layout
        audio, video = slice(layout.audio_start, layout.video_start), slice(layout.video_start, layout.rows)
        generated_rows = (video,) if layout.holds_audio else (audio, video)
        return ShareOfForward(self._predictor(transformer, conditioning), generated_rows, backend.magnitude)

    def decode(self, decoder: VideoDecoder, latents: Floats, tick: Tick) -> Iterator[NDArray[np.uint8]]:
        """Yields the chunks of frames on the first rank. The others do their share, and yield nothing."""
        return decoder.decode(latents, tick)

    def _predictor(self, transformer: Transformer, conditioning: Conditioning) -> Predictor:
        return transformer.predictor(conditioning)
