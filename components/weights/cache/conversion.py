"""From a checkpoint and its adapters to the weights that a forward uses, one unit at a time and rounded once."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from components.backend import WeightFormat, Weights
from components.errors import RequestError
from components.h3.config import TransformerConfig, full_name, is_matrix
from components.weights.adapters.adapter import Adapter
from components.weights.adapters.merging import ROW_MULTIPLE, Factors, MergedTensor
from components.weights.formats.checkpoint import Checkpoint
from components.weights.formats.reader import read_tensor
from components.weights.formats.stored_formats import Affine

MIN_KEPT = 0.9
SAMPLE_ELEMENTS = 1 << 21


@dataclass(frozen=True)
class Survival:
    """With D an update and E the change that is really stored, the kept share is <E, D> / <D, D>."""

    stored: float = 0.0
    intended: float = 0.0

    def __add__(self, other: "Survival") -> "Survival":
        return Survival(self.stored + other.stored, self.intended + other.intended)

    @property
    def kept(self) -> float | None:
        return self.stored / self.intended if self.intended else None


@dataclass(frozen=True)
class Outcome:
    """What became of the updates to one matrix."""

    if_merged: Survival
    merged: Survival
    branched: tuple[Adapter, ...]


@dataclass
class Converter:
    config: TransformerConfig
    checkpoint: Checkpoint
    adapters: Sequence[Adapter]
    weight_format: WeightFormat
    dtype: torch.dtype
    device: str
    as_arrived: bool = False  # the checkpoint is already packed in `weight_format`
    outcomes: dict[str, Outcome] = field(default_factory=dict)

    @torch.no_grad()
    def unit(self, unit: str) -> Weights:
        weights: Weights = {}
        for name, shape in self.config.unit_shapes(unit).items():
            ours = full_name(unit, name)
            tensor = MergedTensor(ours, shape, self.checkpoint, self.adapters, self.device)
            if is_matrix(name):
                weights |= {
                    f"{name.removesuffix('.weight')}.{key}": part for key, part in self._matrix(ours, tensor).items()
                }
            else:
                weights[name] = tensor.whole().cpu()
        return weights

    def report(self) -> list[dict[str, object]]:
        """For each adapter. Where adapters share a matrix, the kept share is that of their sum."""
        for name, shape in self.config.shapes().items():
            if is_matrix(name) and name not in self.outcomes:  # streamed weights are converted only when they are used
                self._decide(name, MergedTensor(name, shape, self.checkpoint, self.adapters, self.device))
        reports: list[dict[str, object]] = []
        for adapter in self.adapters:
            outcomes = [outcome for name, outcome in self.outcomes.items() if name in adapter.targets]
            branched = sum(any(adapter is other for other in outcome.branched) for outcome in outcomes)
            with_pairs = sum(name in adapter.pairs for name in self.outcomes)
            reports.append(
                {
                    "mode": "merge" if not branched else "branch" if branched == with_pairs else "mixed",
                    "branched_matrices": branched,
                    "kept": sum((outcome.merged for outcome in outcomes), Survival()).kept,
                    "kept_if_merged": sum((outcome.if_merged for outcome in outcomes), Survival()).kept,
                }
            )
        return reports

    def _matrix(self, name: str, tensor: MergedTensor) -> Weights:
        merged, branched = self._decide(name, tensor)
        if self.as_arrived:
            return self._arrived(name, tensor) | self._branch(tensor, branched)
        return self._packed(tensor, merged) | self._branch(tensor, branched)

    def _packed(self, tensor: MergedTensor, factors: Sequence[Factors]) -> Weights:
        """Filled in place: chunks kept for a later join would scatter among the temporaries and pin their memory."""
        packed: Weights = {}
        for rows in tensor.row_chunks():
            for key, part in self.weight_format.pack(tensor.sum(rows, factors)).items():
                if key not in packed:
                    packed[key] = part.new_empty(tensor.shape[0], *part.shape[1:])
                packed[key][rows[0] : rows[-1] + 1] = part
        return {key: whole.cpu() for key, whole in packed.items()}

    def _decide(self, name: str, tensor: MergedTensor) -> tuple[list[Factors], list[Factors]]:
        """The pairs to merge, and those to branch."""
        merged = [] if self.as_arrived else [pair for pair in tensor.factors if pair.adapter.settings.mode != "branch"]
        if_merged = survival = self._survival(tensor, merged)
        if if_merged.kept is not None and if_merged.kept < MIN_KEPT:
            merged = [pair for pair in merged if pair.adapter.settings.mode == "merge"]
            survival = self._survival(tensor, merged)
        branched = [pair for pair in tensor.factors if not any(pair is other for other in merged)]
        self.outcomes[name] = Outcome(if_merged, survival, tuple(pair.adapter for pair in branched))
        return merged, branched

    def _survival(self, tensor: MergedTensor, factors: Sequence[Factors]) -> Survival:
        """Measured on evenly spaced rows, so that it costs a few per cent of the merge."""
        if not tensor.pieces or not (factors or tensor.deltas):
            return Survival()
        outputs, inputs = tensor.shape
        count = min(outputs, max(1, SAMPLE_ELEMENTS // inputs // ROW_MULTIPLE) * ROW_MULTIPLE)
        rows = np.linspace(0, outputs - 1, count).round().astype(np.int64)
        base, update = tensor.base(rows), tensor.update(rows, factors)
        pack, unpack = self.weight_format.pack, self.weight_format.unpack
        change = unpack(pack(base + update)) - unpack(pack(base))
        return Survival(
            float((change * update).sum()) * outputs / count, float(update.square().sum()) * outputs / count
        )

    def _branch(self, tensor: MergedTensor, factors: Sequence[Factors]) -> Weights:
        """All the pairs as one: their `down`s stacked, and their `up`s side by side."""
        if not factors:
            return {}
        ups = []
        for pair in factors:
            ups.append(pair.up.new_zeros(tensor.shape[0], len(pair.down)))
            span, own_rows = pair.rows.select(np.arange(tensor.shape[0]))
            ups[-1][span] = pair.up[torch.from_numpy(own_rows).to(self.device)]
        down, up = torch.cat([pair.down for pair in factors]), torch.cat(ups, dim=1)
        return {"down": down.to("cpu", self.dtype), "up": up.to("cpu", self.dtype)}

    def _arrived(self, name: str, tensor: MergedTensor) -> Weights:
        parts: dict[str, list[torch.Tensor]] = {"weight": [], "scales": [], "biases": []}
        for piece in tensor.pieces:
            if not isinstance(piece.encoding, Affine):
                raise RequestError(f"{piece.stored.file} is quantized only in part: {name!r} is not. Convert it again.")
            parts["weight"].append(read_tensor(piece.stored, piece.rows.order))
            parts["scales"].append(read_tensor(piece.encoding.scales, piece.rows.order).to(self.dtype))
            parts["biases"].append(read_tensor(piece.encoding.biases, piece.rows.order).to(self.dtype))
        return {key: torch.cat(found) for key, found in parts.items()}
