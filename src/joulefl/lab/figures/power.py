"""The figures of power against latency: the journal paper's 7 and the RIS paper's 2."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.axes import Axes

from joulefl.lab.figures.accuracy import ACCURACY_TOLERANCE, RIS, cnn_setup
from joulefl.lab.figures.figure import STEADY_SHARE, Claim, PaperFigure, curves, last_part, plot
from joulefl.lab.figures.runs import Case, Runs, Settings, Setup
from joulefl.lab.plot_style import LIMIT, policy_colours, quantity

_LIMITS_S = (0.04, 0.05, 0.08)
_JOINT, _EQUAL_RATE = "Algorithm 2", "equal-rate"
_TARGETS = (0.8, 0.9)
#: The baselines that never look at the estimate need it only for the table.
_SELDOM = {"evaluation.every_rounds": 16}


def _points(runs: Runs, setup: Setup, cases: Sequence[Case]) -> pd.DataFrame:
    """Return a row for each seed of each case: its means in the steady state, and some over the whole run."""
    rounds, keys = runs.play(setup, cases), ["label", "latency_limit_s", "seed"]
    whole, steady = (rows.groupby(keys, sort=False) for rows in (rounds, last_part(rounds, STEADY_SHARE)))
    means = steady[["target", "estimate", "latency_s", "power_w", "uplink_power_w", "devices"]].mean()
    whole_means = whole[["power_w", "uplink_power_w", "freq_hz", "server_freq_hz"]].mean()
    return means.join(whole_means.add_prefix("whole_run_")).reset_index()


def _at_each_limit(label: str, settings: Settings) -> list[Case]:
    return [Case(label, {**settings, "targets.latency_s": limit_s}) for limit_s in _LIMITS_S]


def _equal_rate(runs: Runs, setup: Setup, joint: pd.DataFrame) -> pd.DataFrame:
    """Return equal-rate's points, each at the mean clocks of the `joint` policy's run, as in the paper."""
    cases = [
        Case(
            _EQUAL_RATE,
            {
                "policy.name": _EQUAL_RATE,
                "targets.latency_s": point["latency_limit_s"],
                "policy.paper.fixed_freq_hz": float(f"{point['whole_run_freq_hz']:.3g}"),
                "policy.paper.fixed_server_freq_hz": float(f"{point['whole_run_server_freq_hz']:.3g}"),
            }
            | _SELDOM,
            point["seed"],
        )
        for point in joint.to_dict("records")
    ]
    return _points(runs, setup, cases)


def _below(table: pd.DataFrame, statement: str, lower: str, higher: str, column: str) -> Claim:
    """Check that the curve `lower` is below the curve `higher` at every latency limit, on the seeds' mean.

    It must not owe that to a poorer model: its accuracy has to match its target, or else the other's.
    """
    seeds = table.set_index(["label", "latency_limit_s", "seed"]).sort_index()
    low, high = (seeds.loc[label].groupby("latency_limit_s").mean() for label in (lower, higher))
    accurate = low["estimate"] >= high["estimate"].clip(upper=low["target"]) - ACCURACY_TOLERANCE
    wins = seeds.loc[lower][column] < seeds.loc[higher][column]
    points = "; ".join(
        f"{quantity(low_w, 'W')} against {quantity(high_w, 'W')}"
        for low_w, high_w in zip(low[column], high[column], strict=True)
    )
    evidence = f"{points}. Lower in {wins.sum()} of {len(wins)} pairs of runs"
    if not accurate.all():
        evidence += ", but less accurate"
    return Claim(statement, bool((accurate & (low[column] < high[column])).all()), evidence)


def _draw(table: pd.DataFrame, panels: Sequence[Axes], column: str, title: str) -> None:
    """Draw the power in the steady state, the accuracy that it holds, and the power with the learning."""
    latency = ("latency_s", "Mean latency", "s")
    means = table.groupby(["label", "latency_limit_s"], sort=False).mean().reset_index()
    heights = (
        (column, f"{title}, steady", "W"),
        ("estimate", "Accuracy, steady", ""),
        (f"whole_run_{column}", f"{title}, whole run", "W"),
    )
    for axes, y in zip(panels, heights, strict=True):
        axes.set_yscale("log" if y[2] else "linear")
        plot(axes, means, latency, y, marker="o")
        axes.locator_params(axis="x", nbins=4)
    for target in means["target"].unique():
        panels[1].axhline(target, **LIMIT)
    panels[0].figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)


def _baselines_table(runs: Runs, setup: Setup) -> pd.DataFrame:
    cases = [
        *_at_each_limit(_JOINT, {"policy.name": "paper"}),
        *_at_each_limit("random-joint", {"policy.name": "random-joint"}),
        *_at_each_limit("fixed-sb", {"policy.name": "fixed-sb"} | _SELDOM),
    ]
    table = _points(runs, setup, cases)
    return pd.concat([table, _equal_rate(runs, setup, table[table["label"] == _JOINT])])


def _draw_baselines(table: pd.DataFrame, panels: Sequence[Axes]) -> None:
    colours = policy_colours(table["label"].replace(_JOINT, "paper"))
    for axes in panels:
        axes.set_prop_cycle(color=list(colours.values()))
    _draw(table, panels, "power_w", "Total power")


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
    _draw(table, panels, "uplink_power_w", "Transmit power")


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
    # The paper does not say whether its mean counts the learning, which is where the targets differ most.
    whole = "With the RIS and the learning counted, the looser target takes less transmit power"
    return [
        *(_below(table, *comparison, "uplink_power_w") for comparison in comparisons),
        _below(table, whole, loose, strict, "whole_run_uplink_power_w"),
    ]


FIGURES = {
    "journal-7": PaperFigure(
        "CNN: Algorithm 2 against its baselines",
        cnn_setup("mnist", {}),
        _baselines_table,
        3,
        _draw_baselines,
        _baselines_claims,
    ),
    "ris-2": PaperFigure(
        "CNN with and without a surface: transmit power",
        cnn_setup("mnist-ris", {**RIS, "run.rounds": 1500}),  # At 0.9, Q takes 1,000 rounds to drain.
        _surface_table,
        3,
        _draw_surface,
        _surface_claims,
    ),
}
