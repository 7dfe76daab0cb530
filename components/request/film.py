"""A film holds the windows of a clip, and all that the model is given in them."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from components.h3.geometry import Geometry
from components.h3.layout import Floats, Given
from components.h3.prompt import Shown
from components.h3.windows import Scene, Window, longest_of, scenes_of
from components.request.canvas import Size
from components.request.condition import Condition, Encoded, Streams
from components.request.copies import FOLDER, INDEX, Copy, keep_copies
from components.request.kept import LIST, Footage, KeptSound, write_list
from components.request.keyframes import Keyframe, Keyframes
from components.request.recordings import Frames, Recording, Waveform
from components.request.references import References

EncoderName = Literal["picture_encoder", "audio_encoder"]


@dataclass(frozen=True, eq=False)
class Film:
    """A plain clip is a film of one window, with no conditions. Each method gathers what the conditions say."""

    windows: tuple[Window, ...]
    seeds: tuple[int, ...]  # of each window
    frames: int  # of the MP4, which may end before the last window does
    output_size: Size
    conditions: tuple[Condition, ...] = ()  # in the order in which the transformer reads their blocks
    earlier_scenes: tuple[Scene, ...] = ()  # of the clip that it continues
    shot_numbers: tuple[int, ...] = ()  # of each window, if the film has a shot list

    @property
    def window(self) -> Geometry:
        """Returns the size of its longest window."""
        return longest_of(self.windows)

    @property
    def geometry(self) -> Geometry:
        """Returns the canvas, and the length of the whole film."""
        return replace(self.window, frames=self.frames)

    @property
    def scenes(self) -> list[Scene]:
        """Returns the stretches of unbroken latents. They start after the film does if it begins with footage."""
        is_continued = self.windows[0].overlap > 0
        return [*(self.earlier_scenes[:-1] if is_continued else self.earlier_scenes), *scenes_of(self.windows)]

    @property
    def keyframes(self) -> tuple[Keyframe, ...]:
        return next((condition.keyframes for condition in self.conditions if isinstance(condition, Keyframes)), ())

    @property
    def references(self) -> list[References]:
        """Returns the film's references, and those of each shot that has its own."""
        return [condition for condition in self.conditions if isinstance(condition, References)]

    @cached_property
    def recordings(self) -> dict[str, Recording]:
        return {name: item for condition in self.conditions for name, item in condition.recordings().items()}

    @property
    def encoders(self) -> list[EncoderName]:
        """Names the halves of the VAEs that its recordings need."""
        kinds = {type(recording) for recording in self.recordings.values()}
        encoders: dict[type, EncoderName] = {Frames: "picture_encoder", Waveform: "audio_encoder"}
        return [name for kind, name in encoders.items() if kind in kinds]

    @property
    def footage(self) -> Footage | None:
        return next(filter(None, (condition.footage() for condition in self.conditions)), None)

    @property
    def sounds(self) -> list[KeptSound]:
        return [sound for condition in self.conditions for sound in condition.sounds()]

    @property
    def first_decoded_frame(self) -> int:
        return self.footage.video.frames if self.footage else 0

    @property
    def needs_decoded_sound(self) -> bool:
        """Says whether any frame has neither the footage's sound nor another that was given."""
        covered = self.first_decoded_frame
        for start, stop in sorted((sound.layer.start, sound.layer.stop) for sound in self.sounds):
            if start <= covered:
                covered = max(covered, stop)
        return covered < self.frames

    @property
    def gives_sound(self) -> bool:
        """Says whether the transformer reads any clean sound."""
        blocks = (block for window in self.windows for block in self.blocks(window))
        return any(map(self.holds_audio, self.windows)) or any(block.audio_latents for block in blocks)

    @property
    def gives_pictures(self) -> bool:
        """Says whether the transformer reads any given picture."""
        return any(self.blocks(window) for window in self.windows)

    def read(self) -> None:
        """Reads every file now, so that a damaged one stops a run before anything is downloaded or loaded."""
        for recording in self.recordings.values():
            recording.load()

    def identity(self) -> dict[str, object]:
        identity = {key: value for condition in self.conditions for key, value in condition.identity().items()}
        if self.shot_numbers:
            pairs = zip(self.windows, self.seeds, strict=True)
            identity["shots"] = [[window.start, window.stop, seed] for window, seed in pairs]
        return identity

    def labels(self, window: Window) -> list[str]:
        return [label for condition in self.conditions for label in condition.labels(window)]

    def shown(self, window: Window) -> list[Shown]:
        return [item for condition in self.conditions for item in condition.shown(window)]

    def shown_rows(self, window: Window) -> int:
        return sum(condition.shown_rows(window) for condition in self.conditions)

    def blocks(self, window: Window) -> tuple[Given, ...]:
        return tuple(block for condition in self.conditions for block in condition.blocks(window))

    def given_rows(self, window: Window) -> int:
        return sum(block.rows(window.geometry) for block in self.blocks(window))

    def latents(self, window: Window, encoded: Encoded, so_far: Streams | None) -> list[Floats]:
        return [item for condition in self.conditions for item in condition.latents(window, encoded, so_far)]

    def beginning(self, encoded: Encoded) -> list[Streams]:
        return [scene for condition in self.conditions for scene in condition.beginning(encoded)]

    def holds_audio(self, window: Window) -> bool:
        return any(condition.holds_audio(window) for condition in self.conditions)

    def held_audio(self, window: Window, encoded: Encoded) -> Floats | None:
        holders = (condition for condition in self.conditions if condition.holds_audio(window))
        return next((condition.held_audio(window, encoded) for condition in holders), None)

    @cached_property
    def copies(self) -> list[Copy]:
        return [copy for condition in self.conditions for copy in condition.copies()]

    @property
    def file_names(self) -> list[str]:
        """Names the files that it adds to a run's folder."""
        given = [*(copy.name for copy in self.copies), INDEX, LIST] if self.copies else []
        return [*(f"{keyframe.name}.png" for keyframe in self.keyframes), *(f"{FOLDER}/{name}" for name in given)]

    def keep_copies(self, folder: Path) -> None:
        """Writes into `folder` all that a replay or a continuation needs of the given files."""
        keep_copies(self.copies, folder)
        if self.footage or self.sounds:
            write_list(folder, self.footage, self.sounds)
