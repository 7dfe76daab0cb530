"""The films, jobs and cache entries of release 0.2.0 still open. tests/data/README.md says how they were made."""

import queue
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import av
import numpy as np
import pytest
import torch
from PIL import Image

import h3run
from components.media.mp4 import read_sound
from components.media.sound import resample
from tests.serving.servers import Server
from tests.support.runs import ROOT, distance, latents_of, result_of

SMALL = {"model": "mini_long", "width": 32, "height": 32, "frames": 22, "scheduler.steps": 2}


@pytest.fixture
def released(tmp_path):
    folder = shutil.copytree(ROOT / "tests/data/release_d1a163d", tmp_path / "released")
    shutil.unpack_archive(folder / "encoder.tar.xz", folder, filter="data")
    return folder


def frames_in(video):
    with av.open(video) as container:
        return sum(1 for _ in container.decode(video=0))


@pytest.mark.parametrize(("name", "frames"), [("film", 39), ("continued", 56)])
def test_a_run_replays_from_its_own_copies_of_what_it_was_given(released, tmp_path, name, frames):
    alone = (released / name).rename(tmp_path / "alone")
    again = h3run.render(output_dir=tmp_path / "again", settings={"replay": alone})
    assert distance(latents_of(again), latents_of(alone)) < 1e-4
    assert frames_in(again.video_path) == frames
    assert {file.stem for file in (alone / "given").iterdir()} <= {
        file.stem for file in again.output_dir.glob("given/*")
    }
    assert result_of(alone).keys() - again.record.keys() == {"audio_gain"}  # which was always 1


def test_a_film_is_continued_as_the_release_continued_it(released, tmp_path):
    settings = SMALL | {"continue_from": released / "film", "overlap": 5, "seed": 5}
    settings |= {"soundtrack": None, "prompt": None}  # That release handed on neither.
    longer = latents_of(h3run.render(output_dir=tmp_path / "longer", settings=settings))
    assert distance(longer, latents_of(released / "continued")) < 1e-4
    film = latents_of(released / "film")["video"]
    assert torch.equal(longer["video"][:, : film.shape[1]], film)


def test_a_film_of_the_release_hands_on_its_song_its_last_prompt_and_its_next_seed(released, tmp_path):
    longer = h3run.render(output_dir=tmp_path / "longer", settings={"continue_from": released / "film"})
    assert (longer.record["seed"], longer.record["steps"], longer.record["choices"]["model"]) == (5, 2, "mini_long")
    assert longer.record["prompt"] == result_of(released / "film")["prompt"].rpartition("---")[2].strip()
    (before, rate), (after, new_rate) = read_sound(released / "film/video.mp4"), read_sound(longer.video_path)
    before = resample(before, rate, new_rate)
    assert np.abs(after[:, : before.shape[1]] - before).mean() < 0.1 * np.abs(before).mean()


@contextmanager
def serving(folder):
    """Runs a server on loopback, with its jobs in that folder, until the block ends."""
    stop, addresses = threading.Event(), queue.Queue()

    def listen(event):
        if found := re.search(r"http://[\d.]+:\d+", event["message"] or ""):
            addresses.put(found[0])

    settings = SMALL | {"pipeline": "serve", "pipeline.port": 0}
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(h3run.render, output_dir=folder, settings=settings, on_progress=listen, cancel=stop)
        try:
            Server.until(lambda: running.done() or not addresses.empty())
            assert not running.done(), running.exception()
            server = Server(addresses.get(), folder)
            with server.http:
                yield server
        finally:
            stop.set()


def test_a_server_serves_the_finished_job_and_finishes_the_interrupted_one(released):
    finished, interrupted = sorted((released / "server").iterdir())
    clip = (finished / "video.mp4").read_bytes()
    assert not (interrupted / "latents.safetensors").exists()
    with serving(released / "server") as server:
        first, second = server.videos()
        assert (first["id"], second["id"]) == (finished.name, interrupted.name)
        assert (first["status"], first["prompt"], first["seed"]) == ("completed", "A blue ball bouncing", 6)
        assert server.http.get(f"/v1/videos/{finished.name}/content").content == clip

        assert server.finished(interrupted.name)["status"] == "completed"
        served = server.http.get(f"/v1/videos/{interrupted.name}/content").content
        assert served == (interrupted / "video.mp4").read_bytes()

        more = server.http.post("/v1/videos/extensions", json={"video": finished.name, "seconds": 0.5}).json()
        assert [more[key] for key in ("prompt", "seed", "num_inference_steps")] == ["A blue ball bouncing", 7, 3]
        again = server.create(input_reference={"file_id": first["files"][0]["file_id"]})
        assert server.video(again)["pictures"] == ["first_frame"]
    # Both jobs hold the same request, whose prompt, picture, seed and steps are not the server's defaults.
    assert distance(latents_of(interrupted), latents_of(finished)) < 1e-4


def test_every_cache_entry_is_listed_and_verifies(released):
    settings = {"pipeline": "cache", "pipeline.verify": True, "cache_dir": released / "cache"}
    record = h3run.render(settings=settings).record
    stored = {(folder.parent.name, folder.name) for folder in released.glob("cache/*/[!.]*")}
    assert {(entry["kind"], entry["key"]) for entry in record["entries"]} == stored
    assert {kind for kind, _ in stored} == {"encoders", "previews", "prompts", "steps", "windows"}
    assert record["warnings"] == []


def warm_and_cold(released, tmp_path, settings):
    """Renders the same request with the release's cache, and then with an empty one."""
    caches = {"warm": released / "cache", "cold": tmp_path / "empty"}
    return [
        h3run.render(output_dir=tmp_path / name, settings=SMALL | settings | {"cache_dir": cache})
        for name, cache in caches.items()
    ]


def written_at(folder):
    """Maps each file of one kind of entry to its time, which changes if the entry is made again."""
    return {file: file.stat().st_mtime_ns for file in folder.glob("[!.]*/*")}


def test_a_film_goes_on_from_its_finished_window(released, tmp_path):
    warm, cold = warm_and_cold(released, tmp_path, {"windows": 2, "overlap": 5, "seed": 7})
    assert warm.record["prompt_cache"]["hit"]
    assert [window["from_cache"] for window in warm.record["windows"]] == [True, False]  # only the first is stored
    assert distance(latents_of(warm), latents_of(cold)) < 1e-4


def test_a_stopped_run_goes_on_from_its_saved_step(released, tmp_path):
    warm, cold = warm_and_cold(released, tmp_path, {"scheduler.steps": 3, "seed": 9})
    assert (len(warm.record["step_seconds"]), len(cold.record["step_seconds"])) == (2, 3)
    assert distance(latents_of(warm), latents_of(cold)) < 1e-4


def test_the_fit_for_previews_is_taken_from_the_cache(released, tmp_path):
    before = written_at(released / "cache/previews")
    runs = warm_and_cold(released, tmp_path, {"preview": True})
    # No result reports this hit. It shows in that only the run with the empty cache had to store a fit.
    assert written_at(released / "cache/previews") == before
    assert written_at(tmp_path / "empty/previews")
    warm, cold = (np.asarray(Image.open(run.output_dir / "preview.png"), int) for run in runs)
    assert np.abs(warm - cold).max() <= 1  # another processor's last bits can round a colour the other way


def test_a_quantized_text_encoder_is_taken_from_the_cache(released, tmp_path):
    before = written_at(released / "cache/encoders")
    encoder = {"model.text_encoder": released / "tiny_encoder", "quantization.text_encoder": "fp8"}
    warm, cold = warm_and_cold(released, tmp_path, encoder | {"prompt": "ABC"})  # its vocabulary ends at H
    # No result reports this hit. It shows in that only the run with the empty cache had to store an encoder.
    assert written_at(released / "cache/encoders") == before
    assert written_at(tmp_path / "empty/encoders")
    assert distance(latents_of(warm), latents_of(cold)) < 1e-4
