import numpy as np
import pytest
from small_runs import LMS, run

from joulefl.client.replica import Replica
from joulefl.core.loader import load_scenario
from joulefl.core.messages import TrainRequest, to_vector
from joulefl.server.downlink import Downlink
from joulefl.tasks import make_trainer

WEIGHTS = 1000


def make(bits):
    scenario = load_scenario(
        "mnist", LMS | {"task.lms.weights": WEIGHTS, "devices.count": 3, "codec.downlink_bits": bits}
    )
    trainer = make_trainer(scenario)
    start = trainer.initial_values()
    return Downlink(scenario, trainer.layout, start, start[:0]), lambda: Replica(scenario, trainer), start


def request(fields):
    return TrainRequest(round=1, batch=1, bits=1.0, freq_hz=1e9, validation_samples=0, **fields)


@pytest.mark.parametrize("bits", [1.5, 2, 8, 32])
def test_every_device_holds_exactly_the_same_weights_however_many_rounds_it_missed(bits):
    downlink, make_replica, weights = make(bits)
    replicas, periods, steps = [make_replica() for _ in range(3)], (1, 3, 90), np.random.default_rng(0)
    for version in range(1, 91):
        weights = weights + steps.normal(size=WEIGHTS).astype(np.float32)
        downlink.publish(weights, weights[:0])
        shared = to_vector(downlink.fields(0, whole=True)["weights"], WEIGHTS)
        for device in (device for device in range(3) if version % periods[device] == 0):
            fields = downlink.fields(device)
            sent_bits = 8 * (len(fields["weights"]) + sum(map(len, fields["deltas"])))
            assert downlink.bits()[device] == sent_bits <= min(32, periods[device] * (bits + 0.1)) * WEIGHTS
            assert np.array_equal(replicas[device].values(request(fields)), shared)
            downlink.confirm(device)
    # The shared weights lag by a few steps at most, while the walk itself has a variance of 90.
    assert np.mean((shared - weights) ** 2) < 4


def test_a_device_that_lost_its_copy_asks_for_the_whole_model():
    downlink, make_replica, weights = make(2)
    for step in (1, 2):
        downlink.confirm(0)
        downlink.publish(weights + step, weights[:0])
    restarted = make_replica()
    assert restarted.values(request(downlink.fields(0))) is None
    assert restarted.values(request(downlink.fields(0, whole=True))) is not None


def test_a_compressed_downlink_learns_as_well_on_fewer_bytes():
    longer = {"task.lms.weights": 200, "optimizer.learning_rate": 0.05, "run.rounds": 100}
    whole, compressed = (run(LMS, longer | {"codec.downlink_bits": bits}).summary for bits in (32, 4))
    assert compressed["msd_db"] < whole["msd_db"] + 1
    assert compressed["downlink_bytes"] < whole["downlink_bytes"] / 5
