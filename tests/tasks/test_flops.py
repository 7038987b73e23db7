"""The count of a gradient's arithmetic, against torch's own counter."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from joulefl.tasks.flops import FlopCounter


@pytest.mark.parametrize("layer", [nn.Linear(6, 5), nn.Conv1d(4, 2, 3), nn.GRU(6, 3)], ids=str)
def test_a_gradient_counts_as_in_torch(layer):
    inputs, ours, theirs = torch.ones(3, 4, 6), FlopCounter(), FlopCounterMode(display=False)
    for counter in (ours, theirs):
        with counter:
            layer(inputs)[0].sum().backward()
    assert ours.flops == theirs.get_total_flops() > 0
