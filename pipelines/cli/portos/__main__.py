"""This module renders one clip for PortOS. Installed, it is the command `h3run-portos`; see docs/portos.md."""

import argparse
import json
import os
import shutil
import sys
import tempfile
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from components.system.errors import Cancelled, H3Error, ResourceError
from components.system.files import atomic, discard_partial_files, remove
from components.system.run_files import LATENTS, VIDEO
from components.tracking.progress import Event, Progress
from pipelines.cli.command import cancel_on_signals
from pipelines.cli.portos.flags import parse_flags, request_settings, unfollowed_flags
from pipelines.cli.portos.lines import Lines, copy_preview
from pipelines.cli.portos.weights import weight_settings
from pipelines.config.composer import Composer
from pipelines.config.overrides import to_override
from pipelines.runs.composing import job_settings
from pipelines.runs.record import Failure
from pipelines.session import Session

_EXIT_CODES = {kind.kind: kind.exit_code for kind in H3Error.__subclasses__()}


class PortosJob:
    """Runs one render, from PortOS's flags to its MP4."""

    def __init__(self) -> None:
        self.lines = Lines()
        self.session = Session(keeps_models=False)
        self.temporary_folder: Path | None = None
        self.preview_folder: Path | None = None

    def run(self, argv: Sequence[str]) -> int:
        """Renders the clip, reports the outcome, and returns the exit code."""
        failure: Failure | None
        self.lines.runtime()
        progress = Progress(self.lines.show, self._pass_on_preview)
        try:
            flags = parse_flags(argv)
            failure = self._render(flags, progress)
        except Cancelled as cancelled:
            self.discard_files()
            return 128 + (cancelled.signal_number or 0)
        except H3Error as error:
            failure = {"kind": error.kind, "message": str(error)}
        except Exception as error:
            failure = {"kind": "bug", "message": repr(error), "traceback": traceback.format_exc()}
        finally:
            progress.close()
        if failure:
            self._report(failure)
            return _EXIT_CODES.get(failure["kind"], 1)
        self.discard_files()
        self.lines.finished()
        print(json.dumps({"video_path": str(flags.output)}), flush=True)
        return 0

    def discard_files(self) -> None:
        """Removes the temporary run folder, and whatever was half written to the cache."""
        if job := self.session.job:
            discard_partial_files(job.settings.run.cache.folder)
        if self.temporary_folder:
            remove(self.temporary_folder)

    def _render(self, flags: argparse.Namespace, progress: Progress) -> Failure | None:
        for sentence in unfollowed_flags(flags):
            progress.note(sentence)
        values = weight_settings(flags, progress.note) | request_settings(flags)
        for folder in filter(None, (flags.output.parent, flags.preview_dir)):
            _require_writable(folder)
        self.preview_folder = flags.preview_dir
        if flags.run_dir is None:
            self.temporary_folder = Path(tempfile.mkdtemp(prefix="h3run-portos-"))
        values |= {"output_dir": flags.run_dir or self.temporary_folder, "progress": "none"}
        overrides = [to_override(key, value) for key, value in values.items() if value is not None]
        settings = job_settings(Composer(), overrides)
        record = self.session.run(settings, settings.folder, progress)
        if record["error"] is None:
            with atomic(flags.output) as partial:
                shutil.copyfile(settings.folder / VIDEO, partial)
        return record["error"]

    def _report(self, failure: Failure) -> None:
        """Prints the error. The run's folder stays if the run can be finished from it."""
        job = self.session.job
        if job and job.owns_folder and (job.log.facts.get("saved_steps") or (job.folder.path / LATENTS).exists()):
            self.lines.status(f"The unfinished run is kept in {job.folder.path}.")
        else:
            self.discard_files()
        self.lines.error(failure)

    def _pass_on_preview(self, event: Event) -> None:
        if event.event == "preview" and event.message and self.preview_folder:
            try:
                copy_preview(Path(event.message), self.preview_folder)
            except H3Error as error:
                self.lines.status(f"The preview was not written. {error}")


def _require_writable(folder: Path) -> None:
    """Refuses a folder that cannot be written to now, rather than after minutes of rendering."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ResourceError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from error


def main() -> int:
    os.environ |= {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "error", "DIFFUSERS_VERBOSITY": "error"}
    # PortOS cancels by signalling the group that has this process's id. A session's leader already has that group.
    with suppress(PermissionError):
        os.setpgid(0, 0)
    job = PortosJob()
    cancel_on_signals(job.discard_files)
    return job.run(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
