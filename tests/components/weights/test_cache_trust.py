"""Damage, changed sources, limits and full disks: the cache never changes a result."""

import errno
import os
import random
import shutil
import time

import pytest
import torch

import h3run
from components.backends.torch import transformer
from components.cache import store
from components.system.files import sha256
from components.weights.convert import conversion
from components.weights.formats import tensor_io
from tests.support.checkpoints import transformer_tensors
from tests.support.dialects import plain_lora, random_pairs
from tests.support.runs import identical, in_process, latents_of

TINY = {"width": 32, "height": 32}


@pytest.fixture
def lora(base_model, tmp_path):
    """Writes the one adapter file, anew each time."""
    return lambda seed=0: plain_lora(
        tmp_path / "a.safetensors", random_pairs(transformer_tensors(base_model), seed=seed)
    )


@pytest.fixture
def fp8(run, lora):
    settings = {"quantization": "fp8", "adapter": "lora", "adapter__path": lora(), **TINY}
    return lambda **changes: run(**settings | changes)


def entries(**settings):
    return h3run.render(settings={"pipeline": "cache"} | {f"pipeline.{k}": v for k, v in settings.items()}).record


def weight_keys(cache):
    return {folder.name for folder in cache.glob("weights/[!.]*")}


def flip(data):
    data[-100] ^= 1


def zero_a_page(data):
    data[-5000:-904] = bytes(len(data[-5000:-904]))


def zero_the_header(data):
    data[:200] = bytes(200)


@pytest.mark.parametrize("damage", [flip, zero_a_page, zero_the_header])
def test_damage_is_noticed_listed_and_mended(fp8, tmp_path, damage):
    expected = latents_of(fp8())
    for kind in ("weights", "adaln", "prompts"):
        for file in (tmp_path / "cache" / kind).glob("*/*.safetensors"):
            damage(data := bytearray(file.read_bytes()))
            file.write_bytes(data)
    assert [row["description"].split(":")[0] for row in entries(verify=True)["entries"]] == ["damaged"] * 3
    mended = fp8()
    assert identical(latents_of(mended), expected)
    for kind in ("weights", "adaln", "prompts"):
        assert any(f"/{kind}/" in warning and "made again" in warning for warning in mended.record["warnings"])
    assert not any("damaged" in warning for warning in fp8().record["warnings"])


def test_any_damaged_byte_of_any_cache_file_leaves_the_result_that_of_a_cold_run(run, lora, tmp_path):
    cache, whole, draw = tmp_path / "cache", tmp_path / "whole", random.Random(0)
    settings = {"quantization": "fp8", "adapter": "lora", "adapter__path": lora(), "model__steps": 1, **TINY}
    cold = run.latents(**settings)
    shutil.copytree(cache, whole)
    files = sorted(file.relative_to(whole) for file in whole.glob("*/[!.]*/*"))
    assert {file.parts[0] for file in files} == {"weights", "adaln", "prompts"}
    for _ in range(60):
        name = draw.choice(files)
        data = bytearray((whole / name).read_bytes())
        place = draw.randrange(min(len(data), draw.choice([600, len(data)])))  # headers are small, and matter most
        data[place] ^= draw.randrange(1, 256)
        (cache / name).write_bytes(data)
        assert identical(run.latents(**settings), cold), (name, place)
        shutil.copytree(whole / name.parent, cache / name.parent, dirs_exist_ok=True)


def test_an_adapter_replaced_during_its_conversion_publishes_nothing(run, lora, tmp_path, monkeypatch):
    def unit(converter, name, real=conversion.Converter.unit):
        if name == "blocks.1":
            lora(seed=1)
        return real(converter, name)

    monkeypatch.setattr(conversion.Converter, "unit", unit)
    message = run.refusal("resource", quantization="fp8", adapter="lora", adapter__path=lora(), **TINY)
    assert "a.safetensors was replaced" in message
    assert weight_keys(tmp_path / "cache") == set()


def test_a_changed_file_stops_a_sweep_from_resuming_and_a_replay_unless_it_is_named(fp8, lora, tmp_path, capfd):
    first = fp8(output_dir=tmp_path / "first")
    assert first.record["contents"][str(tmp_path / "a.safetensors")] == sha256(tmp_path / "a.safetensors")
    sweep = ["-m", f"replay={tmp_path / 'first'}", f"output_dir={tmp_path / 'sweep'}"]
    assert in_process(*sweep, "seed=1") == 0
    lora(seed=1)
    assert in_process(*sweep, "seed=1,2") == 2
    assert "a.safetensors has changed" in capfd.readouterr().err
    assert not (tmp_path / "sweep/1/latents.safetensors").exists()
    replay = {"replay": tmp_path / "first"}
    with pytest.raises(h3run.RenderError, match=r"a\.safetensors.*changed"):
        h3run.render(settings=replay, output_dir=tmp_path / "refused")
    named = h3run.render(settings=replay | {"adapter.path": tmp_path / "a.safetensors"}, output_dir=tmp_path / "again")
    assert named.record["contents"] != first.record["contents"]


def test_under_a_limit_the_least_recently_used_go_first_but_never_the_pinned(fp8, lora, tmp_path):
    def key(strength, **changes):
        time.sleep(0.02)  # file times are coarse
        return fp8(adapter__strength=strength, prompt_cache=False, **changes).record["weight_cache"]["key"]

    cache, other = tmp_path / "cache", shutil.copy(tmp_path / "a.safetensors", tmp_path / "gone.safetensors")
    converted, orphan = key(0.1, pipeline="convert"), key(0.2, adapter__path=other)
    other.unlink()
    older, newer = key(0.3), key(0.4)
    key(0.3)
    sizes = [row["bytes"] for row in entries()["entries"]]
    latest = key(0.5, cache_limit_gib=(sum(sizes) + max(sizes) / 2) / 2**30)
    assert weight_keys(cache) == {converted, orphan, older, latest} != {converted, orphan, newer, latest}

    uncached = fp8(adapter__strength=0.6, cache_limit_gib=0)
    assert any("cache_limit_gib" in warning for warning in uncached.record["warnings"])
    assert weight_keys(cache) == {converted, orphan, older, latest}


def test_a_sweep_announces_its_entries_and_the_cache_leaves_room_for_its_outputs(fp8, tmp_path, monkeypatch, capfd):
    expected = fp8(output_dir=tmp_path / "first", adapter__strength=0.3, cache_dir=tmp_path / "other")
    monkeypatch.setattr(store, "free_bytes", lambda folder: 2**20)
    sweep = [f"replay={tmp_path / 'first'}", f"cache_dir={tmp_path / 'cache'}", f"output_dir={tmp_path / 'sweep'}"]
    assert in_process("-m", *sweep, "adapter.strength=0.2,0.3") == 0
    assert "The sweep converts 2 sets of weights" in capfd.readouterr().err
    assert weight_keys(tmp_path / "cache") == set()
    assert identical(latents_of(tmp_path / "sweep/1"), latents_of(expected))


def test_a_cache_disk_with_no_byte_free_is_a_warning(fp8, tmp_path, monkeypatch):
    def full(real):
        def call(path, *arguments, **options):
            if str(path).startswith(str(tmp_path / "full") + os.sep):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return real(path, *arguments, **options)

        return call

    expected = latents_of(fp8())
    (tmp_path / "full").mkdir()
    for owner, name in ((os, "mkdir"), (tensor_io, "save_tensors")):
        monkeypatch.setattr(owner, name, full(getattr(owner, name)))
    result = fp8(cache_dir=tmp_path / "full")
    assert identical(latents_of(result), expected)
    assert any("No space left" in warning for warning in result.record["warnings"])


def test_removing_all_leaves_what_a_streamed_run_is_reading(fp8, tmp_path, monkeypatch):
    expected, removals = latents_of(fp8()), []

    def block(*arguments, real=transformer.Block.__call__) -> torch.Tensor:
        if not removals:
            removals.append(in_process("pipeline=cache", "pipeline.remove=all"))
        return real(*arguments)

    monkeypatch.setattr(transformer.Block, "__call__", block)
    streamed = fp8(hardware__placement="streamed")
    assert identical(latents_of(streamed), expected)
    assert not any("damaged" in warning for warning in streamed.record["warnings"])
    assert (removals, len(weight_keys(tmp_path / "cache"))) == ([0], 1)
    assert entries(remove="all")["entries"] == []


def test_what_a_killed_writer_left_is_cleared_by_the_next_run(fp8, tmp_path):
    leftover = tmp_path / "cache/weights" / f".{'a' * 24}.1234abcd.partial"
    leftover.mkdir(parents=True)
    (leftover / "shared.safetensors").write_bytes(b"half")
    fp8()
    assert not leftover.exists()


def test_an_adapter_that_never_learned_is_reported_from_the_cache_too(run, base_model, tmp_path):
    pairs = {name: (a, 0 * b) for name, (a, b) in random_pairs(transformer_tensors(base_model)).items()}
    settings = {
        "quantization": "fp8",
        "adapter": "lora",
        "adapter__path": plain_lora(tmp_path / "a.safetensors", pairs),
    }
    for _ in range(2):
        assert any("changes nothing" in warning for warning in run(**settings, **TINY).record["warnings"])


def test_a_run_goes_on_if_its_cache_is_deleted_during_the_conversion(fp8, monkeypatch):
    save, deleted = tensor_io.save_tensors, []

    def delete_and_save(path, *content):
        if path.name == "blocks.0.safetensors" and not deleted:
            deleted.append(path)
            shutil.rmtree(path.parents[2])
        save(path, *content)

    monkeypatch.setattr(tensor_io, "save_tensors", delete_and_save)
    disturbed = fp8()
    assert any("was removed meanwhile" in warning for warning in disturbed.record["warnings"])
    assert identical(latents_of(disturbed), latents_of(fp8()))
