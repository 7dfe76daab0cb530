"""This module writes values and typed words as Hydra overrides, so that users' text arrives byte for byte.

Text is percent-encoded into a call of the `text` resolver. That form survives multirun, the saved config and Submitit,
which backslash escaping does not. `protect` does this for one word of the command line.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import QuotedString
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from omegaconf import OmegaConf

from components.system.errors import RequestError
from components.system.fields import Kind
from components.system.files import exists, user_path

ROOT = Path(__file__).resolve().parents[2]
# These say which code runs, and how it is wired. They are no settings, and only a YAML file or the user may give them.
CODE_KEYS = ("_target_", "_partial_", "_args_", "_recursive_", "_convert_", "needs", "exact", "stages", "driver")

Tree = dict[str, Any]  # a config, or a part of one, as plain values

_PLAIN_WORD = re.compile(r"(?!(null|true|false|inf|nan)$)[a-z][a-z0-9_]*", re.ASCII)
_TEXT_CALL = re.compile(r""""?\$\{text:'([^']*)'\}"?""")
# The interpolations that give the same value on any day and in any process, and that cannot build a config node.
_STABLE_INTERPOLATION = re.compile(r"\$\{(text:'[^'$\\]*'|bundled:[\w./]+|[\w.]+)\}")


_MAX_PIECES = 32  # between the commas of one name
_QUOTED = re.compile(r"""\s*(['"])(.*)\1(@[^@]*?)?\s*""", re.DOTALL)
_BETWEEN_LISTS = re.compile(r"(?:(?<=\])|(?<=^null)|(?<=\],null)),\s*(?=\[|null(?:,|$))")


def register_resolvers() -> None:
    """Registers ours, and Hydra's own `now`, `hydra` and `python_version`."""
    setup_globals()
    OmegaConf.register_new_resolver("text", lambda encoded: unquote(encoded, errors="surrogateescape"), replace=True)
    OmegaConf.register_new_resolver("bundled", lambda name: str(ROOT / "bundled" / name), replace=True)


def literal(text: str) -> str:
    """Returns a config value that resolves to exactly this text."""
    return f"${{text:'{quote(text, safe=' /.,:;!?()[]<>@', errors='surrogateescape')}'}}"


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Returns a config with each text in it changed, at any depth."""
    if isinstance(value, dict):
        return {key: map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def as_literals(value: Any) -> Any:
    """Returns the value with each text in it that OmegaConf would interpret made `literal`."""
    return map_texts(value, lambda text: literal(text) if "${" in text or text == "???" else text)


def quoted(text: str) -> str:
    """Returns an override's value for exactly this text. Without the quotes, Hydra's sweeper would escape the call."""
    return f'"{literal(text)}"'


def readable(override: str) -> str:
    """Returns an override as the user typed it."""
    return _TEXT_CALL.sub(lambda call: unquote(call[1], errors="surrogateescape"), override)


def is_stable(interpolation: str) -> bool:
    return _STABLE_INTERPOLATION.fullmatch(interpolation) is not None


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def without(keys: Iterable[str], overrides: Iterable[str]) -> list[str]:
    """Returns the overrides that set none of these keys."""
    unwanted = set(keys)
    return [override for override in overrides if key_of(override) not in unwanted]


def superseded(key: str, by: Iterable[str]) -> bool:
    """Says whether one of the other keys sets the same thing."""
    return any(other == key or {other, key} in ({"prompt", "prompt_file"}, {"frames", "duration"}) for other in by)


def to_override(key: str, value: object, interpolations: bool = False) -> str:
    """Returns the override that sets a key to exactly this value.

    With `interpolations`, a text of the form ${...} is taken as one, as in a saved config.
    """
    return f"{key}={_spell(value, interpolations)}"


def require_no_code(key: object, value: object, source: str) -> None:
    """Refuses a setting that could choose code to run. Saved runs and request lists may come from someone else."""
    if not re.fullmatch(r"\w[\w.-]*", str(key)) or set(str(key).split(".")) & set(CODE_KEYS):
        raise RequestError(f"{source} sets {key!r}, which is no setting. Remove it.")
    if isinstance(value, Mapping):
        for name, item in value.items():
            require_no_code(name, item, source)
    elif isinstance(value, list):
        for item in value:
            require_no_code(key, item, source)


def flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the settings by their dotted keys."""
    for key, value in config.items():
        if key in CODE_KEYS:
            continue
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def set_value(tree: Tree, key: str, value: object) -> None:
    """Sets a dotted key, in which a number picks an entry of a list."""
    *parents, name = key.split(".")
    node: Any = tree
    for parent in parents:
        node = node[int(parent)] if isinstance(node, list) else node[parent]
    node[name] = value


def _spell(value: object, interpolations: bool) -> str:
    if isinstance(value, os.PathLike):
        return quoted(os.fsdecode(value))
    if isinstance(value, str):
        if interpolations and (is_stable(value) or re.fullmatch(r"\$\{oc\.env:[\w,./ -]+\}", value)):
            return f'"{value}"'
        return value if _PLAIN_WORD.fullmatch(value) else quoted(value)
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_spell(item, interpolations)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(_spell(item, interpolations) for item in value) + "]"
    return "null" if value is None else str(value)


def protect(word: str, kind_of: Callable[[str], Kind], multirun: bool) -> str:
    """Returns a word of the command line as an override in which text and paths stay as they were typed."""
    spelt_key, equals, value = word.partition("=")
    if not equals and not word.startswith("~"):
        raise RequestError(f'{word!r} is not of the form key=value. Put a prompt in quotes: prompt="a red ball".')
    kind = kind_of(key_of(word))
    if not equals or not kind & (Kind.TEXT | Kind.FILE):
        return word
    if Kind.FILE | Kind.LIST in kind:
        return f"{spelt_key}={spell_file_list(value, Kind.TIMED in kind, multirun)}"
    unwrapped = _unwrap(value)
    if unwrapped and (multirun or len(unwrapped) == 1):
        return f"{spelt_key}={','.join(map(quoted, unwrapped))}"
    if Kind.TEXT in kind:
        return f"{spelt_key}={quoted(value)}"
    is_swept = multirun and Kind.CIRCUMSTANCE not in kind and not exists(value)
    return f"{spelt_key}={','.join(map(_spell_path, value.split(',') if is_swept else [value]))}"


def _spell_path(path: str) -> str:
    return path if path == "null" else quoted((_unwrap(path) or [path])[0])


def _unwrap(value: str) -> list[str]:
    """Returns the texts inside, if the value is one or more that are each wholly wrapped in Hydra's quotes."""
    if len(value) < 2 or not {value[0], value[-1]} <= {"'", '"'}:
        return []
    try:
        parsed = OverridesParser.create().parse_override(f"key={value}")
    except HydraException:
        return []
    if not parsed.is_sweep_override():
        return [str(parsed.value())]
    choices = list(parsed.sweep_iterator())
    texts = [choice.text for choice in choices if isinstance(choice, QuotedString)]
    return texts if len(texts) == len(choices) else []


def spell_file_list(value: str, is_timed: bool, multirun: bool, folder: Path | None = None) -> str:
    """Returns the list as an override's value. In a sweep, each of `[a,b],[c]` or of `a,b` is one job's list.

    A name may hold the spaces, commas and brackets of Hydra's grammar.
    With `is_timed`, each entry ends in `@` and a time. Relative paths are taken from `folder`, if there is one.
    """

    def placed(entry: str) -> str:
        return entry if folder is None or entry.startswith("~") else str(folder / entry)

    def is_file(entry: str) -> bool:
        path = placed(entry.rpartition("@")[0] if is_timed else entry)
        return exists(path) and user_path(path).is_file()

    if value == "null":
        return value
    whole = entries_of(value, is_file)
    is_one_list = all(map(is_file, whole)) and (len(whole) == 1 or value.startswith("["))
    if not multirun or is_one_list:
        lists = [whole]
    elif value.startswith(("[", "null,")):
        lists = [[] if job == "null" else entries_of(job, is_file) for job in _BETWEEN_LISTS.split(value)]
    else:
        lists = [[entry] for entry in whole]
    return ",".join(f"[{','.join(quoted(placed(entry)) for entry in entries)}]" for entries in lists)


def entries_of(value: str, is_file: Callable[[str], bool]) -> list[str]:
    """Splits a typed list of files into its entries.

    A comma separates two entries, unless it is within quotes or within the name of a file that exists.
    """
    if is_file(value):
        return [value]
    inside = value[1:-1] if value.startswith("[") and value.endswith("]") else value
    pieces = inside.split(",") if inside.strip() else []
    entries = []
    start = 0
    while start < len(pieces):
        count, entry = _first_entry(pieces[start : start + _MAX_PIECES], is_file)
        entries.append(entry)
        start += count
    return entries


def _first_entry(pieces: list[str], is_file: Callable[[str], bool]) -> tuple[int, str]:
    """Returns how many of the pieces between commas the first entry takes, and that entry."""
    joined = {count: ",".join(pieces[:count]) for count in range(1, len(pieces) + 1)}
    for count, text in reversed(joined.items()):
        for spelling in dict.fromkeys((text.strip(), text)):
            if spelling and is_file(spelling):
                return count, spelling
    for count, text in joined.items():
        if in_quotes := _QUOTED.fullmatch(text):
            return count, in_quotes[2] + (in_quotes[3] or "")
    return 1, pieces[0].strip()
