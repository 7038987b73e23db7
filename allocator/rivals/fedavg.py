"""The choice of devices in FedAvg, FedAdam, FedProx and SCAFFOLD.

They differ only in the devices' local rule and the server's step, which `POLICY_DEFAULTS` selects.
"""

import numpy as np

from joulefl.allocator.rivals.planned import PlannedPolicy
from joulefl.core import rng
from joulefl.core.records import Decision, Observation, State


class FedAvg(PlannedPolicy):
    """As in Flower: devices drawn evenly at random, at full clock and power, weighted by their samples.

    It heeds no limit.
    """

    def decide(self, observation: Observation, state: State) -> Decision:
        problem = self.problem
        generator = rng.generator(problem.scenario.run.seed, "sampling", observation.round)
        devices = np.sort(generator.permutation(problem.admitted(observation))[: self.wanted])
        if not len(devices):
            return problem.nobody()
        share_hz = np.full(len(devices), problem.scenario.channel.bandwidth_hz / len(devices))
        return Decision(
            devices=devices,
            bits=np.full(len(devices), self.bits),
            batch=np.full(len(devices), self.batch),
            freq_hz=problem.fleet.freq_max_hz[devices],
            bandwidth_hz=share_hz,
            rate_bps=problem.max_rate_bps(observation, devices, share_hz),
            weight=problem.samples[devices].astype(float),
            server_freq_hz=problem.scenario.server.freq_max_hz,
        )
