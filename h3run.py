"""h3run renders video with synchronized sound from MiniMax-H3 and FastH3.

    result = h3run.render("A blue ball bouncing on snow", settings={"adapter": "turbo_lora", "seed": 3})
    print(result.video_path)

This module is the whole public Python surface. The packages `pipelines` and `components` are internal.
"""

import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

__all__ = ["RenderError", "Result", "Session", "render"]

_PathLike = str | os.PathLike[str]
_OnProgress = Callable[[dict[str, Any]], object]


@dataclass(frozen=True)
class Result:
    video_path: Path | None  # None for a dry run, and for pipelines that make no clip
    output_dir: Path
    record: dict[str, Any]  # the content of result.json


class RenderError(Exception):
    """`kind` is `request`, `resource`, `numeric`, `cancelled` or `bug`. `record` is None if no job was started."""

    def __init__(self, message: str, kind: str = "bug", record: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.kind, self.record = kind, record


class Session:
    """Keeps the weights loaded from its first render until it is closed. `settings` are every render's defaults."""

    _keeps_models = True

    def __init__(self, settings: Mapping[str, object] | None = None, config_dir: _PathLike | None = None) -> None:
        from pipelines.drivers.library import Library

        self._settings, self._config_dir = dict(settings or {}), config_dir
        self._library = Library(self._keeps_models)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the weights. A later render loads them again."""
        self._library.close()

    def render(
        self,
        prompt: str | None = None,
        *,
        first_frame: _PathLike | None = None,
        last_frame: _PathLike | None = None,
        output_dir: _PathLike | None = None,
        settings: Mapping[str, object] | None = None,
        on_progress: _OnProgress | None = None,
        cancel: threading.Event | None = None,
        config_dir: _PathLike | None = None,
    ) -> Result:
        """Works like `h3run.render`. Choosing another option of a group sets aside the session's values for it."""
        given = {"prompt": prompt, "first_frame": first_frame, "last_frame": last_frame, "output_dir": output_dir}
        changes = {**(settings or {})} | {key: value for key, value in given.items() if value is not None}
        record = dict(
            self._library.render(self._settings, changes, config_dir or self._config_dir, on_progress, cancel)
        )
        return _result(record)


def render(
    prompt: str | None = None,
    *,
    first_frame: _PathLike | None = None,
    last_frame: _PathLike | None = None,
    output_dir: _PathLike | None = None,
    settings: Mapping[str, object] | None = None,
    on_progress: _OnProgress | None = None,
    cancel: threading.Event | None = None,
    config_dir: _PathLike | None = None,
) -> Result:
    """Runs one job, as the command line does. Calls from several threads take turns.

    `settings` takes the command line's groups and dotted keys, with Python values. Nothing is printed unless it sets
    `progress`. `on_progress` gets the events of `progress=json`, and setting `cancel` stops the job.
    """
    return _SingleRender(config_dir=config_dir).render(
        prompt,
        first_frame=first_frame,
        last_frame=last_frame,
        output_dir=output_dir,
        settings=settings,
        on_progress=on_progress,
        cancel=cancel,
    )


class _SingleRender(Session):
    """This plans for one render only, so it streams what a session would keep, and frees the weights by itself."""

    _keeps_models = False


def _result(record: dict[str, Any]) -> Result:
    if failure := record["error"]:
        message = failure.get("traceback", "") + failure["message"]
        raise RenderError(message, failure["kind"], record if "seconds" in record else None)
    video_path = record.get("video_path")
    return Result(Path(video_path) if video_path else None, Path(record["output_dir"]), record)
