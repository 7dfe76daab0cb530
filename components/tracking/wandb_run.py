"""Recording one job in wandb from a child process, so that its hangs, threads, memory and noise end with it."""

import json
import math
import os
import subprocess
import sys
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from components.tracking.jobs import flatten
from components.tracking.metrics import step_metrics

_CHILD = Path(__file__).with_name("wandb_child.py")
_NOT_SUMMARISED = {"settings", "step_seconds", "sigmas", "video_path"}


def describe_run(folder: Path, record: dict[str, Any], group: str, project: str, entity: str | None) -> dict[str, Any]:
    folder = folder.absolute()
    clip = folder / "video.mp4"
    return {
        "init": {
            # One id for both attempts, so that syncing the offline copy completes a half-sent run.
            "id": uuid.uuid4().hex[:12],
            "project": project,
            "entity": entity,
            "group": group,
            "name": group if folder.name == group else f"{group}-{folder.name}",
            "tags": [record["status"]],
            "dir": str(folder),
            "config": record.get("settings") or {},
        },
        "steps": step_metrics(record),
        "summary": flatten({key: value for key, value in record.items() if key not in _NOT_SUMMARISED}),
        "clip": str(clip) if os.path.isfile(clip) else None,  # noqa: PTH113 (Path.is_file can raise)
        "exit_code": int(record["status"] in ("failed", "skipped")),
    }


def record_run(run: dict[str, Any], mode: str, seconds: float) -> str | None:
    """Return why the run was not recorded, or None if it was."""
    order = json.dumps(run | {"mode": None if mode == "auto" else mode}, default=str)
    try:
        # Files and not pipes: wandb's own service inherits them, and could hold a pipe open for ever.
        with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as answer:
            given.write(order.encode())
            given.seek(0)
            child = subprocess.Popen(
                [sys.executable, "-P", _CHILD, str(math.ceil(seconds) + 5)],
                stdin=given,
                stdout=answer,
                stderr=subprocess.DEVNULL,
                env=_environment(Path(run["init"]["dir"])),
                start_new_session=True,  # without a terminal it cannot prompt
            )
            try:
                if child.wait(seconds) == 0:
                    return None
            finally:
                _end(child)
            answer.seek(0)
            lines = answer.read().decode(errors="replace").splitlines()
            return lines[-1] if lines else f"its process ended with status {child.returncode}"
    except subprocess.TimeoutExpired:
        return f"no answer within {seconds:.0f} s; logger.timeout_seconds allows more"
    except OSError as error:
        return str(error)


def _environment(folder: Path) -> dict[str, str]:
    # WANDB_SERVICE would attach the child to the service of a program that calls us.
    inherited = {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"}
    scratch = str(folder / "wandb" / "scratch")
    return {"WANDB_ERROR_REPORTING": "false", "WANDB_CACHE_DIR": scratch, "WANDB_DATA_DIR": scratch} | inherited


def _end(child: subprocess.Popen[bytes]) -> None:
    if child.poll() is not None:
        return
    # wandb's service starts a session of its own, so a signal to the child's group would miss it.
    with suppress(psutil.Error):
        for descendant in psutil.Process(child.pid).children(recursive=True):
            descendant.kill()
    child.kill()
    child.wait()
