"""Whatever trains in a plain torch loop has the same gradients and the same score here."""

import copy

import model_kinds
import numpy as np
import pytest
import torch
from given_task import trainer_of
from torch.utils.data import DataLoader, default_collate

from joulefl.core import rng
from joulefl.core.errors import InputError
from joulefl.core.loader import load_scenario
from joulefl.tasks import make_trainer
from joulefl.tasks.batches import Part, to_numpy
from joulefl.tasks.factory import load_task, seeded

pytestmark = pytest.mark.filterwarnings("ignore")

KINDS = [pytest.param(name, marks=[pytest.mark.slow] * ("hugging" in name)) for name in model_kinds.KINDS]
BATCH, STEPS, RATE = 12, 3, 0.1


def scenario(name, **task):
    settings = {"task": {"factory": f"{model_kinds.__file__}:{name}", **task}, "devices.count": 2}
    return load_scenario("mnist", settings)


def plain_loop(task, seed, batches):
    """Return each step's gradient and the trained model. The seeds are the trainer's, for dropout's sake."""
    with seeded(rng.key(seed, "model")):
        model = task.model()
    weights, gradients = [weight for weight in model.parameters() if weight.requires_grad], []
    optimizer = torch.optim.SGD(weights, RATE)
    loader = list(DataLoader(task.train, batch_sampler=batches, collate_fn=task.collate))
    with seeded(rng.key(seed, "dropout", 0, 1)):
        for inputs, targets in loader:
            optimizer.zero_grad()
            task.loss(model(inputs), targets).backward()
            parts = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
            gradients.append(np.concatenate([to_numpy(part).ravel() for part in parts]))
            optimizer.step()
    return gradients, model


@pytest.mark.parametrize("name", KINDS)
def test_gradients_buffers_and_scores_are_those_of_a_plain_loop(name, monkeypatch):
    settings = scenario(name)
    trainer, task = make_trainer(settings), load_task(settings.task)
    assert trainer.min_batch == model_kinds.KINDS[name]
    trainer.test(trainer.initial_values() + 1, 1, None)  # What came before must leave no trace.

    batches, fetch = [], Part.fetch
    monkeypatch.setattr(
        Part, "fetch", lambda part, *rest: batches.append(part.indices.tolist()) or fetch(part, *rest)
    )
    weights, gradients = trainer.initial_values()[: trainer.layout.weights], []
    with trainer.training(trainer.initial_values(), 0, 1, 0) as session:
        for _ in range(STEPS):
            gradients.append(session.gradient(BATCH))
            session.move(-RATE * gradients[-1])
        values = np.concatenate([weights - RATE * sum(gradients), session.buffers()])
    expected, model = plain_loop(task, settings.run.seed, batches[:STEPS])
    np.testing.assert_allclose(gradients, expected, rtol=1e-3, atol=1e-5)

    exported = trainer.export(values, STEPS)
    assert exported.keys() == model.state_dict().keys()
    for key, tensor in model.state_dict().items():
        np.testing.assert_allclose(exported[key], to_numpy(tensor), rtol=1e-3, atol=1e-5, err_msg=key)
    np.testing.assert_allclose(trainer.values_of(exported), values, atol=1e-6)

    inputs, targets = next(iter(DataLoader(task.test, len(task.test), collate_fn=task.collate)))
    with torch.no_grad():
        plain = float(task.metric(model.eval()(inputs), targets))
    score = trainer.test(values, 1, None)
    assert (score.value, score.samples) == (pytest.approx(plain, rel=1e-4), len(task.test))


@pytest.mark.parametrize("partition", ["dirichlet", "shards"])
@pytest.mark.parametrize("name", ["padded_tagger", "rows_with_two_targets", "segmentation", "multi_label"])
def test_targets_of_any_structure_are_partitioned_by_class(name, partition):
    trainer = make_trainer(scenario(name, partition=partition))
    assert trainer.samples(0) + trainer.samples(1) == model_kinds.COUNT * 0.9


def test_what_did_not_change_stays_exact():
    trainer = make_trainer(scenario("pruned_and_masked"))
    with trainer.training(trainer.initial_values(), 0, 1, 0) as session:
        session.gradient(BATCH)
        buffers = session.buffers()
    assert np.array_equal(buffers, trainer.initial_values()[trainer.layout.weights :])
    assert trainer.export(trainer.initial_values(), 1)["scale"] == 1 / 3


def test_an_observer_goes_on_from_the_values_that_it_is_given():
    one, other = (make_trainer(scenario("quantization_aware")) for _ in range(2))

    def buffers_after(trainer, values, round_number):
        with trainer.training(values, 0, round_number, 0) as session:
            session.gradient(3)
            return session.buffers()

    values = one.initial_values().copy()
    values[one.layout.weights :] = buffers_after(one, values, 1)
    assert np.array_equal(buffers_after(one, values, 2), buffers_after(other, values, 2))
    assert not np.array_equal(buffers_after(one, values, 2), buffers_after(other, other.initial_values(), 2))


@pytest.mark.parametrize("name", ["tied_and_unused_weights", "lstm_with_its_state"])
def test_the_root_mean_square_is_over_each_samples_own_loss(name, monkeypatch):
    settings, batches, fetch = scenario(name), [], Part.fetch
    trainer, task = make_trainer(settings), load_task(settings.task)
    monkeypatch.setattr(Part, "fetch", lambda part, *rest: batches.append(part.indices) or fetch(part, *rest))
    with trainer.training(trainer.initial_values(), 0, 1, 0, sample_losses=True) as session:
        session.gradient(BATCH)
    model = plain_loop(task, settings.run.seed, [])[1]
    losses = np.array([task.loss(model(x), y).item() for x, y in (task.train[[row]] for row in batches[0])])
    assert (session.loss, session.loss_rms) == pytest.approx((losses.mean(), np.sqrt(np.mean(losses**2))))


def test_the_modules_say_what_each_weight_is():
    kinds = make_trainer(scenario("attention")).layout.kinds
    assert [
        kinds[f"body.{name}"] for name in ("self_attn.in_proj_weight", "linear1.weight", "norm1.weight")
    ] == [
        "attention",
        "linear",
        "norm",
    ]
    assert kinds["body.self_attn.in_proj_bias"] == "bias"
    assert make_trainer(scenario("batch_norm")).maps == {"3.weight": (2, 3)}


def test_class_weights_count_although_each_device_holds_one_class():
    loss, inputs = torch.nn.CrossEntropyLoss(torch.tensor([1.0, 19.0])), torch.eye(4)
    datasets = [[(inputs[device], int(device == 0))] * (40 + 20 * device) for device in range(4)]
    trainer = trainer_of(loss=loss, federated_data=lambda device: (datasets[device], datasets[device]))
    values, gradients = trainer.initial_values(), []
    for device in range(4):
        with trainer.training(values, device, 1, 0) as session:
            gradients.append(session.gradient(trainer.min_batch))
    shares = [len(datasets[device]) * trainer.sample_weight(device) for device in range(4)]

    weight, bias = (torch.tensor(part, requires_grad=True) for part in trainer.export(values, 0).values())
    inputs, targets = default_collate([item for data in datasets for item in data])
    loss(inputs @ weight.T + bias, targets).backward()
    expected = torch.cat([weight.grad.ravel(), bias.grad])
    np.testing.assert_allclose(np.average(gradients, 0, shares), expected, atol=1e-6)


def test_a_padded_sample_weighs_as_many_as_its_tokens():
    trainer = make_trainer(scenario("padded_tagger"))
    lengths = [2 + index % 5 for index in trainer.training_data(0, 1).indices]
    assert trainer.sample_weight(0) == pytest.approx(np.mean(lengths))


def following(net, inputs):
    net.teacher.weight.data.lerp_(net.student.weight.data, 0.01)
    return net.student(inputs)


def growing(net, inputs):
    net.seen = inputs
    return net.student(inputs)


@pytest.mark.parametrize(
    ("run", "words"), [(following, "frozen weight teacher.weight"), (growing, "persistent=False")]
)
def test_state_that_cannot_travel_is_refused_before_the_run(run, words):
    def model():
        student = torch.nn.Linear(4, 3)
        net = model_kinds.Net(run, student=student, teacher=copy.deepcopy(student).requires_grad_(False))
        net.register_buffer("seen", torch.zeros(1))
        return net

    with pytest.raises(InputError, match=words):
        trainer_of(model=model, train=model_kinds.points(4), test=model_kinds.points(4))
