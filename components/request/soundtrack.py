"""A soundtrack is a sound that the picture follows. The model hears its latents, and the MP4 gets the waveform."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from components.h3.config import TransformerConfig
from components.h3.geometry import FPS
from components.h3.layout import Floats
from components.h3.windows import Window
from components.media.audio import read_audio
from components.media.probe import SoundFile, VideoFile, probe
from components.media.sound import MODEL_RATE, Layer, resample, samples_in
from components.media.untagged import write_sound
from components.request.condition import Condition, Encoded, Line, Remarks
from components.request.copies import Copy, Source, source_of, too_short
from components.request.earlier import Earlier
from components.request.kept import KeptSound
from components.request.recordings import SAMPLES_PER_LATENT, Recording, Waveform
from components.request.settings import RequestSettings
from components.system.errors import RequestError

_COPY = "soundtrack_1.wav"


@dataclass(frozen=True)
class PlacedSound:
    """Holds the soundtrack's file and its place in the film, which are known before the film's length is."""

    file: SoundFile
    source: Source
    start: int  # the film's frame at which it begins

    @property
    def stop(self) -> int:
        return self.start + max(1, round(self.file.duration * FPS))


@dataclass(frozen=True, eq=False)
class Soundtrack(Condition):
    path: Path
    source: Source
    samples: Floats  # [2, n], from `start` on
    rate: int
    start: int
    stop: int
    windows: tuple[Window, ...]  # those that follow it: all of them, unless it ends before the first

    def recordings(self) -> dict[str, Recording]:
        return {
            _name(window): Waveform(window.geometry.audio_latents, partial(self._heard_in, window))
            for window in self.windows
        }

    def holds_audio(self, window: Window) -> bool:
        return window in self.windows

    def held_audio(self, window: Window, encoded: Encoded) -> Floats:
        return encoded[_name(window)]

    def sounds(self) -> list[KeptSound]:
        layer = Layer(self.start, self.stop, self.rate, lambda: [self.samples])
        return [KeptSound(layer, self.path, self.source.digest, _COPY)]

    def copies(self) -> list[Copy]:
        write = partial(write_sound, blocks=[self.samples], rate=self.rate, kind="wav")
        return [Copy(_COPY, self.path, self.source, write)]

    def identity(self) -> dict[str, object]:
        return {"soundtrack": self.source.digest, **({"soundtrack_start": self.start} if self.start else {})}

    def description(self, config: TransformerConfig, rows: int) -> list[Line]:
        return [("Soundtrack", f"{self.path}, from {self.start / FPS:.2f} s" if self.start else str(self.path))]

    def _heard_in(self, window: Window) -> Floats:
        """Returns the samples that this window hears, after silence if the sound starts within it."""
        first = samples_in(window.scene_start - self.start, MODEL_RATE) + window.audio_start * SAMPLES_PER_LATENT
        count = window.geometry.audio_latents * SAMPLES_PER_LATENT
        heard = self._at_the_models_rate[:, max(first, 0) : max(first + count, 0)]
        silence = min(max(-first, 0), count)
        return np.pad(heard, ((0, 0), (silence, 0)))

    @cached_property
    def _at_the_models_rate(self) -> Floats:
        return resample(self.samples, self.rate)


def place_soundtrack(path: Path, asked: RequestSettings, earlier: Earlier | None) -> PlacedSound:
    """Places a soundtrack under the new part. If the earlier clip ends with the same sound, it plays on instead."""
    file = probe(path)
    sound = file.sound if isinstance(file, VideoFile) else file
    if not isinstance(sound, SoundFile):
        raise RequestError(f"{path} has no sound, so it cannot be the soundtrack. Give a sound, or a video with one.")
    source = source_of(path)
    if asked.soundtrack_start is not None:
        return PlacedSound(sound, source, round(asked.soundtrack_start * FPS))
    if earlier is None or asked.remake_earlier:
        return PlacedSound(sound, source, 0)
    # Playing on from an older place in the film would cover every sound that has come since.
    at_the_end = [kept for kept in earlier.sounds if kept.layer.stop >= earlier.frames]
    if at_the_end and at_the_end[-1].digest == source.digest:
        return PlacedSound(sound, source, at_the_end[-1].layer.start)
    return PlacedSound(sound, source, earlier.frames)


def open_soundtrack(
    sound: PlacedSound, windows: tuple[Window, ...], frames: int, earlier: Earlier | None, remarks: Remarks
) -> Soundtrack | None:
    """Reads the part that a film of `frames` uses. `earlier` is the clip whose sound stays, if there is one."""
    file, start, stop = sound.file, sound.start, windows[-1].stop
    if start >= frames:
        raise RequestError(f"The film ends at {frames / FPS:.2f} s, before soundtrack_start. Give an earlier time.")
    # One frame more is read, so that what a window hears does not depend on whether another follows it.
    seconds = (stop - start + 1) / FPS
    if not sound.source.is_whole and file.duration < seconds - 0.5 / FPS:
        raise too_short(file.path, "soundtrack")
    if earlier and start < earlier.frames and sound.stop <= earlier.frames + 1:
        remarks.notes.append("The soundtrack ends before the new part, so the model makes that part's sound.")
        if any((kept.digest, kept.layer.start) == (sound.source.digest, start) for kept in earlier.sounds):
            return None
        stop, windows = min(sound.stop, earlier.frames), ()
    elif abs(sound.stop - frames) > 1:
        change = "cut" if sound.stop > frames else "padded with silence"
        place = f"the {(frames - start) / FPS:.2f} s from {start / FPS:.2f} s on"
        if not start:
            place = f"the clip's {frames / FPS:.2f} s"
        remarks.notes.append(f"The soundtrack's {file.duration:.2f} s are {change} to {place}.")
    source = replace(sound.source, is_whole=sound.source.is_whole and file.duration <= seconds)
    return Soundtrack(file.path, source, read_audio(file, 0, seconds), file.sample_rate, start, stop, windows)


def _name(window: Window) -> str:
    return f"soundtrack from frame {window.start}"
