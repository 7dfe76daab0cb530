"""This module prints a job's progress and its errors as the lines that PortOS reads from standard error."""

import json
import platform
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from components.system.machine import versions
from components.tracking.progress import Event, ForgivingStream, printable
from pipelines.runs.record import Failure

HEARTBEAT_SECONDS = 20
PREVIEW_SIDE = 512
_REPORTED_PACKAGES = ("h3run", "mlx", "mlx-vlm", "torch")  # PortOS drops any line that mentions Triton as noise.
_ERROR_NAMES = {"request": "RequestError", "resource": "ResourceError", "numeric": "NumericError"}
_IN_OUR_FLAGS = {
    "Use rewrite=template,": "Give --enhance-prompt,",
    "Choose another output_dir": "Choose another --run-dir",
    "scheduler.steps=": "--steps ",
    ", or add scheduler=uniform": "",
}


class Span(NamedTuple):
    """Places a stage in one of PortOS's phases, and on the one bar that PortOS draws for the whole job."""

    phase: str
    first_percent: int
    last_percent: int
    label: str


_SPANS = {
    "start": Span("load-pipeline", 0, 1, "Starting MLX"),
    "encode_prompt": Span("conditioning", 1, 8, "Encoding the prompt"),
    "encode_keyframes": Span("conditioning", 8, 10, "Encoding the pictures and recordings"),
    "load": Span("conditioning", 10, 15, "Loading the transformer"),
    "denoise": Span("sampling", 15, 85, "Denoising"),
    "decode_audio": Span("mux", 85, 86, "Decoding the sound"),
    "decode_video": Span("mux", 86, 99, "Decoding the video"),
}


class Lines:
    """Turns a job's events into PortOS's lines. Neither the phase nor the progress ever goes back."""

    def __init__(self) -> None:
        self._stream = ForgivingStream(sys.stderr)
        self._span = _SPANS["start"]
        self._percent = -1
        self._last_heartbeat = 0.0

    def runtime(self) -> None:
        packages = {name: version for name, version in versions().items() if name in _REPORTED_PACKAGES}
        facts = {"runtime": "h3run", "versions": packages, "chip": _chip(), "os": platform.platform()}
        self._print(f"RUNTIME:{json.dumps(facts | {'python': platform.python_version()})}")
        self._print(f"STAGE:{self._span.phase}")

    def status(self, text: str) -> None:
        self._print(f"STATUS:{text}")

    def show(self, event: Event) -> None:
        if event.event in ("note", "warning"):
            self.status(_with_our_flags(event.message or ""))
        elif event.event == "heartbeat" and event.elapsed - self._last_heartbeat >= HEARTBEAT_SECONDS:
            self._last_heartbeat = event.elapsed
            self._print(f"STAGE:{self._span.phase}:heartbeat:{event.elapsed:.0f}s")
        elif event.event in ("stage", "progress") and event.stage in _SPANS:
            self._advance(_SPANS[event.stage], event)

    def finished(self) -> None:
        self._print("STAGE:mux:step:100:100:Finished")

    def error(self, failure: Failure) -> None:
        """Prints the cause as a bare line, which is the only form in which PortOS's queue keeps it."""
        for line in failure.get("traceback", "").splitlines():
            self._stream.write(f"{printable(line)}\n")
        self._print(f"{_ERROR_NAMES.get(failure['kind'], 'RuntimeError')}: {_with_our_flags(failure['message'])}")

    def _advance(self, span: Span, event: Event) -> None:
        if span.first_percent < self._span.first_percent:
            return
        if span.phase != self._span.phase:
            self._print(f"STAGE:{span.phase}")
        self._span, percent, label = span, span.first_percent, span.label
        if event.done and event.total:
            percent += (span.last_percent - span.first_percent) * event.done // event.total
            if event.stage == "denoise":
                label = f"Denoising step {event.done}/{event.total}"
        if percent > self._percent or event.event == "stage":
            self._percent = max(percent, self._percent)
            self._print(f"STAGE:{span.phase}:step:{self._percent}:100:{label}")

    def _print(self, text: str) -> None:
        """Prints one line in one write, because the heartbeat's thread shares the stream."""
        self._stream.write(printable(" ".join(text.splitlines())) + "\n")


def copy_preview(strip_file: Path, folder: Path) -> None:
    """Replaces the preview in PortOS's folder with the middle frame of the run's strip of frames."""
    import numpy as np
    from PIL import Image

    from components.media.pictures import save_png
    from components.media.preview import STRIP_FRAMES

    with Image.open(strip_file) as strip:
        width, middle = strip.width // STRIP_FRAMES, STRIP_FRAMES // 2
        frame = strip.crop((middle * width, 0, (middle + 1) * width, strip.height))
    frame.thumbnail((PREVIEW_SIDE, PREVIEW_SIDE))
    save_png(folder / "preview.png", np.asarray(frame))


def _with_our_flags(message: str) -> str:
    """Returns the message with this command's flags in place of the settings that its advice names."""
    for words, ours in _IN_OUR_FLAGS.items():
        message = message.replace(words, ours)
    return message


def _chip() -> str:
    if platform.system() != "Darwin":
        return platform.machine()
    command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip() or platform.machine()
