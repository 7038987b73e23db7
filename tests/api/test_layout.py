"""What editors and readers rely on: imports that resolve, and none that run in a circle."""

import graphlib
import subprocess
import sys

import grimp
import jedi
import pytest

DOCUMENTED = """
from joulefl import run, load_model, encode, decode, Task, Curvature, InputError
from joulefl.allocator.base import Policy
from joulefl.allocator.deadline import slow_to_deadline
from joulefl.channel_emulator.base import ChannelModel
from joulefl.client.app import Local, make_client_app
from joulefl.core.codecs import Codec
from joulefl.core.loader import load_scenario
from joulefl.core.rng import generator
from joulefl.flower import Decompressing, compress_updates
from joulefl.lab.batch import run_many
from joulefl.lab.grid import InProcessGrid
from joulefl.lab.outcome import summarise
from joulefl.lab.sweep import compare, sweep
from joulefl.server.strategy import JouleStrategy
from joulefl.testing import check_channel, check_codec, check_policy
"""


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("joulefl", cache_dir=None)
    order = graphlib.TopologicalSorter({m: graph.find_modules_directly_imported_by(m) for m in graph.modules})
    assert {"joulefl.server.round", "joulefl.allocator.base"} <= set(order.static_order())


@pytest.mark.slow
def test_jedi_and_mypy_follow_the_documented_imports_from_another_folder(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(DOCUMENTED)
    seen = jedi.Script(path=script, environment=jedi.InterpreterEnvironment())
    for name in seen.get_names():
        assert name.infer(), name
    done = subprocess.run([sys.executable, "-m", "mypy", script.name], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stdout.decode()
