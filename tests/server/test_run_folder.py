import errno
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from small_runs import CNN, LMS, Interrupt, results, run, set_options

import joulefl
from joulefl.core.loader import load_scenario
from joulefl.server.runs import record
from joulefl.server.runs.folder import RunFolder, new_folder
from joulefl.tasks.images import image_task


@pytest.mark.parametrize(
    "settings",
    [
        CNN | {"policy.name": "joule", "codec.downlink_bits": 2, "codec.charge_downlink": True},
        LMS | {"policy.name": "oort", "policy.plan.devices": 3, "optimizer.name": "momentum"},
        LMS | {"run.checkpoint_every_s": 1000},
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, settings):
    settings = {"run.checkpoint_every_s": 0} | settings
    run(settings, out=tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        run(settings, out=tmp_path / "broken", callbacks=[Interrupt(3)])
    with (tmp_path / "broken" / "rounds.jsonl").open("a") as log:
        log.write('{"round": 4, "time')
    run(settings, out=tmp_path / "broken", resume=True)
    assert results(tmp_path / "broken") == results(tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_killed_process_resumes_to_the_same_result(tmp_path, stop):
    settings = LMS | {"run.rounds": 1500, "run.checkpoint_every_s": 0.05}
    run(settings, out=tmp_path / "whole")
    command = [sys.executable, "-m", "joulefl", "run", *set_options(settings)]
    paced = [*command, "--set=run.slowdown=0.1"]
    with subprocess.Popen(paced, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        while not any(log.stat().st_size > 200_000 for log in tmp_path.glob("runs/*/rounds.jsonl")):
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(stop)
        assert "Traceback" not in process.communicate()[1]
    (folder,) = (tmp_path / "runs").iterdir()
    assert not (folder / "summary.json").exists()
    subprocess.run([*command, "--resume"], cwd=tmp_path, check=True)
    assert results(folder) == results(tmp_path / "whole")


def test_the_stored_scenario_repeats_the_run_and_more_rounds_extend_it(tmp_path):
    run(LMS, seed=5, out=tmp_path / "first")
    joulefl.run(tmp_path / "first" / "scenario.toml", out=tmp_path / "again", report=False)
    assert results(tmp_path / "again") == results(tmp_path / "first")
    run(LMS, {"run.rounds": 20}, seed=5, out=tmp_path / "short")
    run(LMS, seed=5, out=tmp_path / "short", resume=True)
    assert results(tmp_path / "short") == results(tmp_path / "first")


def test_a_run_never_touches_another_runs_folder(tmp_path):
    run(LMS, out=tmp_path)
    before = results(tmp_path)
    with pytest.raises(joulefl.InputError, match="not empty"):
        run(LMS, out=tmp_path)
    with pytest.raises(joulefl.InputError, match=r"devices\.count is 9, not 4"):
        run(LMS, {"devices.count": 4}, out=tmp_path, resume=True)
    holder = RunFolder(tmp_path, load_scenario("mnist", LMS), resume=True)
    holder.open({})
    with pytest.raises(joulefl.InputError, match="in use by another run"):
        run(LMS, out=tmp_path, resume=True)
    holder.close()
    assert results(tmp_path) == before


def test_the_manual_names_every_key_of_the_log_and_the_summary():
    page = (Path(__file__).parents[2] / "docs" / "running.md").read_text(encoding="utf-8")
    kinds = record.Round, record.DeviceWork, record.ServerWork, record.OtherWork, record.Unlogged
    keys = {*run(LMS, {"run.rounds": 1}).summary, *record.PARTS}.union(*(k.__struct_fields__ for k in kinds))
    assert [key for key in keys if f"`{key}`" not in page] == []


def test_runs_that_start_together_get_folders_of_their_own(tmp_path):
    assert len({new_folder(tmp_path, "lms") for _ in range(3)}) == 3


def test_a_foreign_or_damaged_checkpoint_is_refused_and_the_log_is_kept(tmp_path):
    run(LMS, out=tmp_path / "a")
    run(LMS, seed=1, out=tmp_path / "b")
    before, foreign = results(tmp_path / "a"), (tmp_path / "b" / "checkpoint.safetensors").read_bytes()
    (tmp_path / "a" / "checkpoint-previous.safetensors").unlink()
    for content, message in ((foreign, "another scenario"), (foreign[:-9], "damaged"), (b"", "damaged")):
        (tmp_path / "a" / "checkpoint.safetensors").write_bytes(content)
        with pytest.raises(joulefl.InputError, match=message):
            run(LMS, out=tmp_path / "a", resume=True)
    assert results(tmp_path / "a") == before


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    settings = LMS | {"run.checkpoint_every_s": 0, "run.rounds": 10}
    run(settings, out=tmp_path / "whole")
    room = iter(range(10))

    def fsync(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(OSError, match="No space"):
            run(settings, out=tmp_path / "full")
    run(settings, out=tmp_path / "full", resume=True)
    assert results(tmp_path / "full") == results(tmp_path / "whole")


def test_load_model_returns_the_weights_that_were_scored(tmp_path):
    run(CNN, {"run.rounds": 8, "evaluation.test_samples": 100}, out=tmp_path)
    model = joulefl.load_model(tmp_path)
    assert not model.training
    assert sum(weights.numel() for weights in model.parameters()) == 108_842
    images, labels = image_task().test[np.random.default_rng(0).permutation(2000)[:100]]
    with torch.no_grad():
        correct = int((model(images).argmax(1) == labels).sum())
    assert correct / 100 == json.loads((tmp_path / "summary.json").read_text())["test_accuracy"]
