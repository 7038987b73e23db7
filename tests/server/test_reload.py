"""Targets follow the scenario file, and a restarted service finds the run to carry on."""

import blobs
import pytest
import tomli_w
from services import lms_settings
from small_runs import LMS, run

import joulefl
from joulefl.core.loader import load_scenario
from joulefl.core.tables import nested
from joulefl.server.callbacks.base import Callback
from joulefl.server.callbacks.reload import TargetReload
from joulefl.server.runs.folder import read_summary
from joulefl.server.runs.restart import next_run


def text(latency_s=0.05, **tables):
    settings = lms_settings(devices=2, rounds=10, checkpoint_every_s=0)
    return tomli_w.dumps(settings | {"targets": {"latency_s": latency_s}} | tables)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "scenario.toml").write_text(text())
    return tmp_path / "scenario.toml"


class Editor(Callback):
    """After the given rounds, writes a text to the file, deletes it for None, or raises an exception."""

    def __init__(self, file, edits):
        self.file, self.edits = file, edits

    def after_round(self, status, record):
        edit = self.edits.get(record.round, ...)
        if isinstance(edit, str):
            self.file.write_text(edit)
        elif edit is None:
            self.file.unlink()
        elif edit is KeyboardInterrupt:
            raise edit


def limits(file, edits, overrides=None, **options):
    callbacks = [Editor(file, edits), TargetReload(file, overrides, every_s=0)]
    result = joulefl.run(file, overrides=overrides, callbacks=callbacks, report=False, **options)
    return [line["latency_limit_s"] for line in result.rounds]


def test_an_edit_applies_once_it_has_been_read_twice(file):
    assert limits(file, {2: text(0.2), 6: text(0.1)}) == [0.05] * 3 + [0.2] * 4 + [0.1] * 3


def test_a_file_that_is_empty_while_it_is_saved_changes_nothing(file):
    file.write_text(text(0.3))
    assert limits(file, {2: "", 3: text(0.3)}) == [0.3] * 10


@pytest.mark.parametrize(
    ("bad", "named"),
    [(text(-1.0), "targets.latency_s"), ("[targets", "scenario.toml"), (None, "no such scenario file")],
    ids=["range", "syntax", "deleted"],
)
def test_a_bad_edit_is_reported_once_and_ignored(file, caplog, bad, named):
    assert limits(file, {2: bad, 7: text(0.2)}) == [0.05] * 8 + [0.2] * 2
    (warning,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert named in warning


def test_a_percentage_for_a_fraction_is_ignored_until_it_is_corrected(file, tmp_path, caplog):
    def own(accuracy, latency_s):
        settings = blobs.settings(tmp_path, devices=2) | {"run.rounds": 9, "run.stop_at_target": False}
        return tomli_w.dumps(nested(settings) | {"targets": {"accuracy": accuracy, "latency_s": latency_s}})

    file.write_text(own(0.9, 0.05))
    callbacks = [Editor(file, {2: own(95, 0.2), 6: own(0.95, 0.2)}), TargetReload(file, every_s=0)]
    lines = joulefl.run(file, callbacks=callbacks).rounds
    assert [(line["target"], line["latency_limit_s"]) for line in lines] == [(0.9, 0.05)] * 7 + [
        (0.95, 0.2)
    ] * 2
    assert caplog.text.count("For 95%, write 0.95") == 1


def test_other_settings_stay_and_the_user_is_told(file, caplog):
    assert limits(file, {2: text(0.2, optimizer={"learning_rate": 1.0})})[-1] == 0.2
    assert "only edits of [targets] apply" in caplog.text


def test_a_target_from_the_command_line_outranks_the_file(file):
    assert limits(file, {2: text(0.2)}, {"targets.latency_s": 0.07}) == [0.07] * 10


def test_a_resume_takes_targets_that_were_edited_before_or_during_the_pause(file, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        limits(file, {1: text(0.2), 5: KeyboardInterrupt}, out=tmp_path / "run")
    file.write_text(text(0.05))
    assert limits(file, {}, out=tmp_path / "run", resume=True) == [0.05] * 2 + [0.2] * 3 + [0.05] * 5


def test_a_resume_does_not_undo_a_scheduled_change(file, tmp_path):
    file.write_text(text(changes=[{"round": 3, "latency_s": 0.4}]))
    with pytest.raises(KeyboardInterrupt):
        limits(file, {5: KeyboardInterrupt}, out=tmp_path / "run")
    assert limits(file, {}, out=tmp_path / "run", resume=True) == [0.05] * 2 + [0.4] * 8


def test_the_next_run_resumes_only_an_unfinished_run_of_the_same_scenario(file, tmp_path):
    runs, first = tmp_path / "runs", load_scenario(file)
    assert next_run(first, runs) == (runs / "run-0001", False)
    with pytest.raises(KeyboardInterrupt):
        limits(file, {5: KeyboardInterrupt}, out=runs / "run-0001")
    (runs / "run-notes").mkdir()

    assert next_run(load_scenario(file, {"targets.latency_s": 0.2}), runs) == (runs / "run-0001", True)
    larger = load_scenario(file, {"devices.count": 3})
    assert next_run(larger, runs) == (runs / "run-0002", False)

    limits(file, {}, out=runs / "run-0001", resume=True)
    assert next_run(first, runs) == (runs / "run-0002", False)


def aimed(out, msd_db, rounds=200, **options):
    settings = {"run.rounds": rounds, "run.stop_at_target": True, "targets.msd_db": msd_db}
    return run(LMS, settings, out=out, resume=True, **options).summary


def test_a_stricter_target_makes_a_finished_run_train_on(tmp_path):
    first, second = aimed(tmp_path, -1), aimed(tmp_path, -6)
    assert first["reached"]
    assert -6 < first["msd_db"] <= -1
    assert second["reached"]
    assert second["msd_db"] <= -6
    assert second["time_to_target_s"] == second["time_s"] > first["time_s"]
    assert aimed(tmp_path, -2) == second | {"target": -2}


def test_with_no_rounds_left_a_stricter_target_is_missed_and_the_model_stays(tmp_path):
    first, model = aimed(tmp_path, -1), (tmp_path / "model.safetensors").read_bytes()
    second = aimed(tmp_path, -30, first["rounds"])
    assert (second["reached"], second["time_to_target_s"], second["msd_db"]) == (False, None, first["msd_db"])
    assert read_summary(tmp_path) == second
    assert (tmp_path / "model.safetensors").read_bytes() == model


def test_a_live_edit_that_tightens_a_target_that_was_met_clears_it(file):
    loose, strict = (text(targets={"msd_db": msd_db}) for msd_db in (100, -150))
    file.write_text(loose)
    result = joulefl.run(file, callbacks=[Editor(file, {5: strict}), TargetReload(file, every_s=0)])
    assert result.rounds[3]["msd_db"] < 100
    assert not result.summary["reached"]
