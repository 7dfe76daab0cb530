"""Videos and sounds are read as a player shows and plays them, or are refused by name."""

import struct

import av
import numpy as np
import pytest
from PIL import Image

from components.media.audio import read_audio, stream_audio
from components.media.probe import probe
from components.media.video import read_video
from components.system.errors import RequestError
from tests.support.footage import HEIGHT, WIDTH, chirps, hdr_signal, numbered, numbers, write_sound, write_video

PQ, HLG = 16, 18


def all_frames(path):
    video = probe(path)
    return read_video(video, video.frames, video.width, video.height)


def packet_spans(path, kind):
    with av.open(str(path)) as container:
        return [(packet.pos, packet.size) for packet in container.demux(**{kind: 0}) if packet.size]


def overwrite(path, start, content):
    data = path.read_bytes()
    path.write_bytes(data[:start] + content + data[start + len(content) :])


def read_as_hdr(tmp_path, signals, transfer):
    """Writes one flat 10-bit frame for each signal, and returns the colours that are read."""
    frames = []
    for signal in signals:
        rgb = av.VideoFrame.from_ndarray(np.full((64, 64, 3), 65535 * signal, np.uint16), format="rgb48le")
        frames.append(rgb.reformat(format="yuv420p10le", dst_colorspace="ITU709", dst_color_range="MPEG"))
    tags = {"pix_fmt": "yuv420p10le", "colorspace": 1, "color_range": 1, "color_primaries": 9, "color_trc": transfer}
    # With B-frames allowed, x265 gives a clip of one or two frames decoding times that differ from run to run.
    options = {"x265-params": "log-level=none:qp=8:pools=none:bframes=0"}
    path = write_video(tmp_path / "clip", frames, 24, codec="libx265", options=options, **tags)
    assert probe(path).warnings == ()
    return all_frames(path)[:, 32, 32].astype(int)


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_hdr_keeps_its_colours(tmp_path, transfer):
    colours = [(16, 16, 16), (128, 128, 128), (190, 70, 50), (60, 160, 70), (60, 90, 190), (190, 150, 120)]
    read = read_as_hdr(tmp_path, [hdr_signal(colour, transfer) for colour in colours], transfer)
    np.testing.assert_allclose(read, colours, atol=5)


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_hdr_highlights_stay_apart(tmp_path, transfer):
    signals = [hdr_signal((255, 255, 255), transfer, brightness) for brightness in (1, 1.5, 2.5, 4.5)]
    levels = read_as_hdr(tmp_path, signals, transfer)[:, 1]
    assert levels[0] > 220 and (np.diff(levels) >= 4).all()


def test_a_bright_hdr_orange_does_not_turn_yellow(tmp_path):
    red, green, blue = read_as_hdr(tmp_path, [hdr_signal((255, 160, 40), PQ, brightness=3)], PQ)[0]
    assert (green - blue) / (red - blue) == pytest.approx((160 - 40) / (255 - 40), abs=0.08)


@pytest.mark.parametrize(
    ("codec", "pixel_format", "kind"),
    [("qtrle", "argb", "mov"), ("prores_ks", "yuva444p10le", "mov"), ("libvpx-vp9", "yuva420p", "webm")],
)
def test_a_transparent_video_is_put_on_white(tmp_path, codec, pixel_format, kind):
    pixels = np.full((HEIGHT, WIDTH, 4), (200, 40, 40, 255), np.uint8)
    pixels[:, :32, 3], pixels[:, 32:48, 3] = 0, 128
    frames = [av.VideoFrame.from_ndarray(pixels, format="rgba") for _ in range(3)]
    path = write_video(tmp_path / "clip", frames, 24, codec=codec, kind=kind, pix_fmt=pixel_format)
    expected = [(255, 255, 255), (227, 147, 147), (200, 40, 40)]
    np.testing.assert_allclose(all_frames(path)[2, 24, [8, 40, 70]], expected, atol=4)
    assert "white" in probe(path).warnings[0]


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "AVIF"])
def test_an_animated_picture_is_a_video(tmp_path, kind):
    first, *rest = map(Image.fromarray, numbered(3))
    first.save(tmp_path / "moving", kind, save_all=True, append_images=rest, duration=[250, 500, 250])
    assert numbers(all_frames(tmp_path / "moving")) == [0] * 6 + [1] * 12 + [2] * 6
    assert numbers(read_video(probe(tmp_path / "moving"), 7, WIDTH, HEIGHT, last=True)) == [1] + [2] * 6


def test_a_gif_without_delays_plays_at_ten_frames_a_second(tmp_path):
    first, *rest = map(Image.fromarray, numbered(10))
    first.save(tmp_path / "moving", "GIF", save_all=True, append_images=rest, duration=0)
    assert probe(tmp_path / "moving").duration == 1


def test_interlaced_video_is_not_combed(tmp_path):
    frames = numbered(30)
    frames[:, 32:] = 0
    for index, frame in enumerate(frames):  # a bar that moves between the two fields of a frame
        left = 16 * (index % 4)
        frame[32::2, left : left + 8] = frame[33::2, left + 8 : left + 16] = 255
    path = write_video(tmp_path / "clip", frames, 24, options={"flags": "+ildct+ilme", "x264-params": "tff=1"})
    read = all_frames(path)
    assert numbers(read) == list(range(30))
    assert np.abs(np.diff(read[1:-1, 36:44].astype(int), axis=1)).mean() < 5  # it is 51 in the stored frames
    assert numbers(read_video(probe(path), 3, WIDTH, HEIGHT, last=True)) == [27, 28, 29]


def test_the_containers_crop_is_applied_before_the_turn(tmp_path):
    path = write_video(tmp_path / "clip", numbered(6), 24, prepare=lambda stream: stream.set_display_rotation(90))
    # A clean aperture of 64x32, whose centre is 4 pixels right of the frame's, goes in before the codec's own box.
    aperture = struct.pack(">I4s8i", 40, b"clap", 64, 1, 32, 1, 4, 1, 0, 1)
    data = bytearray(path.read_bytes())
    place = data.rindex(b"avcC") - 4
    for parent in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        start = data.rindex(parent, 0, place) - 4
        struct.pack_into(">I", data, start, struct.unpack_from(">I", data, start)[0] + len(aperture))
    path.write_bytes(data[:place] + aperture + data[place:])
    np.testing.assert_array_equal(all_frames(path) > 128, np.rot90(numbered(6)[:, 8:40, 12:76], 1, (1, 2)) > 128)


def noisy_clip(path, count, kind="mp4"):
    frames = numbered(count)
    frames[:, 24:] = np.random.default_rng(0).integers(0, 256, frames[:, 24:].shape)
    return write_video(path, frames, 24, kind=kind, options={"bf": "0", "sc_threshold": "0"})


@pytest.mark.parametrize("key_frame", [0, 12])
def test_a_key_frame_that_lost_its_last_third_is_refused(tmp_path, key_frame):
    path = noisy_clip(tmp_path / "clip", 36)
    start, size = packet_spans(path, "video")[key_frame]
    overwrite(path, start + size - size // 3, bytes(size // 3))
    with pytest.raises(RequestError, match=r"clip is truncated or damaged .*broken"):
        all_frames(path)
    if key_frame:
        assert numbers(read_video(probe(path), 5, WIDTH, HEIGHT, last=True)) == list(range(31, 36))


def test_a_recording_that_stops_within_its_last_frame_is_read(tmp_path):
    path = noisy_clip(tmp_path / "clip", 20, "mpegts")
    start, size = packet_spans(path, "video")[-1]
    path.write_bytes(path.read_bytes()[: start + size // 2 // 188 * 188])
    assert numbers(all_frames(path)) == [*range(19), 18]


@pytest.mark.parametrize("second_rate", [44_100, 22_050])
def test_two_tagged_mp3s_that_were_joined_are_one_sound(tmp_path, second_rate):
    parts = [
        write_sound(tmp_path / "part", "mp3", chirps(2, 2, rate), rate, "libmp3lame", cover=True).read_bytes()
        for rate in (44_100, second_rate)
    ]
    (tmp_path / "song").write_bytes(b"".join(parts))
    sound = probe(tmp_path / "song")
    samples = np.concatenate(list(stream_audio(sound)), axis=1)
    assert samples.shape[1] / 44_100 == pytest.approx(4, abs=0.2)
    for start in (0.5, 2.6):  # the left channel of each part passes 260 Hz after 0.75 s
        spectrum = np.abs(np.fft.rfft(read_audio(sound, start, 0.5)[0]))
        assert 2 * spectrum.argmax() == pytest.approx(260, abs=20)


def test_adpcm_is_read_although_few_of_its_frames_have_timestamps(tmp_path):
    samples = chirps(2, 4, 22_050)
    sound = probe(write_sound(tmp_path / "sound", "wav", samples, 22_050, "adpcm_ima_wav"))
    assert np.abs(read_audio(sound, 0, 1) - samples[:, :22_050]).mean() < 0.01
    assert np.abs(read_audio(sound, 2, 1) - samples[:, 44_100:66_150]).mean() < 0.01


def test_a_sound_that_lost_seconds_is_refused(tmp_path):
    path = write_sound(tmp_path / "sound", "mp4", chirps(1, 6, 16_000), 16_000, "aac")
    for start, size in packet_spans(path, "audio")[20:60]:
        overwrite(path, start, b"\x55" * size)
    with pytest.raises(RequestError, match="sound is truncated or damaged"):
        read_audio(probe(path), 0, 6)


def test_a_sound_track_that_cannot_be_decoded_is_refused(tmp_path):
    track = {"samples": chirps(1, 1, 8000), "rate": 8000}
    path = write_video(tmp_path / "clip", numbered(24), 24, kind="matroska", sound=track)
    path.write_bytes(path.read_bytes().replace(b"A_AAC", b"A_NEW"))
    with pytest.raises(RequestError, match="clip has a sound track that cannot be decoded"):
        probe(path)


def test_a_very_short_sound_without_a_stated_length_is_read(tmp_path):
    sound = probe(write_sound(tmp_path / "click", "matroska", chirps(1, 0.06, 48_000), 48_000, "libopus"))
    assert sound.duration == pytest.approx(0.06, abs=0.02)


def test_an_avis_sound_is_timed_by_its_samples(tmp_path):
    track = {"samples": chirps(2, 2, 8000), "rate": 8000, "codec": "pcm_s16le"}
    path = write_video(tmp_path / "clip", numbered(48), 24, codec="mpeg4", kind="avi", sound=track)
    rate_field = path.read_bytes().index(b"auds") + 24
    overwrite(path, rate_field, struct.pack("<I", 800_000))
    np.testing.assert_allclose(read_audio(probe(path).sound, 1, 0.5), track["samples"][:, 8000:12_000], atol=1e-3)
