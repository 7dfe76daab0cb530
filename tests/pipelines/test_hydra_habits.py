"""What a user of Hydra, or of another runner, types without thinking."""

import json
import logging
import resource

import pytest
import yaml
from PIL import Image

import h3run
from components.request.resolve import resolve_request
from components.system.errors import RequestError
from pipelines.cli.arguments import parse_arguments
from pipelines.config.composer import is_sweep
from pipelines.config.hydra_keys import SweepPlace
from pipelines.config.job_list import list_jobs
from tests.support.runs import ROOT, command, in_process, picture

pytestmark = pytest.mark.usefixtures("known_prompts")


def jobs(*words):
    arguments = parse_arguments(words)
    composer = arguments.composer
    assert arguments.flags.multirun or is_sweep(composer, arguments.overrides)
    return [job.settings(composer, SweepPlace()) for job in list_jobs(composer, arguments.as_overrides(multirun=True))]


def settings(*words):
    arguments = parse_arguments(words)
    return arguments.composer.settings(arguments.overrides)


def request(*words):
    own = settings(*words)
    return resolve_request(own.request, own.model, None)


@pytest.fixture
def experiment(tmp_path):
    def write(text):
        (tmp_path / "conf/experiment").mkdir(parents=True, exist_ok=True)
        (tmp_path / "conf/experiment/mine.yaml").write_text(text)
        return "--config-dir", str(tmp_path / "conf"), "experiment=mine"

    return write


def test_a_key_that_the_default_option_lacks():
    listed = jobs("-m", "adapter=turbo_lora,turbo_lora_4step", "adapter.strength=0.8", "vsa=sol", "vsa.tau=2")
    assert [(job.adapters[0].strength, job.attention.tau) for job in listed] == [(0.8, 2)] * 2


def test_quoted_prompts_are_swept_and_a_bare_one_is_not():
    assert [job.request.prompt for job in jobs("-m", 'prompt="a, b","c"')] == ["a, b", "c"]
    assert [job.request.prompt for job in jobs("-m", "prompt=a, b")] == ["a, b"]


def test_an_experiment_file_can_be_a_sweep(experiment):
    words = experiment(
        "# @package _global_\nhydra: {mode: MULTIRUN, sweeper: {params: {seed: '1,2', vsa: 'dense,sol'}}}\n"
    )
    assert [(job.request.seed, job.attention.name) for job in jobs(*words)] == [
        (1, "dense"),
        (1, "sol"),
        (2, "dense"),
        (2, "sol"),
    ]
    assert [job.request.seed for job in jobs(*words, "seed=5")] == [5, 5]


def test_added_keys_and_search_paths(experiment, tmp_path):
    assert settings("+experiment=fastest").adapters == settings("experiment=fastest").adapters != ()
    assert settings("+note=x").values["note"] == "x"
    with pytest.raises(RequestError, match="Did you mean seed"):
        settings("+sead=1")
    experiment("# @package _global_\nseed: 4\n")
    assert settings(f"hydra.searchpath=[file://{tmp_path / 'conf'}]", "experiment=mine").request.seed == 4


@pytest.fixture
def logging_restored(caplog, monkeypatch):
    """`--info` leaves debug messages going to this test's output, and each would raise once that is closed."""
    caplog.set_level(logging.root.level)
    monkeypatch.setattr(logging.root, "handlers", list(logging.root.handlers))


@pytest.mark.usefixtures("logging_restored")
def test_hydras_flags(capfd):
    def printed(*words):
        assert in_process(*words) == 0
        return capfd.readouterr().out

    assert yaml.safe_load(printed("--cfg", "job", "-p", "model"))["frames"] == 39
    assert yaml.safe_load(printed("--cfg", "job", "-p", "model", "--resolve"))["path"] == str(ROOT / "bundled/mini")
    assert "hardware/cpu" in printed("--info", "defaults")
    assert "complete" in printed("-sc", "install=bash")
    assert printed("--version").startswith("h3run 0.")


@pytest.mark.parametrize("chosen", ["adapter=turbo_lora", "experiment=fastest"])
def test_lora_path_stacks_on_the_speed_adapter(chosen):
    *speed, own = settings(chosen, "--lora-path", "my, style.safetensors", "--adapter-strength", "0.5").adapters
    assert (tuple(speed), own.path, own.strength) == (settings(chosen).adapters, "my, style.safetensors", 0.5)


def test_lora_path_stacks_on_a_file_that_is_typed_as_a_key():
    both = settings("adapter=lora", "adapter.path=a.safetensors", "--lora-path", "b.safetensors").adapters
    assert [layer.path for layer in both] == ["a.safetensors", "b.safetensors"]


def test_the_manuals_stack_keeps_the_turbo_schedule_on_the_bundled_model(tmp_path):
    (line,) = (line for line in (ROOT / "docs/adapters.md").read_text().splitlines() if "adapter=stack '" in line)
    (tmp_path / "style.safetensors").write_bytes((ROOT / "bundled/adapters/turbo_lora.safetensors").read_bytes())
    layers = line.split("'")[1].replace("style", str(tmp_path / "style"))
    done = command("adapter=stack", layers, "dry_run=true", "progress=json", cwd=tmp_path)
    assert json.loads(done.stdout)["steps"] == 8


def test_a_replay_at_another_width_uses_the_original_picture_while_it_is_unchanged(run, tmp_path):
    original = picture(tmp_path / "photo.png", 256, 128)
    first = run(first_frame=original, width=64, height=32)

    def replayed(name):
        return h3run.render(settings={"replay": first.output_dir, "width": 128}, output_dir=tmp_path / name)

    larger, direct = replayed("larger"), request(f"first_frame={original}", "width=128")
    assert (larger.record["width"], larger.record["height"]) == (128, 64)
    assert Image.open(larger.output_dir / "first_frame.png").tobytes() == direct.keyframes[0].pixels.tobytes()
    picture(original, 256, 128, seed=1)
    assert any("earlier run's copy" in warning for warning in replayed("changed").record["warnings"])


def test_a_random_seed_is_recorded_and_replayed(run, tmp_path):
    first, second = (run(seed="random", width=32, height=32) for _ in range(2))
    again = h3run.render(settings={"replay": first.output_dir}, output_dir=tmp_path / "again")
    assert again.record["seed"] == first.record["seed"] != second.record["seed"]


@pytest.mark.parametrize("retype", [lambda text: f"\n{text}", lambda text: text.lower().replace(" ", "  ")])
def test_a_prompt_gets_exactly_one_keyframe_opening(tmp_path, retype):
    words = (f"first_frame={picture(tmp_path / 'p.png')}", "keyframe_opening=true")
    opened = request(*words, "prompt=cat").prompt
    assert request(*words, f"prompt={retype(opened)}").prompt == opened != "cat"


def test_other_runners_size_words():
    for word in ("resolution=720p", "size=1280x720"):
        with pytest.raises(RequestError, match=r"width.*height"):
            settings(word)
    assert request("aspect_ratio=auto").geometry == request().geometry


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 9)}]\n" for i in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "100,000,000 jobs"), ("a: " + "[" * 5000 + "]" * 5000, "nest"), (BOMB, "alias")],
    ids=["jobs", "depth", "aliases"],
)
def test_oversized_input_is_refused_in_little_time_and_memory(tmp_path, text, message):
    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (5, 5))

    (tmp_path / "run/.hydra").mkdir(parents=True)  # a run's folder may come from someone else
    (tmp_path / "run/.hydra/hydra.yaml").write_text(text or "")
    done = command(*(["replay=run"] if text else ["-m", "seed=range(100000000)"]), cwd=tmp_path, preexec_fn=limit)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr
    assert message in done.stderr


def test_an_experiment_file_may_be_empty_or_begin_with_dashes(experiment):
    assert settings(*experiment("---\n# @package _global_\nseed: 4\n")).request.seed == 4
    assert settings(*experiment("")).request.seed == 0


def test_a_sweep_into_a_folder_that_cannot_be_written_exits_3(tmp_path, capfd):
    (tmp_path / "file").touch()  # nothing can be made below a file, even by root
    assert in_process("-m", "seed=1,2", f"output_dir={tmp_path / 'file/sweep'}") == 3
    assert "output_dir" in capfd.readouterr().err


@pytest.mark.parametrize("key", ["hydra.run.dir", "output_dir"])
def test_a_folder_that_is_named_after_a_random_seed_gets_the_one_that_was_drawn(key, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine/experiment").mkdir(parents=True)
    named = "hydra: {run: {dir: 'runs/${seed}'}}" if key == "hydra.run.dir" else "output_dir: runs/${seed}"
    (tmp_path / "mine/experiment/by_seed.yaml").write_text(named)
    drawn = settings("--config-dir", "mine", "experiment=by_seed", "seed=random")
    assert drawn.drew_seed and drawn.folder == tmp_path / "runs" / str(drawn.request.seed)
