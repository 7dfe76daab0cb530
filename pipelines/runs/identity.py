"""An identity says what makes two runs the same. A setting at its default is left out, so a new key changes none."""

import json
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any

import yaml

from components.request.resolve import Request
from components.system.errors import H3Error
from components.system.fields import Kind, kind_within
from components.system.files import user_path
from pipelines.config.composer import Composer
from pipelines.config.folders import CIRCUMSTANCE_GROUPS, SHIPPED_FOLDER
from pipelines.config.instantiation import SHIPPED_CODE, with_checkout_names
from pipelines.config.overrides import ROOT, Tree, flatten, to_override
from pipelines.config.settings import Origin, Settings
from pipelines.runs import migrations
from pipelines.runs.composing import with_replay
from pipelines.runs.folder import RunFolder

_NO_PART_OF_IT = Kind.RESOLVED | Kind.CIRCUMSTANCE | Kind.BOOKKEEPING


def identify(settings: Settings, request: Request) -> Tree:
    """Returns the settings that tell this run from any other, by their dotted keys."""
    geometry, quantization = request.geometry, settings.quantization
    identity: Tree = {"prompt": request.prompt, "seed": request.seed, "repeats": settings.run.repeats}
    identity |= {"width": geometry.width, "height": geometry.height, "frames": geometry.frames}
    identity |= request.film.identity()
    identity |= dict(_changed_fields(settings.request, "")) | dict(_changed_fields(settings.run, ""))

    identity["quantization"] = quantization.name
    identity |= {f"quantization.{key}": value for key, value in quantization.options.items()}
    if quantization.text_encoder:
        identity["quantization.text_encoder"] = quantization.text_encoder
    options = {"model": settings.model, "scheduler": settings.scheduler, "vsa": settings.attention}
    for group, option in settings.collaborators.items():
        if option is not None and group not in CIRCUMSTANCE_GROUPS:
            options[group] = option
    for index, layer in enumerate(settings.adapters):
        options[f"adapter.layers.{index}" if index else "adapter"] = layer
    for group, option in (options | {"hardware": settings.hardware}).items():
        identity |= _of_option(group, option)
    if settings.hardware.ranks > 1:  # which devices they are does not count
        identity["hardware.devices"] = settings.hardware.ranks

    identity |= _of_users_additions(settings)
    return dict(json.loads(json.dumps(identity, default=repr)))  # A user's field may hold a Path or an Enum.


def difference(folder: RunFolder, identity: Tree, origin: Origin) -> str | None:
    """Says in words how the run in `folder` differs. Returns None if it is the same run."""
    about = folder.about()
    if about is None:
        return "it has no readable .hydra/hydra.yaml"

    def by_replaying() -> Tree:
        composer = Composer(origin.config_dir, origin.search_path)
        earlier = composer.settings(with_replay([to_override("replay", folder.path)], composer))
        return identify(earlier, earlier.resolve_request())

    try:
        saved = migrations.saved_identity(folder, about, identity, by_replaying)
    except H3Error as error:
        return str(error).rstrip(".")
    differing = [key for key in saved | identity if saved.get(key) != identity.get(key)]
    shown = [f"{key} was {_shown(saved, key)} and is now {_shown(identity, key)}" for key in differing[:3]]
    return "; ".join(shown) or None


def _of_option(group: str, option: Any) -> Tree:
    identity = dict(_changed_fields(option, f"{group}."))
    if not type(option).__module__.startswith(SHIPPED_CODE):
        return {group: getattr(option, "name", type(option).__qualname__)} | identity
    return {group: option.name} | identity if hasattr(option, "name") else identity


def _of_users_additions(settings: Settings) -> Tree:
    """Returns the part of an identity that comes from the user's own keys and stages.

    Any stage can read the user's own keys and groups, so they count, and so does each stage that is not standard.
    """
    added = {key: settings.resolved[key] for key in settings.users_keys}
    identity = dict(flatten(added | {"pipeline": settings.resolved["pipeline"]}))
    identity |= {key: settings.choices[key] for key in settings.users_keys if key in settings.choices}
    stages: list[list[object]] = []
    written_nodes = settings.written["pipeline"].get("stages", {})
    has_standard_rewrite = written_nodes.get("rewrite") in _shipped_nodes("rewrite")
    for name, node in settings.stage_nodes.items():
        written = written_nodes[name]
        if has_standard_rewrite:
            written, node = migrations.without_rewrite_wire(written), migrations.without_rewrite_wire(node)
        if written in _shipped_nodes(name):
            stages.append([name])
        else:
            node = with_checkout_names(node)
            arguments = {key: value for key, value in node.items() if key not in ("_target_", "reads", "after")}
            stages.append([name, node.get("_target_"), node.get("reads") or {}, arguments])
    # The standard stage `rewrite` is newer than many stored runs, and its group already says what it does.
    stages = [stage for stage in stages if stage != ["rewrite"]]
    if stages != [[name] for name in _shipped_pipelines()["generate"] if name != "rewrite"]:
        identity["pipeline.stages"] = stages
    return identity


def _changed_fields(settings: Any, prefix: str) -> Iterator[tuple[str, object]]:
    """Yields the fields that count and are not at their defaults."""
    for field in fields(settings):
        value, kind = getattr(settings, field.name), kind_within(type(settings), [field.name])
        if kind & _NO_PART_OF_IT:
            continue
        if is_dataclass(value):
            if not type(value).__module__.startswith(SHIPPED_CODE):  # Two of the user's classes may have equal fields.
                yield f"{prefix}{field.name}", type(value).__qualname__
            yield from _changed_fields(value, f"{prefix}{field.name}.")
        elif value != field.default:
            is_local_file = Kind.FILE in kind and isinstance(value, str) and user_path(value).exists()
            yield f"{prefix}{field.name}", str(user_path(value)).removeprefix(f"{ROOT}/") if is_local_file else value


def _shipped_nodes(name: str) -> list[Tree]:
    return [migrations.without_rewrite_wire(stages[name]) for stages in _shipped_pipelines().values() if name in stages]


@cache
def _shipped_pipelines() -> dict[str, Tree]:
    files = (SHIPPED_FOLDER / "pipeline").glob("*.yaml")
    return {file.stem: yaml.load(file.read_text(), yaml.CSafeLoader).get("stages", {}) for file in files}


def _shown(identity: Tree, key: str) -> str:
    return f"{identity[key]!r:.60}" if key in identity else "at its default"
