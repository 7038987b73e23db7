"""Real-network mode, against made-up devices whose links and processors are known, on a made-up clock."""

import numpy as np
import pytest
from fake_network import WEIGHTS, Shelf, Truth

from joulefl.core.messages import Hello
from joulefl.server.network.time_fit import TimeFit
from joulefl.server.problem import with_device

LIMIT_S = 0.4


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


def work_of(lines, number):
    return [device for line in lines for device in line["devices"] if device["name"] == f"device-{number}"]


def test_a_fit_finds_each_cost_passes_over_a_stall_and_follows_a_change():
    random, fit = np.random.default_rng(0), TimeFit((1, 1), (2, 2), jitter_s=1e-4)

    def feed(costs, count):
        for amounts in random.uniform(0, (2, 200), (count, 2)):
            fit.update(amounts, amounts @ costs * random.lognormal(0, 0.03))

    feed((0.05, 0.001), 30)
    assert fit.costs == pytest.approx((0.05, 0.001), rel=0.15)
    before = fit.costs
    assert fit.update((1, 100), 3.0)
    assert list(fit.costs) == list(before)
    feed((0.05, 0.001), 1)
    feed((0.5, 0.01), 6)
    assert fit.predict((1, 100)) == pytest.approx(1.5, rel=0.15)


def test_it_learns_each_link_and_processor_and_holds_the_limit():
    shelf = Shelf(truths())
    shelf.truths[1].sample_s = 0.03
    lines = shelf.play(60)
    assert mean_latency_s(lines) == pytest.approx(LIMIT_S, rel=0.1)
    problem = shelf.strategy.allocation.problem
    assert list(problem.fleet.freq_min_hz) == list(problem.fleet.freq_max_hz)
    for number, truth in enumerate(shelf.truths, 1):
        last = work_of(lines, number)[-1]
        for key in ("uplink_bps", "downlink_bps", "delay_s"):
            assert last["measured"][key] == pytest.approx(getattr(truth, key), rel=0.35)
        predicted_s = problem.cycles(np.array([number - 1]), last["batch"]) / last["freq_hz"]
        assert predicted_s == pytest.approx(truth.fixed_s + last["batch"] * truth.sample_s, rel=0.1)


def test_the_log_is_on_the_wall_clock_and_its_formulas_still_hold():
    shelf = Shelf(truths(), {"devices.idle_power_w": 2.0})
    shelf.strategy.admit(shelf, 1.0)
    joined_s, lines = shelf.now_s, shelf.play(5)
    shelf.truths[0].silent = True
    lines += shelf.play(1)
    assert work_of(lines, 1)[-1]["failure"] == "timeout"
    assert lines[-1]["time_s"] == pytest.approx(shelf.now_s - joined_s)
    for line in lines:
        server, seconds, joules = line["server"], [], 6.0 * line["latency_s"]
        for device in line["devices"]:
            upload_s = device["payload_bits"] / device["rate_bps"]
            seconds.append(device["downlink_s"] + device["cycles"] / device["freq_hz"] + upload_s)
            joules += (
                device["kappa"] * device["cycles"] * device["freq_hz"] ** 2 + device["tx_power_w"] * upload_s
            )
        assert line["latency_s"] == pytest.approx(max(seconds) + server["cycles"] / server["freq_hz"])
        assert line["energy_j"] == pytest.approx(
            joules + server["kappa"] * server["cycles"] * server["freq_hz"] ** 2
        )


@pytest.mark.parametrize("ways", [("uplink_bps", "downlink_bps"), ("uplink_bps",)])
@pytest.mark.parametrize("device", [0, 1, 2])
def test_it_adapts_within_20_rounds_when_a_link_slows_tenfold(device, ways):
    shelf = Shelf(truths(), seed=device)
    before = shelf.play(20)
    slow(shelf.truths[device], 10, ways)
    adapting, after = shelf.play(20), shelf.play(30)
    assert max(line["latency_s"] for line in after) < 1.5 * LIMIT_S
    assert mean_latency_s(after) < 1.1 * LIMIT_S
    assert mean_latency_s(before + adapting + after) == pytest.approx(LIMIT_S, rel=0.1)


def test_a_device_that_was_left_out_comes_back_with_its_link():
    shelf = Shelf(truths())
    shelf.play(10)
    slow(shelf.truths[2], 20)
    shelf.play(5)
    began_s, shelf.probing_s = shelf.now_s, 0.0
    assert not work_of(shelf.play(100), 3)
    assert shelf.probing_s < 0.06 * (shelf.now_s - began_s)
    slow(shelf.truths[2], 1 / 20)
    shelf.play(70)
    assert len(work_of(shelf.play(10), 3)) >= 8


def test_a_device_that_was_left_out_comes_back_with_its_processor():
    shelf = Shelf(truths())
    shelf.truths[0].fixed_s = 0.6
    assert not work_of(shelf.play(5), 1)
    shelf.truths[0].fixed_s = 0.01
    shelf.play(60)
    assert len(work_of(shelf.play(10), 1)) >= 8


def test_a_shift_of_the_wifi_signal_has_the_link_probed():
    shelf = Shelf(truths())
    shelf.play(3)
    for signal_dbm, probed in ((-54, False), (-70, True)):
        shelf.truths[1].signal_dbm, shelf.probing_s = signal_dbm, 0.0
        assert work_of(shelf.play(2), 2)[0]["measured"]["signal_dbm"] == signal_dbm
        assert bool(shelf.probing_s) == probed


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
