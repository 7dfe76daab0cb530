"""The denoising loop, which serves both back ends."""

import time
from collections.abc import Callable

import numpy as np

from components.backend import Array, Backend, Conditioning, Predictor, forward
from components.errors import NumericError
from components.h3.attention import Trained
from components.h3.config import AUDIO_CHANNELS, PATCH_WIDTH
from components.h3.layout import Floats, Layout, patchify
from components.h3.schedule import KEYFRAME_TIMESTEP, Schedule
from components.h3.tiles import box_order
from pipelines.engine import Engine
from pipelines.log import Log
from pipelines.planning.plan import Plan
from pipelines.stages.conditioning import EncodedPrompt
from pipelines.stages.latents import Latents
from pipelines.stages.loading import LoadedTransformer

STREAMS = ("video", "audio")


class Noise:
    """Draws as diffusers does, on the CPU, so that a seed means the same on every back end. The order matters."""

    def __init__(self, seed: int) -> None:
        import torch

        self.generator = torch.Generator().manual_seed(seed)

    def draw(self, *shape: int) -> Floats:
        import torch

        return torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu").numpy()


def warm_up(plan: Plan, model: LoadedTransformer, prompt: EncodedPrompt) -> None:
    model.transformer.warm_up(_layout(plan, prompt), plan.transformer.attention)


def denoise(
    plan: Plan, engine: Engine, log: Log, model: LoadedTransformer, prompt: EncodedPrompt, keyframes: list[Floats]
) -> Latents:
    backend, geometry, layout = engine.backend, plan.request.geometry, _layout(plan, prompt)
    noise, clean = Noise(plan.request.seed), np.float32(KEYFRAME_TIMESTEP)
    noised = [patchify(clean * latents + (1 - clean) * noise.draw(*latents.shape)) for latents in keyframes]
    start = layout.pack_video(noise.draw(*geometry.video_shape)), noise.draw(geometry.audio_rows, AUDIO_CHANNELS)

    def fresh_noise() -> list[Array]:
        video = noise.draw(geometry.video_rows, PATCH_WIDTH)[layout.video_order]
        return [backend.to_device(video), backend.to_device(noise.draw(geometry.audio_rows, AUDIO_CHANNELS))]

    predict = model.transformer.predictor(
        Conditioning(layout, plan.transformer.attention, prompt.text, noised, model.modulation)
    )
    rows = sample(predict, [backend.to_device(x) for x in start], plan.transformer.schedule, fresh_noise, backend, log)
    log.fields |= {"rows": layout.rows, "kernels": predict.kernels(), "exact_share": predict.exact_share()}
    model.transformer.release()
    video, audio = map(backend.to_numpy, rows)
    return Latents(layout.unpack_video(video), layout.unpack_audio(audio))


def sample(
    predict: Predictor,
    rows: list[Array],
    schedule: Schedule,
    fresh_noise: Callable[[], list[Array]],
    backend: Backend,
    log: Log,
) -> list[Array]:
    """One forward a step gives both streams' velocities, which point at the data. Each has its own sigmas."""
    sigmas = (schedule.video_sigmas, schedule.audio_sigmas)
    step_seconds = log.fields["step_seconds"] = []
    log.tick(0, schedule.steps)
    for step in range(schedule.steps):
        started = time.perf_counter()
        velocities = forward(predict, rows[0], rows[1], step)
        noises = fresh_noise() if schedule.renoise else None
        for index, stream in enumerate(STREAMS):
            now, following = sigmas[index][step : step + 2]
            if noises is None:
                rows[index] = rows[index] + (now - following) * velocities[index]
            else:
                rows[index] = (1 - following) * (rows[index] + now * velocities[index]) + following * noises[index]
            if not backend.all_finite(rows[index]):
                raise NumericError(
                    f"The {stream} latents hold NaN or Inf after step {step + 1} of {schedule.steps}. "
                    "Try a lower adapter.strength, quantization=none or hardware.kernels=plain."
                )
        step_seconds.append(time.perf_counter() - started)
        log.tick(step + 1, schedule.steps)
    return rows


def _layout(plan: Plan, prompt: EncodedPrompt) -> Layout:
    geometry = plan.request.geometry
    tiled = isinstance(plan.transformer.attention, Trained)
    order = box_order(geometry) if tiled else np.arange(geometry.video_rows)
    return Layout(geometry, prompt.is_vision, plan.request.given, order)
