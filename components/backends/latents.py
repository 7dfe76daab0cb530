"""This module handles latents: their noise, their scale in each VAE, and their file."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from components.h3.decoding import PIXEL_MEAN, PIXEL_STD
from components.h3.geometry import (
    CHUNK_FRAMES,
    CHUNK_LATENTS,
    PIXELS_PER_LATENT,
    Geometry,
    audio_latents_in,
    latent_frames_in,
)
from components.h3.layout import Floats
from components.h3.windows import Scene
from components.system.errors import RequestError
from components.system.files import atomic
from components.weights.formats.parsing import read_header
from components.weights.formats.parts import Part

ONE_CLIP_FORMAT, SCENES_FORMAT = "1", "2"
POSTERIOR_SEED = 42
_LENGTH_BYTES = 8  # A safetensors file starts with the length of its header.


@dataclass(frozen=True)
class Latents:
    """Holds a film's video and audio latents, in the transformer's normalised scale."""

    video: Floats  # [24, T, H/16, W/16]
    audio: Floats  # [2, 32, A]
    scenes: tuple[Scene, ...] = ()  # which lie end to end along time. It is empty for one clip from the film's start.

    @staticmethod
    def of_scenes(streams: Sequence[tuple[Floats, Floats]], scenes: Sequence[Scene]) -> "Latents":
        videos, sounds = zip(*streams, strict=True)
        is_one_clip = len(scenes) == 1 and scenes[0].start == 0
        video, audio = np.concatenate(videos, axis=1), np.concatenate(sounds, axis=-1)
        return Latents(video, audio, () if is_one_clip else tuple(scenes))

    def by_scene(self) -> list[tuple[Floats, Floats]]:
        """Returns each scene's video and audio latents."""
        if len(self.scenes) < 2:
            return [(self.video, self.audio)]
        video_cuts = list(accumulate(latent_frames_in(scene.frames) for scene in self.scenes[:-1]))
        audio_cuts = list(accumulate(audio_latents_in(scene.frames) for scene in self.scenes[:-1]))
        videos, sounds = np.split(self.video, video_cuts, axis=1), np.split(self.audio, audio_cuts, axis=-1)
        return [(video.copy(), audio.copy()) for video, audio in zip(videos, sounds, strict=True)]

    def save(self, path: Path) -> None:
        """Writes a safetensors file. The library's own writer would shuffle the metadata, and ignore the umask."""
        metadata = {"format": ONE_CLIP_FORMAT}
        if self.scenes:
            metadata = {"format": SCENES_FORMAT, "scenes": json.dumps(self.scenes)}
        header, data = {}, b""
        for name, latents in (("audio", self.audio), ("video", self.video)):
            start = len(data)
            data += latents.astype("<f4").tobytes()
            header[name] = {"dtype": "F32", "shape": latents.shape, "data_offsets": [start, len(data)]}
        checksum = hashlib.sha256(metadata.get("scenes", "").encode())
        checksum.update(data)
        text = json.dumps({"__metadata__": metadata | {"checksum": checksum.hexdigest()}, **header}).encode()
        text += b" " * (-len(text) % _LENGTH_BYTES)
        with atomic(path) as partial:
            partial.write_bytes(len(text).to_bytes(_LENGTH_BYTES, "little") + text + data)

    @staticmethod
    def load(path: Path, canvas: Geometry, scenes: Sequence[Scene]) -> "Latents":
        """Reads saved latents, and refuses those that are damaged or that are not of this canvas and these scenes."""
        from components.weights.formats.tensor_io import read_tensor

        width, height, saved_scenes = describe_saved(path)
        if (width, height, saved_scenes) != (canvas.width, canvas.height, tuple(scenes)):
            raise RequestError(
                f"{path} holds latents of another shape: {width}x{height}, {saved_scenes[-1].stop} frames. "
                "Keep the run's own canvas and frames."
            )
        tensors = read_header(path).tensors
        video, audio = (read_tensor(tensors[name]).float().numpy() for name in ("video", "audio"))
        return Latents(video, audio, () if len(scenes) == 1 and scenes[0].start == 0 else saved_scenes)


def describe_saved(path: Path) -> tuple[int, int, tuple[Scene, ...]]:
    """Returns the width, the height and the scenes of saved latents, once their checksum has been checked."""
    header = read_header(path)
    version = header.metadata.get("format", ONE_CLIP_FORMAT)
    if version not in (ONE_CLIP_FORMAT, SCENES_FORMAT):
        raise RequestError(f"{path} is in format {version}, from a newer h3run. Upgrade to open it.")
    if "checksum" in header.metadata and header.metadata["checksum"] != _checksum(path, header.metadata.get("scenes")):
        raise RequestError(f"{path} is damaged: it does not match its checksum. Copy it again, or replay its run.")

    shapes = {name: tensor.shape for name, tensor in header.tensors.items()}
    if len(shape := shapes.get("video", ())) == 4:
        frames = shape[1] // CHUNK_LATENTS * CHUNK_FRAMES + CHUNK_LATENTS
        try:
            listed = json.loads(header.metadata.get("scenes", "[]"))
            scenes = tuple(Scene(int(start), int(length)) for start, length in listed) or (Scene(0, frames),)
        except (ValueError, TypeError) as error:
            raise RequestError(f"{path} has a damaged list of scenes. Copy it again, or replay its run.") from error
        clip = Geometry(shape[3] * PIXELS_PER_LATENT, shape[2] * PIXELS_PER_LATENT, frames)
        video_shape = (clip.video_shape[0], sum(latent_frames_in(scene.frames) for scene in scenes), *shape[2:])
        audio_shape = (*clip.audio_shape[:2], sum(audio_latents_in(scene.frames) for scene in scenes))
        if (shape, shapes.get("audio")) == (video_shape, audio_shape):
            return clip.width, clip.height, scenes
    raise RequestError(f"{path} does not hold a clip's latents. Give a run's folder, or a video file.")


def _checksum(path: Path, scenes: str | None) -> str:
    with path.open("rb") as file:
        file.seek(_LENGTH_BYTES + int.from_bytes(file.read(_LENGTH_BYTES), "little"))
        return hashlib.file_digest(file, lambda: hashlib.sha256((scenes or "").encode())).hexdigest()


class Noise:
    """Draws noise on the CPU as diffusers does, so that a seed means the same on every back end.

    The order of the draws matters.
    """

    def __init__(self, seed: int) -> None:
        import torch

        self.generator = torch.Generator().manual_seed(seed)

    def draw(self, *shape: int) -> Floats:
        import torch

        return torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu").numpy()


def to_vae_scale(latents: Floats, vae: Part) -> Floats:
    """Converts the transformer's normalised latents to those that the VAE decodes."""
    mean, std = _statistics(vae, latents)
    return latents * std + mean


def from_vae_scale(latents: Floats, vae: Part) -> Floats:
    """Converts the latents that a VAE encoded to the transformer's normalised ones."""
    mean, std = _statistics(vae, latents)
    return (latents - mean) / std


def normalized_pixels(pictures: NDArray[np.uint8]) -> Floats:
    """Converts [n, height, width, 3] bytes to the [n, 3, height, width] floats that the video VAE encodes."""
    return np.ascontiguousarray(((pictures / 255 - PIXEL_MEAN) / PIXEL_STD).transpose(0, 3, 1, 2), dtype=np.float32)


def sample_posterior(moments: Floats) -> Floats:
    """Draws latents from [48, T, h, w] means and log-variances, rounded through float16 as in training."""
    means, log_variances = np.split(moments, 2)
    sampled = means + np.exp(0.5 * log_variances.clip(-30, 20)) * Noise(POSTERIOR_SEED).draw(*means.shape)
    return np.asarray(sampled.astype(np.float16), dtype=np.float32)


def _statistics(vae: Part, latents: Floats) -> tuple[Floats, Floats]:
    """Returns each channel's mean and deviation. Channels come first in video latents, and second in audio."""
    mean, std = (vae.config.get(key) or [default] for key, default in (("latents_mean", 0), ("latents_std", 1)))
    shape = (-1, 1, 1, 1) if latents.ndim == 4 else (-1, 1)
    return np.array(mean, dtype=np.float32).reshape(shape), np.array(std, dtype=np.float32).reshape(shape)
