"""The real command, in processes of its own."""

import ctypes.util
import json
import signal
import subprocess
import sys
import time

import pytest

from tests.support.runs import ROOT, SMALL, command, identical, latents_of, result_of

STALL = """
import os, pathlib, time
def stall(marker, wait_in_native_code):
    pathlib.Path(marker).touch()
    if wait_in_native_code:
        import hashlib
        hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)
    time.sleep(600)
"""
# Runs the command once the libraries are imported, in a child for each line of input. A child kills itself at the
# given call of the given function, which places the kill far more exactly than a timer could.
KILLER = """
import importlib, json, os, signal, sys
import components.torch_backend.decoders, components.torch_backend.text_encoder, components.tokenizer
from pipelines.command_line import Command
for line in sys.stdin:
    (module, name, fatal_call), argv = json.loads(line)
    if child := os.fork():
        print(os.waitpid(child, 0)[1], flush=True)
        continue
    owner, calls = importlib.import_module(module), []
    for attribute in name.split(".")[:-1]:
        owner = getattr(owner, attribute)
    def fatal(*args, real=getattr(owner, name.split(".")[-1]), **kwargs):
        calls.append(1)
        if len(calls) == fatal_call:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*args, **kwargs)
    setattr(owner, name.split(".")[-1], fatal)
    sys.stdout = sys.stderr
    os._exit(Command(argv).run())
"""
MOMENTS = [
    ("pathlib", "Path.replace", 2),  # part of the saved config
    ("components.torch_backend.text_encoder", "TextEncoder.encode", 1),
    ("components.weights.cache.entry", "write_json", 1),  # a prompt's encoding without its manifest
    ("components.weights.cache.timestep_rows", "save_sealed", 2),  # some of the AdaLN rows
    ("components.weights.cache.conversion", "Converter.unit", 1),
    ("components.weights.cache.conversion", "Converter.unit", 3),
    ("components.weights.cache.entry", "write_json", 3),  # every unit, without the manifest
    ("components.torch_backend.backend", "TorchBackend.all_finite", 3),
    ("components.torch_backend.decoders", "VideoDecoder._to_bytes", 2),  # half an MP4
    ("pipelines.run_folder", "write_json", 1),  # the MP4 without its result
]


def arguments(model, folder, **changes):
    settings = {**SMALL, "model.path": model, "model.steps": 2, "output_dir": folder} | changes
    return [f"{key}={value}" for key, value in settings.items()]


def test_json_progress_and_no_library_noise(base_model, tmp_path):
    done = command(*arguments(base_model, tmp_path / "run", progress="json", quantization="fp8"))
    assert done.returncode == 0
    assert [json.loads(line) for line in done.stdout.splitlines()] == [result_of(tmp_path / "run")]
    events = [json.loads(line) for line in done.stderr.splitlines()]
    assert {"stage": "denoise", "done": 2, "total": 2}.items() <= next(
        e for e in events[::-1] if e["stage"] == "denoise"
    ).items()
    record = result_of(tmp_path / "run")
    assert record["prompt"] == SMALL["prompt"]
    assert record["seconds"].keys() >= {"load", "denoise", "total"}
    assert record["peak_memory_bytes"]["host"] > 2**27


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize(("mistake", "code"), [("sead=1", 2), ("width=100", 2), ("model.path=/absent", 3)])
def test_a_refusal_is_one_line_and_leaves_nothing(tmp_path, mistake, code, as_json):
    done = command("prompt=a", mistake, *["progress=json"] * as_json, cwd=tmp_path)
    assert done.returncode == code
    (line,) = (done.stdout + done.stderr).splitlines()
    assert json.loads(done.stdout)["status"] == "failed" if as_json else line.startswith("error: ")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="this machine has an NVIDIA driver")
def test_an_absent_gpu_is_named_before_any_download(tmp_path):
    done = command("hardware=h100", "adapter=turbo_lora", cwd=tmp_path)
    assert done.returncode == 3
    assert "dry_run=true" in done.stderr
    assert "hardware=cpu" in done.stderr


@pytest.mark.parametrize(("number", "native"), [(signal.SIGINT, False), (signal.SIGTERM, True)])
def test_a_signal_ends_the_run_with_no_partial_file(base_model, tmp_path, number, native):
    marker, folder = tmp_path / "stalled", tmp_path / "run"
    script = STALL + (
        "import sys, run\nfrom components.torch_backend.decoders import VideoDecoder as D\n"
        "def decode(*args, real=D.decode):\n"
        f"    yield next(real(*args)); time.sleep(0.5); stall({str(marker)!r}, {native})\n"
        "D.decode = decode; sys.exit(run.main())"
    )
    argv = [sys.executable, "-c", script, *arguments(base_model, folder, frames=39, progress="json")]
    with subprocess.Popen(argv, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            while not marker.exists() and process.poll() is None:
                time.sleep(0.1)
            process.send_signal(number)
            output, _ = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == 128 + number
    assert json.loads(output)["error"]["kind"] == result_of(folder)["error"]["kind"] == "cancelled"
    assert {file.name for file in folder.iterdir()} == {".hydra", "latents.safetensors", "result.json"}


@pytest.mark.skipif(sys.platform != "linux", reason="forking after importing torch is safe only on Linux")
def test_after_a_kill_at_any_moment_the_next_run_is_undisturbed(run, base_model, tmp_path):
    request = {"quantization": "fp8", "frames": 39, "width": 32, "height": 32}
    expected = run(**request)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", KILLER], cwd=ROOT, text=True, **pipes) as killer:
        for index, moment in enumerate(MOMENTS):
            folder, cache = tmp_path / f"run{index}", tmp_path / f"cache{index}"
            print(
                json.dumps([moment, arguments(base_model, folder, cache_dir=cache, **request)]),
                file=killer.stdin,
                flush=True,
            )
            assert int(killer.stdout.readline()) == signal.SIGKILL, moment
            assert (folder / "video.mp4").exists() == (moment == MOMENTS[-1])
            again = run(output_dir=folder, cache_dir=cache, **request)
            assert identical(latents_of(again), latents_of(expected)), moment
            assert again.video_path.read_bytes() == expected.video_path.read_bytes()
            assert [*folder.rglob("*.partial"), *cache.rglob("*.partial")] == [], moment
