"""`pipeline=report` rebuilds the summary and the report from a folder of runs."""

from components.report.jobs import find_jobs
from components.report.sweep_summary import SweepSummary
from components.request.settings import RunSettings
from components.system.errors import RequestError
from components.system.files import user_path
from components.system.run_files import RESULT
from pipelines.runs.log import Log


def rebuild_report(run: RunSettings, log: Log) -> None:
    folder = user_path(run.output_dir or "")
    if not run.output_dir or not any((job / RESULT).exists() for job in find_jobs(folder)):
        raise RequestError("pipeline=report needs output_dir=<a sweep's folder, or any folder of runs>.")
    summary, report = SweepSummary(folder, baseline=run.baseline).finish(show=run.progress == "bar")
    log.add({"summary_path": str(summary), "report_path": str(report)})
