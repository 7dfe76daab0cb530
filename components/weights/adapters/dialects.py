"""This module says what an adapter's tensor names, metadata and configs mean. Each is understood or refused."""

import math
import re
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from components.system.errors import RequestError
from components.system.files import read_json
from components.weights.formats.checkpoint import GATE_FIRST, Target, find_module
from components.weights.formats.header import Header
from components.weights.formats.metadata import Config, check_config, check_notes, flag, json_object
from components.weights.sources.location import Location
from components.weights.sources.recipes import Row

_EMBEDDED = "lora_adapter_metadata"
_SCALE_KEYS = ("lora_alpha", "alpha_pattern", "use_rslora")

# Which modules were trained, and how. The tensors tell what came of it.
_TRAINING_KEYS = (
    *("r", "rank", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "bias", "lora_dropout", "inference_mode", "task_type", "auto_mapping", "runtime_config"),
    *("megatron_core", "qalora_group_size", "eva_config", "ensure_weight_tying"),
)
_ALLOWED_VALUES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA", None),
    "init_lora_weights": (True, False, None, "gaussian", "eva", "orthogonal"),  # the others change the base too
}
_KNOWN_METADATA = ("qkv_layout", "qkv_fusion", GATE_FIRST)

FASTVIDEO_FORMAT = "fastvideo-lora-v2"
NO_ALPHA = "the rank, as the file records no alpha"
ALPHA_TENSORS = "its alpha tensors"

Role = Literal["down", "up", "alpha", "delta", "replacement"]

# suffix -> (its role, the module's parameter that it changes, or None where the key names the parameter itself)
_SUFFIXES: dict[str, tuple[Role, str | None]] = {
    ".lora_A.weight": ("down", "weight"),
    ".lora_A.default.weight": ("down", "weight"),
    ".lora_down.weight": ("down", "weight"),
    ".lora.down.weight": ("down", "weight"),
    ".lora_down": ("down", "weight"),
    ".lora_a": ("down", "weight"),
    ".lora_B.weight": ("up", "weight"),
    ".lora_B.default.weight": ("up", "weight"),
    ".lora_up.weight": ("up", "weight"),
    ".lora.up.weight": ("up", "weight"),
    ".lora_up": ("up", "weight"),
    ".lora_b": ("up", "weight"),
    ".alpha": ("alpha", "weight"),
    ".diff": ("delta", "weight"),
    ".diff_b": ("delta", "bias"),
    ".diff_m": ("delta", "modulation"),
    ".diff_param": ("delta", None),
    ".set_weight": ("replacement", "weight"),
    ".set_param": ("replacement", None),
}
_LOOK_ALIKE_KEYS = {".dora_scale": "DoRA", ".lora_magnitude_vector": "DoRA", ".hada_": "LoHa", ".lokr_": "LoKr"}
_LOOK_ALIKE_METADATA = {"hyperflow": "HyperFlow"}


@dataclass(frozen=True)
class Notes:
    """These are the configs that come with an adapter."""

    configs: dict[str, dict[str, Any]] = field(default_factory=dict)  # by where each was found
    gate_first: bool | None = None  # under diffusers' names, if the file says


def is_taomate(header: Header) -> bool:
    """Returns whether the tensors are named as TaoMate's trainer names them."""
    return any(key.endswith(".lora_a") for key in header.tensors)


def read_notes(file: Location, header: Header) -> Notes:
    """Reads the configs inside and beside an adapter, and refuses any setting that we would not follow."""
    name, configs = str(file), {}
    check_notes(name, header.metadata, _KNOWN_METADATA)
    if _EMBEDDED in header.metadata:
        saved = json_object(name, _EMBEDDED, header.metadata[_EMBEDDED])
        # Later keys win, so the transformer's go last.
        by_precedence = sorted(saved, key=lambda key: (key.startswith("transformer."), "." in key))
        configs[_EMBEDDED] = {re.sub(r"^transformer(_ref)?\.", "", key): saved[key] for key in by_precedence}
    for sidecar in _sidecar_names(file, header):
        if path := (file.parent / sidecar).small_file():
            configs[sidecar] = read_json(path)
            break
    for source, config in configs.items():
        if config.get("use_dora"):
            raise RequestError(f"{file} is a DoRA adapter (use_dora in {source}), which is not supported. Use a LoRA.")
        if is_taomate(header) and source != _EMBEDDED:  # a record of its training, and not a class's arguments
            check_notes(f"{file.parent / source}", config, [GATE_FIRST, *_SCALE_KEYS])
        else:
            check_config(
                f"{file} ({source})", config, (*_TRAINING_KEYS, *_SCALE_KEYS, "alpha", GATE_FIRST), _ALLOWED_VALUES
            )
    everything: list[Config] = [*configs.values(), header.metadata]
    flags = (flag(name, GATE_FIRST, notes[GATE_FIRST]) for notes in everything if GATE_FIRST in notes)
    return Notes(configs, next(flags, None))


def _sidecar_names(file: Location, header: Header) -> list[str]:
    """Returns the names under which this kind of adapter keeps a config beside it."""
    if is_taomate(header):
        return ["config.json", "adapter_config.json"]
    if file.name == "adapter_model.safetensors":
        return ["adapter_config.json"]
    return []


@dataclass(frozen=True)
class AlphaRule:
    """This rule gives the scale of a pair that has no alpha tensor. `source` tells the user where it is from."""

    source: str
    alpha: float | None = None  # None: equal to each module's rank
    by_module: dict[str, float] = field(default_factory=dict)
    rank_stabilized: bool = False
    rank: int | None = None  # TaoMate divides by its config's

    def scale(self, module: str, rank: int) -> float:
        # PEFT's patterns are regular expressions for the end of the module's path.
        matching = (alpha for pattern, alpha in self.by_module.items() if re.search(rf"(^|\.)({pattern})$", module))
        alpha = next(matching, self.alpha)
        return 1.0 if alpha is None else alpha / (math.sqrt(rank) if self.rank_stabilized else self.rank or rank)


def alpha_rule(file: Location, metadata: dict[str, str], notes: Notes, row: Row) -> AlphaRule:
    """Returns the rule from the first place that records an alpha: the file's metadata, its config, or our table."""
    if metadata.get("format") == FASTVIDEO_FORMAT:
        return AlphaRule(f"the {FASTVIDEO_FORMAT} format, which has no alpha")
    rules = {source: config for source, config in notes.configs.items() if _has_scale(config)}
    try:
        if _EMBEDDED in rules:
            return _config_rule(rules[_EMBEDDED], _EMBEDDED)
        for key in ("alpha", "lora_alpha"):
            if key in metadata:
                return AlphaRule(f"the metadata's {key}", _alpha(metadata[key]))
        for source, config in rules.items():
            return _config_rule(config, source)
    except (ValueError, TypeError, KeyError, AttributeError, re.error) as error:
        raise RequestError(f"{file} records an unreadable alpha ({error}). Give adapter.alpha.") from error
    if row.alpha:
        return AlphaRule("this file's known profile", None if row.alpha == "rank" else row.alpha)
    return AlphaRule(NO_ALPHA)


def _has_scale(config: dict[str, Any]) -> bool:
    return bool(config.keys() & {"alpha", "lora_alpha"}) or any(map(config.get, _SCALE_KEYS))


def _config_rule(config: dict[str, Any], source: str) -> AlphaRule:
    if "lora_alpha" not in config and "alpha" in config:
        rank = int(_alpha(config["rank"])) if "rank" in config else None
        return AlphaRule(source, _alpha(config["alpha"]), rank_stabilized=bool(config.get("use_rslora")), rank=rank)
    by_module = {re.compile(key).pattern: _alpha(value) for key, value in (config.get("alpha_pattern") or {}).items()}
    return AlphaRule(source, _alpha(config["lora_alpha"]), by_module, bool(config.get("use_rslora")))


def _alpha(value: str | float) -> float:
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{value!r} is not a positive number")
    return float(value)


class Key(NamedTuple):
    """This is the name of one tensor in an adapter file, with what it means."""

    text: str
    module: str  # as the file spells it
    role: Role
    target: Target


def parse_key(file: str, key: str) -> Key:
    """Returns the meaning of a tensor's name, or refuses a name that is not known."""
    suffix = next((suffix for suffix in _SUFFIXES if key.endswith(suffix)), None)
    if suffix is None:
        raise RequestError(
            f"{file} has the key {key!r}, which is no kind of adapter tensor that we know. "
            "If the file is a whole transformer, give it as model.transformer."
        )
    role, parameter = _SUFFIXES[suffix]
    module = key.removesuffix(suffix)
    if parameter is None:
        module, _, parameter = module.rpartition(".")
    if (target := find_module(module)) is None:
        raise no_target(file, key)
    return Key(key, module, role, target.parameter(parameter))


def no_target(file: str, key: str) -> RequestError:
    return RequestError(
        f"{file} has the key {key!r}, which matches nothing in this model. "
        "An adapter is applied whole or not at all: use one that was made for this model."
    )


def refuse_look_alikes(file: str, keys: list[str], metadata: dict[str, str]) -> None:
    """Refuses the kinds of adapter that resemble a LoRA but need other arithmetic."""
    findings = [(kind, f"key {key!r}") for key in keys for mark, kind in _LOOK_ALIKE_KEYS.items() if mark in key]
    findings += [
        (kind, f"metadata {key!r}")
        for key, kind in _LOOK_ALIKE_METADATA.items()
        if metadata.get(key, "false").lower() != "false"
    ]
    if findings:
        kind, evidence = findings[0]
        raise RequestError(f"{file} is a {kind} adapter (see its {evidence}), which is not supported. Use a LoRA.")
