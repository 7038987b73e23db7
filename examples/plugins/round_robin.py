"""A policy of your own: the devices that have waited longest take their turn.

joulefl compare mnist --policies joule,examples/plugins/round_robin.py:RoundRobin --seeds 3 --out runs/turns
"""

import numpy as np

from joulefl.allocator.base import Policy
from joulefl.allocator.deadline import slow_to_deadline


class RoundRobin(Policy):
    def start(self):
        return {"last_turn": np.zeros(len(self.problem.fleet))}

    def decide(self, observation, state):
        problem, options = self.problem, self.problem.scenario.policy.options
        waiting = problem.admitted(observation)
        if not len(waiting):
            return problem.nobody()
        chosen = np.sort(
            waiting[np.argsort(state["last_turn"][waiting], kind="stable")[: options.get("devices", 6)]]
        )
        each = np.ones(len(chosen), dtype=int)
        return slow_to_deadline(
            problem,
            observation,
            chosen,
            batch=options.get("batch", 2) * each,
            bits=problem.codec.nearest_width(1.0) * each,
            bandwidth_hz=problem.scenario.channel.bandwidth_hz / len(chosen) * each,
            weight=each,
            deadline_s=observation.targets.latency_s,
        )

    def update(self, observation, decision, feedback, state):
        last_turn = state["last_turn"].copy()
        last_turn[decision.devices] = observation.round
        return {"last_turn": last_turn}
