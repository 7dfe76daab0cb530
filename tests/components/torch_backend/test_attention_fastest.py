from pathlib import Path

import pytest

from components.errors import ResourceError
from components.torch_backend.attention.fastest import FlashPackage, installed_flash_attention


def install_broken(folder: Path, distribution: str, module: str) -> FlashPackage:
    (info := folder / f"{distribution.replace('-', '_')}-1.0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0\n")
    (folder / f"{module}.py").write_text("raise OSError('undefined symbol: _ZN3c10')")
    return FlashPackage("some flash attention", distribution, module, generations=(9,))


def test_a_broken_install_is_reported_where_it_would_be_used(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    broken = install_broken(tmp_path, "broken-flash-3", "broken_flash")
    absent = broken._replace(distribution="absent-flash")
    monkeypatch.syspath_prepend(tmp_path)

    assert installed_flash_attention([absent], generation=9) is None
    assert installed_flash_attention([broken], generation=10) is None
    with pytest.raises(ResourceError, match=r"broken-flash-3 .*undefined symbol.*hardware\.kernels=plain"):
        installed_flash_attention([absent, broken], generation=9)
