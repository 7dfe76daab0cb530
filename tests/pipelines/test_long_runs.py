"""What makes a slow machine bearable: its plan, previews, drafts, and going on after a stop."""

import re
import shlex

import numpy as np
import pytest
from PIL import Image

import h3run
from components.backends.mlx import transformer as mlx_transformer
from components.backends.torch import transformer as torch_transformer
from components.cache import memo
from components.media.mp4 import read_frames
from tests.support.checkpoints import transformer_tensors
from tests.support.dialects import plain_lora, random_pairs
from tests.support.runs import BACKENDS, ROOT, identical, in_process, latents_of, result_of
from tests.support.tiny_decoder import plain_tiny_decode, write_tiny_decoder

pytestmark = pytest.mark.usefixtures("known_prompts")
TINY = {"width": 32, "height": 32}
PREDICTORS = {"cpu": torch_transformer.Predictor, "mlx_cpu": mlx_transformer.Predictor}
MAC = (
    "hardware=apple_silicon",
    f"first_frame={ROOT / 'bundled/sample.png'}",
    "width=832",
    "height=480",
    "dry_run=true",
)


def psnr(actual, expected):
    return 10 * np.log10(255**2 / np.mean((actual.astype(float) - expected) ** 2))


def test_the_compact_model_meets_the_disk_targets(capfd):
    assert in_process(*MAC, "model=fasth3_v2_compact") == 0
    plan = capfd.readouterr().out
    download, cache = (float(re.search(rf"{kind} ([\d.]+) GiB", plan)[1]) * 2**30 for kind in ("download", "cache"))
    source = float(re.search(r"([\d.]+) GiB .*fasth3_8step", plan)[1]) * 2**30
    assert 30e9 < download <= 60e9
    assert download + cache <= 80e9
    assert download + cache - source <= 45e9
    assert in_process(*MAC) == 0
    assert "model=fasth3_v2_compact" in capfd.readouterr().out


def test_a_24_gb_mac_is_told_what_keeps_the_transformer_in_memory(capfd):
    assert in_process(*MAC, "model=fasth3_v2_compact", "hardware.memory_gib=16") == 0
    assert "quantization=int4 would keep the transformer in memory" in capfd.readouterr().out
    assert in_process(*MAC, "model=fasth3_v2_compact", "hardware.memory_gib=16", "quantization=int4") == 0
    assert "transformer staged" in capfd.readouterr().out


def test_the_last_preview_of_the_bundled_model_resembles_its_clip(tmp_path):
    events, settings = [], {"adapter": "turbo_lora_4step", "preview": True}
    result = h3run.render(settings=settings, output_dir=tmp_path / "run", on_progress=events.append)
    previews = [(event["done"], event["message"]) for event in events if event["event"] == "preview"]
    assert previews == [(done, str(tmp_path / "run/preview.png")) for done in (1, 2, 3, 4)]
    assert any(event["remaining"] for event in events if event["stage"] == "denoise")

    frames = np.stack(list(read_frames(result.video_path))).astype(float)
    count, height, width = frames.shape[:3]
    small = frames.reshape(count, height // 16, 16, width // 16, 16, 3).mean((2, 4))
    latents = np.split(small, np.cumsum([1, 4, 4, 4, 4] * count))[: latents_of(result)["video"].shape[1]]
    chosen = np.linspace(0, len(latents) - 1, 6).round().astype(int)
    expected = np.concatenate([latents[index].mean(0) for index in chosen], axis=1)
    assert psnr(np.array(Image.open(tmp_path / "run/preview.png"))[::4, ::4], expected) >= 25


@pytest.mark.parametrize("hardware", BACKENDS)
def test_a_draft_with_previews_has_the_same_latents_and_is_decoded_in_full_later(run, tmp_path, hardware):
    file, plain = write_tiny_decoder(tmp_path / "taeh3.safetensors"), run(hardware=hardware, **TINY)
    draft = run(hardware=hardware, preview=True, decoder="tiny", decoder__path=file, **TINY)
    assert identical(latents_of(draft), latents_of(plain))
    assert (draft.output_dir / "preview.png").exists()
    grey = [np.stack(list(read_frames(own.video_path))).mean(-1) for own in (draft, plain)]
    expected = np.asarray(plain_tiny_decode(file, latents_of(draft)["video"].numpy())).mean(-1)
    assert psnr(grey[0], expected) > psnr(grey[1], expected) + 6

    settings = {"pipeline": "decode", "replay": draft.output_dir, "decoder": "full"}
    full = h3run.render(settings=settings, output_dir=tmp_path / "full")
    assert full.video_path.read_bytes() == plain.video_path.read_bytes()


def test_a_run_that_is_decoded_again_reports_its_own_decoder_and_none_of_the_drafts_scores(run, tmp_path):
    file = write_tiny_decoder(tmp_path / "taeh3.safetensors")
    draft = run(decoder="tiny", decoder__path=file, scores="basic", reference=True, **TINY)
    assert {"scores", "distances"} <= draft.record.keys()
    settings = {"pipeline": "decode", "replay": draft.output_dir}
    full = h3run.render(settings=settings, output_dir=tmp_path / "full").record
    assert not {"scores", "score_directions", "distances"} & full.keys()
    assert full["choices"] == draft.record["choices"] | {"decoder": "full"}
    assert "decoder.path" not in full["settings"] and "tiny" not in full["kernels"]["decoder"]
    assert (full["steps"], full["step_seconds"]) == (draft.record["steps"], draft.record["step_seconds"])


def stop_at(patch, hardware, stop, error):
    """Returns the steps that are run."""
    steps, real = [], PREDICTORS[hardware].heads

    def heads(predictor, x, step):
        if step == stop:
            raise error
        steps.append(step)
        return real(predictor, x, step)

    patch.setattr(PREDICTORS[hardware], "heads", heads)
    return steps


@pytest.mark.parametrize("hardware", BACKENDS)
@pytest.mark.parametrize("renoise", [False, True])
def test_a_run_killed_at_each_step_goes_on_to_the_same_latents(
    run, base_model, tmp_path, monkeypatch, hardware, renoise
):
    file = plain_lora(tmp_path / "a.safetensors", random_pairs(transformer_tensors(base_model)))
    request = {"hardware": hardware, **TINY}
    request |= {"adapter": "lora", "adapter__path": file, "adapter__recipe": "pika"} if renoise else {"model__steps": 3}
    whole = run(**request)
    monkeypatch.setattr(memo, "SLOW_STEP_SECONDS", 0)
    for stop in range(1, whole.record["steps"]):
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            steps = stop_at(patch, hardware, stop, SystemExit())  # which nothing catches
            run(**request)
        assert steps == [stop - 1]
    assert identical(run.latents(**request | {"seed": 8}), run.latents(**request | {"seed": 8, "cache_dir": tmp_path}))
    steps = stop_at(monkeypatch, hardware, None, None)
    assert identical(run.latents(**request), latents_of(whole))
    assert steps == [whole.record["steps"] - 1]
    assert not list((tmp_path / "cache/steps").glob("[!.]*"))


def test_the_watchdog_exits_3_with_advice_and_a_command_that_goes_on(run, tmp_path, monkeypatch, capfd):
    error = RuntimeError(
        "[METAL] Command buffer execution failed: Impacting Interactivity "
        "(0000000e:kIOGPUCommandBufferCallbackErrorImpactingInteractivity)"
    )
    settings = run.settings(hardware="mlx_cpu", output_dir=tmp_path / "run", **TINY)
    monkeypatch.setattr(memo, "SLOW_STEP_SECONDS", 0)
    with monkeypatch.context() as patch:
        stop_at(patch, "mlx_cpu", 1, error)
        assert in_process(*(f"{key}={value}" for key, value in settings.items())) == 3
    assert "display" in capfd.readouterr().err
    steps = stop_at(monkeypatch, "mlx_cpu", None, None)
    command = result_of(tmp_path / "run")["error"]["message"].rpartition(": ")[2]
    assert in_process(*shlex.split(command)[1:]) == 0
    assert steps == [1]
    assert identical(latents_of(tmp_path / "run"), run.latents(hardware="mlx_cpu", **TINY))
