"""The script that `deploy/pi/check-arm64` runs, here between two processes of this machine."""

import subprocess
import sys
from pathlib import Path

import pytest

from joulefl.core.codecs import CODECS


@pytest.mark.slow
def test_another_process_reads_every_codecs_payloads_to_the_bit():
    script = Path(__file__).parents[2] / "deploy" / "pi" / "exchange_payloads.py"
    done = subprocess.run(
        [sys.executable, script, sys.executable], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(f"| {name}, " in done.stdout for name in CODECS)
