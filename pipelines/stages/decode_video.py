"""This stage decodes the video latents with an option of the group `decoder`, and writes the MP4 with its sound.

The options come first in this file, and then the stage, `DecodeVideo`. Each chunk of frames is encoded while the next
is decoded.
"""

import shlex
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from components.backends.hardware import Device, Holding
from components.backends.latents import Latents, to_vae_scale
from components.backends.protocol import VideoDecoder
from components.cache.store import Cache
from components.h3.geometry import FPS
from components.h3.layout import Floats
from components.media.mp4 import write_mp4
from components.media.sound import Layer, Mix, Sound, fit_sound, samples_in
from components.media.video import stream_video
from components.request.canvas import visible_part
from components.request.film import Film
from components.request.keyframes import Keyframe
from components.request.resolve import Request
from components.scores.distances import psnr
from components.system.errors import NumericError, RequestError
from components.system.files import file_state
from components.system.run_files import VIDEO
from components.weights.formats.parts import PartName
from components.weights.inventory import ModelPart
from components.weights.sources.tiny_decoder import ADDRESS, DOWNLOAD_BYTES, TinyDecoderFile
from pipelines.engine import Engine
from pipelines.graph import Stage
from pipelines.planning import footprint
from pipelines.planning.choices import FP8_CAPABILITY, require_capability
from pipelines.planning.footprint import Footprint
from pipelines.planning.plan import Download, Plan
from pipelines.runs.folder import PICTURE_ONLY
from pipelines.runs.log import Log

Chunks = Iterator[NDArray[np.uint8]]  # of frames, each [frames, height, width, 3]


class Decoder(Protocol):
    """A decoder is an option of the group `decoder`. `DecodeVideo` passes planning's questions on to it."""

    parts: ClassVar[tuple[PartName, ...]] = ()

    def other_downloads(self, plan: Plan) -> list[Download]:
        return []

    def check(self, plan: Plan) -> None:
        """Refuses a job that it cannot do."""

    def check_device(self, device: Device) -> None:
        """Refuses a device that it cannot run on."""

    def download(self, cache: Cache, engine: Engine, log: Log) -> None:
        """Fetches any weights that are not the model's."""

    @abstractmethod
    def memory(self, plan: Plan) -> Footprint: ...

    @abstractmethod
    def decode(self, latents: Floats, vae: ModelPart, cache: Cache, engine: Engine, log: Log) -> Chunks:
        """Loads the decoder now, and returns the frames as they come. Only the first rank gets any."""


@dataclass(frozen=True)
class FullDecoder(Decoder):
    """This is the checkpoint's own VAE. Several ranks share out its tiles."""

    parts: ClassVar[tuple[PartName, ...]] = ("video_decoder",)
    fp8: ClassVar[bool] = False

    def memory(self, plan: Plan) -> Footprint:
        return footprint.decoding_video(plan.settings.hardware, plan.weights_of("video_decoder"), plan.request.geometry)

    def decode(self, latents: Floats, vae: ModelPart, cache: Cache, engine: Engine, log: Log) -> Chunks:
        def build(holding: Holding) -> VideoDecoder:
            return engine.backend.video_decoder(vae.part, holding, self.fp8)

        with log.loading():
            decoder = engine.large_model("vae", (vae.identity, self.fp8), build)
            decoder.preload()
        return _then_released(engine.ranks.decode(decoder, to_vae_scale(latents, vae.part), log.tick), decoder, log)


@dataclass(frozen=True)
class Fp8Decoder(FullDecoder):
    """This is the same VAE, with the products of its blocks in FP8."""

    name: ClassVar[str] = "fp8"
    fp8: ClassVar[bool] = True

    def check(self, plan: Plan) -> None:
        if plan.settings.hardware.backend != "torch":
            hardware = plan.settings.choices["hardware"]
            raise RequestError(f"decoder=fp8 runs only on torch, not with hardware={hardware}. Use decoder=full.")

    def check_device(self, device: Device) -> None:
        require_capability(device, FP8_CAPABILITY, "decoder=fp8", "decoder=full")


@dataclass(frozen=True)
class TinyDecoder(TinyDecoderFile, Decoder):
    """This is TAEH3, for drafts. It takes the transformer's latents as they are."""

    name: ClassVar[str] = "tiny"

    def other_downloads(self, plan: Plan) -> list[Download]:
        return [] if self.is_downloaded(plan.cache.folder) else [Download("tiny decoder", 1, DOWNLOAD_BYTES, ADDRESS)]

    def memory(self, plan: Plan) -> Footprint:
        return footprint.decoding_tiny(plan.request.geometry)

    def check(self, plan: Plan) -> None:
        if self.path:
            self.part(plan.cache.folder)

    def download(self, cache: Cache, engine: Engine, log: Log) -> None:
        def fetch() -> None:
            if not self.is_downloaded(cache.folder):
                with log.progress.showing("download"):
                    self.fetch(cache.folder, log.tick)

        engine.helper("tiny decoder's file", (self, cache.folder), fetch)  # so that later jobs do not hash it again

    def decode(self, latents: Floats, vae: ModelPart, cache: Cache, engine: Engine, log: Log) -> Chunks:
        if not engine.ranks.is_first:
            return iter(())
        with log.loading():
            ingredients = self, file_state(self.file(cache.folder))
            decoder = engine.large_model(
                "vae", ingredients, lambda _: engine.backend.tiny_decoder(self.part(cache.folder))
            )
            decoder.preload()
        log.note(f"This is a draft. For the full picture: pipeline=decode {shlex.quote(f'replay={log.folder}')}")
        return _then_released(decoder.decode(latents, log.tick), decoder, log)


def _then_released(chunks: Chunks, decoder: VideoDecoder, log: Log) -> Chunks:
    yield from chunks
    decoder.release()
    log.add({"kernels": decoder.kernels()})


@dataclass(frozen=True)
class DecodeVideo(Stage):
    on_every_rank: ClassVar[bool] = True
    writes: ClassVar[bool] = True

    decoder: Decoder

    def parts(self, request: Request) -> Sequence[PartName]:
        return self.decoder.parts

    def other_downloads(self, plan: Plan) -> list[Download]:
        return self.decoder.other_downloads(plan)

    def memory(self, plan: Plan) -> Footprint:
        return self.decoder.memory(plan)

    def check(self, plan: Plan) -> list[str]:
        self.decoder.check(plan)
        return []

    def check_device(self, device: Device) -> None:
        self.decoder.check_device(device)

    def __call__(
        self,
        latents: Latents,
        sound: tuple[Floats, int],
        keyframes: tuple[Keyframe, ...],
        film: Film,
        vae: ModelPart,
        cache: Cache,
        engine: Engine,
        log: Log,
    ) -> Path:
        def decode(video: Floats) -> Chunks:
            return self.decoder.decode(video, vae, cache, engine, log)

        # Footage before a cut covers its whole scene, which may also be too short for the decoder.
        scenes = zip(film.scenes, latents.by_scene(), strict=True)
        shown = {scene.start: video for scene, (video, _) in scenes if scene.stop > film.first_decoded_frame}
        first_video, *later_videos = shown.values()
        decoded = chain(decode(first_video), chain.from_iterable(map(decode, later_videos)))
        if not engine.ranks.is_first:
            list(decoded)  # this decodes the rank's share of the tiles, which the first rank puts together
            return log.folder / VIDEO
        new_frames = _new_frames(decoded, min(shown), keyframes, film, log)
        chunks = chain(_footage(film, log), _at_output_size(new_frames, film))
        try:
            fitted = _whole_sound(film, *sound, log)
        except NumericError as error:
            write_mp4(log.folder / PICTURE_ONLY, chunks, *film.output_size, None)
            raise NumericError(f"{error} The picture is kept in {log.folder / PICTURE_ONLY}.") from error
        write_mp4(log.folder / VIDEO, chunks, *film.output_size, fitted)
        log.add({"video_path": str(log.folder / VIDEO)})
        return log.folder / VIDEO


def _whole_sound(film: Film, waveform: Floats, sample_rate: int, log: Log) -> Sound | Mix:
    """Returns the decoded sound, with those that were given in their places."""
    given = [sound.layer for sound in film.sounds]
    if not film.needs_decoded_sound:
        return Mix(given, film.frames)
    start = film.first_decoded_frame
    overlap = samples_in(start - film.scenes[0].start, sample_rate)
    decoded = fit_sound(waveform[:, overlap:], film.frames - start, sample_rate)
    for warning in decoded.warnings:
        log.warn(warning)
    if not given and not start:
        return decoded
    return Mix([Layer(start, film.frames, decoded.sample_rate, decoded.blocks), *given], film.frames)


def _footage(film: Film, log: Log) -> Chunks:
    """Yields the frames of the video that is continued, which never pass through the model."""
    footage = film.footage
    if footage is None:
        return
    for index, frame in enumerate(stream_video(footage.video, *film.output_size, footage.fit)):
        if index % FPS == 0:
            log.tick(index, footage.video.frames)
        yield frame[None]


def _new_frames(decoded: Chunks, first_frame: int, keyframes: Sequence[Keyframe], film: Film, log: Log) -> Chunks:
    """Yields the decoded frames that the MP4 gets, and records how near each keyframe's frame is to its picture.

    `decoded` starts at the film's frame `first_frame`.
    """
    likeness = {}
    for chunk in decoded:
        for keyframe in keyframes:
            if first_frame <= keyframe.frame < first_frame + len(chunk):
                likeness[str(keyframe.anchor)] = psnr(keyframe.pixels, chunk[keyframe.frame - first_frame])
        yield chunk[max(film.first_decoded_frame - first_frame, 0) : max(film.frames - first_frame, 0)]
        first_frame += len(chunk)
    log.add({"keyframe_psnr": likeness})


def _at_output_size(chunks: Chunks, film: Film) -> Chunks:
    """Scales the middle of the canvas that has the output's aspect."""
    width, height = film.window.width, film.window.height
    if (width, height) == film.output_size:
        yield from chunks
        return
    shown_width, shown_height = visible_part((width, height), film.output_size)
    left, top = (width - shown_width) // 2, (height - shown_height) // 2
    box = left, top, left + shown_width, top + shown_height
    for frame in chain.from_iterable(chunks):
        yield np.asarray(Image.fromarray(frame).resize(film.output_size, Image.Resampling.LANCZOS, box))[None]
