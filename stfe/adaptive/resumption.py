"""The state from which training continues an earlier solution, to a later end time or to a tighter tolerance.

Each function takes the earlier windows as a model of the new problem, as `files/model_transfer.py` returns it.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from ..analysis.problem_analysis import get_analysis
from ..estimation.estimator import REGULARIZATION_MARGIN, ErrorEstimate
from ..lifting.smoothing import replace_smoothed_features
from ..pinn.model import Model
from ..pinn.window import Window
from ..recipes import Paper, Precise
from ..symbolic.jets import JetLayout
from ..util.arrays import compute_error_scale, compute_rms
from ..util.history import HistoryEntry
from ..util.run_config import RunConfig
from . import architecture, controller, passes
from .error_budget import ACCEPTANCE_FACTOR, RESERVE_DIVISOR, SAFETY_FACTOR, ErrorBudget
from .state import AdaptiveState

UNIT_SAMPLE_COUNT = 2048  # points in space and time, on which the scales of the fields are compared

logger = logging.getLogger(__name__)


def has_suitable_inputs(model: Model, recipe: Precise) -> bool:
    """Return whether the networks of `model` have the inputs that its problem needs up to the new t_end.

    A term that acts only at later times can break a symmetry that an encoding assumes, or add a singular feature.
    """

    def describe_inputs(window: Window) -> tuple[object, ...]:
        counts = [[feature.count for feature in features] for features in window.input_features]
        return window.encodings, counts

    first = model.windows[0]
    scales = get_analysis(model.problem).scales
    expected = architecture.create_window(model.truncate(0), recipe, scales, first.t1, seed=0)
    return describe_inputs(replace_smoothed_features(first)) == describe_inputs(expected)


def select_finished_windows(model: Model, recipe: Paper | Precise, history: Sequence[HistoryEntry]) -> Model:
    """Return the leading windows of `model` that have had the whole fixed budget of `recipe`, according to `history`.

    Their times are rounded as the trainers round those of the windows that follow.
    """
    if isinstance(recipe, Paper):
        final_entries = [
            entry for entry in history if entry["epoch"] >= recipe.epochs or entry["loss"] <= recipe.loss_tolerance
        ]
    else:
        final_entries = [entry for entry in history if entry["step"] >= (recipe.steps or 0)]
    finished_count = max((entry["window"] + 1 for entry in final_entries), default=0)
    t_end, window_count = model.problem.t_end, recipe.windows or 1
    windows = (
        replace(window, t0=t_end * (index / window_count), t1=t_end * ((index + 1) / window_count))
        for index, window in enumerate(model.windows[:finished_count])
    )
    return replace(model, windows=tuple(windows))


def create_resumed_state(model: Model, run: RunConfig) -> tuple[AdaptiveState, ErrorEstimate | None]:
    """Return the state from which `controller.train_windows` continues `model`, and the error estimate of `model`.

    With a fixed budget, all windows are kept, and there is no estimate. With a tolerance, there are two cases:

    - Windows that are far less accurate than `run.tol` serve as the loose first pass.
    - Otherwise the leading windows are kept for as long as they leave enough of the error budget, and the others
      are planned for further training.
    """
    problem, tol = model.problem, run.tol
    scales = get_analysis(problem).scales
    window_length = max(window.length for window in model.windows[-2:])  # the old t_end may have cut the last one
    field_units = _measure_field_units(model, run.device)
    loose_error = max(SAFETY_FACTOR * (tol or 1), controller.DEFAULT_CONFIG.initial_pass_tolerance) * scales.error_scale
    loose_budget = ErrorBudget.without_amplification(loose_error, problem.t_end, field_units)
    if tol is None:
        return AdaptiveState(model, loose_budget, window_length), None

    estimates = _estimate_window_by_window(model, field_units, SAFETY_FACTOR * tol * scales.error_scale)
    estimate = estimates[-1]
    logger.debug("The earlier windows have an error of %.2e", estimate.relative_error)
    if not estimate.relative_error < passes.MAX_WINDOW_REUSE_RATIO * SAFETY_FACTOR * tol:
        logger.info("The %d earlier windows serve as the first pass: tol is far below their error", len(model.windows))
        return AdaptiveState(model, loose_budget, window_length, estimate=estimate), estimate

    target_error = SAFETY_FACTOR * tol * estimate.error_scale
    budget = replace(ErrorBudget.from_estimate(target_error, estimate), field_units=field_units)
    liftings = passes.refine_liftings(estimate, budget, tol, run.device)
    is_lifting_kept = all(
        field in model.liftings and lifting.truncation_error >= model.liftings[field].truncation_error
        for field, lifting in liftings.items()
    )
    kept = next((item for item in reversed(estimates) if is_lifting_kept and _is_within_budget(item, budget)), None)
    kept_model = kept.model if kept else Model(problem, liftings)
    planned_windows = tuple(map(replace_smoothed_features, model.windows[len(kept_model.windows) :]))
    logger.info(
        "Of the earlier windows, %d are kept, and %d are trained further", len(kept_model.windows), len(planned_windows)
    )
    state = AdaptiveState(
        kept_model, budget, window_length, pass_index=1, planned_windows=planned_windows, estimate=kept
    )
    return state, estimate


def _estimate_window_by_window(model: Model, field_units: Sequence[float], target_error: float) -> list[ErrorEstimate]:
    """Return the estimate that training would have after each window of `model`."""
    estimate = ErrorEstimate.create_initial(model.truncate(0), field_units=field_units)
    estimates = []
    for window in model.windows:
        _, estimate, _ = estimate.add_window(window, 0.0, REGULARIZATION_MARGIN * target_error, 1.0)
        estimates.append(estimate)
    return estimates


def _is_within_budget(estimate: ErrorEstimate, budget: ErrorBudget) -> bool:
    """Return whether a pass would be accepted if, after the windows of `estimate`, it added only its reserve."""
    remaining_fraction = 1 - estimate.model.t_reached / estimate.model.problem.t_end
    reserve = budget.target_error * math.sqrt(remaining_fraction / RESERVE_DIVISOR)
    total_error = math.hypot(budget.compute_accumulated_error(estimate), reserve)
    return total_error <= ACCEPTANCE_FACTOR / SAFETY_FACTOR * budget.target_error


def _measure_field_units(model: Model, device: torch.device) -> tuple[float, ...]:
    """Return the error scale of each field of `model`, relative to that of the first."""
    problem = model.problem
    sobol = torch.quasirandom.SobolEngine(len(problem.geometry.variable_names) + 1, scramble=True, seed=0)
    points = sobol.draw(UNIT_SAMPLE_COUNT, dtype=torch.float64)
    x, t = problem.geometry.map_from_unit_cube(points[:, :-1]), model.t_reached * points[:, -1]
    fields = model.evaluate_jet(x.to(device), t.to(device), JetLayout(problem.dim, 0))[0, : len(problem.field_names)]
    scales = [compute_error_scale(compute_rms(u), float(u.max() - u.min())) for u in fields.cpu().numpy()]
    return tuple(scale / scales[0] for scale in scales)
