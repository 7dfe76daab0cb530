"""A clip split over two GPUs through NCCL, with the fast kernels. Under the interpreter, over two CPU processes."""

from pathlib import Path

import pytest
import torch

from tests.gpu.test_request import LATENT_TOLERANCE, PIXEL_TOLERANCE, distances, render


def test_two_ranks_render_what_one_does(device: torch.device, tmp_path: Path) -> None:
    if device.type == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    one = render(device, tmp_path / "one", "plain")
    two = render(device, tmp_path / "two", "fast", **{"hardware.devices": 2})
    assert two.record["kernels"]["attention"] == "sol in fp8 by triton"
    assert all(rank["exchanged_bytes"] for rank in two.record["devices"])
    latents, pixels = distances(two, one)
    assert latents < LATENT_TOLERANCE and pixels < PIXEL_TOLERANCE
