"""Starts the server, and then renders the queue's jobs one at a time."""

import atexit
import gc
import tempfile
import threading
import traceback
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from components.cache.entry import CacheUnwritable
from components.cache.store import ENTRY_LIST, Cache, remove_listed_entries
from components.serving.app import Service, build_app
from components.serving.listening import answering, open_socket
from components.serving.meter import Meter
from components.serving.options import ServerOptions, api_key
from components.serving.shapes import Fault, Values
from components.serving.store import Store, Unfinished
from components.system.errors import H3Error
from components.tracking.progress import Progress, open_progress
from pipelines.config.settings import Settings
from pipelines.drivers.serve.orders import Orders
from pipelines.drivers.serve.requests import Requests
from pipelines.drivers.single import run_job
from pipelines.runs.folder import RunFolder
from pipelines.runs.log import Log
from pipelines.runs.record import Failure, Record, unstarted
from pipelines.session import Session, build_graph

MOST_WARM_UP_STEPS = 8


def work(
    session: Session,
    settings: Settings,
    options: ServerOptions,
    folder: Path,
    progress: Progress,
    cancel: threading.Event | None,
) -> Record:
    """Serves until a signal or `cancel` stops it."""
    progress.close()  # an idle server needs no heartbeat, but its notes still go there
    with open_socket(options) as listener, RunFolder(folder).claim():
        progress.note("Starting.")
        log = Log(folder, progress, cancel)
        if not session.workers(settings, log):
            session.engine(settings).backend.import_libraries()
        gc.freeze()  # a collection that walked the libraries would hold up every reply. No model is loaded yet.
        atexit.register(gc.unfreeze)  # or Triton reports its own objects as leaked
        requests = Requests(settings, options, folder, session.device(settings, log).memory_bytes)
        store = Store(folder, options.max_queue, progress.warn, partial(_forget, cache=settings.run.cache))
        session.on_stop = partial(_stop, store)
        orders = Orders(requests, store, options, progress.warn)
        service = Service(store, options, orders.model, orders.prepare, orders.review, requests.public)
        for queued in store.waiting():  # the config may have changed since they were queued
            with suppress(H3Error):
                queued.job.video = queued.job.video.model_copy(update=dict(requests.check(queued.values)))
        renderer = _Renderer(session, requests, progress)
        if cancel:
            threading.Thread(target=_close_on, args=(cancel, store), name="stop", daemon=True).start()
        with answering(build_app(service, api_key()), listener, options) as url, closing(store):
            progress.note(f"Listening at {url}, with the jobs in {folder}. They wait until the model is warm.")
            warm_up = renderer.warm_up(cancel)
            if warm_up["error"]:
                return warm_up
            service.is_warm = True
            progress.note(f"Ready at {url}")
            for queued in store.take():
                store.finish(queued, renderer.render(queued))
    return unstarted({"kind": "cancelled", "message": "Cancelled."})


def _stop(store: Store) -> str:
    """Closes the store when a signal stops the server, and returns what to tell the operator."""
    store.close()
    count = store.count_unfinished()
    if not count:
        return f"Stopped. The clips are in {store.folder}."
    jobs = "its unfinished job" if count == 1 else f"its {count} unfinished jobs"
    return f"Stopped. Start the server again, and it goes on with {jobs}."


def _forget(job_folder: Path, cache: Cache) -> None:
    """Removes a deleted job's prompt, pictures and latents from the cache."""
    remove_listed_entries(job_folder, cache)
    # A job from before there were such lists names its prompt's entry in its record.
    key = RunFolder(job_folder).result().get("prompt_cache", {}).get("key")
    if key and key.isalnum() and (entry := cache.entry("prompts", key)).folder.exists():
        with suppress(CacheUnwritable):
            entry.delete()


def _close_on(cancel: threading.Event, store: Store) -> None:
    cancel.wait()
    store.close()


class _Renderer:
    """Renders the jobs, and remembers the stages' times, from which the next job's progress is estimated."""

    def __init__(self, session: Session, requests: Requests, progress: Progress) -> None:
        self._session, self._requests, self._progress = session, requests, progress
        self._seconds: dict[str, float] = {}  # of each stage in the latest job, and of `denoise` for one step
        self._warm_up = self._shortened({"prompt_cache": False, "repeats": 1, "rewrite": "none"})

    def warm_up(self, cancel: threading.Event | None) -> Record:
        """Renders the default request at its full size, which settles where the weights stay. It leaves no clip."""
        try:
            with tempfile.TemporaryDirectory() as folder, open_progress(self._warm_up.run.progress) as progress:
                return self._timed(self._session.run(self._warm_up, Path(folder), progress, cancel))
        finally:
            self._session.job = None  # or a signal would record a cancellation in a folder that is gone

    def render(self, queued: Unfinished) -> Fault | None:
        try:
            error = self._run(queued)["error"]
        except H3Error as refusal:
            error = {"kind": refusal.kind, "message": str(refusal)}
        except Exception as bug:  # whatever happens to one job, the next must run
            error = {"kind": "bug", "message": repr(bug), "traceback": traceback.format_exc()}
        self._session.job = None
        if error is None:
            self._progress.note(f"{queued.folder.name} is complete.")
            return None
        if error["kind"] != "cancelled":
            self._progress.warn(f"{queued.folder.name}: {error.get('traceback', '')}{error['message']}")
        return self._for_clients(error)

    def _run(self, queued: Unfinished) -> Record:
        queued.clear()
        with suppress(OSError):  # The run reports a disk that cannot be written.
            (queued.folder / ENTRY_LIST).touch()
        steps = {"denoise": self._seconds.get("denoise", 1.0) * queued.job.video.num_inference_steps}
        queued.meter = Meter(self._seconds | steps)
        settings = self._requests.settings(queued.values | {"output_dir": str(queued.folder)})
        with closing(Progress(queued.meter.observe)) as progress:
            record = run_job(self._session, settings, queued.folder, progress, queued.cancel)
        if "original_prompt" in record and record["status"] == "ok":
            prompts = {"prompt": record["prompt"], "original_prompt": record["original_prompt"]}
            queued.job.video = queued.job.video.model_copy(update=prompts)
        return self._timed(record)

    def _timed(self, record: Record) -> Record:
        """Notes how long the stages of a completed run took, and returns its record."""
        if record["status"] == "ok":
            recurring = {node.name for node in build_graph(self._warm_up).nodes if not node.stage.once} - {"load"}
            self._seconds = {
                stage: seconds / (record["steps"] or 1) if stage == "denoise" else seconds
                for stage, seconds in record["seconds"].items()
                if stage in recurring
            }
        return record

    def _shortened(self, values: Values) -> Settings:
        """Returns the settings with a long schedule cut to one step if they allow it. More steps warm nothing more."""
        plan = self._requests.plan(values)
        if plan.transformer.schedule.steps > MOST_WARM_UP_STEPS:
            with suppress(H3Error):
                plan = self._requests.plan(values | {"scheduler.steps": 1})
        return plan.settings

    def _for_clients(self, error: Failure) -> Fault:
        if error["kind"] == "bug":
            return Fault(code="bug", message="The job met a bug. The server's log has the details.")
        return Fault(code=error["kind"], message=self._requests.public(error["message"]))
