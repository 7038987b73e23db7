import pytest
import torch

import joulefl


@pytest.mark.parametrize("settings", [{}, {"codec.downlink_bits": 2, "policy.plan.devices": 2}])
def test_threads_change_no_result(settings):
    settings = settings | {"policy.name": "fixed", "devices.count": 4, "run.rounds": 5}
    settings |= {"evaluation.test_samples": 32, "evaluation.source": "training"}
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(joulefl.run(overrides=settings).rounds)
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    assert results[0] == results[1]
