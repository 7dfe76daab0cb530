"""Trains everything in bundled/. Run it again after an interruption and it continues."""

import argparse
from pathlib import Path

import torch
from PIL import Image

from tools.train_mini import export, students, world
from tools.train_mini.audio_decoder import train_audio_vae
from tools.train_mini.base import VIDEO_SHIFT, train_base
from tools.train_mini.conditioner import write_conditioner
from tools.train_mini.continuation import teach_continuation
from tools.train_mini.dataset import Requests, write_requests
from tools.train_mini.files import write_model
from tools.train_mini.polish import polish
from tools.train_mini.video_decoder import train_video_vae

SAMPLE = world.Scene("orange", "snow", "night", start_x=36, end_x=112, period=24, first_bounce=9)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.train_mini", description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("outputs/train_mini"), help="data and saved training state")
    parser.add_argument("--out", type=Path, default=Path("bundled"), help="where the results go")
    arguments = parser.parse_args()
    work, out = arguments.work, arguments.out
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)

    components = work / "components"
    write_conditioner(components)
    for name, train_vae in (("vae", train_video_vae), ("audio_vae", train_audio_vae)):
        vae = train_vae(work / f"{name}.pt")
        write_model(components / name, vae, vae.state_dict())

    if not (requests_file := work / "requests.safetensors").exists():
        write_requests(requests_file, components)
    requests = Requests(requests_file)
    base = train_base(work / "base.pt", requests)
    base = polish(work / "polish.pt", base, requests)
    export.write_checkpoint(out / "mini", components, base, VIDEO_SHIFT)
    Image.fromarray(world.picture(SAMPLE, 0).numpy()).save(out / "sample.png")

    export.write_int8_transformer(out / "mini_long", teach_continuation(work / "long.pt", base, requests))

    school = students.School(work, base, requests)
    export.write_fast(out / "mini_fast", components, school.checkpoint("fast", students.FAST), students.FAST)
    adapters = out / "adapters"
    sparse = school.fastvideo("sparse", students.SPARSE)
    export.write_fastvideo(adapters / "fasth3_vsa.safetensors", sparse, "h3run/mini-FastH3-4-step-v1")
    dense = school.fastvideo("dense", students.DENSE)
    export.write_fastvideo(adapters / "fasth3_dense.safetensors", dense, "h3run/mini-FastH3-Dense-4-step-v1")
    export.write_turbo(adapters / "turbo_lora.safetensors", school.turbo("turbo", students.TURBO))


if __name__ == "__main__":
    main()
