"""The `joule` policy: drift-plus-penalty on energy and the true latency."""

import numpy as np

from joulefl.allocator.base import Policy
from joulefl.allocator.deadline import one_sample_s, repaid_limit_s, slow_to_deadline
from joulefl.allocator.joule import pacing
from joulefl.allocator.joule.plans import Plans, cheapest_plans, share_band
from joulefl.allocator.joule.real_links import plan_on_links
from joulefl.core.progress import sample_worth, step_worth
from joulefl.core.records import Decision, Feedback, Floats, Observation, State

#: Where the candidate deadlines lie between the longest allowed (0) and the shortest possible (1), in logs.
_DEADLINE_SPACING = np.linspace(0, 1, 11) ** 1.6
#: Rounds' worth of progress that Y may hold, and of latency limits that Z may have in credit.
_MOST_BACKLOG, _MOST_CREDIT = 3.0, 4.0
#: On uneven data each device is owed this part of its proportional share of the samples.
_FAIR_SHARE = 0.5
_MOST_PRIORITY = 8.0
_MOST_CANDIDATES = 256
_MOST_SERVER_SHARE = 0.8


class Joule(Policy):
    """Buys the learning that the pace asks for, at the least energy for each effective sample.

    A plan of length T, energy E and u effective samples moves three virtual queues:

        Y ← max(0, Y + pace·T − u)     effective samples owed
        Z ← Z + T − latency limit      seconds owed; a little credit may be kept
        F_i ← max(0, F_i + fair share of the round's samples − device i's samples)

    Each round takes the plan that minimises (V·E + (Y_next² − Y²)/2) / u. E includes idle power, Z bounds T,
    and F_i raises the value of device i's samples in u. V is set from this round's own costs, so that Y
    holds about one round's worth. `pacing` sets the pace. docs/policies.md has the reasons.
    """

    queues = ("Y", "Z", "F")

    def start(self) -> State:
        own = {"owed": np.zeros(len(self.problem.fleet)), "count": 0, "server_share": 0.2}
        return dict.fromkeys(self.queues, 0.0) | own | pacing.start(self.problem.scenario.targets)

    def decide(self, observation: Observation, state: State) -> Decision:
        problem = self.problem
        devices = problem.admitted(observation)
        if not len(devices):
            return problem.nobody()
        pace = pacing.samples_per_s(problem, observation, state)
        if observation.uplink_bps is not None:
            return plan_on_links(problem, observation, devices, pace, state["Z"], state["owed"])
        idle_power_w = problem.idle_power_w if pace else 0.0  # At the target, there is no end to race to.
        longest_s = repaid_limit_s(observation.targets.latency_s, state["Z"])
        count = min(state["count"] or max(pace * longest_s, 1), len(devices))
        priority = np.minimum(1 + state["owed"][devices], _MOST_PRIORITY)
        quickest_s = one_sample_s(problem, observation, devices, count)
        if len(devices) > _MOST_CANDIDATES:  # Far more than one step of the optimizer can use.
            cheap = quickest_s * problem.fleet.kappa[devices] / priority
            kept = np.sort(np.argpartition(cheap, _MOST_CANDIDATES)[:_MOST_CANDIDATES])
            devices, priority, quickest_s = devices[kept], priority[kept], quickest_s[kept]

        gradient_s = problem.server_cycles_per_gradient / problem.scenario.server.freq_max_hz
        share = min(state["server_share"], _MOST_SERVER_SHARE)
        first_s = float(quickest_s.min())
        shortest_s = 1.001 * max(first_s / (1 - share), first_s + gradient_s)
        deadlines_s = np.unique(
            max(longest_s, shortest_s) * min(shortest_s / longest_s, 1) ** _DEADLINE_SPACING
        )
        # The server keeps room for one more device than last time, or the count could never grow.
        room_s = np.minimum((count + 1) * gradient_s, _MOST_SERVER_SHARE * deadlines_s)
        server_s = np.clip(
            np.maximum(share * deadlines_s, room_s), gradient_s, deadlines_s - 1.0001 * first_s
        )
        plans = cheapest_plans(
            problem, observation, devices, priority, deadlines_s, server_s, count, idle_power_w
        )
        deadline, plan = _least_drift_plus_penalty(
            plans, deadlines_s[:, None], idle_power_w, pace, state["Y"]
        )

        positions, batch, bits = plans.pick(deadline, plan)
        chosen, deadline_s = devices[positions], float(deadlines_s[deadline])
        bandwidth_hz = share_band(problem, observation, chosen, batch, bits, deadline_s - server_s[deadline])
        weight = batch * sample_worth(bits)
        return slow_to_deadline(problem, observation, chosen, batch, bits, bandwidth_hz, weight, deadline_s)

    def update(self, observation: Observation, decision: Decision, feedback: Feedback, state: State) -> State:
        problem, limit_s = self.problem, observation.targets.latency_s
        samples = decision.weight * feedback.delivered
        worth = problem.local_steps * step_worth(float(samples.sum()))
        pace = pacing.samples_per_s(problem, observation, state)
        backlog = min(
            max(state["Y"] + pace * feedback.latency_s - worth, 0.0), _MOST_BACKLOG * pace * limit_s
        )
        new = state | {"Y": backlog} | pacing.update(problem, observation, feedback, worth, state)
        if not len(decision.devices):
            return new
        server_s = problem.server_cycles(decision.bits).sum() / decision.server_freq_hz
        owed = self._owed(observation, decision, state["owed"])
        return new | {
            "Z": max(state["Z"] + feedback.latency_s - limit_s, -_MOST_CREDIT * limit_s),
            "F": float(owed.max()),
            "owed": owed,
            "count": len(decision.devices),
            "server_share": float(server_s / max(feedback.latency_s, server_s)),
        }

    def _owed(self, observation: Observation, decision: Decision, owed: Floats) -> Floats:
        """Move the fairness queues. Data that we split evenly ourselves needs none."""
        task = self.problem.scenario.task
        if task.partition == "iid" and task.factory is None:
            return owed
        size = self.problem.samples * observation.online
        owed = owed + _FAIR_SHARE * decision.batch.sum() * size / size.sum()
        owed[decision.devices] -= decision.batch
        return np.clip(owed, 0, _MOST_PRIORITY * decision.batch.max())


def _least_drift_plus_penalty(
    plans: Plans, deadlines_s: Floats, idle_power_w: float, pace: float, backlog: float
) -> tuple[int, int]:
    energy_j = plans.energy_j + idle_power_w * deadlines_s
    feasible = np.isfinite(energy_j)
    shortfall = pace * deadlines_s - plans.worth
    # 1/V comes from the cheapest plan that keeps the pace, or else from the fastest.
    keeps_pace = feasible & (shortfall <= 0)
    rank = np.where(keeps_pace, energy_j / plans.worth, np.inf)
    if not keeps_pace.any():
        rank = np.where(feasible, deadlines_s / plans.worth, np.inf)
    reference = np.unravel_index(rank.argmin(), rank.shape)
    joules_per_drift = 2 * energy_j[reference] / plans.worth[reference] ** 2
    drift = (np.maximum(backlog + shortfall, 0) ** 2 - backlog**2) / 2
    objective = np.where(feasible, (energy_j + joules_per_drift * drift) / plans.value, np.inf)
    deadline, plan = np.unravel_index(objective.argmin(), objective.shape)
    return int(deadline), int(plan)
