"""The full-size modules, which are lazy and so cost nothing to build, against the released files."""

import pytest
import torch
from diffusers import AutoencoderKLMiniMaxH3, AutoencoderKLMiniMaxH3Audio
from mlx_vlm.models.minimax_h3 import MiniMaxH3VideoVAE, MiniMaxH3VideoVAEConfig
from mlx_vlm.models.qwen3_vl.language import Qwen3VLDecoderLayer
from mlx_vlm.models.qwen3_vl.vision import VisionModel
from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration

from components.backends.mlx.audio_vae import AudioDecoder, AudioEncoder, released_audio_shapes
from components.backends.mlx.modules import released_shapes
from components.backends.mlx.text_encoder import EMBEDDINGS, LAYERS, VISION_TOWER, text_config, vision_config
from tests.support.released import PARTS, shard_of


def shapes_of(build, prefixes=""):
    with torch.device("meta"):
        return {name: tuple(t.shape) for name, t in build().state_dict().items() if name.startswith(prefixes)}


def test_text_encoder():
    config = PARTS["text_encoder"]["config"]
    layer = Qwen3VLDecoderLayer(text_config(config), 0)
    ours = released_shapes(VisionModel(vision_config(config)), VISION_TOWER)
    for prefix in LAYERS:
        ours |= released_shapes(layer, prefix)

    used = (VISION_TOWER, *LAYERS)
    assert {EMBEDDINGS, *ours} == {name for name in shard_of("text_encoder") if name.startswith((EMBEDDINGS, *used))}
    assert ours == shapes_of(lambda: Qwen3VLForConditionalGeneration(Qwen3VLConfig.from_dict(config)), used)
    assert layer.self_attn.rotary_emb.base == 5_000_000


def test_video_vae():
    config = PARTS["vae"]["config"]
    ours = released_shapes(MiniMaxH3VideoVAE(MiniMaxH3VideoVAEConfig.from_dict(config)), "")

    assert ours.keys() == shard_of("vae").keys()
    assert ours == shapes_of(lambda: AutoencoderKLMiniMaxH3.from_config(config))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    ("half", "prefixes"),
    [(AudioDecoder, ("decoder.", "dec_in_proj.")), (AudioEncoder, ("encoder.", "pre_block.", "mean_proj."))],
)
def test_audio_vae(half, prefixes):
    """The audio VAE is one file with no index."""
    config = PARTS["audio_vae"]["config"]
    theirs = shapes_of(lambda: AutoencoderKLMiniMaxH3Audio.from_config(config), prefixes)
    assert released_audio_shapes(half(config)) == theirs
