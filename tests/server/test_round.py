"""One round through the strategy, the Flower messages and the client app."""

import math

import numpy as np
import pytest
from bills import check_line
from flwr.app import ConfigRecord, Message, RecordDict
from msgspec import to_builtins
from small_runs import CNN, LMS, run

from joulefl.client.app import make_client_app
from joulefl.core.loader import load_scenario
from joulefl.core.messages import RECORD
from joulefl.lab.grid import InProcessGrid
from joulefl.server.strategy import JouleStrategy


class TamperedGrid(InProcessGrid):
    """Passes each round's replies through `tamper`."""

    def __init__(self, strategy, tamper):
        super().__init__(make_client_app(trainer=strategy.trainer), strategy.scenario.devices.count)
        self.tamper = tamper

    def send_and_receive(self, messages, *, timeout=None):
        replies = super().send_and_receive(messages)
        return self.tamper(replies) if messages[0].metadata.message_type == "train" else replies


def play(overrides, tamper=list, rounds=5):
    strategy = JouleStrategy(load_scenario("mnist", overrides))
    grid = TamperedGrid(strategy, tamper)
    strategy.admit(grid, 1.0)
    return strategy, [to_builtins(strategy.play_round(grid)) for _ in range(rounds)]


def test_the_same_seed_gives_the_same_run_and_another_seed_does_not():
    first = run(CNN, seed=1).rounds
    assert run(CNN, seed=1).rounds == first
    assert run(CNN, seed=2).rounds != first


def test_the_order_of_replies_changes_nothing():
    (ordered, lines), (shuffled, other_lines) = play(LMS), play(LMS, lambda replies: replies[::-1])
    assert lines == other_lines
    assert np.array_equal(ordered.model.weights, shuffled.model.weights)


def with_fields(**fields):
    def tamper(replies):
        for key, value in fields.items():
            replies[0].content[RECORD][key] = value
        return replies

    return tamper


def emptied(replies):
    replies[0].content = RecordDict({"other": ConfigRecord({})})
    return replies


@pytest.mark.parametrize(
    ("tamper", "failure"),
    [
        (lambda replies: replies[1:], "timeout"),
        (with_fields(round=999), "timeout"),
        (emptied, "malformed"),
        (with_fields(gradient=b"123"), "malformed"),
        (with_fields(buffers=b"1234"), "malformed"),
        (with_fields(loss_rms="high"), "malformed"),
        (with_fields(loss_rms=math.inf), "non-finite"),
        (with_fields(gradient=np.full(20, 1e30, "<f4").tobytes()), "non-finite"),
    ],
)
def test_a_bad_reply_is_charged_and_counted_but_never_reaches_the_model(tamper, failure):
    settings = LMS | {"codec.name": "none"}
    strategy, lines = play(settings, tamper, rounds=2)
    without, _ = play(settings, lambda replies: replies[1:], rounds=2)
    assert np.array_equal(strategy.model.weights, without.model.weights)
    for line in lines:
        check_line(line)
        assert [d.get("failure") for d in line["devices"][:2]] == [failure, None]
        assert line["devices"][0]["energy_j"] > 0
    assert strategy.allocation.totals.failures == 2


def test_nan_gradients_leave_the_model_unchanged(monkeypatch):
    strategy = JouleStrategy(load_scenario("mnist", LMS))
    training = strategy.trainer.training
    monkeypatch.setattr(strategy.trainer, "training", lambda values, *rest: training(values * np.nan, *rest))
    grid = TamperedGrid(strategy, list)
    strategy.admit(grid, 1.0)
    assert {device.failure for device in strategy.play_round(grid).devices} == {"non-finite"}
    assert np.array_equal(strategy.model.weights, strategy.trainer.initial_values())


def test_rounds_with_nobody_admitted_are_logged_and_explained():
    result = run(LMS, {"devices.tx_power_max_w": 1e-15, "devices.idle_power_w": 1.0, "run.rounds": 3})
    for line in result.rounds:
        assert (line["devices"], line["latency_s"]) == ([], 0.05)
        assert line["energy_j"] == pytest.approx(9 * 0.05)
    assert (result.summary["reached"], result.summary["mean_latency_s"]) == (False, None)
    assert "no device was ever admitted" in result.summary["limit"]


def test_a_run_cut_short_blames_its_rounds_even_at_full_clock():
    summary = run(LMS, {"devices.freq_min_hz": 2.5e9, "run.rounds": 2}).summary
    assert "run.rounds binds" in summary["limit"]


def test_a_latency_limit_that_cannot_be_met_is_named():
    summary = run(LMS, {"targets.latency_s": 1e-5, "targets.msd_db": -150}).summary
    assert not summary["reached"]
    assert "targets.latency_s binds" in summary["limit"]


@pytest.mark.parametrize("source", ["server", "clients", "training"])
def test_each_source_gives_estimates_and_only_training_is_free(source):
    result = run(CNN, {"evaluation.source": source, "run.rounds": 2})
    assert 0 <= result.rounds[1]["estimate"] <= 1
    assert (result.summary["validation_energy_j"] == 0) == (source == "training")


def test_validation_changes_neither_weights_nor_buffers():
    quiet, _ = play(CNN | {"evaluation.every_rounds": 0}, rounds=2)
    for source in ("server", "clients"):
        watched, _ = play(CNN | {"evaluation.source": source, "evaluation.every_rounds": 1}, rounds=2)
        assert np.array_equal(watched.model.scored_values(), quiet.model.scored_values())


def test_a_change_of_target_takes_effect_in_its_round():
    rounds = run(LMS, {"changes": [{"round": 3, "latency_s": 0.1}], "run.rounds": 4}).rounds
    assert [line["latency_limit_s"] for line in rounds] == [0.05, 0.05, 0.1, 0.1]


def test_a_node_that_claims_a_taken_name_is_refused():
    strategy = JouleStrategy(load_scenario("mnist", LMS))

    class Twins(InProcessGrid):
        def send_and_receive(self, messages: list[Message], *, timeout=None):
            replies = super().send_and_receive(messages)
            replies[-1].content[RECORD]["name"] = "device-1"
            return replies

    assert strategy.admit(Twins(make_client_app(trainer=strategy.trainer), 9), 1.0) == 8
