"""This module opens an adapter for a model. Every tensor in its header gets a place, or the file is refused."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from components.cache import migrations
from components.h3.config import Shape, TransformerConfig
from components.h3.schedule import Recipe
from components.system.errors import RequestError
from components.weights.adapters import guesses
from components.weights.adapters.dialects import (
    ALPHA_TENSORS,
    FASTVIDEO_FORMAT,
    AlphaRule,
    Key,
    Role,
    alpha_rule,
    no_target,
    parse_key,
    read_notes,
    refuse_look_alikes,
)
from components.weights.adapters.pdd import read_pdd
from components.weights.adapters.settings import AdapterLayer
from components.weights.formats.checkpoint import QkvOrder, Target
from components.weights.formats.encodings import Piece, RowMap
from components.weights.formats.header import FLOAT_DTYPES, Header, StoredTensor
from components.weights.formats.qkv_order import stated_qkv_order
from components.weights.sources.address import locate
from components.weights.sources.catalog import released_adapter
from components.weights.sources.location import Location
from components.weights.sources.recipes import (
    NO_RECIPE,
    RecipeTable,
    Row,
    Task,
    adapter_recipe,
    named_task,
    shipped_table,
)
from components.weights.sources.time_embedder import TimeEmbedder

_DECLARED_COUNTS: dict[str, tuple[str, ...]] = {
    "low_rank_tensors": (".lora_A.weight", ".lora_B.weight"),
    "lora_layers": (".lora_A.weight",),
    "diff_tensors": (".diff", ".diff_b", ".diff_param", ".diff_m"),
    "set_weight_tensors": (".set_weight",),
    "set_param_tensors": (".set_param",),
}
_MAX_PRUNED_WIDTH = 64
_TRAINED_ON = ("ss_minimax_h3_base_family", "ss_base_model_version")  # musubi-tuner's and ai-toolkit's


@dataclass(frozen=True)
class Pair:
    """A low-rank pair adds `scale * up @ down` to a matrix.

    Where the file has an alpha tensor, `scale` is that tensor. It is read with the weights and divided by the rank.
    """

    down: StoredTensor
    up: StoredTensor
    rows: RowMap
    scale: float | StoredTensor


@dataclass(frozen=True)
class Adapter:
    """An adapter holds a file's updates, under the names of the model's tensors that they change."""

    file: Location
    size: int
    settings: AdapterLayer
    recipe: Recipe | None
    gated: bool
    tensors: dict[str, StoredTensor] = field(default_factory=dict)  # empty in an offline plan of a released adapter
    pairs: dict[str, list[Pair]] = field(default_factory=dict)
    deltas: dict[str, list[Piece]] = field(default_factory=dict)  # a gate is a delta on a tensor of zeros
    qkv_order: QkvOrder | None = None
    scale_source: str | None = None
    warnings: tuple[str, ...] = ()
    reading: str | None = None  # goes into cache keys; see `cache.migrations`
    task: Task | None = None
    fl2va_only: bool = False
    guesses: tuple[str, ...] = ()  # which planning refuses, except in a replay
    unknown_schedule: str | None = None  # likewise, unless the user gives the steps
    overruled_recipe: str | None = None  # likewise, unless a named adapter gave that recipe
    # On a pruned checkpoint, the AdaLN matrices whose updates read the full model's time embedding, with its width.
    full_width: dict[str, int] = field(default_factory=dict)
    time_embedder: TimeEmbedder | None = None  # which gives that embedding
    banks: dict[str, Piece] = field(default_factory=dict)  # PDD's output layers, which replace the model's

    @property
    def targets(self) -> set[str]:
        return self.pairs.keys() | self.deltas.keys() | self.banks.keys()

    @property
    def output_heads(self) -> int:
        return self.recipe.schedule.output_heads if self.recipe and self.banks else 1


def open_adapter(
    settings: AdapterLayer, base: TransformerConfig, offline: bool, table: RecipeTable | None = None
) -> Adapter:
    """Opens an adapter. With `offline`, a released one that is not yet downloaded is described from the catalog."""
    file, table = _single_file(locate(settings.path or "", "adapter.path")), table or shipped_table()
    if offline and not file.is_downloaded() and (released := released_adapter(file)):
        row = _row_for(file, {}, settings, table) or Row()
        recipe = None if settings.recipe == NO_RECIPE else row.recipe(file.name)
        task = named_task(file)
        return Adapter(file, released.size, settings, recipe, released.gated, task=task, fl2va_only=row.fl2va_only)
    header = file.header()
    pdd = read_pdd(file, header, settings, base)
    if pdd is None:
        return resolve_adapter(file, header, settings, base, table)
    lora = resolve_adapter(file, pdd.lora, settings, base, table)
    size = sum(stored.nbytes for stored in header.tensors.values())
    return replace(lora, size=size, tensors=header.tensors, recipe=pdd.recipe, banks=pdd.banks, unknown_schedule=None)


def _single_file(location: Location) -> Location:
    if location.is_file():
        return location
    if (location / "adapter_model.safetensors").is_downloaded():
        return location / "adapter_model.safetensors"
    files = location.safetensors_files()
    if len(files) != 1:
        found = ", ".join(file.name for file in files[:6]) or "none"
        raise RequestError(f"{location} must hold exactly one safetensors file (found: {found}). Name the file itself.")
    return files[0]


def resolve_adapter(
    file: Location, header: Header, settings: AdapterLayer, base: TransformerConfig, table: RecipeTable
) -> Adapter:
    """Matches every tensor in an adapter's header to a tensor of the model, or refuses the file."""
    name, tensors = str(file), header.tensors
    if not tensors:
        raise RequestError(f"{name} holds no tensors. Download it again.")
    refuse_look_alikes(name, list(tensors), header.metadata)
    _check_declared_counts(name, header)
    keys = [parse_key(name, key) for key in tensors]
    notes = read_notes(file, header)
    known_row = _row_for(file, header.metadata, settings, table)
    row = known_row or Row()
    says_gate_first = notes.gate_first if settings.swiglu_order == "auto" else settings.swiglu_order == "gate_first"
    gate_first = bool(says_gate_first) and any(key.target != key.target.with_gate_first() for key in keys)
    if gate_first:
        keys = [key._replace(target=key.target.with_gate_first()) for key in keys]
    gated = _check_gates(name, keys, base)
    config = replace(base, gated=base.gated or gated)
    shapes = config.shapes()
    full_width = _full_width_targets(keys, tensors, config)
    shapes |= {target_name: (shapes[target_name][0], width) for target_name, width in full_width.items()}
    qkv_order = _qkv_order(name, keys, header.metadata, settings, row)
    rule = (
        AlphaRule("adapter.alpha", settings.alpha) if settings.alpha else alpha_rule(file, header.metadata, notes, row)
    )

    by_target: dict[Target, dict[Role, Key]] = defaultdict(dict)
    for key in sorted(keys, key=lambda key: "adaln" in key.target.name):  # another model's adapter fails before AdaLN
        _check_key(name, key, tensors[key.text], config, shapes)
        earlier = by_target[key.target].setdefault(key.role, key)
        if earlier is not key:
            raise RequestError(f"{name} has both {earlier.text!r} and {key.text!r}, which mean the same tensor.")

    pairs: dict[str, list[Pair]] = defaultdict(list)
    deltas: dict[str, list[Piece]] = defaultdict(list)
    for target, roles in by_target.items():
        rows = target.row_map(shapes[target.name], config, qkv_order)
        for key in roles.values():
            if key.role in ("delta", "replacement"):
                deltas[target.name].append(Piece(tensors[key.text], rows))
        if roles.keys() & {"down", "up", "alpha"}:
            pairs[target.name].append(_pair(name, roles, tensors, rows, rule, settings))

    all_pairs = [pair for target_pairs in pairs.values() for pair in target_pairs]
    sources = {rule.source if isinstance(pair.scale, float) else ALPHA_TENSORS for pair in all_pairs}
    recipe = None if settings.recipe == NO_RECIPE else adapter_recipe(file, header.metadata, row)
    findings = [*guesses.about_rows(file.name, header, keys, notes, settings, row)]
    findings += guesses.about_scale(file.name, header, notes, sources)
    if row.refusal and settings.recipe != NO_RECIPE:
        findings.append(f"{file.name} {row.refusal}. Use another adapter.")
    return Adapter(
        file=file,
        size=sum(stored.nbytes for stored in tensors.values()),
        settings=settings,
        recipe=recipe,
        gated=gated,
        tensors=tensors,
        pairs=dict(pairs),
        deltas=dict(deltas),
        qkv_order=qkv_order if any(key.target.rows == "fused" for key in keys) else None,
        scale_source=" and ".join(sorted(sources)) or None,
        warnings=_warnings(file, keys, config, full_width),
        reading=migrations.adapter_reading(gate_first),
        task=named_task(file) or _task_in_metadata(header.metadata),
        fl2va_only=row.fl2va_only,
        full_width=full_width,
        guesses=tuple(findings),
        unknown_schedule=None if recipe else guesses.about_schedule(file, header, settings, known_row),
        overruled_recipe=guesses.about_named_recipe(file.name, settings, row, recipe, table),
    )


def _row_for(file: Location, metadata: dict[str, str], settings: AdapterLayer, table: RecipeTable) -> Row | None:
    """Returns the row that knows the file, or else the one that the user named.

    The file goes first because a named adapter's recipe must give way when references choose another file for it.
    """
    named = table.named(settings.recipe) if settings.recipe and settings.recipe != NO_RECIPE else None
    return table.find(file, "adapter", metadata) or named


def _pair(
    name: str,
    roles: dict[Role, Key],
    tensors: dict[str, StoredTensor],
    rows: RowMap,
    rule: AlphaRule,
    settings: AdapterLayer,
) -> Pair:
    """Returns the low-rank pair that one module's keys describe."""
    if not {"down", "up"} <= roles.keys():
        stray = next(key for key in roles.values() if key.role in ("down", "up", "alpha"))
        raise RequestError(f"{name} has {stray.text!r} without the rest of its pair. Download it again.")
    down, up = tensors[roles["down"].text], tensors[roles["up"].text]
    rank = down.shape[0]
    if up.shape[1] != rank:
        raise RequestError(f"{name}: {roles['down'].text!r} and {roles['up'].text!r} have different ranks.")
    if "alpha" in roles and settings.alpha is None:
        return Pair(down, up, rows, tensors[roles["alpha"].text])
    return Pair(down, up, rows, rule.scale(roles["down"].module, rank))


def _full_width_targets(keys: list[Key], tensors: dict[str, StoredTensor], config: TransformerConfig) -> dict[str, int]:
    """Returns the AdaLN matrices of a pruned checkpoint whose updates are wider than they are, with that width."""
    if config.adaln != "pruned":
        return {}
    matrices, widths = config.adaln_shapes(), {}
    for key in keys:
        shape = tensors[key.text].shape
        reads_input = key.role in ("down", "delta") and len(shape) == 2
        if reads_input and key.target.name in matrices and shape[1] > config.adaln_width:
            widths[key.target.name] = shape[1]
    return widths


def _task_in_metadata(metadata: dict[str, str]) -> Task | None:
    return "Ref2VA" if any("ref2va" in metadata.get(key, "") for key in _TRAINED_ON) else None


def _qkv_order(name: str, keys: list[Key], metadata: dict[str, str], settings: AdapterLayer, row: Row) -> QkvOrder:
    if settings.qkv_order != "auto":
        return settings.qkv_order
    if stated := stated_qkv_order(name, metadata):
        return stated
    if guesses.is_in_diffsynths_spelling(keys):
        return row.qkv_order or "interleaved"
    return "stacked"


def _check_declared_counts(name: str, header: Header) -> None:
    """Refuses a FastVideo adapter that lacks some of the tensors which its metadata counts."""
    if header.metadata.get("format") == FASTVIDEO_FORMAT:
        for key, suffixes in _DECLARED_COUNTS.items():
            found = sum(tensor.endswith(suffixes) for tensor in header.tensors)
            if header.metadata.get(key, str(found)) != str(found):
                raise RequestError(f"{name} declares {key}={header.metadata[key]} but has {found}. Download it again.")


def _check_gates(name: str, keys: list[Key], base: TransformerConfig) -> bool:
    """Returns whether the adapter brings VSA's gates. It must have one for every block, or none."""
    replacements = [key for key in keys if key.role == "replacement"]
    gates = {f"{unit}.gate.weight" for unit in base.block_units}
    for key in replacements:
        if key.target.name in base.shapes():
            raise RequestError(f"{name}: {key.text!r} would replace a tensor that this model has. Use it on base H3.")
        if key.target.name not in gates:
            raise no_target(name, key.text)
    found = len({key.target.name for key in replacements})
    if replacements and found != len(gates):
        raise RequestError(f"{name} has VSA gates for {found} of {len(gates)} blocks. Download it again.")
    return bool(replacements)


def _check_key(name: str, key: Key, stored: StoredTensor, config: TransformerConfig, shapes: dict[str, Shape]) -> None:
    """Refuses a tensor that does not fit the model, naming the most likely cause."""
    target_name = key.target.name
    changes_time = target_name.startswith("time_") or "adaln" in target_name
    if changes_time and config.adaln == "baked":
        raise RequestError(
            f"{name}: {key.text!r} changes AdaLN, and this MLX conversion keeps only AdaLN's baked outputs. "
            "Leave model.transformer unset to convert the source with the adapter."
        )
    if target_name not in shapes and not (changes_time and config.adaln == "pruned"):
        raise no_target(name, key.text)
    whole = key.target.stored_shape(shapes.get(target_name, ()))
    fits = _has_fitting_shape(key.role, stored.shape, whole)
    width = stored.shape[1] if len(whole) == len(stored.shape) == 2 and key.role in ("down", "delta") else 0
    if not fits and "adaln" in target_name and 0 < width <= _MAX_PRUNED_WIDTH and width < whole[1]:
        raise RequestError(
            f"{name} was trained on a pruned checkpoint: {key.text!r} has width {width}, and this transformer's AdaLN "
            f"has {whole[1]}. Give the pruned checkpoint that it was made for as model.transformer."
        )
    if not fits and changes_time and config.adaln in ("pruned", "low_rank"):
        raise RequestError(
            f"{name}: {key.text!r} does not fit this transformer, whose time embedder and AdaLN are pruned to "
            f"width {config.adaln_width}. Use an unpruned checkpoint, or a version of the adapter made for this one."
        )
    if not fits:
        raise RequestError(
            f"{name}: {key.text!r} has shape {list(stored.shape)}, which does not fit the model's {list(whole)}. "
            "Use an adapter that was made for this model."
        )
    if stored.dtype not in FLOAT_DTYPES and key.role != "alpha":
        raise RequestError(f"{name} stores {key.text!r} as {stored.dtype}. Use its BF16, F16 or F32 version.")


def _has_fitting_shape(role: Role, shape: Shape, target_shape: Shape) -> bool:
    are_matrices = len(target_shape) == len(shape) == 2
    if role == "down":
        return are_matrices and shape[1] == target_shape[1] and shape[0] > 0
    if role == "up":
        return are_matrices and shape[0] == target_shape[0]
    if role == "alpha":
        return bool(target_shape) and shape in ((), (1,))
    return bool(target_shape) and shape == target_shape


def _warnings(
    file: Location, keys: list[Key], config: TransformerConfig, full_width: dict[str, int]
) -> tuple[str, ...]:
    changed = {key.target.name for key in keys if key.target.name.endswith("adaln.weight")}
    if config.adaln == "pruned" and changed - full_width.keys():
        return (f"The AdaLN updates in {file.name} are right only on the pruned checkpoint they were made for.",)
    return ()
