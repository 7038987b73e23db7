"""The report of one run."""

import re
import tracemalloc
from html.parser import HTMLParser

import numpy as np
import pytest
from made_up_runs import device, line, summary, write_run

import joulefl
from joulefl.core.errors import InputError
from joulefl.core.settings.devices import Devices
from joulefl.lab.report import write_report
from joulefl.lab.report.digest import MAX_ROWS, MAX_SPANS, Digest

NAMES = [f"device-{i}" for i in range(1, 10)]


class Page(HTMLParser):
    """What a browser would make of a folder's report."""

    def __init__(self, folder):
        super().__init__()
        self.tags, self.links, self._parts = set(), [], []
        self.feed(write_report(folder).read_text(encoding="utf-8"))
        self.text = re.sub(r"\s+", " ", " ".join(self._parts))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self._parts.append(data)


def two_devices(rounds):
    return (
        line(number, [device("device-1"), device("device-3", bits=4.0)]) for number in range(1, rounds + 1)
    )


def test_a_finished_run_gets_every_chart_and_needs_no_network(tmp_path):
    page = Page(write_run(tmp_path, two_devices(50), summary()))
    for words in (
        "Reached 90% in 1.5 s, on 2.5 J",
        "These joules are modelled",
        "Test accuracy against time",
        "Test accuracy against energy",
        "Latency against its limit",
        "Virtual queues",
        "Power by component",
        "Who was chosen, with how many bits",
        "Device processors 200 mJ 33.3% Radios 100 mJ 16.7% Server 50 mJ 8.3% Idle 250 mJ 41.7%",
        "device-3 50 4.00 4.0 1 GHz 50 kB 150 mJ 0",
        "within_s = 3.0",
    ):
        assert words in page.text
    assert "Measured" not in page.text
    assert "script" not in page.tags
    assert all(link.startswith(("#", "data:")) for link in page.links)


def test_the_headline_names_the_target_that_was_in_force(tmp_path):
    lines = [line(number, [], target=0.9 if number < 20 else 0.8) for number in range(1, 51)]
    assert "Reached 80% in 1.5 s" in Page(write_run(tmp_path, lines, summary())).text


def test_failures_and_meters_are_shown_beside_the_model(tmp_path):
    devices = [device("device-1", measured={"energy_j": 0.005}), device("device-2", failure="timeout")]
    result = summary(reached=False, in_time=False, limit="The channel binds.")
    page = Page(write_run(tmp_path, [line(number, devices) for number in range(1, 11)], result))
    assert "Did not reach 90% in 10 rounds" in page.text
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
    text = "_</svg><script>x</script> $\\frac$ {{ 7*7 }} 日本"
    lines = [line(1, [device("device-1", failure=text)], queues={text: 1.0})]
    result = summary(in_time=False, limit=text)
    page = Page(write_run(tmp_path, lines, result, {"policy.options.note": "<script>"}))
    assert "script" not in page.tags
    assert page.text.count(text) == 4  # The limit, the legend, the queue's peak and the failure.


def test_half_a_last_line_is_left_out_but_damage_is_named(tmp_path):
    log = write_run(tmp_path, two_devices(3)) / "rounds.jsonl"
    whole = log.read_bytes()
    log.write_bytes(whole[:-20])
    assert Digest(log, Devices()).rounds == 2
    log.write_bytes(whole.replace(b'"round": 2', b'"round": two'))
    with pytest.raises(InputError, match=r"rounds\.jsonl, line 2"):
        write_report(tmp_path)


def test_a_log_saved_by_a_windows_editor_reads_the_same(tmp_path):
    log = write_run(tmp_path, two_devices(3)) / "rounds.jsonl"
    clean = Digest(log, Devices())
    log.write_bytes(b"\xef\xbb\xbf" + log.read_bytes().rstrip().replace(b"\n", b"\r\n\r\n"))
    assert Digest(log, Devices()).spans == clean.spans


def test_another_folder_is_refused(tmp_path):
    with pytest.raises(InputError, match="not the folder of a run"):
        write_report(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_long_log_is_folded_without_losing_a_joule_or_a_spike(tmp_path):
    rounds = 3 * MAX_SPANS + 7
    lines = list(two_devices(rounds))
    lines[700]["latency_s"] = 9.0
    digest = Digest(write_run(tmp_path, lines) / "rounds.jsonl", Devices())
    assert len(digest.spans) <= MAX_SPANS
    assert digest.rounds == rounds
    assert np.sum([span.components_j for span in digest.spans]) == pytest.approx(0.012 * rounds)
    assert max(span.latency_max_s for span in digest.spans) == 9.0
    assert digest.cell_bits.sum(axis=1).tolist() == [2 * rounds, 0, 4 * rounds, 0, 0, 0, 0, 0, 0]


def test_memory_does_not_grow_with_the_rounds(tmp_path):
    peaks = []
    for rounds in (2 * MAX_SPANS, 20 * MAX_SPANS):
        log = write_run(tmp_path / str(rounds), two_devices(rounds)) / "rounds.jsonl"
        tracemalloc.start()
        Digest(log, Devices())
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
    digest = Digest(tmp_path / "rounds.jsonl", Devices())
    assert np.sum([span.components_j for span in digest.spans]) == pytest.approx(result.summary["energy_j"])
    assert "MSD against energy" in (tmp_path / "report.html").read_text(encoding="utf-8")
