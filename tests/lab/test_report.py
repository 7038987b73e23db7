"""The report of one run."""

import io
import json
import re
import shutil
import tracemalloc
from base64 import b64decode

import numpy as np
import pytest
from checkout import ROOT
from made_up_runs import BEST, MISSED, ODD_TEXT, device, line, parts, summary, write_run
from matplotlib.image import imread
from pages import Page

import joulefl
from joulefl.core.errors import InputError
from joulefl.core.settings.devices import Devices
from joulefl.lab.plot_style import quantity
from joulefl.lab.report import write_report
from joulefl.lab.report.digest import MAX_ROWS, MAX_SPANS, Digest

FORMAT_1 = ROOT / "tests/data/format-1"


def two_devices(rounds):
    return (
        line(number, [device("device-1"), device("device-3", bits=4.0)]) for number in range(1, rounds + 1)
    )


def test_a_finished_run_gets_every_chart_and_needs_no_network(tmp_path):
    page = Page(write_run(tmp_path, two_devices(50), summary()))
    for words in (
        "Reached accuracy 0.9 in 1.5 s, on 2.5 J",
        "These joules are modelled",
        "Test accuracy against time",
        "Test accuracy against energy",
        "Latency against its limit",
        "Virtual queues",
        "Power by part",
        "Who was chosen, with how many bits",
        "compute 2 J 50.0% uplink 1 J 25.0% validation 500 mJ 12.5% test 500 mJ 12.5% The whole bill 4 J",
        "device-3 200 150 mJ",
        "device-3 50 4.00 4.0 1.0 1 GHz 50 kB 0 B 0",
        "within_s = 3.0",
    ):
        assert words in page.text
    assert "Measured" not in page.text
    assert "Batteries" not in page.text
    assert "script" not in page.tags
    assert all(link.startswith(("#", "data:")) for link in page.links)


def test_the_headline_names_the_target_that_was_in_force(tmp_path):
    lines = [line(number, [], target=0.9 if number < 20 else 0.8) for number in range(1, 51)]
    assert "Reached accuracy 0.8 in 1.5 s" in Page(write_run(tmp_path, lines, summary())).text


def test_the_best_model_is_shown_with_its_metric_its_devices_and_their_batteries(tmp_path):
    lines = [
        line(n, [device("device-1")], target=None, validation=1 / n, queues={"B": n / 10})
        | {"charge_j": {"device-1": 10.0 - n, "device-2": 30.0}}
        for n in range(1, 11)
    ]
    devices = {
        "device-1": {"energy_j": 3.0, "samples": 40, "score": 0.25, "suspect": True},
        "device-2": {"energy_j": 1.0, "samples": 0},
    }
    scores = {"metric": "MAE", "higher_is_better": False, "test_accuracy": 0.25, "coverage": 0.5}
    result = summary(**BEST, **scores, rounds=10, model_round=8, devices=devices)
    page = Page(write_run(tmp_path, lines, result, {"devices.count": 2, "devices.battery_j": [10, 40]}))
    assert not page.lacks(
        "The best model has MAE 0.25, for 4 J in 2 s",
        "more training no longer improved the model. It keeps the model of round 8.",
        "Final test MAE (lower is better)",
        "The score covers only 50.0% of the devices.",
        "Named as faulty, for replies unlike the other devices': device-1.",
        "Batteries that are flat, or nearly: device-1.",
        "device-1 named as faulty 0.25 40 3 J 30 mJ 0 J 0% device-2 – 0 1 J 0 J 30 J 75%",
        "Each charge over its capacity",
        "B: batteries",
        "Validation",
    )
    assert "Target" not in page.text


def test_an_unfinished_run_shows_what_its_log_knows(tmp_path):
    known = {"device_scores": {"device-1": 0.125}, "suspects": ["device-2"]}
    page = Page(write_run(tmp_path, [line(4, [device("device-1")], **known)]))
    assert not page.lacks("device-1 0.125 4 3 mJ", "device-2 named as faulty", "The whole bill 9 mJ")


def test_a_run_of_format_1_shows_the_parts_that_it_recorded(tmp_path):
    folder = shutil.copytree(FORMAT_1 / "cnn-finished", tmp_path / "run")
    stored = json.loads((folder / "summary.json").read_text())
    page = Page(folder)
    assert not page.lacks(
        "Format 1 did not record tests on the devices",
        f"validation {quantity(stored['validation_energy_j'], 'J')}",
        f"The whole bill {quantity(stored['energy_j'] + stored['validation_energy_j'], 'J')}",
    )
    assert not re.search(r"\b(nan|None)\b", page.text)


def test_rounds_that_a_long_log_left_out_are_in_its_bill(tmp_path):
    unlogged = {"rounds": 9, "energy_j": 0.054, "parts_j": parts(server=0.009, idle=0.045)}
    digest = Digest(write_run(tmp_path, [line(1, []), line(11, [], unlogged=unlogged)]), Devices())
    assert digest.parts_j == pytest.approx(parts(server=11 * 0.001, idle=11 * 0.005))
    assert digest.total("duration_s") == pytest.approx(11 * 0.04)


def test_failures_and_meters_are_shown_beside_the_model(tmp_path):
    devices = [device("device-1", measured={"energy_j": 0.005}), device("device-2", failure="timeout")]
    result = summary(**MISSED, rounds=10, stopped="time", limit="The channel binds.")
    page = Page(write_run(tmp_path, [line(number, devices) for number in range(1, 11)], result))
    assert "Did not reach accuracy 0.9 in 10 rounds" in page.text
    assert "stopped because its time was up" in page.text
    assert "The channel binds." in page.text
    assert "read 50 mJ for work and idling that the model charges 30 mJ for" in page.text
    assert "Measured beside modelled energy" in page.text
    assert "timeout 10" in page.text
    assert "These joules are modelled" in page.text


def test_a_board_that_draws_what_the_model_says_is_shown_to(tmp_path):
    """A meter also runs while its board idles: 2 W for 40 ms, and 3 mJ of work."""
    metered = device("device-2", measured={"energy_j": 2 * 0.04 + 0.003, "metered_s": 0.04})
    lines = [line(number, [metered]) for number in range(1, 11)]
    page = Page(write_run(tmp_path, lines, summary(), {"devices.idle_power_w": [5, 2]}))
    assert "read 830 mJ for work and idling that the model charges 830 mJ for" in page.text


@pytest.mark.parametrize("rounds", [0, 1, 5])
def test_a_run_in_which_nobody_worked_yet(tmp_path, rounds):
    page = Page(write_run(tmp_path, [line(number + 1, []) for number in range(rounds)]))
    assert f"An unfinished run, after {rounds} round" in page.text
    assert f"{rounds} empty" in page.text
    assert not re.search(r"\b(nan|inf|None)\b", page.text)


def test_users_text_stays_text(tmp_path):
    lines = [line(4, [device("device-1", failure=f"1{ODD_TEXT}")], queues={"$a$ <b>": 1.0})]
    result = summary(in_time=False, limit=f"2{ODD_TEXT}", metric=ODD_TEXT)
    page = Page(write_run(tmp_path, lines, result, {"policy.options.note": "<script>"}))
    assert "script" not in page.tags
    assert not page.lacks(f"1{ODD_TEXT}", f"2{ODD_TEXT}", f"Reached {ODD_TEXT} 0.9", "$a$ <b>")
    assert f"{ODD_TEXT} Test" in page.text  # An axis's label, and then the legend.


def test_half_a_last_line_is_left_out_but_damage_is_named(tmp_path):
    log = write_run(tmp_path, two_devices(3)) / "rounds.jsonl"
    whole = log.read_bytes()
    log.write_bytes(whole[:-20])
    assert Digest(tmp_path, Devices()).rounds == 2
    log.write_bytes(whole.replace(b'"round": 2', b'"round": two'))
    with pytest.raises(InputError, match=r"rounds\.jsonl, line 2"):
        write_report(tmp_path)


def test_a_log_saved_by_a_windows_editor_reads_the_same(tmp_path):
    log = write_run(tmp_path, two_devices(3)) / "rounds.jsonl"
    clean = Digest(tmp_path, Devices())
    log.write_bytes(b"\xef\xbb\xbf" + log.read_bytes().rstrip().replace(b"\n", b"\r\n\r\n"))
    assert Digest(tmp_path, Devices()).spans == clean.spans


def test_another_folder_is_refused(tmp_path):
    with pytest.raises(InputError, match="not the folder of a run"):
        write_report(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_long_log_is_folded_without_losing_a_joule_or_a_spike(tmp_path):
    rounds = 3 * MAX_SPANS + 7
    lines = list(two_devices(rounds))
    lines[700]["latency_s"] = 9.0
    digest = Digest(write_run(tmp_path, lines), Devices())
    assert len(digest.spans) <= MAX_SPANS
    assert digest.rounds == rounds
    assert sum(digest.parts_j.values()) == pytest.approx(0.012 * rounds)
    assert max(span.latency_max_s for span in digest.spans) == 9.0
    assert (
        np.sum([span.bits for span in digest.spans], axis=0).tolist() == [2 * rounds, 0, 4 * rounds] + [0] * 6
    )


def test_a_device_that_is_seldom_chosen_is_drawn_paler(tmp_path):
    lines = [
        line(n, [device("device-1"), *[device("device-2")] * (n % 2)]) for n in range(1, 2 * MAX_SPANS + 1)
    ]
    pictures = [link for link in Page(write_run(tmp_path, lines)).links if link.startswith("data:image/png")]
    opacity = imread(io.BytesIO(b64decode(pictures[0].partition(",")[2])))[:, 0, 3]
    always, half_the_time, never, *_ = sorted(opacity, reverse=True)
    assert 1 == always > half_the_time > never == 0


def test_memory_does_not_grow_with_the_rounds(tmp_path):
    peaks = []
    for rounds in (2 * MAX_SPANS, 16 * MAX_SPANS):
        folder = write_run(tmp_path / str(rounds), two_devices(rounds))
        tracemalloc.start()
        Digest(folder, Devices())
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_a_thousand_devices_share_rows_and_all_are_listed(tmp_path):
    lines = [line(number, [device(f"device-{100 * number}")]) for number in range(1, 11)]
    page = Page(write_run(tmp_path, lines, overrides={"devices.count": 1000}))
    assert f"Each row holds {1000 // MAX_ROWS} devices" in page.text
    assert "device-999 0 " in page.text
    assert "device-1000 1 " in page.text


def test_a_real_log_adds_up_to_its_summary(tmp_path):
    result = joulefl.run("lms", overrides={"run.rounds": 30, "devices.idle_power_w": 0.1}, out=tmp_path)
    digest = Digest(tmp_path, Devices())
    assert digest.parts_j == pytest.approx(result.summary["parts_j"])
    assert digest.energy_j == pytest.approx(result.summary["energy_j"])
    assert "Test msd_db against energy" in (tmp_path / "report.html").read_text(encoding="utf-8")
