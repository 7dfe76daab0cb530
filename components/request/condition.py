"""This module says what every kind of conditioning offers. A kind overrides only what it takes part in."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from components.h3.config import TransformerConfig
from components.h3.layout import Floats, Given
from components.h3.prompt import Shown
from components.h3.windows import Window
from components.request.copies import Copy
from components.request.kept import Footage, KeptSound
from components.request.recordings import Recording

Encoded = Mapping[str, Floats]  # the latents of each recording, by its name
Streams = tuple[Floats, Floats]  # a clip's video and audio latents
Line = tuple[str, str]  # one line of the plan: a label, and its text


@dataclass
class Remarks:
    """Gathers what the user is told about a request while it is being read."""

    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class Condition:
    """A condition is something that the model is given beside the prompt, such as keyframes or references."""

    def recordings(self) -> dict[str, Recording]:
        """Returns the pictures, videos and sounds that the VAEs must encode, under names that no other kind uses."""
        return {}

    def blocks(self, window: Window) -> list[Given]:
        """Returns the places of the latents that the transformer reads in this window."""
        return []

    def latents(self, window: Window, encoded: Encoded, so_far: Streams | None) -> list[Floats]:
        """Returns the latents of `blocks`, each block's sound first. `so_far` is the film before this window."""
        return []

    def shown(self, window: Window) -> list[Shown]:
        """Returns what the text encoder sees before the prompt."""
        return []

    def shown_rows(self, window: Window) -> int:
        """Estimates how many rows `shown` adds to the prompt, without reading any file."""
        return 0

    def labels(self, window: Window) -> list[str]:
        """Returns the names by which a prompt can refer to what is shown, such as `<Picture 1>`."""
        return []

    def beginning(self, encoded: Encoded) -> list[Streams]:
        """Returns the latents of each scene that the film starts with, if this supplies them."""
        return []

    def holds_audio(self, window: Window) -> bool:
        """Says whether `held_audio` takes the place of the window's own audio latents."""
        return False

    def held_audio(self, window: Window, encoded: Encoded) -> Floats:
        raise NotImplementedError

    def footage(self) -> Footage | None:
        """Returns the video that the MP4 starts with, if this has one."""
        return None

    def sounds(self) -> list[KeptSound]:
        """Returns the sounds that the MP4 gets in place of the decoded one."""
        return []

    def copies(self) -> list[Copy]:
        """Returns what the run's folder must keep, for a replay without the originals."""
        return []

    def identity(self) -> dict[str, object]:
        """Returns what tells this from another of its kind, under the names of its settings."""
        raise NotImplementedError

    def description(self, config: TransformerConfig, rows: int) -> list[Line]:
        """Returns its lines of the plan. `rows` is the length of the whole sequence."""
        raise NotImplementedError
