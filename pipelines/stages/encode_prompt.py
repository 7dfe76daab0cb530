"""This stage turns each window's prompt, with the pictures that the text encoder is shown, into text rows."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from numpy.typing import NDArray

from components.backends.protocol import WeightFormat, Weights
from components.cache.entry import cache_key
from components.cache.memo import Memo
from components.cache.migrations import keyed_reading
from components.cache.store import Cache, list_entries
from components.h3.prompt import Shown
from components.request.film import Film
from components.request.prompt import split_prompt
from components.request.resolve import Request
from components.system.errors import DamagedError, NumericError, RequestError
from components.weights.formats.parts import PartName
from components.weights.inventory import PromptFiles
from components.weights.stored_encoder import EncoderFormat
from pipelines.engine import Engine
from pipelines.graph import Stage
from pipelines.planning import footprint
from pipelines.planning.plan import Plan
from pipelines.runs.log import Log
from pipelines.stages.download import download
from pipelines.stages.rewrite import rows_added_by_rewrite

if TYPE_CHECKING:
    from torch import Tensor

Result = TypeVar("Result")


@dataclass(frozen=True)
class EncodedPrompt:
    text: "Tensor"  # [rows, width]
    is_vision: NDArray[np.bool_]  # for each row, whether it comes from a picture


@dataclass(frozen=True)
class EncodePrompt(Stage):
    use_cache: bool = True

    def parts(self, request: Request) -> list[PartName]:
        return ["text", "vision"] if request.keyframes or request.film.references else ["text"]

    def memory(self, plan: Plan) -> footprint.Footprint:
        return footprint.encoding_prompt(
            plan.settings.hardware,
            plan.weights_of("text"),
            plan.stored_bits_of("text"),
            plan.weights_of("vision"),
            plan.estimated_text_rows + rows_added_by_rewrite(plan),
        )

    def __call__(
        self, prompt: str, film: Film, encoder: PromptFiles, width: int, cache: Cache, engine: Engine, log: Log
    ) -> list[EncodedPrompt]:
        """Returns one encoding for each window. `width` is that of the text rows which the transformer takes."""
        encodings: dict[str, Weights] = {}
        keys, all_cached = [], True
        for window, text in zip(film.windows, split_prompt(prompt, len(film.windows)), strict=True):
            shown = film.shown(window)
            key = _key(text, shown, encoder, engine, log) if self.use_cache else repr((text, _describe_pictures(shown)))
            keys.append(key)
            if key in encodings:
                continue
            encode = partial(_with_encoder, encoder, partial(_encode, text, shown, encoder, width, engine, log), log)
            if self.use_cache:
                list_entries(log.folder, cache.entry("prompts", key))
                encodings[key], was_cached = Memo(cache, "prompts", key, log).memoize(encode, _describe)
            else:
                encodings[key], was_cached = encode(), False
            all_cached = all_cached and was_cached
        log.add({"prompt_cache": {"key": keys[0] if self.use_cache else None, "hit": all_cached}})
        return [EncodedPrompt(encodings[key]["text"], encodings[key]["is_vision"].numpy()) for key in keys]


def convert_encoder(files: PromptFiles, log: Log) -> None:
    """Makes the quantized copy that `quantization.text_encoder` asks for, unless it is there."""
    stored = files.stored
    if stored is None or stored.is_converted():
        return
    if stored.entry.folder.exists():
        log.warn(f"The cache entry {stored.entry.folder} is damaged, and is made again.")
    with log.loading():
        download(stored.files(), log)
        stored.convert(_weight_format(stored.format), files.require_unchanged, log)
    files.text.reopen()
    files.vision.reopen()


def _with_encoder(files: PromptFiles, use: Callable[[], Result], log: Log) -> Result:
    """Calls `use` once any quantized copy is there, and again with a new copy if that one proves damaged."""
    convert_encoder(files, log)
    try:
        return use()
    except DamagedError:
        if files.stored is None:
            raise
        files.stored.entry.mark_damaged()
    convert_encoder(files, log)
    return use()


def _weight_format(name: EncoderFormat) -> WeightFormat:
    if name == "fp8":
        from components.backends.torch.fp8 import Fp8

        return Fp8()
    from components.backends.mlx.affine import Affine

    return Affine(int(name.removeprefix("int")))


def _key(prompt: str, shown: list[Shown], files: PromptFiles, engine: Engine, log: Log) -> str:
    labels = [[item.labels, len(item.frames), item.size] for item in shown]
    has_only_pictures = all(len(item.frames) == 1 for item in shown)  # whose labels simply count from 1
    return cache_key(
        encoder=files.text.content + (files.vision.content if shown else []),
        config=_with_encoder(files, lambda: files.text.part.config, log),
        tokenizer=files.tokenizer_content + ([files.processor_content] if shown else []),
        arithmetic=[engine.hardware.backend, engine.hardware.device, engine.hardware.dtype],
        prompt=prompt,
        pictures=_describe_pictures(shown),
        **({} if has_only_pictures else {"labels": labels}),
        **keyed_reading(files.text.source.reading, files.vision.source.reading if shown else None),
    )


def _describe_pictures(shown: list[Shown]) -> list[object]:
    return [[frame.shape, hashlib.sha256(frame.tobytes()).hexdigest()] for item in shown for frame in item.frames]


def _describe(encoding: Weights) -> str:
    return f"{len(encoding['text'])} rows, {int(encoding['is_vision'].sum())} of them from pictures"


def _encode(prompt: str, shown: list[Shown], files: PromptFiles, width: int, engine: Engine, log: Log) -> Weights:
    import torch

    from components.request.tokenizer import Patcher, Tokenizer

    backend, text, vision, patches = engine.backend, files.text, files.vision, None
    with log.loading():
        tokenizer = engine.helper("tokenizer", files.tokenizer_content, lambda: Tokenizer(files.tokenizer[0].parent))
    if shown:
        patches = engine.helper("patcher", files.processor_content, lambda: Patcher(files.processor)).all_of(shown)
    tokens = tokenizer.prompt(prompt, patches, shown)
    vocabulary, encoder_width = text.part.tensors["model.language_model.embed_tokens.weight"].shape
    if tokens.ids.max() >= vocabulary or encoder_width != width:
        raise RequestError(f"The tokenizer and text encoder in {files.model.root} do not belong with this transformer.")

    seen = None
    if shown:
        with log.loading():
            tower = engine.small_model("vision tower", vision.identity, lambda: backend.vision_tower(vision.part))
        seen = tower(tokens)
        del tower  # so that one which is not kept is gone before the first layer is read
    with log.loading():
        encoder = engine.large_model("text_encoder", text.identity, partial(backend.text_encoder, text.part))
        encoder.preload()
    hidden = encoder.encode(tokens, seen, log.tick)
    encoder.release()
    files.require_unchanged()
    if not hidden.isfinite().all():
        raise NumericError("The text encoder produced NaN or Inf. Check that its files are whole.")
    return {"text": hidden, "is_vision": torch.from_numpy(tokens.is_vision)}
