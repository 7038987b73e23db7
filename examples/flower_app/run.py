"""Run one of the two apps on four nodes in this process: python run.py compressed, or allocated."""

import importlib
import sys

import joulefl  # noqa: F401 (before Flower, whose telemetry it switches off)

# isort: split
from flwr.app import Context, RecordDict

from joulefl.lab.grid import InProcessGrid
from joulefl.server.flower_compat import claim_identity

app = importlib.import_module(sys.argv[1])
claim_identity()
app.server(InProcessGrid(app.client, count=4), Context(0, 0, {}, RecordDict(), {}))
