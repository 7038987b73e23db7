"""The departures from the papers that concern the CNN, and the scaling of V and the steps."""

from dataclasses import replace

import numpy as np
import pytest
from gradients import gradient_of
from paper_bench import drive, observe, problem_of
from safetensors.numpy import load_file

from joulefl.core.codecs import make_codec
from joulefl.core.loader import load_scenario
from joulefl.lab.figures.runs import DOWNLINK
from joulefl.lab.simulation import run
from joulefl.tasks import make_trainer


def test_the_fixed_range_drowns_a_cnn_gradient_and_a_fitted_one_does_not():
    trainer = make_trainer(load_scenario("mnist"))
    gradient = gradient_of(trainer, trainer.initial_values(), 0, 1, 7, 0)
    errors = []
    for fixed in ({"codec.range": 25}, {}):
        codec = make_codec(
            load_scenario("mnist", {"policy.name": "paper"} | fixed).codec, trainer.layout.sizes
        )
        estimate = codec.decode(codec.encode(gradient, 2.0, 1), 2.0, 1)
        errors.append(np.sum((estimate - gradient) ** 2) / np.sum(gradient**2))
    assert errors[0] > 100 and errors[1] < 10


def test_batchnorm_statistics_bypass_the_quantizer_and_the_optimizer_and_are_charged(tmp_path):
    one_round = {"policy.name": "fixed-sb", "run.rounds": 1, "devices.count": 1, "evaluation.test_samples": 1}
    statistics = []
    for bits, step in ((1, 0.5), (8, 1e-4)):
        overrides = one_round | {
            "policy.paper.fixed_bits": bits,
            "optimizer.learning_rate": step,
            "codec.range": 25,
            "codec.charge_headers": False,
        }
        result = run("mnist", overrides=overrides, out=tmp_path / str(bits), report=False)
        tensors = load_file(result.folder / "model.safetensors")
        statistics.append(np.concatenate([tensors[name] for name in sorted(tensors) if "running_" in name]))
        payload_bits = 8 * np.ceil(108_842 * bits / 8) + 32 * 168
        assert result.rounds[0]["devices"][0]["payload_bits"] == payload_bits
    assert len(statistics[0]) == 168 and np.array_equal(*statistics)


@pytest.mark.parametrize("factor", [1e-3, 1e3])
def test_a_scenario_in_other_units_needs_no_tuning(factor):
    """Stretch time, and scale every power by another factor: the policy makes the same choices."""
    stretched = {
        "targets.latency_s": 0.05 * factor,
        "targets.within_s": 3 * factor,
        "devices.cycles_per_sample": 1e7 * factor,
        "server.cycles_per_gradient": 1e6 * factor,
        "channel.bandwidth_hz": 1e8 / factor,
        "devices.rate_min_bps": 1e3 / factor,
        "devices.tx_power_max_w": 0.015 / factor,
        "devices.kappa": 1e-27 / factor,
        "server.kappa": 1e-27 / factor,
    }
    plain, other = drive(problem_of(), 40), drive(problem_of(overrides=stretched), 40)
    assert other.samples.tolist() == plain.samples.tolist()
    assert other.latency_s == pytest.approx(np.array(plain.latency_s) * factor, rel=1e-6)


@pytest.mark.parametrize("name", ["paper", "fixed-sb", "equal-rate"])
def test_the_papers_downlink_runs_at_the_full_power_uplink_rate_and_counts_in_the_latency(name):
    problem = problem_of("lms", {"policy.name": name, "targets.latency_s": 0.05, **DOWNLINK})
    trace, shared = drive(problem, 40), 0
    for number, plan in enumerate(trace.plans, 1):
        seen, count = replace(observe(problem, number), downlink_bps=np.ones(9)), len(plan.devices)
        band_hz, work = 1e5 / count, problem.work(seen, problem.exchange(plan))
        rate_bps = band_hz * np.log2(1 + 0.015 * seen.gain[plan.devices] / (10**-20.4 * band_hz))
        assert work.downlink_s == pytest.approx(20 * 32 / rate_bps)
        device_s = work.downlink_s + 5e6 / plan.freq_hz + work.payload_bits / plan.rate_bps
        assert trace.latency_s[number - 1] == pytest.approx(
            device_s.max() + 2e3 * count / plan.server_freq_hz
        )
        assert problem.bill(seen, plan).access_point_energy_j == 0
        shared += count > 1
    assert shared and trace.mean_latency_s == pytest.approx(0.05, rel=0.05)
