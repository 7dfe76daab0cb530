"""The optimizer and the resumable training loop that every stage shares."""

import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tools.train_mini.network import FASTEST_DTYPE, Weights

SAVE_EVERY = 100


@dataclass(frozen=True)
class Plan:
    """A short warm-up, then learning rates joined by straight lines. Training ends at the last step named."""

    rates: dict[int, float]
    warmup: int = 20

    @property
    def steps(self) -> int:
        return max(self.rates)

    def rate_at(self, step: int) -> float:
        rate = float(np.interp(step, list(self.rates), list(self.rates.values())))
        return rate * min((step + 1) / self.warmup, 1)


def orthogonalized(matrix: Tensor) -> Tensor:
    """Muon's Newton-Schulz iteration, scaled to the size of a typical Adam update."""
    tall = matrix.shape[0] > matrix.shape[1]
    x: Tensor = (matrix.T if tall else matrix).to(FASTEST_DTYPE)
    x = x / (x.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return (x.T if tall else x).float() * 0.2 * math.sqrt(max(matrix.shape))


@torch.no_grad()
def update(weights: Weights, moments: dict[str, Tensor], step: int, rate: float) -> None:
    """Muon for the attention and feed-forward matrices, Adam for the rest."""
    torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
    for name, weight in weights.items():
        if (gradient := weight.grad) is None:
            continue
        first, second = moments[name]
        if weight.ndim == 2 and (".attn." in name or ".ff." in name):
            first.lerp_(gradient, 0.07)
            weight.mul_(1 - 0.02 * rate).sub_(orthogonalized(gradient.lerp(first, 0.93)), alpha=rate)
        else:
            first.lerp_(gradient, 0.1)
            second.lerp_(gradient.square(), 0.01)
            spread = (second / (1 - 0.99 ** (step + 1))).sqrt_().add_(1e-10)
            weight.addcdiv_(first, spread, value=-rate / (1 - 0.9 ** (step + 1)))
        weight.grad = None


def train(state: Path, weights: Weights, plan: Plan, backward: Callable[[int, random.Random], float]) -> None:
    """Train `weights` in place. `backward` fills their gradients from one batch and returns its loss.

    Each step is seeded by its number, so a run resumed from `state` sees the batches it would have seen.
    """
    start, moments = 0, {name: torch.zeros(2, *weight.shape) for name, weight in weights.items()}
    if state.exists():
        start, saved, moments = torch.load(state)
        for name, weight in weights.items():
            weight.data.copy_(saved[name])
    losses, began = [], time.monotonic()
    for step in range(start, plan.steps):
        rng = random.Random(f"{state.stem} {step}")
        torch.manual_seed(rng.getrandbits(32))
        losses.append(backward(step, rng))
        update(weights, moments, step, plan.rate_at(step))
        if (step + 1) % SAVE_EVERY == 0 or step + 1 == plan.steps:
            partial = state.with_suffix(".partial")
            torch.save((step + 1, {name: weight.detach() for name, weight in weights.items()}, moments), partial)
            partial.replace(state)
            loss, seconds = sum(losses) / len(losses), time.monotonic() - began
            print(f"{state.stem} {step + 1}/{plan.steps}: loss {loss:.5f}, {seconds:.0f} s", flush=True)
            losses.clear()
