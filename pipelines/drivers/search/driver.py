"""Runs a search from its settings, and writes its winner as an experiment with the evidence."""

import json
import shlex
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from components.report.labels import configures
from components.system.errors import RequestError
from components.system.files import write_json, write_text
from components.tracking.progress import Progress
from components.weights.sources.recipes import TABLE_NAME, rows_in, save_rows
from pipelines.config.folders import CIRCUMSTANCE_GROUPS, SHIPPED_GROUPS
from pipelines.config.hydra_keys import SweepPlace, way_to_resume
from pipelines.config.instantiation import typed
from pipelines.config.overrides import Tree, as_literals, flatten
from pipelines.config.settings import Settings
from pipelines.drivers.search.jobs import SearchJobs, label
from pipelines.drivers.search.strategy import BASELINE, Budget, Candidate, Search, Trial
from pipelines.drivers.sweep.driver import kept_current, sweep_folder
from pipelines.runs.composing import recipe_rows
from pipelines.runs.record import SCHEMA, Record
from pipelines.session import Session

EXPERIMENT = Path("conf/experiment/best.yaml")
RECIPES = Path("conf", TABLE_NAME)
EVIDENCE = "search.json"
_SIGNATURE = "# Written by pipeline=search.\n"
_HEADING = f"# @package _global_\n{_SIGNATURE}"


@dataclass(frozen=True)
class Ladder:
    rungs: tuple[str, ...]
    devices: tuple[str, ...] | None = None
    min_steps: int = 0


@dataclass(frozen=True)
class SearchSettings:
    max_distance: float | None
    max_seconds: float | None
    held_out: float
    min_gain: float
    max_combinations: int
    ladders: dict[str, Ladder | None]

    @staticmethod
    def of(settings: Settings) -> "SearchSettings":
        node = settings.resolved["pipeline"]
        return typed(SearchSettings, {key: node[key] for key in node.keys() - {"driver", "takes_requests"}}, "pipeline")


def search(
    session: Session, settings: Settings, folder: Path, progress: Progress, cancel: threading.Event | None = None
) -> Record:
    options = SearchSettings.of(settings)
    budget = Budget(options.max_distance, options.max_seconds, options.min_gain)
    if not settings.run.requests:
        raise RequestError("pipeline=search needs requests=<a list of requests like those that you will render>.")
    # The winner is used with the search's folder as --config-dir, so that folder needs the user's recipes too.
    rows = recipe_rows(settings)
    copies_rows = rows != rows_in(folder / RECIPES.parent)
    for file in (folder / EXPERIMENT, folder / RECIPES) if copies_rows else (folder / EXPERIMENT,):
        if file.exists() and _SIGNATURE not in file.read_text(errors="replace").splitlines(keepends=True)[:2]:
            raise RequestError(f"{file} was not written by a search. Move it, or choose another output_dir.")
    progress.stage("check")
    run_folder, jobs = sweep_folder(settings), SearchJobs(session, settings, progress, cancel)
    jobs.summary.check(planned={})
    tuning, held_out = _split(len(jobs.requests), options.held_out)
    strategy = Search(jobs, usable_ladders(options, jobs), budget, tuning, held_out, options.max_combinations)
    for name, rungs in strategy.ladders.items():
        progress.note(f"The ladder {name}: {'; '.join(rungs)}")
    record: Record = {"schema": SCHEMA, "status": "ok", "error": None, "output_dir": str(folder)}
    if settings.run.dry_run:
        return record | {"status": "planned"}

    progress.note(f"To resume this search, {way_to_resume(settings.origin.overrides, folder)}")
    kept_models, session.keeps_models = session.keeps_models, True
    with run_folder.claim():
        try:
            with kept_current(jobs.summary):
                winner = strategy.run()
                evidence = _evidence(strategy, jobs, winner)
        finally:
            session.keeps_models = kept_models
            session.unload()
        write_json(folder / EVIDENCE, evidence)
        if winner is None:
            (folder / EXPERIMENT).unlink(missing_ok=True)  # one from another budget would pass for this one's answer
        else:
            write_text(folder / EXPERIMENT, _experiment(jobs, winner, evidence))
            if copies_rows:
                save_rows(folder / RECIPES.parent, rows, _SIGNATURE)
        summary_path, report_path = jobs.summary.finish(show=settings.run.progress == "bar")
    record |= {"summary_path": str(summary_path), "report_path": str(report_path), "search": evidence}
    if any(candidate == BASELINE and job["error"] for (candidate, _), job in jobs.records.items()):
        message = "The baseline failed on a request. Mend that, and repeat the command to resume the search."
        record |= {"status": "failed", "error": {"kind": "sweep", "message": message}}
    return record


def _split(count: int, held_out_share: float) -> tuple[range, range]:
    """Returns the numbers of the requests that choose the winner, and of the last ones, which confirm it."""
    if count < 2 or not 0 < held_out_share < 1:
        raise RequestError(
            "A search confirms its winner on requests that it held out. Give at least two requests, and a "
            "pipeline.held_out between 0 and 1."
        )
    first_held_out = count - min(max(1, round(count * held_out_share)), count - 1)
    return range(first_held_out), range(first_held_out, count)


def usable_ladders(options: SearchSettings, jobs: SearchJobs) -> dict[str, list[str]]:
    plans = [jobs.plan(job) for job in jobs.baselines]  # so that a wrong request is refused before any render
    steps, device = plans[0].transformer.schedule.steps, jobs.baselines[0].settings.hardware.device
    ladders: dict[str, list[str]] = {}
    for name, ladder in options.ladders.items():
        if ladder is None or steps < ladder.min_steps or device not in (ladder.devices or [device]):
            continue
        for rung in ladder.rungs:
            if obstacle := jobs.obstacle(rung):
                jobs.progress.note(f"The search leaves out {rung}. {obstacle}")
            else:
                ladders.setdefault(name, []).append(rung)
    return ladders


def _evidence(strategy: Search, jobs: SearchJobs, winner: Candidate | None) -> dict[str, Any]:
    def facts(trial: Trial | None) -> dict[str, float] | None:
        if trial is None:
            return None
        return {"seconds": trial.worst.seconds, "distance": trial.worst.distance, "time_share": trial.time_share}

    verdict = jobs.verdict(winner)[0] if winner else None
    device = jobs.records[BASELINE, "0"].get("device")
    trials = [
        {
            "settings": " ".join(candidate),
            "tuning": facts(strategy.trials.get(candidate)),
            "held_out": facts(strategy.confirmations.get(candidate)),
            "rejected": strategy.rejections.get(candidate),
        }
        for candidate in dict.fromkeys([*strategy.trials, *strategy.rejections])
    ]
    return {
        "conclusion": _conclusion(strategy, winner, verdict, device, jobs),
        "winner": None if winner is None else " ".join(winner).split(),
        "verdict": verdict,
        "device": device,
        "max_distance": strategy.budget.max_distance,
        "max_seconds": strategy.budget.max_seconds,
        "tuning_requests": len(strategy.tuning),
        "held_out_requests": len(strategy.held_out),
        "renders": len(jobs.records),
        "trials": trials,
    }


def _conclusion(
    strategy: Search, winner: Candidate | None, verdict: str | None, device: str | None, jobs: SearchJobs
) -> str:
    budget = strategy.budget
    limit = f"{budget.max_seconds:g} s" if budget.max_distance is None else f"a distance of {budget.max_distance:g}"
    if BASELINE not in strategy.trials:
        return "Nothing was compared, because the baseline could not be measured."
    if winner is None:
        baseline = [
            trials[BASELINE].worst for trials in (strategy.trials, strategy.confirmations) if BASELINE in trials
        ]
        seconds, distance = max(one.seconds for one in baseline), max(one.distance for one in baseline)
        return (
            f"Nothing was confirmed within {limit} on {device}. The baseline takes up to {seconds:.3g} s, "
            f"at a distance of up to {distance:.3g}. Raise the budget, or start from other settings."
        )
    if winner == BASELINE:
        return f"Nothing beat the baseline within {limit} on {device}."
    confirmed = strategy.confirmations[winner]
    scores = "Its scores are no worse." if verdict == "no worse" else "The scores cannot yet say that it is no worse."
    return (
        f"The best settings within {limit} on {device} are {label(winner)}.\n"
        f"On the held-out requests they took {confirmed.time_share:.0%} of the baseline's time and at most "
        f"{confirmed.worst.seconds:.3g} s, at a distance of at most {confirmed.worst.distance:.3g}. {scores}\n"
        f"{_way_to_use(jobs)}"
    )


def _way_to_use(jobs: SearchJobs) -> str:
    """Says how to use the winner. A command takes one config folder, and the winner may need the user's options."""
    folders = jobs.composer.folders
    words = ["--config-dir", folders.config_dir or str(jobs.folder / "conf"), "experiment=best", *folders.search_path]
    if folders.config_dir is None:
        return f"To use them: {shlex.join(words)}"
    target = Path(folders.config_dir, "experiment")
    return f"To use them, copy {jobs.folder / EXPERIMENT} into {target}/, and give: {shlex.join(words)}"


def _experiment(jobs: SearchJobs, winner: Candidate, evidence: dict[str, Any]) -> str:
    """Returns a config with the winner's options, and with each value that differs from those options' own."""
    settings = jobs.settings(winner, jobs.shared, SweepPlace(jobs.folder))
    choices = {group: name for group, name in settings.choices.items() if name and group not in CIRCUMSTANCE_GROUPS}
    # The options are only composed, since one such as adapter=lora makes no valid settings without the user's keys.
    options = jobs.composer.composed(tuple(f"{group}={name}" for group, name in choices.items())).tree
    usual, written = dict(flatten(options)), dict(flatten(settings.written))
    # A file may not hold a key of the user's that nothing refers to.
    unused = [key for key in settings.users_keys if key not in choices and f"${{{key}" not in json.dumps(options)]
    # Hydra wants the new groups before the overridden ones.
    defaults = [{f"/{group}": name} for group, name in choices.items() if group not in SHIPPED_GROUPS]
    defaults += [{f"override /{group}": name} for group, name in choices.items() if group in SHIPPED_GROUPS]
    config: Tree = {"defaults": defaults}
    for key, value in settings.values.items():
        *parents, name = key.split(".")
        is_for_the_search = parents[:1] == ["pipeline"] or key.partition(".")[0] in ("repeats", *unused)
        if configures(key) and not is_for_the_search and (key not in usual or written.get(key) != usual[key]):
            node = config
            for parent in parents:
                node = node.setdefault(parent, {})
            node[name] = as_literals(value)
    lines = [*evidence["conclusion"].splitlines(), f"Every trial is in {EVIDENCE}, beside the folder conf."]
    comments = "".join(f"# {line}\n" for line in lines)
    return _HEADING + comments + yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
