import csv
import json
import os
import re
import shlex
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from components.backends.torch import text_encoder
from components.backends.torch.backend import TorchBackend
from components.backends.torch.transformer import Predictor
from components.scores.basic import Motion
from components.system.errors import Cancelled, RequestError
from components.tracking.loggers import LocalLogger
from components.tracking.progress import Progress
from components.weights.convert.conversion import Converter
from pipelines.cli.arguments import parse_arguments
from pipelines.config.composer import Composer
from pipelines.config.job_list import list_jobs
from pipelines.drivers.sweep.defaults import with_sweep_defaults
from pipelines.drivers.sweep.driver import run_sweep
from pipelines.drivers.sweep.launchers import Launcher
from pipelines.runs.log import Log
from pipelines.session import Session
from pipelines.stages import denoise
from tests.support.checkpoints import transformer_tensors
from tests.support.dialects import plain_lora, random_pairs
from tests.support.runs import SMALL, UNDECODED, command, identical, latents_of, picture, result_of

LATENTS_ONLY = [f"{stage}=null" for stage in UNDECODED]


@pytest.fixture
def argv(base_model, tmp_path):
    settings = {**SMALL, "model.path": base_model, "model.steps": 2, "output_dir": tmp_path / "sweep"}
    return lambda *own: [
        "-m",
        *(f"{k}={v}" for k, v in settings.items() if not any(o.startswith(f"{k}=") for o in own)),
        *own,
    ]


@pytest.fixture
def sweep(argv, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    return lambda *own: run_sweep(Session(), Composer(), parse_arguments(argv(*own)).overrides, lambda folder: None)


def summary(folder):
    with (folder / "summary.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def count_calls(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments[1:]) or real(*arguments))
    return calls


def test_seeds_share_the_weights_and_the_prompt_and_equal_single_runs(sweep, run, tmp_path, monkeypatch):
    alone = run.latents(seed=3, cache_dir=tmp_path / "other")
    encodings = count_calls(monkeypatch, text_encoder.TextEncoder, "encode")
    units = count_calls(monkeypatch, Converter, "unit")
    assert sweep("seed=1,2,3")["status"] == "ok"
    assert len(encodings) == 1
    assert sorted(units) == [("blocks.0",), ("blocks.1",), ("refiner.0",), ("shared",)]
    assert identical(latents_of(tmp_path / "sweep/2"), alone)


@pytest.mark.usefixtures("known_prompts")
def test_failed_jobs_cost_one_row_each_and_a_second_sweep_resumes(sweep, tmp_path, monkeypatch, capfd):
    held, folder = [], tmp_path / "sweep"

    def noise(seed, real=denoise.Noise):
        assert not any(reference() is not None for reference in held)
        if seed in (1, 2):
            large = np.ones(2**20)
            held.append(weakref.ref(large))
            raise RuntimeError(f"job with seed {seed} broke")
        return real(seed)

    with monkeypatch.context() as patch:
        patch.setattr(denoise, "Noise", noise)
        assert sweep("seed=0,1,2,3")["error"]["message"].startswith("2 of 4")
    printed = capfd.readouterr().err
    assert printed.index("seed 1 broke") < printed.index("Job 2 (")
    assert [row["status"] for row in summary(folder)] == ["ok", "failed", "failed", "ok"]
    assert "seed 2 broke" in summary(folder)[2]["error"]

    finished = (folder / "0/result.json").read_bytes()
    assert sweep("seed=0,1,2,3")["status"] == "ok"
    assert (folder / "0/result.json").read_bytes() == finished
    with pytest.raises(RequestError, match="other settings"):
        sweep("seed=5,6")


def test_a_mistake_in_any_job_stops_the_sweep_before_the_first(sweep, tmp_path):
    with pytest.raises(RequestError, match="Did you mean fp8"):
        sweep("quantization=none,fp9")
    assert not (tmp_path / "sweep").exists()


@pytest.mark.usefixtures("known_prompts")
def test_a_key_applies_to_the_jobs_whose_option_has_it(sweep, base_model, tmp_path):
    file = plain_lora(tmp_path / "a.safetensors", random_pairs(transformer_tensors(base_model)))
    assert sweep("adapter=none,lora,none", f"adapter.path={file}", *LATENTS_ONLY)["status"] == "ok"
    before, during, after = (latents_of(tmp_path / "sweep" / number) for number in "012")
    assert identical(before, after)
    assert not identical(before, during)


def test_a_piped_prompt_reaches_every_job():
    reader, writer = os.pipe()
    os.write(writer, b"from a pipe\n")
    os.close(writer)
    words = ["-m", "seed=1,2", f"prompt_file=/dev/fd/{reader}"]
    jobs = [job.overrides for job in list_jobs(Composer(), parse_arguments(words).overrides)]
    assert [Composer().settings(job).request.prompt for job in jobs] == ["from a pipe"] * 2


def test_each_job_reports_its_own_peak(sweep):
    large, small = sweep("height=768,32", "width=768", "scheduler.steps=1")["jobs"]
    assert small["peak_memory_bytes"]["host"] < large["peak_memory_bytes"]["host"] - 100 * 2**20


@pytest.mark.usefixtures("known_prompts")
def test_distances_are_from_one_exact_run_of_the_same_adapter(sweep, base_model, tmp_path):
    file = plain_lora(tmp_path / "a.safetensors", random_pairs(transformer_tensors(base_model)))
    jobs = sweep(
        "adapter=lora", f"adapter.path={file}", "adapter.strength=1,2", "quantization=none,fp8", "reference=true"
    )["jobs"]
    distances = [job["distances"] for job in jobs]
    assert [d["video_latent"] == 0 for d in distances] == [True, False, True, False]
    assert (
        distances[0]["reference"] == distances[1]["reference"] != distances[2]["reference"] == distances[3]["reference"]
    )
    assert len(list((tmp_path / "sweep/references").iterdir())) == 2
    assert len(summary(tmp_path / "sweep")) == 4


def test_the_report_compares_text_only_with_a_first_frame(sweep, tmp_path):
    plain, pictured = sweep(f"first_frame=null,{picture(tmp_path / 'photo (1).jpg')}")["jobs"]
    assert plain["keyframe_psnr"] == {}
    shown = re.findall(r"First frame against its picture: (\S+) dB", (tmp_path / "sweep/report.html").read_text())
    assert shown == [f"{pictured['keyframe_psnr']['first']:.1f}"]


def test_repeats_time_whole_requests_after_a_warm_up(run, monkeypatch):
    encodings = count_calls(monkeypatch, text_encoder.TextEncoder, "encode")
    record = run(repeats=3).record
    request = record["repeats"]["seconds"]["request"]
    assert (record["repeats"]["count"], len(encodings)) == (3, 4)
    assert request["min"] < request["median"] == record["seconds"]["request"] < request["max"]
    assert record["forwards_per_second"] == 2 / record["repeats"]["seconds"]["denoise"]["median"]


def test_what_a_process_does_once_is_not_part_of_a_request(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("pipelines.runs.log.time", SimpleNamespace(perf_counter=lambda: clock.now))
    log = Log(tmp_path, Progress())
    with log.stage("encode_prompt", once=False, backend=None):
        with log.loading():
            clock.now += 100
        clock.now += 1
    with log.stage("warm_up", once=True, backend=None):
        clock.now += 10
    assert log.record("ok")["seconds"] == {"encode_prompt": 1, "warm_up": 10, "load": 100, "request": 1, "total": 111}


@pytest.mark.usefixtures("known_prompts")
def test_wandb_gets_one_offline_run_a_job(sweep, tmp_path):
    jobs = sweep("quantization=none,int8", "logger=wandb")["jobs"]
    assert [job["status"] for job in jobs] == ["ok", "skipped"]
    assert [len(list(Path(job["output_dir"]).rglob("*.wandb"))) for job in jobs] == [1, 1]


def test_submitit_workers_share_a_cache_and_give_the_same_summary(argv, sweep, run, tmp_path):
    jobs = ["quantization=fp8,int8", "seed=1,2", "prompt==1+1 <script>, ${seed}"]
    launcher = ["hydra/launcher=submitit_local", "hydra.launcher.timeout_min=10", "progress=json"]
    done = command(*argv(*jobs, *launcher), cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    assert "Job 2 will be skipped" in done.stderr
    assert [job["status"] for job in json.loads(done.stdout)["jobs"]] == ["ok", "ok", "skipped", "skipped"]
    assert len(list((tmp_path / "cache/weights").glob("[!.]*"))) == 1
    assert result_of(tmp_path / "sweep/1")["prompt"] == "=1+1 <script>, ${seed}"

    sweep(*jobs, f"output_dir={tmp_path / 'here'}")
    steady = ("job", "label", "status", "error", "prompt", "seed", "steps")
    there, here = ([[row[key] for key in steady] for row in summary(tmp_path / name)] for name in ("sweep", "here"))
    assert there == here
    assert here[0][4].startswith("'=1+1")
    assert identical(latents_of(tmp_path / "sweep/1"), latents_of(tmp_path / "here/1"))

    report = (tmp_path / "here/report.html").read_text()
    assert "1 <script>" not in report
    (tmp_path / "here/report.html").unlink()
    run(pipeline="report", output_dir=tmp_path / "here")
    assert (tmp_path / "here/report.html").read_text() == report


def test_presets_by_prompts_by_seeds_load_each_set_of_weights_once_and_the_medians_are_the_jobs(
    sweep, base_model, tmp_path, monkeypatch
):
    (tmp_path / "list.csv").write_text("prompt\n" + "".join(f"A cat number {n}\n" for n in range(3)))
    presets = ["lightx2v_turbo", "telefuser_turbo", "fastvideo_fasth3", "telefuser_fasth3"]
    turbo, dense = (
        plain_lora(tmp_path / f"{seed}.safetensors", random_pairs(transformer_tensors(base_model), seed=seed))
        for seed in (0, 1)
    )
    files = f"model.adapters.turbo_lora={turbo}", f"model.adapters.fasth3_dense={dense}"
    quick = "width=32", "height=32", "scheduler=uniform", "scheduler.steps=1", "prompt_cache=true"
    loads = count_calls(monkeypatch, TorchBackend, "transformer")
    axes = "seed=1,2,3", f"experiment={','.join(presets)}", f"requests={tmp_path / 'list.csv'}"
    jobs = sweep(*axes, *files, *quick, *LATENTS_ONLY)["jobs"]
    assert [(job["status"], job["seed"]) for job in jobs] == [("ok", seed) for seed in (1, 2, 3) for _ in range(12)]
    assert len(loads) == 4

    with (tmp_path / "sweep/configurations.csv").open(encoding="utf-8-sig", newline="") as file:
        medians = {row["configuration"]: float(row["seconds.request.median"]) for row in csv.DictReader(file)}
    for preset in presets:
        seconds = [job["seconds"]["request"] for job in jobs if job["choices"]["experiment"] == preset]
        (label,) = (label for label in medians if preset in label)
        assert medians[label] == pytest.approx(np.median(seconds), abs=1e-3)


@pytest.mark.usefixtures("known_prompts")
def test_an_exact_job_is_not_rendered_again_as_its_own_reference(sweep, monkeypatch):
    loads, steps = count_calls(monkeypatch, TorchBackend, "transformer"), count_calls(monkeypatch, Predictor, "heads")
    jobs = sweep("seed=1,2", "quantization=fp8,none", "reference=true", "width=32", "height=32")["jobs"]
    assert [job["distances"]["video_latent"] > 0 for job in jobs] == [True, False, True, False]
    assert (len(loads), len(steps)) == (2, 4 * 2)


@pytest.mark.usefixtures("known_prompts")
def test_a_running_sweep_keeps_its_summary_current_and_names_twins(sweep, tmp_path, monkeypatch, capfd):
    seen, real = [], denoise.Noise

    def noise(seed):
        seen.extend([row["status"] for row in summary(tmp_path / "sweep")] if seed == 2 else ())
        return real(seed)

    monkeypatch.setattr(denoise, "Noise", noise)
    sweep("seed=1,2,1", "width=32", "height=32")
    printed = capfd.readouterr().err
    assert seen[0] == "ok" != seen[1]
    assert "Job 2 has the same request and settings as job 0" in printed
    assert re.search(r"Job 1 \(2 of 3, about .* left", printed)
    assert len({row["label"] for row in summary(tmp_path / "sweep")}) == 3
    with pytest.raises(RequestError, match="seed was 1 and is now 5"):
        sweep("seed=5,2,1", "width=32", "height=32")


def test_a_lost_worker_costs_its_own_row(argv, tmp_path):
    (tmp_path / "fatal.py").write_text(
        "import os\n\n\ndef stage(seed: int) -> None:\n    if seed == 1:\n        os.kill(os.getpid(), 9)\n"
    )
    stage = "+pipeline.stages.fatal={_target_:fatal.stage,reads:{seed:plan.request.seed}}"
    words = argv("seed=1,2", "width=32", "height=32", "hydra/launcher=submitit_local", "progress=json", stage)
    # Without the models' stages, the workers import only PyTorch.
    stages = Composer().settings([]).stage_nodes
    words += [f"pipeline.stages.{name}=null" for name in stages if name not in ("download", "keyframes", "load")]
    done = command(*words, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert done.returncode == 1, done.stderr
    assert "1 of 2 jobs" in json.loads(done.stdout)["error"]["message"]
    assert [row["status"] == "ok" for row in summary(tmp_path / "sweep")] == [False, True]


TINY = ("width=32", "height=32", "scheduler.steps=1")


def configurations(folder):
    with (folder / "configurations.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_each_configuration_does_the_same_work_and_is_scored(sweep, tmp_path):
    jobs = sweep(*TINY, "windows=2", "overlap=5", "hardware.placement=resident,streamed")["jobs"]
    assert [window["from_cache"] for job in jobs for window in job["windows"]] == [False] * 4
    assert not any(job["prompt_cache"]["hit"] for job in jobs)
    assert all("motion" in job["scores"] for job in jobs)
    timed = [float(row["compared_seconds.median"]) for row in configurations(tmp_path / "sweep")]
    assert timed == [job["seconds"]["request"] for job in jobs]


def test_a_stage_that_measures_the_finished_clip_is_no_part_of_a_request(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("pipelines.runs.log.time", SimpleNamespace(perf_counter=lambda: clock.now))
    log = Log(tmp_path, Progress())
    for name, video_path in [("denoise", None), ("flicker", "video.mp4")]:
        log.add({"video_path": video_path})
        with log.stage(name, once=False, backend=None):
            log.metric(name, 1)
            clock.now += 3
    assert log.record("ok")["seconds"]["request"] == 3


def test_the_user_and_the_experiment_overrule_a_sweeps_defaults(tmp_path):
    (tmp_path / "experiment").mkdir()
    choices = "# @package _global_\ndefaults:\n  - override /scores: none\nprompt_cache: true\n"
    (tmp_path / "experiment/plain.yaml").write_text(choices)
    composer = Composer(str(tmp_path))

    def chosen(*words):
        jobs = [job.settings(composer) for job in with_sweep_defaults(list_jobs(composer, words), composer)]
        return [(job.choices["scores"], job.run.prompt_cache) for job in jobs]

    assert chosen("experiment=plain,fastest") == [("none", True), ("basic", False)]
    assert chosen("seed=1,2", "scores=none") == [("none", True)] * 2


@pytest.mark.usefixtures("known_prompts")
def test_a_rebuilt_report_keeps_the_order_the_baseline_and_a_lost_job(sweep, run, tmp_path):
    folder, named = tmp_path / "sweep", "hydra.sweep.subdir=${fit}_${seed}"
    with pytest.raises(RequestError, match="They are: fit=pad; fit=crop"):
        sweep(*TINY, "fit=pad,crop", "baseline=stretch")
    assert not folder.exists()
    jobs = sweep(*TINY, "fit=pad,crop", "seed=2,1", "baseline=crop", 'prompt=It\'s red, or "blue"', named)["jobs"]
    (folder / "pad_1/result.json").unlink()
    run(pipeline="report", output_dir=folder)
    shown = [(row["configuration"], row["finished"], row["jobs"], row["verdict"]) for row in configurations(folder)]
    assert shown == [("fit=pad", "1", "2", "unknown"), ("fit=crop", "2", "2", "baseline")]
    assert [(row["job"], row["label"]) for row in summary(folder)][:2] == [
        ("pad_2", "fit=pad seed=2"),
        ("pad_1", "fit=pad seed=1"),
    ]

    page = (folder / "report.html").read_text()
    clip = json.loads(re.search(r'id="grid-data">(.*?)</script>', page)[1])["clips"][0]
    again = Composer().settings(parse_arguments(shlex.split(clip["command"])[1:]).overrides).values
    assert {key for key in again if again[key] != jobs[0]["settings"][key]} <= {"output_dir", "baseline", "progress"}


@pytest.mark.usefixtures("known_prompts")
def test_a_cancelled_sweep_leaves_true_files(sweep, tmp_path, monkeypatch):
    def noise(seed, real=denoise.Noise):
        if seed == 3:
            raise Cancelled(15)
        return real(seed)

    monkeypatch.setattr(denoise, "Noise", noise)
    monkeypatch.setattr("components.report.sweep_summary.PAUSE_FACTOR", 1e9)
    with pytest.raises(Cancelled):
        sweep(*TINY, "seed=1,2,3,4", *LATENTS_ONLY)
    assert [row["status"] for row in summary(tmp_path / "sweep")] == ["ok", "ok", "failed", "waiting"]


@pytest.mark.usefixtures("known_prompts")
def test_a_sweep_cancelled_while_it_scores_resumes_with_its_scores_as_one_configuration(sweep, tmp_path, monkeypatch):
    def cancel(*arguments):
        raise Cancelled(2)

    with monkeypatch.context() as patch, pytest.raises(Cancelled):
        patch.setattr("pipelines.drivers.single.measure_scores", cancel)
        sweep(*TINY, "seed=1,2")
    rendered = result_of(tmp_path / "sweep/0")
    rendered["settings"]["model.path"] = "/where/it/was/installed/then"
    (tmp_path / "sweep/0/result.json").write_text(json.dumps(rendered))
    first, second = sweep(*TINY, "seed=1,2")["jobs"]
    assert [row["finished"] for row in configurations(tmp_path / "sweep")] == ["2"]
    assert first["seconds"] == rendered["seconds"]
    assert first["scores"].keys() == second["scores"].keys()
    assert (tmp_path / "sweep/0/metrics.jsonl").exists()


@pytest.mark.usefixtures("known_prompts")
def test_a_sweep_resumed_with_more_scorers_adds_their_scores_and_logs_no_job_twice(sweep, tmp_path, monkeypatch):
    logged = count_calls(monkeypatch, LocalLogger, "log")
    (rendered,) = sweep(*TINY, "scores=none")["jobs"]
    sweep(*TINY, "dry_run=true")
    assert result_of(tmp_path / "sweep/0") == rendered

    (with_fewer,) = sweep(*TINY, "scores.scorers.jitter=null")["jobs"]
    assert "motion" in with_fewer["scores"] and "jitter" not in with_fewer["scores"]
    motions = count_calls(monkeypatch, Motion, "of_frames")
    (with_all,) = sweep(*TINY)["jobs"]
    (row,) = summary(tmp_path / "sweep")
    assert with_all["scores"] == with_fewer["scores"] | {"jitter": float(row["scores.jitter"])}
    assert with_all["seconds"] == rendered["seconds"]
    assert (len(motions), len(logged)) == (0, 1)


@pytest.mark.usefixtures("known_prompts")
def test_a_sweep_resumed_for_its_distances_keeps_the_scores_of_other_scorers(sweep):
    (rendered,) = sweep(*TINY)["jobs"]
    (resumed,) = sweep(*TINY, "reference=true", "scores.scorers.jitter=null")["jobs"]
    assert "distances" in resumed and "jitter" in rendered["scores"]
    assert (resumed["scores"], resumed["score_directions"]) == (rendered["scores"], rendered["score_directions"])


@pytest.mark.usefixtures("known_prompts")
def test_a_launcher_gives_a_finished_job_the_distances_and_scores_that_it_lacks(sweep, monkeypatch):
    (rendered,) = sweep(*TINY, "scores=none")["jobs"]
    monkeypatch.setattr(Launcher, "run", lambda launcher, tasks, gpus, while_waiting: [task() for task in tasks])
    (resumed,) = sweep(*TINY, "reference=true", "hydra/launcher=submitit_local")["jobs"]
    assert resumed["distances"]["video_latent"] == 0 and "motion" in resumed["scores"]
    assert resumed["seconds"] == rendered["seconds"]


@pytest.mark.usefixtures("known_prompts")
def test_a_job_that_overflows_costs_one_row(sweep, base_model, tmp_path):
    file = plain_lora(tmp_path / "a.safetensors", random_pairs(transformer_tensors(base_model)))
    sweep(*TINY, "adapter=lora", f"adapter.path={file}", "adapter.strength=1e30,1", *LATENTS_ONLY)
    assert [row["status"] for row in summary(tmp_path / "sweep")] == ["failed", "ok"]


def test_a_sweep_replaces_no_file_of_the_users_and_a_dry_run_none_at_all(sweep, tmp_path):
    requests = tmp_path / "configurations.csv"
    requests.write_text("prompt\nA cat\n")
    with pytest.raises(RequestError, match="was not written by a sweep"):
        sweep(f"requests={requests}", f"output_dir={tmp_path}", "dry_run=true")
    assert requests.read_text() == "prompt\nA cat\n"

    sweep("seed=1", "dry_run=true")
    before = (tmp_path / "sweep/summary.csv").read_bytes()
    sweep("seed=1,2", "dry_run=true")
    assert (tmp_path / "sweep/summary.csv").read_bytes() == before
