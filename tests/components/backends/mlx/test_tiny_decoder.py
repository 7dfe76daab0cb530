"""TAEH3 on both back ends."""

import mlx.core as mx
import numpy as np
import pytest
import torch

from components.backends.mlx.footprint import tiny_decoder_bytes
from components.backends.torch.tiny_decoder import TinyVideoDecoder
from components.h3.geometry import Geometry
from components.system.errors import NumericError
from components.weights.sources.tiny_decoder import read_part
from tests.support.tiny_decoder import RELEASED, plain_tiny_decode, write_tiny_decoder


@pytest.fixture
def file(tmp_path):
    return write_tiny_decoder(tmp_path / "taeh3.safetensors")


@pytest.fixture
def decoders(backend, file):
    return backend.tiny_decoder(read_part(file)), TinyVideoDecoder(read_part(file), torch.device("cpu"), torch.float32)


def latents_of(geometry):
    return 2 * np.random.default_rng(0).standard_normal(geometry.video_shape, dtype=np.float32)


def decode(decoder, latents):
    return np.concatenate(list(decoder.decode(latents, lambda done, total: None)))


@pytest.mark.parametrize("frames", [22, 56])
def test_both_back_ends_match_the_plain_statement_and_each_other(decoders, file, frames):
    latents, clips = latents_of(Geometry(64, 32, frames)), []
    levels = plain_tiny_decode(file, latents)
    assert levels.shape == (frames, 32, 64, 3)
    assert levels.std(axis=0).mean() > 4

    for decoder in decoders:
        ticks = []
        chunks = list(decoder.decode(latents, lambda *progress, ticks=ticks: ticks.append(progress)))
        assert [len(chunk) for chunk in chunks] == [17] * (frames // 17) + [5]
        assert all(chunk.dtype == np.uint8 and chunk.flags.c_contiguous for chunk in chunks)
        assert ticks == [(done + 1, 4 * latents.shape[1]) for done in range(4 * latents.shape[1])]
        clips.append(np.concatenate(chunks))
        assert np.abs(clips[-1] - levels).max() < 0.5 + 255e-4
    assert np.mean(clips[0] != clips[1]) < 1e-3


def test_float16_is_within_two_levels(decoders, file):
    latents = latents_of(Geometry(32, 32, 22))
    half = TinyVideoDecoder(read_part(file), torch.device("cpu"), torch.float16)
    assert 0.5 < np.abs(decode(half, latents) - plain_tiny_decode(file, latents)).max() < 2
    names = [decoder.kernels()["decoder"] for decoder in (*decoders, half)]
    assert names == ["tiny, mlx float32", "tiny, torch float32", "tiny, torch float16"]


def test_nan_is_an_error(decoders):
    latents = latents_of(Geometry(32, 32, 22))
    latents[0, -1, 0, 0] = np.nan
    for decoder in decoders:
        with pytest.raises(NumericError, match="decoder=full"):
            decode(decoder, latents)


def test_latents_are_taken_only_as_frames_are_asked_for(decoders):
    for decoder in decoders:
        ticks = []
        next(decoder.decode(latents_of(Geometry(32, 32, 1450)), lambda *progress, ticks=ticks: ticks.append(progress)))
        assert len(ticks) == 20


def test_memory_at_the_released_widths_is_as_estimated(backend, tmp_path):
    geometry = Geometry(96, 64, 22)
    backend.reset_peak()
    before = backend.peak_bytes()
    decoder = backend.tiny_decoder(read_part(write_tiny_decoder(tmp_path / "taeh3.safetensors", RELEASED)))
    weights = mx.get_active_memory() - before
    decode(decoder, latents_of(geometry))

    assert backend.peak_bytes() - before - weights == pytest.approx(tiny_decoder_bytes(geometry) - weights, rel=0.3)
