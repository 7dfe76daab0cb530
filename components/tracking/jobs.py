"""One job of a sweep, read from a result.json in which almost any field may be missing."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from components.errors import RequestError
from components.files import read_json

SCHEMA = 1
STATUSES = ("ok", "failed", "skipped", "planned")


@dataclass(frozen=True)
class JobRow:
    folder: Path
    status: str
    reason: str = ""  # why it failed or was skipped
    fields: Mapping[str, Any] = field(default_factory=dict)  # result.json under dotted keys, without its nulls
    label: str = ""  # what sets it apart from the other jobs

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def clip(self) -> str | None:
        """Relative to the sweep's folder. The recorded path goes stale when that folder moves."""
        return f"{self.name}/video.mp4" if (self.folder / "video.mp4").is_file() else None

    def number(self, key: str) -> float | None:
        value = self.fields.get(key)
        return value if isinstance(value, int | float) and math.isfinite(value) else None

    def text(self, key: str) -> str:
        value = self.fields.get(key, "")
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    def texts(self, key: str) -> list[str]:
        values = self.fields.get(key)
        return [str(value) for value in values] if isinstance(values, list) else []

    def keys_under(self, section: str) -> list[str]:
        return [key for key in self.fields if key.startswith(f"{section}.")]


def read_job(folder: Path, running: bool) -> JobRow:
    path = folder / "result.json"
    if not path.exists():
        if running:
            return JobRow(folder, "waiting")
        return JobRow(folder, "failed", "There is no result.json: the job was killed or has not finished.")
    try:
        fields = flatten(read_json(path))
    except RequestError:
        return JobRow(folder, "failed", "Its result.json is damaged or unreadable. Run the job again.")
    if (schema := fields.get("schema")) != SCHEMA:
        reason = f"Its result.json has the unknown schema {schema!r}. Use the version of h3run that wrote it."
        return JobRow(folder, "failed", reason)
    if (status := fields.get("status")) not in STATUSES:
        return JobRow(folder, "failed", f"Its result.json has the unknown status {status!r}. Run the job again.")
    return JobRow(folder, str(status), str(fields.get("error.message", "")), fields)


def flatten(record: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, Mapping):
            fields |= flatten(value, f"{prefix}{key}.")
        elif value is not None:
            fields[f"{prefix}{key}"] = value
    return fields
