"""The model and the data that both apps share: tell three made-up spirals apart."""

import torch
from torch import nn
from torch.utils.data import TensorDataset


def make_model():
    return nn.Sequential(nn.Linear(2, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 3))


def make_data(seed, count=600):
    random = torch.Generator().manual_seed(seed)
    arm, radius = torch.randint(3, (count,), generator=random), 0.2 + 2 * torch.rand(count, generator=random)
    angle = 2.094 * arm + 1.5 * radius + 0.2 * torch.randn(count, generator=random)
    return TensorDataset(radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), arm)


def accuracy(output, target):
    return (output.argmax(1) == target).float().mean().item()
