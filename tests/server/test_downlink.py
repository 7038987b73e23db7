"""Each device's copy of the model, between the server's `Downlink` and a device's `Replica`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from small_runs import LMS, run

from joulefl.client.replica import Replica
from joulefl.core import messages
from joulefl.core.deltas import DeltaCodec, pack_buffers, unpack_buffers
from joulefl.core.loader import load_scenario
from joulefl.server.downlink import Downlink
from joulefl.tasks import make_trainer

WEIGHTS = 1000
STEP_NORM = WEIGHTS**0.5


def make():
    trainer = make_trainer(load_scenario("mnist", LMS | {"task.lms.weights": WEIGHTS, "devices.count": 3}))
    start = trainer.initial_values()
    return Downlink(DeltaCodec((WEIGHTS,), 0), 3, start, start[:0]), lambda: Replica(trainer, 0), start


def request(transfer, version):
    return messages.TrainRequest(round=1, version=version, batch=1, bits=1.0, freq_hz=1e9, **transfer.fields)


@pytest.mark.parametrize("bits", [1.0, 2.0, 8.0, 32.0])
def test_a_device_gets_one_short_payload_however_many_rounds_it_missed(bits):
    downlink, make_replica, weights = make()
    replica, periods, steps = make_replica(), (1, 3, 90), np.random.default_rng(0)
    for version in range(1, 91):
        weights = weights + steps.normal(size=WEIGHTS).astype(np.float32)
        due = {device: bits for device in range(3) if version % periods[device] == 0}
        for device, transfer in downlink.for_training(due, weights, version, STEP_NORM).items():
            assert 8 * transfer.size_bytes <= min(32, bits + 0.1 + 2 * (device == 2)) * WEIGHTS
            assert np.array_equal(replica.values(device, request(transfer, version)), transfer.weights)
            # It lags by what these bits leave of a few steps. The walk itself has a variance of up to 90.
            assert np.mean((transfer.weights - weights) ** 2) < (2 * 4) ** 2 * 1.1 * 4**-bits + 1e-9
            downlink.trained(device, transfer)


def test_a_device_that_lost_its_copy_asks_for_the_whole_model():
    downlink, make_replica, weights = make()
    for version in (1, 2):
        weights = weights + np.random.default_rng(version).normal(size=WEIGHTS).astype(np.float32)
        transfer = downlink.for_training({0: 2.0}, weights, version, STEP_NORM)[0]
        downlink.trained(0, transfer)
    restarted = make_replica()
    assert restarted.values(0, request(transfer, 2)) is None
    assert np.array_equal(restarted.values(0, request(transfer.whole(), 2)), transfer.weights)


def test_all_devices_score_the_same_weights_and_a_second_test_sends_less():
    downlink, make_replica, weights = make()
    replica, random, sizes = make_replica(), np.random.default_rng(0), []
    for version, size in ((1, 10), (2, 1)):
        weights = weights + size * random.normal(size=WEIGHTS).astype(np.float32)
        transfer = downlink.for_scoring(weights, version, 0.3 * STEP_NORM, [0, 1, 2])
        assert np.linalg.norm(transfer.weights - weights) < 2 * 0.3 * STEP_NORM
        for device in range(3):
            asked = messages.TestRequest(
                round=1, version=version, freq_hz=1e9, **downlink.route(device, transfer).fields
            )
            assert np.array_equal(replica.values(device, asked), transfer.weights)
            downlink.scored(device, transfer)
        sizes.append(transfer.size_bytes)
    assert sizes[1] < sizes[0] / 2
    assert downlink.route(0, transfer).size_bytes == 0


@given(st.integers(0, 300), st.floats(0, 1))
def test_buffers_arrive_exactly_and_never_take_more_than_float32(count, changed):
    random = np.random.default_rng(count)
    base = random.normal(size=count).astype(np.float32)
    buffers = np.where(random.random(count) < changed, random.normal(size=count), base).astype(np.float32)
    packed = pack_buffers(buffers, base)
    assert len(packed) <= 4 * count
    assert np.array_equal(unpack_buffers(packed, base), buffers)


def test_a_compressed_downlink_learns_as_well_on_fewer_bytes():
    longer = {"task.lms.weights": 200, "optimizer.learning_rate": 0.05, "run.rounds": 100}
    longer["codec.charge_headers"] = False
    whole, compressed = (run(LMS, longer | {"codec.downlink_bits": bits}).summary for bits in (32, 4))
    assert compressed["msd_db"] < whole["msd_db"] + 1
    assert compressed["downlink_bytes"] < whole["downlink_bytes"] / 5


def test_a_device_that_was_skipped_is_chosen_again():
    settings = {
        "task.lms.weights": 20_000,
        "policy.plan.devices": 3,
        "codec.downlink_bits": 1,
        "run.rounds": 60,
    }
    lines = run(LMS, settings | {"channel.distance_m": 50.0, "optimizer.learning_rate": 1e-5}).rounds
    assert len({d["name"] for line in lines[30:] for d in line["devices"]}) == 9
