"""Records a job's measurements once it has ended, in its folder or in wandb. Logging never fails a render."""

import importlib.util
import json
import shlex
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol, get_args

from components.report.jobs import SUMS_OF_STAGES
from components.system.errors import RequestError, ResourceError
from components.system.fields import Kind
from components.system.files import write_text
from components.tracking.wandb_run import describe_run, record_run

WandbMode = Literal["auto", "online", "offline"]

# The rest of the timeout is kept for saving the run offline.
_ONLINE_SHARE_OF_TIMEOUT = 2 / 3


class Logger(Protocol):
    def check(self) -> None:
        """Raises before any job runs if logging cannot work."""

    def log(self, folder: Path, record: dict[str, Any], group: str, warn: Callable[[str], None]) -> None:
        """Records a job, given the content of its result.json.

        It is called for each job, failed or not, and again if a resumed sweep adds the job's distances.
        """


@dataclass(frozen=True)
class LocalLogger:
    """Writes metrics.jsonl into the job's folder."""

    def check(self) -> None: ...

    def log(self, folder: Path, record: dict[str, Any], group: str, warn: Callable[[str], None]) -> None:
        rows = _step_rows(record) + _stage_rows(record) + _custom_rows(record)
        lines = [json.dumps(row) + "\n" for row in rows]
        try:
            write_text(folder / "metrics.jsonl", "".join(lines))
        except (ResourceError, OSError) as error:
            warn(f"The metrics were not saved. {error}")


@dataclass(frozen=True)
class WandbLogger:
    project: Annotated[str, Kind.TEXT] = "h3run"
    entity: Annotated[str | None, Kind.TEXT] = None
    mode: WandbMode = "auto"  # auto follows wandb's own settings, such as WANDB_MODE
    timeout_seconds: float = 60.0

    def __post_init__(self) -> None:
        if self.mode not in get_args(WandbMode):
            raise RequestError(f"logger.mode={self.mode} is unknown. Use auto, online or offline.")
        if not isinstance(self.timeout_seconds, int | float) or not 0 < self.timeout_seconds <= 86_400:
            raise RequestError(
                f"logger.timeout_seconds={self.timeout_seconds} is not a number from 0 to 86400. Try 60."
            )

    def check(self) -> None:
        found = importlib.util.find_spec("wandb")
        # A folder of old runs named wandb is found too, as a package without an origin.
        if found is None or found.origin is None:
            raise ResourceError("logger=wandb needs the wandb package. Install h3run[wandb], or use logger=local.")

    def log(self, folder: Path, record: dict[str, Any], group: str, warn: Callable[[str], None]) -> None:
        LocalLogger().log(folder, record, group, warn)
        run = describe_run(folder, record, _step_rows(record), group, self.project, self.entity)
        deadline = time.monotonic() + self.timeout_seconds

        online_failure = None
        if self.mode != "offline":
            online_failure = record_run(run, self.mode, self.timeout_seconds * _ONLINE_SHARE_OF_TIMEOUT)
            if not online_failure:
                return
        offline_failure = record_run(run, "offline", deadline - time.monotonic())
        if offline_failure:
            warn(f"wandb did not record this job ({offline_failure}). Its metrics are in {folder / 'metrics.jsonl'}.")
        elif online_failure:
            latest_run = sorted(folder.glob("wandb/offline-run-*"))[-1:]
            upload = shlex.join(["wandb", "sync", *map(str, latest_run)])
            warn(f"wandb saved this job offline ({online_failure}). Upload it after `wandb login` with `{upload}`.")


def _step_rows(record: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns a row for each denoising step, with its time and its noise levels."""
    skipped_steps = record.get("skipped_steps")
    rows = []
    for index, seconds in enumerate(record.get("step_seconds") or ()):
        row = {"step": index + 1, "seconds": seconds}
        if skipped_steps:
            row["skipped"] = int(index in skipped_steps)
        for stream, sigmas in (record.get("sigmas") or {}).items():
            if sigmas and index < len(sigmas):
                row[f"{stream}_sigma"] = sigmas[index]
        rows.append(row)
    return rows


def _stage_rows(record: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns a row for each stage, with its time and its peak memory."""
    memory = record.get("stage_memory_bytes") or {}
    rows = []
    for stage, seconds in (record.get("seconds") or {}).items():
        if stage not in SUMS_OF_STAGES:
            peaks = {f"{place}_bytes": peak for place, peak in (memory.get(stage) or {}).items()}
            rows.append({"stage": stage, "seconds": seconds, **peaks})
    return rows


def _custom_rows(record: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns a row for each number that a user's stage reported, and for each score."""
    rows = [{"metric": name, "value": value} for name, value in (record.get("metrics") or {}).items()]
    return rows + [{"score": name, "value": value} for name, value in (record.get("scores") or {}).items()]
