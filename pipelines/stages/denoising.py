"""Denoising: the request's noise, and the loop as a user watches it."""

import time
from dataclasses import replace
from functools import partial

import numpy as np

from components import saved_steps
from components.backend import Backend, Conditioning, forward
from components.errors import NumericError
from components.h3.attention import AttentionPolicy, Trained
from components.h3.config import AUDIO_CHANNELS, PATCH_WIDTH
from components.h3.layout import Floats, Layout, patchify
from components.h3.sampling import Streams, sample
from components.h3.schedule import KEYFRAME_TIMESTEP, Schedule
from components.h3.step_cache import ResidualReuse, StepCache
from components.h3.tiles import box_order
from components.latents import Latents, Noise
from components.media.pictures import save_png
from components.preview import strip
from components.request import Request
from components.weights.cache.prompts import EncodedPrompt
from components.weights.cache.store import Cache
from pipelines.engine import Engine
from pipelines.graph import Declared
from pipelines.log import Log
from pipelines.record import Reported
from pipelines.run_folder import PREVIEW
from pipelines.stages.loading import LoadedTransformer


@Declared(once=True)
def warm_up(request: Request, attention: AttentionPolicy, model: LoadedTransformer, prompt: EncodedPrompt) -> None:
    model.transformer.warm_up(_layout(request, attention, prompt), attention)


@Declared(
    files=("transformer",),
    memory=lambda plan: plan.transformer.size.denoising(plan.estimated_rows, bool(plan.settings.step_cache)),
)
def denoise(
    request: Request,
    schedule: Schedule,
    attention: AttentionPolicy,
    model: LoadedTransformer,
    prompt: EncodedPrompt,
    keyframes: list[Floats],
    step_cache: StepCache | None,
    cache: Cache,
    engine: Engine,
    log: Log,
    preview: Floats | None = None,
) -> Reported[Latents]:
    backend, geometry, layout = engine.backend, request.geometry, _layout(request, attention, prompt)
    noise, clean = Noise(request.seed), np.float32(KEYFRAME_TIMESTEP)
    given = [patchify(clean * latents + (1 - clean) * noise.draw(*latents.shape)) for latents in keyframes]

    def with_audio_noise(video: Floats) -> Streams:
        return Streams(backend.to_device(video), backend.to_device(noise.draw(geometry.audio_rows, AUDIO_CHANNELS)))

    def fresh_noise() -> Streams:
        return with_audio_noise(noise.draw(geometry.video_rows, PATCH_WIDTH)[layout.video_order])

    done, rows = 0, with_audio_noise(layout.pack_video(noise.draw(*geometry.video_shape)))
    conditioning = Conditioning(layout, attention, prompt.text, given, model.modulation)
    arithmetic = replace(engine.hardware, memory_gib=None, host_memory_gib=None)
    saved = saved_steps.SavedSteps(
        cache, conditioning, (model.key, request.seed, schedule, step_cache, arithmetic), log
    )
    if state := saved.load():
        done, rows = state[0], Streams(*map(backend.to_device, state[1:]))
        log.note(f"Going on from step {done} of {schedule.steps}, where an earlier run stopped.")
        log.add({"saved_steps": done})

    streams = slice(layout.audio_start, layout.video_start), slice(layout.video_start, layout.rows)
    reuse = ResidualReuse(step_cache, schedule.steps, streams, backend.magnitude) if step_cache else None
    predictor = model.transformer.predictor(conditioning)
    predict = partial(forward, predictor, after_block=log.stop_if_cancelled, reuse=reuse)
    log.tick(done, schedule.steps)
    times = [time.perf_counter()]
    for step in sample(predict, rows, schedule, fresh_noise, done):
        done, rows = step.index + 1, step.rows
        _require_finite(rows, backend, f"step {done} of {schedule.steps}")
        times.append(time.perf_counter())
        is_slow = times[-1] - times[-2] >= saved_steps.SLOW_STEP_SECONDS and done < schedule.steps
        if is_slow and not (reuse and reuse.needs_history(done)) and saved.save(done, *map(backend.to_numpy, rows)):
            log.add({"saved_steps": done})
        if preview is not None:
            save_png(log.folder / PREVIEW, strip(layout.unpack_video(backend.to_numpy(step.clean.video)), preview))
            log.progress.preview(done, schedule.steps, str(log.folder / PREVIEW))
        log.tick(done, schedule.steps)
    saved.discard()
    model.transformer.release()
    return Reported(
        Latents(layout.unpack_video(backend.to_numpy(rows.video)), layout.unpack_audio(backend.to_numpy(rows.audio))),
        {
            "rows": layout.rows,
            "step_seconds": np.diff(times).tolist(),
            "skipped_steps": reuse.skipped if reuse else [],
            "saved_steps": 0,
            "kernels": predictor.kernels(),
            "exact_share": predictor.exact_share(),
        },
    )


def _require_finite(rows: Streams, backend: Backend, when: str) -> None:
    for stream, values in rows._asdict().items():
        if not backend.all_finite(values):
            raise NumericError(
                f"The {stream} latents hold NaN or Inf after {when}. "
                "Try a lower adapter.strength, quantization=none or hardware.kernels=plain."
            )


def _layout(request: Request, attention: AttentionPolicy, prompt: EncodedPrompt) -> Layout:
    geometry = request.geometry
    order = box_order(geometry) if isinstance(attention, Trained) else np.arange(geometry.video_rows)
    return Layout(geometry, prompt.is_vision, request.given, order)
