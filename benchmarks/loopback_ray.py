"""The environment in which benchmarks and tests start Ray, so that it talks to this machine alone."""

import os
from pathlib import Path


def ray_environment(scratch: Path) -> dict[str, str]:
    """Return the environment for a process that starts or joins a local Ray cluster.

    Ray's head asks the cloud providers' metadata services where it runs, even with usage statistics off,
    unless the home folder holds a cluster file. So `scratch` becomes the home folder, with an empty one.
    """
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    return os.environ | {
        "HOME": str(scratch),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this makes Ray listen on loopback only.
    }
