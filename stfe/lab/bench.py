"""`Lab` loads or trains the runs of a notebook, and `report` displays their errors and provenance."""

import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from IPython.display import display

from ..loading import load
from ..pde.problem import Problem
from ..pde.validation import validate_positive_number
from ..recipes import Paper, Precise
from ..solution import Solution
from ..solver import build_settings, solve
from ..spectral.error_measures import error
from ..spectral.field import Exact, ExactFormulas, Field
from ..util.arrays import Array
from ..util.devices import choose_device
from ..util.exceptions import FailureReason
from . import references, store, versions
from .grid_field import GridField, tabulate_field
from .runner import regression
from .runs import Run, record_outcome
from .timing import measurement

# What `retrain=True` recomputes under each profile.
PROFILES = {
    "quick": "the precise recipe, one seed, to a loose tolerance",
    "standard": "the precise recipe, one seed, and the fits",
    "full": "the precise recipe, all seeds, and every study of the fits",
    "paper": "the paper's recipe",
    "benchmark": "every timed run of notebook 13",
    "scimba": "the single-thread runs of notebook 13, which compare the precise recipe with scimba",
    "references": "the reference solutions",
    "stored": "only what is missing from data/",
}
QUICK_TOL = 1e-2
QUICK_STEP_COUNT = 12
# By dimension: the numbers of points per axis and of times at which the error is recorded during training.
HISTORY_GRID_SIZES = {1: (201, 11), 2: (33, 6), 3: (9, 4)}
FULL_SIZE_EPOCH_COUNT = 500
OUTDATED_LABEL = ", computed by an earlier version of the method"


@dataclass(eq=False)
class Result:
    """A solution and the field against which its error is measured.

    Attributes:
        solution: The trained solution.
        truth: The exact solution or the reference solution.
        loaded: Whether the solution was loaded rather than trained.
        work_fraction: The training work, as a fraction of that which the paper states.
        is_scalable: Whether the notebook parameter `full_size` raises the work to that of the paper.
        failure: The reason for which the run did not converge, or None. `solution` is then the best one so far.
    """

    solution: Solution
    truth: Field
    loaded: bool
    work_fraction: float = 1.0
    is_scalable: bool = False
    failure: FailureReason | None = None

    @cached_property
    def tabulated(self) -> GridField:
        """`solution` on the grid of a tabulated `truth`, or else on the test grid, up to the time that it reached."""
        return tabulate_field(self.solution, self.truth.point_count if isinstance(self.truth, GridField) else None)

    @cached_property
    def error(self) -> float:
        """The relative L2 error on the grid of `tabulated`. It is NaN if that has no time after 0."""
        time_count = len(self.tabulated.times)
        return error(self.tabulated, self.truth, self.tabulated.point_count, time_count) if time_count > 1 else math.nan

    @cached_property
    def pointwise_error(self) -> Array:
        """`solution` minus `truth` on the grid of `tabulated`, for a problem with one field."""
        grid = self.tabulated.grid
        return self.tabulated(**grid) - self.truth(**grid)

    @property
    def failure_label(self) -> str:
        """The reason for a failure and the time that `solution` reached, as text; or an empty string."""
        if not self.failure:
            return ""
        interval = f"t = {self.solution.t_reached:.3g} of {self.solution.problem.t_end:g}"
        return f"NOT CONVERGED ({self.failure}; reached {interval})"

    @property
    def budget_label(self) -> str:
        """The tolerance or the training budget, as text."""
        tol, recipe = self.solution.settings["tol"], self.solution.settings["recipe"]
        if recipe["name"] == "Precise":
            budget = f"tol={tol:g}" if tol else f"{recipe['steps']} steps"
            return f"{budget}, {self.failure_label}" if self.failure else budget
        if self.work_fraction != 1:
            return f"{100 * self.work_fraction:.2g}% of full size"
        is_full_size = recipe["epochs"] == FULL_SIZE_EPOCH_COUNT and not recipe["steps_per_epoch"]
        return "full size" if is_full_size else "a short run"

    @property
    def provenance(self) -> str:
        """Whether the solution was loaded or trained, with its training time and hardware, as text."""
        training = f"{self.solution.seconds:.0f} s on {self.solution.hardware}"
        if not self.loaded:
            return f"trained now, in {training}{self.reference_provenance}"
        version_label = _format_version_label("runs", self.solution.settings)
        return f"loaded{version_label}; its training took {training}{self.reference_provenance}"

    @property
    def reference_provenance(self) -> str:
        """The clause that labels an outdated reference solution, or else an empty string."""
        truth = self.truth
        if isinstance(truth, references.TabulatedReference) and versions.is_outdated("references", truth.settings):
            return f"; scored against a stored reference{OUTDATED_LABEL}"
        return ""


class Lab:
    """Loads results from data/ or the cache, and computes and caches those that are missing.

    Args:
        profile: A key of `PROFILES`. It selects the results to which `retrain` applies.
        retrain: Whether to recompute those results even if they are stored.
        device: The training device, as for `stfe.solve`.

    Raises:
        ValueError: If `profile` or `device` is invalid.
    """

    def __init__(self, profile: str = "standard", retrain: bool = False, device: str = "auto") -> None:
        if profile not in PROFILES:
            raise ValueError(f"Unknown profile {profile!r}. Use one of {', '.join(PROFILES)}.")
        choose_device(device)  # validates it; each run resolves "auto" for itself
        self.profile = profile
        self.retrain = retrain
        self.device = device
        self._entries: dict[str, tuple[Any, bool]] = {}

    def run(
        self,
        problem: Problem,
        recipe: Paper | Precise | None = None,
        tol: float | None = None,
        seed: int = 0,
        exact: ExactFormulas | None = None,
        in_standard_profile: bool = True,
        reference_tol: float | None = None,
        reference_point_count: int | None = None,
        max_seconds: float | None = None,
    ) -> Result:
        """Load or train a solution, and pair it with the exact solution or the reference solution.

        Args:
            problem: The problem. Its constants must be numbers, not ranges.
            recipe: The recipe; `Precise()` by default.
            tol: The tolerance, as for `stfe.solve`.
            seed: The random seed of training.
            exact: The exact solution, as for `stfe.Exact`. Without it, the error is measured against the reference.
            in_standard_profile: False for a run that the profiles quick and standard do not retrain: a further seed of
                a study, or an expensive run.
            reference_tol: The tolerance of the reference solution. Its default depends on the dimension.
            reference_point_count: Its number of points on each axis. The default is that of the test grid.
            max_seconds: A timeout, which becomes one of the settings that identify the run. A run with a timeout that
                does not converge, for any reason, is stored and returned with its `failure`.

        Raises:
            ValueError: If a constant of `problem` is a range.
            NotConverged: If the reference solver does not converge, or if training without `max_seconds` does not.
        """
        if problem.parameter_ranges:
            raise ValueError(
                f"constants has a range for {', '.join(problem.parameter_ranges)}, but this run is scored against one "
                "solution. Give each constant a number, or solve the parametric problem with stfe.solve(problem), "
                "as in notebook 15."
            )
        exact_solution = Exact(problem, exact) if exact else None
        run, loaded = self.get_run(
            problem, recipe or Precise(), tol, seed, exact_solution, in_standard_profile, max_seconds
        )
        truth = exact_solution or self.get_reference(problem, tol=reference_tol, point_count=reference_point_count)
        return Result(run.solution, truth, loaded, failure=run.failure)

    def get_solution(
        self, problem: Problem, recipe: Paper | Precise, tol: float | None, seed: int
    ) -> tuple[Solution, bool]:
        """Load or train a converged solution, and return it with whether it was loaded. See `run` for the arguments."""
        run, loaded = self.get_run(problem, recipe, tol, seed)
        return run.solution, loaded

    def get_run(
        self,
        problem: Problem,
        recipe: Paper | Precise,
        tol: float | None,
        seed: int,
        exact_solution: Exact | None = None,
        in_standard_profile: bool = True,
        max_seconds: float | None = None,
    ) -> tuple[Run, bool]:
        """Load or train a run, and return it with whether it was loaded.

        If `tol` is None, the history records the error against `exact_solution`. See `run` for the other arguments.
        """
        if isinstance(recipe, Paper):
            in_profile = self.profile == "paper"
        else:
            in_profile = self.profile == "full" or (in_standard_profile and self.profile in ("quick", "standard"))
            if self.profile == "quick" and in_profile and self.retrain:
                tol = tol and max(tol, QUICK_TOL)
                recipe = replace(recipe, steps=recipe.steps and min(recipe.steps, QUICK_STEP_COUNT))

        settings = build_settings(problem, recipe, tol, seed)
        if max_seconds is not None:
            settings["max_seconds"] = validate_positive_number(max_seconds, "max_seconds")

        def train_run(checkpoint: Path) -> Run:
            monitor = _build_error_monitor(exact_solution) if exact_solution and tol is None else None
            options: dict[str, Any] = {
                "device": self.device,
                "max_seconds": max_seconds,
                "checkpoint": checkpoint,
                "monitor": monitor,
            }
            train_solution = partial(solve, problem, tol, recipe=recipe, seed=seed, **options)
            return Run(train_solution()) if max_seconds is None else record_outcome(train_solution, problem, settings)

        def load_run(path: Path) -> Run:
            return Run.load(path, partial(load, device=self.device, features=recipe.features))

        return self.get_entry("runs", settings, load_run, train_run, in_profile)

    def get_reference(
        self, problem: Problem, method: str = "converged", tol: float | None = None, point_count: int | None = None
    ) -> references.TabulatedReference:
        """Load or compute a reference solution on the test grid.

        Args:
            problem: The problem.
            method: "converged" for `stfe.reference`, or "literature" for the 512-mode Fourier solution of 4.1.
            tol: The tolerance of a converged reference. Its default depends on the dimension.
            point_count: The number of points on each axis. The default is that of the test grid.
        """
        settings = references.build_reference_settings(problem, method, tol, point_count)
        reference, _ = self.get_entry(
            "references",
            settings,
            references.TabulatedReference.load,
            lambda _: references.compute_reference(problem, settings),
            in_profile=self.profile == "references",
        )
        return reference

    def get_timing(self, case: measurement.BenchmarkCase, truth: Field) -> measurement.TimingResult:
        """Load the timing of `case`, or measure it in a new process with its errors against `truth`."""

        def measure_timing(_: Path) -> measurement.TimingResult:
            return measurement.measure_case(case, truth, choose_device(self.device))

        in_profile = self.profile == "benchmark" or (self.profile == "scimba" and case.single_thread)
        timing, _ = self.get_entry("laps", case.encode(), measurement.TimingResult.load, measure_timing, in_profile)
        return timing

    def print_provenance(self, kind: str) -> None:
        """Print how many entries of `kind` ("laps" for timings, or "fits") were loaded and how many computed."""
        entries = (pair for name, pair in self._entries.items() if name.startswith(kind))
        print(_describe_provenance(kind, entries))

    def get_entry(
        self,
        kind: str,
        settings: dict[str, Any],
        read: Callable[[Path], Any],
        compute: Callable[[Path], Any],
        in_profile: bool,
    ) -> tuple[Any, bool]:
        """Load a cache entry, or compute and save it.

        Under run_all.py, which sets STFE_RUN, the cache holds only what that command has computed. Its entries are
        then reused even with `retrain`, and do not count as loaded.

        Args:
            kind: A key of `store.FILE_KINDS`.
            settings: The settings that identify the entry.
            read: Loads an entry from a path.
            compute: Computes the entry, given a path that it may use for a checkpoint.
            in_profile: Whether `retrain` applies to this entry.

        Returns:
            The entry, and whether it was loaded.
        """
        name = store.compute_entry_name(kind, settings)
        if name in self._entries:
            return self._entries[name]
        cache_directory = store.get_cache_directory()
        is_under_runner = "STFE_RUN" in os.environ
        if in_profile and self.retrain:
            directories = [cache_directory] if is_under_runner else []
        else:
            directories = [store.get_data_directory(), cache_directory]

        if found := store.find_entry(kind, settings, read, directories):
            entry, directory = found
            loaded = not (is_under_runner and directory == cache_directory)
        else:
            checkpoint = cache_directory / "checkpoints" / name
            entry = compute(checkpoint)
            loaded = False
            entry.save(cache_directory / name)
            checkpoint.unlink(missing_ok=True)

        if is_under_runner:  # `run_all.py --store` deletes the entries that have no marker
            marker = cache_directory / "used" / store.compute_entry_name(kind, entry.settings)
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
        self._entries[name] = entry, loaded
        return entry, loaded


def report(results: dict[str, Result], text: str | None = None) -> None:
    """Display the error, the error estimate and the provenance of each run.

    The metrics are also attached to the output's metadata, from which run_all.py reads them.

    Args:
        results: The runs, by label.
        text: Displayed instead of the default lines.
    """
    lines = []
    metrics: regression.MetricsByLabel = {}
    for label, result in results.items():
        solution = result.solution
        errors = f"error {result.error:.2e}, estimated {solution.error_estimate:.2e}"
        lines.append(f"{label}, {result.budget_label}: {errors}\n    {result.provenance}")
        metrics[label] = {  # these keys are stored in the notebooks
            "error": result.error,
            "estimate": solution.error_estimate,
            "tol": solution.settings["tol"],
            "seconds": solution.seconds,
            "hardware": solution.hardware,
            "loaded": result.loaded,
            "size": result.budget_label,
            "fraction": result.work_fraction,
            "scales": result.is_scalable,
            "recipe": solution.settings["recipe"]["name"],
            "settings": regression.compute_comparison_key(solution.settings),
            "file": store.compute_entry_name("runs", solution.settings),
        }
        if result.failure:  # JSON has no NaN or infinity
            undefined = [key for key in ("error", "estimate") if not math.isfinite(metrics[label][key])]
            metrics[label] |= dict.fromkeys(undefined) | {"failure": result.failure.value}
    data = {"text/plain": text or "\n".join(lines), regression.ERRORS_MIME_TYPE: regression.format_errors(metrics)}
    display(data, raw=True, metadata={"stfe": metrics})


def report_summary(results: dict[str, Result]) -> None:
    """Call `report`, but display only one line for each provenance and hardware."""
    text = _describe_provenance("runs", ((result.solution, result.loaded) for result in results.values()))
    if outdated_count := sum(bool(result.reference_provenance) for result in results.values()):
        text += f"\n{outdated_count} of {len(results)} scored against a stored reference{OUTDATED_LABEL}"
    report(results, text)


def _build_error_monitor(exact_solution: Exact) -> Callable[[Solution], float]:
    grid_size = HISTORY_GRID_SIZES[exact_solution.problem.dim]
    return lambda solution: error(solution, exact_solution, *grid_size)


def _format_version_label(kind: str, settings: dict[str, Any]) -> str:
    return OUTDATED_LABEL if versions.is_outdated(kind, settings) else ""


def _describe_provenance(kind: str, entries: Iterable[tuple[Any, bool]]) -> str:
    """Return one line for each provenance and hardware. `entries` has pairs of an entry and whether it was loaded."""
    durations: dict[tuple[str, str], list[float]] = {}
    for entry, loaded in entries:
        version_label = _format_version_label(kind, entry.settings)
        provenance = f"loaded{version_label}; they took" if loaded else "computed now, in"
        durations.setdefault((provenance, entry.hardware), []).append(np.max(entry.seconds))
    noun = "timed runs" if kind == "laps" else kind
    return "\n".join(
        f"{len(seconds)} {noun} {provenance} {sum(seconds):.0f} s on {hardware}"
        for (provenance, hardware), seconds in durations.items()
    )
