"""Resamples and mixes a film's sound, and makes it as long as the picture and safe to encode."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from components.h3.geometry import FPS
from components.system.errors import NumericError

MODEL_RATE = 32_000
_AAC_RATES = (7350, 8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000, 64000, 88200, 96000)
_AUDIBLE_CLIPPING = 1e-4  # of the samples
_BLOCK_SECONDS = 5  # of a stream, resampled at once
_ZERO_CROSSINGS = 6  # of the resampler's sinc, on each side
_ROLL_OFF = 0.99  # the resampler's cutoff, as a share of the highest frequency that both rates hold

Samples = NDArray[np.float32]  # (2, n)


@dataclass(frozen=True)
class Sound:
    """Holds a whole sound in memory, at a rate that AAC has."""

    samples: Samples  # within [-1, 1]
    sample_rate: int
    warnings: tuple[str, ...]

    def blocks(self) -> Iterable[Samples]:
        return [self.samples]


def fit_sound(waveform: NDArray[np.float32], frames: int, sample_rate: int) -> Sound:
    """Returns the decoder's waveform, cut or padded with silence, and warnings if it is silent or clipped."""
    if not np.isfinite(waveform).all():
        raise NumericError(
            "The decoded sound holds NaN or Inf. Check the audio decoder's weights, or try another seed."
        )
    kept = waveform[:, : samples_in(frames, sample_rate)]

    warnings = []
    if (kept == kept[:, :1]).all():
        warnings.append("The decoded waveform is constant, so the clip is silent.")
    # The decoder ends in a clamp, so a sample at full scale is one that was cut off.
    if (clipped := np.count_nonzero(np.abs(kept) >= 1) / max(kept.size, 1)) >= _AUDIBLE_CLIPPING:
        warnings.append(
            f"The sound is clipped: {clipped:.2%} of its samples are at full scale. Likely causes are too few steps, "
            "a schedule or adapter strength that does not suit the weights, or a prompt that asks for loud sound."
        )
    rate = _aac_rate(sample_rate)
    samples = np.zeros((2, samples_in(frames, rate)), np.float32)
    kept = resample(kept, sample_rate, rate)[:, : samples.shape[1]]
    kept.clip(-1, 1, out=samples[:, : kept.shape[1]])
    return Sound(samples, rate, tuple(warnings))


@dataclass(frozen=True)
class Layer:
    """Places a sound in the film's frames from `start` up to `stop`, with silence once it has ended."""

    start: int
    stop: int
    sample_rate: int
    blocks: Callable[[], Iterable[Samples]]  # its samples from `start` on


@dataclass(frozen=True)
class Mix:
    """Plays several sounds on a film's clock, in constant memory. Where they overlap, only the last is heard."""

    layers: Sequence[Layer]
    frames: int

    @property
    def sample_rate(self) -> int:
        return _aac_rate(max(layer.sample_rate for layer in self.layers))

    def blocks(self) -> Iterator[Samples]:
        rate = self.sample_rate
        edges = {min(edge, self.frames) for layer in self.layers for edge in (layer.start, layer.stop)}
        for start, stop in pairwise(sorted(edges | {0, self.frames})):
            silence = Layer(start, stop, rate, lambda: [])
            layer = next((layer for layer in reversed(self.layers) if layer.start <= start < layer.stop), silence)
            reader = SampleReader(_at_rate(layer.blocks(), layer.sample_rate, rate))
            first, last = samples_in(start, rate), samples_in(stop, rate)
            for position in range(samples_in(layer.start, rate), last, rate):
                count = min(rate, last - position)
                block = reader.take(count)
                yield np.pad(block, ((0, 0), (0, count - block.shape[1])))[:, max(first - position, 0) :].clip(-1, 1)


class SampleReader:
    """Hands out a stream of blocks in pieces of any length."""

    def __init__(self, blocks: Iterable[Samples]) -> None:
        self._blocks, self._rest = iter(blocks), np.zeros((2, 0), np.float32)

    def take(self, count: int) -> Samples:
        """Returns the next `count` samples, or fewer at the end."""
        pieces, available = [self._rest], self._rest.shape[1]
        while available < count and (block := next(self._blocks, None)) is not None:
            pieces.append(block)
            available += block.shape[1]
        joined = np.concatenate(pieces, axis=1) if len(pieces) > 1 else self._rest
        self._rest = joined[:, count:]
        return joined[:, :count]


def samples_in(frames: int, sample_rate: int) -> int:
    """Counts samples, rounded up and in integers: with floats, a whole number of samples can come out one too many."""
    return -(-frames * sample_rate // FPS)


def resample(samples: NDArray[np.float32], rate: int, new_rate: int = MODEL_RATE) -> NDArray[np.float32]:
    """Resamples (channels, n) to (channels, ceil(n * new_rate / rate)), through a Hann-windowed sinc."""
    if rate == new_rate:
        return samples
    cutoff = _ROLL_OFF * min(1, new_rate / rate)
    reach = math.ceil(_ZERO_CROSSINGS / cutoff)
    new_length = (samples.shape[1] * new_rate + rate - 1) // rate
    # Each new sample lies at an old one plus a fraction, and the same few fractions (the phases) recur.
    nearest, remainders = np.divmod(np.arange(new_length) * rate, new_rate)
    common = math.gcd(rate, new_rate)
    phases = np.arange(0, new_rate, common) / new_rate
    phase_of = remainders // common
    padded = np.pad(samples, ((0, 0), (reach, reach + 1)))
    result = np.zeros((len(samples), len(nearest)), np.float32)
    # A tap at a time: one matrix of all phases would take gigabytes for a rate such as 44,101.
    for tap in range(2 * reach + 2):
        distance = ((tap - reach - phases) * cutoff).clip(-_ZERO_CROSSINGS, _ZERO_CROSSINGS)
        weights = cutoff * np.sinc(distance) * np.cos(distance * np.pi / (2 * _ZERO_CROSSINGS)) ** 2
        result += weights.astype(np.float32)[phase_of] * padded[:, tap:].take(nearest, axis=1)
    return result


def _at_rate(blocks: Iterable[Samples], rate: int, new_rate: int) -> Iterator[Samples]:
    """Resamples a stream. Whole seconds begin on a sample at both rates, so pieces with such margins join exactly."""
    if rate == new_rate:
        yield from blocks
        return
    reader = SampleReader(blocks)
    before, current = reader.take(0), reader.take(_BLOCK_SECONDS * rate)
    while current.size:
        following = reader.take(_BLOCK_SECONDS * rate)
        resampled = resample(np.concatenate([before, current, following[:, :rate]], axis=1), rate, new_rate)
        margin = new_rate if before.size else 0
        yield resampled[:, margin : margin + _BLOCK_SECONDS * new_rate]
        before, current = current[:, -rate:], following


def _aac_rate(sample_rate: int) -> int:
    """Returns the same rate, or the next higher one that AAC has."""
    return next((rate for rate in _AAC_RATES if rate >= sample_rate), _AAC_RATES[-1])
