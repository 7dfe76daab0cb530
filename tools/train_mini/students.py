"""Few-step students of `mini`: each is fine-tuned on its own sampling paths, with its own schedule and attention."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from tools.train_mini import network
from tools.train_mini.base import backward_batch
from tools.train_mini.dataset import Requests
from tools.train_mini.loop import Plan, train
from tools.train_mini.network import Weights
from tools.train_mini.rollouts import Ladder, Rollouts, Steering

BATCH, RANK = 8, 16
LINEARS = ("to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2")
# Whole-tensor deltas act directly, not through a factor, so they are trained at a fraction of the rate.
DELTA_RATE = 0.1


@dataclass(frozen=True)
class Student:
    ladders: tuple[tuple[int, ...], ...]  # unshifted positions in thousandths
    video_shift: float
    sparsity: float | None
    steering: Steering
    plan: Plan


V1_RUNGS, V2_RUNGS = (999, 749, 500, 250), (999, 874, 749, 624, 500, 375, 250, 125)
TURBO_LADDERS = tuple(range(1000, 0, -125)), tuple(range(1000, 0, -250))
FAST = Student((V2_RUNGS,), 10.0, 0.8, Steering(0.05, 0.2), Plan({200: 8e-4, 1100: 0}))
TURBO = Student(TURBO_LADDERS, 6.0, None, Steering(0.05, 0.2), Plan({100: 1.5e-3, 600: 0}))
DENSE = Student((V1_RUNGS,), 12.0, None, Steering(0.1, 0.2), Plan({100: 1.5e-3, 500: 0}))
SPARSE = Student((V1_RUNGS,), 12.0, 0.9, Steering(0.12, 0.2), Plan({400: 3e-3, 1800: 0}))


def closed_gates() -> Weights:
    shape = network.HEADS * network.HEAD_DIM, network.HIDDEN
    return {f"transformer_blocks.{index}.{network.GATE}": torch.zeros(shape) for index in range(network.BLOCKS)}


def new_pairs(base: Weights, modules: tuple[str, ...]) -> Weights:
    generator = torch.Generator().manual_seed(0)
    pairs = {}
    for name, weight in base.items():
        if (module := name.removesuffix(".weight")).endswith(modules):
            outputs, inputs = weight.shape
            pairs[f"{module}.lora_A.weight"] = torch.randn(RANK, inputs, generator=generator) / inputs**0.5
            pairs[f"{module}.lora_B.weight"] = torch.zeros(outputs, RANK)
    return pairs


def new_deltas(base: Weights) -> Weights:
    """What the released FastH3 adapters change whole: the top-level layers, the AdaLN biases and the norms."""
    deltas = {}
    for name, weight in base.items():
        module, kind = name.rsplit(".", 1)
        top_level = not name.startswith(("transformer_blocks.", "token_refiner."))
        if top_level or kind == "bias" or (name.startswith("transformer_") and module.endswith(("norm1", "norm2"))):
            deltas[f"{module}.diff_b" if kind == "bias" else f"{module}.diff"] = torch.zeros(weight.shape)
    return deltas


def merged(base: Weights, adapter: Weights) -> Weights:
    weights = {name: weight.float() for name, weight in base.items()}
    for name, tensor in adapter.items():
        module, kind = name.removesuffix(".weight").rsplit(".", 1)
        target = f"{module}.bias" if kind == "diff_b" else f"{module}.weight"
        if kind == "set_weight":
            weights[target] = tensor
        elif kind == "lora_A":
            weights[target] = weights[target] + adapter[f"{module}.lora_B.weight"] @ tensor
        elif kind != "lora_B":
            weights[target] = weights[target] + tensor
    return weights


@dataclass(frozen=True)
class School:
    work: Path
    base: Weights
    requests: Requests

    def teach(self, name: str, student: Student, trained: Weights, assemble: Callable[[], Weights]) -> None:
        keep = None if student.sparsity is None else network.kept_tiles(student.sparsity)
        ladders = [Ladder(rungs, student.video_shift) for rungs in student.ladders]
        rollouts = Rollouts(self.requests, ladders, keep, student.steering)
        for tensor in trained.values():
            tensor.requires_grad_()

        def backward(step: int, rng: random.Random) -> float:
            return backward_batch(assemble(), lambda stored, _: rollouts.loss(stored, rng), BATCH)

        train(self.work / f"{name}.pt", trained | rollouts.state, student.plan, backward)

    def checkpoint(self, name: str, student: Student) -> Weights:
        weights = {key: weight.float().clone() for key, weight in self.base.items()} | closed_gates()
        self.teach(name, student, weights, lambda: weights)
        return network.as_stored(weights)

    def turbo(self, name: str, student: Student) -> Weights:
        pairs = new_pairs(self.base, LINEARS)
        self.teach(name, student, pairs, lambda: merged(self.base, pairs))
        return pairs

    def fastvideo(self, name: str, student: Student) -> Weights:
        trained = new_pairs(self.base, (*LINEARS, "adaln_proj.linear")) | new_deltas(self.base)
        if student.sparsity is not None:
            trained |= {key.replace(".weight", ".set_weight"): gate for key, gate in closed_gates().items()}

        def adapter() -> Weights:
            return {key: tensor * DELTA_RATE if ".diff" in key else tensor for key, tensor in trained.items()}

        self.teach(name, student, trained, lambda: merged(self.base, adapter()))
        return adapter()
