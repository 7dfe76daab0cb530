"""TAEH3 files with random weights, and a plain statement of the network. Neither uses the product's description."""

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

SMALL, RELEASED = (16, 12, 8, 4), (256, 128, 64, 64)


def write_tiny_decoder(path, widths=SMALL, seed=0):
    """Float16, with an encoder beside it, as published. The frames vary about mid-grey, and a few values clip."""
    generator, tensors = torch.Generator().manual_seed(seed), {}

    def add(name, outputs, inputs, side=3, bias=0.0, gain=1.0):
        weight = torch.randn(outputs, inputs, side, side, generator=generator)
        tensors[f"{name}.weight"] = weight * gain / (inputs**0.5 * side)
        if bias is not None:
            tensors[f"{name}.bias"] = bias + 0.1 * torch.randn(outputs, generator=generator)

    add("encoder.0", 64, 12)
    add("decoder.1", widths[0], 24)
    for stage, frames in enumerate((1, 2, 2)):
        first, width = 3 + 6 * stage, widths[stage]
        for block in range(first, first + 3):
            for layer, inputs in ((0, 2 * width), (2, width), (4, width)):
                add(f"decoder.{block}.conv.{layer}", width, inputs)
        add(f"decoder.{first + 4}.conv", frames * width, width, side=1, bias=None)
        add(f"decoder.{first + 5}", widths[stage + 1], width, bias=None)
    add("decoder.22", 12, widths[3], bias=0.5, gain=0.3)
    save_file({name: tensor.half() for name, tensor in tensors.items()}, path)
    return path


def plain_tiny_decode(path, latents):
    """The whole clip at once: [24, T, h, w] to unrounded levels, [frames, height, width, 3]."""
    weights = {name.removeprefix("decoder."): tensor.double() for name, tensor in load_file(path).items()}

    def conv(name, x):
        return functional.conv2d(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"), padding="same")

    x = conv(1, 3 * torch.tanh(torch.from_numpy(latents).double().transpose(0, 1) / 3)).relu()
    for first in (3, 9, 15):
        for block in range(first, first + 3):
            with_past = torch.cat([x, torch.cat([0 * x[:1], x[:-1]])], dim=1)
            y = conv(f"{block}.conv.2", conv(f"{block}.conv.0", with_past).relu()).relu()
            x = (x + conv(f"{block}.conv.4", y)).relu()
        x = x.repeat_interleave(2, 2).repeat_interleave(2, 3)
        x = conv(first + 5, conv(f"{first + 4}.conv", x).reshape(-1, *x.shape[1:]))
    frames = functional.pixel_shuffle(conv(22, x.relu()), 2).clamp(0, 1).permute(0, 2, 3, 1)
    return 255 * frames[torch.arange(len(frames)) % 20 >= 3].numpy()
