"""Choosing a dense kernel, and keeping a long clip within what the kernels can count."""

import sys
from types import SimpleNamespace

import pytest
import torch

from components.backends.protocol import fallbacks_reported_to
from components.backends.torch.attention import choice, dense
from components.backends.torch.attention.choice import Candidate, FirstThatWorks, FlashPackage
from components.backends.torch.attention.dense import DenseAttention
from components.backends.torch.attention.timing import fastest_first
from components.system.errors import ResourceError


def softmax_attention(q, k, v):
    weights = torch.einsum("qhd,khd->hqk", q.double(), k.double()).div(q.shape[-1] ** 0.5).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, v.double()).float()


def install(folder, distribution, module, source):
    (info := folder / f"{distribution.replace('-', '_')}-1.0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0\n")
    (folder / f"{module}.py").write_text(source)
    return FlashPackage("flash_attention_3", distribution, module, generations=(9,))


def test_a_broken_install_gives_way_to_the_next_kernel(tmp_path, monkeypatch):
    broken = install(tmp_path, "broken-flash-3", "broken_flash", "raise OSError('undefined symbol: _ZN3c10')")
    monkeypatch.setenv("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "0")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(choice, "FLASH_PACKAGES", (broken, broken._replace(distribution="absent-flash")))
    monkeypatch.setattr(choice, "_cudnn", lambda *_: [])

    def available(generation):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (generation, 0))
        return choice.available(torch.device("cpu"), torch.bfloat16, 16)

    assert [candidate.name for candidate in available(10)] == ["sdpa"]
    flash, stock = available(9)
    q, k, v = torch.randn(3, 9, 2, 16)
    said = []
    with fallbacks_reported_to(said.append):
        torch.testing.assert_close(FirstThatWorks([flash, stock]).attend(q, k, v), softmax_attention(q, k, v))
    assert len(said) == 1 and "undefined symbol" in said[0] and "uses sdpa instead" in said[0]
    with pytest.raises(ResourceError, match=r"flash_attention_3 .*undefined symbol.*hardware\.dense_attention"):
        FirstThatWorks([flash]).attend(q, k, v)


def test_running_out_of_memory_is_not_blamed_on_a_kernel():
    def exhausted(q, k, v):
        raise torch.OutOfMemoryError

    kernels = [
        Candidate("cudnn", "9", lambda: DenseAttention("cudnn", exhausted)),
        Candidate("sdpa", "2", DenseAttention),
    ]
    with pytest.raises(torch.OutOfMemoryError):
        FirstThatWorks(kernels).attend(*torch.randn(3, 9, 2, 16))


@pytest.mark.parametrize("adds_log_sum_exp", [False, True])
def test_a_flash_package_gets_batches_of_rows(monkeypatch, adds_log_sum_exp):
    def flash_attn_func(q, k, v):
        out = softmax_attention(*(x.squeeze(0) for x in (q, k, v)))[None]
        return (out, None) if adds_log_sum_exp else out

    monkeypatch.setenv("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "0")
    monkeypatch.setitem(sys.modules, "flash_attn_interface", SimpleNamespace(flash_attn_func=flash_attn_func))
    q, k, v = torch.randn(9, 3, 2, 16).unbind(1)
    assert torch.equal(choice._load_flash(choice.FLASH_PACKAGES[1]).attend(q, k, v), softmax_attention(q, k, v))


def test_kernels_are_timed_once_for_each_card_and_set_of_versions(tmp_path):
    def winner(card, folder=tmp_path / "kernels", **times):
        return fastest_first(list(times), times.get, card, folder)[0]

    assert winner("H100", flash=2, cudnn=1) == "cudnn"
    assert winner("H100", flash=1, cudnn=2) == "cudnn"
    assert winner("H100", newer_flash=1, cudnn=2) == "newer_flash"
    assert winner("B200", flash=1, cudnn=0.98) == "flash", "noise does not choose"
    for file in (tmp_path / "kernels").iterdir():
        file.write_bytes(b"cud\xff")
    assert winner("H100", flash=1, cudnn=2) == "flash"
    assert winner("H100", folder=file / "not a folder", flash=2, cudnn=1) == "cudnn"


def test_no_operand_of_a_15_second_clip_spans_more_than_32_bits_can_count(monkeypatch):
    q, k, v = torch.empty(109_000, 3, 56, 128, device="meta").unbind(1)
    last_offsets = []

    def library(*operands):
        last_offsets.extend(x[-1, -1, -1, -1].storage_offset() - x.storage_offset() for x in operands)
        return operands[0]

    monkeypatch.setattr(dense.F, "scaled_dot_product_attention", library)
    assert dense.sdpa(q, k, v).shape == q.shape
    assert max(last_offsets) < 2**31 < q[-1, -1, -1].storage_offset()


def test_attention_by_groups_of_heads_gives_the_same_values(monkeypatch):
    monkeypatch.setattr(dense, "MAX_SPAN", 100)
    monkeypatch.setattr(dense, "ELEMENTS_COPIED_AT_ONCE", 2 * 30 * 16)
    q, k, v = torch.randn(30, 3, 5, 16).unbind(1)
    torch.testing.assert_close(dense.sdpa(q[:7], k, v), softmax_attention(q[:7], k, v))
