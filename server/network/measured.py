"""A real network: every time is measured, and the latency limit is held on the wall clock."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
from flwr.serverapp import Grid

from joulefl.allocator.base import Policy, Problem
from joulefl.channel_emulator import ledger
from joulefl.core.errors import InputError
from joulefl.core.messages import Hello, TrainReply
from joulefl.core.records import Bill, Floats, Observation, State, Work
from joulefl.server.network.base import Network, Readings
from joulefl.server.network.device_fit import DeviceFit, Exchange
from joulefl.server.network.probing import Allowance, is_due, probe
from joulefl.server.network.time_fit import TimeFit
from joulefl.server.roster import Roster
from joulefl.server.transport.exchange import DirectGrid

#: A surprise on a link is looked into at once if it comes to this share of the latency limit.
_MATTERS = 0.15
#: What cannot wait may overdraw its allowance by this many latency limits.
_OVERDRAFT = 2.0
#: A device with a long backlog returns only with this share of the limit to spare, so that it can stay.
_MARGIN = 0.15
_SERVER_JITTER_S = 0.002
#: The most of the wall-clock time to spend on tests that send the whole model to every device.
_TEST_SHARE = 0.2


class MeasuredNetwork(Network):
    """Learns each device from its rounds and from probes.

    A round's latency runs from its planning to the model's step. The run's time also counts what lies between
    rounds: evaluation, probes and checkpoints. Energy is still modelled, from the measured times.
    """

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
        self._catching_up = Allowance(scenario.network.probe_share)
        self._testing = Allowance(_TEST_SHARE)
        self._test_began_s: float | None = None
        self._round, self._limit_s = 0, scenario.targets.latency_s
        self._counted_until_s: float | None = None
        self._began_s = 0.0
        self._downlink_bits = self._hidden_s = np.zeros(len(problem.fleet))

    def join(self, device: int, hello: Hello) -> None:
        """Start afresh with a device that has just joined: it may be on another link by now."""
        super().join(device, hello)
        self._fits[device] = self._new_fit(device)

    def prepare(self, grid: Grid, roster: Roster) -> None:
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

    def observe(self, blank: Observation, downlink_bits: Floats, policy: Policy, state: State) -> Observation:
        """Give each device's upload rate, and as its delay all else that does not depend on the plan."""
        self._began_s = self._now()
        self._round, self._limit_s, self._downlink_bits = blank.round, blank.targets.latency_s, downlink_bits
        delay_s, down_bit_s, up_bit_s = np.array([fit.link.costs for fit in self._fits]).T
        self._hidden_s = self._catch_up_s(down_bit_s)
        delay_s = delay_s + downlink_bits * down_bit_s - self._hidden_s + self._server.costs[0]
        return replace(blank, delay_s=delay_s, uplink_bps=1 / up_bit_s)

    def _catch_up_s(self, down_bit_s: Floats) -> Floats:
        """Return the time to send each device the steps that it missed, where the policy is not to see it.

        That backlog only grows. Charged to one round, it would keep a device out for good, even once its link
        had recovered. So the latency queue makes up for the long round, and long backlogs have an allowance.
        """
        problem, scenario = self.problem, self.problem.scenario
        one_step_bits = problem.codec.weights * scenario.codec.downlink_bits + 32 * (problem.buffers + 1)
        backlog_s = np.maximum(self._downlink_bits - one_step_bits, 0) * down_bit_s
        overdraft_s = _OVERDRAFT * self._limit_s
        in_debt = self._catching_up.debt_s(self._began_s) > overdraft_s
        affordable = not in_debt and backlog_s < scenario.run.reply_timeout_s / 2
        return np.where(
            backlog_s <= overdraft_s, backlog_s, (backlog_s - _MARGIN * self._limit_s) * affordable
        )

    def settle(self, work: Work, replies: Mapping[int, TrainReply]) -> tuple[Work, Bill, Readings]:
        """Learn from the round. Return its work with the measured times in it, and the bill of that work."""
        logged = {device: dict(reply.readings) for device, reply in replies.items()}
        plan, server = work.decision, self.problem.scenario.server
        if not len(plan.devices):
            self._sleep(work.latency_limit_s)
        latency_s = self._now() - self._began_s
        if (catch_up_s := self._hidden_s[plan.devices].max(initial=0)) > _OVERDRAFT * self._limit_s:
            self._catching_up.spend(self._began_s, catch_up_s)
        # A device that gave no answer held the round up to its end, and is charged the work that was planned.
        round_trip_s = np.full(len(plan.devices), latency_s)
        freq_hz, busy_s = plan.freq_hz.copy(), np.minimum(work.cycles / plan.freq_hz, latency_s)
        rate_bps = plan.rate_bps.copy()
        for slot, device in enumerate(plan.devices.tolist()):
            if (
                device in replies
                and (took_s := self._grid.round_trip_s(self._roster.nodes[device])) is not None
            ):
                fit, readings = self._fits[device], logged[device]
                bits = self._downlink_bits[device], work.payload_bits[slot]
                samples = int(plan.batch[slot]) * self.problem.scenario.task.local_steps
                exchange = Exchange.of(took_s, readings, bits, samples, plan.freq_hz[slot])
                if replies[device].status == "ok":
                    fit.after_round(self._round, exchange, _MATTERS * self._limit_s)
                round_trip_s[slot], busy_s[slot], rate_bps[slot] = took_s, exchange.busy_s, fit.uplink_bps
                freq_hz[slot] = np.clip(readings.get("freq_hz", freq_hz[slot]), 1e6, 2 * freq_hz[slot])
                readings.update(round_trip_s=took_s, delay_s=fit.delay_s)
                readings.update(uplink_bps=fit.uplink_bps, downlink_bps=fit.downlink_bps)
        server_s = max(latency_s - round_trip_s.max(initial=0), 0.0) if len(plan.devices) else 0.0
        if server_s:
            self._server.update((1, len(plan.devices)), server_s)
        transit_s = round_trip_s - busy_s
        rate_bps = np.maximum(rate_bps, work.payload_bits / np.maximum(transit_s, 1e-9))
        work = replace(
            work,
            decision=replace(plan, freq_hz=freq_hz, rate_bps=rate_bps, server_freq_hz=server.freq_max_hz),
            cycles=busy_s * freq_hz,
            downlink_s=np.maximum(transit_s - work.payload_bits / rate_bps, 0),
            server_cycles=server_s * server.freq_max_hz,
        )
        fleet = self.problem.fleet
        full_power_w = fleet.tx_power_max_w[plan.devices]  # A real radio does not turn itself down.
        return work, ledger.itemize(self.problem.scenario, fleet, work, latency_s, full_power_w), logged

    def allows_test(self) -> bool:
        """Return whether to test on the devices now. On a slow link, that takes as long as many rounds."""
        self._test_began_s = None if self._testing.debt_s(self._now()) else self._now()
        return self._test_began_s is not None

    def elapsed_s(self, bill: Bill) -> float:
        """Return the wall-clock time since the last call, or since the first round was prepared."""
        before_s, self._counted_until_s = self._counted_until_s, self._now()
        assert before_s is not None
        if self._test_began_s is not None:
            self._testing.spend(self._test_began_s, self._counted_until_s - self._test_began_s)
            self._test_began_s = None
        return self._counted_until_s - before_s

    def _new_fit(self, device: int) -> DeviceFit:
        return DeviceFit(self._given.cycles(device, 0), self.problem.cycles_per_sample[device])
