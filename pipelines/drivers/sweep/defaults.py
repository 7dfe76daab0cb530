"""Unless the user says otherwise, a sweep scores its clips, and gives each configuration the same work."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from hydra.types import RunMode

from components.report.labels import configures
from pipelines.config.composer import Composer
from pipelines.config.hydra_internals import CONFIG_NAME
from pipelines.config.job_list import ListedJob
from pipelines.config.overrides import key_of


def with_sweep_defaults(jobs: Sequence[ListedJob], composer: Composer, compares: bool = False) -> list[ListedJob]:
    """Adds the defaults to each job. `compares` says that jobs with other configurations will follow."""
    defaults = ["scores=basic"]
    configurations = {frozenset(word for word in job.overrides if configures(key_of(word))) for job in jobs}
    if compares or len(configurations) > 1:
        # Otherwise the first configuration would encode the prompts and render the windows for the others.
        defaults.append("prompt_cache=false")

    set_by_experiment = cache(partial(_keys_of_experiment, composer))
    completed = []
    for job in jobs:
        chosen = set(map(key_of, job.overrides))
        for word in job.overrides:
            if key_of(word) == "experiment":
                chosen |= set_by_experiment(word.partition("=")[2])
        added = [word for word in defaults if key_of(word) not in chosen]
        completed.append(replace(job, overrides=[*added, *job.overrides]))
    return completed


def _keys_of_experiment(composer: Composer, name: str) -> set[str]:
    """Returns the groups and the top-level keys that an experiment sets, even if to their usual values."""
    if name not in composer.folders.options("experiment"):
        return set()
    composer.composed((f"experiment={name}",))  # which explains a mistake in the file
    loader = composer.folders.loader
    listed = loader.compute_defaults_list(
        CONFIG_NAME, [*composer.folders.search_path, f"experiment={name}"], RunMode.RUN
    )
    keys = set(listed.overrides.override_choices)
    for default in listed.defaults:
        if default.config_path and default.config_path.startswith("experiment/"):
            source = next(source for source in loader.get_sources() if source.is_config(default.config_path))
            keys |= set(map(str, source.load_config(default.config_path).config))
    return keys
