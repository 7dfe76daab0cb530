"""The command reads its arguments, carries them out, and prints the result.

SIGINT and SIGTERM end it within seconds, and leave no partial file.
"""

import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FrameType

from components.system.errors import Cancelled, H3Error
from components.system.files import discard_partial_files, format_bytes
from components.tracking.progress import open_progress, time_in_words
from pipelines.cli.arguments import parse_arguments
from pipelines.cli.help import print_about, print_config
from pipelines.config.composer import is_sweep
from pipelines.config.hydra_keys import way_to_resume
from pipelines.drivers.single import drive
from pipelines.drivers.sweep.driver import run_sweep
from pipelines.drivers.sweep.sweeper import names_a_sweeper, run_sweeper
from pipelines.runs.composing import job_settings, with_replay
from pipelines.runs.record import Failure, Record, unstarted
from pipelines.session import Session

_EXIT_CODES = {kind.kind: kind.exit_code for kind in H3Error.__subclasses__()}
_QUIET_LIBRARIES = {
    "TRANSFORMERS_VERBOSITY": "error",
    "DIFFUSERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}

GRACE_SECONDS = 3
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Command:
    def __init__(self, argv: Sequence[str]) -> None:
        self.argv = argv
        self.as_json = "progress=json" in argv  # known this early, so that a config error is JSON too
        self.session = Session(keeps_models=False)
        self.cancellation: Record | None = None
        self.reported = threading.Lock()

    def run(self) -> int:
        """Carries out the command, prints its result, and returns its exit code."""
        for name, value in _QUIET_LIBRARIES.items():
            os.environ.setdefault(name, value)
        warnings.filterwarnings("ignore", category=UserWarning, module="PIL")  # of metadata that is not used
        cancel_on_signals(self._report_cancelled)
        try:
            record = self._carry_out()
        except Cancelled as cancelled:
            self._report_cancelled()
            return 128 + (cancelled.signal_number or 0)
        except H3Error as error:
            record = unstarted({"kind": error.kind, "message": str(error)})
        except Exception as error:
            record = unstarted({"kind": "bug", "message": repr(error), "traceback": traceback.format_exc()})
        if record is None:
            return 0
        self._report(record)
        return _EXIT_CODES.get(record["error"]["kind"], 1) if record["error"] else 0

    def _carry_out(self) -> Record | None:
        arguments = parse_arguments(self.argv)
        flags, composer = arguments.flags, arguments.composer
        if flags.help or flags.version or flags.shell_completion:
            print_about(arguments)
            return None
        overrides = with_replay(arguments.overrides, composer)
        if flags.cfg or flags.info:
            print_config(composer, flags, overrides)
            return None
        if flags.multirun or is_sweep(composer, overrides):
            self.session.keeps_models = True
            overrides = with_replay(arguments.as_overrides(multirun=True), composer)
            sweep = run_sweeper if names_a_sweeper(composer, overrides) else run_sweep
            return sweep(self.session, composer, overrides, self._note_sweep)
        settings = job_settings(composer, overrides)
        self.as_json = settings.run.progress == "json"
        with open_progress(settings.run.progress) as progress:
            return drive(self.session, settings, progress)

    def _note_sweep(self, folder: Path) -> None:
        message = f"Cancelled. To resume the sweep, {way_to_resume(self.argv, folder)}"
        self.cancellation = unstarted({"kind": "cancelled", "message": message}) | {"output_dir": str(folder)}

    def _report_cancelled(self) -> None:
        record = unstarted({"kind": "cancelled", "message": "Cancelled."})
        notice = self.session.on_stop() if self.session.on_stop else None
        if job := self.session.job:
            discard_partial_files(job.folder.path)
            discard_partial_files(job.settings.run.cache.folder)
            record = job.cancelled()
        if notice is None:
            self._report(self.cancellation or record)
        elif self.as_json:
            self._report(unstarted({"kind": "cancelled", "message": notice}))
        elif self.reported.acquire(blocking=False):
            print(notice, file=sys.stderr, flush=True)

    def _report(self, record: Record) -> None:
        if not self.reported.acquire(blocking=False):
            return
        if self.as_json:
            print(json.dumps(record), flush=True)
            return
        print_summary(record)
        if record["error"]:
            print_failure(record["error"])


def print_summary(record: Record) -> None:
    if "findings" in record:
        _print_findings(record)
    elif "report_path" in record:
        print(f"Summary: {record['summary_path']}\nReport:  {record['report_path']}")
        if "search" in record:
            print(record["search"]["conclusion"])
    elif record["status"] == "ok" and record["video_path"]:
        seconds, peak = record["seconds"], record["peak_memory_bytes"]
        width, height = record.get("output_size") or (record["width"], record["height"])
        size = f"{width}x{height}, " + "{frames} frames, {steps} steps, seed {seed}".format_map(record)
        times = ", ".join(
            f"{name} {time_in_words(seconds[name])}"
            for name in ("load", "denoise", "request", "total")
            if name in seconds
        )
        memory = ", ".join(f"{kind.replace('_', ' ')} {format_bytes(used)}" for kind, used in peak.items() if used)
        measured = [
            f"{f'frame {anchor}' if anchor.isdigit() else f'{anchor} frame'} PSNR {psnr:.1f} dB"
            for anchor, psnr in record.get("keyframe_psnr", {}).items()
        ]
        measured += [f"{record['distances']['psnr_db']:.1f} dB from the exact run"] if "distances" in record else []
        print("\n  ".join([record["video_path"], size, times, f"peak memory: {memory}", *measured]))


def _print_findings(record: Record) -> None:
    print("h3run doctor: " + " ".join(f"{group}={option}" for group, option in record["choices"].items() if option))
    for finding in record["findings"]:
        if finding["name"] == "verdict":
            print(f"\nVerdict: {finding['text']}", flush=True)  # so that it precedes an error in a shared pipe
        else:
            print(f"{'ok' if finding['ok'] else 'FAILED':<7}{finding['name']}: {finding['text']}")


def print_failure(error: Failure) -> None:
    print(f"{error.get('traceback', '')}error: {error['message']}", file=sys.stderr, flush=True)


def cancel_on_signals(last_words: Callable[[], None]) -> None:
    """Makes SIGINT and SIGTERM end the process, after it has called `last_words` if it cannot unwind in time.

    Python handles a signal only between native calls, and one call can take minutes. So a thread is woken as well. If
    the main thread has not ended the process in time, the thread does.
    """
    reader, writer = socket.socketpair()
    writer.setblocking(False)

    def watch(keep_open: socket.socket) -> None:
        while (number := reader.recv(1)[0]) not in _SIGNALS:
            pass
        time.sleep(GRACE_SECONDS)
        last_words()
        os._exit(128 + number)

    def unwind(number: int, frame: FrameType | None) -> None:
        raise Cancelled(number)

    signal.set_wakeup_fd(writer.fileno())
    for number in _SIGNALS:
        signal.signal(number, unwind)
    threading.Thread(target=watch, args=(writer,), daemon=True).start()
