"""The prompt and the keyframes, encoded. A keyframe enters twice: as vision tokens in the prompt, and as latents."""

import numpy as np

from components import footprint
from components.errors import NumericError, RequestError
from components.h3.layout import Floats
from components.latents import from_vae_scale, normalized_pixels, sample_posterior
from components.media.pictures import save_png
from components.request import Keyframe
from components.weights.cache.entry import cache_key
from components.weights.cache.keys import keyed_reading
from components.weights.cache.prompts import EncodedPrompt, cached_prompt
from components.weights.cache.store import Cache
from components.weights.inventory import PartFiles, PromptFiles
from pipelines.engine import Engine
from pipelines.graph import Declared
from pipelines.log import Log
from pipelines.record import Reported
from pipelines.stages.encoder import with_encoder

Keyframes = tuple[Keyframe, ...]


@Declared(writes=True)
def save_keyframes(keyframes: Keyframes, log: Log) -> Keyframes:
    for keyframe in keyframes:
        save_png(log.folder / f"{keyframe.anchor}_frame.png", keyframe.pixels)
    return keyframes


@Declared(
    files=("text",),
    files_for=lambda settings, request: ("vision",) if request.keyframes else (),
    memory=lambda plan: footprint.encoding_prompt(
        plan.settings.hardware, plan.weights_of("text"), plan.weights_of("vision"), plan.estimated_text_rows
    ),
)
def encode_prompt(
    prompt: str,
    keyframes: Keyframes,
    encoder: PromptFiles,
    width: int,
    use_cache: bool,
    cache: Cache,
    engine: Engine,
    log: Log,
) -> Reported[EncodedPrompt]:
    def encode() -> EncodedPrompt:
        return with_encoder(encoder, lambda: _encode(prompt, keyframes, encoder, width, engine, log), log)

    if not use_cache:
        return Reported(encode(), {"prompt_cache": {"key": None, "hit": False}})
    key = cache_key(
        encoder=encoder.text.content + (encoder.vision.content if keyframes else []),
        config=with_encoder(encoder, lambda: encoder.text.part.config, log),
        tokenizer=encoder.tokenizer_content + ([encoder.processor_content] if keyframes else []),
        arithmetic=[engine.hardware.backend, engine.hardware.device, engine.hardware.dtype],
        prompt=prompt,
        pictures=[[frame.pixels.shape, frame.digest] for frame in keyframes],
        **keyed_reading(encoder.text.source.reading, encoder.vision.source.reading if keyframes else None),
    )
    encoded, hit = cached_prompt(cache, key, encode, log)
    return Reported(encoded, {"prompt_cache": {"key": key, "hit": hit}})


@Declared(
    files_for=lambda settings, request: ("picture_encoder",) if request.keyframes else (),
    memory=lambda plan: footprint.encoding_pictures(plan.weights_of("picture_encoder"), plan.request.geometry),
)
def encode_keyframes(keyframes: Keyframes, vae: PartFiles, engine: Engine, log: Log) -> list[Floats]:
    """[24, 1, h, w] for each."""
    if not keyframes:
        return []
    with log.loading():
        encode = engine.small_model("picture encoder", vae.identity, lambda: engine.backend.picture_encoder(vae.part))
    moments = encode(normalized_pixels(np.stack([keyframe.pixels for keyframe in keyframes])))
    return [from_vae_scale(sample_posterior(own[:, None]), vae.part) for own in moments]


def _encode(
    prompt: str, keyframes: Keyframes, files: PromptFiles, width: int, engine: Engine, log: Log
) -> EncodedPrompt:
    from components.tokenizer import Patcher, Tokenizer

    backend, text, vision, patches = engine.backend, files.text, files.vision, None
    with log.loading():
        tokenizer = engine.keep("tokenizer", files.tokenizer_content, lambda: Tokenizer(files.tokenizer[0].parent))
    if keyframes:
        patcher = engine.keep("patcher", files.processor_content, lambda: Patcher(files.processor))
        patches = patcher([keyframe.pixels for keyframe in keyframes])
    tokens = tokenizer.prompt(prompt, patches)
    vocabulary, own_width = text.part.tensors["model.language_model.embed_tokens.weight"].shape
    if tokens.ids.max() >= vocabulary or own_width != width:
        raise RequestError(f"The tokenizer and text encoder in {files.model.root} do not belong with this transformer.")
    seen = None
    if keyframes:
        with log.loading():
            tower = engine.small_model("vision", vision.identity, lambda: backend.vision_tower(vision.part))
        seen = tower(tokens)
        del tower  # so that one which is not kept is gone before the first layer is read
    with log.loading():
        encoder = engine.model("text_encoder", text.identity, lambda held: backend.text_encoder(text.part, held))
        encoder.preload()
    hidden = encoder.encode(tokens, seen, log.tick)
    encoder.release()
    files.require_unchanged()
    if not hidden.isfinite().all():
        raise NumericError("The text encoder produced NaN or Inf. Check that its files are whole.")
    return EncodedPrompt(hidden, tokens.is_vision)
