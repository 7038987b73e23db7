"""Power meters, on made-up sysfs trees and command outputs."""

import fake_board
import pytest

from joulefl.client.hardware.instruments import Instruments, open_instruments
from joulefl.client.hardware.meters import Metered, PowerMeter, Rapl, open_meter, printed_watts
from joulefl.core.errors import InputError

PMIC = """\
   3V7_WL_SW_A current(0)=0.10000000A
    VDD_CORE_A current(7)=2.00000000A
        HDMI_A current(22)=0.02000000A
   3V7_WL_SW_V volt(8)=3.70000000V
        HDMI_V volt(23)=5.00000000V
    VDD_CORE_V volt(15)=0.90000000V
       EXT5V_V volt(24)=5.10000000V
        BATT_V volt(25)=0.00000000V
"""


class Time:
    now_s = 0.0

    def __call__(self):
        return self.now_s


def mean_power_w(meter):
    total = meter.read()
    return total.energy_j / total.time_s


def test_the_pmic_pairs_rails_by_name(tmp_path, monkeypatch):
    fake_board.command(monkeypatch, tmp_path, "vcgencmd", f"[ $1 = pmic_read_adc ] && printf '{PMIC}'")
    assert mean_power_w(open_meter("pmic", tmp_path)) == pytest.approx(0.37 + 1.8 + 0.1)


@pytest.mark.parametrize("chip", ["ina219", "ina226", "ina260"])
def test_an_ina_chip_is_found_by_name_and_reads_microwatts(tmp_path, chip):
    fake_board.write(tmp_path / "sys/class/hwmon/hwmon0", name="cpu_thermal")
    fake_board.write(tmp_path / "sys/class/hwmon/hwmon2", name=chip, power1_input=3_250_000)
    assert mean_power_w(open_meter(chip.upper(), tmp_path)) == pytest.approx(3.25)


def test_one_of_two_chips_must_be_named(tmp_path):
    fake_board.write(tmp_path / "sys/class/hwmon/hwmon1", name="ina219", power1_input=1_000_000)
    second = fake_board.write(tmp_path / "sys/class/hwmon/hwmon2", name="ina219", power1_input=2_000_000)
    with pytest.raises(InputError, match="hwmon2/power1_input"):
        open_meter("ina219", tmp_path)
    assert mean_power_w(open_meter(str(second / "power1_input"), tmp_path)) == pytest.approx(2)


def test_rapl_wraps_counts_no_zone_twice_and_drops_what_it_cannot_know(tmp_path):
    zones = {"0": "package-0", "0:0": "core", "0:1": "dram", "1": "psys"}

    def count(*joules):
        for (number, name), value in zip(zones.items(), joules, strict=True):
            fake_board.write(
                tmp_path / f"sys/class/powercap/intel-rapl:{number}", name=name, energy_uj=value * 10**6
            )
        time.now_s += 1

    time = Time()
    count(95, 0, 10, 0)
    package = fake_board.write(tmp_path / "sys/class/powercap/intel-rapl:0", max_energy_range_uj=100 * 10**6)
    meter = Rapl(tmp_path, time)
    count(3, 50, 12, 70)
    assert meter.read() == Metered(pytest.approx(8 + 2), 1)
    (package / "max_energy_range_uj").unlink()
    count(1, 50, 13, 70)
    assert meter.read() == Metered(pytest.approx(10), 1)
    count(5, 50, 13, 70)
    assert meter.read() == Metered(pytest.approx(14), 2)


@pytest.mark.parametrize(
    ("text", "watts"),
    [
        ("4.2\n", 4.2),
        ("4\r\n", 4),
        ("Power: 4,25 W", 4.25),
        ("4.2W", 4.2),
        ("4200 mW", 4.2),
        ("plug2 0,004 kW", 4),
        ('{"power": 4.2e0}', 4.2),
        (".5 Watts", 0.5),
    ],
)
def test_watts_as_commands_print_them(text, watts):
    assert printed_watts(text) == pytest.approx(watts)


@pytest.mark.parametrize("text", ["", "null", "nan", "-3", "230 V 4.2 W", "1,234", "0.5 kWh", "5 A", "1e999"])
def test_anything_else_is_not_taken_for_watts(text):
    with pytest.raises(ValueError, match="print"):
        printed_watts(text)


def test_a_command_gets_its_arguments_as_text(tmp_path, monkeypatch):
    fake_board.command(monkeypatch, tmp_path, "plug", "[ \"$1\" = 'shelf $A; b' ] && echo 6.5")
    assert mean_power_w(open_meter("command:plug 'shelf $A; b'", tmp_path)) == pytest.approx(6.5)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("pmic", "Command not registered.*Raspberry Pi 5"),
        ("ina226", "no ina226.*overlay"),
        ("rapl", "no package zone"),
        ("command:no-such-plug", "no-such-plug"),
        ("command:false", "status 1"),
        ("command:echo off", "printed 'off'"),
        ("command:", "choose"),
        ("ina3221", "choose pmic"),
    ],
)
def test_a_missing_meter_is_an_error(tmp_path, monkeypatch, name, said):
    fake_board.vcgencmd(monkeypatch, tmp_path)
    with pytest.raises(InputError, match=said), open_instruments(meter=name, root=tmp_path):
        pass


def test_a_runs_readings_add_up_to_what_the_board_drew_while_the_meter_worked():
    time, script = Time(), iter(["2", "6", "2", "offline", "3"])
    meter = PowerMeter(lambda: float(next(script)), 1.0, time)
    instruments = Instruments(meter=meter)

    def work(seconds):
        with instruments.working(1e9) as readings:
            time.now_s += seconds
        return readings

    meter.poll()
    time.now_s += 100  # Waiting for the run to start.
    meter.poll()
    assert work(0.5) == {"energy_j": 3, "metered_s": 0.5, "work_energy_j": 3}
    meter.poll()
    time.now_s += 4
    assert work(1) == {"energy_j": 10, "metered_s": 5, "work_energy_j": 2}
    with pytest.raises(ValueError, match="offline"):
        meter.poll()
    assert work(7) == {}
    meter.poll()
    assert work(2) == {"energy_j": 6, "metered_s": 2, "work_energy_j": 6}
