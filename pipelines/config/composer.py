"""This module composes one job's config with Hydra, and tells whether a command is a sweep.

Merging the chosen options takes Hydra a fifth of a second, so that is done once for each set of choices. Each job then
gets a copy, to which Hydra applies the job's other overrides.
"""

import pickle
import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, cast

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from components.system.errors import RequestError
from pipelines.config import hints, hydra_keys
from pipelines.config.folders import SHIPPED_GROUPS, ConfigFolders
from pipelines.config.hydra_internals import CONFIG_NAME, apply_overrides, as_current_job
from pipelines.config.hydra_keys import SweepPlace
from pipelines.config.overrides import (
    CODE_KEYS,
    Tree,
    as_literals,
    flatten,
    is_stable,
    key_of,
    readable,
    to_override,
)
from pipelines.config.settings import Origin, Settings, draw_seed, read_settings

_CONFIG_ERRORS = (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError, RecursionError)
_GROUPS_OF_ONE_SHAPE = ("hardware", "model")  # All their options have the same keys.


@dataclass(frozen=True)
class Composed:
    """Holds the config of one set of choices."""

    tree: Tree  # unresolved, and without the `hydra` node
    hydra: Tree
    choices: dict[str, str | None]
    # The same two as OmegaConf's objects. Unpickling them is several times quicker than copying them.
    pickled_config: bytes
    pickled_hydra: bytes


class Composer:
    """Turns overrides into settings, and remembers what Hydra composed for each set of choices."""

    def __init__(self, config_dir: str | None = None, overrides: Sequence[str] = ()) -> None:
        """Opens the config folders. Of `overrides` it uses only those that extend Hydra's search path."""
        search_path = tuple(override for override in overrides if key_of(override) == "hydra.searchpath")
        self.folders = ConfigFolders(config_dir, search_path)
        self.composed = lru_cache(maxsize=256)(self._compose)
        self.parse = lru_cache(maxsize=4096)(self._parse)
        self._times: dict[object, str] = {}

    def settings(self, overrides: Sequence[str], place: SweepPlace | None = None) -> Settings:
        """Returns the settings of a single run, or with `place` those of one job of a sweep."""
        hydra_keys.refuse_unfollowed_overrides(overrides, is_sweep=place is not None)
        try:
            composed = self.composed(tuple(override for override in overrides if self._is_merged(override)))
            config = pickle.loads(composed.pickled_config)
            apply_overrides([self.parse(override) for override in overrides if not self._is_merged(override)], config)
        except _CONFIG_ERRORS as error:
            raise self.explain(error, overrides) from error
        self._refuse_near_misses(overrides)
        self._drop_keys_of_other_options(config, composed.choices, overrides)
        written = cast(Tree, OmegaConf.to_container(config))
        draws_seed = place is None and written.get("seed") == "random"
        if draws_seed:  # now, since the run's folder may be named after it
            config.seed = written["seed"] = draw_seed()
        if hydra_keys.names_a_folder(composed.hydra) or "${hydra" in str(written):
            with open_dict(config):
                config.hydra = pickle.loads(composed.pickled_hydra)
            hydra_keys.describe_job(config, overrides, place)

        OmegaConf.get_cache(config)["now"] = self._times  # so that `${now:...}` is the same in all of a sweep's jobs
        try:
            with as_current_job(config):
                folder, job_folder = hydra_keys.choose_folders(config, overrides, place)
                resolved = {key: _resolved(config, key) for key in written}
        except OmegaConfBaseException as error:
            raise RequestError(f"Cannot resolve {error.full_key}: {str(error).splitlines()[0]}.") from error

        written["output_dir"] = as_literals(resolved.get("output_dir"))
        origin = Origin(self.folders.config_dir, self.folders.search_path, composed.choices, tuple(overrides))
        settings = read_settings(resolved, _made_stable(written, resolved), origin, folder, job_folder)
        return replace(settings, drew_seed=True) if draws_seed else settings

    def start_command(self) -> None:
        """Lets `${now:...}` read the clock again."""
        self._times = {}

    def keys(self, choices: Sequence[str]) -> list[str]:
        """Returns the dotted keys that a job with these choices of options has."""
        return [key for key, _ in flatten(self.composed(tuple(choices)).tree)]

    def exact(self, settings: Settings) -> Settings:
        """Returns the same request through the standard pipeline, with each lossy option at its exact counterpart."""
        changes = settings.exact | {"pipeline": "generate", "repeats": 1, "reference": False, "preview": False}
        options = {group: str(option) for group, option in changes.items() if group in SHIPPED_GROUPS}
        standard = self.composed(tuple(f"{group}={option}" for group, option in options.items())).tree
        values = {key: value for key, value in changes.items() if key not in options}
        overrides = [*settings.origin.overrides, *(to_override(key, value) for key, value in changes.items())]
        return settings.changed({group: deepcopy(standard[group]) for group in options} | values, options, overrides)

    def explain(self, error: Exception, overrides: Sequence[str]) -> RequestError:
        key = hints.key_that_hydra_missed(error)
        return self._unknown_key(key, overrides) if key else hints.in_plain_words(error)

    def _is_merged(self, override: str) -> bool:
        """Says whether an override chooses an option or sets one of Hydra's own keys."""
        key = key_of(override).partition("@")[0]
        if key.startswith("hydra.") or "/" in key:
            return True
        return key in self.folders.groups and not override.partition("=")[2].startswith("{")

    def _parse(self, override: str) -> Override:
        return OverridesParser.create(config_loader=self.folders.loader).parse_overrides([override])[0]

    def _compose(self, overrides: tuple[str, ...]) -> Composed:
        words = [self._spelt_for_hydra(override, overrides) for override in overrides]
        words = [*self.folders.search_path, *(word for word in words if word not in self.folders.search_path)]
        try:
            config = self.folders.loader.load_configuration(CONFIG_NAME, words, RunMode.RUN, from_shell=False)
        except _CONFIG_ERRORS as error:
            raise self.explain(error, overrides) from error
        tree = cast(Tree, OmegaConf.to_container(config))
        hydra, hydra_node = tree.pop("hydra"), config.hydra
        hydra_keys.refuse_unfollowed_keys(hydra)
        with open_dict(config):
            del config["hydra"]
        chosen = {group: option for group, option in hydra["runtime"]["choices"].items() if "hydra/" not in group}
        choices = {group: chosen.get(group) for group in SHIPPED_GROUPS} | chosen
        return Composed(tree, hydra, choices, pickle.dumps(config), pickle.dumps(deepcopy(hydra_node)))

    def _spelt_for_hydra(self, override: str, overrides: tuple[str, ...]) -> str:
        """Returns the choice of an option as Hydra wants it, and refuses an option that does not exist.

        Hydra wants a `+` before a group that is not chosen yet, and none otherwise. We take either.
        """
        group, (_, _, option) = key_of(override), override.partition("=")
        is_choice = group in (*self.folders.groups, "hydra/launcher", "hydra/sweeper")
        if not is_choice or override.startswith("~") or "," in option:
            return override
        if option != "null" or group not in ("experiment", *self.folders.groups[len(SHIPPED_GROUPS) :]):
            hints.require_option(group, option, self.folders.options(group))
        if group == "experiment":
            option = self._experiment_for_hardware(option, overrides)
        if group in SHIPPED_GROUPS or "/" in group:
            return f"{group}={option}"
        shipped_choices = tuple(other for other in overrides if key_of(other) in SHIPPED_GROUPS)
        return f"{group}={option}" if group in self.composed(shipped_choices).choices else f"+{group}={option}"

    def _experiment_for_hardware(self, experiment: str, overrides: tuple[str, ...]) -> str:
        """Returns the experiment's version for the chosen hardware, such as `fastest_apple_silicon`, if it has one."""
        chosen = {key_of(override): override.partition("=")[2] for override in overrides}
        version = f"{experiment}_{chosen.get('hardware')}"
        return version if version in self.folders.options("experiment") else experiment

    def _drop_keys_of_other_options(
        self, config: DictConfig, choices: dict[str, str | None], overrides: Sequence[str]
    ) -> None:
        """Deletes the keys that belong to options which this job does not use.

        An experiment or a sweep may set a key of an option that this job does not use. The key goes with its option.
        """
        forced = {key_of(override).partition(".")[0] for override in overrides if override.startswith("++")}
        replaced = {key_of(override) for override in overrides} if choices["experiment"] else set()
        added = {key_of(override) for override in overrides if re.match(r"\+\w", override)}
        groups = (forced | replaced) & set(SHIPPED_GROUPS) - {*_GROUPS_OF_ONE_SHAPE, "pipeline", "experiment"}
        for group in groups & config.keys():
            wanted = {*self.keys([f"{group}={choices[group]}"]), *added}
            for name in list(config[group]):
                if name not in CODE_KEYS and f"{group}.{name}" not in wanted and self._option_with(f"{group}.{name}"):
                    with open_dict(config):
                        del config[group][name]

    def _refuse_near_misses(self, overrides: Sequence[str]) -> None:
        """Refuses an added key that looks like a misspelt setting.

        A new key changes nothing unless a stage reads it, so one that was meant to change the run must not pass.
        """
        for key in (key_of(override) for override in overrides if override.startswith("+")):
            known = [*self.folders.groups, *self.keys([])]
            is_new = key not in known and re.split("[./@]", key)[0] not in (*self.folders.groups, "hydra")
            if is_new and hints.is_near_miss(key, known):
                raise self._unknown_key(key, overrides)

    def _unknown_key(self, key: str, overrides: Sequence[str]) -> RequestError:
        if option := self._option_with(key):
            return RequestError(f"{key} belongs to another option of its group. Add {option}.")
        if key.startswith("hardware.placement.") and "hardware.placement" in map(key_of, overrides):
            return RequestError("hardware.placement sets all three models at once. Give it, or each model's own key.")
        choices = [override for override in overrides if key_of(override) in self.folders.groups]
        return hints.unknown_key(key, [*self.folders.groups, *self.keys(choices)])

    def _option_with(self, key: str) -> str | None:
        """Returns the override that chooses an option which has this key."""
        group, dot, _ = key.partition(".")
        if not dot or group not in self.folders.groups or group in _GROUPS_OF_ONE_SHAPE:
            return None
        options = sorted(self.folders.options(group), key=lambda option: option != "lora")  # the most general one
        return next((f"{group}={option}" for option in options if key in self.keys([f"{group}={option}"])), None)


def hydra_overrides(overrides: Sequence[str]) -> list[str]:
    """Returns the overrides that affect Hydra's own config. An experiment that is not swept is one of them."""
    return [
        override
        for override in overrides
        if key_of(override).startswith(("hydra.", "hydra/")) or _is_one_experiment(override)
    ]


def hydra_config(composer: Composer, overrides: Sequence[str]) -> Tree:
    return composer.composed(tuple(hydra_overrides(overrides))).hydra


def is_sweep(composer: Composer, overrides: Sequence[str]) -> bool:
    """Says whether a command without `-m` is a sweep all the same."""
    if not {"experiment", "hydra.mode", "requests"} & set(map(key_of, overrides)):
        return False  # which spares an ordinary command a second composition
    pipeline = tuple(word for word in overrides if key_of(word) == "pipeline" or _is_one_experiment(word))
    if not any("," in word for word in pipeline) and composer.composed(pipeline).tree["pipeline"].get("takes_requests"):
        return False  # its driver reads the list itself
    return hydra_config(composer, overrides)["mode"] == RunMode.MULTIRUN or bool(request_list_path(composer, overrides))


def request_list_path(composer: Composer, overrides: Sequence[str]) -> str | None:
    """Returns the path that `requests` has on the command line, or else in the experiment."""
    typed = [readable(override.partition("=")[2]) for override in overrides if key_of(override) == "requests"]
    path = typed[-1] if typed else composer.composed(tuple(filter(_is_one_experiment, overrides))).tree["requests"]
    return None if path in (None, "null") else str(path)


def _is_one_experiment(override: str) -> bool:
    return key_of(override) == "experiment" and not {",", "("} & set(override)


def _resolved(config: DictConfig, key: str) -> object:
    value = config[key]
    return OmegaConf.to_container(value, resolve=True, throw_on_missing=True) if OmegaConf.is_config(value) else value


def _made_stable(written: Any, resolved: Any) -> Any:
    """Returns the config as it is written, but with the values of interpolations that depend on the time or the job.

    References to other keys stay, so that a replay with another `model` also gets that model's adapter.
    """
    if isinstance(written, dict):
        return {key: _made_stable(item, resolved[key]) for key, item in written.items()}
    if isinstance(written, list):
        return [_made_stable(*pair) for pair in zip(written, resolved, strict=True)]
    is_fleeting = isinstance(written, str) and "${" in written and not is_stable(written)
    return as_literals(resolved) if is_fleeting else written
