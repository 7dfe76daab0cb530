"""This stage gives the model its prompt: the user's own, or what the group `rewrite` makes of it."""

import hashlib
import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path
from typing import Any, ClassVar

from components.backends.protocol import Reporter
from components.cache.entry import CacheUnwritable, cache_key
from components.cache.store import Cache, list_entries
from components.h3.prompt import Shown
from components.prompts.check import check_prompt
from components.prompts.form import WindowPrompt, window_prompts
from components.prompts.rewriter import Rewriter
from components.request.copies import source_of
from components.request.resolve import Request
from components.system.fields import Kind, fields_of_kind
from components.system.files import read_json, user_path, write_json
from pipelines.graph import Stage
from pipelines.planning.plan import BYTES_PER_TOKEN, Plan
from pipelines.runs.folder import REWRITE, RunFolder
from pipelines.runs.log import Log

IN_A_SWEEP = "rewrites"


@dataclass(frozen=True)
class Rewrite(Stage):
    """A text is written once. A run keeps it for its replays, a sweep for its jobs, and the cache for later runs."""

    once: ClassVar[bool] = True
    writes: ClassVar[bool] = True
    shown: ClassVar[bool] = False
    rewriter: Rewriter | None = None
    use_cache: bool = True

    def check(self, plan: Plan) -> list[str]:
        settings, request = plan.settings, plan.request
        if self.rewriter is None:
            return check_prompt(request) if settings.model.wants_form else []
        files = _files_of_runs(settings.job_folder, settings.run.replay)
        if _saved_prompt(files, _keys(self.rewriter, request)) is None:
            self.rewriter.require_ready(request)
        return []

    def __call__(
        self, request: Request, replay: str | None, folder: Path, job_folder: Path, cache: Cache, log: Log
    ) -> str:
        """Returns the prompt, which is rewritten only if no run, sweep or cache has the text already.

        `folder` is the sweep's, if it is not `job_folder`. An exact run has the folders of the job it serves.
        """
        if self.rewriter is None:
            return request.prompt
        log.progress.stage("rewrite")
        keys = _keys(self.rewriter, request)
        shared = folder / IN_A_SWEEP / f"{keys[0]}.json" if folder != job_folder else None
        # Jobs on other devices wait here, so that they get the same text.
        lock: AbstractContextManager[None] = RunFolder(shared.parent).claim(wait=True) if shared else nullcontext()
        with lock:
            files = [log.folder / REWRITE, *_files_of_runs(job_folder, replay), *([shared] if shared else [])]
            prompt = _saved_prompt(files, keys)
            if prompt is None:
                rewriter = _Cached(self.rewriter, cache, log.folder) if self.use_cache else self.rewriter
                prompt = rewriter.rewrite(request, log)
                if shared:
                    write_json(shared, {"keys": keys, "prompt": prompt})
        write_json(log.folder / REWRITE, {"keys": keys, "prompt": prompt})
        log.add({"prompt": prompt, "original_prompt": request.prompt})
        for finding in check_prompt(replace(request, prompt=prompt)):
            log.warn(finding)
        return prompt


def rows_added_by_rewrite(plan: Plan) -> int:
    """Estimates the most rows that a window's prompt gains. The plan's own estimates count it as it was typed."""
    rewriter = plan.settings.collaborators["rewrite"]
    if not isinstance(rewriter, Rewriter):
        return 0
    added = max(rewriter.most_bytes(prompt) - len(prompt.text.encode()) for prompt in {*window_prompts(plan.request)})
    return max(0, math.ceil(added / BYTES_PER_TOKEN))


@dataclass(frozen=True)
class _Cached(Rewriter):
    """Caches each window's text, so that a change to one shot's prompt leaves the other shots as they are."""

    rewriter: Rewriter
    cache: Cache
    run_folder: Path

    def write(self, prompt: WindowPrompt, shown: list[Shown], log: Reporter) -> str:
        identity = self.rewriter.cache_identity()
        if identity is None:
            return self.rewriter.write(prompt, shown, log)
        pictures = [hashlib.sha256(frame.tobytes()).hexdigest() for item in shown for frame in item.frames]
        key = cache_key(rewriter=[_options(self.rewriter), identity], window=astuple(prompt), pictures=pictures)
        entry = self.cache.entry("prompts", key)
        list_entries(self.run_folder, entry)
        cached = (entry.manifest() or {}).get("rewritten")
        if isinstance(cached, str):
            entry.use()
            return cached
        text = self.rewriter.write(prompt, shown, log)
        try:
            self.cache.publish(entry, len(text), lambda _: {"description": "a rewritten prompt", "rewritten": text})
        except CacheUnwritable as error:
            log.warn(f"The rewritten prompt is not cached. {error}")
        return text


def _options(rewriter: Any) -> list[str]:
    """Returns the rewriter's class, and those of its settings that change what it writes."""
    left_out = fields_of_kind(type(rewriter), Kind.CIRCUMSTANCE) + fields_of_kind(type(rewriter), Kind.BOOKKEEPING)
    options = {field.name: getattr(rewriter, field.name) for field in fields(rewriter) if field.name not in left_out}
    return [type(rewriter).__qualname__, repr(options)]


def _keys(rewriter: Rewriter, request: Request) -> list[str]:
    """Returns two keys for a rewrite, of which either is enough to recognize it.

    The first knows a keyframe by its file, so it holds on any canvas. The second knows it by its pixels, so it holds
    for the copy that a replay reads.
    """
    common = {
        "rewriter": _options(rewriter),
        "windows": [astuple(prompt) for prompt in window_prompts(request)],
        "references": [[item.source.digest for item in some.items] for some in request.film.references],
    }
    files = [source_of(keyframe.file.path).digest for keyframe in request.keyframes]
    pixels = [keyframe.digest for keyframe in request.keyframes]
    return [cache_key(**common, keyframes=files), cache_key(**common, keyframes=pixels)]


def _files_of_runs(job_folder: Path, replay: str | None) -> list[Path]:
    return [job_folder / REWRITE, *([user_path(replay) / REWRITE] if replay else [])]


def _saved_prompt(files: list[Path], keys: list[str]) -> str | None:
    """Returns the prompt of the first of these files that was written for the same request."""
    for file in filter(Path.is_file, files):
        saved = read_json(file)
        if isinstance(saved.get("prompt"), str) and any(key in str(saved.get("keys")) for key in keys):
            return str(saved["prompt"])
    return None
