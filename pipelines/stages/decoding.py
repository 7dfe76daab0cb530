"""Latents to sound and to the MP4. Each chunk of frames is encoded while the next one is decoded."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from components.errors import NumericError
from components.h3.layout import Floats
from components.media.mp4 import write_mp4
from components.media.sound import fit_sound
from components.tracking.distances import psnr
from components.weights.cache.digests import digests
from pipelines.engine import Engine
from pipelines.log import Log
from pipelines.planning.plan import Plan
from pipelines.request import Keyframe
from pipelines.run_folder import VIDEO
from pipelines.stages.latents import Latents, latent_statistics

PICTURE_ONLY = "picture_only.mp4"


def decode_audio(plan: Plan, engine: Engine, latents: Latents) -> tuple[Floats, int]:
    """The waveform, [2, samples], and its sample rate."""
    part = plan.parts["audio_decoder"].open()
    mean, std = latent_statistics(part, trailing_axes=1)
    return engine.backend.audio_decoder(part)(latents.audio * std + mean), int(part.config.get("sampling_rate", 32000))


def decode_video(
    plan: Plan, engine: Engine, log: Log, latents: Latents, sound: tuple[Floats, int], keyframes: tuple[Keyframe, ...]
) -> None:
    source, geometry = plan.parts["video_decoder"], plan.request.geometry
    part = source.open()
    identity = (digests(source.files, plan.settings.run.cache), part.config)
    with log.loading():
        decoder = engine.model("vae", identity, lambda held: engine.backend.video_decoder(part, held))
        decoder.preload()
    mean, std = latent_statistics(part, trailing_axes=3)
    ends: dict[str, NDArray[np.uint8]] = {}

    def chunks() -> Iterator[NDArray[np.uint8]]:
        for chunk in decoder.decode(latents.video * std + mean, log.tick):
            ends.setdefault("first", chunk[0].copy())
            ends["last"] = chunk[-1].copy()
            yield chunk
        decoder.release()

    try:
        fitted = fit_sound(sound[0], geometry.frames, sound[1])
    except NumericError as error:
        write_mp4(log.folder / PICTURE_ONLY, chunks(), geometry.width, geometry.height, None)
        raise NumericError(f"{error} The picture is kept in {log.folder / PICTURE_ONLY}.") from error
    for warning in fitted.warnings:
        log.warn(warning)
    write_mp4(log.folder / VIDEO, chunks(), geometry.width, geometry.height, fitted)
    log.fields |= {
        "video_path": str(log.folder / VIDEO),
        "audio_gain": fitted.gain,
        "keyframe_psnr": {keyframe.anchor: psnr(keyframe.pixels, ends[keyframe.anchor]) for keyframe in keyframes},
    }
