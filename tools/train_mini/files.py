"""Writing the files of the released layout."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor


def write_json(path: Path, content: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """Write whole or not at all: a stage counts as done once its file exists."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    save_file({name: t.detach().contiguous() for name, t in tensors.items()}, partial, metadata or {"format": "pt"})
    partial.chmod(0o644)
    partial.replace(path)


def write_model(folder: Path, model: Any, tensors: dict[str, Tensor]) -> None:
    """A diffusers model's folder."""
    write_json(folder / "config.json", json.loads(model.to_json_string()))
    write_tensors(folder / "diffusion_pytorch_model.safetensors", tensors)
