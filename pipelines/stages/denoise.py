"""This stage denoises each window of the film in turn, from its seed's noise to its latents.

`Denoise` gathers each window's inputs. `DenoisingLoop` runs the steps of `components/h3/sampling.py`, and reports,
previews, checks and saves each one.
"""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

import numpy as np

from components.backends.latents import Latents, Noise
from components.backends.protocol import Array, Conditioning, forward
from components.cache.memo import LoopState, Memo, SavedSteps, window_key
from components.cache.store import Cache, list_entries
from components.h3.attention import AttentionPolicy, Trained
from components.h3.config import AUDIO_CHANNELS, PATCH_WIDTH
from components.h3.layout import Floats, Layout, sound_rows
from components.h3.sampling import Step, Streams, sample
from components.h3.schedule import Schedule
from components.h3.step_cache import FEW_STEPS, ResidualReuse, StepCache
from components.h3.tiles import box_order
from components.h3.windows import Window
from components.media.pictures import save_png
from components.media.preview import strip
from components.request.film import Film
from components.request.latents import as_rows
from components.request.resolve import Request
from components.system.errors import NumericError
from components.system.run_files import PREVIEW
from pipelines.engine import Engine
from pipelines.graph import Stage
from pipelines.planning.footprint import Footprint
from pipelines.planning.plan import Plan
from pipelines.runs.log import Log
from pipelines.runs.record import WindowFacts
from pipelines.stages.encode_prompt import EncodedPrompt
from pipelines.stages.load import LoadedTransformer
from pipelines.stages.rewrite import rows_added_by_rewrite


@dataclass(frozen=True)
class Denoise(Stage):
    on_every_rank: ClassVar[bool] = True

    step_cache: StepCache | None = None
    use_cache: bool = True  # for the finished windows of a film

    def memory(self, plan: Plan) -> Footprint:
        rows = plan.estimated_rows + rows_added_by_rewrite(plan)
        return plan.transformer.size.denoising(rows, keeps_residuals=self.step_cache is not None)

    def check(self, plan: Plan) -> list[str]:
        steps = plan.transformer.schedule.steps
        if self.step_cache is None or steps >= FEW_STEPS:
            return []
        return [
            f"step_cache={self.step_cache.name} is made for about 50 steps. With {steps}, "
            "each skipped step changes the clip a great deal."
        ]

    def __call__(
        self,
        request: Request,
        schedule: Schedule,
        attention: AttentionPolicy,
        model: LoadedTransformer,
        prompts: list[EncodedPrompt],
        given: dict[str, Floats],
        preview: Floats | None,
        cache: Cache,
        engine: Engine,
        log: Log,
    ) -> Latents:
        film = request.film
        loop = DenoisingLoop(schedule, self.step_cache, model, preview, engine, log, len(film.windows) * schedule.steps)
        scenes = film.beginning(given)
        windows: list[WindowFacts] = []
        for index, (window, prompt) in enumerate(zip(film.windows, prompts, strict=True)):
            seed, layout = film.seeds[index], window_layout(film, window, attention, prompt)
            so_far = scenes.pop() if window.overlap else None
            noise, held_audio = Noise(seed), film.held_audio(window, given)
            given_rows = [as_rows(latents, noise) for latents in film.latents(window, given, so_far)]
            conditioning = Conditioning(layout, attention, prompt.text, given_rows, model.modulation)
            key = window_key(conditioning, self._key_settings(model, seed, schedule, held_audio, engine))
            list_entries(log.folder, cache.entry("steps", key), cache.entry("windows", key))
            window_run = WindowRun(conditioning, noise, held_audio, SavedSteps(cache, key, log), index)
            if self.use_cache and (len(film.windows) > 1 or film.shot_numbers):
                name = f"Window {index + 1} of {len(film.windows)}"
                latents, from_cache = loop.run_unless_cached(window_run, Memo(cache, "windows", key, log), name)
            else:
                latents, from_cache = loop.run(window_run), False
            streams = latents.video, latents.audio
            scenes.append(window.join(so_far, streams) if so_far else streams)
            frames, rows = window.geometry.frames, layout.rows
            windows.append(WindowFacts(start=window.start, frames=frames, seed=seed, rows=rows, from_cache=from_cache))
            if film.shot_numbers:
                windows[-1]["shot"] = film.shot_numbers[index]
        model.transformer.release()
        log.add({"step_seconds": loop.step_seconds, "skipped_steps": loop.skipped_steps, "saved_steps": 0})
        log.add({"rows": max(window["rows"] for window in windows), "windows": windows})
        return Latents.of_scenes(scenes, film.scenes)

    def _key_settings(
        self, model: LoadedTransformer, seed: int, schedule: Schedule, held_audio: Floats | None, engine: Engine
    ) -> list[object]:
        """Returns all that a window's latents depend on, beside its conditioning."""
        hardware = replace(engine.hardware, memory_gib=None, host_memory_gib=None)
        sound = [] if held_audio is None else [hashlib.sha256(held_audio.tobytes()).hexdigest()]
        return [model.key, seed, schedule, self.step_cache, hardware, *sound, *hardware.rounding_choices]


def window_layout(film: Film, window: Window, attention: AttentionPolicy, prompt: EncodedPrompt) -> Layout:
    """Returns the order of the rows in the window's packed sequence."""
    geometry = window.geometry
    order = box_order(geometry) if isinstance(attention, Trained) else np.arange(geometry.video_rows)
    return Layout(geometry, prompt.is_vision, film.blocks(window), order, holds_audio=film.holds_audio(window))


@dataclass(frozen=True)
class WindowRun:
    """Holds all that the loop needs of one window."""

    conditioning: Conditioning
    noise: Noise
    held_audio: Floats | None  # the window's sound, if that is given
    saved: SavedSteps
    index: int


@dataclass
class DenoisingLoop:
    """Runs the sampling loop for each window, and gathers its measurements over the film."""

    schedule: Schedule
    step_cache: StepCache | None
    model: LoadedTransformer
    preview: Floats | None
    engine: Engine
    log: Log
    total_steps: int  # of all the windows
    step_seconds: list[float] = field(default_factory=list)
    skipped_steps: list[int] = field(default_factory=list)

    def run_unless_cached(self, window: WindowRun, memo: Memo, name: str) -> tuple[Latents, bool]:
        """Returns the window's latents, and whether they came from the cache."""
        import torch

        stored = self.engine.ranks.from_first(memo.load)
        if stored:
            self.log.note(f"{name} is taken from the cache.")
            latents = Latents(stored["video"].numpy(), stored["audio"].numpy())
        else:
            latents = self.run(window)
            if self.engine.ranks.is_first:
                memo.save({"video": torch.from_numpy(latents.video), "audio": torch.from_numpy(latents.audio)}, name)
        self.log.add({"saved_steps": (window.index + 1) * self.schedule.steps})
        return latents, bool(stored)

    def run(self, window: WindowRun) -> Latents:
        backend, ranks, layout = self.engine.backend, self.engine.ranks, window.conditioning.layout
        earlier_steps = window.index * self.schedule.steps
        share = ranks.share_of_forward(self.model.transformer, window.conditioning, backend)
        reuse = None
        if self.step_cache:
            reuse = ResidualReuse(self.step_cache, self.schedule.steps, share.generated_rows, share.magnitude)
        held_rows = None if window.held_audio is None else backend.to_device(sound_rows(window.held_audio))
        blocks = partial(reuse.blocks, share.predictor.blocks) if reuse else None
        # Once ranks are inside a forward, none of them can leave it alone.
        after_block: Callable[[], None] = self.log.stop_if_cancelled if ranks.size == 1 else lambda: None

        def predict(video: Array, audio: Array, step: int) -> tuple[Array, Array]:
            ranks.go_on_together()
            return forward(share.predictor, video, audio if held_rows is None else held_rows, step, after_block, blocks)

        def fresh_noise() -> Streams:
            video = window.noise.draw(layout.geometry.video_rows, PATCH_WIDTH)[layout.video_order]
            return self._with_audio_noise(video, window)

        done, rows, history = self._starting_point(window)
        self.log.tick(earlier_steps + done, self.total_steps)
        step_started = time.perf_counter()
        for step in sample(predict, rows, self.schedule, fresh_noise, done, history):
            done, rows = step.index + 1, step.rows
            self._require_finite(rows, earlier_steps + done)
            step_ended = time.perf_counter()
            self.step_seconds.append(step_ended - step_started)
            step_started = step_ended
            if ranks.is_first:
                can_resume = done < self.schedule.steps and not (reuse and reuse.needs_history(done))
                self._keep(step, window, can_resume)
            self.log.tick(earlier_steps + done, self.total_steps)

        ranks.go_on_together()
        if ranks.is_first:
            window.saved.discard()
        if reuse:
            self.skipped_steps += [earlier_steps + step for step in reuse.skipped]
        self.log.add({"kernels": share.predictor.kernels(), "exact_share": share.predictor.exact_share()})
        audio = layout.unpack_audio(backend.to_numpy(rows.audio)) if window.held_audio is None else window.held_audio
        return Latents(layout.unpack_video(backend.to_numpy(rows.video)), audio)

    def _starting_point(self, window: WindowRun) -> tuple[int, Streams, Streams | None]:
        """Returns the finished steps, the rows and the sampler's history of an earlier run, or else starts at noise."""
        layout = window.conditioning.layout
        # The noise is drawn in any case, so that later draws are those of a run that never stopped.
        noise = self._with_audio_noise(layout.pack_video(window.noise.draw(*layout.geometry.video_shape)), window)
        state = self.engine.ranks.from_first(window.saved.load)
        if state is None:
            return 0, noise, None
        saved = window.index * self.schedule.steps + state.done
        self.log.note(f"Going on from step {saved} of {self.total_steps}, where an earlier run stopped.")
        self.log.add({"saved_steps": saved})
        to_device = self.engine.backend.to_device
        history = None if state.history is None else Streams(*map(to_device, state.history))
        return state.done, Streams(*map(to_device, state.rows)), history

    def _with_audio_noise(self, video: Floats, window: WindowRun) -> Streams:
        audio = window.noise.draw(window.conditioning.layout.geometry.audio_rows, AUDIO_CHANNELS)
        return Streams(self.engine.backend.to_device(video), self.engine.backend.to_device(audio))

    def _keep(self, step: Step, window: WindowRun, can_resume: bool) -> None:
        """Saves the state after a slow step, and writes the step's preview."""
        backend, done = self.engine.backend, window.index * self.schedule.steps + step.index + 1
        if can_resume and window.saved.pays_after(self.step_seconds[-1]):
            rows = Streams(*map(backend.to_numpy, step.rows))
            history = None if step.history is None else Streams(*map(backend.to_numpy, step.history))
            if window.saved.save(LoopState(step.index + 1, rows, history)):
                self.log.add({"saved_steps": done})
        if self.preview is not None:
            clean = window.conditioning.layout.unpack_video(backend.to_numpy(step.clean.video))
            save_png(self.log.folder / PREVIEW, strip(clean, self.preview))
            self.log.progress.preview(done, self.total_steps, str(self.log.folder / PREVIEW))

    def _require_finite(self, rows: Streams, done: int) -> None:
        for stream, values in rows._asdict().items():
            if not self.engine.backend.all_finite(values):
                raise NumericError(
                    f"The {stream} latents hold NaN or Inf after step {done} of {self.total_steps}. "
                    "Try a lower adapter.strength, quantization=none or hardware.kernels=plain."
                )
