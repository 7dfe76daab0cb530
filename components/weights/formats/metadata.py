"""This module reads what metadata and configs say about weights. It never skips a key that could change them."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from components.system.errors import RequestError
from components.weights.formats.header import StoredTensor, read_bytes

Config = Mapping[str, object]

MARKERS_KEY = "_quantization_metadata"
WAY_OUT = "Use a file of a kind that docs/formats.md lists."

# Metadata is free text, so only a key that speaks of how weights are stored or arranged is questioned.
_ARRANGEMENT = "swiglu|gate_first|qkv|interleav|transpos"
_ABOUT_STORAGE = re.compile(
    r"quant(?!ity|ile)|convrot|quarot|rotat|hadamard|awq|gptq|zero_?point|weight_(scale|block|format|layout|order)|"
    rf"compression_config|flowmap|(?<![a-z])dora|rslora|fan_in|{_ARRANGEMENT}"
)
_PROVENANCE = re.compile(r"^(ss|sshs|modelspec|base|source|original|train\w*)[._]|_(by|with|at|date|tool|version)$")
_LABEL = re.compile(
    r"^_(?!quant)|(^|_)(version|name|path|dtype|comments?|description|notes?|author|license|trigger|tags|pruned)(_|$)"
    r"|^(architectures|model_type|base_model|revision)$"
)
_FP8_CONFIG = {"quant_method", "fmt", "weight_block_size"}
_FP8_RUN_TIME = {"activation_scheme", "modules_to_not_convert", "modules_to_convert", "ignored_layers", "scale_fmt"}

_UNDERSTOOD = ("format", "convrot", "convrot_groupsize", "group_size")
# How ComfyUI multiplies, and what the tensors' own shapes tell.
_HARMLESS = ("full_precision_matrix_mult", "per_row", "per_channel", "orig_dtype", "orig_shape", "is_weight")
_CONVROT_VALUES = {"never": (False, None), "if stated": (False, None, True), "always": (True,)}
_ROTATION_GROUPS = (4, 16, 64, 256, 1024, 4096)
MAX_MARKER_BYTES = 4096


@dataclass(frozen=True)
class DeclaredStorage:
    """This is what a file's metadata and config declare about how its weights are quantized."""

    markers: dict[str, Config] = field(default_factory=dict)  # by module, in place of `comfy_quant` tensors
    block: tuple[int, int] | None = None  # the rows and columns that share a scale


def not_understood(file: str, key: str, value: object, where: str, way_out: str = WAY_OUT) -> RequestError:
    """Returns the error for a key that could change what the weights mean."""
    return RequestError(
        f"{file} has {key!r} = {value!r:.80} in {where}, which could change what the weights mean and is not "
        f"supported. {way_out}"
    )


def json_object(file: str, key: str, text: str) -> dict[str, object]:
    """Parses a metadata value that must be a JSON object."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise RequestError(f"{file} has an unreadable {key} in its metadata. Download it again.")
    return content


def flag(file: str, key: str, value: object) -> bool:
    """Parses a true or false value, which metadata stores as text."""
    text = str(value).strip().lower()
    if text not in ("true", "1", "false", "0", "none"):
        raise RequestError(f"{file} gives {key} as {value!r:.80}, which is neither true nor false. Mend it.")
    return text in ("true", "1")


def check_config(file: str, config: Config, known: Collection[str], only: Mapping[str, tuple[object, ...]]) -> None:
    """Refuses a config that sets an unknown key, since its keys are the arguments of a model.

    `only` gives the allowed values of some keys.
    """
    for key, value in config.items():
        if key in only:
            is_understood = value in only[key]
        else:
            is_label = _LABEL.search(key) and not _ABOUT_STORAGE.search(key)
            is_understood = bool(key in known or not value or is_label)
        if not is_understood:
            raise not_understood(file, key, value, "its config", "If it changes nothing, remove it.")


def check_notes(file: str, notes: Config, known: Collection[str] = (), forms: Collection[str] = ()) -> None:
    """Refuses free-form metadata that speaks of how weights are stored, in a way that we do not follow.

    A note may name one of the `forms` in which the file's tensors really are stored.
    """
    for key, value in notes.items():
        topic, text = key.lower(), str(value).lower()
        if key in known or text in ("", "0", "false", "none", "{}") or _PROVENANCE.search(topic):
            continue
        whole_note = f"{topic} {text}"
        # A note that names a rotation needs rotated tensors, whatever else it names.
        matches_tensors = "convrot" in forms if "convrot" in whole_note else any(form in whole_note for form in forms)
        is_history = re.search(_ARRANGEMENT, topic) and " " in text  # converters say in prose how they moved rows
        if _ABOUT_STORAGE.search(topic) and (text.startswith("{") or not (matches_tensors or is_history)):
            raise not_understood(file, key, value, "its metadata or config")


def declared_storage(
    file: str, metadata: Iterable[Config], config: Config, rename: Callable[[str], str]
) -> DeclaredStorage:
    """Collects what a file declares about its quantization. `rename` maps its tensor names to the caller's."""
    markers = {
        rename(f"{module}.").removesuffix("."): marker
        for notes in metadata
        if MARKERS_KEY in notes
        for module, marker in _header_markers(file, json_object(file, MARKERS_KEY, str(notes[MARKERS_KEY])))
    }
    return DeclaredStorage(markers, _fp8_block(file, config.get("quantization_config")))


def _header_markers(file: str, content: Config) -> Iterator[tuple[str, Config]]:
    for key, value in content.items():
        if key not in ("format_version", "layers") or (key == "format_version" and str(value).split(".")[0] != "1"):
            raise not_understood(file, key, value, MARKERS_KEY)
    layers = content.get("layers")
    if not isinstance(layers, dict):
        raise not_understood(file, "layers", layers, MARKERS_KEY)
    return ((module, marker if isinstance(marker, dict) else {"format": marker}) for module, marker in layers.items())


def _fp8_block(file: str, quantization: object) -> tuple[int, int] | None:
    """Returns the block size of transformers' fine-grained FP8, and refuses any other `quantization_config`."""
    if not quantization:
        return None
    if not isinstance(quantization, dict) or "quant_method" not in quantization:
        raise not_understood(file, "quantization_config", quantization, "its config")
    if quantization["quant_method"] != "fp8":
        raise not_understood(file, "quant_method", quantization["quant_method"], "its quantization_config")
    for key, value in quantization.items():
        if key not in _FP8_CONFIG | _FP8_RUN_TIME | {"dequantize"} or (key == "fmt" and value not in ("e4m3", "e5m2")):
            raise not_understood(file, key, value, "its quantization_config")
    block = quantization.get("weight_block_size")
    match block:
        case None:
            return None
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return rows, columns
    raise not_understood(file, "weight_block_size", block, "its quantization_config")


@dataclass(frozen=True)
class Marking:
    """This is what a marker says about decoding its weight."""

    rotation: int | None = None  # the columns in a ConvRot group
    group: int | None = None  # the side of a block that shares a scale


@dataclass(frozen=True)
class MarkerFormat:
    """This says what a marker may hold when it names one `format`."""

    dtypes: tuple[str, ...]  # of the weight's codes
    rotation: Literal["never", "if stated", "always"] = "if stated"
    options: Mapping[str, tuple[object, ...]] = field(default_factory=dict)  # further keys, with their allowed values


MarkerFormats = Mapping[str | None, MarkerFormat]


@dataclass(frozen=True)
class Marker:
    """A marker is ComfyUI's JSON note on a quantized module, in a `comfy_quant` tensor or in the header."""

    module: str
    weight: StoredTensor
    tensor: StoredTensor | None
    in_header: Config | None
    # The weight's stored form sets these two when it recognises the tensors.
    formats: MarkerFormats = field(default_factory=dict)
    columns: int = 0

    def statement(self) -> Config | None:
        """Returns the marker's keys without checking them, or None if it cannot be read."""
        content = self.content() if self.in_header is None else self.in_header
        return None if content is None else _flattened(content)

    def peek(self) -> Marking | None:
        """Returns what the marker says, or None if it cannot be read, as before its file is downloaded."""
        contents = [] if self.in_header is None else [self.in_header]
        content = self.content()
        if content is not None:
            contents.append(content)
        markings = {self._marking(content) for content in contents}
        if len(markings) > 1:
            raise RequestError(
                f"{self.weight.file} marks {self.module!r} in two ways: its comfy_quant tensor and its "
                f"_quantization_metadata disagree. {WAY_OUT}"
            )
        return next(iter(markings), None)

    def read(self) -> Marking:
        """Returns what the marker says, and refuses one that cannot be read."""
        marking = self.peek()
        if marking is None:
            raise RequestError(f"{self.weight.file} has a damaged marker for {self.module!r}. Download it again.")
        return marking

    def content(self) -> Config | None:
        """Returns the JSON in the marker's tensor, or None if there is none to read."""
        if self.tensor is None:
            return None
        size = min(self.tensor.nbytes, MAX_MARKER_BYTES)
        try:
            return parse_marker(read_bytes(Path(self.tensor.file), self.tensor.offset, size))
        except OSError:
            return None

    def _marking(self, content: Config) -> Marking:
        """Interprets a marker's JSON, and refuses anything in it that is not understood."""
        file, content = self.weight.file, _flattened(content)
        name = content.get("format")
        rules = self.formats.get(name if name is None else str(name))
        if rules is None or self.weight.dtype not in rules.dtypes:
            raise RequestError(
                f"{file} stores {self.module!r} as {name!r} in {self.weight.dtype} (comfy_quant), which is not "
                f"supported with the tensors that it has. {WAY_OUT}"
            )
        rotated, rotation = content.get("convrot", rules.rotation == "always"), content.get("convrot_groupsize", 256)
        group = content.get("group_size")
        possible = {
            "convrot": rotated in _CONVROT_VALUES[rules.rotation],
            "group_size": type(group) is int and group > 0,
            "quarot": not content.get("quarot"),  # its versions rotate in different ways, and do not say which
        }
        possible |= {key: content.get(key) in allowed for key, allowed in rules.options.items()}
        for key, value in content.items():
            if not possible.get(key, key in _UNDERSTOOD + _HARMLESS):
                raise not_understood(file, key, value, f"the marker of {self.module!r}")
        fitting = (size for size in _ROTATION_GROUPS if size == rotation and self.columns % size == 0)
        marking = Marking(next(fitting, None) if rotated else None, group if isinstance(group, int) else None)
        if rotated and marking.rotation is None:
            raise RequestError(f"{file} rotates {self.module!r} in impossible groups of {rotation!r}. {WAY_OUT}")
        return marking


def parse_marker(data: bytes) -> Config | None:
    """Returns the JSON object in the bytes of a `comfy_quant` tensor, or None if they hold none."""
    try:
        content = json.loads(data)
    except (ValueError, RecursionError):
        return None
    return content if isinstance(content, dict) else None


def _flattened(content: Config) -> Config:
    """Moves the keys that some tools put under `params` to the top of a marker."""
    nested = content.get("params")
    if not isinstance(nested, dict):
        return content
    return nested | {key: value for key, value in content.items() if key != "params"}
