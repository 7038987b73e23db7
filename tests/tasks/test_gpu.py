import pytest
import torch

import joulefl


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("key", ["run.device", "evaluation.device"])
def test_a_gpu_learns_as_the_processor_does(key):
    settings = {"policy.name": "fixed", "codec.name": "none", "run.rounds": 12, "run.stop_at_target": False}
    here, there = (joulefl.run(overrides=settings | extra).summary for extra in ({}, {key: "cuda"}))
    assert there["energy_j"] == pytest.approx(here["energy_j"])
    assert there["test_accuracy"] == pytest.approx(here["test_accuracy"], abs=0.05)
