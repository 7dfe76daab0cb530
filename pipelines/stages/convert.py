"""`pipeline=convert` fills the weight cache ahead of time, with entries that are never evicted."""

from dataclasses import dataclass
from typing import ClassVar

from components.cache.store import Cache
from components.request.resolve import Request
from components.system.errors import RequestError
from components.weights.formats.parts import PartName
from pipelines.engine import Engine
from pipelines.graph import Stage
from pipelines.planning.footprint import Footprint
from pipelines.planning.plan import Plan, TransformerPlan
from pipelines.runs.log import Log
from pipelines.stages.download import transformer_loader
from pipelines.stages.encode_prompt import convert_encoder
from pipelines.stages.load import record_weights


@dataclass(frozen=True)
class Convert(Stage):
    once: ClassVar[bool] = True
    needs_transformer: ClassVar[bool] = True

    text_encoder: str | None  # the format of its quantized copy, if one is wanted

    def parts(self, request: Request) -> list[PartName]:
        return [] if self.text_encoder in (None, "none") else ["text"]

    def memory(self, plan: Plan) -> Footprint:
        return plan.transformer.size.converting()

    def __call__(self, transformer: TransformerPlan, cache: Cache, engine: Engine, log: Log) -> None:
        loader, encoder = transformer_loader(transformer, cache, engine, log), transformer.files.prompt.stored
        if encoder:
            convert_encoder(transformer.files.prompt, log)
            encoder.entry.keep()
            log.note(f"The converted text encoder is in {encoder.entry.folder}.")
            if loader.packing.as_arrived:
                return
        if loader.packing.as_arrived or not loader.use_cache:
            reason = f"{loader.source.location} is used as it is" if loader.use_cache else "weight_cache=false"
            raise RequestError(f"There is nothing for pipeline=convert to do: {reason}.")
        was_cached = loader.is_converted()
        loader.convert(transformer.size.stored_bytes)
        loader.modulation(transformer.schedule, False, transformer.files.model.downloaded_own_transformer)
        loader.keep()
        log.note(f"The converted weights are in {loader.entry.folder}.")
        record_weights(loader, loader.units(pinned=False).reports(), was_cached, False, log)
