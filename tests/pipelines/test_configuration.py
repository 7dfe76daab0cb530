"""Composing, typing and refusing settings."""

import codecs
import io
import os
import sys

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import h3run
from components.request.resolve import resolve_request
from components.system.errors import RequestError, ResourceError
from pipelines.cli.arguments import parse_arguments
from pipelines.config.composer import Composer
from pipelines.config.folders import SHIPPED_GROUPS
from pipelines.config.job_list import list_jobs
from pipelines.config.overrides import ROOT
from pipelines.runs.composing import with_replay
from pipelines.runs.folder import RunFolder, save_config
from pipelines.session import build_graph
from tests.support.runs import picture

COMPOSER = Composer()
OPTIONS = sorted((file.parent.name, file.stem) for file in (ROOT / "conf").glob("*/*.yaml"))
REQUIRED = {("adapter", "lora"): ["adapter.path=a"], ("adapter", "stack"): ["adapter.layers=[{path: a}]"]}
AWKWARD = [
    "a cat, running",
    "${seed}",
    "1984",
    "null",
    "[Shot 1] A cat",
    "(S1)",
    "<d>hi</d>",
    "it's",
    "wow!",
    "café",
    "a\nb",
]
AWKWARD += ["???", " a  b ", "\\", "100%25", '"a" and "b"', "=1+1", "-m", "${text:'x'}", "a " * 2250]


def typed(*argv):
    arguments = parse_arguments(argv)
    composer = arguments.composer
    return composer.settings(with_replay(arguments.overrides, composer))


def request_of(*argv):
    chosen = typed(*argv)
    return resolve_request(chosen.request, chosen.model, chosen.hardware.default_canvas_limit)


def test_every_group_has_a_folder_of_options():
    assert {group for group, _ in OPTIONS} == set(SHIPPED_GROUPS)


@pytest.mark.parametrize(("group", "option"), OPTIONS)
def test_every_option_composes_and_instantiates(group, option):
    chosen = COMPOSER.settings([f"{group}={option}", *REQUIRED.get((group, option), [])])
    assert chosen.choices[group] == option
    renders_through_other_jobs = group == "pipeline" and option in ("score", "search")
    assert bool(build_graph(chosen).stages) != renders_through_other_jobs
    if chosen.quantization.needs.cuda_only:
        with pytest.raises(ResourceError, match="Transformer Engine"):
            chosen.quantization.build("bfloat16")
    elif chosen.quantization.target:
        assert callable(chosen.quantization.build("bfloat16").pack)
    if group == "experiment" and not option.startswith("fastest_"):  # Those are for one hardware each.
        assert (chosen.choices["hardware"], chosen.choices["model"]) == ("cpu", "mini")
        plan = h3run.render(settings={"hardware": "h100", "experiment": option, "dry_run": True}).record
        # A peer's preset names its quantization, and this one leaves it to the hardware.
        left_open = {"quantization": "fp8"} if option == "base_20_steps" else {}
        assert plan["choices"] == chosen.choices | {"hardware": "h100", "model": "minimax_h3"} | left_open
        assert plan["warnings"] == []


def test_hardware_sets_defaults_and_the_command_line_wins():
    assert [typed("hardware=apple_silicon").choices[g] for g in ("model", "quantization")] == ["fasth3_v2", "int6"]
    assert [typed("quantization=none", "hardware=h100").choices[g] for g in ("model", "quantization")] == [
        "minimax_h3",
        "none",
    ]


@given(
    st.text(st.characters(exclude_categories=["Cs"]), min_size=1).filter(lambda text: not text[0] == text[-1] in "'\"")
)
@settings(max_examples=25)
@example("".join(AWKWARD))
def test_any_prompt_survives_the_command_line_the_saved_config_and_a_replay(tmp_path_factory, prompt):
    folder, chosen = tmp_path_factory.mktemp("run"), typed(f"prompt={prompt}")
    assert chosen.request.prompt == chosen.values["prompt"] == prompt
    save_config(RunFolder(folder), chosen, resolve_request(chosen.request, chosen.model, None), {})
    assert typed(f"replay={folder}").request.prompt == prompt


@pytest.mark.parametrize("prompt", AWKWARD, ids=range(len(AWKWARD)))
def test_a_prompt_is_never_split_or_interpreted_under_multirun(prompt):
    jobs = [
        job.overrides for job in list_jobs(COMPOSER, parse_arguments([f"prompt={prompt}", "seed=1,2", "-m"]).overrides)
    ]
    assert len(jobs) == 2
    assert COMPOSER.settings(jobs[1]).request.prompt == prompt


def test_hydras_own_quotes_are_unwrapped():
    assert (
        typed("prompt='a cat, running'").request.prompt
        == typed('prompt="a cat, running"').request.prompt
        == "a cat, running"
    )


def test_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for name in ("IMG_0001 (1).jpg", "a,b.png", "p.jpg"):
        picture(tmp_path / name)
    assert all(request_of(f"first_frame={path}").keyframes for path in ("IMG_0001 (1).jpg", "~/p.jpg", "a,b.png"))

    def swept(*argv):
        return [
            COMPOSER.settings(job).request.first_frame
            for job in [job.overrides for job in list_jobs(COMPOSER, parse_arguments(argv).overrides)]
        ]

    assert swept("-m", "first_frame=a,b.png") == ["a,b.png"]
    assert swept("-m", "first_frame=null,IMG_0001 (1).jpg") == [None, "IMG_0001 (1).jpg"]
    assert swept("first_frame=c,d.png") == ["c,d.png"]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("encoding", "mark"),
    [
        ("utf-8", b""),
        ("utf-8", codecs.BOM_UTF8),
        ("utf-16-le", codecs.BOM_UTF16_LE),
        ("utf-16-be", codecs.BOM_UTF16_BE),
    ],
)
def test_prompt_files(tmp_path, monkeypatch, encoding, mark, line_end):
    data = mark + "café\n\n二\n\n".replace("\n", line_end).encode(encoding)
    (tmp_path / "prompt.txt").write_bytes(data)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert (
        request_of(f"prompt_file={tmp_path}/prompt.txt").prompt == request_of("prompt_file=-").prompt == "café\n\n二\n"
    )


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_a_prompt_file_in_an_unmarked_encoding_is_refused(tmp_path, encoding):
    (tmp_path / "prompt.txt").write_bytes("café au lait".encode(encoding))
    with pytest.raises(RequestError, match="Save it as UTF-8"):
        request_of(f"prompt_file={tmp_path}/prompt.txt")


def test_the_keyframe_opening(tmp_path):
    file = picture(tmp_path / "p.png")
    both = request_of(
        f"first_frame={file}",
        f"last_frame={file}",
        "model=minimax_h3",
        "duration=5",
        "keyframe_opening=true",
        "prompt=[Shot 1] a [Shot 2] b",
    )
    assert both.prompt.endswith(
        "Picture 2 (from Shot 2) aligns with the 5.17-second mark of the target video.\n\n[Shot 1] a [Shot 2] b"
    )
    assert request_of(f"first_frame={file}", "prompt=a").prompt == "a"


@pytest.mark.parametrize(
    ("argv", "canvas"),
    [
        (["model=minimax_h3"], (1344, 768)),
        (["model=minimax_h3", "aspect_ratio=9:16"], (768, 1344)),
        (["model=minimax_h3", "aspect_ratio=1"], (768, 768)),
        (["model=minimax_h3", "height=480"], (832, 480)),
        (["hardware=apple_silicon"], (832, 480)),
        (["hardware=apple_silicon", "first_frame={portrait}"], (480, 640)),
        (["hardware=apple_silicon", "model=mini_fast"], (160, 160)),
    ],
)
def test_the_canvas(tmp_path, argv, canvas):
    geometry = request_of(*(word.format(portrait=picture(tmp_path / "p.png", 30, 40)) for word in argv)).geometry
    assert (geometry.width, geometry.height) == canvas


def test_rounding_and_untrained_sizes_are_announced():
    assert "124 frames" in request_of("model=minimax_h3", "duration=5").remarks.notes[0]
    assert request_of("model=minimax_h3", "frames=124").remarks.warnings == []
    assert len(request_of("model=minimax_h3", "frames=22", "width=64", "height=64").remarks.warnings) == 2


def test_replacing_a_presets_option_drops_that_options_keys():
    chosen = typed("experiment=telefuser_turbo", "vsa=dense", "adapter=none")
    assert (chosen.attention.name, chosen.adapters, chosen.quantization.name) == ("dense", (), "fp8")


def test_telefusers_flags():
    (layer,) = typed("--lora-path", "my lora (1).safetensors", "--adapter-strength=0.5").adapters
    assert (layer.path, layer.strength, layer.recipe) == ("my lora (1).safetensors", 0.5, None)
    assert typed("adapter=turbo_lora", "--adapter-path", "x").adapters[0].recipe == "turbo_8step_768p"


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["sead=1"], "Did you mean seed"),
        (["steps=4"], "Did you mean scheduler.steps"),
        (["+sead=1"], "no setting 'sead'"),
        (["+scheduler.stpes=1"], "no setting 'scheduler.stpes'"),
        (["adapter=turbo"], "Did you mean turbo_lora"),
        (["adapter.path=a"], "Add adapter=lora"),
        (["vsa.tau=2"], "Add vsa=sol"),
        (["adapter=lora"], "needs a file"),
        (["seed=abc"], "seed='abc' is wrong"),
        (["seed=true"], "seed=True is wrong"),
        (["scheduler.steps=2.5"], "scheduler.steps=2.5 is wrong"),
        (["hardware.placement.vae=floor"], "hardware.placement.vae='floor' is wrong"),
        (["fit=zoom"], "'crop', 'pad' or 'stretch'"),
        (["seed=1,2"], "Add -m"),
        (["seed=[1"], "Cannot read"),
        (["prompt=a", "red", "ball"], "in quotes"),
        (["--steps", "4"], "key=value"),
        (["width=100", "height=64"], "multiples of 32.*width=96"),
        (["width=8192", "height=64"], "past the limit"),
        (["frames=100000"], "from 1 to"),
        (["duration=1e308"], "seconds"),
        (["aspect_ratio=5:0"], "aspect_ratio must be"),
        (["prompt="], "empty"),
        (["prompt=a", "prompt_file=b"], "not both"),
        ([os.fsdecode(b"prompt=\xff")], "not valid UTF-8"),
        (["prompt=" + "a" * 300_000], "past the limit"),
        (["first_frame=absent.jpg"], "absent.jpg"),
        (["first_frame=~photo.jpg"], "~photo.jpg"),
        (["experiment=fastest", "vsa=dense", "+vsa.tau=1"], "no setting 'vsa.tau'"),
        (["replay=somewhere", "experiment=fastest"], "override the experiment"),
        (["hardware.placement=staged", "hardware.placement.vae=staged"], "all three"),
        (["pipeline=decode"], "output_dir"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_mistakes(argv, message):
    with pytest.raises(RequestError, match=message) as caught:
        request_of(*argv)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("encoding", "line_end", "works"),
    [
        ("utf-8", "\n", True),
        ("utf-8", "\r\n", True),
        ("utf-8-sig", "\r\n", True),
        ("utf-16", "\r\n", False),
        ("cp1252", "\n", False),
    ],
)
def test_a_hand_edited_preset(tmp_path, encoding, line_end, works):
    (tmp_path / "experiment").mkdir()
    text = "# @package _global_\nprompt: café\nseed: 5\n".replace("\n", line_end)
    (tmp_path / "experiment/mine.yaml").write_bytes(text.encode(encoding))
    if works:
        assert request_of("--config-dir", str(tmp_path), "experiment=mine").prompt == "café"
    else:
        with pytest.raises(RequestError, match=r"mine\.yaml: save it as UTF-8"):
            typed("--config-dir", str(tmp_path), "experiment=mine")
