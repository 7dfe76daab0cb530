"""This module follows the keys under `hydra.` that name folders, and refuses those that h3run does not follow."""

import os
import re
import shlex
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from omegaconf import DictConfig, OmegaConf, open_dict

from components.system.errors import RequestError
from components.system.files import user_path
from pipelines.config.overrides import Tree, key_of, literal, readable

_FOLLOWED = re.compile(
    r"hydra/(sweeper|launcher).*|hydra\.(searchpath|mode|output_subdir|verbose|(run|sweep|sweeper|launcher)\..*"
    r"|job\.(name|chdir|config\.override_dirname\..*))"
)
_NO_LOGGING = {"version": 1, "root": None, "disable_existing_loggers": False}
_DEFAULT_FOLDER, _DEFAULT_SUBFOLDER = "${output_dir}", "${hydra.job.num}"


@dataclass(frozen=True)
class SweepPlace:
    """Says which job of a sweep is being composed. Without `folder`, the sweep's folder is yet to be chosen."""

    folder: Path | None = None
    number: int = 0


def refuse_unfollowed_keys(hydra: Tree) -> None:
    """Refuses each key of Hydra's that has been given a value which would have no effect.

    A run writes its own `.hydra/`, progress and logs, and never changes its process's folder or environment.
    """
    job = hydra["job"]
    is_set = {
        "job.chdir": job["chdir"],
        "job.env_set": job["env_set"],
        "job.env_copy": job["env_copy"],
        "job.id": job["id"] != "???",
        "job.num": job["num"] != "???",
        "output_subdir": hydra["output_subdir"],
        "verbose": hydra["verbose"],
        "callbacks": hydra["callbacks"],
        "job_logging": hydra["job_logging"] != _NO_LOGGING,
        "hydra_logging": hydra["hydra_logging"] != _NO_LOGGING,
        "help.app_name": hydra["help"]["app_name"] != "${hydra.job.name}",
        "sweeper.max_batch_size": hydra["sweeper"].get("max_batch_size"),
    }
    for key, value in is_set.items():
        if value:
            raise _not_followed(f"hydra.{key}")


def refuse_unfollowed_overrides(overrides: Sequence[str], is_sweep: bool) -> None:
    """Refuses a typed key that would have no effect. Those that may be set to their defaults are judged by value."""
    for key in map(key_of, overrides):
        if key.startswith(("hydra.", "hydra/")) and not _FOLLOWED.fullmatch(key):
            raise _not_followed(key)
        if not is_sweep and re.match(r"hydra[./](sweeper|launcher)", key):
            raise RequestError(f"{key} applies only to a sweep. Add -m, or leave it out.")


def _not_followed(key: str) -> RequestError:
    return RequestError(
        f"h3run does not follow {key}. Leave it out. It follows hydra.run, hydra.sweep, hydra.sweeper, hydra.launcher, "
        "hydra.mode, hydra.searchpath, hydra.job.name and hydra.job.config."
    )


def names_a_folder(hydra: Tree) -> bool:
    folders = hydra["run"]["dir"], hydra["sweep"]["dir"], hydra["sweep"]["subdir"]
    return folders != (_DEFAULT_FOLDER, _DEFAULT_FOLDER, _DEFAULT_SUBFOLDER)


def describe_job(config: DictConfig, overrides: Sequence[str], place: SweepPlace | None) -> None:
    """Fills in what Hydra's own launcher tells a job about itself."""
    hydra, spelling = config.hydra, config.hydra.job.config.override_dirname
    typed = [readable(override) for override in overrides if not key_of(override).startswith(("hydra.", "hydra/"))]
    named = sorted(word for word in typed if key_of(word) not in (*spelling.exclude_keys, "output_dir"))
    with open_dict(hydra):
        hydra.mode = "MULTIRUN" if place else "RUN"
        hydra.runtime.cwd = literal(str(Path.cwd()))
        hydra.overrides.task = [literal(word) for word in typed]
        hydra.job.override_dirname = literal(spelling.item_sep.join(named).replace("=", spelling.kv_sep))
        if place:
            hydra.job.num, hydra.job.id = place.number, str(place.number)


def choose_folders(config: DictConfig, overrides: Sequence[str], place: SweepPlace | None) -> tuple[Path, Path]:
    """Returns the command's folder and the job's, which differ only in a sweep.

    A folder that the user named becomes `output_dir`. The config has a `hydra` node only if something may read it.
    """
    named = _named_folder(config, overrides, "sweep" if place else "run")
    if place and place.folder:
        folder = place.folder
    else:
        if named is None:
            _refuse_other_kind_of_folder(overrides, is_sweep=place is not None)
        folder = user_path(named or f"outputs/{time.strftime('%Y-%m-%d_%H-%M-%S')}_{uuid.uuid4().hex[:4]}")
    if place or named != config.get("output_dir"):
        config.output_dir = literal(str(folder))
    if "hydra" not in config:
        return folder, folder / str(place.number) if place else folder

    config.hydra.run.dir = config.hydra.sweep.dir = literal(str(folder))
    job_folder = Path(os.path.normpath(folder / config.hydra.sweep.subdir)) if place else folder
    if place and Path(os.path.normpath(folder)) not in job_folder.parents:
        raise RequestError(f"hydra.sweep.subdir gives {job_folder}, which is not inside the sweep's folder {folder}.")
    config.hydra.runtime.output_dir = literal(str(job_folder))
    return folder, job_folder


def way_to_resume(overrides: Sequence[str], folder: Path) -> str:
    """Returns how to change a command so that it goes on in `folder`, which it may have named after the time."""
    typed = sorted({"hydra.run.dir", "hydra.sweep.dir"} & set(map(key_of, overrides)))
    in_place_of = f" in place of {' and '.join(typed)}" if typed else ""
    return f"repeat the command with {shlex.quote(f'output_dir={folder}')}{in_place_of}"


def _refuse_other_kind_of_folder(overrides: Sequence[str], is_sweep: bool) -> None:
    """Refuses a sweep's folder for a single run, and a single run's for a sweep.

    A request list is a sweep without `-m`, and a search is none, so the wrong key is easily typed.
    """
    key, kind = ("hydra.run.dir", "a sweep") if is_sweep else ("hydra.sweep.dir", "not a sweep")
    if key in map(key_of, overrides):
        raise RequestError(f"{key} would have no effect, because this command is {kind}. Give output_dir in its place.")


def _named_folder(config: DictConfig, overrides: Sequence[str], mode: str) -> str | None:
    """Returns the folder that the user named, if any.

    `output_dir` is the short form of Hydra's key. Of the two, one that is typed goes before one in a file.
    """
    short = config.get("output_dir")
    if not isinstance(short, str | None):
        raise RequestError(f"output_dir={short!r} is wrong: it must be a path.")
    if "hydra" not in config:
        return short
    key, written = f"hydra.{mode}.dir", OmegaConf.to_container(config.hydra[mode])["dir"]  # type: ignore[call-overload,index]
    if written == _DEFAULT_FOLDER:
        return short
    if short is not None and _DEFAULT_FOLDER not in written:
        typed = {key_of(override) for override in overrides}
        if (key in typed) == ("output_dir" in typed):
            raise RequestError(f"output_dir and {key} name the same folder. Give only one of them.")
        if "output_dir" in typed:
            return short
    return str(config.hydra[mode].dir)
