"""What Hydra's own machinery does for a user: nested targets, new groups, resolvers, folders and sweepers."""

import csv
import json
import os
import shutil
import sys
import time

import pytest
import yaml

import h3run
from components.system.errors import RequestError
from pipelines.cli.arguments import parse_arguments
from pipelines.config.hydra_keys import SweepPlace, way_to_resume
from pipelines.runs.identity import identify
from pipelines.session import build_graph
from tests.support.runs import ROOT, in_process, result_of

pytestmark = pytest.mark.usefixtures("known_prompts")

MODULE = """
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Guidance:
    scale: float
    note: str = ""


@dataclass(frozen=True)
class Steering(Guidance):
    pass


@dataclass(frozen=True)
class Skipper:
    name = "skipper"
    helper: object
    table: Path


class Scorer:
    def __init__(self, guidance, combine):
        self.guidance, self.combine = guidance, combine

    def __call__(self, log, seed):
        log.metric("score", self.combine(self.guidance.scale, seed))
        log.note(self.guidance.note)


def weighted(a, b, weight):
    return a + weight * b


def distance_from_three(log, settings):
    log.metric("miss", abs(settings.values["gamma"] - 3))


def mark(path):
    open(path, "w").close()
"""
SCORED = """
defaults: [generate, _self_]
stages:
  score:
    _target_: habits.Scorer
    guidance: ${guidance}
    combine: {_target_: habits.weighted, _partial_: true, weight: 10}
    reads: {log: log, seed: plan.request.seed}
"""
MISS = "+pipeline.stages.miss={_target_:habits.distance_from_three,reads:{log:log,settings:settings}}"


@pytest.fixture
def words(tmp_path, base_model, monkeypatch):
    """Writes a user's module and config folder, and returns the words of a small request that uses them."""
    files = {
        "habits.py": MODULE,
        "conf/pipeline/scored.yaml": SCORED,
        "conf/guidance/weak.yaml": "_target_: habits.Guidance\nscale: 1.5\nnote: ${prompt}\n",
        "conf/guidance/strong.yaml": "_target_: habits.Guidance\nscale: 7\n",
        "conf/step_cache/skipper.yaml": "_target_: habits.Skipper\ntable: a.csv\nhelper: ${guidance}\n",
        "conf/experiment/seeds.yaml": "hydra: {mode: MULTIRUN, sweeper: {params: {seed: '1,2'}}}\n",
        "conf/experiment/dated.yaml": "name: ${now:%Y}-${hydra:runtime.choices.adapter}-${hydra:job.name}\n",
        "conf/experiment/elsewhere.yaml": "hydra: {run: {dir: 'runs/${seed}'}}\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "habits", raising=False)
    monkeypatch.chdir(tmp_path)
    small = [f"model.path={base_model}", "model.steps=1", "width=32", "height=32", "frames=22", "progress=none"]
    return ["--config-dir", "conf", *small]


def settings(*words, place=None):
    arguments = parse_arguments(words)
    return arguments.composer.settings(arguments.overrides, place)


def summary(sweep):
    with (sweep / "summary.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_new_group_is_built_recorded_swept_reported_and_replayed(words, tmp_path):
    prompt = r"costs ${5} \${6} ???"
    swept = ["-m", "pipeline=scored", "+guidance=weak,strong", "seed=2", f"prompt={prompt}", "output_dir=sweep"]
    assert in_process(*words, *swept) == 0
    weak, strong = (result_of(tmp_path / "sweep" / job) for job in "01")
    assert (weak["metrics"], strong["metrics"]) == ({"score": 21.5}, {"score": 27})  # nested, and partial
    assert prompt in weak["notes"]
    assert (weak["choices"]["guidance"], weak["settings"]["guidance.scale"]) == ("weak", 1.5)
    assert "guidance=strong" in (tmp_path / "sweep/report.html").read_text()

    assert in_process("--config-dir", "conf", "replay=sweep/1", "pipeline=scored", "output_dir=again") == 0
    assert result_of(tmp_path / "again")["metrics"] == {"score": 27}
    assert in_process("replay=sweep/1", "dry_run=true", "progress=none") == 0  # without the user's folder too


def test_a_users_dataclass_has_its_types_checked(words):
    with pytest.raises(RequestError, match=r"guidance\.scale='high' is wrong"):
        build_graph(settings(*words, "pipeline=scored", "+guidance=weak", "guidance.scale=high"))


def test_a_collaborator_inside_an_option_tells_runs_apart_or_is_refused(words):
    def identity(*more):
        job = settings(*words, "step_cache=skipper", "+guidance=strong", *more)
        return identify(job, job.resolve_request())

    assert identity() == identity()
    assert identity() != identity("guidance._target_=habits.Steering")
    assert identity() != identity("step_cache.table=b.csv")
    with pytest.raises(RequestError, match="Make each _target_ inside it a dataclass"):
        identity("guidance._target_=habits.weighted", "+guidance._partial_=true")


def test_a_copy_of_a_shipped_file_whose_target_has_moved_is_told_the_way_out(words):
    with pytest.raises(RequestError, match=r"write `defaults: \[<the shipped option>"):
        settings(*words, "vsa._target_=components.attention.Auto")


def test_render_refuses_what_it_would_ignore_and_takes_a_folder_of_runs_to_score(words, run):
    with pytest.raises(h3run.RenderError, match="Give your folder as config_dir"):
        h3run.render(settings={"hydra.searchpath": ["file://conf"]})
    with pytest.raises(h3run.RenderError, match="these settings are a sweep"):
        h3run.render(settings={"experiment": "seeds"}, config_dir="conf")
    runs = run().output_dir.parent
    assert h3run.render(output_dir=runs, settings={"pipeline": "score", "dry_run": True}).video_path is None


def test_hydras_resolvers_are_resolved_once_and_saved_as_their_values(words, tmp_path):
    assert (
        settings(*words, "experiment=dated", "adapter=turbo_lora").run.name == f"{time.strftime('%Y')}-turbo_lora-h3run"
    )
    assert in_process(*words, "+stamp=${now:%f}", "output_dir=run") == 0
    assert in_process("replay=run", "output_dir=again", "dry_run=true") == 0
    first, again = (result_of(tmp_path / name)["settings"]["stamp"] for name in ("run", "again"))
    assert first == again and first.isdecimal()


def test_hydra_run_dir_names_the_runs_folder(words, tmp_path):
    assert in_process(*words, "hydra.run.dir=runs/${adapter.layers}_${seed}", "seed=4") == 0
    assert (tmp_path / "runs/[]_4/video.mp4").is_file()
    assert settings(*words, "experiment=elsewhere", "seed=5").folder == tmp_path / "runs/5"
    assert settings(*words, "experiment=elsewhere", "output_dir=typed").folder == tmp_path / "typed"
    assert settings("hydra.run.dir=${output_dir}/inner", "output_dir=outer").folder == tmp_path / "outer/inner"
    assert settings("+here=${hydra:runtime.output_dir}", "output_dir=a").values["here"] == str(tmp_path / "a")


def test_hydra_sweep_dir_and_subdir_name_the_jobs_folders(words, tmp_path):
    folders = ["hydra.sweep.dir=grid/${now:%Y}", "hydra.sweep.subdir=${fit}/seed_${seed}"]
    assert in_process(*words, "-m", "seed=1,2", *folders) == 0
    sweep = tmp_path / "grid" / time.strftime("%Y")
    assert [result_of(sweep / f"crop/seed_{seed}")["seed"] for seed in (1, 2)] == [1, 2]
    assert [row["status"] for row in summary(sweep)] == ["ok", "ok"]

    named = settings("prompt=a b", "seed=3", "hydra.sweep.subdir=${hydra.job.override_dirname}", place=SweepPlace())
    assert named.job_folder.name == "prompt=a b,seed=3"


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["-m", "seed=1,2", "hydra.sweep.subdir=same"], "a folder of its own"),
        (["-m", "seed=1,2", "prompt=../../x", "hydra.sweep.subdir=${prompt}/${seed}"], "not inside the sweep's"),
        (["output_dir=a", "hydra.run.dir=b"], "only one of them"),
        (["-m", "seed=1,2", "hydra.run.dir=b"], "hydra.run.dir would have no effect"),
        (["pipeline=search", "hydra.sweep.dir=b"], "hydra.sweep.dir would have no effect"),
        (["hydra.job.chdir=true"], "does not follow hydra.job.chdir"),
        (["hydra.verbose=true"], "does not follow hydra.verbose"),
        (["hydra.output_subdir=elsewhere"], "does not follow hydra.output_subdir"),
        (["+hydra.job.env_set.A=b"], "does not follow hydra.job.env_set"),
        (["hydra/job_logging=default"], "does not follow hydra/job_logging"),
        (["-m", "seed=1,2", "hydra.help.header=x"], "does not follow hydra.help.header"),
        (["hydra/launcher=submitit_local"], "only to a sweep"),
        (["-m", "seed=interval(1,5)"], "hydra/sweeper=optuna"),
        (["-m", "hydra/sweeper=optuna", "seed=1,2"], "optimized_metric"),
        (["~pipeline.stages.denoise.reads"], "denoise is wired wrongly: missing a required argument"),
        (["keep_loaded=true"], "no setting 'keep_loaded'"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_refusals(words, capfd, tmp_path, more, message):
    assert in_process(*words, *more) == 2
    assert message in capfd.readouterr().err
    assert not list(tmp_path.rglob("video.mp4"))


def test_optuna_drives_the_jobs_with_warm_weights_and_gets_a_report(words, tmp_path):
    search = ["-m", "hydra/sweeper=optuna", "hydra/sweeper/sampler=random", "hydra.sweeper.sampler.seed=1"]
    search += ["hydra.sweeper.n_trials=3", "hydra.sweeper.n_jobs=1", "+gamma=interval(0,10)", MISS]
    search += ["optimized_metric=metrics.miss", "prompt=a cat, ${running}", "output_dir=search"]
    assert in_process(*words, *search) == 0
    jobs = [result_of(tmp_path / "search" / number) for number in "012"]
    assert {job["prompt"] for job in jobs} == {"a cat, ${running}"}
    assert [job["weight_cache"]["in_memory"] for job in jobs] == [False, True, True]
    gammas = [job["settings"]["gamma"] for job in jobs]
    best = yaml.safe_load((tmp_path / "search/optimization_results.yaml").read_text())
    assert len(set(gammas)) == 3
    assert best["best_params"] == {"+gamma": min(gammas, key=lambda gamma: abs(gamma - 3))}
    assert len(summary(tmp_path / "search")) == 3


def test_optuna_sweeps_a_group_that_a_stage_needs_and_a_key_that_only_one_option_has(words, tmp_path, capfd):
    search = ["-m", "hydra/sweeper=optuna", "hydra/sweeper/sampler=random", "hydra.sweeper.n_trials=2"]
    search += ["hydra.sweeper.n_jobs=1", "pipeline=scored", "+guidance=weak,strong", "vsa=dense,sol"]
    search += ["vsa.tau=interval(1,2)", "optimized_metric=scores.jitter", "prompt=a cat", "output_dir=search"]
    assert in_process(*words, *search, "hydra.sweeper.sampler.seed=3") == 0
    jobs = [result_of(tmp_path / "search" / number) for number in "01"]
    assert {job["choices"]["vsa"]: "vsa.tau" in job["settings"] for job in jobs} == {"dense": False, "sol": True}
    assert all(job["metrics"]["score"] == job["settings"]["guidance.scale"] for job in jobs)

    assert in_process(*words, *search, "hydra.sweeper.sampler.seed=3") == 0
    assert in_process(*words, *search, "hydra.sweeper.sampler.seed=2") == 2
    assert "only if it had a seed" in capfd.readouterr().err


def test_optuna_shows_a_swept_prompt_as_it_was_typed_and_resumes_with_more_scorers(words, tmp_path, capfd):
    prompts = ["it's 100% ${red}", "un chat n°2, ${bleu}"]
    search = ["-m", "hydra/sweeper=optuna", "hydra/sweeper/sampler=random", "hydra.sweeper.sampler.seed=1"]
    search += ["hydra.sweeper.n_trials=1", "hydra.sweeper.n_jobs=1", f'prompt="{prompts[0]}","{prompts[1]}"']
    search += ["output_dir=search", "progress=bar"]
    results = tmp_path / "search/optimization_results.yaml"
    assert in_process(*words, *search, "scores=none", "optimized_metric=seconds.request") == 0
    prompt = result_of(tmp_path / "search/0")["prompt"]
    assert prompt in prompts
    assert yaml.safe_load(results.read_text())["best_params"] == {"prompt": prompt}
    assert f"Job 0: prompt={prompt}" in capfd.readouterr().err

    two_aims = ["optimized_metric=[seconds.request,scores.jitter]", "hydra.sweeper.direction=[minimize,minimize]"]
    assert in_process(*words, *search, *two_aims) == 0
    (solution,) = yaml.safe_load(results.read_text())["solutions"]
    assert solution["params"] == {"prompt": prompt}
    assert solution["values"][1] == result_of(tmp_path / "search/0")["scores"]["jitter"]


def test_optuna_runs_its_jobs_through_a_launcher(words, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    search = ["-m", "hydra/sweeper=optuna", "hydra/launcher=submitit_local", "hydra.sweeper.n_trials=1"]
    search += ["hydra.sweeper.n_jobs=1", 'prompt="a ${cat}","a ${dog}"', "optimized_metric=seconds.request"]
    assert in_process(*words, *search, "output_dir=search") == 0
    best = yaml.safe_load((tmp_path / "search/optimization_results.yaml").read_text())
    assert best["best_params"] == {"prompt": result_of(tmp_path / "search/0")["prompt"]}


def test_the_way_to_resume_replaces_a_folder_that_was_named_by_hydras_key(tmp_path):
    advice = way_to_resume(["-m", "hydra.sweep.dir=grid/${now:%H}"], tmp_path)
    assert advice.endswith(f"output_dir={tmp_path} in place of hydra.sweep.dir")


def test_a_users_stage_named_convert_is_just_a_stage(words):
    stage = MISS.replace("stages.miss", "stages.convert")
    (node,) = (node for node in build_graph(settings(*words, stage)).nodes if node.name == "convert")
    assert (node.stage.once, node.stage.needs_transformer, node.reads.keys()) == (False, False, {"log", "settings"})


def test_an_added_key_tells_the_runs_of_a_resumed_sweep_apart(words, capfd):
    sweep = [*words, "-m", "seed=1", "output_dir=sweep"]
    assert [in_process(*sweep, added) for added in ("+gamma=1", "+gamma=1", "+gamma=2")] == [0, 0, 2]
    assert "gamma was 1 and is now 2" in capfd.readouterr().err


CALL = {"_target_": "habits.mark", "path": "called"}


@pytest.mark.parametrize(
    "planted",
    [
        {"extra_adapters": [CALL]},
        {"scheduler": {"steps": [CALL]}},
        {"scheduler": {"steps": "${oc.create:{_target_:habits.mark,path:called}}"}},
        {"model._target_": "habits.mark"},
        {"scheduler": {"steps": [{"a:1,_target_": "habits.mark", "path": "called"}]}},
    ],
    ids=range(5),
)
def test_neither_a_saved_run_nor_a_request_list_can_name_code(words, tmp_path, planted):
    folder = shutil.copytree(ROOT / "tests/data/release_0_1/stopped", tmp_path / "run")
    config = yaml.safe_load((folder / ".hydra/config.yaml").read_text())
    (folder / ".hydra/config.yaml").write_text(yaml.safe_dump(config | planted))
    with pytest.raises(h3run.RenderError) as caught:
        h3run.render(settings={"replay": folder, "dry_run": True})
    assert caught.value.kind == "request"

    row = {"scheduler.steps": planted["scheduler"]["steps"]} if "scheduler" in planted else planted
    (tmp_path / "list.jsonl").write_text(json.dumps(row))
    assert in_process(*words, "requests=list.jsonl", "dry_run=true") == 2
    assert not (tmp_path / "called").exists()
