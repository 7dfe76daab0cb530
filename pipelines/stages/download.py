"""This stage gets the files that a job needs onto this machine, and no others."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from components.cache.store import Cache
from components.system.errors import ResourceError
from components.system.files import format_bytes
from components.weights.convert.loader import TransformerLoader
from components.weights.formats.parts import PartName
from components.weights.inventory import ModelPart
from components.weights.sources.hub import HubPath
from components.weights.sources.location import Location
from components.weights.sources.transformer_source import check_payload
from pipelines.engine import Engine
from pipelines.graph import Stage
from pipelines.planning.plan import TransformerPlan
from pipelines.runs.log import Log
from pipelines.stages.decode_video import Decoder


@dataclass(frozen=True)
class Download(Stage):
    """Fetches all the weights at once, so that the disk's room is checked once, and starts reading them ahead."""

    once: ClassVar[bool] = True
    shown: ClassVar[bool] = False  # `download` shows the stage's name while there is something to fetch

    decoder: Decoder | None = None  # A video decoder may have weights that are not the model's.

    def __call__(
        self,
        transformer: TransformerPlan | None,
        parts: Mapping[PartName, ModelPart],
        cache: Cache,
        engine: Engine,
        log: Log,
    ) -> None:
        files = {file: size for part in parts.values() for file, size in part.source.files.items()}
        loader, needs_source = None, False
        if transformer:
            loader = transformer_loader(transformer, cache, engine, log)
            needs_source = _prepare_transformer(loader, transformer, cache, engine, log)
            files = (loader.source.files if needs_source else {}) | files
        if parts:  # a broken library should stop the run before the download
            with log.loading():
                engine.backend.import_libraries()
        if self.decoder:
            self.decoder.download(cache, engine, log)
        download(files, log)

        for name, part in parts.items():  # in the first job only: later ones find the part in memory
            engine.helper(f"read-ahead of {name}", part.source.files, partial(_read_ahead, name, part, engine))
        if "text" in parts:
            engine.large_models["text_encoder"].make_room_for(parts["text"].identity)
        if loader and needs_source and not engine.large_models["transformer"].holds(loader.identity):
            check_payload(loader.source)
            if not loader.is_converted():
                engine.read_ahead.offer("transformer", loader.spans())


def download(files: Mapping[Location, int], log: Log) -> None:
    """Fetches those of the files that are not on this machine. `files` maps each one to its size."""
    absent = {file: size for file, size in files.items() if not file.is_downloaded()}
    if not absent:
        return
    from components.weights.sources.download import download as fetch

    with log.progress.showing("download"):
        log.note(f"Downloading {len(absent)} files ({format_bytes(sum(absent.values()))}).")
        fetch([file for file in absent if isinstance(file, HubPath)], log.tick)


def transformer_loader(transformer: TransformerPlan, cache: Cache, engine: Engine, log: Log) -> TransformerLoader:
    """Returns the loader of the planned transformer, which all the stages of a job share."""
    files, packing, backend = transformer.files, transformer.packing, engine.backend

    def build() -> TransformerLoader:
        return TransformerLoader(
            source=files.source,
            adapters=files.adapters,
            config=files.config,
            packing=packing,
            weight_format=transformer.quantization.build(packing.dtype) or backend.unquantized(),
            device=backend.merge_device,
            use_cache=transformer.use_cache,
            require_unchanged=files.require_unchanged,
            cache=cache,
            log=log,
        )

    loader = engine.helper("transformer's loader", (files, packing, transformer.use_cache), build)
    loader.start_job(cache, log)
    return loader


def _prepare_transformer(
    loader: TransformerLoader, transformer: TransformerPlan, cache: Cache, engine: Engine, log: Log
) -> bool:
    """Fetches the adapters, and returns whether the transformer's own files are needed too."""
    # Adapters come first: they are small, and one that is refused should not cost the other downloads.
    download({adapter.file: adapter.size for adapter in loader.adapters}, log)
    for warning in loader.warnings:
        log.warn(warning)
    slot = engine.large_models["transformer"]
    slot.make_room_for(loader.identity)
    in_memory = slot.holds(loader.identity)
    if not in_memory:
        cache.clear_leftovers()
        if loader.is_converted():  # so that the disk works while the libraries are imported
            engine.read_ahead.offer("transformer", loader.spans())

    has_weights, missing_timesteps = in_memory or loader.is_converted(), loader.missing_timesteps(transformer.schedule)
    if has_weights and not missing_timesteps:
        return False
    embedders = [adapter.time_embedder for adapter in loader.adapters if adapter.time_embedder]
    for embedder in embedders if missing_timesteps else ():
        size = format_bytes(sum(tensor.nbytes for tensor in embedder.weights.values()))
        log.note(f"The adapter's AdaLN updates read the time embedder of {embedder.transformer} ({size}).")
    source = loader.source
    absent = [file for file in source.files if not file.is_downloaded()]
    if absent and cache.was_converted(source.location) and not transformer.files.model.settings.download_again:
        lacking = (
            f"the AdaLN rows of timestep {missing_timesteps[0]:.6g}" if has_weights else "weights for these settings"
        )
        raise ResourceError(
            f"The cache lacks {lacking}, and their source in {source.location} was deleted: "
            f"{', '.join(file.name for file in absent)}. Use the settings that were converted, or add "
            f"model.download_again=true to fetch {format_bytes(sum(source.files[file] for file in absent))}."
        )
    return True


def _read_ahead(name: str, part: ModelPart, engine: Engine) -> None:
    engine.read_ahead.offer(name, part.spans())
