"""Validate `solve` and `reference` on seeded random problems with independent solutions.

Each finished call is appended to a CSV file, and a run skips the calls that the file already has. So an interrupted run
resumes, and runs over different seeds can share one file. By default the file is in .cache/trust/, under a digest of
the source code, so that a change of the code invalidates every row. --publish rewrites the suite's CSV file and figure
in docs/.
"""

import argparse
import fcntl
import hashlib
import math
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import pandas as pd

import stfe
from stfe.lab import store, validation
from stfe.lab.table import Table
from stfe.lab.validation import random_problems
from stfe.spectral.field import Field
from stfe.visualization.style import create_panels

REFERENCE_TIME_FACTOR = 2  # the timeout of a reference that is used for scoring, as a multiple of --max-seconds
REFERENCE_PARAMETER_SAMPLE_COUNT = 2  # the ends of a parameter range, besides the values around its threshold
FALSE_DIAGNOSES = (stfe.FailureReason.BLOW_UP, stfe.FailureReason.ILL_POSED)  # no case blows up or is ill-posed
SOLVERS = ("solve", "reference")

type Row = dict[str, Any]


@dataclass(frozen=True)
class Suite:
    """A generator of problems, with the defaults of the command line for it."""

    first_seed: int  # choose new seeds whenever a solver has been tuned to these
    seed_count: int
    max_seconds: float
    file_stem: str  # of the published files
    generate_case: Callable[[int], validation.ValidationCase] | None = None  # None if `reference` is the true solution
    schedule: validation.Schedule | None = None


SUITES = {
    "exact": Suite(5000, 200, 150.0, "trust", validation.generate_case, validation.SCHEDULE),
    "systems": Suite(6100, 60, 120.0, "trust_systems", validation.generate_system_case, validation.SYSTEM_SCHEDULE),
    "reference": Suite(400, 60, 150.0, "trust_reference"),
}


def compute_source_digest() -> str:
    """Return a digest of the package and of this script."""
    paths = [*sorted(Path(stfe.__file__).parent.rglob("*.py")), Path(__file__)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]


def run_trial(suite: Suite, max_seconds: float, seed: int, solver: str) -> Row:
    """Measure the row of one solver on one case."""
    if suite.generate_case is None:
        return {"seed": seed, "solver": solver} | measure_against_reference(seed, max_seconds)
    return {"seed": seed, "solver": solver} | measure_against_exact(suite.generate_case(seed), solver, max_seconds)


def print_row(row: Row) -> None:
    """Print `row` on one line, with a mark if its error is above `tol`."""
    cells = [f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}" for name, value in row.items()]
    if row["error"] > row["tol"]:
        cells.append("ABOVE TOL")
    print(*cells, flush=True)


def append_row(path: Path, row: Row) -> None:
    """Append `row` to the CSV file `path`, after the header if the file is empty. Other processes may do the same."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8", newline="") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(pd.DataFrame([row]).to_csv(index=False, header=path.stat().st_size == 0))


def read_rows(path: Path) -> dict[tuple[int, str], Row]:
    """Return the rows of the CSV file `path` by seed and solver; none if it does not exist."""
    if not path.exists() or not path.stat().st_size:
        return {}
    text_columns = dict.fromkeys(("variant", "reason", "message"), str)
    return {(row["seed"], row["solver"]): row for row in pd.read_csv(path, converters=text_columns).to_dict("records")}


def collect_trials(arguments: argparse.Namespace) -> pd.DataFrame:
    """Measure the selected calls that `arguments.csv` lacks, and return the rows of all selected calls."""
    tasks = [(seed, solver) for seed in arguments.seeds for solver in arguments.solvers]
    finished_rows = read_rows(arguments.csv)
    run = partial(run_trial, SUITES[arguments.suite], arguments.max_seconds)
    executor = ProcessPoolExecutor(arguments.jobs, get_context("spawn"))
    try:
        for future in as_completed([executor.submit(run, *task) for task in tasks if task not in finished_rows]):
            append_row(arguments.csv, future.result())
            print_row(future.result())
    finally:
        executor.shutdown(cancel_futures=True)
    finished_rows = read_rows(arguments.csv)
    return pd.DataFrame([finished_rows[task] for task in tasks])


def measure_against_exact(case: validation.ValidationCase, solver: str, max_seconds: float) -> Row:
    """Return the row of `solver` on `case`; for a parametric case, the worst outcome."""
    row = {"kind": case.kind, "variant": case.unit_case.variant, "dim": case.problem.dim, "tol": case.tol}
    row["well_conditioned"] = case.is_well_conditioned
    if solver == "solve":
        solve = partial(stfe.solve, case.problem, case.tol, recipe=case.recipe, max_seconds=max_seconds)
        return row | measure_call(solve, partial(validation.compute_worst_error, case))
    outcomes = [
        measure_call(
            partial(stfe.reference, case.problem.at(**parameters), case.tol, max_seconds),
            partial(validation.compute_true_error, case, parameters=parameters),
        )
        for parameters in case.list_parameter_values(REFERENCE_PARAMETER_SAMPLE_COUNT)
    ]
    worst = max(outcomes, key=partial(rank_outcome, tol=case.tol))
    return row | worst | {"seconds": sum(outcome["seconds"] for outcome in outcomes)}


def rank_outcome(outcome: Row, tol: float) -> tuple[bool, bool, bool, float]:
    """A sort key: an error above `tol` is worst, then a false diagnosis, then another failure, then a large error."""
    return outcome["error"] > tol, outcome["reason"] in FALSE_DIAGNOSES, bool(outcome["reason"]), outcome["error"]


def measure_against_reference(seed: int, max_seconds: float) -> Row:
    """Return the row of `solve` on the random problem with this seed, scored against the reference solution."""
    case = random_problems.generate_random_case(seed)
    row = {"kind": case.kinds[0], "variant": "; ".join(case.kinds[1:]), "dim": case.problem.dim, "tol": case.tol}
    row |= {"well_conditioned": True, "reference_estimate": math.nan}

    def compute_error(solution: Field) -> float:
        truth = compute_reference(case, REFERENCE_TIME_FACTOR * max_seconds)
        row["reference_estimate"] = truth.error_estimate
        return stfe.error(solution, truth)

    outcome = measure_call(partial(stfe.solve, case.problem, case.tol, max_seconds=max_seconds), compute_error)
    return row | outcome


def compute_reference(case: random_problems.RandomCase, max_seconds: float) -> Field:
    """Return the reference at `tol`/10, or its best complete run: incompatible boundary data slow its convergence."""
    try:
        return stfe.reference(case.problem, case.tol / 10, max_seconds)
    except stfe.NotConverged as error:
        if error.solution is None or error.solution.t_reached < case.problem.t_end:
            raise
        return error.solution


def measure_call[T: Field](run_solver: Callable[[], T], compute_error: Callable[[T], float]) -> Row:
    """Run a solver and score its result. An exception in either step becomes the row's `reason` and `message`."""
    outcome: Row = {"seconds": math.nan, "estimate": math.nan, "error": math.nan, "reason": "", "message": ""}
    start_time = time.process_time()
    prefix = ""
    try:
        try:
            result = run_solver()
        finally:
            outcome["seconds"] = time.process_time() - start_time
        prefix = "scoring: "
        outcome |= {"estimate": float(result.error_estimate), "error": compute_error(result)}
    except Exception as error:
        reason = error.reason if isinstance(error, stfe.NotConverged) else type(error).__name__
        outcome |= {"reason": f"{prefix}{reason}", "message": str(error)}
    return outcome


def summarize_solver(trials: pd.DataFrame) -> dict[str, str]:
    """One column of the summary table, by row label."""
    returned = trials.dropna(subset="error")
    well_conditioned = trials[trials.well_conditioned]
    ratio = returned.estimate / returned.error
    failure_counts = trials.reason[trials.reason != ""].value_counts()
    summary = {
        "Results above `tol`": format_count(trials.error > trials.tol),
        "False blow-up or ill-posedness": format_count(trials.reason.isin(FALSE_DIAGNOSES)),
        "Converged, of the well-conditioned": format_count(well_conditioned.error.notna()),
        "Converged, of the others": format_count(trials[~trials.well_conditioned].error.notna()),
        "Largest true error over `tol`": f"{(returned.error / returned.tol).max():.3g}",
        "Estimate over true error": f"{ratio.min():.3g} to {ratio.max():.3g}, median {ratio.median():.3g}",
        "Estimate within a factor of 3": format_count(ratio.between(1 / 3, 3)),
        "Failures by `reason`": ", ".join(f"{reason}: {count}" for reason, count in failure_counts.items()) or "none",
    }
    if "reference_estimate" in trials:
        summary["References that missed `tol`/10"] = format_count(returned.reference_estimate > returned.tol / 10)
    for dim, group in trials.groupby("dim"):
        label = f"CPU seconds for the {len(group)} in {dim}D: median; maximum"
        summary[label] = f"{group.seconds.median():.1f}; {group.seconds.max():.1f}"
    return summary


def format_count(flags: pd.Series) -> str:
    """Return the number of true flags, as "3 of 10"."""
    return f"{flags.sum()} of {len(flags)}"


def tabulate_summary(trials: pd.DataFrame) -> Table:
    """Tabulate `summarize_solver`, with one column for each solver."""
    columns = {f"`{solver}`": summarize_solver(group) for solver, group in trials.groupby("solver", sort=False)}
    return Table(("", *columns), pd.DataFrame(columns).itertuples())


def tabulate_kinds(trials: pd.DataFrame) -> Table:
    """Tabulate the convergence, error and time for each kind of problem and each solver."""
    header = ("Kind", "Solver", "Converged", "Of the well-conditioned", "Largest error over `tol`", "Median seconds")
    rows = [
        (
            kind,
            f"`{solver}`",
            format_count(group.error.notna()),
            format_count(group[group.well_conditioned].error.notna()),
            f"{(group.error / group.tol).max():.2g}" if group.error.notna().any() else None,
            f"{group.seconds.median():.1f}",
        )
        for (kind, solver), group in trials.groupby(["kind", "solver"])
    ]
    return Table(header, rows)


def publish_results(trials: pd.DataFrame, output_stem: Path) -> None:
    """Write `trials` as a CSV file, and a PNG file of each estimate against its true error, both divided by `tol`."""
    trials.to_csv(output_stem.with_suffix(".csv"), index=False, float_format="%.3g")
    by_solver = trials.groupby("solver", sort=False)
    figure, (axes,) = create_panels(1, by_solver.ngroups, (4.6, 4.4))
    limits = pd.Series([1e-5, max(3, 2 * (trials.error / trials.tol).replace(math.inf, math.nan).max())])
    for ax, (solver, rows) in zip(axes, by_solver, strict=True):
        ax.fill_between(limits, limits / 3, limits * 3, color="0.9", label="within a factor of 3")
        ax.axvline(1, color="tab:red", linewidth=1, label="true error = tol")
        for dim, group in rows.groupby("dim"):
            errors, estimates = ((group[name] / group.tol).clip(*limits) for name in ("error", "estimate"))
            ax.scatter(errors, estimates, 22, marker="os^"[dim - 1], alpha=0.7, label=f"{dim}D", clip_on=False)
        ax.set(xscale="log", yscale="log", xlim=limits, ylim=limits, title=solver)
        ax.set(xlabel="true error / tol (clipped to the axis)", ylabel="estimated error / tol")
    axes[0].legend()
    figure.savefig(output_stem.with_suffix(".png"), dpi=100)


def parse_arguments() -> argparse.Namespace:
    """Parse the command line, and resolve `seeds`, `solvers`, `max_seconds` and `csv` for the selected suite."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--suite",
        choices=SUITES,
        default="exact",
        help="exact: scalar problems with exact solutions; systems: systems, higher orders, waves and means; "
        "reference: other scalar problems, scored against the reference solver",
    )
    parser.add_argument("--first", type=int, help="the first seed (default: 5000, 6000 or 400, by suite)")
    parser.add_argument("--count", type=int, help="the number of seeds (default: 200 for the exact suite, else 60)")
    parser.add_argument("--seeds", type=int, nargs="+", help="these seeds, instead of --first and --count")
    kinds = [*validation.KINDS, *validation.SYSTEM_KINDS]
    parser.add_argument("--kinds", nargs="+", choices=kinds, help="keep only the seeds of these kinds")
    parser.add_argument("--solvers", nargs="+", choices=SOLVERS, default=SOLVERS, help="the solvers to score")
    parser.add_argument("--jobs", type=int, default=2, help="worker processes, with one thread each")
    parser.add_argument("--max-seconds", type=float, help="the timeout of each call (default: 150, or 60 for systems)")
    parser.add_argument("--csv", type=Path, help="the file of finished rows; it is reused even if the code has changed")
    parser.add_argument("--publish", action="store_true", help="rewrite the suite's CSV file and figure in docs/")
    arguments = parser.parse_args()

    suite = SUITES[arguments.suite]
    first = suite.first_seed if arguments.first is None else arguments.first
    count = suite.seed_count if arguments.count is None else arguments.count
    arguments.seeds = arguments.seeds or range(first, first + count)
    if arguments.max_seconds is None:
        arguments.max_seconds = suite.max_seconds
    if arguments.csv is None:
        file_name = f"{arguments.suite}-{arguments.max_seconds}-{compute_source_digest()}.csv"
        arguments.csv = store.get_cache_directory() / "trust" / file_name
    if suite.schedule is None:
        if arguments.kinds or "solve" not in arguments.solvers:
            parser.error("--suite reference scores only solve, and takes no --kinds.")
        arguments.solvers = ["solve"]
    elif arguments.kinds:
        arguments.seeds = [seed for seed in arguments.seeds if suite.schedule.get_kind(seed)[0] in arguments.kinds]
    if not arguments.seeds:
        parser.error("No seed is selected. Raise --count, or change --kinds.")
    return arguments


if __name__ == "__main__":
    arguments = parse_arguments()
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    results = collect_trials(arguments)
    print(tabulate_summary(results), tabulate_kinds(results), sep="\n\n")
    if arguments.publish:
        publish_results(results, store.ROOT / "docs" / SUITES[arguments.suite].file_stem)
