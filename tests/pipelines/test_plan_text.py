"""What a dry run tells its reader: the downloads, the advice and the verdict."""

import re

import pytest

import h3run
from components.system import machine
from components.system.errors import ResourceError
from components.system.files import format_bytes
from pipelines.cli.command import print_summary
from pipelines.config.composer import Composer
from pipelines.planning import placement
from pipelines.session import Session, build_graph
from tests.support.runs import ROOT, in_process

GIB = 2**30
TURBO = "hardware=h100 adapter=turbo_lora"


@pytest.fixture
def printed(capfd, monkeypatch):
    """Returns a function that gives a command's plan, on a disk with the given room."""

    def plan_of(command, free_gib=1000, exit_code=0):
        monkeypatch.setattr(machine, "free_bytes", lambda folder: free_gib * GIB)
        assert in_process(*command.split(), "dry_run=true") == exit_code
        return capfd.readouterr().out

    return plan_of


def section(plan, label):
    """Returns the lines under one of the plan's labels, or none if the label is absent."""
    found = re.search(rf"^{label} .*\n( {{13}}.*\n)*", plan, re.MULTILINE)
    return [line[13:] for line in found[0].splitlines()] if found else []


def faster_settings(plan):
    return [line.split("  ")[0] for line in section(plan, "Faster")[1:]]


def set_host_memory(monkeypatch, total_gib, free_gib):
    monkeypatch.setattr(placement, "host_memory_limit", lambda: total_gib * GIB)
    monkeypatch.setattr(placement, "host_memory_free", lambda with_children: free_gib * GIB)


def test_the_plan_ends_with_its_verdict(printed):
    plan = printed(TURBO)
    on_memory, on_disk = section(plan, "Verdict")
    assert re.fullmatch(r"The job fits the assumed GPU of 79.0 GiB: .* estimated 2\d.\d GiB .* host memory.", on_memory)
    assert on_disk == "It downloads 123.3 GiB, and this machine's disk has room."
    assert plan.endswith(f"{on_disk}\n")
    assert "TOO LITTLE" not in plan


def test_downloads_are_summed_by_part_and_the_result_keeps_every_file(printed):
    files = h3run.render(settings={"hardware": "h100", "adapter": "turbo_lora", "dry_run": True}).record["downloads"]
    marks = {"transformer": "/transformer/", "text encoder": "/text_encoder/", "video VAE": "/vae/"}
    marks |= {"audio VAE": "/audio_vae/", "adapter": "turbo"}
    total, *lines = section(printed(TURBO), "To download")
    assert (total, len(files)) == (format_bytes(sum(files.values())), 30)
    for line, (part, mark) in zip(lines, marks.items(), strict=True):
        sizes = [size for file, size in files.items() if mark in file]
        assert re.match(rf"{part} +{len(sizes)} files? +{format_bytes(sum(sizes))} ", line)


def test_shards_of_unknown_sizes_and_the_tiny_decoder_are_counted(printed):
    downloads = "\n".join(section(printed("hardware=apple_silicon decoder=tiny"), "To download"))
    assert re.search(r"^transformer +14 files.*^tiny decoder +1 file", downloads, re.MULTILINE | re.DOTALL)
    assert "It downloads 21.6 MiB" in printed("decoder=tiny")


@pytest.mark.parametrize(
    ("free_gib", "remedy"),
    [(100, "Free 42.1 GiB, or point HF_HOME at"), (10, "Free 132.1 GiB, or point HF_HOME and cache_dir at")],
)
def test_too_little_disk_stands_out_with_what_to_do(printed, tmp_path, free_gib, remedy):
    plan = printed(f"{TURBO} output_dir={tmp_path / 'run'}", free_gib)
    assert section(plan, "Disk")[0].startswith("TOO LITTLE DISK: ")
    assert f"TOO LITTLE DISK. {remedy}" in plan.splitlines()[-1]


@pytest.mark.parametrize(
    "command",
    [
        TURBO,
        "hardware=cuda quantization=none",
        "hardware=h100 hardware.devices=8 repeats=2",
        "hardware=apple_silicon model=fasth3_v2_compact hardware.memory_gib=16",
    ],
)
def test_a_plan_for_a_gpu_is_the_same_on_a_small_laptop(printed, monkeypatch, command):
    set_host_memory(monkeypatch, 512, 500)
    on_a_server = printed(command)
    set_host_memory(monkeypatch, 4, 1)
    assert printed(command) == on_a_server


def test_stated_host_memory_still_counts(printed):
    card = "hardware=cuda quantization=none"
    assert "read from disk in every step" not in printed(card)
    assert "read from disk in every step" in printed(f"{card} hardware.host_memory_gib=16")
    refused = printed(f"{card} hardware.host_memory_gib=4", exit_code=3)
    assert section(refused, "Verdict")[0].startswith("The job does not fit in the assumed 4.0 GiB of host memory")


def test_a_job_that_cannot_fit_the_card_is_refused(printed):
    refused = printed("hardware=cuda hardware.assumed_memory_gib=4", exit_code=3)
    assert section(refused, "Verdict")[0].startswith("The job does not fit the assumed GPU of 4.0 GiB")


def test_a_real_run_counts_on_the_real_memory_and_pins_only_what_is_free(monkeypatch):
    settings = Composer().settings(["hardware=h100"])
    plan = Session().plan(settings, settings.resolve_request(), build_graph(settings), offline=True)

    def planned_with(total_gib, free_gib):
        set_host_memory(monkeypatch, total_gib, free_gib)
        return placement.plan_memory(plan, build_graph(settings), device_bytes=79 * GIB, reuse=True)

    assert planned_with(128, 120).holdings["text_encoder"].on_host
    assert not planned_with(128, 30).holdings["text_encoder"].on_host
    with pytest.raises(ResourceError, match=r"host memory, and there is 2\.0 GiB"):
        planned_with(2, 2).require_fit()


def test_turbo_stays_dense_and_its_plan_names_the_faster_settings(printed):
    plan = printed(TURBO)
    assert section(plan, "Attention") == ["dense"]
    assert faster_settings(plan) == ["vsa=sol vsa.precision=fp8", "decoder=fp8", "experiment=fastest"]
    assert "lossy" in section(plan, "Faster")[0]
    assert section(plan, "Faster")[-1].endswith("in place of adapter=turbo_lora")


@pytest.mark.parametrize(
    ("command", "named"),
    [
        (f"{TURBO} vsa=sol", ["vsa.precision=fp8", "decoder=fp8", "experiment=fastest"]),
        (f"{TURBO} vsa=sol vsa.precision=fp8 decoder=tiny", ["experiment=fastest"]),
        (f"{TURBO} hardware.kernels=plain", ["decoder=fp8", "experiment=fastest"]),
        (f"{TURBO} references=[{ROOT / 'bundled/sample.png'}]", ["vsa=sol vsa.precision=fp8", "decoder=fp8"]),
        ("hardware=h100 adapter=fasth3_vsa vsa.precision=fp8 decoder=tiny", []),
        ("hardware=h100 model=fasth3_v2", ["vsa.precision=fp8", "decoder=fp8"]),
        ("hardware=cuda adapter=turbo_lora quantization=none", ["vsa=sol", "adapter=fasth3_vsa"]),
        (f"{TURBO} pipeline=convert", []),
        ("hardware=apple_silicon", []),
        ("adapter=turbo_lora", []),
    ],
    ids=lambda value: str(value)[:60],
)
def test_only_settings_that_can_apply_and_are_not_chosen_are_named(printed, command, named):
    assert faster_settings(printed(command)) == named


def test_a_card_that_the_plan_does_not_know_is_told_what_fp8_needs(printed):
    advice = "such as an RTX 3090, use quantization=none"
    assert advice in printed("hardware=cuda")
    assert advice not in printed("hardware=cuda quantization=none") + printed("hardware=h100")


def test_the_adapter_line_counts_its_tensors_and_the_weights_that_they_change(printed):
    # The bundled model has four blocks and a refiner block, each with four matrices. Q, K and V have a pair each.
    assert "60 tensors, which change 20 of the model's weights" in printed("adapter=turbo_lora")


def test_a_long_runs_summary_is_in_minutes_and_hours(capsys):
    record = {"status": "ok", "video_path": "video.mp4", "width": 32, "height": 32, "frames": 22, "steps": 8, "seed": 0}
    print_summary(record | {"seconds": {"load": 12.34, "denoise": 600, "total": 7200}, "peak_memory_bytes": {}})
    assert "load 12.3 s, denoise 10 min, total 2.0 h" in capsys.readouterr().out
