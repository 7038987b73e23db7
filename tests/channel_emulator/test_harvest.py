"""Which columns of a solar panel's log are the devices' income."""

import pytest

from joulefl.channel_emulator.trace.harvest import read_harvest
from joulefl.core.errors import InputError


def read(folder, text):
    (folder / "sun.csv").write_text(text, encoding="utf-8")
    return read_harvest(str(folder / "sun.csv"), ("porch", "kitchen"))


@pytest.mark.parametrize(
    "text",
    [
        "time,Voltage (V),Power (W),Solar energy (Wh),Remarks\n0,12,0.5,0,\n21600,13,1.5,3,checked\n",
        "time,Kitchen (mW),porch (µW),Remarks\n0,500,500000,\n21600,1500,1500000,checked\n",
        "time (days),panel\n46194.25,0.5\n46194.5,1.5\n",
    ],
)
def test_other_columns_are_passed_over(tmp_path, text):
    times_s, watts = read(tmp_path, text)
    assert times_s.tolist() == [0, 21600]
    assert watts.ravel() == pytest.approx([0.5, 0.5, 1.5, 1.5])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("time,porch\n0,1\n5,2\n", "None is named 'kitchen'"),
        ("time,porch,kitchen\n0,1,\n5,2,\n", "column 'kitchen': '' is not a number"),
        ("time,porch,porch (W),kitchen\n0,1,1,1\n5,2,2,2\n", "one device's"),
        ("time,device,watts\n0,porch,1\n5,kitchen,2\n", "give each a column of its own"),
        ("time,solar (W/m²)\n0,800\n5,900\n", "one column of watts"),
        ("time,yield (kWh)\n0,1\n5,2\n", "one column of watts"),
        ("time,watts\n46194.25,1\n46195.5,2\n", r"name the column time \(s\) or time \(days\)"),
        ("time,watts\n01/02/2026 10:00,1\n02/02/2026 10:00,2\n", "or as 2026-06-21 13:00:00$"),
    ],
)
def test_what_might_be_misread_is_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, text)
