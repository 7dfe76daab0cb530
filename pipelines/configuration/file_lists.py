"""Lists of files on the command line, whose names may hold the spaces, commas and brackets of Hydra's grammar."""

import re
from collections.abc import Callable

from pipelines.configuration.overrides import quoted

_QUOTED = re.compile(r"""\s*(['"])(.*)\1(@[^@]*?)?\s*""", re.DOTALL)


def spell_file_list(value: str, multirun: bool, exists: Callable[[str], bool]) -> str:
    """As an override's value. In a sweep, each of `[a,b],[c]` or of `a,b` is one job's list."""
    if value == "null":
        return value
    whole = _entries(value, exists)
    if not multirun or (all(map(exists, whole)) and (len(whole) == 1 or value.startswith("["))):
        lists = [whole]
    elif re.match(r"\[|null,", value):
        jobs = re.split(r"(?:(?<=\])|(?<=^null)|(?<=\],null)),\s*(?=\[|null(?:,|$))", value)
        lists = [[] if job == "null" else _entries(job, exists) for job in jobs]
    else:
        lists = [[entry] for entry in whole]
    return ",".join(f"[{','.join(map(quoted, entries))}]" for entries in lists)


def _entries(value: str, exists: Callable[[str], bool]) -> list[str]:
    """A comma separates two entries, unless it is within quotes or within the name of a file that exists."""
    if exists(value):
        return [value]
    inside = value[1:-1] if value.startswith("[") and value.endswith("]") else value
    pieces, entries = inside.split(",") if inside.strip() else [], list[str]()
    while pieces:
        joined = [",".join(pieces[:count]) for count in range(1, len(pieces) + 1)]
        spellings = [(count, own) for count, text in enumerate(joined, 1) for own in (text, text.strip())]
        in_quotes = ((n, found[2] + (found[3] or "")) for n, text in spellings if (found := _QUOTED.fullmatch(text)))
        existing = ((count, text) for count, text in reversed(spellings) if text and exists(text))
        count, entry = next(existing, None) or next(in_quotes, (1, pieces[0].strip()))
        pieces, entries = pieces[count:], [*entries, entry]
    return entries
