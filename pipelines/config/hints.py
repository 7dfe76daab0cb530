"""This module explains why a config cannot be composed, and suggests what was meant."""

import difflib
import re
from collections.abc import Iterable

import yaml
from hydra.errors import OverrideParseException

from components.system.errors import RequestError, ResourceError
from pipelines.config.overrides import readable

SIZE_WORDS = ("resolution", "size", "video_size", "image_size", "ratio", "aspect")  # other runners' keys


def nearest(word: str, known: Iterable[str]) -> str:
    matches = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean {matches[0]}?" if matches else ""


def require_option(group: str, option: str, options: list[str]) -> None:
    if group == "hydra/launcher" and re.search("slurm|submitit", option) and "submitit_slurm" not in options:
        raise ResourceError(f"{group}={option} needs Submitit. Install it with: pip install 'h3run[slurm]'")
    if group == "hydra/sweeper" and option == "optuna" and option not in options:
        raise ResourceError(f"{group}={option} needs its plugin. Install it with: pip install hydra-optuna-sweeper")
    if option not in options:
        option = readable(option)
        raise RequestError(
            f"{group}={option} is not an option.{nearest(option, options)} Choose from: {', '.join(options)}. "
            "An option of your own needs its folder as --config-dir."
        )


def unknown_key(key: str, known: list[str]) -> RequestError:
    if key in SIZE_WORDS:
        return RequestError(
            f"There is no setting {key!r}. Give width and height, such as width=1280 height=704 (multiples of "
            "32), or one of them with aspect_ratio."
        )
    endings = [name for name in known if name.endswith(f".{key}") and not name.startswith("model.")]
    return RequestError(f"There is no setting {key!r}.{nearest(endings[0] if endings else key, known)} See --help.")


def is_near_miss(key: str, known: list[str]) -> bool:
    """Says whether a new key looks like an attempt at a real one."""
    is_misspelt = bool(difflib.get_close_matches(key, known, cutoff=0.75))
    return is_misspelt or key in SIZE_WORDS or any(name.endswith(f".{key}") for name in known)


def key_that_hydra_missed(error: Exception) -> str | None:
    found = re.match(r"Could not override '([^']+)'", str(error))
    return found[1] if found else None


def in_plain_words(error: Exception) -> RequestError:
    """Returns one of Hydra's, OmegaConf's or PyYAML's errors as a single line."""
    message = " ".join(str(error).split())
    if isinstance(error, RecursionError):
        return RequestError("A setting is nested too deeply, or refers to itself. Check its brackets.")
    if isinstance(error, OverrideParseException):
        return RequestError(
            f"Cannot read {readable(error.override)!r}. Lists are written [1,2]; put other text in single quotes."
        )
    if found := re.match(r"Ambiguous value for argument '(.*?)' ", message):
        return RequestError(
            f"{readable(found[1])} has several values. Add -m to sweep over them, or write a list as [1,2]."
        )
    if isinstance(error, yaml.YAMLError):
        return RequestError(f"A config file is not valid YAML: {message}.")
    return RequestError(f"The config cannot be composed: {readable(message)}")
