"""A few of the benchmark's requests, so that a regression in prompting, keyframes or sync fails the suite."""

import numpy as np
import pytest

import h3run
from benchmarks.mini_quality import FAST, MINI, Trial, median_gap
from benchmarks.windows import Films, held_out_requests, holds
from tools.train_mini import judge, world


@pytest.fixture(scope="module")
def trial(tmp_path_factory: pytest.TempPathFactory) -> Trial:
    return Trial(tmp_path_factory.mktemp("clips"), count=3)


def test_the_prompt_chooses_the_scene(trial: Trial) -> None:
    drawn = [(judge.ball_colour(clip), *judge.scenery(clip)) for clip in trial.clips(MINI)]
    assert drawn == [(scene.ball, scene.ground, scene.sky) for scene in trial.scenes]


def test_each_bounce_sounds_on_time_and_at_its_pitch(trial: Trial) -> None:
    clips = trial.clips(MINI)
    assert median_gap(clips, clips) <= 2
    assert median_gap(clips, clips[1:] + clips[:1]) > 2, "the measure must tell a clip's own sound from another's"
    assert [judge.pitch_colour(clip) for clip in clips] == [scene.ball for scene in trial.scenes]


def test_the_sparse_student_holds_a_first_frame(trial: Trial) -> None:
    held = trial.likeness(trial.clips(FAST, "first_frame"), "first_frame")
    assert held >= 25
    assert held >= trial.likeness(trial.clips(FAST), "first_frame") + 6


def test_a_first_frame_chooses_the_colours_that_the_prompt_leaves_open(trial: Trial) -> None:
    clips = trial.clips(MINI, "first_frame", "A ball bouncing")
    assert trial.likeness(clips, "first_frame") >= 25
    assert trial.colour(clips) == 100


def test_the_ball_flies_on_across_most_joins(tmp_path):
    with h3run.Session({"model": "mini_long"}) as session:
        render = Films(session, tmp_path).frames
        films = [render(prompt=prompt, seed=seed, windows=2) for prompt, seed in held_out_requests(5)]
    assert sum(map(holds, films)) >= 3
    cuts = [np.concatenate([film[: world.FRAMES]] * 2) for film in films]
    assert not any(map(holds, cuts)), "the measure must tell a join from a cut"
