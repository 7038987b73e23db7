"""Algorithm 2 of the journal paper: allocation from estimates of the accuracy."""

import math

import numpy as np
from scipy.special import expit

from joulefl.allocator.base import Problem
from joulefl.allocator.paper.base import Lyapunov
from joulefl.allocator.paper.pace import Pace
from joulefl.allocator.paper.prices import Choice, Prices
from joulefl.allocator.paper.queues import clip
from joulefl.allocator.paper.solvers import exact
from joulefl.core.progress import step_worth
from joulefl.core.records import Decision, Feedback, Observation, State
from joulefl.core.settings.run import Targets

#: Adaptive steps, in devices' costs: of Q for a gap of 1, and of Y for a round that learns nothing.
_GAIN_Q = 1.0
_GAIN_Y_FOR_RATE = 0.3
_GAIN_Y_FOR_DEADLINE = 0.1
#: The same of ln Y in a dry run, for a plan with no samples.
_DRY_GAIN_Y = 0.15
#: In devices' costs, paid for the most work: the first guess at Y, and the least Y that sizes a step.
_FIRST_Y, _LEAST_Y = 0.8, 0.3
#: From the target on, the least cost that sizes a step of Y, as a share of a device's on the largest batch.
_LEAST_Y_UNIT = 0.5
#: A gap this large, after the target was met, puts the queues back at their steady values for learning.
_SHARP_DROP = 0.2


class Algorithm2(Lyapunov):
    """Each round minimises (51), ``Z·L̃ − Q·G̃ − Y·α̃ + V·power``, with the paper's surrogates

        G̃ = Σ sigmoid(bits − median of the widths)        α̃ = batch · Σ bits

    and then moves Z by (27), and the other queues by (49) and (50), whose printed sign is wrong:

        Q ← max(0, Q + ε_q·(Ḡ − Ĝ))        Y ← (Y + ε_y·|Ḡ − Ĝ|·(ᾱ − α̂)) · 1[Ĝ ≤ Ḡ]

    With `targets.rate`, that is ᾱ, and α̂ is the gain in Ĝ over the window. Without it, both are in samples a
    round: those that the deadline calls for, and those learned from. See docs/papers.md.
    """

    def __init__(self, problem: Problem, at_random: bool = False) -> None:
        settings = problem.scenario.policy.paper
        super().__init__(problem, settings.bits, settings.batches, at_random)
        self.pace = Pace(problem)
        #: Each device's term of G̃, [width], and of α̃, [batch, width].
        self.accuracy_surrogate = expit(self.bits - np.median(self.bits))
        self.rate_surrogate = self.batches[:, None] * self.bits
        self._most_work = float(self.rate_surrogate.max())

    def first_state(self, state: State) -> State:
        targets = self.problem.scenario.targets
        rate_backlog = self._device_backlog(state, targets) / self._most_work
        return state | self.pace.start() | {"Q": self._most_q(state, targets), "Y": _FIRST_Y * rate_backlog}

    def choose(self, prices: Prices, state: State) -> Choice:
        reward_w = (state["Q"] * self.accuracy_surrogate + state["Y"] * self.rate_surrogate) / self.settings.v
        if self.settings.solver == "exact" and not self.at_random:
            return exact(prices, reward_w)
        joins_w = np.repeat(-reward_w[:, None], len(prices.devices), axis=1)
        return self.search(prices, lambda _, widths: joins_w - reward_w[:, widths].sum(1)[:, None, None])

    def update(self, observation: Observation, decision: Decision, feedback: Feedback, state: State) -> State:
        settings, targets = self.settings, observation.targets
        samples = self._samples(decision.batch[feedback.delivered].sum())
        wanted = self.pace.wanted_samples(state, targets, observation.time_s)
        state = self.after_round(observation, decision, feedback.latency_s, state)
        state = self.pace.moved(observation, samples, feedback, state)
        gap, span = self.pace.gap(state, targets), self.pace.span(state, targets)
        most_q, q_unit_w, y_unit_w = self._scales(state, targets)

        if settings.step_q is None:
            backlog = min(state["Q"] + _GAIN_Q * q_unit_w * gap, most_q)
        else:
            backlog = state["Q"] + settings.step_q * gap * span
        state["Q"] = max(backlog, 0.0)

        if state["met"]:
            holding = self.settled(observation, state | {"Y": 0.0}, -targets.latency_s)
            if holding["settled_for"] != state["settled_for"]:
                holding["holding_w"] = self._device_backlog(holding, targets) / settings.v
            return holding
        if targets.rate is not None:
            step = settings.step_y or _GAIN_Y_FOR_RATE * y_unit_w / (self._most_work * targets.rate)
            growth = step * abs(gap) * (targets.rate - self.pace.rate(state)) if state["pooled"] else 0.0
        elif settings.step_y is not None:
            growth = settings.step_y * (wanted - samples)
        else:
            gain = _GAIN_Y_FOR_DEADLINE / settings.v if len(decision.devices) else 0.0
            # Y gives way while more than a round's time is owed, or it would outrun Z.
            owed = clip(state["debt_s"] / targets.latency_s - 1, 0.0, 1.0)
            growth = self._growth(state, targets, gain * (1 - samples / wanted - owed))
        state["Y"] = self._bounded_y(state["Y"] + growth, state, targets)
        if targets.rate is not None and gap < _SHARP_DROP:  # After a mere dip, Y grows again from zero.
            return state
        return self.settled(observation, state, targets.latency_s)

    def after_dry_round(
        self, observation: Observation, plan: Decision, state: State, dry_gain: float
    ) -> State:
        targets = observation.targets
        if state["met"]:
            return {"Q": self._most_q(state, targets)}
        wanted = self.pace.wanted_samples(state, targets, observation.time_s)
        shortfall = 1 - self._samples(plan.batch.sum()) / wanted
        backlog = state["Y"] + self._growth(state, targets, _DRY_GAIN_Y * dry_gain * shortfall)
        return {"Q": self._most_q(state, targets), "Y": self._bounded_y(backlog, state, targets)}

    def _scales(self, state: State, targets: Targets) -> tuple[float, float, float]:
        """Return the most that Q may be, and the costs of a device that size the steps of Q and of Y.

        On the way up, Q would store a backlog that only an overshoot could drain, so it is capped. From the
        target on, with `targets.rate`, it must remember every shortfall: that holds the mean of Ĝ at Ḡ.
        The steps then stop following Z. Q's would feed on itself, since Z rises with Q, so it stays at
        `holding_w`, a device's cost on reaching the target. Y's would be too small ever to buy a larger
        batch, so it has a floor.
        """
        limit_s, now_w = targets.latency_s, self._device_backlog(state, targets) / self.settings.v
        if targets.rate is None or state["settled_for"] >= 0:
            return self._most_q(state, targets), now_w, now_w
        least_w = _LEAST_Y_UNIT * self.latency.device_w(self.latency.guess(limit_s), limit_s)
        return self.latency.most_backlog(limit_s), state.get("holding_w", now_w), max(now_w, least_w)

    def _samples(self, batches: float) -> float:
        """Return the effective samples of a round: a few large rounds teach less than many small ones."""
        return float(step_worth(batches) * self.problem.local_steps)

    def _growth(self, state: State, targets: Targets, log_growth: float) -> float:
        """Return a step of Y in proportion to Y, or near zero to a device's cost."""
        size = max(abs(state["Y"]), _LEAST_Y * self._device_backlog(state, targets) / self._most_work)
        return float(size * math.expm1(clip(log_growth, -1.0, 1.0)))

    def _device_backlog(self, state: State, targets: Targets) -> float:
        """Return the rough cost of one device, on the scale of the queues."""
        time_price = self.latency.price(state, targets.latency_s)
        return self.settings.v * self.latency.device_w(time_price, targets.latency_s)

    def _most_q(self, state: State, targets: Targets) -> float:
        round_w = self.latency.price(state, targets.latency_s) * targets.latency_s
        return self.settings.breadth * self.settings.v * round_w / float(self.accuracy_surrogate[-1])

    def _bounded_y(self, backlog: float, state: State, targets: Targets) -> float:
        """Keep Y where it still has an effect."""
        least = -float(state["Q"]) / float(self.rate_surrogate[0, -1])
        return clip(backlog, least, self.latency.most_backlog(targets.latency_s) / self._most_work)
