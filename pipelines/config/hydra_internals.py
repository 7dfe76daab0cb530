"""Only this module uses Hydra's private names. The tests hold each of them to Hydra's public API.

Hydra's decorator and its `compose` both take over global state, and the program that calls `render()` may be a Hydra
application itself.
"""

import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig

from components.system.errors import RequestError

CONFIG_NAME = "config"
_HYDRA_CONFIG_LOCK = threading.RLock()


class _Repository(ConfigRepository):
    """Finds a file's `# @package` line where Hydra misses it: after `---`, or after a byte-order mark."""

    def load_config(self, config_path: str) -> ConfigResult | None:
        try:
            result = super().load_config(config_path)
        except UnicodeError as error:
            raise RequestError(f"Cannot read {config_path.removesuffix('.yaml')}.yaml: save it as UTF-8.") from error
        if result is not None and result.header.get("package") is None and result.path.startswith("file://"):
            file = Path(result.path.removeprefix("file://"), f"{config_path.removesuffix('.yaml')}.yaml")
            stated = re.search(rb"^\W*#\s*@package\s+(\S+)", file.read_bytes(), re.MULTILINE)
            if stated:
                result.header["package"] = stated[1].decode()
            elif config_path.startswith("experiment/"):  # an experiment can mean nothing else
                result.header["package"] = "_global_"
        return result


def open_loader(shipped_folder: str, users_folder: str | None) -> ConfigLoader:
    search_path = create_config_search_path(shipped_folder)
    if users_folder:
        search_path.prepend("command-line", f"file://{users_folder}", SearchPathQuery(provider="schema"))
    loader = ConfigLoaderImpl(search_path)
    loader.repository = _Repository(search_path)
    return loader


def option_file(loader: ConfigLoader, group: str, option: str) -> DictConfig | None:
    """Returns one option's file as it is written, without the files that it includes."""
    assert isinstance(loader, ConfigLoaderImpl)
    result = loader.repository.load_config(f"{group}/{option}")
    return result.config if result and isinstance(result.config, DictConfig) else None


def apply_overrides(overrides: list[Override], config: DictConfig) -> None:
    """Sets, adds and deletes values, as Hydra does after it has merged the chosen options."""
    ConfigLoaderImpl.validate_sweep_overrides_legal(overrides, RunMode.RUN, from_shell=False)
    ConfigLoaderImpl._apply_overrides_to_config(overrides, config)


@contextmanager
def as_current_job(config: DictConfig) -> Iterator[None]:
    """Lets `${hydra:...}` read this config's `hydra` node, and then gives a calling application its own back."""
    with _HYDRA_CONFIG_LOCK:
        holder = HydraConfig.instance()
        before, holder.cfg = holder.cfg, config  # type: ignore[assignment]
        try:
            yield
        finally:
            holder.cfg = before


def application(loader: ConfigLoader) -> Hydra:
    """Returns what serves `--cfg`, `--info`, shell completion, and the sweepers and launchers of plugins."""
    return Hydra("h3run", loader)


def split_sweep(loader: ConfigLoader, overrides: Sequence[str]) -> list[list[str]]:
    """Returns each job's overrides, in the order in which Hydra's sweeper numbers them."""
    parsed = OverridesParser.create(config_loader=loader).parse_overrides(list(overrides))
    return BasicSweeper.split_arguments(parsed, None)[0]
