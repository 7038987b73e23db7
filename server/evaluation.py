"""Measure progress: the estimate that a policy sees, and the test metric that it never does."""

from collections.abc import Iterable

import numpy as np

from joulefl.allocator.base import Problem
from joulefl.core import cost
from joulefl.core.records import Decision, Score, Vector
from joulefl.core.scenario import Scenario
from joulefl.core.settings.run import Targets
from joulefl.server.aggregation import Harvest
from joulefl.tasks.base import Trainer

#: A forward pass's share of the cycles of a gradient.
FORWARD_SHARE = 1 / 3
#: Past this a metric counts as not finite, so that sums of metrics stay finite.
_MOST_METRIC = 1e30


def pooled(scores: Iterable[Score | None]) -> Score | None:
    """Return the mean of the finite scores, weighted by their samples."""
    usable = [score for score in scores if score and score.samples and abs(score.value) < _MOST_METRIC]
    samples = sum(score.samples for score in usable)
    return Score(sum(score.value * score.samples for score in usable) / samples, samples) if usable else None


class Evaluation:
    """When to evaluate, who does it, and what it costs."""

    def __init__(self, scenario: Scenario, trainer: Trainer) -> None:
        self._scenario, self._trainer = scenario, trainer
        self._settings = scenario.evaluation
        on_server = self._settings.source == "server"
        self._source = "clients" if on_server and not trainer.server_has_data else self._settings.source
        self._lower_is_better = trainer.metric_name == "msd_db"

    def due(self, round_number: int) -> bool:
        return self._settings.every_rounds > 0 and round_number % self._settings.every_rounds == 0

    def target(self, targets: Targets) -> float:
        return targets.msd_db if self._lower_is_better else targets.accuracy

    def meets(self, score: Score, targets: Targets) -> bool:
        return score.value <= targets.msd_db if self._lower_is_better else score.value >= targets.accuracy

    def samples_for_each(self, round_number: int, decision: Decision) -> int:
        """Return the fresh samples that each chosen device is to score."""
        if self._source != "clients" or not self.due(round_number) or not len(decision.devices):
            return 0
        return -(-self._settings.validation_samples // len(decision.devices))

    def from_devices(
        self, problem: Problem, round_number: int, plan: Decision, harvest: Harvest
    ) -> tuple[Score | None, float]:
        """Return the estimate in the replies, if there is one, and its energy at the chosen clocks."""
        fresh = self.samples_for_each(round_number, plan)
        if not fresh and self._source != "training":
            return None, 0.0
        good = zip(
            plan.devices[harvest.delivered].tolist(), plan.batch[harvest.delivered].tolist(), strict=True
        )
        score = pooled(Score(harvest.replies[device].metric, fresh or batch) for device, batch in good)
        cycles = fresh * FORWARD_SHARE * problem.cycles_per_sample[plan.devices]
        return score, float(
            np.sum(cost.cpu_energy_j(problem.fleet.kappa[plan.devices], cycles, plan.freq_hz))
        )

    def on_server(self, round_number: int, values: Vector, targets: Targets) -> tuple[Score | None, float]:
        """Return the server's estimate, and its energy at the slowest clock that ends before the next."""
        score = self._trainer.validate(values, round_number)
        if score is None:
            return None, 0.0
        server = self._scenario.server
        cycles = score.samples * FORWARD_SHARE * self._trainer.cycles_per_sample
        wanted_hz = cycles / (self._settings.every_rounds * targets.latency_s)
        freq_hz = min(max(wanted_hz, server.freq_min_hz), server.freq_max_hz)
        return pooled([score]), cost.cpu_energy_j(server.kappa, cycles, freq_hz)

    def due_on_server(self, round_number: int) -> bool:
        return self._source == "server" and self.due(round_number)
