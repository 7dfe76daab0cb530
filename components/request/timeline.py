"""This module turns the lengths that people ask for into windows: how many, how long, and where they lie."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from components.h3.geometry import CHUNK_FRAMES, FPS, MAX_FRAMES, Geometry, round_down_frames, round_up_frames
from components.h3.windows import Window, cut_windows, scenes_of
from components.request.canvas import Size
from components.request.condition import Remarks
from components.request.earlier import Earlier
from components.request.prompt import count_parts
from components.request.settings import MAX_WINDOWS, RequestSettings, Shot
from components.system.errors import RequestError
from components.weights.model import ModelSettings


@dataclass(frozen=True)
class Timeline:
    shots: Sequence[Shot]
    lengths: list[list[int]]  # the frames of each shot's windows
    spans: list[range]  # the frames that each shot adds to the film
    frames: int  # of the MP4


def plan_timeline(
    asked: RequestSettings,
    shots: Sequence[Shot],
    model: ModelSettings,
    earlier: Earlier | None,
    sound_stop: int | None,
    remarks: Remarks,
) -> Timeline:
    """Returns each shot's span and the lengths of its windows. A given sound ends at the frame `sound_stop`."""
    start, wanted = earlier.frames if earlier else 0, None
    if isinstance(asked.duration, str):
        wanted = sound_stop
    elif asked.duration is not None:
        wanted = frames_in(asked.duration)
    if wanted is not None and wanted <= start:
        raise RequestError(
            f"duration is the whole film's, and the clip that is continued already lasts {start / FPS:.2f} s, "
            "with any frames that were cut off its end. "
            "Raise it, or give the new part's length with windows and frames."
        )
    if wanted is not None and wanted <= (asked.frames or 0):
        raise RequestError(f"The film is no longer than one window of frames={asked.frames}. Leave frames out.")
    rules = Lengths(model, asked.overlap, asked.frames)
    counts = [asked.windows or count_parts(shot.prompt) for shot in shots]
    lengths = rules.of_shots(shots, counts, None if wanted is None else wanted - start)
    is_plain_clip = not earlier and sound_stop is None and len(lengths) == len(lengths[0]) == 1
    if wanted is not None and not is_plain_clip and asked.frames is None and len(lengths) == len(lengths[0]) == 1:
        # The MP4 is cut to length anyway, so its one window can be of a length that the model knows.
        lengths = [[max(lengths[0][0], round_up_frames(model.trained_frames[0]))]]

    spans = []
    for shot, shot_lengths in zip(shots, lengths, strict=True):
        spans.append(range(start, start + rules.added(shot, shot_lengths)))
        start = spans[-1].stop
    for shot, shot_lengths in zip(shots, lengths, strict=True):
        frames = shot.frames or asked.frames
        if is_plain_clip and wanted is not None:
            frames = wanted
        if frames not in (None, shot_lengths[0]) and (is_plain_clip or (wanted is None and shot.duration is None)):
            remarks.notes.append(
                f"Rounded up to {shot_lengths[0]} frames ({shot_lengths[0] / FPS:.2f} s): the model makes 17n+5 frames."
            )
    if wanted is not None and not spans[-1].start < wanted <= start:
        raise RequestError(
            f"The shots last {start / FPS:.2f} s, and duration is {wanted / FPS:.2f} s. "
            "Leave duration out, or leave out the length of a shot that is to fill the rest."
        )
    return Timeline(shots, lengths, spans, start if wanted is None or is_plain_clip else wanted)


def windows_by_shot(timeline: Timeline, canvas: Size, overlap: int, earlier: Earlier | None) -> list[list[Window]]:
    """Returns each shot's windows, in their places in the film."""
    by_shot: list[list[Window]] = []
    scene = earlier.scenes[-1] if earlier else None
    for shot, lengths, span in zip(timeline.shots, timeline.lengths, timeline.spans, strict=True):
        if shot.join == "cut":
            scene = None
        if scene and scene.frames < overlap:
            raise RequestError(f"Shot {len(by_shot)} is shorter than overlap={overlap}. Lengthen it, or lower overlap.")
        by_shot.append(cut_windows([Geometry(*canvas, frames) for frames in lengths], overlap, span.start, scene))
        scene = scenes_of(by_shot[-1])[-1]
    return by_shot


@dataclass(frozen=True)
class Lengths:
    """Holds the rules by which a shot is cut into windows."""

    model: ModelSettings
    overlap: int
    frames: int | None  # one window's, for a shot that does not say

    def of_shots(self, shots: Sequence[Shot], counts: Sequence[int | None], new_frames: int | None) -> list[list[int]]:
        """Returns the frames of each shot's windows. Those without a length share what is left of `new_frames`."""
        lengths: dict[int, list[int]] = {}
        for index, shot in enumerate(shots):
            if new_frames is None or shot.frames or shot.duration:
                wanted = None if shot.duration is None else frames_in(shot.duration)
                lengths[index] = self._of_shot(shot, counts[index], wanted)
        open_shots = [index for index in range(len(shots)) if index not in lengths]
        for done, index in enumerate(open_shots):
            left = (new_frames or 0) - sum(self.added(shots[other], lengths[other]) for other in lengths)
            if left <= 0:
                raise RequestError(f"duration leaves no time for shot {index + 1}. Raise it, or shorten other shots.")
            lengths[index] = self._of_shot(shots[index], counts[index], math.ceil(left / (len(open_shots) - done)))
        if sum(map(len, lengths.values())) > MAX_WINDOWS:
            raise RequestError(f"A film has at most {MAX_WINDOWS} windows. Make it in parts, with continue_from.")
        return [lengths[index] for index in range(len(shots))]

    def added(self, shot: Shot, lengths: Sequence[int]) -> int:
        """Returns how many frames a shot's windows add to the film."""
        return sum(lengths) - self.overlap * (len(lengths) - (shot.join == "cut"))

    def _of_shot(self, shot: Shot, count: int | None, new_frames: int | None) -> list[int]:
        frames, continues = self.frames if shot.frames is None else shot.frames, shot.join == "continue"
        if new_frames is None:
            window = round_up_frames(self.model.frames if frames is None else frames)
            if continues or (count or 1) > 1:
                self._require_something_new(window)
            return [window] * (count or 1)

        longest = round_down_frames(min(self.model.trained_frames[1], MAX_FRAMES))
        if frames is not None:
            longest = round_up_frames(frames)
        if not continues and (count == 1 or (count is None and new_frames <= longest)):
            return [round_up_frames(new_frames)]
        chunks = math.ceil((new_frames - (0 if continues else self.overlap)) / CHUNK_FRAMES)
        if count is None:
            self._require_something_new(longest)
            count = math.ceil(chunks * CHUNK_FRAMES / (longest - self.overlap))
        if count > MAX_WINDOWS:
            raise RequestError(
                f"{new_frames / FPS:.0f} seconds take more than {MAX_WINDOWS} windows. "
                "Lower duration, or make the film in parts with continue_from."
            )
        if chunks < count:
            raise RequestError(f"duration is too short for {count} windows. Raise it, or lower windows or overlap.")
        shares = [chunks // count + (index < chunks % count) for index in range(count)]
        lengths = [round_up_frames(self.overlap + share * CHUNK_FRAMES) for share in shares]
        if frames is not None and lengths[0] > longest:
            raise RequestError(f"{count} windows of {longest} frames do not fill the duration. Leave frames out.")
        return lengths

    def _require_something_new(self, window: int) -> None:
        if self.overlap >= window:
            raise RequestError(
                f"overlap={self.overlap} leaves nothing new in a window of {window} frames. "
                "Raise frames, or lower overlap."
            )


def frames_in(seconds: float) -> int:
    return max(1, math.ceil(round(min(seconds, 1e6) * FPS, 6)))
