"""This module reads `requests=`, a CSV or JSONL file with one job a row, as people and spreadsheets write it."""

import difflib
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import cast

from components.system.errors import RequestError
from components.system.fields import Kind
from components.system.files import MAX_JSON_BYTES, exists, read_text
from pipelines.config.composer import Composer
from pipelines.config.folders import ConfigFolders
from pipelines.config.overrides import CODE_KEYS, quoted, require_no_code, spell_file_list, to_override

MAX_ROWS = 10_000
_ROWS_ABOVE_THE_HEADER = 20
_JSON_ARRAY = re.compile(r'\s*\[\s*[{"\]]')
_NO_REQUEST = re.compile(r"(```|~~~)[\w`~]*|(grand |sub)?totals?:?|sum:?|summe:?|gesamt:?", re.IGNORECASE)
_FORMULA_ERROR = re.compile(r"#(N/A|REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!|ERROR!|SPILL!)")

Row = tuple[str, list[str]]  # where it is, and its overrides


@dataclass(frozen=True)
class _CsvRow:
    number: int  # as a spreadsheet counts, to which a cell of several lines is in one row
    cells: list[str]
    has_stray_quote: bool


@dataclass(frozen=True)
class _Columns:
    """Knows the names that a column may have."""

    folders: ConfigFolders
    top_level: list[str]  # the groups, and the keys that belong to none

    def knows(self, key: str) -> bool:
        """Says whether a column may have this name.

        A list may come from someone else, so no column can name code to run.
        """
        group, *path = key.split(".")
        is_in_group = group in self.folders.groups and all(re.fullmatch(r"\w+", part) for part in path)
        return key in self.top_level or (is_in_group and not set(path) & set(CODE_KEYS))


def read_requests(path: Path, composer: Composer) -> list[Row]:
    """Returns each row of a request list as overrides, with its place for messages."""
    folders = composer.folders
    columns = _Columns(folders, [*folders.groups, *(key for key in composer.keys([]) if "." not in key)])
    rows = []
    for place, cells in read_rows(path, columns.knows, columns.top_level):
        for key, cell in cells.items():
            if Kind.TEXT in folders.kind_of(key) and isinstance(cell, bool | list | dict):
                raise RequestError(f"{place}: {key} must be one text in quotes.")
            if Kind.WHOLE_SWEEP in folders.kind_of(key):
                raise RequestError(f"{place}: {key} belongs to the whole sweep. Give it on the command line.")
        rows.append((place, [_override(key, cell, path.parent, folders) for key, cell in cells.items()]))
    if not rows:
        raise RequestError(f"{path} has no jobs. Give one a row, below a header such as prompt,seed.")
    return rows


def read_rows(
    path: Path, knows: Callable[[str], bool], suggestions: Sequence[str] = ()
) -> Iterator[tuple[str, dict[str, object]]]:
    """Yields each row of a CSV or JSONL list: its place for messages, and its cells that are not empty, by key.

    A key is a column's name in lower case, with underscores for spaces. A column whose key `knows` rejects is
    refused, with the nearest of `suggestions`. A CSV cell is text, and a JSON cell is whatever JSON value it holds.
    """
    text = read_text(path, MAX_JSON_BYTES)
    if _JSON_ARRAY.match(text):
        raise RequestError(f"{path} is a JSON array. Write one object a line, with no brackets or commas between them.")
    for number, values in _json_rows(path, text) if text.lstrip().startswith("{") else _csv_rows(path, text, knows):
        place, keys = f"{path}, row {number}", [_key(column) for column in values]
        _require_distinct(keys, place)
        for column, key in zip(values, keys, strict=True):
            if not knows(key):
                matches = difflib.get_close_matches(key, suggestions, n=1)
                hint = f" Did you mean {matches[0]}?" if matches else ""
                raise RequestError(f"{place}: the column {column!r:.40} is no setting.{hint} Rename or remove it.")
            require_no_code(key, values[column], place)
        yield place, {key: cell for key, cell in zip(keys, values.values(), strict=True) if cell not in ("", None)}


def number_in(cell: object) -> int | float | None:
    """Returns the number in a cell, however a spreadsheet spelt it, or None. A whole number is an `int`."""
    if isinstance(cell, bool) or not isinstance(cell, str | int | float):
        return None
    text = str(cell)
    # A decimal comma. 1,234 could be either that or a thousand, and stays text.
    if re.fullmatch(r"-?(0,\d+|\d+,(\d\d?|\d{4,})|\d,\d+[eE][-+]?\d+)", text, re.ASCII):
        text = text.replace(",", ".")
    if re.fullmatch(r"-?\d{1,30}(\.00?)?", text, re.ASCII):
        return int(text.partition(".")[0])
    # 1.23457E+11 stays a float, so that no seed is taken from a number that a spreadsheet has rounded.
    if re.fullmatch(r"-?(\d*\.)?\d+([eE][-+]?\d+)?", text, re.ASCII) and math.isfinite(float(text)):
        return float(text)
    return None


def _json_rows(path: Path, text: str) -> Iterator[tuple[int, Mapping[str, object]]]:
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    _require_few_rows(path, len(lines))
    for number, line in lines:
        place = f"{path}, row {number}"
        try:
            values = json.loads(line, object_pairs_hook=partial(_json_object, place))
        except (ValueError, RecursionError) as error:
            raise RequestError(f"{place} is not JSON ({error}). Write one object a line.") from error
        if not isinstance(values, dict):
            raise RequestError(f"{place} is not a JSON object. Write one object a line.")
        yield number, values


def _json_object(place: str, pairs: list[tuple[str, object]]) -> dict[str, object]:
    _require_distinct([name for name, _ in pairs], place)
    return dict(pairs)


def _csv_rows(path: Path, text: str, knows: Callable[[str], bool]) -> Iterator[tuple[int, Mapping[str, object]]]:
    header, *rows = _best_table(path, text, knows)
    _require_few_rows(path, len(rows))
    keys = [_key(column) for column in header.cells]
    _require_distinct([key for key in keys if key], f"{path}, row {header.number}")
    for row in (header, *rows):
        if fault := _fault_in(row, keys):
            raise RequestError(f"{path}, row {row.number}: {fault}")
        is_header = [_key(cell) for cell in row.cells] == keys  # it comes again where two lists were joined
        if not is_header:
            yield row.number, {column: cell for column, cell in zip(header.cells, row.cells, strict=False) if column}


def _best_table(path: Path, text: str, knows: Callable[[str], bool]) -> list[_CsvRow]:
    """Returns the rows from the header on, but only a few more than MAX_ROWS.

    The delimiter and the header are those that name the most settings, and then leave the fewest cells over.
    """
    tables = []
    for delimiter in ",;\t":
        rows = list(islice(_split_csv(text, delimiter), _ROWS_ABOVE_THE_HEADER + MAX_ROWS + 1))
        tables += [rows[start:] for start in range(min(len(rows), _ROWS_ABOVE_THE_HEADER))]

    def merit(table: list[_CsvRow]) -> tuple[int, int]:
        header = table[0].cells
        named = sum(knows(_key(cell)) for cell in header)
        return named, -sum(len(row.cells) > len(header) for row in table)

    best = max(tables, key=merit, default=None)
    if best is None or not merit(best)[0]:
        raise RequestError(f"{path} has no header that names a setting. Start it with one, such as prompt,seed.")
    return best


def _split_csv(text: str, delimiter: str) -> Iterator[_CsvRow]:
    """Yields the rows that are not empty, without the empty cells at their ends.

    Python's reader would drop the quotes of a cell such as `"Stop!" he shouts`, or in its strict mode refuse a space
    after a closing quote.
    """
    empty_rows = re.compile(rf"(?:[ {delimiter}]*+\n)*+")
    quoted_cell = re.compile(rf' *+"((?:[^"]++|"")*+)" *+([{delimiter}\n])')
    plain_cell = re.compile(rf"([^{delimiter}\n]*+)([{delimiter}\n])")
    text += "\n"
    position = number = 0
    while True:
        skipped = cast(re.Match[str], empty_rows.match(text, position))
        position = skipped.end()
        if position == len(text):
            return
        number += skipped[0].count("\n") + 1
        cells, has_stray_quote, cell_end = [], False, delimiter
        while cell_end == delimiter:
            if found := quoted_cell.match(text, position):
                cell = found[1].replace('""', '"').strip()
            else:
                found = cast(re.Match[str], plain_cell.match(text, position))
                cell = found[1].strip()
                # Such a cell is taken as typed only if its quotes pair up and are not doubled.
                has_stray_quote |= cell.startswith('"') and (cell.count('"') % 2 == 1 or '""' in cell)
            cells.append(cell)
            position, cell_end = found.end(), found[2]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield _CsvRow(number, cells, has_stray_quote)


def _fault_in(row: _CsvRow, keys: list[str]) -> str | None:
    """Says why a row is no request under a header with these keys, if it is none."""
    if row.has_stray_quote:
        return "a quote is not closed at the end of its cell. Put quotes around the cell, and double those inside it."
    filled = [cell for cell in row.cells if cell]
    is_comment = len(filled) == 1 and filled[0].startswith(("# ", "// "))
    if is_comment or _NO_REQUEST.fullmatch(filled[0]):
        return f"{filled[0]!r:.40} looks like a total, a comment or a Markdown fence. Remove the row."
    for index, cell in enumerate(row.cells):
        if cell and (index >= len(keys) or not keys[index]):
            return f"{cell!r:.40} is in no column. Put quotes around its cell."
        if _FORMULA_ERROR.fullmatch(cell):
            return f"{cell} is a spreadsheet's error. Mend its formula."
    return None


def _require_few_rows(path: Path, count: int) -> None:
    if count > MAX_ROWS:
        raise RequestError(f"{path} has more than the limit of {MAX_ROWS:,} rows. Split it up.")


def _require_distinct(keys: list[str], place: str) -> None:
    for key, count in Counter(keys).items():
        if count > 1:
            raise RequestError(f"{place}: the column {key!r:.40} is there twice. Keep one.")


def _key(column: str) -> str:
    return re.sub(r"[\s-]+", "_", column.strip().lower())


def _override(key: str, value: object, folder: Path, folders: ConfigFolders) -> str:
    """Returns a cell as an override. Its paths are relative to `folder`."""
    kind, is_group = folders.kind_of(key), key in folders.groups
    if Kind.TEXT in kind:
        return f"{key}={quoted(str(value))}"
    if Kind.FILE | Kind.LIST in kind and isinstance(value, str):
        return f"{key}={spell_file_list(value, Kind.TIMED in kind, False, folder)}"
    if Kind.FILE | Kind.LIST in kind and isinstance(value, list):
        return to_override(key, [entry if str(entry).startswith("~") else folder / str(entry) for entry in value])
    if Kind.FILE in kind and isinstance(value, str) and value != "null":
        is_on_hub = Kind.ON_HUB in kind and not exists(str(folder / value))
        return f"{key}={quoted(value if value.startswith('~') or is_on_hub else str(folder / value))}"
    if (number := number_in(value)) is not None:
        return f"{key}={number}"
    if not isinstance(value, str):
        return to_override(key, str(value) if is_group else value)
    if re.fullmatch(r"true|false|null|\[[\d., ]*\]", value.lower(), re.ASCII):
        return f"{key}={value.lower()}"
    return f"{key}={value}" if is_group and re.fullmatch(r"[\w.-]+", value) else to_override(key, value)
