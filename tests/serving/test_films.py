"""Sizes, songs, keyframes, films and extensions through the API, and what they leave on the server."""

import base64
import io
import json
from unittest import mock

import av
import numpy as np
import openai
import pytest

from components.cache.store import Cache
from components.media.audio import read_audio
from components.media.probe import probe
from components.media.video import read_video
from components.serving.options import ServerOptions
from pipelines.config.composer import Composer
from pipelines.drivers.serve.requests import Requests
from tests.serving.servers import data_url, refusal, running
from tests.support.footage import HEIGHT, WIDTH, chirps, numbered, numbers, write_sound, write_video
from tests.support.runs import identical, in_process, latents_of, picture, result_of

pytestmark = pytest.mark.filterwarnings("ignore:The Sora API")
RATE = 16000
PLANTED = "Kestrel-51N"


def song(path, seconds):
    write_sound(path, "wav", chirps(2, seconds, RATE), RATE, "pcm_s16le")
    with path.open("ab") as file:
        file.write(b"LIST\x18\0\0\0INFOINAM\x0c\0\0\0" + PLANTED.encode() + b"\0")
    return path


def likeness(clip, original, start, seconds):
    """Returns the correlation of a stretch of a clip's sound with the same stretch of the original's."""
    sound = probe(clip).sound
    heard = read_audio(sound, start, seconds)[0]
    times = start + np.arange(len(heard)) / sound.sample_rate
    return np.corrcoef(heard, np.interp(times, np.arange(original.shape[1]) / RATE, original[0]))[0, 1]


def with_planted_bytes(folder):
    return [file for file in folder.rglob("*") if file.is_file() and PLANTED.encode() in file.read_bytes()]


def extend(server, video, **fields):
    return server.http.post("/v1/videos/extensions", json={"video": video, **fields})


def test_the_official_client_gets_its_default_size(server):
    client = server.official_client()
    video = client.videos.create_and_poll(prompt="A cat, 猫!", size="720x1280", extra_body={"user": "somebody"})
    reply = client.videos.download_content(video.id)
    with av.open(io.BytesIO(reply.read())) as clip:
        assert (clip.streams.video[0].width, clip.streams.video[0].height) == (720, 1280)
    assert (video.size, video.canvas) == ("720x1280", "32x32")
    assert reply.response.headers["content-disposition"].endswith("a-cat-%E7%8C%AB-7.mp4")
    for size in ("1280x720", "1792x1024"):
        other = client.videos.create(prompt="A cat", size=size)
        assert (other.size, other.canvas) == (size, "32x32")
        client.videos.delete(other.id)
    with pytest.raises(openai.BadRequestError, match=r"videos\.extend"):
        client.videos.remix(video.id, prompt="A dog")
    assert refusal(server.http.post(f"/v1/videos/{video.id}/cancel"), 409)["code"] == "finished"
    assert server.video(video.id)["status"] == "completed"


def test_the_released_model_draws_each_size_on_a_canvas_that_it_knows(tmp_path):
    settings = Composer().settings(["pipeline=serve", "hardware=h100"])
    requests = Requests(settings, ServerOptions(), tmp_path, 80 << 30)
    canvases = {(1280, 720): "1344x768", (720, 1280): "768x1344", (1792, 1024): "1344x768", (960, 544): "960x544"}
    for (width, height), canvas in canvases.items():
        clip = requests.check(requests.for_size((width, height)) | {"prompt": "A cat", "duration": 30.0})
        assert (clip.size, clip.canvas, clip.seconds) == (f"{width}x{height}", canvas, "30")
        assert "not in the form" in clip.findings[0]


def test_a_picture_is_taken_in_each_wrapping(server, tmp_path):
    path = picture(tmp_path / "a.png")
    url, client = data_url(path), server.official_client()
    in_lines = "data:image/png;base64," + base64.encodebytes(path.read_bytes()).decode().replace("\n", "\r\n")
    for wrapped in (in_lines, [{"image_url": url}], [{"type": "image_url", "image_url": {"url": url}}]):
        fields = {"input_reference": wrapped, "references": wrapped if isinstance(wrapped, list) else [wrapped]}
        reply = server.http.post("/v1/prompts", json={"prompt": "<Picture 1>", **fields})
        assert reply.status_code == 200, reply.text
        video = client.videos.create(prompt="A cat", extra_body=fields)  # as a form
        assert (video.pictures, video.references) == (["first_frame"], ["<Picture 1>"])
        client.videos.delete(video.id)


def test_the_official_client_extends_a_file_whose_frames_and_sound_stay(server, tmp_path):
    def plant(stream):
        stream.container.metadata.update(title=PLANTED, comment=PLANTED, location="+51.5000-000.1200/")

    path, sound = tmp_path / f"{PLANTED}.mp4", chirps(2, 1.25, RATE)
    write_video(path, numbered(30), rate=24, sound={"samples": sound, "rate": RATE}, prepare=plant)
    assert PLANTED.encode() in path.read_bytes()
    client = server.official_client()
    video = client.videos.poll(client.videos.extend(video=path, prompt="More", seconds="0.5").id)
    assert (video.status, video.size, video.num_frames, video.added_seconds) == (
        "completed",
        f"{WIDTH}x{HEIGHT}",
        47,
        "0.7",
    )
    clip = server.folder / video.id / "video.mp4"
    assert numbers(read_video(probe(clip), 30, WIDTH, HEIGHT)) == list(range(30))
    assert likeness(clip, sound, 0.1, 1) > 0.95
    assert with_planted_bytes(server.folder) == []
    error = refusal(extend(server, data_url(picture(tmp_path / "a.png")), prompt="More"))
    assert (error["param"], "not a video" in error["message"]) == ("video", True)


def test_a_film_follows_its_song_and_its_extension_keeps_all_that_it_had(server, tmp_path, cache_dir):
    pictures = [data_url(picture(tmp_path / f"{number}.png", seed=number)) for number in range(3)]
    fields = {"references": pictures[:1], "keyframes": pictures[1:], "keyframe_seconds": [1.5, 0.5], "fit": "pad"}
    fields |= {"soundtrack": data_url(song(tmp_path / "song.wav", 4)), "seconds": 2, "size": "48x48"}
    film = server.finished(server.create("One\n---\nTwo", seed=41, num_inference_steps=1, flow_shift=5, **fields))
    result = result_of(server.folder / film["id"])
    assert (film["num_frames"], len(result["windows"]), result["keyframe_psnr"].keys()) == (48, 2, {"12", "36"})
    assert [file["seconds"] for file in film["files"] if file["field"] == "keyframes"] == [1.5, 0.5]
    assert any("padded" in note for note in film["notes"])
    uploads = {path.name for path in (server.folder / film["id"]).glob("upload_*")}
    assert uploads == {"upload_files", "upload_soundtrack_1"}
    assert probe(server.folder / film["id"] / "upload_soundtrack_1/song.flac").duration == 4

    more = extend(server, film["id"], seconds=0.5).json()
    server.http.delete(f"/v1/videos/{film['id']}")
    more = server.finished(more["id"])
    kept = {"prompt": "Two", "seed": 43, "num_inference_steps": 1, "flow_shift": 5, "size": "48x48", "fit": "pad"}
    assert (kept | {"status": "completed", "references": ["<Picture 1>"]}).items() <= more.items()
    assert sorted(file["field"] for file in more["files"]) == ["references", "soundtrack", "video"]
    assert likeness(server.folder / more["id"] / "video.mp4", chirps(2, 4, RATE), 0.1, 2.8) > 0.95
    assert with_planted_bytes(server.folder) == []
    replay = [f"replay={server.folder / more['id']}", f"output_dir={tmp_path / 'again'}", f"cache_dir={cache_dir}"]
    assert in_process(*replay, "prompt_cache=false", "progress=none") == 0
    assert identical(latents_of(tmp_path / "again"), latents_of(server.folder / more["id"]))

    without = extend(server, more["id"], references=[], soundtrack=None, seconds=5).json()
    assert ([file["field"] for file in without["files"]], without["added_seconds"]) == (["video"], "5")


def test_a_clip_can_last_as_long_as_its_song_and_go_on_after_it(server, tmp_path):
    video = server.finished(server.create(soundtrack=data_url(song(tmp_path / "song.wav", 0.75)), seconds="soundtrack"))
    assert (video["status"], video["num_frames"]) == ("completed", 18)
    more = server.finished(extend(server, video["id"], seconds=0.5).json()["id"])
    assert (more["status"], any("model makes" in note for note in more["notes"])) == ("completed", True)


def test_a_song_past_the_limit_is_refused_before_it_is_read(server, tmp_path):
    write_sound(tmp_path / "long.flac", "flac", np.zeros((2, 601 * 8000), np.float32), 8000, "flac")
    fields = {"prompt": "A cat", "soundtrack": data_url(tmp_path / "long.flac"), "seconds": "soundtrack"}
    with mock.patch("components.request.soundtrack.read_audio", side_effect=AssertionError):
        assert "limit of 600" in refusal(server.http.post("/v1/videos", json=fields))["message"]


def test_deleting_a_job_takes_its_prompt_and_windows_out_of_the_cache(server, tmp_path, cache_dir):
    server.finished(server.create("Another job"))
    before = Cache(cache_dir).entries()
    fields = {"input_reference": data_url(picture(tmp_path / "a.png", seed=9)), "num_frames": 39}
    name = server.finished(server.create("A secret\n---\nAnd another", **fields))["id"]
    added = [entry.folder.parent.name for entry in Cache(cache_dir).entries() if entry not in before]
    assert sorted(added) == ["prompts", "prompts", "windows", "windows"]
    (server.folder / name / "job.json").write_text("{")
    assert server.http.delete(f"/v1/videos/{name}").json()["deleted"]
    assert (Cache(cache_dir).entries(), (server.folder / name).exists()) == (before, False)


def test_after_a_restart_an_extension_keeps_its_schedule_or_names_the_other_weights(base_model, tmp_path, cache_dir):
    with running(base_model, tmp_path, cache_dir, {"scheduler.steps": 1, "scheduler.audio_shift": 2}) as server:
        name = server.finished(server.create())["id"]
        first = server.finished(extend(server, name, seconds=0.5).json()["id"])
    with running(base_model, tmp_path, cache_dir) as server:
        second = server.finished(extend(server, name, seconds=0.5).json()["id"])
        assert identical(latents_of(tmp_path / first["id"]), latents_of(tmp_path / second["id"]))
        record = tmp_path / name / "result.json"
        stacked = json.loads(record.read_text())
        stacked["settings"]["adapter.layers"] = [{"path": "dmad_h3_4step.safetensors"}]
        (tmp_path / second["id"] / "result.json").write_text(json.dumps(stacked))
        assert refusal(extend(server, second["id"], seconds=0.5))["code"] == "other_model"
        record.write_text(record.read_text().replace('"adapter": "none"', '"adapter": "turbo_lora"'))
        error = refusal(extend(server, name, seconds=0.5))
        assert (error["code"], "mini with turbo_lora" in error["message"]) == ("other_model", True)
        assert extend(server, name, seconds=0.5, model="mini").json()["num_inference_steps"] == 2
