"""Device profiles in scenarios."""

import pytest

from joulefl.core.cost import make_fleet
from joulefl.core.errors import InputError
from joulefl.core.loader import load_scenario
from joulefl.core.settings.profile import PROFILES, read_profile, starting_profile


def devices_of(profile, source="mnist", **settings):
    given = {f"devices.{key}": value for key, value in settings.items()}
    return load_scenario(source, {"devices.profile": profile} | given).devices


@pytest.mark.parametrize(
    ("name", "board", "loaded_hz", "loaded_w", "top_hz", "lowest_cycle"),
    [
        ("pi-3b-plus", "Raspberry Pi 3 Model B Plus Rev 1.3", 1.4e9, 5.6, 1.4e9, (1.2 / 1.319) ** 2),
        ("pi-4b", "Raspberry Pi 4 Model B Rev 1.4", 1.5e9, 6.0, 1.8e9, (0.844 / 0.910) ** 2),
        ("pi-5", "Raspberry Pi 5 Model B Rev 1.0", 2.4e9, 9.7, 2.4e9, (0.72 / 0.87) ** 2),
    ],
)
def test_a_starting_profile_follows_the_published_powers_and_voltages_and_says_it_is_uncalibrated(
    name, board, loaded_hz, loaded_w, top_hz, lowest_cycle
):
    devices = devices_of(name)
    watts = dict(zip(*devices.freq_steps_hz, *devices.power_steps_w, strict=True))
    assert make_fleet(devices).freq_max_hz[-1] == top_hz
    assert devices.idle_power_w[0] + 4 * watts[loaded_hz] == pytest.approx(loaded_w)  # Four busy cores.
    cycle_j = [power_w / freq_hz for freq_hz, power_w in watts.items()]
    assert cycle_j[0] / cycle_j[-1] == pytest.approx(lowest_cycle, rel=0.005)
    assert starting_profile(board) == read_profile(name)
    assert not read_profile(name).calibrated
    assert "UNCALIBRATED" in PROFILES[name].read_text()


@pytest.mark.parametrize(
    ("settings", "steps_hz", "watts"),
    [
        ({"freq_min_hz": 1.4e9, "freq_max_hz": 1.55e9}, [(1.4e9, 1.5e9)], [(0.7, 0.75)]),
        ({"freq_max_hz": [0.6e9, 0.4e9]}, [(0.6e9,), (0.4e9,)], [(0.3,), (0.2,)]),
        ({"freq_steps_hz": [[0.75e9, 1e9]]}, [(0.75e9, 1e9)], [(0.375, 0.5)]),
        ({"freq_steps_hz": [[1e9]], "power_steps_w": [[2.0]]}, [(1e9,)], [(2.0,)]),
        ({"freq_max_hz": 1e9, "kappa": 1e-27}, [], []),
    ],
)
def test_explicit_settings_win_and_the_table_follows_the_clocks_that_are_set(settings, steps_hz, watts):
    devices = devices_of("PI_4B", idle_power_w=1.0, **settings)
    assert (devices.idle_power_w, list(devices.freq_steps_hz)) == ((1.0,), steps_hz)
    assert list(devices.power_steps_w) == watts


@pytest.mark.parametrize("preset", ["shelf", "pi-fleet"])
def test_a_profile_replaces_the_board_of_the_preset_below_it(preset, tmp_path):
    assert devices_of("pi-5", preset).power_steps_w == devices_of("pi-5").power_steps_w
    (tmp_path / "old.toml").write_text("kappa = 2e-27\nfreq_steps_hz = [1e9, 2e9]")
    old = devices_of(str(tmp_path / "old.toml"), preset)
    assert (old.kappa, old.freq_steps_hz, old.power_steps_w) == ((2e-27,), ((1e9, 2e9),), ())
    assert old.idle_power_w == (2.7,)


def test_a_fleet_mixes_both_kinds_of_profile_and_the_stored_scenario_needs_no_file(tmp_path):
    (tmp_path / "mine.toml").write_text("\ufeffKappa = 2e-27\r\ncycles_per_step = 5e6\r\n", encoding="utf-8")
    (tmp_path / "shelf.toml").write_text('[devices]\ncount = 3\nprofile = ["mine.toml", "pi-5"]\n')
    scenario = load_scenario(tmp_path / "shelf.toml")
    fleet = make_fleet(scenario.devices)
    assert scenario.devices.kappa[0] == 2e-27
    assert scenario.devices.power_steps_w == ((), read_profile("pi-5").power_steps_w)
    assert list(fleet.idle_power_w) == [0, 2.8, 0]
    assert [len(steps) for steps in fleet.freq_steps_hz] == [0, 10, 0]
    assert scenario.devices.cycles_per_step == (5e6, 6e6)
    (tmp_path / "mine.toml").unlink()
    (tmp_path / "stored.toml").write_text(scenario.to_toml())
    assert load_scenario(tmp_path / "stored.toml") == scenario


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (None, "no such file.*pi-4b"),
        ("", "is empty"),
        ("board = 'mine'", "is empty"),
        ("freq_steps_hz = [1e9, 2e9]\npower_steps_w = [1.0]", "one value for each"),
        ("freq_steps_hz = [1e9]\npower_steps_w = [1.0]\nkappa = 1e-27", "not both"),
        ("kapa = 1e-27", "kapa"),
        ("kappa = -1.0", "kappa"),
        ("kappa = ", "line 1|end of document"),
        ("cycles_per_sample = 1e7", "pi-5 lacks the cycles_per_sample"),
    ],
)
def test_a_bad_profile_is_named(tmp_path, text, said):
    if text is not None:
        (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(InputError, match=said):
        load_scenario("mnist", {"devices.profile": [str(tmp_path / "mine.toml"), "pi-5"]})
