"""This module reads the prompt, splits it among the windows, and adds the opening line that keyframes may get."""

import re
from collections.abc import Sequence
from contextlib import suppress

from components.h3.geometry import FPS
from components.h3.windows import Window
from components.request.condition import Remarks
from components.request.film import Film
from components.request.keyframes import Anchor, Keyframe, keyframes_in
from components.request.settings import RequestSettings
from components.system.errors import RequestError
from components.system.files import read_text, user_path
from components.weights.model import ModelSettings

MAX_PROMPT_BYTES = 1 << 18
MAX_PROMPT_FILE_BYTES = 4 * MAX_PROMPT_BYTES
PROMPT_SEPARATOR = "\n---\n"
_SEPARATOR_LINE = re.compile(r"(?m)^---[ \t\r]*$")

# The fixed wording of MiniMax's prompt guide, which the model was trained on.
_ALIGNMENT = "How the reference pictures align with the target video \u2014 "
_OPENINGS: dict[tuple[Anchor, ...], str] = {
    (
        "first",
    ): "For the target video, at 0.00 seconds into the target video, <Picture 1> (from [Shot 1]) is fully referenced.",
    ("last",): _ALIGNMENT
    + "<Picture 1> (from [Shot {shot}]) aligns with the {end:.2f}-second mark of the target video.",
    ("first", "last"): _ALIGNMENT + "Picture 1 (from Shot 1) aligns with the 0.00-second mark of the target video; "
    "Picture 2 (from Shot {shot}) aligns with the {end:.2f}-second mark of the target video.",
}
# One of those lines as people retype it, or as it was for another length or other pictures.
_ANY_OPENING = re.compile(
    r"(?:for\s+the\s+target\s+video,?\s+at\b.{0,120}?\bfully\s+referenced"
    r"|how\s+the\s+reference\s+pictures?\s+aligns?\s+with\s+the\s+target\s+video"
    r"(?:.{0,120}?\bmark\s+of\s+the\s+target\s+video(?=\s*;)){0,8}.{0,120}?\bmark\s+of\s+the\s+target\s+video)\.?\s*",
    re.IGNORECASE | re.DOTALL,
)


def read_prompt(asked: RequestSettings) -> str | None:
    """Returns the prompt that the user gave, as a text or as a file."""
    if asked.prompt_file is not None:
        return read_text(user_path(asked.prompt_file), MAX_PROMPT_FILE_BYTES).removesuffix("\n")
    return asked.prompt


def count_parts(prompt: str | None) -> int | None:
    """Returns how many windows the lines of `---` ask for, or None if the prompt has none."""
    parts = len(_SEPARATOR_LINE.split(prompt or ""))
    return parts if parts > 1 else None


def choose_prompt(
    shots: Sequence[tuple[str | None, int]], opening: bool, model: ModelSettings, film: Film, remarks: Remarks
) -> str:
    """Returns the text that the model gets, from each shot's prompt and its number of windows."""
    sample = model.keyframe_prompt if film.keyframes or film.references else model.prompt
    texts = [sample if text is None else text for text, _ in shots]
    if any(len(text.encode()) > MAX_PROMPT_BYTES for text in texts):
        raise RequestError(f"The prompt is past the limit of {MAX_PROMPT_BYTES:,} bytes. Shorten it.")
    parts = [part for text, (_, count) in zip(texts, shots, strict=True) for part in split_prompt(text, count)]
    for window, text in zip(film.windows, parts, strict=True):
        if not text and not film.labels(window):
            way_out = " If a line of --- belongs to the text, add windows=1." if len(parts) > 1 else ""
            raise RequestError(f"The prompt is empty. Give some text, or a first_frame.{way_out}")
    prompt = texts[0] if len(shots) == 1 else PROMPT_SEPARATOR.join(parts)
    if opening and film.keyframes:
        prompt = _with_openings(prompt, film)
    elif model.wants_form and film.keyframes and all(text is None for text, _ in shots):
        # The sample is our own text, so it gets the line that H3's form wants, wherever MiniMax gives one.
        with suppress(RequestError):
            prompt = _with_openings(prompt, film)
    if any(text is None for text, _ in shots):
        remarks.notes.append(f"No prompt was given, so the model's sample is used: {sample}")
    for window, text in zip(film.windows, parts, strict=True):
        strays = stray_label_warnings(text, film.labels(window))
        remarks.warnings += [warning for warning in strays if warning not in remarks.warnings]
    return prompt


def last_prompt(prompt: str, windows: int) -> str:
    """Returns the last window's prompt, without an opening line that speaks of that window's keyframes."""
    text = split_prompt(prompt, windows)[-1]
    return without_opening(text)


def without_opening(text: str) -> str:
    """Returns a window's prompt without any line that says when its keyframes appear."""
    return _ANY_OPENING.sub("", text).strip() if _ANY_OPENING.search(text) else text


def opening_line(anchors: tuple[Anchor, ...], last_shot: int, frames: int) -> str:
    """Returns MiniMax's line for a first frame, a last frame, or both."""
    return _OPENINGS[anchors].format(shot=last_shot, end=frames / FPS)


def split_prompt(prompt: str, windows: int) -> list[str]:
    """Returns each window's prompt. Lines of `---` separate them, and without any, all windows get the same."""
    parts = [part.strip() for part in _SEPARATOR_LINE.split(prompt)]
    if windows == 1 or len(parts) == 1:
        return [prompt] * windows
    if len(parts) != windows:
        raise RequestError(
            f"Lines of --- cut the prompt into {len(parts)} parts, and windows={windows}. "
            "Give one prompt for all the windows, or one for each."
        )
    return parts


def _with_openings(prompt: str, film: Film) -> str:
    parts = []
    for window, text in zip(film.windows, split_prompt(prompt, len(film.windows)), strict=True):
        anchors = tuple(_anchor_in(window, keyframe) for keyframe in keyframes_in(window, film.keyframes))
        if anchors and (film.references or anchors not in _OPENINGS):
            raise RequestError(
                "keyframe_opening has MiniMax's wording only for first and last frames without references. "
                "Leave it out, and say in the prompt when each picture appears."
            )
        frames = min(window.stop, film.frames) - window.start
        parts.append(_with_opening(text, anchors, frames) if anchors else text)
    return PROMPT_SEPARATOR.join(parts)


def _anchor_in(window: Window, keyframe: Keyframe) -> Anchor:
    """Returns a keyframe's place within its window, since a shot's ends are not the film's."""
    ends: dict[int, Anchor] = {window.start: "first", window.stop - 1: "last"}
    return ends.get(keyframe.frame, keyframe.anchor)


def _with_opening(prompt: str, anchors: tuple[Anchor, ...], frames: int) -> str:
    """Starts the prompt with the right opening line, in place of any that it has."""
    last_shot = max(map(int, re.findall(r"\[Shot (\d{1,3})\]", prompt)), default=1)
    opening = opening_line(anchors, last_shot, frames)
    present = _ANY_OPENING.findall(prompt)
    if prompt.startswith(opening) and len(present) == 1:
        return prompt
    rest = _ANY_OPENING.sub("", prompt).strip() if present else prompt
    return f"{opening}\n\n{rest}"


def stray_label_warnings(text: str, labels: Sequence[str]) -> list[str]:
    """Returns a warning for each label in a window's prompt that none of its files has."""
    known = f"The files are {', '.join(labels)}." if labels else "See references and keyframes."
    strays = sorted({*re.findall(r"<(?:Picture|Video|Audio) \d+>", text)} - {*labels})
    return [f"The prompt names {stray}, and no file has that label. {known}" for stray in strays]
