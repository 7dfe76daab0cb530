"""Checks a prompt against H3's form, without any model. Each finding says how to mend it."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from components.prompts.form import (
    DIALOGUE,
    LANGUAGE_TAG,
    WindowPrompt,
    cut_seconds,
    is_plain,
    preamble_of,
    sections_of,
    shots_of,
    window_prompts,
)
from components.request.prompt import stray_label_warnings, without_opening
from components.request.resolve import Request

SHORTEST_SHOT_SECONDS = 1.2

_ANY_TIME = re.compile(r"\s*At \d+(?::\d|\.\d| ?s\b| seconds?\b)", re.IGNORECASE)
_SPEAKERS = re.compile(r"\((S\d{1,4}(?:, ?S\d{1,4})*)\)")
_MARKDOWN = re.compile(r"```|\*\*\w|^#{1,6} ", re.MULTILINE)


class Finding(NamedTuple):
    rule: str
    message: str


def check_prompt(request: Request) -> list[str]:
    """Returns what is wrong with the form of the request's prompt. In a film, a finding names its windows."""
    prompts = window_prompts(request)
    windows_by_message: dict[str, list[int]] = {}
    for number, prompt in enumerate(prompts, 1):
        for finding in check_window(prompt):
            windows_by_message.setdefault(finding.message, []).append(number)
    messages = []
    for message, numbers in windows_by_message.items():
        noun = "Window" if len(numbers) == 1 else "Windows"
        is_everywhere = len(numbers) == len(prompts)
        messages.append(message if is_everywhere else f"{noun} {', '.join(map(str, numbers))}: {message}")
    return messages


def check_window(prompt: WindowPrompt) -> list[Finding]:
    """Returns the findings for one window's prompt."""
    strays = [Finding("stray label", message) for message in stray_label_warnings(prompt.text, prompt.labels)]
    if is_plain(prompt.text):
        message = (
            "The prompt is not in the form that H3 was trained on, so the picture may barely move, or the description "
            f"may be read aloud. Use rewrite=template, or write the sections {', '.join(prompt.section_names)}."
        )
        return [Finding("plain", message), *strays]
    checks = (_sections, _opening, _shots, _dialogue, _speakers, _labels)
    return list(dict.fromkeys([*(finding for check in checks for finding in check(prompt)), *strays]))


def _sections(prompt: WindowPrompt) -> Iterator[Finding]:
    sections, required = sections_of(prompt.text), prompt.section_names
    present = [name for name, _ in sections]
    order = ", ".join(required)
    for name in required:
        if name not in present:
            yield Finding("missing section", f"The prompt lacks '{name}:'. Add it. The sections are {order}.")
        elif present.count(name) > 1:
            yield Finding("repeated section", f"The prompt has '{name}:' more than once. Join them.")
    for name, content in sections:
        if name not in required:
            kind = "with" if prompt.has_references else "without"
            yield Finding("foreign section", f"A prompt {kind} references has no '{name}:'. Use only {order}.")
        elif not content:
            way_out = "Write N/A for no music." if name == "non_diegetic_music" else "Write at least a sentence there."
            yield Finding("empty section", f"The section {name} is empty. {way_out}")
    known = [name for name in dict.fromkeys(present) if name in required]
    if known != sorted(known, key=required.index):
        yield Finding("section order", f"The prompt's sections are out of order. Put them as {order}.")
    preamble = preamble_of(prompt.text)
    if (without_opening(preamble) if prompt.keyframes else preamble).strip():
        yield Finding("preamble", f"Text stands before the first section. Move it into {prompt.description_name}.")
    if _MARKDOWN.search(DIALOGUE.sub("", prompt.text)):
        yield Finding("markdown", "The prompt holds Markdown. Remove its code fences, asterisks and # headings.")


def _opening(prompt: WindowPrompt) -> Iterator[Finding]:
    opening = prompt.opening()
    if opening is None or not prompt.has_only_end_frames:
        return
    if not re.match(rf"\s*{re.escape(opening)}[ \t\r]*\n[ \t\r]*\n", prompt.text):
        yield Finding(
            "opening",
            "The prompt does not start with the keyframe line for this clip. Set keyframe_opening=true, or start with "
            f"this line and a blank one: {opening}",
        )


def _shots(prompt: WindowPrompt) -> Iterator[Finding]:
    shots = shots_of(prompt.description)
    if not shots:
        yield Finding("no shot", f"The section {prompt.description_name} has no shot. Start the action with [Shot 1].")
        return
    numbers = [number for number, _ in shots]
    if numbers != list(range(1, len(shots) + 1)):
        listed = ", ".join(map(str, numbers))
        yield Finding("shot numbers", f"The shots are numbered {listed}. Number them from 1, each once and in order.")
    cuts = []
    for number, text in shots:
        seconds, example = cut_seconds(text), f"'[Shot {number}] At 00:03.500,'"
        if number == 1:
            if _ANY_TIME.match(text):
                yield Finding("first shot's time", "[Shot 1] has a time. Remove it: the first shot starts the clip.")
        elif seconds is not None:
            cuts.append((number, seconds))
        elif _ANY_TIME.match(text):
            yield Finding("time format", f"The time of [Shot {number}] is not MM:SS.mmm. Write it as in {example}.")
        else:
            yield Finding("missing time", f"[Shot {number}] has no time. Start it as in {example}.")
    yield from _cut_times(cuts, prompt.seconds)


def _cut_times(cuts: list[tuple[int, float]], length: float) -> Iterator[Finding]:
    """Checks when the shots start. `cuts` holds the number and the start of each shot but the first."""
    for number, start in cuts:
        if start >= length:
            yield Finding(
                "time past the end",
                f"[Shot {number}] starts at {start:.3f} s, and the clip lasts {length:.3f} s. "
                "Start it earlier, or lengthen the clip.",
            )
    for (earlier, before), (number, start) in pairwise(cuts):
        if start <= before:
            yield Finding("time order", f"[Shot {number}] does not start after [Shot {earlier}]. Give it a later time.")
    inside = [(number, start) for number, start in cuts if start < length]
    if not inside:
        return
    stops = [*(start for _, start in inside), length]
    for (number, start), stop in zip([(1, 0.0), *inside], stops, strict=True):
        if 0 <= round(stop - start, 3) < SHORTEST_SHOT_SECONDS:
            yield Finding(
                "short shot",
                f"[Shot {number}] lasts {stop - start:.2f} s, which may look like a glitch. "
                f"Give each shot at least {SHORTEST_SHOT_SECONDS} s.",
            )


def _dialogue(prompt: WindowPrompt) -> Iterator[Finding]:
    example = "<d>[English] Hello.</d>"
    if re.search(r"</?d>", DIALOGUE.sub("", prompt.text)):
        yield Finding("unpaired tag", f"A dialogue tag lacks its partner. Write each line as {example}")
    for tag in re.findall(r"<\s*/?\s*[dD]\s*>", prompt.text):
        if tag not in ("<d>", "</d>"):
            yield Finding("misspelt tag", f"{tag} is not a dialogue tag. Write exactly <d> and </d>.")
    for block in DIALOGUE.findall(prompt.description):
        if not LANGUAGE_TAG.match(block):
            yield Finding("no language", f"The line {block[:40]!r} names no language. Write it as {example}")
    for name, content in sections_of(prompt.text):
        if name in prompt.section_names and name != prompt.description_name and "<d>" in content:
            yield Finding("misplaced speech", f"There is speech in {name}. Move it into {prompt.description_name}.")


def _speakers(prompt: WindowPrompt) -> Iterator[Finding]:
    marks = " ".join(_SPEAKERS.findall(prompt.description))
    numbers = sorted({int(number) for number in re.findall(r"\d+", marks)})
    if numbers != list(range(1, len(numbers) + 1)):
        listed = ", ".join(f"S{number}" for number in numbers)
        yield Finding("speaker numbers", f"The speakers are {listed}. Number them from S1, without a gap.")
    before_first_line, tag, _ = prompt.description.partition("<d>")
    if tag and not _SPEAKERS.search(before_first_line) and "<Audio" not in before_first_line:
        yield Finding("no speaker", "The first spoken line has no speaker. Put (S1) after the one who says it.")


def _labels(prompt: WindowPrompt) -> Iterator[Finding]:
    text = DIALOGUE.sub("", prompt.text)
    for kind, number in re.findall(r"<([A-Za-z]+) (\d{1,4})>", text):
        if kind not in ("Subject", "Picture", "Video", "Audio"):
            yield Finding("unknown label", f"<{kind} {number}> is no label. Use Picture, Video, Audio or Subject.")
    for label in re.findall(r"<(?:Subject|Picture|Video|Audio) \d+(?![\d>])", text):
        yield Finding("open label", f"The label {label} is not closed. Write {label}>.")
    definitions = dict(sections_of(text)).get("subject_definitions", "")
    for label in re.findall(r"<Subject \d+>", text):
        if not re.search(rf"{label} (?:is|are)\b", definitions):
            way_out = f"Add '{label} is ...' to subject_definitions." if prompt.has_references else "Describe it."
            yield Finding("undefined subject", f"{label} is never defined. {way_out}")
    for label in prompt.labels:
        # The line for two keyframes names them without angle brackets.
        if not re.search(rf"\b{label.strip('<>')}\b" if prompt.keyframes else label, text):
            yield Finding("unused file", f"The prompt never names {label}. Say what it is for, or leave its file out.")
