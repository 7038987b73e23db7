"""Figures 2 to 4 of the journal paper: Algorithm 1 on federated LMS."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from joulefl.allocator.paper.algorithm1 import DEFAULT_RATE
from joulefl.lab.figures.figure import (
    LATENCY_TOLERANCE,
    Claim,
    PaperFigure,
    by_round,
    curves,
    falls,
    last_part,
    latency_claim,
    listed,
    plot,
    plot_limits,
)
from joulefl.lab.figures.runs import DOWNLINK, Case, Runs, Setup
from joulefl.lab.plot_style import LIMIT, with_unit

#: The targets in dB, from the loosest, each with the steady value of Q/V and a step of Q that suits V = 1.
_TARGETS = {-20.0: (0.07, 0.35), -30.0: (1.7, 85.0), -40.0: (4.0, 1500.0)}
_V = (0.01, 0.03, 0.1, 0.3, 1.0)
#: Powers this near each other count as level.
_POWER_TOLERANCE = 0.02

_CURVES = Setup("lms", runs=50, quick_runs=5, settings=DOWNLINK)
# V has an effect only against constant steps, which the paper also sets by hand.
_TRADE_OFF = Setup(
    "lms",
    runs=50,
    quick_runs=1,
    settings={
        **DOWNLINK,
        "policy.paper.step_z": 50.0,
        "policy.paper.step_y": 130.0,
        "evaluation.every_rounds": 0,
        "run.rounds": 750,
    },
)


def _label(msd_db: float) -> str:
    return f"{msd_db:g} dB".replace("-", "−")


def _play_targets(runs: Runs, setup: Setup) -> pd.DataFrame:
    return runs.play(setup, [Case(_label(target), {"targets.msd_db": target}) for target in _TARGETS])


def _learning_table(runs: Runs, setup: Setup) -> pd.DataFrame:
    rounds = _play_targets(runs, setup)
    table = by_round(rounds.assign(msd=10 ** (rounds["msd_db"] / 10)), ["msd", "devices"])
    rate = runs.scenario(setup, {}).targets.rate or DEFAULT_RATE
    return table.assign(msd_db=10 * np.log10(table["msd"]), rate_target=rate)


def _draw_learning(table: pd.DataFrame, panels: Sequence[Axes]) -> None:
    plot(
        panels[0],
        table.dropna(subset="msd"),
        ("round", "Round", ""),
        ("msd_db", "Mean-square deviation (dB)", ""),
    )
    plot_limits(panels[0], table, "target")
    panels[0].legend(title="Target")


def _learning_claims(table: pd.DataFrame) -> list[Claim]:
    rows = {}
    for label, curve in curves(table.dropna(subset="msd")):
        steady = last_part(curve, 0.25)["msd"].mean()
        # Until it nears its floor, the deviation's distance from the floor shrinks by α in each round.
        early = curve[(curve["msd"] > 10 * steady).cummin()]
        slope = np.polyfit(early["round"], np.log(early["msd"] - steady), 1)[0] if len(early) > 1 else np.nan
        steady_db, rate = 10 * np.log10(steady), np.exp(slope)
        rate_error = (1 - rate) / (1 - curve["rate_target"].iloc[0]) - 1
        rows[label] = steady_db, steady_db - curve["target"].iloc[-1], rate, rate_error
    found = pd.DataFrame(rows, index=["steady_db", "miss_db", "rate", "rate_error"]).T
    return [
        Claim(
            "The deviation settles on each target, within 1 dB",
            bool(len(found) and (found["miss_db"].abs() <= 1).all()),
            listed(found["steady_db"], "{:.1f} dB"),
        ),
        Claim(
            "It converges at the rate asked for: 1 − α is within 10% of 1 − ᾱ",
            bool(len(found) and (found["rate_error"].abs() <= 0.1).all()),
            listed(found["rate"], "{:.4f}"),
        ),
        latency_claim(table),
    ]


def _bits_table(runs: Runs, setup: Setup) -> pd.DataFrame:
    uploads = _play_targets(runs, setup)[["label", "bits"]].explode("bits").dropna().astype({"bits": float})
    shares = pd.crosstab(uploads["label"], uploads["bits"], normalize="index")
    return shares.loc[uploads["label"].unique()].stack().rename("share").reset_index()


def _draw_bits(table: pd.DataFrame, panels: Sequence[Axes]) -> None:
    widths, thickness = table["bits"].unique(), 0.8 / table["label"].nunique()
    for index, (label, rows) in enumerate(curves(table)):
        left = np.arange(len(widths)) - 0.4 + index * thickness
        panels[0].bar(left, 100 * rows["share"], thickness, align="edge", label=label)
    panels[0].set_xticks(range(len(widths)), [f"{width:g}" for width in widths])
    panels[0].set(xlabel="Bits a weight", ylabel="Share of uploads (%)")
    panels[0].legend(title="Target")


def _bits_claims(table: pd.DataFrame) -> list[Claim]:
    mean_bits = (table["bits"] * table["share"]).groupby(table["label"], sort=False).sum()
    return [Claim("A stricter target takes more bits", falls(-mean_bits), listed(mean_bits, "{:.2f} bits"))]


def _trade_off_table(runs: Runs, setup: Setup) -> pd.DataFrame:
    cases = [
        Case(
            _label(target),
            {
                "targets.msd_db": target,
                "policy.paper.v": v,
                "policy.paper.start_q": v * steady_q,
                "policy.paper.step_q": step_q,
            },
        )
        for target, (steady_q, step_q) in _TARGETS.items()
        for v in _V
    ]
    rounds = last_part(runs.play(setup, cases), 0.5)  # The queues settle slowly at a large V.
    rounds = rounds.assign(v=[cases[case].settings["policy.paper.v"] for case in rounds["case"]])
    columns = ["latency_s", "latency_limit_s", "uplink_power_w", "local_power_w", "server_power_w", "power_w"]
    groups = rounds.groupby(["label", "v"], sort=False)
    return groups[columns].mean().assign(runs=groups["seed"].nunique()).reset_index()


def _draw_trade_off(table: pd.DataFrame, panels: Sequence[Axes]) -> None:
    latency = ("latency_s", "Mean latency", "s")
    plot(panels[0], table, ("uplink_power_w", "Transmit power", "W"), latency, marker="o")
    panels[0].locator_params(axis="x", nbins=4)
    panels[0].axhline(table["latency_limit_s"].max(), **LIMIT)
    panels[0].set_ylim(0, 1.25 * table[["latency_s", "latency_limit_s"]].max().max())
    panels[0].legend(title="Target")
    for axes, column, title in zip(
        panels[1:],
        ("local_power_w", "server_power_w"),
        ("Devices' CPU power", "Server's CPU power"),
        strict=True,
    ):
        axes.set(xscale="log", yscale="log")
        plot(axes, table, ("v", "V", ""), (column, title, "W"), marker="o")
        with_unit(axes.yaxis, "W")


def _falls_to_a_limit(power_w: pd.Series) -> bool:
    """Return whether the power falls, and never climbs back from its lowest so far, within the tolerance."""
    highest_w = (1 + _POWER_TOLERANCE) * power_w.cummin()
    return bool((power_w <= highest_w).all() and power_w.iloc[0] > highest_w.iloc[-1])


def _trade_off_claims(table: pd.DataFrame) -> list[Claim]:
    label, strictest = list(curves(table))[-1]
    claims = [
        Claim(
            f"{name} falls to a limit as V grows, at {label}",
            _falls_to_a_limit(strictest[column]),
            " → ".join(f"{1e3 * watts:.3g}" for watts in strictest[column]) + " mW",
        )
        for column, name in (
            ("power_w", "Total power"),
            ("uplink_power_w", "Transmit power"),
            ("local_power_w", "The devices' CPU power"),
            ("server_power_w", "The server's CPU power"),
        )
    ]
    largest = table[table["v"] == table["v"].max()].set_index("label")
    worst = (table["latency_s"] / table["latency_limit_s"]).max()
    return [
        *claims,
        Claim(
            "A stricter target takes more transmit power, at the largest V",
            falls(-largest["uplink_power_w"]),
            listed(1e3 * largest["uplink_power_w"], "{:.3g} mW"),
        ),
        Claim(
            "The mean latency keeps its limit at every V, within 5%",
            bool(worst <= 1 + LATENCY_TOLERANCE),
            f"{1e3 * table['latency_s'].min():.1f} to {1e3 * table['latency_s'].max():.1f} ms",
        ),
    ]


FIGURES = {
    "journal-2": PaperFigure(
        "LMS learning curves", _CURVES, _learning_table, 1, _draw_learning, _learning_claims
    ),
    "journal-3": PaperFigure("LMS: the bits chosen", _CURVES, _bits_table, 1, _draw_bits, _bits_claims),
    "journal-4": PaperFigure(
        "LMS: power against V", _TRADE_OFF, _trade_off_table, 3, _draw_trade_off, _trade_off_claims
    ),
}
