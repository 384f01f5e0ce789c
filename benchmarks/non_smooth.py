"""Solve problems with non-smooth data or thin fronts, with no setting but `tol`. Run it on idle cores.

For `stfe.solve` and `stfe.reference`, it prints a Markdown row with the true error, the estimate and the seconds.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import xarray as xr
from scipy import special

import stfe
from stfe.lab import gallery

SOLVERS: dict[str, Callable[..., Any]] = {"solve": stfe.solve, "reference": stfe.reference}
TRUTH_TOL_RATIO = 0.1  # of the `tol` of a reference solution that serves as the truth to that of the case
MODE_COUNT = 400  # on each axis of an exact series
TIME_COUNT = 48  # at which an exact series is compared. They are cell centres, so none is on a discontinuity


@dataclass(frozen=True)
class Case:
    """A problem, its tolerance, and its exact solution: a formula, a function of the problem, or None if unknown."""

    problem: stfe.Problem
    tol: float
    exact: str | Callable[[stfe.Problem], xr.DataArray] | None = None


def build_times(problem: stfe.Problem) -> np.ndarray:
    """Return the times at which an exact series is evaluated."""
    return (np.arange(TIME_COUNT) + 0.5) / TIME_COUNT * problem.t_end


def compute_square_wave_solution(problem: stfe.Problem) -> xr.DataArray:
    """Return the sum of the step responses of u_t = u_xx − u, with u_x(0) = 0, to the switches of u(1)."""
    t, x = build_times(problem), np.linspace(0, 1, 201)
    k = (np.arange(MODE_COUNT) + 0.5) * np.pi
    modes = (2 * k * np.sin(k) / (1 + k**2))[:, None] * np.cos(k[:, None] * x)
    u = np.zeros((len(t), len(x)))
    for switch_time, sign in ((5, 1), (10, -1), (15, 1), (20, -1)):
        decay = np.exp(-np.outer(t[t > switch_time] - switch_time, 1 + k**2))
        u[t > switch_time] += sign * (np.cosh(x) / np.cosh(1) - decay @ modes)
    return xr.DataArray(u, {"t": t, "x": x})


def compute_disc_solution(problem: stfe.Problem) -> xr.DataArray:
    """Return the cosine series of the heat equation on [−1, 1]², from 1 on the disc of radius 1/2 and 0 around it."""
    t, x = build_times(problem), np.linspace(-1, 1, 101)
    k = np.arange(MODE_COUNT) * np.pi
    argument = np.hypot(k[:, None], k).clip(min=1e-9) / 2
    coefficients = np.pi / 8 * special.j1(argument) / argument
    decay = np.exp(-problem.constants["D"] * np.outer(t, k**2))
    modes = np.where(k > 0, 2, 1) * np.cos(np.outer(x, k)) * decay[:, None]  # [times, points, modes]
    return xr.DataArray(modes @ coefficients @ modes.transpose(0, 2, 1), {"t": t, "x": x, "y": x})


def generate_white_noise() -> stfe.Samples:
    """Return independent uniform values in [−0.05, 0.05] on 128² nodes of the torus [0, 2π]²."""
    nodes = np.linspace(0, 2 * np.pi, 128, endpoint=False)
    return stfe.Samples(np.random.default_rng(0).uniform(-0.05, 0.05, (128, 128)), x=nodes, y=nodes)


UNIT_INTERVAL, SQUARE = {"x": (0, 1)}, {"x": (-1, 1), "y": (-1, 1)}
TRAVELLING_WAVE = "sin(3*(x - t))*cos(2*y - t)"
CASES = {
    "square_wave_boundary": Case(
        stfe.Problem(
            "laplace(u) - u", UNIT_INTERVAL, {"x-": "neumann", "x+": {"value": "5 <= t < 10 or 15 <= t < 20"}}, 0, 25
        ),
        1e-4,
        compute_square_wave_solution,
    ),
    "switched_flux": Case(
        stfe.Problem(
            "0.2*laplace(u)",
            UNIT_INTERVAL,
            {"x-": {"derivative": "5*(where(t < 0.4, 1, -1) - u)"}, "x+": "neumann"},
            0,
            1,
        ),
        1e-4,
    ),
    "layered_rod": Case(
        stfe.Problem(
            "d_dx(where(x < 5, 1, 0.5)*d_dx(u))", {"x": (0, 10)}, {"x-": {"value": 300}, "x+": "neumann"}, 0, 10
        ),
        1e-4,
    ),
    "three_layers": Case(
        stfe.Problem(
            "d_dx(where(x < 0.3, 1, where(x < 0.6, 0.02, 0.3))*d_dx(u))",
            UNIT_INTERVAL,
            {"x-": {"value": 1}, "x+": "dirichlet"},
            0,
            2,
        ),
        1e-4,
    ),
    "advection_outflow": Case(
        stfe.Problem(
            "(d_dx(u) - u)/2", {"x": (0, 2)}, {"x-": "outflow", "x+": {"value": "6*exp(-6 - 2*t)"}}, "6*exp(-3*x)", 1
        ),
        1e-4,
        "6*exp(-3*x - 2*t)",
    ),
    "advection_2d": Case(
        stfe.Problem(
            "-d_dx(u) - d_dy(u)/2",
            {"x": (0, 1), "y": (0, 1)},
            {"x-": {"value": TRAVELLING_WAVE}, "y-": {"value": TRAVELLING_WAVE}, "x+": "outflow", "y+": "outflow"},
            "sin(3*x)*cos(2*y)",
            1,
        ),
        1e-4,
        TRAVELLING_WAVE,
    ),
    "porous_medium": Case(
        stfe.Problem("laplace(u**2)", {"x": (-6, 6)}, "dirichlet", "max(0, 1 - x**2/12)", 2),
        1e-3,
        "(1 + t)**(-1/3)*max(0, 1 - x**2/12/(1 + t)**(2/3))",
    ),
    "porous_medium_cubic": Case(
        stfe.Problem("laplace(u**3)", {"x": (-6, 6)}, "dirichlet", "sqrt(max(0, 1 - x**2/12))", 2),
        1e-3,
        "(1 + t)**(-1/4)*sqrt(max(0, 1 - x**2/12/sqrt(1 + t)))",
    ),
    "sharp_disc": Case(
        stfe.Problem("D*laplace(u)", SQUARE, "neumann", "x**2 + y**2 < 0.25", 1, {"D": 0.05}),
        1e-3,
        compute_disc_solution,
    ),
    "bistable_front": Case(
        stfe.Problem(
            "laplace(u) - u*(u - 1)*(u - 3)",
            {"x": (-500, 500)},
            {"x-": "dirichlet", "x+": {"value": 3}},
            "3/(1 + exp(-x/5))",
            500,
        ),
        1e-3,
    ),
    "white_noise": Case(replace(gallery.build_phase_separation(), initial=generate_white_noise()), 1e-2),
}


@cache
def compute_truth(name: str) -> Any:
    """Return the exact solution of the case `name`, or else a tighter reference solution."""
    case = CASES[name]
    if case.exact is None:
        return stfe.reference(case.problem, tol=TRUTH_TOL_RATIO * case.tol)
    return case.exact(case.problem) if callable(case.exact) else case.exact


def measure_case(name: str, solver_name: str, max_seconds: float) -> str:
    """Return the table row of one solver on the case `name`. A failure is a row too."""
    case = CASES[name]
    start, cpu_start = time.perf_counter(), time.process_time()
    try:
        solution = SOLVERS[solver_name](case.problem, tol=case.tol, max_seconds=max_seconds)
        failure = None
    except stfe.NotConverged as error:
        failure = error.reason
    seconds = f"{time.perf_counter() - start:.1f} | {time.process_time() - cpu_start:.1f}"
    errors = (
        f"{failure} | "
        if failure
        else f"{stfe.error(solution, compute_truth(name)):.1e} | {solution.error_estimate:.1e}"
    )
    return f"| {name} | {solver_name} | {case.tol:.0e} | {errors} | {seconds} |"


def main() -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=CASES, metavar="name", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--solver", choices=SOLVERS, help="default: both")
    parser.add_argument("--max-seconds", type=float, default=300, help="for each solve")
    arguments = parser.parse_args()
    print("| Case | Solver | tol | Error | Estimate | Seconds | CPU seconds |\n" + "| --- " * 7 + "|")
    for name in arguments.names or CASES:
        for solver_name in [arguments.solver] if arguments.solver else SOLVERS:
            print(measure_case(name, solver_name, arguments.max_seconds), flush=True)


if __name__ == "__main__":
    main()
