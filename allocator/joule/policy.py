"""The `joule` policy: one drift-plus-penalty controller, for a radio, shared Wi-Fi and real links alike."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import huber

from joulefl.allocator.base import Policy, Problem
from joulefl.allocator.deadline import one_sample_s
from joulefl.allocator.joule import pacing, shares, worth
from joulefl.allocator.joule.plans import MOST_DEVICES, Ladders, LineUp, Plans, Stretched
from joulefl.core import rng
from joulefl.core.records import Decision, Feedback, Floats, Ints, Observation, State

#: The weight of the penalty against the drift. Under κf³, Y and Z then settle near 2·V.
_V = 0.4
#: Z starts as high as it settles, so that the mean latency ends within its limit.
_FIRST_Z = 2 * _V
#: Z holds at most this many latency limits. A debt above 3·V is repaid slowly, since haste is dear.
_MOST_Z = 20.0
#: A full Y makes 1% of speed worth 10% of energy. Nothing is gained by paying more.
_MOST_Y = 10 * _V
#: The lengths that are tried, in logs, from the shortest round (0) to the longest worth trying (1).
_LENGTHS = np.array([0.0, 0.05, 0.2, 0.45, 0.75, 1.0])[:, None]
#: Even a round that is too long may be stretched this far, which spares it the highest clocks.
_LEAST_STRETCH = 1.6
#: The search moves to the best neighbour, and goes on while that gains as much as this share of the energy.
_LEAST_GAIN, _MOST_MOVES = 0.1, 12
#: Where no round can meet the latency limit, a round may last this many times the shortest.
_ROOM = 3.0
#: A round surveys once the rounds have grown by this factor since the last survey, or by this many.
_SURVEY_GROWTH, _MOST_SURVEY_GAP = 1.6, 50
#: What the usual energy of a round keeps of itself in each, in logs.
_ENERGY_MEMORY = 0.7
#: Going from one step to local steps, or back, loses the momentum. It counts as this share of the energy.
_SWITCH_LOSS = 0.1
#: While a target is held, rounds are this many latency limits apart. A smaller round would only add noise.
_REST = 5.5
#: Each failure in a row divides a device's claim by 4, up to so many times.
_MOST_BACKOFFS = 3
#: A hot board's joules count this many times.
_HOT_PRICE = 4.0
#: No device's joules count more than this many times another's usual ones, or less.
_MOST_PRICE = 100.0
#: Without a deadline, a device's income is counted over this many rounds.
_INCOME_ROUNDS = 50


@dataclass(frozen=True)
class _Aims:
    """What a round's plans are judged by. `prices` run over the line-up."""

    pace: pacing.Pace
    limit_s: float
    prices: Floats
    power_w: float
    device_power_w: float
    """What the run's budget allows, and what all batteries together do."""


class Joule(Policy):
    """Buys the most learning for the whole bill, within the limits.

    A plan of length T, energy E and u effective samples (see `worth`) moves these virtual queues:

        Y ← max(0, Y + ln(pace·T / u))           the pace that is owed (see `pacing`)
        Z ← max(0, Z + T / latency limit − 1)    the time that is owed
        F_i ← F_i + share of the samples − w_i   the weight that device i is owed (see `shares`)
        B_i = ln(usual budget / its budget)      how far device i's battery lags, for its share of the samples

    Each round takes the plan with the least V·ln(E / u) + (Y² + Z²)/2, the queues being those after it.
    In E, device i's joules count exp(B_i) times. docs/policies.md has the reasons.
    """

    queues = ("Y", "Z", "F", "B")

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._ladders, self._shares = Ladders(problem), problem.samples / max(problem.samples.sum(), 1)
        limits_w = problem.scenario.devices.power_limit_w
        spare_w = (
            np.resize(limits_w, len(problem.fleet)) - problem.fleet.idle_power_w if limits_w else math.inf
        )
        self._spare_w = float(np.sum(spare_w))

    def start(self) -> State:
        zeros = np.zeros(len(self.problem.fleet))
        own = {
            "owed": zeros,
            "waited": zeros,
            "failed": zeros,
            "place": self._ladders.place_of(None),
            "surveyed": 0,
        }
        own |= {"trained_s": 0.0, "round_j": 0.0, "latency_s": self.problem.scenario.targets.latency_s}
        return {"Y": 0.0, "Z": _FIRST_Z, "F": 0.0, "B": 0.0} | own | pacing.start() | worth.start()

    def decide(self, observation: Observation, state: State) -> Decision:
        problem, limit_s = self.problem, observation.targets.latency_s
        devices = problem.admitted(observation)
        if not len(devices) or (
            state["resting"] and observation.time_s < state["trained_s"] + _REST * limit_s
        ):
            return problem.nobody()
        pace = pacing.pace(problem, observation, state)
        prices = self._prices(observation, pace, state)
        line = self._line_up(observation, devices, prices[devices], state)
        aims = _Aims(
            pace,
            self._limit_s(observation, devices),
            prices[line.devices],
            *self._powers_w(observation, pace),
        )
        traits, place, surveying = worth.traits(state), state["place"], self._survey_devices(state)
        for _ in range(_MOST_MOVES):
            places = self._ladders.around(place, min(max(surveying, 1), len(devices)), len(devices))
            plans = Plans(problem, observation, self._ladders, line, places, surveying > 0)
            samples = plans.worth(traits)
            stretched = plans.stretched(self._lengths_s(plans, samples, aims, state))
            objective = self._objective(observation, plans, stretched, samples, aims, state)
            plan, length = divmod(int(objective.T.argmin()), len(objective))
            if objective[:, 0].min() - objective[length, plan] < _V * _LEAST_GAIN:
                break
            place = places[plan]
        return plans.decision(stretched, length, plan)

    def _survey_devices(self, state: State) -> int:
        """Return the least devices of a round that surveys, or 0 if it does not.

        A survey takes two batches. It is free where the usual work can be split in two, and rarer elsewhere.
        """
        rounds, surveyed = state["rounds"], state["surveyed"]
        _, batch, steps, *_ = self._ladders.values(state["place"])
        is_free = bool(batch * steps >= 2 * self.problem.min_batch)
        due = min(_SURVEY_GROWTH * surveyed, surveyed + _MOST_SURVEY_GAP) if is_free else 4 * surveyed
        return (1 + is_free) * (rounds + 1 >= due)

    def _limit_s(self, observation: Observation, devices: Ints) -> float:
        """A latency limit that no round can meet would only keep every round from learning."""
        problem, limit_s = self.problem, observation.targets.latency_s
        least_s = float(one_sample_s(problem, observation, devices, 1).min())
        return limit_s if least_s < limit_s else _ROOM * least_s

    def _prices(self, observation: Observation, pace: pacing.Pace, state: State) -> Floats:
        """Return, over the fleet, how many times each device's joules count."""
        prices = np.ones(len(self._shares))
        if observation.available_j is not None and observation.income_w is not None:
            horizon_s = min(pace.horizon_s, _INCOME_ROUNDS * state["latency_s"])
            budgets_j = observation.available_j + np.maximum(observation.income_w, 0) * horizon_s
            needs = self._shares / np.maximum(budgets_j, 1e-30)
            if (limited := needs[observation.online & (needs > 0)]).size:
                prices = np.clip(needs / np.median(limited), 1 / _MOST_PRICE, _MOST_PRICE)
        return prices if observation.hot is None else prices * np.where(observation.hot, _HOT_PRICE, 1)

    def _powers_w(self, observation: Observation, pace: pacing.Pace) -> tuple[float, float]:
        budget_j, available_j = observation.targets.energy_j, observation.available_j
        power_w = device_power_w = math.inf
        if budget_j and pace.horizon_s < math.inf:
            power_w = max(budget_j - observation.energy_j, 1e-30) / pace.horizon_s
        if available_j is not None and observation.income_w is not None and pace.horizon_s < math.inf:
            device_power_w = max(
                np.maximum(available_j / pace.horizon_s + observation.income_w, 0).sum(), 1e-30
            )
        return power_w, device_power_w

    def _line_up(self, observation: Observation, devices: Ints, prices: Floats, state: State) -> LineUp:
        """Slow or dear devices get fewer turns and smaller batches, and weak links fewer turns and bits."""
        problem, (count, _, _, bits, _) = self.problem, self._ladders.values(state["place"])
        rate_bps = problem.max_rate_bps(observation, devices, problem.scenario.channel.bandwidth_hz / count)
        speed = problem.fleet.freq_max_hz[devices] / problem.cycles_per_sample[devices]
        link, speed = rate_bps / _middle(rate_bps), speed / _middle(speed)
        # Time that a device spends on the air must be made up for by faster clocks.
        late = (observation.delay_s[devices] + problem.payload_bits(bits) / rate_bps) / state["latency_s"]
        costs = (1 + late) ** 3 / np.minimum(speed, 1) / np.minimum(link, 1)
        seed = problem.scenario.run.seed
        costs = costs * (1 + rng.generator(seed, "turns", observation.round).random(len(devices)))
        owed, own = state["owed"][devices], self._shares[devices]
        # A battery that lags must last to the end, however many turns its device is owed.
        turns = shares.turns_owed(owed, state["waited"][devices] + 1, own, count) / prices
        turns /= 4.0 ** np.minimum(state["failed"][devices], _MOST_BACKOFFS)
        # A link that would overrun the latency limit waits for a better moment.
        least_s = problem.payload_bits(problem.codec.widths[0]) / rate_bps
        turns /= 1 + (2 * least_s / max(observation.targets.latency_s, _ROOM * _middle(least_s))) ** 2
        order = shares.by_claim(turns, costs)[:MOST_DEVICES]
        work = speed / np.sqrt(np.maximum(prices, 1))
        return LineUp(devices[order], own[order], owed[order], work[order], np.minimum(1.5 * link[order], 1))

    def _lengths_s(self, plans: Plans, samples: Floats, aims: _Aims, state: State) -> Floats:
        """The longest is where, under κf³, a longer round would save as much penalty as it adds drift."""
        pace = aims.pace
        longest_s = np.full(len(samples), aims.limit_s * max(1 + 2 * _V - _pressing(state["Z"]), 0.5))
        if 0 < pace.samples_per_s < math.inf:
            longest_s = np.minimum(longest_s, samples * (math.exp(2 * _V - state["Y"]) / pace.samples_per_s))
        return plans.shortest_s * np.maximum(longest_s / plans.shortest_s, _LEAST_STRETCH) ** _LENGTHS

    def _objective(
        self,
        observation: Observation,
        plans: Plans,
        stretched: Stretched,
        samples: Floats,
        aims: _Aims,
        state: State,
    ) -> Floats:
        """Return drift plus penalty, as [length, plan]."""
        device_j, latency_s = stretched.device_j, stretched.latency_s
        worked_j = device_j.sum(axis=2)
        lasts_s = np.maximum(latency_s, worked_j / self._spare_w)  # Power limits make the fleet wait.
        shared_j = stretched.shared_j + self.problem.idle_power_w * lasts_s
        energy_j = device_j @ aims.prices[: len(plans.devices)] + shared_j
        objective = huber(5 * _V, np.maximum(_pressing(state["Z"]) + latency_s / aims.limit_s - 1, 0))
        haste = _MOST_Y if aims.pace.samples_per_s == math.inf else state["Y"]
        objective *= max(haste / (2 * _V), 1)  # No pace outbids the latency limit.
        if observation.available_j is not None:  # A device that cannot pay for its work would be dropped.
            objective += (device_j > observation.available_j[plans.devices]).any(axis=2) * (
                1 + np.log(worked_j / worked_j.min())
            )
        # Work that spends faster than the budgets allow must be made up for by slower work later.
        lasts_s = np.maximum(
            lasts_s, np.maximum((worked_j + shared_j) / aims.power_w, worked_j / aims.device_power_w)
        )
        if aims.pace.samples_per_s == math.inf:
            objective += _MOST_Y * np.log(lasts_s / samples)
        elif aims.pace.samples_per_s:
            behind = np.maximum(state["Y"] + np.log(aims.pace.samples_per_s * lasts_s / samples), 0)
            objective += huber(_MOST_Y, behind)
        if state["rounds"] > 1:
            was_local = self._ladders.values(state["place"])[2] > 1
            objective += _V * _SWITCH_LOSS * ((plans.steps[:, 0] > 1) != was_local)
        if state["round_j"]:  # Joules add up, and their logarithm alone would favour a few dear rounds.
            objective += _V * huber(1.0, np.log((worked_j + shared_j) / state["round_j"]))
        return objective + _V * np.log(energy_j / samples)

    def update(self, observation: Observation, decision: Decision, feedback: Feedback, state: State) -> State:
        problem = self.problem
        pace, samples, new = pacing.pace(problem, observation, state), 0.0, dict(state)
        if (delivered := feedback.delivered).any():
            decision = problem.completed(decision)
            assert decision.steps is not None and decision.downlink_bits is not None
            devices, weights = decision.devices[delivered], decision.weight[delivered]
            steps, bits, batch = decision.steps[0], decision.bits[delivered], decision.batch[delivered]
            drawn = np.minimum(batch * (steps + decision.survey), problem.samples[devices])
            traits, down_bits = worth.traits(state), decision.downlink_bits[0]
            samples = float(
                traits.worth(weights / weights.sum(), drawn, steps, bits, down_bits, len(problem.fleet))
            )
            new |= worth.update(decision.batch, decision.bits, bool(steps > 1), feedback, state)
            owed = shares.after_round(state["owed"], self._shares, devices, weights)
            new |= {"owed": owed, "F": float(owed.max())}
            new["surveyed"] = new["rounds"] if decision.survey else state["surveyed"]
            round_j = problem.bill(observation, decision).energy_j
            new["round_j"] = round_j * ((state["round_j"] or round_j) / round_j) ** _ENERGY_MEMORY
            if 0 < pace.samples_per_s < math.inf:
                behind = state["Y"] + math.log(pace.samples_per_s * feedback.latency_s / samples)
                new["Y"] = min(max(behind, 0.0), _MOST_Y)
        if len(decision.devices):
            new |= {
                "trained_s": observation.time_s,
                "latency_s": feedback.latency_s,
                "waited": state["waited"] + 1,
            }
            new["waited"][decision.devices], new["failed"] = 0, state["failed"].copy()
            new["failed"][decision.devices] = (state["failed"][decision.devices] + 1) * ~delivered
            new["place"] = state["place"] if decision.survey else self._ladders.place_of(decision)
            limit_s = self._limit_s(observation, np.flatnonzero(observation.online))
            new["Z"] = min(max(state["Z"] + feedback.latency_s / limit_s - 1, 0.0), _MOST_Z)
            new["B"] = math.log(self._prices(observation, pace, state)[observation.online].max())
        return new | pacing.update(problem, observation, feedback, samples, state)


def _pressing(owed: float) -> float:
    """Return the part of the queue Z that a round should repay: all of a small debt, little of the rest."""
    return min(owed, 3 * _V + owed / (2 * _MOST_Z))


def _middle(values: Floats) -> float:
    return float(np.partition(values, len(values) // 2)[len(values) // 2])
