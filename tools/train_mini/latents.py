"""The latent spaces. They are fixed first, so that the transformer and the decoders can be fitted independently."""

import random
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from tools.train_mini import world
from tools.train_mini.world import Scene

CHANNELS, AUDIO_CHANNELS = 24, 32
CELL = 4  # Latents see the picture through 4x4 averages, which keeps the encoder narrow.
PIXEL_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
PIXEL_STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
# The four frames behind each latent frame. The first of every 17 has a latent frame to itself.
FRAME_TABLE = torch.tensor(
    [[17 * (i // 5) + max(4 * (i % 5) - 3 + j, 0) for j in range(4)] for i in range(world.LATENT_FRAMES)]
)


def patches(cells: Tensor) -> Tensor:
    """[t, 4, 3, h, w] cells in 0..1 to normalized patches [t, h / 4, w / 4, 192], ordered (frame, colour, y, x)."""
    cells = ((cells - PIXEL_MEAN) / PIXEL_STD).flatten(1, 2)
    return F.pixel_unshuffle(cells, 16 // CELL).permute(0, 2, 3, 1)


def clip_patches(scene: Scene) -> Tensor:
    return patches(world.draw(scene, torch.arange(world.FRAMES), CELL)[FRAME_TABLE])


@dataclass(frozen=True)
class VideoCode:
    """The leading principal components of the world's patches."""

    basis: Tensor  # [192, CHANNELS]
    mean: Tensor
    std: Tensor

    def normalized(self, patches: Tensor) -> Tensor:
        return ((patches @ self.basis - self.mean) / self.std).permute(3, 0, 1, 2)

    def clip(self, scene: Scene) -> Tensor:
        return self.normalized(clip_patches(scene))

    def frames_of(self, difference: Tensor) -> Tensor:
        """A difference between two clips' latents, as a difference between their cells [FRAMES, 3, h, w]."""
        flat = (difference.permute(1, 2, 3, 0) * self.std) @ self.basis.T
        planes = F.pixel_shuffle(flat.permute(0, 3, 1, 2), 16 // CELL)
        cells = planes.reshape(-1, 3, *planes.shape[2:]) * PIXEL_STD
        shares = F.one_hot(FRAME_TABLE.flatten()).T.float()
        return (F.normalize(shares, p=1) @ cells.flatten(1)).view(-1, *cells.shape[1:])

    def still(self, picture: Tensor) -> Tensor:
        cells = F.avg_pool2d(picture.permute(2, 0, 1) / 255, CELL)
        return self.normalized(patches(cells.expand(1, 4, -1, -1, -1)))


@cache
def video_code() -> VideoCode:
    rng = random.Random("video code")
    samples = torch.cat([clip_patches(world.random_scene(rng)).flatten(0, 2) for _ in range(192)]).double()
    variances, vectors = torch.linalg.eigh(samples.T.cov())
    spread, basis = variances.flip(0)[:CHANNELS].sqrt(), vectors.flip(1)[:, :CHANNELS]
    basis = basis * basis.gather(0, basis.abs().argmax(0, keepdim=True)).sign()
    # Whitened only halfway: in full, the ball's faint edges would outweigh its body.
    std = (spread * spread.mean()).sqrt()
    return VideoCode(basis.float(), (samples.mean(0) @ basis).float(), std.float())


@cache
def pitch_codes() -> dict[str, Tensor]:
    """A direction for each pitch. They share a component, so that timing can be learnt before pitch is."""
    noise = torch.randn(AUDIO_CHANNELS, len(world.BALLS) + 1, generator=torch.Generator().manual_seed(0))
    shared, *own = torch.linalg.qr(noise).Q.T
    return {ball: 6 * (shared + direction) for ball, direction in zip(world.BALLS, own, strict=True)}


def audio_latents(envelope: Tensor, ball: str) -> Tensor:
    """[channels, hops] to [channels, hops, AUDIO_CHANNELS]."""
    return envelope[..., None] * pitch_codes()[ball]


def to_rows(latents: Tensor) -> Tensor:
    """[CHANNELS, t, h, w] to the transformer's rows of 2x2 latents."""
    return F.pixel_unshuffle(latents.transpose(0, 1), 2).permute(0, 2, 3, 1).flatten(0, 2)


def from_rows(rows: Tensor) -> Tensor:
    grid = world.SIZE // 32
    return F.pixel_shuffle(rows.view(-1, grid, grid, 4 * CHANNELS).permute(0, 3, 1, 2), 2).transpose(0, 1)


def rows_of(scene: Scene) -> tuple[Tensor, Tensor]:
    """A scene's clean video and audio, as the transformer sees them."""
    return to_rows(video_code().clip(scene)), audio_latents(world.loudness(scene), scene.ball).flatten(0, 1)
