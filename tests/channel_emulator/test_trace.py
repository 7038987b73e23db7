"""Replaying logs. The log of most tests has two links and readings at 0, 1.5 and 3 s."""

import contextlib

import numpy as np
import pytest
from hypothesis import HealthCheck, given
from hypothesis import settings as examples
from hypothesis import strategies as st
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
    "names in another case": LONG.replace("1.5,a", "1.5,A").replace("3,b", "3, B."),
    "an empty column of hosts": "t,host,a,b\n0,,-60,-70.5\n1.5,,-61,\n3,,-62,-72\n",
    "an empty link": "t,a,aa,b\n0,-60,,-70.5\n1.5,-61,-,\n3,-62,,-72\n",
    "a second column of times": "t,uptime,a,b\n5,5,-60,-70.5\n6.5,6.5,-61,\n8,8,-62,-72\n",
    "numbered devices": LONG.replace("device", "NodeID").replace(",a,", ",9,").replace(",b,", ",10,"),
    "devices with a hash": "ue,t,rssi\n#1,0,-60\n#2,0,-70.5\n#1,1.5,-61\n#1,3,-62\n#2,3,-72\n",
    "other columns": "t,b_rssi,a_snr,a_rssi,lon\n0,-70.5,9,-60,-74\n1.5,NA,9,-61,-74\n3,-72,9,-62,-74\n",
    "semicolons and decimal commas": LONG.replace(",", ";").replace(".", ","),
    "tabs in utf-16": LONG.replace(",", "\t").encode("utf-16"),
    "byte-order mark and CRLF": LONG.upper().replace("\n", "\r\n").encode("utf-8-sig"),
    "numpy.savetxt": "# t a b\n0 -60 -70.5\n1.5 -61 nan\n3 -62 -72\n",
    "title and empty rows": "Walk, time in s\nStart time,2024-01-01\n\n" + LONG.replace("\n3", "\n,,\n\n3"),
    "two files joined": LONG.replace("1.5,", "# restarted\ntime_s,device,rssi_dbm\n1.5,"),
    "a row of units": timed(0, 1500, 3000).replace("b\n", "b\nms,dBm,dBm\n"),
    "typographic minus": WIDE.replace("-", "−"),
    "readings at one instant": WIDE.replace("1.5,-61,", "1.5,-60,\n1.5,-62,"),
    "unit in the name": timed(0, 1500, 3000, name="elapsedMs"),
    "windows-1252": timed(0, 1500000, 3000000, name="time (µs)").encode("cp1252"),
    "a comma in a name": LONG.replace(",", ";").replace("rssi_dbm", "RSSI, dBm"),
    "bars": LONG.replace(",", " | "),
    "aligned with spaces": "Time of a walk\n  t   a     b\n  0 -60 -70.5\n1.5 -61\n  3 -62   -72\n",
    "hours past a day": timed("47:59:59", "48:00:00.5", "48:00:02"),
    "a short year": timed("31.01.24 23:59:59", "01.02.24 00:00:00.5", "01.02.24 00:00:02"),
    "the time before the date": timed("23:59:59 31.01.2024", "00:00:00.5 01.02.2024", "00:00:02 01.02.2024"),
    "dotted, with a space": timed("2024.03.04 10.01.13", "2024.03.04 10.01.14.5", "2024.03.04 10.01.16"),
    "three decimals throughout": timed("1.000", "2.500", "4.000"),
    "quoted": '"t","a","b"\n"0","-60","-70,5"\n"1,5","-61",""\n"3","-62","-72"\n',
    "dotted": timed("2024.03.04_23.59.59", "2024.03.05_00.00.00.5", "2024.03.05_00.00.02"),
    "dotted, day first": timed("01.02.2024 23.59.59", "02.02.2024 00.00.00.5", "02.02.2024 00.00.02"),
    "as in a file name": timed("2024-03-04_23-59-59", "2024-03-05_00-00-00.5", "20240305_000002"),
    "named months": timed("4 Mar 2024 23:59:59", "5 Mar 2024 00:00:00.5", "5 Mar 2024 00:00:02"),
    "twelve hours": timed("11:59:59 PM", "12:00:00.5 AM", "12:00:02 AM"),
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


def one_phone(header, row):
    """Twelve readings from -70 dBm down, a second apart."""
    return "\n".join([header, *(row(second, -70 - second) for second in range(12))])


ONE_LINK = {
    "a state": one_phone("time,rssi,mode", lambda t, db: f"{t},{db},{'idle' if t % 5 < 2 else 'busy'}"),
    "handovers": one_phone("time,Cell,Operator name,rssi", lambda t, db: f"{t},c{t // 3},o{t // 6},{db}"),
    "a coarser clock": one_phone(
        "Time,GPS Time,id,rssi", lambda t, db: f"8:00:{t:02},9:00:0{t // 2},{t},{db}"
    ),
    "a name": one_phone("time,name,source,rssi", lambda t, db: f"{t},ap{t // 4},gps{t // 6},{db}"),
    "an empty quantity": one_phone("time,RSSI,RSRP,SNR", lambda t, db: f"{t},-,{db},3"),
    "a rare quantity": one_phone("time,RSSI,RSRP", lambda t, db: f"{t},{'' if t else -50},{db}"),
    "a neighbour": one_phone("time,neighbour_rsrp,RSRP", lambda t, db: f"{t},-100,{db}"),
}


@pytest.mark.parametrize("text", ONE_LINK.values(), ids=ONE_LINK)
def test_a_log_is_one_link_unless_a_column_is_named_as_the_devices(replay, text):
    at = replay(text, count=1)
    assert [gain_db(at(1, t + 0.5))[0] for t in range(13)] == pytest.approx([*range(-70, -82, -1), -70])


def test_labels_that_take_turns_are_pointed_out_and_can_be_declared_one_link(replay, caplog):
    replay(one_phone("time,who,rssi", lambda t, db: f"{t},{'ab'[t % 2]},{db}"))()
    assert "trace_device_column to 'who'" in caplog.text
    at = replay(LONG.replace("device", "who"), count=1, trace_device_column="")
    assert gain_db(at()) == pytest.approx([-65.25])


@pytest.mark.parametrize(("first_hour", "hours"), [(6, 15), (22, 5), (18, 16), (0, 24)])
@pytest.mark.parametrize("order", ["by device", "by time", "backward", "shuffled"])
def test_times_of_day_do_not_depend_on_the_order_of_rows(replay, first_hour, hours, order):
    rows = [(hour, link) for link in (0, 1) for hour in range(hours)]
    if order == "shuffled":
        np.random.default_rng(0).shuffle(rows)
    elif order != "by device":
        rows.sort(reverse=order == "backward")
    lines = [f"{(first_hour + hour) % 24}:00:00,pi{link},{-40 - hour - 30 * link}" for hour, link in rows]
    at = replay("\n".join(["time,device,rssi", *lines]))
    for hour in range(hours):
        assert gain_db(at(1, 3600 * hour + 1)) == pytest.approx([-40 - hour, -70 - hour])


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
        ("t,a\n0,\n", {}, "found no readings"),
        ("t,a\n# 5,1\n", {}, "found no readings"),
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
        (timed(750, "1.500", "2.250"), {}, "line 3.*two ways"),
        (timed("10.01.13", "10.01.14", "10.02.15"), {}, "trace_date_format"),
        (timed("24/03/04 23:00:00", "24/03/05 00:00:00", "24/03/05 01:00:00"), {}, "trace_date_format"),
        (timed("10.01.05", "10.01.06", "10.01.07"), {}, "trace_date_format"),
        (timed("2024-03-04 10:00:00", "5", "2024-03-04 10:00:02"), {}, "line 3.*trace_date_format"),
        (timed(45355.5, 45355.51, 45355.52) + "45357,-60,-70\n", {}, "trace_time_unit"),
        ("t,a\n" + "".join(f"{hour % 24}:00:00,-60\n" for hour in range(9, 40)), {}, "line 17.*another day"),
        (LONG.replace("device", "who"), {}, "trace_device_column to 'who'"),
        ("t,node,client,rssi\n0,a,x,-60\n0,a,y,-61\n1,b,x,-62\n", {}, "one of 'node', 'client'"),
        (timed(1700000000, 0, 1700000003), {}, "line 3.*years from"),
    ],
)
def test_a_log_that_cannot_be_understood_is_refused_by_name(replay, text, settings, message):
    with pytest.raises(InputError, match=rf"log\.csv: .*{message}"):
        replay(text, **settings)()


CELLS = [
    "t",
    "date",
    "node",
    "rssi",
    "gain",
    "",
    "#",
    '"',
    "0",
    "1,5",
    "-60",
    "inf",
    "9:00:00",
    "1/2/2024",
    "a",
]


@examples(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.lists(st.sampled_from(CELLS), max_size=3), max_size=4), st.sampled_from(",; "))
def test_any_log_gives_finite_gains_or_a_message(replay, rows, separator):
    with contextlib.suppress(InputError):
        at = replay("\n".join(separator.join(row) for row in [["t", "rssi", "date"], *rows]))
        assert np.isfinite(gain_db(at())).all()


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
    with pytest.raises(InputError, match="saved as CSV"):
        radio(trace=tmp_path / "log.xlsx")()


def test_a_real_log(shared_data, caplog):
    at = radio(12, trace=shared_data / "trace" / "ble_walk_12links.csv", trace_tx_power_dbm=0)
    channels = [at(1, time_s) for time_s in np.arange(0, 148, 0.1)]
    assert "skipped 2 impossible readings" in caplog.text
    assert gain_db(channels[0])[0] == pytest.approx(-74)
    assert all(c.online.all() and (np.abs(gain_db(c) + 75) <= 24 + 1e-9).all() for c in channels)
