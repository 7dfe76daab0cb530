"""Denoising: the request's noise, and the loop as a user watches it."""

import time
from functools import partial

import numpy as np

from components.backend import Conditioning, forward
from components.errors import NumericError
from components.h3.attention import AttentionPolicy, Trained
from components.h3.config import AUDIO_CHANNELS, PATCH_WIDTH
from components.h3.layout import Floats, Layout, patchify
from components.h3.sampling import Streams, sample
from components.h3.schedule import KEYFRAME_TIMESTEP, Schedule
from components.h3.tiles import box_order
from components.latents import Latents, Noise
from components.request import Request
from components.weights.cache.prompts import EncodedPrompt
from pipelines.engine import Engine
from pipelines.graph import Declared
from pipelines.log import Log
from pipelines.record import Reported
from pipelines.stages.loading import LoadedTransformer


@Declared(once=True)
def warm_up(request: Request, attention: AttentionPolicy, model: LoadedTransformer, prompt: EncodedPrompt) -> None:
    model.transformer.warm_up(_layout(request, attention, prompt), attention)


@Declared(files=("transformer",), memory=lambda plan: plan.transformer.size.denoising(plan.estimated_rows))
def denoise(
    request: Request,
    schedule: Schedule,
    attention: AttentionPolicy,
    model: LoadedTransformer,
    prompt: EncodedPrompt,
    keyframes: list[Floats],
    engine: Engine,
    log: Log,
) -> Reported[Latents]:
    backend, geometry, layout = engine.backend, request.geometry, _layout(request, attention, prompt)
    noise, clean = Noise(request.seed), np.float32(KEYFRAME_TIMESTEP)
    given = [patchify(clean * latents + (1 - clean) * noise.draw(*latents.shape)) for latents in keyframes]

    def with_audio_noise(video: Floats) -> Streams:
        return Streams(backend.to_device(video), backend.to_device(noise.draw(geometry.audio_rows, AUDIO_CHANNELS)))

    rows = with_audio_noise(layout.pack_video(noise.draw(*geometry.video_shape)))
    predictor = model.transformer.predictor(Conditioning(layout, attention, prompt.text, given, model.modulation))
    steps = sample(
        partial(forward, predictor, after_block=log.stop_if_cancelled),
        rows,
        schedule,
        lambda: with_audio_noise(noise.draw(geometry.video_rows, PATCH_WIDTH)[layout.video_order]),
    )
    log.tick(0, schedule.steps)
    times = [time.perf_counter()]
    for step in steps:
        rows = step.rows
        for stream, values in rows._asdict().items():
            if not backend.all_finite(values):
                raise NumericError(
                    f"The {stream} latents hold NaN or Inf after step {step.index + 1} of {schedule.steps}. "
                    "Try a lower adapter.strength, quantization=none or hardware.kernels=plain."
                )
        times.append(time.perf_counter())
        log.tick(step.index + 1, schedule.steps)
    model.transformer.release()
    return Reported(
        Latents(layout.unpack_video(backend.to_numpy(rows.video)), layout.unpack_audio(backend.to_numpy(rows.audio))),
        {
            "rows": layout.rows,
            "step_seconds": np.diff(times).tolist(),
            "kernels": predictor.kernels(),
            "exact_share": predictor.exact_share(),
        },
    )


def _layout(request: Request, attention: AttentionPolicy, prompt: EncodedPrompt) -> Layout:
    geometry = request.geometry
    order = box_order(geometry) if isinstance(attention, Trained) else np.arange(geometry.video_rows)
    return Layout(geometry, prompt.is_vision, request.given, order)
