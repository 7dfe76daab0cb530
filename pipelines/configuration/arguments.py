"""The command line: Hydra's grammar, except that prompts and paths need no quoting."""

import argparse
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from components.errors import RequestError
from components.files import decode_text, user_path
from components.request import MAX_PROMPT_FILE_BYTES
from pipelines.configuration.overrides import key_of, quoted, readable

_TEXT_KEYS = re.compile(r"prompt|model\.(keyframe_)?prompt|logger\.(project|entity)|pipeline\.remove")
_FOLDER_KEYS = re.compile(r"output_dir|cache_dir|replay")
_PATH_KEYS = re.compile(
    r"prompt_file|(first|last)_frame|model\.(path|transformer|text_encoder|(audio_)?vae)|adapter(\.layers\.\d+)?\.path"
)


@dataclass(frozen=True)
class Arguments:
    overrides: list[str]
    multirun: bool
    config_dir: str | None
    show_config: bool
    help: bool


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise RequestError(f"{message.capitalize()}. Settings are written key=value; see --help.")


def parse_arguments(argv: Sequence[str]) -> Arguments:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-c", "--cfg", choices=["job"])
    parser.add_argument("-cd", "--config-dir")
    parser.add_argument("--adapter-path", "--lora-path", action="append", default=[])
    parser.add_argument("--adapter-strength")
    parsed = parser.parse_intermixed_args(argv)

    overrides = [*parsed.overrides, *_adapter_aliases(parsed.adapter_path, parsed.adapter_strength, parsed.overrides)]
    overrides = [_protect(override, parsed.multirun) for override in overrides]
    if "prompt" not in map(key_of, overrides):
        overrides = [_with_piped_prompt(override) for override in overrides]
    return Arguments(overrides, parsed.multirun, parsed.config_dir, parsed.cfg is not None, parsed.help)


def _adapter_aliases(paths: list[str], strength: str | None, overrides: list[str]) -> list[str]:
    """The flags that TeleFuser's users know."""
    if len(paths) > 1:
        raise RequestError("--adapter-path takes one file. For several, use adapter=stack with adapter.layers.")
    aliases = [f"adapter.path={path}" for path in paths] + (
        [] if strength is None else [f"adapter.strength={strength}"]
    )
    return ["adapter=lora", *aliases] if paths and "adapter" not in map(key_of, overrides) else aliases


def _protect(override: str, multirun: bool) -> str:
    spelt_key, equals, value = override.partition("=")
    key = key_of(override)
    if not equals and not override.startswith("~"):
        raise RequestError(f'{override!r} is not of the form key=value. Put a prompt in quotes: prompt="a red ball".')
    if not equals or not any(keys.fullmatch(key) for keys in (_TEXT_KEYS, _FOLDER_KEYS, _PATH_KEYS)):
        return override
    if (unwrapped := _unwrap(value)) is not None or _TEXT_KEYS.fullmatch(key):
        return f"{spelt_key}={quoted(value if unwrapped is None else unwrapped)}"
    sweeps = multirun and _PATH_KEYS.fullmatch(key) and not _exists(value)
    paths = value.split(",") if sweeps else [value]
    return f"{spelt_key}=" + ",".join(path if path == "null" else quoted(_unwrap(path) or path) for path in paths)


def _unwrap(value: str) -> str | None:
    """The text inside, if the value is wholly wrapped in Hydra's quotes."""
    if len(value) < 2 or value[0] not in "'\"" or value[-1] != value[0]:
        return None
    try:
        parsed = OverridesParser.create().parse_override(f"key={value}")
    except HydraException:
        return None
    return None if parsed.is_sweep_override() else str(parsed.value())


def _exists(path: str) -> bool:
    try:
        return user_path(path).exists()
    except OSError:  # a long list is too long for a file name
        return False


def _with_piped_prompt(override: str) -> str:
    """A pipe can be read only once, and a sweep reads its prompt file for every job."""
    key, _, path = readable(override).partition("=")
    if key != "prompt_file" or not (path == "-" or (_exists(path) and user_path(path).is_fifo())):
        return override
    data = sys.stdin.buffer.read(MAX_PROMPT_FILE_BYTES + 1) if path == "-" else _read_pipe(user_path(path))
    if len(data) > MAX_PROMPT_FILE_BYTES:
        raise RequestError(f"The piped prompt is past the limit of {MAX_PROMPT_FILE_BYTES:,} bytes.")
    return "prompt=" + quoted(decode_text(data, "The piped prompt").removesuffix("\n"))


def _read_pipe(path: Path) -> bytes:
    with path.open("rb") as pipe:
        return pipe.read(MAX_PROMPT_FILE_BYTES + 1)
