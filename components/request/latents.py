"""This module turns given pictures and sound into latents, and those into a block's rows."""

from collections.abc import Callable

import numpy as np

from components.backends.latents import Noise, normalized_pixels, sample_posterior
from components.backends.protocol import Tick
from components.h3.geometry import CHUNK_FRAMES, latent_frames_in
from components.h3.layout import Floats, patchify, sound_rows
from components.h3.schedule import KEYFRAME_TIMESTEP
from components.request.recordings import Recording, Waveform

Encoder = Callable[[Floats], Floats]  # a back end's, for that kind of recording


def latents_of(recording: Recording, encoder: Encoder, tick: Tick) -> Floats:
    """Returns latents in the VAE's scale. A video goes chunk by chunk, and its last frame fills up the last chunk."""
    if isinstance(recording, Waveform):
        tick(0, 1)
        return encoder(recording.samples)
    if recording.kind == "picture":
        return sample_posterior(encoder(normalized_pixels(recording.pixels))[0][:, None])
    starts, chunks = range(0, recording.encoded, CHUNK_FRAMES), []
    for start in starts:
        pixels = recording.pixels[np.arange(start, start + CHUNK_FRAMES).clip(max=recording.encoded - 1)]
        chunks.append(encoder(np.ascontiguousarray(normalized_pixels(pixels).swapaxes(0, 1))))
        tick(len(chunks), len(starts))
    return sample_posterior(np.concatenate(chunks, axis=1)[:, : latent_frames_in(recording.encoded)])


def as_rows(latents: Floats, noise: Noise) -> Floats:
    """Returns a given block's rows.

    Given pictures are noised a little, once. Given sound stays clean, and draws no noise.
    """
    if latents.ndim == 3:
        return sound_rows(latents)
    clean = np.float32(KEYFRAME_TIMESTEP)
    return patchify(clean * latents + (1 - clean) * noise.draw(*latents.shape))
