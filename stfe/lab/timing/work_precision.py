"""The work-precision benchmark: the timed runs of each solver, their tables, and the diagram of error against time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np
from matplotlib.figure import Figure

from ...pde.problem import Problem
from ...recipes import Precise
from ...visualization.style import create_panels
from ..bench import Lab
from ..studies import BENCHMARK, DROP_2D, DROP_3D, PAPER, PRECISE, Experiment
from ..table import Table
from . import deepxde_baseline
from .measurement import DEEPXDE_METHOD, REFERENCE_METHOD, SCIMBA_METHOD, BenchmarkCase, Method, TimingResult

PLAIN_LABEL = "plain tanh, same trainer"
REFERENCE_LABEL = "classical reference"
BASELINE_LABEL = "DeepXDE"
SCIMBA_LABEL = "scimba"
PLAIN_RECIPE = Precise(rbfs=0, initial_feature=False, lift=False, hard_start=False)
SHORT_TIMEOUT_SECONDS = 60.0  # for each run of the plain network and of the paper's recipe
BASELINE_ERROR_DIVISOR = 10_000  # the baseline's final error over the tightest tolerance on its example
SCIMBA_TOLERANCES = (1e-3, 1e-4)  # besides its final error
BENCHMARK_TOLERANCES = (1e-4, 1e-6, 1e-7, 1e-8)
EXPERIMENT_TOLERANCES: list[tuple[Experiment, Sequence[float]]] = [
    (BENCHMARK, BENCHMARK_TOLERANCES),
    (DROP_2D, (1e-5, 1e-6)),
    (DROP_3D, (1e-4, 1e-5)),
]
type TimingsByTol = dict[float | None, list[TimingResult]]  # one timing for each seed


@dataclass
class WorkPrecisionBenchmark:
    """Loads or measures timings through `lab`. Each recipe runs with every seed, and each other method once."""

    lab: Lab
    seeds: Sequence[int]

    def time_method(
        self,
        problem: Problem,
        method: Method,
        tolerances: Sequence[float | None] = (None,),
        max_seconds: float = 1800.0,
        single_thread: bool = False,
    ) -> TimingsByTol:
        """Return the timings of `method` for each tolerance. A tolerance of None means a fixed training budget."""
        truth = self.lab.get_reference(problem)
        seeds = (0,) if isinstance(method, str) else self.seeds
        return {
            tol: [
                self.lab.get_timing(BenchmarkCase(problem, method, tol, seed, max_seconds, single_thread), truth)
                for seed in seeds
            ]
            for tol in tolerances
        }

    def time_deepxde_example(self) -> dict[str, TimingsByTol]:
        """Return the timings on DeepXDE's example, by solver label.

        The tolerances of the precise recipe are DeepXDE's final error, 1e-4, and a 10,000th of that error.
        """
        problem = deepxde_baseline.build_problem()
        baseline = self.time_method(problem, DEEPXDE_METHOD)
        baseline_error = baseline[None][0].errors[-1]
        tolerances = {
            _truncate_to_two_digits(baseline_error),
            1e-4,
            _truncate_to_two_digits(baseline_error / BASELINE_ERROR_DIVISOR),
        }
        precise = self.time_method(problem, Precise(), sorted(tolerances, reverse=True))
        return {PRECISE: precise, **self._time_plain_and_reference(problem), BASELINE_LABEL: baseline}

    def time_against_scimba(self, scimba_seconds: float) -> dict[str, TimingsByTol]:
        """Return the single-thread timings on DeepXDE's example, by solver label.

        scimba trains for `scimba_seconds`. The tolerances of the precise recipe are its final error, and those of
        `SCIMBA_TOLERANCES` that are larger.
        """
        problem = deepxde_baseline.build_problem()
        baseline = self.time_method(problem, SCIMBA_METHOD, max_seconds=float(scimba_seconds), single_thread=True)
        final_tol = _truncate_to_two_digits(baseline[None][0].errors[-1])
        tolerances = [*(tol for tol in SCIMBA_TOLERANCES if tol > final_tol), final_tol]
        return {PRECISE: self.time_method(problem, Precise(), tolerances, single_thread=True), SCIMBA_LABEL: baseline}

    def time_paper_benchmark(self) -> dict[str, TimingsByTol]:
        """Return the timings on the benchmark of section 4.1, by solver label."""
        problem = BENCHMARK.problem()
        precise = self.time_method(problem, Precise(), (1e-2, *BENCHMARK_TOLERANCES))
        paper = self.time_method(problem, BENCHMARK.paper, max_seconds=SHORT_TIMEOUT_SECONDS)
        return {PRECISE: precise, **self._time_plain_and_reference(problem), PAPER: paper}

    def _time_plain_and_reference(self, problem: Problem) -> dict[str, TimingsByTol]:
        return {
            PLAIN_LABEL: self.time_method(problem, PLAIN_RECIPE, (1e-2, 1e-4), SHORT_TIMEOUT_SECONDS),
            REFERENCE_LABEL: self.time_method(problem, REFERENCE_METHOD, (1e-2, 1e-4, 1e-6, 1e-8)),
        }

    def tabulate_experiments(self) -> Table:
        """Tabulate the error, memory and time of `solve(problem, tol)` in 1D, 2D and 3D, over the seeds."""
        rows = []
        for experiment, tolerances in EXPERIMENT_TOLERANCES:
            for tol, timings in self.time_method(experiment.problem(), Precise(), tolerances).items():
                _, max_error = _compute_maxima(timings)
                megabytes = max(timing.statistics["megabytes"] for timing in timings)
                converged = f"{sum(timing.converged for timing in timings)} of {len(timings)}"
                seconds = _format_time_range(timings)
                rows.append((experiment.section, f"{tol:.0e}", max_error, f"{megabytes:.0f}", seconds, converged))
        return Table(["Experiment", "`tol`", "Largest true error", "Peak MB", "Seconds", "Converged"], rows)


def compare_with_baseline(results: Mapping[str, TimingsByTol]) -> Table:
    """Tabulate DeepXDE against the precise recipe, whose time and error are the largest over its seeds."""
    (baseline,) = results[BASELINE_LABEL][None]
    baseline_seconds, baseline_error = baseline.seconds[-1], baseline.errors[-1]
    loosest, *_, tightest = results[PRECISE].values()
    rows: list[Sequence[object]] = [(f"{BASELINE_LABEL}, final", baseline_error, f"{baseline_seconds:.0f}", None, None)]
    for label, timings in (("to that error", loosest), ("to a 10,000th of it", tightest)):
        seconds, error = _compute_maxima(timings)
        ratios = f"{baseline_seconds / seconds:.0f}", f"{baseline_error / error:,.0f}"
        rows.append((f"{PRECISE}, {label}", error, f"{seconds:.1f}", *ratios))
    return Table(["Solver", "Largest true error", "Longest time (s)", "Speed-up", "Error reduction factor"], rows)


def compare_with_scimba(results: Mapping[str, TimingsByTol]) -> Table:
    """Tabulate the time at which scimba first reaches each error, and the time of the precise recipe at that `tol`.

    The last row has scimba's whole time instead. The time and the error of the recipe are the largest over its seeds.
    """
    (baseline,) = results[SCIMBA_LABEL][None]
    final_error = baseline.errors[-1]
    rows: list[Sequence[object]] = []

    def add_row(label: str, baseline_seconds: float, timings: Sequence[TimingResult]) -> None:
        seconds, error = _compute_maxima(timings)
        rows.append((label, f"{baseline_seconds:.0f}", f"{seconds:.1f}", error, f"{baseline_seconds / seconds:.1f}"))

    for tol, timings in results[PRECISE].items():
        level = max(tol or 0, final_error)  # the last tol is the final error, rounded down
        first_index = next(index for index, error in enumerate(baseline.errors) if error <= level)
        add_row(f"{level:.1e}, first reached", baseline.seconds[first_index], timings)
    add_row(f"{final_error:.1e}, at the end", baseline.seconds[-1], timings)
    return Table(["Error of scimba", "scimba (s)", "Precise recipe (s)", "Its largest true error", "Speed-up"], rows)


def tabulate_timings(results: Mapping[str, TimingsByTol]) -> Table:
    """Tabulate the final errors and the times of each solver at each tolerance."""
    rows = []
    for label, timings_by_tol in results.items():
        for tol, timings in timings_by_tol.items():
            errors = [timing.errors[-1] for timing in timings]
            errors_text = " / ".join("none" if math.isnan(error) else f"{error:.1e}" for error in errors)
            failure_count = sum(not timing.converged for timing in timings)
            failures = f"{failure_count} of {len(timings)}" if failure_count else ""
            tol_text = f"{tol:.1e}" if tol else None
            rows.append((label, tol_text, errors_text, _format_time_range(timings), failures))
    return Table(["Solver", "`tol`", "True error, by seed", "Seconds", "Not converged"], rows)


def plot_work_precision(results_by_title: Mapping[str, Mapping[str, TimingsByTol]]) -> Figure:
    """Plot error against time, with one panel for each problem.

    A dot is a converged solve, a cross is an unconverged one, and a thick line joins the medians over the seeds.
    A thin line is the history of a training run with a fixed budget.
    """
    figure, (axes,) = create_panels(1, len(results_by_title), (5, 4), sharey=True, sharex=True)
    labels = list(dict.fromkeys(label for results in results_by_title.values() for label in results))
    handles = {}
    for ax, (title, results) in zip(axes, results_by_title.items(), strict=True):
        for label, timings_by_tol in results.items():
            colour = f"C{labels.index(label)}"
            if None in timings_by_tol:
                for timing in timings_by_tol[None]:
                    (handles[label],) = ax.plot(timing.seconds, timing.errors, color=colour, linewidth=1.1)
                continue
            median_seconds, median_errors = [], []
            for timings in timings_by_tol.values():
                for timing in timings:
                    marker = "o" if timing.converged else "x"
                    ax.plot(timing.seconds[-1], timing.errors[-1], marker, color=colour, markersize=4)
                if converged := [timing for timing in timings if timing.converged]:
                    median_seconds.append(median(timing.seconds[-1] for timing in converged))
                    median_errors.append(median(timing.errors[-1] for timing in converged))
            (handles[label],) = ax.plot(median_seconds, median_errors, color=colour, linewidth=2, alpha=0.6)
        ax.set(title=title, xlabel="time (s)", ylabel="true relative error", xscale="log", yscale="log")
        ax.grid(alpha=0.3)
        ax.label_outer()
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=len(handles), frameon=False)
    return figure


def _compute_maxima(timings: Sequence[TimingResult]) -> tuple[float, float]:
    """Return the longest time and the largest final error. The error is NaN if any final error is."""
    return max(timing.seconds[-1] for timing in timings), float(np.max([timing.errors[-1] for timing in timings]))


def _format_time_range(timings: Sequence[TimingResult]) -> str:
    seconds = [timing.seconds[-1] for timing in timings]
    shortest, longest = f"{min(seconds):.1f}", f"{max(seconds):.1f}"
    return shortest if shortest == longest else f"{shortest} to {longest}"


def _truncate_to_two_digits(value: float) -> float:
    mantissa, exponent = f"{value:.9e}".split("e")
    return float(f"{mantissa[:3]}e{exponent}")
