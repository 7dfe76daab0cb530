"""This stage loads the transformer, with its adapters and quantization, by way of the weight cache."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import ClassVar

from components.backends.hardware import Holding
from components.backends.protocol import ModulationTable, Transformer
from components.cache.entry import CacheUnwritable
from components.cache.store import Cache
from components.request.film import Film
from components.weights.adapters.report import MergeReport, applied
from components.weights.convert.loader import TransformerLoader
from pipelines.engine import Engine
from pipelines.graph import Stage
from pipelines.planning.footprint import Footprint
from pipelines.planning.plan import Plan, TransformerPlan
from pipelines.runs.log import Log
from pipelines.stages.download import transformer_loader


@dataclass(frozen=True)
class LoadedTransformer:
    transformer: Transformer
    modulation: ModulationTable
    key: str  # stands for the weights and their format in cache keys


@dataclass(frozen=True)
class Load(Stage):
    on_every_rank: ClassVar[bool] = True
    needs_transformer: ClassVar[bool] = True

    def memory(self, plan: Plan) -> Footprint:
        return plan.transformer.size.loading()

    def __call__(
        self, transformer: TransformerPlan, film: Film, cache: Cache, engine: Engine, log: Log
    ) -> LoadedTransformer:
        loader = transformer_loader(transformer, cache, engine, log)
        in_memory, was_cached = engine.large_models["transformer"].holds(loader.identity), loader.is_converted()

        def build(holding: Holding) -> Transformer:
            units = loader.units(pinned=engine.hardware.device == "cuda" and not holding.on_host)
            model = engine.backend.transformer(loader.config, units.read, loader.weight_format, holding)
            model.occupy(log.tick)
            engine.helper("merge reports", loader.identity, units.reports)  # complete once every unit was read
            return model

        # With the weights in memory, what is left, such as staging them, is done for every request and counts in it.
        with nullcontext() if in_memory else log.loading():
            table = engine.ranks.from_first(lambda: _convert(loader, transformer, film, in_memory, engine, log))
            model = engine.large_model("transformer", loader.identity, build)
            model.occupy(log.tick)
        record_weights(loader, engine.helper("merge reports", loader.identity, list), was_cached, in_memory, log)
        return LoadedTransformer(model, table, f"{loader.entry.folder.name} {loader.weight_format}")


def record_weights(
    loader: TransformerLoader, merges: list[MergeReport], was_cached: bool, in_memory: bool, log: Log
) -> None:
    """Records which cache entry holds the weights, and what became of each adapter."""
    adapters = [applied(*facts, log) for facts in zip(loader.adapters, merges, loader.scales, strict=True)]
    key = loader.entry.folder.name
    log.add({"weight_cache": {"key": key, "hit": was_cached, "in_memory": in_memory}, "adapters": adapters})


def _convert(
    loader: TransformerLoader, transformer: TransformerPlan, film: Film, in_memory: bool, engine: Engine, log: Log
) -> ModulationTable:
    """Fills the weight cache if that pays, and returns the AdaLN table."""
    wanted = transformer.schedule, film.gives_pictures
    original = transformer.files.model.downloaded_own_transformer
    table, error = engine.helper("modulation", (loader, wanted), lambda: loader.modulation(*wanted, original))
    if error is not None:
        log.add({"keyframe_modulation": {"method": "approximate" if error else "exact", "error": error}})
    # An unquantized copy is no quicker to read than its source, unless that would be converted in every forward.
    is_worth_caching = loader.packing.quantized or engine.holdings["transformer"].reads_every_step
    if is_worth_caching and loader.use_cache and not in_memory and not loader.packing.as_arrived:
        try:
            loader.convert(transformer.size.stored_bytes)
        except CacheUnwritable as unwritable:
            log.warn(f"The converted weights are not cached. {unwritable}")
    return table
