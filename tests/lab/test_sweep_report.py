"""The tables, verdicts and figures of a comparison or a sweep, from runs written by hand."""

import csv
import re
import shutil

import pytest
from checkout import ROOT, call
from made_up_runs import BEST, MISSED, ODD_TEXT, summary, write_sweep
from pages import Page

from joulefl.lab.plot_style import policy_colours
from joulefl.lab.print_style import latex_table, latex_text
from joulefl.lab.report.sweep_plots import row_colours
from joulefl.lab.sweep import tables
from joulefl.lab.sweep.results import read_results

TWO = {"policy.name": ["joule", "fedavg"]}


def costing(*energies_j):
    return [summary(energy_to_target_j=energy_j) for energy_j in energies_j]


def column(results, heading):
    headings, *rows = tables.main_table(results)
    return [row[headings.index(heading)] for row in rows]


def test_pairing_finds_a_ratio_that_the_spread_of_the_seeds_hides(tmp_path):
    results = write_sweep(tmp_path, TWO, [costing(1, 10, 100), costing(2, 20, 200)], {"Joule": "Ours"})
    assert column(results, "Policy") == ["Ours", "fedavg"]
    assert column(results, "Ratio") == ["1.00", "2.00 [2.00, 2.00]"]
    assert tables.verdicts(results) == [
        "Ours takes the least energy of the rows that always reached the target: 37.0 J in 1.50 s."
    ]


def test_a_lead_that_the_seeds_do_not_bear_out_is_called_so(tmp_path):
    results = write_sweep(tmp_path, TWO, [costing(1, 3, 2), costing(3, 1, 2.5)])
    assert "These seeds do not tell it from “fedavg”." in tables.verdicts(results)[0]


def test_a_row_that_missed_does_not_win_by_being_cheap(tmp_path):
    results = write_sweep(tmp_path, TWO, [costing(8), [summary(**MISSED)]])
    assert tables.verdicts(results)[0].startswith("joule takes the least")
    assert column(results, "Ratio") == ["1.00", "≥ 0.500"]
    assert "the cheapest row that always reached the target" in " ".join(tables.notes(results))


def test_a_plug_in_is_named_by_its_class_where_that_is_enough(tmp_path):
    grid = {"policy.name": ["far/away/from/here/in/a/long/path.py:Mine", "a.py:Twin", "b.py:Twin"]}
    results = write_sweep(tmp_path, grid, [costing(1), costing(2), costing(3)])
    assert column(results, "Policy") == ["Mine", "a.py:Twin", "b.py:Twin"]


@pytest.mark.parametrize(
    "grid",
    [{"targets.accuracy": [0.5, 0.9]}, {"devices.count": [3, 9]}, {"codec.charge_downlink": [False, True]}],
)
def test_no_winner_is_named_across_different_problems(tmp_path, grid):
    results = write_sweep(tmp_path, grid, [costing(1, 1), costing(9, 9)])
    assert tables.verdicts(results) == [
        f"Rows that differ in {next(iter(grid))} are different problems: none wins over another."
    ]
    assert "Ratio" not in tables.main_table(results)[0]


def test_each_problem_has_its_own_leader_and_a_policy_keeps_its_colour(tmp_path):
    grid = TWO | {"devices.count": [3, 9]}
    results = write_sweep(tmp_path, grid, [costing(1), costing(30), costing(2), costing(10)])
    assert column(results, "Ratio") == ["1.00", "3.00", "2.00", "1.00"]
    assert [verdict.partition(" takes")[0] for verdict in tables.verdicts(results)[1:]] == [
        "With count 3: joule",
        "With count 9: fedavg",
    ]
    colours = policy_colours(["fedavg", "paper", "joule"])
    assert list(row_colours(results).values()) == [colours["joule"]] * 2 + [colours["fedavg"]] * 2


def test_runs_that_ask_for_the_best_model_are_ranked_by_their_metric(tmp_path):
    def erring(*errors):
        return [summary(**BEST, metric="MAE", higher_is_better=False, test_accuracy=e) for e in errors]

    results = write_sweep(tmp_path, TWO, [erring(0.5, 0.7), erring(0.3, 0.5)])
    assert tables.verdicts(results) == ["fedavg has the best mean score, 0.400, on 4.00 J in 2.00 s."]
    assert column(results, "Stopped by") == ["plateau 2"] * 2
    assert not Page(tmp_path).lacks("Final MAE against energy", "Test MAE (lower is better)")


def test_partial_scores_and_faulty_devices_are_noted(tmp_path):
    faulty = summary(devices={"device-1": {"suspect": True}})
    notes = tables.notes(write_sweep(tmp_path, TWO, [[summary(coverage=0.5)], [faulty]]))
    assert notes[-2:] == [
        "Some scores cover only a part of the devices, in “joule”.",
        "Devices were named as faulty, in “fedavg”.",
    ]


def test_a_comparison_of_format_1_says_what_its_bill_lacks(tmp_path):
    folder = shutil.copytree(ROOT / "tests/data/format-1/comparison", tmp_path / "old")
    assert "Format 1 did not record tests on the devices" in tables.notes(read_results(folder))[-1]


@pytest.mark.filterwarnings("ignore:Glyph")
def test_figures_are_a_column_wide_and_a_label_stays_text_everywhere(tmp_path):
    write_sweep(tmp_path, TWO, [costing(1, 2), costing(3, 5)], {"joule": ODD_TEXT, "fedavg": "=1+1"})
    (tmp_path / "figures").mkdir()
    for name in ("energy-against-devices.count.pdf", "mine.pdf"):
        (tmp_path / "figures" / name).touch()
    page = Page(tmp_path)

    assert "script" not in page.tags
    assert f"{ODD_TEXT} =1+1" in page.text  # A legend.
    assert f"1 {ODD_TEXT} codec entropy 2/2" in page.text
    with (tmp_path / "results.csv").open(encoding="utf-8", newline="") as file:
        assert [row["label"] for row in csv.DictReader(file)] == [ODD_TEXT, "'=1+1"]
    assert f"{latex_text(ODD_TEXT)} & 2/2" in (tmp_path / "results.tex").read_text(encoding="utf-8")

    figures = {path.stem: path.read_bytes() for path in (tmp_path / "figures").iterdir()}
    assert figures.pop("mine") == b""
    assert figures.keys() == {"energy-against-time", "learning-against-energy", "parts-against-rows"}
    for pdf in figures.values():
        assert re.search(rb"/MediaBox \[ 0 0 (\S+)", pdf)[1] == b"252"  # Points: 3.5 inches.
        assert b"/Type3" not in pdf


def test_latex_gets_no_command_from_a_users_text():
    assert latex_text(r"\input{x} 5% a_b") == r"\textbackslash{}input\{x\} 5\% a\_b"
    table = latex_table([["a"], ["[b"]], notes=["one\n\\input{x}"])
    assert "% one \\input{x}\n" in table
    assert "\n{[}b \\\\\n" in table


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_table_compiles(tmp_path):
    labels = {"joule": "".join(map(chr, range(33, 127))), "fedavg": "[é]"}
    tables.write_tables(write_sweep(tmp_path, TWO, [costing(1, 2), [summary(**MISSED)] * 2], labels))
    paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{results}\end{document}"
    (tmp_path / "paper.tex").write_text(paper)
    assert "Output written" in call("pdflatex", "-interaction=nonstopmode", "paper.tex", cwd=tmp_path)
