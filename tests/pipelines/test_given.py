"""References, timed keyframes, a soundtrack and windows: whole runs, against diffusers wherever it can say."""

import shutil
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from diffusers.modular_pipelines.minimax_h3.references import (
    MiniMaxH3AudioReference,
    MiniMaxH3ImageReference,
    MiniMaxH3VideoReference,
)
from PIL import Image
from safetensors.torch import save_file

import h3run
from components.h3 import prompt as prompt_sizes
from components.media.audio import read_audio
from components.media.mp4 import read_frames, read_sound
from components.media.probe import probe
from components.media.video import read_video
from pipelines.config.composer import Composer
from pipelines.config.hydra_internals import split_sweep
from pipelines.config.overrides import protect
from tests.support import oracle
from tests.support.checkpoints import V2_RUNGS, transformer_tensors
from tests.support.footage import chirps, write_sound, write_video
from tests.support.runs import (
    BACKENDS,
    SMALL,
    UNDECODED,
    Runner,
    distance,
    distance_from_clip,
    identical,
    in_process,
    latents_of,
    picture,
)

TOLERANCE = 1e-4
REQUEST = SMALL | {"frames": 39}
TINY = {"width": 32, "height": 32}
EDGES = {"reference_image_edge": 64, "reference_video_edge": 64}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("given"), np.random.default_rng(0)
    frames = rng.integers(0, 256, (30, 5, 3, 3), np.uint8).repeat(16, axis=1).repeat(16, axis=2)
    return SimpleNamespace(
        picture=picture(folder / "a, [1].png", 150, 40),
        still=picture(folder / "still.png", seed=1),
        other=picture(folder / "other.png", seed=2),
        video=write_video(folder / "b c.mp4", frames, 24, sound={"samples": chirps(2, 1.5, 32000), "rate": 32000}),
        silent=write_video(folder / "silent.mp4", frames[:14], 24),
        short=write_video(folder / "short.mp4", frames[:12], 24),
        sound=write_sound(folder / "c.wav", "wav", chirps(1, 2.5, 32000), 32000, "pcm_f32le"),
        song=write_sound(folder / "song.flac", "flac", chirps(2, 4, 44100), 44100, "flac"),
    )


@pytest.fixture(scope="module")
def both_models(base_model, tmp_path_factory):
    """With a second transformer, which differs from the first in every tensor."""
    folder = shutil.copytree(base_model, tmp_path_factory.mktemp("models") / "both")
    (folder / "transformer_ref").mkdir()
    shutil.copy(folder / "transformer/config.json", folder / "transformer_ref")
    tensors = {name: tensor.roll(1, 0) for name, tensor in transformer_tensors(base_model).items()}
    save_file(tensors, folder / "transformer_ref/diffusion_pytorch_model.safetensors")
    return folder


class WarmRunner(Runner):
    """Each back end keeps its models, and the cache its prompts, from one test to the next."""

    def __init__(self, folder, model):
        super().__init__(folder, model)
        self.sessions = {
            hardware: h3run.Session({"cache_dir": folder / "cache", "hardware.kernels": "plain"})
            for hardware in BACKENDS
        }

    def __call__(self, on_progress=None, cancel=None, **changes):
        session = self.sessions[changes.get("hardware", "cpu")]
        return session.render(settings=self.settings(**changes), on_progress=on_progress, cancel=cancel)

    def replay(self, folder, output_dir):
        return self.sessions["cpu"].render(settings={"replay": folder, "output_dir": output_dir})


@pytest.fixture(scope="module")
def run(both_models, tmp_path_factory):
    runner = WarmRunner(tmp_path_factory.mktemp("runs"), both_models)
    yield runner
    for session in runner.sessions.values():
        session.close()


@pytest.fixture(scope="module")
def pipeline(both_models):
    return shrunk(oracle.load_pipeline(both_models))


def shrunk(pipeline):
    pipeline.update_components(reference_image_short_edge=64, canvas_short_edge=64, canvas_max_pixels=64 * 112)
    return pipeline


def for_diffusers(path):
    if path.suffix == ".png":
        return MiniMaxH3ImageReference(image=Image.open(path))
    if path.suffix == ".wav":
        return MiniMaxH3AudioReference(audio=torch.from_numpy(chirps(1, 2.5, 32000)), sample_rate=32000)
    video = probe(path)
    sound = {"audio": torch.from_numpy(read_audio(video.sound, 0, 9)), "sample_rate": 32000} if video.sound else {}
    return MiniMaxH3VideoReference(frames=read_video(video, 99, video.width, video.height), fps=24, **sound)


@pytest.mark.parametrize("names", ["picture", "video", "picture video sound", "sound silent video picture"])
def test_references_match_diffusers(run, pipeline, files, monkeypatch, names):
    paths = [getattr(files, name) for name in names.split()]
    if "silent" in names:  # the text encoder then sees the longer video at a smaller size
        monkeypatch.setattr(prompt_sizes, "VIDEO_PIXEL_BUDGET", 20_000)
        monkeypatch.setattr(oracle.VideoProcessor, "budget", 20_000)
    request = REQUEST if "silent" in names else SMALL  # the longer clip reads 30 frames of the video, and encodes 22
    expected = oracle.generate(pipeline, request, references=[for_diffusers(path) for path in paths])
    for hardware in BACKENDS:
        result = run(hardware=hardware, references=paths, **request, **EDGES, **UNDECODED)
        assert distance_from_clip(latents_of(result), expected) < TOLERANCE
        assert not any("Ref2VA" in warning for warning in result.record["warnings"])
    if "silent" in names:
        labels = [own["labels"] for own in result.record["references"]]
        assert labels == [["<Audio 1>"], ["<Video 1>"], ["<Audio 2>", "<Video 2>"], ["<Picture 1>"]]


def test_references_on_a_student_warn_and_lie_in_vsas_dense_prefix(run_student, student_model, files):
    request, pipeline = SMALL | {"width": 192, "height": 160}, shrunk(oracle.load_pipeline(student_model))
    rows = 7 * 3 * 2 + 2 * 37  # the video's 22 frames at 64x96, and their sound
    oracle.install_vsa(pipeline, transformer_tensors(student_model), request | {"given_rows": rows}, 0.8)
    references = [for_diffusers(files.video)]
    expected = oracle.generate(pipeline, request, shifts=(10, 3), rungs=V2_RUNGS, references=references)
    result = run_student(references=[files.video], **request, **EDGES, **UNDECODED)
    assert distance_from_clip(latents_of(result), expected) < TOLERANCE
    assert any("Ref2VA" in warning for warning in result.record["warnings"])


@pytest.mark.parametrize(
    "lossy",
    [
        {"quantization": "fp8", "vsa": "sol", "vsa.dense_steps": 0, "vsa.dense_layers": []},
        {"hardware": "mlx_cpu", "quantization": "int8"},
        {"step_cache": "schedule", "step_cache.computed": [0], "preview": True},
    ],
    ids=str,
)
def test_everything_at_once_stays_near_the_exact_run(run, files, lossy):
    given = {"references": [files.picture, files.sound], "keyframes": [f"{files.still}@1"], "soundtrack": files.song}
    settings = {**given, **EDGES, "windows": 2, "overlap": 5, "scheduler.steps": 3, "reference": True, **TINY}
    record = run(**settings, **lossy).record
    assert record["frames"] == 39
    assert 0 < record["distances"]["video_latent"] < 0.3
    assert record["distances"]["audio_latent"] < 1e-5


def test_timed_keyframes_and_a_soundtrack_match_a_layout_built_by_hand(run, pipeline, files):
    stills = [Image.open(path) for path in (files.other, files.still)]
    latents = [oracle.encode_frames(pipeline, np.array(still)[None]) for still in stills]
    held = oracle.encode_sound(pipeline, chirps(1, 2.5, 32000).repeat(2, 0)[:, : 65 * 800])
    expected = oracle.by_hand(pipeline, REQUEST, stills, list(zip(latents, (7, 30), strict=True)), held=held)
    for hardware in BACKENDS:
        keyframes = [f"{files.still}@1.25", f"{files.other}@0.3"]
        result = run(hardware=hardware, keyframes=keyframes, soundtrack=files.sound, **REQUEST)
        assert distance(latents_of(result), expected) < TOLERANCE
        assert result.record["keyframe_psnr"].keys() == {"7", "30"}


def test_a_keyframe_at_either_end_is_that_ends_frame(run, files):
    timed = run(keyframes=[f"{files.other}@{22 / 24}", f"{files.still}@0"], keyframe_opening=True)
    plain = run(first_frame=files.still, last_frame=files.other, keyframe_opening=True)
    assert identical(latents_of(timed), latents_of(plain))
    assert plain.record["prompt_cache"] == {"key": timed.record["prompt_cache"]["key"], "hit": True}


def test_the_mp4_gets_the_soundtrack_itself_and_a_replay_needs_no_originals(run, files, tmp_path):
    song, still, photo = (shutil.copy(own, tmp_path) for own in (files.song, files.still, files.picture))
    result = run(soundtrack=song, keyframes=[f"{still}@0.5"], references=[photo], **EDGES, **TINY)
    sound, rate = read_sound(result.video_path)
    assert rate == 44100
    assert np.abs(sound - chirps(2, 4, 44100)[:, : sound.shape[1]])[:, 2000:-2000].max() < 0.05
    for original in (song, still, photo):
        shutil.move(original, f"{original}.moved")
    moved = shutil.move(result.output_dir, tmp_path / "moved")
    again = run.replay(moved, tmp_path / "again")
    assert identical(latents_of(again), latents_of(moved))
    assert again.record["prompt_cache"]["hit"]


@pytest.mark.parametrize(("remake", "encoded", "frames"), [(False, 5, 47), (True, 22, 39)])
def test_a_continuation_matches_a_layout_built_by_hand(run, pipeline, files, remake, encoded, frames):
    """Of the video's 30 frames the window shares the last five. Only those are encoded, unless it is remade."""
    video, request = probe(files.video), SMALL | {"width": 64, "height": 96}
    before = oracle.encode_frames(pipeline, read_video(video, 30, 64, 96, fit="crop")[-encoded:])
    samples, shared = read_audio(video.sound, (30 - encoded) / 24, encoded / 24), 9 if remake else 8
    sound = oracle.encode_sound(pipeline, samples if remake else samples[:, : shared * 800])
    own = oracle.by_hand(pipeline, request, pictures=[(before[:, -2:], 0)], sounds=[(sound[..., -shared:], 0)])
    expected = {"video": torch.cat([before, own["video"][:, 2:]], 1), "audio": own["audio"][..., shared:]}
    for hardware in BACKENDS[:1] if remake else BACKENDS:
        result = run(hardware=hardware, continue_from=files.video, overlap=5, remake_earlier=remake, **request)
        latents = latents_of(result)
        assert distance(latents, expected | {"audio": torch.cat([sound, expected["audio"]], 2)}) < TOLERANCE
        assert result.record["frames"] == len(list(read_frames(result.video_path))) == frames


def test_two_windows_are_a_run_and_its_continuation(run):
    request = TINY | {"frames": 124, "scheduler.steps": 1}
    film, single = run(windows=2, prompt="one\n---\ntwo", **request), run(prompt="one", **request)
    assert film.record["frames"] == len(list(read_frames(film.video_path))) == 226
    sound, rate = read_sound(film.video_path)
    assert abs(sound.shape[1] / rate - 226 / 24) < 1 / 24
    whole, first = latents_of(film), latents_of(single)
    assert identical({"video": whole["video"][:, :37], "audio": whole["audio"][..., :207]}, first)
    more = run(continue_from=single.output_dir, prompt="two", seed=8, **request | {"width": None, "height": None})
    assert identical(latents_of(more), whole)


def test_a_film_renders_only_the_windows_that_it_lacks(run, tmp_path):
    def rendered(result):
        return [not window["from_cache"] for window in result.record["windows"]]

    def stop_in_the_second_window(event):
        if event.get("stage") == "denoise" and event.get("done") == 3:
            cancel.set()

    film, cancel = TINY | {"windows": 3, "overlap": 5, "prompt": "a\n---\nb\n---\nc"}, threading.Event()
    with pytest.raises(h3run.RenderError, match=r"Cancelled.*To finish"):
        run(on_progress=stop_in_the_second_window, cancel=cancel, output_dir=tmp_path / "film", **film)
    resumed = run.replay(tmp_path / "film", tmp_path / "film")
    assert rendered(resumed) == [False, True, True]
    assert identical(latents_of(resumed), run.latents(prompt_cache=False, **film))
    assert rendered(run(**film | {"prompt": "a\n---\nb\n---\nd"})) == [False, False, True]
    assert rendered(run(**film | {"prompt": "a\n---\nd\n---\nc"})) == [False, True, True]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (lambda f: {"references": [f.still] * 9 + [f.other]}, r"at most 9 pictures, and .*other\.png"),
        (lambda f: {"references": [f.video] * 3 + [f.silent]}, r"at most 3 videos, and .*silent\.mp4"),
        (lambda f: {"references": [f.still, *[f.sound] * 4]}, "at most 3 sounds"),
        (lambda f: {"references": [f.still] * 13}, "at most 12 files"),
        (lambda f: {"references": [f.sound]}, r"c\.wav is a sound.*beside"),
        (lambda f: {"references": [f.short]}, r"short\.mp4 lasts 0.50 s.*13 frames"),
        (lambda f: {"references": [picture(f.still.with_name("strip.png"), 41, 10)]}, r"strip\.png is 41x10"),
        (lambda f: {"references": [__file__]}, "not a picture, video or sound"),
        (lambda f: {"references": [f.still], "reference_image_edge": 1}, "from 64 to 2048"),
        (lambda f: {"keyframes": [f.still]}, "needs a file and a time"),
        (lambda f: {"keyframes": [f"{f.still}@nan"]}, "needs a file and a time"),
        (lambda f: {"keyframes": [f"{f.still}@1"]}, "past the clip's end at 0.92 s"),
        (lambda f: {"keyframes": [f"{f.still}@0"], "first_frame": f.other}, "same frame"),
        (lambda f: {"keyframes": [f"{f.still}@{n / 24}" for n in range(10)]}, "at most 9 keyframes"),
        (lambda f: {"keyframes": [f"{f.still}@0.5"], "keyframe_opening": True}, "keyframe_opening"),
        (lambda f: {"soundtrack": f.silent}, r"silent\.mp4 has no sound"),
        (lambda f: {"windows": 2}, "overlap=22 leaves nothing new"),
        (lambda f: {"windows": 2, "overlap": 6}, r"17n\+5"),
        (lambda f: {"windows": 2, "overlap": 5, "prompt": "a\n---\nb\n---\nc"}, "3 parts, and windows=2"),
        (lambda f: {"windows": 2, "overlap": 5, "prompt": "a\n---\n"}, "empty"),
        (lambda f: {"continue_from": f.silent, "frames": 39}, "shorter than the overlap"),
        (lambda f: {"continue_from": f.still}, "not a video"),
        (lambda f: {"continue_from": f.still.parent}, "has no latents"),
        (lambda f: {"continue_from": f.video, "overlap": 5, "first_frame": f.still}, "within the clip"),
        (lambda f: {"frames": 2000}, "windows=N"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_dry_run_refuses(run, files, settings, message):
    with pytest.raises(h3run.RenderError, match=message) as caught:
        run(dry_run=True, **settings(files))
    assert caught.value.kind == "request"


def test_the_plan_for_the_released_model(files, tmp_path, capsys):
    photo = picture(tmp_path / "wide.png", 1920, 1080)
    plan = ["hardware=h100", "dry_run=true", f"references=[{photo},{files.video},{files.sound}]"]
    assert in_process(*plan, "prompt=<Picture 1> sings <Audio 3>", "frames=481") == 0
    printed = capsys.readouterr()
    assert "GiB  MiniMaxAI/MiniMax-H3/transformer_ref\n" in printed.out
    assert "/transformer\n" not in printed.out
    assert f"<Audio 1> and <Video 1> {files.video}" in printed.out
    assert f"<Audio 2> {files.sound}" in printed.out
    assert "names <Audio 3>" in printed.err and "names <Picture 1>" not in printed.err
    assert "windows=" in printed.err

    def record(**settings):
        return h3run.render(settings={"hardware": "h100", "dry_run": True, "references": [photo], **settings}).record

    (released,) = record()["references"]
    assert (released["size"], released["rows"]) == ([3648, 2048, 1], 7304 + 7296)
    assert released["added_cost"] == pytest.approx(0.7, abs=0.05)
    for adapter, steps in (("turbo_lora", 8), ("turbo_lora_4step", 4)):
        turbo = record(adapter=adapter)
        assert any(f"ref2v_turbo_{steps}step" in file for file in turbo["downloads"])
        assert (turbo["steps"], turbo["resolved"]["video_shift"]) == (steps, 12)
        assert turbo["references"][0]["size"] == [1344, 768, 1]
        assert not any("Ref2VA" in warning for warning in turbo["warnings"])


@pytest.mark.parametrize(
    ("value", "lists"),
    [
        ("[a, [1].png,b c.mp4, d.wav]", [["a, [1].png", "b c.mp4", "d.wav"]]),
        ("a, [1].png", [["a, [1].png"]]),
        ("['x,y.png', \"z].png\",${x}]", [["x,y.png", "z].png", "${x}"]]),
        ("[]", [[]]),
        ("-m [a, [1].png,b c.mp4]", [["a, [1].png", "b c.mp4"]]),
        ("-m null,[a, [1].png],[b c.mp4,d.wav]", [[], ["a, [1].png"], ["b c.mp4", "d.wav"]]),
    ],
)
def test_lists_of_files_on_the_command_line(files, monkeypatch, value, lists):
    monkeypatch.chdir(files.picture.parent)
    composer, words = Composer(), [f"references={value.removeprefix('-m ')}", "keyframes=[a, [1].png@1.5]"]
    overrides = [protect(word, composer.folders.kind_of, multirun=value.startswith("-m")) for word in words]
    requests = [composer.settings(job).request for job in split_sweep(composer.folders.loader, overrides)]
    assert [list(request.references) for request in requests] == lists
    assert requests[0].keyframes == ("a, [1].png@1.5",)
