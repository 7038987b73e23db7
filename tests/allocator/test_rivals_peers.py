"""FedAvg, FedProx and FedAdam against Flower's own strategies, and SCAFFOLD against its paper.

The peers' clients are plain torch loops, on the batches that joulefl's devices drew.
"""

import copy
import runpy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAdam, FedAvg, FedProx
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import joulefl
from joulefl.core.loader import load_scenario
from joulefl.tasks import make_trainer
from joulefl.tasks.batches import Part

#: Devices of unlike sizes, each with its inputs shifted.
TASK = """
import torch
import joulefl

def own(device):
    inputs = torch.randn(SIZES[device], 5) + device / 2
    data = torch.utils.data.TensorDataset(inputs, inputs[:, :3].argmax(1))
    return data, data

def model():
    return torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3))

def accuracy(output, target):
    return (output.argmax(1) == target).float().mean()

def make_task():
    return joulefl.Task(model, torch.nn.functional.cross_entropy, accuracy, federated_data=own)
"""
ROUNDS, STEPS, BATCH, RATE = 6, 4, 8, 0.1


@pytest.fixture
def play(tmp_path, monkeypatch):
    """Run a policy. Return its first and last models, and each round's {device: (samples, batches)}."""

    def play(policy, settings):
        (path := tmp_path / "shifted.py").write_text(f"{TASK}\nSIZES = (40, 200, 80, 120)")
        plan = {"policy.name": policy, "policy.plan.devices": 3, "policy.plan.batch": BATCH}
        local = {"task.local_steps": STEPS, "task.local_learning_rate": RATE, "optimizer.average": 0}
        run = {"run.rounds": ROUNDS, "run.stop_at_target": False, "evaluation.every_rounds": 0}
        task = {"task.factory": f"{path}:make_task", "devices.count": 4, "targets.accuracy": 1}
        scenario = load_scenario("shelf", plan | local | run | task | settings)
        result = joulefl.run(scenario, out=tmp_path / "run", report=False)
        last = joulefl.load_model(tmp_path / "run", task=task["task.factory"])

        trainer, first = make_trainer(scenario), runpy.run_path(path)["model"]()
        sizes, values = [trainer.samples(device) for device in range(4)], trainer.initial_values()
        vector_to_parameters(torch.tensor(values), first.parameters())
        drawn, fetch, rounds = [], Part.fetch, []
        monkeypatch.setattr(Part, "fetch", lambda *given: drawn.append(fetch(*given)) or drawn[-1])
        for number, line in enumerate(result.rounds[:ROUNDS], 1):
            rounds.append({})
            for device in (scenario.devices.all_names.index(work["name"]) for work in line["devices"]):
                with trainer.training(values, device, number, number - 1) as session:
                    for _ in range(STEPS):
                        session.gradient(BATCH)
                rounds[-1][device] = sizes[device], drawn[-STEPS:]
        assert len({tuple(chosen) for chosen in rounds}) > 1
        return first, last, rounds

    return play


def flowers_client(model, batches, momentum, mu):
    received = parameters_to_vector(model.parameters()).detach()
    optimizer = torch.optim.SGD(model.parameters(), RATE, momentum)
    for inputs, targets in batches:
        optimizer.zero_grad()
        distance = (parameters_to_vector(model.parameters()) - received).square().sum()
        (torch.nn.functional.cross_entropy(model(inputs), targets) + mu / 2 * distance).backward()
        optimizer.step()
    return ArrayRecord(model.state_dict())


@pytest.mark.parametrize(
    ("policy", "settings", "make_strategy"),
    [
        ("fedavg", {}, FedAvg),
        ("fedprox", {"task.proximal_mu": 0.7}, lambda: FedProx(proximal_mu=0.7)),
        (
            "fedadam",
            {"optimizer.learning_rate": 0.05, "optimizer.momentum": 0.8, "optimizer.second_moment": 0.95},
            lambda: FedAdam(eta=0.05, beta_1=0.8, beta_2=0.95),
        ),
    ],
)
def test_the_model_is_that_of_flowers_strategy(play, policy, settings, make_strategy):
    model, ours, rounds = play(policy, settings | {"task.local_momentum": 0.5})
    strategy, arrays = make_strategy(), ArrayRecord(model.state_dict())
    for number, chosen in enumerate(rounds, 1):
        grid, replies = SimpleNamespace(get_node_ids=lambda chosen=chosen: list(chosen)), []
        for request in strategy.configure_train(number, arrays, ConfigRecord(), grid):
            samples, batches = chosen[request.metadata.dst_node_id]
            model.load_state_dict(request.content["arrays"].to_torch_state_dict())
            trained = flowers_client(model, batches, 0.5, request.content["config"].get("proximal-mu", 0))
            content = RecordDict({"arrays": trained, "metrics": MetricRecord({"num-examples": samples})})
            replies.append(Message(content, reply_to=request))
        arrays, _ = strategy.aggregate_train(number, replies)
    torch.testing.assert_close(ours.state_dict(), arrays.to_torch_state_dict(), check_dtype=False)


def test_scaffold_follows_its_papers_equations(play):
    """Algorithm 1 of Karimireddy et al. (ICML 2020) with its option II, each mean weighted by samples."""
    model, ours, rounds = play("scaffold", {"optimizer.learning_rate": 1.5})
    sizes = {device: size for chosen in rounds for device, (size, _) in chosen.items()}
    assert len(sizes) == 4
    x = parameters_to_vector(model.parameters()).detach()
    c, own_c = 0 * x, dict.fromkeys(sizes, 0 * x)
    for chosen in rounds:
        move, new_c = 0 * x, copy.copy(own_c)
        for device, (size, batches) in chosen.items():
            y = x
            for inputs, targets in batches:
                vector_to_parameters(y, model.parameters())
                loss = torch.nn.functional.cross_entropy(model(inputs), targets)
                gradient = parameters_to_vector(torch.autograd.grad(loss, list(model.parameters())))
                y = y - RATE * (gradient - own_c[device] + c)
            new_c[device] = own_c[device] - c + (x - y) / (STEPS * RATE)
            move += size / sum(sizes[each] for each in chosen) * (y - x)
        x = x + 1.5 * move
        c = c + sum(sizes[each] * (new_c[each] - own_c[each]) for each in chosen) / sum(sizes.values())
        own_c = new_c
    np.testing.assert_allclose(parameters_to_vector(ours.parameters()).detach(), x, atol=1e-5)
