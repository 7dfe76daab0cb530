"""Video with synchronized sound from MiniMax-H3 and FastH3.

    result = h3run.render("A blue ball bouncing on snow", settings={"adapter": "turbo_lora", "seed": 3})
    print(result.video_path)

This module is the whole public Python surface. The packages `pipelines` and `components` are internal.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

__all__ = ["RenderError", "Result", "render"]

_PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Result:
    video_path: Path | None  # None for a dry run, and for pipelines that make no clip
    output_dir: Path
    record: dict[str, Any]  # the content of result.json


class RenderError(Exception):
    """`kind` is `request`, `resource`, `numeric` or `bug`. `record` is None if the settings themselves were wrong."""

    def __init__(self, message: str, kind: str = "bug", record: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.kind, self.record = kind, record


def render(
    prompt: str | None = None,
    *,
    first_frame: _PathLike | None = None,
    last_frame: _PathLike | None = None,
    output_dir: _PathLike | None = None,
    settings: Mapping[str, object] | None = None,
) -> Result:
    """Run one job, as the command line does. Call it from one thread at a time.

    `settings` takes the command line's groups and dotted keys, with Python values. Nothing is printed unless it sets
    `progress`. With `"keep_loaded": True` the weights stay in memory for the next call.
    """
    from components.errors import H3Error
    from pipelines.configuration.composer import Composer
    from pipelines.configuration.overrides import to_override
    from pipelines.configuration.saved import with_replay
    from pipelines.job import Job
    from pipelines.run_folder import chosen_folder
    from pipelines.terminal import open_progress

    given = {"prompt": prompt, "first_frame": first_frame, "last_frame": last_frame, "output_dir": output_dir}
    values = {"progress": "none", **(settings or {})} | {
        key: value for key, value in given.items() if value is not None
    }
    try:
        typed = Composer().settings(with_replay([to_override(key, value) for key, value in values.items()]))
    except H3Error as error:
        raise RenderError(str(error), error.kind) from None
    folder = chosen_folder(typed.run.output_dir)
    with open_progress(typed.run.progress) as progress:
        record = Job(typed, folder, progress).run()
    if failure := record["error"]:
        raise RenderError(failure.get("traceback", "") + failure["message"], failure["kind"], record)
    return Result(Path(record["video_path"]) if record["video_path"] else None, folder, record)
