"""The departures from the papers that concern the CNN, and the scaling of V and the steps."""

import numpy as np
import pytest
from gradients import gradient_of
from paper_bench import drive, problem_of
from safetensors.numpy import load_file

from joulefl.core.codecs import make_codec
from joulefl.core.loader import load_scenario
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
        }
        result = run("mnist", overrides=overrides, out=tmp_path / str(bits), report=False)
        tensors = load_file(result.folder / "model.safetensors")
        statistics.append(np.concatenate([tensors[name] for name in sorted(tensors) if "running_" in name]))
        assert result.rounds[0]["devices"][0]["payload_bits"] == 8 * np.ceil(108_842 * bits / 8) + 32 * 168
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
