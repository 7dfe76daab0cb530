"""The second stage of `mini`: more flow matching, beside training on the ends of its own sampling paths."""

import random
from pathlib import Path

from torch import Tensor

from tools.train_mini import network
from tools.train_mini.base import VIDEO_SHIFT, backward_batch, flow_loss, shifted
from tools.train_mini.dataset import REQUESTS, Requests
from tools.train_mini.loop import Plan, train
from tools.train_mini.network import Weights
from tools.train_mini.rollouts import Ladder, Rollouts, Steering

PLAN = Plan({900: 1.2e-3, 2700: 0}, warmup=50)
FLOW_EXAMPLES, ROLLOUT_EXAMPLES = 5, 3
# By the last six of the 16 steps, noise no longer hides which clip it is. Longer strides lead up to them.
ENDING = Ladder([sixteenths * 62.5 for sixteenths in (16, 13, 10, 8, 6, 5, 4, 3, 2, 1)], VIDEO_SHIFT, untrained_steps=4)


def polish(state: Path, base: Weights, requests: Requests) -> Weights:
    weights = {name: weight.float().clone().requires_grad_() for name, weight in base.items()}
    rollouts = Rollouts(requests, [ENDING], None, Steering())

    def backward(step: int, rng: random.Random) -> float:
        def loss_of(stored: Weights, item: int) -> Tensor:
            if item >= FLOW_EXAMPLES:
                return rollouts.loss(stored, rng)
            sigmas = shifted(0.1 + 0.9 * (item + rng.random()) / FLOW_EXAMPLES, rng.choice([12, 12, 10, 6]))
            return flow_loss(stored, requests[rng.randrange(REQUESTS)], sigmas, thin=rng.random() < 0.5, hold=True)

        return backward_batch(weights, loss_of, FLOW_EXAMPLES + ROLLOUT_EXAMPLES)

    train(state, weights | rollouts.state, PLAN, backward)
    return network.as_stored({name: weight.detach() for name, weight in weights.items()})
