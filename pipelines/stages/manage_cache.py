"""`pipeline=cache` lists the cache, and verifies or removes entries."""

from dataclasses import dataclass
from typing import Annotated

from components.cache import upkeep
from components.request.settings import RunSettings
from components.system.fields import Kind
from components.system.files import format_bytes
from pipelines.graph import Stage
from pipelines.runs.log import Log


@dataclass(frozen=True)
class ManageCache(Stage):
    remove: Annotated[str | None, Kind.TEXT] = None
    verify: bool = False

    def __call__(self, run: RunSettings, log: Log) -> None:
        cache = run.cache
        if not run.dry_run:
            cache.clear_leftovers()
        if self.remove == "sources":
            upkeep.remove_sources(cache, run.dry_run, log)
        elif self.remove is not None:
            upkeep.remove_entries(cache, self.remove, run.dry_run, log)
        listing = upkeep.listing(cache, self.verify, log)
        if run.progress == "bar":
            width = max((len(row["kind"]) for row in listing), default=0)
            for row in listing:
                print(f"{row['kind']:<{width}} {row['key']}{format_bytes(row['bytes']):>12}  {row['description']}")
            print(f"{len(listing)} entries, {format_bytes(sum(row['bytes'] for row in listing))} in {cache.folder}")
        log.add({"entries": listing})
