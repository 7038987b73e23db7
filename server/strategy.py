"""The Flower strategy: one round, from the channel's state to the line of the log."""

import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from joulefl.allocator import policy_maker
from joulefl.allocator.base import Problem
from joulefl.channel_emulator.local import LocalEmulator
from joulefl.core.messages import TrainReply, TrainRequest
from joulefl.core.records import Decision, Emulator, Feedback, Floats, Observation, State
from joulefl.core.scenario import Scenario
from joulefl.core.settings.run import Targets
from joulefl.server.aggregation import Harvest, aggregate, read_replies
from joulefl.server.callbacks.base import Line
from joulefl.server.downlink import Downlink
from joulefl.server.evaluation import Evaluation
from joulefl.server.flower_compat import claim_identity
from joulefl.server.model import GlobalModel
from joulefl.server.network.emulated import EmulatedMedium
from joulefl.server.problem import make_problem
from joulefl.server.referee import Referee
from joulefl.server.roster import Roster
from joulefl.server.runs.record import cost_fields
from joulefl.server.runs.totals import Totals
from joulefl.tasks import make_trainer
from joulefl.tasks.base import Trainer

if TYPE_CHECKING:
    from joulefl.server.network.measured import MeasuredMedium

log = logging.getLogger(__name__)


@dataclass
class _Round:
    """The round in flight."""

    observation: Observation
    decision: Decision
    downlink_bits: Floats
    harvest: Harvest | None = None


class JouleStrategy(Strategy):
    """Asks the policy who trains and how, and sends each chosen device its own settings.

    The strategy holds the model itself, so it ignores the `arrays` that Flower passes to its methods.
    """

    def __init__(
        self, scenario: Scenario, emulator: Emulator | None = None, trainer: Trainer | None = None
    ) -> None:
        claim_identity()
        self.scenario = scenario
        self.targets = scenario.targets
        """The targets in force. Assign to it to change those of a live run."""
        self.trainer = trainer or make_trainer(scenario)
        self.totals = Totals()
        self.roster = Roster(scenario, self.trainer.layout)
        self.medium = _make_medium(make_problem(scenario, self.trainer), emulator or LocalEmulator())
        self.model = GlobalModel(scenario, self.trainer.layout, self.trainer.initial_values())
        self._downlink = Downlink(scenario, self.trainer.layout, self.model.weights, self.model.buffers)
        self._evaluation = Evaluation(scenario, self.trainer)
        self.referee = Referee(scenario, self.trainer, self.model, self.roster, self._evaluation)
        self._make_policy = policy_maker(scenario.policy.name)
        self._policy = self._make_policy(self.problem)
        self._state = self._policy.start()
        self._round: _Round

    @property
    def problem(self) -> Problem:
        return self.medium.problem

    def summary(self) -> None:
        """Log the settings that matter most."""
        policy, codec, count = self.scenario.policy.name, self.scenario.codec.name, len(self.problem.fleet)
        log.info("Policy %s, codec %s, %d devices", policy, codec, count)

    def admit(self, grid: Grid, timeout_s: float) -> int:
        """Greet the nodes that are new, and return how many devices are connected."""
        for device, hello in sorted(self.roster.refresh(grid, timeout_s).items()):
            self.medium.join(device, hello)
        return len(self.roster.nodes)

    def play_round(self, grid: Grid) -> Line:
        """Run the next round with the devices that `admit` has let in, and return its line of the log."""
        number, timeout_s = self.totals.rounds + 1, self.scenario.run.reply_timeout_s
        requests = self.configure_train(number, None, None, grid)
        replies = list(grid.send_and_receive(requests, timeout=timeout_s)) if requests else []
        if self.scenario.codec.downlink_bits < 32:
            fresh = {d: r for d, r in self.roster.answers(replies, TrainReply) if r.round == number}
            chosen = self._round.decision.devices.tolist()
            if stale := [d for d in chosen if d in fresh and fresh[d].status == "stale"]:
                replies += grid.send_and_receive(self._requests(stale, whole=True), timeout=timeout_s)
        self.aggregate_train(number, replies)
        return self._close_round(grid)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord | None, config: ConfigRecord | None, grid: Grid
    ) -> list[Message]:
        """Observe the channel, ask the policy, and return one message for each chosen device."""
        for change in self.scenario.changes:
            if change.round == server_round:
                new = change.model_dump(include=set(Targets.model_fields), exclude_none=True)
                self.targets = self.targets.model_copy(update=new)
        self.medium.prepare(grid, self.roster)
        if self._policy.problem is not self.problem:
            self._policy = self._make_policy(self.problem)
        online = self.roster.connected() & (self.problem.samples > 0)
        zeros = np.zeros(len(online))
        blank = Observation(server_round, self.totals.time_s, self.targets, online, zeros, zeros)
        downlink_bits = self._downlink.bits()
        observation = self.medium.observe(blank, downlink_bits, self._policy, self._state)
        self._round = _Round(observation, self._policy.decide(observation, self._state), downlink_bits)
        return self._requests(self._round.decision.devices.tolist(), whole=False)

    def _requests(self, devices: list[int], whole: bool) -> list[Message]:
        plan, number = self._round.decision, self._round.observation.round
        validation_samples = self._evaluation.samples_for_each(number, plan)
        messages = []
        for device, slot in zip(devices, np.searchsorted(plan.devices, devices), strict=True):
            request = TrainRequest(
                round=number,
                batch=int(plan.batch[slot]),
                bits=float(plan.bits[slot]),
                freq_hz=float(plan.freq_hz[slot]),
                validation_samples=validation_samples,
                **self._downlink.fields(device, whole),
            )
            messages.append(self.roster.message(device, request, MessageType.TRAIN))
        return messages

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[None, None]:
        """Step the model along the good replies. With none, the model stays as it is."""
        plan = self._round.decision
        good, failures = read_replies(self.roster.senders(replies), server_round)
        failures |= dict.fromkeys(good.keys() & plan.devices[self.medium.outages(plan)].tolist(), "outage")
        harvest = self._round.harvest = aggregate(self.problem, server_round, plan, good, failures)
        for device in plan.devices.tolist():
            if device in good and good[device].status != "stale":
                self._downlink.confirm(device)
        if harvest.gradient is not None:
            self.model.step(harvest.gradient, harvest.buffers, int(plan.batch[harvest.delivered].sum()))
            self._downlink.publish(self.model.weights, self.model.buffers)
        return None, None

    def _close_round(self, grid: Grid) -> Line:
        """Charge the round, measure progress, move the queues."""
        problem, observation, plan = self.problem, self._round.observation, self._round.decision
        harvest, chosen, number = self._round.harvest, plan.devices, observation.round
        assert harvest is not None
        work = problem.work(observation, plan, harvest.delivered, harvest.payload_bits)
        work, bill = self.medium.settle(work, harvest.replies, self.roster.nodes, grid)
        for device, failure in harvest.failures.items():
            if failure == "error":  # It may have restarted and lost the scenario.
                self.roster.forget(device)

        if self._evaluation.due_on_server(number):
            estimate, validation_j = self._evaluation.on_server(
                number, self.model.scored_values(), self.targets
            )
        else:
            estimate, validation_j = self._evaluation.from_devices(problem, number, plan, harvest)
        losses = [math.nan if d in harvest.failures else harvest.replies[d].loss_rms for d in chosen.tolist()]
        feedback = Feedback(bill.latency_s, bill.energy_j, harvest.delivered, np.array(losses), estimate)
        self._state = self._policy.update(observation, plan, feedback, self._state)

        due = self._evaluation.due(number) and (self.trainer.server_has_data or self.medium.allows_test())
        test = self.referee.test(grid, number, self.targets, final=False) if due else None
        line = {
            "round": number,
            "time_s": self.totals.time_s + self.medium.elapsed_s(bill),
            self.trainer.metric_name: test.value if test else None,
            "test_samples": test.samples if test else None,
            "estimate": estimate.value if estimate else None,
            "target": self._evaluation.target(self.targets),
            "latency_limit_s": self.targets.latency_s,
            "validation_energy_j": validation_j,
            "queues": {name: float(self._state[name]) for name in self._policy.queues},
            "online": int(observation.online.sum()),
            **cost_fields(problem, work, bill, harvest, self._round.downlink_bits),
        }
        clock_share = float(np.sum(plan.freq_hz / problem.fleet.freq_max_hz[chosen]))
        self.totals.add(line, self.referee.meets(test, self.targets), clock_share)
        return line

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord | None, config: ConfigRecord | None, grid: Grid
    ) -> list[Message]:
        """Ask every connected device to score the model on its held-out samples."""
        return self.referee.requests(server_round)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        """Pool the devices' scores by their samples."""
        score = self.referee.pool(server_round, replies)
        return MetricRecord({"metric": score.value, "samples": score.samples}) if score else None

    def start(  # type: ignore[override]
        self, grid: Grid, num_rounds: int | None = None, on_round: Callable[[Line], None] | None = None
    ) -> Result:
        """Run inside a Flower app of your own, with no run folder. The model is the scenario's task."""
        from joulefl.server.loop import run_rounds

        result = Result()
        for line in run_rounds(self, grid, num_rounds or self.scenario.run.rounds):
            if on_round:
                on_round(line)
            numbers = {key: value for key, value in line.items() if isinstance(value, float)}
            result.train_metrics_clientapp[line["round"]] = MetricRecord(numbers)  # type: ignore[arg-type]
        tensors = self.trainer.export(self.model.scored_values(), self.model.steps)
        result.arrays = ArrayRecord({name: Array(tensor) for name, tensor in tensors.items()})
        return result

    def state(self) -> dict[str, State]:
        """Return all that a resumed run needs."""
        return {
            "model": self.model.state(),
            "downlink": self._downlink.state(),
            "medium": self.medium.state(),
            "policy": self._state,
            "totals": self.totals.state(),
            "targets": self.targets.model_dump(),
        }

    def restore(self, state: dict[str, State]) -> None:
        self.model.restore(state["model"])
        self._downlink.restore(state["downlink"])
        self.medium.restore(state["medium"])
        self._state = state["policy"]
        self.totals = Totals.restored(state["totals"])
        self.targets = Targets(**state["targets"])


def _make_medium(problem: Problem, emulator: Emulator) -> "EmulatedMedium | MeasuredMedium":
    if problem.scenario.network.real:
        from joulefl.server.network.measured import MeasuredMedium

        return MeasuredMedium(problem)
    return EmulatedMedium(problem, emulator)
