"""A real network: every time is measured, and the latency limit is held on the wall clock."""

import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from flwr.serverapp import Grid

from joulefl.allocator.base import Policy, Problem
from joulefl.core import billing
from joulefl.core.errors import InputError
from joulefl.core.probes import PROBE, ProbeReply, ProbeRequest
from joulefl.core.records import Bools, Exchange, Ints, Observation, State
from joulefl.server.network import timing
from joulefl.server.network.base import Charge, Network, Readings
from joulefl.server.network.fleet_fit import LinkFit, ProcessorFit
from joulefl.server.network.probing import Prober, ProbeSchedule
from joulefl.server.network.timing import Timed
from joulefl.server.roster import Roster
from joulefl.server.transport.exchange import DirectGrid, Traffic

#: A link is probed at once if its time is off its prediction by this share of the latency limit.
_URGENT_SHARE = 0.15
#: The policy is told the processors' costs again once the logarithm of one has moved by this much.
_COST_CHANGE = 0.1
#: Besides `run.reply_timeout_s`, a reply may take this many times as long as expected.
_TIMEOUT_FACTOR = 4.0
#: A device that has missed its probes gets twice as long each time, up to this many times as long.
_MOST_BACKOFF = 16


class MeasuredNetwork(Network):
    """Learns each device from its rounds and from probes. Energy is modelled, from the measured times."""

    is_real = True

    def __init__(
        self,
        problem: Problem,
        now: Callable[[], float] = time.perf_counter,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        scenario, count = problem.scenario, len(problem.fleet)
        scenario = scenario.edited("server", freq_min_hz=scenario.server.freq_max_hz)
        scenario = scenario.edited("codec", charge_cycles=True, charge_headers=True)  # Nothing real is free.
        self.problem = problem = replace(problem, scenario=scenario)
        self._now, self._sleep = now, sleep
        self._links, self._processors = LinkFit(count), ProcessorFit(problem)
        self._schedule = ProbeSchedule(count, scenario.network.probe_share)
        self._applied_costs = self._processors.costs
        self._nodes: dict[int, int] = {}
        """Each device's node, also after the roster has forgotten it."""
        self._greetings: dict[int, Traffic] = {}
        """The bytes of each device's joining, until they are billed."""
        self._backoff = np.ones(count)
        self._round, self._limit_s = 0, scenario.targets.latency_s
        self._counted_until_s: float | None = None
        self._began_s = 0.0

    def prepare(self, grid: Grid, roster: Roster, charged: Bools) -> list[Charge]:
        """Probe whoever needs it, and put what is known by now into the problem."""
        if not isinstance(grid, DirectGrid):
            raise InputError("network.real needs `joulefl server`: no other runtime times each device's link")
        self._grid, self._roster, began_s = grid, roster, self._now()
        if self._counted_until_s is None:
            self._counted_until_s = began_s
        connected, newcomers = sorted(roster.nodes), self._newcomers()
        due, trials = newcomers, True
        if not newcomers:
            knows_sharing = self._links.knows_sharing
            due, trials = self._schedule.due(self._round, connected, began_s, self._limit_s, knows_sharing)
        series = self._probed(np.array(due, dtype=np.int64), trials, charged)
        if series:
            # Newcomers count for one round at most, or they would use up the time for urgent probes.
            took_s = self._now() - began_s
            self._schedule.spend(began_s, min(took_s, self._limit_s) if newcomers else took_s)
            self._schedule.probed(self._round, series, trials)
        costs = self._processors.costs
        if series or np.abs(np.log(costs / self._applied_costs)).max() > _COST_CHANGE:
            self.problem, self._applied_costs = self._processors.applied(self.problem), costs
        return [self._charge(timed) for timed in series]

    def _newcomers(self) -> list[int]:
        """Return the devices on a new connection. Each may be on another link by now."""
        newcomers = []
        for device, node in sorted(self._roster.nodes.items()):
            if (greeting := self._grid.take_traffic(node)).requests:
                self._greetings[device] = greeting
            if device not in self._nodes:
                self._processors.guess(device, self.problem.cycles_per_sample[device])
            if self._nodes.get(device) != node:
                self._nodes[device] = node
                newcomers.append(device)
        return newcomers

    def _probed(self, devices: Ints, trials: bool, charged: Bools) -> list[Timed]:
        """A device with a flat battery is only asked for its readings, which say when it has charged."""
        prober = Prober(self.problem, self._links, self._processors, self._send_probes, self._limit_s)
        able, flat = devices[charged[devices]], devices[~charged[devices]]
        return (prober.measure(able, trials) if len(able) else []) + (
            prober.ask_readings(flat) if len(flat) else []
        )

    def _send_probes(self, exchange: Exchange, requests: list[ProbeRequest]) -> Timed:
        roster, devices = self._roster, exchange.plan.devices
        timeout_s = (self._timeout_s(exchange) + self._limit_s) * self._backoff[devices].max()
        self.begin()
        messages = [
            roster.message(device, request, f"query.{PROBE}")
            for device, request in zip(devices.tolist(), requests, strict=True)
        ]
        replies = roster.answers(self._grid.send_and_receive(messages, timeout=timeout_s), ProbeReply)
        timed = self._timed(exchange, {device: reply.readings for device, reply in replies})
        late = timed.round_trip_s >= timeout_s
        self._backoff[devices[late]] = np.minimum(2 * self._backoff[devices[late]], _MOST_BACKOFF)
        return timed

    def observe(self, blank: Observation, policy: Policy, state: State) -> Observation:
        self._began_s, self._round, self._limit_s = self._now(), blank.round, blank.targets.latency_s
        return self._links.observed(blank, self._processors.server_s)

    def begin(self) -> None:
        self._began_s = self._now()

    def timeout_s(self, observation: Observation, exchange: Exchange) -> float:
        return self._timeout_s(exchange)

    def _timeout_s(self, exchange: Exchange) -> float:
        expected_s = self._links.transit_s(exchange) + exchange.cycles / exchange.plan.freq_hz
        return self.problem.scenario.run.reply_timeout_s + _TIMEOUT_FACTOR * float(expected_s.max(initial=0))

    def settle(self, observation: Observation, exchange: Exchange, readings: Readings) -> Charge:
        """Learn from an exchange. Return it with the measured times and bytes in it, and the bill of that."""
        devices = exchange.plan.devices
        if exchange.purpose == "join":
            return self._joining(observation, exchange)
        if not len(devices):
            self._sleep(self._limit_s)
            return self._charge(Timed.of(exchange, [], {}, self._limit_s))
        timed = self._timed(exchange, readings)
        off_s = np.abs(timed.transit_s - self._links.transit_s(timed.exchange))
        surprising = np.intersect1d(
            self._links.update(timed), devices[off_s >= _URGENT_SHARE * self._limit_s]
        )
        self._schedule.heard(self._round, timed, surprising)
        if exchange.purpose == "train":
            self._processors.update(timed)
            self._backoff[devices[timed.clean]] = 1
        return self._charge(timed)

    def _joining(self, observation: Observation, exchange: Exchange) -> Charge:
        """A device answers once it has loaded its data, so bytes are counted but their time is modelled."""
        greetings = [self._greetings.pop(device, Traffic()) for device in exchange.plan.devices.tolist()]
        down_bits, up_bits = 8.0 * np.array([(each.sent_bytes, each.received_bytes) for each in greetings]).T
        problem, exchange = self.problem, replace(exchange, downlink_bits=down_bits, uplink_bits=up_bits)
        work = problem.work(replace(observation, sharing=0.0), exchange)
        return Charge(exchange, work, billing.charge(problem.scenario, problem.fleet, work))

    def _timed(self, exchange: Exchange, readings: Readings) -> Timed:
        traffic = [self._grid.take_traffic(self._nodes[device]) for device in exchange.plan.devices.tolist()]
        return Timed.of(exchange, traffic, readings, self._now() - self._began_s)

    def _charge(self, timed: Timed) -> Charge:
        took_s = dict(zip(timed.exchange.plan.devices.tolist(), timed.round_trip_s.tolist(), strict=True))
        readings = {
            device: own | {"round_trip_s": took_s[device]} | self._links.figures(device)
            for device, own in timed.readings.items()
        }
        charge = timing.charge(self.problem, timed, *self._links.air_s(timed.exchange))
        return replace(charge, readings=readings)

    def wait(self, busy_s: float, least_s: float) -> float:
        """The run's time is the wall clock's, so it also counts what lies between rounds."""
        before_s = self._counted_until_s
        assert before_s is not None
        if least_s:
            self._sleep(max(before_s + busy_s + least_s - self._now(), 0.0))
        waited_s = max(self._now() - before_s - busy_s, least_s)
        self._counted_until_s = before_s + busy_s + waited_s
        return waited_s
