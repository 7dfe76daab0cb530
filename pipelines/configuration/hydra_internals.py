"""Every private name of Hydra's that h3run uses. tests/pipelines/test_structure.py holds each to the public API.

Hydra's decorator and its `compose` both take over global state, and the program that calls `render()` may be a Hydra
application itself.
"""

from collections.abc import Callable, Sequence

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig

CONFIG_NAME = "config"


def open_loader(own_folder: str, users_folder: str | None) -> ConfigLoader:
    search_path = create_config_search_path(own_folder)
    if users_folder:
        search_path.prepend("command-line", f"file://{users_folder}", SearchPathQuery(provider="schema"))
    return ConfigLoaderImpl(search_path)


def split_sweep(loader: ConfigLoader, overrides: Sequence[str]) -> list[list[str]]:
    """Each job's overrides, in the order in which Hydra's sweeper numbers them."""
    parsed = OverridesParser.create(config_loader=loader).parse_overrides(list(overrides))
    return BasicSweeper.split_arguments(parsed, None)[0]


def multirun(loader: ConfigLoader, task: Callable[[DictConfig], None], overrides: Sequence[str]) -> None:
    Hydra("h3run", loader).multirun(CONFIG_NAME, task, list(overrides), with_log_configuration=False)
