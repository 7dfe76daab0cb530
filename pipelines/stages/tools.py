"""The pipelines that render nothing: looking after the cache, and rebuilding a sweep's report."""

from pathlib import Path

from components.errors import RequestError
from components.files import format_bytes, user_path
from components.weights.cache.store import Entry
from pipelines.configuration.settings import Settings
from pipelines.log import Log

MIN_KEY_CHARACTERS = 4


def manage_cache(settings: Settings, log: Log, remove: str | None) -> None:
    cache = settings.run.cache
    if remove is not None:
        chosen = [entry for entry in cache.entries() if _matches(entry, str(remove))]
        if not chosen and remove != "all":
            raise RequestError(f"No cache entry matches {remove!r}. Give a key, weights, adaln, prompts or all.")
        freed = sum(entry.size() for entry in chosen)
        if not settings.run.dry_run:
            for entry in chosen:
                entry.delete()
            if remove == "all":
                cache.forget_notes()
        log.note(
            f"{'Would remove' if settings.run.dry_run else 'Removed'} {len(chosen)} entries ({format_bytes(freed)})."
        )

    listing = log.fields["entries"] = [
        {
            "kind": entry.folder.parent.name,
            "key": entry.folder.name,
            "bytes": entry.size(),
            "description": (entry.manifest() or {}).get("description", "unfinished or damaged"),
        }
        for entry in cache.entries()
    ]
    if settings.run.progress == "bar":
        for row in listing:
            print(f"{row['kind']:<8}{row['key']}{format_bytes(row['bytes']):>12}  {row['description']}")
        print(f"{len(listing)} entries, {format_bytes(sum(row['bytes'] for row in listing))} in {cache.folder}")


def rebuild_report(settings: Settings, log: Log) -> None:
    folder = user_path(settings.run.output_dir or "")
    if not settings.run.output_dir or not any(folder.glob("*/result.json")):
        raise RequestError("pipeline=report needs output_dir=<a sweep's folder, or any folder of runs>.")
    log.fields |= summarize_sweep(folder, show=settings.run.progress == "bar")


def summarize_sweep(folder: Path, show: bool) -> dict[str, str]:
    from components.tracking.report import write_report
    from components.tracking.summary import load_jobs, print_table, write_csv

    jobs = load_jobs(folder)
    write_csv(folder, jobs)
    report = write_report(folder, jobs)
    if show:
        print_table(jobs)
    return {"summary_path": str(folder / "summary.csv"), "report_path": str(report)}


def _matches(entry: Entry, wanted: str) -> bool:
    is_key = len(wanted) >= MIN_KEY_CHARACTERS and entry.folder.name.startswith(wanted)
    return is_key or wanted in ("all", entry.folder.parent.name)
