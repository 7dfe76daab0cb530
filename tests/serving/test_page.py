"""The page's main uses, in Chromium, against a server with a key."""

import gc
import os
import shutil
from unittest import mock

import pytest

from components.backends.torch.decoders import VideoDecoder
from components.serving.store import Job, Store
from tests.serving.servers import data_url, held_at_step, running
from tests.serving.test_films import song
from tests.support.browser import HOSTILE
from tests.support.footage import numbered, write_video
from tests.support.runs import identical, latents_of, picture, result_of

PROMPT = f"{HOSTILE}\n${{oc.env:HOME}} "
EXPECTED_LOGS = ("network", "recommendation")  # every refusal is logged
SEED = 2**63 + 1


@pytest.fixture(scope="module")
def shared_server(base_model, tmp_path_factory, cache_dir):
    with (
        mock.patch.dict(os.environ, H3RUN_API_KEY="secret"),
        running(base_model, tmp_path_factory.mktemp("jobs"), cache_dir, key="secret") as server,
    ):
        yield server


class Page:
    def __init__(self, browser, server):
        self.browser, self.server, self.run = browser, server, browser.run

    def open(self, width=1200):
        self.browser.call(
            "Emulation.setDeviceMetricsOverride", width=width, height=800, deviceScaleFactor=1, mobile=False
        )
        assert "errorText" not in self.browser.call("Page.navigate", url=self.server.url)
        self.until("/ready|locked/.test(text('#state'))")

    def until(self, condition):
        self.run(f"until(() => {condition})")

    def type(self, name, text):
        self.run(f"all('[name={name}]')[0].select()")
        self.browser.call("Input.insertText", text=text)

    def enter(self, selector):
        self.browser.press(selector, "Enter", 13, "\r")

    def choose(self, box, *paths):
        picker = self.browser.call("Runtime.evaluate", expression=f"all('{box} [type=file]')[0]")["result"]["objectId"]
        self.browser.call("DOM.setFileInputFiles", files=[*map(str, paths)], objectId=picker)

    def place_of(self, selector):
        return self.run(
            f"""var target = all({selector!r})[0]; target.scrollIntoView({{block: "nearest"}});
            var box = target.getBoundingClientRect(); ({{x: box.x + box.width / 2, y: box.y + box.height / 2}})"""
        )

    def click(self, place, count=1):
        for kind in ("mousePressed", "mouseReleased"):
            self.browser.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=count, **place)

    def stop_clock(self):
        """From now on no time passes for the page, so a second press is a quick one however slow the machine is."""
        self.run("var stoppedAt = performance.now() + 5000; performance.now = () => stoppedAt")

    def fault_at(self, field):
        """Presses Render, and returns the error that then appears at that field."""
        self.enter("#render")
        self.until(f"all('[data-field={field}] [aria-invalid]')[0]?.checkVisibility()")
        return self.run("text('.fault')[0]")


@pytest.fixture
def page(tab, server):
    tab.errors.clear()
    tab.requested.clear()
    page = Page(tab, server)
    page.open()
    if page.run("text('#state')") == ["locked"]:
        page.type("key", "wrong")
        page.enter("[name=key]")
        page.until("text('#unlock p')[0].includes('not this server')")
        page.type("key", "secret")
        page.enter("[name=key]")
        page.until("text('#state')[0] === 'ready'")
    yield page
    page.run("localStorage.clear()")
    tab.call("Page.navigate", url="about:blank")
    assert [error for error in tab.errors if error.get("entry", {}).get("source") not in EXPECTED_LOGS] == []
    assert [url for url in tab.requested if not url.startswith((f"{server.url}/", "data:", "blob:"))] == []


def test_a_clip_is_made_played_downloaded_made_again_and_deleted(page, server, tmp_path):
    first, last, browser = picture(tmp_path / "first.png"), picture(tmp_path / "last.png", seed=1), page.browser
    for name, text in {"prompt": PROMPT, "size": "64x32", "seconds": "0.9", "seed": str(SEED)}.items():
        page.type(name, text)
    page.open()  # the draft survives
    page.choose("[data-field=input_reference]", first)
    page.run(
        f"""var dataTransfer = new DataTransfer(), bytes = atob({data_url(last).partition(",")[2]!r});
        dataTransfer.items.add(new File([Uint8Array.from(bytes, (byte) => byte.charCodeAt())], "last.png"));
        all('.frame')[1].dispatchEvent(new DragEvent('drop', {{dataTransfer}}))"""
    )
    page.until("text('.frame small').join() === 'first.png,last.png'")
    page.enter("#render")
    page.until("all('video').length")

    (video,) = server.videos()
    result = result_of(folder := server.folder / video["id"])
    assert (result["prompt"], result["seed"], result["width"], result["frames"]) == (PROMPT, SEED, 64, 22)
    assert result["keyframe_psnr"].keys() == {"first", "last"}
    assert page.run("[all('.clip .prompt')[0].textContent, window.ran]") == [PROMPT, None]
    page.run("var player = all('video')[0]; player.play()")
    page.until("player.currentTime > 0.2 && player.webkitAudioDecodedByteCount && !player.muted")
    page.run("player.pause()")

    browser.call("Browser.setDownloadBehavior", behavior="allow", downloadPath=str(tmp_path))
    page.enter(".clip a")
    server.until((download := tmp_path / f"1-1-window-ran-1-oc-env-home-{SEED}.mp4").exists)
    assert download.read_bytes() == (folder / "video.mp4").read_bytes()

    page.run("localStorage.clear()")
    page.open(width=360)
    page.enter("[data-action=reuse]")
    page.until("all('.frame img').every((image) => image.naturalWidth === 64)")
    page.enter("[name=seed]")
    page.until("all('video').length === 2")
    assert identical(latents_of(folder), latents_of(server.folder / server.videos()[1]["id"]))
    assert page.run("document.documentElement.scrollWidth") <= 360

    page.run("window.confirm = () => true")
    page.enter("[data-action=remove]")
    page.until("all('video').length === 1")
    assert list(server.folder.iterdir()) == [folder]


def test_a_clip_is_continued(page, server):
    source = server.finished(server.create("First", size="64x32"))["id"]
    page.open()
    page.enter("[data-action=continue]")
    page.type("seconds", "0.5")
    page.open()
    page.until("all('#continuing img')[0].naturalWidth")
    page.enter("#render")
    page.until("all('video').length === 2")
    page.run("all('video')[0].preload = 'metadata'")
    page.until("all('video')[0].duration > 1.6 && all('video')[0].videoWidth === 64")
    assert [server.videos()[1][key] for key in ("remixed_from_video_id", "prompt")] == [source, "First"]
    assert server.videos()[1]["seed"] == 8

    server.http.delete(f"/v1/videos/{source}")
    page.until("all('video').length === 1")
    page.enter("[data-action=reuse]")
    page.enter("#render")
    page.until("all('video').length === 2")
    assert identical(*(latents_of(server.folder / video["id"]) for video in server.videos()))
    page.enter("#continuing button")
    assert page.run("[all('#continuing')[0].hidden, all('.frame')[0].checkVisibility()]") == [True, True]


def test_the_queue_shows_a_preview_survives_a_reload_and_cancels(page, server):
    with held_at_step(2):
        for count, prompt in enumerate(("One", "Two"), 1):
            page.type("prompt", prompt)
            page.enter("#render")
            page.until(f"all('.job').length === {count}")
        assert len({video["seed"] for video in server.videos()}) == 2
        page.open(width=360)
        page.until("all('progress')[0].value > 0 && all('.job img:not([hidden])')[0]?.naturalWidth")
        assert page.run("[text('.job .prompt'), text('.status')[1]]") == [["One", "Two"], "queued"]
        assert page.run("document.documentElement.scrollWidth") <= 360
        page.enter("[data-action=cancel]")
        page.until("text('.job .prompt').join() === 'Two' && text('.status')[0].endsWith('%')")
    page.until("text('.clip .prompt').join() === 'Two' && !all('.job').length")


def test_errors_appear_at_their_fields_in_the_pages_words(page, server, tmp_path):
    (pdf := tmp_path / "my notes.pdf").write_bytes(b"%PDF-1.4 " * 20)
    assert page.fault_at("prompt") == "The prompt is empty. Give some text, or a First frame."
    page.type("prompt", "A cat")
    page.choose("[data-field=input_reference]", pdf)
    fault = page.fault_at("input_reference")
    assert (fault.startswith("my notes.pdf is not a picture"), "JPEG, PNG" in fault, "MP4" in fault) == (
        True,
        True,
        False,
    )
    page.enter("[data-field=input_reference] button")
    page.choose("[data-field=references]", pdf)
    assert page.fault_at("references").startswith("my notes.pdf is not")
    page.enter("[data-field=references] button")
    page.choose("[data-field=soundtrack]", picture(tmp_path / "cover.png"))
    assert page.fault_at("soundtrack").startswith("cover.png has no sound, so it cannot be the soundtrack.")
    page.enter("[data-field=soundtrack] button")
    page.run("all('#schedule')[0].open = true")
    for field, typed, start in (
        ("size", "33x32", "Size is a width and a height"),
        ("seconds", "long", "Seconds must be a number."),
        ("seed", "-1", "Seed must be from 0"),
        ("num_inference_steps", "0", "Steps "),
    ):
        page.type(field, typed)
        assert page.fault_at(field).startswith(start)
        page.type(field, "auto")
    with mock.patch.object(VideoDecoder, "decode", side_effect=MemoryError):
        page.enter("#render")
        page.until("all('.clip').length")
    assert page.run("text('.fault')") == []
    assert page.run("text('.clip .message')[0]").endswith("memory. Ask for a smaller size or fewer seconds.")


def test_numbers_are_read_as_typed_and_notes_name_the_pages_controls(page, server, tmp_path):
    for name, text in {"prompt": "A cat", "size": "32X32", "seconds": "1,5"}.items():
        page.type(name, text)
    page.choose("[data-field=input_reference]", picture(tmp_path / "wide.png"))
    page.enter("#render")
    page.until("all('.clip').length")
    assert page.run("text('.clip .facts')[0]").startswith("mini · 32x32 · 1.62 s")
    notes = page.run("text('.notes')[0]")
    assert ("First frame: " in notes, "Fit to Pad" in notes, "=" in notes or "_" in notes) == (True, True, False)


def test_references_a_song_and_keyframes_are_sent_and_reused(page, server, tmp_path):
    page.type("prompt", "The cat of <Picture 1>")
    page.enter("#more summary")
    page.choose("[data-field=references]", picture(tmp_path / "cat.png"))
    page.choose("[data-field=soundtrack]", song(tmp_path / "song.wav", 0.75))
    page.choose("[data-field=keyframes]", picture(tmp_path / "key.png", seed=1))
    page.run("all('.sets-length input')[0].click(); choose(all('[name=fit]')[0], 'Pad')")
    assert page.fault_at("keyframes") == "Give key.png a time in seconds."
    page.run("all('[data-field=keyframes] li input')[0].focus()")
    page.browser.call("Input.insertText", text="0,5")
    page.enter("#render")
    page.until("all('video').length")
    (video,) = server.videos()
    assert [video[key] for key in ("references", "num_frames", "fit")] == [["<Picture 1>"], 18, "pad"]
    assert result_of(server.folder / video["id"])["keyframe_psnr"].keys() == {"12"}

    page.open(width=360)
    page.enter("[data-action=reuse]")
    page.enter("#render")
    page.until("all('video').length === 2")
    assert identical(*(latents_of(server.folder / video["id"]) for video in server.videos()))
    assert page.run("document.documentElement.scrollWidth") <= 360

    page.enter("[data-action=continue]")
    with_files = "all('.files:has(li)').map((box) => box.dataset.field)"
    assert page.run(f"[{with_files}, all('#more')[0].open]") == [["references", "soundtrack"], True]


def test_an_uploaded_video_is_continued(page, server, tmp_path):
    write_video(tmp_path / "phone.mp4", numbered(24), rate=24)
    page.choose("#own-video", tmp_path / "phone.mp4")
    page.type("prompt", "More")
    page.type("seconds", "0.5")
    page.enter("#render")
    page.until("all('video').length")
    assert server.videos()[0]["num_frames"] == 24 + 17


def test_a_second_click_neither_renders_nor_cancels_again(page, server):
    with held_at_step(1):
        page.type("prompt", "One")
        page.stop_clock()
        page.click(render := page.place_of("#render"))
        page.until("all('.job').length === 1 && !all('[aria-busy]').length")
        page.click(render, 2)
        page.until("!all('[aria-busy]').length")
        assert len(server.videos()) == 1

        second = server.create("Two")
        page.until("all('.job').length === 2")
        page.click(page.place_of("[data-action=cancel]"))
        page.until("text('.job .prompt').join() === 'Two'")
        for count in (2, 1):  # The next job's button has moved under the pointer.
            page.click(page.place_of("[data-action=cancel]"), count)
        page.run("var late = all('[data-action=cancel]')[0]")
    assert server.finished(second)["status"] == "completed"
    page.run("late.onclick({detail: 0, target: late})")  # Cancel, just as the job ends
    assert ([video["id"] for video in server.videos()], page.run("text('#error')")) == ([second], [""])


@pytest.fixture
def copies_of_a_clip(server):
    """Returns a function that adds finished jobs to the server, each a copy of one real job."""
    (store,) = (found for found in gc.get_objects() if type(found) is Store and found.folder == server.folder)
    real = server.folder / server.finished(server.create())["id"]

    def add(count, **changes):
        def prepare(name, folder):
            shutil.copytree(real, folder, dirs_exist_ok=True)
            job = Job.model_validate_json((real / "job.json").read_bytes())
            job.video = job.video.model_copy(update={"id": name, **changes})
            return job

        for _ in range(count):
            store.add(prepare)

    return add


def test_a_clip_plays_on_and_the_focus_stays_in_a_long_gallery(copies_of_a_clip, page, server):
    copies_of_a_clip(59)
    page.open()
    page.run("var player = all('video').at(-1); player.play()")
    newest = server.finished(server.create())["id"]
    page.until(f"all('.clip')[0].dataset.id === {newest!r}")
    assert page.run("[all('video').length, player.isConnected, player.paused]") == [13, True, False]

    focused_card = "all('.clip').indexOf(document.activeElement.closest('.clip'))"
    for shown in (13, 25, 37, 49):
        page.enter("#older")
        page.until(f"all('.clip').length === {shown + 12}")
        assert page.run(focused_card) == shown
    page.run("window.confirm = () => true")
    page.enter(".clip:nth-child(30) [data-action=remove]")
    page.until("all('.clip').length === 60")
    assert page.run(f"[{focused_card}, document.activeElement.dataset.action]") == [29, "remove"]


def test_a_damaged_job_is_shown_and_deleted(copies_of_a_clip, page, server):
    copies_of_a_clip(1)
    whole, damaged = (server.folder / video["id"] for video in server.videos())
    page.until("all('.clip').length === 2 && all('#damaged')[0].hidden")
    (damaged / "job.json").write_text("{")
    page.until("all('#damaged')[0].checkVisibility()")
    assert page.run("[text('#damaged h3'), all('.clip').length]") == [[damaged.name], 1]
    page.run("window.confirm = () => true")
    page.enter("#damaged button")
    page.until("all('#damaged')[0].hidden")
    assert list(server.folder.iterdir()) == [whole]


@pytest.mark.parametrize("action", ["reuse", "continue"])
def test_a_clip_of_another_model_is_named_and_its_schedule_left_out(copies_of_a_clip, page, server, action):
    copies_of_a_clip(1, model="mini_fast", num_inference_steps=8)
    page.open()
    page.enter(f"[data-action={action}]")
    assert page.run("text('#notice')") == ["That clip was made by mini_fast. This one will be made by mini."]
    page.enter("#render")
    page.until("all('video').length === 3")
    assert page.run("text('.clip .facts').map((facts) => facts.split(' ')[0])") == ["mini", "mini_fast", "mini"]
    assert server.videos()[-1]["num_inference_steps"] == 2
