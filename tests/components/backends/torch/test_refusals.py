"""What the back end says when the machine lacks something, or gives a wrong answer."""

import ctypes

import numpy as np
import pytest
import torch
import torch.distributed as dist

from components.backends.hardware import Hardware, Holding
from components.backends.torch import driver, trials
from components.backends.torch.attention import choice, timing
from components.backends.torch.backend import TorchBackend
from components.backends.torch.fp8 import Fp8
from components.backends.torch.operations import Operations
from components.backends.torch.parallel import group
from components.h3.attention import Dense, Sol
from components.h3.config import TransformerConfig
from components.h3.geometry import Geometry
from components.h3.layout import Layout
from components.system.errors import NumericError, RequestError, ResourceError
from tests.components.backends.torch.test_warm_models import MINI, part_in

CPU = torch.device("cpu")


def raising(error):
    def fail(*arguments, **options):
        raise error

    return fail


def test_a_machine_without_a_driver_is_told_to_plan_or_to_use_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(ctypes, "CDLL", raising(OSError("libcuda.so.1: cannot open shared object file")))
    assert driver.driver_version() == (0, 0)
    with pytest.raises(ResourceError, match=r"no NVIDIA GPU was found.*dry_run=true.*hardware=cpu"):
        driver.find_gpu()


def test_running_out_of_memory_while_timing_rules_no_kernel_out(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "H100")
    monkeypatch.setattr(timing, "seconds_a_call", raising(torch.OutOfMemoryError()))
    with pytest.raises(torch.OutOfMemoryError):
        choice.choose_dense(None, CPU, torch.float32, 16, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_trial_that_runs_out_of_memory_blames_other_programs(monkeypatch):
    monkeypatch.setattr(trials.Layers, "preload", raising(torch.OutOfMemoryError()))
    checks = dict(TorchBackend(Hardware("torch", "cpu", "float32")).trials(Fp8(), Dense()))
    with pytest.raises(ResourceError, match=r"ran out of memory\. Stop the other programs"):
        checks["streaming"]()


def test_heads_too_small_for_the_fp8_kernel_are_refused():
    operations = Operations(TransformerConfig(head_dim=16), CPU, torch.float32, fast=False)
    clip = Geometry(32, 32, 22)
    layout = Layout(clip, np.zeros(3, bool), (), np.arange(clip.video_rows))
    operations.attention(Sol(precision="fp8"), layout)  # Stock PyTorch takes any size.
    operations.uses_kernels = True
    with pytest.raises(ResourceError, match=r"heads of 32 channels or more.*vsa\.precision=auto"):
        operations.attention(Sol(precision="fp8"), layout)


def test_a_decoder_too_narrow_for_fp8_is_refused():
    part = part_in(MINI / "vae")
    part.config["decoder_attention_head_dim"] = 8
    with pytest.raises(RequestError, match=r"multiple of 16, not 24\. Use decoder=full"):
        TorchBackend(Hardware("torch", "cpu", "float32")).video_decoder(part, Holding("resident"), fp8=True)


@pytest.mark.parametrize(("fp8", "way_out"), [(False, "hardware.dtype=float32"), (True, "decoder=full")])
def test_frames_that_are_not_finite_are_never_handed_on(fp8, way_out):
    backend = TorchBackend(Hardware("torch", "cpu", "float32"))
    decoder = backend.video_decoder(part_in(MINI / "vae"), Holding("resident"), fp8)
    with pytest.raises(NumericError, match=f"NaN or Inf. Try {way_out}") as refusal:
        next(decoder.decode(np.full((24, 7, 2, 2), np.nan, np.float32), lambda *_: None))
    assert not backend.is_out_of_memory(refusal.value) and backend.advice_for(refusal.value) is None


def test_a_link_that_changes_bytes_is_refused(monkeypatch):
    def exchange_with_a_flipped_bit(received, sent, *sizes):
        received.copy_(sent)
        received[-1] ^= 1

    monkeypatch.setattr(dist, "FileStore", lambda *arguments: None)
    monkeypatch.setattr(dist, "init_process_group", lambda *arguments, **options: None)
    monkeypatch.setattr(dist, "all_to_all_single", lambda received, sent, *sizes: received.copy_(sent))
    ranks = group.Group(0, 1, "unused", CPU)
    ranks.bandwidth()
    monkeypatch.setattr(dist, "all_to_all_single", exchange_with_a_flipped_bit)
    with pytest.raises(ResourceError, match=r"arrived changed.*NCCL_P2P_DISABLE=1"):
        ranks.bandwidth()
