"""This stage fits the colours of previews, once for each VAE and before the transformer takes the memory."""

from dataclasses import dataclass
from typing import ClassVar

from components.backends.latents import from_vae_scale, normalized_pixels
from components.backends.protocol import Weights
from components.cache.entry import cache_key
from components.cache.memo import Memo
from components.cache.store import Cache
from components.h3.config import VIDEO_CHANNELS
from components.h3.geometry import MIN_FRAMES, Geometry
from components.h3.layout import Floats
from components.media.preview import FIT_SIDE, FIT_VERSION, Bytes, fit_colours
from components.request.resolve import Request
from components.weights.formats.parts import PartName
from components.weights.inventory import ModelPart
from pipelines.engine import Engine
from pipelines.graph import Stage
from pipelines.planning import footprint
from pipelines.planning.plan import Plan
from pipelines.runs.log import Log


@dataclass(frozen=True)
class FitPreview(Stage):
    once: ClassVar[bool] = True

    wanted: bool

    def parts(self, request: Request) -> list[PartName]:
        return ["picture_encoder"] if self.wanted else []

    def memory(self, plan: Plan) -> footprint.Footprint:
        if not self.wanted:
            return footprint.Footprint()
        picture = Geometry(FIT_SIDE, FIT_SIDE, MIN_FRAMES)
        return footprint.Footprint(footprint.encoding_pictures(plan.weights_of("picture_encoder"), picture).working)

    def __call__(self, vae: ModelPart, cache: Cache, engine: Engine, log: Log) -> Floats | None:
        """Returns the map from a latent to its colour, or None if no preview is wanted."""
        if not self.wanted:
            return None
        memo = Memo(cache, "previews", cache_key(vae=vae.identity, fit=FIT_VERSION), log)

        def colours() -> Floats:
            fit, _ = memo.memoize(lambda: _fit(vae, engine), lambda fit: str(vae.model.root))
            return fit["colours"].numpy()

        return engine.helper("preview's fit", vae.identity, colours)


def _fit(vae: ModelPart, engine: Engine) -> Weights:
    import torch

    encode = engine.backend.picture_encoder(vae.part)

    def mean_latents(picture: Bytes) -> Floats:
        return from_vae_scale(encode(normalized_pixels(picture[None]))[0, :VIDEO_CHANNELS, None], vae.part)

    return {"colours": torch.from_numpy(fit_colours(mean_latents))}
