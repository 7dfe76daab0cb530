"""Published names get their recipes, and whatever would have to be guessed is refused."""

import json
from pathlib import Path

import pytest
import torch

from components.h3.schedule import uniform
from components.system.errors import RequestError, ResourceError
from components.weights.adapters.adapter import open_adapter
from components.weights.adapters.merging import MergedTensor
from components.weights.adapters.settings import AdapterLayer
from components.weights.sources.address import locate
from components.weights.sources.location import Local
from components.weights.sources.recipes import looks_distilled, rows_in, shipped_table, table_with
from components.weights.sources.transformer_source import open_transformer
from pipelines.planning import choices
from tests.support.checkpoints import transformer_tensors
from tests.support.dialects import dialects, plain_lora, random_pairs, save_adapter, write_dialect
from tests.support.runs import UNDECODED, identical, in_process, latents_of, picture, result_of

TINY = {"width": 32, "height": 32}
PUBLISHED = {  # the forwards, the two shifts, and whether it re-noises
    "pika_h3_flex_fl2va_v1_bf16": (6, 12, 3, True),
    "pika_h3_flex_ref2va_v1_bf16": (6, 12, 3, True),
    "Pika-H3-Flex/ref2va/adapter": (6, 12, 3, True),
    "pika_h3_flex_turbo_4step_fl2va_lite_r32": (4, 6, 3, False),
    "pika_h3_flex_turbo_8step_hd_fl2va": (8, 6, 3, False),
    "pika_h3_flex_turbo_2step_draft_ref2va": (2, 12, 3, False),
    "pika_h3_flex_turbo_8step_hd_ref2va": (8, 12, 3, False),
    "minimax_h3_fl2v_turbo_4step_v0.1_768p_sla_bf16": (4, 6, 3, False),
    "minimax_h3_ref2v_turbo_8step_v1.1_768p_bf16": (8, 12, 3, False),
    "minimax_h3_ref2v_turbo_4step_v1.0_768p_comfyui_bf16": (4, 12, 3, False),
    "minimax_h3_fl2v_turbo_8step_v1.1_768p_bf16": (8, 6, 3, False),
    "minimax_h3_fl2v_turbo_4step_v1.3_768p_bf16": (4, 6, 3, False),
    "minimax_h3_fl2v_turbo_8step_v1.2_768p_bf16": (8, 12, 3, False),
    "dmad_minimax_h3_4step_full_critic_comfyui": (4, 12, 2, True),
    "pdmd_2NFE_lora/lora_model_0": (2, 12, 3, False),
    "minimax_h3_pdmd_4nfe_comfyui": (4, 12, 3, False),
    "minimax_h3_lightx2v_fl2v_turbo_4step_alpha16_v0.1": (4, 12, 3, False),
    "minimax_h3_lightx2v_fl2v_turbo_4step_alpha128_v1.0_768p_bf16": (4, 6, 3, False),
    "minimax_h3_lightx2v_fl2v_turbo_8step_alpha8_v1.0_bf16": (8, 12, 3, False),
    "minimax_h3_fl2v_lightx2v_turbo_4step_v0.1_comfy": (4, 12, 3, False),
    "minimax_h3_larryvrh_v4_step600_ema": (8, 12, 3, False),
    "minimax_h3_taomate_3step_lora": (3, 12, 3, False),
}
UNKNOWN = ["joyfox_fl2va_4step_lora", "H3-Lightning", "x_6-Steps", "h3-turbo/adapter_model", "fl2v_turbo_8step_v1.21"]
ORDINARY = ["ink_2000steps", "ink_rank32_step500", "turbocharger", "turbo/ink_000001500"]


@pytest.fixture(scope="module")
def pairs(base_model):
    return random_pairs(transformer_tensors(base_model))


@pytest.fixture(scope="module")
def base(base_model):
    return open_transformer(Local(base_model / "transformer"), "auto")


def lora(file, **settings):
    return {"adapter": "lora", "adapter.path": file, **TINY, **settings}


def opened(file, base, **settings):
    return open_adapter(AdapterLayer(str(file), **settings), base.config, offline=False)


def updates(adapter, base):
    shapes = base.config.shapes()
    return {name: MergedTensor(name, shapes[name], base.checkpoint(), [adapter], "cpu").whole() for name in shapes}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_name_brings_its_schedule_and_no_alpha(base, pairs, tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    adapter = opened(plain_lora(tmp_path / f"{name}.safetensors", pairs), base)
    schedule = adapter.recipe.schedule
    assert (schedule.steps, schedule.video_shift, schedule.audio_shift, schedule.renoise) == PUBLISHED[name]
    assert (adapter.guesses, adapter.pairs["blocks.0.fc2.weight"][0].scale) == ((), 1)


@pytest.mark.parametrize("name", UNKNOWN + ORDINARY)
def test_other_names_have_no_recipe(name):
    file = Local(Path(f"/loras/{name}.safetensors"))
    assert shipped_table().find(file, "adapter", {}) is None
    assert looks_distilled(file, {}) == (name in UNKNOWN)


def test_an_unknown_few_step_name_is_refused_until_it_is_settled(run, base_model, pairs, tmp_path):
    def steps(**settings):
        return run(dry_run=True, **settings).record["steps"]

    invented = plain_lora(tmp_path / "joyfox_4step.safetensors", pairs)
    assert all(key in run.refusal(**lora(invented)) for key in ("adapter.recipe", "scheduler.steps"))
    assert steps(**lora(invented, adapter__recipe="none")) == 2
    assert steps(**lora(invented, adapter__recipe="dmad")) == 4
    assert steps(**lora(invented, scheduler__steps=5)) == 5
    assert steps(**lora(plain_lora(tmp_path / "ink.safetensors", pairs))) == 2
    assert "Choose from none, " in run.refusal(**lora(invented, adapter__recipe="tubro"))
    assert "second pass" in run.refusal(**lora(invented.rename(tmp_path / "open_h3_regenerate_2k_lora.safetensors")))

    (tmp_path / "h3-fused-turbo").symlink_to(base_model / "transformer")
    assert "scheduler.steps" in run.refusal(model__transformer=tmp_path / "h3-fused-turbo")
    assert steps(model__transformer=tmp_path / "h3-fused-turbo", scheduler__steps=4) == 4


def test_a_recipe_that_a_known_file_would_overrule_is_refused(run, pairs, tmp_path):
    file = plain_lora(tmp_path / "pika_h3_flex_turbo_8step_fl2va.safetensors", pairs)
    assert "adapter.recipe=dmad" in run.refusal(**lora(file, adapter__recipe="dmad"))
    assert run(dry_run=True, **lora(file, adapter__recipe="pika_turbo")).record["steps"] == 8
    assert run(dry_run=True, **lora(file, adapter="turbo_lora_4step")).record["steps"] == 8
    assert "adapter.recipe=dmad" in run.refusal(**lora(file, adapter="turbo_lora_4step", adapter__recipe="dmad"))


def test_a_refusal_says_where_the_key_of_a_listed_adapter_goes(run, pairs, tmp_path):
    entry = {"path": str(plain_lora(tmp_path / "ink_4step.safetensors", pairs))}
    assert "'extra_adapters=[{path: " in run.refusal(extra_adapters=[entry])
    assert "its entry of adapter.layers" in run.refusal(adapter="stack", adapter__layers=[entry])
    assert run(dry_run=True, extra_adapters=[entry | {"recipe": "none"}]).record["steps"] == 2


@pytest.mark.usefixtures("known_prompts")
def test_a_replay_is_not_excused_for_references_that_its_run_did_not_have(run, tmp_path):
    first = run(model__task="FL2VA", **TINY, **UNDECODED)
    references = f"references=[{picture(tmp_path / 'p.png')}]"
    assert in_process(f"replay={first.output_dir}", references, "dry_run=true", f"output_dir={tmp_path / 'b'}") == 2
    assert "model.task=Ref2VA" in result_of(tmp_path / "b")["error"]["message"]


@pytest.mark.parametrize(
    ("dialect", "metadata", "key", "value"),
    [
        ("lightx2v", {}, "alpha", 2),
        ("peft", {}, "alpha", 2),
        ("taomate", {}, "alpha", 2),
        ("diffusers_metadata", {"lora_scale": "0.5"}, "alpha", 2),
        ("diffsynth", {}, "qkv_order", "interleaved"),
        ("simpletuner_last_save", {"modelspec.architecture": "minimaxh3-fl2va/lora"}, "swiglu_order", "value_first"),
    ],
)
def test_what_a_file_leaves_open_names_the_key_that_settles_it(base, pairs, tmp_path, dialect, metadata, key, value):
    file = save_adapter(tmp_path / "a.safetensors", dialects(pairs)[dialect][0], **metadata)
    (finding,) = opened(file, base).guesses
    assert f"adapter.{key}" in finding
    told, plain = opened(file, base, **{key: value}), opened(plain_lora(tmp_path / "b.safetensors", pairs), base)
    assert told.guesses == ()
    torch.testing.assert_close(updates(told, base), updates(plain, base))


def test_a_published_name_settles_the_rows_or_the_alpha(base, pairs, tmp_path):
    flashgen = save_adapter(tmp_path / "h3_4step_lora_flashgen_v1.0.safetensors", dialects(pairs)["diffsynth"][0])
    pika = save_adapter(tmp_path / "pika_h3_flex_fl2va_v1_bf16.safetensors", dialects(pairs)["lightx2v"][0])
    assert opened(flashgen, base).guesses == opened(pika, base).guesses == ()


def test_gate_first_rows_and_underscores_made_dots(base, pairs, tmp_path):
    expected = updates(opened(plain_lora(tmp_path / "plain.safetensors", pairs), base), base)
    unflagged = save_adapter(tmp_path / "a.safetensors", dialects(pairs)["simpletuner_gate_first"][0])
    torch.testing.assert_close(updates(opened(unflagged, base, alpha=2, swiglu_order="gate_first"), base), expected)
    dotted = {
        key.replace("_proj", ".proj").replace("token_refiner", "token.refiner"): tensor
        for key, tensor in dialects(pairs)["ai_toolkit"][0].items()
    }
    torch.testing.assert_close(updates(opened(save_adapter(tmp_path / "b.safetensors", dotted), base), base), expected)


@pytest.mark.usefixtures("known_prompts")
def test_a_replay_keeps_what_its_run_guessed(run, pairs, tmp_path, monkeypatch):
    file = write_dialect(tmp_path, "diffsynth", pairs).rename(tmp_path / "dmad_h3_4step.safetensors")
    with monkeypatch.context() as patch:  # as when the name was not known, and the row order was guessed
        patch.delitem(shipped_table().rows, "dmad")
        patch.setattr(choices, "refuse_guesses", lambda *arguments: None)
        patch.setattr(choices, "_require_known_schedule", lambda *arguments: None)
        first = run(**lora(file), **UNDECODED)
    record = result_of(Path(first.output_dir))
    record["resolved"].pop("renoise", None)
    Path(first.output_dir, "result.json").write_text(json.dumps(record))
    assert "adapter.qkv_order" in run.refusal(**lora(file))

    replay = [f"replay={first.output_dir}", "pipeline.stages.decode_audio=null", "pipeline.stages.decode_video=null"]
    assert in_process(*replay, f"output_dir={tmp_path / 'again'}") == 0
    assert identical(latents_of(tmp_path / "again"), latents_of(first))
    other = file.with_name("other.safetensors")
    other.write_bytes(file.read_bytes())
    assert in_process(*replay, f"output_dir={tmp_path / 'other'}", f"adapter.path={other}") == 2


def test_references_are_refused_where_they_would_not_be_read(run, tmp_path):
    released = {"hardware": "h100", "dry_run": True, "references": [picture(tmp_path / "p.png")]}
    student = {"model.path": "hf://FastVideo/FastVideo-FastH3-8-Step-V2", **released}
    assert "model.task=Ref2VA" in run.refusal(**student)
    in_a_shot = {"references": None, "shot_list": [{"references": [str(tmp_path / "p.png")]}]}
    assert "model.task=Ref2VA" in run.refusal(**student | in_a_shot)
    assert run(model__task="Ref2VA", **student).record["steps"] == 8
    on_base = {"model.path": "hf://MiniMaxAI/MiniMax-H3", "adapter": "fasth3_vsa", **released}
    assert "adapter=turbo_lora" in run.refusal(**on_base)


def test_a_users_table_goes_before_the_shipped_one(tmp_path):
    (tmp_path / "recipes.yaml").write_text("joyfox: {names: [JoyFox], steps: 5}\ndmad: {names: [dmad], steps: 6}\n")
    table = table_with(rows_in(tmp_path))
    for name, steps in (("joyfox_turbo_flashgen", 5), ("dmad_h3_4step", 6), ("minimax_h3_turbo_v4", 8)):
        row = table.find(Local(tmp_path / f"{name}.safetensors"), "adapter", {})
        assert row.recipe(name).schedule.positions == uniform(steps)


def test_the_plan_follows_a_users_table_and_says_so(base_model, pairs, tmp_path, capsys):
    (tmp_path / "recipes.yaml").write_text("joyfox: {names: [joyfox], steps: 5, source: its model card}")
    file = plain_lora(tmp_path / "joyfox_5step.safetensors", pairs)
    words = [f"model.path={base_model}", "adapter=lora", f"adapter.path={file}", "dry_run=true"]
    assert in_process("--config-dir", tmp_path, *words, f"output_dir={tmp_path / 'out'}") == 0
    printed = capsys.readouterr().out
    assert "5 forwards" in printed
    assert "following its model card" in printed


@pytest.fixture
def joyfox(base_model, pairs, tmp_path, known_prompts):
    """Writes a user's table with a row for an adapter, and returns the words of a command that uses both."""
    (tmp_path / "recipes.yaml").write_text("joyfox: {names: [joyfox], steps: 1, alpha: 8}")
    file = plain_lora(tmp_path / "joyfox.safetensors", pairs)
    weights = [f"model.path={base_model}", "adapter=lora", f"adapter.path={file}"]
    return [*weights, "width=32", "height=32", "frames=22", "overlap=5", "--config-dir", tmp_path]


def test_a_run_hands_the_users_rows_on_to_its_replay_and_its_continuation(joyfox, tmp_path):
    undecoded = [f"{key}=null" for key in UNDECODED]
    assert in_process(*undecoded, f"output_dir={tmp_path / 'first'}", *joyfox) == 0
    (tmp_path / "recipes.yaml").write_text("joyfox: {names: [joyfox], steps: 3, alpha: 2}")
    for name, flags in {"edited": ["--config-dir", tmp_path], "left_out": []}.items():
        assert in_process(*flags, f"replay={tmp_path / 'first'}", *undecoded, f"output_dir={tmp_path / name}") == 0
        assert identical(latents_of(tmp_path / name), latents_of(tmp_path / "first"))
    assert in_process(f"continue_from={tmp_path / 'left_out'}", "dry_run=true", f"output_dir={tmp_path / 'on'}") == 0
    assert result_of(tmp_path / "on")["steps"] == 1


def test_a_sweep_is_resumed_only_if_the_rows_for_its_weights_are_as_they_were(joyfox, tmp_path, capsys):
    sweep, table = ["-m", "scores=none", f"output_dir={tmp_path / 'sweep'}", *joyfox], tmp_path / "recipes.yaml"
    assert in_process(*sweep) == 0
    table.write_text(table.read_text() + "\nanother: {names: [another], steps: 2}")
    assert in_process(*sweep) == 0
    table.write_text(table.read_text().replace("alpha: 8", "alpha: 2"))
    assert in_process(*sweep) == 2
    assert "another recipe" in capsys.readouterr().err


@pytest.mark.parametrize(
    "row", ["{step: 4}", "{steps: '4'}", "{names: ['(']}", "{rungs: [1, 2]}", "{steps: 2, rungs: [9]}", "4"]
)
def test_a_slip_in_a_users_table_names_its_row(tmp_path, row):
    (tmp_path / "recipes.yaml").write_text(f"mine: {row}")
    with pytest.raises(RequestError, match=r"recipes\.yaml: mine"):
        rows_in(tmp_path)


@pytest.mark.parametrize(
    ("address", "revision"),
    [
        ("hf://models/owner/repo/a b/x.safetensors", "main"),
        ("owner/repo@refs/pr/3/a b/x.safetensors", "refs/pr/3"),
        ("https://huggingface.co/owner/repo/resolve/v1.0/a%20b/x.safetensors?download=true", "v1.0"),
        ("https://hf.co/owner/repo/blob/refs%2Fpr%2F3/a%20b/x.safetensors", "refs/pr/3"),
    ],
)
def test_addresses_as_people_paste_them(address, revision):
    file = locate(address, "adapter.path")
    assert (str(file), file.source.revision) == ("owner/repo/a b/x.safetensors", revision)


def test_another_sites_address_is_not_taken_for_the_hubs():
    with pytest.raises(ResourceError, match="does not exist"):
        locate("https://example.org/owner/repo/resolve/main/x.safetensors", "adapter.path")
