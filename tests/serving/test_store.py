"""The store and the meter, with no model."""

import shutil
from itertools import pairwise
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from components.h3.geometry import MAX_FRAMES
from components.request.resolve import resolve_request
from components.serving import store as store_module
from components.serving.meter import Meter
from components.serving.options import ServerOptions
from components.serving.shapes import Clip, Fault, Refusal, Video, seconds_of
from components.serving.store import Job, Store
from components.system.errors import ResourceError
from components.tracking.progress import Progress
from pipelines.config.composer import Composer
from pipelines.config.instantiation import typed

CLIP = Clip(
    **{"model": "mini", "size": "32x32", "seconds": "0.91", "num_frames": 22, "seed": 0, "num_inference_steps": 2},
    **{"flow_shift": 12, "audio_flow_shift": 3, "pictures": [], "notes": []},
)


def add(store):
    def prepare(name, folder):
        return Job(video=Video(id=name, created_at=0, prompt="", **dict(CLIP)), values={}, files={})

    return store.add(prepare).id


def listed(store, after=None, newest_first=False):
    return [video.id for video in store.page(after, 100, newest_first)]


def test_jobs_keep_their_order_when_the_clock_goes_back(tmp_path):
    store = Store(tmp_path, 9, pytest.fail)
    with mock.patch.object(store_module.time, "time_ns", side_effect=[9, 9, 5, 1, 20]):
        ids = [add(store) for _ in range(5)]
    store.delete(ids[2])
    for own in (store, Store(tmp_path, 9, pytest.fail)):
        assert (listed(own, ids[2]), listed(own, ids[2], newest_first=True)) == (ids[3:], ids[1::-1])
        assert next(own.take()).folder.name == ids[0]


def test_a_job_that_is_deleted_as_it_runs_never_comes_back(tmp_path):
    store = Store(tmp_path, 9, pytest.fail)
    ids = [add(store), add(store)]
    finishing, killed = next(store.take()), next(store.take())
    for name in ids:
        store.delete(name)
    assert finishing.cancel.is_set()
    store.finish(finishing, None)
    assert (listed(store), list(tmp_path.iterdir())) == ([], [killed.folder])
    assert (listed(Store(tmp_path, 9, pytest.fail)), list(tmp_path.iterdir())) == ([], [])


def test_folders_that_people_changed_do_no_harm(tmp_path):
    store, warnings = Store(tmp_path, 9, pytest.fail), []
    removed, damaged, whole = ids = [add(store) for _ in range(3)]
    for _ in ids:
        store.finish(next(store.take()), None)
    shutil.rmtree(tmp_path / removed)
    (tmp_path / damaged / "job.json").write_text("{")
    (tmp_path / "notes").mkdir()
    assert listed(store) == listed(Store(tmp_path, 9, warnings.append)) == [whole]
    assert store.damaged() == [damaged]
    assert ([damaged in warning for warning in warnings], len(list(tmp_path.iterdir()))) == ([True], 3)
    with pytest.raises(Refusal, match="no video"):
        store.get(removed)


def test_a_job_with_a_damaged_record_can_be_deleted(tmp_path):
    store, forgotten = Store(tmp_path, 9, pytest.fail), []
    damaged, missing = ids = [add(store), add(store)]
    (tmp_path / damaged / "job.json").write_text("{")
    (tmp_path / missing / "job.json").unlink()
    store = Store(tmp_path, 9, lambda warning: None, forgotten.append)
    assert store.damaged() == ids
    for name in ids:
        store.delete(name)
    assert ([folder.name for folder in forgotten], list(tmp_path.iterdir()), store.damaged()) == (ids, [], [])


def test_only_deaths_count_against_a_job(tmp_path):
    name = add(Store(tmp_path, 9, pytest.fail))
    for _ in range(3):
        store = Store(tmp_path, 9, pytest.fail)
        next(store.take())
        store.close()
    for _ in range(2):
        next(Store(tmp_path, 9, pytest.fail).take())
    warnings = []
    assert Store(tmp_path, 9, warnings.append).get(name).error.code == "killed"
    assert name in warnings[0]


def test_a_failure_is_told_even_if_it_cannot_be_saved(tmp_path):
    warnings = []
    store = Store(tmp_path, 1, warnings.append)
    name = add(store)
    with mock.patch.object(store_module, "write_text", side_effect=ResourceError("Full.")):
        store.finish(next(store.take()), Fault(code="resource", message="Full."))
    assert (store.get(name).status, warnings, store.waiting()) == ("failed", ["Full."], [])


@given(st.floats(0.5, 2), st.integers(1, 8))
def test_progress_rises_smoothly_between_long_steps(slowness, steps):
    now, seen, expected = [0.0], [], {"encode_prompt": 2, "denoise": 10, "decode_video": 3}
    meter = Meter(expected, lambda: now[0])
    progress = Progress(meter.observe)
    progress.close()
    for stage, ticks in (("encode_prompt", 1), ("a user's stage", 1), ("denoise", steps), ("decode_video", 3)):
        progress.stage(stage)
        for done in range(ticks):
            progress.advance(done, ticks)
            for _ in range(50):
                now[0] += slowness * expected.get(stage, 0.1) / ticks / 50
                seen.append(meter.percent())
    rises = [after - before for before, after in pairwise(seen)]
    assert min(rises) >= 0
    assert seen[0] <= 1
    assert seen[-1] == 99
    # Only a step that ends early makes it jump, and by no more than the time that was saved.
    assert max(rises) <= 4 + max(0, 1 - slowness) * max(14, 67 / steps)


def test_the_seconds_of_a_clip_ask_for_its_frames_again():
    composer = Composer()
    for frames in range(22, MAX_FRAMES + 1, 17):
        settings = composer.settings([f"duration={seconds_of(frames)}"])
        assert resolve_request(settings.request, settings.model, None).geometry.frames == frames


def test_each_jobs_settings_follow_its_own_values_and_the_environment(monkeypatch):
    def changed(settings, **values):
        return settings.changed(values, {}, settings.origin.overrides)

    plain, referring = Composer().settings([]), Composer().settings(["name=${prompt}", "prompt=a"])
    for word in ("cat", "dog"):
        monkeypatch.setenv("CLIP_NAME", word)
        assert changed(plain, prompt=word).request.prompt == word
        assert changed(referring, prompt=word).run.name == changed(plain, name="${oc.env:CLIP_NAME}").run.name == word


def test_the_options_defaults_are_the_configs():
    values = Composer().settings(["pipeline=serve"]).values
    own = {key.removeprefix("pipeline."): value for key, value in values.items() if key.startswith("pipeline.")}
    assert (typed(ServerOptions, own), own.keys()) == (ServerOptions(), ServerOptions.__annotations__.keys())
