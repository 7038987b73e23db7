"""What each choice adds to the objective (33) or (51) in one round, apart from the learning terms.

The objective is divided by V, so every cost is in watts: power, plus time at `time_price` = Z/V. As in the
papers, time is the bound (35), the sum of the devices' times, and the chosen share the band equally.
"""

from typing import NamedTuple

import numpy as np

from joulefl.allocator.base import Problem
from joulefl.allocator.paper.forms import best_clock_hz, best_rate_bps
from joulefl.core import cost
from joulefl.core.records import Decision, Floats, Ints, Observation

#: The most links to price in one call. Below it, numpy's overhead outweighs the arithmetic.
_LINKS_AT_ONCE = 4096


class Choice(NamedTuple):
    """Who works, and how, as positions on the axes of `Prices`."""

    devices: list[int]
    widths: list[int]
    batch: int


class Prices:
    """One round's costs, with every rate and clock at its closed form.

    Its axes are `count` (how many transmit), `batch`, `device` (a position in `devices`) and `width`.
    """

    def __init__(
        self, problem: Problem, observation: Observation, time_price: float, bits: Floats, batches: Ints
    ) -> None:
        self.problem, self.observation, self.time_price = problem, observation, time_price
        self.bits, self.batches = bits, batches
        self._band_hz = problem.scenario.channel.bandwidth_hz
        #: (37) for a device that has the band to itself. `links` applies it again to each share. The order
        #: turns with the round, so that devices of equal cost take turns.
        self.devices = devices = np.roll(problem.admitted(observation, self._band_hz), observation.round)
        self.counts_at_once = max(_LINKS_AT_ONCE // max(len(devices) * len(bits), 1), 1)
        self._payload_bits = problem.payload_bits(bits)
        self._links: dict[int, tuple[Floats, Floats]] = {}

        kappa, cycles = problem.fleet.kappa[devices], problem.cycles(devices, batches[:, None])
        self._freq_hz = problem.fleet.clock_hz(devices, best_clock_hz(time_price, cycles, kappa))
        busy_s = cycles / self._freq_hz + observation.delay_s[devices]
        #: [batch, device]: computing, and the delay that no choice changes.
        self.compute_w: Floats = time_price * busy_s + cost.cpu_power_w(kappa, self._freq_hz)

        server = problem.scenario.server
        cycles = problem.server_cycles_per_gradient * np.arange(len(devices) + 1)
        cycles[1:] += problem.step_cycles()
        freq_hz = best_clock_hz(time_price, cycles, server.kappa)
        self._server_hz = freq_hz = np.minimum(np.maximum(freq_hz, server.freq_min_hz), server.freq_max_hz)
        #: [count], from 0.
        self.server_w: Floats = time_price * cycles / freq_hz + cost.cpu_power_w(server.kappa, freq_hz)

    def links(self, counts: Ints) -> Floats:
        """Return the uploads' costs, [count, device, width]: infinite where (37) refuses a device."""
        fleet, devices = self.problem.fleet, self.devices
        share_hz = self._band_hz / counts[:, None, None]
        least_bps, most_w = fleet.rate_min_bps[devices, None], fleet.tx_power_max_w[devices, None]
        most_bps = self.problem.max_rate_bps(self.observation, devices, share_hz[:, 0])[..., None]
        time_cost = self.time_price * self._payload_bits
        rate_bps, power_w = most_bps + 0 * time_cost, most_w
        if self.observation.uplink_bps is None:
            gain = self.observation.gain[devices, None]
            noise = self.problem.scenario.channel.noise_w_per_hz
            # Where time is dear, (36) still falls at full power on every link, and (42) need not be solved.
            if (time_cost.min() < most_bps**2 * cost.LN2 * (noise / gain + most_w / share_hz)).any():
                rate_bps = best_rate_bps(self.time_price, self._payload_bits, share_hz, gain, noise)
                rate_bps = np.minimum(np.maximum(rate_bps, least_bps), most_bps)
                power_w = cost.tx_power_w(rate_bps, share_hz, gain, noise)
        link_w = time_cost / rate_bps + np.where(most_bps > least_bps, power_w, np.inf)
        self._links.update(zip(counts.tolist(), zip(rate_bps, link_w, strict=True), strict=True))
        return link_w

    def links_at(self, count: int) -> Floats:
        """Return `links` for one count, [device, width]."""
        if count not in self._links:
            self.links(np.arange(count, min(count + self.counts_at_once, len(self.devices) + 1)))
        return self._links[count][1]

    def cost_w(self, choice: Choice) -> float:
        """Return the cost of a whole choice."""
        count = len(choice.devices)
        links_w = self.links_at(count)[choice.devices, choice.widths]
        return float((links_w + self.compute_w[choice.batch, choice.devices]).sum() + self.server_w[count])

    def decision(self, choice: Choice) -> Decision:
        """Return the plan that carries out a choice."""
        count = len(choice.devices)
        order = self.devices[choice.devices].argsort()
        chosen, widths = np.array([choice.devices, choice.widths])[:, order]
        self.links_at(count)
        return Decision(
            devices=self.devices[chosen],
            bits=self.bits[widths],
            batch=np.full(count, self.batches[choice.batch]),
            freq_hz=self._freq_hz[choice.batch, chosen],
            bandwidth_hz=np.full(count, self._band_hz / count),
            rate_bps=self._links[count][0][chosen, widths],
            weight=np.ones(count),
            server_freq_hz=float(self._server_hz[count]),
        )
