"""This module runs the encoders of the video and audio VAEs, which are built from diffusers' modules."""

import torch
from diffusers.models.autoencoders.autoencoder_kl_minimax_h3 import AutoencoderKLMiniMaxH3
from diffusers.models.autoencoders.autoencoder_kl_minimax_h3_audio import AutoencoderKLMiniMaxH3Audio
from torch import Tensor

from components.backends.torch.modules import load_vae
from components.h3.layout import Floats
from components.weights.formats.parts import Part


class PictureEncoder:
    """Encodes still pictures to the means and log-variances of their latents."""

    def __init__(self, part: Part, device: torch.device) -> None:
        self.vae, self.device = load_vae(AutoencoderKLMiniMaxH3, part, ("encoder", "quant_conv"), device), device

    @torch.no_grad()
    def __call__(self, pixels: Floats) -> Floats:
        pictures = torch.from_numpy(pixels).to(self.device)[:, None, :, None]
        return _to_numpy(torch.cat([self.vae.encode(picture).latent_dist.parameters[:, :, 0] for picture in pictures]))


class VideoEncoder:
    """Encodes one chunk of a video to the means and log-variances of its latents."""

    def __init__(self, part: Part, device: torch.device) -> None:
        self.vae, self.device = load_vae(AutoencoderKLMiniMaxH3, part, ("encoder", "quant_conv"), device), device
        self.vae.register_to_config(token_drop=0)  # only a video's last chunk loses latents, and the caller knows which

    @torch.no_grad()
    def __call__(self, chunk: Floats) -> Floats:
        return _to_numpy(self.vae.encode(torch.from_numpy(chunk).to(self.device)[None]).latent_dist.parameters[0])


class AudioEncoder:
    """Encodes each channel of a waveform to latents."""

    def __init__(self, part: Part, device: torch.device) -> None:
        needed = ("encoder", "pre_block", "mean_proj", "logs_proj")
        self.vae, self.device = load_vae(AutoencoderKLMiniMaxH3Audio, part, needed, device), device

    @torch.no_grad()
    def __call__(self, samples: Floats) -> Floats:
        return _to_numpy(self.vae.encode(torch.from_numpy(samples).to(self.device)[:, None]).latent_dist.mode())


def _to_numpy(tensor: Tensor) -> Floats:
    return tensor.float().cpu().numpy()
