"""Some footage and sounds go into the MP4 as they are. A run lists them, so that a continuation finds them again."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from components.media.audio import stream_audio
from components.media.pictures import Fit
from components.media.probe import SoundFile, VideoFile, probe
from components.media.sound import Layer
from components.system.errors import RequestError
from components.system.files import contained_name, read_json, write_json

LIST = "kept.json"


@dataclass(frozen=True)
class Footage:
    """Footage is a video that fills the film's first frames."""

    video: VideoFile
    fit: Fit
    copy_name: str = ""


@dataclass(frozen=True)
class KeptSound:
    layer: Layer
    path: Path
    digest: str  # of the user's file
    copy_name: str = ""

    @staticmethod
    def of(file: SoundFile, start: int, stop: int, digest: str) -> "KeptSound":
        return KeptSound(Layer(start, stop, file.sample_rate, partial(stream_audio, file)), file.path, digest)


def footage_notes(footage: Footage, size: tuple[int, int]) -> list[str]:
    """Says how the footage changes to fit a film of this size, if it does."""
    width, height = footage.video.width, footage.video.height
    if (width, height) == size:
        return []
    change = "scaled"
    if abs(width * size[1] / (height * size[0]) - 1) > 0.005:
        change = {"crop": "cropped", "pad": "padded", "stretch": "stretched"}[footage.fit]
    return [f"The {width}x{height} video is {change} to the film's {size[0]}x{size[1]}. output_size sets that size."]


def write_list(folder: Path, footage: Footage | None, sounds: Sequence[KeptSound], within: str = "") -> None:
    """Lists the copies. If `folder` is itself one of a run's copies, `within` is its name."""
    listed = [
        {"file": os.path.relpath(sound.copy_name, within or "."), "digest": sound.digest}
        | {"start": sound.layer.start, "stop": sound.layer.stop}
        for sound in sounds
    ]
    name = os.path.relpath(footage.copy_name, within or ".") if footage else None
    write_json(folder / LIST, {"footage": name, "sounds": listed})


def read_list(folder: Path, fit: Fit) -> tuple[Footage | None, tuple[KeptSound, ...]]:
    """Opens what `write_list` listed. A folder without a list has neither footage nor sounds."""
    path = folder / LIST
    if not path.is_file():
        return None, ()
    listed, footage, sounds = read_json(path), None, []
    try:
        if listed["footage"]:
            video = probe(folder / contained_name(listed["footage"], str(path)))
            if not isinstance(video, VideoFile):
                raise TypeError
            footage = Footage(video, fit)
        for entry in listed["sounds"]:
            sound = probe(folder / contained_name(entry["file"], str(path)))
            if not isinstance(sound, SoundFile):
                raise TypeError
            sounds.append(KeptSound.of(sound, int(entry["start"]), int(entry["stop"]), str(entry["digest"])))
    except (KeyError, TypeError, ValueError) as error:
        raise RequestError(f"{path} is damaged. Copy the run again, or continue from its video.mp4.") from error
    return footage, tuple(sounds)
