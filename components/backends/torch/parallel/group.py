"""This module has the process group of the ranks that work on one clip, and its few collectives."""

import math
import time
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from components.system.errors import ResourceError

TIMEOUT = timedelta(days=1)  # The process that started the ranks ends a stall, since it can tell whose it is.
TRIAL_BYTES = {"cpu": 8 << 20, "cuda": 256 << 20}


class Group:
    """Sends tensors between the ranks.

    They travel as bytes, since gloo refuses some dtypes. Sizes count elements, and may be unequal or zero.
    """

    def __init__(self, rank: int, size: int, meeting: Path, device: torch.device) -> None:
        """Joins the other ranks through the file `meeting`, because a TCPStore listens on every interface."""
        self.rank, self.size, self.device = rank, size, device
        self.collectives = self.exchanged_bytes = 0
        on_cuda = device.type == "cuda"
        dist.init_process_group(
            "nccl" if on_cuda else "gloo",
            store=dist.FileStore(str(meeting), size),  # type: ignore[attr-defined]
            rank=rank,
            world_size=size,
            timeout=TIMEOUT,
            device_id=device if on_cuda else None,
        )
        self.total(0)  # NCCL takes its buffers at the first use, and the plan must know what memory is left

    def exchange(self, sent: Tensor, sent_sizes: Sequence[int], received_sizes: Sequence[int]) -> Tensor:
        """Sends each rank its run of the flat tensor `sent`, and returns a run from each."""
        self.exchanged_bytes += (sum(sent_sizes) - sent_sizes[self.rank]) * sent.itemsize
        return self._all_to_all(sent, sent_sizes, received_sizes)

    def gather(self, entries: Tensor, counts: Sequence[int]) -> Tensor:
        """Returns all the ranks' entries along axis 0 on rank 0, and none on the others. Each rank has its count."""
        entry, nothing = math.prod(entries.shape[1:]), [0] * self.size
        sizes = nothing if self.rank else [count * entry for count in counts]
        return self._all_to_all(entries.flatten(), [entries.numel(), *nothing[1:]], sizes).view(-1, *entries.shape[1:])

    def all_gather(self, entries: Tensor, counts: Sequence[int]) -> Tensor:
        """Returns all the ranks' entries along axis 0, on every rank."""
        entry = math.prod(entries.shape[1:])
        copies, sizes = entries.flatten().repeat(self.size), [count * entry for count in counts]
        return self._all_to_all(copies, [entries.numel()] * self.size, sizes).view(-1, *entries.shape[1:])

    def total(self, value: float) -> float:
        """Returns the sum over all ranks. It is the same to the last bit on each, so that they can decide by it."""
        copies, ones = torch.full((self.size,), value, dtype=torch.float64, device=self.device), [1] * self.size
        return math.fsum(self._all_to_all(copies, ones, ones).tolist())

    def bandwidth(self) -> float:
        """Returns the bytes a second that this rank sends to the others while all of them do."""
        sizes = [TRIAL_BYTES[self.device.type] // self.size] * self.size
        sent, seconds = torch.full((sum(sizes),), self.rank, dtype=torch.uint8, device=self.device), []
        for _ in range(5):
            self.total(0)
            start = time.perf_counter()
            received = self._all_to_all(sent, sizes, sizes).view(self.size, -1)
            self.total(0)
            seconds.append(time.perf_counter() - start)
        if not all(bool((run == rank).all()) for rank, run in enumerate(received)):
            raise ResourceError("What one device sent arrived changed at another. Try NCCL_P2P_DISABLE=1.")
        return sum(sizes[1:]) / min(seconds)

    def _all_to_all(self, sent: Tensor, sent_sizes: Sequence[int], received_sizes: Sequence[int]) -> Tensor:
        self.collectives += 1
        received = sent.new_empty(sum(received_sizes))
        incoming, outgoing = ([size * sent.itemsize for size in sizes] for sizes in (received_sizes, sent_sizes))
        dist.all_to_all_single(received.view(torch.uint8), sent.view(torch.uint8), incoming, outgoing)
        return received
