"""This module runs the decoders of the video and audio VAEs, which are built from diffusers' modules."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count, product
from typing import TypeVar

import numpy as np
import torch
from diffusers.models.autoencoders.autoencoder_kl_minimax_h3 import AutoencoderKLMiniMaxH3
from diffusers.models.autoencoders.autoencoder_kl_minimax_h3_audio import AutoencoderKLMiniMaxH3Audio
from numpy.typing import NDArray
from torch import Tensor

from components.backends.hardware import Holding
from components.backends.protocol import Tick, Weights
from components.backends.torch.decoder_blocks import TILES_PER_BATCH, DecoderBlock, block_sizes, run_blocks
from components.backends.torch.fp8 import Fp8
from components.backends.torch.linear import DenseLinear
from components.backends.torch.modules import StoredLayers, load, load_vae
from components.backends.torch.operations import OperationsFor
from components.h3.decoding import KEPT_FRAMES, PIXEL_MEAN, PIXEL_STD, TRAILING_FRAMES, chunk_windows, tile_spans
from components.h3.geometry import PIXELS_PER_LATENT
from components.h3.layout import Floats
from components.system.errors import NumericError, RequestError
from components.weights.formats.parts import Part
from components.weights.formats.tensor_io import empty_on_host

_BLOCK_KEYS = ("num_attention_heads", "attention_head_dim", "ffn_mult", "rope_dim_ratio", "norm_eps")
_KEPT_IN_FLOAT32 = ("norm", "scale")

DecodeTiles = Callable[[Tensor, Tick], list[Tensor]]
Item = TypeVar("Item")


class AudioDecoder:
    """Decodes each channel's latents to a waveform."""

    def __init__(self, part: Part, device: torch.device) -> None:
        self.vae = load_vae(AutoencoderKLMiniMaxH3Audio, part, ("dec_in_proj", "decoder"), device)
        self.device = device

    @torch.no_grad()
    def __call__(self, latents: Floats) -> Floats:
        waveforms: Tensor = self.vae.decode(torch.from_numpy(latents).to(self.device)).sample[:, 0]
        return waveforms.float().cpu().numpy()


class HostCopy:
    """Queues a copy of some tensors to the host, without waiting for the device."""

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors, self._arrival = tensors, None
        if tensors[0].is_cuda:
            self._tensors = tuple(
                empty_on_host(x.shape, x.dtype, pinned=True).copy_(x, non_blocking=True) for x in tensors
            )
            self._arrival = torch.cuda.current_stream(tensors[0].device).record_event()

    def result(self) -> tuple[Tensor, ...]:
        """Waits for the copy, and returns the tensors on the host."""
        if self._arrival is None:
            return tuple(x.cpu() for x in self._tensors)
        self._arrival.synchronize()
        return self._tensors


def one_ahead(items: Iterator[Item], device: torch.device) -> Iterator[Item]:
    """Yields the items. On a GPU, another thread queues the work of the next one while the caller uses the last."""
    if device.type != "cuda":
        yield from items
        return
    # A new thread's current device is the first one.
    with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device,)) as worker:
        following = worker.submit(next, items, None)
        while True:
            item = following.result()
            if item is None:
                return
            following = worker.submit(next, items, None)
            yield item


class VideoDecoder:
    """Decodes video latents to frames, one chunk at a time.

    The matrices have `dtype`, or with `fp8` are rounded from that. Norms and the residual stream stay float32.
    """

    def __init__(
        self,
        part: Part,
        device: torch.device,
        dtype: torch.dtype,
        holding: Holding,
        operations_for: OperationsFor,
        fp8: bool,
    ) -> None:
        def dtype_of(name: str) -> torch.dtype:
            return torch.float32 if name.startswith(_KEPT_IN_FLOAT32) else dtype

        def build(prefix: str, weights: Weights) -> DecoderBlock:
            return DecoderBlock(stored.decode(prefix, weights), self.operations, fp8)

        self.device, self.fp8 = device, fp8
        self.tiles_per_batch = TILES_PER_BATCH.get(device.type, TILES_PER_BATCH["cuda"])
        vae = load_vae(AutoencoderKLMiniMaxH3, part, ("post_quant_conv",), device)
        self.post_quant_conv, self.decoder = vae.post_quant_conv, vae.decoder
        sizes = block_sizes(*(vae.config[f"decoder_{key}"] for key in _BLOCK_KEYS))
        if fp8 and sizes.hidden % 16:
            raise RequestError(
                f"decoder=fp8 needs a width that is a multiple of 16, not {sizes.hidden}. Use decoder=full."
            )
        # CUDA's FP8 product returns BF16, and another dtype would cost a pass over each result.
        self.operations = operations_for(sizes, torch.bfloat16 if fp8 and device.type == "cuda" else dtype)
        self.depth = len(self.decoder.transformer_blocks)
        prefixes = [f"decoder.transformer_blocks.{index}." for index in range(self.depth)]
        stored = StoredLayers(self.decoder.transformer_blocks[0], part, prefixes, dtype_of)
        self.blocks = stored.placed(build, device, holding)
        del self.decoder.transformer_blocks  # `decode_tiles` puts ours in their place
        load(self.decoder, part, "decoder.", device, lambda name: dtype if "proj_out" in name else torch.float32)
        to_pixels = self.decoder.proj_out
        to_pixels.forward = DenseLinear(to_pixels.weight, to_pixels.bias)  # which picks a CPU's faster library
        self.mean, self.std = (torch.tensor(v).to(device).view(3, 1, 1, 1) for v in (PIXEL_MEAN, PIXEL_STD))

    def decode(
        self, latents: Floats, tick: Tick, decode_tiles: DecodeTiles | None = None
    ) -> Iterator[NDArray[np.uint8]]:
        """Yields each chunk's frames as [frames, height, width, 3] bytes.

        A caller that splits the work over several devices passes its own `decode_tiles`.
        """
        for chunk in one_ahead(self._decode_chunks(latents, tick, decode_tiles or self.decode_tiles), self.device):
            pixels, is_finite = chunk.result()
            if not is_finite:
                way_out = "decoder=full" if self.fp8 else "hardware.dtype=float32"
                raise NumericError(f"The video decoder produced NaN or Inf. Try {way_out}.")
            yield pixels.numpy()

    def tiles_by_chunk(self, latents: Floats) -> Iterator[Tensor]:
        """Yields, for each chunk, the batch of latent tiles that `decode` hands to its `decode_tiles` argument."""
        on_device = torch.from_numpy(latents).to(self.device)
        rows, columns = tile_spans(latents.shape[2]), tile_spans(latents.shape[3])
        for window in chunk_windows(latents.shape[1]):
            yield torch.stack([on_device[:, window, row, column] for row, column in product(rows, columns)])

    @torch.no_grad()
    def _decode_chunks(self, latents: Floats, tick: Tick, decode_tiles: DecodeTiles) -> Iterator[HostCopy]:
        """Queues the work of each chunk in turn, and yields its frames' copy to the host."""
        chunk_count = len(chunk_windows(latents.shape[1]))

        def tick_in(chunk_index: int, layers_done: int, layers: int) -> None:
            tick(chunk_index * layers + layers_done, chunk_count * layers)

        trailing = None
        for index, tiles in enumerate(self.tiles_by_chunk(latents)):
            frames = _join_tiles(decode_tiles(tiles, partial(tick_in, index)), *latents.shape[2:])
            chunk = frames[:, KEPT_FRAMES]
            if trailing is not None:
                _cross_fade_(trailing, chunk, trailing.shape[1], dim=1)
            trailing = frames[:, TRAILING_FRAMES].clone()
            if index == chunk_count - 1:  # No chunk follows for the trailing frames to fade into.
                chunk = torch.cat([chunk, trailing], dim=1)
            yield self._to_host(chunk)

    @torch.no_grad()
    def decode_tiles(self, tiles: Tensor, tick: Tick) -> list[Tensor]:
        """Decodes latent tiles to pixel tiles. Tiles are independent, so devices can share them out."""
        batches, layers_done = torch.split(tiles, self.tiles_per_batch), count(1)

        def after_block() -> None:
            tick(next(layers_done), len(batches) * self.depth)

        # diffusers loops over this list, so one function that runs all our blocks stands in for its blocks.
        self.decoder.transformer_blocks = [partial(run_blocks, self.blocks, self.operations, self.fp8, after_block)]
        return [tile for batch in batches for tile in self.decoder(self.post_quant_conv(batch))]

    def kernels(self) -> dict[str, str]:
        kernels = {"decoder": self.operations.passes.name, "decoder_attention": self.operations.dense.name()}
        if self.fp8:
            kernels["decoder_linear"] = Fp8.name
        return kernels

    def preload(self) -> None:
        self.blocks.preload()

    def release(self) -> None:
        self.blocks.release()

    def _to_host(self, frames: Tensor) -> HostCopy:
        """Queues a copy of the frames as bytes, with whether all of them were finite. It overwrites them."""
        is_finite = frames.sum().isfinite()  # one NaN or Inf spoils the sum, which is far quicker than testing each
        torch.addcmul(self.mean, frames, self.std, out=frames).clamp_(0, 1).mul_(255).round_()
        return HostCopy(torch.stack(frames.to(torch.uint8).unbind(), dim=-1), is_finite)


def _join_tiles(decoded: list[Tensor], latent_height: int, latent_width: int) -> Tensor:
    """Joins a chunk's decoded tiles into whole float32 frames, cross-fading where the tiles overlap."""
    rows, columns = tile_spans(latent_height), tile_spans(latent_width)
    grid = dict(zip(product(range(len(rows)), range(len(columns))), decoded, strict=True))

    scale = PIXELS_PER_LATENT
    frames = decoded[0].new_empty(
        *decoded[0].shape[:2], latent_height * scale, latent_width * scale, dtype=torch.float32
    )
    for (i, j), tile in grid.items():  # Later tiles overwrite the overlap, having faded in from the earlier ones.
        pixel_rows = slice(rows[i].start * scale, rows[i].stop * scale)
        pixel_columns = slice(columns[j].start * scale, columns[j].stop * scale)
        place = frames[..., pixel_rows, pixel_columns].copy_(tile)
        if i > 0:
            _cross_fade_(grid[i - 1, j], place, (rows[i - 1].stop - rows[i].start) * scale, dim=2)
        if j > 0:
            _cross_fade_(grid[i, j - 1], place, (columns[j - 1].stop - columns[j].start) * scale, dim=3)
    return frames


def _cross_fade_(before: Tensor, after: Tensor, overlap: int, dim: int) -> None:
    """Fades the first `overlap` entries of `after` in from the last ones of `before`, in place."""
    ramp = (torch.arange(overlap, device=after.device) / overlap).view(-1, *[1] * (after.ndim - dim - 1))
    after.narrow(dim, 0, overlap).mul_(ramp).addcmul_(before.narrow(dim, -overlap, overlap), 1 - ramp)
