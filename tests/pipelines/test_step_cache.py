"""Step caches, against diffusers' pipeline with a plain statement of each rule around its blocks."""

import pytest
import torch

from tests.support import oracle
from tests.support.runs import BACKENDS, SMALL, UNDECODED, distance_from_clip, identical, latents_of

pytestmark = pytest.mark.usefixtures("known_prompts")
REQUEST, STEPS = SMALL | {"width": 32, "height": 32}, 10
VIDEO_ROWS, AUDIO_ROWS = 7, 74


class Reusing(torch.nn.Module):
    def __init__(self, blocks, computed=None, threshold=None):
        super().__init__()
        self.blocks, self.computed, self.threshold = blocks, computed, threshold
        self.step, self.skipped = -1, []

    def forward(self, hidden_states, *arguments, **options):
        self.step += 1
        x, blocks, skip = hidden_states, list(self.blocks), 0 < self.step < STEPS - 1
        if self.computed:
            skip, residual = skip and self.step not in self.computed, None
        else:
            x = blocks.pop(0)(x, *arguments, **options)
            residual = (x - hidden_states)[0]
            skip = skip and self.step >= 2 and self.skipped[-2:] != [self.step - 2, self.step - 1]
            for rows in (slice(-VIDEO_ROWS, None), slice(-VIDEO_ROWS - AUDIO_ROWS, -VIDEO_ROWS)):
                skip = (
                    skip and (residual - self.first)[rows].abs().sum() / self.first[rows].abs().sum() < self.threshold
                )
        if skip:
            self.skipped.append(self.step)
            return x + self.rest
        entering = x
        for block in blocks:
            x = block(x, *arguments, **options)
        self.first, self.rest = residual, x - entering
        return x


RULES = {
    "schedule": ({"computed": [1, 4, 5]}, {"computed": [1, 4, 5]}),
    "first_block": ({"threshold": 0.2}, {"threshold": 0.2, "warm_up_steps": 2, "max_skips": 2}),
}


@pytest.mark.parametrize("name", RULES)
def test_skipped_steps_follow_the_rule_on_both_back_ends(run, base_model, name):
    pipeline, (rule, keys) = oracle.load_pipeline(base_model), RULES[name]
    stack = Reusing(pipeline.transformer.transformer_blocks, **rule)
    pipeline.transformer.transformer_blocks = torch.nn.ModuleList([stack])
    expected = oracle.generate(pipeline, REQUEST, STEPS)
    assert 0 < len(stack.skipped) < STEPS - 2
    for hardware in BACKENDS:
        own = {f"step_cache__{key}": value for key, value in keys.items()}
        result = run(hardware=hardware, step_cache=name, model__steps=STEPS, **REQUEST, **own, **UNDECODED)
        assert result.record["skipped_steps"] == stack.skipped
        assert distance_from_clip(latents_of(result), expected) < 1e-4
        assert any("about 50 steps" in warning for warning in result.record["warnings"])


@pytest.mark.parametrize("hardware", BACKENDS)
def test_at_a_threshold_of_zero_the_result_is_that_of_no_cache(run, hardware):
    request = {"hardware": hardware, "model__steps": 7, **REQUEST}
    assert identical(run.latents(step_cache="first_block", step_cache__threshold=0, **request), run.latents(**request))


def test_the_default_list_is_the_published_one_and_the_exact_run_leaves_it_out(run):
    record = run(step_cache="schedule", model__steps=49, reference=True, **REQUEST).record
    assert set(range(49)) - set(record["skipped_steps"]) == {*range(15), 16, 18, 20, 22, 24, 32, 40, 48}
    assert record["distances"]["video_latent"] > 0
    assert not any("about 50 steps" in warning for warning in record["warnings"])
