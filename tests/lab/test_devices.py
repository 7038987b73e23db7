import pytest
import torch
from given_task import trainer_of
from gradients import gradient_of
from torch.nn.modules.module import register_module_forward_hook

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


def test_a_small_model_trains_and_scores_on_one_thread():
    before, seen = torch.get_num_threads(), []
    torch.set_num_threads(3)
    try:
        data = [(torch.ones(4) * index, index % 2) for index in range(100)]
        trainer = trainer_of(train=data, test=data, cycles_per_sample=1e4)
        values = trainer.initial_values()
        with register_module_forward_hook(lambda *_: seen.append(torch.get_num_threads())):
            gradient_of(trainer, values, 0, 1, 8)
            trainer.test(values, 1, None)
        assert set(seen) == {1} and torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)
