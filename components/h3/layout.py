"""The packed sequence `[text | keyframes | audio | video]`: which row is what, and where it is in time and space."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from components.h3.config import AUDIO_CHANNELS, PATCH_WIDTH, VIDEO_CHANNELS, TransformerConfig
from components.h3.geometry import CHUNK_LATENTS, Geometry

Anchor = Literal["first", "last"]
Floats = NDArray[np.float32]
Indices = NDArray[np.int64]

TIME_PER_FRAME = 5 / 3  # the rotary time axis counts audio latents, at 40 a second
SPATIAL_SPAN = 32


class Slot(IntEnum):
    """The four sets of modulation vectors that one forward uses."""

    VIDEO = 0  # also the prompt's vision rows
    TEXT = 1
    AUDIO = 2
    KEYFRAME = 3


class Run(NamedTuple):
    """Consecutive rows that are modulated alike."""

    start: int
    stop: int
    slot: int


@dataclass(frozen=True, eq=False)
class Layout:
    geometry: Geometry
    is_vision: NDArray[np.bool_]  # for each text row
    anchors: tuple[Anchor, ...]
    # Packed video row i is raster row video_order[i]. Attention does not care about the order of rows, so sparse
    # attention has them put in tile order once a request, and no block ever moves them.
    video_order: Indices

    @property
    def text_rows(self) -> int:
        return len(self.is_vision)

    @property
    def audio_start(self) -> int:
        return self.text_rows + len(self.anchors) * self.geometry.frame_rows

    @property
    def video_start(self) -> int:
        return self.audio_start + self.geometry.audio_rows

    @property
    def rows(self) -> int:
        return self.video_start + self.geometry.video_rows

    def slots(self) -> Indices:
        lengths = np.diff([self.text_rows, self.audio_start, self.video_start, self.rows])
        text = np.where(self.is_vision, Slot.VIDEO, Slot.TEXT)
        return np.concatenate([text, np.repeat([Slot.KEYFRAME, Slot.AUDIO, Slot.VIDEO], lengths)])

    def runs(self) -> tuple[Run, ...]:
        slots = self.slots()
        starts = np.flatnonzero(np.diff(slots, prepend=-1)).tolist()
        return tuple(Run(a, b, int(slots[a])) for a, b in zip(starts, [*starts[1:], self.rows], strict=True))

    def positions(self) -> NDArray[np.float64]:
        """(time, height, width) of every row. The clip's time starts where the text ends."""
        latent_frames, down, across = self.geometry.grid
        heights, widths = (_centred_axis(count, down * across) for count in (down, across))

        def pictures(frame_numbers: object) -> NDArray[np.float64]:
            times = self.text_rows + TIME_PER_FRAME * np.asarray(frame_numbers, dtype=np.float64)
            return np.stack(np.meshgrid(times, heights, widths, indexing="ij"), axis=-1).reshape(-1, 3)

        text = np.zeros((self.text_rows, 3))
        text[:, 0] = np.arange(self.text_rows)
        keyframes = pictures([0 if anchor == "first" else self.geometry.frames - 1 for anchor in self.anchors])
        audio = np.zeros((2, self.geometry.audio_latents, 3))
        audio[..., 0] = self.text_rows + np.arange(self.geometry.audio_latents)
        audio[..., 2] = widths[[0, -1], None]  # the left and right channels sit at the picture's edges
        frames_covered = np.where(np.arange(latent_frames) % CHUNK_LATENTS, 4, 1)
        video = pictures(frames_covered.cumsum() - frames_covered)[self.video_order]
        return np.concatenate([text, keyframes, audio.reshape(-1, 3), video])

    def rotary_angles(self, config: TransformerConfig) -> Floats:
        """[rows, n]. Angle i turns channels i and n + i of a head; channels from 2n on are left alone."""
        exponents = np.arange(config.rope_freqs, dtype=np.float32) / np.float32(config.rope_freqs)
        frequencies = 1 / np.float32(config.rope_theta) ** exponents
        angles: Floats = np.multiply.outer(self.positions().astype(np.float32), frequencies)
        return angles.reshape(self.rows, -1)

    def pack_video(self, latents: Floats) -> Floats:
        return patchify(latents)[self.video_order]

    def unpack_video(self, rows: Floats) -> Floats:
        patches = rows[np.argsort(self.video_order)].reshape(*self.geometry.grid, VIDEO_CHANNELS, 2, 2)
        return np.ascontiguousarray(patches.transpose(3, 0, 1, 4, 2, 5)).reshape(self.geometry.video_shape)

    def unpack_audio(self, rows: Floats) -> Floats:
        return np.ascontiguousarray(rows.reshape(2, -1, AUDIO_CHANNELS).transpose(0, 2, 1))


def patchify(latents: Floats) -> Floats:
    """[channels, time, height, width] to one row for each 2x2 patch, in raster order."""
    channels, time, height, width = latents.shape
    patches = latents.reshape(channels, time, height // 2, 2, width // 2, 2)
    return patches.transpose(1, 2, 4, 0, 3, 5).reshape(-1, PATCH_WIDTH)


def _centred_axis(count: int, area: int) -> NDArray[np.float64]:
    extent = count / area**0.5
    return np.asarray(((1 - extent) / 2 + extent * np.arange(count) / count) * SPATIAL_SPAN, dtype=np.float64)
