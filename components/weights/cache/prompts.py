"""An encoded prompt in the cache."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from components.backend import Reporter
from components.weights.cache.store import CacheUnwritable, Entry

if TYPE_CHECKING:
    from torch import Tensor

_FILE = "prompt.safetensors"


@dataclass(frozen=True)
class EncodedPrompt:
    text: "Tensor"
    is_vision: NDArray[np.bool_]


def cached_prompt(entry: Entry, encode: Callable[[], EncodedPrompt], log: Reporter) -> tuple[EncodedPrompt, bool]:
    """With whether it was in the cache."""
    import torch

    from components.weights.formats.tensor_files import load_tensors, save_tensors

    if entry.manifest() is not None:
        saved = load_tensors(entry.folder / _FILE)
        return EncodedPrompt(saved["text"], saved["is_vision"].numpy()), True
    prompt = encode()

    def build(folder: Path) -> dict[str, object]:
        save_tensors(folder / _FILE, {"text": prompt.text, "is_vision": torch.from_numpy(prompt.is_vision)})
        return {"description": f"{len(prompt.text)} rows, {int(prompt.is_vision.sum())} of them from pictures"}

    try:
        entry.publish(prompt.text.nbytes, build)
    except CacheUnwritable as error:
        log.warn(f"The prompt's encoding is not cached. {error}")
    return prompt, False
