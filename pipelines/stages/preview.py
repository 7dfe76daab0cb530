"""The fit that previews are drawn with. It is made once for each VAE, before the transformer takes the memory."""

from components import footprint
from components.h3.geometry import Geometry
from components.h3.layout import Floats
from components.hardware import Holding
from components.latents import to_vae_scale
from components.preview import FIT_VERSION, fit_colours
from components.weights.cache.entry import cache_key
from components.weights.cache.memo import recall, remember
from components.weights.cache.store import Cache
from components.weights.inventory import PartFiles
from pipelines.engine import Engine
from pipelines.graph import Declared
from pipelines.log import Log
from pipelines.planning.plan import Plan

_FILE = "colours.safetensors"


def _memory(plan: Plan) -> footprint.Footprint:
    one_tile = footprint.decoding_video(
        plan.settings.hardware, plan.weights_of("video_decoder"), Geometry(256, 256, 22)
    )
    return footprint.Footprint(one_tile.working + one_tile.streamed if plan.settings.run.preview else 0)


@Declared(
    files_for=lambda settings, request: ("video_decoder",) if settings.run.preview else (), memory=_memory, once=True
)
def fit_preview(wanted: bool, vae: PartFiles, cache: Cache, engine: Engine, log: Log) -> Floats | None:
    if not wanted:
        return None
    import torch

    def colours() -> Floats:
        entry = cache.entry("previews", cache_key(vae=vae.identity, fit=FIT_VERSION))
        if saved := recall(entry, _FILE, log):
            return saved["colours"].numpy()
        decoder = engine.backend.video_decoder(vae.part, Holding("streamed"))
        fitted = fit_colours(lambda latents: decoder.decode(to_vae_scale(latents, vae.part), log.tick))
        remember(
            cache, entry, _FILE, {"colours": torch.from_numpy(fitted)}, str(vae.model.root), "The preview's fit", log
        )
        return fitted

    return engine.keep("preview", vae.identity, colours)
