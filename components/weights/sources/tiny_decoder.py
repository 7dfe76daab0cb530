"""This module finds TAEH3's weights for `decoder=tiny`, and checks that a file holds them."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from components.backends.protocol import Tick
from components.h3.tiny_decoder import FIRST, STAGES, tensor_shapes
from components.system.errors import RequestError, ResourceError
from components.system.fields import Kind
from components.system.files import atomic, sha256, user_path
from components.weights.formats.header import FLOAT_DTYPES
from components.weights.formats.parsing import read_header
from components.weights.formats.parts import Part

COMMIT = "62f7591f59dfbb4c3c02b7a621d180a9eeaba26c"
ADDRESS = f"https://raw.githubusercontent.com/madebyollin/taehv/{COMMIT}/safetensors/taeh3.safetensors"
SHA256 = "4fd022bfcab08772fe0536b17ea1a3bbb5625be11e397868d1c5d891863d4c13"
DOWNLOAD_BYTES = 22_700_000  # to three digits
_WAY_OUT = "Check the connection and run again, or download it yourself and set decoder.path."


@dataclass(frozen=True)
class TinyDecoderFile:
    """This is the file of TAEH3's weights. Its methods take the cache's folder."""

    path: Annotated[str | None, Kind.FILE] = None  # None for the pinned file, which is kept in the cache folder

    def file(self, cache: Path) -> Path:
        return cache / f"taeh3-{SHA256[:12]}.safetensors" if self.path is None else user_path(self.path)

    def is_downloaded(self, cache: Path) -> bool:
        """Returns whether nothing is left to fetch. A damaged copy counts as absent. A user's file is never fetched."""
        file = self.file(cache)
        return self.path is not None or (file.is_file() and sha256(file) == SHA256)

    def fetch(self, cache: Path, tick: Tick = lambda done, total: None) -> None:
        if self.is_downloaded(cache):
            return
        with atomic(self.file(cache)) as partial:
            with partial.open("wb") as target:
                for chunk in _chunks():
                    target.write(chunk)
                    tick(min(target.tell(), DOWNLOAD_BYTES), DOWNLOAD_BYTES)
            if sha256(partial) != SHA256:
                raise ResourceError(f"{ADDRESS} arrived with the wrong SHA-256 and was discarded. {_WAY_OUT}")

    def part(self, cache: Path) -> Part:
        file = self.file(cache)
        if self.path is not None and not file.is_file():
            raise RequestError(f"decoder.path={self.path} is not a file. Give taeh3.safetensors, or null to fetch it.")
        return read_part(file)


def read_part(file: Path) -> Part:
    """Returns the decoder's tensors, which may have any widths. The file's encoder is not used."""
    tensors = {name: stored for name, stored in read_header(file).tensors.items() if name.startswith("decoder.")}
    found = {name: stored.shape for name, stored in tensors.items()}
    widths = [(found.get(f"{name}.weight") or (0,))[0] for name in (FIRST, *(stage.narrow for stage in STAGES))]
    if 0 in widths or found != tensor_shapes(widths):
        raise RequestError(
            f"{file} is not madebyollin/taehv's TAEH3. (The taeh3.safetensors of Kijai/MiniMax-H3-TAE has the same "
            "name, but is another network.) Use decoder.path=null to fetch the right file."
        )
    for name, stored in tensors.items():
        if stored.dtype not in FLOAT_DTYPES:
            raise RequestError(f"{file} stores {name!r} as {stored.dtype}, not as floats. Use decoder.path=null.")
    return Part({}, tensors)


def _chunks() -> Iterator[bytes]:
    """Yields the file through the hub's session, which has the user's proxy, certificates and offline switch.

    The session adds no token by itself.
    """
    import huggingface_hub as hub  # slow to import, and every command reads this module

    try:
        with hub.get_session().stream("GET", ADDRESS, follow_redirects=True, timeout=30) as answer:
            answer.raise_for_status()
            yield from answer.iter_bytes()
    except Exception as error:  # the session raises its HTTP library's exceptions as well as its own
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise ResourceError(f"Cannot fetch {ADDRESS} ({reason}). {_WAY_OUT}") from error
