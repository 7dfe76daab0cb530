"""This module opens the clip that `continue_from` names: a run, a video, or what a later run kept of either."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from components.backends.latents import describe_saved
from components.h3.geometry import FPS, MAX_FRAMES, round_down_frames
from components.h3.windows import Scene
from components.media.inputs import open_regular
from components.media.probe import VideoFile, probe
from components.request.canvas import Size
from components.request.condition import Remarks
from components.request.copies import FOLDER, source_of
from components.request.kept import LIST, Footage, KeptSound, read_list
from components.request.settings import RequestSettings
from components.system.errors import H3Error, RequestError
from components.system.files import read_json, sha256
from components.system.run_files import LATENTS, RESULT

ENDING = "ending.mov"  # in the copy of a video: the frames and the sound that the VAEs encode


@dataclass(frozen=True, eq=False)
class Earlier:
    given: Path  # the file or folder that was named
    path: Path  # the latents, or the video whose end is encoded
    digest: str
    size: Size
    scenes: tuple[Scene, ...]  # of the latents, or of those that the video's end will give
    video: VideoFile | None  # None for latents
    footage: Footage | None
    sounds: tuple[KeptSound, ...]

    @property
    def frames(self) -> int:
        return self.scenes[-1].stop

    def fill_in_canvas(self, asked: RequestSettings) -> RequestSettings:
        """Gives a request the size of the latents, as far as the user left it open."""
        if self.video or asked.aspect_ratio not in (None, "auto"):
            return asked
        return replace(asked, width=asked.width or self.size[0], height=asked.height or self.size[1])


def open_earlier(given: Path, asked: RequestSettings, remarks: Remarks) -> Earlier:
    """Opens the file or the folder that is continued, and refuses a clip that is shorter than the overlap."""
    path = main_file(given)
    with open_regular(path, "video") as file:
        is_latents = file.read(9)[4:] == b"\0\0\0\0{"  # the high bytes of a header's length, and its first character
    earlier = _latents(given, path, asked) if is_latents else _video(given, path, asked, remarks)
    if is_latents:
        remarks.notes += _cut_ending_notes(earlier)
    if earlier.scenes[-1].frames < asked.overlap:
        raise _shorter_than_overlap(path, asked.overlap)
    return earlier


def main_file(given: Path) -> Path:
    """Returns the file that tells one earlier clip from another."""
    if not given.is_dir():
        return given
    for name in (LATENTS, ENDING):
        if (given / name).is_file():
            return given / name
    raise RequestError(
        f"{given} has no {LATENTS}. Give continue_from a video file, or the folder of a run that finished denoising. "
        "After pipeline=decode, that is the folder that was decoded."
    )


def _latents(given: Path, path: Path, asked: RequestSettings) -> Earlier:
    width, height, scenes = describe_saved(path)
    folder = path.parent if (path.parent / LIST).is_file() else path.parent / FOLDER
    footage, sounds = read_list(folder, asked.fit) if path.name == LATENTS else (None, ())
    if scenes[0].start and footage is None:
        raise RequestError(
            f"{path} follows footage that its run kept in {FOLDER}/, and that is not beside it. "
            "Give continue_from the run's whole folder, or its video.mp4."
        )
    return Earlier(given, path, sha256(path), (width, height), scenes, None, footage, sounds)


def _cut_ending_notes(earlier: Earlier) -> list[str]:
    """Says so if the run's MP4 was cut to its duration, since a continuation shows all that its latents hold."""
    shown = None
    with suppress(H3Error):  # Latents need no record beside them.
        shown = read_json(earlier.path.with_name(RESULT)).get("frames")
    if not isinstance(shown, int) or shown >= earlier.frames:
        return []
    return [
        f"The earlier MP4 was cut to {shown / FPS:.2f} s. The frames that were cut off come back, "
        f"so the new part starts at {earlier.frames / FPS:.2f} s."
    ]


def _video(given: Path, path: Path, asked: RequestSettings, remarks: Remarks) -> Earlier:
    if not isinstance(video := probe(path), VideoFile):
        raise RequestError(f"{path} is not a video, so it cannot be continued. A picture can be the first_frame.")
    if video.frames < asked.overlap:
        raise _shorter_than_overlap(path, asked.overlap)
    remarks.warnings += video.warnings
    source = source_of(path)
    size = source.size or (video.width, video.height)
    if given.is_dir():
        footage, sounds = read_list(given, asked.fit)
    elif asked.remake_earlier:
        footage, sounds = None, ()
    else:
        footage = Footage(video, asked.fit)
        sounds = (KeptSound.of(video.sound, 0, video.frames, source.digest),) if video.sound else ()
    if footage:
        scene = Scene(footage.video.frames - asked.overlap, asked.overlap)
    else:
        scene = Scene(0, _frames_to_remake(video, remarks))
    return Earlier(given, path, source.digest, size, (scene,), video, footage, sounds)


def _frames_to_remake(video: VideoFile, remarks: Remarks) -> int:
    if video.frames > MAX_FRAMES:
        raise RequestError(
            f"{video.path} lasts {video.duration:.0f} s, and a video that is remade may last {MAX_FRAMES // FPS} s. "
            "Leave remake_earlier out."
        )
    frames = round_down_frames(video.frames)
    if frames < video.frames:
        remarks.notes.append(
            f"{video.path}: its first {video.frames - frames} frames are left out, as the model takes 17n+5 frames."
        )
    return frames


def _shorter_than_overlap(path: Path, overlap: int) -> RequestError:
    return RequestError(
        f"{path} is shorter than the overlap of {overlap} frames ({overlap / FPS:.2f} s). "
        "Lower overlap, or give its last frame as first_frame."
    )
