"""The commands tune and centralised: the two yardsticks of a federated run."""

from pathlib import Path
from typing import Annotated

import typer

from joulefl.commands.options import ScenarioArgument, SeedOption, SetOption, scenario_from

app = typer.Typer()


@app.command()
def tune(
    scenario: ScenarioArgument,
    policy: Annotated[
        str, typer.Option(metavar="NAME", help="fedavg, fedadam, fedprox, scaffold, fixed, oort or paper.")
    ],
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="The folder. The same command resumes the search.")
    ],
    trials: Annotated[int, typer.Option(metavar="N", help="Trials in all, earlier ones included.")] = 30,
    seeds: Annotated[int, typer.Option(metavar="N", help="The most seeds for a trial, from seed 0.")] = 3,
    codec: Annotated[bool, typer.Option("--codec", help="Search the codec and its bits too.")] = False,
    assignments: SetOption = None,
) -> None:
    """Search a rival's settings for the least energy to the target. What --set names is held."""
    from joulefl.core.loader import parse_overrides
    from joulefl.lab.tune import BEST, describe
    from joulefl.lab.tune import tune as search

    held = parse_overrides(assignments or ())
    best = search(scenario, policy, trials, out, overrides=held, seeds=range(seeds), codec=codec)
    print(f"Best of {best.trials} trials: {best.energy_j:.3g} J (modelled) in {best.time_s:.3g} s")
    print(describe(best.settings))
    print(f"Check it on a seed that it was not tuned on: joulefl run {out / BEST} --seed {max(seeds, 100)}")


@app.command()
def centralised(
    scenario: ScenarioArgument,
    steps: Annotated[int, typer.Option(metavar="N", help="Optimizer steps.")] = 4000,
    batch: Annotated[int, typer.Option(metavar="N", help="Samples in each step.")] = 64,
    learning_rate: Annotated[
        float | None, typer.Option(metavar="X", help="The peak step size. Default: the best of short trials.")
    ] = None,
    seed: SeedOption = None,
    assignments: SetOption = None,
) -> None:
    """Train on all devices' data pooled, in a plain torch loop: the score that federation can hope for."""
    from joulefl.lab.centralised import train_centrally

    result = train_centrally(scenario_from(scenario, assignments, seed), steps, batch, learning_rate)
    print(
        f"Test {result.metric}: {result.score:.4g} (step size {result.learning_rate:g}, step {result.step})"
    )
