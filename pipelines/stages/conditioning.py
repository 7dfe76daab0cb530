"""The prompt and the keyframes, encoded. A keyframe enters twice: as vision tokens in the prompt, and as latents."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from components.errors import NumericError, RequestError
from components.h3.decoding import PIXEL_MEAN, PIXEL_STD
from components.h3.layout import Floats
from components.media.pictures import save_png
from components.weights.cache.digests import digests, file_digest
from components.weights.cache.store import CacheUnwritable, Entry, cache_key
from pipelines.engine import Engine
from pipelines.log import Log
from pipelines.planning.plan import Plan
from pipelines.request import Keyframe
from pipelines.stages.files import Files
from pipelines.stages.latents import latent_statistics

if TYPE_CHECKING:
    from torch import Tensor

POSTERIOR_SEED = 42
_PROMPT_FILE = "prompt.safetensors"


@dataclass(frozen=True)
class EncodedPrompt:
    text: Tensor
    is_vision: NDArray[np.bool_]


def save_keyframes(plan: Plan, log: Log) -> tuple[Keyframe, ...]:
    for keyframe in plan.request.keyframes:
        save_png(log.folder / f"{keyframe.anchor}_frame.png", keyframe.pixels)
    return plan.request.keyframes


def encode_prompt(plan: Plan, engine: Engine, log: Log, files: Files, keyframes: tuple[Keyframe, ...]) -> EncodedPrompt:
    import torch

    from components.weights.formats.tensor_files import load_tensors, save_tensors

    entry = _prompt_entry(plan, files, keyframes) if plan.settings.run.prompt_cache else None
    hit = entry is not None and entry.manifest() is not None
    log.fields["prompt_cache"] = {"key": entry and entry.folder.name, "hit": hit}
    if entry and hit:
        saved = load_tensors(entry.folder / _PROMPT_FILE)
        return EncodedPrompt(saved["text"], saved["is_vision"].numpy())
    prompt = _run_encoder(plan, engine, log, files, keyframes)

    def build(folder: Path) -> dict[str, Any]:
        save_tensors(folder / _PROMPT_FILE, {"text": prompt.text, "is_vision": torch.from_numpy(prompt.is_vision)})
        return {"description": f"{len(prompt.text)} rows, {len(keyframes)} pictures"}

    try:
        if entry:
            entry.publish(prompt.text.nbytes, build)
    except CacheUnwritable as error:
        log.warn(f"The prompt's encoding is not cached. {error}")
    return prompt


def encode_keyframes(plan: Plan, engine: Engine, keyframes: tuple[Keyframe, ...]) -> list[Floats]:
    """[24, 1, h, w] for each, sampled from the posterior and rounded through float16, as in training."""
    if not keyframes:
        return []
    import torch

    part = plan.parts["picture_encoder"].open()
    pixels = (np.stack([keyframe.pixels for keyframe in keyframes]) / 255 - PIXEL_MEAN) / PIXEL_STD
    moments = engine.backend.picture_encoder(part)(np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), dtype=np.float32))
    means, log_variances = np.split(moments[:, :, None], 2, axis=1)
    noise = torch.randn(means.shape[1:], generator=torch.Generator().manual_seed(POSTERIOR_SEED)).numpy()
    sampled = (means + np.exp(0.5 * log_variances.clip(-30, 20)) * noise).astype(np.float16).astype(np.float32)
    mean, std = latent_statistics(part, trailing_axes=3)
    return list((sampled - mean) / std)


def _run_encoder(plan: Plan, engine: Engine, log: Log, files: Files, keyframes: tuple[Keyframe, ...]) -> EncodedPrompt:
    from components.tokenizer import tokenize_prompt

    model, text = plan.model, plan.parts["text"].open()
    pictures = [keyframe.pixels for keyframe in keyframes]
    processor = model.processor_config() if pictures else None
    tokens = tokenize_prompt(model.tokenizer_files()[0].parent, plan.request.prompt, pictures, processor)
    vocabulary, width = text.tensors["model.language_model.embed_tokens.weight"].shape
    if tokens.ids.max() >= vocabulary or width != plan.transformer.config.text_dim:
        raise RequestError(f"The tokenizer and text encoder in {model.root} do not belong with this transformer.")
    with log.loading():
        encoder = engine.model("text_encoder", files.text_encoder, lambda held: engine.backend.text_encoder(text, held))
        encoder.preload()
    seen = engine.backend.vision_tower(plan.parts["vision"].open())(tokens) if pictures else None
    hidden = encoder.encode(tokens, seen, log.tick)
    encoder.release()
    if not hidden.isfinite().all():
        raise NumericError("The text encoder produced NaN or Inf. Check that its files are whole.")
    return EncodedPrompt(hidden, tokens.is_vision)


def _prompt_entry(plan: Plan, files: Files, keyframes: tuple[Keyframe, ...]) -> Entry:
    cache, hardware = plan.settings.run.cache, plan.settings.hardware
    small_files = [*plan.model.tokenizer_files(), *([plan.model.processor_config()] if keyframes else [])]
    key = cache_key(
        encoder=files.text_encoder + (digests(plan.parts["vision"].files, cache) if keyframes else []),
        config=plan.parts["text"].open().config,
        tokenizer=[file_digest(file, cache) for file in small_files],
        arithmetic=[hardware.backend, hardware.device, hardware.dtype],
        prompt=plan.request.prompt,
        pictures=[[frame.pixels.shape, hashlib.sha256(frame.pixels.tobytes()).hexdigest()] for frame in keyframes],
    )
    return cache.entry("prompts", key)
