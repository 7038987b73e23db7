"""The channel's random models against their closed forms. Tolerances are four standard errors."""

import re
from pathlib import Path

import numpy as np
import pytest
from radios import db, gain_db, radio
from scipy import special, stats

from joulefl.core.errors import InputError, JouleflError

N = 4000
ERROR = 4 / N**0.5
NO_LOSS = {"alpha": 0, "beta": 0, "gamma": 0}
WALKING = {"speed_mps": 1.4, "shadowing": True, "online_fraction": 0.7}


def follows(samples, law):
    return stats.kstest(samples, law.cdf).statistic < 1.63 / len(samples) ** 0.5


@pytest.mark.parametrize(
    ("row", "loss_db"),
    {
        "umi-los": 101.63,
        "UMi_NLOS": 122.00,
        "uma-los": 99.23,
        "uma-nlos": 118.93,
        "inh-los": 94.23,
        "inh-nlos": 127.81,
    }.items(),
)
def test_path_loss_at_100_m_and_23_ghz(row, loss_db):
    channel = radio(path_loss=row, distance_m=100, fading="none")()
    assert gain_db(channel) == pytest.approx(-loss_db, abs=0.01)


def test_no_link_without_sight_beats_one_with():
    near = {"distance_m": 1.5, "fading": "none"}
    assert gain_db(radio(**near)()) == pytest.approx(gain_db(radio(path_loss="umi-los", **near)()))


def test_own_coefficients_distances_and_blockage():
    own = {"alpha": 2, "beta": 30, "gamma": 1, "carrier_hz": 1e10, "blockage_db": [0, 0, 5]}
    channel = radio(3, distance_m=[10, 100], fading="none", **own)()
    assert gain_db(channel) == pytest.approx([-60, -80, -65])


def distances_m(count, **channel):
    """With a loss of 20·log10(d) and nothing else, an amplitude is the inverse of a distance."""
    at = radio(count, **NO_LOSS | {"alpha": 2}, fading="none", **channel)
    return lambda time_s: 1 / np.abs(at(1, time_s).actual.direct)


@pytest.mark.parametrize("time_s", [0, 1234.5])
def test_distances_are_uniform_and_stay_so(time_s):
    assert follows(distances_m(N, speed_mps=1.4)(time_s), stats.uniform(20, 60))


def test_devices_move_at_their_speed_within_the_range():
    at = distances_m(2, speed_mps=[0, 3])
    track_m = np.array([at(time_s) for time_s in np.arange(0, 50, 0.1)])
    steps_m = np.abs(np.diff(track_m, axis=0))
    assert np.median(steps_m, axis=0) == pytest.approx([0, 0.3])
    assert steps_m.max() <= 0.3 + 1e-9
    assert 20 <= track_m[:, 1].min() < 20.3 and 79.7 < track_m[:, 1].max() <= 80


@pytest.mark.parametrize("doppler", [{}, {"doppler_hz": 10}])
def test_rayleigh_fading(doppler):
    fading = radio(N, **NO_LOSS, **doppler)(7, 0.35).actual.direct
    assert follows(np.abs(fading) ** 2, stats.expon())
    assert follows(np.angle(fading), stats.uniform(-np.pi, 2 * np.pi))


@pytest.mark.parametrize("k_db", [-100, 0, 9])
def test_rician_fading(k_db):
    k = 10 ** (k_db / 10)
    fading = radio(N, **NO_LOSS, fading="rician", rician_k_db=k_db)().actual.direct
    assert follows(np.abs(fading), stats.rice(b=(2 * k) ** 0.5, scale=(0.5 / (k + 1)) ** 0.5))


def test_default_fading_is_independent_and_follows_the_round_alone():
    at = radio(N, **NO_LOSS)
    first, second = at(1).actual.direct, at(2).actual.direct
    assert abs(np.mean(first * second.conj())) < ERROR
    assert abs(np.mean(first[1:] * first[:-1].conj())) < ERROR
    assert np.array_equal(first, at(1, 99.0).actual.direct)


def test_correlated_fading_follows_the_bessel_curve():
    at = radio(N, **NO_LOSS, doppler_hz=107.41)
    start = at(1, 5.0).actual.direct
    for lag_s in (0.001, 0.0036, 0.006, 0.02):
        correlation = np.mean(start * at(2, 5 + lag_s).actual.direct.conj())
        assert correlation == pytest.approx(special.j0(2 * np.pi * 107.41 * lag_s), abs=ERROR)


def test_shadowing_is_normal_with_gudmundsons_correlation():
    walk = {"distance_m": 500, "distance_max_m": 1000, "speed_mps": 2}
    at = radio(N, **NO_LOSS, **walk, fading="none", shadowing=True)
    start_db = gain_db(at())
    assert follows(start_db, stats.norm(0, 7.82))
    for moved_m in (1, 6, 13, 40):
        correlation = np.corrcoef(start_db, gain_db(at(1, moved_m / 2)))[0, 1]
        assert correlation == pytest.approx(np.exp(-moved_m / 13), abs=ERROR)
    assert gain_db(at(1, 980.0)) == pytest.approx(start_db, abs=0.01)  # A whole lap later.


def test_presence_is_a_markov_chain_across_its_blocks():
    at = radio(N, online_fraction=0.7, online_spell_s=2)
    for start_s in (0.0, 9.5, 1e7):  # A block lasts 9.6 s.
        before = at(1, start_s).online
        assert before.mean() == pytest.approx(0.7, abs=ERROR / 2)
        for lag_s in (0.2, 0.6, 3):
            stayed = at(2, start_s + lag_s).online[before].mean()
            assert stayed == pytest.approx(0.7 + 0.3 * np.exp(-lag_s / 0.6), abs=ERROR * 0.6)


def test_spells_last_as_long_as_asked_whatever_the_fraction():
    at = radio(300, online_fraction=[0.3, 0.7, 1], online_spell_s=2)
    online = np.array([at(1, time_s).online for time_s in np.arange(0, 40, 0.025)])
    assert online[:, 2::3].all()
    for own in (online[:, 0::3], online[:, 1::3]):
        spells = (own[:-1] & ~own[1:]).sum()
        assert 0.025 * own.sum() / spells == pytest.approx(2, rel=4 / spells**0.5)


def test_any_round_can_be_asked_for_in_any_order():
    settings = WALKING | {"doppler_hz": 5, "estimate_error_db": 1, "fade_margin_db": 1, "preset": "mnist-ris"}
    used = radio(**settings)
    for number in (9, 1, 10**8, 3):
        used(number, number * 7.0)
    again, fresh = used(5, 35.0), radio(**settings)(5, 35.0)
    assert np.array_equal(again.online, fresh.online)
    assert np.array_equal(again.estimate.direct, fresh.estimate.direct)
    assert np.array_equal(again.estimate.cascade, fresh.estimate.cascade)


def test_another_device_changes_no_other_and_another_seed_changes_all():
    nine = gain_db(radio(9, **WALKING)(3, 1.0))
    assert gain_db(radio(10, **WALKING)(3, 1.0))[:9] == pytest.approx(nine)
    assert (gain_db(radio(9, seed=101, **WALKING)(3, 1.0)) != nine).all()


def error_db(channel):
    return db(channel.estimate.gain() / channel.actual.gain())


def test_estimates_are_exact_by_default():
    assert not error_db(radio()()).any()


def test_noisy_estimates_and_their_default_margin():
    bare, safe = (error_db(radio(N, estimate_error_db=2, **own)()) for own in ({"fade_margin_db": 0}, {}))
    assert follows(bare, stats.norm(0, 2))
    assert bare - safe == pytest.approx(2 * stats.norm.ppf(0.95), abs=0.2)


def test_stale_estimates_and_their_default_margin():
    at = radio(N, doppler_hz=10, estimate_age_s=0.005)
    now, then = at(2, 1.0), at(1, 0.995)
    margin_db = db(then.actual.gain() / now.estimate.gain())
    assert margin_db == pytest.approx(margin_db[0])
    # The law of the ratio of two Rayleigh powers whose amplitudes have the correlation rho.
    x, rho = 10 ** (-margin_db[0] / 10), special.j0(2 * np.pi * 10 * 0.005)
    assert 0.5 + 0.5 * (x - 1) / np.sqrt((1 + x) ** 2 - 4 * rho**2 * x) == pytest.approx(0.05, abs=0.01)
    assert (error_db(now) > 0).mean() == pytest.approx(0.05, abs=0.015)


@pytest.mark.parametrize(("margin", "share"), [({}, 0.05), ({"fade_margin_db": 0}, 0.5)])
def test_a_run_charges_its_outages_and_drops_their_gradients(margin, share):
    from joulefl.lab.simulation import run

    channel = {"estimate_error_db": 2} | margin
    overrides = {"channel": channel, "policy.name": "fixed", "run": {"rounds": 40, "stop_at_target": False}}
    at, lost = radio(preset="lms", **channel), []
    for line in run("lms", overrides=overrides, seed=100).rounds:
        true_gain = at(line["round"]).actual.gain()
        for device in line["devices"]:
            received_w = device["tx_power_w"] * true_gain[int(device["name"].split("-")[1]) - 1]
            capacity_bps = device["bandwidth_hz"] * np.log2(
                1 + received_w / 10**-20.4 / device["bandwidth_hz"]
            )
            lost.append(device.get("failure") == "outage")
            assert lost[-1] == (device["rate_bps"] > capacity_bps)
            assert device["energy_j"] > device["compute_energy_j"] > 0
    assert np.mean(lost) == pytest.approx(share, abs=4 * (share * (1 - share) / len(lost)) ** 0.5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"distance_min_m": 90}, "distance_min_m"),
        ({"speed_mps": 1, "distance_m": 100}, "within that range"),
        ({"estimate_age_s": 0.01}, "needs doppler_hz"),
        ({"online_fraction": 70}, "online_fraction"),
        ({"trace": "log.csv", "model": "mine.py:Model"}, "not both"),
    ],
)
def test_contradictory_settings_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        radio(**settings)


def test_the_manuals_own_model(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "extending.md").read_text(encoding="utf-8")
    (tmp_path / "nakagami.py").write_text(re.search(r"(# nakagami.py.*?)```", page, re.DOTALL)[1])
    at = radio(N, model=f"{tmp_path}/nakagami.py:Nakagami", options={"m": 3}, blockage_db=10)
    assert follows(at().actual.gain() * 1e12, stats.gamma(3, scale=1 / 3))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("pass", "defines amplitude"),
        ("amplitude = lambda *_: 1 / 0", "mine.py:2: the channel model raised ZeroDivisionError"),
        ("amplitude = lambda *_: [1.0, 2.0]", "should return 9 finite values"),
        ("amplitude = lambda *_: [float('nan')] * 9", "should return 9 finite values"),
    ],
)
def test_a_faulty_model_is_refused(tmp_path, body, message):
    source = f"from joulefl.channel_emulator.base import ChannelModel\nclass Mine(ChannelModel): {body}\n"
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(JouleflError, match=message):
        radio(model=f"{tmp_path}/mine.py:Mine")()
