"""Composing the config with Hydra, with errors that suggest what was meant.

This uses Hydra's loader directly, because its decorator and its `compose` both take over global state, and the program
that calls `render()` may be a Hydra application itself.
"""

import codecs
import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from components.errors import RequestError, ResourceError
from components.files import user_path
from pipelines.configuration.overrides import GROUPS, INTERNAL_KEYS, ROOT, flatten, key_of, readable, register_resolvers
from pipelines.configuration.settings import Settings, read_settings

CONFIG_NAME = "config"


class Composer:
    def __init__(self, config_dir: str | None = None) -> None:
        register_resolvers()
        self.config_dir = config_dir and str(user_path(config_dir))
        self.folders = [ROOT / "conf"]
        search_path = create_config_search_path(str(self.folders[0]))
        if self.config_dir:
            if not Path(self.config_dir).is_dir():
                raise RequestError(f"--config-dir {config_dir} is not a folder.")
            self.folders.append(Path(self.config_dir))
            search_path.prepend("command-line", f"file://{self.config_dir}", SearchPathQuery(provider="schema"))
        self.loader = ConfigLoaderImpl(search_path)

    def options(self, group: str) -> list[str]:
        return self.loader.get_group_options(group)

    def settings(self, overrides: Sequence[str]) -> Settings:
        try:
            config = self.compose(overrides)
            return self.typed(config, config.hydra.runtime.choices, overrides)
        except RequestError as error:
            raise RequestError(f"{error}{self._encoding_hint()}") from error

    def typed(self, config: DictConfig, choices: Mapping[str, str | None], overrides: Sequence[str]) -> Settings:
        """A preset or a sweep may set a key of an option that this job does not use. The key goes with its option."""
        forced = {key_of(override).partition(".")[0] for override in overrides if override.startswith("++")}
        replaced = set(map(key_of, overrides)) if choices["experiment"] else set()
        added = {key_of(override) for override in overrides if re.match(r"\+\w", override)}
        for group in (forced | replaced) & {"adapter", "quantization", "scheduler", "vsa", "logger"}:
            own = self.keys([f"{group}={choices[group]}"])
            for name in list(config[group]):
                key = f"{group}.{name}"
                if name not in INTERNAL_KEYS and key not in own and key not in added and self._option_with(key):
                    with open_dict(config):
                        del config[group][name]
        return read_settings(config, choices, overrides, self.config_dir)

    def compose(self, overrides: Sequence[str]) -> DictConfig:
        self._check_options(overrides)
        try:
            return self.loader.load_configuration(CONFIG_NAME, list(overrides), RunMode.RUN, from_shell=False)
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
            raise self._explain(error, overrides) from error

    def expand(self, overrides: Sequence[str]) -> list[list[str]]:
        """Each job's overrides, in the order in which Hydra's sweeper numbers them."""
        try:
            parsed = OverridesParser.create(config_loader=self.loader).parse_overrides(list(overrides))
            jobs = BasicSweeper.split_arguments(parsed, None)[0]
        except HydraException as error:
            raise self._explain(error, overrides) from error
        if not jobs:
            raise RequestError("The sweep has no jobs: one of its ranges is empty.")
        return jobs

    def for_every_job(self, overrides: Sequence[str]) -> list[str]:
        """Lets a sweep set a key that only some of its options have, as in `adapter=none,lora adapter.path=...`."""
        choices = {tuple(own for own in job if key_of(own) in GROUPS) for job in self.expand(overrides)}
        keys = [set(self.keys(chosen)) for chosen in choices] if len(choices) > 1 else [set()]
        partial = set.union(*keys) - set.intersection(*keys)
        return [f"++{override}" if override.partition("=")[0] in partial else override for override in overrides]

    def _check_options(self, overrides: Sequence[str]) -> None:
        for group, _, value in (override.partition("=") for override in overrides):
            if group not in (*GROUPS, "hydra/launcher") or "," in value or f"{group}={value}" == "experiment=null":
                continue
            options = self.options(group)
            if group == "hydra/launcher" and re.search("slurm|submitit", value) and "submitit_slurm" not in options:
                raise ResourceError(f"{group}={value} needs Submitit. Install it with: pip install '.[slurm]'")
            if value not in options:
                value = readable(value)
                raise RequestError(
                    f"{group}={value} is not an option.{_nearest(value, options)} Choose from: {', '.join(options)}."
                )

    def _explain(self, error: Exception, overrides: Sequence[str]) -> RequestError:
        message = " ".join(str(error).split())
        if isinstance(error, OverrideParseException):
            return RequestError(
                f"Cannot read {readable(error.override)!r}. Lists are written [1,2]; put other text in single quotes."
            )
        if found := re.match(r"Ambiguous value for argument '(.*?)' ", message):
            return RequestError(
                f"{readable(found[1])} has several values. Add -m to sweep over them, or write a list as [1,2]."
            )
        if found := re.match(r"Could not override '([^']+)'", message):
            return self._unknown_key(found[1], overrides)
        if isinstance(error, yaml.YAMLError | UnicodeError):
            return RequestError(f"A config file is not valid UTF-8 YAML: {message}.")
        return RequestError(f"The config cannot be composed: {readable(message)}")

    def _unknown_key(self, key: str, overrides: Sequence[str]) -> RequestError:
        chosen = [override for override in overrides if key_of(override) in GROUPS]
        if option := self._option_with(key):
            return RequestError(f"{key} belongs to another option of its group. Add {option}.")
        if key.startswith("hardware.placement.") and "hardware.placement" in map(key_of, overrides):
            return RequestError("hardware.placement sets all three models at once. Give it, or each model's own key.")
        known = [*GROUPS, *self.keys(chosen)]
        endings = [name for name in known if name.endswith(f".{key}") and not name.startswith("model.")]
        return RequestError(
            f"There is no setting {key!r}.{_nearest(endings[0] if endings else key, known)} See --help."
        )

    def _option_with(self, key: str) -> str | None:
        group, dot, _ = key.partition(".")
        if not dot or group not in GROUPS or group in ("hardware", "model"):  # their options all have the same keys
            return None
        options = sorted(self.options(group), key=lambda option: option != "lora")
        return next((f"{group}={option}" for option in options if key in self.keys([f"{group}={option}"])), None)

    def keys(self, overrides: Sequence[str]) -> list[str]:
        config = self.compose(overrides)
        content = OmegaConf.to_container(config)
        assert isinstance(content, dict)
        return [key for key, _ in flatten({str(name): value for name, value in content.items() if name != "hydra"})]

    def _encoding_hint(self) -> str:
        """Hydra reads only UTF-8, and misses a `# @package` line that follows a byte-order mark."""
        for file in (file for folder in self.folders for file in sorted(folder.glob("*/*.yaml"))):
            data = file.read_bytes()
            if data.startswith(codecs.BOM_UTF8) or b"\0" in data or "\ufffd" in data.decode(errors="replace"):
                return f" The cause may be the encoding of {file}: save it as UTF-8 without a byte-order mark."
        return ""


def _nearest(word: str, known: Iterable[str]) -> str:
    return "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(word, list(known), n=1, cutoff=0.5))
