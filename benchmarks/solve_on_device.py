"""Time the precise recipe on one device, and measure its errors against the stored reference solutions."""

import argparse
import platform
import time

import torch

import stfe
from stfe.lab import studies
from stfe.lab.bench import Lab, Result
from stfe.lab.suite import BENCHMARKS, Benchmark
from stfe.util.devices import choose_device, describe_hardware

CASES = BENCHMARKS | {
    name: Benchmark(experiment.section, experiment.problem, experiment.tol, None)
    for name, experiment in (("drop_2d", studies.DROP_2D), ("drop_3d", studies.DROP_3D))
}
WARM_UP_PROBLEM = stfe.Problem("0.1*laplace(u)", {"x": (0, 1)}, "neumann", "cos(pi*x)", 0.5)


def measure_solve(case: Benchmark, device: torch.device, max_seconds: float | None) -> str:
    """Solve `case` on `device`, and return a description of the wall time and the errors."""
    problem = case.build_problem()
    start_time = time.perf_counter()
    try:
        solution = stfe.solve(problem, case.tol, device=device, max_seconds=max_seconds or case.max_seconds)
    except stfe.NotConverged as failure:
        return f"NOT CONVERGED after {time.perf_counter() - start_time:.1f} s. {failure}"
    seconds = time.perf_counter() - start_time
    if case.exact:
        result = Result(solution, stfe.Exact(problem, case.exact), loaded=False)
    else:
        reference = Lab().get_reference(problem, tol=case.reference_tol, point_count=case.reference_point_count)
        result = Result(solution, reference, loaded=False)
    errors = f"error {result.error:.2e}, estimated {solution.error_estimate:.2e}"
    return f"{seconds:.1f} s, {len(solution.model.windows)} windows, {errors}"


def main() -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=CASES, metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--device", default="cuda", help="cuda (default), cuda:N or cpu")
    parser.add_argument("--max-seconds", type=float, help="the timeout of each solve (default: that of its stored run)")
    arguments = parser.parse_args()
    try:
        device = choose_device(arguments.device)
    except ValueError as error:
        parser.error(str(error))
    print(f"{describe_hardware(device)}, Python {platform.python_version()}, torch {torch.__version__}", flush=True)
    stfe.solve(WARM_UP_PROBLEM, device=device)  # excludes the initialization of CUDA from the timings
    for name in arguments.names:
        case = CASES[name]
        print(f"{case.title}, tol={case.tol:g}: {measure_solve(case, device, arguments.max_seconds)}", flush=True)


if __name__ == "__main__":
    main()
