"""This module supplies the outputs of AdaLN, the layers that modulate each block according to the timestep.

They depend on the timestep alone, so they are computed ahead. AdaLN's 13 billion weights pass through a few rows at a
time and are never kept. FastVideo's MLX conversions leave those weights out, and hold "baked" outputs for the
timesteps of one schedule instead.
"""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from components.backends.protocol import ModulationTable, Reporter, Tick, Weights
from components.cache.entry import CacheUnwritable, Entry, Note, load_verified, save_with_checksums
from components.cache.store import Cache
from components.h3.config import MODALITIES, VECTORS_PER_MODALITY
from components.h3.schedule import GIVEN_SOUND_TIMESTEP, Schedule
from components.system.errors import DamagedError, H3Error, RequestError
from components.system.files import atomic, remove
from components.weights.adapters.adapter import Adapter
from components.weights.adapters.merging import MergedTensor
from components.weights.formats.checkpoint import Checkpoint
from components.weights.formats.tensor_io import read_tensors
from components.weights.sources.time_embedder import TimeEmbedder
from components.weights.sources.transformer_source import TransformerSource, require_source

_VIDEO_TAG, _TEXT_TAG, _AUDIO_TAG = range(MODALITIES)

# For each timestep: "blocks" [block, modality, 6, hidden] and "final" [2, hidden].
TimestepRows = dict[float, Weights]

_BF16_NOISE = 2e-3  # the relative rounding error of a baked table
_CHECKED_POINTS = 9
_CURVE_TOLERANCE = 0.01  # room for a curve that is stored in 16 bits


@dataclass(frozen=True)
class RowSupply:
    """This supplies AdaLN rows. Its cache entry has a file for each timestep, so that schedules can share them."""

    source: TransformerSource
    adapters: Sequence[Adapter]
    entry: Entry | None
    manifest: Note  # what the entry says of itself, once it is made
    dtype: str
    device: str
    require_unchanged: Callable[[], None]

    def missing(self, timesteps: Sequence[float]) -> list[float]:
        """Returns the timesteps that are not cached."""
        return [timestep for timestep in timesteps if not (self.entry and self._file(timestep).exists())]

    def rows(
        self, timesteps: Sequence[float], cache: Cache, log: Reporter, source: TransformerSource | None = None
    ) -> TimestepRows:
        """Returns the rows of each timestep. Those that are not cached are computed and added to the cache."""
        rows: TimestepRows = {}
        for timestep in set(timesteps) - set(self.missing(timesteps)):
            try:
                rows[timestep] = load_verified(self._file(timestep))
            except DamagedError as error:
                log.warn(f"{error}, and is made again.")
                remove(self._file(timestep))
        if missing := [timestep for timestep in timesteps if timestep not in rows]:
            adaln = AdaLn(require_source(source or self.source).checkpoint(), self.adapters, self.device)
            computed = adaln.rows(missing, getattr(torch, self.dtype), log.tick)
            self.require_unchanged()
            try:
                self._add(computed, cache)
            except CacheUnwritable as error:
                log.warn(f"The AdaLN rows are not cached. {error}")
            rows |= computed
        return rows

    def baked_rows(
        self,
        timesteps: Sequence[float],
        open_original: Callable[[], TransformerSource | None],
        cache: Cache,
        log: Reporter,
    ) -> tuple[TimestepRows, float | None]:
        """Returns the rows of an MLX conversion, and the relative error of a row that it lacked, if any.

        Planning has checked the schedule, so only a keyframe's timestep can be lacking. That row is computed from the
        model's original transformer if the conversion was made from it, and is fitted otherwise.
        """
        baked, error = _read_baked(self.source), None
        rows: TimestepRows = {}
        for timestep in timesteps:
            if (index := self.source.baked_index(timestep)) is not None:
                rows[timestep] = {name: table[index] for name, table in baked.items()}
                continue
            # Where the row is cached already, the original weights are not needed.
            original = self._original(open_original) if self.missing([timestep]) else self.source
            if original:
                rows |= self.rows([timestep], cache, log, original)
                error = error or 0.0
            else:
                rows[timestep], error = _fit_rows(self.source, baked, timestep)
                log.warn(
                    f"{self.source.location} has no AdaLN row for keyframes, and its source weights are not in "
                    f"model.path. The row is fitted from the baked ones, with a relative error of {error:.1e} on the "
                    "final layer."
                )
        dtype = getattr(torch, self.dtype)
        return {t: {name: row.to(dtype) for name, row in tensors.items()} for t, tensors in rows.items()}, error

    def _original(self, open_original: Callable[[], TransformerSource | None]) -> TransformerSource | None:
        """Returns the transformer that the conversion was made from, if it is on this machine."""
        try:
            original = open_original()
        except H3Error:
            return None  # deleted in part, which the caller's warning covers
        return original if original and _was_converted_from(self.source, original) else None

    def _add(self, rows: TimestepRows, cache: Cache) -> None:
        if self.entry is None:
            return
        cache.publish(self.entry, 0, lambda folder: self.manifest)
        cache.make_room(sum(tensor.nbytes for tensors in rows.values() for tensor in tensors.values()))
        with self.entry.locked():
            for timestep, tensors in rows.items():
                with atomic(self._file(timestep), CacheUnwritable) as partial:
                    save_with_checksums(partial, tensors)

    def _file(self, timestep: float) -> Path:
        assert self.entry is not None
        return self.entry.folder / f"{struct.pack('>f', timestep).hex()}.safetensors"


def modulation_table(rows: TimestepRows, schedule: Schedule, with_keyframes: bool) -> ModulationTable:
    """Arranges the rows by step, as the transformer reads them."""
    blocks, final = [], []
    for video, audio, keyframe in schedule.timesteps():
        # In the order of `Slot`. One that no row uses repeats another.
        slots = [
            (video, _VIDEO_TAG),
            (video, _TEXT_TAG),
            (audio, _AUDIO_TAG),
            (keyframe if with_keyframes else video, _VIDEO_TAG),
            (GIVEN_SOUND_TIMESTEP if schedule.given_sound else audio, _AUDIO_TAG),
        ]
        blocks.append(torch.stack([rows[timestep]["blocks"][:, tag] for timestep, tag in slots], dim=1))
        final.append(torch.stack([rows[video]["final"], rows[audio]["final"]]))
    head_weights = torch.from_numpy(schedule.head_weights()) if schedule.output_heads > 1 else None
    return ModulationTable(torch.stack(blocks), torch.stack(final), head_weights)


class AdaLn:
    """This computes AdaLN's outputs from a checkpoint and its adapters."""

    def __init__(self, checkpoint: Checkpoint, adapters: Sequence[Adapter], device: str) -> None:
        self.checkpoint, self.adapters, self.device = checkpoint, adapters, device
        self.config = checkpoint.config
        self.shapes = self.config.adaln_shapes()

    @torch.no_grad()
    def rows(self, timesteps: Sequence[float], dtype: torch.dtype, tick: Tick) -> TimestepRows:
        """Returns the outputs of every block, and of the final layer, for each timestep."""
        config, embeddings = self.config, self.embed(timesteps)
        shape = (config.blocks, MODALITIES, VECTORS_PER_MODALITY, config.hidden)
        blocks = torch.empty(len(timesteps), *shape, dtype=dtype)
        full_embeddings = self._full_embeddings(timesteps)

        def outputs(module: str) -> Tensor:
            return self._add_full_width_updates(self.project(module, embeddings), module, full_embeddings)

        for index, unit in enumerate(config.block_units):
            blocks[:, index] = outputs(f"{unit}.adaln").view(-1, *shape[1:]).cpu()
            tick(index + 1, config.blocks)
        final = outputs("final_adaln").view(-1, 2, config.hidden).to("cpu", dtype)
        return {t: {"blocks": blocks[index], "final": final[index]} for index, t in enumerate(timesteps)}

    def embed(self, timesteps: Sequence[float]) -> list[Tensor]:
        """Returns each timestep's embedding, which is the input of the projections."""
        if self.config.adaln == "pruned":
            curve = self._tensor("adaln_curve").whole()
            last = len(curve) - 1
            points = []
            for timestep in timesteps:
                below = min(int(timestep * last), last - 1)
                points.append(torch.lerp(curve[below], curve[below + 1], timestep * last - below))
            return points
        vectors = _sinusoids(timesteps, self.config.time_freqs, self.device)
        for layer in ("time_in", "time_out"):
            vectors = [F.silu(vector.clone()) for vector in self.project(layer, vectors)]
        if self.config.adaln == "low_rank":
            return [self._tensor("adaln_basis.weight").whole() @ vector for vector in vectors]
        return vectors

    def project(self, module: str, vectors: Sequence[Tensor]) -> Tensor:
        """Applies a linear layer to each vector separately.

        In a batch, a vector's last bits would depend on the rest of the schedule.
        """
        weight = self._tensor(f"{module}.weight")
        # Filled in place: small results kept for a later join would pin the memory of the chunks between them.
        products = torch.empty(len(vectors), weight.shape[0], device=self.device)
        for rows in weight.row_chunks():
            chunk = weight.sum(rows)
            products[:, rows[0] : rows[-1] + 1] = torch.stack([chunk @ vector for vector in vectors])
        return products + self._tensor(f"{module}.bias").whole()

    def _tensor(self, name: str) -> MergedTensor:
        adapters = [adapter for adapter in self.adapters if name not in adapter.full_width]
        return MergedTensor(name, self.shapes[name], self.checkpoint, adapters, self.device)

    def _full_embeddings(self, timesteps: Sequence[float]) -> list[Tensor]:
        """Returns the unpruned model's embeddings, if an adapter's updates read them."""
        embedder = next((adapter.time_embedder for adapter in self.adapters if adapter.time_embedder), None)
        if embedder is None:
            return []
        _check_time_embedder(embedder, self._tensor("adaln_curve").whole().cpu())
        return [embedding.to(self.device) for embedding in _embed_with(embedder, timesteps)]

    def _add_full_width_updates(self, outputs: Tensor, module: str, full_embeddings: Sequence[Tensor]) -> Tensor:
        """Adds B A e(t) to a pruned projection's outputs, which is what the update adds to the full one's."""
        name = f"{module}.weight"
        adapters = [adapter for adapter in self.adapters if name in adapter.full_width]
        if not adapters:
            return outputs
        shape = self.shapes[name][0], len(full_embeddings[0])
        weight = MergedTensor(name, shape, self.checkpoint, adapters, self.device)
        for rows in weight.row_chunks():
            chunk = weight.update(rows, weight.factors)
            outputs[:, rows[0] : rows[-1] + 1] += torch.stack([chunk @ vector for vector in full_embeddings])
        return outputs


def _check_time_embedder(embedder: TimeEmbedder, curve: Tensor) -> None:
    """Refuses an embedder that a pruned checkpoint's curve was not made from.

    Pruning only centres and rotates the embeddings and drops their least directions, so distances stay as they were.
    """
    points = torch.linspace(0, len(curve) - 1, _CHECKED_POINTS).round().long()
    embeddings = torch.stack(_embed_with(embedder, (points / (len(curve) - 1)).tolist()))
    full, pruned = torch.pdist(embeddings), torch.pdist(curve[points])
    if not (full - pruned).norm() <= _CURVE_TOLERANCE * full.norm():
        raise RequestError(
            f"The pruned transformer was not made from {embedder.transformer}, whose time embedder its adapter's "
            "AdaLN updates would read. Give its source as model.path, or set model.task to FL2VA or Ref2VA."
        )


def _embed_with(embedder: TimeEmbedder, timesteps: Sequence[float]) -> list[Tensor]:
    """Returns each timestep's embedding in the unpruned model, on the CPU."""
    weights = embedder.weights
    vectors = _sinusoids(timesteps, weights["time_in.weight"].shape[1], "cpu")
    for layer in ("time_in", "time_out"):
        vectors = [F.silu(weights[f"{layer}.weight"] @ vector + weights[f"{layer}.bias"]) for vector in vectors]
    return vectors


def _sinusoids(timesteps: Sequence[float], count: int, device: str) -> list[Tensor]:
    half = count // 2
    frequencies = torch.exp(-math.log(10000) * torch.arange(half, device=device) / half)
    return [torch.cat([(t * frequencies).cos(), (t * frequencies).sin()]) for t in timesteps]


def _read_baked(source: TransformerSource) -> Weights:
    """Returns an MLX conversion's tables "blocks" and "final". Their first axis is the baked timestep."""
    config, tables = source.config, read_tensors(source.checkpoint().baked)
    vectors = [tables[f"block.{b}.table.{v}"] for b in range(config.blocks) for v in range(VECTORS_PER_MODALITY)]
    blocks = torch.stack(vectors).view(config.blocks, VECTORS_PER_MODALITY, -1, MODALITIES, config.hidden)
    final = torch.stack([tables["norm_out_shift"], tables["norm_out_scale"]], dim=1)
    return {"blocks": blocks.permute(2, 0, 3, 1, 4), "final": final}


def _fit_rows(source: TransformerSource, baked: Weights, timestep: float) -> tuple[Weights, float]:
    """Fits the rows of another timestep. Returns them with their relative error on the final layer.

    The projections are affine, so a blend of the baked rows is right if the same blend of their time embeddings is.
    The ridge stops the blend from amplifying the tables' BF16 rounding.
    """
    adaln = AdaLn(source.checkpoint(), (), "cpu")
    target, *known = adaln.embed([timestep, *source.baked_timesteps])
    offsets = (torch.stack(known) - target).double()
    ridge = (_BF16_NOISE * target.norm()) ** 2 * torch.eye(len(known))
    blend = torch.linalg.solve(offsets @ offsets.T + ridge, torch.ones(len(known), dtype=torch.float64))
    blend = (blend / blend.sum()).float()
    rows = {name: torch.tensordot(blend, table.float(), dims=1) for name, table in baked.items()}
    exact = adaln.project("final_adaln", [target]).view(2, -1)
    return rows, float((rows["final"] - exact).norm() / exact.norm())


def _was_converted_from(conversion: TransformerSource, candidate: TransformerSource) -> bool:
    """Returns whether an MLX conversion was made from the candidate checkpoint.

    Its manifest names no source, but it keeps the time embedder, which every fine-tune changes.
    """
    name, shapes = "time_out.weight", candidate.config.adaln_shapes()
    if candidate.config.blocks != conversion.config.blocks:
        return False
    if shapes.get(name) != conversion.config.adaln_shapes()[name]:
        return False
    first = MergedTensor(name, shapes[name], conversion.checkpoint(), (), "cpu").whole()
    second = MergedTensor(name, shapes[name], candidate.checkpoint(), (), "cpu").whole()
    return torch.equal(first.bfloat16(), second.bfloat16())
