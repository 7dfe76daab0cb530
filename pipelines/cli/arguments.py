"""This module parses the command line. It follows Hydra's grammar, except that prompts and paths need no quoting."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from hydra.core.override_parser.types import Quote, QuotedString

from components.request.prompt import MAX_PROMPT_FILE_BYTES
from components.system.errors import RequestError
from components.system.files import decode_text, exists, user_path
from pipelines.config.composer import Composer
from pipelines.config.folders import SHIPPED_GROUPS
from pipelines.config.overrides import key_of, protect, quoted, readable


@dataclass(frozen=True)
class Arguments:
    words: list[str]  # the settings as they were typed
    flags: argparse.Namespace
    composer: Composer  # for the config folders that they name

    @property
    def overrides(self) -> list[str]:
        return self.as_overrides(self.flags.multirun)

    def as_overrides(self, multirun: bool) -> list[str]:
        return [protect(word, self.composer.folders.kind_of, multirun) for word in self.words]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise RequestError(f"{message.capitalize()}. Settings are written key=value; see --help.")


def parse_arguments(argv: Sequence[str]) -> Arguments:
    """Separates the flags from the settings, and opens the config folders that they name."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("words", nargs="*")
    for names in (
        ("-h", "--help"),
        ("-m", "--multirun"),
        ("-sc", "--shell-completion"),
        ("--resolve",),
        ("--version",),
    ):
        parser.add_argument(*names, action="store_true")
    parser.add_argument("-c", "--cfg", choices=["job", "hydra", "all"])
    parser.add_argument("-p", "--package")
    topics = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
    parser.add_argument("-i", "--info", nargs="?", const="all", choices=topics)
    parser.add_argument("-cd", "--config-dir")
    parser.add_argument("--adapter-path", "--lora-path", action="append", default=[])
    parser.add_argument("--adapter-strength")
    flags = parser.parse_intermixed_args(argv)
    if (flags.package or flags.resolve) and not flags.cfg:
        raise RequestError("--package and --resolve go with --cfg job.")

    composer = Composer(flags.config_dir, flags.words)
    words = [word.lstrip("+") if key_of(word) in SHIPPED_GROUPS else word for word in flags.words]
    words += _adapter_aliases(flags.adapter_path, flags.adapter_strength, words)
    if "prompt" not in map(key_of, words):
        words = [_with_piped_prompt(word, composer) if key_of(word) == "prompt_file" else word for word in words]
    return Arguments(words, flags, composer)


def _adapter_aliases(paths: list[str], strength: str | None, words: list[str]) -> list[str]:
    """Translates the flags that TeleFuser's users know. If something else chooses the adapter, they stack on it."""
    if len(paths) > 1:
        raise RequestError("--adapter-path takes one file. For several, use adapter=stack with adapter.layers.")
    keys = set(map(key_of, words))
    chooses_other_option = "adapter=lora" not in words and bool(keys & {"adapter", "experiment", "replay"})
    if paths and ("adapter.path" in keys or chooses_other_option):
        layers = (f"[{{path:{quoted(paths[0])},strength:{value}}}]" for value in (strength or "1.0").split(","))
        return [f"extra_adapters={','.join(layers)}"]
    aliases = ["adapter=lora"] if paths and "adapter=lora" not in words else []
    aliases += [f"adapter.path={path}" for path in paths]
    return aliases if strength is None else [*aliases, f"adapter.strength={strength}"]


def _with_piped_prompt(word: str, composer: Composer) -> str:
    """Reads a prompt file that is a pipe now: it can be read only once, and a sweep reads the file for every job."""
    path = readable(protect(word, composer.folders.kind_of, multirun=False)).partition("=")[2]
    if path != "-" and not (exists(path) and user_path(path).is_fifo()):
        return word
    data = sys.stdin.buffer.read(MAX_PROMPT_FILE_BYTES + 1) if path == "-" else _read_pipe(user_path(path))
    if len(data) > MAX_PROMPT_FILE_BYTES:
        raise RequestError(f"The piped prompt is past the limit of {MAX_PROMPT_FILE_BYTES:,} bytes.")
    text = decode_text(data, "The piped prompt").removesuffix("\n")
    return "prompt=" + QuotedString(text, Quote.single).with_quotes()


def _read_pipe(path: Path) -> bytes:
    with path.open("rb") as pipe:
        return pipe.read(MAX_PROMPT_FILE_BYTES + 1)
