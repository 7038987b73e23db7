"""Algorithm 1 of the journal paper: allocation from the closed forms of a strongly convex task."""

import math

import numpy as np

from joulefl.allocator.base import Problem
from joulefl.allocator.paper.base import Lyapunov
from joulefl.allocator.paper.curvature import SteadyState, Terms, contraction, steady_error
from joulefl.allocator.paper.prices import Choice, Prices
from joulefl.allocator.paper.queues import clip
from joulefl.core.errors import InputError
from joulefl.core.records import Decision, Feedback, Floats, Ints, Observation, State
from joulefl.core.settings.run import Targets

#: The paper's ᾱ, for a scenario that sets no `targets.rate`.
DEFAULT_RATE = 0.99
#: Adaptive steps: of ln Q for an error of twice the target, and of Y, in devices' costs, for no progress.
_GAIN_Q = 0.05
_GAIN_Y = 0.05


class Algorithm1(Lyapunov):
    """Each round the greedy search minimises (33), ``Z·L̃ + Q·G + Y·α + V·power``.

    G is the steady-state error (13) or (14) of the chosen devices and bits, and α their contraction (15).
    Z then moves by (27), and the other queues by (28) and (29):

        Q ← max(0, Q + ε_q·(G − Ḡ))        Y ← Y + ε_y·(α − ᾱ)

    The closed forms hold for SGD, in either of its forms (2) and (3)-(4), so the policy
    refuses any other optimizer. See docs/papers.md.
    """

    def __init__(self, problem: Problem, at_random: bool = False) -> None:
        scenario, curvature = problem.scenario, problem.curvature
        settings, optimizer = scenario.policy.paper, scenario.optimizer
        if curvature is None or optimizer.name not in ("sgd", "fedavg"):
            raise InputError(
                f"optimizer.name = {optimizer.name!r}: on a strongly convex task, {scenario.policy.name} "
                'rests on closed forms for sgd. Set optimizer.name to "sgd", or extend the preset lms'
            )
        super().__init__(problem, settings.bits, (min(settings.batches),), at_random)
        self.model = SteadyState(curvature, settings.metric == "excess-risk")
        self._samples = int(self.batches[0]) * problem.local_steps
        #: [device, width]: the variance that quantizing adds to each entry of a gradient.
        self.quantization_variance = self._quantization_variance()
        count = len(problem.fleet)
        everyone = self.model.of(list(range(count)))
        #: How much one more device lowers α, roughly.
        self._device_rate = 2 * self._step(count, 1) * float(everyone.least_curvature) / count

    def first_state(self, state: State) -> State:
        targets = self.problem.scenario.targets
        unit = self.settings.v * self._device_w(state, targets)
        return state | {"Q": 0.1 * unit / _error_target(targets), "Y": unit / self._device_rate}

    def choose(self, prices: Prices, state: State) -> Choice:
        error_price, rate_price = state["Q"] / self.settings.v, state["Y"] / self.settings.v
        admitted, variance = prices.devices, self.quantization_variance[prices.devices]
        names, rows = admitted.tolist(), admitted[:, None]

        def learning(devices: list[int], widths: list[int]) -> Floats:
            terms = Terms(
                *(values[rows] for values in self.model.joined(frozenset(names[d] for d in devices)))
            )
            others = sum(variance[device, width] for device, width in zip(devices, widths, strict=True))
            step = self._step(len(devices) + 1, prices.observation.round)
            error = steady_error(terms, step, self._samples, variance + others)
            # α − 1 has the same minimiser as α, and keeps the small differences from being rounded away.
            return (error_price * error + rate_price * (contraction(terms, step) - 1))[None]

        return self.search(prices, learning)

    def performance(self, devices: Ints, bits: Floats, round_number: int = 1) -> tuple[float, float]:
        """Return G and α of (16) and (17), for a set that is not empty."""
        terms, step = self.model.of(devices.tolist()), self._step(len(devices), round_number)
        variance = self.quantization_variance[devices, self.bits.searchsorted(bits)].sum()
        return float(steady_error(terms, step, self._samples, variance)), float(contraction(terms, step))

    def update(self, observation: Observation, decision: Decision, feedback: Feedback, state: State) -> State:
        state = self.after_round(observation, decision, feedback.latency_s, state)
        if feedback.delivered.any():
            devices, bits = decision.devices[feedback.delivered], decision.bits[feedback.delivered]
            state |= self._moved(
                state, observation.targets, *self.performance(devices, bits, observation.round)
            )
        return self.settled(observation, state, observation.targets.latency_s)

    def after_dry_round(
        self, observation: Observation, plan: Decision, state: State, dry_gain: float
    ) -> State:
        targets = observation.targets
        rate = self.performance(plan.devices, plan.bits, observation.round)[1]
        unit = self.settings.v * self._device_w(state, targets)
        too_few = clip((rate - (targets.rate or DEFAULT_RATE)) / self._device_rate, -3.0, 3.0)
        rate_backlog = state["Y"] + 0.05 * dry_gain * too_few * unit / self._device_rate
        return {"Q": 0.1 * unit / _error_target(targets), "Y": rate_backlog}

    def _moved(self, state: State, targets: Targets, error: float, rate: float) -> State:
        """Return Q and Y after a round, kept where they have an effect and Z can outbid them."""
        settings, limit_s = self.settings, targets.latency_s
        wanted_error, wanted_rate = _error_target(targets), targets.rate or DEFAULT_RATE
        unit = self._device_w(state, targets)
        most = self.latency.most_backlog(limit_s)

        if settings.step_q is None:
            # A round pulls the real error towards its own G in proportion to 1 − α, so the step follows that.
            pull = (1 - rate) / max(1 - wanted_rate, self._device_rate)
            growth = clip(_GAIN_Q / settings.v * pull * (error / wanted_error - 1), -1.0, 5.0)
            least_q, most_q = (share * settings.v * unit / wanted_error for share in (1e-4, 3.0))
            error_backlog = min(max(state["Q"], least_q) * math.exp(growth), most_q)
        else:
            error_backlog = clip(state["Q"] + settings.step_q * (error - wanted_error), 0.0, 1e100)

        step_y = settings.step_y or _GAIN_Y * unit / self._device_rate / max(
            self._device_rate, 1 - wanted_rate
        )
        most_y = most / self._device_rate
        return {"Q": error_backlog, "Y": clip(state["Y"] + step_y * (rate - wanted_rate), -most_y, most_y)}

    def _step(self, count: int, round_number: int) -> float:
        """Return μ of (2), the step along the sum of `count` gradients, once the warm-up is over."""
        optimizer, task = self.problem.scenario.optimizer, self.problem.scenario.task
        step = optimizer.rate
        if optimizer.name == "fedavg":
            step = self.problem.local_steps * task.local_learning_rate
        elif optimizer.decay_steps:
            step /= math.sqrt(1 + (round_number - 1) / optimizer.decay_steps)
        return step / (count if optimizer.combine == "mean" else 1)

    def _device_w(self, state: State, targets: Targets) -> float:
        return self.latency.device_w(self.latency.price(state, targets.latency_s), targets.latency_s)

    def _quantization_variance(self) -> Floats:
        """Δ²/12 with the dither subtracted, and otherwise Δ²/4, its value for gradients near zero.

        Without a fixed range, A is taken as the expected spread of a normal gradient's entries.
        """
        codec, weights = self.problem.scenario.codec, self.problem.codec.weights
        if codec.name == "uniform" and codec.range is not None:
            range_squared = np.full(len(self.problem.fleet), codec.range**2)
            divisor = 12 if codec.subtractive else 4
        else:
            range_squared = 8 * math.log(weights + 1) * self.model.entry_variance / self._samples
            divisor = 12
        return range_squared[:, None] / (divisor * (2**self.bits - 1) ** 2)


def _error_target(targets: Targets) -> float:
    return float(10 ** (targets.msd_db / 10))
