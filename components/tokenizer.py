"""The prompt's tokens and the pictures' patches, from `transformers`, for both back ends."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import Qwen2Tokenizer

from components.errors import RequestError
from components.files import read_json
from components.h3.prompt import MAX_PROMPT_TOKENS, PromptTokens, VisionTokens, assemble_prompt


def tokenize_text(folder: Path, text: str) -> list[int]:
    """Verbatim: no chat template, and no special tokens added."""
    ids: list[int] = _tokenizer(folder)(text, add_special_tokens=False, verbose=False)["input_ids"]
    if len(ids) > MAX_PROMPT_TOKENS:
        raise RequestError(f"The prompt has {len(ids):,} tokens, past the limit of {MAX_PROMPT_TOKENS:,}. Shorten it.")
    return ids


def tokenize_prompt(
    folder: Path, prompt: str, pictures: Sequence[NDArray[np.uint8]], processor_config: Path | None
) -> PromptTokens:
    patches, grids = np.zeros((0, 0), dtype=np.float32), np.zeros((0, 3), dtype=np.int64)
    if processor_config is not None:
        from transformers import Qwen2VLImageProcessorPil

        processor = Qwen2VLImageProcessorPil.from_dict(read_json(processor_config))
        seen = processor(images=list(pictures), input_data_format="channels_last", return_tensors="np")
        patches, grids = seen["pixel_values"].astype(np.float32), seen["image_grid_thw"].astype(np.int64)
    labels = [tokenize_text(folder, f"<Picture {number}>: ") for number in range(1, len(pictures) + 1)]
    vision = _tokenizer(folder).convert_tokens_to_ids(["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"])
    return assemble_prompt(tokenize_text(folder, prompt), labels, VisionTokens(*vision), patches, grids)


def _tokenizer(folder: Path) -> Any:
    return _load(folder, tuple(file.stat().st_ctime_ns for file in sorted(folder.iterdir())))


@lru_cache(maxsize=1)
def _load(folder: Path, change_times: tuple[int, ...]) -> Any:
    try:
        return Qwen2Tokenizer.from_pretrained(folder, local_files_only=True)
    except Exception as error:  # the Rust tokenizer raises a bare Exception
        reason = " ".join(str(error).split())
        raise RequestError(
            f"The tokenizer in {folder} is unreadable ({reason}). Its files must be plain UTF-8."
        ) from error
