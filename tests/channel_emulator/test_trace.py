"""Replaying logs. The log of most tests has two links and readings at 0, 1.5 and 3 s."""

import numpy as np
import pytest
from radios import gain_db, radio

from joulefl.channel_emulator.trace import table as trace_table
from joulefl.core.errors import InputError

WIDE = "time,a,b\n0,-60,-70.5\n1.5,-61,\n3,-62,-72\n"
LONG = "time_s,device,rssi_dbm\n0,a,-60\n0,b,-70.5\n1.5,a,-61\n3,a,-62\n3,b,-72\n"


def timed(*times, name="time"):
    return f"{name},a,b\n{times[0]},-60,-70.5\n{times[1]},-61,\n{times[2]},-62,-72\n"


@pytest.fixture
def replay(tmp_path):
    def replay(text, count=2, **settings):
        path = tmp_path / "log.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return radio(count, trace=path, **{"trace_tx_power_dbm": 0} | settings)

    return replay


SAME = {
    "wide": WIDE,
    "long": LONG,
    "unsorted": "rssi,node id,t\n-72,b,3\n-60,a,0\n-62,a,3\n-70.5,b,0\n-61,a,1.5\n",
    "unknown name for devices": LONG.replace("device", "who"),
    "numbered devices": LONG.replace("device", "id").replace(",a,", ",9,").replace(",b,", ",10,"),
    "devices with a hash": "ue,t,rssi\n#1,0,-60\n#2,0,-70.5\n#1,1.5,-61\n#1,3,-62\n#2,3,-72\n",
    "other columns": "t,b_rssi,a_snr,a_rssi,lon\n0,-70.5,9,-60,-74\n1.5,NA,9,-61,-74\n3,-72,9,-62,-74\n",
    "semicolons and decimal commas": LONG.replace(",", ";").replace(".", ","),
    "tabs in utf-16": LONG.replace(",", "\t").encode("utf-16"),
    "byte-order mark and CRLF": LONG.upper().replace("\n", "\r\n").encode("utf-8-sig"),
    "numpy.savetxt": "# t a b\n0 -60 -70.5\n1.5 -61 nan\n3 -62 -72\n",
    "title and empty rows": "Walk, time in s\nStart time,2024-01-01\n\n" + LONG.replace("\n3", "\n,,\n\n3"),
    "two files joined": LONG.replace("1.5,", "# restarted\ntime_s,device,rssi_dbm\n1.5,"),
    "units and totals": timed(0, 1500, 3000).replace("b\n", "b\nms,dBm,dBm\n") + "Total,-183,-142.5\n",
    "typographic minus": WIDE.replace("-", "−"),
    "readings at one instant": WIDE.replace("1.5,-61,", "1.5,-60,\n1.5,-62,"),
    "unit in the name": timed(0, 1500, 3000, name="elapsedMs"),
    "thousands": timed(0, '"1,500.0"', '"3,000.0"', name="time (ms)"),
    "epoch s": timed(1700000000, 1700000001.5, 1700000003),
    **{
        f"epoch 1e-{n}": timed(*(int(t * 10**n) + 17 * 10 ** (8 + n) for t in (0, 1.5, 3))) for n in (3, 6, 9)
    },
    "iso with zones": timed("2024-03-04T23:59:59Z", "2024-03-05T01:00:00.5+01:00", "2024-03-05 00:00:02Z"),
    "day first": timed("31/01/2024 23:59:59", "01/02/2024 00:00:00.5", "01/02/2024 00:00:02"),
    "month first": timed("1/31/2024 11:59:59 PM", "2/1/2024 12:00:00.5 AM", "2/1/2024 12:00:02 AM"),
    "one day either way": timed("01/02/2024 10:00:00.0", "01/02/2024 10:00:01.5", "01/02/2024 10:00:03.0"),
    "time of day": timed("23:59:59", "00:00:00.5", "00:00:02"),
    "date and time apart": timed(
        "2024-03-04,23:59:59", "2024-03-05,00:00:00.5", "2024-03-05,00:00:02", name="Date,Time"
    ),
    "spreadsheet days": timed(*(45355.5 + t / 86_400 for t in (0, 1.5, 3))),
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_every_form_gives_the_same_channel(replay, text):
    at = replay(text)
    expected = {0: [-60, -70.5], 1.49: [-60, -70.5], 1.51: [-61, -70.5], 3.01: [-62, -72]}
    for time_s, gains_db in expected.items():
        assert gain_db(at(1, time_s)) == pytest.approx(gains_db)
        assert at(1, time_s).online.all()


@pytest.mark.parametrize(
    ("name", "value", "settings", "expected_db"),
    [
        ("RSSI (dBm)", -60, {"trace_tx_power_dbm": None}, -60 - 10 * np.log10(15)),
        ("RSRP", -95, {"trace_tx_power_dbm": 18}, -113),
        ("sinr_db", 20, {"trace_tx_power_dbm": 10}, 20 - 174 + 80 - 10),
        ("gain", 1e-11, {}, -110),
        ("gain", -110, {}, -110),
        ("PathLoss", 110, {}, -110),
        ("gain", 2, {"trace_mean_gain_db": -100}, -100),
        ("x", 20, {"trace_quantity": "SNR"}, -74),
    ],
)
def test_each_quantity_becomes_a_gain(replay, name, value, settings, expected_db):
    assert gain_db(replay(f"t,{name}\n0,{value}\n", **settings)()) == pytest.approx(expected_db)


def test_columns_and_formats_can_be_named(replay):
    text = "when,p,q,rssi\n01/02/2024,7,-60,-1\n01/02/2024,8,-70,-1\n02/02/2024,7,-61,-1\n"
    names = {"trace_time_column": "When", "trace_device_column": "p", "trace_value_columns": "q"}
    at = replay(text, **names, trace_date_format="%d/%m/%Y")
    assert gain_db(at(1, 86_400)) == pytest.approx([-61, -70])
    assert gain_db(replay(WIDE, trace_value_columns=["b", "a"])()) == pytest.approx([-70.5, -60])
    assert gain_db(replay(WIDE, trace_time_unit="min")(1, 91)) == pytest.approx([-61, -70.5])


def test_links_go_to_the_devices_of_their_names(replay):
    assert gain_db(replay(LONG, others={"devices.names": ["B", "a"]})()) == pytest.approx([-70.5, -60])
    with pytest.raises(InputError, match="no readings for 'c'"):
        replay(LONG, others={"devices.names": ["a", "c"]})()


def test_the_log_repeats_and_extra_devices_start_elsewhere_in_it(replay):
    at = replay("t,a\n0,-60\n1,-61\n2,-62\n3,-63\n")
    assert gain_db(at(1, 0)) == pytest.approx([-60, -62])
    assert gain_db(at(1, 4003.5)) == pytest.approx([-63, -61])


def test_a_device_is_offline_in_a_gap_and_before_it_appears(replay):
    rows = [f"{t},{'' if 20 < t < 60 else -60},{'' if t < 50 else -70}" for t in range(80)]
    text = "\n".join(["t,a,b", *rows])
    online = [replay(text)(1, time_s).online.tolist() for time_s in (29, 31, 55, 60)]
    assert online == [[True, False], [False, False], [False, True], [True, True]]
    assert replay(text, trace_gap_s=100)(1, 31).online.all()


def test_impossible_readings_are_skipped_and_reported(replay, caplog):
    assert gain_db(replay(WIDE.replace("-61,", "127,0"))(1, 2)) == pytest.approx([-60, -70.5])
    assert "skipped 2 impossible readings (line 3, 'a': 127; line 3, 'b': 0)" in caplog.text


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("", {}, "no header"),
        (bytes(range(256)), {}, "no header"),
        ("a,b\n-60,-70\n", {}, "trace_time_column"),
        ("t,a\n0,\n", {}, "no readings in 'a'"),
        ("t,a,a\n0,-60,-70\n", {}, "two columns are named 'a'"),
        ("title\n\n" + LONG.replace("-61", "weak"), {}, "line 6, column 'rssi_dbm': 'weak' is not a number"),
        (LONG.replace("1.5", "soon"), {}, "line 4, column 'time_s'"),
        (LONG.replace("1.5,a", "1.5,"), {}, "line 4, column 'device'"),
        (LONG.replace("70.5", "70,5"), {}, "line 3: '5' lies past the last column"),
        (LONG + "4,a,-60,1,2,3\n", {}, "line 7"),
        (LONG.replace("-", ""), {}, "most readings are impossible"),
        (LONG, {"trace_value_columns": "power"}, "no column 'power'"),
        ("t,a,b\n0,12,15\n", {}, "trace_quantity"),
        ("t,gain\n0,0.7\n1,1.3\n", {}, "trace_mean_gain_db"),
        ("t,node,rssi_1,rssi_2\n0,a,-60,-61\n0,b,-60,-61\n", {}, "one of 'rssi_1', 'rssi_2'"),
        (timed("01/02/2024 23:00", "02/02/2024 00:00", "02/02/2024 01:00"), {}, "line 3.*day or the month"),
        (timed("00:01.5", "00:02.5", "00:03.5"), {}, "hours or minutes"),
        (timed(0, '"1,500"', '"3,000"'), {}, "line 3.*two ways"),
        (timed(1700000000, 0, 1700000003), {}, "line 3.*years from"),
    ],
)
def test_a_log_that_cannot_be_understood_is_refused_by_name(replay, text, settings, message):
    with pytest.raises(InputError, match=rf"log\.csv: .*{message}"):
        replay(text, **settings)()


def test_a_missing_or_oversized_log_is_refused(tmp_path):
    at = radio(trace=tmp_path / "log.csv")
    with pytest.raises(InputError, match="no such file"):
        at()
    with (tmp_path / "log.csv").open("wb") as file:
        file.truncate(trace_table.MAX_BYTES + 1)
    with pytest.raises(InputError, match="at most 100,000,000 bytes"):
        at()


@pytest.mark.parametrize("start", [b"PK\x03\x04", b"\xd0\xcf\x11\xe0"])
def test_a_workbook_is_refused_with_the_way_out(tmp_path, start):
    (tmp_path / "log.xlsx").write_bytes(start + bytes(100))
    with pytest.raises(InputError, match="Save the sheet as CSV"):
        radio(trace=tmp_path / "log.xlsx")()


def test_a_real_log(shared_data, caplog):
    at = radio(12, trace=shared_data / "trace" / "ble_walk_12links.csv", trace_tx_power_dbm=0)
    channels = [at(1, time_s) for time_s in np.arange(0, 148, 0.1)]
    assert "skipped 2 impossible readings" in caplog.text
    assert gain_db(channels[0])[0] == pytest.approx(-74)
    assert all(c.online.all() and (np.abs(gain_db(c) + 75) <= 24 + 1e-9).all() for c in channels)
