"""Device profiles in scenarios."""

import pytest

from joulefl.core.cost import cpu_power_w, make_fleet
from joulefl.core.errors import InputError
from joulefl.core.loader import load_scenario
from joulefl.core.settings.profile import PROFILES, read_profile, starting_profile


@pytest.mark.parametrize(
    ("name", "board", "top_hz", "loaded_w"),
    [
        ("pi-3b-plus", "Raspberry Pi 3 Model B Plus Rev 1.3", 1.4e9, 5.6),
        ("pi-4b", "Raspberry Pi 4 Model B Rev 1.4", 1.5e9, 6.0),
        ("pi-5", "Raspberry Pi 5 Model B Rev 1.0", 2.4e9, 9.7),
    ],
)
def test_a_starting_profile_gives_the_published_power_and_says_it_is_uncalibrated(
    name, board, top_hz, loaded_w
):
    fleet = make_fleet(load_scenario("mnist", {"devices.profile": name}).devices)
    assert fleet.freq_max_hz[-1] == top_hz
    assert fleet.idle_power_w[0] + cpu_power_w(fleet.kappa[0], top_hz) == pytest.approx(loaded_w, abs=0.01)
    assert starting_profile(board) == read_profile(name)
    assert not read_profile(name).calibrated
    assert "UNCALIBRATED" in PROFILES[name].read_text()


def test_explicit_settings_win_and_any_clock_setting_replaces_the_steps():
    given = {"devices.profile": "PI_4B", "devices.idle_power_w": 1.0, "devices.freq_max_hz": 1.8e9}
    fleet = make_fleet(load_scenario("mnist", given).devices)
    assert (fleet.idle_power_w[0], fleet.freq_max_hz[0], fleet.kappa[0]) == (1.0, 1.8e9, 8.89e-28)


def test_each_device_has_its_own_and_the_stored_scenario_needs_no_file(tmp_path):
    (tmp_path / "mine.toml").write_text("\ufeffKappa = 2e-27\r\ncycles_per_step = 5e6\r\n", encoding="utf-8")
    (tmp_path / "shelf.toml").write_text('[devices]\ncount = 3\nprofile = ["mine.toml", "pi-5"]\n')
    scenario = load_scenario(tmp_path / "shelf.toml")
    fleet = make_fleet(scenario.devices)
    assert list(fleet.kappa) == [2e-27, 4.99e-28, 2e-27]
    assert list(fleet.idle_power_w) == [0, 2.8, 0]
    assert [len(steps) for steps in fleet.freq_steps_hz] == [0, 10, 0]
    assert scenario.devices.cycles_per_step == (5e6, 0)
    (tmp_path / "mine.toml").unlink()
    (tmp_path / "stored.toml").write_text(scenario.to_toml())
    assert load_scenario(tmp_path / "stored.toml") == scenario


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (None, "no such file.*pi-4b"),
        ("kapa = 1e-27", "kapa"),
        ("kappa = -1.0", "kappa"),
        ("kappa = ", "line 1|end of document"),
        ("cycles_per_sample = 1e7", "pi-5 lacks the cycles_per_sample"),
    ],
)
def test_a_bad_profile_is_named(tmp_path, text, said):
    if text:
        (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(InputError, match=said):
        load_scenario("mnist", {"devices.profile": [str(tmp_path / "mine.toml"), "pi-5"]})
