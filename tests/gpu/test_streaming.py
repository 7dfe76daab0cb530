"""Streamed layers: a race would hand the device weights that have not arrived, or that are already overwritten."""

import pytest
import torch

from components.backend import Weights
from components.hardware import Holding
from components.torch_backend.layers import Layers

NAMES = [str(index) for index in range(12)]
LAYER_ELEMENTS = 2**24
HOLDINGS = [Holding("resident"), *(Holding(p, on_host) for p in ("staged", "streamed") for on_host in (False, True))]


def read(name: str) -> Weights:
    return {"weight": torch.full((LAYER_ELEMENTS,), float(name))}


@pytest.mark.parametrize("busy_cycles", [0, 10**8], ids=["copies are slower", "computing is slower"])
@pytest.mark.parametrize("holding", HOLDINGS)
def test_each_layer_is_whole_when_it_is_used(cuda: torch.device, holding: Holding, busy_cycles: int) -> None:
    layers = Layers(NAMES, read, lambda weights: weights["weight"], cuda, holding)
    for _ in range(2):
        extremes = []
        for weight in layers:
            torch.cuda._sleep(busy_cycles)  # type: ignore[no-untyped-call]
            extremes.append(torch.stack(tuple(weight.aminmax())))
        layers.release()
        assert torch.stack(extremes).tolist() == [[index, index] for index in range(len(NAMES))]


def test_streaming_holds_only_a_few_layers(cuda: torch.device) -> None:
    layers = Layers(NAMES, read, lambda weights: weights["weight"], cuda, Holding("streamed", on_host=True))
    layers.occupy()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for _ in layers:
        torch.cuda._sleep(10**8)  # type: ignore[no-untyped-call]
    assert torch.cuda.memory_reserved() - before <= 4 * (4 * LAYER_ELEMENTS)
