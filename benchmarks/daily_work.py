"""The CPU time of resuming, logging, figures, tables and interface measures, on small and large inputs."""

import io
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from logging import DEBUG, getLogger
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from scaling import build_query, load_solution

import stfe
from stfe.lab import studies
from stfe.lab.runner.progress_log import log_to_file
from stfe.lab.table import Table


def measure_cpu_seconds(call: Callable[[], Any]) -> tuple[float, Any]:
    """Return the CPU seconds of `call()`, and its result."""
    start_time = time.process_time()
    result = call()
    return time.process_time() - start_time, result


def time_solves(problem: stfe.Problem, tol: float) -> dict[str, float]:
    """Return the CPU seconds of solves from scratch, with logging, and with `resume_from`, by label."""
    first_half = stfe.solve(replace(problem, t_end=problem.t_end / 2), tol)

    def time_solve(tol: float, resume_from: stfe.Solution | None = None) -> tuple[float, stfe.Solution]:
        new_problem = stfe.Problem(**problem.to_dict())  # without the analysis that an earlier solve has cached
        return measure_cpu_seconds(lambda: stfe.solve(new_problem, tol, resume_from=resume_from))

    plain_seconds, solution = time_solve(tol)
    with tempfile.TemporaryDirectory() as directory, log_to_file(f"{directory}/debug.log", "solve"):
        getLogger("stfe").setLevel(DEBUG)
        logged_seconds, _ = time_solve(tol)
    return {
        "`solve`": plain_seconds,
        "The same, logging at DEBUG to a file": logged_seconds,
        "The same, resumed from half of `t_end`": time_solve(tol, first_half)[0],
        "`solve` to a tenth of that `tol`": time_solve(tol / 10)[0],
        "The same, resumed from that `tol`": time_solve(tol / 10, solution)[0],
    }


def time_queries(solution: stfe.Solution, size: int) -> dict[str, float]:
    """Return the CPU seconds of each call on `solution`, by label.

    A figure has `size` points on each axis, a DataArray has `size`² values, and a table has `size` rows.
    """
    problem = solution.problem
    times = np.linspace(0, problem.t_end, 11)
    line: dict[str, Any] = {axis: np.mean(problem.domain[axis]) for axis in problem.axes[1:]}
    grid = build_query(problem, size**2, scattered=False)
    data = solution.to_xarray(None, **{name: nodes.ravel() for name, nodes in grid.items()})
    table = Table(["Run", "Error"], [(f"run {index}", 1 / (1 + index)) for index in range(size)])

    def draw_plot() -> None:
        figure, ax = plt.subplots()
        final_time = None if problem.dim == 1 else problem.t_end
        stfe.plot(solution, times=final_time, ax=ax, cmap="gray", limits=(-1, 1), resolution=size)
        figure.savefig(io.BytesIO())
        plt.close(figure)

    calls: dict[str, Callable[[], Any]] = {
        "`plot` with `ax`, `cmap`, `limits` and `resolution=n`, with rendering": draw_plot,
        "`error` against a DataArray of n² values": partial(stfe.error, solution, data),
        "A table of n rows to CSV and LaTeX": lambda: (table.to_dataframe().to_csv(), table.to_dataframe().to_latex()),
        "`locate_interfaces` at 11 times": partial(stfe.locate_interfaces, solution, times, 0, **line),
        "`measure_interface` at 11 times": partial(stfe.measure_interface, solution, times, 0),
        "`measure_phase_volume` at 11 times": partial(stfe.measure_phase_volume, solution, times, 0),
    }
    return {label: measure_cpu_seconds(call)[0] for label, call in calls.items()}


def tabulate_daily_work() -> Table:
    """Tabulate the times on a small and on a large input. docs/benchmarks.md describes the inputs."""
    time_queries(load_solution(studies.BENCHMARK), 10)  # triggers the lazy imports
    small = time_solves(studies.BENCHMARK.problem(), 1e-3) | time_queries(load_solution(studies.BENCHMARK), 100)
    large = time_solves(studies.DROP_2D.problem(), 1e-2) | time_queries(load_solution(studies.DROP_3D), 1000)
    rows = [(label, f"{small[label]:.2f}", f"{large[label]:.2f}") for label in small]
    return Table(["CPU seconds for", "Small", "Large"], rows)
