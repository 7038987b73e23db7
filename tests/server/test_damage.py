"""Damaged files and a full disk: a resume gives the result of an unbroken run, or changes nothing."""

import errno
import json
import math
import os
import shutil
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from small_runs import LMS, Interrupt, files, results, run

import joulefl
from joulefl.core.loader import load_scenario
from joulefl.core.metric import MSD
from joulefl.core.state import checksum_matches, states_file
from joulefl.lab.devices import simulated_devices
from joulefl.server.loop import RunLoop
from joulefl.server.runs import recorder, round_log
from joulefl.server.runs.checkpoints import CHECKPOINT, PREVIOUS, interval_s
from joulefl.server.runs.folder import (
    IDENTITY,
    MODEL,
    ROUNDS,
    SCENARIO,
    SUMMARY,
    is_finished,
    model_path,
    read_lines,
    read_metric,
    read_scored_values,
    read_summary,
)
from joulefl.server.runs.restart import next_run

SETTINGS = LMS | {"run.rounds": 16, "run.checkpoint_every_s": 0}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A folder with a whole run, and one that was interrupted after round 12."""
    folder = tmp_path_factory.mktemp("made")
    run(SETTINGS, out=folder / "whole")
    with pytest.raises(KeyboardInterrupt):
        run(SETTINGS, out=folder / "broken", callbacks=[Interrupt(12)])
    return folder


@pytest.fixture
def broken(made, tmp_path):
    return shutil.copytree(made / "broken", tmp_path / "broken")


@pytest.fixture
def whole(made, tmp_path):
    return shutil.copytree(made / "whole", tmp_path / "whole")


def edit(path, change):
    path.unlink() if change is None else path.write_bytes(change(path.read_bytes()))


def flipped(data, place=-3):
    data = bytearray(data)
    data[place] ^= 0x40
    return data


@given(st.integers(0, 10_000), st.integers(0, 7))
def test_no_flipped_bit_passes_the_checksum(tmp_path_factory, place, bit):
    path = tmp_path_factory.getbasetemp() / "states"
    data = bytearray().join(states_file({"model": {"weights": np.arange(5.0), "note": '"crc32":"00000000"'}}))
    path.write_bytes(data)
    assert checksum_matches(path)
    data[place % len(data)] ^= 1 << bit
    path.write_bytes(data)
    assert not checksum_matches(path)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        (CHECKPOINT, flipped),
        (CHECKPOINT, lambda data: data.replace(b"crc32", b"crc33")),
        (CHECKPOINT, lambda data: data[:-100]),
        (CHECKPOINT, lambda data: data[:-64] + bytes(64)),
        (CHECKPOINT, lambda data: b""),
        (CHECKPOINT, None),
        (PREVIOUS, flipped),
        (ROUNDS, lambda data: data[:-1]),
        (ROUNDS, lambda data: data[:-5000]),
        (ROUNDS, lambda data: data[:-4096] + bytes(4096)),
    ],
)
def test_one_damaged_file_costs_nothing(broken, whole, name, change):
    edit(broken / name, change)
    run(SETTINGS, out=broken, resume=True)
    assert results(broken) == results(whole)


def test_zeros_inside_the_log_cost_only_their_lines(broken, whole, caplog):
    edit(broken / ROUNDS, lambda data: data[:100] + bytes(100) + data[200:])
    assert run(SETTINGS, out=broken, resume=True).rounds == read_lines(whole)[1:]
    assert read_summary(broken) == read_summary(whole)
    assert "line 1 is damaged" in caplog.text


def test_a_damaged_checkpoint_never_takes_the_sound_ones_place(broken):
    edit(broken / CHECKPOINT, flipped)
    sound = (broken / PREVIOUS).read_bytes()
    with RunLoop(load_scenario("mnist", SETTINGS), broken, resume=True) as job:
        job._recorder.begin()
    assert (broken / PREVIOUS).read_bytes() == sound
    assert checksum_matches(broken / CHECKPOINT)


def test_two_damaged_checkpoints_are_refused_and_nothing_changes(broken):
    edit(broken / CHECKPOINT, flipped)
    edit(broken / PREVIOUS, flipped)
    before = files(broken)
    with pytest.raises(joulefl.InputError, match="damaged"):
        run(SETTINGS, out=broken, resume=True)
    assert files(broken) == before


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        (None, 0),
        (lambda data: b"".join(data.splitlines(keepends=True)[:2])[:-9], 1),
        (lambda data: data.replace(b"\n", b"\r\n"), 12),
    ],
)
def test_a_log_beyond_repair_keeps_its_whole_lines_and_the_totals_stay_true(
    broken, whole, caplog, change, kept
):
    edit(broken / ROUNDS, change)
    result = run(SETTINGS, out=broken, resume=True)
    assert [line["round"] for line in result.rounds] == [*range(1, kept + 1), *range(13, 17)]
    assert result.summary == read_summary(whole)
    assert (f"lost rounds {kept + 1} to 12" in caplog.text) == (kept < 12)


def test_resuming_a_finished_run_needs_no_device_and_changes_nothing(whole):
    edit(whole / CHECKPOINT, flipped)
    before = files(whole)
    with RunLoop(load_scenario("mnist", SETTINGS), whole, resume=True) as job:
        assert job.run(grid=None) == json.loads(before[whole / SUMMARY])
    assert files(whole) == before


@pytest.mark.parametrize(
    ("name", "change"), [(MODEL, flipped), (MODEL, None), (SUMMARY, lambda data: data[:50])]
)
def test_a_damaged_result_is_refused_and_a_resume_writes_it_again(whole, name, change):
    before = results(whole)
    edit(whole / name, change)
    with pytest.raises(joulefl.InputError, match="--resume"):
        model_path(whole)
    run(SETTINGS, out=whole, resume=True)
    assert results(whole) == before


def test_an_extension_that_fails_keeps_the_summary_and_the_model(whole):
    before = results(whole)
    with pytest.raises(KeyboardInterrupt):
        run(SETTINGS, {"run.rounds": 30}, out=whole, resume=True, callbacks=[Interrupt(18)])
    assert [results(whole)[name] for name in (SUMMARY, MODEL)] == [before[SUMMARY], before[MODEL]]
    assert not is_finished(whole)
    assert run(SETTINGS, {"run.rounds": 20}, out=whole, resume=True).summary["rounds"] == 20
    assert is_finished(whole)


def test_an_unfinished_run_gives_the_model_of_a_run_that_ended_there(broken, tmp_path):
    run(SETTINGS, {"run.rounds": 12}, out=tmp_path / "short")
    values, steps = read_scored_values(broken)
    assert (steps, read_metric(broken)) == (12, MSD)
    assert values.tolist() == joulefl.load_model(tmp_path / "short").weight[0].tolist()


def test_a_stop_by_signal_keeps_the_rounds_since_the_last_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "_SNAPSHOT_EVERY_S", 0)
    with pytest.raises(KeyboardInterrupt):
        run(SETTINGS, {"run.checkpoint_every_s": 1000}, out=tmp_path, callbacks=[Interrupt(7)])
    assert read_scored_values(tmp_path)[1] == 7


@pytest.mark.parametrize("size_bytes", [30_000, 2_200_000, 200_000_000])
def test_a_week_of_checkpoints_writes_a_gigabyte_a_day_and_risks_a_tenth(size_bytes):
    ages_s = [0.0]
    while ages_s[-1] < 7 * 86_400:
        ages_s.append(ages_s[-1] + interval_s(ages_s[-1], size_bytes, writing_s=0.01))
    assert (np.diff(ages_s) <= np.maximum(5, 0.1 * np.array(ages_s[:-1])) + 1e-6).all()
    assert (sum(age_s > 6 * 86_400 for age_s in ages_s) - 2) * size_bytes <= 1e9


def test_a_deployed_server_waits_out_a_full_disk_at_every_write(whole, tmp_path, monkeypatch, caplog):
    """Every second write to the log stops halfway, and every third sync fails."""
    calls = {"write": 0, "sync": 0}
    full, opened = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), type(tmp_path).open

    class Log:
        def __init__(self, file):
            self.file = file

        def __getattr__(self, name):
            return getattr(self.file, name)

        def write(self, data):
            calls["write"] += 1
            if calls["write"] % 2:
                self.file.write(data[:40])
                raise full
            return self.file.write(data)

    def fsync(descriptor):
        calls["sync"] += 1
        if calls["sync"] % 3 == 1:
            raise full

    def open_log(path, mode="r", *arguments, **options):
        file = opened(path, mode, *arguments, **options)
        return Log(file) if mode == "r+b" else file

    scenario = load_scenario("mnist", SETTINGS)
    with monkeypatch.context() as patch:
        patch.setattr(recorder, "_RETRY_S", 0)
        patch.setattr(os, "fsync", fsync)
        patch.setattr(type(tmp_path), "open", open_log)
        job = RunLoop(scenario, tmp_path / "full", deployed=True)
        with job, simulated_devices(scenario, job.strategy.trainer) as grid:
            job.run(grid)
    assert results(tmp_path / "full") == results(whole)
    assert calls["write"] == 32
    assert "waits until there is room" in caplog.text


def test_a_deployed_servers_log_grows_ever_more_slowly_and_still_adds_up(tmp_path, monkeypatch):
    monkeypatch.setattr(round_log, "_THIN_FROM_BYTES", 20_000)
    monkeypatch.setattr(round_log, "_THIN_STEP_BYTES", 10_000)
    settings = SETTINGS | {"devices.count": 2, "run.rounds": 203, "run.checkpoint_every_s": None}
    scenario, every_round = load_scenario("mnist", settings), run(settings, out=tmp_path / "all").rounds
    monkeypatch.setattr(recorder, "_SNAPSHOT_EVERY_S", 0)
    for callbacks in ([Interrupt(150)], []):
        job = RunLoop(scenario, tmp_path / "thin", resume=True, deployed=True)
        with suppress(KeyboardInterrupt), job, simulated_devices(scenario, job.strategy.trainer) as grid:
            summary = job.run(grid, callbacks)
    lines = read_lines(tmp_path / "thin")
    left_out = [line.pop("unlogged") for line in lines if "unlogged" in line]
    assert len(every_round) == len(lines) + sum(rounds["rounds"] for rounds in left_out) == lines[-1]["round"]
    assert (tmp_path / "thin" / ROUNDS).stat().st_size < 20_000 + 10_000 * math.log2(203)
    assert all(line == every_round[line["round"] - 1] for line in lines)
    for part, energy_j in summary["parts_j"].items():
        assert sum(each["parts_j"][part] for each in lines + left_out) == pytest.approx(energy_j)


@pytest.mark.parametrize(("name", "resumes"), [(SUMMARY, True), (SCENARIO, False), (IDENTITY, False)])
def test_no_damaged_file_keeps_a_service_from_starting(whole, tmp_path, name, resumes):
    folder = whole.rename(tmp_path / "run-0001")
    (folder / SUMMARY).unlink()
    (folder / name).write_bytes(bytes(100))
    expected = folder if resumes else tmp_path / "run-0002"
    assert next_run(load_scenario("mnist", SETTINGS), tmp_path) == (expected, resumes)
