"""Hydra builds the objects that the config names, and pydantic checks their arguments' types, which Hydra does not."""

import inspect
import json
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from functools import cache, lru_cache
from typing import Any, TypeVar

import hydra.utils
from hydra.errors import InstantiationException
from pydantic import PydanticUserError, TypeAdapter, ValidationError

import components
import pipelines
from components.system.errors import H3Error, RequestError
from components.system.fields import annotations_of
from pipelines.config.overrides import Tree, as_literals

Typed = TypeVar("Typed")

SHIPPED_CODE = (f"{components.__name__}.", f"{pipelines.__name__}.")


def instantiate(node: Tree, key: str) -> Any:
    """Builds the resolved node that is at `key` in the config, with every `_target_` inside it."""
    if all(target is None or str(target).startswith(SHIPPED_CODE) for target in _targets_in(node)):
        return _instantiate_shipped(json.dumps(node), key)
    return _instantiate(node, key)


def with_checkout_names(value: Any, key: str = "") -> Any:
    """Returns a config with the shipped code named as in a checkout, so that an installed copy stores the same."""
    if isinstance(value, dict):
        return {name: with_checkout_names(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [with_checkout_names(item) for item in value]
    names_shipped_code = key in ("_target_", "options") and str(value).startswith(SHIPPED_CODE)
    return value.removeprefix("h3run.") if names_shipped_code else value


def import_target(target: object) -> Callable[..., Any]:
    try:
        found: Callable[..., Any] = pkgutil.resolve_name(str(target))
    except (ImportError, AttributeError, ValueError) as error:
        advice = "Is its folder on PYTHONPATH?"
        if f"h3run.{target}".startswith(SHIPPED_CODE) or str(target).startswith(SHIPPED_CODE):
            advice = "In a copy of a shipped file, write `defaults: [<the shipped option>, _self_]` in its place."
        raise RequestError(f"_target_: {target} cannot be imported ({error}). {advice}") from error
    return found


def typed(kind: Callable[..., Typed], values: object, prefix: str = "") -> Typed:
    """Returns plain values as the given type, such as a dataclass. Nothing is coerced: the text "1" is no number."""
    try:
        text = json.dumps(values, ensure_ascii=False).encode()
        checked: Typed = _validator(kind).validate_json(text, strict=True, extra="forbid")
    except UnicodeEncodeError as error:
        raise RequestError("A prompt or path is not valid UTF-8. Retype it, or rename the file.") from error
    except ValidationError as error:
        fault = error.errors()[0]
        # pydantic's location also names the member of a union, which starts with a capital or is a type's name.
        parts = [str(part) for part in fault["loc"] if isinstance(part, int) or _is_field_name(part)]
        key = ".".join([*filter(None, [prefix.rstrip(".")]), *parts])
        if fault["type"] in ("unexpected_keyword_argument", "extra_forbidden"):
            raise _no_such_setting(key) from error
        raise RequestError(f"{key}={fault['input']!r} is wrong: {fault['msg'].lower()}.") from error
    return checked


class _Checked:
    """Stands in for a dataclass as a `_target_`, and checks the arguments against its annotations."""

    def __init__(self, settings_class: type, key: str) -> None:
        self.settings_class, self.key = settings_class, key

    def __call__(self, /, **arguments: object) -> object:
        parameters = inspect.signature(self.settings_class).parameters
        annotations = annotations_of(self.settings_class)
        for name, value in arguments.items():
            if name not in parameters:
                raise _no_such_setting(f"{self.key}.{name}")
            if _is_plain(value) and _can_check(annotations.get(name)):
                arguments[name] = typed(annotations[name], value, f"{self.key}.{name}")  # type: ignore[arg-type]
        return self.settings_class(**arguments)


class _Nothing:
    """Stands in for `_target_: null`, which is the option of a group that does without."""

    def __init__(self, key: str) -> None:
        self.key = key

    def __call__(self, /, **arguments: object) -> None:
        for name in arguments:
            raise _no_such_setting(f"{self.key}.{name}")


@lru_cache(maxsize=512)
def _instantiate_shipped(node_as_json: str, key: str) -> Any:
    """Builds a node once, and remembers the result.

    The shipped classes are frozen, so the many jobs of a sweep can share their instances.
    """
    return _instantiate(json.loads(node_as_json), key)


def _instantiate(node: Tree, key: str) -> Any:
    # Hydra resolves the node in place and then reads it, so each text is interpolated twice.
    protected = as_literals(as_literals(node))
    try:
        return hydra.utils.instantiate(_with_checks(protected, key), _convert_="all")
    except InstantiationException as error:
        if isinstance(error.__cause__, H3Error):
            raise error.__cause__ from None
        raise RequestError(f"{key} cannot be built: {' '.join(str(error.__cause__ or error).split())}") from error


def _with_checks(value: Any, key: str) -> Any:
    if isinstance(value, list):
        return [_with_checks(item, f"{key}.{index}") for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    node = {name: _with_checks(item, f"{key}.{name}") for name, item in value.items()}
    if "_target_" not in node:
        return node
    if node["_target_"] is None:
        return node | {"_target_": _Nothing(key)}
    target = import_target(node["_target_"])
    if isinstance(target, type) and is_dataclass(target) and not node.get("_partial_") and "_args_" not in node:
        return node | {"_target_": _Checked(target, key)}
    return node


def _targets_in(value: object) -> Iterator[object]:
    if isinstance(value, dict):
        if "_target_" in value:
            yield value["_target_"]
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _targets_in(item)


def _is_plain(value: object) -> bool:
    """Says whether a value comes straight from the config, and holds nothing that was built."""
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float)


def _is_field_name(part: str) -> bool:
    return part.isidentifier() and part.islower() and part not in ("int", "float", "str", "bool")


def _no_such_setting(key: str) -> RequestError:
    return RequestError(f"There is no setting {key!r}. See --help.")


@cache
def _can_check(annotation: object) -> bool:
    """Says whether pydantic can check a value of this type.

    pydantic knows data, and not collaborators such as a protocol.
    """
    try:
        return annotation is not None and bool(_validator(annotation))
    except PydanticUserError:
        return False


_validator: Callable[[object], TypeAdapter[Any]] = cache(TypeAdapter)
