"""A task is known by its content."""

import shutil

import numpy as np
import pytest
import torch
from given_task import trainer_of
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import Subset, TensorDataset

from joulefl.core.errors import InputError
from joulefl.core.identity import code_digest, differences, digest, require_same_task
from joulefl.core.loader import load_scenario
from joulefl.tasks import make_trainer
from joulefl.tasks.template import write_project


def identity_of(scenario):
    return make_trainer(load_scenario(scenario)).identity


@pytest.fixture
def project(tmp_path):
    write_project(tmp_path / "old" / "mine.py", tmp_path / "old" / "scenario.toml")
    file = tmp_path / "old" / "mine.py"
    file.write_text(file.read_text().replace("ceiling=1.0", "cycles_per_sample=1e4"))
    return tmp_path / "old"


@pytest.mark.parametrize(
    ("old", "new", "parts"),
    [
        ("def make_model():", '# A comment\n\n\ndef make_model( ):\n    """And a docstring."""', []),
        ("import joulefl\n", 'import joulefl\nif __name__ == "__main__":\n    print()\n', []),
        ("cross_entropy", "multi_margin_loss", ["code"]),
        ("ReLU", "Tanh", ["code", "model"]),
        ("64", "32", ["code", "model", "weights"]),
        ("> 1.8", "> 1.7", ["code", "data"]),
    ],
)
def test_a_moved_project_differs_only_in_what_was_changed(project, old, new, parts):
    moved = shutil.copytree(project, project.with_name("moved"))
    (moved / "mine.py").write_text((moved / "mine.py").read_text().replace(old, new))
    assert differences(identity_of(project / "scenario.toml"), identity_of(moved / "scenario.toml")) == parts


def test_the_files_that_a_task_imports_count(tmp_path):
    (tmp_path / "nets").mkdir()
    files = {
        "task.py": "def make():\n    from nets import small",
        "nets/__init__.py": "",
        "nets/small.py": "from .sizes import WIDTH",
        "nets/sizes.py": "WIDTH = 1",
        "notes.py": "A = 1",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    before = code_digest(tmp_path / "task.py", "make", tmp_path)
    (tmp_path / "notes.py").write_text("A = 2")
    assert code_digest(tmp_path / "task.py", "make", tmp_path) == before
    assert code_digest(tmp_path / "task.py", "other", tmp_path) != before
    (tmp_path / "nets/sizes.py").write_text("WIDTH = 2")
    assert code_digest(tmp_path / "task.py", "make", tmp_path) != before


@given(st.integers(1, 20_000), st.integers(-8, 8), st.integers(0, 99))
def test_floats_may_differ_by_rounding_but_not_by_one_value(size, exponent, seed):
    generator = np.random.default_rng(seed)
    values = (generator.standard_normal(size) * 10.0**exponent).astype(np.float32)
    rounded = np.nextafter(values, generator.choice([-np.inf, np.inf], size).astype(np.float32))
    edited = values.copy()
    edited[generator.integers(size)] += 10.0**exponent
    stored = {"data": digest("", [values])}
    assert not differences(stored, {"data": digest("", [rounded])})
    for other in (edited, values * 1.01, -values):
        assert differences(stored, {"data": digest("", [other])})


@pytest.mark.parametrize("wrap", [lambda data: data, list, lambda data: Subset(data, range(len(data)))])
def test_other_shared_data_is_named(wrap):
    inputs, labels = torch.randn(200, 4), torch.arange(200) % 2

    def identity(inputs, labels):
        return trainer_of(train=wrap(TensorDataset(inputs, labels)), test=[(torch.ones(4), 0)]).identity

    require_same_task(identity(inputs, labels), identity(inputs.clone(), labels), "the task")
    for other in ((inputs, 1 - labels), (inputs.flip(0), labels), (inputs[:-1], labels[:-1])):
        with pytest.raises(InputError, match=r"in its shared data\. .*accept_changes"):
            require_same_task(identity(inputs, labels), identity(*other), "the task")


def test_a_huge_dataset_with_a_generator_of_its_own_is_known_from_a_few_items():
    class Endless:
        reads = 0

        def __len__(self):
            return 10**6

        def __getitem__(self, index):
            Endless.reads += 1
            return np.random.default_rng().random(4, np.float32), index % 2

    assert not differences(*(trainer_of(train=Endless(), test=Endless()).identity for _ in range(2)))
    assert Endless.reads < 1000


def test_other_frozen_weights_are_named():
    def identity(value):
        frozen = nn.Linear(4, 4, bias=False).requires_grad_(False)
        frozen.weight.fill_(1).diagonal().fill_(value)
        data = [(torch.ones(4), 0)] * 10
        return trainer_of(
            model=lambda: nn.Sequential(frozen, nn.Linear(4, 2)), train=data, test=data
        ).identity

    assert differences(identity(2.0), identity(2.01)) == ["weights"]
