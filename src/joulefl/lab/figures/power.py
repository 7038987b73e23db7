"""The figures of power against latency: the journal paper's 7 and the RIS paper's 2."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.axes import Axes

from joulefl.lab.figures.accuracy import RIS, cnn_setup
from joulefl.lab.figures.figure import Claim, PaperFigure, curves, last_part, plot
from joulefl.lab.figures.runs import Case, Runs, Settings, Setup
from joulefl.lab.plot_style import quantity

_LIMITS_S = (0.03, 0.05, 0.08)
_JOINT, _EQUAL_RATE = "Algorithm 2", "equal-rate"
_TARGETS = (0.8, 0.9)
#: The baselines that never look at the estimate need it only for the table.
_SELDOM = {"evaluation.every_rounds": 16}


def _points(runs: Runs, setup: Setup, cases: Sequence[Case]) -> pd.DataFrame:
    """Return a row for each case: its means over all rounds and seeds, and the accuracy that it ends at."""
    rounds = runs.play(setup, cases)
    groups = rounds.groupby(["label", "latency_limit_s"], sort=False)
    means = ["target", "latency_s", "power_w", "uplink_power_w", "devices", "freq_hz", "server_freq_hz"]
    sums = groups[["energy_j", "uplink_energy_j", "duration_s"]].sum()
    ends = last_part(rounds, 1 / 3).groupby(["label", "latency_limit_s"])["estimate"].mean()
    extra = {
        "energy_per_s_w": sums["energy_j"] / sums["duration_s"],
        "uplink_energy_per_s_w": sums["uplink_energy_j"] / sums["duration_s"],
        "accuracy": ends,
        "runs": groups["seed"].nunique(),
    }
    return groups[means].mean().assign(**extra).reset_index()


def _at_each_limit(label: str, settings: Settings) -> list[Case]:
    return [Case(label, {**settings, "targets.latency_s": limit_s}) for limit_s in _LIMITS_S]


def _equal_rate(runs: Runs, setup: Setup, joint: pd.DataFrame) -> pd.DataFrame:
    """Return equal-rate's points, at the mean clocks of the `joint` policy's, as the paper has it."""
    cases = [
        Case(
            _EQUAL_RATE,
            {
                "policy.name": _EQUAL_RATE,
                "targets.latency_s": point["latency_limit_s"],
                "policy.paper.fixed_freq_hz": float(f"{point['freq_hz']:.3g}"),
                "policy.paper.fixed_server_freq_hz": float(f"{point['server_freq_hz']:.3g}"),
            }
            | _SELDOM,
        )
        for point in joint.to_dict("records")
    ]
    return _points(runs, setup, cases)


def _below(table: pd.DataFrame, statement: str, lower: str, higher: str, column: str) -> Claim:
    """Check that the curve `lower` is below the curve `higher` at every latency limit."""
    values = table.pivot(index="latency_limit_s", columns="label", values=column)
    evidence = "; ".join(
        f"{quantity(limit_s, 's')}: {quantity(row[lower], 'W')} against {quantity(row[higher], 'W')}"
        for limit_s, row in values.to_dict("index").items()
    )
    return Claim(statement, bool((values[lower] < values[higher]).all()), evidence)


def _draw(table: pd.DataFrame, panels: Sequence[Axes], column: str, title: str, per_second: str) -> None:
    """Draw the papers' power, the energy really spent in a second, and the accuracy that it bought."""
    latency = ("latency_s", "Mean latency", "s")
    for axes, y in zip(
        panels, ((column, title, "W"), (per_second, "The same as energy a second", "W")), strict=False
    ):
        axes.set_yscale("log")
        plot(axes, table, latency, y, marker="o")
    plot(panels[2], table, latency, ("accuracy", "Accuracy in the last third", ""), marker="o")
    for axes in panels:
        axes.locator_params(axis="x", nbins=4)
    panels[0].figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=table["label"].nunique()
    )


def _baselines_table(runs: Runs, setup: Setup) -> pd.DataFrame:
    cases = [
        *_at_each_limit(_JOINT, {"policy.name": "paper"}),
        *_at_each_limit("random-joint", {"policy.name": "random-joint"}),
        *_at_each_limit("fixed-sb", {"policy.name": "fixed-sb"} | _SELDOM),
    ]
    table = _points(runs, setup, cases)
    return pd.concat([table, _equal_rate(runs, setup, table[table["label"] == _JOINT])])


def _draw_baselines(table: pd.DataFrame, panels: Sequence[Axes]) -> None:
    _draw(table, panels, "power_w", "Total power, by the paper's (25)", "energy_per_s_w")


def _baselines_claims(table: pd.DataFrame) -> list[Claim]:
    return [
        _below(table, f"Algorithm 2 takes less power than {label} at each latency", _JOINT, label, "power_w")
        for label, _ in curves(table)
        if label != _JOINT
    ]


def _surface_label(surface: bool, target: float) -> str:
    return f"{'RIS' if surface else 'No RIS'}, Ḡ = {target}"


def _surface_table(runs: Runs, setup: Setup) -> pd.DataFrame:
    cases = [
        case
        for target in _TARGETS
        for surface in (True, False)
        for case in _at_each_limit(
            _surface_label(surface, target),
            {"targets.accuracy": target} | ({} if surface else {"ris.count": 0}),
        )
    ]
    table = _points(runs, setup, cases)
    joint = table[table["label"] == _surface_label(True, _TARGETS[0])]
    return pd.concat([table, _equal_rate(runs, setup, joint)])


def _draw_surface(table: pd.DataFrame, panels: Sequence[Axes]) -> None:
    _draw(table, panels, "uplink_power_w", "Transmit power of the chosen", "uplink_energy_per_s_w")


def _surface_claims(table: pd.DataFrame) -> list[Claim]:
    loose, strict = (_surface_label(True, target) for target in _TARGETS)
    comparisons = [
        *(
            (
                f"The RIS lowers the transmit power at each latency, for Ḡ = {target}",
                _surface_label(True, target),
                _surface_label(False, target),
            )
            for target in _TARGETS
        ),
        ("With the RIS, the looser target takes less transmit power at each latency", loose, strict),
        ("With the RIS, Algorithm 2 takes less transmit power than equal-rate", loose, _EQUAL_RATE),
    ]
    return [_below(table, *comparison, "uplink_power_w") for comparison in comparisons]


FIGURES = {
    "journal-7": PaperFigure(
        "CNN: Algorithm 2 against its baselines",
        cnn_setup("mnist", {"run.rounds": 500}, quick_rounds=160),
        _baselines_table,
        3,
        _draw_baselines,
        _baselines_claims,
    ),
    "ris-2": PaperFigure(
        "CNN with and without a surface: transmit power",
        cnn_setup("mnist-ris", {**RIS, "run.rounds": 400}, quick_rounds=160),
        _surface_table,
        3,
        _draw_surface,
        _surface_claims,
    ),
}
