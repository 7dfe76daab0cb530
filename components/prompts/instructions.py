"""Tells the rewriting model its task. The words are ours, since MiniMax's guides come under the model's licence."""

from collections.abc import Sequence

from components.prompts.check import SHORTEST_SHOT_SECONDS
from components.prompts.form import WindowPrompt
from components.prompts.speech import quotes_in
from components.request.prompt import without_opening

_RULES = f"""\
You turn a short request into a prompt for a model that makes video with sound. Reply with the prompt alone, as plain \
English text without Markdown. Keep all that the request asks for, and add concrete detail that suits it.

Shots. Describe the look, the framing, the people and the place, then what moves, in the order in which it happens, \
and what the camera does. The first shot starts with [Shot 1] and has no time. Use one shot unless the request needs \
a cut. A later shot starts like this: [Shot 2] At 00:03.500, the camera cuts to. Times rise and lie inside the clip, \
and every shot lasts at least {SHORTEST_SHOT_SECONDS} seconds.

Speech. Number the people who speak (S1), (S2) and so on, describe each voice, and write a line like this: \
The baker (S1) says in a warm voice, <d>[English] Good morning.</d> Copy spoken words exactly, in their own language, \
and name that language in the brackets. Never invent, translate or extend speech. If the request has no spoken words, \
write no <d>. Text that is seen in the picture stays in double quotes.
"""

_SOUND = """\
overall_soundscape: One to four sentences on the sounds of the place and of the action, without any speech.

non_diegetic_music: One to three sentences on music that only the audience hears, with its instruments and pace. \
Write N/A unless the request wants music.
"""

_BASE = """\
Any pictures are frames of the clip. Describe them faithfully, and the motion that leads from or to them. Do not \
write a line on how they align with the video, since that is added for you.

Write exactly these three sections, each starting with its name and a colon:

integrated_multimodal_description: [Shot 1] The shots and the speech, in 100 to 300 words.
"""

_WITH_REFERENCES = """\
The request comes with files, which have labels such as <Picture 1>, <Video 1> and <Audio 1>. Name every one of \
them by its label, and no other. You cannot hear the sounds, so say only what they are for.

Write exactly these six sections, each starting with its name and a colon:

subject_definitions: A line for each person, thing, place or style that comes from a file, like this: <Subject 1> is \
the grey cat in <Picture 1>, with a torn ear. Then a line for each sound, like this: <Audio 1> is the voice reference \
for <Subject 1>.

summary: The tasks in one pair of brackets, joined by +, then the gist in a sentence or two. The tasks are reference \
generation, keyframe completion, video editing, video continuation, audio reference and audio reuse.

retention_analysis: A line for each subject and sound, like this: <Subject 1> (appears in [Shot 1]): fully_preserved \
- its fur and torn ear stay. What is seen is fully_preserved, partially_preserved, attribute_transfer or \
weak_reference. A sound is fully_copy, partially_copy, reference or weak_reference.

detailed_description: A sentence on the style, then [Shot 1] and the other shots with the speech, in about 400 words. \
Call the subjects by their labels.
"""


def for_model(has_references: bool) -> str:
    """Returns the system message."""
    return "\n".join([_RULES, _WITH_REFERENCES if has_references else _BASE, _SOUND])


def for_window(prompt: WindowPrompt) -> str:
    """Returns the message with one window's facts and the user's request."""
    lines = [f"The clip lasts {prompt.seconds:.2f} seconds."]
    if prompt.has_references:
        lines.append(f"The files are {', '.join(prompt.labels)}.")
    else:
        for label, seconds in zip(prompt.labels, prompt.keyframe_seconds, strict=True):
            lines.append(f"{label} is the frame at {seconds:.2f} seconds.")
    for quote in quotes_in(prompt.text):
        if quote.speaker is not None:
            lines.append(f"These words are spoken: {quote.words}")
    request = without_opening(prompt.text).strip() or "Bring the pictures to life."
    return "\n".join([*lines, f"The request: {request}"])


def for_repair(faults: Sequence[str]) -> str:
    """Returns the message that asks for a mended answer."""
    return "\n".join(["Your prompt has these faults. Mend them, and reply with the whole prompt again.", *faults])
