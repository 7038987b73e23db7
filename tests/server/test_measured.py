"""Real-network mode, against made-up devices whose links and processors are known, on a made-up clock."""

import numpy as np
import pytest
from bills import check_line
from fake_network import WEIGHTS, Shelf, Truth

from joulefl.core.messages import Hello
from joulefl.server.network.time_fit import TimeFit
from joulefl.server.problem import with_device

LIMIT_S = 0.4
#: Every device works in every round, so each download is as long as planned.
ALL_WORK = {
    "policy.name": "fixed",
    "policy.plan": {"devices": 6, "batch": 4, "bits": 1.0},
    "codec.downlink_bits": 1.0,
}


def truths():
    """One bit a weight takes 5, 20 and 50 ms on the way down, and longer on the way up."""
    return [
        Truth(WEIGHTS / 0.01, WEIGHTS / 0.005, 0.02),
        Truth(WEIGHTS / 0.02, WEIGHTS / 0.02, 0.04),
        Truth(WEIGHTS / 0.1, WEIGHTS / 0.05, 0.08),
    ]


def slow(truth, factor, ways=("uplink_bps", "downlink_bps")):
    for way in ways:
        setattr(truth, way, getattr(truth, way) / factor)


def mean_latency_s(lines):
    return np.mean([line["latency_s"] for line in lines])


def prediction_errors(shelf, rounds):
    """Play some rounds, and return how far off the time was that each one's training was planned to take."""
    allocation, errors = shelf.strategy.allocation, []
    for _ in range(rounds):
        (line,) = shelf.play(1)
        training_s = line["latency_s"] - sum(other["latency_s"] for other in line["others"])
        planned_s = allocation.problem.bill(allocation.observation, allocation.decision).latency_s
        errors.append(abs(planned_s / training_s - 1))
    return errors


def work_of(lines, number):
    return [device for line in lines for device in line["devices"] if device["name"] == f"device-{number}"]


def probes_of(lines, number):
    probes = [other for line in lines for other in line["others"] if other["purpose"] == "probe"]
    return work_of(probes, number)


def test_a_fit_finds_each_cost_passes_over_a_stall_and_follows_a_change():
    random, fit, both = np.random.default_rng(0), TimeFit([(1, 1)] * 2, (2, 2), jitter_s=1e-4), np.arange(2)

    def feed(costs, count):
        for amounts in random.uniform(0, (2, 200), (count, 2, 2)):
            fit.update(both, amounts, (amounts * costs).sum(axis=1) * random.lognormal(0, 0.03, 2))

    costs = np.array([(0.05, 0.001), (0.4, 0.002)])
    feed(costs, 30)
    assert fit.costs == pytest.approx(costs, rel=0.15)
    before, amounts = fit.costs[0].tolist(), np.array([(1.0, 100.0)] * 2)
    assert fit.update(both, amounts, np.array([3.0, 0.6])).tolist() == [True, False]
    assert fit.costs[0].tolist() == before
    feed(costs, 1)
    feed(costs * [[10], [1]], 6)
    assert fit.predict(both, amounts) == pytest.approx([1.5, 0.6], rel=0.15)


def test_it_learns_each_link_and_processor_and_holds_the_limit():
    shelf = Shelf(truths())
    shelf.truths[1].sample_s, shelf.truths[2].step_s = 0.006, 0.02
    lines = shelf.play(40)
    assert mean_latency_s(lines) < 1.1 * LIMIT_S
    problem = shelf.network.problem
    assert list(problem.fleet.freq_min_hz) == list(problem.fleet.freq_max_hz)
    for device, truth in enumerate(shelf.truths):
        last = work_of(lines, device + 1)[-1]
        for key in ("uplink_bps", "downlink_bps", "delay_s"):
            assert last["measured"][key] == pytest.approx(getattr(truth, key), rel=0.35)
        for batch, steps in ((32, 1), (4, 8)):
            predicted_s = problem.cycles(device, batch, steps=steps) / last["freq_hz"]
            assert predicted_s == pytest.approx(truth.work_s(batch, steps), rel=0.2)


@pytest.mark.parametrize("shared", [False, True])
def test_it_finds_whether_the_link_is_shared_and_predicts_each_round(shared):
    shelf = Shelf(
        [Truth(4e6, 4e6, 0.02) for _ in range(6)], ALL_WORK, shared=shared, message_s=0.002, noise=0.02
    )
    allocation = shelf.strategy.allocation
    shelf.play(1)  # A plan allows for a download, but devices make the first model themselves.
    assert max(prediction_errors(shelf, 10)) < 0.1
    assert allocation.observation.sharing == pytest.approx(float(shared), abs=0.15)
    assert allocation.observation.message_s == pytest.approx(0.002 * shared, abs=0.0006)


def test_the_log_holds_every_second_and_byte_and_its_formulas_still_hold():
    shelf = Shelf(truths(), {"devices.idle_power_w": 2.0}, shared=True)
    shelf.strategy.admit(shelf, 1.0)
    joined_s, lines = shelf.now_s, shelf.play(5)
    for truth in shelf.truths:
        truth.silent = True
    lines += shelf.play(1)
    assert {device["failure"] for device in lines[-1]["devices"]} == {"timeout"}
    assert {other["purpose"] for other in lines[0]["others"]} == {"probe", "join"}
    # The greeting is billed, though the clock starts after it.
    assert lines[-1]["time_s"] == pytest.approx(shelf.now_s - joined_s, abs=0.1)
    for way in ("down", "up"):
        assert sum(line[f"{way}link_bytes"] for line in lines) == shelf.bytes[way]
    for line in lines:
        check_line(line)


@pytest.mark.parametrize(
    ("device", "ways", "shared"),
    [
        (0, ("uplink_bps", "downlink_bps"), False),
        (1, ("uplink_bps",), False),
        (2, ("uplink_bps", "downlink_bps"), False),
        (1, ("uplink_bps", "downlink_bps"), True),
    ],
)
def test_it_adapts_within_20_rounds_when_a_link_slows_tenfold(device, ways, shared):
    shelf = Shelf([Truth(1e6, 2e6, delay_s) for delay_s in (0.02, 0.04, 0.08)], ALL_WORK, shared, seed=device)
    shelf.play(10)
    slow(shelf.truths[device], 10, ways)
    shelf.play(20)
    for way in ("uplink_bps", "downlink_bps"):
        ratios = getattr(shelf.strategy.allocation.observation, way) / [getattr(t, way) for t in shelf.truths]
        assert np.abs(np.log2(ratios)).max() < 1, (way, ratios)
    assert np.mean(prediction_errors(shelf, 10)) < 0.15


def test_a_device_that_is_left_out_is_probed_cheaply_and_comes_back_with_its_link():
    shelf = Shelf(truths(), {"devices.rate_min_bps": 6e5})
    shelf.truths[2].sample_s = 0.02
    shelf.play(1)
    began_s, shelf.probing_s, shelf.truths[2].sample_s = shelf.now_s, 0.0, 0.001
    assert not work_of(shelf.play(90), 3)
    assert 0 < shelf.probing_s < 0.05 * (shelf.now_s - began_s)
    assert shelf.network.problem.cycles_per_sample[2] / 2.5e9 < 0.004
    slow(shelf.truths[2], 1 / 10)
    assert work_of(shelf.play(70), 3)


def test_a_shift_of_the_wifi_signal_has_the_link_probed():
    shelf = Shelf(truths()[:1])
    shelf.play(3)
    for signal_dbm, probed in ((-54, False), (-70, True)):
        shelf.truths[0].readings["signal_dbm"] = signal_dbm
        lines = shelf.play(2)
        assert work_of(lines, 1)[0]["measured"]["signal_dbm"] == signal_dbm
        assert bool(probes_of(lines, 1)) == probed


@pytest.mark.parametrize("sample_s", [0.7, 20.0, 200.0])
def test_a_slow_model_is_given_the_time_that_it_needs(sample_s):
    limits = {"targets.latency_s": 60, "targets.within_s": 604_800}
    shelf = Shelf([Truth(1e7, 1e7, 0.01, sample_s=sample_s)], limits)
    for _ in range(3):  # A device that is dropped for being late comes back on a new connection.
        shelf.play(1)
        shelf.network._nodes[0] = None
    assert [device.get("failure") for device in work_of(shelf.play(3), 1)] == [None] * 3


def test_a_flat_battery_gets_no_work_until_it_reports_its_charge():
    shelf = Shelf(truths())
    shelf.play(2)
    shelf.truths[0].readings["charge_share"] = 0.01
    shelf.play(5)
    flat = shelf.play(60)
    assert not work_of(flat, 1)
    assert {probe["batch"] for probe in probes_of(flat, 1)} == {0}
    shelf.truths[0].readings["charge_share"] = 0.8
    assert work_of(shelf.play(30), 1)


def test_a_throttled_board_is_given_less_work():
    shelf = Shelf([Truth(1e7, 1e7, 0.01) for _ in range(3)])
    shelf.truths[0].readings["throttled"] = 4
    lines = shelf.play(20)
    hot, cool = (sum(d["batch"] * d.get("steps", 1) for d in work_of(lines, number)) for number in (1, 2))
    assert 0 < hot < 0.7 * cool


@pytest.mark.parametrize(
    ("hardware", "steps_hz"),
    [
        ({}, ()),
        ({"freq_steps_hz": [1.5e9, 6e8]}, (6e8, 1.5e9)),
        ({"freq_steps_hz": []}, (2.5e9,)),
        ({"freq_steps_hz": [-1, "fast"]}, (2.5e9,)),
    ],
)
def test_on_an_emulated_channel_too_the_fleet_takes_a_boards_own_steps(hardware, steps_hz):
    problem = Shelf(truths(), {"network.real": False}).strategy.allocation.problem
    fleet = with_device(problem, 1, Hello(name="device-2", signature="", samples=5, hardware=hardware)).fleet
    assert fleet.freq_steps_hz == ((), steps_hz, ())
    assert fleet.clock_hz(np.array([1]), np.array([7e8])) == (steps_hz or [7e8])[-1]
