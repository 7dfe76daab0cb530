"""A setting's field says what kind of thing it is, as in `Annotated[str, Kind.TEXT]`.

How a setting is quoted on the command line, saved, replayed and compared all follows from its kind.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from enum import Flag, auto
from functools import lru_cache
from types import SimpleNamespace, UnionType
from typing import Annotated, Union, get_args, get_origin, get_type_hints


class Kind(Flag):
    # What the value is:
    TEXT = auto()  # It arrives exactly as it was typed.
    FILE = auto()  # It is a path, which is also text.
    ON_HUB = auto()  # It may name something on the model hub instead of a local file.
    COPIED = auto()  # The run's folder keeps a copy of the file.
    TIMED = auto()  # A time follows the path, as in `a.png@1.5`.
    LIST = auto()  # It is a list of such values. This follows from the field's type.
    # What the value is for:
    REQUEST = auto()  # It says which clip is wanted. A report compares configurations across such values.
    CIRCUMSTANCE = auto()  # It says where or how a run is carried out. A replay takes it afresh.
    BOOKKEEPING = auto()  # It changes neither the clip nor its time, so a report ignores it.
    RESOLVED = auto()  # Only what it resolves to tells two runs apart, such as a picture's pixels and not its path.
    WHOLE_SWEEP = auto()  # All the jobs of a sweep share it.


PLAIN = Kind(0)

WEIGHTS = Kind.FILE | Kind.ON_HUB


def kind_within(annotation: object, path: Sequence[str]) -> Kind:
    """Returns the kind of the setting that `path` leads to within a type, such as ["layers", "0", "path"]."""
    origin, members = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        marks = [mark for mark in members[1:] if isinstance(mark, Kind)]
        return _combined(marks) | kind_within(members[0], path)
    if origin in (Union, UnionType):
        return _combined([kind_within(member, path) for member in members])
    if not path:
        return Kind.LIST if origin is tuple else PLAIN
    if origin is tuple:
        return kind_within(members[0], path[1:])
    if origin is dict:
        return kind_within(members[1], path[1:])
    if isinstance(annotation, type) and is_dataclass(annotation):
        return kind_within(annotations_of(annotation, with_kinds=True).get(path[0]), path[1:])
    return PLAIN


def fields_of_kind(settings_class: type, kind: Kind) -> list[str]:
    """Returns the names of the class's fields that are of this kind."""
    return [name for name in annotations_of(settings_class) if kind in kind_within(settings_class, [name])]


@lru_cache(maxsize=256)
def annotations_of(owner: object, with_kinds: bool = False) -> Mapping[str, object]:
    """Returns the annotations of a function, or of a class and its bases. One that cannot be read is None.

    They are read one by one, since a user's code may name a type that it imports only for a type checker.
    """
    found: dict[str, object] = {}
    for declarer in reversed(owner.__mro__) if isinstance(owner, type) else [owner]:
        module = inspect.getmodule(declarer)
        for name, annotation in getattr(declarer, "__annotations__", {}).items():
            alone = SimpleNamespace(__annotations__={name: annotation})
            try:
                found |= get_type_hints(alone, vars(module) if module else {}, include_extras=with_kinds)
            except (NameError, AttributeError, TypeError, SyntaxError):
                found[name] = None
    return found


def _combined(kinds: Sequence[Kind]) -> Kind:
    combined = PLAIN
    for kind in kinds:
        combined |= kind
    return combined
