"""This module makes the prompt's tokens and the pictures' patches for both back ends, with `transformers`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from transformers import Qwen2Tokenizer

from components.h3.layout import Floats, Indices
from components.h3.prompt import MAX_PROMPT_TOKENS, PromptTokens, Shown, VisionTokens, assemble_prompt
from components.system.errors import RequestError
from components.system.files import read_json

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
        """Returns the text's tokens, with no chat template and no special tokens added."""
        ids: list[int] = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        if len(ids) > MAX_PROMPT_TOKENS:
            raise RequestError(
                f"The prompt has {len(ids):,} tokens, past the limit of {MAX_PROMPT_TOKENS:,}. Shorten it."
            )
        return ids

    def prompt(self, prompt: str, pictures: Patches | None = None, shown: Sequence[Shown] = ()) -> PromptTokens:
        """Returns the tokens of the pictures that are shown, each with its label, and then those of the prompt.

        A pair of frames is one picture here. Its own pad token would change nothing: the tower replaces them all.
        """
        patches, grids = pictures or (np.zeros((0, 0), dtype=np.float32), np.zeros((0, 3), dtype=np.int64))
        labels: list[list[int]] = [[]]
        for item in shown:
            labels[-1] += [token for label in item.labels for token in self.text(label)]
            labels += [[]] if item.frames else []
        vision = self._tokenizer.convert_tokens_to_ids(["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"])
        return assemble_prompt(labels[-1] + self.text(prompt), labels[:-1], VisionTokens(*vision), patches, grids)


class Patcher:
    def __init__(self, config: Path) -> None:
        from transformers import Qwen2VLImageProcessorPil

        self._processor = Qwen2VLImageProcessorPil.from_dict(read_json(config))

    def __call__(self, pictures: Sequence[NDArray[np.uint8]]) -> Patches:
        seen = self._processor(images=list(pictures), input_data_format="channels_last", return_tensors="np")
        return seen["pixel_values"].astype(np.float32), seen["image_grid_thw"].astype(np.int64)

    def all_of(self, shown: Sequence[Shown]) -> Patches | None:
        each = [self._pair(item.frames, item.size) if item.size else self(item.frames) for item in shown if item.frames]
        if not each:
            return None
        patches, grids = zip(*each, strict=True)
        return np.concatenate(patches), np.concatenate(grids)

    def _pair(self, frames: Sequence[NDArray[np.uint8]], size: tuple[int, int]) -> Patches:
        """Returns the patches of two frames of a video.

        A patch has two slots in time. A picture fills both, and a video's frames take one each.
        """
        import torch

        pixels = torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)
        if pixels.shape[2:] != size[::-1]:
            pixels = torch.nn.functional.interpolate(pixels, size[::-1], mode="bicubic", antialias=True)
        seen = self._processor(
            images=list(pixels.numpy()), do_resize=False, input_data_format="channels_first", return_tensors="np"
        )
        first, second = seen["pixel_values"].astype(np.float32).reshape(2, -1, 3, 2, self._processor.patch_size**2)
        first[:, :, 1] = second[:, :, 1]
        return first.reshape(len(first), -1), seen["image_grid_thw"][:1].astype(np.int64)
