"""Puts messages that were written for the command line into the API's words, and finds the field that they concern."""

import re
from collections.abc import Iterable
from pathlib import Path

from components.serving.shapes import FIELD_OF_SETTING, LIST_SETTINGS, Extension
from components.serving.store import UPLOAD

_SETTING = re.compile(rf"\b({'|'.join(map(re.escape, FIELD_OF_SETTING))})\b")
_OTHER_ADVICE = {
    r" (The latents|\d+ steps) are saved\. To finish the run: .*": "",
    r"Close other programs, or try .*?a smaller canvas\.": "Ask for a smaller size or fewer seconds.",
    r"For a longer (clip|one), give duration or windows=N\.": "For a longer one, give seconds.",
    r"Use rewrite=template, or write": "Write",
    r"\(a path on the server\) is not known to be a Ref2VA .*": "The server's model may ignore references.",
    r"Lower overlap, or give": "Give",
    r", and the original has moved or changed\. Give the original as .*": ". Send the file again.",
    r"(?<=\.) Give the path of .*": "",
    r"(keyframes_\d+)@([\d.e+]*\d)": r"\1 at \2 s",
}
_OPERATORS_SETTING = re.compile(
    r"\b(hardware|pipeline|rewrite|model|adapter|scheduler|quantization|vsa|decoder)[.=][a-z]|\$H3RUN"
    r"|\b(windows|frames|width|height|overlap)=|\b(output_dir|cache_dir|aspect_ratio|remake_earlier|keyframe_opening)\b"
)
# The first pattern that a message matches decides its field.
_SIGNS_OF_FIELDS = (
    ("prompt", r"^The prompt|^Lines of ---"),
    ("keyframes", r"\bkeyframes"),
    ("references", r"\b[Rr]eferences"),
    ("last_frame", r"\blast_frame\b"),
    # A message about any file starts with its field, or names a setting that is called after the field.
    *((field, rf"^{field}\b|\b{field}_[a-z]+\b") for field in Extension.file_fields()),
    ("input_reference", r"\binput_reference\b"),
    ("num_inference_steps", r"steps\b"),
    ("audio_flow_shift", r"audio_flow_shift"),
    ("flow_shift", r"shift"),
    ("seed", r"^seed\b"),
    ("size", r"^size\b|canvas"),
    ("seconds", r"\bseconds\b|\bframes\b"),
)


def for_clients(message: str) -> str:
    """Names settings as the API does, and leaves out advice that only the server's operator could follow."""
    for pattern, replacement in _OTHER_ADVICE.items():
        message = re.sub(pattern, replacement, message, flags=re.DOTALL)
    message = _SETTING.sub(lambda found: FIELD_OF_SETTING[found[0]], message)
    cause, *advice = re.split(r"(?<=\.) (?=[A-Z])", message)
    return " ".join([cause, *(sentence for sentence in advice if not _OPERATORS_SETTING.search(sentence))])


def field_at_fault(message: str) -> str | None:
    """Returns the field that a message in the API's words is about, if it is about one."""
    cause = message.partition(". ")[0]
    return next((field for field, sign in _SIGNS_OF_FIELDS if re.search(sign, cause)), None)


def without_paths(message: str, known: Iterable[Path]) -> str:
    """Hides the server's paths in a message. A client's file is called by its setting's name instead.

    The `known` paths are found even if they hold spaces.
    """
    for path in sorted({str(path) for path in known} - {"/"}, key=len, reverse=True):
        message = message.replace(path, "/known")  # a stand-in without spaces, which the pattern below then hides

    def hidden(found: re.Match[str]) -> str:
        upload = re.search(rf"/{UPLOAD}(?:files/)?(?P<name>[a-z_]+\d*)[^@]*(?P<time>@.*)?", found[0])
        if upload is None:
            return "(a path on the server)"
        setting = upload["name"].removesuffix("_1")  # Every copy has a number, but only one of a list needs it.
        name = upload["name"] if setting in LIST_SETTINGS else setting
        return name + (upload["time"] or "")

    return re.sub(r"(?<![\w:/)\]<])~?/[^\s'\"()]*[^\s'\"().,:;]", hidden, message)
