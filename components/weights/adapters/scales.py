"""Where a pair's scale comes from when the file has no alpha tensor for it."""

import json
import math
import re
from dataclasses import dataclass, field
from typing import Any

from components.errors import RequestError
from components.files import read_json
from components.weights.sources.location import Location
from components.weights.sources.recipes import KNOWN_ALPHAS

FASTVIDEO_FORMAT = "fastvideo-lora-v2"
NO_ALPHA = "the rank, as the file records no alpha"


@dataclass(frozen=True)
class AlphaRule:
    source: str
    alpha: float | None = None  # None: equal to each module's rank
    by_module: dict[str, float] = field(default_factory=dict)
    rank_stabilized: bool = False

    def scale(self, module: str, rank: int) -> float:
        # PEFT's patterns are regular expressions for the end of the module's path.
        matching = (alpha for pattern, alpha in self.by_module.items() if re.search(rf"(^|\.)({pattern})$", module))
        alpha = next(matching, self.alpha)
        return 1.0 if alpha is None else alpha / (math.sqrt(rank) if self.rank_stabilized else rank)


def alpha_rule(file: Location, metadata: dict[str, str]) -> AlphaRule:
    if metadata.get("format") == FASTVIDEO_FORMAT:
        return AlphaRule(f"the {FASTVIDEO_FORMAT} format, which has no alpha")
    try:
        if "lora_adapter_metadata" in metadata:
            saved = json.loads(metadata["lora_adapter_metadata"])
            config = {re.sub(r"^transformer(_ref)?\.", "", key): value for key, value in saved.items()}
            return _peft_rule(file, config, "lora_adapter_metadata")
        for key in ("alpha", "lora_alpha"):
            if key in metadata:
                return AlphaRule(f"the metadata's {key}", _alpha(metadata[key]))
        if file.name == "adapter_model.safetensors" and (path := (file.parent / "adapter_config.json").small_file()):
            return _peft_rule(file, read_json(path), "adapter_config.json")
    except (ValueError, TypeError, KeyError, AttributeError, re.error) as error:
        raise RequestError(f"{file} records an unreadable alpha ({error}). Give adapter.alpha.") from error
    if file.name in KNOWN_ALPHAS:
        return AlphaRule("this file's known profile", KNOWN_ALPHAS[file.name])
    return AlphaRule(NO_ALPHA)


def _peft_rule(file: Location, config: dict[str, Any], source: str) -> AlphaRule:
    if config.get("use_dora"):
        raise RequestError(f"{file} is a DoRA adapter (see use_dora in {source}), which is not supported. Use a LoRA.")
    by_module = {re.compile(key).pattern: _alpha(value) for key, value in (config.get("alpha_pattern") or {}).items()}
    return AlphaRule(source, _alpha(config["lora_alpha"]), by_module, bool(config.get("use_rslora")))


def _alpha(value: str | float) -> float:
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{value!r} is not a positive number")
    return float(value)
