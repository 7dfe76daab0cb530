"""`reference=true`: a job's distance from the exact run of the same model, adapter, request and seed."""

import threading
from pathlib import Path

from components.errors import H3Error, RequestError
from components.request import resolve_request
from components.tracking.distances import compare_runs
from components.weights.cache.store import cache_key
from pipelines import run_folder
from pipelines.configuration.composer import Composer
from pipelines.configuration.identity import difference, identify
from pipelines.configuration.overrides import to_override
from pipelines.configuration.saved import saved_about, with_replay
from pipelines.configuration.settings import Settings
from pipelines.log import Log
from pipelines.record import Record
from pipelines.session import Session


def measure_distances(
    session: Session, settings: Settings, folder: Path, references: Path, log: Log, cancel: threading.Event | None
) -> Record:
    """The exact run is made once, and shared by a sweep's jobs. If it fails, the job's own clip still stands."""
    run, composer = settings.run, Composer(settings.config_dir)
    values = {"replay": folder, "cache_dir": run.cache.folder, "keep_loaded": run.keep_loaded, **settings.exact}
    overrides = [to_override(key, value) for key, value in (values | {"repeats": 1, "reference": False}).items()]
    try:
        exact = composer.settings(with_replay(overrides, composer))
        identity = identify(exact, resolve_request(exact.request, exact.model, None))
        with run_folder.claim(references, wait=True):
            older = (own for own in references.iterdir() if "identity" not in (saved_about(own) or {"identity": 0}))
            same = (own for own in older if not difference(own, identity, settings.config_dir))
            target = next(same, references / cache_key(identity=identity))
            if not run_folder.is_finished(target):
                log.note("Rendering the exact run to measure against.")
                record = session.run(exact, target, log.progress, cancel)
                if record["error"]:
                    raise RequestError(record["error"]["message"])
        return {"distances": {"reference": target.name, **compare_runs(folder, target)}}
    except H3Error as error:
        log.warn(f"No distances were measured, because the exact run failed: {error}")
        return {}
