"""Reads the parts of H3's prompt form, and gathers the facts of a window that a prompt must agree with."""

import re
from dataclasses import dataclass

from components.h3.geometry import FPS
from components.h3.windows import Window
from components.request.keyframes import Anchor, keyframes_in
from components.request.prompt import opening_line, split_prompt, without_opening
from components.request.resolve import Request

SOUND_SECTIONS = ("overall_soundscape", "non_diegetic_music")
BASE_SECTIONS = ("integrated_multimodal_description", *SOUND_SECTIONS)
REFERENCE_SECTIONS = ("subject_definitions", "summary", "retention_analysis", "detailed_description", *SOUND_SECTIONS)

# "summary" is also a plain word, so it heads a section only at the start of a line or before its bracket.
_HEADING = re.compile(
    r"(\b(?:integrated_multimodal_description|subject_definitions|retention_analysis|detailed_description"
    r"|overall_soundscape|non_diegetic_music)|^summary|\bsummary(?=: \[)) ?:",
    re.MULTILINE,
)
SHOT = re.compile(r"\[Shot (\d{1,4})\]")
CUT_TIME = re.compile(r"\s*At (\d\d):([0-5]\d\.\d{3})(?!\d)")
DIALOGUE = re.compile(r"<d>((?:(?!</?d>).)*)</d>", re.DOTALL)
LANGUAGE_TAG = re.compile(r"\s*\[[^\[\]\n]{1,40}\]")


@dataclass(frozen=True)
class WindowPrompt:
    """Holds one window's prompt, with the facts that it must agree with. Windows that are alike compare equal."""

    text: str
    frames: int
    labels: tuple[str, ...] = ()  # of the files that the text encoder is shown
    keyframes: tuple[int, ...] = ()  # the frame, within the window, of each keyframe that has a label
    has_references: bool = False

    @property
    def seconds(self) -> float:
        return self.frames / FPS

    @property
    def section_names(self) -> tuple[str, ...]:
        return REFERENCE_SECTIONS if self.has_references else BASE_SECTIONS

    @property
    def description_name(self) -> str:
        """Names the section that holds the shots and the speech."""
        return self.section_names[-3]

    @property
    def description(self) -> str:
        return dict(sections_of(self.text)).get(self.description_name, "")

    @property
    def keyframe_seconds(self) -> list[float]:
        """Returns the time of each labelled keyframe. The last frame counts as the clip's end."""
        return [self.seconds if frame == self.frames - 1 else frame / FPS for frame in self.keyframes]

    def opening(self) -> str | None:
        """Returns the line that says when each keyframe appears, or None if the window has no labelled keyframe."""
        if not self.keyframes:
            return None
        last_shot = max(map(int, SHOT.findall(self.description)), default=1)
        if self.has_only_end_frames:
            ends: tuple[Anchor, ...] = tuple("first" if frame == 0 else "last" for frame in self.keyframes)
            return opening_line(ends, last_shot, self.frames)
        # MiniMax gives no wording for other times, so this extends its line for the two ends.
        cuts = [cut_seconds(body) for _, body in shots_of(self.description)[1:]]
        clauses = []
        for number, seconds in enumerate(self.keyframe_seconds, 1):
            shot = 1 + sum(cut is not None and cut <= seconds for cut in cuts)
            clauses.append(
                f"Picture {number} (from Shot {shot}) aligns with the {seconds:.2f}-second mark of the target video"
            )
        return f"How the reference pictures align with the target video \u2014 {'; '.join(clauses)}."

    @property
    def has_only_end_frames(self) -> bool:
        return {*self.keyframes} <= {0, self.frames - 1}

    def with_opening(self) -> str:
        """Returns the text with the right keyframe line, in place of any that it has."""
        opening = self.opening()
        return f"{opening}\n\n{without_opening(self.text)}" if opening else self.text


def window_prompts(request: Request) -> list[WindowPrompt]:
    """Returns the prompt of each of the request's windows."""
    windows = request.film.windows
    texts = split_prompt(request.prompt, len(windows))
    return [_window_prompt(request, window, text) for window, text in zip(windows, texts, strict=True)]


def _window_prompt(request: Request, window: Window, text: str) -> WindowPrompt:
    film = request.film
    has_references = any(window in references.windows for references in film.references)
    keyframes = [] if has_references else keyframes_in(window, film.keyframes)
    return WindowPrompt(
        text=text,
        frames=min(window.stop, film.frames) - window.start,
        labels=tuple(film.labels(window)),
        keyframes=tuple(keyframe.frame - window.start for keyframe in keyframes),
        has_references=has_references,
    )


def sections_of(text: str) -> list[tuple[str, str]]:
    """Returns each section's name and content, in the order of the text."""
    pieces = _HEADING.split(text)
    return [(name, content.strip()) for name, content in zip(pieces[1::2], pieces[2::2], strict=True)]


def preamble_of(text: str) -> str:
    """Returns what stands before the first section."""
    return _HEADING.split(text, maxsplit=1)[0]


def is_plain(text: str) -> bool:
    """Says whether a prompt has none of the form's sections."""
    return all(name == "summary" for name, _ in sections_of(text))


def shots_of(description: str) -> list[tuple[int, str]]:
    """Returns each shot's number and text."""
    pieces = SHOT.split(description)
    return [(int(number), body) for number, body in zip(pieces[1::2], pieces[2::2], strict=True)]


def cut_seconds(shot_text: str) -> float | None:
    """Returns the time at which a shot starts, if it is written as the form wants."""
    found = CUT_TIME.match(shot_text)
    return 60 * int(found[1]) + float(found[2]) if found else None


def tagged_lines(text: str) -> list[str]:
    """Returns the words within each pair of dialogue tags, without their language."""
    lines = []
    for block in DIALOGUE.findall(text):
        language = LANGUAGE_TAG.match(block)
        lines.append(block[language.end() if language else 0 :].strip())
    return lines
