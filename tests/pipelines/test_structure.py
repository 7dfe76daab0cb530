"""The rules of the design that the import contracts cannot state, and what keeps old runs and keys valid."""

import ast
import copy
import gc
import graphlib
import inspect
import re
import shutil
import sys
import types
import weakref
from dataclasses import dataclass, replace

import pytest
from hydra import compose, initialize_config_dir
from hydra.errors import ConfigCompositionException
from hypothesis import example, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

import h3run
from components.cache.migrations import keyed_fields
from components.h3.config import TransformerConfig
from components.request.resolve import resolve_request
from components.system.errors import RequestError
from pipelines.config.composer import Composer
from pipelines.config.hydra_internals import split_sweep
from pipelines.config.overrides import ROOT, flatten, quoted, to_override
from pipelines.graph import fits
from pipelines.runs.composing import with_replay
from pipelines.runs.identity import identify
from pipelines.runs.record import Record
from pipelines.session import Session, build_graph
from tests.support.runs import picture, result_of

SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text())
    for path in (*ROOT.glob("components/**/*.py"), *ROOT.glob("pipelines/**/*.py"), ROOT / "h3run.py")
}
COMPOSER = Composer()


def imports(tree):
    """Yields the imported names, those inside functions too, but not those that only a type checker sees."""
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            yield from imports(node)


def test_there_is_no_import_circle():
    order = graphlib.TopologicalSorter({name: SOURCES.keys() & set(imports(tree)) for name, tree in SOURCES.items()})
    assert len(list(order.static_order())) == len(SOURCES)


def test_no_render_leaves_state_in_a_module(run):
    """Only caches of pure functions may grow, and a lock and a logger hold nothing."""

    def state():
        modules = [module for name, module in sys.modules.items() if name.removesuffix(".__init__") in SOURCES]
        return {
            f"{module.__name__}.{name}": copy.copy(value) if isinstance(value, dict | list | set) else id(value)
            for module in modules
            for name, value in vars(module).items()
            if not name.startswith("__") and not isinstance(value, types.ModuleType)
        }

    run(width=32, height=32)  # imports all that a render needs
    before = state()
    sessions = weakref.WeakSet(item for item in gc.get_objects() if isinstance(item, Session))
    run(width=64, height=32, seed=1, quantization="fp8")
    gc.collect()
    assert {name for name, value in state().items() if name in before and before[name] != value} == set()
    assert {item for item in gc.get_objects() if isinstance(item, Session)} <= set(sessions)


def files_that_name(feature):
    folders = (ROOT / folder for folder in ("components", "pipelines", "benchmarks", "tools"))
    files = (path for folder in folders for path in folder.rglob("*") if path.suffix in (".py", ".js", ".html"))
    return {str(path.relative_to(ROOT)) for path in files if feature in path.read_text().lower()}


def test_no_module_lies_loose_and_few_know_each_feature():
    assert [path.name for path in ROOT.glob("components/*.py")] == ["__init__.py"]
    assert len(files_that_name("step_cache")) <= 4
    assert files_that_name("soundtrack") <= {
        *("components/request/settings.py", "components/request/soundtrack.py", "components/request/resolve.py"),
        "pipelines/runs/migrations.py",
        *("components/serving/shapes.py", "components/serving/page/index.html", "pipelines/drivers/serve/requests.py"),
    }


@pytest.mark.xfail(strict=True, reason="The server's API, its page and its limit on length name it too.")
def test_the_soundtrack_is_named_in_at_most_four_files():
    assert len(files_that_name("soundtrack")) <= 4


def test_hydras_private_names_are_in_one_file():
    users = {name for name, tree in SOURCES.items() if any(re.match(r"hydra.*\._", own) for own in imports(tree))}
    assert users == {"pipelines.config.hydra_internals"}
    assert split_sweep(COMPOSER.folders.loader, ["a=1,2", "b=range(2)"]) == [
        [f"a={a}", f"b={b}"] for a in (1, 2) for b in (0, 1)
    ]


OVERRIDES = [
    *("hardware=h100", "vsa=sol", "seed=12", "seed=0", "scheduler.steps=3", "fit=pad", "scheduler.video_shift=2.5"),
    *("hardware.placement.vae=staged", "dry_run=true", "duration=null", f"prompt={quoted('a, ${b} 100%')}"),
    *(f"model.adapters.turbo_lora={quoted('x y')}", "model.width=64", "model.height=${model.width}"),
    *("name=${oc.env:HOME}", "hardware.memory_gib=1e2", "hardware.placement={vae:streamed}"),
    *(
        "+gamma=1",
        "+gamma=2",
        "++gamma=3",
        "gamma=4",
        "~gamma",
        "~gamma=1",
        "+extra.depth=2",
        "+extra={a:1}",
        "~extra.a",
    ),
    *("++seed=5", "+seed=6", "+width=64", "++model.steps=3", "~repeats", "~overlap=22", "~overlap=5", "~width"),
    *("~model.qkv_order", "+model.adapters.mine=a", "++hardware.kernels=plain", "+copy=${seed}"),
]


@given(st.lists(st.sampled_from(OVERRIDES), max_size=5))
@settings(max_examples=40)
@example(["+gamma=1", "gamma=4", "++seed=5", "~repeats"])
@example(["+gamma=1", "+gamma=2"])
@example(["+extra={a:1}", "+extra.depth=2", "~extra.a", "~overlap=22"])
def test_composing_gives_what_hydras_own_compose_gives(overrides):
    try:
        with initialize_config_dir(str(ROOT / "conf"), version_base=None):
            expected = OmegaConf.to_container(compose("config", overrides), resolve=True)
    except ConfigCompositionException:
        with pytest.raises(RequestError):
            COMPOSER.settings(overrides)
    else:
        assert COMPOSER.settings(overrides).values == dict(flatten(expected))


def test_no_standard_stage_is_called_with_the_whole_plan_or_the_whole_settings():
    pipelines = ("generate", "decode", "convert", "cache", "report")
    graphs = [build_graph(COMPOSER.settings([f"pipeline={name}"])) for name in pipelines]
    nodes = [node for graph in graphs for node in graph.nodes]
    assert "plan.request" in {source for node in nodes for source in node.reads.values()}
    for node in nodes:
        assert not set(node.reads.values()) & {"plan", "settings", "plan.settings"}, node.name
        assert node.reads.keys() == inspect.signature(node.call).parameters.keys(), node.name


@pytest.mark.parametrize(
    ("given_type", "wanted", "expected"),
    [
        (bool, int, True),
        (int, float, True),
        (int, str | int, True),
        (str | None, str, False),
        (list[int], list[str], False),
        (tuple[int, ...], tuple[int, ...] | None, True),
        (dict[str, int], dict, True),
        (None, int, True),
    ],
)
def test_which_types_fit(given_type, wanted, expected):
    assert fits(given_type, wanted) == expected


def test_every_field_of_a_result_is_defined_in_the_record(run, tmp_path):
    record = run(first_frame=picture(tmp_path / "p.png"), width=32, height=32).record
    assert record.keys() <= Record.__annotations__.keys()


def test_a_dry_run_checks_the_quantizations_options():
    for wrong in ({"hardware": "apple_silicon", "quantization.bits": 5}, {"+quantization.bits": 4}):
        with pytest.raises(h3run.RenderError, match=r"quantization\.bits"):
            h3run.render(settings=wrong | {"dry_run": True})


def test_a_new_field_of_the_config_changes_a_key_only_when_it_is_set():
    @dataclass(frozen=True)
    class Later(TransformerConfig):
        novelty: int = 0

    assert keyed_fields(Later()) == keyed_fields(TransformerConfig()) != keyed_fields(Later(novelty=1))


def test_a_new_setting_changes_a_runs_identity_only_when_it_is_set():
    settings = COMPOSER.settings([])

    @dataclass(frozen=True)
    class Later(type(settings.scheduler)):
        __module__ = type(settings.scheduler).__module__
        novelty: int = 0

    request = resolve_request(settings.request, settings.model, None)
    now, unset, changed = (
        identify(replace(settings, scheduler=s), request) for s in (settings.scheduler, Later(), Later(novelty=1))
    )
    assert now == unset != changed


def test_a_replay_leaves_newer_groups_and_keys_at_their_plain_defaults(tmp_path):
    """The run loses a group and a key, as if it were older than both, and today's hardware option sets both."""
    folder = shutil.copytree(ROOT / "tests/data/release_0_1/stopped", tmp_path / "run")
    for file, lost in (("hydra.yaml", r" +vsa: auto\n"), ("config.yaml", r"vsa:\n( .*\n)+|  fuse_passes: true\n")):
        (folder / ".hydra" / file).write_text(re.sub(lost, "", (folder / ".hydra" / file).read_text()))
    about = folder / ".hydra/hydra.yaml"
    about.write_text(about.read_text().replace("hardware: cpu", "hardware: changed"))
    (tmp_path / "conf/hardware").mkdir(parents=True)
    preset = "# @package _global_\ndefaults: [cpu, _self_, {override /vsa: sol}]\nhardware: {fuse_passes: false}\n"
    (tmp_path / "conf/hardware/changed.yaml").write_text(preset)
    composer = Composer(str(tmp_path / "conf"))
    today, replayed = (
        composer.settings(with_replay([o], composer)) for o in ("hardware=changed", to_override("replay", folder))
    )
    assert (today.attention.name, today.hardware.fuse_passes) == ("sol", False)
    assert (replayed.attention.name, replayed.hardware.fuse_passes, replayed.request.seed) == ("auto", True, 4)


def test_a_lossy_option_brings_its_own_exact_counterpart(run, tmp_path):
    (tmp_path / "conf/scheduler").mkdir(parents=True)
    (tmp_path / "conf/scheduler/hasty.yaml").write_text("defaults: [auto, _self_]\nsteps: 1\nexact: {steps: 2}\n")
    settings = run.settings(scheduler="hasty", reference=True, width=32, height=32)
    result = h3run.render(settings=settings, config_dir=tmp_path / "conf")
    exact = result.output_dir / "references" / result.record["distances"]["reference"]
    assert (result.record["steps"], result_of(exact)["steps"]) == (1, 2)
