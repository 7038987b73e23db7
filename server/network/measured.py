"""A real network: every time is measured, and the latency limit is held on the wall clock."""

import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from flwr.serverapp import Grid

from joulefl.allocator.base import Policy, Problem
from joulefl.core import billing, records
from joulefl.core.errors import InputError
from joulefl.core.messages import Hello
from joulefl.core.records import Observation, State
from joulefl.server.network.base import Charge, Network, Readings
from joulefl.server.network.device_fit import DeviceFit, Exchange
from joulefl.server.network.probing import Allowance, is_due, probe
from joulefl.server.network.time_fit import TimeFit
from joulefl.server.roster import Roster
from joulefl.server.transport.exchange import DirectGrid

#: A surprise on a link is looked into at once if it comes to this share of the latency limit.
_MATTERS = 0.15
#: What cannot wait may overdraw its allowance by this many latency limits.
_OVERDRAFT = 2.0
_SERVER_JITTER_S = 0.002


class MeasuredNetwork(Network):
    """Learns each device from its rounds and from probes.

    Energy is still modelled, from the measured times.
    """

    is_real = True

    def __init__(
        self,
        problem: Problem,
        now: Callable[[], float] = time.perf_counter,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        scenario, server = problem.scenario, problem.scenario.server
        fixed_server = server.model_copy(update={"freq_min_hz": server.freq_max_hz})
        self.problem = self._given = replace(
            problem, scenario=scenario.model_copy(update={"server": fixed_server})
        )
        self._now, self._sleep = now, sleep
        self._fits = [self._new_fit(device) for device in range(len(problem.fleet))]
        gradient_s = problem.server_cycles_per_gradient / server.freq_max_hz
        self._server = TimeFit((2 * gradient_s, gradient_s), (1.5, 1.0), _SERVER_JITTER_S)
        self._probing = Allowance(scenario.network.probe_share)
        self._round, self._limit_s = 0, scenario.targets.latency_s
        self._counted_until_s: float | None = None
        self._began_s = 0.0

    def join(self, device: int, hello: Hello) -> None:
        """Start afresh with a device that has just joined: it may be on another link by now."""
        super().join(device, hello)
        self._fits[device] = self._new_fit(device)

    def prepare(self, grid: Grid, roster: Roster) -> list[Charge]:
        """Probe whoever needs it, and put what is known by now into the problem."""
        if not isinstance(grid, DirectGrid):
            raise InputError("network.real needs `joulefl server`: no other runtime times each device's link")
        self._grid, self._roster, began_s = grid, roster, self._now()
        if self._counted_until_s is None:
            self._counted_until_s = began_s
        debt_s, connected = self._probing.debt_s(began_s), {d: self._fits[d] for d in sorted(roster.nodes)}
        due = {
            device: fit
            for device, fit in connected.items()
            if fit.is_new
            or (fit.slowdown is not None and debt_s <= _OVERDRAFT * self._limit_s)
            or (is_due(fit, self._round) and not debt_s)
        }
        if due:
            newcomers = any(fit.is_new for fit in due.values())
            probe(grid, roster, self.problem, due, self._round, self._limit_s)
            self._probing.spend(began_s, 0.0 if newcomers else self._now() - began_s)
        fixed, per_sample = np.array([fit.compute.costs for fit in self._fits]).T
        server_cycles = float(self._server.costs[1]) * self.problem.scenario.server.freq_max_hz
        self.problem = replace(
            self.problem, cycles_per_sample=per_sample, measured_cycles=(fixed, server_cycles)
        )
        return []

    def observe(self, blank: Observation, policy: Policy, state: State) -> Observation:
        self._began_s, self._round, self._limit_s = self._now(), blank.round, blank.targets.latency_s
        delay_s, down_bit_s, up_bit_s = np.array([fit.link.costs for fit in self._fits]).T
        round_trip_s = delay_s + self._server.costs[0]
        return replace(blank, round_trip_s=round_trip_s, uplink_bps=1 / up_bit_s, downlink_bps=1 / down_bit_s)

    def begin(self) -> None:
        self._began_s = self._now()

    def settle(self, observation: Observation, exchange: records.Exchange, readings: Readings) -> Charge:
        """Learn from an exchange. Return it with the measured times in it, and the bill of that."""
        problem, plan, server = self.problem, exchange.plan, self.problem.scenario.server
        work, full_power_w = problem.work(observation, exchange), problem.fleet.tx_power_max_w[plan.devices]
        if exchange.purpose == "join":  # It is over, and its time counts as waiting.
            return Charge(
                exchange, work, billing.itemize(problem.scenario, problem.fleet, work, 0.0, full_power_w)
            )
        logged = {device: dict(own) for device, own in readings.items()}
        if not len(plan.devices):
            self._sleep(work.latency_limit_s)
        latency_s = self._now() - self._began_s
        # A device that gave no answer held the round up to its end, and is charged the work that was planned.
        round_trip_s = np.full(len(plan.devices), latency_s)
        freq_hz, busy_s = plan.freq_hz.copy(), np.minimum(work.cycles / plan.freq_hz, latency_s)
        rate_bps, down_s = plan.rate_bps.copy(), work.downlink_s.copy()
        for slot, device in enumerate(plan.devices.tolist()):
            node = self._roster.nodes.get(device)
            if device in logged and node and (took_s := self._grid.round_trip_s(node)) is not None:
                fit, own = self._fits[device], logged[device]
                bits = exchange.downlink_bits[slot], work.payload_bits[slot]
                samples = int(plan.batch[slot] * plan.steps[slot])  # type: ignore[index]
                timed = Exchange.of(took_s, own, bits, samples, plan.freq_hz[slot])
                if exchange.purpose == "train":
                    fit.after_round(self._round, timed, _MATTERS * self._limit_s)
                round_trip_s[slot], busy_s[slot], rate_bps[slot] = took_s, timed.busy_s, fit.uplink_bps
                freq_hz[slot] = np.clip(own.get("freq_hz", freq_hz[slot]), 1e6, 2 * freq_hz[slot])
                own.update(round_trip_s=took_s, delay_s=fit.delay_s)
                own.update(uplink_bps=fit.uplink_bps, downlink_bps=fit.downlink_bps)
        server_s = max(latency_s - round_trip_s.max(initial=0), 0.0) if len(plan.devices) else 0.0
        if server_s and exchange.purpose == "train":
            self._server.update((1, len(plan.devices)), server_s)
        transit_s = round_trip_s - busy_s
        rate_bps = np.maximum(rate_bps, work.payload_bits / np.maximum(transit_s, 1e-9))
        rest_s = np.maximum(transit_s - work.payload_bits / rate_bps, 0)
        work = replace(
            work,
            decision=replace(plan, freq_hz=freq_hz, rate_bps=rate_bps, server_freq_hz=server.freq_max_hz),
            cycles=busy_s * freq_hz,
            downlink_s=np.minimum(down_s, rest_s),
            round_trip_s=rest_s - np.minimum(down_s, rest_s),
            server_cycles=server_s * server.freq_max_hz,
        )
        bill = billing.itemize(problem.scenario, problem.fleet, work, latency_s, full_power_w)
        scored = np.minimum(exchange.validation_cycles, work.cycles)
        return Charge(
            replace(exchange, codec_cycles=0 * scored, validation_cycles=scored), work, bill, logged
        )

    def wait(self, busy_s: float, least_s: float) -> float:
        """The run's time is the wall clock's, so it also counts what lies between rounds."""
        before_s = self._counted_until_s
        assert before_s is not None
        self._sleep(max(before_s + busy_s + least_s - self._now(), 0.0))
        self._counted_until_s = self._now()
        return max(self._counted_until_s - before_s - busy_s, least_s)

    def _new_fit(self, device: int) -> DeviceFit:
        return DeviceFit(self._given.cycles(device, 0), self.problem.cycles_per_sample[device])
