"""This module turns the settings into a request that is checked and exact, with every file opened."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from components.h3.geometry import FPS, MIN_FRAMES, Geometry
from components.h3.windows import Window
from components.request.canvas import (
    Size,
    crop_notes,
    nearest_aspect,
    untrained_size_warnings,
    with_default_canvas,
)
from components.request.condition import Remarks
from components.request.continuation import Continuation
from components.request.earlier import Earlier, open_earlier
from components.request.film import Film
from components.request.kept import footage_notes
from components.request.keyframes import Keyframe, Keyframes, fit_keyframes, keyframe_files
from components.request.prompt import choose_prompt, read_prompt
from components.request.references import References, open_references
from components.request.settings import RequestSettings, Shot
from components.request.soundtrack import Soundtrack, open_soundtrack, place_soundtrack
from components.request.timeline import Timeline, plan_timeline, windows_by_shot
from components.system.errors import RequestError
from components.system.files import user_path
from components.weights.model import ModelSettings


@dataclass(frozen=True)
class Request:
    prompt: str
    seed: int
    film: Film
    remarks: Remarks
    pinned_settings: dict[str, object]  # the values that give the same film again, in place of what was left open

    @property
    def geometry(self) -> Geometry:
        """Returns the canvas, and the length of the whole film."""
        return self.film.geometry

    @property
    def keyframes(self) -> tuple[Keyframe, ...]:
        return self.film.keyframes


def resolve_request(asked: RequestSettings, model: ModelSettings, canvas_limit: Size | None) -> Request:
    """Opens the given files, and decides the canvas, the windows and the prompt.

    `canvas_limit` takes the place of the model's default canvas if it is smaller.
    """
    remarks, given_prompt = Remarks(), read_prompt(asked)
    earlier = open_earlier(user_path(asked.continue_from), asked, remarks) if asked.continue_from else None
    if earlier is None or earlier.video:  # A continued run hands on settings that the user did not give.
        remarks.warnings += _unused_setting_warnings(asked, given_prompt)
    sound = place_soundtrack(user_path(asked.soundtrack), asked, earlier) if asked.soundtrack else None
    shots = _shots(asked, given_prompt, earlier)
    timeline = plan_timeline(asked, shots, model, earlier, sound.stop if sound else None, remarks)
    canvas, keyframes = _canvas_and_keyframes(asked, model, canvas_limit, earlier, timeline, remarks)
    by_shot = windows_by_shot(timeline, canvas, asked.overlap, earlier)
    windows = tuple(window for shot_windows in by_shot for window in shot_windows)
    for geometry in dict.fromkeys(window.geometry for window in windows):
        remarks.warnings += [text for text in untrained_size_warnings(geometry, model) if text not in remarks.warnings]

    references = _open_references(asked, timeline.shots, by_shot, remarks)
    kept = None if asked.remake_earlier else earlier
    soundtrack = open_soundtrack(sound, windows, timeline.frames, kept, remarks) if sound else None
    output_size = asked.output_sides or canvas
    remarks.notes += crop_notes(canvas, output_size)
    if earlier and earlier.footage:
        remarks.notes += footage_notes(earlier.footage, output_size)
    continuation = None
    if earlier or len(windows) > 1:
        with_given_sound = soundtrack.windows if soundtrack else ()
        continuation = Continuation(windows, _under(soundtrack, earlier), asked.fit, output_size, with_given_sound)
    with_references = tuple(window for some in references for window in some.windows)
    conditions = (Keyframes(keyframes, windows, with_references) if keyframes else None, continuation, *references)

    seeds, numbers = [], []
    for index, (shot, shot_windows) in enumerate(zip(timeline.shots, by_shot, strict=True)):
        first_seed = asked.seed + index if shot.seed is None else shot.seed
        seeds += [(first_seed + offset) % 2**64 for offset in range(len(shot_windows))]
        numbers += [index + 1] * len(shot_windows)
    film = Film(
        windows=windows,
        seeds=tuple(seeds),
        frames=timeline.frames,
        output_size=output_size,
        conditions=tuple(condition for condition in (*conditions, soundtrack) if condition),
        earlier_scenes=earlier.scenes if earlier else (),
        shot_numbers=tuple(numbers) if asked.shot_list else (),
    )
    prompts = [(shot.prompt, len(lengths)) for shot, lengths in zip(timeline.shots, timeline.lengths, strict=True)]
    prompt = choose_prompt(prompts, asked.keyframe_opening, model, film, remarks)
    pinned = _pinned_settings(asked, film, given_prompt if asked.shot_list else prompt, soundtrack)
    return Request(prompt, asked.seed, film, remarks, pinned)


def _shots(asked: RequestSettings, prompt: str | None, earlier: Earlier | None) -> list[Shot]:
    """Returns the film's shots, each with its prompt. A film without a shot list is one shot."""
    if asked.shots and not asked.shot_list:
        raise RequestError("shots is read when a job's config is composed. Here, give its rows as shot_list.")
    if not asked.shot_list:
        return [Shot(prompt=prompt, join="continue" if earlier else "cut")]
    if asked.windows is not None:
        raise RequestError("Give shots or windows, not both. A shot's duration or its lines of --- give it windows.")
    if asked.shot_list[0].join == "continue" and earlier is None:
        raise RequestError("The first shot has nothing to continue. Join it by a cut, or give continue_from.")
    if asked.shot_list[0].join == "cut" and earlier and not earlier.footage and earlier.frames < MIN_FRAMES:
        raise RequestError(f"Before a cut, a video that is remade needs {MIN_FRAMES} frames. Leave remake_earlier out.")
    return [replace(shot, prompt=prompt) if shot.prompt is None else shot for shot in asked.shot_list]


def _unused_setting_warnings(asked: RequestSettings, prompt: str | None) -> list[str]:
    """Warns of each of the film's settings that every shot replaces with one of its own."""
    if not asked.shot_list:
        return []
    given = {"prompt": prompt, "seed": asked.seed, "frames": asked.frames, "references": asked.references}
    return [
        f"{key} changes nothing, since every shot has its own. Empty that cell for the shots that are to take it."
        for key, value in given.items()
        if value and all(getattr(shot, key) is not None for shot in asked.shot_list)
    ]


def _canvas_and_keyframes(
    asked: RequestSettings,
    model: ModelSettings,
    canvas_limit: Size | None,
    earlier: Earlier | None,
    timeline: Timeline,
    remarks: Remarks,
) -> tuple[Size, tuple[Keyframe, ...]]:
    default = min((model.width, model.height), canvas_limit or (model.width, model.height), key=math.prod)
    asked = with_default_canvas(earlier.fill_in_canvas(asked) if earlier else asked, model, default)
    if earlier and asked.aspect_ratio in (None, "auto") and None in (asked.width, asked.height):
        asked = replace(asked, aspect_ratio=nearest_aspect(earlier.size))
    shots = list(zip(timeline.shots, timeline.spans, strict=True))
    files = keyframe_files(asked, shots, timeline.frames, earlier.frames if earlier else 0)
    return fit_keyframes(files, asked, timeline.frames, default, remarks)


def _open_references(
    asked: RequestSettings, shots: Sequence[Shot], by_shot: Sequence[Sequence[Window]], remarks: Remarks
) -> list[References]:
    """Opens the references of the film and of its shots. A shot's own take the place of the film's."""
    opened: list[References] = []
    other_windows: list[Window] = []
    for number, (shot, windows) in enumerate(zip(shots, by_shot, strict=True), 1):
        if shot.references:
            opened.append(open_references(asked, shot.references, tuple(windows), f"shot_{number}_references", remarks))
        else:
            other_windows += windows
    if asked.references and other_windows:
        opened.insert(0, open_references(asked, asked.references, tuple(other_windows), "references", remarks))
    for references in opened:
        if all(reference.kind == "sound" for reference in references.items):
            raise RequestError(
                f"{references.items[0].path} is a sound, which is a reference only beside a picture or a video. "
                "Add one, or give the sound as soundtrack."
            )
    return opened


def _under(soundtrack: Soundtrack | None, earlier: Earlier | None) -> Earlier | None:
    """Returns the earlier clip without the sounds that the soundtrack covers, which need not be kept."""
    if earlier is None or soundtrack is None:
        return earlier
    start, stop = soundtrack.start, soundtrack.stop
    heard = [sound for sound in earlier.sounds if sound.layer.start < start or sound.layer.stop > stop]
    return replace(earlier, sounds=tuple(heard))


def _pinned_settings(
    asked: RequestSettings, film: Film, prompt: str | None, soundtrack: Soundtrack | None
) -> dict[str, object]:
    pinned: dict[str, object] = {"width": film.window.width, "height": film.window.height, "aspect_ratio": None}
    pinned |= {"prompt": prompt, "prompt_file": None, "shots": None}
    pinned |= {"soundtrack_start": soundtrack.start / FPS} if soundtrack else {"soundtrack": None}
    if not any(references.name == "references" for references in film.references):
        pinned["references"] = None
    if isinstance(asked.duration, str):
        pinned["duration"] = film.frames / FPS
    if asked.shot_list:
        return pinned
    is_one_whole_window = film.frames == film.window.frames and len(film.windows) == 1 and not film.earlier_scenes
    if asked.duration is None or is_one_whole_window:
        pinned |= {"frames": film.window.frames, "duration": None}
    return pinned | {"keyframe_opening": False}
