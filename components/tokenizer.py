"""The prompt's tokens and the pictures' patches, from `transformers`, for both back ends."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from transformers import Qwen2Tokenizer

from components.errors import RequestError
from components.files import read_json
from components.h3.layout import Floats, Indices
from components.h3.prompt import MAX_PROMPT_TOKENS, PromptTokens, VisionTokens, assemble_prompt

Patches = tuple[Floats, Indices]  # all pictures' in turn, and each one's grid


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        try:
            self._tokenizer = Qwen2Tokenizer.from_pretrained(folder, local_files_only=True)
        except Exception as error:  # the Rust tokenizer raises a bare Exception
            reason = " ".join(str(error).split())
            raise RequestError(
                f"The tokenizer in {folder} is unreadable ({reason}). Its files must be plain UTF-8."
            ) from error

    def text(self, text: str) -> list[int]:
        """Verbatim: no chat template, and no special tokens added."""
        ids: list[int] = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        if len(ids) > MAX_PROMPT_TOKENS:
            raise RequestError(
                f"The prompt has {len(ids):,} tokens, past the limit of {MAX_PROMPT_TOKENS:,}. Shorten it."
            )
        return ids

    def prompt(self, prompt: str, pictures: Patches | None = None) -> PromptTokens:
        patches, grids = pictures or (np.zeros((0, 0), dtype=np.float32), np.zeros((0, 3), dtype=np.int64))
        labels = [self.text(f"<Picture {number}>: ") for number in range(1, len(grids) + 1)]
        vision = self._tokenizer.convert_tokens_to_ids(["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"])
        return assemble_prompt(self.text(prompt), labels, VisionTokens(*vision), patches, grids)


class Patcher:
    def __init__(self, config: Path) -> None:
        from transformers import Qwen2VLImageProcessorPil

        self._processor = Qwen2VLImageProcessorPil.from_dict(read_json(config))

    def __call__(self, pictures: Sequence[NDArray[np.uint8]]) -> Patches:
        seen = self._processor(images=list(pictures), input_data_format="channels_last", return_tensors="np")
        return seen["pixel_values"].astype(np.float32), seen["image_grid_thw"].astype(np.int64)
