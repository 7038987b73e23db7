"""The Flower strategy: one round, from the channel's state to the line of the log."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy
from msgspec import to_builtins

from joulefl.allocator.base import Problem
from joulefl.channel_emulator.local import LocalEmulator
from joulefl.core.errors import JouleflError
from joulefl.core.messages import TrainReply, TrainRequest
from joulefl.core.records import Emulator, State
from joulefl.core.scenario import Scenario
from joulefl.core.settings.run import Targets
from joulefl.server.aggregation import aggregate, read_replies
from joulefl.server.downlink import Downlink
from joulefl.server.evaluation import Evaluation
from joulefl.server.flower_compat import claim_identity
from joulefl.server.model import GlobalModel
from joulefl.server.network.base import Network
from joulefl.server.network.emulated import EmulatedNetwork
from joulefl.server.problem import make_problem
from joulefl.server.roster import Roster
from joulefl.server.round import Allocation, Scores, Uploads
from joulefl.server.runs.record import Round
from joulefl.server.runs.totals import Totals
from joulefl.tasks import make_trainer
from joulefl.tasks.base import Trainer

log = logging.getLogger(__name__)

_POLL_S = 0.05


class NoDevicesError(JouleflError):
    """No device was connected for `run.join_timeout_s`. It is raised between rounds."""


class JouleStrategy(Strategy):
    """Asks the policy who trains and how, and sends each chosen device its own settings.

    The strategy holds the model itself, so it ignores the `arrays` that Flower passes to its methods.
    """

    def __init__(
        self, scenario: Scenario, emulator: Emulator | None = None, trainer: Trainer | None = None
    ) -> None:
        claim_identity()
        self.scenario, self.trainer = scenario, trainer or make_trainer(scenario)
        layout, problem = self.trainer.layout, make_problem(scenario, self.trainer)
        self.roster = Roster(scenario, layout)
        self.allocation = Allocation(_make_network(problem, emulator or LocalEmulator()), self.trainer.metric)
        self.model = GlobalModel(scenario, layout, self.trainer.initial_values())
        self.evaluation = Evaluation(scenario, self.trainer, self.roster)
        self._downlink = Downlink(scenario, layout, self.model.weights, self.model.buffers)

    def summary(self) -> None:
        """Log the settings that matter most."""
        policy, codec, count = (
            self.scenario.policy.name,
            self.scenario.codec.name,
            self.scenario.devices.count,
        )
        log.info("Policy %s, codec %s, %d devices", policy, codec, count)

    def admit(self, grid: Grid, timeout_s: float) -> int:
        """Greet the nodes that are new, and return how many devices are connected."""
        for device, hello in sorted(self.roster.refresh(grid, timeout_s).items()):
            self.allocation.network.join(device, hello)
        return len(self.roster.nodes)

    def wait_for_devices(self, grid: Grid, wanted: int) -> None:
        """Return once `wanted` devices are connected; after `run.join_timeout_s`, any at all will do."""
        settings = self.scenario.run
        # At first, devices load their data before they answer. Later, a newcomer must not stall the rest.
        timeout_s = settings.reply_timeout_s if wanted == 1 and self.roster.nodes else settings.join_timeout_s
        deadline = time.monotonic() + settings.join_timeout_s
        while (connected := self.admit(grid, timeout_s)) < wanted:
            if time.monotonic() < deadline:
                time.sleep(_POLL_S)
            elif connected:
                log.warning(
                    "Going on with %d of %d devices; the others may join at any time", connected, wanted
                )
                return
            else:
                raise NoDevicesError(
                    f"no device was connected for {settings.join_timeout_s:g} s (run.join_timeout_s). "
                    "The run is saved: continue it with --resume"
                )

    def finished(self, last_round: int) -> bool:
        totals = self.allocation.totals
        return totals.rounds >= last_round or (self.scenario.run.stop_at_target and totals.reached)

    def play(self, grid: Grid, last_round: int) -> Iterator[Round]:
        """Yield each round's record, until `last_round` or, with `run.stop_at_target`, the target."""
        wanted = self.scenario.devices.count
        while not self.finished(last_round):
            self.wait_for_devices(grid, wanted)
            wanted, began = 1, time.monotonic()
            yield (record := self.play_round(grid))
            if (pause_s := began + self.scenario.run.slowdown * record.latency_s - time.monotonic()) > 0:
                time.sleep(pause_s)

    def play_round(self, grid: Grid) -> Round:
        """Run the next round with the devices that `admit` has let in."""
        number = self.allocation.totals.rounds + 1
        requests = self.configure_train(number, None, None, grid)  # observe and decide
        uploads = self._step(self._exchange(grid, requests))  # train, decode and step
        self.allocation.charge(uploads)
        return self.allocation.close(self._evaluate(grid, uploads))  # move the queues

    def configure_train(
        self, server_round: int, arrays: ArrayRecord | None, config: ConfigRecord | None, grid: Grid
    ) -> list[Message]:
        """Observe the channel, ask the policy, and return one message for each chosen device."""
        self.allocation.network.prepare(grid, self.roster)
        plan = self.allocation.plan(self.roster.connected(), self._downlink.bits())
        return self._requests(plan.devices.tolist(), whole=False)

    def _exchange(self, grid: Grid, requests: list[Message]) -> list[Message]:
        """Return the replies. A device that has lost its copy of the model is asked again."""
        number, timeout_s = self.allocation.observation.round, self.scenario.run.reply_timeout_s
        replies = list(grid.send_and_receive(requests, timeout=timeout_s)) if requests else []
        if self.scenario.codec.downlink_bits < 32:
            answers = self.roster.answers(replies, TrainReply)
            if stale := sorted(
                d for d, reply in answers if reply.round == number and reply.status == "stale"
            ):
                replies += grid.send_and_receive(self._requests(stale, whole=True), timeout=timeout_s)
        return replies

    def _requests(self, devices: list[int], whole: bool) -> list[Message]:
        plan, number = self.allocation.decision, self.allocation.observation.round
        validation_samples = self.evaluation.samples_for_each(number, plan)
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
        self._step(replies)
        return None, None

    def _step(self, replies: Iterable[Message]) -> Uploads:
        allocation, plan, number = (
            self.allocation,
            self.allocation.decision,
            self.allocation.observation.round,
        )
        good, failures = read_replies(self.roster.senders(replies), number)
        failures |= dict.fromkeys(
            good.keys() & plan.devices[allocation.network.outages(plan)].tolist(), "outage"
        )
        uploads, gradient, buffers = aggregate(allocation.problem, number, plan, good, failures)
        for device in plan.devices.tolist():
            if device in good and good[device].status != "stale":
                self._downlink.confirm(device)
        if gradient is not None:
            self.model.step(gradient, buffers, int(plan.batch[uploads.delivered].sum()))
            self._downlink.publish(self.model.weights, self.model.buffers)
        return uploads

    def _evaluate(self, grid: Grid, uploads: Uploads) -> Scores:
        for device, failure in uploads.failures.items():
            if failure == "error":  # It may have restarted and lost the scenario.
                self.roster.forget(device)
        allocation, evaluation, values = self.allocation, self.evaluation, self.model.scored_values()
        number, targets = allocation.observation.round, allocation.targets
        if evaluation.due_on_server(number):
            estimate, cost_j = evaluation.on_server(number, values, targets)
        else:
            estimate, cost_j = evaluation.from_devices(
                allocation.problem, number, allocation.decision, uploads
            )
        due = evaluation.due(number) and (self.trainer.server_has_data or allocation.network.allows_test())
        return Scores(
            estimate, evaluation.test(grid, values, number, targets, False) if due else None, cost_j
        )

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord | None, config: ConfigRecord | None, grid: Grid
    ) -> list[Message]:
        """Ask every connected device to score the model on its held-out samples."""
        return self.evaluation.requests(self.model.scored_values(), server_round)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        """Pool the devices' scores by their samples."""
        score = self.evaluation.pool(server_round, replies)
        return MetricRecord({"metric": score.value, "samples": score.samples}) if score else None

    def start(  # type: ignore[override]
        self,
        grid: Grid,
        num_rounds: int | None = None,
        on_round: Callable[[dict[str, Any]], None] | None = None,
    ) -> Result:
        """Run inside a Flower app of your own, with no run folder. The model is the scenario's task."""
        result = Result()
        for line in map(to_builtins, self.play(grid, num_rounds or self.scenario.run.rounds)):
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
            "policy": self.allocation.state,
            "totals": self.allocation.totals.state(),
            "targets": self.allocation.targets.model_dump(),
        }

    def restore(self, state: dict[str, State]) -> None:
        self.model.restore(state["model"])
        self._downlink.restore(state["downlink"])
        self.allocation.state = state["policy"]
        self.allocation.totals = Totals.restored(state["totals"])
        self.allocation.targets = Targets(**state["targets"])


def _make_network(problem: Problem, emulator: Emulator) -> Network:
    if problem.scenario.network.real:
        from joulefl.server.network.measured import MeasuredNetwork  # It loads scipy's optimizers.

        return MeasuredNetwork(problem)
    return EmulatedNetwork(problem, emulator)
