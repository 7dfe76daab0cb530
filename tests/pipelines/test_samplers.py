"""These tests hold `res_multistep` to a plain statement of it, and stop and resume it."""

import math

import pytest
from diffusers import MiniMaxH3Scheduler

from components.cache import memo
from components.h3.schedule import Schedule
from tests.pipelines.test_long_runs import stop_at
from tests.support import oracle
from tests.support.checkpoints import transformer_tensors
from tests.support.dialects import plain_lora, random_pairs
from tests.support.runs import BACKENDS, SMALL, distance_from_clip, identical, latents_of

pytestmark = pytest.mark.usefixtures("known_prompts")
TINY = {"width": 32, "height": 32}
RES = {"scheduler__sampler": "res_multistep", "scheduler__steps": 5, **TINY}


def res_step(scheduler, velocity, timestep, sample, **options):
    """Takes the place of the step of diffusers' scheduler, with the coefficients as the paper writes them."""
    predictions = vars(scheduler).setdefault("predictions", [])
    index, sigmas = len(predictions), scheduler.sigmas.tolist()
    sigma, next_sigma = sigmas[index : index + 2]
    predictions.append(sample + sigma * velocity)
    if index == 0 or next_sigma == 0:
        return (sample + (sigma - next_sigma) * velocity,)
    h = math.log(sigma / next_sigma)
    c2 = math.log(sigma / sigmas[index - 1]) / h
    phi1 = math.expm1(-h) / -h
    phi2 = (phi1 - 1) / -h
    return (math.exp(-h) * sample + h * ((phi1 - phi2 / c2) * predictions[-1] + phi2 / c2 * predictions[-2]),)


@pytest.fixture(scope="module")
def expected(base_model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MiniMaxH3Scheduler, "step", res_step)
        return oracle.generate(oracle.load_pipeline(base_model), SMALL | TINY, steps=5)


@pytest.mark.parametrize("hardware", BACKENDS)
def test_it_matches_the_oracle_after_a_stop_and_euler_does_not_take_its_steps(run, expected, monkeypatch, hardware):
    monkeypatch.setattr(memo, "SLOW_STEP_SECONDS", 0)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        stop_at(patch, hardware, 2, SystemExit())
        run(hardware=hardware, **RES)
    steps = stop_at(monkeypatch, hardware, None, None)
    assert distance_from_clip(run.latents(hardware=hardware, scheduler__steps=5, **TINY), expected) > 1e-3
    distance = distance_from_clip(run.latents(hardware=hardware, **RES), expected)
    assert distance < 1e-4
    assert steps == [0, 1, 2, 3, 4, 2, 3, 4]


@pytest.mark.parametrize("hardware", BACKENDS)
def test_it_resumes_exactly_with_a_step_cache_and_previews(run, monkeypatch, hardware):
    request = {"hardware": hardware, "step_cache": "schedule", "step_cache__computed": [0, 2, 4], **RES}
    whole = run(preview=True, **request)
    assert whole.record["skipped_steps"] == [1, 3]
    assert (whole.output_dir / "preview.png").exists()
    monkeypatch.setattr(memo, "SLOW_STEP_SECONDS", 0)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        stop_at(patch, hardware, 3, SystemExit())
        run(**request)
    steps = stop_at(monkeypatch, hardware, None, None)
    assert identical(run.latents(**request), latents_of(whole))
    assert steps == [2, 3, 4]


def test_the_preset_plans_20_forwards_and_a_distilled_adapter_is_refused(run, base_model, tmp_path):
    assert run(experiment="base_20_steps", dry_run=True).record["steps"] == 20
    file = plain_lora(tmp_path / "a.safetensors", random_pairs(transformer_tensors(base_model)))
    refusal = run.refusal(experiment="base_20_steps", adapter="lora", adapter__path=file, adapter__recipe="pika")
    assert "not trained for scheduler.sampler=res_multistep" in refusal
    assert "res_multistep" in run.refusal(scheduler__sampler="heun")


def test_eulers_text_in_cache_keys_stays_as_it_was():
    text = "Schedule(positions=(1.0,), video_shift=12.0, audio_shift=3.0, renoise=False, given_sound=False)"
    assert repr(Schedule((1.0,), 12.0, 3.0)) == text
