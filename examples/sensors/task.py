"""Learn CO₂ from a cheap gas sensor's resistance. Each device's readings.csv stays on that device."""

import csv

import torch
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics import R2Score

import joulefl

#: Each column's usual value and spread. They are fixed here, so that every device scales alike.
COLUMNS = {
    "temperature_c": (18, 6),
    "humidity_pct": (58, 15),
    "resistance_kohm": (35, 10),
    "co2_ppm": (1000, 350),
}


def read_device(folder):
    path, rows = folder / "readings.csv", []
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file)
        header = [name.strip().lower() for name in next(reader, [])]
        if any(header.count(name) != 1 for name in COLUMNS):
            raise ValueError(f"{path}: line 1 should name {', '.join(COLUMNS)}, once each and with commas")
        for cells in reader:
            if "".join(cells).strip():
                try:
                    row = dict(zip(header, cells, strict=True))
                    rows.append(
                        [(float(row[name]) - usual) / spread for name, (usual, spread) in COLUMNS.items()]
                    )
                except ValueError:
                    raise ValueError(
                        f"{path}: line {reader.line_num} should have a number in each column"
                    ) from None
    table = torch.tensor(rows).reshape(-1, len(COLUMNS))
    table = table[table.isfinite().all(1)]  # The logger writes nan for a reading that it missed.
    return TensorDataset(table[:, :-1], table[:, -1:])


def make_task():
    return joulefl.Task(
        model=lambda: nn.Sequential(
            nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
        ),
        loss=nn.functional.mse_loss,
        metric=R2Score(),
        device_data=read_device,
    )
