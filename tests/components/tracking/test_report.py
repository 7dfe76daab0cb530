import json
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

from components.tracking.report import write_report
from components.tracking.summary import load_jobs

AddJob = Callable[..., object]

HOSTILE = '=1+1 <script>window.ran = 1</script>"><img src=x onerror="window.ran = 1">'
PAGE_HELPERS = """
    var errors = [];
    addEventListener("error", (event) => errors.push(event.message), true);
    var all = (selector) => [...document.querySelectorAll(selector)];
    var text = (selector) => all(selector).map((node) => node.textContent.trim().replace(/\\s+/g, " "));
    var visibleClips = () => all("article:not([hidden]) video");
    var until = async (test) => {
        for (let tries = 0; !test(); tries++) {
            if (tries > 3000) throw new Error(`Never true: ${test}`);
            await new Promise((resume) => setTimeout(resume, 20));
        }
        return true;
    };
"""


class Browser:
    """One Chromium tab, driven through the DevTools protocol on a pair of pipes."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdin and process.stdout
        self._commands, self._replies = process.stdin, process.stdout
        self._session: dict[str, str] = {}
        self.requested: list[str] = []
        tab = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **tab, flatten=True)
        self.call("Page.enable")
        self.call("Network.enable")
        self.call("Page.addScriptToEvaluateOnNewDocument", source=PAGE_HELPERS)

    def call(self, method: str, **params: object) -> Any:
        self._commands.write(json.dumps({"id": 1, "method": method, "params": params} | self._session).encode() + b"\0")
        self._commands.flush()
        while "id" not in (reply := self._read()):
            pass
        return reply["result"]

    def open_report(self, sweep: Path) -> None:
        self.requested.clear()
        self.call("Page.navigate", url=write_report(sweep, load_jobs(sweep)).as_uri())
        self.run("until(() => document.readyState === 'complete')")

    def run(self, script: str) -> Any:
        reply = self.call(
            "Runtime.evaluate", expression=script, awaitPromise=True, returnByValue=True, userGesture=True
        )
        assert "exceptionDetails" not in reply, reply["result"]
        return reply["result"].get("value")

    def _read(self) -> Any:
        data = bytearray()
        while (byte := self._replies.read(1)) != b"\0":
            assert byte, "Chromium ended"
            data += byte
        message = json.loads(data)
        if message.get("method") == "Network.requestWillBeSent":
            self.requested.append(message["params"]["request"]["url"])
        return message


@pytest.fixture(scope="module")
def browser(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Browser]:
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    flags = "headless disable-gpu disable-quic no-first-run mute-audio remote-debugging-pipe disable-sync".split()  # noqa: SIM905
    flags += ["disable-background-networking", "disable-component-update", "host-resolver-rules=MAP * ~NOTFOUND"]
    flags += [f"user-data-dir={tmp_path_factory.mktemp('chromium')}", *(["no-sandbox"] if os.geteuid() == 0 else [])]
    # Chromium takes commands on descriptor 3 and answers on 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", chromium, *(f"--{flag}" for flag in flags)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Browser(process)
        finally:
            process.terminate()


def test_hostile_text_stays_text_and_nothing_is_fetched(browser: Browser, tmp_path: Path, add_job: AddJob) -> None:
    for name, text in enumerate([HOSTILE, "plain"]):
        distances = {"reference": HOSTILE, "video_latent": 0.1}
        add_job(name, prompt=text, settings={HOSTILE: text}, seconds={HOSTILE: 1, "request": 1}, distances=distances)
    add_job(2, "failed", error={"message": HOSTILE}, warnings=[HOSTILE])
    browser.open_report(tmp_path)
    browser.run("until(() => visibleClips().every((video) => video.readyState >= 2))")

    assert browser.run("[window.ran, all('script').length, all('img').length, errors]") == [None, 1, 0, []]
    assert browser.run("text('.prompt')") == [HOSTILE, "plain"]
    assert browser.run("text('.message')") == [HOSTILE, HOSTILE]
    fetched = {url for url in browser.requested if not url.startswith("data:")}
    assert fetched == {(tmp_path / name).as_uri() for name in ("report.html", "0/video.mp4", "1/video.mp4")}


def test_clips_play_together_with_one_heard(browser: Browser, tmp_path: Path, add_job: AddJob) -> None:
    for name in (0, 1, "take #2: 50%?"):
        add_job(name, video_path="/moved/away/video.mp4")
    browser.open_report(tmp_path)
    browser.run("until(() => visibleClips().every((video) => video.readyState >= 2))")
    assert browser.run("visibleClips().map((video) => [video.videoWidth, video.duration])") == [[96, 2]] * 3

    browser.run("visibleClips()[1].currentTime = 1.5; all('#play')[0].click()")
    browser.run("until(() => visibleClips().every((v) => !v.paused && v.currentTime > 0.3 && v.currentTime < 1.4))")
    assert browser.run("visibleClips()[0].webkitAudioDecodedByteCount") > 0
    assert browser.run("visibleClips().map((video) => video.muted)") == [False, True, True]

    browser.run("all('[name=sound]')[2].click()")
    browser.run("var slider = all('#position')[0]; slider.value = 0.5; slider.dispatchEvent(new Event('input'))")
    states = browser.run("visibleClips().map((video) => [video.paused, video.currentTime, video.muted])")
    assert states == [[True, 1, True], [True, 1, True], [True, 1, False]]


def test_charts_show_the_measurements(browser: Browser, tmp_path: Path, add_job: AddJob) -> None:
    for name, (denoise, distance, reference) in enumerate([(1, 0.4, "a"), (3, 0, "a"), (7, 0.2, "a"), (9, 0.9, "b")]):
        add_job(
            name,
            seconds={"load": 50, "denoise": denoise, "my_stage": 1, "request": denoise + 1, "total": 99},
            peak_memory_bytes={"device": 0, "host": 2**30},
            stage_memory_bytes={"load": {"host": 5}, "denoise": {"host": 2**30}},
            distances={"reference": reference, "video_latent": distance},
            settings={"seed": name, "fit": "crop"},
        )
    browser.open_report(tmp_path)

    assert browser.run("text('#time .legend li')") == ["denoise", "my_stage", "load"]
    denoise_width, own_width = browser.run("all('#time tr:nth-child(3) .bar i').slice(0, 2).map((i) => i.offsetWidth)")
    assert denoise_width / own_width == pytest.approx(7, rel=0.05)
    assert browser.run("text('#memory td')") == ["1.0 GiB denoise"] * 4
    assert browser.run("all('.point.front').map((point) => point.dataset.job)") == ["0", "1"]
    places = browser.run("Object.fromEntries(all('.point').map((p) => [p.dataset.job, [p.getCTM().e, p.getCTM().f]]))")
    assert sorted(places, key=lambda job: places[job][0]) == ["0", "1", "2"]
    assert sorted(places, key=lambda job: places[job][1]) == ["0", "2", "1"]
    assert browser.run("text('#settings thead th')") == ["Job", "seed"]


def test_a_hundred_jobs_load_one_page_of_clips_at_a_time(browser: Browser, tmp_path: Path, add_job: AddJob) -> None:
    for seed in range(100):
        add_job(seed, settings={"seed": seed}, seconds={"denoise": 1, "request": 1})
    browser.open_report(tmp_path)
    loaded = "all('video').flatMap((video, index) => (video.readyState ? [index] : []))"
    for action, expected in [
        ("", range(12)),
        ("all('#next')[0].click()", range(12, 24)),
        ("var box = all('#filter')[0]; box.value = 'seed=99'; box.dispatchEvent(new Event('input'))", [99]),
    ]:
        browser.run(f"{action}; until(() => visibleClips().every((video) => video.readyState >= 2))")
        assert browser.run(loaded) == list(expected)
    assert browser.run("errors") == []


def test_a_sweep_without_distances_says_how_to_get_them(tmp_path: Path, add_job: AddJob) -> None:
    assert "holds no runs" in write_report(tmp_path, []).read_text()
    add_job(0)
    assert "reference=true" in write_report(tmp_path, load_jobs(tmp_path)).read_text()
