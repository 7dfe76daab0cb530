"""Sampling paths of `mini`, recorded once and shared by every student."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from tools.train_mini.base import Pair, shifted, velocity
from tools.train_mini.dataset import Requests
from tools.train_mini.files import write_tensors
from tools.train_mini.network import Weights

PATHS, STEPS, VIDEO_SHIFT = 448, 16, 12.0
SIGMAS = [shifted(1 - step / STEPS, VIDEO_SHIFT) for step in range(STEPS + 1)]


@torch.no_grad()
def write_paths(path: Path, weights: Weights, requests: Requests) -> None:
    """For each request and modality, the starting noise and then every step's velocity."""
    torch.manual_seed(0)
    video = torch.empty(PATHS, STEPS + 1, *requests[0].video.shape, dtype=torch.float16)
    audio = torch.empty(PATHS, STEPS + 1, *requests[0].audio.shape, dtype=torch.float16)
    for index in range(PATHS):
        request = requests[index]
        state = video[index, 0].normal_().float(), audio[index, 0].normal_().float()
        for step in range(STEPS):
            now, then = SIGMAS[step : step + 2]
            moves = velocity(weights, request, state, now, None)
            video[index, step + 1], audio[index, step + 1] = moves
            state = state[0] + (now[0] - then[0]) * moves[0], state[1] + (now[1] - then[1]) * moves[1]
    write_tensors(path, {"video": video, "audio": audio})


class Paths:
    def __init__(self, path: Path) -> None:
        tensors = load_file(path)
        self.records = tensors["video"], tensors["audio"]

    def state(self, index: int, modality: int, sigma: float) -> Tensor:
        """Where a path is at any noise level. Euler steps are straight, so this is exact between them too."""
        record = self.records[modality][index].float()
        levels = torch.tensor([pair[modality] for pair in SIGMAS]).clamp(min=sigma)
        return record[0] - torch.einsum("s,src->rc", levels.diff(), record[1:])

    def leap(self, index: int, now: tuple[float, float], then: tuple[float, float]) -> tuple[Pair, Pair]:
        """The state at `now`, and the velocity that reaches the state at `then` in one step."""
        states = [self.state(index, modality, now[modality]) for modality in range(2)]
        video, audio = ((self.state(index, m, then[m]) - states[m]) / (now[m] - then[m]) for m in range(2))
        return (states[0], states[1]), (video, audio)
