import ctypes.util
import re
from functools import partial
from pathlib import Path

import pytest

import h3run
from components import machine, timing
from components.h3.config import TransformerConfig
from components.torch_backend import fp8
from components.torch_backend.backend import TorchBackend
from tests.support.runs import in_process


def test_a_healthy_machine_gets_a_report_and_an_estimate(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(machine, "free_bytes", lambda folder: 2**40)
    # A seventh of each width is timed, so the estimate has 49 times as much to make up.
    monkeypatch.setattr(timing, "TransformerConfig", partial(TransformerConfig, hidden=768, heads=8, ffn=2048))
    assert in_process("pipeline=doctor", "model=minimax_h3", "experiment=fastest", "hardware.host_memory_gib=200") == 0
    print(report := capfd.readouterr().out)
    lines = dict(re.findall(r"^ok +(.+?): (.*)", report.replace(",", ""), re.MULTILINE))
    assert re.match(r"download 1\d\d.\d GiB \+ cache 2\d.\d GiB", lines["disk"])
    assert re.search("trained vsa.*fp8", lines["bundled model"])
    block, denoising = map(float, re.search(r"takes (\S+) s.*not measured: (\S+) s", lines["estimate"]).groups())
    assert denoising / block == pytest.approx(49 * 200 * 37_800 / 237, rel=0.3)  # 200 blocks, nearly all of it products
    assert f"{Path.home()}/" not in report
    assert list(tmp_path.iterdir()) == []


def test_a_wrong_product_shows_in_the_bundled_clip(monkeypatch):
    monkeypatch.setattr(fp8.Fp8Linear, "__call__", lambda own, x, real=fp8.Fp8Linear.__call__: 2 * real(own, x))
    monkeypatch.setattr(TorchBackend, "trials", lambda *_: iter(()))
    monkeypatch.setattr(timing, "estimate", lambda *_: "")
    with pytest.raises(h3run.RenderError, match=r"bundled model: .* dB .*kernels=plain") as caught:
        h3run.render(settings={"pipeline": "doctor", "quantization": "fp8"})
    assert caught.value.kind == "resource"


@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="this machine has an NVIDIA driver")
def test_an_absent_gpu_still_gets_the_rest_of_the_report(capfd):
    assert in_process("pipeline=doctor", "hardware=h100") == 3
    assert re.search(r"^ok +packages: .*torch.*^FAILED +device: .*no driver", capfd.readouterr().out, re.M | re.S)
