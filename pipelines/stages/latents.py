"""A run's latents on disk. They are saved before decoding, so that no later fault costs the denoising."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from components.errors import RequestError, ResourceError
from components.files import atomic
from components.h3.layout import Floats
from components.weights.formats.header import Part, read_header
from pipelines.configuration.saved import save_config
from pipelines.configuration.settings import Settings
from pipelines.log import Log
from pipelines.planning.plan import Plan
from pipelines.run_folder import LATENTS, finishing_command

FORMAT_VERSION = "1"


@dataclass(frozen=True)
class Latents:
    video: Floats  # [24, T, H/16, W/16]
    audio: Floats  # [2, 32, A]


def save_latents(settings: Settings, log: Log, latents: Latents) -> Latents:
    try:
        _write(log.folder, latents)
    except ResourceError as error:
        rescue = Path(tempfile.mkdtemp(prefix="h3run-rescued-"))
        _write(rescue, latents)
        save_config(rescue, log.config_files)
        command = finishing_command(log.folder, settings.config_dir, saved_in=rescue)
        raise ResourceError(f"{error} The latents are saved in {rescue}. To finish the run: {command}") from error
    return latents


def load_latents(plan: Plan) -> Latents:
    from components.weights.formats.reader import read_tensor

    path, geometry = Path(str(plan.settings.run.replay)) / LATENTS, plan.request.geometry
    if not path.is_file():
        raise RequestError(f"{path.parent} has no latents, so its denoising did not finish. Run it again with replay.")
    header = read_header(path)
    if header.metadata.get("format", FORMAT_VERSION) != FORMAT_VERSION:
        raise RequestError(f"{path} is in format {header.metadata['format']}, from a newer h3run. Upgrade to open it.")
    for name, shape in (("video", geometry.video_shape), ("audio", geometry.audio_shape)):
        if name not in header.tensors or header.tensors[name].shape != shape:
            raise RequestError(
                f"{path} has no {name} latents of shape {list(shape)}. Keep the run's own canvas and frames."
            )
    return Latents(*(read_tensor(header.tensors[name]).float().numpy() for name in ("video", "audio")))


def latent_statistics(vae: Part, trailing_axes: int) -> tuple[Floats, Floats]:
    """The mean and deviation that take the transformer's latents to a VAE's own scale."""
    mean, std = (vae.config.get(key) or [default] for key, default in (("latents_mean", 0), ("latents_std", 1)))
    shape = (-1, *[1] * trailing_axes)
    return np.array(mean, dtype=np.float32).reshape(shape), np.array(std, dtype=np.float32).reshape(shape)


def _write(folder: Path, latents: Latents) -> None:
    import torch

    from components.weights.formats.tensor_files import save_tensors

    with atomic(folder / LATENTS) as partial:
        tensors = {"video": torch.from_numpy(latents.video), "audio": torch.from_numpy(latents.audio)}
        save_tensors(partial, tensors, {"format": FORMAT_VERSION})
