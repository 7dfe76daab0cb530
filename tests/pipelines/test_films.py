"""Films keep what their maker gave them: footage, song, settings, files and privacy."""

import json
import os
import shutil
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from PIL import ExifTags, Image

import h3run
from components.media.mp4 import read_frames, read_sound
from components.media.probe import probe
from components.media.sound import Layer, Mix, resample
from components.media.video import read_video
from components.scores.distances import psnr
from pipelines.config.composer import Composer
from pipelines.config.overrides import to_override
from pipelines.runs.composing import job_settings
from tests.support.footage import chirps, numbered, numbers, write_sound, write_video
from tests.support.runs import UNDECODED, identical, in_process, latents_of, picture, result_of

TINY = {"model": "mini_long", "width": 32, "height": 32, "frames": 22, "overlap": 5, "scheduler.steps": 1}
SECRET = "Kestrel-51N"
RATE = 44100
COMPOSER = Composer()


@pytest.fixture(scope="module")
def render(tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("films"), count()
    with h3run.Session({"cache_dir": folder / "cache", "hardware.kernels": "plain"}) as session:
        yield lambda settings: session.render(settings={"output_dir": folder / str(next(names))} | settings)


@pytest.fixture
def files(tmp_path):
    """Each file carries a camera's name or a title."""
    folder = tmp_path / "originals"
    folder.mkdir()
    exif = Image.Exif()
    exif[ExifTags.Base.Model] = SECRET
    Image.open(picture(folder / "plain.png", 150, 100)).save(folder / "photo.jpg", exif=exif)

    def tag(stream):
        stream.container.metadata["title"] = SECRET

    sound = {"samples": chirps(2, 55 / 24, RATE), "rate": RATE}
    video = write_video(folder / "phone.mov", numbered(55), 24, kind="mov", sound=sound, prepare=tag)
    song = write_sound(folder / "song.flac", "flac", chirps(2, 20, RATE), RATE, "flac")
    song.write_bytes(b"ID3\3\0\0\0\0\0\x16TIT2\0\0\0\x0c\0\0\0" + SECRET.encode() + song.read_bytes())
    assert all(SECRET.encode() in file.read_bytes() for file in (folder / "photo.jpg", video, song))
    return SimpleNamespace(folder=folder, photo=folder / "photo.jpg", video=video, song=song)


def request(**settings):
    return job_settings(COMPOSER, [to_override(key, value) for key, value in settings.items()]).resolve_request()


def plays(result, samples, start=0.0):
    """Says whether the MP4 has these samples from `start` on. A shift of one millisecond would fail."""
    sound, rate = read_sound(result.video_path)
    middle = slice(2000, samples.shape[1] - 2000)  # AAC smears both ends.
    return rate == RATE and np.abs(sound[:, round(start * rate) :][:, middle] - samples[:, middle]).mean() < 0.01


def refusal(render, settings):
    with pytest.raises(h3run.RenderError) as caught:
        render(settings)
    assert caught.value.kind == "request", str(caught.value)
    return str(caught.value)


def test_a_continued_video_keeps_its_frames_and_sound_through_later_continuations(render, files):
    result = render(TINY | {"continue_from": files.video, "output_size": "80x48"})
    source = read_video(probe(files.video), 55, 80, 48)
    shutil.rmtree(files.folder)
    for added in (17, 34, 51):
        frames = np.stack(list(read_frames(result.video_path)))
        assert frames.shape == (55 + added, 48, 80, 3)
        assert numbers(frames[:55]) == list(range(55))
        assert psnr(frames[:55], source) > 35
        assert plays(result, chirps(2, 55 / 24, RATE))
        assert abs(read_sound(result.video_path)[0].shape[1] / RATE * 24 - len(frames)) < 1
        result = render({"continue_from": result.output_dir})
    alone = shutil.copy(result.output_dir / "latents.safetensors", files.folder.parent)
    assert "whole folder" in refusal(render, TINY | {"continue_from": alone})


def test_a_soundtrack_goes_under_the_new_part_unless_it_is_the_videos_own(render, files, tmp_path):
    own = render(TINY | {"continue_from": files.video, "soundtrack": files.video})
    assert plays(own, chirps(2, 55 / 24, RATE))
    jingle = write_sound(tmp_path / "jingle.wav", "wav", -chirps(2, 0.7, RATE), RATE, "pcm_f32le")
    result = render(TINY | {"continue_from": files.video, "soundtrack": jingle})
    assert plays(result, chirps(2, 55 / 24, RATE))
    assert plays(result, -chirps(2, 0.7, RATE), start=55 / 24)
    recipe = render(TINY | UNDECODED | {"soundtrack": files.song}).output_dir
    planned = render({"replay": recipe, "continue_from": files.video, "dry_run": True})
    assert any("from 2.29 s on" in note for note in planned.record["notes"])


def test_a_continued_run_keeps_its_song_and_settings_and_is_the_film_of_more_windows(render, files):
    film = TINY | {"soundtrack": files.song, "adapter": "turbo_lora_4step", "first_frame": files.photo, "seed": 3}
    first = render(film | {"prompt": "A red ball\n---\nA blue ball"})
    assert [window["seed"] for window in first.record["windows"]] == [3, 4]
    longer = render({"continue_from": first.output_dir, "replay": first.output_dir})
    assert (longer.record["prompt"], longer.record["seed"], longer.record["frames"]) == ("A blue ball", 5, 56)
    assert plays(longer, chirps(2, 56 / 24, RATE))
    whole = render(film | UNDECODED | {"prompt": "A red ball\n---\nA blue ball\n---\nA blue ball"})
    assert identical(latents_of(longer), latents_of(whole))

    named = job_settings(COMPOSER, [to_override("continue_from", first.output_dir), "experiment=fastest", "seed=9"])
    assert (named.choices["model"], named.choices["adapter"], named.request.seed) == ("mini_long", "fasth3_vsa", 9)

    files.song.unlink()
    assert "soundtrack=null" in refusal(render, {"continue_from": first.output_dir})
    assert plays(render({"continue_from": first.output_dir, "soundtrack": None}), chirps(2, 39 / 24, RATE))


def test_a_song_that_comes_back_leaves_the_one_between_in_place(render, files, tmp_path):
    other = write_sound(tmp_path / "other.wav", "wav", -chirps(2, 2, RATE), RATE, "pcm_f32le")
    result = render(TINY | UNDECODED | {"soundtrack": files.song})
    result = render(UNDECODED | {"continue_from": result.output_dir, "soundtrack": other})
    result = render({"continue_from": result.output_dir, "soundtrack": files.song})
    assert plays(result, chirps(2, 22 / 24, RATE))
    assert plays(result, -chirps(2, 17 / 24, RATE), start=22 / 24)
    assert plays(result, chirps(2, 17 / 24, RATE), start=39 / 24)


def test_later_continuations_keep_the_footages_colours_as_well_as_the_first(render, tmp_path):
    patches = np.random.default_rng(0).integers(40, 216, (12, 20, 3), np.uint8).repeat(4, axis=0).repeat(4, axis=1)
    video = write_video(tmp_path / "patches.mp4", [patches] * 12, 24)
    source = read_video(probe(video), 12, 80, 48)
    first = render(TINY | {"continue_from": video, "output_size": "80x48"})
    second = render({"continue_from": first.output_dir})
    decibels = [psnr(np.stack(list(read_frames(run.video_path)))[:12], source) for run in (first, second)]
    assert decibels[1] > decibels[0] - 1


def test_lines_that_belonged_to_a_runs_prompt_do_not_divide_its_continuation(render):
    earlier = render(TINY | UNDECODED | {"prompt": "A ball\n---\nat night", "windows": 1}).output_dir
    assert len(request(continue_from=earlier).film.windows) == 1
    assert len(request(continue_from=earlier, prompt="A red ball\n---\nA blue ball").film.windows) == 2


def test_the_song_of_a_replayed_run_plays_on(render, files):
    first = render(TINY | UNDECODED | {"soundtrack": files.song}).output_dir
    render({"replay": first, "output_dir": first, **UNDECODED})  # as a cancelled run is finished
    again = render({"replay": first, **UNDECODED}).output_dir
    shutil.rmtree(first)
    assert request(continue_from=again).film.sounds[0].path == files.song


def test_a_cut_after_footage_loses_no_frame_with_the_shortest_overlap(render, files, tmp_path):
    settings = TINY | {"shot_list": [{"prompt": "A ball", "first_frame": str(files.photo)}]}
    result = render(settings | {"continue_from": files.video})
    assert len(list(read_frames(result.video_path))) == result.record["frames"] == 77
    assert result.record["keyframe_psnr"].keys() == {"55"}
    short = write_video(tmp_path / "short.mp4", numbered(10), 24)
    assert "remake_earlier" in refusal(render, settings | {"continue_from": short, "remake_earlier": True})


def test_no_metadata_is_kept_and_a_replay_needs_no_originals(render, files):
    given = {"continue_from": files.video, "soundtrack": files.song, "keyframes": [f"{files.photo}@2.6"]}
    given |= {"references": [files.photo, files.video, files.song], "last_frame": files.photo}
    result = render(TINY | UNDECODED | given | {"reference_image_edge": 70, "reference_video_edge": 64})
    written = [file for file in result.output_dir.rglob("*") if file.is_file()]
    assert not [file for file in written if SECRET.encode() in file.read_bytes()]
    assert probe(result.output_dir / "given/soundtrack_1.wav").duration < 1  # of 20 s
    assert any("only its first" in note for note in result.record["notes"])

    shutil.rmtree(files.folder)
    again = render({"replay": result.output_dir, **UNDECODED})
    assert identical(latents_of(again), latents_of(result))
    identities = [yaml.safe_load((run.output_dir / ".hydra/hydra.yaml").read_text()) for run in (result, again)]
    assert identities[0]["h3run"]["identity"] == identities[1]["h3run"]["identity"]
    in_place = render({"replay": result.output_dir, "output_dir": result.output_dir, **UNDECODED})
    assert identical(latents_of(in_place), latents_of(again))
    assert "only the part" in refusal(render, {"replay": result.output_dir, "frames": 39})


def test_a_replay_refuses_a_changed_original_whose_copy_is_gone(render, files):
    result = render(TINY | UNDECODED | {"soundtrack": files.song, "first_frame": files.photo})
    shutil.rmtree(result.output_dir / "given")
    (result.output_dir / "first_frame.png").unlink()
    render({"replay": result.output_dir, "dry_run": True})
    picture(files.photo, seed=5)
    assert "photo.jpg has changed" in refusal(render, {"replay": result.output_dir})
    write_sound(files.song, "flac", chirps(1, 2, RATE), RATE, "flac")
    assert "song.flac has changed" in refusal(render, {"replay": result.output_dir, "first_frame": None})


def test_latents_have_a_checksum_and_their_neighbours_mode(render):
    umask = os.umask(0o022)
    try:
        folder = render(TINY | UNDECODED).output_dir
    finally:
        os.umask(umask)
    latents = folder / "latents.safetensors"
    assert latents.stat().st_mode == (folder / "result.json").stat().st_mode
    data = latents.read_bytes()
    latents.write_bytes(data[:-100] + bytes(byte ^ 1 for byte in data[-100:]))
    for settings in ({"continue_from": folder}, {"pipeline": "decode", "replay": folder}):
        assert "checksum" in refusal(render, settings)


@pytest.mark.parametrize("name", ["12_frame.png", "given/keyframes_1.png", "metrics.jsonl", ".hydra/config.yaml"])
def test_a_run_overwrites_no_file_that_it_did_not_write(render, tmp_path, name):
    photo, users_file = picture(tmp_path / "photo.png"), tmp_path / "folder" / name
    users_file.parent.mkdir(parents=True)
    shutil.copy(photo, users_file)
    for _ in range(2):  # The first refusal must not make the folder look like a run's.
        assert name in refusal(render, TINY | {"keyframes": [f"{photo}@0.5"], "output_dir": tmp_path / "folder"})
    assert users_file.read_bytes() == photo.read_bytes()


def test_a_new_take_renders_only_its_shot_and_those_that_continue_it(render, files):
    def shoot(seeds):
        rows = [f"A red ball,{seeds[0]},,photo.jpg,", f"A blue ball,{seeds[1]},1.5,,cut", "A green ball,,,,Continue"]
        (files.folder / "film.csv").write_text("\n".join(["Prompt,Seed,Duration,First frame,Join", *rows]))
        return render(TINY | {"shots": files.folder / "film.csv", "soundtrack": files.song})

    film = shoot((10, 20))
    windows = [(window["shot"], window["start"], window["seed"]) for window in film.record["windows"]]
    assert windows == [(1, 0, 10), (2, 22, 20), (2, 39, 21), (3, 56, 2)]
    assert len(list(read_frames(film.video_path))) == film.record["frames"] == 78
    assert plays(film, chirps(2, 78 / 24, RATE))
    assert [window["from_cache"] for window in shoot((11, 20)).record["windows"]] == [False, True, True, True]
    assert [window["from_cache"] for window in shoot((10, 30)).record["windows"]] == [True, False, False, False]

    longer = render({"continue_from": film.output_dir, **UNDECODED})
    assert (longer.record["prompt"], longer.record["seed"], longer.record["frames"]) == ("A green ball", 3, 95)
    assert film.record["cuts"] == longer.record["cuts"] == [22]
    shutil.rmtree(files.folder)
    again = render({"replay": film.output_dir, "prompt_cache": False, **UNDECODED})
    assert identical(latents_of(again), latents_of(film))


@pytest.mark.parametrize("hardware", ["cpu", "mlx_cpu"])
def test_a_shot_after_a_cut_is_the_clip_that_it_would_be_alone(render, files, hardware):
    shot = {"prompt": "A blue ball on grass at night", "seed": 4, "references": [str(files.photo)]}
    (files.folder / "film.jsonl").write_text(f'{{"prompt": "A red ball on sand by day"}}\n{json.dumps(shot)}')
    common = TINY | {"hardware": hardware, "reference_image_edge": 64}
    film, alone = render(common | {"shots": files.folder / "film.jsonl"}), render(common | shot)
    assert latents_of(film)["video"][:, 7:].equal(latents_of(alone)["video"])
    frames, expected = (np.stack(list(read_frames(run.video_path))) for run in (film, alone))
    assert psnr(frames[22:], expected) > 30 > psnr(frames[:22], expected)
    (sound, rate), (expected_sound, _) = read_sound(film.video_path), read_sound(alone.video_path)
    assert np.corrcoef(sound[0, -(-22 * rate // 24) :][:25000], expected_sound[0, :25000])[0, 1] > 0.9


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prompt,adapter\na,none", "row 2: the column 'adapter'"),
        ("prompt,join\na,cut\nb,fade", "row 3: join='fade'"),
        ("prompt,seed\na,1\n,Total", "row 3"),
        ("prompt,join,first_frame\na,,\nb,continue,a.png", "row 3: .*no first_frame"),
        ("prompt,join\na,continue", "nothing to continue"),
        ("prompt,seed\n", "no shots"),
    ],
)
def test_a_wrong_shot_list_is_refused(render, tmp_path, text, message):
    (tmp_path / "film.csv").write_text(text)
    with pytest.raises(h3run.RenderError, match=message):
        render({"shots": tmp_path / "film.csv", "dry_run": True})


@pytest.mark.parametrize(
    ("settings", "windows", "frames"),
    [
        ({"duration": 5}, [124], 124),
        ({"duration": 30, "windows": 3}, [260, 260, 260], 720),
        ({"duration": 20}, [260, 243], 480),
        ({"duration": 12, "frames": 124}, [124, 107, 107], 288),
        ({"prompt": "a\n---\nb"}, [124, 124], 226),
        ({"prompt": "a\n---\nb", "windows": 1}, [124], 124),
        ({"duration": 15, "shot_list": [{"frames": 124}, {}, {}]}, [124, 124, 124], 360),
    ],
    ids=str,
)
def test_lengths(settings, windows, frames):
    made = request(model="minimax_h3", **settings)
    assert ([window.geometry.frames for window in made.film.windows], made.geometry.frames) == (windows, frames)
    assert made.remarks.warnings == []


def test_a_film_fits_its_song_at_the_size_that_was_asked_for(render, tmp_path):
    song = write_sound(tmp_path / "song.wav", "wav", chirps(2, 1.25, RATE), RATE, "pcm_f32le")
    result = render(TINY | {"soundtrack": song, "duration": "soundtrack", "output_size": "72x128"})
    song.unlink()
    again = render({"replay": result.output_dir})
    for run in (result, again):
        assert np.stack(list(read_frames(run.video_path))).shape == (30, 128, 72, 3)
        assert plays(run, chirps(2, 1.25, RATE))
    assert identical(latents_of(again), latents_of(result))


def test_the_canvas_follows_the_output_and_a_model_with_one_canvas_keeps_it(tmp_path):
    def canvas(**settings):
        geometry = request(**settings).geometry
        return geometry.width, geometry.height

    portrait = picture(tmp_path / "portrait.png", 40, 60)
    assert canvas(model="minimax_h3", output_size="1920x1080", first_frame=portrait) == (1344, 768)
    assert canvas(model="minimax_h3", output_size="720x1280") == (768, 1344)
    assert canvas(first_frame=portrait) == canvas(output_size="1920x1080") == (160, 160)
    assert canvas(first_frame=portrait, aspect_ratio="auto") == (128, 192)


def test_a_setting_that_every_shot_replaces_is_not_passed_over():
    def unused(*shots):
        warnings = request(shot_list=list(shots), seed=5, prompt="A ball").remarks.warnings
        return [warning.split()[0] for warning in warnings if "changes nothing" in warning]

    assert unused({"prompt": "a", "seed": 0}, {"prompt": "b", "seed": 2}) == ["prompt", "seed"]
    assert unused({"prompt": "a"}, {"seed": 2}) == []


def test_an_output_size_that_crops_much_of_the_canvas_says_so():
    def notes(**settings):
        return request(prompt="A ball", output_size="1920x1080", **settings).remarks.notes

    assert "central 56% of the 160x160 canvas" in notes()[0]
    assert notes(model="minimax_h3") == notes(model="minimax_h3", width=832, height=480) == []


def test_continuing_a_film_that_was_cut_says_where_the_new_part_starts(render):
    cut = render(TINY | UNDECODED | {"duration": 1.25})
    notes = request(continue_from=cut.output_dir).remarks.notes
    assert any("cut to 1.25 s" in note and "starts at 1.62 s" in note for note in notes)


def test_each_window_is_said_to_get_the_same_start_of_a_reference(files):
    notes = request(references=[files.video], windows=4).remarks.notes
    assert any("each window gets that same start" in note for note in notes)


def test_fasth3s_adapter_is_refused_beside_references(render, files):
    settings = {"hardware": "h100", "experiment": "fastest", "references": [files.photo], "dry_run": True}
    assert "adapter=turbo_lora_4step" in refusal(render, settings)


def test_a_mix_resamples_a_stream_as_it_would_the_whole():
    low, high = chirps(2, 12, 8000), chirps(2, 1, RATE)
    layers = [Layer(0, 288, 8000, lambda: np.array_split(low, 7, axis=1)), Layer(24, 72, RATE, lambda: [high])]
    expected = resample(low, 8000, RATE)
    expected[:, RATE : 3 * RATE] = np.pad(high, ((0, 0), (0, RATE)))
    np.testing.assert_allclose(np.concatenate(list(Mix(layers, 288).blocks()), axis=1), expected, atol=1e-6)


def test_each_job_of_a_sweep_reads_its_shot_list_and_goes_on_from_its_run(render, tmp_path):
    earlier = render(TINY | UNDECODED | {"seed": 6}).output_dir
    for name, rows in (("a", "A red ball,continue"), ("b", "A red ball,\nA blue ball,")):
        (tmp_path / f"{name}.csv").write_text(f"prompt,join\n{rows}")
    words = [f"shots={tmp_path / 'a.csv'},{tmp_path / 'b.csv'}", f"continue_from={earlier}", "dry_run=true"]
    assert in_process("-m", *words, f"output_dir={tmp_path / 'sweep'}") == 0
    results = [result_of(tmp_path / "sweep" / name) for name in "01"]
    assert [(result["frames"], result["seed"], result["steps"]) for result in results] == [(39, 7, 1), (66, 7, 1)]
