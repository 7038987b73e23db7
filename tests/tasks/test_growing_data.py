"""A device's data grows, and none of its samples changes sides."""

import itertools

import numpy as np
import pytest
import torch
from given_task import trainer_of
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import Dataset, TensorDataset

from joulefl.tasks import device_trainer
from joulefl.tasks.base import UnreadableDataError
from joulefl.tasks.batches import Part
from joulefl.tasks.hold_out import hold_out

ROWS = torch.randn(2000, 4, generator=torch.Generator().manual_seed(0)) * 3 + 1
LABELS = torch.arange(2000) % 2


class Augmented(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + torch.randn(4), 0


def sides(dataset, rows):
    """Return each row's side, by the row's number."""
    held = hold_out([Part(dataset(ROWS[rows], LABELS[rows]), np.arange(len(rows)))], "stable", 0)
    return {rows[index]: side for side, part in vars(held).items() for index in part.indices}


def as_list(inputs, labels):
    return [
        ({"x": x[: 2 + label], "note": "text"}, int(label)) for x, label in zip(inputs, labels, strict=True)
    ]


@pytest.mark.parametrize("dataset", [TensorDataset, as_list])
@given(*[st.lists(st.integers(0, 60), unique=True, min_size=1)] * 2)
def test_a_row_keeps_its_side_whatever_is_added_dropped_or_reordered(dataset, before, after):
    old, new = sides(dataset, before), sides(dataset, after)
    assert len(new) == len(after) and all(old[row] == new[row] for row in old.keys() & new.keys())


@pytest.mark.parametrize(
    "dataset",
    [
        TensorDataset,
        lambda x, y: TensorDataset((x - x.mean(0)) / x.std(0), y),
        lambda x, y: TensorDataset((x - x.mean()) / x.std(correction=0), y),
        lambda x, y: TensorDataset((x - x.amin(0)) / (x.amax(0) - x.amin(0)), y),
        lambda x, y: TensorDataset(torch.ones_like(x), y),
        lambda x, y: Augmented(x),
    ],
    ids=["plain", "standardised", "standardised as a whole", "min-max", "all alike", "augmented"],
)
def test_rows_added_at_the_end_move_no_other_and_a_tenth_is_held_out(dataset):
    old, new = sides(dataset, list(range(301))), sides(dataset, list(range(2000)))
    assert old.items() <= new.items()
    for side in ("validation", "test"):
        assert list(new.values()).count(side) == pytest.approx(200, abs=4 * (2000 * 0.1 * 0.9) ** 0.5)


@pytest.mark.parametrize(("length", "stride"), [(24, 1), (128, 64), (300, 1)])
def test_overlapping_windows_are_held_out_in_runs_that_stay_as_the_series_grows(length, stride):
    def held(count):
        series = torch.randn(500_000, 2, generator=torch.Generator().manual_seed(0)).round(decimals=1)
        windows = series.unfold(0, length, stride)[:count]
        return hold_out([Part(TensorDataset(windows, windows[:, 0, -1]), np.arange(count))], "stable", 0)

    old, new = held(300), held(5000)
    for side in ("validation", "test"):
        rows = getattr(new, side).indices
        assert list(rows[rows < 300]) == list(getattr(old, side).indices)
        assert len(rows) == pytest.approx(500, rel=0.2)
        assert np.isin(rows + 1, new.train.indices).mean() < 0.05


def read(folder):
    count = len(np.load(folder / "rows.npy"))
    return TensorDataset(ROWS[:count], LABELS[:count])


@pytest.fixture
def file(tmp_path, monkeypatch):
    """A lone device's file. An hour passes between any two looks at the clock."""
    monkeypatch.setattr(device_trainer, "_IDLE_PER_LOOK", 0)
    monkeypatch.setattr(device_trainer, "monotonic", itertools.count(step=3600).__next__)
    np.save(tmp_path / "rows.npy", np.zeros(100))
    return tmp_path / "rows.npy"


def test_a_device_picks_up_what_it_logs_and_outlasts_a_half_written_file(file):
    reads = []
    trainer = trainer_of(
        {"task.data_dir": file.parent}, device_data=lambda folder: reads.append(1) or read(folder)
    )
    total = lambda: trainer.samples(0) + sum(trainer.held_out(0))  # noqa: E731
    assert (total(), len(reads)) == (100, 1)
    file.write_bytes(file.read_bytes()[:200])
    assert total() == 100
    np.save(file, np.zeros(300))
    assert (total(), len(reads)) == (300, 3)


def test_a_file_that_is_half_written_at_the_start_can_be_tried_again(file):
    trainer, whole = trainer_of({"task.data_dir": file.parent}, device_data=read), file.read_bytes()
    file.write_bytes(whole[:200])
    with pytest.raises(UnreadableDataError):
        trainer.samples(0)
    file.write_bytes(whole)
    assert trainer.samples(0) + sum(trainer.held_out(0)) == 100
