import io
import json
import os
import subprocess
import sys
import threading
from contextlib import redirect_stderr

import pytest

from components.tracking import progress as progress_module
from components.tracking.progress import open_progress


class Reader(io.StringIO):
    def __init__(self, is_terminal: bool = False) -> None:
        super().__init__()
        self._is_terminal = is_terminal
        self.flushes = threading.Semaphore(0)

    def isatty(self) -> bool:
        return self._is_terminal

    def flush(self) -> None:
        self.flushes.release()


def report_a_run(kind: str) -> None:
    with open_progress(kind) as progress:
        progress.stage("[bold]denoise")
        progress.advance(1, 2)
        progress.note("[/oops] :smile: \x1b]0;title\x07")
        progress.warn("café \udcff")
        progress.advance(2, 2)
        progress.stage("decode")


def test_json_events_carry_the_whole_state() -> None:
    with redirect_stderr(Reader()) as reader:
        report_a_run("json")
    events = [event for event in map(json.loads, reader.getvalue().splitlines()) if event["event"] != "heartbeat"]
    assert list(events[0]) == ["event", "stage", "done", "total", "message", "elapsed", "remaining"]
    assert [tuple(event.values())[:-2] for event in events] == [
        ("stage", "[bold]denoise", None, None, None),
        ("progress", "[bold]denoise", 1, 2, None),
        ("note", "[bold]denoise", 1, 2, "[/oops] :smile: \x1b]0;title\x07"),
        ("warning", "[bold]denoise", 1, 2, "café \udcff"),
        ("progress", "[bold]denoise", 2, 2, None),
        ("stage", "decode", None, None, None),
    ]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_text_is_never_markup_or_a_terminal_command(is_terminal: bool, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("TERM", "xterm")
    with redirect_stderr(Reader(is_terminal)) as reader:
        report_a_run("bar")
    shown = reader.getvalue()
    assert all(text in shown for text in ("[bold]denoise", "[/oops] :smile:", "Warning: café \\udcff", "decode"))
    assert "\x1b]" not in shown
    assert ("\x1b[" in shown) == is_terminal


def test_silent_progress_prints_nothing(capsys: pytest.CaptureFixture[str]) -> None:
    report_a_run("none")
    assert tuple(capsys.readouterr()) == ("", "")


@pytest.mark.parametrize(("kind", "sign"), [("bar", "load: still working"), ("json", '"heartbeat"')])
def test_lines_keep_coming_in_a_silent_stage(kind: str, sign: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(progress_module, "HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(progress_module, "PLAIN_LINE_SECONDS", 0.02)
    with redirect_stderr(Reader()) as reader, open_progress(kind) as progress:
        progress.stage("load")
        while reader.getvalue().count(sign) < 3:
            assert reader.flushes.acquire(timeout=30)


@pytest.mark.parametrize(("kind", "lines"), [("bar", 2), ("json", 102)])
def test_byte_counts_do_not_flood_a_log(kind: str, lines: int, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(progress_module, "HEARTBEAT_SECONDS", 3600)
    monkeypatch.setattr(progress_module, "PLAIN_LINE_SECONDS", 3600)
    with redirect_stderr(Reader()) as reader, open_progress(kind) as progress:
        progress.stage("download")
        for done in range(10_001):
            progress.advance(done, 10_000)
    assert len(reader.getvalue().splitlines()) == lines


@pytest.mark.parametrize("kind", ["bar", "json"])
def test_a_closed_pipe_does_not_change_the_exit_code(kind: str, pytestconfig: pytest.Config) -> None:
    reading, writing = os.pipe()
    os.close(reading)
    script = f"from components.tracking.progress import *\nwith open_progress({kind!r}) as p: p.warn(''); print('done')"
    run = subprocess.run(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=writing, cwd=pytestconfig.rootpath
    )
    os.close(writing)
    assert (run.returncode, run.stdout) == (0, b"done\n")
