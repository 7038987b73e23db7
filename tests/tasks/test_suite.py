"""The five real tasks: their data against an independent statement of it, and their downloads."""

import dataclasses
import functools
import http.server
import importlib
import logging
import runpy
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from joulefl import InputError
from joulefl.core.loader import load_scenario
from joulefl.tasks.suite import air, public_data

DEBIANS_FASHION = Path("/usr/share/datasets/fashion-mnist")
WEIGHTS = {"fashion": 80_202, "activity": 23_942, "speech": 70_794, "air": 26_881, "text": 40_177}


def task_of(name, folder=None):
    return importlib.import_module(f"joulefl.tasks.suite.{name}").make_task(folder)


@pytest.fixture
def folder(shared_data, name):
    if name == "fashion" and not DEBIANS_FASHION.is_dir():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    return DEBIANS_FASHION if name == "fashion" else shared_data / name


@pytest.fixture(scope="module")
def reference(shared_data):
    return runpy.run_path(str(shared_data.parent / "suite" / "tasks.py"))


@pytest.mark.slow
@pytest.mark.parametrize("name", WEIGHTS)
def test_every_device_holds_exactly_the_stated_samples(name, folder, reference):
    task, devices = task_of(name, folder), list(reference["READERS"][name]())
    for device, expected in enumerate(devices):
        train, test = task.federated_data(device)
        for ours, theirs in zip((*train.tensors, *test.tensors), map(np.asarray, expected), strict=True):
            stated = theirs.astype(np.float32 if theirs.dtype.kind == "f" else np.int64)
            np.testing.assert_array_equal(ours.numpy(), stated, strict=True)
    assert load_scenario(name).devices.count == len(devices)
    with pytest.raises(InputError, match=f"devices.count should be at most {len(devices)}"):
        task.federated_data(len(devices))


@pytest.mark.parametrize("name", WEIGHTS)
def test_the_model_loss_and_metric_are_the_stated_ones(name, folder, reference):
    task = task_of(name, folder)
    inputs, targets = task.federated_data(0)[1].tensors
    results = []
    for make, loss, metric in (
        (task.model, task.loss, task.metric),
        (reference["MODELS"][name], *reference["loss_and_metric"](name)),
    ):
        torch.manual_seed(0)
        output = make()(inputs)
        results.append((output, loss(output, targets), metric(output, targets)))
    torch.testing.assert_close(*results)
    assert sum(weight.numel() for weight in task.model().parameters()) == WEIGHTS[name]


@pytest.mark.slow
def test_airs_metric_is_the_r_squared_of_all_stations(shared_data):
    dust = torch.cat([air.read_station(shared_data / "air", station)[1].tensors[1] for station in range(12)])
    assert air.r_squared(dust.mean().expand_as(dust), dust) == pytest.approx(0, abs=1e-3)


def repacked(source, target, folder, wanted, inside=None):
    """Write some of an archive's files in reverse order, under a folder, perhaps in an inner archive."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(inside or target, "w") as new:
        for name in reversed([name for name in old.namelist() if any(part in name for part in wanted)]):
            new.writestr(f"{folder}/{name}", old.read(name))
            new.writestr(f"__MACOSX/{folder}/._{Path(name).name}", "")
    if inside:
        with zipfile.ZipFile(target, "w") as outer:
            outer.write(inside, inside.name)
            outer.writestr("data.csv", "Date,Open\n")


@pytest.mark.parametrize(
    ("name", "wanted", "nested"),
    [
        ("activity", ["labels", "user01"], False),
        ("speech", ["george"], False),
        ("air", ["Aotizhongxin", "Changping"], True),
    ],
)
def test_archives_are_read_under_their_publishers_name_and_layout(name, wanted, nested, folder, tmp_path):
    archive = importlib.import_module(f"joulefl.tasks.suite.{name}").ARCHIVE
    target = tmp_path / archive.url.rpartition("/")[2]
    repacked(folder / archive.name, target, "top", wanted, tmp_path / "inner.zip" if nested else None)
    found, expected = (task_of(name, place).federated_data(0) for place in (tmp_path, folder))
    torch.testing.assert_close([part.tensors for part in found], [part.tensors for part in expected])


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_missing_or_damaged_file_is_named(name, tmp_path):
    with pytest.raises(InputError, match=r"task.data_dir: .* has no \S+\. Save http"):
        task_of(name, tmp_path).federated_data(0)
    for file in ("train-images-idx3-ubyte.gz", "hapt.zip", "fsdd.zip", "prsa.zip", "input.txt"):
        (tmp_path / file).write_text("<html>Sign in to this network</html>")
    with pytest.raises(InputError, match=rf"{tmp_path}/\S+ is damaged"):
        task_of(name, tmp_path).federated_data(0)


@pytest.fixture
def published(tmp_path, monkeypatch):
    """A file on a web server of our own, and an empty cache."""
    (site := tmp_path / "site").mkdir()
    (site / "plays.txt").write_text("To be")
    monkeypatch.setattr(public_data.pooch, "os_cache", lambda name: tmp_path / name)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield public_data.Download("input.txt", f"http://127.0.0.1:{server.server_port}/plays.txt", "By Will")
        server.shutdown()


def test_a_file_is_downloaded_once_with_progress_and_credit(published, tmp_path, caplog, capsys):
    caplog.set_level(logging.INFO, "joulefl")
    assert published.fetch(None).read_text() == "To be"
    assert "100%" in capsys.readouterr().err
    (tmp_path / "site" / "plays.txt").unlink()
    assert published.fetch(None) == tmp_path / "joulefl" / "input.txt"
    assert caplog.messages.count("By Will") == 1


def test_a_failed_download_leaves_nothing_and_says_what_to_do(published, tmp_path):
    for fault in ({"url": published.url + ".gone"}, {"known_hash": "md5:" + "0" * 32}):
        with pytest.raises(InputError, match=r"could not download .* set task.data_dir"):
            dataclasses.replace(published, **fault).fetch(None)
        assert not list((tmp_path / "joulefl").iterdir())
