"""Sweeps, the server and the doctor on two devices."""

import csv
import json
import re

from tests.serving.servers import running
from tests.support.ranks import has_exited, ranks
from tests.support.runs import identical, in_process, latents_of, result_of

DYING_STAGE = """
import os


def die(seed):
    if seed == int(os.environ.get("FATAL_SEED", -1)):
        os.kill(os.getpid(), 9)
"""


def test_two_workers_share_a_sweep_and_a_killed_one_costs_a_row(run, tmp_path, monkeypatch, capfd):
    (tmp_path / "dying.py").write_text(DYING_STAGE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("FATAL_SEED", "3")
    folder, small = tmp_path / "sweep", {"width": 32, "height": 32, "quantization": "fp8"}
    settings = {key: value for key, value in run.settings(output_dir=folder, **small).items() if key != "seed"}
    words = ["-m", "seed=range(6)", "progress=json", *(f"{key}={value}" for key, value in settings.items())]
    words += ["+pipeline.stages.die={_target_:dying.die,reads:{seed:plan.request.seed},after:[load]}"]

    assert in_process(*words, "hardware.devices=2") == 1
    events = [json.loads(line) for line in capfd.readouterr().err.splitlines()]
    results = [result_of(folder / str(job)) for job in range(6)]
    with (folder / "summary.csv").open(encoding="utf-8-sig") as summary:
        assert [row["status"] for row in csv.DictReader(summary)] == ["ok", "ok", "ok", "failed", "ok", "ok"]
    assert re.match(r"The worker on device \d was killed", results.pop(3)["error"]["message"])
    assert {device["index"] for result in results for device in result["devices"]} == {0, 1}
    assert 2 <= sum(not result["weight_cache"]["in_memory"] for result in results) <= 3
    assert {event["job"] for event in events if event["stage"] == "denoise"} == set("012345")
    units = 4  # the shared layers, one refiner block and two blocks. Loading counts only a stack's blocks.
    assert len({event["job"] for event in events if (event["stage"], event["total"]) == ("load", units)}) == 1
    assert ranks() == []

    monkeypatch.delenv("FATAL_SEED")
    finished = (folder / "5/result.json").read_bytes()
    assert in_process(*words) == 0  # with one device now
    assert (folder / "5/result.json").read_bytes() == finished
    assert identical(latents_of(folder / "5"), run.latents(seed=5, **small))


def test_the_server_keeps_its_ranks_and_replaces_one_that_died(base_model, tmp_path):
    with running(base_model, tmp_path / "jobs", tmp_path / "cache", {"hardware.devices": 2}) as server:

        def render():
            video = server.finished(server.create())
            assert video["status"] == "completed", video["error"]
            return result_of(tmp_path / "jobs" / video["id"])

        first = ranks()
        assert render()["weight_cache"]["in_memory"] and ranks() == first
        first[1].kill()
        server.until(lambda: has_exited(first[1]))
        assert any("Rank 1 was killed" in warning for warning in render()["warnings"])
        assert len(ranks()) == 2 and not set(ranks()) & set(first)


def test_the_doctor_tries_a_collective_and_a_split_clip(capfd):
    assert in_process("pipeline=doctor", "hardware.devices=2") == 0
    report = capfd.readouterr().out
    assert float(re.search(r"^ok +collective: each of 2 ranks sends ([\d.]+) GB/s", report, re.MULTILINE)[1]) > 0
    assert re.search(r"^ok +machine.*^ok +bundled model.*^ok +estimate: on one of", report, re.MULTILINE | re.DOTALL)
