"""A tiny tokenizer and a random, frozen Qwen3-VL, and the prompt rows they produce."""

import copy
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tools.train_mini.files import write_json, write_tensors
from tools.train_mini.prompts import vocabulary

SPECIAL_TOKENS = [
    "<|endoftext|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
    "<d>",
    "</d>",
]
CONDITIONING_LAYER = 50
VIDEO_TAG, TEXT_TAG = 0, 1
PREPROCESSOR = {
    # Lower than released, so that a keyframe of the default canvas is not scaled up.
    "size": {"longest_edge": 16777216, "shortest_edge": 4096},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
    "processor_class": "Qwen3VLProcessor",
    "image_processor_type": "Qwen2VLImageProcessorFast",
}


def merges_for(words: list[str]) -> list[tuple[str, str]]:
    """Byte-pair merges that make each word one token. Later merges rank lower, so they spare the earlier words."""
    merges: list[tuple[str, str]] = []
    for word in words:
        pieces = list(word)
        while len(pieces) > 1:
            pairs = list(pairwise(pieces))
            pair = next((merge for merge in merges if merge in pairs), pairs[0])
            if pair not in merges:
                merges.append(pair)
            at = pairs.index(pair)
            pieces[at : at + 2] = ["".join(pair)]
    return merges


def write_tokenizer(folder: Path) -> dict[str, int]:
    """Returns the ids of the special tokens."""
    alphabet = bytes_to_unicode()  # type: ignore[no-untyped-call]
    words = vocabulary()
    merges = merges_for([alphabet[ord(" ")] + word for word in words] + words)
    tokens = list(dict.fromkeys([*alphabet.values(), *map("".join, merges)]))
    special = {token: len(tokens) + index for index, token in enumerate(SPECIAL_TOKENS)}
    flags = {"lstrip": False, "normalized": False, "rstrip": False, "single_word": False, "special": True}
    write_json(folder / "vocab.json", {token: index for index, token in enumerate(tokens)})
    (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in merges), encoding="utf-8")
    write_json(
        folder / "tokenizer_config.json",
        {
            "add_bos_token": False,
            "add_prefix_space": False,
            "added_tokens_decoder": {str(index): {"content": token, **flags} for token, index in special.items()},
            "additional_special_tokens": SPECIAL_TOKENS[1:],
            "bos_token": None,
            "clean_up_tokenization_spaces": False,
            "eos_token": "<|im_end|>",
            "errors": "replace",
            "model_max_length": 262144,
            "pad_token": "<|endoftext|>",
            "split_special_tokens": False,
            "tokenizer_class": "Qwen2Tokenizer",
            "unk_token": None,
        },
    )
    return special


def encoder_config(special: dict[str, int]) -> dict[str, Any]:
    return {
        "architectures": ["Qwen3VLForConditionalGeneration"],
        "image_token_id": special["<|image_pad|>"],
        "model_type": "qwen3_vl",
        "text_config": {
            "attention_bias": False,
            "attention_dropout": 0.0,
            "bos_token_id": special["<|endoftext|>"],
            "dtype": "bfloat16",
            "eos_token_id": special["<|im_end|>"],
            "head_dim": 16,
            "hidden_act": "silu",
            "hidden_size": 64,
            "initializer_range": 0.04,
            "intermediate_size": 8,
            "max_position_embeddings": 262144,
            "model_type": "qwen3_vl_text",
            "num_attention_heads": 2,
            "num_hidden_layers": CONDITIONING_LAYER + 2,
            "num_key_value_heads": 1,
            "rms_norm_eps": 1e-06,
            "rope_scaling": {"mrope_interleaved": True, "mrope_section": [4, 2, 2], "rope_type": "default"},
            "rope_theta": 5000000,
            "use_cache": True,
            "vocab_size": max(special.values()) + 1,
        },
        "tie_word_embeddings": False,
        "video_token_id": special["<|video_pad|>"],
        "vision_config": {
            "deepstack_visual_indexes": [0],
            "depth": 2,
            "hidden_act": "gelu_pytorch_tanh",
            "hidden_size": 16,
            "in_channels": 3,
            "initializer_range": 0.04,
            "intermediate_size": 32,
            "model_type": "qwen3_vl",
            "num_heads": 2,
            "num_position_embeddings": 64,
            "out_hidden_size": 64,
            "patch_size": 16,
            "spatial_merge_size": 2,
            "temporal_patch_size": 2,
        },
        "vision_end_token_id": special["<|vision_end|>"],
        "vision_start_token_id": special["<|vision_start|>"],
    }


def write_conditioner(root: Path) -> None:
    torch.manual_seed(0)
    library: Any = transformers
    config = encoder_config(write_tokenizer(root / "tokenizer"))
    model = library.Qwen3VLForConditionalGeneration(library.Qwen3VLConfig(**copy.deepcopy(config)))
    tensors = model.state_dict()
    # Large embeddings keep each word recognisable after fifty random layers.
    tensors["model.language_model.embed_tokens.weight"].normal_()
    write_json(root / "processor/preprocessor_config.json", PREPROCESSOR)
    write_json(root / "text_encoder/config.json", config)
    write_tensors(root / "text_encoder/model.safetensors", {name: t.bfloat16() for name, t in tensors.items()})


class Conditioner:
    def __init__(self, root: Path) -> None:
        library: Any = transformers
        self.tokenizer = library.AutoTokenizer.from_pretrained(root / "tokenizer")
        self.processor = library.Qwen2VLImageProcessorPil.from_pretrained(root / "processor")
        self.model = library.Qwen3VLForConditionalGeneration.from_pretrained(root / "text_encoder", dtype=torch.float32)

    def tokens(self, prompt: str, pictures: list[Tensor]) -> tuple[list[int], list[int]]:
        """Token ids and their modality tags."""
        spans = []
        for number, picture in enumerate(pictures, 1):
            pads = "<|image_pad|>" * (picture.shape[0] * picture.shape[1] // 32**2)
            spans += [(f"<Picture {number}>: ", TEXT_TAG), (f"<|vision_start|>{pads}<|vision_end|>", VIDEO_TAG)]
        ids: list[int] = []
        tags: list[int] = []
        for text, tag in [*spans, (prompt, TEXT_TAG)]:
            span = self.tokenizer(text, add_special_tokens=False)["input_ids"]
            ids += span
            tags += [tag] * len(span)
        return ids, tags

    @torch.no_grad()
    def rows(self, ids: list[list[int]], pictures: list[Tensor]) -> list[Tensor]:
        """The prompt rows of several requests, given all their pictures in order."""
        batch = self.tokenizer.pad({"input_ids": ids}, padding_side="right", return_tensors="pt")
        vision = {}
        if pictures:
            vision = self.processor(images=[Image.fromarray(p.numpy()) for p in pictures], return_tensors="pt")
        types = (batch["input_ids"] == self.model.config.image_token_id).long()
        output = self.model.model(
            **batch, **vision, mm_token_type_ids=types, use_cache=False, output_hidden_states=True
        )
        return [row[: len(own)] for row, own in zip(output.hidden_states[CONDITIONING_LAYER], ids, strict=True)]
