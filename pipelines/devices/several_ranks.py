"""Several ranks can share a clip. Tensors go from device to device, and all else goes from the first by pipes."""

import pickle
from collections.abc import Iterator
from importlib import import_module
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from numpy.typing import NDArray

from components.backends import protocol
from components.backends.protocol import Backend, Conditioning, Tick
from components.backends.shares import within
from components.backends.torch import parallel
from components.backends.torch.parallel.group import Group
from components.backends.torch.parallel.ulysses import SharePredictor, warm_up_share
from components.backends.torch.transformer import Transformer
from components.h3.attention import AttentionPolicy
from components.h3.layout import Floats, Layout
from components.system.errors import Cancelled
from pipelines.devices.ranks import Ranks, ShareOfForward, Value

if TYPE_CHECKING:
    from components.backends.torch.decoders import VideoDecoder


class SeveralRanks(Ranks):
    def __init__(self, group: Group, pipes: list[Connection]) -> None:
        """The first rank has a pipe to each of the others, and each of them has one to the first."""
        self.group, self.rank, self.size, self._pipes = group, group.rank, group.size, pipes
        self.is_waiting = False  # for the first rank

    @property
    def exchanged_bytes(self) -> int:
        return self.group.exchanged_bytes

    def start_job(self, decodes: bool) -> None:
        self.group.exchanged_bytes = 0
        if decodes and not self.is_first:  # while the first rank imports its own libraries
            import_module(f"{parallel.__name__}.tiles")

    def hand_on(self, value: Value) -> Value:
        if self.is_first:
            message = pickle.dumps(value)
            for pipe in self._pipes:
                pipe.send_bytes(message)
            return value
        self.is_waiting = True
        received: Value = pickle.loads(self._pipes[0].recv_bytes())
        self.is_waiting = False
        if isinstance(received, Cancelled):
            raise received
        return received

    def try_collective(self) -> str:
        """Has all the ranks send to each other, and says how fast that was."""
        self.go_on_together()
        return f"each of {self.size} ranks sends {self.group.bandwidth() / 1e9:.2f} GB/s to the others, all at once"

    def warm_up(self, transformer: protocol.Transformer, layout: Layout, attention: AttentionPolicy) -> None:
        warm_up_share(cast(Transformer, transformer), layout, attention, self.group)

    def share_of_forward(
        self, transformer: protocol.Transformer, conditioning: Conditioning, backend: Backend
    ) -> ShareOfForward:
        whole = super().share_of_forward(transformer, conditioning, backend)
        predictor = cast(SharePredictor, whole.predictor)
        generated_rows = tuple(within(rows, predictor.share) for rows in whole.generated_rows)
        # Every rank gets the same sum, so that all of them skip the same steps.
        return ShareOfForward(predictor, generated_rows, lambda values: self.group.total(backend.magnitude(values)))

    def decode(self, decoder: protocol.VideoDecoder, latents: Floats, tick: Tick) -> Iterator[NDArray[np.uint8]]:
        from components.backends.torch.parallel.tiles import decode_share

        torch_decoder = cast("VideoDecoder", decoder)

        def decode_tiles(tiles: torch.Tensor, tick: Tick) -> list[torch.Tensor]:
            self.go_on_together()
            decoded = decode_share(torch_decoder, tiles, self.group)
            tick(1, 1)
            return decoded

        if self.is_first:
            yield from torch_decoder.decode(latents, tick, decode_tiles)
        else:
            for tiles in torch_decoder.tiles_by_chunk(latents):
                decode_tiles(tiles, lambda done, total: None)

    def _predictor(self, transformer: protocol.Transformer, conditioning: Conditioning) -> SharePredictor:
        return SharePredictor(cast(Transformer, transformer), conditioning, self.group)
