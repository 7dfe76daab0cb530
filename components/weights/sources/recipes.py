"""A recipe says what weights were trained for.

A checkpoint says so in its sidecar, and an adapter in its metadata. Published weights that say nothing are found by
their names in the table `recipes.yaml`.
"""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import PositiveFloat, PositiveInt, TypeAdapter, ValidationError

from components.h3.schedule import MAX_STEPS, Recipe, Schedule, ladder, uniform
from components.h3.tiles import TILE_ROWS
from components.system.errors import RequestError
from components.system.files import read_json, read_yaml, remove, write_text
from components.weights.formats.checkpoint import QkvOrder
from components.weights.sources.location import Location, folder_of, required

Task = Literal["FL2VA", "Ref2VA", "both"]
WeightsKind = Literal["adapter", "transformer"]

TABLE_NAME = "recipes.yaml"
SIDECAR = "fastvideo_inference.json"
NO_RECIPE = "none"
BASE_SHIFTS = (12.0, 3.0)

_MIRRORS_WORDS = re.compile(r"(?<=_)(alpha\d+|lightx2v)_")
_FEW_STEPS = re.compile(
    r"(?<![\d.])\d\d?[-_ ]?(steps?|nfe)(?![a-z]|\d{3})|distill|(?<![a-z])"
    r"(turbo|lightning|lightx2v|p?dmd|dmad|pdd|lcm|flash|fasth3|taomate|larryvrh|few[-_ ]?steps?|acc)(?![a-z])"
)
_GENERIC_NAME = re.compile(r"adapter(_model)?|pytorch_lora_weights|model|lora(_model_\d+)?|transformer(_ref)?|")

_SIDECAR_SCHEMA = "fasth3-inference-contract-v1"
# FastVideo's code fixes these for a PDD student, and refuses a sidecar that differs.
_PDD_FIXED = {
    "model_type": "ref2va",
    "conditioning": "fixed_ordered_references_target_only_flow",
    "guidance_scale": 1,
    "grid_max_t": 0.999,
    "attention_backend": "VIDEO_SPARSE_ATTN_H3",
    "vsa_ref_policy": "p2_multi_region",
    "vsa_tile_size": 2 * TILE_ROWS,
}


@dataclass(frozen=True)
class Row:
    """A row describes one family of files. Without `steps` or `rungs`, they keep the checkpoint's schedule."""

    names: tuple[str, ...] = ()  # regular expressions, of which one must reach into the last part of the path
    metadata: dict[str, str] = field(default_factory=dict)  # a regular expression for each of these keys
    only: WeightsKind | None = None
    steps: PositiveInt | None = None
    other_steps: tuple[PositiveInt, ...] = ()
    rungs: tuple[float, ...] = ()
    rungs_out_of: PositiveInt = 1000
    shifts: tuple[float, float] = BASE_SHIFTS
    renoise: bool = False
    sparsity: float | None = None
    fl2va_only: bool = False
    alpha: PositiveFloat | Literal["rank"] | None = None  # for a file that records none
    qkv_order: QkvOrder | None = None  # for a file whose spelling leaves it open
    refusal: str | None = None
    source: str = "your recipes.yaml"

    def recipe(self, weights: str) -> Recipe | None:
        """Returns the row's recipe, under the name of the weights that it is for."""
        if self.steps and self.rungs:
            raise RequestError("Give steps or rungs, and not both.")
        if self.steps and self.steps > MAX_STEPS:
            raise RequestError(f"A schedule has at most {MAX_STEPS} steps.")
        if not (self.steps or self.rungs):
            return None
        schedule = Schedule(self._positions(), *self.shifts, renoise=self.renoise)
        return Recipe(weights, schedule, sparsity=self.sparsity, other_steps=self.other_steps, basis=self.source)

    def for_file(self, path: str, metadata: Mapping[str, str]) -> "Row | None":
        """Returns the row if it describes the file, with the steps that the file's name gives."""
        found = (re.search(pattern, metadata.get(key, ""), re.IGNORECASE) for key, pattern in self.metadata.items())
        if self.metadata and all(found):
            return self
        # A mirror that renamed a file may have rescaled it too, so an alpha holds only for the published name.
        spellings = [path] if isinstance(self.alpha, float) else [path, _MIRRORS_WORDS.sub("", path)]
        for pattern in self.names:
            for spelling in spellings:
                if match := re.search(f"(?:{pattern})[^/]*$", spelling, re.IGNORECASE):
                    steps = match.groupdict().get("steps") or ""
                    return replace(self, steps=int(steps)) if steps.isdecimal() else self
        return None

    def _positions(self) -> tuple[float, ...]:
        if self.steps:
            return uniform(self.steps)
        if self.rungs_out_of == 1000:
            return tuple(rung / 1000 for rung in self.rungs)
        # Rungs of another grid are picked from the uniform one, and get its very bits, which cache keys hold.
        return tuple(1 - (self.rungs_out_of - rung) / self.rungs_out_of for rung in self.rungs)


Rows = dict[str, Row]  # by name, in the order in which they are tried


@dataclass(frozen=True)
class RecipeTable:
    """The table holds the user's rows and then the shipped ones."""

    rows: Rows

    def find(self, weights: Location, kind: WeightsKind, metadata: Mapping[str, str]) -> Row | None:
        """Returns the first row that describes these weights."""
        matches = (row.for_file(str(weights), metadata) for row in self.rows.values() if row.only in (None, kind))
        return next(filter(None, matches), None)

    def named(self, name: str) -> Row:
        """Returns the row that `adapter.recipe` names."""
        if name not in self.rows:
            choices = [key for key, row in self.rows.items() if (row.steps or row.rungs) and row.only != "transformer"]
            raise RequestError(f"adapter.recipe={name} is unknown. Choose from {', '.join([NO_RECIPE, *choices])}.")
        return self.rows[name]


@cache
def shipped_table() -> RecipeTable:
    return RecipeTable(_read_rows(Path(__file__).with_name(TABLE_NAME)))


def table_with(users_rows: Rows) -> RecipeTable:
    """Returns the shipped table, extended by the user's rows."""
    return RecipeTable(join_rows(users_rows, shipped_table().rows))


def join_rows(first: Rows, others: Rows) -> Rows:
    """Returns the `first` rows, and then the `others` whose names they do not take."""
    return first | {name: row for name, row in others.items() if name not in first}


def rows_in(folder: str | Path | None) -> Rows:
    """Returns the rows of the table in a folder, which need not have one."""
    if folder is None or not Path(folder, TABLE_NAME).is_file():
        return {}
    return _read_rows(Path(folder, TABLE_NAME))


def save_rows(folder: Path, rows: Rows, heading: str = "") -> None:
    """Makes these rows the folder's table. Without any, the folder is left with no table."""
    if not rows:
        remove(folder / TABLE_NAME)
        return
    validator = _row_validator()
    content = {name: validator.dump_python(row, mode="json", exclude_defaults=True) for name, row in rows.items()}
    write_text(folder / TABLE_NAME, heading + yaml.safe_dump(content, sort_keys=False))


def _read_rows(path: Path) -> Rows:
    validator, rows = _row_validator(), {}
    for name, content in read_yaml(path).items():
        try:
            row = validator.validate_json(json.dumps(content, default=str), strict=True, extra="forbid")
            for pattern in (*row.names, *row.metadata.values()):
                re.compile(f"(?:{pattern})")
            row.recipe(name)
        except ValidationError as error:
            fault = error.errors()[0]
            key = ".".join(map(str, (name, *fault["loc"][:1])))
            raise RequestError(f"{path}: {key} is wrong: {fault['msg'].lower()}. See docs/adapters.md.") from error
        except re.error as error:
            raise RequestError(f"{path}: {name} has a pattern that is no regular expression: {error.msg}.") from error
        except RequestError as error:
            raise RequestError(f"{path}: {name}: {error}") from error
        rows[str(name)] = row
    return rows


@cache
def _row_validator() -> TypeAdapter[Row]:
    return TypeAdapter(Row)


def adapter_recipe(file: Location, metadata: dict[str, str], row: Row | None) -> Recipe | None:
    """Returns the recipe in an adapter's metadata, or else its row's. An ordinary LoRA has none."""
    if "base_schedule" not in metadata:
        return row.recipe(file.name) if row else None
    try:
        positions = tuple(float(point) for point in metadata["base_schedule"].split(","))
    except ValueError as error:
        raise RequestError(f"{file} has an unreadable base_schedule in its metadata: {error}.") from error
    schedule = Schedule(tuple(point for point in positions if point), *BASE_SHIFTS)
    return Recipe(file.name, schedule, basis="the base_schedule in its metadata")


def checkpoint_recipe(root: Location, steps: int) -> Recipe:
    """Returns a model folder's recipe: a student's from its sidecar, or else `steps` uniform steps."""
    shifts = (_configured_shift(root / "scheduler"), _configured_shift(root / "audio_scheduler"))
    if (sidecar := (root / SIDECAR).small_file()) is not None:
        return sidecar_recipe(str(root / SIDECAR), read_json(sidecar), shifts)
    return Recipe(str(root), Schedule(uniform(steps), *shifts), distilled=False)


def transformer_recipe(transformer: Location, table: RecipeTable) -> Recipe | None:
    """Returns the recipe of a transformer outside the model's folder, from a sidecar near it or from its name."""
    folder = folder_of(transformer)
    for sidecar in (folder / SIDECAR, folder.parent / SIDECAR):
        if (path := sidecar.small_file()) is not None:
            content = read_json(path)
            if "pdd_steps" not in content and (sidecar.parent / "scheduler" / "scheduler_config.json").small_file():
                return checkpoint_recipe(sidecar.parent, 1)
            return sidecar_recipe(str(sidecar), content, BASE_SHIFTS)
    return named_recipe(transformer, table)


def named_recipe(transformer: Location, table: RecipeTable) -> Recipe | None:
    """Returns the recipe of a transformer that is known by its name."""
    row = table.find(transformer, "transformer", {})
    if row and row.refusal:
        raise RequestError(f"{transformer} {row.refusal}. Use another transformer.")
    return row.recipe(transformer.name or str(transformer)) if row else None


def sidecar_recipe(name: str, sidecar: dict[str, Any], shifts: tuple[float, float]) -> Recipe:
    """Returns the recipe in FastVideo's sidecar file. `shifts` serve where it gives none."""

    def refuse(finding: str) -> RequestError:
        return RequestError(f"{name} {finding}. Mend it or download it again.")

    if sidecar.get("schema_version") != _SIDECAR_SCHEMA:
        raise refuse(f"has schema_version {sidecar.get('schema_version')!r}, not {_SIDECAR_SCHEMA!r}")
    if {"pdd_steps", "pdd_step_indices"} & sidecar.keys():
        return _pdd_recipe(name, sidecar)
    rungs = sidecar.get("dmd_denoising_steps")
    if not isinstance(rungs, list) or not all(type(rung) is int for rung in rungs):
        raise refuse("must list whole numbers as dmd_denoising_steps")
    for key, count in (("transformer_forwards", len(rungs)), ("num_inference_steps", len(rungs) + 1)):
        if sidecar.get(key, count) != count:
            raise refuse(f"has {len(rungs)} rungs, so {key} must be {count}, not {sidecar[key]!r}")
    sparsity = None
    if sidecar.get("attention_backend") == "VIDEO_SPARSE_ATTN_H3":
        sparsity = _number(name, sidecar, "vsa_sparsity")
    if sparsity is not None and sidecar.get("vsa_tile_size", TILE_ROWS) != TILE_ROWS:
        raise RequestError(f"{name} asks for VSA tiles of {sidecar['vsa_tile_size']!r}; only {TILE_ROWS} is supported.")
    declared = {"video_scheduler_shift": shifts[0], "audio_scheduler_shift": shifts[1], **sidecar}
    video, audio = (_number(name, declared, f"{stream}_scheduler_shift") for stream in ("video", "audio"))
    try:
        return Recipe(name, Schedule(ladder(tuple(rungs)), video, audio), sparsity=sparsity)
    except RequestError as error:
        raise RequestError(f"{name}: {error}") from error


def _pdd_recipe(name: str, sidecar: dict[str, Any]) -> Recipe:
    for key, value in _PDD_FIXED.items():
        if sidecar.get(key) != value:
            raise RequestError(f"{name} describes a PDD student with {key} {sidecar.get(key)!r}. Only {value!r} runs.")
    heads, bounds = sidecar.get("pdd_steps"), sidecar.get("pdd_step_indices")
    are_counts = isinstance(bounds, list) and all(type(count) is int for count in (heads, *bounds))
    if not (are_counts and bounds and bounds == sorted(set(bounds)) and bounds[0] == 0 and bounds[-1] == heads):
        raise RequestError(f"{name} must list pdd_step_indices that rise from 0 to pdd_steps. Download it again.")
    sparsity, reference_keep = _number(name, sidecar, "vsa_sparsity"), _number(name, sidecar, "vsa_ref_keep_rate")
    if not 0 < reference_keep <= 1:
        raise RequestError(f"{name} must give vsa_ref_keep_rate as a share above 0. Download it again.")
    video, audio = (_number(name, sidecar, f"{stream}_scheduler_shift") for stream in ("video", "audio"))
    positions = tuple(1 - bound / bounds[-1] for bound in bounds[:-1])
    schedule = Schedule(positions, video, audio, output_heads=bounds[-1], max_sigma=sidecar["grid_max_t"])
    return Recipe(name, schedule, sparsity=sparsity, reference_keep=reference_keep)


def _configured_shift(scheduler: Location) -> float:
    file = scheduler / "scheduler_config.json"
    return _number(str(file), read_json(required(file)), "shift")


def _number(name: str, content: dict[str, Any], key: str) -> float:
    if type(content.get(key)) not in (int, float) or not math.isfinite(content[key]):
        raise RequestError(f"{name} must give {key} as a number, not {content.get(key)!r}.")
    return float(content[key])


def looks_distilled(weights: Location, metadata: Mapping[str, str]) -> bool:
    """Returns whether the name or the metadata of some weights suggests that they were trained for few steps."""
    name = weights.name
    if _GENERIC_NAME.fullmatch(name.removesuffix(".safetensors")):
        name = f"{weights.repository or ''}/{weights.parent.name}"
    return "sampler_steps" in metadata or bool(_FEW_STEPS.search(f"{name} {metadata.get('finetuned_model')}".lower()))


def named_task(location: Location) -> Task | None:
    """Returns which of the two transformers a file is, or is for. They have the same shapes, so its name decides."""
    name, folder = location.name.lower(), location.parent.name.lower()
    if re.search("ref2v|transformer_ref", name):
        return "both" if re.search("fl2v|hybrid", name) else "Ref2VA"
    if "fl2v" in name or folder == "fl2va":
        return "FL2VA"
    if folder in ("ref2va", "transformer_ref"):
        return "Ref2VA"
    return None
