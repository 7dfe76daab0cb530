"""The pipelines that render nothing: looking after the cache, and rebuilding a sweep's report."""

from pathlib import Path

from components.errors import RequestError
from components.files import format_bytes, user_path
from components.weights.cache.store import Entry
from pipelines.configuration.settings import RunSettings
from pipelines.log import Log
from pipelines.record import Record, Reported

MIN_KEY_CHARACTERS = 4


def manage_cache(run: RunSettings, log: Log, remove: str | None) -> Reported[None]:
    cache = run.cache
    if remove is not None:
        chosen = [entry for entry in cache.entries() if _matches(entry, str(remove))]
        if not chosen and remove not in ("all", "outdated"):
            raise RequestError(
                f"No cache entry matches {remove!r}. Give a key, weights, adaln, prompts, outdated or all."
            )
        freed = sum(entry.size() for entry in chosen)
        for entry in () if run.dry_run else chosen:
            entry.delete()
        if remove == "all" and not run.dry_run:
            cache.forget_notes()
        log.note(f"{'Would remove' if run.dry_run else 'Removed'} {len(chosen)} entries ({format_bytes(freed)}).")

    listing = [(e.folder.parent.name, e.folder.name, e.size(), e.description()) for e in cache.entries()]
    if run.progress == "bar":
        for kind, key, size, description in listing:
            print(f"{kind:<8}{key}{format_bytes(size):>12}  {description}")
        print(f"{len(listing)} entries, {format_bytes(sum(row[2] for row in listing))} in {cache.folder}")
    columns = ("kind", "key", "bytes", "description")
    return Reported(None, {"entries": [dict(zip(columns, row, strict=True)) for row in listing]})


def rebuild_report(run: RunSettings) -> Reported[None]:
    folder = user_path(run.output_dir or "")
    if not run.output_dir or not any(folder.glob("*/result.json")):
        raise RequestError("pipeline=report needs output_dir=<a sweep's folder, or any folder of runs>.")
    return Reported(None, summarize_sweep(folder, show=run.progress == "bar"))


def summarize_sweep(folder: Path, show: bool) -> Record:
    from components.tracking.report import write_report
    from components.tracking.summary import load_jobs, print_table, write_csv

    jobs = load_jobs(folder)
    paths: Record = {"summary_path": str(write_csv(folder, jobs)), "report_path": str(write_report(folder, jobs))}
    if show:
        print_table(jobs)
    return paths


def _matches(entry: Entry, wanted: str) -> bool:
    is_key = len(wanted) >= MIN_KEY_CHARACTERS and entry.folder.name.startswith(wanted)
    return is_key or wanted in ("all", entry.folder.parent.name) or (wanted == "outdated" and entry.is_outdated())
