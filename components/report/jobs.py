"""Finds the jobs of a sweep, and reads each from a result.json in which almost any field may be missing."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from components.system.errors import RequestError
from components.system.files import PARTIAL_SUFFIX, read_json, write_json
from components.system.run_files import RESULT, VIDEO

SCHEMA = 1
STATUSES = ("ok", "failed", "skipped", "planned")
JOB_LIST = "sweep.json"  # It lists the jobs with their settings, so that a job without a result keeps its place.
WAS_FINISHED = "was_finished"  # marks a job in that list which a resumed sweep found finished

SUMS_OF_STAGES = ("request", "total")  # the keys under `seconds` that are not stages
SPEED = "seconds.request"
DISTANCE = "distances.video_latent"
REFERENCE = "distances.reference"
MEMORY = {"device": "peak_memory_bytes.device", "host": "peak_memory_bytes.host"}
MEASURED_SECTIONS = ("seconds", "peak_memory_bytes", "scores", "metrics", "distances", "keyframe_psnr")


@dataclass
class JobRow:
    """Describes one job of a sweep, as its folder shows it."""

    name: str  # the path of its folder, relative to the sweep's
    folder: Path
    status: str  # one of STATUSES, or "waiting"
    reason: str = ""  # why it failed or was skipped
    fields: Mapping[str, Any] = field(default_factory=dict)  # result.json under dotted keys, without its nulls
    label: str = ""  # what sets it apart from the other jobs
    stamp: tuple[int, ...] = ()  # of the result.json that was read

    @cached_property
    def clip(self) -> str | None:
        """Returns the clip's path relative to the sweep. The recorded path goes stale when the sweep is moved."""
        return f"{self.name}/{VIDEO}" if (self.folder / VIDEO).is_file() else None

    @property
    def size(self) -> str:
        """Returns the clip's width and height as `1280x720`, which is not the canvas if it was scaled."""
        return "x".join(self.texts("output_size") or (self.text("width"), self.text("height")))

    @property
    def found_prompt_encoded(self) -> bool:
        return bool(self.number("prompt_cache.hit"))

    @property
    def reused_denoising(self) -> bool:
        """Says whether finished windows or saved steps came from the cache, so that the job's times are too short."""
        windows, step_seconds = self.fields.get("windows"), self.fields.get("step_seconds")
        windows = windows if isinstance(windows, list) else []
        if any(isinstance(window, dict) and window.get("from_cache") for window in windows):
            return True
        steps = (self.number("steps") or 0) * max(len(windows), 1)
        return isinstance(step_seconds, list) and len(step_seconds) < steps

    def measurements(self) -> dict[str, float]:
        """Returns the numbers that may be compared with other jobs'."""
        sections = [*MEASURED_SECTIONS, "repeats"]
        if self.reused_denoising:
            sections.remove("seconds")
        keys = ["forwards_per_second", *(key for section in sections for key in self.keys_under(section))]
        return {key: value for key in keys if (value := self.number(key)) is not None}

    def number(self, key: str) -> float | None:
        """Returns the field if it is a finite number."""
        value = self.fields.get(key)
        return value if isinstance(value, (int, float)) and math.isfinite(value) else None

    def text(self, key: str) -> str:
        return as_text(self.fields.get(key, ""))

    def texts(self, key: str) -> list[str]:
        values = self.fields.get(key)
        return [str(value) for value in values] if isinstance(values, list) else []

    def keys_under(self, section: str) -> list[str]:
        return self._sections.get(section, [])

    @cached_property
    def options(self) -> dict[str, str]:
        """Returns its choices and settings as text. Each layer of a stack gets its own keys, for labels to name."""
        options: dict[str, str] = {}
        for key in self.keys_under("choices") + self.keys_under("settings"):
            value = self.fields[key]
            if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
                layers = flatten({str(index): item for index, item in enumerate(value)}, f"{key}.")
                options |= {name: as_text(part) for name, part in layers.items()}
            else:
                options[key] = as_text(value)
        return options

    @cached_property
    def _sections(self) -> dict[str, list[str]]:
        sections: dict[str, list[str]] = {}
        for key in self.fields:
            section, dot, _ = key.partition(".")
            if dot:
                sections.setdefault(section, []).append(key)
        return sections


def keys_in(jobs: Sequence[JobRow], section: str) -> list[str]:
    """Lists the keys under `section` that any of the jobs has, in order of first appearance."""
    return list(dict.fromkeys(chain.from_iterable(job.keys_under(section) for job in jobs)))


def as_text(value: object) -> str:
    if isinstance(value, str):
        return value
    return str(value).lower() if isinstance(value, (int, float)) else json.dumps(value, ensure_ascii=False)


def write_job_list(sweep_dir: Path, records: Mapping[str, Mapping[str, Any]]) -> None:
    """Saves what is known of each job before it runs, under the job's name. What all jobs share is saved once."""
    jobs = {name: flatten(record) for name, record in records.items()}
    first = next(iter(jobs.values()))
    shared = {key: value for key, value in first.items() if all(job.get(key) == value for job in jobs.values())}
    differing = {name: {key: job[key] for key in job if key not in shared} for name, job in jobs.items()}
    write_json(sweep_dir / JOB_LIST, {"h3run_sweep": 1, "shared": shared, "jobs": differing})


def read_job_list(sweep_dir: Path) -> dict[str, dict[str, Any]]:
    """Returns each job's fields by the job's name. A folder of runs that is no sweep has none."""
    try:
        saved = read_json(sweep_dir / JOB_LIST)
        jobs = {name: saved["shared"] | fields for name, fields in saved["jobs"].items()}
    except (RequestError, KeyError, TypeError, AttributeError):
        return {}
    return {name: fields for name, fields in jobs.items() if not Path(name).is_absolute()}


def find_jobs(sweep_dir: Path) -> list[Path]:
    """Lists the job folders at any depth under `sweep_dir`, sorted by name with numbers in numeric order."""
    try:
        children = [path for path in sweep_dir.iterdir() if os.path.isdir(path)]  # noqa: PTH112 (is_dir can raise)
    except OSError as error:
        raise RequestError(f"Cannot read {sweep_dir}: {error.strerror}. Give a folder of runs.") from error
    folders = []
    for child in children:
        runs = list(_runs_in(child))
        if not runs and child.name.isdecimal():
            runs = [child]  # a numbered job that died before it wrote anything
        folders += runs
    return sorted(folders, key=lambda folder: _natural_order(folder.relative_to(sweep_dir).as_posix()))


def _runs_in(folder: Path) -> Iterator[Path]:
    """Yields the folder if it is a run, or else the runs below it. A sweep's reference runs are not its jobs."""
    for parent, subfolders, files in os.walk(folder):
        path = Path(parent)
        if path.name.endswith(PARTIAL_SUFFIX):
            subfolders.clear()
        elif RESULT in files or (".hydra" in subfolders and "multirun.yaml" not in files):
            subfolders.clear()
            yield path
        elif path.name == "references":
            subfolders.clear()


def _natural_order(name: str) -> tuple[list[str | int], str]:
    """Returns a sort key under which `seed=2` comes before `seed=10`."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)], name


def read_job(name: str, folder: Path, running: bool, earlier: JobRow | None, planned: Mapping[str, Any]) -> JobRow:
    """Reads a job's result.json, or returns `earlier` if the file has not been written since that was read.

    A job without a usable result has the `planned` fields.
    """

    def failed(reason: str) -> JobRow:
        return JobRow(name, folder, "failed", reason, without_home(planned))

    try:
        stat = (folder / RESULT).stat()
    except OSError:
        if running:
            return JobRow(name, folder, "waiting", fields=without_home(planned))
        return failed("There is no result.json: the job was killed or has not finished.")
    stamp = (stat.st_ino, stat.st_mtime_ns, stat.st_size)
    if earlier and earlier.stamp == stamp:
        return earlier
    try:
        fields = without_home(flatten(read_json(folder / RESULT)))
    except RequestError:
        return failed("Its result.json is damaged or unreadable. Run the job again.")
    schema, status = fields.get("schema"), fields.get("status")
    if schema != SCHEMA:
        return failed(f"Its result.json has the unknown schema {schema!r}. Use the version of h3run that wrote it.")
    if status not in STATUSES:
        return failed(f"Its result.json has the unknown status {status!r}. Run the job again.")
    return JobRow(name, folder, str(status), str(fields.get("error.message", "")), fields, stamp=stamp)


def without_home(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Writes every home folder as `~`, since a report is sent to others and a path holds the user's name."""
    homes = [r"/(?:home|Users)/[\w.@-]+"]
    our_home = os.path.expanduser("~").rstrip("/")  # noqa: PTH111 (Path.home can raise)
    if our_home:
        homes.insert(0, re.escape(our_home))
    pattern = re.compile(rf"(?<![\w.~/-])(?:{'|'.join(homes)})(?![\w-])")

    def shortened(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: shortened(item) for key, item in value.items()}
        if isinstance(value, list):
            return [shortened(item) for item in value]
        return pattern.sub("~", value) if isinstance(value, str) else value

    return {key: shortened(value) for key, value in fields.items()}


def flatten(record: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns a nested record under dotted keys, without its nulls."""
    fields: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, dict):
            fields |= flatten(value, f"{prefix}{key}.")
        elif value is not None:
            fields[f"{prefix}{key}"] = value
    return fields
