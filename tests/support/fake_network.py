"""A real network's server against made-up devices, on a clock that only their work and their links move."""

import json
from dataclasses import dataclass

import numpy as np
from msgspec import to_builtins

from joulefl.client.app import make_client_app
from joulefl.core.loader import load_scenario
from joulefl.core.messages import RECORD
from joulefl.core.records import Layout, Score
from joulefl.lab.grid import InProcessGrid
from joulefl.server.network.measured import MeasuredNetwork
from joulefl.server.strategy import JouleStrategy
from joulefl.server.transport.exchange import DirectGrid
from joulefl.tasks.base import Trainer, Update

WEIGHTS = 4000


@dataclass
class Truth:
    """One device. The delay is there and back."""

    uplink_bps: float
    downlink_bps: float
    delay_s: float
    sample_s: float = 0.008
    fixed_s: float = 0.01
    signal_dbm: float = -50.0
    silent: bool = False


class Noise(Trainer):
    """A task that never learns, so that the policy stays in a hurry."""

    layout, cycles_per_sample, ceiling = Layout({"w": (WEIGHTS,)}), 1e6, 1.0

    def samples(self, device):
        return 1000

    def train(self, values, device, round_number, batch, model_steps):
        gradient = np.random.default_rng([device, round_number]).standard_normal(WEIGHTS, dtype=np.float32)
        return Update(gradient, gradient[:0], 1.0, 0.1)

    def initial_values(self):
        return np.zeros(WEIGHTS, dtype=np.float32)

    def validate(self, *arguments):
        return Score(0.1, 100)

    score_on_device = test = export = validate


class Shelf(InProcessGrid, DirectGrid):
    """The real client and strategy. Each exchange takes the time that `truths` say, give or take `noise`."""

    def __init__(self, truths, overrides=(), noise=0.05, seed=0):
        self.truths, self.now_s, self.probing_s = truths, 0.0, 0.0
        self._round_trips_s, self._noise, self._random = {}, noise, np.random.default_rng(seed)
        settings = {"network.real": True, "devices.count": len(truths), "task.local_steps": 1}
        settings |= {"task.partition": "dirichlet"}  # Every device is then owed a share of the work.
        settings |= {"targets.latency_s": 0.4, "targets.within_s": 1.0, "codec.downlink_bits": 1.0}
        scenario, trainer = load_scenario("mnist", settings | dict(overrides)), Noise()
        super().__init__(make_client_app(trainer=trainer), len(truths))
        self.strategy = JouleStrategy(scenario, trainer=trainer)
        self.strategy.allocation.network = MeasuredNetwork(
            self.strategy.allocation.problem, lambda: self.now_s, self.sleep
        )

    def sleep(self, seconds):
        self.now_s += seconds

    def play(self, rounds):
        lines = []
        for _ in range(rounds):
            self.strategy.admit(self, 1.0)
            lines.append(to_builtins(self.strategy.play_round(self)))
        return lines

    def name_of(self, node_id):
        return ""

    def dismiss(self, node_id, reason):
        raise AssertionError(reason)

    def round_trip_s(self, node_id):
        return self._round_trips_s[node_id]

    def send_and_receive(self, messages, *, timeout=None):
        messages, replies, longest_s = list(messages), [], 0.0
        for message, reply in zip(messages, super().send_and_receive(messages), strict=True):
            node, asked, answer = message.metadata.dst_node_id, message.content[RECORD], reply.content[RECORD]
            truth = self.truths[node - 2]
            jitter = self._random.lognormal(0, self._noise, 2)
            busy_s = (
                jitter[0] * (truth.fixed_s + asked["batch"] * truth.sample_s) if asked.get("batch") else 0
            )
            transit_s = truth.delay_s + _bits(asked) / truth.downlink_bps + _bits(answer) / truth.uplink_bps
            took_s = self._round_trips_s[node] = np.inf if truth.silent else busy_s + jitter[1] * transit_s
            answer["readings"] = json.dumps(
                {"busy_s": busy_s, "compute_s": busy_s, "signal_dbm": truth.signal_dbm}
            )
            replies += [reply] * bool(took_s <= timeout)
            longest_s = max(longest_s, min(took_s, timeout))
        self.now_s += longest_s + 0.002
        self.probing_s += longest_s * any(
            message.metadata.message_type == "query.probe" for message in messages
        )
        return replies


def _bits(record):
    parts = [part for value in record.values() for part in (value if isinstance(value, list) else [value])]
    return 8 * sum(len(part) for part in parts if isinstance(part, bytes))
