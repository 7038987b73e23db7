"""What a run tells the terminal and experiment trackers."""

import sys
from pathlib import Path

import pytest
from made_up_runs import BEST, MISSED, summary
from small_runs import LMS, run

from joulefl.core.errors import InputError
from joulefl.server.callbacks.console import describe


def closing(**changes):
    return describe(summary(**changes), Path("out")).splitlines()


def test_a_run_that_ends_at_its_target_has_one_total():
    assert closing(energy_to_target_j=4.0)[:3] == [
        "Reached the target in 1.50 s, on 4.00 J (modelled).",
        "That is the whole bill: compute 50%, uplink 25%, validation 12%, test 12%.",
        "Test accuracy: 0.91 (target 0.9).",
    ]


def test_a_run_that_went_on_says_what_that_cost():
    assert closing()[1].startswith("The whole run took 2.00 s, on 4.00 J (modelled): compute 50%")


def test_a_miss_says_why_and_what_was_reachable():
    lines = closing(**MISSED, stopped="energy", limit="Energy binds.", test_accuracy=0.8, model_round=7)
    assert lines[0] == "Did not reach the target in 2.00 s, on 4.00 J (modelled)."
    assert lines[2:5] == [
        "Test accuracy: 0.8 (target 0.9, the model of round 7).",
        "The run stopped because its energy was spent.",
        "Energy binds.",
    ]


def test_the_metric_the_devices_scores_the_coverage_and_suspects_are_named():
    devices = {"attic": {"score": 3.0, "suspect": True}, "hall": {"score": 0.5}, "shed": {}}
    lines = closing(**BEST, metric="MAE", higher_is_better=False, coverage=2 / 3, devices=devices)
    assert lines[2:6] == [
        "Test MAE: 0.91 (lower is better). On single devices, from 0.5 (hall) to 3 (attic).",
        "The run stopped because more training no longer improved the model.",
        "The score covers only 66.7% of the devices.",
        "Named as faulty, for replies unlike the other devices': attic.",
    ]


def test_on_round_gets_the_lines_of_the_log(tmp_path):
    lines = []
    assert run(LMS, {"run.rounds": 5}, out=tmp_path, on_round=lines.append).rounds == lines
    assert len(lines) == 5


def test_tensorboard_reads_back_the_score_and_the_bill(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    from tensorboard.util.tensor_util import make_ndarray

    result = run(LMS, {"run.rounds": 5}, out=tmp_path, tensorboard=tmp_path / "events")
    events = reader.EventAccumulator(str(tmp_path / "events")).Reload()
    for tag, key in (("energy_j/total", "energy_j"), ("msd_db/test", "msd_db"), ("time_s", "time_s")):
        last = events.Tensors(tag)[-1]
        assert (last.step, make_ndarray(last.tensor_proto)) == (5, pytest.approx(result.summary[key]))


def test_without_its_extra_tensorboard_is_refused_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.summary", None)
    with pytest.raises(InputError, match="pip install tensorboard"):
        run(LMS, out=tmp_path / "run", tensorboard=tmp_path / "events")
    assert not list(tmp_path.iterdir())
