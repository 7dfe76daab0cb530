"""This module turns `auto` into a schedule and an attention policy, and refuses combinations that cannot work."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from components.backends.hardware import Device
from components.h3.attention import AttentionPolicy, Auto, Dense, Regional, Sol, Trained
from components.h3.config import TransformerConfig
from components.h3.schedule import Recipe, Schedule, off_recipe_warning
from components.system.errors import RequestError, ResourceError
from components.weights.adapters.adapter import Adapter
from components.weights.convert.loader import Packing
from components.weights.sources.catalog import released_model
from components.weights.sources.recipes import looks_distilled, named_task
from components.weights.sources.transformer_source import TransformerSource
from pipelines.config.overrides import key_of
from pipelines.config.settings import Quantization, Settings
from pipelines.planning.replayed import recorded_schedule, replays_references, replays_same_weights

FP8_CAPABILITY = 8.9

Warn = Callable[[str], None]


def check_backend(settings: Settings) -> None:
    """Refuses a quantization or an attention that the chosen hardware cannot run."""
    hardware, quantization, needs = settings.hardware, settings.quantization, settings.quantization.needs
    both = f"quantization={quantization.name} and hardware={settings.choices['hardware']}"
    if needs.backend not in (None, hardware.backend):
        choices = "none, fp8 or fp8_te" if hardware.backend == "torch" else "none, int8, int6 or int4"
        raise RequestError(f"{both} are of different back ends. On {hardware.backend}, use quantization={choices}.")
    quantization.check(hardware.dtype)
    if (encoder := quantization.text_encoder) and (encoder == "fp8") != (hardware.backend == "torch"):
        choices = "fp8" if hardware.backend == "torch" else "int8, int6 or int4"
        raise RequestError(f"On {hardware.backend}, quantization.text_encoder can be {choices}, and not {encoder}.")
    if encoder and not settings.run.weight_cache:
        raise RequestError("quantization.text_encoder is kept in the weight cache, so it needs weight_cache=true.")
    if needs.cuda_only and hardware.device != "cuda":
        raise RequestError(f"{both} do not go together: it needs CUDA. Use quantization=fp8.")
    if needs.min_capability and hardware.device == "cuda" and hardware.dtype == "float32":
        raise RequestError(f"{both} need hardware.dtype=bfloat16, in which CUDA returns an FP8 product.")
    if getattr(settings.attention, "precision", None) == "fp8" and hardware.backend != "torch":
        raise RequestError(f"vsa.precision=fp8 runs only on torch, not with hardware={settings.choices['hardware']}.")
    if isinstance(settings.attention, Sol) and hardware.backend != "torch":
        raise RequestError(
            f"vsa=sol runs only on torch, not with hardware={settings.choices['hardware']}. Use vsa=auto."
        )


def check_capability(settings: Settings, attention: AttentionPolicy, device: Device) -> None:
    """Refuses a quantization or an attention that the card is too old for."""
    quantization = settings.quantization
    require_capability(
        device, quantization.needs.min_capability, f"quantization={quantization.name}", "quantization=none"
    )
    if getattr(attention, "precision", None) == "fp8" and settings.hardware.kernels == "fast":
        require_capability(device, FP8_CAPABILITY, "vsa.precision=fp8", "vsa.precision=auto")


def require_capability(device: Device, needed: float, setting: str, alternative: str) -> None:
    if device.capability is not None and device.capability < needed:
        raise ResourceError(
            f"{setting} needs compute capability {needed}, and the {device.name} has {device.capability}. "
            f"Use {alternative}."
        )


def task_warnings(has_references: bool, source: TransformerSource, adapters: Sequence[Adapter]) -> list[str]:
    """Warns of a transformer or an adapter that was made for the other task, since it loads without an error."""
    warnings, where = [], source.location
    if source.task == "both":
        return [f"{where.name} is a hybrid of FL2VA and Ref2VA, going by its name."]
    if has_references and source.task == "FL2VA":
        warnings.append(
            f"{where} is not known to be a Ref2VA transformer, and may ignore the references. "
            "MiniMax-H3's is its transformer_ref folder."
        )
    if not has_references and source.task == "Ref2VA":
        warnings.append(f"{where} is a Ref2VA transformer, and no references are given. Text and keyframes suit FL2VA.")
    for adapter in adapters:
        if adapter.task not in (None, "both", source.task):
            warnings.append(f"{adapter.file.name} was made for {adapter.task}, and runs on {source.task}.")
    return warnings


def check_widths(config: TransformerConfig, quantization: Quantization) -> None:
    multiple = quantization.needs.width_multiple
    if any(width % multiple for width in (config.hidden, config.inner, config.ffn)):
        raise RequestError(
            f"quantization={quantization.name} needs widths that are multiples of {multiple}, and this model's are "
            f"{config.hidden}, {config.inner} and {config.ffn}. Use quantization=none."
        )


def choose_packing(settings: Settings, source: TransformerSource, adapters: Sequence[Adapter], warn: Warn) -> Packing:
    """Returns what the transformer's matrices become, and warns if they would be rounded twice."""
    hardware, asked = settings.hardware, settings.quantization
    as_arrived = source.packed_bits is not None and asked.options.get("bits") == source.packed_bits
    if source.packed_bits and not as_arrived:
        warn(
            f"{source.location} is already int{source.packed_bits}, and is unpacked for "
            f"quantization={asked.name}. On MLX, quantization=int{source.packed_bits} uses it as it is."
        )
    elif not as_arrived and max(source.stored_bits, asked.needs.bits_per_weight or 16) < 8:
        warn(
            f"{source.location} is stored in {source.stored_bits:.2g} bits a weight, and quantization={asked.name} "
            "rounds it again, so the two errors add up. For a better clip in the same memory, use an int8 or BF16 file."
        )
    for adapter in adapters if as_arrived else ():
        packed = [name for name in adapter.deltas if all(p.encoding for p in source.checkpoint().pieces.get(name, ()))]
        if adapter.settings.mode == "merge" or packed:
            reason = f"its dense update of {packed[0]}" if packed else "adapter.mode=merge"
            raise RequestError(
                f"{source.location} is used as it was quantized, so {adapter.file.name} can only be a run-time branch, "
                f"which rules out {reason}. Leave model.transformer unset to merge into the source weights."
            )
    return Packing(hardware.backend, hardware.dtype, asked.name, asked.options, asked.target is not None, as_arrived)


def refuse_guesses(settings: Settings, source: TransformerSource, adapters: Sequence[Adapter], warn: Warn) -> None:
    """Refuses weights whose meaning is open, or that are for another task. A replay goes on as its run did."""
    findings = []
    # A named adapter's recipe is meant to give way when references or the user choose another file for it.
    has_named_adapter = settings.choices["adapter"] in settings.model.adapters and not _has_typed_recipe(settings)
    for index, adapter in enumerate(adapters):
        overruled = None if has_named_adapter and index == 0 else adapter.overruled_recipe
        findings += [found + _where_its_keys_go(settings, index) for found in (*adapter.guesses, overruled) if found]
    if settings.model.for_references:
        on_references = _findings_on_references(source, adapters)
        if on_references and not replays_references(settings):
            raise RequestError(on_references[0])
        findings += on_references
    if (source.warnings or findings) and not replays_same_weights(settings):
        raise RequestError([*source.warnings, *findings][0])
    for finding in findings:
        warn(f"{finding} This replay goes on as its run did.")


def _has_typed_recipe(settings: Settings) -> bool:
    """Returns whether `adapter.recipe` is the user's. An earlier run hands on all its settings as overrides too."""
    has_earlier_run = bool(settings.run.replay or settings.request.continue_from)
    return not has_earlier_run and "adapter.recipe" in map(key_of, settings.origin.overrides)


def _where_its_keys_go(settings: Settings, index: int) -> str:
    """Returns a further sentence for an adapter that is in a list, which the keys under `adapter.` do not reach."""
    is_extra = index >= len(settings.adapters) - len(settings.run.extra_adapters)
    if not is_extra and "layers" not in settings.resolved["adapter"]:
        return ""
    entry = f"[{{path: {settings.adapters[index].path}, <key>: <value>}}]"
    if is_extra:
        return f" For this file, put an adapter's key in its entry, in place of --lora-path: 'extra_adapters={entry}'."
    return f" For this file, put an adapter's key in its entry of adapter.layers: {entry}."


def _findings_on_references(source: TransformerSource, adapters: Sequence[Adapter]) -> list[str]:
    findings = []
    is_known = source.stated_task or named_task(source.location) or released_model(source.location.parent)
    if source.task == "FL2VA" and is_known:
        findings.append(
            f"{source.location} is an FL2VA transformer, which was not trained to read references. Use "
            "model=minimax_h3 or fasth3_omni, or give model.task=Ref2VA to run it with them all the same."
        )
    for adapter in adapters:
        if adapter.fl2va_only and source.task == "Ref2VA":
            findings.append(
                f"{adapter.file} was distilled from the FL2VA transformer, and references run on the Ref2VA one. "
                "Use adapter=turbo_lora or turbo_lora_4step, which have versions for references, or model=fasth3_omni."
            )
    return findings


def choose_schedule(
    settings: Settings, checkpoint_recipe: Recipe, source: TransformerSource, adapters: Sequence[Adapter], warn: Warn
) -> Schedule:
    """Returns the schedule that the weights were trained for, with the user's changes."""
    refuse_guesses(settings, source, adapters, warn)
    recipe = next((adapter.recipe for adapter in adapters if adapter.recipe), checkpoint_recipe)
    _check_pdd(settings, recipe, source, adapters)
    schedule = recorded_schedule(settings, recipe.schedule)
    if schedule is None:
        _require_one_recipe(settings, checkpoint_recipe, source, adapters)
        if not (settings.scheduler.steps or settings.scheduler.rungs):
            _require_known_schedule(settings, checkpoint_recipe, source, adapters)
        if source.config.gated and not recipe.distilled and settings.scheduler.sampler != "euler":
            raise RequestError(f"{source.location} has VSA gates, so it is a student. Use scheduler.sampler=euler.")
        schedule = settings.scheduler.schedule(recipe)
    if warning := off_recipe_warning(schedule, recipe):
        warn(warning)
    if source.baked_timesteps:
        _check_baked_ladder(source, schedule)
    return schedule


def _check_pdd(settings: Settings, recipe: Recipe, source: TransformerSource, adapters: Sequence[Adapter]) -> None:
    """Refuses PDD heads without their schedule, a PDD schedule without its heads, and what cannot go with them."""
    with_banks = [adapter for adapter in adapters if adapter.banks]
    for adapter in adapters if with_banks else ():
        if changed := (adapter.pairs.keys() | adapter.deltas.keys()) & with_banks[0].banks.keys():
            raise RequestError(
                f"{adapter.file.name} changes {min(changed)}, which the PDD heads of {with_banks[0].file.name} "
                "replace. Keep one of them."
            )
    heads, scheduled_heads = source.config.output_heads, recipe.schedule.output_heads
    if not any(adapter.recipe for adapter in adapters) and heads != scheduled_heads:
        raise RequestError(
            f"{source.location} has {heads} output heads, and {recipe.source} gives a schedule for {scheduled_heads}. "
            "A PDD student needs its own fastvideo_inference.json beside its folder."
        )
    shots = settings.request.shot_list
    each_shot_has_its_own = bool(shots) and all(shot.references for shot in shots)
    if heads > 1 and not (settings.request.references or each_shot_has_its_own):
        for_shots = " for the shots that have none" if shots else ""
        raise RequestError(
            f"{source.location} was trained only with references. Give references=[a picture or a video]{for_shots}, "
            "or use model=fasth3_v2."
        )


def _require_one_recipe(
    settings: Settings, checkpoint_recipe: Recipe, source: TransformerSource, adapters: Sequence[Adapter]
) -> None:
    recipes = [adapter.recipe for adapter in adapters if adapter.recipe]
    if recipes and (checkpoint_recipe.distilled or source.config.gated):
        raise RequestError(
            f"{recipes[0].source} is a distillation adapter, and model={settings.choices['model']} ({source.location}) "
            "is already distilled. Use adapter=none, or the base model."
        )
    if len(recipes) > 1:
        raise RequestError(
            f"{recipes[0].source} and {recipes[1].source} each need their own schedule. Keep one of them."
        )


def _require_known_schedule(
    settings: Settings, checkpoint_recipe: Recipe, source: TransformerSource, adapters: Sequence[Adapter]
) -> None:
    """Refuses weights that seem to be trained for few steps, if nothing says for which."""
    for index, adapter in enumerate(adapters):
        if adapter.unknown_schedule:
            raise RequestError(adapter.unknown_schedule + _where_its_keys_go(settings, index))
    if checkpoint_recipe.distilled:
        return
    if source.config.gated:
        raise RequestError(
            f"{source.location} has VSA gates, so it is a student, but no sidecar gives its schedule. "
            "Use it with model=fasth3_v2 or fasth3_v1, or give scheduler=ladder scheduler.rungs=[...] and vsa.sparsity."
        )
    if looks_distilled(source.location, {}):
        raise RequestError(
            f"{source.location} looks like a few-step transformer, but its schedule is not known. Give scheduler.steps "
            "with scheduler.video_shift and scheduler.audio_shift, or add it to recipes.yaml in your --config-dir."
        )


def choose_attention(
    settings: Settings,
    checkpoint_recipe: Recipe,
    source: TransformerSource,
    adapters: Sequence[Adapter],
    steps: int,
    warn: Warn,
) -> AttentionPolicy:
    """Returns the attention that the weights were trained for, with the user's changes."""
    asked, gated = settings.attention, [adapter for adapter in adapters if adapter.gated]
    if len(gated) > 1:
        raise RequestError(f"{gated[0].file.name} and {gated[1].file.name} both set the VSA gates. Keep one of them.")
    if checkpoint_recipe.sparsity is not None and not source.config.gated:
        raise RequestError(
            f"{checkpoint_recipe.source} says that the model was trained with VSA, but {source.location} has no gates. "
            "Use that model's own transformer; an MLX conversion must be made with --include-vsa."
        )
    if not isinstance(asked, Dense) and max(asked.dense_layers, default=0) >= source.config.blocks:
        raise RequestError(f"vsa.dense_layers counts from 0, and this model has {source.config.blocks} blocks.")

    if not (gated or source.config.gated):
        return _without_gates(asked, source.config, steps, warn)
    holder = gated[0].file.name if gated else f"model={settings.choices['model']}"
    if not isinstance(asked, Trained):
        variant = "Use its dense variant (adapter=fasth3_dense)" if gated else "Use vsa=auto"
        raise RequestError(
            f"{holder} has VSA gates, which vsa={asked.name} would drop. {variant}, "
            "or vsa=trained vsa.sparsity=0 to read every tile."
        )
    recipe = gated[0].recipe if gated else checkpoint_recipe
    trained = recipe.sparsity if recipe else None
    policy = _trained(asked, trained if asked.sparsity is None else asked.sparsity, holder)
    if trained is not None and policy != Trained(sparsity=trained):
        warn(
            f"{holder} was trained at sparsity {trained:g} in every step and block; other settings are off its recipe."
        )
    if recipe and recipe.reference_keep is not None:
        return Regional(**vars(policy), reference_keep=recipe.reference_keep)
    return policy


def _without_gates(asked: AttentionPolicy, config: TransformerConfig, steps: int, warn: Warn) -> AttentionPolicy:
    if isinstance(asked, Auto):
        if asked != Auto():
            raise RequestError(
                "These weights have no VSA gates, so vsa=auto is dense and has no settings. See vsa=sol."
            )
        return Dense()
    if isinstance(asked, Trained):
        policy = _trained(asked, asked.sparsity, "a model without gates")
        warn("These weights have no gates and were not trained with VSA. vsa=sol is made for them.")
        return policy
    if isinstance(asked, Sol) and (asked.dense_steps >= steps or len(set(asked.dense_layers)) == config.blocks):
        warn(
            f"Sol never runs: vsa.dense_steps={asked.dense_steps} and vsa.dense_layers={list(asked.dense_layers)} "
            f"cover all {steps} steps of {config.blocks} blocks. Attention is dense."
        )
        return Dense()
    return asked


def _trained(asked: Trained, sparsity: float | None, weights: str) -> Trained:
    if sparsity is None:
        raise RequestError(f"Nothing says at which sparsity to run {weights}. Give vsa.sparsity.")
    return replace(Trained(**vars(asked)), sparsity=sparsity)


def _check_baked_ladder(source: TransformerSource, schedule: Schedule) -> None:
    missing = [t for forward in schedule.timesteps() for t in forward[:2] if source.baked_index(t) is None]
    if missing:
        baked = ", ".join(f"{timestep:.4g}" for timestep in source.baked_timesteps)
        is_uniform = source.baked_index(0) is not None
        uniform = " It is a uniform grid: scheduler=uniform, with its steps and shifts, runs it." if is_uniform else ""
        raise RequestError(
            f"{source.location} has another ladder baked in than {schedule}: its timesteps are {baked}, without "
            f"{missing[0]:.6g}.{uniform} Leave model.transformer unset to convert the source afresh."
        )
