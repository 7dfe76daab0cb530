"""This module judges whether one configuration is faster than another, or only had a quieter machine.

A sweep runs its configurations one after another, so other work on the machine can slow all the requests of one.
The stages that do the same work in both are the control: they show how fast the machine was for each request.
Without a control, a lead counts only if it is larger than a busy machine can explain.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import pandas as pd
from scipy import stats

from components.report.configurations import TIME, Configuration, paired
from components.report.jobs import SPEED
from components.report.labels import configures, differing, short_name

CHANCE = 0.05
UNSEEN_SLOWDOWN = 3  # how many times slower the machine may have been for one configuration, if no control shows it
NOTABLE_DRIFT = 1.2
# A shorter stage mostly runs between two turns of another program, and so does not show that the machine is busy.
_LEAST_CONTROL_SECONDS = 0.02

_TRANSFORMER = (
    *("adapter", "extra_adapters", "scheduler", "vsa", "step_cache", "quantization"),
    *("hardware.placement.transformer", "hardware.fuse_passes", "model.steps", "model.transformer", "model.adapters"),
)
_TEXT_ENCODER = ("quantization.text_encoder", "hardware.placement.text_encoder", "model.text_encoder")
_CONDITIONING = ("rewrite", "keyframe_opening", "fit", "reference_image_edge", "reference_video_edge")
# A student comes with the VAEs of its base model, so another `model.path` leaves the decoding the same.
_BEFORE_DECODING = (*_TRANSFORMER, *_TEXT_ENCODER, *_CONDITIONING, "model.path", "preview")
_PICTURE = ("width", "height", "aspect_ratio", "output_size", "decoder", "model.vae")
# The audio decoder is never streamed, and loading it is no part of its stage's time.
_PLACEMENT = ("hardware.placement", "hardware.memory_gib", "hardware.host_memory_gib")
# For each stage, the settings that leave its work the same. Any other setting may change it.
_UNAFFECTED_BY = {
    "encode_prompt": (*_TRANSFORMER, "decoder", "hardware.placement.vae", "frames"),
    "denoise": (*_TEXT_ENCODER, "decoder", "hardware.placement.vae"),
    "decode_audio": (*_BEFORE_DECODING, *_PICTURE, *_PLACEMENT),
    "decode_video": _BEFORE_DECODING,
}


def sign_test(wins: int, count: int) -> float:
    """Returns the two-sided probability of so uneven a result between equals."""
    return float(stats.binomtest(wins, count).pvalue) if count else 1.0


@dataclass(frozen=True)
class Lead:
    """Says how far `first` is ahead of `second` in time, on the requests for which both were timed."""

    first: Configuration
    second: Configuration

    @cached_property
    def times(self) -> tuple[pd.Series, pd.Series]:
        return paired(self.first, self.second, TIME)

    @property
    def count(self) -> int:
        return len(self.times[0])

    @property
    def wins(self) -> int:
        return int((self.times[0] < self.times[1]).sum())

    @property
    def ratio(self) -> float:
        return _ratio_of_medians(*self.times)

    @cached_property
    def control_stages(self) -> list[str]:
        """Returns the timed stages whose work is the same in both, if they take long enough to tell anything."""
        jobs = self.first.finished[0], self.second.finished[0]
        everyone = (*self.first.finished, *self.second.finished)
        if len({(job.text("device"), job.text("versions.h3run")) for job in everyone}) > 1:
            return []
        keys = {short_name(key) for key in differing([job.options for job in jobs]) if configures(key)}
        keys -= {"experiment", "model"}  # whose own keys say what differs
        for model in ("text_encoder", "transformer", "vae"):  # `auto` may have placed it differently for each
            if len({job.text(f"resolved.placement.{model}") for job in jobs}) > 1:
                keys.add(f"hardware.placement.{model}")
        stages = [stage for stage, unaffected in _UNAFFECTED_BY.items() if all(_is_in(key, unaffected) for key in keys)]
        if "quantization.text_encoder" in keys or not self.first.times_prompt_encoding:
            stages = [stage for stage in stages if stage != "encode_prompt"]
        stages = [stage for stage in stages if all(job.number(f"seconds.{stage}") for job in jobs)]
        is_long_enough = stages and all(
            self._total(one, stages).median() >= _LEAST_CONTROL_SECONDS for one in (self.first, self.second)
        )
        return stages if is_long_enough else []

    @cached_property
    def control_times(self) -> tuple[pd.Series, pd.Series]:
        return self._total(self.first, self.control_stages), self._total(self.second, self.control_stages)

    @property
    def slowdown(self) -> float:
        """Returns how much slower the control was for the second. It is 1 without a control."""
        return _ratio_of_medians(*self.control_times) if self.control_stages else 1.0

    @property
    def drift(self) -> float:
        """Returns the factor by which the control differs, in either direction."""
        return max(self.slowdown, 1 / self.slowdown)

    @property
    def is_disturbed(self) -> bool:
        """Says whether a change in the machine's speed is as large as the lead, or could be what made it clear."""
        if self.control_stages and self.drift >= self.ratio:
            return True
        return self._probability(slowdown=1.0) < CHANCE <= self.probability

    @cached_property
    def probability(self) -> float:
        """Returns how often equals give such a lead. It must hold as measured, and also at equal machine speed."""
        as_measured = self._probability(slowdown=1.0)
        if not self.control_stages:
            return max(as_measured, self._probability(slowdown=UNSEEN_SLOWDOWN))
        first, second = self.control_times
        return max(as_measured, self._probability(slowdown=second / first))

    def is_clear(self, chance: float = CHANCE) -> bool:
        return self.probability < chance and not self.is_disturbed

    def _total(self, one: Configuration, stages: list[str]) -> pd.Series:
        seconds = pd.DataFrame({stage: one.by_request(f"seconds.{stage}") for stage in stages})
        return seconds.sum(axis=1).reindex(self.times[0].index)

    def _probability(self, slowdown: pd.Series | float) -> float:
        """Returns the lead's p-value if the machine was `slowdown` times slower for the second. A tie is a loss."""
        first, second = self.times
        wins = int((first * slowdown < second).sum())
        by_requests = sign_test(wins, self.count) if 2 * wins > self.count else 1.0

        def repeats(one: Configuration, key: str) -> pd.Series:
            return one.by_request(f"repeats.{key}").reindex(first.index)

        slowest, fastest = repeats(self.first, f"{SPEED}.max"), repeats(self.second, f"{SPEED}.min")
        if not self.count or not (slowest * slowdown < fastest).all():
            return by_requests
        # Of all the orders in which two equals' repeats can fall, only one has all of the first's in front.
        counts = zip(repeats(self.first, "count").fillna(1), repeats(self.second, "count").fillna(1), strict=True)
        by_repeats = 2 * math.prod(1 / math.comb(int(a + b), int(a)) for a, b in counts)
        return min(by_requests, by_repeats)


def _ratio_of_medians(first: pd.Series, second: pd.Series) -> float:
    return float(second.median() / first.median()) if first.median() > 0 and second.median() > 0 else math.nan


def _is_in(key: str, groups: tuple[str, ...]) -> bool:
    return any(key == group or key.startswith(f"{group}.") for group in groups)
