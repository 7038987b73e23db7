"""Means, intervals and the frontier."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_up_runs import summary
from scipy import stats

from joulefl.lab.outcome import Mean, mean_of, summarise
from joulefl.lab.report.sweep import frontier
from joulefl.lab.sweep.plan import Variant
from joulefl.lab.sweep.results import Row

MISSED = {"reached": False, "in_time": False, "time_to_target_s": None, "energy_to_target_j": None}


def test_the_interval_is_students():
    values = [2.1, 2.9, 1.7, 3.4, 2.2]
    low, high = stats.ttest_1samp(values, 0).confidence_interval(0.95)
    mean = mean_of(values)
    assert (mean.value - mean.margin, mean.value + mean.margin) == pytest.approx((low, high))


@pytest.mark.parametrize(
    ("mean", "text"),
    [
        (mean_of([]), "–"),
        (mean_of([None, 2.5]), "2.50"),
        (Mean(2.614, 0.309, 10), "2.61 ± 0.31"),
        (Mean(1234.4, 56.7, 10), "1,234 ± 57"),
        (Mean(-0.01234, 0.0011, 10), "-0.0123 ± 0.0011"),
    ],
)
def test_a_mean_is_written_to_three_digits(mean, text):
    assert str(mean) == text


def test_a_run_that_missed_counts_with_all_that_it_spent():
    outcome = summarise([summary(), summary(in_time=False), summary(**MISSED, energy_j=10.0, time_s=6.0)])
    assert (outcome.runs, outcome.reached, outcome.in_time) == (3, 2, 1)
    assert (outcome.energy_j.value, outcome.time_s.value) == (5.0, 3.0)
    assert not outcome.all_reached


@given(st.lists(st.tuples(st.integers(1, 6), st.integers(1, 6), st.booleans()), unique=True, max_size=10))
def test_the_frontier_is_what_nothing_beats(points):
    variant, rows = Variant(folder="x", settings={}, codec="none"), []
    for time_s, energy_j, reached in points:
        run = summary(time_to_target_s=time_s, energy_to_target_j=energy_j) if reached else summary(**MISSED)
        rows.append(Row(variant, {0: run}, summarise([run])))
    sure = {(time_s, energy_j) for time_s, energy_j, reached in points if reached}
    unbeaten = [p for p in sorted(sure) if not any(q[0] <= p[0] and q[1] <= p[1] for q in sure - {p})]
    assert [(row.outcome.time_s.value, row.outcome.energy_j.value) for row in frontier(rows)] == unbeaten
