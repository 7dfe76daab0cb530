"""This stage saves the latents before they are decoded, so that no later fault costs the denoising."""

import shlex
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from components.backends.latents import Latents
from components.system.errors import ResourceError
from components.system.run_files import LATENTS
from pipelines.graph import Stage
from pipelines.runs.log import Log


@dataclass(frozen=True)
class SaveLatents(Stage):
    writes: ClassVar[bool] = True

    def __call__(self, latents: Latents, log: Log) -> Latents:
        try:
            latents.save(log.folder / LATENTS)
        except ResourceError as error:
            rescue = Path(tempfile.mkdtemp(prefix="h3run-rescued-"))
            latents.save(rescue / LATENTS)
            shutil.copytree(log.folder / ".hydra", rescue / ".hydra")
            command = f"{log.finishing_command} {shlex.quote(f'replay={rescue}')}"
            raise ResourceError(f"{error} The latents are saved in {rescue}. To finish the run: {command}") from error
        return latents
