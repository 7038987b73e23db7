"""What the server has learned of real links and processors, in the terms of the emulator's own model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from joulefl.allocator.base import Problem
from joulefl.core import cost
from joulefl.core.records import Decision, Exchange, Floats, Ints, Observation
from joulefl.server.network.time_fit import TimeFit
from joulefl.server.network.timing import Timed

#: The guess at a link before it is measured.
_FIRST_DELAY_S, _FIRST_RATE_BPS = 0.01, 10e6
#: Guesses where the scenario has none: the cycles of a round and of a step, and the server's seconds.
_FIRST_CYCLES, _FIRST_SERVER_S = 1e6, 1e-3
_LINK_JITTER_S, _COMPUTE_JITTER_S = 0.002, 0.0005
#: The server's fit is one of a single device.
_SERVER = np.zeros(1, dtype=np.int64)


class LinkFit:
    """Each device's transit is  delay + its own time on the air + sharing · the others',  where

    time on the air = 2 · message_s + bits down / rate down + bits up / rate up
    """

    def __init__(self, devices: int) -> None:
        guess = _FIRST_DELAY_S, 1 / _FIRST_RATE_BPS, 1 / _FIRST_RATE_BPS
        self._fit = TimeFit([guess] * devices, (1.5, 2.0, 2.0), _LINK_JITTER_S)
        self.sharing, self.message_s = 1.0, 0.0
        self.knows_sharing = False

    def figures(self, device: int) -> dict[str, float]:
        delay_s, down_bit_s, up_bit_s = self._fit.costs[device].tolist()
        own = {"delay_s": delay_s, "uplink_bps": 1 / up_bit_s, "downlink_bps": 1 / down_bit_s}
        return own | {"sharing": self.sharing, "message_s": self.message_s}

    def observed(self, blank: Observation, server_s: float) -> Observation:
        """Fill in the links. `server_s` is the part of a round that the server takes whatever it is asked."""
        delay_s, down_bit_s, up_bit_s = self._fit.costs.T
        return replace(
            blank,
            round_trip_s=delay_s + server_s,
            uplink_bps=1 / up_bit_s,
            downlink_bps=1 / down_bit_s,
            message_s=self.message_s,
            sharing=self.sharing,
        )

    def bit_s(self, devices: Ints) -> Floats:
        """Return the time that a bit for each of them takes ([device, down or up]), if they all get one."""
        own = self._fit.costs[devices, 1:]
        return cost.air_wait_s(own.T, self.sharing).T

    def air_s(self, exchange: Exchange) -> tuple[Floats, Floats]:
        """Return the time on the air of each request, and of each reply."""
        _, down_bit_s, up_bit_s = self._fit.costs[exchange.plan.devices].T
        down_s, up_s = exchange.downlink_bits * down_bit_s, np.maximum(exchange.uplink_bits, 1) * up_bit_s
        return self.message_s + down_s, self.message_s + up_s

    def transit_s(self, exchange: Exchange) -> Floats:
        down_s, up_s = self.air_s(exchange)
        return self._fit.costs[exchange.plan.devices, 0] + cost.air_wait_s(down_s + up_s, self.sharing)

    def update(self, timed: Timed) -> Ints:
        """Learn from an exchange. Return the devices whose time came as a surprise."""
        devices, (amounts, seconds) = timed.exchange.plan.devices[timed.clean], self._rows(timed)
        return devices[self._fit.update(devices, amounts[timed.clean], seconds[timed.clean])]

    def restart(self, series: Sequence[Timed]) -> None:
        """Learn anew from several exchanges with the same devices."""
        clean = np.all([timed.clean for timed in series], axis=0)
        amounts, seconds = (np.stack(each, axis=1) for each in zip(*map(self._rows, series), strict=True))
        self._fit.restart(series[0].exchange.plan.devices[clean], amounts[clean], seconds[clean])

    def compare(self, together: Sequence[Timed], alone: Sequence[Timed], slot: int) -> None:
        """Learn `sharing` and `message_s` from a short and a long request, sent to several devices `together`
        and then `alone` to the one at `slot` among them."""
        others = len(together[0].clean) - 1

        def bit_s(short: Timed, long: Timed, at: int) -> float:
            more_s = max(long.transit_s[at] - short.transit_s[at], 0) + _LINK_JITTER_S / 4
            return float(more_s / (long.exchange.downlink_bits[at] - short.exchange.downlink_bits[at]))

        alone_bit_s = bit_s(alone[0], alone[1], 0)
        slower = bit_s(together[0], together[1], slot) / alone_bit_s
        sharing = min(max((slower - 1) / others, 0.0), 1.0)
        short = together[0].exchange
        bits_s = (short.downlink_bits[slot] + short.uplink_bits[slot]) * alone_bit_s
        each_s = (together[0].transit_s[slot] - alone[0].transit_s[0]) / others - sharing * bits_s
        weight = 0.5 if self.knows_sharing else 1.0
        self.sharing += weight * (sharing - self.sharing)
        self.message_s += weight * (max(float(each_s), 0.0) / 2 - self.message_s)
        self.knows_sharing = True

    def _rows(self, timed: Timed) -> tuple[Floats, Floats]:
        """Return the amounts and the seconds to fit. On a shared link, each bit takes longer."""
        exchange, count = timed.exchange, len(timed.clean)
        bits = np.stack([exchange.downlink_bits, exchange.uplink_bits], axis=1)
        bit_s = self._fit.costs[exchange.plan.devices, 1:]
        crowded = cost.air_wait_s((bits * bit_s).T, self.sharing).T / bit_s
        messages_s = 2 * self.message_s * (1 + self.sharing * (count - 1))
        return np.column_stack([np.ones(count), crowded]), np.maximum(timed.transit_s - messages_s, 0)


class ProcessorFit:
    """Each device's cycles are  a round's + steps · (a step's + batch · a sample's) + a factor · the rest.

    The rest is what `Problem` counts for the codec, the shaping of steps and surveys. Cycles are seconds at
    the clock that was asked for, so a board that is throttled, or busy with something else, needs more.
    The server takes a time for each round and a time for each gradient, besides its codec.
    """

    def __init__(self, problem: Problem) -> None:
        devices, count = problem.scenario.devices, len(problem.fleet)
        per_round, per_step = (
            np.maximum(cost.per_device(given, count), _FIRST_CYCLES)
            for given in (devices.cycles_per_round, devices.cycles_per_step)
        )
        guesses = np.column_stack([per_round, per_step, problem.cycles_per_sample, np.ones(count)])
        self._devices = TimeFit(guesses, (1.5, 1.5, 1.5, 0.7), _COMPUTE_JITTER_S)
        self._server = TimeFit([(_FIRST_SERVER_S, _FIRST_SERVER_S / 2)], (1.5, 1.5), _COMPUTE_JITTER_S)
        scenario = problem.scenario.edited("devices", cycles_per_round=(0.0,), cycles_per_step=(0.0,))
        scenario = scenario.edited("server", cycles_per_gradient=1.0)
        self._rest = replace(problem, scenario=scenario, cycles_per_sample=np.zeros(count))
        """The problem without the costs that are fitted one by one, so that it counts only the rest."""

    @property
    def server_s(self) -> float:
        """For a round, however many devices it has."""
        return float(self._server.costs[0, 0])

    @property
    def costs(self) -> Floats:
        """All that `applied` hands on, as one array."""
        return np.append(self._devices.costs, self._server.costs[0, 1])

    def guess(self, device: int, cycles_per_sample: float) -> None:
        self._devices.costs[device, 2] = cycles_per_sample

    def applied(self, problem: Problem) -> Problem:
        """Return the problem with what is known in the place of the scenario's figures."""
        per_round, per_step, per_sample, factor = self._devices.costs.T.copy()
        rest, given = self._rest, self._rest.scenario.devices
        encode = given.encode_cycles_per_weight or (rest.codec.encode_cycles_per_weight,)
        decode = given.decode_cycles_per_weight or (rest.deltas.decode_cycles_per_weight,)
        scenario = problem.scenario.edited(
            "devices",
            cycles_per_round=tuple(per_round.tolist()),
            cycles_per_step=tuple(per_step.tolist()),
            encode_cycles_per_weight=tuple((factor * cost.per_device(encode, len(factor))).tolist()),
            decode_cycles_per_weight=tuple((factor * cost.per_device(decode, len(factor))).tolist()),
        )
        per_gradient = float(self._server.costs[0, 1]) * scenario.server.freq_max_hz
        return replace(
            problem,
            scenario=scenario.edited("server", cycles_per_gradient=per_gradient),
            cycles_per_sample=per_sample,
            shaping_cycles=rest.shaping_cycles * float(factor.mean()),
        )

    def seconds(self, plan: Decision) -> Floats:
        return self._devices.predict(plan.devices, self._amounts(plan))

    def update(self, timed: Timed) -> None:
        """Learn from a round's training."""
        plan, clean, rest = timed.exchange.plan, timed.clean, self._rest
        self._devices.update(plan.devices[clean], self._amounts(plan)[clean], timed.compute_s[clean])
        if len(clean) and clean.all():
            codec_s = (
                rest.server_cycles(plan.bits, plan.downlink_bits).sum() / rest.scenario.server.freq_max_hz
            )
            amounts, seconds = np.array([(1.0, len(clean))]), np.array([max(timed.server_s - codec_s, 0.0)])
            self._server.update(_SERVER, amounts, seconds)

    def restart(self, series: Sequence[Timed]) -> None:
        """Learn anew from the trials in several probes of the same devices."""
        plans = [timed.exchange.plan for timed in series]
        tried = np.all([timed.clean & (timed.exchange.plan.batch > 0) for timed in series], axis=0)
        amounts = np.stack([self._amounts(plan) for plan in plans], axis=1)
        seconds = np.stack([timed.compute_s for timed in series], axis=1)
        self._devices.restart(plans[0].devices[tried], amounts[tried], seconds[tried])

    def _amounts(self, plan: Decision) -> Floats:
        assert plan.steps is not None
        steps = plan.steps + plan.survey
        rest = self._rest.cycles(plan.devices, 0, plan.bits, plan.steps, plan.downlink_bits, plan.survey)
        amounts = np.column_stack([np.ones(len(steps)), steps, steps * plan.batch, rest])
        return amounts * ((plan.batch > 0) / plan.freq_hz)[:, None]
