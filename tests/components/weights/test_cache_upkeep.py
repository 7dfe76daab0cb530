"""A large cache stays quick, and one that is removed under a run gives no traceback."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from components.cache import upkeep
from components.cache.entry import CacheUnwritable, cache_key, load_verified, save_with_checksums
from components.cache.memo import LoopState, SavedSteps, Streams
from components.cache.store import Cache
from components.system.errors import DamagedError
from components.system.files import atomic
from components.weights.formats import parsing


def filled_cache(folder, count):
    """Returns a cache whose limit is exactly what its entries take."""
    for number in range(count):
        entry = folder / "prompts" / cache_key(number=number)
        entry.mkdir(parents=True)
        (entry / "data").write_bytes(bytes(10))
        os.utime(entry, (number, number))
    return Cache(folder, limit_bytes=10 * count)


def test_making_room_reads_the_folder_of_entries_only_once(tmp_path, monkeypatch):
    cache, read = filled_cache(tmp_path, 50), []
    scandir, listdir = os.scandir, os.listdir
    monkeypatch.setattr(os, "scandir", lambda path: read.append(str(path)) or scandir(path))
    monkeypatch.setattr(os, "listdir", lambda path: read.append(str(path)) or listdir(path))
    cache.make_room(200)
    assert read.count(str(tmp_path / "prompts")) <= 1
    assert {entry.folder.name for entry in cache.entries()} == {cache_key(number=number) for number in range(20, 50)}


def test_an_unfinished_copy_counts_and_is_removed_with_its_entry(tmp_path):
    cache = filled_cache(tmp_path, 1)
    partial = tmp_path / "prompts" / f".{cache_key(number=0)}.abcd1234.partial"
    partial.mkdir()
    (partial / "data").write_bytes(bytes(5))
    assert [row["bytes"] for row in upkeep.listing(cache, False, None)] == [15]
    cache.make_room(1)
    assert (cache.entries(), partial.exists()) == ([], False)


@pytest.mark.parametrize("saves_afterwards", [False, True])
def test_a_cache_that_is_deleted_while_an_entry_is_built_gives_a_clear_error(tmp_path, saves_afterwards):
    cache = Cache(tmp_path / "cache")

    def build(folder):
        save_with_checksums(folder / "first.safetensors", {"a": torch.ones(2)})
        shutil.rmtree(cache.folder)
        if saves_afterwards:
            save_with_checksums(folder / "second.safetensors", {"a": torch.ones(2)})
        return {}

    with pytest.raises(CacheUnwritable, match="was removed meanwhile"):
        cache.publish(cache.entry("weights", cache_key()), 0, build)


def test_another_missing_file_is_not_blamed_on_the_folder(tmp_path):
    with pytest.raises(FileNotFoundError), atomic(tmp_path / "out" / "copy") as partial:
        shutil.copy(tmp_path / "absent", partial)


def test_a_file_that_another_run_removes_while_it_is_read_counts_as_damaged(tmp_path, monkeypatch):
    path, read_header = tmp_path / "state.safetensors", parsing.read_header
    save_with_checksums(path, {"a": torch.ones(2)})

    def read_and_remove(path):
        header = read_header(path)
        path.unlink()
        return header

    monkeypatch.setattr("components.cache.entry.read_header", read_and_remove)
    with pytest.raises(DamagedError):
        load_verified(path)


def test_runs_of_one_request_that_save_and_discard_the_same_steps_all_finish(tmp_path):
    rows = Streams(np.ones((4, 4), np.float32), np.zeros((2, 4), np.float32))

    def run(_):
        steps = SavedSteps(Cache(tmp_path, limit_bytes=2**20), cache_key(), SimpleNamespace(warn=lambda text: None))
        if found := steps.load():
            np.testing.assert_array_equal(found.rows.video, rows.video)
        for done in (1, 2):
            steps.save(LoopState(done, rows, None))
        steps.discard()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(40)))
