"""One timed solve. It runs in a new process, so that every measurement includes set-up and compilation."""

import math
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from multiprocessing import get_context
from typing import Any, Final, Literal, Self

import torch

from ...pde.problem import Problem
from ...recipes import Paper, Precise
from ...solution import Solution
from ...solver import solve
from ...spectral.error_measures import error
from ...spectral.field import Field
from ...spectral.reference_solver import reference
from ...util.devices import describe_hardware
from ...util.exceptions import NotConverged
from .. import store
from . import deepxde_baseline, scimba_baseline

# The stored keys of the methods that are not recipes. They are part of the file names in data/laps.
REFERENCE_METHOD: Final = "classical"
DEEPXDE_METHOD: Final = "DeepXDE"
SCIMBA_METHOD: Final = "scimba"
type Method = Precise | Paper | Literal["classical", "DeepXDE", "scimba"]


@dataclass(frozen=True)
class BenchmarkCase:
    """A problem, a method, and the tolerance, seed and timeout with which the method is timed.

    With `single_thread`, the method runs on one core of the CPU, and its time is CPU time instead of wall time.
    """

    problem: Problem
    method: Method
    tol: float | None = None
    seed: int = 0
    max_seconds: float = 1800.0
    single_thread: bool = False

    def encode(self) -> dict[str, Any]:
        """Return the settings that identify the case in data/laps."""
        method = self.method if isinstance(self.method, str) else self.method.to_dict()
        settings = {
            "problem": self.problem.to_dict(),
            "method": method,
            "tol": self.tol,
            "seed": self.seed,
            "max_seconds": self.max_seconds,
        }
        return settings | {"threads": 1} if self.single_thread else settings


@dataclass
class TimingResult(store.Entry):
    """The errors of one timed run, and the times at which they were reached.

    Attributes:
        settings: The encoded `BenchmarkCase`.
        seconds: The elapsed wall or CPU times, excluding the evaluation of errors. The last one is the total.
        errors: The true relative error at each of those times, or NaN if the solution does not reach `t_end`.
        hardware: A description of the device.
        converged: False if the solver raised `NotConverged`, which includes a timeout.
        statistics: The peak memory ("megabytes"), the error estimate ("estimate") and the window count ("windows").
    """

    KIND = "laps"

    settings: dict[str, Any]
    seconds: list[float]
    errors: list[float]
    hardware: str
    converged: bool = True
    statistics: dict[str, float] = field(default_factory=dict)

    def encode(self) -> dict[str, Any]:
        """Return the stored record."""
        return {
            "settings": self.settings,
            "seconds": self.seconds,
            "errors": self.errors,
            "hardware": self.hardware,
            "finished": self.converged,
            "facts": self.statistics,
        }

    @classmethod
    def decode(cls, record: dict[str, Any]) -> Self:
        """Return the result in a stored record."""
        return cls(
            settings=record["settings"],
            seconds=record["seconds"],
            errors=record["errors"],
            hardware=record["hardware"],
            converged=record["finished"],
            statistics=record["facts"],
        )


def run_in_subprocess[Value](function: Callable[..., Value], *arguments: Any) -> Value:
    """Return `function(*arguments)`, evaluated in a newly spawned process."""
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def get_peak_megabytes() -> float:
    """Return the peak resident memory of this process in MB, or NaN on Windows."""
    if sys.platform == "win32":
        return math.nan
    import resource

    units_per_megabyte = 1e6 if sys.platform == "darwin" else 1e3
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / units_per_megabyte


@contextmanager
def restrict_to_one_core() -> Iterator[None]:
    """Restrict the calling thread, and the processes that it starts, to one core. Raise OSError except on Linux.

    XLA sizes its thread pool by this affinity, and ignores OMP_NUM_THREADS.
    """
    if sys.platform != "linux":
        raise OSError(f"A single-thread timing sets the CPU affinity, which needs Linux; got {sys.platform}.")
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def measure_case(case: BenchmarkCase, truth: Field, device: torch.device) -> TimingResult:
    """Time `case` on `device` in a new process, and measure its errors against `truth`."""
    with restrict_to_one_core() if case.single_thread else nullcontext():
        return run_in_subprocess(_measure_in_this_process, case, truth, device)


def _measure_in_this_process(case: BenchmarkCase, truth: Field, device: torch.device) -> TimingResult:
    """Do the work of `measure_case`. It changes environment variables and the thread count of torch."""
    problem, method, tol = case.problem, case.method, case.tol
    read_clock = time.process_time if case.single_thread else time.perf_counter
    if case.single_thread:
        device = torch.device("cpu")
        torch.set_num_threads(1)
    hardware = describe_hardware(Field.device if method == REFERENCE_METHOD else device)
    timing = TimingResult(case.encode(), [], [], hardware)

    def record_error(seconds: float, solution: Field | None) -> None:
        timing.seconds.append(seconds)
        if solution and solution.t_reached == problem.t_end:
            timing.errors.append(error(solution, truth))
        else:
            timing.errors.append(math.nan)

    def compute_error_at_log_spaced_epochs(solution: Solution) -> float | None:
        epoch = len(solution.history)
        if epoch < 4:
            return error(solution, truth)
        nearest_power_of_sqrt_2 = round(2 ** (round(2 * math.log2(epoch)) / 2))
        return error(solution, truth) if epoch == nearest_power_of_sqrt_2 else None

    if method in (DEEPXDE_METHOD, SCIMBA_METHOD):
        if device.type != "cuda":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        if method == SCIMBA_METHOD:
            snapshots = scimba_baseline.train_network(case.seed, case.max_seconds)
        else:
            snapshots = deepxde_baseline.train_network(case.seed)
        for seconds, snapshot in snapshots:
            record_error(seconds, snapshot)
        return timing

    with tempfile.TemporaryDirectory() as directory:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = directory  # excludes kernels that earlier runs compiled
        solution: Field | None
        start_time = read_clock()
        try:
            problem = Problem(**problem.to_dict())  # parsing and validation are part of the measured time
            if method == REFERENCE_METHOD:
                solution = reference(problem, tol or 1e-8, case.max_seconds)
            else:
                solution = solve(
                    problem,
                    tol,
                    recipe=method,
                    seed=case.seed,
                    device=device,
                    max_seconds=case.max_seconds,
                    monitor=None if tol else compute_error_at_log_spaced_epochs,
                )
        except NotConverged as failure:
            solution = failure.solution
            timing.converged = False
        seconds = read_clock() - start_time
        timing.statistics["megabytes"] = get_peak_megabytes()

    if isinstance(solution, Solution):
        for entry in solution.history:
            if "error" in entry:
                timing.seconds.append(entry["seconds"])
                timing.errors.append(entry["error"])
        if not tol:
            seconds = solution.seconds  # excludes the time spent in the monitor
        timing.statistics |= {"estimate": solution.error_estimate, "windows": len(solution.model.windows)}
        if timing.converged and not case.single_thread:  # other notebooks can then load this run
            solution.save(store.get_cache_directory() / store.compute_entry_name("runs", solution.settings))
    record_error(seconds, solution)
    return timing
