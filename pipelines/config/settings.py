"""This module turns one job's config into typed objects."""

import inspect
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, cast

from omegaconf import OmegaConf

from components.backends.hardware import Hardware
from components.backends.protocol import WeightFormat
from components.backends.quantization import NoOptions
from components.h3.attention import AttentionPolicy
from components.h3.schedule import Scheduler
from components.request.resolve import Request, resolve_request
from components.request.settings import RequestSettings, RunSettings
from components.system.errors import RequestError
from components.tracking.loggers import Logger
from components.weights.adapters.settings import AdapterLayer
from components.weights.model import ModelSettings
from components.weights.stored_encoder import BITS_PER_WEIGHT, EncoderFormat
from pipelines.config.folders import CIRCUMSTANCE_GROUPS, SHIPPED_GROUPS
from pipelines.config.instantiation import import_target, instantiate, typed
from pipelines.config.overrides import Tree, as_literals, flatten, is_stable, key_of, readable, set_value

_REQUEST_KEYS = [field.name for field in fields(RequestSettings)]
_RUN_KEYS = [field.name for field in fields(RunSettings)]
# An experiment only sets other keys. A pipeline's stages are built for each run, and a quantization when it is needed.
_BUILT_GROUPS = [group for group in SHIPPED_GROUPS if group not in ("experiment", "pipeline", "quantization")]


@dataclass(frozen=True)
class Needs:
    """Holds what planning must know of a quantization, without importing the framework that carries it out."""

    backend: Literal["torch", "mlx"] | None = None
    bits_per_weight: float | None = None
    width_multiple: int = 1
    min_capability: float = 0.0
    cuda_only: bool = False
    options: str | None = None  # a dataclass that checks the options, in place of the format's own class


@dataclass(frozen=True)
class Quantization:
    name: str
    needs: Needs
    target: str | None
    options: dict[str, object]
    text_encoder: EncoderFormat | None = None

    def check(self, dtype: str) -> None:
        """Refuses wrong options, with the lighter class if there is one."""
        if target := self.needs.options or self.target:
            self._build(target, dtype)
        else:
            typed(NoOptions, self.options, "quantization")

    def build(self, dtype: str) -> WeightFormat | None:
        """Returns the weight format, or None for `quantization=none`."""
        weight_format: WeightFormat | None = self._build(self.target, dtype) if self.target else None
        if check := getattr(weight_format, "check", None):
            check()
        return weight_format

    def _build(self, target: str, dtype: str) -> Any:
        takes_dtype = "dtype" in inspect.signature(import_target(target)).parameters
        node = {"_target_": target, **self.options} | ({"dtype": dtype} if takes_dtype else {})
        return instantiate(node, "quantization")


@dataclass(frozen=True)
class Origin:
    """Says how a job's config was composed."""

    config_dir: str | None
    search_path: tuple[str, ...]  # the overrides that tell Hydra of more folders
    choices: dict[str, str | None]  # each group's option
    overrides: tuple[str, ...]


@dataclass(frozen=True)
class Settings:
    """Holds one job's checked settings, with the config that they came from."""

    request: RequestSettings
    run: RunSettings
    model: ModelSettings
    adapters: tuple[AdapterLayer, ...]
    quantization: Quantization
    scheduler: Scheduler
    attention: AttentionPolicy
    hardware: Hardware
    logger: Logger
    collaborators: dict[str, Any]  # the options of the other shipped groups, which the YAML hands to stages
    exact: dict[str, object]  # the settings that take each lossy option to its exact counterpart
    drew_seed: bool
    resolved: Tree
    written: Tree  # the same config with its references to other keys, as a run's folder keeps it
    origin: Origin
    folder: Path  # of the run, or of the sweep
    job_folder: Path  # within a sweep's folder, or else the same

    @property
    def choices(self) -> dict[str, str | None]:
        return self.origin.choices

    @property
    def overrides(self) -> list[str]:
        """Returns the overrides as the user typed them."""
        return [readable(override) for override in self.origin.overrides]

    @property
    def values(self) -> dict[str, object]:
        """Returns every setting by its dotted key."""
        return dict(flatten(self.resolved))

    @property
    def users_keys(self) -> list[str]:
        """Names the top-level keys and groups that the user added, for their own stages."""
        return _users_keys(self.resolved)

    @property
    def stage_nodes(self) -> Tree:
        """Returns the pipeline's stages by name. One that is set to null is left out."""
        return {name: node for name, node in self.resolved["pipeline"].get("stages", {}).items() if node}

    def resolve_request(self) -> Request:
        return resolve_request(self.request, self.model, self.hardware.default_canvas_limit)

    def changed(self, values: Tree, choices: Mapping[str, str], overrides: Sequence[str]) -> "Settings":
        """Returns the settings with these values at their dotted keys. The values are as a config file has them."""
        written = deepcopy(self.written)
        for key, value in values.items():
            set_value(written, key, value)
        origin = replace(self.origin, choices=self.choices | dict(choices), overrides=tuple(overrides))
        known = _users_keys(self.written)
        return read_settings(_resolve(written), written, origin, self.folder, self.job_folder, known)

    def without_users_keys(self) -> "Settings":
        """Returns the settings without the keys that only the user's own stages can read."""
        return replace(
            self, resolved={key: value for key, value in self.resolved.items() if key not in self.users_keys}
        )

    def for_another_process(self, prompt: str) -> "Settings":
        """Returns the settings for a worker.

        Another process can read neither this one's pipes nor its environment, so it gets what they gave.
        """
        request = self.request
        if not request.shot_list:  # `prompt` is then the one that was given, and not the shots' own
            request = replace(request, prompt=prompt, prompt_file=None, keyframe_opening=False)
        return replace(self, request=request, run=replace(self.run, cache_dir=str(self.run.cache.folder)))


def read_settings(
    resolved: Tree, written: Tree, origin: Origin, folder: Path, job_folder: Path, known: Sequence[str] = ()
) -> Settings:
    """Checks a composed config, and has Hydra build each group's option.

    `known` holds the user's own keys that have been accepted already.
    """
    for group in SHIPPED_GROUPS:
        if group != "experiment" and not isinstance(resolved.get(group), dict):
            raise RequestError(f"The group {group} needs one of its options. See --help.")
    _refuse_unused_keys([key for key in _users_keys(resolved) if key not in known], written, origin)
    drew_seed = resolved.get("seed") == "random"  # The composer has drawn a single run's seed, to name its folder.
    if drew_seed:
        written = written | {"seed": draw_seed()}
        resolved = _resolve(written)
    exact = _exact_counterparts(resolved)
    resolved = _without_exact(resolved, written, origin)

    options = {group: _option(resolved[group], group) for group in _BUILT_GROUPS}
    run = typed(RunSettings, {key: resolved[key] for key in _RUN_KEYS if key in resolved})
    request, model, adapters = for_references(
        typed(RequestSettings, {key: resolved[key] for key in _REQUEST_KEYS if key in resolved}),
        options.pop("model"),
        options.pop("adapter").layers + run.extra_adapters,
        origin.choices["adapter"],
    )
    return Settings(
        request=request,
        run=run,
        model=model,
        adapters=adapters,
        quantization=_quantization(str(origin.choices["quantization"]), resolved["quantization"]),
        scheduler=options.pop("scheduler"),
        attention=options.pop("vsa"),
        hardware=options.pop("hardware"),
        logger=options.pop("logger"),
        collaborators=options,
        exact=exact,
        drew_seed=drew_seed,
        resolved=resolved,
        written=written,
        origin=origin,
        folder=folder,
        job_folder=job_folder,
    )


def draw_seed() -> int:
    return secrets.randbelow(2**32)


def _resolve(written: Tree) -> Tree:
    """Resolves every interpolation.

    That takes OmegaConf tens of milliseconds, and a server's jobs differ only in plain values such as the prompt. So
    those that nothing refers to are set aside, and the result for the rest is remembered.
    """
    text = json.dumps(written, default=str)
    interpolations = re.findall(r"\$\{[^}]*\}?", text)
    if json.loads(text) != written or not all(map(is_stable, interpolations)):
        return _resolve_afresh(written)
    named = {word for interpolation in interpolations for word in re.findall(r"\w+", interpolation)}
    plain = {key: value for key, value in written.items() if key not in named and _is_plain(value)}
    return deepcopy(_resolve_remembered(json.dumps(written | dict.fromkeys(plain)))) | plain


def _is_plain(value: object) -> bool:
    return isinstance(value, str | int | float) and "${" not in str(value) and "???" not in str(value)


@lru_cache(maxsize=8)
def _resolve_remembered(written_as_json: str) -> Tree:
    return _resolve_afresh(json.loads(written_as_json))


def _resolve_afresh(written: Tree) -> Tree:
    return cast(Tree, OmegaConf.to_container(OmegaConf.create(written), resolve=True))


def _users_keys(config: Tree) -> list[str]:
    return [key for key in config if key not in (*_REQUEST_KEYS, *_RUN_KEYS, *SHIPPED_GROUPS)]


def _refuse_unused_keys(keys: list[str], written: Tree, origin: Origin) -> None:
    """Refuses the unknown keys that a config file sets.

    A file's unknown key is most likely a slip, unless it is a group or something refers to it.
    """
    added = {key_of(override).partition(".")[0] for override in origin.overrides if override.startswith("+")}
    for key in keys:
        if key not in (*added, *origin.choices) and f"${{{key}" not in json.dumps(written):
            raise RequestError(f"There is no setting {key!r}. See --help.")


def _exact_counterparts(config: Tree) -> dict[str, object]:
    """Returns the settings that turn each lossy option off.

    Each option's `exact` names another option of its group, or gives values for some of its keys.
    """
    exact: dict[str, object] = {"quantization": "none"}
    for group in SHIPPED_GROUPS:
        counterpart = config.get(group, {}).get("exact", {})
        if isinstance(counterpart, str):
            exact[group] = counterpart
        elif counterpart:
            exact.pop(group, None)
            exact |= as_literals(dict(flatten(counterpart, f"{group}.")))
    return exact


def _without_exact(resolved: Any, written: Any, origin: Origin, is_option: bool = False) -> Any:
    """Removes `exact`, which is no argument, from each group's option and from each place that it is handed to."""
    if not isinstance(resolved, dict):
        return resolved
    if not isinstance(written, dict):
        is_option = str(written).removeprefix("${").removesuffix("}") in origin.choices
        written = resolved
    return {
        key: _without_exact(value, written.get(key), origin, key in origin.choices)
        for key, value in resolved.items()
        if not (is_option and key == "exact")
    }


def _option(node: Tree, group: str) -> Any:
    option = instantiate(node, group)
    if option is not None and not is_dataclass(option):  # its fields and its repr tell runs and cache entries apart
        raise RequestError(f"The _target_ of an option of {group} must be a dataclass.")
    # Python describes any other object by its address, which is another in each process.
    if group not in CIRCUMSTANCE_GROUPS and (found := re.search(r"<[^<>]* at 0x[0-9a-f]+>", repr(option))):
        raise RequestError(
            f"The option of {group} holds {found[0]}, by which its runs could not be told apart. "
            "Make each _target_ inside it a dataclass, without _partial_."
        )
    return option


def _quantization(name: str, node: Tree) -> Quantization:
    encoder = node.get("text_encoder")
    if encoder not in (None, "none", *BITS_PER_WEIGHT):
        formats = ", ".join(BITS_PER_WEIGHT)
        raise RequestError(f"quantization.text_encoder is one of {formats} or null, not {encoder!r}.")
    options = {key: value for key, value in flatten(node) if key != "text_encoder"}
    needs = typed(Needs, node.get("needs", {}), "quantization.needs")
    return Quantization(name, needs, node.get("_target_"), options, None if encoder == "none" else encoder)


def for_references(
    request: RequestSettings, model: ModelSettings, adapters: Sequence[AdapterLayer], option: str | None
) -> tuple[RequestSettings, ModelSettings, tuple[AdapterLayer, ...]]:
    """Returns the three settings as a request with references needs them. `option` is the chosen adapter's name."""
    if not request.references and not any(shot.references for shot in request.shot_list):
        return request, model, tuple(adapters)
    usual, twin = (model.adapters.get(name) for name in (str(option), f"{option}_for_references"))
    layers = tuple(replace(layer, path=twin) if twin and layer.path == usual else layer for layer in adapters)
    names = [f"{layer.path} {layer.recipe}".lower() for layer in layers]
    if request.reference_image_edge == "auto" and any("ref2v_turbo" in name for name in names):
        request = replace(request, reference_image_edge="match")
    elif request.reference_image_edge == "auto" and any(re.search("pika-h3-flex/| pika$", name) for name in names):
        request = replace(request, reference_image_edge="pika")
    return request, replace(model, for_references=True), layers
