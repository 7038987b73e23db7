"""Batteries, on made-up power_supply trees and command outputs."""

import fake_board
import pytest

from joulefl.client.hardware.battery import open_battery, printed_charge
from joulefl.client.hardware.instruments import Instruments, open_instruments
from joulefl.core.errors import InputError

HALF_OF_20_WH = {"charge_j": 36_000, "capacity_j": 72_000, "charge_share": 0.5}


@pytest.mark.parametrize(
    ("files", "reading"),
    [
        ({"energy_now": 10_000_000, "energy_full": 20_000_000, "capacity": 49}, HALF_OF_20_WH),
        ({"charge_now": 2_500_000, "charge_full": 5_000_000, "voltage_now": 4_000_000}, HALF_OF_20_WH),
        (
            {"charge_now": 10**6, "voltage_now": 4_200_000, "voltage_min_design": 3_700_000},
            {"charge_j": 13_320},
        ),
        ({"charge_now": 1, "charge_full": 4}, {"charge_share": 0.25}),
        ({"capacity": 87, "voltage_now": 4_000_000}, {"charge_share": 0.87}),
        ({"capacity": 104}, {"charge_share": 1}),
        ({"energy_now": 0, "energy_full": 0, "capacity": 0}, {"charge_j": 0, "charge_share": 0}),
    ],
)
def test_each_kind_of_gauge_is_read_in_the_kernels_units(tmp_path, files, reading):
    fake_board.supply(tmp_path, **files)
    assert open_battery("auto", tmp_path)() == pytest.approx(reading)


def test_auto_passes_over_the_mains_a_mouse_and_an_empty_bay_and_never_picks_one_of_two(tmp_path):
    fake_board.supply(tmp_path, "AC", type="Mains", online=1)
    fake_board.supply(tmp_path, "hidpp_battery_0", scope="Device", capacity=5)
    fake_board.supply(tmp_path, "BAT0", present=0, capacity=0)
    with pytest.raises(InputError, match="lists no battery"):
        open_battery("auto", tmp_path)
    fake_board.supply(tmp_path, "BAT1", present=1, capacity=60)
    assert open_battery("auto", tmp_path)() == {"charge_share": 0.6}
    fake_board.supply(tmp_path, "ups", type="UPS", capacity=70)
    with pytest.raises(InputError, match="BAT1, ups"):
        open_battery("auto", tmp_path)
    assert open_battery("ups", tmp_path)() == {"charge_share": 0.7}
    with pytest.raises(InputError, match="shows no charge"):
        open_battery("AC", tmp_path)


def test_only_a_pis_battery_is_read_unasked(tmp_path):
    fake_board.supply(tmp_path, capacity=60)
    assert open_battery(None, tmp_path) is None
    fake_board.raspberry_pi(tmp_path)
    assert open_battery(None, tmp_path)() == {"charge_share": 0.6}
    assert open_battery("none", tmp_path) is None


@pytest.mark.parametrize(
    ("text", "key", "value"),
    [
        ("battery: 87,5 %\n", "charge_share", 0.875),
        ("0%", "charge_share", 0),
        ("9.5 Wh", "charge_j", 34_200),
        ("500mWh", "charge_j", 1800),
        ("12 kJ", "charge_j", 12_000),
    ],
)
def test_a_charge_as_commands_print_it(text, key, value):
    assert printed_charge(text) == {key: pytest.approx(value)}


@pytest.mark.parametrize("text", ["", "87", "0.5", "3.7 V", "2000 mAh", "4 W", "-1%", "87% 9 Wh", "1,234 J"])
def test_anything_else_is_not_taken_for_a_charge(text):
    with pytest.raises(ValueError, match="print"):
        printed_charge(text)


def test_the_charge_goes_out_on_joining_and_with_each_round(tmp_path):
    with open_instruments(root=tmp_path, battery="command:echo 2 Wh") as instruments:
        assert instruments.describe() == instruments.status == {"charge_j": 7200}
        with instruments.working(1e9) as readings:
            pass
    assert readings == {"charge_j": 7200}


def test_a_gauge_that_fails_reports_nothing_rather_than_its_last_charge(tmp_path):
    folder = fake_board.supply(tmp_path, capacity=60)
    instruments = Instruments(battery=open_battery("BAT0", tmp_path))
    instruments.poll_battery()
    (folder / "capacity").unlink()
    with pytest.raises(OSError, match="no charge"):
        instruments.poll_battery()
    assert instruments.status == {}
    fake_board.write(folder, capacity=59)
    instruments.poll_battery()
    assert instruments.status == {"charge_share": 0.59}
