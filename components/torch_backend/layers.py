"""A stack of layers whose weights are on the device for good, for one stage, or one layer at a time."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

import torch

from components.backend import Tick, Weights
from components.hardware import Holding

Layer = TypeVar("Layer")


def to_device(weights: Weights, device: torch.device) -> Weights:
    return {name: tensor.to(device, non_blocking=True) for name, tensor in weights.items()}


class Layers(Generic[Layer]):
    """Iterating gives each layer in turn, built by `build` from weights that are on the device."""

    def __init__(
        self,
        names: Sequence[str],
        read: Callable[[str], Weights],
        build: Callable[[Weights], Layer],
        device: torch.device,
        holding: Holding,
    ) -> None:
        self.names, self.read, self.build, self.device, self.holding = names, read, build, device, holding
        self.on_host: dict[str, Weights] = {}
        self.on_device: list[Layer] = []
        self.copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]

    def __iter__(self) -> Iterator[Layer]:
        if self.holding.placement == "streamed":
            return map(self.build, self._stream(self.names))
        self.occupy()
        return iter(self.on_device)

    def occupy(self, tick: Tick = lambda done, total: None) -> None:
        if self.holding.placement != "streamed":
            for weights in self._stream(self.names[len(self.on_device) :]):
                self.on_device.append(self.build(weights))
                tick(len(self.on_device), len(self.names))
        else:
            self.preload(tick)

    def preload(self, tick: Tick = lambda done, total: None) -> None:
        if self.holding.placement == "resident":
            self.occupy(tick)
        for done, name in enumerate(self.names if self.holding.on_host else (), 1):
            self._from_host(name)
            tick(done, len(self.names))

    def release(self) -> None:
        if self.holding.placement != "resident":
            self.on_device = []

    def _from_host(self, name: str) -> Weights:
        weights = self.on_host.get(name) or self.read(name)
        if self.copy_stream is not None:
            weights = {key: tensor.pin_memory() for key, tensor in weights.items()}  # free if already pinned
        if self.holding.on_host:
            self.on_host[name] = weights
        return weights

    def _stream(self, names: Sequence[str]) -> Iterator[Weights]:
        if self.copy_stream is None:
            return (to_device(self._from_host(name), self.device) for name in names)
        return self._prefetch(names, self.copy_stream)

    def _prefetch(self, names: Sequence[str], copy_stream: torch.cuda.Stream) -> Iterator[Weights]:
        """Read and copy each layer on another thread and stream while the one before it computes.

        A copy waits until the layer two before it is done. That bounds the layers on the device, and lets PyTorch's
        host allocator recycle a ring of two or three layers' pinned buffers when the stack is not kept on the host.
        """
        compute_stream = torch.cuda.current_stream(self.device)

        def fetch(name: str, room: torch.cuda.Event) -> tuple[Weights, torch.cuda.Event]:
            weights = self._from_host(name)
            room.synchronize()
            with torch.cuda.stream(copy_stream):
                return to_device(weights, self.device), copy_stream.record_event()

        with ThreadPoolExecutor(1) as worker:
            pending = [worker.submit(fetch, name, compute_stream.record_event()) for name in names[:1]]
            for index in range(len(names)):
                if index + 1 < len(names):
                    pending.append(worker.submit(fetch, names[index + 1], compute_stream.record_event()))
                weights, copied = pending.pop(0).result()
                compute_stream.wait_event(copied)
                for tensor in weights.values():
                    tensor.record_stream(compute_stream)
                yield weights
