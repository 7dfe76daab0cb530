"""The requests that have a target on an H100. Their adapters are files of the generated checkpoint."""

from pathlib import Path

PICTURE = Path(__file__).parents[2] / "bundled" / "sample.png"
CASES: dict[str, dict[str, object]] = {
    "fastest": {"experiment": "fastest", "adapter.path": "vsa"},
    "fastest-fp8": {"experiment": "fastest", "adapter.path": "vsa", "vsa.precision": "fp8"},
    "fastest-8-gpus": {"experiment": "fastest", "adapter.path": "vsa", "hardware.devices": 8},
    "dense-sol": {"adapter": "fasth3_dense", "adapter.path": "dense", "vsa": "sol"},
    "turbo-sol": {"adapter": "turbo_lora", "adapter.path": "dense", "vsa": "sol", "first_frame": str(PICTURE)},
}


def settings_for(case: str, model: Path) -> dict[str, object]:
    adapter = model / f"{CASES[case]['adapter.path']}_adapter.safetensors"
    return CASES[case] | {"model.path": str(model), "adapter.path": str(adapter), "quantization": "fp8"}
