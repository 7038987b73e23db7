"""A device joins without reading all of a dataset that is slow to read."""

import numpy as np
import pytest

from joulefl.tasks import hold_out
from joulefl.tasks.batches import Part


@pytest.mark.parametrize(("read_s", "is_read_whole"), [(0.7, False), (0.001, True)])
def test_slow_rows_are_held_out_by_position_and_keep_their_sides(read_s, is_read_whole, monkeypatch):
    reads, table = [], np.random.default_rng(0).random((2000, 4))
    monkeypatch.setattr(hold_out, "monotonic", lambda: read_s * len(reads))

    class Rows(list):
        def __getitem__(self, index):
            reads.append(index)
            return super().__getitem__(index)

    few, more = (
        hold_out.hold_out([Part(Rows((row, 0) for row in table[:count]), np.arange(count))], "stable", 0)
        for count in (1500, 2000)
    )
    assert len(reads) >= 3500 if is_read_whole else len(reads) <= 10
    assert 100 < len(few.test) < 200 and set(few.test.indices) < set(more.test.indices)
    assert set(few.train.indices) < set(more.train.indices)
