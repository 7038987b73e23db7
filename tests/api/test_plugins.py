"""Every policy and codec keeps its contract, the contracts catch those that do not, and plug-ins load."""

import sys
from pathlib import Path

import pytest

from joulefl.allocator import POLICIES
from joulefl.core.codecs import CODECS
from joulefl.core.errors import InputError
from joulefl.core.plugins import load_object
from joulefl.testing import check_channel, check_codec, check_policy

EXAMPLES = Path(__file__).parents[2] / "examples" / "plugins"
POLICY, CODEC = f"{EXAMPLES}/round_robin.py:RoundRobin", f"{EXAMPLES}/random_k.py:RandomK"


@pytest.fixture(autouse=True)
def own_search_path(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])


def edited(tmp_path, path, right, wrong):
    source, _, name = path.rpartition(":")
    text = Path(source).read_text()
    text.index(right)
    (tmp_path / "mine.py").write_text(text.replace(right, wrong))
    return f"{tmp_path}/mine.py:{name}"


@pytest.mark.parametrize("scenario", ["mixed-fleet", "pi-fleet"])
@pytest.mark.parametrize("name", [*POLICIES, POLICY], ids=[*POLICIES, "example"])
def test_every_policy_keeps_the_contract(name, scenario):
    check_policy(name, scenario, rounds=18)


@pytest.mark.parametrize("name", [*CODECS, CODEC], ids=[*CODECS, "example"])
def test_every_codec_keeps_the_contract(name):
    check_codec(name, unbiased=name != "top-k")


@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        ("np.sort(", "np.flip(", "ascending order"),
        (" / len(chosen)", "", "add up to at most"),
        ("problem.codec.nearest_width(1.0)", "0.01", "widths that the codec has"),
        ('options.get("batch", 2)', "1.5", "batch should hold integers"),
        ("weight=each", "weight=each[1:]", "weight should hold one"),
        ("weight=each", "weight=each * np.random.rand()", "the seed alone"),
        (".copy()", "", "leave its arguments"),
        ('{"last_turn": last_turn}', '{"last_turn": last_turn, "seen": {1}}', "to be saved"),
        ('return {"last_turn": last_turn}', "pass", "should return the state"),
        ("problem.admitted(", "problem.admited(", r"mine.py:\d+: the policy's decide raised AttributeError"),
        ("def decide", "def decides", "defines decide"),
    ],
)
def test_a_faulty_policy_is_caught(tmp_path, right, wrong, words):
    with pytest.raises((AssertionError, InputError), match=words):
        check_policy(edited(tmp_path, POLICY, right, wrong))


@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        (" * (self.weights / len(kept))", "", "biased"),
        ("default_rng(seed)", "default_rng(0)", "biased"),
        ("default_rng(seed)", "default_rng()", "same seed|arguments alone"),
        ('astype("<f4")', 'astype("<f8")', "fit payload_bits"),
        ("self.require_length(payload, 4 * len(kept))", "", "only PayloadError"),
        (".tobytes()", "", "should return bytes"),
        ("def decode", "def decodes", "that defines"),
    ],
)
def test_a_faulty_codec_is_caught(tmp_path, right, wrong, words):
    with pytest.raises((AssertionError, InputError), match=words):
        check_codec(edited(tmp_path, CODEC, right, wrong))


def test_a_channel_that_remembers_is_caught(tmp_path):
    path = f"{EXAMPLES}/two_rays.py:TwoRays"
    check_channel(path)
    with pytest.raises(AssertionError, match="its arguments and the seed alone"):
        check_channel(edited(tmp_path, path, 'generator(scenario.run.seed, "walk")', "np.random"))


def test_a_file_runs_once_until_it_changes_and_imports_its_neighbours(tmp_path):
    (tmp_path / "a_neighbour.py").write_text("SIZE = 3")
    (tmp_path / "mine.py").write_text("from a_neighbour import SIZE\nthing = [SIZE]")
    path = f"{tmp_path}/mine.py:thing"
    assert load_object(path) is load_object(path) and load_object(path) == [3]
    (tmp_path / "mine.py").write_text("thing = 4")
    assert load_object(path) == 4


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("absent.py:make", "absent.py: no such file"),
        ("absent_module:make", "No module named 'absent_module'"),
        ("a_module.py:maek", "defines no maek. It defines: make"),
        ("a_module:maek", "defines no maek. It defines: make"),
        ("a_module.py", "not an import path"),
    ],
)
def test_a_wrong_import_path_is_explained(tmp_path, monkeypatch, path, words):
    (tmp_path / "a_module.py").write_text("def make(): ...")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=words):
        load_object(path)
