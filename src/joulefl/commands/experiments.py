"""The commands compare, sweep and report."""

from pathlib import Path
from typing import Annotated

import typer

from joulefl.commands.options import ScenarioArgument, SetOption

app = typer.Typer()

_POLICIES = typer.Option(
    metavar="A,B", help="Built-in names, your own as file.py:Class, or tuned ones as DIR/best.toml."
)
Out = Annotated[
    Path, typer.Option(metavar="DIR", help="The folder. The same command resumes the runs in it.")
]
Seeds = Annotated[int, typer.Option(metavar="N", help="How many seeds to run.")]
FirstSeed = Annotated[int, typer.Option(metavar="N", help="The first of them.")]
Labels = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=TEXT", help="What to call a policy or a varied value. May be repeated."),
]
Jobs = Annotated[int | None, typer.Option(metavar="N", help="Runs at a time. Default: one for each core.")]
Ray = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster; auto finds it.")]


@app.command()
def compare(
    scenario: ScenarioArgument,
    policies: Annotated[list[str], _POLICIES],
    out: Out,
    seeds: Seeds = 10,
    first_seed: FirstSeed = 0,
    assignments: SetOption = None,
    label: Labels = None,
    jobs: Jobs = None,
    ray: Ray = None,
) -> None:
    """Run several policies on the same seeds, and report on them side by side."""
    sweep(scenario, [], out, policies, seeds, first_seed, assignments, label, jobs, ray)


@app.command()
def sweep(
    scenario: ScenarioArgument,
    vary: Annotated[
        list[str], typer.Option(metavar="KEY=A,B,C", help="A setting's values. May be repeated.")
    ],
    out: Out,
    policies: Annotated[list[str] | None, _POLICIES] = None,
    seeds: Seeds = 10,
    first_seed: FirstSeed = 0,
    assignments: SetOption = None,
    label: Labels = None,
    jobs: Jobs = None,
    ray: Ray = None,
) -> None:
    """Run every combination of some settings' values on the same seeds, and report on them."""
    from joulefl.core.loader import parse_overrides
    from joulefl.lab.sweep.plan import make_plan, parse_grid, parse_labels

    grid, overrides = parse_grid(policies or (), vary), parse_overrides(assignments or ())
    plan = make_plan(
        scenario, grid, overrides, range(first_seed, first_seed + seeds), parse_labels(label or ())
    )

    from joulefl.lab.sweep import run_plan, tables
    from joulefl.server.runs.folder import REPORT

    results = run_plan(plan, out, jobs, ray)
    for table in (tables.main_table(results), tables.bill_table(results)):
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        for first, *others in table:
            print(first.ljust(widths[0]), *map(str.rjust, others, widths[1:]), sep="  ")
        print()
    print(*tables.notes(results), *tables.verdicts(results), f"Report: {out / REPORT}", sep="\n")


@app.command()
def report(folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to report on.")]) -> None:
    """Rewrite the report of a run, a comparison or a sweep, finished or not."""
    from joulefl.lab.report import write_report

    print(write_report(folder))
