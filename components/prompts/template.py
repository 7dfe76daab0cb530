"""`rewrite=template` puts H3's form around a plain sentence, with no model."""

import re
from dataclasses import dataclass
from typing import Annotated, ClassVar

from components.backends.protocol import Reporter
from components.h3.prompt import Shown
from components.prompts.form import DIALOGUE, SHOT, WindowPrompt, is_plain, shots_of
from components.prompts.rewriter import Rewriter
from components.prompts.speech import tag_speech
from components.request.prompt import without_opening
from components.system.errors import RequestError
from components.system.fields import Kind

WITHOUT_TEXT = "The scene comes to life, with natural motion."


@dataclass(frozen=True)
class Template(Rewriter):
    """Keeps the user's words as the description. A prompt that has the form's sections stays as it is."""

    name: ClassVar[str] = "template"
    soundscape: Annotated[str, Kind.TEXT] = "The natural sounds of the place and of the action."
    music: Annotated[str, Kind.TEXT] = "N/A"
    language: Annotated[str, Kind.TEXT] = "English"  # of speech whose script and sentence do not say

    def __post_init__(self) -> None:
        if not (self.soundscape.strip() and self.music.strip() and self.language.strip()):
            raise RequestError("rewrite.soundscape, rewrite.music and rewrite.language each need some text.")

    def write(self, prompt: WindowPrompt, shown: list[Shown], log: Reporter) -> str:
        return self._in_form(prompt)

    def most_bytes(self, prompt: WindowPrompt) -> int:
        return len(self._in_form(prompt).encode())

    def _in_form(self, prompt: WindowPrompt) -> str:
        if not is_plain(prompt.text):
            return prompt.text
        action = tag_speech(without_opening(prompt.text).strip() or WITHOUT_TEXT, self.language)
        description = action if "[Shot 1]" in action else f"[Shot 1] {action}"
        sections = _about_references(prompt.labels, description) if prompt.has_references else {}
        sections[prompt.description_name] = description
        sections |= {"overall_soundscape": self.soundscape, "non_diegetic_music": self.music}
        after_name = "\n" if prompt.has_references else " "
        return "\n\n".join(f"{name}:{after_name}{content}" for name, content in sections.items())


def _about_references(labels: tuple[str, ...], description: str) -> dict[str, str]:
    """Returns the sections that give each file the commonest role: a subject to keep, or a sound to resemble."""
    pictured = [label for label in labels if not label.startswith("<Audio")]
    sounds = [label for label in labels if label.startswith("<Audio")]
    shots = ", ".join(f"[Shot {number}]" for number, _ in shots_of(description))
    definitions, retention = [], []
    for number, label in enumerate(pictured, 1):
        definitions.append(f"<Subject {number}> is the main subject shown in {label}.")
        retention.append(f"<Subject {number}> (appears in {shots}): fully_preserved - its appearance is retained.")
    for label in sounds:
        definitions.append(f"{label} is a reference for the sound of the target video.")
        retention.append(f"{label}: reference - it guides the sound without being copied.")
    tasks = "reference generation + audio reference" if sounds else "reference generation"
    gist = re.sub(r"\(S\d+\)", "", DIALOGUE.sub("a line", SHOT.sub("", description)))
    return {
        "subject_definitions": "\n".join(definitions),
        "summary": f"[{tasks}] {' '.join(gist.split())}",
        "retention_analysis": "\n".join(retention),
    }
