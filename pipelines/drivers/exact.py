"""`reference=true` measures a job's distance from the exact run of the same model, adapter, request and seed."""

import shutil
import threading
from dataclasses import dataclass, replace
from pathlib import Path

from components.cache.entry import cache_key
from components.h3.attention import Auto, Dense
from components.scores.distances import compare_runs
from components.system.errors import H3Error, RequestError
from components.system.files import atomic
from components.tracking.progress import Progress
from pipelines.config.composer import Composer
from pipelines.config.settings import Settings
from pipelines.runs import migrations
from pipelines.runs.folder import RunFolder
from pipelines.runs.identity import difference, identify
from pipelines.runs.record import Record
from pipelines.session import Session

REFERENCES = "references"


@dataclass(frozen=True)
class ExactRun:
    """An exact run is made once, under `references/`, and a sweep's jobs share it."""

    settings: Settings
    folder: RunFolder
    arithmetic: str

    @staticmethod
    def of(settings: Settings, composer: Composer, parent: Path) -> "ExactRun":
        """Returns the exact run for these settings. `parent` is the folder of the run or of its sweep."""
        exact = composer.exact(settings).without_users_keys()
        identity = identify(exact, exact.resolve_request())
        folder = RunFolder(parent / REFERENCES / cache_key(identity=identity))
        if not folder.path.exists():
            older = migrations.folders_named_otherwise(parent / REFERENCES)
            folder = next((other for other in older if not difference(other, identity, settings.origin)), folder)
        return ExactRun(exact, folder, arithmetic_of(exact))

    def render(self, session: Session, progress: Progress, cancel: threading.Event | None = None) -> None:
        """Renders it unless it is finished, while any other process that needs an exact run waits."""
        with RunFolder(self.folder.path.parent).claim(wait=True):
            self.render_unshared(session, progress, cancel)

    def render_unshared(self, session: Session, progress: Progress, cancel: threading.Event | None) -> None:
        """Renders it for a caller that alone does so, and thus need not keep the others waiting."""
        if not self.folder.is_finished():
            progress.note("Rendering the exact run to measure against.")
            if error := session.run(self.settings, self.folder.path, progress, cancel)["error"]:
                raise RequestError(error["message"])

    def take_from(self, job: RunFolder) -> None:
        """Copies a job that is exact already."""
        with RunFolder(self.folder.path.parent).claim(wait=True):
            if not self.folder.path.exists():
                with atomic(self.folder.path) as partial:
                    shutil.copytree(job.path, partial, ignore=shutil.ignore_patterns(REFERENCES, "wandb"))


def arithmetic_of(settings: Settings) -> str:
    """Returns a key that is equal for two jobs that give the same clip, wherever their models wait."""
    hardware, attention, adapters = settings.hardware, settings.attention, settings.adapters
    if hardware.dtype == "float32" and not settings.quantization.target:  # where `auto` merges every update whole
        adapters = tuple(replace(layer, mode="auto") if layer.mode == "merge" else layer for layer in adapters)
    alike = replace(
        settings,
        hardware=replace(hardware, placement="auto", fuse_passes=hardware.fuse_passes or hardware.device != "cuda"),
        adapters=adapters,
        attention=Auto() if isinstance(attention, Dense) else attention,  # with gates, dense is refused
        run=replace(settings.run, repeats=1),
    )
    return cache_key(identity=identify(alike.without_users_keys(), settings.resolve_request()))


def measure_distances(
    session: Session,
    settings: Settings,
    folder: RunFolder,
    exact: ExactRun,
    progress: Progress,
    cancel: threading.Event | None,
) -> Record:
    """Returns the distances, or a warning if the exact run fails. The job's own clip still stands then."""
    try:
        if arithmetic_of(settings) == exact.arithmetic:
            exact.take_from(folder)
        exact.render(session, progress, cancel)
        return {"distances": {"reference": exact.folder.path.name, **compare_runs(folder.path, exact.folder.path)}}
    except H3Error as error:
        return {"warnings": [f"No distances were measured, because the exact run failed: {error}"]}
