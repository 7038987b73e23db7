"""The Flower strategy: rounds, from the state of the network to the line of the log."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy
from msgspec import to_builtins

from joulefl.allocator.base import Problem
from joulefl.channel_emulator.local import LocalEmulator
from joulefl.core.errors import InputError, JouleflError
from joulefl.core.records import Emulator, State
from joulefl.core.scenario import Scenario
from joulefl.core.settings.run import Targets
from joulefl.server.downlink import Downlink
from joulefl.server.evaluation.evaluator import Evaluator
from joulefl.server.flower_compat import claim_identity
from joulefl.server.model import GlobalModel
from joulefl.server.network.base import Network
from joulefl.server.network.emulated import EmulatedNetwork
from joulefl.server.network.measured import MeasuredNetwork
from joulefl.server.problem import make_problem
from joulefl.server.roster import Roster
from joulefl.server.round import Allocation
from joulefl.server.runs.record import Round, Summary
from joulefl.server.runs.summary import summarize
from joulefl.server.runs.totals import Totals
from joulefl.server.training import Training
from joulefl.tasks import make_trainer
from joulefl.tasks.base import Tensors, Trainer

log = logging.getLogger(__name__)

_POLL_S = 0.05
#: About the sizes of a `Setup` with its scenario, and of a `Hello`, each with the opening of the connection.
_SETUP_BYTES, _HELLO_BYTES = 5700, 1050


class NoDevicesError(JouleflError):
    """No device was connected for `run.join_timeout_s`. It is raised between rounds."""


class JouleStrategy(Strategy):
    """Asks the policy who trains and how, and sends each chosen device its own settings.

    The strategy holds the model itself. It takes the `arrays` of its first round as the model to start from.
    """

    def __init__(
        self, scenario: Scenario, emulator: Emulator | None = None, trainer: Trainer | None = None
    ) -> None:
        claim_identity()
        self.scenario, self.trainer = scenario, trainer or make_trainer(scenario)
        problem, values = make_problem(scenario, self.trainer), self.trainer.initial_values()
        self.roster = Roster(scenario, self.trainer)
        self.allocation = Allocation(_make_network(problem, emulator or LocalEmulator()))
        self.model = GlobalModel(scenario, replace(self.trainer.layout, maps=dict(self.trainer.maps)), values)
        self.downlink = Downlink(
            problem.deltas, scenario.devices.count, self.model.weights, self.model.buffers
        )
        self.training = Training(self.allocation, self.roster, self.model, self.downlink)
        self.evaluator = Evaluator(
            self.allocation, self.trainer, self.model, self.roster, self.downlink, self.training
        )
        self.inputs = self.trainer.inputs
        """What `joulefl export` needs to know of the model's inputs."""
        self._initial_buffers = self.model.buffers
        self._joined: list[int] = []
        self._grid: Grid | None = None
        """That of a round which `configure_train` has opened."""
        self._require_possible(scenario.targets)

    # The round.

    def play_round(self, grid: Grid) -> Round:
        """Run the next round with the devices that `admit` has let in."""
        self._open_round(grid)
        return self._close_round(grid)

    def _open_round(self, grid: Grid) -> None:
        allocation, evaluator = self.allocation, self.evaluator
        allocation.network.count_buffers(int(np.count_nonzero(self.model.buffers != self._initial_buffers)))
        charged = allocation.limits.charge_j > allocation.limits.reserve_j
        for probe in allocation.network.prepare(grid, self.roster, charged):  # 1. Measure real links.
            allocation.book(probe)
        allocation.plan(self.roster.connected(), evaluator.resting)  # 2. Observe the network, and decide.
        self._charge_joining()
        validation_samples = evaluator.estimator.samples_for_each()
        self.training.prepare(validation_samples, evaluator.reserve())  # 3. Code the model.

    def _close_round(self, grid: Grid, replies: Iterable[Message] | None = None) -> Round:
        uploads = self.training.step(grid, replies)  # 4. Send, decode, step and charge.
        scores = self.evaluator.after_round(grid, uploads)  # 5. Score, if that is due.
        return self.allocation.close(uploads, scores)  # 6. Move the queues, and make the record.

    def _charge_joining(self) -> None:
        """A modelled device joins once, however often the process that plays it does."""
        allocation, problem = self.allocation, self.allocation.problem
        joined, self._joined = self._joined, []
        if not (
            joined and problem.header_bits and (allocation.network.is_real or not allocation.totals.rounds)
        ):
            return
        devices = np.intersect1d(problem.admitted(allocation.observation), joined)
        sizes = (8.0 * size + problem.header_bits for size in (_SETUP_BYTES, _HELLO_BYTES))
        exchange = allocation.empty_exchange("join", devices, *sizes)
        affordable = allocation.affordable(exchange).all() and not allocation.exceeded(
            allocation.quote(exchange)
        )
        if len(devices) and affordable:
            allocation.charge(exchange)

    # The run.

    @property
    def finished(self) -> bool:
        return self.evaluator.stopped is not None

    @property
    def totals(self) -> Totals:
        """The rounds, seconds, joules and bytes so far."""
        return self.allocation.totals

    def play(self, grid: Grid) -> Iterator[Round]:
        """Yield each round's record, until the run stops."""
        wanted = self.scenario.devices.count
        while not self.finished:
            self.wait_for_devices(grid, wanted)
            wanted, began = 1, time.monotonic()
            yield (record := self.play_round(grid))
            if (pause_s := began + self.scenario.run.slowdown * record.latency_s - time.monotonic()) > 0:
                time.sleep(pause_s)

    def retarget(self, targets: Targets) -> None:
        """Put other targets in force. A stopped run goes on, unless they are met or it is out of rounds."""
        allocation = self.allocation
        if targets == allocation.targets:
            return
        self._require_possible(targets)
        allocation.retarget(targets)
        if not (self.evaluator.stopped == "target" and allocation.totals.reached) and self._has_rounds_left:
            self.evaluator.reopen()

    @property
    def _has_rounds_left(self) -> bool:
        return self.allocation.totals.rounds < (self.evaluator.last_round or math.inf)

    def _require_possible(self, targets: Targets) -> None:
        metric = self.trainer.metric
        target = metric.target(targets)
        if metric.higher_is_better and target is not None and 0 < 2 * (metric.ceiling or 0) < target:
            raise InputError(
                f"targets.{metric.key} = {target:g}, but a perfect model scores {metric.ceiling:g}. "
                f"For {target:g}%, write {target / 100:g}"
            )

    def admit(self, grid: Grid, timeout_s: float) -> int:
        """Greet the nodes that are new, and return how many devices are connected."""
        for device, hello in sorted(self.roster.refresh(grid, timeout_s).items()):
            self.allocation.network.join(device, hello)
            readings = {key: value for key, value in hello.hardware.items() if isinstance(value, int | float)}
            self.allocation.limits.hear(device, readings)
            self._joined.append(device)
            if hello.samples and not self.trainer.server_has_data:  # The server has no sample to look at.
                self.inputs, self.evaluator.estimator.additive = self.inputs or hello.inputs, hello.additive
                self.model.learn_maps(hello.maps)
            if self.evaluator.resting and not self.finished:
                self.evaluator.reopen()
        return len(self.roster.nodes)

    def wait_for_devices(self, grid: Grid, wanted: int) -> None:
        """Return once `wanted` devices are connected; after `run.join_timeout_s`, any at all will do."""
        run = self.scenario.run
        # At first, devices load their data before they answer. Later, a newcomer must not stall the rest.
        timeout_s = run.reply_timeout_s if wanted == 1 and self.roster.nodes else run.patience_s
        deadline = time.monotonic() + run.patience_s
        while (connected := self.admit(grid, timeout_s)) < wanted:
            if connected and not set(self.roster.awaited()) - self.roster.nodes.keys():
                return
            if time.monotonic() >= deadline:
                if connected:
                    log.warning(
                        "Going on with %d of %d devices; the others may join at any time", connected, wanted
                    )
                    return
                if run.join_timeout_s:
                    raise NoDevicesError(
                        f"no device was connected for {run.join_timeout_s:g} s (run.join_timeout_s). "
                        "The run is saved: continue it with --resume"
                    )
                log.warning("No device is connected. Waiting for one")
                wanted, deadline = 1, math.inf
            time.sleep(_POLL_S)

    def result(self) -> Summary:
        """Return the content of `summary.json`."""
        now = self.allocation
        return summarize(now.totals, self.scenario, now.targets, now.metric, self.evaluator.verdict())

    def tensors(self) -> Tensors:
        """Return the model that the run keeps, or the present one while the run is still going."""
        kept = self.evaluator.result()
        return self.trainer.export(kept.values, kept.steps)

    def state(self) -> dict[str, State]:
        """Return all that a resumed run needs."""
        allocation = self.allocation
        own = {
            "policy": allocation.state,
            "totals": allocation.totals.state(),
            "targets": allocation.targets.model_dump(),
        }
        parts = {name: part.state() for name, part in self._parts().items()}
        return own | parts | self.evaluator.state() | {"clocks": allocation.clocks}

    def restore(self, state: dict[str, State]) -> None:
        """Take up a stored run. Any part but the model, the totals and the targets may be missing."""
        allocation = self.allocation
        allocation.totals, allocation.targets = Totals.restored(state["totals"]), Targets(**state["targets"])
        allocation.state = state.get("policy", allocation.state)
        allocation.clocks = state.get("clocks", allocation.clocks)
        for name in self._parts().keys() & state.keys():
            self._parts()[name].restore(state[name])
        if "evaluator" in state:
            self.evaluator.restore(state)
        stopped = self.evaluator.stopped
        if allocation.totals.reached and self.scenario.run.stop_at_target:
            self.evaluator.stopped = stopped or "target"
        elif not self._has_rounds_left:
            self.evaluator.stopped = stopped or "rounds"
        elif stopped in ("rounds", "target"):
            self.evaluator.stopped = None

    def _parts(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "downlink": self.downlink,
            "guard": self.training.guard,
            "variates": self.training.variates,
            "limits": self.allocation.limits,
        }

    # Flower's own interface.

    def summary(self) -> None:
        """Log the settings that matter most."""
        scenario = self.scenario
        log.info(
            "Policy %s, codec %s, %d devices",
            scenario.policy.name,
            scenario.codec.name,
            scenario.devices.count,
        )

    def configure_train(
        self, server_round: int, arrays: ArrayRecord | None, config: ConfigRecord | None, grid: Grid
    ) -> list[Message]:
        """Observe the network, ask the policy, and return one message for each chosen device."""
        first = not self.allocation.totals.rounds
        self._start_from(arrays if first else None)
        self._grid = None if self.finished else grid
        if self.finished:
            return []
        self.wait_for_devices(grid, self.scenario.devices.count if first else 1)
        self._open_round(grid)
        return self.training.messages()

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Step along the good replies and close the round. Return the model, and the round's figures."""
        figures = _figures(self._close_round(self._grid, replies)) if self._grid else None
        return self._arrays(), figures

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord | None, config: ConfigRecord | None, grid: Grid
    ) -> list[Message]:
        """Ask for nothing: a round tests the model itself, when that is worth its cost."""
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        return None

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord | None = None,
        num_rounds: int | None = None,
        timeout: float | None = None,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
        on_round: Callable[[dict[str, Any]], None] | None = None,
    ) -> Result:
        """Run inside a Flower app of your own, with no run folder. The model is the scenario's task.

        The scenario takes the place of `timeout` and the two configs. `on_round` gets each line of the log.
        """
        self._start_from(initial_arrays)
        self.evaluator.last_round = num_rounds or self.evaluator.last_round
        result = Result()

        def evaluate(number: int) -> None:
            if evaluate_fn and (metrics := evaluate_fn(number, self._arrays())) is not None:
                result.evaluate_metrics_serverapp[number] = metrics

        evaluate(0)
        for record in self.play(grid):
            if on_round:
                on_round(to_builtins(record))
            result.train_metrics_clientapp[record.round] = _figures(record)
            evaluate(record.round)
        result.arrays = self._arrays()
        return result

    def _start_from(self, arrays: ArrayRecord | None) -> None:
        if arrays:
            try:
                self.model.start_from(
                    self.trainer.values_of({name: each.numpy() for name, each in arrays.items()})
                )
            except ValueError as error:
                raise InputError(
                    f"the initial arrays are not those of the scenario's model: {error}"
                ) from None

    def _arrays(self) -> ArrayRecord:
        return ArrayRecord({name: Array(tensor) for name, tensor in self.tensors().items()})


def _figures(record: Round) -> MetricRecord:
    return MetricRecord(
        {key: value for key, value in to_builtins(record).items() if isinstance(value, float)}
    )


def _make_network(problem: Problem, emulator: Emulator) -> Network:
    if problem.scenario.network.real:
        return MeasuredNetwork(problem)
    return EmulatedNetwork(problem, emulator)
