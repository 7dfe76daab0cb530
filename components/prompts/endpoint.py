"""With `rewrite=endpoint`, a chat model writes the prompt, and its answer is checked before it is used."""

import base64
import io
import math
import re
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

import numpy as np
from numpy.typing import NDArray

from components.backends.protocol import Reporter
from components.h3.prompt import Shown
from components.prompts import instructions
from components.prompts.chat import Answer, ask, check_url
from components.prompts.check import check_window
from components.prompts.form import WindowPrompt, is_plain, preamble_of, window_prompts
from components.prompts.rewriter import MAX_ANSWER_BYTES, Rewriter
from components.prompts.speech import speech_faults
from components.request.prompt import without_opening
from components.request.resolve import Request
from components.system.errors import RequestError, ResourceError
from components.system.fields import Kind

PICTURE_EDGE = 768
FRAMES_OF_A_VIDEO = 8

Message = dict[str, object]


@dataclass(frozen=True)
class Endpoint(Rewriter):
    """Asks an OpenAI-compatible chat model. A prompt that passes the check already is not sent."""

    name: ClassVar[str] = "endpoint"
    # A replay takes the address afresh, or a run from somebody else could say where the user's key goes.
    url: Annotated[str | None, Kind.TEXT, Kind.CIRCUMSTANCE, Kind.BOOKKEEPING] = None
    model: Annotated[str | None, Kind.TEXT] = None
    pictures: bool = True
    temperature: float | None = None
    max_tokens: Annotated[int | None, Kind.BOOKKEEPING] = None
    timeout: Annotated[float, Kind.CIRCUMSTANCE, Kind.BOOKKEEPING] = 300.0

    def __post_init__(self) -> None:
        if self.url is not None:
            check_url(self.url)
        if not 0 < self.timeout < 1e6 or (self.max_tokens is not None and self.max_tokens < 1):
            raise RequestError("rewrite.timeout and rewrite.max_tokens must be positive.")

    def require_ready(self, request: Request) -> None:
        if not all(map(_is_in_form, window_prompts(request))):
            self._address()

    def cache_identity(self) -> object:
        return [self.url, instructions.for_model(False), instructions.for_model(True)]

    def most_bytes(self, prompt: WindowPrompt) -> int:
        return len(prompt.text.encode()) if _is_in_form(prompt) else MAX_ANSWER_BYTES

    def write(self, prompt: WindowPrompt, shown: list[Shown], log: Reporter) -> str:
        if _is_in_form(prompt):
            return prompt.text
        task = instructions.for_window(prompt)
        pictures = _picture_parts(shown) if self.pictures else []
        messages: list[Message] = [
            {"role": "system", "content": instructions.for_model(prompt.has_references)},
            {"role": "user", "content": [*pictures, {"type": "text", "text": task}] if pictures else task},
        ]
        text = self._ask(messages, log)
        if faults := _faults(prompt, text):
            log.note("The rewriting model's answer had faults, so it is asked to mend them.")
            messages.append({"role": "assistant", "content": text})
            messages.append({"role": "user", "content": instructions.for_repair(faults)})
            text = self._ask(messages, log)
            faults = _faults(prompt, text)
        if faults:
            raise ResourceError(
                f"{self.model} gave no usable prompt, even when asked to mend it. Choose a stronger rewrite.model, or "
                f"rewrite=template. It was told: {' '.join(fault[:300] for fault in faults[:4])}"
            )
        return text

    def _address(self) -> str:
        if not self.url or not self.model:
            raise RequestError(
                "rewrite=endpoint needs rewrite.url, such as http://localhost:8000/v1, and rewrite.model. "
                "The address is never taken from an earlier run. To ask nobody, use rewrite=template or rewrite=none."
            )
        return self.url

    def _ask(self, messages: list[Message], log: Reporter) -> str:
        optional = {"temperature": self.temperature, "max_tokens": self.max_tokens}
        body: dict[str, object] = {"model": self.model, "messages": messages, "stream": False}
        body |= {name: value for name, value in optional.items() if value is not None}
        return _prompt_in(ask(self._address(), body, self.timeout, log))


def _is_in_form(prompt: WindowPrompt) -> bool:
    return not check_window(replace(prompt, text=prompt.with_opening()))


def _prompt_in(answer: Answer) -> str:
    """Returns the answer without the model's thoughts, and without the wrapping that chat models like to add."""
    text = answer.text.rpartition("</think>")[2]
    if answer.was_cut_off or "<think>" in text:
        raise ResourceError(
            "The rewriting model stopped before the end of its thought or its answer. "
            "Raise rewrite.max_tokens, or choose a model that thinks less."
        )
    if fenced := re.search(r"^```\w*\n(.*?)\n```", text, re.DOTALL | re.MULTILINE):
        text = fenced[1]
    text = re.sub(r"(?m)^(?:#+ )?\*{0,2}([a-z_]+)(?:\*\*:|:\*\*|:)", r"\1:", text)
    text = re.sub(r"(?m)^\s*---\s*$", "", text)  # Such a line would divide the prompt among windows.
    return text.strip() if is_plain(text) else without_opening(text.removeprefix(preamble_of(text))).strip()


def _faults(prompt: WindowPrompt, text: str) -> list[str]:
    if len(text.encode()) > MAX_ANSWER_BYTES:
        return ["The answer is far too long. Keep it under 600 words."]
    if is_plain(text):
        return [f"The answer lacks the sections. Write {', '.join(prompt.section_names)}, each followed by a colon."]
    answer = replace(prompt, text=text)
    findings = check_window(replace(answer, text=answer.with_opening()))
    return [finding.message for finding in findings] + speech_faults(prompt.text, text)


def _picture_parts(shown: list[Shown]) -> list[Message]:
    """Returns each picture after its label, and for each video some of its frames after their times."""
    files: list[list[Shown]] = []
    for item in shown:
        if item.size is None:
            files.append([item])
        else:  # a pair of frames of the video before it
            files[-1].append(item)
    parts: list[Message] = []
    for heading, *pairs in files:
        for item in (heading, *pairs[:: max(1, math.ceil(len(pairs) / FRAMES_OF_A_VIDEO))]):
            if item.frames or pairs:
                parts.append({"type": "text", "text": "".join(item.labels)})
            if item.frames:
                parts.append({"type": "image_url", "image_url": {"url": _data_url(item.frames[0])}})
    return parts


def _data_url(pixels: NDArray[np.uint8]) -> str:
    from PIL import Image

    image, file = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((PICTURE_EDGE, PICTURE_EDGE))
    image.save(file, "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
