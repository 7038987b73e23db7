"""One faulty device cannot ruin the model, and is named."""

import blobs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import joulefl
from joulefl.server.callbacks.base import Callback
from joulefl.server.guard import GRADIENT, LOSS, Guard, _among_peers


class Glitch(Callback):
    """Multiplies the inputs of device-2 from round 4 on, until it has worked in so many rounds."""

    def __init__(self, folder, factor, rounds):
        self.switch, self.factor, self.rounds = folder / "device-2" / "glitch", factor, rounds

    def after_round(self, status, record):
        if self.switch.exists():
            self.rounds -= any(device.name == "device-2" for device in record.devices)
            if not self.rounds:
                self.switch.unlink()
        if record.round == 3:
            self.switch.write_text(self.factor)


def run(folder, task, *callbacks, **overrides):
    fixed = {
        "run.rounds": 60,
        "run.stop_at_target": False,
        "targets.accuracy": 0.99,
        "evaluation.every_rounds": 0,
    }
    return joulefl.run(
        "shelf", overrides=blobs.settings(folder, task) | fixed | overrides, callbacks=callbacks
    )


@pytest.mark.parametrize("task", ["even", "normed"])
def test_one_bad_round_costs_next_to_nothing_and_names_nobody(task, tmp_path, caplog):
    clean = run(tmp_path, task, **{"run.rounds": 25})
    glitched = run(tmp_path, task, Glitch(tmp_path, "65535", 1), **{"run.rounds": 25})
    assert glitched.summary["test_accuracy"] > clean.summary["test_accuracy"] - 0.02
    assert min(d.get("scale", 1) for line in glitched.rounds for d in line["devices"]) < 1
    assert "device-2" not in caplog.text


@pytest.mark.parametrize("factor", ["65535", "nan"])
def test_a_faulty_device_is_named_once_and_again_on_recovery(factor, tmp_path, caplog):
    result = run(
        tmp_path, "even", Glitch(tmp_path, factor, 8), **{"policy.name": "fixed", "policy.plan.batch": 16}
    )
    named, recovered = (record.getMessage() for record in caplog.records if "device-" in record.getMessage())
    assert named.startswith("device-2 ")
    assert recovered == "device-2 has recovered"
    assert result.rounds[9]["suspects"] == ["device-2"]
    assert result.summary["test_accuracy"] > 0.85


@pytest.mark.parametrize("policy", ["joule", "fedavg"])
def test_spikes_in_one_sensors_readings_leave_the_model_good(policy, tmp_path):
    overrides = {"policy.name": policy, "run.rounds": 30}
    clean = run(tmp_path, "regression", **overrides).summary
    (tmp_path / "device-3" / "spikes").touch()
    spiked = run(tmp_path, "regression", **overrides).summary
    assert spiked["test_accuracy"] > clean["test_accuracy"] - 0.02 > 0.9
    assert not any(device.get("suspect") for name, device in spiked["devices"].items() if name != "device-3")


def test_clean_but_uneven_data_is_left_alone(tmp_path, caplog):
    guarded, plain = (
        run(tmp_path, "one_class_each", **{"optimizer.robust": on}).summary for on in (True, False)
    )
    assert guarded["test_accuracy"] > plain["test_accuracy"] - 0.01
    assert "device-" not in caplog.text


def judged(guard, losses, gradients, samples=32):
    """Play a round of replies, by device. Return what each gradient is multiplied by."""
    guard.begin({device: {LOSS: loss} for device, loss in losses.items()})
    return [guard.judge(d, {LOSS: losses[d], GRADIENT: gradients[d]}, samples)[1][GRADIENT] for d in losses]


def test_peers_with_nothing_left_to_learn_do_not_silence_a_device_that_has():
    guard = Guard("abcd", enabled=True)
    judged(guard, {1: 0.7}, {1: 1.0})
    for _ in range(50):
        sizes = {0: 2.0, 1: 1e-6, 2: 1e-6, 3: 1e-6}
        assert judged(guard, sizes | {0: 15.0}, sizes) == [1, 1, 1, 1]
    assert not guard.suspects.any()


def test_rare_large_gradients_that_every_device_sends_soon_count_in_full():
    guard, random, kept = Guard("abcdefghi", enabled=True), np.random.default_rng(0), []
    for _ in range(200):
        sizes = np.where(random.random(9) < 0.05, 25.0, 1.0)
        scales = judged(guard, dict(enumerate(sizes)), dict(enumerate(sizes)))
        kept += np.array(scales)[sizes > 1].tolist()
    assert np.mean(kept) > 0.85
    assert not guard.suspect_names


def test_one_sample_of_a_rare_class_counts_in_full_from_the_start():
    guard, common = Guard("abcd", enabled=True), dict.fromkeys(range(4), 1.0)
    judged(guard, common, common, samples=1)
    assert judged(guard, common | {0: 100.0}, common | {0: 40.0}, samples=1) == [1, 1, 1, 1]


def test_a_device_that_the_model_never_fits_is_named_but_not_held_back(caplog):
    guard, ones = Guard("abcd", enabled=True), dict.fromkeys(range(4), 1.0)
    judged(guard, ones, ones)
    for loss, named in ((4.0, ["c"]), (0.5, [])):
        for _ in range(30):
            assert judged(guard, {0: 0.4, 1: 0.5, 2: loss, 3: 0.6}, ones) == [1, 1, 1, 1]
        assert (guard.suspect_names, guard.suspects.any()) == (named, False)
    assert [message[:9] for message in caplog.messages] == ["c keeps a", "c has rec"]


def test_a_device_whose_replies_never_decode_is_no_peer():
    guard = Guard("ab", enabled=True)
    for loss in (1e-6, 1.0, 1.0):
        guard.begin({0: {LOSS: loss}, 1: {LOSS: 1e-6}})
        assert guard.judge(0, {LOSS: loss, GRADIENT: 1.0}, 32) == (False, {LOSS: 1, GRADIENT: 1})
        guard.failed(1, "sent a reply that cannot be read")


@pytest.mark.parametrize("faulty", [[0], [0, 4, 8]])
def test_devices_that_are_faulty_from_the_first_round_never_set_the_bar(faulty):
    guard, sizes = Guard("abcdefghi", enabled=True), np.ones(9)
    sizes[faulty] = 1e6
    for _ in range(30):
        assert (judged(guard, dict(enumerate(sizes)), dict(enumerate(sizes))) * sizes <= 1).all()
    assert guard.suspect_names == ["abcdefghi"[device] for device in faulty]


@given(st.lists(st.sampled_from([np.nan, 0.0, 1.0, 2.0, 3.0, 5.0]), min_size=1, max_size=8))
def test_the_median_of_the_peers_is_that_of_a_list_without_the_device(sizes):
    for device, found in enumerate(_among_peers(np.array(sizes), list(range(len(sizes))))):
        others = sorted(size for peer, size in enumerate(sizes) if peer != device and size > 0)
        assert found == (others[(len(others) - 1) // 2] if others else 0)
