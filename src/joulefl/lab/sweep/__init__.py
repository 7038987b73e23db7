"""Compare policies, or sweep settings, on the same seeds: the same channels, data and initial weights."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from joulefl.core.errors import InputError
from joulefl.core.files import write_atomically
from joulefl.core.scenario import Scenario
from joulefl.lab.batch import Run, as_stored, kept_summary, require_same_tasks, run_on
from joulefl.lab.sweep.plan import MANIFEST, POLICY, Plan, make_plan
from joulefl.lab.sweep.results import Results, read_results
from joulefl.lab.workers import open_workers
from joulefl.server.runs.folder import SCENARIO, locked

log = logging.getLogger(__name__)


def compare(
    scenario: str | Path,
    policies: Sequence[str],
    *,
    out: str | Path,
    seeds: Sequence[int] = range(10),
    overrides: Mapping[str, Any] | None = None,
    labels: Mapping[str, str] | None = None,
    jobs: int | None = None,
    ray: str | None = None,
) -> Results:
    """Run each policy on each seed, at ``out/<policy>/<seed>/``. This is a `sweep` of `policy.name`."""
    return sweep(
        scenario,
        {POLICY: policies},
        out=out,
        seeds=seeds,
        overrides=overrides,
        labels=labels,
        jobs=jobs,
        ray=ray,
    )


def sweep(
    scenario: str | Path,
    vary: Mapping[str, Sequence[Any]],
    *,
    out: str | Path,
    seeds: Sequence[int] = range(10),
    overrides: Mapping[str, Any] | None = None,
    labels: Mapping[str, str] | None = None,
    jobs: int | None = None,
    ray: str | None = None,
) -> Results:
    """Run every combination of the values in `vary` on each seed, and write tables, figures and a report.

    Called again on the same folder, it keeps the finished runs and resumes the others.

    Args:
        scenario: A TOML file or a preset.
        vary: The values of each dotted key, such as ``{"devices.count": [5, 10, 20]}``.
        overrides: Settings that all the runs share.
        labels: What the tables and plots call a policy or another value, such as ``{"joule": "Ours"}``.
        jobs: Worker processes. The default is one for each core.
        ray: The address of a Ray cluster to use in their place.
    """
    return run_plan(make_plan(scenario, vary, overrides or {}, seeds, labels), Path(out), jobs, ray)


def run_plan(plan: Plan, out: Path, jobs: int | None = None, ray: str | None = None) -> Results:
    """Check the folder, the data and the plug-ins, and only then write and run anything."""
    if any(scenario.network.real for scenario in plan.scenarios):
        raise InputError("network.real needs real devices, and a comparison or a sweep only simulates")
    _check_folder(out)
    plan, earlier = _continued(plan, out.absolute())
    runs = plan.runs(out.absolute())
    left = [(scenario, folder) for scenario, folder in runs if not kept_summary(scenario, folder)]
    with open_workers(len(left), jobs, ray) as workers:
        require_same_tasks(workers, [*earlier, *runs])
        one_of_each = {folder.parent: scenario for scenario, folder in left}
        for _ in workers.each(_check_scenario, list(one_of_each.values())):
            pass
        with locked(out, "comparison or sweep"):
            write_atomically(
                out / MANIFEST, plan.manifest.model_dump_json(indent=2, exclude_none=True).encode()
            )
            try:
                run_on(workers, runs, checked=True)
            except KeyboardInterrupt:
                log.warning("Stopped. Finished runs are kept, and the same command goes on from here.")
                raise
            except Exception:
                _report(out)
                raise
            return _report(out)


def _report(out: Path) -> Results:
    from joulefl.lab.report.sweep import write_sweep_report

    results = read_results(out)
    write_sweep_report(results)
    return results


def _check_folder(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file, not a folder")
    if any(not entry.name.startswith(".") for entry in out.glob("*")) and not (out / MANIFEST).exists():
        raise InputError(f"{out} is not empty, and holds no comparison or sweep: choose another folder")


def _continued(plan: Plan, out: Path) -> tuple[Plan, list[Run]]:
    """Return the plan under the settings of the runs in `out`, and one such run of each variant.

    So a new seed never ends up beside seeds of another scenario, nor of other defaults.
    """
    scenarios, earlier = [], list[Run]()
    for variant, scenario in zip(plan.manifest.variants, plan.scenarios, strict=True):
        stored = next((out / variant.folder).glob(f"[0-9]*/{SCENARIO}"), None)
        if stored and stored.parent.name.isdecimal():
            run = as_stored(scenario.edited("run", seed=int(stored.parent.name)), stored.parent)
            earlier.append((run, stored.parent))
            scenario = run.edited("run", seed=scenario.run.seed)
        scenarios.append(scenario)
    manifest = plan.manifest.model_copy(update={"scenario": scenarios[0]})
    return replace(plan, manifest=manifest, scenarios=scenarios), earlier


def _check_scenario(scenario: Scenario) -> None:
    """Load the data, the trace and the plug-ins, in the worker that is about to need them."""
    from joulefl.server.loop import RunLoop

    RunLoop(scenario, None)
