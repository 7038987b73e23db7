"""When a test on the devices is due."""

import pytest

from joulefl.core.metric import Metric
from joulefl.core.records import Score
from joulefl.core.settings.run import Targets
from joulefl.server.evaluation.schedule import Schedule

ACCURACY, ERROR = Metric(ceiling=1.0), Metric("error", higher_is_better=False, ceiling=0.0)


def rounds_until_due(schedule, estimate, metric, target):
    """Each round costs a joule, as a test does."""
    for rounds in range(1, 1000):
        schedule.trained(1.0)
        schedule.estimated(Score(estimate, 10_000), metric)
        if schedule.is_test_due(1.0, metric, Targets(accuracy=target)):
            return rounds
    return None


def test_the_first_test_waits_for_estimates_near_the_target():
    assert rounds_until_due(Schedule(), 0.36, ACCURACY, 0.4) is None
    assert rounds_until_due(Schedule(), 0.38, ACCURACY, 0.4) == 1


@pytest.mark.parametrize(("metric", "target", "score"), [(ACCURACY, 0.875, 0.75), (ERROR, 0.125, 0.25)])
def test_twice_the_error_is_tested_again_at_four_times_the_work_whatever_the_estimates(metric, target, score):
    schedule = Schedule(work_j=25.0, trained_rounds=25, trend=metric.sign * 0.5)
    schedule.scored(0.0, score, metric)
    assert rounds_until_due(schedule, 0.5, metric, target) == 75
