"""Small tasks whose data stays on the devices, with faults that a test can switch on."""

import torch
from torch import nn
from torch.utils.data import Dataset

import joulefl

CENTRES = torch.randn(4, 10, generator=torch.Generator().manual_seed(0))


class Readings(Dataset):
    """While the device's folder holds a file named `glitch`, the inputs are multiplied by its number."""

    def __init__(self, inputs, targets, folder):
        self.inputs, self.targets, self.switch = inputs, targets, folder / "glitch"

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        return self.__getitems__([index])[0]

    def __getitems__(self, rows):
        factor = float(self.switch.read_text()) if self.switch.exists() else 1.0
        return list(zip(self.inputs[rows] * factor, self.targets[rows], strict=True))


def points(count, labels=None, spread=1.0):
    labels = torch.randint(4, (count,)) if labels is None else labels
    return CENTRES[labels] + spread * torch.randn(count, 10), labels


def accuracy(output, target):
    return (output.argmax(1) == target).float().mean()


def classifier(read, hidden=16, norm=nn.Identity):
    def model():
        return nn.Sequential(nn.Linear(10, hidden), norm(hidden), nn.ReLU(), nn.Linear(hidden, 4))

    return joulefl.Task(model, nn.functional.cross_entropy, accuracy, device_data=read, ceiling=1.0)


def even(norm=nn.Identity):
    return classifier(
        lambda folder: (Readings(*points(400), folder), Readings(*points(100), folder / "-")), 16, norm
    )


def normed():
    return even(nn.BatchNorm1d)


def one_class_each():
    def read(folder):
        label = int(folder.name[-1]) - 1
        return tuple(Readings(*points(n, torch.full((n,), label)), folder) for n in (400, 100))

    return classifier(read)


def overfits():
    """Few, noisy samples and a wide model: it gets worse on new data the longer it trains."""

    def read(folder):
        return tuple(Readings(*points(n, spread=3.0), folder) for n in (150, 400))

    return classifier(read, hidden=512)


def regression():
    """One in a hundred targets of a device with a file named `spikes` is 200 standard deviations off."""

    def read(folder):
        inputs = torch.randn(1100, 3)
        targets = inputs.sum(1, keepdim=True) / 3**0.5 + 0.1 * torch.randn(1100, 1)
        if (folder / "spikes").exists():
            targets[:1000:100] = 200.0
        return Readings(inputs[:1000], targets[:1000], folder), Readings(
            inputs[1000:], targets[1000:], folder
        )

    def score(output, target):
        return 1 - (output - target).square().mean()

    def model():
        return nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 1))

    return joulefl.Task(model, nn.functional.mse_loss, score, device_data=read, ceiling=1.0)


def settings(folder, task="even", devices=4):
    """Return the overrides that run one of these tasks, and make its devices' folders."""
    for number in range(1, devices + 1):
        (folder / f"device-{number}").mkdir(parents=True, exist_ok=True)
    return {"task.factory": f"{__file__}:{task}", "task.data_dir": str(folder), "devices.count": devices}
