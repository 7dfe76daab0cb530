"""This stage reads an earlier run's latents, for `pipeline=decode`."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from components.backends.latents import Latents
from components.request.film import Film
from components.system.errors import RequestError
from components.system.run_files import LATENTS
from pipelines.graph import Stage


@dataclass(frozen=True)
class LoadLatents(Stage):
    finishes_earlier_run: ClassVar[bool] = True

    def __call__(self, replay: str | None, film: Film) -> Latents:
        path = Path(str(replay)) / LATENTS
        if not path.is_file():
            raise RequestError(
                f"{path.parent} has no latents, so its denoising did not finish. Run it again with replay."
            )
        return Latents.load(path, film.window, film.scenes)
