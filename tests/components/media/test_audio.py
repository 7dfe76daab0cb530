import math
from fractions import Fraction

import numpy as np
import pytest

from components.media.audio import read_audio, stream_audio
from components.media.mp4 import read_sound, write_mp4
from components.media.probe import SoundFile, probe
from components.media.sound import Layer, Mix, resample
from components.system.errors import RequestError
from tests.support.footage import HEIGHT, WIDTH, chirps, numbered, write_sound, write_video


def error(actual, expected):
    assert actual.shape == (2, expected.shape[1])
    return np.linalg.norm(actual - expected) / np.linalg.norm(np.broadcast_to(expected, actual.shape))


@pytest.mark.parametrize(
    ("kind", "codec", "rate", "channels", "tolerance"),
    [
        ("wav", "pcm_s16le", 11_111, 1, 1e-4),
        ("wav", "pcm_f32le", 96_000, 2, 0),
        ("wav", "pcm_u8", 8000, 2, 0.03),
        ("flac", "flac", 44_100, 2, 1e-4),
        ("mp3", "libmp3lame", 44_100, 2, 0.08),
        ("mp3", "libmp3lame", 22_050, 1, 0.08),
        ("ipod", "aac", 16_000, 2, 0.08),
        ("ipod", "alac", 48_000, 1, 1e-4),
        ("ogg", "libopus", 48_000, 1, 0.08),
        ("ogg", "flac", 32_000, 2, 1e-4),
    ],
)
def test_any_span_of_a_sound_is_read_at_its_own_rate(tmp_path, kind, codec, rate, channels, tolerance):
    samples = chirps(channels, 4, rate)
    sound = probe(write_sound(tmp_path / "sound.mp4", kind, samples, rate, codec))
    assert (type(sound), sound.sample_rate, sound.duration) == (SoundFile, rate, pytest.approx(4, abs=0.03))
    for start, seconds in ((0, 22 / 24), (0.25, 0.5), (2.5, 1)):
        span = read_audio(sound, start, seconds)
        assert span.dtype == np.float32
        assert error(span, samples[:, round(start * rate) :][:, : int(seconds * rate)]) <= tolerance
    assert read_audio(sound, 3, 1e6).shape[1] == pytest.approx(rate, abs=1024)
    assert read_audio(sound, 9, 1).shape == (2, 0)


@pytest.mark.parametrize(("kind", "codec"), [("wav", "pcm_s16le"), ("flac", "flac")])
def test_surround_sound_is_mixed_down_without_clipping(tmp_path, kind, codec):
    left, right, centre, _, back_left, back_right = samples = 2.4 * chirps(6, 0.5, 16_000)
    half = math.sqrt(0.5)  # ITU-R BS.775
    expected = np.stack([left + half * (centre + back_left), right + half * (centre + back_right)]) / (1 + 2 * half)
    assert error(read_audio(probe(write_sound(tmp_path / "a", kind, samples, 16_000, codec)), 0, 1), expected) < 1e-3


@pytest.mark.parametrize("kind", ["mov", "matroska"])
@pytest.mark.parametrize(("picture_starts", "sound_starts"), [(0, 0), (0, 0.5), (0.5, 0)])
def test_a_videos_sound_counts_from_its_first_picture(tmp_path, kind, picture_starts, sound_starts):
    rate, times = 8000, [Fraction(picture_starts) + Fraction(index, 10) for index in range(20)]
    track = {"samples": chirps(2, 3, rate), "rate": rate, "start": sound_starts, "codec": "pcm_s16le"}
    sound = probe(write_video(tmp_path / "clip", numbered(20), 10, times, kind=kind, sound=track)).sound
    expected = np.pad(track["samples"], ((0, 0), (int(sound_starts * rate), 0)))[:, int(picture_starts * rate) :]
    assert sound.duration == pytest.approx(expected.shape[1] / rate, abs=0.01)
    assert error(read_audio(sound, 0, 9), expected) < 1e-3
    np.testing.assert_array_equal(np.concatenate(list(stream_audio(sound)), axis=1), read_audio(sound, 0, 9))
    assert error(read_audio(sound, 1.5, 0.5), expected[:, 12_000:16_000]) < 1e-3


def test_our_own_clip_is_read_back_in_step(tmp_path):
    samples = chirps(2, 2, 32_000)
    write_mp4(tmp_path / "clip", [numbered(48)], WIDTH, HEIGHT, Mix([Layer(0, 48, 32_000, lambda: [samples])], 48))
    video = probe(tmp_path / "clip")
    assert (video.frames, video.sound.duration) == (48, pytest.approx(2, abs=1e-3))
    assert error(read_audio(video.sound, 1, 0.75), samples[:, 32_000:56_000]) < 0.05


def test_a_sound_with_nan_is_refused(tmp_path):
    sound = probe(write_sound(tmp_path / "a", "wav", np.full((1, 800), np.nan), 8000, "pcm_f32le"))
    with pytest.raises(RequestError, match="NaN"):
        read_audio(sound, 0, 1)


@pytest.mark.parametrize("rate", [8000, 11_025, 32_000, 44_100, 48_000, 96_000])
def test_resampling_equals_the_port_of_torchaudios(rate):
    mx = pytest.importorskip("mlx.core")
    from mlx_vlm.models.minimax_h3.processing import resample_waveform

    samples = np.random.default_rng(rate).uniform(-1, 1, (2, 1501)).astype(np.float32)
    np.testing.assert_allclose(resample(samples, rate), resample_waveform(mx.array(samples), rate, 32_000), atol=2e-4)


@pytest.mark.parametrize("rate", [7919, 44_101, 192_000])
def test_resampling_is_a_windowed_sinc_at_any_rate(rate):
    samples = np.random.default_rng(rate).uniform(-1, 1, (2, 301)).astype(np.float32)
    band = 0.99 * min(rate, 32_000)
    lags = band * (np.arange(301)[:, None] / rate - np.arange(math.ceil(301 * 32_000 / rate)) / 32_000)
    weights = np.where(abs(lags) < 6, np.sinc(lags) * (1 + np.cos(np.pi * lags / 6)) / 2, 0) * band / rate
    np.testing.assert_allclose(resample(samples, rate), samples @ weights, atol=1e-6)


@pytest.mark.parametrize(("rate", "stored"), [(44_100, 44_100), (8000, 8000), (37_800, 44_100), (192_000, 96_000)])
def test_a_given_waveform_goes_into_the_mp4_at_its_own_rate_if_aac_has_it(tmp_path, rate, stored):
    sound = Mix([Layer(0, 12, rate, lambda: [chirps(2, 1, rate)])], 12)
    write_mp4(tmp_path / "clip", [numbered(12)], WIDTH, HEIGHT, sound)
    samples, found = read_sound(tmp_path / "clip")
    assert found == stored
    assert error(samples, chirps(2, 0.5, stored)) < 0.08
