"""This module adds to a job's settings what its files say: a run that it replays or continues, shots and recipes."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path

from components.request.prompt import count_parts
from components.request.settings import AT_THE_START, RequestSettings
from components.system.errors import RequestError
from components.system.files import exists, read_yaml, user_path
from components.system.run_files import LATENTS
from components.weights.sources.recipes import Rows, join_rows, rows_in
from pipelines.config.composer import Composer
from pipelines.config.hydra_keys import SweepPlace
from pipelines.config.overrides import (
    Tree,
    as_literals,
    flatten,
    key_of,
    literal,
    readable,
    to_override,
)
from pipelines.config.settings import Settings
from pipelines.config.shot_list import read_shots
from pipelines.runs import migrations
from pipelines.runs.folder import RunFolder
from pipelines.runs.replay import RecordedRun, read_run

# These say where things lay in the earlier film, or how it was measured. All else goes on into the new part.
_LEFT_BEHIND: Tree = {
    **dict.fromkeys(("first_frame", "last_frame", "keyframes", "continue_from", "width", "height", "windows")),
    **{"duration": None, "shot_list": [], "remake_earlier": False, "keyframe_opening": False},
    **{"repeats": 1, "reference": False},
}
# A replay that changes any of these may need more of a file than the run kept.
_RESHAPING_KEYS = {field.name for field in fields(RequestSettings)} - {"prompt", "prompt_file", "seed"}

WEIGHT_KEYS = ("model.path", "model.transformer", "adapter.path", "adapter.layers", "extra_adapters")


def job_settings(composer: Composer, overrides: Sequence[str], place: SweepPlace | None = None) -> Settings:
    """Returns the settings of a single run, or with `place` those of one job of a sweep."""
    settings = composer.settings([*_inherited(composer, overrides), *overrides], place)
    if settings.request.shots is None:
        return settings
    shots = read_shots(user_path(settings.request.shots))
    with_shots = settings.changed({"shot_list": as_literals(shots)}, {}, settings.origin.overrides)
    return replace(with_shots, drew_seed=settings.drew_seed)


def typed_values(overrides: Sequence[str]) -> dict[str, str]:
    """Returns each key that the overrides set, with its value as it was typed."""
    return {key_of(override): readable(override.partition("=")[2]) for override in overrides}


def run_folder_of(continue_from: str | None) -> Path | None:
    """Returns the folder of the run that a value of `continue_from` names, if it names one."""
    if continue_from in (None, "null"):
        return None
    path = user_path(str(continue_from))
    folder = path.parent if path.name == LATENTS else path
    return folder if exists(str(folder / LATENTS)) and RunFolder(folder).about() is not None else None


def with_replay(overrides: Sequence[str], composer: Composer) -> list[str]:
    """Puts a run's recorded choices and values before the overrides, if they replay or decode one."""
    typed = typed_values(overrides)
    is_decoding = typed.get("pipeline") == "decode"
    source = typed.get("replay", typed.get("output_dir", typed.get("hydra.run.dir")) if is_decoding else None)
    if source in (None, "null"):
        if is_decoding:
            raise RequestError("pipeline=decode needs the folder of the run to finish: give it as output_dir.")
        return list(overrides)
    folder, others = user_path(str(source)), [override for override in overrides if key_of(override) != "replay"]
    continued = run_folder_of(typed.get("continue_from"))
    if continued and continued.resolve() == folder.resolve():  # A continued run hands its settings on by itself.
        return others
    if typed.get("experiment", "null") != "null":
        raise RequestError(
            "A replay's recorded settings would override the experiment. Name the groups to change instead."
        )
    run = read_run(folder, composer)
    if is_decoding:
        run.use_default_decoder(composer)
    if typed.get("continue_from", "null") != "null":
        run.values |= dict.fromkeys(AT_THE_START)
    run.values |= _for_one_new_side(run.values, typed)
    recorded = run.overrides(composer, typed, prefers_originals=bool(typed.keys() & _RESHAPING_KEYS))
    return [*recorded, to_override("replay", folder), *others]


def _for_one_new_side(values: Tree, typed: Mapping[str, str]) -> Tree:
    """Returns the values that keep the run's aspect if only its width or only its height is changed."""
    if len(typed.keys() & {"width", "height"}) == 1 and "aspect_ratio" not in typed:
        return {"aspect_ratio": f"{values['width']}:{values['height']}", "width": None, "height": None}
    return {}


def _inherited(composer: Composer, overrides: Sequence[str]) -> list[str]:
    """Returns the settings of the run that a job continues, as overrides for all that the job does not name."""
    typed = typed_values(overrides)
    if typed.get("replay", "null") != "null":
        return []
    named = _set_by_experiment(composer, typed.get("experiment", "null")) | typed
    folder = run_folder_of(named.get("continue_from"))
    if folder is None:
        return []
    run = read_run(folder, composer)
    run.use_default_decoder(composer)
    shots = run.values.get("shot_list") or [{}]
    run.values |= _LEFT_BEHIND | _next_window(run, named.get("overlap"))
    keeps_prompt = not named.keys() & {"prompt", "prompt_file", "shots", "shot_list"}
    if keeps_prompt and count_parts(readable(run.values["prompt"] or "")):
        run.values["windows"] = 1  # This is one window's prompt, so its lines of --- belong to the text.
    if shots[-1].get("references") and "references" not in named:
        only_those = [*[{}] * (len(shots) - 1), {"references": shots[-1]["references"]}]
        found = run.given_files(prefers_originals=True).found({"shot_list": only_those})
        others = run.overrides(composer, [*named, "references"], prefers_originals=True)
        return [*others, to_override("references", found["shot_list"][-1]["references"], interpolations=True)]
    return run.overrides(composer, named, prefers_originals=True)


def _next_window(run: RecordedRun, typed_overlap: str | None) -> Tree:
    last = migrations.last_window(run.about, run.values)
    overlap = run.values.get("overlap", RequestSettings.overlap)
    if typed_overlap and typed_overlap.isdecimal():
        overlap = int(typed_overlap)
    frames = last["frames"] if last["frames"] > overlap else None  # The model's own length leaves something new.
    prompt = literal(last["prompt"]) if last["prompt"] else None
    return {"prompt": prompt, "seed": (last["seed"] + 1) % 2**64, "frames": frames}


def _set_by_experiment(composer: Composer, experiment: str) -> dict[str, str]:
    """Returns the groups and keys that an experiment changes, which count as named by the user."""
    if experiment == "null":
        return {}
    plain, changed = composer.composed(()), composer.composed((f"experiment={experiment}",))
    before = dict(flatten(plain.tree)) | plain.choices
    after = dict(flatten(changed.tree)) | changed.choices
    return {key: str(value) for key, value in after.items() if value != before.get(key)}


def recipe_rows(settings: Settings) -> Rows:
    """Returns the rows that the job adds to the shipped recipes.

    A row can decide an alpha, a row order or a schedule. So a job that replays or continues a run needs that run's
    rows, whatever has become of the user's file.
    """
    earlier = settings.run.replay or run_folder_of(settings.request.continue_from)
    kept = RunFolder(Path(earlier)).recipe_rows() if earlier else {}
    if replays_unchanged(settings, (*WEIGHT_KEYS, "adapter.recipe")):
        return kept
    return join_rows(rows_in(settings.origin.config_dir), kept)


def replays_unchanged(settings: Settings, prefixes: tuple[str, ...]) -> bool:
    """Says whether the job replays a run with the same values for all the keys that start with these prefixes."""
    if not settings.run.replay:
        return False
    saved = dict(flatten(read_yaml(Path(settings.run.replay, ".hydra", "config.yaml"))))
    current = dict(flatten(settings.written))
    keys = [key for key in saved | current if key.startswith(prefixes)]
    return all((saved.get(key) or None) == (current.get(key) or None) for key in keys)
