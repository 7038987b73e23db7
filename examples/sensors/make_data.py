"""Write made-up readings of four gas sensors: python make_data.py FOLDER. Each room has its own climate."""

import sys
from pathlib import Path

import numpy as np

ROOMS = {"cellar": (11, 75), "kitchen": (23, 55), "office": (21, 40), "porch": (15, 65)}
HEADER = "temperature_c,humidity_pct,resistance_kohm,co2_ppm"

for seed, (room, (usual_c, usual_pct)) in enumerate(ROOMS.items()):
    random = np.random.default_rng(seed)
    temperature, humidity = random.normal(usual_c, 3, 1500), random.normal(usual_pct, 7, 1500)
    co2 = random.uniform(420, 1600, 1500)
    drift = np.exp(-0.03 * (temperature - 20) - 0.012 * (humidity - 50))
    resistance = 60 * (co2 / 400) ** -0.6 * drift * random.lognormal(0, 0.02, 1500)
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parent / "data", room)
    folder.mkdir(parents=True, exist_ok=True)
    table = np.column_stack([temperature, humidity, resistance, co2])
    np.savetxt(folder / "readings.csv", table, fmt="%.2f", delimiter=",", header=HEADER, comments="")
