from pathlib import Path
from typing import Any

from components.tracking.comparison import differing_keys, label_jobs, pareto_front
from components.tracking.jobs import JobRow, flatten


def rows(*records: dict[str, Any]) -> list[JobRow]:
    return [JobRow(Path(str(n)), record.get("status", "ok"), "", flatten(record)) for n, record in enumerate(records)]


def measured(seconds: float, distance: float, reference: str = "a", status: str = "ok") -> dict[str, Any]:
    distances = {"reference": reference, "video_latent": distance}
    return {"status": status, "seconds": {"request": seconds}, "distances": distances}


def test_an_experiment_stands_for_the_settings_that_follow_from_it() -> None:
    records = [
        {"choices": {"vsa": vsa, "experiment": name}, "settings": {"vsa.tau": tau, "seed": seed, "output_dir": name}}
        for name, vsa, tau in [("fast", "sol", 1.0), ("exact", "dense", None)]
        for seed in (1, 2)
    ]
    assert label_jobs(rows(*records)) == ["fast seed=1", "fast seed=2", "exact seed=1", "exact seed=2"]
    assert differing_keys(rows(*records)) == ["choices.vsa", "choices.experiment", "settings.vsa.tau", "settings.seed"]


def test_what_was_typed_comes_before_what_it_changed() -> None:
    records = [{"overrides": [f"hardware={h}"], "choices": {"model": m, "hardware": h}} for h, m in ("ab", "cd")]
    assert label_jobs(rows(*records)) == ["hardware=a", "hardware=c"]


def test_a_job_without_settings_is_labelled_by_its_overrides_and_changes_no_other_label() -> None:
    records = [{"overrides": ["fit=pad", f"seed={seed}"], "settings": {"fit": "pad", "seed": seed}} for seed in (1, 2)]
    jobs = rows(*records, {"overrides": ["fit=pad", "seed=x"]}, {})
    assert label_jobs(jobs) == ["seed=1", "seed=2", "seed=x", ""]
    assert differing_keys(jobs) == ["settings.seed"]


def test_long_values_keep_the_end_that_differs() -> None:
    paths = label_jobs(rows(*({"settings": {"path": f"/{'long/' * 20}{name}"}} for name in "ab")))
    prompts = label_jobs(rows(*({"settings": {"prompt": f"{name}\n{'word ' * 99}"}} for name in "ab")))
    assert [label[-2:] for label in paths] == ["/a", "/b"]
    assert [label[:13] for label in prompts] == ["prompt=a word", "prompt=b word"]
    assert max(map(len, paths + prompts)) < 50


def test_the_front_holds_the_unbeaten_and_their_ties() -> None:
    jobs = rows(measured(1, 0.5), measured(1, 0.5), measured(2, 0.5), measured(3, 0), measured(1, 0.6))
    assert pareto_front(jobs) == {"0", "1", "3"}


def test_jobs_compete_only_with_finished_jobs_of_the_same_reference() -> None:
    others = [measured(8, 0.8, "b"), measured(9, 0.9, "b"), measured(0.1, 0, "alone"), measured(0, 0, status="failed")]
    assert pareto_front(rows(measured(1, 0.1), measured(2, 0.2), *others)) == {"0", "2"}
