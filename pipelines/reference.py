"""`reference=true`: a job's distance from the exact run of the same model, adapter, request and seed."""

from typing import TYPE_CHECKING

from components.errors import H3Error, RequestError
from components.tracking.distances import compare_runs
from pipelines import run_folder
from pipelines.configuration.composer import Composer
from pipelines.configuration.overrides import to_override
from pipelines.configuration.saved import fingerprint, with_replay
from pipelines.request import resolve_request

if TYPE_CHECKING:
    from pipelines.job import Job


def measure_distances(job: "Job") -> None:
    """The exact run is made once, and shared by a sweep's jobs. If it fails, the job's own clip still stands."""
    try:
        settings = Composer(job.settings.config_dir).settings(with_replay(_exact_overrides(job)))
        key = fingerprint(settings, resolve_request(settings.request, settings.model, None))
        references = (job.sweep or job.folder) / "references"
        with run_folder.claim(references, wait=True):
            if not run_folder.is_finished(references / key):
                job.log.note("Rendering the exact run to measure against.")
                if error := type(job)(settings, references / key, job.progress).run()["error"]:
                    raise RequestError(error["message"])
        job.log.fields["distances"] = {"reference": key, **compare_runs(job.folder, references / key)}
    except H3Error as error:
        job.log.warn(f"No distances were measured, because the exact run failed: {error}")


def _exact_overrides(job: "Job") -> list[str]:
    values = job.settings.values
    exact = {
        "replay": job.folder,
        "cache_dir": job.settings.run.cache.folder,
        "quantization": "none",
        "vsa": "auto",
        "hardware.placement": "auto",
        "hardware.fuse_passes": True,
        "repeats": 1,
        "reference": False,
    }
    exact |= {"adapter.mode": "auto"} if "adapter.mode" in values else {}
    return [to_override(key, value) for key, value in exact.items()]
