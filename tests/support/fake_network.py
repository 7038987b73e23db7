"""A real network's server against made-up devices, on a clock that only their work and their links move."""

import json
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np
from msgspec import to_builtins

from joulefl.client.app import make_client_app
from joulefl.core.loader import load_scenario
from joulefl.core.messages import RECORD
from joulefl.core.records import Layout, Score
from joulefl.lab.grid import InProcessGrid
from joulefl.server.network.measured import MeasuredNetwork
from joulefl.server.strategy import JouleStrategy
from joulefl.server.transport.exchange import DirectGrid, Traffic
from joulefl.tasks.base import Session, Trainer, mean_tally

WEIGHTS, HEADER_BYTES, SERVER_S = 20_000, 100, 0.002


@dataclass
class Truth:
    """One device. The delay is there and back."""

    uplink_bps: float
    downlink_bps: float
    delay_s: float
    sample_s: float = 0.002
    step_s: float = 0.005
    round_s: float = 0.01
    silent: bool = False
    readings: dict = field(default_factory=lambda: {"signal_dbm": -50.0})

    def work_s(self, batch, steps):
        return self.round_s + steps * (self.step_s + batch * self.sample_s) if batch else 0.0


class NoisySession(Session):
    loss, loss_rms, tally = 1.0, 1.0, mean_tally(0.1, 10)

    def __init__(self, key):
        self._random = np.random.default_rng(key)

    def gradient(self, batch):
        return self._random.standard_normal(WEIGHTS, dtype=np.float32)

    def move(self, change):
        pass

    def buffers(self):
        return np.zeros(0, np.float32)


class Noise(Trainer):
    """A task that never learns, so that the policy stays in a hurry."""

    layout, cycles_per_sample = Layout({"w": (WEIGHTS,)}), 1e6

    def samples(self, device):
        return 1000

    def training(self, values, device, round_number, model_steps, sample_losses=False):
        return nullcontext(NoisySession([device, round_number]))

    def initial_values(self):
        return np.zeros(WEIGHTS, dtype=np.float32)

    def validate(self, *arguments):
        return Score(0.1, 100)

    test = export = validate


class Shelf(InProcessGrid, DirectGrid):
    """The real client and strategy. Each exchange takes the time that `truths` say, give or take `noise`.

    On a `shared` link the messages take the air in turn, each for `message_s` besides its bits.
    """

    def __init__(self, truths, overrides=(), shared=False, message_s=0.0, noise=0.05, seed=0):
        self.truths, self.now_s, self.probing_s, self.bytes = truths, 0.0, 0.0, Counter()
        self._shared, self._message_s, self._noise = shared, message_s, noise
        self._traffic, self._random = {}, np.random.default_rng(seed)
        self._nodes = list(range(2, 2 + len(truths)))
        settings = {"network.real": True, "devices.count": len(truths), "run.rounds": 10_000}
        settings |= {"targets.latency_s": 0.4, "targets.within_s": 100.0, "policy.expected_samples": 10**7}
        scenario, trainer = load_scenario("mnist", settings | dict(overrides)), Noise()
        super().__init__(make_client_app(trainer=trainer), len(truths))
        self.strategy = JouleStrategy(scenario, trainer=trainer)
        self.network = MeasuredNetwork(self.strategy.allocation.problem, lambda: self.now_s, self.sleep)
        self.strategy.allocation.network = self.network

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

    def take_traffic(self, node_id):
        return self._traffic.pop(node_id, Traffic())

    def send_and_receive(self, messages, *, timeout=None):
        messages, replies, longest_s = list(messages), [], 0.0
        pairs = list(zip(messages, super().send_and_receive(messages), strict=True))
        truths = [self.truths[message.metadata.dst_node_id - 2] for message in messages]
        sizes = np.array([(_bytes(message), _bytes(reply)) for message, reply in pairs])
        rates_bps = np.array([(truth.downlink_bps, truth.uplink_bps) for truth in truths])
        air_s = (self._message_s + 8 * sizes / rates_bps).sum(axis=1)
        for (message, reply), truth, (down, up), own_s in zip(
            pairs, truths, sizes.tolist(), air_s, strict=True
        ):
            asked, jitter = message.content[RECORD], self._random.lognormal(0, self._noise, 2)
            steps = asked.get("steps", 1) + asked.get("survey", False)
            busy_s = jitter[0] * truth.work_s(asked.get("batch", 0), steps)
            took_s = busy_s + jitter[1] * (truth.delay_s + (air_s.sum() if self._shared else own_s))
            answers = bool(took_s <= timeout) and not truth.silent
            readings = {"busy_s": busy_s, "compute_s": busy_s} | truth.readings
            reply.content[RECORD]["readings"] = json.dumps(readings)
            replies += [reply] * answers
            self._traffic[message.metadata.dst_node_id] = Traffic(
                1, answers, down, up * answers, took_s * answers
            )
            self.bytes.update(down=down, up=up * answers)
            longest_s = max(longest_s, took_s if answers else timeout)
        self.now_s += longest_s + SERVER_S
        self.probing_s += longest_s * (messages[0].metadata.message_type == "query.probe")
        return replies


def _bytes(message):
    return HEADER_BYTES + sum(
        len(each) for each in message.content[RECORD].values() if isinstance(each, bytes)
    )
