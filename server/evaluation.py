"""Measure progress: the estimate that a policy sees, and the test metric that it never does."""

from collections.abc import Iterable

import numpy as np
from flwr.app import Message, MessageType
from flwr.serverapp import Grid

from joulefl.allocator.base import Problem
from joulefl.core import cost
from joulefl.core.messages import TestReply, TestRequest, to_bytes
from joulefl.core.records import Decision, Score, Vector
from joulefl.core.scenario import Scenario
from joulefl.core.settings.run import Targets
from joulefl.server.roster import Roster
from joulefl.server.round import Uploads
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

    def __init__(self, scenario: Scenario, trainer: Trainer, roster: Roster) -> None:
        self._scenario, self._trainer, self._roster = scenario, trainer, roster
        self._settings = scenario.evaluation
        on_server = self._settings.source == "server"
        self._source = "clients" if on_server and not trainer.server_has_data else self._settings.source
        self._full_test: tuple[int, Score] | None = None

    def due(self, round_number: int) -> bool:
        return self._settings.every_rounds > 0 and round_number % self._settings.every_rounds == 0

    def samples_for_each(self, round_number: int, decision: Decision) -> int:
        """Return the fresh samples that each chosen device is to score."""
        if self._source != "clients" or not self.due(round_number) or not len(decision.devices):
            return 0
        return -(-self._settings.validation_samples // len(decision.devices))

    def from_devices(
        self, problem: Problem, round_number: int, plan: Decision, uploads: Uploads
    ) -> tuple[Score | None, float]:
        """Return the estimate in the replies, if there is one, and its energy at the chosen clocks."""
        fresh = self.samples_for_each(round_number, plan)
        if not fresh and self._source != "training":
            return None, 0.0
        good = zip(
            plan.devices[uploads.delivered].tolist(), plan.batch[uploads.delivered].tolist(), strict=True
        )
        score = pooled(Score(uploads.replies[device].metric, fresh or batch) for device, batch in good)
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

    def test(self, grid: Grid, values: Vector, number: int, targets: Targets, final: bool) -> Score | None:
        """Return the test metric, or None if it is not finite. The `final` one uses all the test samples."""
        metric = self._trainer.metric
        if final and self._full_test and self._full_test[0] == number:
            return self._full_test[1]
        if self._trainer.server_has_data:
            score = pooled([self._trainer.test(values, number, None if final else metric.target(targets))])
        else:
            timeout_s = self._scenario.run.reply_timeout_s
            score = self.pool(number, grid.send_and_receive(self.requests(values, number), timeout=timeout_s))
        if score and metric.meets(score.value, targets):  # A test stops early only on a miss.
            self._full_test = number, score
        return score

    def requests(self, values: Vector, round_number: int) -> list[Message]:
        """Ask every connected device for its share of the test samples."""
        samples = -(-self._settings.test_samples // self._scenario.devices.count)
        request = TestRequest(round=round_number, samples=samples, values=to_bytes(values))
        return [self._roster.message(device, request, MessageType.EVALUATE) for device in self._roster.nodes]

    def pool(self, round_number: int, replies: Iterable[Message]) -> Score | None:
        """Pool the devices' scores by their samples, in the fleet's order."""
        answers = sorted(dict(self._roster.answers(replies, TestReply)).items())
        return pooled(
            Score(reply.metric, reply.samples) for _, reply in answers if reply.round == round_number
        )
