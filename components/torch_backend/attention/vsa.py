"""FastH3's trained VSA. The video rows are already in box order, so every tile is a run of consecutive rows."""

import torch
from torch import Tensor

from components.h3.attention import Trained
from components.h3.tiles import Tiles
from components.torch_backend.attention.dense import DenseAttention
from components.torch_backend.attention.tiled import Gated, Route, TileReader, add_gated_


class TrainedAttention:
    def __init__(self, policy: Trained, tiles: Tiles, reader: TileReader, dense: DenseAttention) -> None:
        self.policy, self.tiles, self.reader, self.dense = policy, tiles, reader, dense
        self.dense_rows = int(tiles.sizes[: tiles.prefix].sum())
        self.kept = policy.kept_tiles(tiles.video)
        self.is_ever_dense = bool(policy.dense_steps or policy.dense_layers) or self.kept == tiles.video
        self.ran_sparse = False

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, step: int, block: int) -> Tensor:
        route = self.route(q, k, v, gate)
        if self.policy.is_dense(step, block) or self.kept == self.tiles.video:
            return self._attend_densely(q, k, v, route.gated)
        self.ran_sparse = True
        out = self.reader.attend(q, k, v, route)
        out[: self.dense_rows] = self._attend_densely(q[: self.dense_rows], k, v, route.gated)
        return out

    def route(self, q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None) -> Route:
        prefix, means = self.tiles.prefix, self.reader.means
        scores = (means(q) * q.shape[2] ** -0.5) @ means(k).mT
        reads = torch.zeros_like(scores, dtype=torch.bool)
        reads[..., :prefix] = True
        reads[..., prefix:].scatter_(2, scores[..., prefix:].topk(self.kept, sorted=False).indices, True)
        gated = None if gate is None else Gated(gate, scores.softmax(2) @ means(v))
        return Route(reads, first_tile=prefix, most_reads=prefix + self.kept, gated=gated)

    def name(self) -> str:
        return f"trained vsa by {self.reader.name}" if self.ran_sparse else self.dense.name()

    def exact_share(self) -> float | None:
        return None

    def _attend_densely(self, q: Tensor, k: Tensor, v: Tensor, gated: Gated | None) -> Tensor:
        out = self.dense.attend(q, k, v)
        if gated is not None:
            add_gated_(out, gated, self.reader.tile_of_row)
        return out
