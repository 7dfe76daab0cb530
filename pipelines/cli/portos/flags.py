"""This module reads the flags of PortOS's FastH3 helper, and turns them into h3run's settings."""

import argparse
import math
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from components.h3.geometry import FPS, PIXELS_PER_ROW
from components.system.errors import RequestError

OMNI = "fasth3omni"
_TEXT_FLAGS = ("--prompt", "--negative-prompt")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise RequestError(f"{message}. See h3run-portos --help.")


def parse_flags(argv: Sequence[str]) -> argparse.Namespace:
    """Returns the flags, or refuses those with which the clip would not be the one that was asked for."""
    flags = _parser().parse_args(_with_texts_attached(argv))
    if flags.output.suffix.lower() != ".mp4" or flags.output.is_dir():
        raise RequestError(f"--output must name an .mp4 file, and {flags.output} does not.")
    if flags.family == OMNI:
        if not flags.image:
            raise RequestError("FastH3 Omni needs a reference picture. Give --image.")
        return flags
    if flags.fast:
        raise RequestError("--fast interpolates frames, which h3run does not do. Leave it out.")
    if flags.reference_image or flags.reference_video or flags.reference_audio:
        raise RequestError(f"FastH3 cannot read references. Leave them out, or use --family {OMNI}.")
    if flags.omni_base_root or flags.vae_decoder or flags.vae_encoder:
        raise RequestError(f"--omni-base-root, --vae-decoder and --vae-encoder belong to --family {OMNI}.")
    return flags


def unfollowed_flags(flags: argparse.Namespace) -> list[str]:
    """Returns a sentence for each flag that was given and has no effect."""
    sentences = {
        "--negative-prompt is ignored, because the model runs without guidance.": flags.negative_prompt,
        f"--guidance {flags.guidance:g} is ignored, because the model runs without guidance.": flags.guidance != 1,
        f"--fps {flags.fps} is ignored, because the model always makes {FPS} frames a second.": flags.fps != FPS,
        "--refine is ignored, because there is no second pass.": flags.refine,
        "--fast is ignored, and every frame is rendered.": flags.fast,
        "--vae-encoder is ignored, and the model's full VAE encodes the references.": flags.vae_encoder,
        "--prompt-cache-dir is ignored, and prompts are kept in h3run's cache.": flags.prompt_cache_dir,
        "--repo-dir is ignored, because h3run needs no FastVideo checkout.": flags.repo_dir,
    }
    return [sentence for sentence, was_given in sentences.items() if was_given]


def request_settings(flags: argparse.Namespace) -> dict[str, object]:
    """Returns the settings that say which clip to make, and on what hardware."""
    is_mac = (platform.system(), platform.machine()) == ("Darwin", "arm64")
    width, height = (math.ceil(side / PIXELS_PER_ROW) * PIXELS_PER_ROW for side in (flags.width, flags.height))
    settings: dict[str, object] = {
        "hardware": "apple_silicon" if is_mac else "mlx_cpu",
        "prompt": flags.prompt,
        "rewrite": "template" if flags.enhance_prompt else "none",
        "windows": 1,  # so that a line of --- stays a part of the prompt
        "width": width,
        "height": height,
        "frames": flags.num_frames,
        "seed": flags.seed,
        "scheduler.steps": flags.steps,
        "preview": flags.preview_dir is not None,
    }
    if (width, height) != (flags.width, flags.height):  # PortOS offers 1280x720
        settings["output_size"] = f"{flags.width}x{flags.height}"
    if flags.family == OMNI:
        settings["references"] = [flags.image, *flags.reference_image, *flags.reference_video, *flags.reference_audio]
    else:
        settings["first_frame"] = flags.image
    return settings


def _parser() -> _Parser:
    parser = _Parser(
        prog="h3run-portos",
        description="Renders one FastH3 clip on MLX, with the flags and the output of PortOS's helper.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--family", choices=("fasth3", OMNI), default="fasth3")
    add("--model-root", type=_resolved, required=True, help="the folder of the downloaded model")
    add("--prompt", required=True)
    add("--enhance-prompt", action="store_true", help="wrap a plain prompt in the form that H3 was trained on")
    add("--width", type=int, required=True)
    add("--height", type=int, required=True)
    add("--num-frames", type=int)
    add("--steps", type=int)
    add("--seed", type=int, default=42)
    add("--output", type=_absolute, required=True, help="the MP4 to write or to replace")
    add("--image", type=_absolute, help="the first frame, or for Omni the first reference")
    for kind in ("image", "video", "audio"):
        add(f"--reference-{kind}", type=_absolute, action="append", default=[], help="for Omni; may be repeated")
    add("--vsa", action="store_true", help="refuse weights that have no sparse attention")
    add("--mlx-format", choices=("int8", "int6", "int4"))
    add("--mlx-checkpoint", type=_resolved, help="a converted transformer")
    add("--mlx-checkpoint-cache-dir", type=_absolute, help="where PortOS keeps its conversions")
    add("--omni-base-root", type=_resolved, help="for Omni, the folder with the text encoder and the audio VAE")
    add("--vae-decoder", type=_absolute, help="for Omni, a file with the whole video VAE")
    add("--preview-dir", type=_absolute, help="where to replace preview.png after each step")
    add("--run-dir", type=_absolute, help="keep the run's latents and result.json in this new folder")

    add = parser.add_argument_group("accepted, and reported as ignored").add_argument
    add("--fps", type=int, default=FPS)
    add("--guidance", type=float, default=1.0)
    for name in ("--negative-prompt", "--vae-encoder", "--prompt-cache-dir", "--repo-dir"):
        add(name)
    add("--refine", action="store_true")
    add("--fast", action="store_true", help="ignored for Omni, and an error otherwise")
    return parser


def _with_texts_attached(argv: Sequence[str]) -> list[str]:
    """Joins each text to its flag, since argparse would take a prompt that begins with a dash for another flag."""
    words: list[str] = []
    for word in argv:
        if words and words[-1] in _TEXT_FLAGS:
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words


def _absolute(text: str) -> Path:
    return Path(text).absolute()


def _resolved(text: str) -> Path:
    """Follows links, as PortOS does before it names a conversion after the path."""
    return Path(text).resolve()
