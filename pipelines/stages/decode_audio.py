"""This stage turns the audio latents into a waveform."""

from dataclasses import dataclass

import numpy as np

from components.backends.latents import Latents, to_vae_scale
from components.h3.layout import Floats
from components.h3.windows import decode_in_pieces
from components.media.sound import samples_in
from components.request.film import Film
from components.request.resolve import Request
from components.system.memory import trim_heap
from components.weights.formats.parts import PartName
from components.weights.inventory import ModelPart
from pipelines.engine import Engine
from pipelines.graph import Stage
from pipelines.planning import footprint
from pipelines.planning.plan import Plan
from pipelines.runs.log import Log


@dataclass(frozen=True)
class DecodeAudio(Stage):
    def parts(self, request: Request) -> list[PartName]:
        return ["audio_decoder"]

    def memory(self, plan: Plan) -> footprint.Footprint:
        return footprint.decoding_audio(plan.weights_of("audio_decoder"), plan.request.film.window)

    def __call__(self, latents: Latents, film: Film, vae: ModelPart, engine: Engine, log: Log) -> tuple[Floats, int]:
        """Returns the waveform, [2, samples], from the first scene on, and its sample rate.

        It is empty if sounds that were given fill the whole film.
        """
        rate = int(vae.part.config.get("sampling_rate", 32000))
        if not film.needs_decoded_sound:
            return np.zeros((2, 0), np.float32), rate
        with log.loading():
            decode = engine.small_model("audio decoder", vae.identity, lambda: engine.backend.audio_decoder(vae.part))
        scenes, waveforms = film.scenes, []
        for scene, (_, audio) in zip(scenes, latents.by_scene(), strict=True):
            waveform = decode_in_pieces(decode, to_vae_scale(audio, vae.part), film.window, after_piece=trim_heap)
            if scene != scenes[-1]:  # A scene's latents end up to 8 ms from its picture, which must not add up.
                count = samples_in(scene.stop, rate) - samples_in(scene.start, rate)
                waveform = np.pad(waveform[:, :count], ((0, 0), (0, max(count - waveform.shape[1], 0))))
            waveforms.append(waveform)
        return np.concatenate(waveforms, axis=1) if len(waveforms) > 1 else waveforms[0], rate
