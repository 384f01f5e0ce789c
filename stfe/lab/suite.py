"""The benchmark suite: the settings and the runs of the standard problems, which notebooks 17 to 20 share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean

import numpy as np
from matplotlib.figure import Figure

from .. import standard_problems as problems
from ..pde.problem import Problem
from ..plots import plot
from ..recipes import Precise
from ..spectral.field import ExactFormulas
from ..symbolic.parser import format_name_suggestion
from ..util.arrays import compute_rms
from . import studies
from .bench import Lab, Result, report, report_summary
from .literature import PUBLISHED_RESULTS
from .references import TabulatedReference
from .table import Table, format_error_statistics

MAX_TOL = 0.1  # the limit on a tolerance after `tol_factor` is applied
COARSE_POINT_COUNT = 65  # on each axis of a 2D reference: it bounds the size of data/ and the cost of an error
SNAPSHOT_FRACTIONS = (0, 0.25, 0.5, 0.75, 1)  # of the time reached
ABLATION_RECIPE = Precise(steps=30, windows=3)


@dataclass(frozen=True)
class Benchmark:
    """A standard problem, and the settings with which it is solved and scored.

    Attributes:
        title: Its label in reports and tables.
        build_problem: Builds the problem; without arguments, the standard one.
        tol: The tolerance of the run.
        max_seconds: Its timeout. With None, a run that does not converge raises.
        reference_tol: The tolerance of the reference solution. None is the default of `Lab.get_reference`.
        reference_point_count: Its number of points on each axis. None is that of the test grid.
        exact: The exact solution, which replaces the reference solution.
        is_expensive: Whether only the profile "full" retrains it.
    """

    title: str
    build_problem: Callable[..., Problem]
    tol: float
    max_seconds: float | None
    reference_tol: float | None = None
    reference_point_count: int | None = None
    exact: ExactFormulas | None = None
    is_expensive: bool = False


BENCHMARKS = {
    "allen_cahn": Benchmark("Allen–Cahn (4.1)", studies.BENCHMARK.problem, studies.BENCHMARK.tol, None),
    "cahn_hilliard_1d": Benchmark("Cahn–Hilliard 1D", problems.cahn_hilliard_1d, 1e-6, 600, 1e-8),
    "cahn_hilliard_2d": Benchmark(
        "Cahn–Hilliard 2D", problems.cahn_hilliard_2d, 1e-3, 1200, 1e-4, COARSE_POINT_COUNT, is_expensive=True
    ),
    "spinodal_decomposition": Benchmark("Spinodal decomposition", problems.spinodal_decomposition, 1e-4, 600, 1e-6),
    "kdv": Benchmark("Korteweg–de Vries", problems.kdv, 1e-6, 1200, 1e-7, is_expensive=True),
    "kuramoto_sivashinsky": Benchmark(
        "Kuramoto–Sivashinsky", problems.kuramoto_sivashinsky, 1e-4, 1200, 1e-5, is_expensive=True
    ),
    "wave": Benchmark("Wave", problems.wave, 1e-7, 600, exact=problems.WAVE_SOLUTION),
    "turing": Benchmark("Turing pattern", problems.turing, 1e-4, 600, 1e-6),
    "mass_constraint": Benchmark("Mass constraint", problems.mass_constraint, 1e-4, 600, 1e-6),
    "ginzburg_landau": Benchmark(
        "Ginzburg–Landau", problems.ginzburg_landau, 1e-3, 1500, 1e-4, COARSE_POINT_COUNT, is_expensive=True
    ),
    "gray_scott": Benchmark("Gray–Scott", problems.gray_scott, 1e-3, 1200, 1e-4, COARSE_POINT_COUNT, is_expensive=True),
    "pfhub_7a": Benchmark(
        "PFHub 7a", problems.pfhub_7a, 1e-3, 400, exact=problems.PFHUB_7A_SOLUTION, is_expensive=True
    ),
    "pfhub_8a": Benchmark("PFHub 8a", problems.pfhub_8a, 1e-3, 400, 1e-4, is_expensive=True),
}


@dataclass(frozen=True)
class Suite:
    """Loads or trains the runs of `BENCHMARKS`.

    The methods take a key of `BENCHMARKS` as `name`, and the keyword arguments of its problem as `parameters`.

    Attributes:
        lab: Loads or trains the runs.
        seed: The random seed of training.
        tol_factor: Multiplies the tolerances of the runs and of their reference solutions.
        t_end_factor: Multiplies each final time.
        timeout_factor: Multiplies each timeout.
    """

    lab: Lab
    seed: int = 0
    tol_factor: float = 1.0
    t_end_factor: float = 1.0
    timeout_factor: float = 1.0

    def get_benchmark(self, name: str) -> Benchmark:
        """Return a benchmark with its tolerances and its timeout scaled. Raise ValueError if `name` is unknown."""
        if name not in BENCHMARKS:
            suggestion = format_name_suggestion(name, BENCHMARKS)
            raise ValueError(f"Unknown benchmark {name!r}.{suggestion} Use one of {', '.join(BENCHMARKS)}.")
        benchmark = BENCHMARKS[name]
        factor = min(self.tol_factor, MAX_TOL / benchmark.tol)
        return replace(
            benchmark,
            tol=factor * benchmark.tol,
            reference_tol=benchmark.reference_tol and factor * benchmark.reference_tol,
            max_seconds=benchmark.max_seconds and self.timeout_factor * benchmark.max_seconds,
        )

    def build_problem(self, name: str, **parameters: float) -> Problem:
        """Return the problem of a benchmark, with its final time scaled."""
        problem = self.get_benchmark(name).build_problem(**parameters)
        return problem if self.t_end_factor == 1 else replace(problem, t_end=self.t_end_factor * problem.t_end)

    def get_reference(self, name: str, **parameters: float) -> TabulatedReference:
        """Load or compute the reference solution of a benchmark."""
        benchmark, problem = self.get_benchmark(name), self.build_problem(name, **parameters)
        return self.lab.get_reference(problem, tol=benchmark.reference_tol, point_count=benchmark.reference_point_count)

    def get_result(self, name: str, **parameters: float) -> Result:
        """Load or train the run of a benchmark. A run that did not converge has a `failure`."""
        benchmark = self.get_benchmark(name)
        return self.lab.run(
            self.build_problem(name, **parameters),
            tol=benchmark.tol,
            seed=self.seed,
            exact=benchmark.exact,
            in_standard_profile=not benchmark.is_expensive,
            reference_tol=benchmark.reference_tol,
            reference_point_count=benchmark.reference_point_count,
            max_seconds=benchmark.max_seconds,
        )

    def run(self, name: str, **parameters: float) -> Result:
        """Return `get_result`, and report its error."""
        result = self.get_result(name, **parameters)
        report({BENCHMARKS[name].title: result})
        return result

    def run_all(self, names: Sequence[str]) -> dict[str, Result]:
        """Return the result of each benchmark by its name, and report their provenance."""
        results = {name: self.get_result(name) for name in names}
        report_summary({BENCHMARKS[name].title: result for name, result in results.items()})
        return results

    def run_ablation(self, name: str, seeds: Sequence[int], **parameters: float) -> studies.Runs:
        """Return and report the runs of `ABLATION_RECIPE` with neither, either and both embeddings."""
        benchmark, problem = self.get_benchmark(name), self.build_problem(name, **parameters)
        truth = self.get_reference(name, **parameters)
        runs: studies.Runs = {variant: [] for variant in studies.EMBEDDINGS}
        labelled_results = {}
        for variant, changes in studies.EMBEDDINGS.items():
            for seed in seeds:
                recipe = replace(ABLATION_RECIPE, **changes)
                run, loaded = self.lab.get_run(problem, recipe, None, seed, in_standard_profile=seed == seeds[0])
                runs[variant].append(Result(run.solution, truth, loaded))
                labelled_results[f"{benchmark.title}, {variant}, seed {seed}"] = runs[variant][-1]
        report_summary(labelled_results)
        return runs


def tabulate_ablation(runs: studies.Runs) -> Table:
    """Tabulate the errors of each variant over the seeds, and compare them with those of the first variant."""
    baseline_name, baseline = next((name, studies.list_errors(results)) for name, results in runs.items())
    rows = []
    for name, results in runs.items():
        errors = studies.list_errors(results)
        if name == baseline_name:
            comparison = None
        elif max(errors) < min(baseline):
            comparison = "all lower"
        elif min(errors) > max(baseline):
            comparison = "all higher"
        else:
            comparison = "they overlap"
        gain = f"{geometric_mean(baseline) / geometric_mean(errors):.2f}"
        rows.append((name, f"{results[0].solution.parameters:,}", format_error_statistics(errors), gain, comparison))
    header = (
        "Variant",
        "Parameters",
        "Error: geometric mean (range)",
        "Gain",
        f"Errors against those of {baseline_name}",
    )
    return Table(header, rows)


def compute_final_error(result: Result) -> float:
    """Return the largest of the fields' relative L2 errors at the last time of `result.tabulated`."""
    tabulated = result.tabulated
    grid = tabulated.grid | {"t": np.array(tabulated.t_reached)}
    names = tabulated.problem.field_names
    pairs = zip(tabulated.evaluate_formulas(names, grid), result.truth.evaluate_formulas(names, grid), strict=True)
    return max(compute_rms(actual - expected) / compute_rms(expected) for actual, expected in pairs)


def tabulate_comparison(results: Mapping[str, Result]) -> Table:
    """Tabulate the error and the time of each run, followed by the published results for its problem."""
    rows = [row for name, result in results.items() for row in _iterate_comparison_rows(name, result)]
    return Table(["Problem", "Method", "Error", "Seconds", "Hardware", "Lower error"], rows)


def _iterate_comparison_rows(name: str, result: Result) -> Iterator[Sequence[object]]:
    benchmark, solution = BENCHMARKS[name], result.solution
    published_results = PUBLISHED_RESULTS.get(name, ())
    is_complete = result.tabulated.t_reached == solution.problem.t_end
    is_standard = solution.problem.to_dict() == benchmark.build_problem().to_dict()
    error_text = "none" if np.isnan(result.error) else f"{result.error:.2e}"
    if is_complete and any(published.is_at_final_time for published in published_results):
        error_text += f"; {compute_final_error(result):.2e} at T"
    method = f"**stfe**, {result.budget_label}"
    yield f"**{benchmark.title}**", method, f"**{error_text}**", f"{solution.seconds:,.0f}", solution.hardware, None
    for published in published_results:
        if not is_standard:
            verdict = "not comparable"
        elif not is_complete:
            verdict = "published"
        else:
            error = compute_final_error(result) if published.is_at_final_time else result.error
            verdict = "stfe" if error < published.error else "published"
        error_text = np.format_float_scientific(published.error, min_digits=1)
        if published.is_at_final_time:
            error_text += " at T"
        seconds = published.seconds and f"{published.seconds:,}"
        yield None, f"{published.method} {published.provenance}", error_text, seconds, published.hardware, verdict


def tabulate_references(results: Mapping[str, Result]) -> Table:
    """Tabulate the accuracy and the run time of each reference solution, beside the training time of the network."""
    rows = []
    for name, result in results.items():
        if isinstance(truth := result.truth, TabulatedReference):
            grid = " × ".join(map(str, truth.values.shape[1:]))
            seconds = f"{truth.seconds:,.0f}", truth.hardware, f"{result.solution.seconds:,.0f}"
            rows.append((BENCHMARKS[name].title, grid, truth.error_estimate, *seconds))
    return Table(["Problem", "Times × points", "Estimated error", "Seconds", "Hardware", "Network's seconds"], rows)


def plot_result(
    result: Result, field: str | None = None, fractions: Sequence[float] = SNAPSHOT_FRACTIONS
) -> Figure | None:
    """Plot the prediction, the reference and the error of `field`, or of all fields, up to the time reached.

    In 2D, the snapshots are at the times of the test grid that are nearest to these `fractions` of the time reached.

    Returns:
        The figure, or None if the run failed before the second time of the test grid.
    """
    tabulated = result.tabulated
    times = tabulated.times
    if len(times) == 1:
        print(f"Nothing to plot: {result.failure_label}.")
        return None
    selected_times = None
    if tabulated.problem.dim > 1:
        selected_times = times[np.unique(np.multiply(fractions, len(times) - 1).round().astype(int))]
    elif tabulated.t_reached < tabulated.problem.t_end:  # an image would need times that the reference does not have
        selected_times = times[[0, len(times) // 2, -1]]
    return plot(tabulated, result.truth, selected_times, field=field, resolution=tabulated.point_count)
