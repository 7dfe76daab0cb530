"""Defines what every option of the group `rewrite` does. An option supplies only the text for one window."""

from dataclasses import replace
from typing import ClassVar

from components.backends.protocol import Reporter
from components.h3.prompt import Shown
from components.prompts.form import WindowPrompt, window_prompts
from components.request.prompt import PROMPT_SEPARATOR
from components.request.resolve import Request

MAX_ANSWER_BYTES = 16000  # A token is at least a byte, so the text encoder takes any answer within this.


class Rewriter:
    """Turns a request's prompt into one in H3's form. A subclass is a frozen dataclass that defines `write`."""

    name: ClassVar[str]

    def rewrite(self, request: Request, log: Reporter) -> str:
        """Returns the new prompt, with lines of `---` between the windows' parts if they differ."""
        prompts, film = window_prompts(request), request.film
        written: dict[tuple[WindowPrompt, object], str] = {}
        parts = []
        for window, prompt in zip(film.windows, prompts, strict=True):
            # Windows with the same prompt, length and files share one text.
            files = window if prompt.keyframes else tuple(some for some in film.references if window in some.windows)
            if (prompt, files) not in written:
                text = self.write(prompt, film.shown(window), log)
                written[prompt, files] = replace(prompt, text=text).with_opening()
            parts.append(written[prompt, files])
        return parts[0] if len({*parts}) == 1 else PROMPT_SEPARATOR.join(parts)

    def write(self, prompt: WindowPrompt, shown: list[Shown], log: Reporter) -> str:
        """Returns one window's prompt, to which the keyframe line is then added. `shown` holds its pictures."""
        raise NotImplementedError

    def most_bytes(self, prompt: WindowPrompt) -> int:
        """Returns how long a text the memory plan must allow for, since it is made before `write` is called."""
        return MAX_ANSWER_BYTES

    def require_ready(self, request: Request) -> None:
        """Refuses a request that it could not rewrite."""

    def cache_identity(self) -> object:
        """Returns what its answer depends on beside its settings and the request, or None if it is not to be cached."""
        return None
