"""Composing the config with Hydra, with errors that suggest what was meant.

This uses Hydra's loader directly, because its decorator and its `compose` both take over global state, and the program
that calls `render()` may be a Hydra application itself.
"""

import codecs
import difflib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from components.errors import RequestError, ResourceError
from pipelines.configuration.overrides import GROUPS, ROOT, flatten, key_of, readable, register_resolvers
from pipelines.configuration.settings import Settings, read_settings

CONFIG_NAME = "config"


class Composer:
    def __init__(self, config_dir: str | None = None) -> None:
        register_resolvers()
        self.config_dir = config_dir and str(Path(config_dir).expanduser().absolute())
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
            return read_settings(config, config.hydra.runtime.choices, overrides, self.config_dir)
        except RequestError as error:
            raise RequestError(f"{error}{self._encoding_hint()}") from error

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
            return BasicSweeper.split_arguments(parsed, None)[0]
        except HydraException as error:
            raise self._explain(error, overrides) from error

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
        group = key.partition(".")[0]
        for option in self.options(group) if group in GROUPS and key != group else ():
            if key in self.keys([*chosen, f"{group}={option}"]) and not (group == "adapter" and option < "lora"):
                return RequestError(f"{key} belongs to another option of its group. Add {group}={option}.")
        known = [*GROUPS, *self.keys(chosen)]
        endings = [name for name in known if name.endswith(f".{key}") and not name.startswith("model.")]
        return RequestError(
            f"There is no setting {key!r}.{_nearest(endings[0] if endings else key, known)} See --help."
        )

    def keys(self, overrides: list[str]) -> list[str]:
        config = self.loader.load_configuration(CONFIG_NAME, overrides, RunMode.RUN, from_shell=False)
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
