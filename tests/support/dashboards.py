"""The queries of the Grafana dashboard."""

import json

from checkout import ROOT

PANELS = json.loads((ROOT / "deploy/grafana/dashboards/joulefl.json").read_text())["panels"]
QUERIES = [
    target["expr"].replace("$__range", "10m").replace("$queue", ".*")
    for panel in PANELS
    for target in panel["targets"]
]
