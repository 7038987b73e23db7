"""Score one model on held-out data, wherever that data is."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from flwr.serverapp import Grid
from msgspec import convert, to_builtins

from joulefl.core.deltas import WHOLE, checksum
from joulefl.core.messages import ModelRequest, TestReply, TestRequest
from joulefl.core.records import Exchange, Ints, Score, State, Tally, Vector
from joulefl.server.downlink import Downlink, Transfer
from joulefl.server.evaluation.estimate import checked, finite, validation_on_server
from joulefl.server.model import GlobalModel
from joulefl.server.replies import Replies
from joulefl.server.roster import Roster
from joulefl.server.round import Allocation, Quote, among
from joulefl.tasks.base import Trainer

#: The validation samples that choose the best model: when that is the goal, and when it is the fallback.
_SELECTION_SAMPLES_BEST, _SELECTION_SAMPLES = 2000, 1000
#: The model that devices score is off by at most this share of the optimizer's own noise.
_TOLERANCE = 0.25
#: The bits a weight that a test is taken to need before there has been one.
_GUESSED_WIDTH = 5.0


@dataclass
class Candidate:
    """A model that may become the run's result, and what is known of it."""

    transfer: Transfer
    buffers: Vector
    steps: int
    round: int
    validation: Score | None = None
    test: Score | None = None
    validations: dict[int, Tally] = field(default_factory=dict)
    tests: dict[int, Tally] = field(default_factory=dict)
    """By device, where the devices hold the data."""

    @property
    def values(self) -> Vector:
        return np.concatenate([self.transfer.weights, self.buffers])

    def state(self) -> State:
        transfer = self.transfer
        arrays = {
            "weights": transfer.weights,
            "buffers": self.buffers,
            "delta": np.frombuffer(transfer.delta, "u1"),
        }
        scores = to_builtins((self.validation, self.test, self.validations, self.tests), str_keys=True)
        route = {"width": transfer.width, "base": transfer.base}
        return arrays | route | {"steps": self.steps, "round": self.round, "scores": scores}

    @classmethod
    def restored(cls, state: State) -> "Candidate":
        kinds = tuple[Score | None, Score | None, dict[int, Tally], dict[int, Tally]]
        weights, scores = state["weights"], convert(state["scores"], kinds, str_keys=True)
        transfer = Transfer(
            weights, checksum(weights), state["width"], state["base"], state["delta"].tobytes()
        )
        return cls(transfer, state["buffers"], state["steps"], state["round"], *scores)


class Scoring(ABC):
    """Each method that scores also charges the round for it."""

    def __init__(self, allocation: Allocation, trainer: Trainer, model: GlobalModel) -> None:
        self._allocation, self._trainer, self._model = allocation, trainer, model

    @property
    def _selection_samples(self) -> int:
        return _SELECTION_SAMPLES_BEST if self._allocation.targets.best else _SELECTION_SAMPLES

    def candidate(self) -> Candidate:
        """Return the present model as it will be scored."""
        return self.exact_candidate()

    def exact_candidate(self) -> Candidate:
        """Return the present model, without the codec's error."""
        model, number = self._model, self._allocation.totals.rounds + 1
        return Candidate(Transfer(model.average, checksum(model.average)), model.buffers, model.steps, number)

    @abstractmethod
    def cost(self, since_s: float) -> Quote:
        """Return about what `score` costs, if it was last called so long ago."""

    @abstractmethod
    def score(self, grid: Grid, candidate: Candidate, since_s: float, final: bool) -> None:
        """Fill in what can be had now of a candidate's scores."""

    def lacking(self, candidate: Candidate) -> list[int]:
        """Return the devices that its test still needs."""
        return []

    def validation(self, candidate: Candidate, devices: Collection[int]) -> float | None:
        """Return its validation score, on some devices if they hold the data."""
        return candidate.validation.value if candidate.validation else None


class ServerScoring(Scoring):
    """Validation runs beside the rounds. The test is the experimenter's instrument, and is free."""

    def _exchange(self, samples: int, since_s: float) -> Exchange:
        return validation_on_server(self._allocation, self._trainer, samples, since_s)

    def cost(self, since_s: float) -> Quote:
        return self._allocation.quote(self._exchange(self._selection_samples, since_s))

    def score(self, grid: Grid, candidate: Candidate, since_s: float, final: bool) -> None:
        allocation = self._allocation
        if allocation.exceeded(self.cost(since_s)):
            return
        if (score := self._trainer.validate(candidate.values, 0, self._selection_samples)) is not None:
            allocation.book(allocation.background_charge(self._exchange(score.samples, since_s)))
            candidate.validation = finite(score)


class DeviceScoring(Scoring):
    """Every device gets the very same weights, and sends back only the metric's state."""

    def __init__(
        self, allocation: Allocation, trainer: Trainer, model: GlobalModel, roster: Roster, downlink: Downlink
    ) -> None:
        super().__init__(allocation, trainer, model)
        self._roster, self._downlink = roster, downlink
        self.last_cost: Quote | None = None

    def candidate(self) -> Candidate:
        candidate, model = self.exact_candidate(), self._model
        tolerance = _TOLERANCE * model.noise_norm * self._allocation.problem.scenario.codec.charge_downlink
        transfer = self._downlink.for_scoring(model.average, model.steps, tolerance, self._roster.awaited())
        return replace(candidate, transfer=transfer)

    def cost(self, since_s: float) -> Quote:
        if self.last_cost is None:
            allocation, devices = self._allocation, np.array(sorted(self._roster.nodes), dtype=np.int64)
            width = _GUESSED_WIDTH if allocation.problem.scenario.codec.charge_downlink else WHOLE
            devices = self._reachable(devices.tolist())
            widths = np.full(len(devices), width)
            exchange = self._exchange("test", devices, widths, allocation.problem.download_bits(widths))
            self._note_cost(exchange)
        return self.last_cost or Quote()

    def _note_cost(self, exchange: Exchange) -> None:
        allocation, devices = self._allocation, exchange.plan.devices
        if len(devices):
            self.last_cost = allocation.quote(exchange) * (len(self._roster.nodes) / len(devices))
            energy_j = allocation.problem.bill(allocation.observation, exchange).device_energy_j
            allocation.limits.reserve_j[devices] = 2 * energy_j

    def lacking(self, candidate: Candidate) -> list[int]:
        return [device for device in self._roster.awaited() if device not in candidate.tests]

    def validation(self, candidate: Candidate, devices: Collection[int]) -> float | None:
        score = finite(self._merged(candidate.validations, devices))
        return score.value if score else None

    def _merged(self, tallies: Mapping[int, Tally], devices: Collection[int]) -> Score:
        return self._trainer.score(self._trainer.merge(tallies[device] for device in sorted(devices)))

    def score(self, grid: Grid, candidate: Candidate, since_s: float, final: bool) -> None:
        asked = [device for device in self._roster.nodes if device not in candidate.tests]
        purpose = "validation" if self._allocation.targets.best and not final else "test"
        for device, reply in self._ask(grid, candidate, self._reachable(asked), purpose, final).items():
            validation = checked(self._trainer, reply.tally_samples, reply.tally)
            test = checked(self._trainer, reply.test_samples, reply.test_tally)
            if reply.status == "ok" and validation and test:
                candidate.validations[device], candidate.tests[device] = validation, test
        candidate.validation = finite(self._merged(candidate.validations, candidate.validations))
        candidate.test = finite(self._merged(candidate.tests, candidate.tests))

    def deliver(self, grid: Grid, candidate: Candidate) -> None:
        """Leave the final model on each device that wants it."""
        wanting = [device for device in self._roster.nodes if self._roster.hellos[device].saves_model]
        self._ask(grid, candidate, np.array(sorted(wanting), dtype=np.int64), "delivery", final=True)

    def _reachable(self, devices: list[int]) -> Ints:
        allocation = self._allocation
        return np.intersect1d(allocation.problem.admitted(allocation.observation), devices).astype(np.int64)

    def _sizes(self, devices: Ints) -> Ints:
        """Return each device's validation samples, then its test samples. Caps keep their proportions."""
        hellos, cap = self._roster.hellos, self._allocation.problem.scenario.evaluation.test_samples
        sizes = np.array(
            [(hello.validation_samples, hello.test_samples) for hello in hellos.values()], dtype=float
        )
        shares = np.minimum([self._selection_samples, cap or math.inf] / np.maximum(sizes.sum(axis=0), 1), 1)
        own = [
            (hellos[device].validation_samples, hellos[device].test_samples) for device in devices.tolist()
        ]
        return np.ceil(np.reshape(own, (-1, 2)) * shares).astype(np.int64).T

    def _exchange(
        self, purpose: str, devices: Ints, widths: np.ndarray, download_bits: np.ndarray
    ) -> Exchange:
        problem = self._allocation.problem
        validation, test = self._sizes(devices) * (purpose != "delivery")
        exchange = self._allocation.empty_exchange(
            purpose, devices, download_bits, 16 * self._roster.tally_bytes + problem.header_bits
        )
        codec_cycles = problem.receive_cycles(devices, widths) * (widths > 0)
        validation_cycles = problem.scoring_cycles(devices, validation)
        return replace(
            exchange,
            plan=replace(exchange.plan, downlink_bits=widths),
            cycles=codec_cycles + validation_cycles + problem.scoring_cycles(devices, test),
            codec_cycles=codec_cycles,
            validation_cycles=validation_cycles,
            server_cycles=float(problem.send_cycles(np.unique(widths[widths > 0])).sum()),
        )

    def _ask(
        self, grid: Grid, candidate: Candidate, devices: Ints, purpose: str, final: bool
    ) -> dict[int, TestReply]:
        allocation, problem, scoring = self._allocation, self._allocation.problem, purpose != "delivery"
        if not len(devices):
            return {}
        routes = {device: self._downlink.route(device, candidate.transfer) for device in devices.tolist()}
        buffers, capped = self._downlink.packed(candidate.buffers), problem.scenario.evaluation.test_samples
        widths, sizes = np.array([(route.width, route.size_bytes) for route in routes.values()]).T
        exchange = self._exchange(purpose, devices, widths, 8 * (sizes + len(buffers)) + problem.header_bits)
        if scoring:
            self._note_cost(exchange)
        exchange = among(exchange, allocation.affordable(exchange, reserves=0 if final else 1))
        devices = exchange.plan.devices
        # On a real network a stall can use up what was set aside. The run must still end with its result.
        is_owed = final and allocation.network.is_real
        too_dear = len(devices) and allocation.exceeded(allocation.quote(exchange) * (1 if final else 2))
        if not len(devices) or (too_dear and not is_owed):
            return {}
        sent: dict[int, tuple[ModelRequest, Transfer]] = {}
        for device, freq_hz, validation, test in zip(
            devices.tolist(),
            exchange.plan.freq_hz.tolist(),
            *(self._sizes(devices) * scoring).tolist(),
            strict=True,
        ):
            request = TestRequest(
                round=allocation.observation.round,
                version=candidate.steps,
                freq_hz=freq_hz,
                buffers=buffers,
                validation_samples=validation,
                test_samples=test if capped or not scoring else None,
                save=not scoring,
                **routes[device].fields,
            )
            sent[device] = request, routes[device]
        timeout_s = allocation.network.timeout_s(allocation.observation, exchange)
        replies = Replies(TestReply).collect(grid, self._roster, sent, timeout_s)
        up_bits, down_bits = exchange.uplink_bits.copy(), replies.downlink_bits(exchange, allocation.network)
        for slot, device in enumerate(sent):
            if device in replies.good:
                self._downlink.scored(device, candidate.transfer)
                up_bits[slot] = 8 * replies.good[device].payload_bytes + problem.header_bits
        exchange = replace(exchange, uplink_bits=up_bits, downlink_bits=down_bits)
        allocation.charge(exchange, replies.readings, replies.failures)
        return replies.good
