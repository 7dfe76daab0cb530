"""This stage saves the keyframes as the model sees them, which is what a replay uses."""

from dataclasses import dataclass
from typing import ClassVar

from components.media.pictures import save_png
from components.request.keyframes import Keyframe
from pipelines.graph import Stage
from pipelines.runs.log import Log


@dataclass(frozen=True)
class SaveKeyframes(Stage):
    writes: ClassVar[bool] = True

    def __call__(self, keyframes: tuple[Keyframe, ...], log: Log) -> tuple[Keyframe, ...]:
        for keyframe in keyframes:
            save_png(log.folder / f"{keyframe.name}.png", keyframe.pixels)
        return keyframes
