"""Surfaces: their channels against the SimRIS formulas, and their searches against brute force."""

import numpy as np
import pytest
from radios import db, radio

from joulefl.allocator import POLICIES, ris_search
from joulefl.allocator.ris_search import descent, greedy, phases, sweep
from joulefl.channel_emulator.fading import complex_normal
from joulefl.channel_emulator.surfaces import Hop
from joulefl.core.errors import InputError
from joulefl.core.records import Links

SURFACE_M, WAVELENGTH_M = np.array([-3.0, 0, 10]), 0.299792458 / 28
COSTS = {"upload time": lambda gain: 1 / (np.log2(1 + 3 * gain) + 0.1), "power": lambda gain: 1 / gain}


def rays_to(end_m, count):
    hops = (Hop(np.random.default_rng(seed), SURFACE_M, leaves_surface=False) for seed in range(count))
    return [hop.rays(np.array(end_m), WAVELENGTH_M, 4) for hop in hops]


def test_the_line_of_sight_has_the_models_chance_gain_and_shadowing():
    amplitude = np.array([rays.amplitude[0] for rays in rays_to([47.0, 0, 10], 1000)])
    near = np.exp(-50 / 39)
    assert (amplitude > 0).mean() == pytest.approx(0.4 * (1 - near) + near, abs=0.06)
    gain_db = db(amplitude[amplitude > 0] ** 2)
    assert gain_db.mean() == pytest.approx(-61.39 - 19.8 * np.log10(50) + db(np.pi), abs=0.5)
    assert gain_db.std() == pytest.approx(3.1, abs=0.4)


def test_scattered_rays_have_the_models_number_and_loss():
    scattered = [rays.amplitude[1:] for rays in rays_to([47.0, 0, 10], 400)]
    assert np.mean([len(own) for own in scattered]) == pytest.approx((1.8 + np.exp(-1.8)) * 15.5, abs=4)
    # A path by a scatterer is 1 to 1 + √2 times the direct one, and the pattern is within 2 dB of its peak.
    each_db = np.concatenate([db(own[own > 0] ** 2 * (own > 0).sum()) for own in scattered])
    straight_db = -61.39 - 31.9 * np.log10(50) + db(np.pi)
    assert straight_db - 31.9 * np.log10(1 + 2**0.5) < each_db.mean() < straight_db
    assert 8.2 < each_db.std() < 10


def test_the_array_response_is_that_of_half_a_wavelength():
    azimuth, elevation = 0.5, -0.3
    direction = [np.cos(elevation) * np.cos(azimuth), np.cos(elevation) * np.sin(azimuth), np.sin(elevation)]
    (rays,) = rays_to(SURFACE_M + 10 * np.array(direction), 1)
    gains = rays.at_elements(np.eye(len(rays.amplitude), dtype=complex)[0]) / rays.amplitude[0]
    x, y = np.divmod(np.arange(16), 4)
    assert gains == pytest.approx(np.exp(1j * np.pi * (x * direction[2] + y * direction[1])))


def test_a_surface_does_not_serve_what_is_behind_it():
    assert not any(rays.amplitude[0] for rays in rays_to([-10.0, 0, 5], 5))


def reflected(elements, bits):
    """Return the best power through the surface alone, for the preset's devices in several seeds."""
    own = {"ris.elements": elements}
    cascade = np.vstack([radio(9, seed, "mnist-ris", own)().actual.cascade for seed in range(100, 106)])
    cascade = cascade[cascade.any(axis=1)]
    return np.abs((cascade * sweep(np.zeros(len(cascade)), cascade, bits)).sum(axis=1)) ** 2


def test_reflected_power_grows_with_the_square_of_the_elements():
    assert db(reflected(1024, 6) / reflected(256, 6)).mean() == pytest.approx(db(16), abs=0.2)


@pytest.mark.parametrize(("bits", "loss_db"), [(1, 3.92), (2, 0.91), (3, 0.22)])
def test_the_loss_of_discrete_phases(bits, loss_db):
    assert db(reflected(4096, 6) / reflected(4096, bits)).mean() == pytest.approx(loss_db, rel=0.05)


def test_surfaces_leave_the_direct_paths_alone_and_six_of_nine_are_blocked():
    def links(**others):
        return radio(preset="mnist-ris", others=others)(4).actual

    two = links(ris={"count": 2, "elements": 10})
    assert two.cascade.shape == (9, 20) and links(ris={"count": 0}).cascade is None
    assert np.array_equal(two.direct, links(ris={"count": 0}).direct)
    blockage_db = db(links(**{"channel.blockage_db": 0}).gain() / two.gain())
    assert np.sort(blockage_db) == pytest.approx([0] * 3 + [5] * 6)


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ({"devices.count": 1000, "ris.elements": 2000}, "at most 1,048,576"),
        ({"ris.count": 2, "ris.position_m": [[5, 0, 3]]}, "each of the 2"),
        ({"ris.position_m": [[0, 0, 10]]}, "1 m or more"),
    ],
)
def test_bad_surfaces_are_refused(others, message):
    with pytest.raises(InputError, match=message):
        radio(preset="mnist-ris", others=others)()


def cases(count, devices, elements):
    generator = np.random.default_rng([devices, elements])
    for _ in range(count):
        cascade = complex_normal(generator, devices * elements).reshape(devices, elements)
        yield complex_normal(generator, devices), cascade * generator.choice([1, 3, 10]) / elements


def every_configuration(elements, bits):
    levels = np.append(0, np.exp(2j * np.pi * np.arange(2**bits) / 2**bits))
    return np.stack(np.meshgrid(*[levels] * elements), axis=-1).reshape(-1, elements)


def total(direct, cascade, coefficients, link_cost, element_cost=0.0):
    gain = np.abs(direct + coefficients @ cascade.T) ** 2
    return link_cost(gain).sum(axis=-1) + element_cost * (coefficients != 0).sum(axis=-1)


@pytest.mark.parametrize(("elements", "bits"), [(1, 1), (8, 1), (5, 2), (4, 3)])
def test_the_sweep_equals_brute_force(elements, bits):
    every = every_configuration(elements, bits)
    for direct, cascade in cases(5, 6, elements):
        own = np.abs(direct + (cascade * sweep(direct, cascade, bits)).sum(axis=1))
        assert own == pytest.approx(np.abs(direct + every @ cascade.T).max(axis=0))


@pytest.mark.parametrize("link_cost", COSTS.values(), ids=COSTS)
@pytest.mark.parametrize("element_cost", [0, 0.01])
@pytest.mark.parametrize(("devices", "elements", "bits"), [(1, 9, 1), (3, 4, 1), (9, 9, 1), (4, 6, 2)])
def test_descent_against_brute_force(devices, elements, bits, element_cost, link_cost):
    every = every_configuration(elements, bits)
    for direct, cascade in cases(10, devices, elements):
        found = descent(direct, cascade, bits, link_cost, element_cost)
        best = total(direct, cascade, every, link_cost, element_cost).min()
        tolerance = 1e-9 if devices == 1 else 0.01
        assert total(direct, cascade, found, link_cost, element_cost) == pytest.approx(best, rel=tolerance)


def test_the_greedy_is_the_papers_first_stage():
    for direct, cascade in cases(5, 4, 12):
        chosen, levels = np.zeros(12, dtype=complex), np.append(0, phases(2))
        for element in range(12):
            trials = np.where(np.arange(12) == element, levels[:, None], chosen)
            weighted = np.abs(direct + trials @ cascade.T) ** 2 / np.abs(direct) ** 2
            chosen = trials[weighted.sum(axis=1).argmax()]
        assert greedy(direct, cascade, 2) == pytest.approx(chosen)


@pytest.mark.parametrize("devices", [2, 9, ris_search.SWEPT_DEVICES + 4])
@pytest.mark.parametrize("bits", [1, 3])
def test_descent_on_a_large_surface_is_feasible_and_beats_the_greedy(devices, bits):
    link_cost = COSTS["upload time"]
    for direct, cascade in cases(5, devices, 256):
        found, rival = descent(direct, cascade, bits, link_cost), greedy(direct, cascade, bits)
        assert np.isin(found, np.append(0, phases(bits))).all()
        assert total(direct, cascade, found, link_cost) < total(direct, cascade, rival, link_cost)


def test_dearer_elements_are_switched_off():
    ((direct, cascade),) = cases(1, 9, 256)
    on = [np.count_nonzero(descent(direct, cascade, 1, COSTS["upload time"], c)) for c in (0, 0.01, 100)]
    assert on[0] > on[1] > on[2] == 0


def test_the_default_margin_holds_for_a_surface_tuned_to_stale_estimates():
    at = radio(preset="mnist-ris", doppler_hz=10, estimate_age_s=0.01)
    outages = []
    for number in range(1, 61):
        channel = at(number, float(number))
        told = Links(1e6 * channel.estimate.direct, 1e6 * channel.estimate.cascade)
        reflection = descent(told.direct, told.cascade, 1, COSTS["upload time"])
        outages.extend(channel.actual.gain(reflection) < channel.estimate.gain(reflection))
    assert np.mean(outages) < 0.1


@pytest.mark.parametrize("policy", POLICIES)
def test_every_policy_runs_with_a_surface_and_pays_for_its_elements(policy):
    from joulefl.lab.simulation import run

    ris = {"count": 2, "elements": 100, "element_power_w": 1e-12}
    overrides = {"policy.name": policy, "ris": ris, "channel.online_fraction": 0.7, "run.rounds": 6}
    at, gains_db = radio(preset="lms"), []
    for line in run("lms", overrides=overrides, seed=100).rounds:
        assert 0 < line["ris_power_w"] <= 200.001e-12
        assert line["ris_energy_j"] / line["latency_s"] / line["ris_power_w"] == pytest.approx(1)
        direct = at(line["round"]).actual.gain()
        gains_db += [db(d["gain"] / direct[int(d["name"].split("-")[1]) - 1]) for d in line["devices"]]
    assert np.mean(gains_db) > 0.5
