import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from joulefl.tasks.shortcuts import mean_if_met, sampled_mean


@given(st.integers(1, 300), st.floats(0.05, 1), st.floats(-1, 3), st.integers(0, 99))
def test_scoring_the_hardest_first_gives_the_plain_answer_in_any_order(count, target, skill, seed):
    margins, remembered = np.random.default_rng(seed).normal(skill, size=(2, count))
    score = mean_if_met((margins > 0).__getitem__, remembered, target, 1)
    accuracy = np.mean(margins > 0)
    assert (score and score.value) == (accuracy if accuracy >= target else None)


@pytest.mark.parametrize("target", [0.8, 0.9, 0.97])
def test_a_model_exactly_on_target_is_stopped_early_under_once_in_a_thousand(target):
    margins, generator = np.arange(2000) < round(2000 * target), np.random.default_rng(0)
    scores = [sampled_mean(generator.permutation(margins).__getitem__, 2000, target) for _ in range(3000)]
    assert sum(score.samples < 2000 for score in scores) <= 2


def test_a_plain_miss_takes_few_samples():
    margins = np.random.default_rng(0).random(2000) < 0.6
    score = sampled_mean(margins.__getitem__, 2000, 0.9)
    assert (score.samples, score.value) == (128, margins[:128].mean())
