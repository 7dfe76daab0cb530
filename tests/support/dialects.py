"""One update, or one model, written out in each published spelling. Stated apart from the product's name tables."""

import json
import re

import torch
from safetensors.torch import save_file

HEADS, HEAD_DIM, RANK = 2, 128, 4
LINEARS = ("attn.to_q", "attn.to_k", "attn.to_v", "attn.to_out.0", "ff.net.0.proj", "ff.net.2")
_NATIVE = {
    r"^proj_in": "video_patch_proj",
    r"^audio_proj_in": "audio_patch_proj",
    r"^context_embedder": "condition_proj",
    r"^time_embedder\.linear_1": "time_embedder.proj_in",
    r"^time_embedder\.linear_2": "time_embedder.proj_out",
    r"^norm_out\.norm": "final_layer.norm",
    r"^norm_out\.linear": "final_layer.adaln_proj.linear",
    r"^proj_out": "final_layer.video_out",
    r"^audio_proj_out": "final_layer.audio_out",
    r"^transformer_blocks": "blocks",
    r"refiner_blocks": "blocks",
    r"norm_q": "q_norm",
    r"norm_k": "k_norm",
    r"to_out\.0": "out_proj",
    r"ff\.net\.0\.proj": "mlp.fc1",
    r"ff\.net\.2": "mlp.fc2",
    r"to_q\b": "qkv_proj",
}


def native_name(name):
    for pattern, replacement in _NATIVE.items():
        name = re.sub(pattern, replacement, name)
    return name


def fuse(q, k, v, interleaved):
    if not interleaved:
        return torch.cat([q, k, v])
    return torch.cat([rows for head in zip(*(x.split(HEAD_DIM) for x in (q, k, v)), strict=True) for rows in head])


def to_native(tensors, interleaved):
    """For a dictionary whose values have their module's output rows first: weights, deltas or B factors."""
    native = {}
    for name, tensor in tensors.items():
        if re.search(r"\.to_q\b", name):
            tensor = fuse(*(tensors[re.sub(r"\.to_q\b", f".to_{x}", name)] for x in "qkv"), interleaved)
        elif "ff.net.0.proj" in name:
            tensor = torch.cat(tensor.chunk(2)[::-1])
        if not re.search(r"\.to_[kv]\b", name):
            native[native_name(name)] = tensor
    return native


def random_pairs(weights, modules=LINEARS, size=0.1, rank=RANK, seed=0):
    """module -> (A, B), where Q, K and V share their A so that the update also has a fused form of the same rank."""
    generator, pairs = torch.Generator().manual_seed(seed), {}
    for name in sorted(weights):
        module = name.removesuffix(".weight")
        if name.endswith(".weight") and module.endswith(modules):
            outputs, inputs = weights[name].shape
            sibling = next(
                (pairs[m][0] for x in "qkv" if (m := re.sub(r"to_[qkv]$", f"to_{x}", module)) in pairs), None
            )
            a = torch.randn(rank, inputs, generator=generator) if sibling is None else sibling.clone()
            b = torch.randn(outputs, rank, generator=generator)
            pairs[module] = a, b * size * weights[name].norm() / (b @ a).norm()
    return pairs


def merged(weights, pairs, strength=1.0):
    return weights | {
        f"{module}.weight": weights[f"{module}.weight"] + strength * b @ a for module, (a, b) in pairs.items()
    }


def _spelt(pairs, template, names=("lora_A", "lora_B"), b_factor=1.0):
    tensors = {}
    for module, (a, b) in pairs.items():
        tensors |= {template.format(module, names[0]): a.clone(), template.format(module, names[1]): b * b_factor}
    return tensors


def _native_pairs(pairs, interleaved):
    ups = to_native({module: b for module, (_, b) in pairs.items()}, interleaved)
    downs = {native_name(module): a for module, (a, _) in pairs.items()}
    return {module: (downs[module], b) for module, b in ups.items()}


def _block_diagonal(pairs):
    fused = _native_pairs(pairs, False)
    for module in [module for module in pairs if module.endswith("to_q")]:
        downs, ups = zip(*(pairs[module[:-1] + x] for x in "qkv"), strict=True)
        fused[native_name(module)] = torch.cat(downs), torch.block_diag(*ups)
    return fused


def _alphas(pairs, template, scale):
    return {template.format(module): torch.tensor(scale * len(a)) for module, (a, _) in pairs.items()}


def dialects(pairs):
    """name -> (tensors, metadata, and perhaps a config beside it), each of which adds B @ A."""
    stacked, interleaved, diagonal = _native_pairs(pairs, False), _native_pairs(pairs, True), _block_diagonal(pairs)
    flat = {module.replace(".", "_"): pair for module, pair in stacked.items()}
    infix, bare, half = "{}.{}.default.weight", "{}.{}.weight", RANK / 2
    peft = {"r": RANK, "lora_alpha": half, "target_modules": list(pairs)}
    saved_config = json.dumps({f"transformer.{key}": value for key, value in peft.items()})
    peft_keys, fastvideo = "base_model.model." + bare, {"format": "fastvideo-lora-v2", "alpha": "128"}
    patterned = {m: (a, b * (2 if m.endswith("ff.net.2") else 1)) for m, (a, b) in pairs.items()}
    gate_first = {m: (a, b.roll(len(b) // 2, 0) if m.endswith("ff.net.0.proj") else b) for m, (a, b) in pairs.items()}

    def simpletuner(prefix, flag, **more):
        config = {"swiglu_gate_first": flag, **more}
        return {"lora_adapter_metadata": json.dumps({prefix + key: value for key, value in config.items()})}

    return {
        "lightx2v": (_spelt(pairs, infix, b_factor=2), {"alpha": str(half)}),
        "lightx2v_alpha_tensors": (
            _spelt(pairs, infix, b_factor=2) | _alphas(pairs, "{}.alpha", 0.5),
            {"alpha": "128"},
        ),
        "lightx2v_v0.1": (_spelt(pairs, infix, b_factor=RANK / 8), None),
        "diffusers": (_spelt(pairs, "transformer." + bare), None),
        "diffusers_metadata": (
            _spelt(pairs, "transformer." + bare, b_factor=2),
            {"lora_adapter_metadata": saved_config},
        ),
        "peft": (_spelt(pairs, peft_keys, b_factor=2), None, peft),
        "peft_rslora": (_spelt(pairs, peft_keys), None, peft | {"lora_alpha": RANK**0.5, "use_rslora": True}),
        "peft_pattern": (_spelt(patterned, peft_keys), None, {"lora_alpha": RANK, "alpha_pattern": {"net.2": half}}),
        "fastvideo": (_spelt(pairs, bare), fastvideo | {"low_rank_tensors": str(2 * len(pairs))}),
        "larryvrh": (_spelt(stacked, bare), None),
        "ai_toolkit": (_spelt(stacked, "diffusion_model." + bare), None),
        "comfyui": (
            _spelt(diagonal, "diffusion_model." + bare, b_factor=2)
            | _alphas(diagonal, "diffusion_model.{}.alpha", 0.5),
            {"training_scale": "0.0625", "baked_scale": "0.5"},
        ),
        "musubi": (
            _spelt(flat, "lora_unet_" + bare, ("lora_down", "lora_up"), 2) | _alphas(flat, "lora_unet_{}.alpha", 0.5),
            None,
        ),
        "diffsynth": (_spelt(interleaved, infix), None),
        "flashgen_modelscope": (
            _spelt(interleaved, "transformer." + bare),
            {"qkv_layout": "grouped", "lora_alpha": str(RANK)},
        ),
        "simpletuner_gate_first": (
            _spelt(gate_first, "transformer." + bare, b_factor=2),
            simpletuner("transformer.", True, r=RANK, lora_alpha=half),
        ),
        "simpletuner_last_save": (_spelt(pairs, "transformer." + bare), simpletuner("transformer.", False)),
        "simpletuner_comfyui": (
            _spelt(stacked, "diffusion_model." + bare, b_factor=2) | _alphas(stacked, "diffusion_model.{}.alpha", 0.5),
            simpletuner("", True),
        ),
        "taomate": (_spelt(stacked, "{}.{}", ("lora_a", "lora_b"), 2), None, {"rank": RANK, "alpha": half}),
    }


def write_dialect(folder, name, pairs):
    tensors, metadata, *peft_config = dialects(pairs)[name]
    folder.mkdir(parents=True, exist_ok=True)
    known_name = "minimax_h3_fl2v_turbo_4step_v0.1" if name == "lightx2v_v0.1" else "adapter_model"
    save_file(tensors, folder / f"{known_name}.safetensors", metadata)
    if peft_config:
        (folder / ("config.json" if name == "taomate" else "adapter_config.json")).write_text(
            json.dumps(peft_config[0])
        )
    return folder / f"{known_name}.safetensors"


def save_adapter(path, tensors, **metadata):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, metadata or None)
    return path


def plain_lora(path, pairs, **extra_tensors):
    return save_adapter(path, _spelt(pairs, "{}.{}.weight") | extra_tensors)
