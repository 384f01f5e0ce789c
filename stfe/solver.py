"""`solve`, and the validation of its arguments."""

import math
from collections.abc import Callable
from dataclasses import replace
from numbers import Integral
from typing import Any

import torch

from .adaptive.feature_smoothness import require_smooth_features
from .files.fingerprints import compute_fingerprints
from .files.model_transfer import require_compatible_recipe, require_same_problem, restore_recipe
from .files.storage import PathLike
from .pde.problem import Problem, require_problem
from .pde.validation import validate_positive_number
from .pinn.loss import estimate_activation_count
from .recipes import Paper, Precise
from .solution import Solution
from .training_run import TrainingRun
from .util.deadline import DeadlineExceeded, limit_duration
from .util.devices import choose_device
from .util.exceptions import NotConverged
from .util.progress import create_progress_bar
from .util.run_config import RunConfig
from .util.torch_state import use_default_torch_state

DEFAULT_TOL = 1e-4
MIN_TOL = 1e-10
MAX_PARAMETER_RANGE_COUNT = 4
DEFAULT_MAX_SECONDS = 1800.0  # for a solve to a tolerance; a fixed budget has no default timeout


@use_default_torch_state
def solve(
    problem: Problem,
    tol: float | None = None,
    *,
    recipe: Paper | Precise | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
    max_seconds: float | None = None,
    checkpoint: PathLike | None = None,
    monitor: Callable[[Solution], float | None] | None = None,
    resume_from: Solution | None = None,
) -> Solution:
    """Train a physics-informed network on `problem`, until its estimated error is within `tol`.

    `tol` bounds the global relative error

        E = rms(u_theta - u) / S,    S = min(rms(u), max(u) - min(u)),

    where u is the exact solution and u_theta is the computed one. The rms, the maximum and the minimum are taken over
    the whole domain and over 0 <= t <= t_end. If u is constant (its range is at most 1e-12 of its rms), S is its rms;
    if u is zero, S is 1. E is not a residual, a local error per step or a pointwise error. For several fields,
    `tol` bounds the E of each.

    Since u is unknown, E is estimated by integrating the error equation, with S computed from u_theta. A solution is
    returned only if that estimate is at most 0.7 * tol. The estimate is not a rigorous bound. For a parametric
    problem, E is defined for each parameter instance, and the largest estimate that a search finds is used.

    Args:
        problem: The equation, domain, boundary conditions, initial state and end time.
        tol: The tolerance on E, with 1e-10 <= tol < 1. The default is 1e-4. It must be None for a recipe with a fixed
            budget, which is `Paper()` or `Precise(steps=...)`.
        recipe: The training method: `Precise()`, the default, or `Paper()`.
        seed: A non-negative integer. It reproduces the network on the same machine with the same number of threads.
        device: "cpu", "cuda" or "cuda:N". "auto" and "auto:N" select an available GPU only for `Paper`, and only
            if a step has about as many activations as one of the default `Paper()` in 1D, or more.
        max_seconds: The timeout in seconds. The default is 1,800 with a tolerance, and none with a fixed budget.
        checkpoint: The path of a file that is rewritten after each time window, or each epoch of `Paper`. Repeating
            the call resumes from it.
        monitor: A callback that receives the current solution after each window or epoch. A number that it returns
            is stored in the history as "error". Its run time is not counted.
        resume_from: An earlier solution of the same problem, which may be partial, to continue to a later `t_end` or
            to a tighter `tol`. `tol` and `recipe` then default to its own. Its windows are kept if they are accurate
            enough, and are else the starting point. A fixed budget continues in windows of the same length. An
            existing `checkpoint` file takes precedence.

    Returns:
        The solution on 0 <= t <= t_end. Its `error_estimate` is the estimate of E, also with a fixed budget.

    Raises:
        ValueError: If an argument is invalid, `checkpoint` belongs to another run or is not writable, or
            `resume_from` has another problem or recipe.
        NotConverged: If `tol` cannot be met, `max_seconds` elapses, or the loss becomes non-finite. It has the
            attributes `reason`, `t` and `solution`, the best solution so far.
        KeyboardInterrupt: On Ctrl-C, with the best solution so far as its attribute `solution`.
    """
    if resume_from is not None:
        recipe, tol = _choose_resumed_settings(resume_from, problem, recipe, tol)
    recipe = Precise() if recipe is None else recipe
    settings = build_settings(problem, recipe, tol, seed)
    if resume_from is not None:
        require_compatible_recipe(resume_from.settings, resume_from.model, recipe, problem.t_end)
    require_smooth_features(problem, recipe)
    if monitor is not None and not callable(monitor):
        raise ValueError(f"monitor must be a callable that takes a Solution; got {monitor!r:.60}.")
    if max_seconds is None:
        max_seconds = DEFAULT_MAX_SECONDS if settings["tol"] else math.inf
    max_seconds = validate_positive_number(max_seconds, "max_seconds")
    activation_count = estimate_activation_count(problem, recipe) if isinstance(recipe, Paper) else 0
    config = RunConfig(settings["seed"], choose_device(device, activation_count), settings["tol"])
    with create_progress_bar("solve") as progress_bar:
        run = TrainingRun(problem, recipe, settings, config, progress_bar, checkpoint, monitor, resume_from)
        try:
            with limit_duration(max_seconds):
                return run.train()
        except DeadlineExceeded:
            failure = run.build_timeout_failure(max_seconds)
        except NotConverged as error:
            failure = error
        except KeyboardInterrupt as interrupt:
            interrupt.solution = run.build_best_solution()  # type: ignore[attr-defined]
            interrupt.add_note("The best solution so far is this exception's .solution: sys.last_exc.solution.")
            raise
    raise run.attach_best_solution(failure)


def _choose_resumed_settings(
    earlier: Solution, problem: Problem, recipe: Paper | Precise | None, tol: float | None
) -> tuple[Paper | Precise, float | None]:
    """Return `recipe` and `tol`, with those of `earlier` for None. Raise ValueError unless it solves `problem`."""
    if not isinstance(earlier, Solution):
        raise ValueError(f"resume_from must be a Solution, from stfe.solve or stfe.load(path); got {earlier!r:.60}.")
    require_problem(problem)
    require_same_problem(earlier.model, problem)
    if recipe is None:
        recipe = restore_recipe(earlier.settings, earlier.model, problem.t_end)
        if tol is not None and isinstance(recipe, Precise):
            recipe = replace(recipe, steps=None, windows=None)
    if tol is None and isinstance(recipe, Precise) and recipe.steps is None:
        tol = earlier.settings["tol"]
    return recipe, tol


def build_settings(problem: Problem, recipe: Paper | Precise, tol: float | None, seed: int) -> dict[str, Any]:
    """Validate the arguments that determine a result, and return them as a JSON-compatible dict.

    The dict identifies a run in checkpoints and cache keys. Its "tol" is None for a fixed budget.
    """
    require_problem(problem)
    _ = problem.equation.initial_fields  # raises ValueError if problem.initial is None
    if not isinstance(recipe, Paper | Precise):
        raise ValueError(f"recipe must be stfe.Paper(...) or stfe.Precise(...); got {recipe!r:.80}.")
    seed = validate_seed(seed)
    if isinstance(recipe, Precise) and recipe.steps is None:
        tol = DEFAULT_TOL if tol is None else validate_tol(tol)
    elif tol is not None:
        raise ValueError(
            f"tol must be None if recipe has a fixed budget; got tol={tol!r:.60}. "
            "Omit tol, or use stfe.Precise() without steps."
        )
    if problem.parameter_ranges and not (isinstance(recipe, Precise) and recipe.initial_feature):
        raise ValueError(
            "A parametric problem needs the precise recipe with initial_feature=True. "
            "Use stfe.Precise(), or select one parameter instance with problem.at(...)."
        )
    if problem.operator.means and isinstance(recipe, Paper):
        raise ValueError(
            "stfe.Paper does not support mean(...): its mini-batches give no quadrature. Use stfe.Precise()."
        )
    if problem.operator.fluxes and isinstance(recipe, Paper):
        raise ValueError(
            "stfe.Paper does not support a jump under a derivative: its network is smooth. Use stfe.Precise()."
        )
    if problem.operator.means and problem.parameter_ranges:
        raise ValueError(
            "A parametric problem cannot contain mean(...). Select each parameter instance with problem.at(...)."
        )
    if len(problem.parameter_ranges) > MAX_PARAMETER_RANGE_COUNT:
        raise ValueError(
            f"{len(problem.parameter_ranges)} constants are ranges; the limit is {MAX_PARAMETER_RANGE_COUNT}. "
            "Give single values for the others."
        )
    recipe_settings = recipe.to_dict() | compute_fingerprints(problem, recipe)
    return {"problem": problem.to_dict(), "recipe": recipe_settings, "tol": tol, "seed": seed}


def validate_seed(seed: int) -> int:
    """Return `seed` as an int. Raise ValueError unless it is a non-negative integer."""
    if isinstance(seed, bool) or not isinstance(seed, Integral) or seed < 0:
        raise ValueError(f"seed must be a non-negative integer; got seed={seed!r}.")
    return int(seed)


def validate_tol(tol: float) -> float:
    """Return `tol` as a float. Raise ValueError unless `MIN_TOL <= tol < 1`."""
    tol = validate_positive_number(tol, "tol")
    if not MIN_TOL <= tol < 1:
        raise ValueError(f"tol must satisfy {MIN_TOL:g} <= tol < 1; got tol={tol:g}.")
    return tol
