"""The composed config as typed objects. Past this point nothing sees Hydra."""

import inspect
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

import platformdirs

from components.backend import WeightFormat
from components.errors import RequestError
from components.files import user_path
from components.h3.attention import AttentionPolicy
from components.h3.schedule import Scheduler
from components.hardware import Hardware
from components.request import RequestSettings
from components.tracking.loggers import Logger
from components.weights.adapters.settings import AdapterLayer
from components.weights.cache.store import Cache
from components.weights.model import ModelSettings
from pipelines.configuration.overrides import GROUPS, flatten, readable
from pipelines.configuration.stages import read_stage
from pipelines.configuration.typing import import_target, instantiate, typed
from pipelines.graph import Stage

Tree = dict[str, Any]  # a config, or a part of one, as plain values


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
    options: str | None = None  # a dataclass that checks the options, in place of the format's own class


@dataclass(frozen=True)
class Quantization:
    name: str
    needs: Needs
    target: str | None
    options: dict[str, object]

    def check(self, dtype: str) -> None:
        self._build(self.needs.options or self.target or "components.quantization.NoOptions", dtype)

    def build(self, dtype: str) -> WeightFormat | None:
        weight_format: WeightFormat | None = self._build(self.target, dtype) if self.target else None
        getattr(weight_format, "check", lambda: None)()
        return weight_format

    def _build(self, target: str, dtype: str) -> Any:
        kind = import_target(target)
        options = self.options | ({"dtype": dtype} if "dtype" in inspect.signature(kind).parameters else {})
        return typed(kind, options, "quantization.")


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
    stages: tuple[Stage, ...]
    driver: str  # the function that feeds the session
    exact: dict[str, object]  # the settings that take each lossy option to its exact counterpart
    # How these were arrived at, for the run's folder:
    choices: dict[str, str | None]
    overrides: list[str]
    values: dict[str, object]  # resolved, by dotted key
    unresolved: Tree
    config_dir: str | None


def read_settings(
    resolved: Tree, unresolved: Tree, choices: Mapping[str, str | None], overrides: Sequence[str], folder: str | None
) -> Settings:
    groups = [name for name in GROUPS if name != "experiment"]
    for name in groups:
        if not isinstance(resolved.get(name), dict):
            raise RequestError(f"The group {name} needs one of its options. See --help.")
    request_keys = {field.name for field in fields(RequestSettings)}
    quantization = {"exact": "none"} | resolved["quantization"]
    exact: dict[str, object] = {}
    for name, group in ({name: resolved[name] for name in groups} | {"quantization": quantization}).items():
        counterpart = group.get("exact", {})  # another option of the group, or values for some of its keys
        exact |= {name: counterpart} if isinstance(counterpart, str) else dict(flatten(counterpart, f"{name}."))
    return Settings(
        request=typed(RequestSettings, {key: resolved[key] for key in request_keys & resolved.keys()}),
        run=typed(RunSettings, {key: resolved[key] for key in resolved.keys() - request_keys - set(groups)}),
        model=instantiate(resolved["model"], "model"),
        adapters=instantiate(resolved["adapter"], "adapter").layers,
        quantization=Quantization(
            str(choices["quantization"]),
            typed(Needs, quantization.get("needs", {}), "quantization.needs."),
            quantization.get("_target_"),
            dict(flatten(quantization)),
        ),
        scheduler=instantiate(resolved["scheduler"], "scheduler"),
        attention=instantiate(resolved["vsa"], "vsa"),
        hardware=instantiate(resolved["hardware"], "hardware"),
        logger=instantiate(resolved["logger"], "logger"),
        stages=tuple(read_stage(name, node) for name, node in resolved["pipeline"].get("stages", {}).items() if node),
        driver=resolved["pipeline"].get("driver", "pipelines.drivers.single.run_job"),
        exact=exact,
        choices={group: choices.get(group) for group in GROUPS},
        overrides=[readable(override) for override in overrides],
        values=dict(flatten(resolved)),
        unresolved=unresolved,
        config_dir=folder,
    )
