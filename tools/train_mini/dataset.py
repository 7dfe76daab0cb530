"""The training requests, encoded once."""

import random
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from tools.train_mini import latents, network, prompts, world
from tools.train_mini.conditioner import Conditioner
from tools.train_mini.files import write_tensors
from tools.train_mini.video_encoder import new_vae

REQUESTS, GROUP = 8192, 8
MODES = [(), (), (), (), ("first",), ("first",), ("last",), ("first", "last")]
KEYFRAMES = {"first": 0, "last": world.FRAMES - 1}


@dataclass(frozen=True)
class Request:
    anchors: tuple[str, ...]
    layout: network.Layout
    text: Tensor
    keyframes: Tensor
    given_sound: Tensor
    video: Tensor
    audio: Tensor
    scene: world.Scene
    prompt: str


def anchors_of(index: int) -> tuple[str, ...]:
    return MODES[index // GROUP % len(MODES)]


@cache
def described_scenes() -> list[tuple[world.Scene, str]]:
    rng, described = random.Random("training requests"), []
    for index in range(REQUESTS):
        scene = world.random_scene(rng)
        # Beside a keyframe the prompt often says less, so that the picture's colours are learnt too.
        described.append((scene, prompts.describe(scene, rng, 0.4 if anchors_of(index) else 0.9)))
    return described


@torch.no_grad()
def check_keyframe_code() -> None:
    """Keyframes are encoded by the projection, which is faster than the encoder and must agree with it."""
    code, picture = latents.video_code(), world.picture(world.random_scene(random.Random(0)), 0)
    pixels = (picture.permute(2, 0, 1) / 255 - latents.PIXEL_MEAN) / latents.PIXEL_STD
    encoded = new_vae().encode(pixels[None, :, None]).latent_dist.mode()[0]
    normalized = (encoded - code.mean.view(-1, 1, 1, 1)) / code.std.view(-1, 1, 1, 1)
    torch.testing.assert_close(normalized, code.still(picture), atol=2e-3, rtol=0)


def write_requests(path: Path, components: Path) -> None:
    check_keyframe_code()
    conditioner, code = Conditioner(components), latents.video_code()
    tensors = {
        "video": torch.empty(REQUESTS, network.VIDEO_ROWS, 4 * latents.CHANNELS, dtype=torch.float16),
        "audio": torch.empty(REQUESTS, network.AUDIO_ROWS, latents.AUDIO_CHANNELS, dtype=torch.float16),
        "keyframes": torch.zeros(REQUESTS, 2, network.GRID**2, 4 * latents.CHANNELS, dtype=torch.float16),
    }
    texts: list[Tensor] = []
    tags: list[int] = []
    for start in range(0, REQUESTS, GROUP):
        group_ids, group_pictures = [], []
        for index in range(start, start + GROUP):
            scene, prompt = described_scenes()[index]
            pictures = [world.picture(scene, KEYFRAMES[anchor]) for anchor in anchors_of(index)]
            ids, own_tags = conditioner.tokens(prompt, pictures)
            group_ids.append(ids)
            group_pictures += pictures
            tags += own_tags
            tensors["video"][index], tensors["audio"][index] = latents.rows_of(scene)
            for slot, picture in enumerate(pictures):
                tensors["keyframes"][index, slot] = latents.to_rows(code.still(picture))
        texts += [rows.half() for rows in conditioner.rows(group_ids, group_pictures)]
    lengths = torch.tensor([len(rows) for rows in texts])
    write_tensors(path, {**tensors, "text": torch.cat(texts), "tags": torch.tensor(tags), "lengths": lengths})


class Requests:
    def __init__(self, path: Path) -> None:
        self.tensors = load_file(path)
        lengths = self.tensors["lengths"].tolist()
        self.texts, self.tags = (torch.split(self.tensors[name], lengths) for name in ("text", "tags"))

    def __getitem__(self, index: int) -> Request:
        anchors = anchors_of(index)
        return Request(
            anchors,
            network.layout_of(tuple(self.tags[index].tolist()), anchors),
            self.texts[index].float(),
            self.tensors["keyframes"][index, : len(anchors)].flatten(0, 1).float(),
            torch.empty(0, latents.AUDIO_CHANNELS),
            self.tensors["video"][index].float(),
            self.tensors["audio"][index].float(),
            *described_scenes()[index],
        )
