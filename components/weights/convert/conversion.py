"""This module turns a checkpoint and its adapters into the weights that a forward uses, one unit at a time.

An update that is far smaller than a quantization's spacing moves only the few weights that lie next to a rounding
boundary. Released weights are on the BF16 grid, so some lie exactly on a boundary and none just beside it, and a plain
sum can store 0.7 or 13 times the update. Moving a weight by one whole BF16 step, with the chance that gives the update
on average, crosses each boundary at the true rate, and leaves all other weights as they round without the adapter.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from components.backends.protocol import WeightFormat, Weights
from components.h3.config import TransformerConfig, full_name, is_matrix
from components.h3.layout import Indices
from components.system.errors import RequestError
from components.weights.adapters.adapter import Adapter
from components.weights.adapters.merging import ROW_MULTIPLE, Factors, MergedTensor
from components.weights.adapters.report import KEPT_TOLERANCE, MergeReport
from components.weights.formats.checkpoint import Checkpoint
from components.weights.formats.forms.affine import Affine
from components.weights.formats.tensor_io import read_tensor

_PLAIN_SUM_TOLERANCE = 0.02  # tighter, since it is judged on a sample
_SAMPLE_ELEMENTS = 1 << 21
_EXPONENT_BITS = 0x7F800000


@dataclass
class Converter:
    """A converter adds the adapters to a checkpoint and packs its matrices in a back end's format.

    An update that rounding would lose is not merged. It becomes a branch: two thin matrices that the forward pass
    multiplies separately.
    """

    config: TransformerConfig
    checkpoint: Checkpoint
    adapters: Sequence[Adapter]
    weight_format: WeightFormat
    dtype: torch.dtype
    device: str
    quantized: bool = True
    as_arrived: bool = False  # the checkpoint is already packed in `weight_format`
    outcomes: dict[str, Outcome] = field(default_factory=dict)

    @torch.no_grad()
    def unit(self, unit: str) -> Weights:
        """Returns the converted weights of one unit, such as a block. A matrix becomes several named parts."""
        weights: Weights = {}
        for name, shape in self.config.unit_shapes(unit).items():
            name_in_model = full_name(unit, name)
            tensor = MergedTensor(name_in_model, shape, self.checkpoint, self.adapters, self.device)
            if is_matrix(name):
                module = name.removesuffix(".weight")
                for key, part in self._matrix(name_in_model, tensor).items():
                    weights[f"{module}.{key}"] = part
            else:
                weights[name] = tensor.whole().cpu()
        return weights

    def report(self) -> list[MergeReport]:
        """Returns a report for each adapter. Where adapters share a matrix, the kept share is that of their sum."""
        for name, shape in self.config.shapes().items():
            if is_matrix(name) and name not in self.outcomes:  # streamed weights are converted only when they are used
                self._decide(name, MergedTensor(name, shape, self.checkpoint, self.adapters, self.device))
        reports: list[MergeReport] = []
        for adapter in self.adapters:
            outcomes = [outcome for name, outcome in self.outcomes.items() if name in adapter.targets]
            branched = sum(any(adapter is other for other in outcome.branched) for outcome in outcomes)
            with_pairs = sum(name in adapter.pairs for name in self.outcomes)
            if not branched:
                mode = "merge"
            elif branched == with_pairs:
                mode = "branch"
            else:
                mode = "mixed"
            reports.append(
                {
                    "mode": mode,
                    "branched_matrices": branched,
                    "kept": sum((outcome.merged for outcome in outcomes), Survival()).kept,
                    "kept_if_merged": sum((outcome.if_merged for outcome in outcomes), Survival()).kept,
                }
            )
        return reports

    def _matrix(self, name: str, tensor: MergedTensor) -> Weights:
        merge, branched = self._decide(name, tensor)
        packed = self._read_packed(name, tensor) if self.as_arrived else self._packed(merge)
        return packed | self._branch(tensor, branched)

    def _packed(self, merge: Merge) -> Weights:
        """Packs a merged matrix, a chunk of rows at a time."""
        # The result is filled in place. Chunks kept for a later join would fragment the heap and hold its memory.
        packed: Weights = {}
        for rows in merge.tensor.row_chunks():
            for key, part in self.weight_format.pack(merge.rows(rows)).items():
                if key not in packed:
                    packed[key] = part.new_empty(merge.tensor.shape[0], *part.shape[1:])
                packed[key][rows[0] : rows[-1] + 1] = part
        return {key: whole.cpu() for key, whole in packed.items()}

    def _decide(self, name: str, tensor: MergedTensor) -> tuple[Merge, list[Factors]]:
        """Returns what to merge into a matrix, and the low-rank pairs that become a branch instead."""
        pairs = [] if self.as_arrived else [pair for pair in tensor.factors if pair.adapter.settings.mode != "branch"]
        merge, if_merged = _best_merge(tensor, pairs, self.weight_format, self.quantized)
        survival = if_merged
        if not if_merged.is_within(KEPT_TOLERANCE):
            pairs = [pair for pair in pairs if pair.adapter.settings.mode == "merge"]
            merge, survival = _best_merge(tensor, pairs, self.weight_format, self.quantized)
        branched = [pair for pair in tensor.factors if not any(pair is other for other in pairs)]
        self.outcomes[name] = Outcome(if_merged, survival, tuple(pair.adapter for pair in branched))
        return merge, branched

    def _branch(self, tensor: MergedTensor, factors: Sequence[Factors]) -> Weights:
        """Joins low-rank pairs into one, with their `down` matrices stacked and their `up` matrices side by side."""
        if not factors:
            return {}
        ups = []
        for pair in factors:
            ups.append(pair.up.new_zeros(tensor.shape[0], len(pair.down)))
            span, stored_rows = pair.rows.select(np.arange(tensor.shape[0]))
            ups[-1][span] = pair.up[torch.from_numpy(stored_rows).to(self.device)]
        down, up = torch.cat([pair.down for pair in factors]), torch.cat(ups, dim=1)
        return {"down": down.to("cpu", self.dtype), "up": up.to("cpu", self.dtype)}

    def _read_packed(self, name: str, tensor: MergedTensor) -> Weights:
        """Reads a matrix that the checkpoint already stores in the back end's format."""
        parts: dict[str, list[torch.Tensor]] = {"weight": [], "scales": [], "biases": []}
        for piece in tensor.pieces:
            if not isinstance(piece.encoding, Affine):
                raise RequestError(f"{piece.stored.file} is quantized only in part: {name!r} is not. Convert it again.")
            parts["weight"].append(read_tensor(piece.stored, piece.rows.order))
            parts["scales"].append(read_tensor(piece.encoding.scales, piece.rows.order).to(self.dtype))
            parts["biases"].append(read_tensor(piece.encoding.biases, piece.rows.order).to(self.dtype))
        return {key: torch.cat(found) for key, found in parts.items()}


@dataclass(frozen=True)
class Outcome:
    """An outcome records how much of the updates to one matrix survives, and which adapters became branches."""

    if_merged: Survival
    merged: Survival
    branched: tuple[Adapter, ...]


def _best_merge(
    tensor: MergedTensor, pairs: Sequence[Factors], weight_format: WeightFormat, quantized: bool
) -> tuple[Merge, Survival]:
    """Chooses the plain sum, unless quantization distorts it. A sample of evenly spaced rows decides."""
    plain, stepped = Merge(tensor, pairs), Merge(tensor, pairs, in_steps=True)
    if not tensor.pieces or not (pairs or tensor.deltas):
        return plain, Survival()
    outputs, inputs = tensor.shape
    count = min(outputs, max(1, _SAMPLE_ELEMENTS // inputs // ROW_MULTIPLE) * ROW_MULTIPLE)
    sample = [np.linspace(0, outputs - 1, count).round().astype(np.int64)]
    if_plain = plain.survival(weight_format, sample)
    if not quantized or if_plain.is_within(_PLAIN_SUM_TOLERANCE):
        return plain, if_plain
    if_stepped = stepped.survival(weight_format, sample)
    if count < outputs and not if_stepped.is_within(KEPT_TOLERANCE / 2):  # perhaps only the sample's noise
        if_stepped = stepped.survival(weight_format, tensor.row_chunks())
    return stepped, if_stepped


@dataclass(frozen=True)
class Merge:
    """A merge adds updates to a matrix, either as a plain sum or in whole BF16 steps."""

    tensor: MergedTensor
    pairs: Sequence[Factors]
    in_steps: bool = False

    def rows(self, rows: Indices) -> Tensor:
        """Returns these rows of the merged matrix in float32."""
        if not self.in_steps:
            return self.tensor.sum(rows, self.pairs)
        return self._stepped(self.tensor.base(rows), self.tensor.update(rows, self.pairs), rows)

    def survival(self, weight_format: WeightFormat, chunks: Iterable[Indices]) -> Survival:
        """Estimates from some rows how much of the update survives packing in `weight_format`."""
        stored = intended = sampled_share = 0.0
        for rows in chunks:
            base, update = self.tensor.base(rows), self.tensor.update(rows, self.pairs)
            total = self._stepped(base, update.clone(), rows) if self.in_steps else base + update
            change = weight_format.unpack(weight_format.pack(total)) - weight_format.unpack(weight_format.pack(base))
            stored += float((change * update).sum())
            intended += float(update.square().sum())
            sampled_share += len(rows) / self.tensor.shape[0]
        return Survival(stored / sampled_share, intended / sampled_share)

    def _stepped(self, base: Tensor, update: Tensor, rows: Indices) -> Tensor:
        """Adds the update in whole BF16 steps, rounding at random, and overwrites `update`.

        Each weight's random draw depends on its position alone, and not on the chunk or the device.
        """
        random = np.random.default_rng(0)
        row_draws, column_draws = (random.random(size, dtype=np.float32) for size in self.tensor.shape)
        draws = torch.from_numpy(row_draws[rows, None]).to(base.device) + torch.from_numpy(column_draws).to(base.device)
        # A weight's BF16 step is 2**-7 of the power of two below it.
        step = (base.view(torch.int32) & _EXPONENT_BITS).view(torch.float32).mul_(2**-7).clamp_min_(2**-80)
        return update.div_(step).add_(draws.frac_()).floor_().mul_(step).add_(base)


@dataclass(frozen=True)
class Survival:
    """This measures how much of an update survives rounding.

    With D the update and E the change that is really stored, `stored` is <E, D> and `intended` is <D, D>.
    """

    stored: float = 0.0
    intended: float = 0.0

    def __add__(self, other: Survival) -> Survival:
        return Survival(self.stored + other.stored, self.intended + other.intended)

    @property
    def kept(self) -> float | None:
        return self.stored / self.intended if self.intended else None

    def is_within(self, tolerance: float) -> bool:
        return abs(self.stored - self.intended) <= tolerance * self.intended
