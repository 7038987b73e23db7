import pickle
import re
import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from joulefl.core.describe import commented_scenario, reference_page
from joulefl.core.errors import InputError
from joulefl.core.loader import PRESETS, load_scenario, parse_overrides, setting_keys
from joulefl.core.plugins import load_object
from joulefl.core.settings.policy import POLICY_DEFAULTS


@pytest.mark.parametrize("preset", PRESETS)
def test_a_stored_scenario_and_an_init_file_both_equal_their_preset(preset, tmp_path):
    scenario = load_scenario(preset)
    for text in (scenario.to_toml(), commented_scenario(preset)):
        (tmp_path / "s.toml").write_text(text, encoding="utf-8")
        assert load_scenario(tmp_path / "s.toml") == scenario


def test_uncommenting_every_default_of_an_init_file_changes_nothing(tmp_path):
    text = re.sub(r"(?m)^# (\w+ = (?!\.\.\.).*)$", r"\1", commented_scenario("headline"))
    assert tomllib.loads(text)["targets"]["latency_s"] == 0.05
    (tmp_path / "s.toml").write_text(text, encoding="utf-8")
    assert load_scenario(tmp_path / "s.toml") == load_scenario("headline")


@pytest.mark.parametrize("folder", [{}, {"task.data_dir": "mnist"}])
@pytest.mark.parametrize("typed", ["MNIST", "MNIST_Sample"])
def test_the_spelling_of_a_data_set_changes_no_other_setting(typed, folder):
    plain = load_scenario("mnist", {"task.dataset": typed.lower().replace("_", "-")} | folder)
    assert load_scenario("mnist", {"task.dataset": typed} | folder).settings() == plain.settings()


def test_the_settings_page_is_the_one_that_the_model_generates():
    page = (Path(__file__).parents[2] / "docs" / "settings.md").read_text(encoding="utf-8")
    assert page.endswith(reference_page()), "run: python -m joulefl.core.describe docs/settings.md"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"devices.cont": 3}, "Did you mean devices.count?"),
        ({"devics.count": 3}, "Did you mean devices.count?"),
        ({"within_s": 3}, "Did you mean targets.within_s?"),
        ({"policy": "paper"}, "Did you mean policy.name?"),
        ({"policy.name": "jule"}, "did you mean joule?"),
        ({"devices.names": ["living room"]}, "'living room': a name has at most 63 letters"),
        ({"devices.names": ["Pi-1", "pi-1"]}, "more than their case, but 2 are pi-1"),
        ({"run.device": "gpu"}, "choose cpu, cuda"),
        ({"devices.count": 0}, "devices.count = 0"),
        ({"devices.count": 10**6}, "10000"),
        ({"devices.count": True}, "count cannot be true"),
        ({"targets.accuracy": 90}, "write 0.9 for 90%"),
        ({"targets.latency_s": float("nan")}, "targets.latency_s"),
        ({"devices.freq_min_hz": 3e9}, "freq_min_hz is above freq_max_hz"),
        ({"task.classes": [0, 1], "changes": [{"round": 2, "classes": [1, 2, 3]}]}, "as many classes"),
        ({"task.classes": [0, 1], "changes": [{"round": 2, "classes": [2, 2, 3]}]}, "each once"),
        ({"devices.profile": "~no-such-user/pi.toml"}, "no such file"),
    ],
)
def test_bad_settings_are_named(overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_scenario("mnist", overrides)


@pytest.mark.parametrize("end", ["", "\r\n"])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        (r'channel.trace = "C:\Users\me\walk.csv"', r'"C:\Users\me\walk.csv" (write a path with /'),
        (r'channel.trace = "logs\trace.csv"', r"channel.trace = 'logs\trace.csv': write a path with /"),
        (r"task.data_dir = 'data\mnist'", "write a path with /"),
        ("targets.accuracy = 0,95", "targets.accuracy = 0,95 (write a number with a decimal point"),
        ("policy.name = \u201cpaper\u201d", "straight quotes"),
        ("devices.count =\xa03", "no-break space"),
        ("targets.within_s = 3 s", "(at line 2, column 22): targets.within_s = 3 s"),
    ],
)
def test_a_line_typed_on_windows_is_quoted_with_its_fix(tmp_path, line, end, message):
    (tmp_path / "s.toml").write_bytes(f"# Mine\r\n{line}{end}".encode("utf-8-sig"))
    with pytest.raises(InputError, match=re.escape(message)):
        load_scenario(tmp_path / "s.toml")


@given(
    st.sampled_from(list(setting_keys())),
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text("ab:.1", max_size=5)
    | st.lists(st.integers(), max_size=2),
)
def test_any_value_is_refused_clearly_or_survives_storing(tmp_path_factory, key, value):
    try:
        scenario = load_scenario("mnist", {key: value})
    except InputError:
        return
    path = tmp_path_factory.mktemp("stored") / "s.toml"
    path.write_text(scenario.to_toml(), encoding="utf-8")
    assert load_scenario(path) == scenario


def test_a_file_as_windows_saves_it_and_people_type_it(tmp_path):
    text = '[Devices]\r\nCount = 4\r\nharvest_w = "0.25"\r\n\r\n'
    text += '[task]\r\ndataset = "Fashion_MNIST"\r\ndata-dir = "data"\r\n'
    (tmp_path / "s.toml").write_bytes(text.encode("utf-8-sig"))
    scenario = load_scenario(tmp_path / "s.toml")
    assert (scenario.devices.count, scenario.task.dataset) == (4, "fashion-mnist")
    assert (scenario.task.data_dir, scenario.devices.harvest_w) == (str(tmp_path / "data"), (0.25,))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[run]\nseed = 1".encode("utf-16"), "Save it as UTF-8"),
        (b"[targets]\naccuracy = 0,9", "line 2"),
        (b"[devices]\ncount = 1\nCount = 2", "devices.count is set twice"),
        (b"", "the file is empty"),
        (b'extends = "s.toml"', "extends itself"),
        (b"[taget]\naccuracy = 0.9", "Did you mean targets.accuracy?"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, content, message):
    (tmp_path / "s.toml").write_bytes(content)
    with pytest.raises(InputError, match=re.escape(message)):
        load_scenario(tmp_path / "s.toml")


@pytest.mark.parametrize("key", ["task.data_dir", "task.start_from", "channel.trace", "devices.harvest_w"])
def test_a_path_starts_at_the_file_that_names_it(tmp_path, key):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/s.toml").write_text(f'{key} = "logs/june"')
    (tmp_path / "s.toml").write_text('extends = "base/s.toml"')
    assert load_scenario(tmp_path / "s.toml").settings()[key] == str(tmp_path / "base/logs/june")


def test_a_tilde_that_names_no_user_is_part_of_the_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "s.toml").write_text('task.data_dir = "~no-such-user/data"')
    for scenario in (
        load_scenario("s.toml"),
        load_scenario("mnist", {"task.data_dir": "~no-such-user/data"}),
    ):
        assert scenario.task.data_dir == str(tmp_path / "~no-such-user/data")
    with pytest.raises(InputError, match="no such file"):
        load_object("~no-such-user/task.py:make")


def test_a_policy_brings_its_codec_unless_one_is_set():
    assert load_scenario("mnist").codec.name == "entropy"
    assert load_scenario("mnist", {"policy.name": "paper"}).codec.name == "uniform"
    assert load_scenario("mnist", {"policy.name": "paper", "codec.name": "none"}).codec.name == "none"


def test_set_takes_toml_values_and_bare_words():
    parsed = parse_overrides(["a=1e3", "b=[1, 2]", "c=paper", "d=False", "e=x.py:f", "f = 'q'"])
    assert parsed == {"a": 1000.0, "b": [1, 2], "c": "paper", "d": False, "e": "x.py:f", "f": "q"}


@pytest.mark.parametrize("policy", POLICY_DEFAULTS)
@pytest.mark.parametrize("first", ["joule", "paper", "fedavg"])
def test_a_rival_is_what_its_name_says_on_a_resolved_or_stored_scenario(tmp_path, first, policy):
    own = {"task.local_learning_rate": 0.01, "devices.count": 4}
    resolved = load_scenario("headline", own | {"policy.name": first})
    (tmp_path / "s.toml").write_text(resolved.to_toml(), encoding="utf-8")
    meant = load_scenario("headline", own | {"policy.name": policy})
    for source in (resolved, pickle.loads(pickle.dumps(resolved)), tmp_path / "s.toml"):
        assert load_scenario(source, {"policy.name": policy}) == meant


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ({}, {"network.real": True}),
        ({"network.real": True}, {"network.real": False}),
        ({}, {"task.factory": "mine:make"}),
        ({"task.factory": "mine:make"}, {"task.factory": None}),
        ({}, {"devices.names": ["a", "b"]}),
        ({}, {"devices.profile": "pi-5"}),
        ({"devices.profile": "pi-4b"}, {"devices.profile": "pi-5"}),
        ({"codec.name": "entropy"}, {"policy.name": "fedavg"}),
    ],
)
def test_overrides_in_two_steps_equal_those_in_one(first, then):
    assert load_scenario(load_scenario("mnist", first), then) == load_scenario("mnist", first | then)


def test_an_edit_of_a_stored_scenario_or_of_a_copy_counts_as_the_users_choice(tmp_path):
    plain = load_scenario("mnist", {"policy.name": "fixed"})
    (tmp_path / "s.toml").write_text(plain.to_toml().replace('name = "entropy"', 'name = "uniform"'))
    copy = plain.model_copy(update={"codec": plain.codec.model_copy(update={"name": "uniform"})})
    for source in (tmp_path / "s.toml", copy):
        rival = load_scenario(source, {"policy.name": "fedavg"})
        assert (rival.codec.name, rival.optimizer.name) == ("uniform", "fedavg")


@pytest.mark.parametrize("typed", ['"true"', "1", "yes", "on", "True"])
def test_a_switch_brings_its_defaults_however_it_is_typed(typed):
    scenario = load_scenario("mnist", parse_overrides([f"network.real={typed}"]))
    assert scenario == load_scenario("mnist", {"network.real": True})
    assert scenario.targets.latency_s == 1.0
