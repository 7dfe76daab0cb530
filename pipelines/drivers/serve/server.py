"""This is the driver of `pipeline=serve`. It imports the `serve` extra only once it knows that it will listen."""

import threading
from pathlib import Path

from components.backends.hardware import require_hardware
from components.serving.options import ServerOptions, require_extra
from components.system.files import user_path
from components.tracking.progress import Progress
from pipelines.config.instantiation import typed
from pipelines.config.overrides import flatten
from pipelines.config.settings import Settings
from pipelines.planning.choices import check_backend
from pipelines.runs.record import Record
from pipelines.session import Session

DEFAULT_FOLDER = "outputs/server"  # not a new one each time, since a restart must find its jobs


def serve(
    session: Session, settings: Settings, folder: Path, progress: Progress, cancel: threading.Event | None
) -> Record:
    """Runs until a signal or `cancel` stops it."""
    options = typed(ServerOptions, dict(flatten(settings.resolved["pipeline"])), "pipeline")
    folder = folder if settings.run.output_dir else user_path(DEFAULT_FOLDER)
    kept_models, session.keeps_models = session.keeps_models, True
    try:
        if settings.run.dry_run:
            return session.run(settings, folder, progress, cancel)
        require_extra()
        check_backend(settings)
        require_hardware(settings.hardware, settings.choices["hardware"])
        settings.logger.check()
        from pipelines.drivers.serve.worker import work

        return work(session, settings, options, folder, progress, cancel)
    finally:
        session.keeps_models = kept_models
        session.unload()
