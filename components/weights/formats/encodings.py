"""This module groups a file's tensors into weights, and finds the stored form of each from the header."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import prod

import numpy as np

from components.h3.config import Shape
from components.h3.layout import Indices
from components.system.errors import RequestError
from components.weights.formats.forms.affine import Affine
from components.weights.formats.forms.base import EncodedTensor, Encoding, StoredModule
from components.weights.formats.forms.grouped_int8 import GroupedInt8
from components.weights.formats.forms.int4_convrot import Int4ConvRot
from components.weights.formats.forms.nvfp4 import Nvfp4
from components.weights.formats.forms.scaled import Scaled
from components.weights.formats.header import FLOAT_DTYPES, StoredTensor
from components.weights.formats.metadata import MARKERS_KEY, WAY_OUT, Config, DeclaredStorage, Marker, check_notes

# The first form that recognises a matrix has it. `Scaled` takes any int8 codes with a scale, so it comes last.
FORMS: tuple[type[Encoding], ...] = (Affine, Nvfp4, GroupedInt8, Int4ConvRot, Scaled)

_ROLES = {
    **dict.fromkeys((".weight", ".weight._data"), "codes"),
    ".comfy_quant": "marker",
    **dict.fromkeys((".input_scale", ".scale_input"), "input"),
    ".output_scale": "output",
    **{suffix: role for form in FORMS for suffix, role in form.ROLES.items()},
}
_ACTIVATION_RANGES = ("input", "output")  # for rounding activations, which we do not do
_CODE_WORDS = {"I8": ("int8", "quanto"), **dict.fromkeys(("F8_E4M3", "F8_E5M2"), ("fp8", "float8", "quanto"))}
_OLD_FP8_FLAG = "scaled_fp8"


@dataclass(frozen=True)
class Weight:
    """A weight is a stored tensor with the encoding that turns it into floats, if it needs one."""

    stored: StoredTensor
    encoding: Encoding | None = None

    @property
    def shape(self) -> Shape:
        """Returns the shape after decoding."""
        return self.encoding.shape(self.stored) if self.encoding else self.stored.shape

    @property
    def bits(self) -> float:
        """Returns the bits that the stored tensor takes for each weight. Scales that lie beside it do not count."""
        return 8 * self.stored.nbytes / prod(self.shape)

    @property
    def marker(self) -> Marker | None:
        return getattr(self.encoding, "marker", None)


@dataclass(frozen=True, eq=False)
class RowMap:
    """This maps our rows to stored ones: our row `offset + i` is the stored row `order[i]`."""

    offset: int
    order: Indices

    def select(self, rows: Indices) -> tuple[slice, Indices]:
        """Returns the span of the ascending `rows` that this tensor holds, and the stored row for each."""
        start, stop = np.searchsorted(rows, [self.offset, self.offset + len(self.order)]).tolist()
        return slice(start, stop), self.order[rows[start:stop] - self.offset]


@dataclass(frozen=True)
class Piece:
    """A piece is one stored weight that supplies some or all of the rows of one of our tensors."""

    stored: StoredTensor
    rows: RowMap
    encoding: Encoding | None = None

    @property
    def weight(self) -> Weight:
        return Weight(self.stored, self.encoding)

    @property
    def shape(self) -> Shape:
        return len(self.rows.order), *self.weight.shape[1:]


def find_weights(name: str, tensors: Mapping[str, StoredTensor], declared: DeclaredStorage) -> dict[str, Weight]:
    """Groups a file's tensors into weights, each with its scales and marker. Any other tensor stands alone."""
    modules: dict[str, dict[str, str]] = {}
    weights: dict[str, Weight] = {}
    for key, stored in tensors.items():
        suffix = next((suffix for suffix in _ROLES if key.endswith(suffix)), None)
        if suffix is None:
            weights[key] = _standing_alone(stored)
            continue
        keys = modules.setdefault(key.removesuffix(suffix), {})
        earlier = keys.setdefault(_ROLES[suffix], key)
        if earlier != key:
            raise RequestError(f"{name} has both {earlier!r} and {key!r}, which mean the same. {WAY_OUT}")
    marked_but_absent = declared.markers.keys() - modules.keys()
    if marked_but_absent:
        module = min(marked_but_absent)
        raise RequestError(f"{name} lists {module!r} in its {MARKERS_KEY}, and has no such weight. Download it again.")
    for module, keys in modules.items():
        if "codes" not in keys:
            raise RequestError(f"{name} has {next(iter(keys.values()))!r} without its weight. {WAY_OUT}")
        unused = {role: tensors[key] for role, key in keys.items()}
        weights[f"{module}.weight"] = _weight(module, unused, declared)
        if unused:
            role, stored = next(iter(unused.items()))
            raise RequestError(
                f"{name} has {keys[role]!r} ({stored.dtype} {list(stored.shape)}) beside a weight of "
                f"{tensors[keys['codes']].dtype}, which is no form that is supported. {WAY_OUT}"
            )
    weights.pop(_OLD_FP8_FLAG, None)
    for key, weight in weights.items():
        if weight.encoding is None and weight.stored.dtype not in FLOAT_DTYPES:
            beside = [other for other in weights if other != key and other.startswith(key.rpartition(".")[0] + ".")]
            raise RequestError(
                f"{name} stores {key!r} as {weight.stored.dtype} with no scale that is known"
                f"{f' (beside it: {beside[:4]})' if beside else ''}. {WAY_OUT}"
            )
    return weights


def check_metadata(
    name: str,
    metadata: Iterable[Config],
    tensors: Mapping[str, StoredTensor],
    declared: DeclaredStorage,
    known: Iterable[str] = (),
) -> None:
    """Refuses a note on how the weights are stored, unless it only repeats what their tensors say."""
    forms = {word for stored in tensors.values() for word in _CODE_WORDS.get(stored.dtype, ())}
    if declared.markers or any(key.endswith(".comfy_quant") for key in tensors):
        forms |= {"comfy", *(word for form in FORMS for word in form.WORDS)}  # the markers have the last word on these
    known_keys = [MARKERS_KEY, *known]
    if "quanto" in forms:
        known_keys += ["quantization_map", "quantization_map_base64"]  # they only repeat the dtypes
    for notes in metadata:
        check_notes(name, notes, known_keys, forms)


def _weight(name: str, companions: dict[str, StoredTensor], declared: DeclaredStorage) -> Weight:
    """Recognises one module's encoding, and removes the tensors that belong to it from `companions`."""
    codes, marker = companions.pop("codes"), None
    if codes.shape and ("marker" in companions or name in declared.markers):
        marker = Marker(name, codes, companions.pop("marker", None), declared.markers.get(name))
    if codes.dtype in FLOAT_DTYPES and not companions and marker is None:
        return _standing_alone(codes)
    module = StoredModule(name, codes, companions, marker, declared)
    for role in _ACTIVATION_RANGES:
        module.take_optional(role, (), (1,), (1, 1))
    if len(codes.shape) == 2 and not isinstance(codes, EncodedTensor):
        for form in FORMS:
            encoding = form.recognise(module)
            if encoding is not None:
                return Weight(codes, encoding)
    if marker:
        marker.peek()  # refuses the format by its name, if the marker can be read
        if not companions:
            raise RequestError(f"{codes.file} marks {name!r} as quantized (comfy_quant), but has no scale. {WAY_OUT}")
    return _standing_alone(codes)


def _standing_alone(stored: StoredTensor) -> Weight:
    """Returns the weight of a tensor that needs no other tensor to be decoded."""
    return Weight(stored, stored.encoding if isinstance(stored, EncodedTensor) else None)
