import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from components.media.mp4 import write_mp4
from components.media.sound import fit_sound


@pytest.fixture(scope="session")
def clip_bytes(tmp_path_factory: pytest.TempPathFactory) -> bytes:
    path = tmp_path_factory.mktemp("clip") / "video.mp4"
    frames = np.broadcast_to(np.arange(0, 240, 5, dtype=np.uint8)[:, None, None, None], (48, 64, 96, 3))
    tone = np.sin(np.arange(128_000, dtype=np.float32) / 20).reshape(2, -1)
    write_mp4(path, [frames], 96, 64, fit_sound(tone, 48, 32_000))
    return path.read_bytes()


@pytest.fixture
def add_job(tmp_path: Path, clip_bytes: bytes) -> Callable[..., dict[str, Any]]:
    """Write a job's folder under `tmp_path`, and return its record."""

    def add(name: int | str, status: str = "ok", **fields: Any) -> dict[str, Any]:
        record = {"schema": 1, "status": status, "warnings": [], "error": None} | fields
        folder = tmp_path / str(name)
        folder.mkdir()
        (folder / "result.json").write_text(json.dumps(record))
        if status == "ok":
            (folder / "video.mp4").write_bytes(clip_bytes)
        return record

    return add
