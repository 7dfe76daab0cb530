"""This module stands behind `h3run.Session` and `h3run.render`. It takes Python values, from one caller at a time."""

import json
import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import asdict

from components.system.errors import H3Error, RequestError
from components.tracking.progress import open_progress
from pipelines.config.composer import Composer, is_sweep
from pipelines.config.overrides import key_of, superseded, to_override
from pipelines.drivers.single import drive
from pipelines.runs.composing import job_settings, with_replay
from pipelines.runs.record import Record, unstarted
from pipelines.session import Session

# Shared by all sessions, because the device and the libraries' ways of building modules belong to the process.
_TURN = threading.RLock()
_CANCEL_POLL_SECONDS = 0.02


class Library:
    def __init__(self, keeps_models: bool) -> None:
        self._session = Session(keeps_models)
        self._composers: dict[str | None, Composer] = {}

    def close(self) -> None:
        with _TURN:
            self._session.unload()

    def render(
        self,
        defaults: Mapping[str, object],
        changes: Mapping[str, object],
        config_dir: str | os.PathLike[str] | None,
        on_progress: Callable[[dict[str, object]], object] | None,
        cancel: threading.Event | None,
    ) -> Record:
        """Runs one job. Choosing another option of a group in `changes` sets aside that group's `defaults`."""
        changed = {key for key in changes if changes[key] != defaults.get(key)}
        kept = {key: value for key, value in defaults.items() if not superseded(key.partition(".")[0], changed)}
        overrides = [to_override(key, value) for key, value in {"progress": "none", **kept, **changes}.items()]
        while not _TURN.acquire(timeout=_CANCEL_POLL_SECONDS):
            if cancel is not None and cancel.is_set():
                return unstarted({"kind": "cancelled", "message": "Cancelled."})
        try:
            if "hydra.searchpath" in map(key_of, overrides):
                raise RequestError("render() does not follow hydra.searchpath. Give your folder as config_dir.")
            composer = self._composer(os.fspath(config_dir) if config_dir else None)
            settings = job_settings(composer, with_replay(overrides, composer))
            if settings.run.requests:
                raise RequestError("render() makes one clip. Give a request list to the command, or loop over it.")
            if is_sweep(composer, overrides):
                raise RequestError("render() makes one clip, and these settings are a sweep. Give them to the command.")
            observers = [lambda event: on_progress(asdict(event))] if on_progress else []
            with open_progress(settings.run.progress, *observers) as progress:
                record = drive(self._session, settings, progress, cancel)
        except H3Error as error:
            return unstarted({"kind": error.kind, "message": str(error)})
        finally:
            _TURN.release()
        as_saved: Record = json.loads(json.dumps(record))
        return as_saved

    def _composer(self, config_dir: str | None) -> Composer:
        if config_dir not in self._composers:
            self._composers[config_dir] = Composer(config_dir)
        self._composers[config_dir].start_command()
        return self._composers[config_dir]
