"""The command reproduce."""

from typing import Annotated

import typer

from joulefl.commands.experiments import Jobs, Out
from joulefl.commands.options import SetOption
from joulefl.core.errors import InputError

app = typer.Typer()

#: Listed here too, so that a wrong name is refused without loading the plotting libraries.
NAMES = (*(f"journal-{number}" for number in range(2, 9)), "ris-1", "ris-2")
_FIGURES = typer.Argument(metavar="[FIGURE]...", help="journal-2 to journal-8, ris-1, ris-2. Default: all.")
_RUNS = typer.Option(
    metavar="N", min=1, max=10_000, help="Seeds for each curve, in the place of the papers'."
)


@app.command()
def reproduce(
    out: Out,
    figures: Annotated[list[str] | None, _FIGURES] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="One seed for most curves: minutes, not hours.")
    ] = False,
    runs: Annotated[int | None, _RUNS] = None,
    assignments: SetOption = None,
    jobs: Jobs = None,
) -> None:
    """Draw the papers' figures, as .png, .pdf and .csv, and check what the papers claim of them."""
    from joulefl.core.loader import load_scenario, parse_overrides

    names = list(dict.fromkeys(name.strip().lower().replace("_", "-") for name in figures or NAMES))
    for name in names:
        if name not in NAMES:
            raise InputError(f"{name}: no such figure. The figures are {', '.join(NAMES)}")
    if out.exists() and not out.is_dir():
        raise InputError(f"--out {out}: not a folder")
    overrides = parse_overrides(assignments or ())
    load_scenario("mnist-drift" if names == ["journal-8"] else "mnist", overrides)

    from joulefl.lab.figures import reproduce as reproduce_figures

    for name, claims in reproduce_figures(
        names, out, quick=quick, overrides=overrides, count=runs, jobs=jobs
    ):
        for claim in claims:
            print(f"  {'held  ' if claim.held else 'FAILED'} {claim.statement}\n         {claim.evidence}")
        print(f"  {out / name}.png", flush=True)
