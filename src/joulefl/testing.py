"""The contracts that every policy, codec and channel model must keep. Call them from your own tests.

Each takes what the scenario's key takes, a built-in name or ``file.py:Class``, and raises `AssertionError`
with the rule that was broken, or the `InputError` that a run would end with.
"""

import contextlib
import copy
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, is_dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from joulefl.allocator import make_policy
from joulefl.allocator.base import Policy, Problem
from joulefl.allocator.plugin import fault_in
from joulefl.channel_emulator.plugin import PluginModel
from joulefl.core.codecs import Codec, make_codec
from joulefl.core.errors import InputError, PayloadError
from joulefl.core.loader import load_scenario
from joulefl.core.records import Decision, Feedback, Observation, State, Vector
from joulefl.core.state import read_states, states_file
from joulefl.lab.rehearsal import cnn_problem, power_law, rehearse

__all__ = ["check_channel", "check_codec", "check_policy"]

Overrides = Mapping[str, Any] | None


def check_policy(
    name: str, scenario: str | Path = "mixed-fleet", overrides: Overrides = None, rounds: int = 30
) -> None:
    """Play rounds against the scenario's channel, with a made-up learning curve in the place of a model.

    Some rounds have nobody online, one device, a deep fade or lost gradients. In each, the plan must be
    feasible and the arguments untouched, and a new policy that is given the saved state must do the same.
    """
    settings = load_scenario(scenario, {**(overrides or {}), "policy.name": name, "run.rounds": rounds})
    for _ in rehearse(cnn_problem(settings), power_law(500), _hardship, make_policy=_Checked, lose_one_in=7):
        pass


def check_codec(name: str, overrides: Overrides = None, unbiased: bool = True) -> None:
    """Check size, repeatability, damaged payloads and, unless told not to, bias, at each width."""
    settings = load_scenario("mnist", {**(overrides or {}), "codec.name": name}).codec
    sizes = (700, 1, 299)
    codec, twin = make_codec(settings, sizes), make_codec(settings, sizes)
    random = np.random.default_rng(0)
    gradient = (0.1 * random.laplace(0.2, size=codec.weights)).astype(np.float32)
    spike = np.eye(1, codec.weights, 5, dtype=np.float32)[0]
    _require(list(codec.widths) == sorted(set(codec.widths)), "widths should ascend")
    for bits, most in zip(codec.widths, codec.payload_bits(np.array(codec.widths)), strict=True):
        _require(codec.nearest_width(bits) == bits, "nearest_width should keep each of the widths")
        for vector in (0 * spike, spike, gradient):
            payload = _call_purely(codec.encode, vector, bits, 1)
            _require(8 * len(payload) <= most, f"a payload at {bits} bits should fit payload_bits")
            _require(payload == twin.encode(vector, bits, 1), "the same seed should give the same payload")
            estimate = twin.decode(payload, bits, 1)
            _require(
                estimate.shape == vector.shape and np.isfinite(estimate).all(), "estimates should be finite"
            )
            _require_equal(
                estimate, codec.decode(payload, bits, 1), "decode should depend on its arguments alone"
            )
        for damaged in (b"", payload[:-1], payload + b"\1", random.bytes(len(payload))):
            try:
                with contextlib.suppress(PayloadError), np.errstate(all="ignore"):
                    codec.decode(damaged, bits, 1)
            except InputError as error:
                raise AssertionError(f"a damaged payload should raise only PayloadError: {error}") from error
        if unbiased:
            _check_unbiased(codec, gradient, bits)


def check_channel(
    path: str, scenario: str | Path = "mnist", overrides: Overrides = None, rounds: int = 30
) -> None:
    """Check that a model gives finite gains, and the same ones in whatever order rounds are asked for."""
    settings = load_scenario(scenario, {**(overrides or {}), "channel.model": path})
    moments = [(number, (number - 1) * settings.targets.latency_s) for number in range(1, rounds + 1)]
    model, twin = PluginModel(settings), PluginModel(settings)
    answers = {moment: (model.amplitude(*moment), model.online(*moment)) for moment in moments}
    for moment in 2 * moments[::-1]:
        again = twin.amplitude(*moment), twin.online(*moment)
        _require_equal(
            answers[moment], again, "a round's channel should depend on its arguments and the seed alone"
        )


class _Checked(Policy):
    """The scenario's policy. A twin that is given the saved state repeats each call."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._policy = make_policy(problem)

    def start(self) -> State:
        state = self._policy.start()
        _require_equal(
            state, make_policy(self.problem).start(), "start should give the same state every time"
        )
        return state

    def decide(self, observation: Observation, state: State) -> Decision:
        plan = _call_purely(self._policy.decide, observation, state)
        fault = fault_in(self.problem, observation, plan)
        _require(fault is None, f"in round {observation.round}, {fault}")
        again = make_policy(self.problem).decide(observation, _saved_and_loaded(state))
        _require_equal(plan, again, "decide should depend on its arguments and the seed alone")
        return plan

    def update(self, observation: Observation, decision: Decision, feedback: Feedback, state: State) -> State:
        new = _call_purely(self._policy.update, observation, decision, feedback, state)
        again = make_policy(self.problem).update(observation, decision, feedback, _saved_and_loaded(state))
        _require_equal(new, again, "update should depend on its arguments and the seed alone")
        _require(
            all(np.isfinite(float(new[name])) for name in self._policy.queues), "queues should stay finite"
        )
        return new


def _hardship(seen: Observation) -> Observation:
    count, turn = len(seen.online), seen.round % 10
    online = {3: np.zeros(count, bool), 5: np.arange(count) == count - 1}.get(turn, seen.online)
    return replace(seen, online=online, gain=seen.gain * (1e-4 if turn == 7 else 1))


def _check_unbiased(codec: Codec, vector: Vector, bits: float, draws: int = 100) -> None:
    errors = np.array(
        [codec.decode(codec.encode(vector, bits, seed), bits, seed) - vector for seed in range(draws)], float
    )
    # Without bias, averaging divides the squared error by the draws, and the error along the vector is luck.
    signal = float(vector @ vector)
    along = errors @ vector / signal
    averages_out = np.sum(errors.mean(0) ** 2) <= 2 * np.sum(errors**2) / draws**2 + 1e-12 * signal
    _require(
        averages_out and abs(along.mean()) <= 5 * stats.sem(along) + 1e-6,
        f"estimates at {bits} bits are biased",
    )


def _saved_and_loaded(state: State) -> State:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "state")
        try:
            path.write_bytes(b"".join(states_file({"policy": state})))
        except Exception as error:
            raise AssertionError(
                f"a state should hold only numbers and arrays, to be saved: {error}"
            ) from error
        return read_states(path)["policy"]


def _call_purely(method: Any, *arguments: Any) -> Any:
    before = copy.deepcopy(arguments)
    result = method(*arguments)
    for old, new in zip(before, arguments, strict=True):
        _require_equal(old, new, f"{method.__name__} should leave its arguments as they are")
    return result


def _require_equal(one: Any, other: Any, rule: str) -> None:
    one, other = (asdict(thing) if is_dataclass(thing) else thing for thing in (one, other))  # type: ignore[arg-type]
    np.testing.assert_equal(one, other, rule)


def _require(condition: Any, rule: str) -> None:
    if not condition:
        raise AssertionError(rule)
