"""The response to a pass over time that misses the tolerance: a pass with a smaller target error, or an exception."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace

import torch

from ..analysis.problem_analysis import get_analysis
from ..estimation.estimator import ErrorEstimate
from ..estimation.instance_search import find_constant_instance
from ..lifting.selection import build_liftings
from ..lifting.smoothing import replace_smoothed_features
from ..pinn.model import Model
from ..pinn.window import Lifting, Window
from ..util.exceptions import FailureReason, NotConverged
from .decision_log import log_next_pass
from .error_budget import ACCEPTANCE_FACTOR, SAFETY_FACTOR, ErrorBudget, compute_series_error
from .state import INITIAL_ERROR_GAIN, AdaptiveState

# Limits.
MAX_PASS_COUNT = 6
MIN_ATTAINABLE_ERROR = 3e-11  # the smallest relative error to which one window can be trained
SATURATED_ERROR = 0.2  # a larger relative error has stopped growing, so it underestimates the amplification
SATURATION_CORRECTION = 10  # multiplies the amplification in that case
MAX_FAILED_CHECK_COUNT = 3  # consecutive acceptance checks, unless the error falls by the next factor across them
MIN_CHECK_IMPROVEMENT = 1.3
# The largest pointwise error, relative to the range of u, at which a failure is attributed to the equation.
MAX_DIAGNOSIS_ERRORS = {
    FailureReason.BLOW_UP: 0.3,
    FailureReason.STAGNATION: 0.3,
    FailureReason.ILL_POSED: 0.02,
    FailureReason.NON_FINITE: 0.02,
}

# A pass ends early if its error grows to this, relative to the scale of u. It would go on along a wrong solution.
MAX_PASS_ERROR = 0.1
MIN_DIVERGENT_GROWTH = 1.5  # of the inherited error, in the last window
MAX_EXTRAPOLATED_GROWTH = 30  # of an error, from that time to t_end

# The target error of the next pass.
INCOMPLETE_PASS_DIVISOR = 10  # a pass that ended early gives no global error from which to compute a factor
COARSE_PASS_RATIO = 2  # a pass whose target was this many times the nominal one is simply followed by the nominal one
MIN_TARGET_FACTOR = 0.1  # after any other pass, the target falls by the factor by which it missed, within these limits
MAX_TARGET_FACTOR = 0.8
MAX_WINDOW_REUSE_RATIO = 30  # of the last target to the next; the windows of a looser pass are too long to reuse

# The lifting function. Each error is the target error over the divisor.
MAX_INITIAL_ERROR_DIVISOR = 2  # a larger contribution of the initial mismatch leaves too little for the windows
REFINED_INITIAL_ERROR_DIVISOR = 30  # for the amplified truncation error of the series that then replaces it
MAX_TRUNCATION_ERROR_DIVISOR = 3  # exceeded if the scale of u is smaller than was estimated, or under amplification
REFINED_TRUNCATION_ERROR_DIVISOR = 8  # for the series that then replaces it

logger = logging.getLogger(__name__)


def compute_window_target(state: AdaptiveState, window: Window) -> float:
    """Return the target error of the pass of `state`, as it applies to `window`.

    The first pass knows the scale of u only up to that window, so its target is rescaled with u.
    """
    if state.pass_index:
        return state.budget.target_error
    half_ranges = get_analysis(state.model.problem).scales.half_ranges
    growth = min(window.scales[field] / half_ranges[field] for field in range(window.field_count))
    return state.budget.target_error * growth


def is_caused_by_own_error(failure: NotConverged, estimate: ErrorEstimate) -> bool:
    """Return whether the windows in `estimate` are too inaccurate for `failure` to be attributed to the equation."""
    if failure.reason not in MAX_DIAGNOSIS_ERRORS or not estimate.model.windows:
        return False
    max_error = MAX_DIAGNOSIS_ERRORS[failure.reason]
    return not all(instance.error.max_relative_final_error <= max_error for instance in estimate.instances)


def has_diverged(estimate: ErrorEstimate, tol: float) -> bool:
    """Return whether the error has been amplified so far that the pass should end before t_end."""
    progress = estimate.model.t_reached / estimate.model.problem.t_end
    if not 0 < progress < 1:
        return False
    _, errors = estimate.relative_error_curve
    is_too_large = errors[-1] > MAX_PASS_ERROR and estimate.relative_error * math.sqrt(progress) > tol
    return is_too_large and estimate.contributions[-1].amplification > MIN_DIVERGENT_GROWTH


def _extrapolate_growth(estimate: ErrorEstimate) -> float:
    """Return the growth of an error from the end of `estimate` to t_end, at the rate of its last segment."""
    last = estimate.contributions[-1]
    exponent = math.log(last.amplification) * (estimate.model.problem.t_end - last.t1) / (last.t1 - last.t0)
    return math.exp(min(exponent, math.log(MAX_EXTRAPOLATED_GROWTH)))


def plan_next_pass(state: AdaptiveState, estimate: ErrorEstimate, tol: float, device: torch.device) -> AdaptiveState:
    """Return the initial state of the next pass.

    Args:
        state: The initial state of the last pass.
        estimate: The error estimate of the last pass. It ends before t_end if that pass diverged, or failed by its
            own error.
        tol: The tolerance of the solve.
        device: The device of a new lifting function.

    Raises:
        NotConverged: If another pass cannot meet `tol`, or `MAX_PASS_COUNT` is reached.
    """
    model = estimate.model
    pass_index = state.pass_index + 1
    error_scale = float(estimate.field_scales[0])  # that of every field, in the units of the next pass
    previous_target = max(compute_window_target(state, window) for window in model.windows)
    previous_target *= error_scale / estimate.error_scale
    is_complete = model.t_reached == model.problem.t_end
    target_error = SAFETY_FACTOR * tol * error_scale
    _check_constant_instance(estimate)
    is_diverged = has_diverged(estimate, tol)
    lacked_amplifications = not (state.pass_index or state.failed_check_errors)  # which then explains its miss
    if not is_complete and not is_diverged:
        target_error = previous_target / INCOMPLETE_PASS_DIVISOR
    elif previous_target < COARSE_PASS_RATIO * target_error and not lacked_amplifications:
        factor = min(max(SAFETY_FACTOR * tol / estimate.relative_error, MIN_TARGET_FACTOR), MAX_TARGET_FACTOR)
        target_error = min(target_error, previous_target) * factor
    budget = ErrorBudget.from_estimate(target_error, estimate, _extrapolate_growth(estimate) if is_diverged else 1)

    correction = SATURATION_CORRECTION if estimate.relative_error > SATURATED_ERROR else 1
    if target_error < MIN_ATTAINABLE_ERROR * correction * max(budget.amplifications) * error_scale:
        raise budget.build_failure(f"tol={tol:g} needs smaller residuals than training can reach.", "Increase tol.")
    if pass_index == MAX_PASS_COUNT:
        if estimate.relative_error < SATURATED_ERROR:
            remedy = f"Increase tol to {estimate.relative_error / ACCEPTANCE_FACTOR:.0e} or more."
        else:
            remedy = "Reduce t_end."
        raise budget.build_failure(f"{MAX_PASS_COUNT} passes over time have not reached tol={tol:g}.", remedy)

    can_reuse_all = is_complete and previous_target < MAX_WINDOW_REUSE_RATIO * target_error
    reused_windows = model.windows if can_reuse_all else model.windows[:1]
    log_next_pass(estimate, tol, budget, len(reused_windows), is_diverged)
    return replace(
        state,
        model=Model(model.problem, refine_liftings(estimate, budget, tol, device)),
        budget=budget,
        window_length=0.0,  # unused, because the first window is planned
        error_gain=INITIAL_ERROR_GAIN,
        pass_index=pass_index,
        planned_windows=tuple(replace_smoothed_features(window) for window in reused_windows),
        estimate=None,
    )


def record_failed_check(state: AdaptiveState, estimate: ErrorEstimate, tol: float) -> AdaptiveState:
    """Return `state` with the error and the worst parameter instance of `estimate`, a failed acceptance check.

    Raises:
        NotConverged: If the last `MAX_FAILED_CHECK_COUNT` checks show too little improvement.
    """
    errors = (*state.failed_check_errors, estimate.relative_error)
    worst = estimate.worst_instance
    if (
        len(errors) >= MAX_FAILED_CHECK_COUNT
        and not errors[-1] * MIN_CHECK_IMPROVEMENT < errors[-MAX_FAILED_CHECK_COUNT]
    ):
        location = "".join(f", at {name} = {value:.6g}" for name, value in worst.parameter_values.items())
        if worst.initial_contribution > worst.error.absolute_error / 2:
            cause = "It is mostly the truncation error of the series of the initial state. Smooth the initial state."
        else:
            cause = "The residual is in regions too narrow for the collocation points. Widen the formulas' features."
        raise NotConverged(
            f"The acceptance check finds an error of {estimate.relative_error:.1e}{location}, too large for "
            f"tol={tol:g}, and further training does not reduce it. {cause}",
            FailureReason.UNRESOLVED,
        )
    worst_instances = (*state.worst_instances, dict(worst.parameter_values)) if worst.parameter_values else ()
    return replace(state, failed_check_errors=errors, worst_instances=worst_instances)


def refine_liftings(
    estimate: ErrorEstimate, budget: ErrorBudget, tol: float, device: torch.device
) -> Mapping[int, Lifting]:
    """Return the lifting functions for the next pass: more accurate ones if their error uses much of `budget`."""
    problem, liftings = estimate.model.problem, estimate.model.liftings
    if not liftings:
        return liftings
    target_error = budget.target_error
    series_error = compute_series_error(target_error, budget.amplifications[0])

    def compute_truncation_error() -> float:
        units = enumerate(budget.field_units)
        return max((liftings[field].truncation_error / unit for field, unit in units if field in liftings), default=0)

    def rebuild_liftings(error: float) -> Mapping[int, Lifting]:
        logger.debug("Rebuild the lifting function to an error of %.1e: it uses too much of the budget", error)
        return {**liftings, **build_liftings(problem, [error * unit for unit in budget.field_units], device)}

    initial_contribution = max(instance.initial_contribution for instance in estimate.instances)
    if initial_contribution > target_error / MAX_INITIAL_ERROR_DIVISOR:
        liftings = rebuild_liftings(target_error / REFINED_INITIAL_ERROR_DIVISOR / max(budget.amplifications[0], 1))
    elif compute_truncation_error() > series_error / MAX_TRUNCATION_ERROR_DIVISOR:
        liftings = rebuild_liftings(series_error / REFINED_TRUNCATION_ERROR_DIVISOR)
    relative_error = compute_truncation_error() / estimate.field_scales[0]
    if relative_error > SAFETY_FACTOR * tol:
        raise NotConverged(
            f"The series of the initial state has a truncation error of {relative_error:.1e} at its size limit, too "
            f"large for tol={tol:g}. Smooth the initial state, or increase tol to "
            f"{2 * relative_error / SAFETY_FACTOR:.0e}.",
            FailureReason.UNRESOLVED,
            0.0,
        )
    return liftings


def _check_constant_instance(estimate: ErrorEstimate) -> None:
    """Raise NotConverged if the error has saturated because u is constant at some parameter values."""
    problem = estimate.model.problem
    if not (problem.parameter_ranges and estimate.relative_error > SATURATED_ERROR):
        return
    if values := find_constant_instance(problem):
        # Adding 0.0 turns −0.0 into 0.0.
        instance = ", ".join(f"{name} = {round(value, 9) + 0.0:.6g}" for name, value in values.items())
        raise NotConverged(
            f"At {instance} the solution is constant. tol is relative to the variation of u in each parameter "
            "instance, so the instances near that one cannot meet it. Choose parameter ranges that exclude it.",
            FailureReason.UNRESOLVED,
        )
