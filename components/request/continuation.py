"""Each window goes on from the end of the film so far. The first may go on from an earlier clip."""

import shutil
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from components.backends.latents import Latents
from components.h3.config import TransformerConfig
from components.h3.geometry import FPS, audio_latents_in
from components.h3.layout import Floats, Given
from components.h3.windows import Window
from components.media.audio import read_audio
from components.media.mp4 import FOR_CODING_AGAIN, write_mp4
from components.media.pictures import Fit
from components.media.sound import MODEL_RATE, resample
from components.media.untagged import write_exact_video, write_sound
from components.media.video import read_video, stream_video
from components.request.canvas import Size, visible_part
from components.request.condition import Condition, Encoded, Line, Streams
from components.request.copies import Copy, Source, keep_copies, link_or_copy
from components.request.earlier import ENDING, Earlier
from components.request.kept import Footage, KeptSound, write_list
from components.request.recordings import Frames, Recording, Waveform
from components.system.errors import RequestError
from components.system.files import atomic, remove
from components.system.run_files import LATENTS

_PICTURE, _SOUND = "earlier picture", "earlier sound"
_COPY, _FOOTAGE = "continue_from_1", "footage.mp4"


@dataclass(frozen=True, eq=False)
class Continuation(Condition):
    windows: tuple[Window, ...]
    earlier: Earlier | None
    fit: Fit
    output_size: Size
    with_given_sound: tuple[Window, ...]  # Their whole sound is given, so they need none from the overlap.

    def __post_init__(self) -> None:
        earlier = self.earlier
        if earlier and not earlier.video and self._canvas != earlier.size:
            raise RequestError(
                f"{earlier.path} is {earlier.size[0]}x{earlier.size[1]}, and its latents cannot be resized. "
                "Leave the canvas unset, or continue from that run's video.mp4."
            )

    def recordings(self) -> dict[str, Recording]:
        if self.earlier is None or self.earlier.video is None:
            return {}
        count = self.earlier.scenes[0].frames
        return {
            _PICTURE: Frames(count, *self._canvas, count, self._ending_on_the_canvas),
            _SOUND: Waveform(audio_latents_in(count), lambda: resample(*self._ending_sound)),
        }

    def blocks(self, window: Window) -> list[Given]:
        if not window.overlap:
            return []
        audio_latents = 0 if window in self.with_given_sound else window.shared_audio_latents
        return [Given(0, window.shared_latent_frames, audio_latents)]

    def latents(self, window: Window, encoded: Encoded, so_far: Streams | None) -> list[Floats]:
        if so_far is None:
            return []
        video, audio = window.tail(*so_far)
        return [video] if window in self.with_given_sound else [audio, video]

    def beginning(self, encoded: Encoded) -> list[Streams]:
        if self.earlier is None:
            return []
        if self.earlier.video:
            return [(encoded[_PICTURE], encoded[_SOUND])]
        return Latents.load(self.earlier.path, self.windows[0].geometry, self.earlier.scenes).by_scene()

    def footage(self) -> Footage | None:
        if self.earlier is None or self.earlier.footage is None:
            return None
        return replace(self.earlier.footage, copy_name=f"{_COPY}/{_FOOTAGE}")

    def sounds(self) -> list[KeptSound]:
        named = []
        for number, sound in enumerate(self.earlier.sounds if self.earlier else (), 1):
            suffix = ".flac" if self._is_users_video else sound.path.suffix
            named.append(replace(sound, copy_name=f"{_COPY}/sound_{number}{suffix}"))
        return named

    def copies(self) -> list[Copy]:
        if self.earlier is None:
            return []
        return [Copy(_COPY, self.earlier.given, Source(self.earlier.digest), self._write_copy)]

    def identity(self) -> dict[str, object]:
        last = self.windows[-1]
        identity: dict[str, object] = {"continue_from": self.earlier.digest} if self.earlier else {}
        return identity | {"windows": [len(self.windows), last.geometry.frames, last.overlap]}

    def description(self, config: TransformerConfig, rows: int) -> list[Line]:
        lines = [("Continues", f"{self.earlier.given}: {self.earlier.frames} frames")] if self.earlier else []
        for number, window in enumerate(self.windows, 1):
            join = ", after a cut" if window.start else ""
            if window.overlap:
                join = f", sharing {window.overlap} frames"
            lines.append((f"Window {number}", f"{window.start / FPS:.2f} to {window.stop / FPS:.2f} s{join}"))
        return lines

    @property
    def _is_users_video(self) -> bool:
        """Says whether the earlier clip is a file that may carry metadata, and not what a run wrote."""
        return self.earlier is not None and self.earlier.video is not None and not self.earlier.given.is_dir()

    @property
    def _canvas(self) -> Size:
        return self.windows[0].geometry.width, self.windows[0].geometry.height

    @cached_property
    def _ending(self) -> NDArray[np.uint8]:
        """Returns the video's last frames, at the size of the part of the canvas that the MP4 shows."""
        assert self.earlier and self.earlier.video
        size = visible_part(self._canvas, self.output_size)
        return read_video(self.earlier.video, self.earlier.scenes[0].frames, *size, last=True, fit=self.fit)

    def _ending_on_the_canvas(self) -> NDArray[np.uint8]:
        """Fills the margins that the MP4 cuts off, so that the picture does not jump where the new part begins."""
        _, height, width, _ = self._ending.shape
        across, down = (self._canvas[0] - width) // 2, (self._canvas[1] - height) // 2
        return np.pad(self._ending, ((0, 0), (down, down), (across, across), (0, 0)), mode="edge")

    @cached_property
    def _ending_sound(self) -> tuple[Floats, int]:
        """Returns the sound of the video's last frames, with its sample rate."""
        assert self.earlier and self.earlier.video
        video, count = self.earlier.video, self.earlier.scenes[0].frames
        if video.sound is None:
            return np.zeros((2, 0), np.float32), MODEL_RATE
        return read_audio(video.sound, (video.frames - count) / FPS, count / FPS), video.sound.sample_rate

    def _write_copy(self, path: Path) -> None:
        """Writes a folder that can be continued in place of the earlier clip."""
        earlier, footage, sounds = self.earlier, self.footage(), self.sounds()
        assert earlier
        with atomic(path) as folder:
            if earlier.video:
                ending = partial(write_exact_video, frames=self._ending, sound=self._ending_sound)
                keep_copies([Copy(ENDING, earlier.path, Source(earlier.digest, size=earlier.size), ending)], folder)
            else:
                folder.mkdir()
                shutil.copyfile(earlier.path, folder / LATENTS)
            if footage and self._is_users_video:
                frames = (frame[None] for frame in stream_video(footage.video, *self.output_size, footage.fit))
                write_mp4(folder / _FOOTAGE, frames, *self.output_size, None, FOR_CODING_AGAIN)
            elif footage:
                link_or_copy(footage.video.path, folder / _FOOTAGE)
            for sound in sounds:
                copy = folder / Path(sound.copy_name).name
                if self._is_users_video:
                    write_sound(copy, sound.layer.blocks(), sound.layer.sample_rate, "flac")
                else:
                    link_or_copy(sound.path, copy)
            write_list(folder, footage, sounds, within=_COPY)
            remove(path)  # that of an earlier attempt, since a folder cannot replace another
