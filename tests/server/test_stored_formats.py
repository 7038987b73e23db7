"""Every release opens the run folders of every earlier one. tests/data holds one of each format."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import joulefl
from joulefl.core.scenario import FORMAT
from joulefl.lab.report import write_report


@pytest.fixture(params=[1])
def folder(request, tmp_path):
    return Path(
        shutil.copytree(
            Path(__file__).parents[1] / "data" / f"format-{request.param}" / "lms-finished", tmp_path / "run"
        )
    )


def test_its_model_loads_and_its_report_is_written(folder):
    stored = load_file(folder / "model.safetensors")["weights"]
    assert joulefl.load_model(folder).weight[0].tolist() == pytest.approx(stored.tolist())
    write_report(folder)
    assert "lms" in (folder / "report.html").read_text(encoding="utf-8")


def test_it_resumes_and_keeps_its_rounds(folder):
    before = (folder / "rounds.jsonl").read_bytes()
    result = joulefl.run(
        folder / "scenario.toml", overrides={"run.rounds": 10}, out=folder, resume=True, report=False
    )
    assert (folder / "rounds.jsonl").read_bytes().startswith(before)
    assert [line["round"] for line in result.rounds] == list(range(1, 11))
    assert result.summary["energy_j"] == pytest.approx(sum(line["energy_j"] for line in result.rounds))


def test_a_newer_format_is_refused_by_name(folder):
    (folder / "summary.json").write_text(json.dumps({"format": FORMAT + 1}))
    with pytest.raises(joulefl.InputError, match="from a newer joulefl"):
        joulefl.load_model(folder)
