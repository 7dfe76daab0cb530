"""Block-sparse attention by one Triton kernel, which reads the QKV product where it lies."""

import math

import torch
from torch import Tensor

from components.h3.tiles import Tiles
from components.torch_backend.attention.tiled import Route, tile_of_row
from components.torch_backend.kernels import tile_kernels


class KernelReader:
    name = "triton"

    def __init__(self, tiles: Tiles, device: torch.device) -> None:
        self.tile_of_row = tile_of_row(tiles, device)
        spans = tiles.starts * tile_kernels.SPAN_BASE.value + tiles.sizes
        self.spans = torch.from_numpy(spans).to(device, torch.int32)

    def means(self, x: Tensor) -> Tensor:
        _, heads, head_dim = x.shape
        assert x[0].is_contiguous()
        means = x.new_empty(heads, len(self.spans), head_dim, dtype=torch.float32)
        tile_kernels.tile_means[heads, len(self.spans)](
            x, self.spans, means, x.stride(0), head_dim, enable_fp_fusion=True
        )
        return means

    def attend(self, q: Tensor, k: Tensor, v: Tensor, route: Route) -> Tensor:
        _, heads, head_dim = q.shape
        assert q[0].is_contiguous() and q.stride() == k.stride() == v.stride()
        tiles, reads = len(self.spans), route.reads.contiguous().view(torch.int8)
        lists, counts = self.spans.new_empty(heads, tiles, route.most_reads), self.spans.new_empty(heads, tiles)
        tile_kernels.list_reads[(heads * tiles,)](
            reads, self.spans, lists, counts, tiles, route.most_reads, num_warps=1, enable_fp_fusion=True
        )

        pooled = [x.to(q.dtype).contiguous() for x in route.pooled] if route.pooled else [None, None]
        gated = [x.contiguous() for x in route.gated] if route.gated else [None, None]
        out = q.new_empty(q.shape)
        tile_kernels.attend[tiles - route.first_tile, heads](
            *(q, k, v, out, self.spans, lists, counts, reads, *pooled, *gated),
            first_tile=route.first_tile,
            tiles=tiles,
            list_stride=route.most_reads,
            QKV_STRIDE=q.stride(0),
            OUT_STRIDE=out.stride(0),
            HEAD_DIM=head_dim,
            SCALE=head_dim**-0.5 * math.log2(math.e),
            num_warps=4,
            num_stages=1 if q.dtype == torch.float32 else 3,  # in BF16, two programs just fit one Hopper SM
            enable_fp_fusion=True,
        )
        return out
