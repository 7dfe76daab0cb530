"""This module does block-sparse attention in stock PyTorch, by gathering only the rows that a few query tiles read."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from components.backends.torch.attention import rounding
from components.backends.torch.attention.dense import without_cudnn
from components.backends.torch.attention.tiled import Means, Operands, Route, add_gated_, tile_of_row
from components.h3.tiles import TILE_ROWS, Tiles

CPU_TILES_A_THREAD = 3
GPU_CHUNK_ELEMENTS = 2**27  # keys gathered at once
KEY_ALIGNMENT = 16  # CUDA's fused attention copies a bias whose rows are not aligned
PIECE_ROWS = 384  # stays in a core's cache from the gather to the product
LARGEST_LOGIT = 50  # float32 ends at exp(88), and the values need room too

# It attends for a few query tiles, each over its own list of key rows. It takes [tiles, size, head_dim] queries,
# [rows, head_dim] keys and values, and the [tiles, width] rows that each tile reads and their bias.
AttendRows = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


class Runs(NamedTuple):
    """Holds one head's keys and values, as runs of rows that are read whole or not at all."""

    keys: Tensor
    values: Tensor
    bias: Tensor  # for each row, added to its logit
    sizes: Tensor  # for each run
    reads: Tensor  # [query tiles, runs], bool


class GatheredReader:
    """Reads tiles by gathering their rows. The amount depends on the data, so each head waits once for a GPU."""

    def __init__(self, tiles: Tiles, device: torch.device) -> None:
        self.tiles, self.device = tiles, device
        self.name = "gathered products" if device.type == "cpu" else "gathered sdpa"
        self.attend_rows = attend_in_pieces if device.type == "cpu" else attend_fused
        self.starts, self.sizes = (torch.from_numpy(x).to(device) for x in (tiles.starts, tiles.sizes))
        self.tile_of_row = tile_of_row(tiles, device)
        self.tiles_by_size = {int(size): np.flatnonzero(tiles.sizes == size) for size in np.unique(tiles.sizes)}

    def means(self, x: Tensor) -> Tensor:
        # Not index_add_: its order of summation varies on a GPU, and the last bit can change which tiles are read.
        means = x.new_empty(len(self.sizes), *x.shape[1:], dtype=torch.float32)
        for size, members in self.tiles_by_size.items():
            tiles = torch.from_numpy(members).to(self.device)
            rows = x.index_select(0, self._rows_of(tiles, size).flatten())
            means[tiles] = rows.view(len(tiles), size, *x.shape[1:]).mean(1, dtype=torch.float32)
        return means.transpose(0, 1)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, route: Route) -> Tensor:
        return self._attend(q, k, v, route, self.attend_rows)

    def in_fp8(self, q: Tensor, k: Tensor, v: Tensor) -> Operands:
        value_scales = rounding.channel_scales(v)
        q, k = (rounding.round_by_tile(x, self.tile_of_row, len(self.sizes)) for x in (q, k))
        v = rounding.rounded(v, value_scales)

        def attend(route: Route) -> Tensor:
            if route.pooled is not None:
                route = replace(route, pooled=rounding.round_pooled(route.pooled, value_scales))
            return self._attend(q, k, v, route, rounding.attend_with_rounded_weights)

        return Operands(Means(*map(self.means, (q, k, v))), attend)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, route: Route, attend_rows: AttendRows) -> Tensor:
        out = q.new_empty(q.shape)
        for head in range(q.shape[1]):
            runs = self._runs(k[:, head], v[:, head], route, head)
            for tiles, size, width in self._chunks(runs, route):
                rows = self._rows_of(tiles, size)
                out[rows, head] = attend_rows(q[rows, head], runs.keys, runs.values, *_packed(runs, tiles, width))
        if route.gated is not None:
            add_gated_(out, route.gated, self.tile_of_row)
        return out

    def _rows_of(self, tiles: Tensor, size: int) -> Tensor:
        return self.starts[tiles, None] + torch.arange(size, device=self.device)

    def _runs(self, k: Tensor, v: Tensor, route: Route, head: int) -> Runs:
        reads, bias = route.reads[head], k.new_zeros(len(k))
        if route.pooled is None:
            return Runs(k.contiguous(), v.contiguous(), bias, self.sizes, reads)
        # A pooled tile is one more run, of a single row, that is read whenever the tile itself is not.
        return Runs(
            torch.cat([k, route.pooled.keys[head].to(k.dtype)]),
            torch.cat([v, route.pooled.values[head].to(v.dtype)]),
            torch.cat([bias, self.sizes.log().to(k.dtype)]),
            torch.cat([self.sizes, torch.ones_like(self.sizes)]),
            torch.cat([reads, ~reads], dim=1),
        )

    def _chunks(self, runs: Runs, route: Route) -> Iterator[tuple[Tensor, int, int]]:
        """Yields query tiles of one size that read about as many rows, that size, and the most rows read."""
        if runs.reads.is_meta:  # there are no values to count, so take the worst case
            widths = np.full(len(runs.reads), route.most_reads * TILE_ROWS)
        else:
            widths = (runs.reads * runs.sizes).sum(1).cpu().numpy()
        for size, members in self.tiles_by_size.items():
            members = members[members >= route.first_tile]
            members = members[np.argsort(-widths[members], kind="stable")]
            tiles, done = torch.from_numpy(members).to(self.device), 0
            while done < len(members):
                width = -(-int(widths[members[done]]) // KEY_ALIGNMENT) * KEY_ALIGNMENT
                count = self._tiles_at_once(width * runs.keys.shape[1])
                yield tiles[done : done + count], size, width
                done += count

    def _tiles_at_once(self, key_elements: int) -> int:
        if self.device.type == "cpu":
            return CPU_TILES_A_THREAD * torch.get_num_threads()
        return max(1, GPU_CHUNK_ELEMENTS // key_elements)


def _packed(runs: Runs, tiles: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Returns the rows that each tile reads, at the front of `width` places, and each place's bias."""
    read_sizes = runs.reads[tiles] * runs.sizes
    packed_ends, places = read_sizes.cumsum(1), torch.arange(width, device=tiles.device)
    skips = packed_ends.new_zeros(len(tiles), width + 1).scatter_add_(1, packed_ends, runs.sizes - read_sizes)
    rows = skips[:, :width].cumsum(1).add_(places).clamp_(max=len(runs.keys) - 1)
    bias = runs.bias.index_select(0, rows.flatten()).view_as(rows)
    return rows, bias.masked_fill_(places >= packed_ends[:, -1:], -torch.inf)


def attend_fused(q: Tensor, keys: Tensor, values: Tensor, rows: Tensor, bias: Tensor) -> Tensor:
    """Gathers the rows and hands them to PyTorch's fused attention, which suits a GPU."""
    keys, values = (_gather(x, rows)[:, None] for x in (keys, values))
    with without_cudnn():  # nearly every chunk has a new shape
        return F.scaled_dot_product_attention(q[:, None], keys, values, bias[:, None, None])[:, 0]


def attend_in_pieces(q: Tensor, keys: Tensor, values: Tensor, rows: Tensor, bias: Tensor) -> Tensor:
    """Attends with plain products. With so few queries, a CPU's fused attention runs at half their rate.

    QK-norm keeps logits small, so no pass subtracts their peak. Sums that show one was needed go to fused attention.
    """
    queries, is_biased = q.float() * q.shape[2] ** -0.5, bias.any(0)
    # Every tile begins with the text and the sound, which need no gather.
    shared = int(((rows == torch.arange(rows.shape[1])).all(0) & ~is_biased).cumprod(0).sum())
    weights = (queries @ keys[:shared].float().T).exp_()
    out, total = weights @ values[:shared].float(), weights.sum(2, keepdim=True)
    scratch = keys.new_empty(len(q) * PIECE_ROWS, keys.shape[1])
    for start in range(shared, rows.shape[1], PIECE_ROWS):
        places = slice(start, start + PIECE_ROWS)
        piece = rows[:, places].contiguous()
        weights = torch.bmm(queries, _gather(keys, piece, scratch[: piece.numel()]).float().mT)
        if is_biased[places].any():
            weights += bias[:, None, places]
        total += weights.exp_().sum(2, keepdim=True)
        out.baddbmm_(weights, _gather(values, piece, scratch[: piece.numel()]).float())
    if total.log().abs().max() > LARGEST_LOGIT:
        return attend_fused(q, keys, values, rows, bias)
    return torch.div(out, total, out=out).to(q.dtype)


def _gather(x: Tensor, rows: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.index_select(x, 0, rows.flatten(), out=out).view(*rows.shape, -1)
