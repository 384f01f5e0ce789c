"""Check a GPU against the CPU, and write a report. The exit status is 1 if a check fails."""

import argparse
import os
import platform
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch

import stfe
from stfe import experiments
from stfe.lab.runner.execution import execute_notebook, read_notebook
from stfe.lab.studies import BENCHMARK, DROP_3D
from stfe.lab.table import Table
from stfe.pinn import trainer
from stfe.pinn.adam import Adam
from stfe.pinn.loss import WindowLoss
from stfe.pinn.model import Model
from stfe.util.deadline import check_deadline, limit_duration
from stfe.util.devices import choose_device, describe_hardware
from stfe.util.run_config import RunConfig

ROOT = Path(__file__).resolve().parents[1]
CPU = torch.device("cpu")
MAX_SECONDS = 450  # for all checks together
HEAT = stfe.Problem("0.1*laplace(u)", {"x": (0, 1)}, "neumann", "cos(pi*x)", 0.5)
HEAT_SOLUTION = "exp(-0.1*pi**2*t)*cos(pi*x)"
TOL = 1e-4
SHORT_PAPER = stfe.Paper(width=16, depth=2, rbfs=20, windows=2, epochs=2, steps_per_epoch=20)
SINGLE_PRECISION_TOLERANCE = 1e-3  # for the rounding errors of tens of Adam steps
DOUBLE_PRECISION_TOLERANCE = 1e-12  # for one evaluation of the same network
TIMED_EPOCH_COUNT = 5
TIMED_MARQUARDT_STEP_COUNT = 24


@dataclass(frozen=True)
class CheckResult:
    """One row of the report."""

    name: str
    details: str
    passed: bool | None = None  # None for a timing, which has no criterion


@dataclass(frozen=True)
class AdamMeasurement:
    """The step time and the first loss of Adam on one device."""

    step_seconds: float  # the median over the epochs after the first
    first_loss: float
    is_compiled: bool


type Check = Callable[[torch.device], Iterator[CheckResult]]


def compare_with_limit(name: str, value: float, limit: float) -> CheckResult:
    """Return a result that passes if `value` is at most `limit`."""
    return CheckResult(name, f"{value:.1e}; the limit is {limit:g}", value <= limit)


def compare_timings(name: str, device_seconds: float, cpu_seconds: float) -> CheckResult:
    """Return a result that shows both times, with no pass criterion."""
    details = f"{1000 * device_seconds:.2f} ms, against {1000 * cpu_seconds:.2f} ms on the CPU"
    return CheckResult(name, details)


def check_precise_recipe(device: torch.device) -> Iterator[CheckResult]:
    """Compare the precise recipe with the exact solution and the CPU, and load its files across devices."""
    actual, expected = (stfe.solve(HEAT, TOL, device=target) for target in (device, CPU))
    yield compare_with_limit("Precise recipe, error", stfe.error(actual, HEAT_SOLUTION), TOL)
    yield compare_with_limit("Precise recipe, difference from the CPU", stfe.error(actual, expected), 2 * TOL)
    with tempfile.TemporaryDirectory() as directory:
        for direction, solution, target in (("to", actual, CPU), ("from", expected, device)):
            path = Path(directory, "solution.stfe")
            solution.save(path)
            difference = stfe.error(stfe.load(path, target), solution)
            yield compare_with_limit(f"File moved {direction} the CPU", difference, DOUBLE_PRECISION_TOLERANCE)
    points = torch.rand(100, 2, dtype=torch.float64) * HEAT.t_end
    moved_values = expected.to_torch().to(device)(points.to(device))
    difference = float((moved_values.cpu() - expected.to_torch()(points)).abs().max())
    yield compare_with_limit("Module moved from the CPU", difference, DOUBLE_PRECISION_TOLERANCE)


def check_paper_recipe(device: torch.device) -> Iterator[CheckResult]:
    """Compare the paper's recipe with the CPU, and resume its checkpoints across devices."""
    solve = partial(stfe.solve, HEAT, recipe=SHORT_PAPER)
    expected = solve(device=CPU)
    difference = stfe.error(solve(device=device), expected)
    yield compare_with_limit("Paper's recipe, difference from the CPU", difference, SINGLE_PRECISION_TOLERANCE)

    def interrupt_second_epoch(solution: stfe.Solution) -> None:
        if checkpoint.exists():
            raise InterruptedError

    for direction, source, target in (("to", device, CPU), ("from", CPU, device)):
        with tempfile.TemporaryDirectory() as directory:
            checkpoint = Path(directory, "checkpoint.stfe")
            with suppress(InterruptedError):
                solve(device=source, checkpoint=checkpoint, monitor=interrupt_second_epoch)
            difference = stfe.error(solve(device=target, checkpoint=checkpoint), expected)
        yield compare_with_limit(f"Checkpoint moved {direction} the CPU", difference, SINGLE_PRECISION_TOLERANCE)


def check_notebook(device: torch.device) -> Iterator[CheckResult]:
    """Retrain notebook 02 on `device` with the quick profile."""
    parameters = {"profile": "quick", "retrain": True, "device": str(device)}
    with tempfile.TemporaryDirectory() as directory:
        os.environ["STFE_CACHE"] = directory  # the kernel inherits it, and leaves the user's cache unchanged
        notebook = read_notebook(ROOT / "notebooks/02_wave.ipynb")
        _, errors = execute_notebook(notebook, Path(directory, "02.ipynb"), parameters, show_progress=False)
    yield CheckResult("Notebook 02 through papermill", "; ".join(errors) or "quick profile", not errors)


def measure_adam_step(problem: stfe.Problem, recipe: stfe.Paper, device: torch.device) -> AdamMeasurement:
    """Time the compiled Adam step in the first window of `problem`."""
    run = RunConfig(0, device)
    window = trainer.create_window(problem, recipe, 0, run.create_generator(0))
    objective = WindowLoss(Model(problem), window, recipe, run)
    adam = Adam(objective, window.theta.to(device), objective.table, compiled=True)
    batches = objective.draw_batches(run.create_generator(0, 1))
    losses, times = [], []
    for _ in range(1 + TIMED_EPOCH_COUNT):
        losses.append(float(adam.run_epoch(batches, recipe.learning_rate).sum()))  # float waits for the device
        times.append(time.perf_counter())
    return AdamMeasurement(median(np.diff(times)) / len(batches), losses[0], adam.is_compiled)


def check_adam_step(
    label: str, problem: stfe.Problem, recipe: stfe.Paper, device: torch.device
) -> Iterator[CheckResult]:
    """Compare the first loss and the step time of Adam with those on the CPU."""
    actual, expected = (measure_adam_step(problem, recipe, target) for target in (device, CPU))
    difference = abs(actual.first_loss / expected.first_loss - 1)
    yield compare_with_limit(f"Adam loss, {label}, difference from the CPU", difference, SINGLE_PRECISION_TOLERANCE)
    modes = " and ".join("compiled" if result.is_compiled else "uncompiled" for result in (actual, expected))
    yield compare_timings(f"Adam step, {label}, {modes}", actual.step_seconds, expected.step_seconds)


def measure_marquardt_step(problem: stfe.Problem, width: int, device: torch.device) -> float:
    """Return the median seconds for a step, including its share of the sampling between rounds."""
    recipe = stfe.Precise(width=width, rbfs=width, steps=TIMED_MARQUARDT_STEP_COUNT)
    solution = stfe.solve(problem, recipe=recipe, device=device)
    return median(np.diff(solution.column("seconds")) / np.diff(solution.column("step")))


def time_marquardt_steps(device: torch.device) -> Iterator[CheckResult]:
    """Compare the time of a Levenberg–Marquardt step with that on the CPU, in 1D and 2D."""
    cases = ("1D", experiments.benchmark(t_end=0.1), 16), ("2D", experiments.drop_2d(t_end=0.05), 25)
    for label, problem, width in cases:
        device_seconds, cpu_seconds = (measure_marquardt_step(problem, width, target) for target in (device, CPU))
        yield compare_timings(f"Levenberg–Marquardt step, {label}, width {width}", device_seconds, cpu_seconds)


CHECKS: dict[str, Check] = {
    "Precise recipe": check_precise_recipe,
    "Paper's recipe": check_paper_recipe,
    "Notebook": check_notebook,
    "Adam step, 1D": partial(check_adam_step, "1D", BENCHMARK.problem(), replace(BENCHMARK.paper, steps_per_epoch=50)),
    "Adam step, 3D": partial(check_adam_step, "3D", DROP_3D.problem(), replace(DROP_3D.paper, steps_per_epoch=10)),
    "Levenberg–Marquardt step": time_marquardt_steps,
}


def run_checks(checks: dict[str, Check], device: torch.device) -> Iterator[CheckResult]:
    """Yield the results of all checks. A check that raises fails, and the remaining ones still run."""
    for name, check in checks.items():
        try:
            check_deadline()
            yield from check(device)
        except Exception as error:
            traceback.print_exc()
            yield CheckResult(name, f"{error!r:.200}", False)


def format_report(results: list[CheckResult], device: torch.device, seconds: float) -> str:
    """Return the report in Markdown."""
    verdicts = {True: "passed", False: "FAILED", None: ""}
    rows = [(result.name, result.details, verdicts[result.passed]) for result in results]
    table = Table(["Check", "Result", "Verdict"], rows)
    return (
        f"{describe_hardware(device)} against {describe_hardware(CPU)}, with Python {platform.python_version()} and "
        f"torch {torch.__version__}. The checks took {seconds:.0f} s.\n\n{table}\n"
    )


def main() -> int:
    """Run the checks, write the report, and return the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda (default) or cuda:N")
    parser.add_argument("--output", type=Path, default=ROOT / "results/gpu_check.md", help="the path of the report")
    arguments = parser.parse_args()
    try:
        device = choose_device(arguments.device)
    except ValueError as error:
        parser.error(str(error))
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    start_time = time.perf_counter()
    with limit_duration(MAX_SECONDS), torch.no_grad():
        results = list(run_checks(CHECKS, device))
    report = format_report(results, device, time.perf_counter() - start_time)
    arguments.output.write_text(report, encoding="utf-8")
    print(report)
    return int(any(result.passed is False for result in results))


if __name__ == "__main__":
    sys.exit(main())
