"""This module answers the flags that run no job, such as `--help`, `--version` and `--cfg`."""

import re
from argparse import Namespace

import yaml

from components.system.errors import RequestError
from components.system.machine import versions
from pipelines.cli.arguments import Arguments
from pipelines.config.composer import Composer
from pipelines.config.folders import SHIPPED_FOLDER
from pipelines.config.hydra_internals import CONFIG_NAME, application
from pipelines.config.hydra_keys import SweepPlace
from pipelines.runs.job import program


def print_about(arguments: Arguments) -> None:
    """Prints the version, the help, or what shell completion asks for."""
    folders = arguments.composer.folders
    if arguments.flags.version:
        print(f"h3run {versions().get('h3run', '(not installed)')}")
    elif arguments.flags.help:
        groups = "\n".join(f"  {group:<13} {', '.join(folders.options(group))}" for group in folders.groups)
        print((SHIPPED_FOLDER / "help.txt").read_text().format(program=program(), groups=groups), end="")
    elif re.fullmatch(r"(install|uninstall|query)=(bash|zsh|fish)", " ".join(arguments.words)):
        application(folders.loader).shell_completion(CONFIG_NAME, arguments.words)
    else:
        raise RequestError(f'For bash, zsh or fish, write for example: eval "$({program()} -sc install=bash)"')


def print_config(composer: Composer, flags: Namespace, overrides: list[str]) -> None:
    settings = composer.settings(overrides, SweepPlace() if flags.multirun else None)
    hydra = application(composer.folders.loader)
    if flags.info:
        hydra.show_info(flags.info, CONFIG_NAME, overrides)
    elif (flags.cfg, flags.package, flags.resolve) == ("job", None, False):
        print(yaml.safe_dump(settings.values, sort_keys=False, allow_unicode=True), end="")
    else:
        hydra.show_cfg(CONFIG_NAME, overrides, flags.cfg, flags.package, flags.resolve)
