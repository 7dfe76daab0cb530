"""This module finds the clips and the axes along which they were swept. The report's script lays them out."""

import json
import math
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from urllib.parse import quote

from components.report.comparison import Comparison
from components.report.configurations import REQUEST_PARTS, TIME, request_of, request_parts
from components.report.findings import format_seconds
from components.report.jobs import DISTANCE, SPEED, JobRow, without_home
from components.report.labels import label_part, short_name, shorten

_ENDS = ("First", "Last")
# These belong to the sweep or to its machine, and not to how one clip is made.
_NOT_IN_A_COMMAND = (
    *("output_dir", "requests", "baseline", "progress", "cache_dir"),
    *("logger", "reference", "repeats", "hydra"),
)


def clip_grid(comparison: Comparison) -> dict[str, object]:
    """Returns the axes, and the clips with their place on each in `at`. The first axis is the configuration."""
    placed = [(job, one.label) for one in comparison.configurations for job in one.jobs]
    jobs = [job for job, _ in placed]
    requests = [request_parts(job) for job in jobs]
    settings = _independent({key: [job.options.get(key, "") for job in jobs] for key in comparison.keys})
    parts = {part: [request[index] for request in requests] for index, part in enumerate(REQUEST_PARTS)}

    columns = [("configuration", "configuration", [label for _, label in placed])]
    columns += [(key, "setting", values) for key, values in settings.items()]
    columns += [(key, "request", values) for key, values in parts.items() if len(set(values)) > 1]
    axes, places = [], []
    for key, kind, values in columns:
        order = {value: index for index, value in enumerate(dict.fromkeys(values))}
        short = shorten(order)
        labels = [value if key in ("configuration", "prompt") else label_part(key, short[value]) for value in order]
        axes.append({"name": short_name(key), "kind": kind, "labels": labels, "short": list(short.values())})
        places.append([order[value] for value in values])
    numbers = {request: number for number, request in enumerate(dict.fromkeys(map(request_of, jobs)))}
    clips = [_clip(job, at, numbers[request_of(job)]) for job, *at in zip(jobs, *places, strict=True)]
    votes = [vars(vote) for vote in comparison.votes]
    return {"axes": axes, "clips": clips, "votes": votes, "contenders": _contenders(comparison)}


def _contenders(comparison: Comparison) -> list[int]:
    """Returns the numbers of the two configurations to vote on first: the baseline and its fastest equal."""
    others = [one for one in comparison.measured if one is not comparison.baseline]
    if not others or not comparison.baseline:
        return []
    times = comparison.against_baseline(TIME)
    challenger = min(comparison.with_outcome("no worse") or others, key=lambda one: times.get(one, (math.inf,))[0])
    return [comparison.configurations.index(one) for one in (comparison.baseline, challenger)]


def command_of(job: JobRow) -> str:
    """Returns the command that renders the job's clip alone, or nothing for a clip that was made elsewhere."""
    if job.text("choices.configuration") or not job.texts("overrides"):
        return ""
    words = ["--config-dir", job.text("config_dir")] if job.text("config_dir") else []
    words += [word for word in job.texts("overrides") if word.lstrip("+").startswith("hydra.searchpath=")]
    if job.text("choices.rewrite") not in ("", "none", "template"):
        # A chat model would write another prompt. A replay uses the one that the job got.
        replay = without_home({"override": f"replay={job.folder.resolve()}"})["override"]
        return shlex.join(["h3run", *words, replay])
    words += [_retyped(word, job) for word in job.texts("overrides") if _group_of(word) not in _NOT_IN_A_COMMAND]
    return shlex.join(["h3run", *words])


def _retyped(override: str, job: JobRow) -> str:
    """Returns the override with the quotes that Hydra's grammar needs, which the job's record leaves out."""
    key, _, text = override.partition("=")
    value = job.fields.get(f"settings.{key.lstrip('+')}")
    has_mappings = isinstance(value, list) and any(isinstance(item, dict) for item in value)
    is_in_quotes = key == "prompt" and text.startswith(("'", '"')) and text.endswith(("'", '"'))
    return f"{key}={_in_hydras_grammar(value)}" if has_mappings or is_in_quotes else override


def _in_hydras_grammar(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_in_hydras_grammar(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_in_hydras_grammar, value))}]"
    if not isinstance(value, str):
        return json.dumps(value)
    # A backslash is an escape only before a quote, which includes the closing one.
    doubled = re.sub(r'\\+(?="|\Z)', lambda backslashes: 2 * backslashes[0], value)
    return '"' + doubled.replace('"', '\\"') + '"'


def _group_of(override: str) -> str:
    return override.lstrip("+~").partition("=")[0].replace("/", ".").partition(".")[0]


def link(relative_path: str) -> str:
    """Quotes a path as a relative URL. A job's folder may hold `#`, `?`, `%` or `:`."""
    return quote(os.fsencode(relative_path))


def _independent(columns: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """Drops the keys that follow from earlier ones, as an experiment's settings do."""
    kept: dict[str, list[str]] = {}
    combinations = 1
    for key, values in columns.items():
        if (count := len(set(zip(*kept.values(), values, strict=True)))) > combinations:
            kept[key], combinations = values, count
    return kept


def _clip(job: JobRow, at: Sequence[int], request: int) -> dict[str, object]:
    facts = ["partly from the cache" if job.reused_denoising else format_seconds(job.number(SPEED))]
    patterns = {DISTANCE: "distance {:.3f}"}
    patterns |= {f"keyframe_psnr.{end.lower()}": f"{end} frame against its picture: {{:.1f}} dB" for end in _ENDS}
    facts += [pattern.format(value) for key, pattern in patterns.items() if (value := job.number(key)) is not None]
    facts += [
        f"{key.removeprefix('metrics.')} {value:.4g}"
        for key in job.keys_under("metrics")
        if (value := job.number(key)) is not None
    ]
    scores = {key.removeprefix("scores."): job.number(key) for key in job.keys_under("scores")}
    is_finished = job.status == "ok"
    return {
        "job": job.name,
        "name": job.text("name"),
        "label": job.label,
        "at": at,
        "request": request,
        "prompt": job.text("original_prompt") or job.text("prompt"),
        "command": command_of(job),
        "scores": " · ".join(f"{name} {value:.3g}" for name, value in scores.items() if value is not None),
        # This tells the clip from another that is later rendered in its place, which must not inherit its votes.
        "bytes": (job.folder / "video.mp4").stat().st_size if job.clip else 0,
        "source": link(job.clip) if is_finished and job.clip else None,
        "shape": f"{job.number('width') or 16} / {job.number('height') or 9}",
        "facts": " · ".join(filter(None, facts)) if is_finished else f"{job.status}: {job.reason}",
    }
