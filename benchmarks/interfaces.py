"""The time of each public call, in 1D, 2D and 3D. Run it on idle cores."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from timeit import timeit
from typing import Any

import matplotlib
import numpy as np
import papermill
import torch
from daily_work import tabulate_daily_work
from fit_calls import tabulate_fit_calls
from scaling import build_query, load_solution

import stfe
from stfe.explorers import explore
from stfe.lab import store, studies
from stfe.lab.bench import Lab
from stfe.lab.external_networks import Perceptron
from stfe.lab.table import Table
from stfe.lab.validation import random_problems
from stfe.symbolic.activations import ACTIVATIONS

DEFAULT_FIRST_SEED = 900  # the first seed of the random problems; change it whenever the solver has been tuned to them
NOTEBOOKS = {"4.1": "01_benchmark", "4.5": "05_drop_2d", "4.6": "06_drop_3d"}
FIRST_SOLVE_SCRIPT = """
import time, torch
start_time = time.perf_counter()
import stfe
stfe.solve(stfe.Problem("0.1*laplace(u) + u - u**3", {"x": (0, 1)}, "neumann", "cos(pi*x)/2", 1))
print(time.perf_counter() - start_time)
"""


def time_first_solve() -> float:
    """Return the seconds for `import stfe` and a small solve, in a new process."""
    return float(subprocess.run([sys.executable, "-c", FIRST_SOLVE_SCRIPT], capture_output=True, check=True).stdout)


def time_slider(controls: Sequence[Any], name: str) -> float:
    """Return the longest time to redraw the figure, over six positions of the slider `name`."""
    slider = next(control for control in controls if getattr(control, "description", "") == name)
    indices = np.linspace(len(slider.options) - 1, 0, 6).round().astype(int).tolist()
    return max(timeit(partial(setattr, slider, "index", index), number=1) for index in indices)


def list_torch_calls(solution: stfe.Solution) -> dict[str, Callable[[], Any]]:
    """Return the calls that exchange modules with torch, each for a small and a large input, by label."""
    problem = solution.problem

    def evaluate_module(point_count: int, order: int) -> None:
        points = torch.from_numpy(np.stack([*build_query(problem, point_count, scattered=True).values()], 1))
        values = solution.to_torch()(points.requires_grad_())
        for _ in range(order):
            (values,) = torch.autograd.grad(values[:, 0].sum(), points, create_graph=True)

    calls: dict[str, Callable[[], Any]] = {}
    for label, count in (("10²", 10**2), ("10⁴", 10**4)):
        calls[f"`to_torch`, at {label} points"] = partial(evaluate_module, count, 0)
        calls[f"Its second derivatives, at {label} points"] = partial(evaluate_module, count, 2)
        coordinates = build_query(problem, count, scattered=True)
        calls[f"`evaluate` `d_dt(u)`, at {label} points"] = partial(solution.evaluate, "d_dt(u)", **coordinates)
    torch.manual_seed(0)
    for width in (16, 128):
        network = Perceptron(problem, width)
        calls[f"`estimate_error`, an untrained 3 × {width} network"] = partial(stfe.estimate_error, problem, network)
    for name in ACTIVATIONS:
        recipe = stfe.Precise(steps=12, windows=1, activation=name)
        calls[f"`solve`, 12 steps with {name}"] = partial(stfe.solve, problem, recipe=recipe)
    return calls


def time_calls(
    experiment: studies.Experiment, random_case: random_problems.RandomCase, directory: Path
) -> dict[str, float]:
    """Return the seconds for each call on the stored solution of `experiment`, by label. Files go to `directory`."""
    solution = load_solution(experiment)
    problem = solution.problem
    truth = Lab().get_reference(problem)
    seconds: dict[str, float] = {}

    def time_call(name: str, call: Callable[[], Any]) -> Any:
        start_time = time.perf_counter()
        result = call()
        seconds[name] = time.perf_counter() - start_time
        return result

    time_call("`solve`, a new random problem to 1e-2", lambda: stfe.solve(random_case.problem, 1e-2))
    time_call("`reference`, that problem and `tol`", lambda: stfe.reference(random_case.problem, 1e-2))
    classical = time_call("`reference`, at the stored run's `tol`", lambda: stfe.reference(problem, experiment.tol))
    time_call("That reference on the test grid", lambda: classical.to_xarray())
    time_call("`Problem(...)`", experiment.problem)
    scattered = build_query(problem, 10**4, scattered=True)
    grid = build_query(problem, 10**6, scattered=False)
    times = np.linspace(0, problem.t_end, 11)
    time_call("u at one point, at `t_end`", lambda: solution(**{name: line.max() for name, line in grid.items()}))
    time_call("u at 10⁴ scattered points", lambda: solution(**scattered))
    time_call("`evaluate` the Laplacian there", lambda: solution.evaluate("laplace(u)", **scattered))
    time_call("u on a grid of 10⁶ points", lambda: solution(**grid))
    time_call("`integrate` an energy at 11 times", lambda: solution.integrate("d_dx(u)**2 + (u**2 - 1)**2", t=times))
    time_call("The acceptance check", lambda: replace(solution, error_estimate=None, error_curve=None).error_estimate)
    time_call("`error`", lambda: stfe.error(solution, truth))
    time_call("`plot`, drawn", lambda: stfe.plot(solution).savefig(directory / "u.png"))
    time_call("`plot_estimate`, drawn", lambda: stfe.plot_estimate(solution).savefig(directory / "e.png"))
    time_call(
        "`animate`, 41 frames to a GIF", lambda: stfe.animate(solution).save(directory / "u.gif", writer="pillow")
    )
    controls = time_call("`explore`, with the reference solution", lambda: explore(solution, truth)).children
    seconds["A move of its slider"] = time_slider(controls, "t")
    time_call("`save`", lambda: solution.save(directory / "u.stfe"))
    time_call("`load`", lambda: stfe.load(directory / "u.stfe"))
    time_call("`to_xarray`, to NetCDF", lambda: solution.to_xarray().to_netcdf(directory / "u.nc"))
    for name, call in list_torch_calls(solution).items():
        time_call(name, call)
    notebook = store.ROOT / "notebooks" / f"{NOTEBOOKS[experiment.section]}.ipynb"
    time_call('"Run all" of its notebook', lambda: papermill.execute_notebook(notebook, None, progress_bar=False))
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--first", type=int, default=DEFAULT_FIRST_SEED, help="the seed from which random problems are drawn"
    )
    parser.add_argument("--daily-work", action="store_true", help="print only the table of daily_work.py")
    parser.add_argument("--fits", action="store_true", help="print only the table of fit_calls.py")
    arguments = parser.parse_args()
    first_seed = arguments.first
    matplotlib.use("agg")
    if not arguments.fits:
        print(tabulate_daily_work(), end="\n\n")
    if not arguments.daily_work:
        print(tabulate_fit_calls(), end="\n\n")
    if arguments.daily_work or arguments.fits:
        sys.exit()
    print(f"`import stfe` and a first tiny solve: {statistics.median(time_first_solve() for _ in range(3)):.1f} s\n")
    parametric_solution, _ = Lab().get_solution(
        stfe.experiments.benchmark((1e-4, 1e-3), (3, 6)), stfe.Precise(), 1e-3, 0
    )
    sliders = explore(parametric_solution).children
    slider_seconds = max(time_slider(sliders, name) for name in "tdk")
    print(f"The slowest move of a parametric solution's sliders: {slider_seconds:.3f} s\n")
    columns = []
    for dim, experiment in enumerate((studies.BENCHMARK, studies.DROP_2D, studies.DROP_3D), 1):
        cases = map(random_problems.generate_random_case, range(first_seed, first_seed + 30))
        random_case = next(case for case in cases if case.problem.dim == dim)
        with tempfile.TemporaryDirectory() as directory:
            columns.append(time_calls(experiment, random_case, Path(directory)))
    rows = [(name, *(f"{column[name]:.2f}" for column in columns)) for name in columns[0]]
    print(Table(["Seconds for", "1D (4.1)", "2D (4.5)", "3D (4.6)"], rows))
