"""This module reads `shots=`, which is like a request list but has one shot of a film in each row."""

from dataclasses import fields
from pathlib import Path

from components.request.settings import MAX_WINDOWS, Shot
from components.system.errors import RequestError
from components.system.fields import Kind, kind_within
from components.system.files import exists, user_path
from pipelines.config.instantiation import typed
from pipelines.config.overrides import Tree, entries_of
from pipelines.config.request_list import number_in, read_rows

_COLUMNS = [field.name for field in fields(Shot)]
_LABEL = "name"  # a column for the film's maker, which changes nothing


def read_shots(path: Path) -> list[Tree]:
    """Returns each row as the values of a `Shot`. Its paths are relative to the list's folder."""
    shots: list[Tree] = []
    for place, cells in read_rows(path, lambda key: key in (*_COLUMNS, _LABEL), _COLUMNS):
        if cells.keys() == {_LABEL}:
            raise RequestError(f"{place} has only a name. Give it a prompt, or remove it.")
        shot = {key: _value(key, cell, path.parent) for key, cell in cells.items() if key != _LABEL}
        try:
            typed(Shot, shot)
        except RequestError as error:
            raise RequestError(f"{place}: {error}") from error
        shots.append(shot)
        if len(shots) > MAX_WINDOWS:
            raise RequestError(f"{path} has more than {MAX_WINDOWS} shots. Make the film in parts, with continue_from.")
    if not shots:
        raise RequestError(f"{path} has no shots. Give one a row, below a header such as prompt,duration.")
    return shots


def _value(key: str, cell: object, folder: Path) -> object:
    def placed(entry: object) -> object:
        if not isinstance(entry, str):
            return entry
        return str(user_path(entry) if entry.startswith("~") else folder / entry)

    kind = kind_within(Shot, [key])
    if Kind.TEXT in kind:
        return str(cell) if isinstance(cell, int | float) else cell
    if cell == "null":
        return None
    if Kind.LIST in kind and isinstance(cell, str):
        cell = entries_of(cell, lambda entry: exists(str(placed(entry))))
    if Kind.FILE in kind:
        return [placed(entry) for entry in cell] if isinstance(cell, list) else placed(cell)
    number = number_in(cell)
    if number is not None:
        return number
    return cell.lower() if isinstance(cell, str) else cell
