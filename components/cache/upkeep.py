"""`pipeline=cache` lists, verifies and removes entries, and removes the downloads that they replace."""

from typing import TypedDict

from components.backends.protocol import Reporter
from components.cache import migrations
from components.cache.entry import Entry, load_verified
from components.cache.store import Cache
from components.system.errors import RequestError
from components.system.files import format_bytes
from components.weights.formats.parsing import read_header
from components.weights.sources.address import locate
from components.weights.sources.hub import HubPath

_MIN_KEY_CHARACTERS = 4


class Listed(TypedDict):
    """This is one row of the cache's listing."""

    kind: str
    key: str
    bytes: int
    description: str


def listing(cache: Cache, verify: bool, log: Reporter) -> list[Listed]:
    """Returns a row for each entry. Headers are always checked, and with `verify` every byte is."""
    rows: list[Listed] = []
    entries = cache.entries()
    check = load_verified if verify else read_header
    for done, entry in enumerate(entries, 1):
        description, manifest = entry.description(), entry.manifest()
        if manifest and not entry.is_whole(check):
            description = f"damaged: {description}"
            log.warn(f"The entry {entry.folder} is damaged. The next run that needs it makes it again.")
        elif manifest and verify and migrations.note_predates_checksums(manifest):
            description += " (from release 0.1, with no checksums to verify)"
        kind, key = entry.folder.parent.name, entry.folder.name
        rows.append({"kind": kind, "key": key, "bytes": entry.size(), "description": description})
        if verify:
            log.tick(done, len(entries))
    return rows


def remove_entries(cache: Cache, selector: str, dry_run: bool, log: Reporter) -> None:
    """Removes the entries that `selector` names. It is the start of a key, a kind, `outdated` or `all`."""
    sizes = {entry: entry.size() for entry in cache.entries() if _matches(entry, selector)}
    if not sizes and selector not in ("all", "outdated"):
        raise RequestError(
            f"No cache entry matches {selector!r}. Give a key, a kind of entry, outdated, sources or all."
        )
    removed = [entry for entry in sizes if dry_run or entry.delete()]
    if selector == "all" and not dry_run and len(removed) == len(sizes):
        cache.forget_notes()
    freed = format_bytes(sum(sizes[entry] for entry in removed))
    log.note(f"{'Would remove' if dry_run else 'Removed'} {len(removed)} entries ({freed}).")
    if left := len(sizes) - len(removed):
        log.warn(f"{left} entries are in use by a run, and were left.")


def remove_sources(cache: Cache, dry_run: bool, log: Reporter) -> None:
    """Removes the downloads that have a verified, converted copy. A user's local files are never removed."""
    from components.weights.sources.download import remove_download

    files: dict[str, HubPath] = {}
    for entry in cache.entries():
        downloads = {}
        for address in (entry.manifest() or {}).get("replaces", ()):
            file = locate(address, "A cache entry")
            if isinstance(file, HubPath) and file.is_downloaded():
                downloads[address] = file
        if downloads and not entry.is_outdated() and entry.is_whole(load_verified):
            files |= downloads
    for file in files.values():
        log.note(f"{'Would remove' if dry_run else 'Removing'} {file} ({format_bytes(file.size())}).")
    if not files:
        log.note("No download has a converted copy in the cache, so none was removed.")
    elif not dry_run:
        log.note(f"Freed {format_bytes(remove_download(list(files.values())))}.")


def _matches(entry: Entry, selector: str) -> bool:
    is_key = len(selector) >= _MIN_KEY_CHARACTERS and entry.folder.name.startswith(selector)
    return is_key or selector in ("all", entry.folder.parent.name) or (selector == "outdated" and entry.is_outdated())
