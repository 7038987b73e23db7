"""Many kinds of model, each with data, a loss and a metric that work in a plain torch loop."""
# ruff: noqa: E731

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import joulefl

COUNT = 90
#: Each kind's factory, and the least batch on which its gradient is that of a normal batch.
KINDS = {}


def kind(min_batch=1):
    def register(factory):
        KINDS[factory.__name__] = min_batch
        return factory

    return register


def accuracy(output, target):
    return (output.argmax(1) == target).float().mean()


def negative_error(output, target):
    return -F.mse_loss(output, target)


def points(*shape, count=COUNT):
    labels = torch.arange(count) % 3
    return TensorDataset(torch.randn(count, *shape) + labels.view(-1, *[1] * len(shape)), labels)


def tokens():
    return TensorDataset(torch.randint(12, (COUNT, 5)), torch.arange(COUNT) % 3)


def ragged():
    return [(torch.randint(1, 12, (2 + index % 5,)), index % 3) for index in range(COUNT)]


def task(model, data, loss=F.cross_entropy, metric=accuracy, **fields):
    """At these cycles the test set is scored in several batches."""
    return joulefl.Task(model, loss, metric, data, data, cycles_per_sample=1e7, **fields)


class Net(nn.Module):
    """Named layers, and a function of them and the input."""

    def __init__(self, run, **layers):
        super().__init__()
        self.run = run
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, inputs):
        return self.run(self, inputs)


def mlp(*middle, outputs=3):
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, outputs))


@kind()
def dropout():
    return task(lambda: mlp(nn.Dropout(0.3)), points(4))


@kind(32)
def batch_norm():
    layers = lambda: [nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2, momentum=None), nn.Flatten(), nn.Linear(12, 3)]
    return task(lambda: nn.Sequential(*layers()), points(1, 4, 5))


@kind()
def frozen_backbone_in_eval_mode():
    def model():
        backbone = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout())
        backbone[1].running_var.fill_(4.0)
        return nn.Sequential(backbone.requires_grad_(False).eval(), nn.Linear(8, 3))

    return task(model, points(4))


@kind()
def lstm_with_its_state():
    """Its state has the samples on the second axis, and the metric is no mean over samples."""

    def run(net, inputs):
        net.lstm.weight_hh_l0.data = net.lstm.weight_hh_l0.data.clone()  # As flatten_parameters on a GPU.
        return {"state": net.lstm(inputs)[1], "cache": object(), "nothing": None}

    def worst_recall(output, target):
        return (
            min(accuracy(output["state"][0][0][target == c], c) for c in range(3)) + output["state"][1].std()
        )

    return task(
        lambda: Net(run, lstm=nn.LSTM(2, 3, batch_first=True)),
        points(5, 2),
        lambda output, target: F.cross_entropy(output["state"][0][0], target),
        worst_recall,
    )


@kind()
def packed_gru():
    def collate(items):
        sequences, labels = zip(*items, strict=True)
        return pack_sequence([s[:, None] / 12 for s in sequences], enforce_sorted=False), torch.tensor(labels)

    return task(lambda: Net(lambda net, x: net.gru(x)[1][0], gru=nn.GRU(1, 3)), ragged(), collate=collate)


@kind(32)
def padded_tagger():
    """Time is the first axis, and the loss and the metric are means over tokens."""

    def collate(items):
        sequences = [sequence for sequence, _ in items]
        return pad_sequence(sequences), pad_sequence([s % 3 for s in sequences], padding_value=-100)

    return task(
        lambda: nn.Sequential(nn.Embedding(12, 4, padding_idx=0), nn.Linear(4, 3)),
        ragged(),
        lambda output, target: F.cross_entropy(output.flatten(0, 1), target.flatten()),
        lambda output, target: accuracy(output[target >= 0], target[target >= 0]),
        collate=collate,
    )


@kind()
def tokens_flattened_by_time():
    """The rows of two batches interleave, so they cannot be joined end to end."""
    letters = tokens().tensors[0]
    return task(
        lambda: Net(lambda net, x: net.embed(x.T).flatten(0, 1), embed=nn.Embedding(12, 12)),
        TensorDataset(letters, letters),
        lambda output, target: F.cross_entropy(output, target.T.flatten()),
        lambda output, target: -F.cross_entropy(output, target.T.flatten()).exp(),
    )


@kind()
def attention():
    encoder = lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    return task(
        lambda: Net(lambda n, x: n.head(n.body(x).mean(1)), body=encoder(), head=nn.Linear(4, 3)),
        points(5, 4),
    )


@kind()
def sparse_embedding():
    return task(lambda: nn.Sequential(nn.EmbeddingBag(12, 4, sparse=True), nn.Linear(4, 3)), tokens())


@kind()
def tied_and_unused_weights():
    def model():
        run = lambda net, x: net.head(net.embed(x).mean(1))
        net = Net(run, embed=nn.Embedding(12, 4), head=nn.Linear(4, 12), unused=nn.Linear(2, 2))
        net.head.weight = net.embed.weight
        return net

    return task(model, tokens())


@kind()
def multi_label():
    from torchmetrics import F1Score

    inputs = torch.randn(COUNT, 4)
    data = TensorDataset(inputs, (inputs[:, :3] > 0).float())
    loss = nn.BCEWithLogitsLoss(pos_weight=torch.tensor([1.0, 2, 3]))
    return task(mlp, data, loss, F1Score("multilabel", num_labels=3, average="macro"))


@kind(32)
def class_weights():
    """The weighted class is too rare to be in any trial batch."""
    data = TensorDataset(torch.randn(COUNT, 4), 2 * (torch.arange(COUNT) == 0).long())
    return task(mlp, data, lambda output, target: F.cross_entropy(output, target, torch.tensor([1.0, 1, 19])))


@kind(32)
def loss_over_pairs():
    def loss(output, target):
        return ((output @ output.T).sigmoid() - (target[:, None] == target).float()).square().mean()

    return task(mlp, points(4), loss, lambda output, target: -loss(output, target))


@kind(32)
def squeezed_regression():
    inputs = torch.randn(65, 4)
    model = lambda: Net(lambda net, x: net.body(x).squeeze(), body=mlp(outputs=1))
    root_mean_square = lambda output, target: -F.mse_loss(output, target).sqrt()
    return task(model, TensorDataset(inputs, inputs.sum(1)), F.mse_loss, root_mean_square)


@dataclass(frozen=True)
class Heads:
    logits: torch.Tensor
    size: torch.Tensor


@kind()
def rows_with_two_targets():
    def collate(rows):
        batch = torch.utils.data.default_collate(rows)
        return {"x": batch.pop("x")}, batch

    return task(
        lambda: Net(lambda net, x: Heads(net.a(x["x"]), net.b(x["x"])[:, 0]), a=mlp(), b=mlp(outputs=1)),
        [{"x": x, "label": label, "size": x.norm(), "name": "a row"} for x, label in points(4)],
        lambda out, target: (
            F.cross_entropy(out.logits, target["label"]) + F.l1_loss(out.size, target["size"])
        ),
        lambda out, target: -(out.size - target["size"]).abs().median(),
        collate=collate,
    )


@kind()
def segmentation():
    images = torch.randn(COUNT, 1, 4, 4)
    model = lambda: nn.Conv2d(1, 3, 3, padding=1).to(memory_format=torch.channels_last)
    return task(model, TensorDataset(images, images[:, 0].abs().long().clamp_max(2)))


@kind()
def autoencoder_in_float64():
    inputs = torch.randn(COUNT, 4).double()
    return task(lambda: mlp(outputs=4).double(), TensorDataset(inputs, inputs), F.mse_loss, negative_error)


@kind()
def complex_weights():
    model = lambda: Net(
        lambda net, x: net.mix(torch.fft.rfft(x)).abs(), mix=nn.Linear(3, 3, dtype=torch.cfloat)
    )
    return task(model, points(4))


@kind()
def frozen_bfloat16():
    def model():
        base = nn.Linear(4, 4).bfloat16().requires_grad_(False)
        return Net(lambda net, x: net.head(net.base(x.bfloat16()).float()), base=base, head=mlp())

    return task(model, points(4))


@kind()
def pruned_and_masked():
    def model():
        net = Net(lambda net, x: net.body(x) * net.scale + net.mask, body=mlp())
        net.register_buffer("mask", torch.tensor([0, 0.1, -1e4]))
        net.register_buffer("scale", torch.tensor(1 / 3, dtype=torch.float64))
        prune.l1_unstructured(net.body[0], "weight", 0.5)
        net.body[2].weight.register_hook(lambda gradient: gradient * torch.tensor([[1], [0], [1]]))
        return net

    return task(model, points(4))


@kind()
def spectral_norm():
    return task(lambda: mlp(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))), points(4))


@kind()
def reentrant_checkpoint():
    run = lambda net, x: checkpoint(net.second, net.first(x), use_reentrant=True)
    return task(lambda: Net(run, first=nn.Linear(4, 4), second=mlp()), points(4))


@kind(32)
def quantization_aware():
    from torch.ao import quantization

    def model():
        net = nn.Sequential(quantization.QuantStub(), *mlp(), quantization.DeQuantStub())
        net.qconfig = quantization.get_default_qat_qconfig("x86")  # It observes each channel of a weight.
        return quantization.prepare_qat(net)

    data = points(4, count=30)  # Observers go on learning as they score, so the batches must be the same.
    return task(model, data)


@kind()
def hugging_face_with_lora():
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel

    def model():
        config = GPT2Config(
            vocab_size=12, n_positions=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
        )
        adapters = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
        return get_peft_model(GPT2LMHeadModel(config), adapters)

    letters = tokens().tensors[0]
    return task(
        model,
        TensorDataset(letters[:, :-1], letters[:, 1:]),
        lambda output, target: F.cross_entropy(output.logits.transpose(1, 2), target),
        lambda output, target: -F.cross_entropy(output.logits.transpose(1, 2), target).exp(),
    )
