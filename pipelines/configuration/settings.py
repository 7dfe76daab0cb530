"""The composed config as typed objects. Past this point nothing sees Hydra."""

import inspect
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache
from importlib import import_module
from typing import Any, Literal

import platformdirs
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import TypeAdapter, ValidationError

from components.backend import WeightFormat
from components.errors import RequestError
from components.files import user_path
from components.h3.attention import AttentionPolicy
from components.h3.schedule import Scheduler
from components.hardware import Hardware
from components.tracking.loggers import Logger
from components.weights.adapters.settings import AdapterLayer
from components.weights.cache.store import Cache
from components.weights.model import ModelSettings
from pipelines.configuration.overrides import GROUPS, flatten, readable
from pipelines.graph import Graph, Stage
from pipelines.request import RequestSettings

JOB_INPUTS = ("settings", "plan", "engine", "log")


@dataclass(frozen=True)
class RunSettings:
    output_dir: str | None
    cache_dir: str | None
    replay: str | None
    dry_run: bool
    progress: Literal["bar", "json", "none"]
    repeats: int
    reference: bool
    weight_cache: bool
    prompt_cache: bool
    keep_loaded: bool

    def __post_init__(self) -> None:
        if self.repeats < 1:
            raise RequestError(f"repeats must be at least 1, not {self.repeats}.")

    @property
    def cache(self) -> Cache:
        folder = self.cache_dir or os.environ.get("H3RUN_CACHE_DIR") or platformdirs.user_cache_dir("h3run")
        return Cache(user_path(folder))


@dataclass(frozen=True)
class Needs:
    """What planning must know of a quantization, without importing the framework that carries it out."""

    backend: Literal["torch", "mlx"] | None = None
    bits_per_weight: float | None = None
    width_multiple: int = 1
    min_capability: float = 0.0
    cuda_only: bool = False


@dataclass(frozen=True)
class Quantization:
    name: str
    needs: Needs
    target: str | None
    options: dict[str, Any]

    def build(self, dtype: str) -> WeightFormat | None:
        if self.target is None:
            return None
        kind = _import(self.target)
        options = self.options | ({"dtype": dtype} if "dtype" in inspect.signature(kind).parameters else {})
        weight_format: WeightFormat = _typed(kind, options, "quantization.")
        getattr(weight_format, "check", lambda: None)()
        return weight_format


@dataclass(frozen=True)
class Settings:
    request: RequestSettings
    run: RunSettings
    model: ModelSettings
    adapters: tuple[AdapterLayer, ...]
    quantization: Quantization
    scheduler: Scheduler
    attention: AttentionPolicy
    hardware: Hardware
    logger: Logger
    task: Literal["generate", "decode", "convert", "tool"]
    graph: Graph
    # How these were arrived at, for the run's folder:
    choices: dict[str, str | None]
    overrides: list[str]
    values: dict[str, Any]  # resolved, by dotted key
    unresolved: dict[str, Any]
    config_dir: str | None


def read_settings(
    config: DictConfig, choices: Mapping[str, str | None], overrides: Sequence[str], config_dir: str | None
) -> Settings:
    own = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    try:
        resolved, unresolved = (_plain(own, resolve) for resolve in (True, False))
    except OmegaConfBaseException as error:
        raise RequestError(f"Cannot resolve {error.full_key}: {str(error).splitlines()[0]}.") from error
    groups = {name: resolved.get(name) for name in GROUPS if name != "experiment"}
    for name, group in groups.items():
        if not isinstance(group, dict):
            raise RequestError(f"The group {name} needs one of its options. See --help.")
    request_keys = {field.name for field in fields(RequestSettings)}
    quantization, pipeline = dict(resolved["quantization"]), resolved["pipeline"]
    return Settings(
        request=_typed(RequestSettings, {key: resolved[key] for key in request_keys & resolved.keys()}),
        run=_typed(RunSettings, {key: resolved[key] for key in resolved.keys() - request_keys - groups.keys()}),
        model=_instantiate(resolved, "model"),
        adapters=_instantiate(resolved, "adapter").layers,
        quantization=Quantization(
            str(choices["quantization"]),
            _typed(Needs, quantization.pop("needs", {}), "quantization.needs."),
            quantization.pop("_target_", None),
            quantization,
        ),
        scheduler=_instantiate(resolved, "scheduler"),
        attention=_instantiate(resolved, "vsa"),
        hardware=_instantiate(resolved, "hardware"),
        logger=_instantiate(resolved, "logger"),
        task=_typed(Literal["generate", "decode", "convert", "tool"], pipeline.get("task"), "pipeline.task"),
        graph=Graph([_stage(name, node) for name, node in pipeline.get("stages", {}).items() if node], JOB_INPUTS),
        choices={group: choices.get(group) for group in GROUPS},
        overrides=[readable(override) for override in overrides],
        values=dict(flatten(resolved)),
        unresolved=unresolved,
        config_dir=config_dir,
    )


def _plain(config: DictConfig, resolve: bool) -> dict[str, Any]:
    content = OmegaConf.to_container(config, resolve=resolve)
    assert isinstance(content, dict)
    return {str(key): value for key, value in content.items()}


def _stage(name: str, node: dict[str, Any]) -> Stage:
    constants = {key: value for key, value in node.items() if key not in ("_target_", "reads")}
    reads = _typed(dict[str, str], node.get("reads", {}), f"pipeline.stages.{name}.reads.")
    return Stage(name, _import(node.get("_target_")), reads, constants)


def _instantiate(resolved: dict[str, Any], group: str) -> Any:
    """Hydra's own `instantiate` checks no types, and would interpolate resolved text a second time."""
    arguments = dict(resolved[group])
    return _typed(_import(arguments.pop("_target_", None)), arguments, f"{group}.")


def _import(target: object) -> Callable[..., Any]:
    module, _, name = str(target).rpartition(".")
    try:
        found: Callable[..., Any] = getattr(import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise RequestError(f"_target_: {target} cannot be imported ({error}). Is its folder on PYTHONPATH?") from error
    return found


def _typed(kind: Any, values: object, prefix: str = "") -> Any:
    try:
        text = json.dumps(values, ensure_ascii=False).encode()
        return _validator(kind).validate_json(text, strict=True, extra="forbid")
    except UnicodeEncodeError as error:
        raise RequestError("A prompt or path is not valid UTF-8. Retype it, or rename the file.") from error
    except ValidationError as error:
        fault = error.errors()[0]
        key = prefix + ".".join(str(part) for part in fault["loc"] if str(part).islower() or isinstance(part, int))
        if fault["type"] in ("unexpected_keyword_argument", "extra_forbidden"):
            raise RequestError(f"There is no setting {key!r}. See --help.") from error
        raise RequestError(f"{key}={fault['input']!r} is wrong: {fault['msg'].lower()}.") from error


@cache
def _validator(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
