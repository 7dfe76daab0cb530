from pathlib import Path

import pytest

from components.errors import ResourceError
from components.torch_backend.attention.dense import DenseAttention
from components.torch_backend.attention.fastest import FlashPackage, choose, flash_candidates


def install_broken(folder: Path, distribution: str, module: str) -> FlashPackage:
    (info := folder / f"{distribution.replace('-', '_')}-1.0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0\n")
    (folder / f"{module}.py").write_text("raise OSError('undefined symbol: _ZN3c10')")
    return FlashPackage("some flash attention", distribution, module, generations=(9,))


def test_a_broken_install_is_reported_where_it_would_be_used(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    broken = install_broken(tmp_path, "broken-flash-3", "broken_flash")
    absent = broken._replace(distribution="absent-flash")
    monkeypatch.setenv("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "0")
    monkeypatch.syspath_prepend(tmp_path)

    assert not flash_candidates([absent], generation=9)
    assert not flash_candidates([broken], generation=10)
    with pytest.raises(ResourceError, match=r"broken-flash-3 .*undefined symbol.*hardware\.kernels=plain"):
        flash_candidates([absent, broken], generation=9)["some flash attention 1.0"]()


def test_kernels_are_timed_once_for_each_card_and_set_of_versions(tmp_path: Path) -> None:
    def winner(card: str, **times: float) -> str:
        candidates = {name: lambda name=name: DenseAttention(name) for name in times}
        return choose(candidates, lambda dense: times[dense.name()], card, tmp_path / "kernels").name()

    assert winner("H100", flash=2, cudnn=1) == "cudnn"
    assert winner("H100", flash=1, cudnn=2) == "cudnn"
    assert winner("H100", newer_flash=1, cudnn=2) == "newer_flash"
    assert winner("B200", flash=1, cudnn=0.98) == "flash", "noise does not choose"
    for file in (tmp_path / "kernels").iterdir():
        file.write_bytes(b"cud\xff")
    assert winner("H100", flash=1, cudnn=2) == "flash"
