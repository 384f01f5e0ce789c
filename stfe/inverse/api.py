"""The public function `fit`, which estimates a problem's constants and functions with their standard errors."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from .. import solver
from ..pde.problem import Problem, require_problem, require_single_instance
from ..pde.validation import validate_positive_number
from ..solution import Solution
from ..symbolic.parser import format_name_suggestion
from ..util.deadline import DeadlineExceeded, limit_duration
from ..util.devices import choose_device
from ..util.exceptions import FailureReason, NotConverged
from ..util.torch_state import use_default_torch_state
from .all_at_once import fit_all_at_once
from .dependencies import require_sensitivity
from .first_frame import MAX_MODE_COUNT, FirstFrame
from .iterate import BestSolutionTracker, Iterate
from .observations import Observations, is_image_sequence
from .reduced_space import ReducedSpaceOptimizer
from .restarts import MultistartSearch
from .result import Fitted
from .unknowns import Unknowns

MAX_UNKNOWN_COUNT = 12
MAX_KNOT_COUNT = 100  # of all unknown functions
MAX_JACOBIAN_SIZE = 50_000_000  # entries, including those for the modes of a first frame
# The observations are unresolved if the solver's error exceeds both of these limits:
MAX_SOLVER_ERROR = 0.25  # its rms, relative to the error scale of the observations
MAX_RELATIVE_BIAS = 0.01  # its worst-case effect on a constant, relative to the scale of that constant


@use_default_torch_state
def fit(
    problem: Problem,
    samples: Any,
    unknown: Sequence[str],
    *,
    tol: float = 1e-6,
    seed: int = 0,
    device: str | torch.device = "auto",
    max_seconds: float = solver.DEFAULT_MAX_SECONDS,
) -> Fitted:
    """Estimate constants and tabulated functions of `problem`, with standard errors, by nonlinear least squares.

    With a known initial condition, a Gauss–Newton iteration varies the unknowns and calls `solve` at each iterate.
    With `initial=None` in `problem`, one network is trained on the observations and the PDE together, and the initial
    condition is estimated too. A fit that does not explain the observations is restarted from other values. Each
    field of a system is weighted by its own estimated noise. The smoothing of each function is chosen from the data.

    The frame at t = 0 of an image sequence is the initial condition if `problem.initial` is that frame or None. It is
    then denoised, and the standard errors include the effect of its noise.

    Args:
        problem: A problem without parameter ranges, whose `constants` and `functions` are the initial guess.
        samples: The observations: a dict or a data frame with the columns `x` (`y`, `z`), `t`, and one for each
            observed field, such as `u`. In a system, an empty cell or NaN means that the field was not observed in that
            row. Other columns and empty rows are ignored. Or an image sequence: an xarray DataArray, or a Dataset with
            a variable for each observed field, with those coordinates and with NaN for masked pixels. Each observed
            field needs at least two more values than there are unknown constants and knots. There may be at most
            1,000,000 rows or pixels, or 20,000 if one network is trained on them.
        unknown: The names of 1 to 12 of the problem's constants and functions, with at most 100 knots in all. They may
            appear in `rhs`, in a boundary condition, in the initial condition and in `definitions`.
        tol: The tightest tolerance of the inner solves; within that limit, the noise level determines their accuracy.
            As in `solve`, it is relative to the whole solution. It matters only if the observations are nearly exact,
            or much smaller than u elsewhere.
        seed: The seed of the networks' initialization, the collocation points and the restarts.
        device: "auto", "cpu", "cuda" or "cuda:N". "auto" selects the CPU.
        max_seconds: The timeout in seconds, for the whole fit.

    Returns:
        The estimates, their standard errors, and the solution at them.

    Raises:
        ValueError: If an argument is invalid. That includes a sample that is not finite or is outside the domain, an
            unknown that no formula depends on, and a constant that only sets the position of a discontinuity in `rhs`
            or in a boundary condition. It also includes `initial=None`, without a first frame, with an unknown
            function, several fields, a fourth derivative or `mean`.
        NotConverged: If the fit fails. Its `solution` is the best solution so far, if there is one. Its `reason` is
            MISFIT if no starting point leads to a solution that explains the observations; UNRESOLVED if the solver's
            error is too large relative to them, or if with `initial=None` they are too few for standard errors;
            STAGNATION if the iteration does not converge; TIMEOUT after `max_seconds`; or the reason why `solve` failed
            at the initial guess or at the required tolerance. After a timeout, its `fitted` has the best estimates so
            far with their standard errors, if there are any.
        KeyboardInterrupt: Re-raised with the best result so far as its attributes `solution` and `fitted`.
    """
    start_time = time.perf_counter()
    require_problem(problem)
    require_single_instance(problem)
    names = _validate_unknown_names(problem, unknown)
    observations = Observations.from_table(samples, problem)
    tol = solver.validate_tol(tol)
    seed = solver.validate_seed(seed)
    torch_device = choose_device(device)
    max_seconds = validate_positive_number(max_seconds, "max_seconds")
    first_frame = FirstFrame.find(problem, observations, seed) if is_image_sequence(samples) else None
    if first_frame:
        problem, observations = (
            first_frame.apply_to(problem),
            observations.omit_initial_values(list(first_frame.frames)),
        )
    unknowns = Unknowns.from_problem(names, problem)
    _require_suitable_observation_count(observations, unknowns, first_frame)
    tracker = BestSolutionTracker()

    def build_best_fit() -> Fitted | None:
        iterate = tracker.build_iterate()
        return Fitted.from_iterate(iterate, unknowns, time.perf_counter() - start_time) if iterate else None

    try:
        with limit_duration(max_seconds - (time.perf_counter() - start_time)):
            if problem.initial is None:
                iterate = fit_all_at_once(observations, unknowns, tol, seed, torch_device, tracker)
            else:
                solve = partial(solver.solve, seed=seed, device=torch_device, max_seconds=max_seconds)
                optimizer = ReducedSpaceOptimizer(observations, unknowns, tol, solve, tracker, first_frame)
                iterate = _fit_reduced_space(optimizer, seed)
    except DeadlineExceeded:
        raise _build_timeout_error(max_seconds, unknowns, tracker.solution, build_best_fit()) from None
    except KeyboardInterrupt as interrupt:
        interrupt.solution, interrupt.fitted = tracker.solution, build_best_fit()  # type: ignore[attr-defined]
        raise
    return Fitted.from_iterate(iterate, unknowns, time.perf_counter() - start_time)


def _require_suitable_observation_count(
    observations: Observations, unknowns: Unknowns, first_frame: FirstFrame | None
) -> None:
    """Raise ValueError if the unknowns can fit all observations of a field, or if their Jacobian is too large."""
    parameter_count = sum(unknowns.sizes)
    if not observations.values:
        raise ValueError("samples has only the frame at t = 0, which is the initial condition. Add later frames.")
    for name, count in zip(observations.values, observations.counts.tolist(), strict=True):
        if count < parameter_count + 2:
            is_only_field = len(observations.values) == 1
            label, alternative = ("samples", "") if is_only_field else (f"samples of {name}", ", or omit that column")
            raise ValueError(
                f"{count} {label} cannot determine {parameter_count} constants{' and knots' if unknowns.grids else ''} "
                f"and their standard errors. Pass at least {parameter_count + 2} {label}{alternative}."
            )
    column_count = parameter_count + (len(first_frame.frames) * MAX_MODE_COUNT if first_frame else 0)
    if column_count * len(observations) > MAX_JACOBIAN_SIZE:
        raise ValueError(
            f"With {parameter_count} constants and knots{' and a noisy first frame' if first_frame else ''}, there may "
            f"be at most {MAX_JACOBIAN_SIZE // column_count:,} samples; got {len(observations):,}. Subsample them."
        )


def _fit_reduced_space(optimizer: ReducedSpaceOptimizer, seed: int) -> Iterate:
    """Return the best minimum over all starting points.

    Raises:
        NotConverged: If that minimum is a misfit, has not converged, or does not resolve the observations.
    """
    result = MultistartSearch(optimizer, optimizer.descend_from_initial_guess(), seed).find_best_minimum()
    evaluation = result.iterate.evaluation
    if evaluation.is_misfit:
        constants = optimizer.unknowns.format_values(evaluation.solution.problem)
        message = (
            f"No constants that were tried explain the samples. At the best, {constants}, "
            f"{evaluation.describe_misfit()}. Check the equation, the boundary conditions, the initial condition and "
            "the constants that are not fitted. If they are correct, use an initial guess closer to the true values."
        )
        raise NotConverged(message, FailureReason.MISFIT, None, evaluation.solution)
    if result.failure:
        raise result.failure
    _require_resolved_observations(result.iterate, optimizer.min_tol)
    return result.iterate


def _require_resolved_observations(iterate: Iterate, tol: float) -> None:
    """Raise NotConverged if the solver's error is comparable to the observations, which invalidates standard errors."""
    evaluation, observations = iterate.evaluation, iterate.evaluation.observations
    relative_bias = np.max(evaluation.solver_error_norms @ iterate.unit_standard_errors)
    are_constants_determined = relative_bias < MAX_RELATIVE_BIAS and not iterate.linearization.non_identifiable_groups
    relative_errors = evaluation.solver_error_rms / observations.error_scales
    if are_constants_determined or relative_errors.max() < MAX_SOLVER_ERROR:
        return
    index = relative_errors.argmax()
    name = list(observations.values)[index]
    observation_scale, solution_scale = observations.error_scales[index], evaluation.error_scales[index]
    required_tol = MAX_RELATIVE_BIAS * observation_scale / solution_scale
    is_attainable = required_tol >= solver.MIN_TOL
    remedy = f"Pass tol={required_tol:.0e} or less." if is_attainable else f"Add samples of larger {name}."
    message = (
        f"With tol={tol:g}, the solver's rms error in {name}, {evaluation.solver_error_rms[index]:.1e}, is too large "
        f"for samples of scale {observation_scale:.1e}: tol is relative to the scale of the whole solution, "
        f"{solution_scale:.1e}. {remedy}"
    )
    raise NotConverged(message, FailureReason.UNRESOLVED, None, evaluation.solution)


def _build_timeout_error(
    max_seconds: float, unknowns: Unknowns, best_solution: Solution | None, best_fit: Fitted | None
) -> NotConverged:
    cause = f"max_seconds={max_seconds:g} ran out"
    if best_solution is None:
        return NotConverged(f"{cause} before the first solution. Increase max_seconds.", FailureReason.TIMEOUT, 0.0)
    estimates = best_fit.describe_estimates() if best_fit else unknowns.format_values(best_solution.problem)
    coverage = ""
    if best_solution.t_reached < unknowns.initial_problem.t_end:
        coverage = f"They use only the samples up to t = {best_solution.t_reached:.4g}, where their solution ends. "
    message = (
        f"{cause}. The best estimates so far{', in `.fitted`,' if best_fit else ''} are {estimates}. {coverage}"
        "Increase max_seconds, or use these values as the initial guess."
    )
    return NotConverged(message, FailureReason.TIMEOUT, best_solution.t_reached, best_solution, best_fit)


def _validate_unknown_names(problem: Problem, unknown: Any) -> list[str]:
    """Return the distinct names in `unknown`, the constants first. Raise ValueError if they cannot be fitted."""
    if isinstance(unknown, Mapping):
        raise ValueError(
            "unknown must be a list of names; got a mapping. Set the initial guess in the problem's constants."
        )
    names = [unknown] if isinstance(unknown, str) else unknown
    has_valid_length = hasattr(names, "__len__") and 0 < len(names) <= MAX_UNKNOWN_COUNT
    if not has_valid_length or not all(isinstance(name, str) for name in names):
        raise ValueError(
            f"unknown must name 1 to {MAX_UNKNOWN_COUNT} constants or functions, as in ['d']; got {unknown!r:.60}."
        )
    names = sorted(dict.fromkeys(names), key=lambda name: name in problem.functions)
    for name in names:
        if name not in problem.constants and name not in problem.functions:
            suggestion = format_name_suggestion(name, [*problem.constants, *problem.functions])
            raise ValueError(
                f"unknown contains {name!r}, which is not a constant or a function of the problem.{suggestion} "
                "Use it in a formula, and set its initial guess in `constants` or `functions`."
            )
    knot_count = sum(problem.functions[name].values.size for name in names if name in problem.functions)
    if knot_count > MAX_KNOT_COUNT:
        raise ValueError(
            f"The unknown functions have {knot_count:,} knots; the limit is {MAX_KNOT_COUNT}. Use a coarser grid."
        )
    require_sensitivity(problem, names)
    return names
