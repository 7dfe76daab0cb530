"""The real command, in processes of its own."""

import ctypes.util
import json
import os
import select
import signal
import subprocess
import sys

import pytest

from tests.support.runs import ROOT, SMALL, command, identical, latents_of, result_of

# Runs the command in a child for each line of input, after the code that the line gives. A first render pays for the
# imports once, but only on Linux, since forking after importing torch is safe nowhere else.
FORKER = """
import gc, json, os, sys, run
from pipelines.cli import command as command_line
replies, sys.stdout = sys.stdout, sys.stderr
if sys.platform == "linux":
    handle_signals, command_line.cancel_on_signals = command_line.cancel_on_signals, lambda last_words: None
    assert run.main() == 0
    command_line.cancel_on_signals = handle_signals
    gc.freeze()
for line in sys.stdin:
    code, sys.argv[1:], output = json.loads(line)
    if not (child := os.fork()):
        sys.stdout = open(output, "w")
        exec(code)
        sys.exit(run.main())
    print(child, file=replies, flush=True)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=replies, flush=True)
"""
STALL = """
import hashlib, pathlib, time
from components.backends.torch.decoders import VideoDecoder
def decode(*args, real=VideoDecoder.decode):
    yield next(real(*args))
    time.sleep(0.5)
    pathlib.Path({marker!r}).touch()
    if {in_native_code}:
        hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)
    time.sleep(600)
VideoDecoder.decode = decode
"""
# The process kills itself at the given call of the given function, which is far more exact than a timer.
KILL = """
import signal, {0}
calls = []
def fatal(*args, real={0}.{1}, **kwargs):
    calls.append(1)
    if len(calls) == {2}:
        os.kill(os.getpid(), signal.SIGKILL)
    return real(*args, **kwargs)
{0}.{1} = fatal
"""
MOMENTS = [
    ("pathlib", "Path.replace", 2),  # part of the saved config
    ("components.backends.torch.text_encoder", "TextEncoder.encode", 1),
    ("components.cache.entry", "write_json", 1),  # a prompt's encoding without its manifest
    ("components.weights.convert.adaln", "save_with_checksums", 2),  # some of the AdaLN rows
    ("components.weights.convert.conversion", "Converter.unit", 1),
    ("components.weights.convert.conversion", "Converter.unit", 3),
    ("components.cache.entry", "write_json", 3),  # every unit, without the manifest
    ("components.backends.torch.backend", "TorchBackend.all_finite", 3),
    ("components.backends.torch.decoders", "VideoDecoder._to_host", 2),  # half an MP4
    ("pipelines.runs.folder", "write_json", 1),  # the MP4 without its result
]


def arguments(model, folder, **changes):
    settings = {**SMALL, "model.path": model, "model.steps": 2, "output_dir": folder} | changes
    return [f"{key}={value}" for key, value in settings.items()]


class Forker:
    def __init__(self, process, output):
        self.process, self.output = process, output

    def start(self, code, argv):
        """Returns the child's process id."""
        self.process.stdin.write(json.dumps([code, argv, str(self.output)]).encode() + b"\n")
        return int(self.process.stdout.readline())

    def has_ended(self, within):
        return bool(select.select([self.process.stdout], [], [], within)[0])

    def exit_code(self):
        assert self.has_ended(within=120)
        return int(self.process.stdout.readline())


@pytest.fixture(scope="module")
def forker(base_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("forker")
    first = arguments(base_model, folder / "run", cache_dir=folder / "cache", quantization="fp8", progress="none")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "bufsize": 0}
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}  # OpenMP's threads do not survive a fork
    argv = [sys.executable, "-c", FORKER, *first]
    with subprocess.Popen(argv, cwd=ROOT, env=one_thread, start_new_session=True, **pipes) as process:
        try:
            yield Forker(process, folder / "output")
        finally:
            os.killpg(process.pid, signal.SIGKILL)  # the group that this fixture started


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
def test_a_signal_ends_the_run_with_no_partial_file(forker, base_model, tmp_path, number, native):
    marker, folder = tmp_path / "stalled", tmp_path / "run"
    argv = arguments(base_model, folder, frames=39, progress="json", cache_dir=tmp_path / "cache")
    child = forker.start(STALL.format(marker=str(marker), in_native_code=native), argv)
    while not marker.exists():
        assert not forker.has_ended(within=0.1), forker.exit_code()
    os.kill(child, number)
    assert forker.exit_code() == 128 + number
    output = forker.output.read_text()
    assert json.loads(output)["error"]["kind"] == result_of(folder)["error"]["kind"] == "cancelled"
    assert {file.name for file in folder.iterdir()} == {".hydra", "latents.safetensors", "result.json"}


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere each of the ten children would import the libraries")
def test_after_a_kill_at_any_moment_the_next_run_is_undisturbed(forker, run, base_model, tmp_path):
    request = {"quantization": "fp8", "frames": 39, "width": 32, "height": 32}
    expected = run(**request)
    for index, moment in enumerate(MOMENTS):
        folder, cache = tmp_path / f"run{index}", tmp_path / f"cache{index}"
        forker.start(KILL.format(*moment), arguments(base_model, folder, cache_dir=cache, **request))
        assert forker.exit_code() == -signal.SIGKILL, moment
        assert (folder / "video.mp4").exists() == (moment == MOMENTS[-1])
        again = run(output_dir=folder, cache_dir=cache, **request)
        assert identical(latents_of(again), latents_of(expected)), moment
        assert again.video_path.read_bytes() == expected.video_path.read_bytes()
        assert [*folder.rglob("*.partial"), *cache.rglob("*.partial")] == [], moment
