"""The plan on real links, against brute force and closed forms."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from fake_network import Noise

from joulefl.allocator.joule.real_links import plan_on_links
from joulefl.core import cost
from joulefl.core.loader import load_scenario
from joulefl.core.progress import step_worth
from joulefl.core.records import Observation
from joulefl.server.problem import make_problem


def plan(pace, delay_s=(0.02, 0.05, 0.2), owed_s=0.0, owed_samples=None, **devices):
    count = len(delay_s)
    devices = {"count": count, "cycles_per_sample": 1e7, "freq_steps_hz": [[6e8, 1e9, 1.5e9]]} | devices
    settings = {
        "devices": devices,
        "task.local_steps": 2,
        "targets.latency_s": 0.5,
        "server.freq_min_hz": 3.3e9,
    }
    problem = make_problem(load_scenario("mnist", settings), Noise())
    seen = Observation(
        1, 0.0, problem.scenario.targets, np.ones(count, bool), np.zeros(count), np.array(delay_s)
    )
    seen = replace(seen, uplink_bps=np.full(count, 1e6))
    owed_samples = np.zeros(count) if owed_samples is None else owed_samples
    decision = plan_on_links(problem, seen, np.arange(count), pace, owed_s, owed_samples)
    return problem, decision, *price(problem, seen, decision)


def price(problem, seen, decision):
    """Return a plan's length, effective samples and energy."""
    devices, server = decision.devices, problem.scenario.server
    cycles, server_cycles = (
        problem.cycles(devices, decision.batch),
        problem.server_cycles_per_gradient * len(devices),
    )
    device_s = cost.device_time_s(
        cycles, decision.freq_hz, problem.payload_bits(decision.bits), decision.rate_bps
    )
    length_s = cost.round_latency_s(seen.delay_s[devices] + device_s, server_cycles, decision.server_freq_hz)
    energy_j = cost.cpu_energy_j(problem.fleet.kappa[devices], cycles, decision.freq_hz).sum()
    energy_j += cost.cpu_energy_j(server.kappa, server_cycles, decision.server_freq_hz)
    return length_s, 2 * step_worth(decision.weight.sum()), energy_j + problem.idle_power_w * length_s


@pytest.mark.parametrize(("pace", "idle_w"), list(product([0, 20, 100, 1e6], [0, 3])))
def test_a_plan_meets_the_limit_and_any_pace_within_reach_on_the_boards_steps(pace, idle_w):
    _, decision, length_s, worth, _ = plan(pace, idle_power_w=idle_w)
    assert list(decision.devices) == [0, 1, 2]
    assert length_s <= 0.5 + 1e-9
    assert set(decision.freq_hz) <= {6e8, 1e9, 1.5e9}
    assert worth / length_s >= pace or pace == 1e6


def test_clocks_are_slowed_when_there_is_time_but_not_when_idling_costs_more():
    assert plan(20)[1].freq_hz.mean() < 0.5 * 1.5e9
    assert set(plan(1e6)[1].freq_hz) == {1.5e9}
    assert set(plan(20, idle_power_w=30)[1].freq_hz) == {1.5e9}


def test_in_a_hurry_one_device_is_near_the_fastest_batch():
    problem, _, length_s, worth, _ = plan(1e6, delay_s=(0.05,))
    batch = np.arange(1, 33)
    each_s = 0.05 + 0.002 + problem.cycles(np.array([0]), batch) / 1.5e9
    assert worth / length_s >= 0.8 * (2 * step_worth(batch) / each_s).max()


def test_a_device_that_cannot_meet_the_limit_is_left_out_unless_none_can():
    assert list(plan(100, delay_s=(0.02, 0.6, 0.2))[1].devices) == [0, 2]
    assert list(plan(100, delay_s=(0.9, 0.6, 0.7))[1].devices) == [1]


def test_a_debt_of_latency_shortens_the_round_and_keeps_the_devices():
    _, decision, length_s, _, _ = plan(1e6, owed_s=1.0)
    assert length_s < 0.4
    assert len(decision.devices) == 3


def test_when_the_server_cannot_take_everyone_those_most_owed_go_first():
    _, decision, length_s, _, _ = plan(1e6, delay_s=(0.02,) * 2000, owed_samples=np.arange(2000.0))
    assert length_s <= 0.5 + 1e-9
    assert list(decision.devices) == list(range(2000 - len(decision.devices), 2000))
    assert 100 < len(decision.devices) < 2000
