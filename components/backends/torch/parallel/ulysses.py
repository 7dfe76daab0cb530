"""In Ulysses, a rank does all the row-wise work on its own rows, and attends over every row with its own heads."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from components.backends.protocol import Conditioning
from components.backends.shares import head_rounds, length, shares, within
from components.backends.torch.attention.dense import Attention
from components.backends.torch.operations import Share
from components.backends.torch.parallel.group import Group
from components.backends.torch.passes import RowSlots
from components.backends.torch.transformer import Predictor, Transformer
from components.h3.attention import AttentionPolicy
from components.h3.layout import Layout, Run


class ExchangedAttention:
    """Sparse attention chooses for each head alone, so it runs between the exchanges as it is."""

    def __init__(self, attention: Attention, group: Group, rows: int, heads: int) -> None:
        self.attention, self.group, self.heads = attention, group, heads
        self.rows = [length(share) for share in shares(rows, group.size)]
        self.rounds = head_rounds(heads, group.size, group.device.type)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, step: int, block: int) -> Tensor:
        """The results take the place of the queries that they answer, which saves their memory."""
        for heads in self.rounds:
            self._back_into(q, self._attend(q, k, v, gate, heads, step, block), heads)
        return q.contiguous()

    def name(self) -> str:
        return self.attention.name()

    def exact_share(self) -> float | None:
        """Returns the share over all heads. It is a collective, so every rank must call it."""
        head_count = length(shares(self.heads, self.group.size)[self.group.rank])
        share = self.attention.exact_share()
        return self.group.total(head_count * (share or 0.0)) / self.heads or None

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, heads: Sequence[slice], step: int, block: int
    ) -> Tensor:
        q, k, v = (self._all_rows(x, heads) for x in (q, k, v))
        gate = None if gate is None else self._all_rows(gate, heads)
        return self.attention(q, k, v, gate, step, block) if q.numel() else q

    def _all_rows(self, x: Tensor, heads: Sequence[slice]) -> Tensor:
        by_heads, by_rows = self._sizes(x, heads)
        sent = x.new_empty(sum(by_heads))
        for run, theirs in zip(torch.split(sent, by_heads), heads, strict=True):
            run.view_as(x[:, theirs]).copy_(x[:, theirs])
        received = self.group.exchange(sent, by_heads, by_rows)
        return received.view(sum(self.rows), length(heads[self.group.rank]), x.shape[2])

    def _back_into(self, out: Tensor, attended: Tensor, heads: Sequence[slice]) -> None:
        by_heads, by_rows = self._sizes(out, heads)
        received = self.group.exchange(attended.flatten(), by_rows, by_heads)
        for run, theirs in zip(torch.split(received, by_heads), heads, strict=True):
            out[:, theirs] = run.view_as(out[:, theirs])

    def _sizes(self, x: Tensor, heads: Sequence[slice]) -> tuple[list[int], list[int]]:
        """Returns, for each rank, the size of this one's rows of its heads, and of its rows of this one's heads."""
        row_count, _, head_dim = x.shape
        head_count = length(heads[self.group.rank])
        return [row_count * length(h) * head_dim for h in heads], [rows * head_count * head_dim for rows in self.rows]


class SharePredictor(Predictor):
    """Takes whole streams, and embeds only its own rows of them. Every rank gets the whole velocities."""

    def __init__(self, model: Transformer, conditioning: Conditioning, group: Group) -> None:
        super().__init__(model, conditioning)
        layout, whole = self.layout, self.sequence
        self.group, self.shares = group, shares(layout.rows, group.size)
        self.share = share = self.shares[group.rank]
        self.video_rows = slice(layout.video_start, layout.rows)
        self.audio_rows = slice(layout.audio_start, layout.video_start)
        self.fixed_rows = self.fixed_rows[share]
        self.sequence = replace(
            whole,
            slots=RowSlots.of(_runs_within(layout, share), group.device),
            cos=whole.cos[share].clone(),  # a view need not be aligned, and Triton would compile again for it
            sin=whole.sin[share].clone(),
            attention=ExchangedAttention(whole.attention, group, layout.rows, model.config.heads),
        )

    def embed(self, video: Tensor, audio: Tensor) -> Tensor:
        return super().embed(video[within(self.share, self.video_rows)], audio[within(self.share, self.audio_rows)])

    @torch.inference_mode()
    def heads(self, x: Tensor, step: int) -> tuple[Tensor, Tensor]:
        def gathered(name: str, rows: slice, modulation: Tensor) -> Tensor:
            counts = [length(within(rows, theirs)) for theirs in self.shares]
            return self.group.all_gather(self._head(name, x[within(rows, self.share)], modulation, step), counts)

        video, audio = self.final_modulation[step]
        return gathered("video_out", self.video_rows, video), gathered("audio_out", self.audio_rows, audio)


def warm_up_share(model: Transformer, layout: Layout, attention: AttentionPolicy, group: Group) -> None:
    rounds = head_rounds(model.config.heads, group.size, group.device.type)
    heads = frozenset(length(each[group.rank]) for each in rounds) - {0}
    share = Share(_runs_within(layout, shares(layout.rows, group.size)[group.rank]), heads)
    model.operations.check(attention, layout, model.weight_format, share)


def _runs_within(layout: Layout, share: slice) -> tuple[Run, ...]:
    parts = ((within(slice(start, stop), share), slot) for start, stop, slot in layout.runs())
    return tuple(Run(part.start, part.stop, slot) for part, slot in parts if length(part))
