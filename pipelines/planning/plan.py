"""A job's plan: the request, the files, and what each `auto` became."""

from dataclasses import dataclass, replace

from components.errors import RequestError
from components.h3.attention import AttentionPolicy
from components.h3.config import TransformerConfig
from components.h3.prompt import MAX_PROMPT_TOKENS, PICTURE_EXTRA_ROWS
from components.h3.schedule import Schedule
from components.weights.adapters.adapter import Adapter
from components.weights.adapters.files import open_adapter
from components.weights.model import Model, PartName, PartSource
from components.weights.sources.location import Location
from components.weights.sources.transformer_source import TransformerSource
from pipelines.configuration.settings import Settings
from pipelines.planning.choices import check_widths, choose_attention, choose_schedule
from pipelines.request import Request

BYTES_PER_TOKEN = 4


@dataclass(frozen=True)
class TransformerPlan:
    source: TransformerSource
    adapters: tuple[Adapter, ...]
    config: TransformerConfig  # the source's, with the gates that an adapter brings
    schedule: Schedule
    attention: AttentionPolicy
    as_arrived: bool  # an MLX conversion that is used without requantizing


@dataclass(frozen=True)
class Plan:
    settings: Settings
    request: Request
    model: Model
    parts: dict[PartName, PartSource]
    denoising: TransformerPlan | None  # None when only decoding
    warnings: tuple[str, ...]

    @property
    def transformer(self) -> TransformerPlan:
        if self.denoising is None:
            raise RequestError("A pipeline with a stage that needs the transformer cannot have `task: decode`.")
        return self.denoising

    @property
    def estimated_text_rows(self) -> int:
        """Counting exactly would take the tokenizer, which may not be downloaded and is slow to import."""
        pictures = len(self.request.keyframes) * (self.request.geometry.frame_rows + PICTURE_EXTRA_ROWS)
        return pictures + -(-len(self.request.prompt.encode()) // BYTES_PER_TOKEN)

    @property
    def estimated_rows(self) -> int:
        geometry, keyframes = self.request.geometry, len(self.request.keyframes)
        return self.estimated_text_rows + keyframes * geometry.frame_rows + geometry.audio_rows + geometry.video_rows

    def downloads(self, with_transformer: bool) -> dict[Location, int]:
        files = {file: size for part in self.parts.values() for file, size in part.files.items()}
        if self.denoising:
            files |= {adapter.file: adapter.size for adapter in self.denoising.adapters}
            files |= self.denoising.source.files if with_transformer else {}
        return {
            file: size
            for file, size in sorted(files.items(), key=lambda item: str(item[0]))
            if not file.is_downloaded()
        }


def make_plan(settings: Settings, request: Request, offline: bool) -> Plan:
    """With `offline`, released models and adapters are planned for from the catalog, with no network."""
    model = Model(settings.model, settings.run.cache, offline)
    denoising, warnings = (None, []) if settings.task == "decode" else _plan_transformer(settings, model, offline)
    names: list[PartName] = [] if settings.task == "convert" else ["video_decoder", "audio_decoder"]
    if settings.task == "generate":
        names += ["text", "vision", "picture_encoder"] if request.keyframes else ["text"]
        if not model.released:
            model.tokenizer_files()
        if not model.released and request.keyframes:
            model.processor_config()
        if len(request.prompt.encode()) > MAX_PROMPT_TOKENS:  # a token is at least a byte, so most need no counting
            from components.tokenizer import tokenize_text

            tokenize_text(model.tokenizer_files()[0].parent, request.prompt)
    return Plan(settings, request, model, {name: model.part(name) for name in names}, denoising, tuple(warnings))


def _plan_transformer(settings: Settings, model: Model, offline: bool) -> tuple[TransformerPlan, list[str]]:
    recipe = model.recipe()  # first, as a sidecar is the quickest way to tell a model that we cannot run
    source = model.transformer()
    adapters = tuple(open_adapter(layer, source.config, offline) for layer in settings.adapters)
    config = replace(source.config, gated=source.config.gated or any(adapter.gated for adapter in adapters))
    check_widths(config, settings.quantization)
    warnings = [*source.warnings, *(warning for adapter in adapters for warning in adapter.warnings)]
    schedule = choose_schedule(settings, recipe, source, adapters, warnings.append)
    attention = choose_attention(settings, recipe, source, adapters, schedule.steps, warnings.append)

    as_arrived = source.packed_bits is not None and settings.quantization.options.get("bits") == source.packed_bits
    if source.packed_bits and not as_arrived:
        warnings.append(
            f"{source.location} is already int{source.packed_bits}, and is unpacked for "
            f"quantization={settings.quantization.name}. On MLX, quantization=int{source.packed_bits} uses it as it is."
        )
    for adapter in adapters if as_arrived else ():
        _check_can_branch(adapter, source)
    return TransformerPlan(source, adapters, config, schedule, attention, as_arrived), warnings


def _check_can_branch(adapter: Adapter, source: TransformerSource) -> None:
    packed_deltas = [
        name for name in adapter.deltas if all(p.encoding for p in source.checkpoint().pieces.get(name, ()))
    ]
    if adapter.settings.mode == "merge" or packed_deltas:
        reason = f"its dense update of {packed_deltas[0]}" if packed_deltas else "adapter.mode=merge"
        raise RequestError(
            f"{source.location} is used as it was quantized, so {adapter.file.name} can only be a run-time branch, "
            f"which rules out {reason}. Leave model.transformer unset to merge into the source weights."
        )
