"""This stage turns the keyframes, and every other given picture, video and sound, into latents."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from components.backends.latents import from_vae_scale
from components.h3.layout import Floats
from components.request.film import Film
from components.request.latents import latents_of
from components.request.resolve import Request
from components.weights.formats.parts import PartName
from components.weights.inventory import ModelPart
from pipelines.engine import Engine
from pipelines.graph import Stage
from pipelines.planning import footprint
from pipelines.planning.plan import Plan
from pipelines.runs.log import Log


@dataclass(frozen=True)
class EncodeKeyframes(Stage):
    def parts(self, request: Request) -> Sequence[PartName]:
        return request.film.encoders

    def memory(self, plan: Plan) -> footprint.Footprint:
        weights = plan.weights_of("picture_encoder"), plan.weights_of("audio_encoder")
        return footprint.encoding_given(*weights, plan.request.film)

    def __call__(self, film: Film, vae: ModelPart, audio_vae: ModelPart, engine: Engine, log: Log) -> dict[str, Floats]:
        """Returns the latents of each of the film's recordings, by its name."""
        backend, latents = engine.backend, {}
        for kind, weights, build in (
            ("picture", vae, backend.picture_encoder),
            ("video", vae, backend.video_encoder),
            ("audio", audio_vae, backend.audio_encoder),
        ):
            recordings = {name: recording for name, recording in film.recordings.items() if recording.kind == kind}
            if not recordings:
                continue
            with log.loading():
                encoder = engine.small_model(f"{kind} encoder", weights.identity, partial(build, weights.part))
            for name, recording in recordings.items():
                latents[name] = from_vae_scale(latents_of(recording, encoder, log.tick), weights.part)
            del encoder  # so that one which is not kept is gone before the next is loaded
        return latents
