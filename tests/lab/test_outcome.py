"""Means, intervals and the frontier."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_up_runs import BEST, MISSED, summary
from scipy import stats

from joulefl.lab.outcome import Mean, mean_of, paired_ratio, summarise
from joulefl.lab.report.sweep_plots import frontier
from joulefl.lab.sweep.plan import Variant
from joulefl.lab.sweep.results import Row


def test_the_interval_of_signed_values_is_students():
    values = [-2.1, -2.9, 1.7, -3.4, -2.2]
    mean = mean_of(values)
    assert (mean.low, mean.high) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval(0.95))


@given(st.lists(st.floats(1e-6, 1e6), min_size=2, max_size=6))
def test_the_interval_of_joules_holds_their_mean_and_stays_above_zero(values):
    mean = mean_of(values)
    assert 0 < mean.low <= mean.value <= mean.high
    assert "-" not in str(mean).replace("e-", "")


@pytest.mark.parametrize("seeds", [3, 10])
def test_the_interval_of_joules_covers_the_true_mean_95_times_in_100(seeds):
    trials, spread = 2000, 0.3
    means = map(mean_of, np.random.default_rng(0).lognormal(0, spread, (trials, seeds)).tolist())
    covered = np.mean([mean.low <= np.exp(spread**2 / 2) <= mean.high for mean in means])
    assert covered == pytest.approx(0.95, abs=4 * (0.95 * 0.05 / trials) ** 0.5)


@given(st.lists(st.integers(0, 1000), min_size=2, max_size=6))
def test_the_interval_of_accuracies_holds_their_mean_and_stays_between_0_and_1(right):
    final = summarise([summary(test_accuracy=count / 1000) for count in right]).final
    assert 0 <= final.low <= final.value <= final.high <= 1


def test_the_interval_of_close_accuracies_is_students():
    scores = [0.902, 0.911, 0.907, 0.899, 0.905]
    final = summarise([summary(test_accuracy=score) for score in scores]).final
    students = stats.ttest_1samp(scores, 0).confidence_interval(0.95)
    assert (final.low, final.high) == pytest.approx(students, abs=2e-4)


def test_a_ratio_is_a_paired_t_test_of_logarithms_on_the_seeds_that_both_have():
    tops, bottoms = {0: 2.2, 1: 19.0, 2: 7.0, 3: 1.0}, {2: 3.0, 1: 10.0, 0: 1.0, 4: 5.0}
    test = stats.ttest_rel(np.log([2.2, 19, 7]), np.log([1, 10, 3]))
    ratio = paired_ratio(tops, bottoms)
    assert ratio.count == 3
    assert ratio.value == pytest.approx(stats.gmean([2.2, 1.9, 7 / 3]))
    assert [ratio.low, ratio.high] == pytest.approx(np.exp(test.confidence_interval(0.95)))


@pytest.mark.parametrize(
    ("mean", "text"),
    [
        (mean_of([]), "–"),
        (mean_of([None, 2.5]), "2.50"),
        (Mean(2.614, 10, 2.322, 2.942), "2.61 [2.32, 2.94]"),
        (Mean(1234.4, 10, 1179.1, 1292.3), "1,234 [1,179, 1,292]"),
        (Mean(-0.01234, 10, -0.0134, -0.0112), "-0.0123 [-0.0134, -0.0112]"),
        (Mean(2.62, 2, 0.004, 1716.0), "2.62 [0.00400, 1,716]"),
    ],
)
def test_a_mean_is_written_to_three_digits(mean, text):
    assert str(mean) == text


def test_a_run_that_missed_counts_with_all_that_it_spent():
    outcome = summarise([summary(), summary(in_time=False), summary(**MISSED, energy_j=10.0, time_s=6.0)])
    assert (outcome.runs, outcome.reached, outcome.in_time) == (3, 2, 1)
    assert (outcome.energy_j.value, outcome.time_s.value) == (5.0, 3.0)
    assert not outcome.all_reached


def test_a_run_that_asks_for_the_best_model_misses_nothing():
    outcome = summarise([summary(**BEST)])
    assert (outcome.missed, outcome.energy_j.value, outcome.parts_j["test"].value) == (0, 4.0, 0.5)


@given(st.lists(st.tuples(st.integers(1, 6), st.integers(1, 6), st.booleans()), unique=True, max_size=10))
def test_the_frontier_is_what_nothing_beats(points):
    variant, rows = Variant(folder="x", settings={}, codec="none"), []
    for time_s, energy_j, reached in points:
        run = summary(time_to_target_s=time_s, energy_to_target_j=energy_j) if reached else summary(**MISSED)
        rows.append(Row(variant, {0: run}, summarise([run]), {}))
    sure = {(time_s, energy_j) for time_s, energy_j, reached in points if reached}
    unbeaten = [p for p in sorted(sure) if not any(q[0] <= p[0] and q[1] <= p[1] for q in sure - {p})]
    assert [(row.outcome.time_s.value, row.outcome.energy_j.value) for row in frontier(rows)] == unbeaten
