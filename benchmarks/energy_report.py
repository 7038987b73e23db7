"""The tables and the plot of the energy benchmark."""

from pathlib import Path

from energy_cases import CASES
from energy_tuning import Summaries
from matplotlib.figure import Figure

from joulefl.lab.outcome import Outcome, spent, summarise
from joulefl.lab.plot_style import COLOURS, LIMIT, styled, with_unit


def print_tables(by_case: dict[str, dict[str, Summaries]]) -> None:
    for name, groups in by_case.items():
        joule_j = summarise(groups["joule"]).energy_j.value
        rows = [{"Policy": label} | _cells(summarise(runs), joule_j) for label, runs in groups.items()]
        print(f"\n{CASES[name].title}\n")
        for cells in (rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)):
            print(f"| {' | '.join(cells)} |")


def _cells(outcome: Outcome, joule_j: float) -> dict[str, str]:
    return {
        "Energy (J)": str(outcome.energy_j),
        "Over `joule`": f"{outcome.energy_j.value / joule_j:.2f}",
        "Time (s)": str(outcome.time_s),
        "Reached": str(outcome.reached),
        "In time": str(outcome.in_time),
        "Mean latency (ms)": f"{1e3 * outcome.mean_latency_s.value:.1f}",
        "95th percentile": f"{1e3 * outcome.p95_latency_s.value:.0f}",
        "Final accuracy": f"{outcome.final.value:.4f}",
        "Validation (J)": f"{outcome.validation_energy_j.value:.3g}",
    }


def plot_headline(groups: dict[str, Summaries], path: Path) -> None:
    """Draw each seed and each mean. fedavg takes minutes, and is left out."""
    with styled():
        figure = Figure(figsize=(6.8, 3.6), layout="constrained")
        axes = figure.subplots()
        for label, colour in zip(("joule", "paper", "fixed", "oort"), COLOURS, strict=False):
            outcome = summarise(groups[label])
            axes.scatter(
                *zip(*map(spent, groups[label]), strict=True), s=14, color=colour, alpha=0.45, linewidths=0
            )
            mean = outcome.time_s.value, outcome.energy_j.value
            axes.scatter(
                *mean, s=70, color=colour, edgecolors="white", zorder=3, label=f"{label}: {mean[1]:.3g} J"
            )
        axes.axvline(3.0, label="time allowed", **LIMIT)
        axes.set(yscale="log", xlabel="Time to 90% on MNIST", ylabel="Modelled energy to 90%")
        with_unit(axes.xaxis, "s")
        with_unit(axes.yaxis, "J")
        figure.legend(loc="outside right center", title=f"Means of {len(groups['joule'])} seeds")
        figure.savefig(path)
