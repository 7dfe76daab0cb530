"""The video VAE's architecture, and an encoder that is set, not trained: on one frame it computes `VideoCode.still`."""

from itertools import product
from typing import Any

import diffusers
import torch

from tools.train_mini.latents import CHANNELS, video_code

# The last norm sees two large constant channels, which pin its statistics and so make it linear.
ANCHOR = 10000.0
# SiLU is the identity this far above zero.
LIFT = 20.0


def new_vae() -> Any:
    library: Any = diffusers
    code = video_code()
    vae = library.AutoencoderKLMiniMaxH3(
        block_out_channels=(4, 4, 12, 28),
        layers_per_block=1,
        spatial_downsample_factors=(2, 2, 2, 2),
        temporal_downsample_factors=(1, 2, 2, 1),
        norm_num_groups=1,
        decoder_num_layers=3,
        decoder_num_attention_heads=3,
        decoder_attention_head_dim=32,
        decoder_ffn_mult=2,
        latents_mean=code.mean.tolist(),
        latents_std=code.std.tolist(),
    )
    set_encoder(vae)
    return vae


@torch.no_grad()
def set_encoder(vae: Any) -> None:
    """Average twice, gather 2x2 cells into channels, then project. One frame meets only each kernel's last time tap."""
    encoder = vae.encoder
    for parameter in [*encoder.parameters(), *vae.quant_conv.parameters()]:
        parameter.zero_()
    encoder.conv_in.weight[:3, :, -1, 1, 1] = torch.eye(3)
    for block in encoder.down_blocks:
        if (shortcut := block.resnets[0].conv_shortcut) is not None:
            shortcut.weight[..., 0, 0, 0] = torch.eye(*shortcut.weight.shape[:2])

    first, second, gather, project = (block.downsamplers[0].conv for block in encoder.down_blocks)
    # A still frame fills all four frames of a patch. What is left is [colour, 2, 2, 2, 2, latent channel].
    basis = video_code().basis.view(4, 3, 2, 2, 2, 2, CHANNELS).sum(0)
    for colour, y, x in product(range(3), range(2), range(2)):
        first.weight[colour, colour, -1, y, x] = second.weight[colour, colour, -1, y, x] = 0.25
        channel = 4 * colour + 2 * y + x
        gather.weight[channel, colour, -1, y, x] = 1
        project.weight[:CHANNELS, channel, -1, :2, :2] = basis[colour, :, y, :, x].permute(2, 0, 1)

    # Spare channels cancel the mean and hold the variance.
    width = project.out_channels
    project.weight[CHANNELS] = -project.weight[:CHANNELS].sum(0)
    project.bias[-2:] = torch.tensor([ANCHOR, -ANCHOR])
    encoder.norm_out.weight[:CHANNELS] = ANCHOR * (2 / width) ** 0.5 / 4
    encoder.norm_out.bias[:CHANNELS] = LIFT
    encoder.conv_out.weight[:CHANNELS, :CHANNELS, -1, 1, 1] = 4 * torch.eye(CHANNELS)
    encoder.conv_out.bias[:CHANNELS] = -4 * LIFT
    encoder.conv_out.bias[CHANNELS:] = -12  # log variance
    vae.quant_conv.weight[..., 0, 0, 0] = torch.eye(2 * CHANNELS)
