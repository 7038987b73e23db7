"""The figures of the CNN's accuracy over time: the journal paper's 5, 6 and 8, and the RIS paper's 1."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.axes import Axes

from joulefl.lab.figures.figure import (
    STEADY_SHARE,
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
from joulefl.lab.figures.runs import DOWNLINK, Case, Runs, Settings, Setup

#: The papers' own settings: the greedy searches, a fixed range, and plain Adam on the sum of the gradients.
_PAPERS: Settings = {
    **DOWNLINK,
    "task.factory": "joulefl.lab.figures.task:make_task",
    "channel.path_loss": "umi-los",  # Without a line of sight, the baselines' nine could not all send.
    "policy.name": "paper",
    "policy.paper.solver": "greedy",
    "policy.paper.samples_guess": 500.0,
    "codec.range": 25.0,
    "codec.charge_cycles": False,
    "codec.charge_headers": False,
    "server.cycles_per_gradient": 1e6,
    "devices.cycles_per_sample": 1e7,
    "optimizer.name": "adam",
    "optimizer.learning_rate": 0.008,
    "optimizer.momentum": 0.9,
    "optimizer.second_moment": 0.99,
    "optimizer.warmup_steps": 0,
    "optimizer.decay_steps": 0,
    "task.blend_norms": False,
    "optimizer.combine": "sum",
    "optimizer.average": 0.0,
    "targets.accuracy": 0.8,
    "targets.rate": 0.2,
    "run.rounds": 600,
    "run.stop_at_target": False,
    "optimizer.robust": False,
    "evaluation.source": "server",
    "evaluation.every_rounds": 4,
    "evaluation.validation_samples": 256,
    "evaluation.test_samples": 1,  # The figures show the estimate, as the papers' do.
}
RIS: Settings = {
    "optimizer.learning_rate": 0.001,
    "ris.search": "greedy",
    "channel.path_loss": "umi-nlos",  # As in the preset: a surface is for links that lack a line of sight.
    "codec.charge_downlink": False,  # The RIS paper's latency, its (6), has no downlink.
}

#: An accuracy this near its target counts as on it.
ACCURACY_TOLERANCE = 0.03
_ROUND = ("round", "Round", "")
_ACCURACY = ("estimate", "Estimated accuracy", "")
#: Rounds in the running means that are drawn and searched.
_SMOOTHING = 12


def cnn_setup(preset: str, settings: Settings) -> Setup:
    """Return a CNN experiment. The only count of runs that the papers give for one is Figure 8's ten."""
    return Setup(preset, runs=10, quick_runs=1, settings={**_PAPERS, **settings})


def _table(runs: Runs, setup: Setup, cases: Sequence[Case]) -> pd.DataFrame:
    return by_round(runs.play(setup, cases), ["estimate", "uplink_power_w", "power_w"])


def _smoothed(table: pd.DataFrame, column: str) -> pd.DataFrame:
    groups = table.groupby("label", sort=False)[column]
    means = groups.transform(lambda values: values.rolling(_SMOOTHING, min_periods=1, center=True).mean())
    return table.assign(**{column: means})


def _draw(table: pd.DataFrame, panels: Sequence[Axes]) -> None:
    """Draw the accuracy, and on further panels the latency and the transmit power."""
    plot(panels[0], table.dropna(subset="estimate"), _ROUND, _ACCURACY)
    plot_limits(panels[0], table, "target")
    if table["label"].nunique() > 1:
        panels[0].legend(loc="lower right")
    others = ("latency_s", "Latency", "s"), ("uplink_power_w", "Transmit power", "W")
    for axes, (column, title, unit) in zip(panels[1:], others, strict=False):
        plot(axes, _smoothed(table, column), _ROUND, (column, f"{title}, smoothed", unit))
        axes.set_ylim(bottom=0)
    if len(panels) > 1:
        plot_limits(panels[1], table, "latency_limit_s")


def _rounds_to_target(rows: pd.DataFrame) -> float:
    """Return the rounds until the running mean of the estimate is within the tolerance of the target."""
    mean = rows["estimate"].rolling(_SMOOTHING, min_periods=1).mean()
    arrived = rows["round"][mean >= rows["target"] - ACCURACY_TOLERANCE]
    return float(arrived.min() - rows["round"].min() + 1)


def _holds(parts: dict[str, pd.DataFrame]) -> list[Claim]:
    """Check the estimate over the last third of each part against its target, from below and from above."""
    columns = ["estimate", "target"]
    ends = pd.DataFrame({name: last_part(rows, STEADY_SHARE)[columns].mean() for name, rows in parts.items()})
    excess, evidence = ends.loc["estimate"] - ends.loc["target"], listed(ends.loc["estimate"], "{:.3f}")
    kept, close = (excess >= -ACCURACY_TOLERANCE).all(), (excess <= ACCURACY_TOLERANCE).all()
    return [
        Claim(
            f"The accuracy holds its target, or ends at most {ACCURACY_TOLERANCE} short", bool(kept), evidence
        ),
        Claim(f"It ends at most {ACCURACY_TOLERANCE} above its target", bool(close), evidence),
    ]


def _speed_claim(parts: dict[str, pd.DataFrame]) -> Claim:
    rounds = pd.Series({label: _rounds_to_target(rows) for label, rows in parts.items()})
    took = rounds.map(lambda count: "not within the run" if pd.isna(count) else f"{count:.0f} rounds")
    return Claim("A higher ᾱ reaches the target sooner", falls(rounds), listed(took, "{}"))


def _stages(rows: pd.DataFrame, column: str) -> list[pd.DataFrame]:
    """Split rows wherever `column` changes."""
    return [part for _, part in rows.groupby((rows[column] != rows[column].shift()).cumsum())]


def _arrives(statement: str, rows: pd.DataFrame) -> Claim:
    """Check that the estimate meets its target over the last third. Being above it is no failure."""
    rounds, end = _rounds_to_target(rows), last_part(rows, STEADY_SHARE)[["estimate", "target"]].mean()
    took = "it never gets there" if pd.isna(rounds) else f"it takes {rounds:.0f} rounds"
    held = bool(end["estimate"] >= end["target"] - ACCURACY_TOLERANCE)
    return Claim(statement, held, f"{took}, and ends at {end['estimate']:.3f} for {end['target']:g}")


def _rates_table(runs: Runs, setup: Setup) -> pd.DataFrame:
    return _table(runs, setup, [Case(f"ᾱ = {rate}", {"targets.rate": rate}) for rate in (0.05, 0.1, 0.2)])


def _rates_claims(table: pd.DataFrame) -> list[Claim]:
    parts = dict(curves(table))
    return [_speed_claim(parts), *_holds(parts), latency_claim(table)]


def _targets_table(runs: Runs, setup: Setup) -> pd.DataFrame:
    return _table(runs, setup, [Case(f"Ḡ = {target}", {"targets.accuracy": target}) for target in (0.8, 0.9)])


def _targets_claims(table: pd.DataFrame) -> list[Claim]:
    parts = dict(curves(table))
    steady_w = pd.Series(
        {label: last_part(rows, STEADY_SHARE)["uplink_power_w"].mean() for label, rows in parts.items()}
    )
    return [
        *_holds(parts),
        latency_claim(table),
        Claim(
            "In the steady state, the looser target takes less transmit power",
            falls(-steady_w),
            listed(1e3 * steady_w, "{:.3g} mW"),
        ),
    ]


def _drift_table(runs: Runs, setup: Setup) -> pd.DataFrame:
    table, scenario = _table(runs, setup, [Case("Algorithm 2", {})]), runs.scenario(setup, {})
    classes = (scenario.changed("classes", number, scenario.task.classes) for number in table["round"])
    return table.assign(classes=[" ".join(map(str, digits)) or "all" for digits in classes])


def _drift_claims(table: pd.DataFrame) -> list[Claim]:
    claims = []
    for index, same_classes in enumerate(_stages(table, "classes")):
        first, *later = _stages(same_classes, "target")
        start = (
            "It recovers from the swap of classes" if index else "It learns the first classes to the target"
        )
        claims += [
            _arrives(start, first),
            *(_arrives("It follows the raised target", rows) for rows in later),
        ]
    return [*claims, latency_claim(table)]


def _ris_table(runs: Runs, setup: Setup) -> pd.DataFrame:
    raised = {"changes": [{"round": 210, "accuracy": 0.9}]}
    cases = [Case("ᾱ = 0.1", {"targets.rate": 0.1} | raised), Case("ᾱ = 0.2", {"targets.rate": 0.2})]
    return _table(runs, setup, cases)


def _ris_claims(table: pd.DataFrame) -> list[Claim]:
    stages = {label: _stages(rows, "target") for label, rows in curves(table)}
    firsts = {label: parts[0] for label, parts in stages.items()}
    raised = [
        _arrives("It follows the raised target", rows) for parts in stages.values() for rows in parts[1:]
    ]
    return [
        _speed_claim(firsts),
        *_holds(firsts),
        *raised,
        latency_claim(table),
    ]


FIGURES = {
    "journal-5": PaperFigure(
        "CNN: accuracy at three convergence rates",
        cnn_setup("mnist", {"policy.paper.batches": [1, 3, 7, 14]}),
        _rates_table,
        1,
        _draw,
        _rates_claims,
    ),
    "journal-6": PaperFigure(
        "CNN: two accuracy targets",
        cnn_setup("mnist", {}),
        _targets_table,
        3,
        _draw,
        _targets_claims,
    ),
    "journal-8": PaperFigure(
        "CNN: a swap of classes, then a higher target",
        cnn_setup("mnist-drift", {}),
        _drift_table,
        1,
        _draw,
        _drift_claims,
    ),
    "ris-1": PaperFigure(
        "CNN with a surface: accuracy and latency",
        cnn_setup("mnist-ris", RIS),
        _ris_table,
        2,
        _draw,
        _ris_claims,
    ),
}
