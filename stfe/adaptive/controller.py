"""The precise recipe: passes over time, in which each window is trained until it meets its local tolerance.

A loose first pass measures how errors are amplified. The next divides the tolerance accordingly, and a pass that
still misses it is repeated more tightly from its own parameters. `policy.py` has the decisions and their thresholds.
"""

import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch

from ..analysis.problem_analysis import get_analysis
from ..analysis.scales import Scales
from ..estimation.estimator import ErrorEstimate
from ..lifting.selection import build_liftings, choose_first_window_length
from ..lifting.smoothing import split_smoothed_features
from ..pde.problem import Problem
from ..pinn.model import Model
from ..pinn.window import Window
from ..recipes import Precise
from ..util.deadline import check_deadline, get_remaining_seconds
from ..util.exceptions import NotConverged
from ..util.history import History
from ..util.run_config import RunConfig
from . import architecture, initialization, passes, policy, restarts, termination
from .error_budget import ACCEPTANCE_FACTOR, SAFETY_FACTOR, ErrorBudget, compute_series_error
from .fallback import TimedPass, choose_fallback_tolerance
from .point_set import CollocationPointSet
from .policy import ControllerConfig
from .state import AdaptiveState, Event, PassCompleted, WindowInProgress
from .window_control import WindowController
from .window_trainer import STEPS_PER_ROUND, WindowTrainer

LIFTING_ERROR_DIVISOR = 15  # the truncation error of the lifting function is tol over this
# Relative errors that replace tol if the budget is fixed.
FIXED_BUDGET_LIFTING_TOL = 1e-6
FIXED_BUDGET_TARGET_ERROR = 1e-7
DEFAULT_CONFIG = ControllerConfig()

logger = logging.getLogger(__name__)


def create_initial_state(
    problem: Problem, recipe: Precise, run: RunConfig, config: ControllerConfig = DEFAULT_CONFIG
) -> AdaptiveState:
    """Return the state before the first window, with a lifting function for each unknown that benefits from one."""
    scales = get_analysis(problem).scales
    liftings = {}
    if recipe.lift:
        tol = run.tol or FIXED_BUDGET_LIFTING_TOL
        errors = [tol * error_scale / LIFTING_ERROR_DIVISOR for error_scale in scales.error_scales]
        window_length = 0.0 if run.tol else problem.t_end / (recipe.windows or 1)
        liftings = build_liftings(problem, errors, run.device, window_length)
    target_error = max(SAFETY_FACTOR * (run.tol or 1), config.initial_pass_tolerance) * scales.error_scale
    budget = ErrorBudget.without_amplification(target_error, problem.t_end, scales.field_units)
    model = Model(problem, liftings)
    return AdaptiveState(model, budget, choose_first_window_length(model, scales))


def train_windows(
    state: AdaptiveState, recipe: Precise, run: RunConfig, history: History, config: ControllerConfig = DEFAULT_CONFIG
) -> Iterator[Event]:
    """Train from `state` until the acceptance check passes, or until a fixed budget is spent.

    Raises:
        NotConverged: If `run.tol` cannot be met.
    """
    model = state.model
    copy_count = architecture.count_smoothed_copies(model.problem, recipe)
    if model.windows:  # a checkpoint of an earlier version keeps the inputs of its networks
        smoothed, _ = split_smoothed_features(model.windows[0].input_features[0])
        copy_count = len(smoothed.times) if smoothed else 0
    controller = _Controller(recipe, run, history, config, get_analysis(model.problem).scales, copy_count)
    return controller.run_fixed_budget(state) if run.tol is None else controller.run_passes(state, run.tol)


@dataclass(frozen=True)
class _Controller:
    """The loops over passes and windows, with the settings that are constant during a solve."""

    recipe: Precise
    run: RunConfig
    history: History
    config: ControllerConfig
    scales: Scales
    smoothed_copy_count: int

    def run_fixed_budget(self, state: AdaptiveState) -> Iterator[Event]:
        """Train equal windows for `recipe.steps` steps each."""
        step_count, window_count = self.recipe.steps, self.recipe.windows or 1
        assert step_count is not None
        point_set = self._create_point_set(state, is_coarse=False)
        for index in range(len(state.model.windows), window_count):
            model = point_set.model
            yield WindowInProgress(model.t_reached, 0)
            window = self._create_window(point_set, model.problem.t_end * ((index + 1) / window_count))
            trainer = self._create_trainer(point_set, window, FIXED_BUDGET_TARGET_ERROR * self.scales.error_scale, 0)
            while trainer.step_count < step_count:
                trainer.train_round(min(STEPS_PER_ROUND, step_count - trainer.step_count))
                self._record_round(trainer, 0)
                if trainer.step_count < step_count:
                    yield model.append_window(trainer.window)
            point_set = trainer.point_set.advance_state(trainer.window)
            yield replace(state, model=point_set.model)

    def run_passes(self, state: AdaptiveState, tol: float) -> Iterator[Event]:
        """Repeat passes over time until one passes the acceptance check."""
        while True:
            start_time = time.perf_counter()
            estimate = state.estimate or ErrorEstimate.create_initial(
                state.model, state.worst_instances, state.budget.field_units
            )
            try:
                for event in self._run_pass(state, estimate, tol):
                    if isinstance(event, AdaptiveState) and event.estimate:
                        estimate = event.estimate
                    yield event
            except NotConverged as failure:
                if not passes.is_caused_by_own_error(failure, estimate):
                    raise
                logger.debug("End the pass, because its own error may have caused this failure: %s", failure)
            if estimate.model.t_reached == estimate.model.problem.t_end:
                yield PassCompleted(estimate, is_checked=False)
                if estimate.relative_error <= ACCEPTANCE_FACTOR * tol:
                    estimate = ErrorEstimate.from_acceptance_check(
                        estimate.model, SAFETY_FACTOR * tol * estimate.error_scale, training=estimate
                    )
                    yield PassCompleted(estimate, is_checked=True)
                    if estimate.relative_error <= ACCEPTANCE_FACTOR * tol:
                        return
                    state = passes.record_failed_check(state, estimate, tol)
            next_state = passes.plan_next_pass(state, estimate, tol, self.run.device)
            if state.pass_index == 0 and estimate.model.t_reached == estimate.model.problem.t_end:
                yield from self._run_fallback_passes(state, estimate, tol, time.perf_counter() - start_time)
            state = next_state

    def _run_fallback_passes(
        self, first_state: AdaptiveState, first_estimate: ErrorEstimate, tol: float, first_seconds: float
    ) -> Iterator[Event]:
        """Run the passes that `fallback.py` describes. Their states are not yielded, so no checkpoint holds one."""
        timed_passes = [TimedPass(self.config.initial_pass_tolerance, first_seconds)]
        while fallback_tol := choose_fallback_tolerance(timed_passes, tol, get_remaining_seconds()):
            logger.info("A pass to tol=%g may time out, so a pass to %.1e comes first", tol, fallback_tol)
            start_time = time.perf_counter()
            try:
                state = passes.plan_next_pass(first_state, first_estimate, fallback_tol, self.run.device)
                estimate = ErrorEstimate.create_initial(state.model, state.worst_instances, state.budget.field_units)
                for event in self._run_pass(state, estimate, fallback_tol):
                    if isinstance(event, AdaptiveState):
                        estimate = event.estimate or estimate
                    else:
                        yield event
            except NotConverged:  # the pass to tol finds the cause, if it persists
                return
            if estimate.model.t_reached < estimate.model.problem.t_end:
                return
            yield PassCompleted(estimate, is_checked=False)
            timed_passes.append(TimedPass(fallback_tol, time.perf_counter() - start_time))

    def _run_pass(self, state: AdaptiveState, estimate: ErrorEstimate, tol: float) -> Iterator[Event]:
        """Train windows from `state`, which `estimate` covers, until t_end or divergence. Yield each new state."""
        problem, budget, config = state.model.problem, state.budget, self.config
        is_coarse = budget.target_error > config.coarse_sampling_tolerance * self.scales.error_scale
        point_set = self._create_point_set(state, is_coarse)
        while state.model.t_reached < problem.t_end and not passes.has_diverged(estimate, tol):
            yield WindowInProgress(state.model.t_reached, state.pass_index, budget.describe_amplification())
            check_deadline()
            window = self._choose_window(state, point_set)
            target_error = passes.compute_window_target(state, window)
            trainer = self._create_trainer(
                point_set, window, target_error, state.pass_index, budget.interpolate_amplification(window.t1)
            )
            record_round = partial(self._record_round, pass_index=state.pass_index)
            window_budget = replace(budget, target_error=target_error)
            window_controller = WindowController(trainer, state, estimate, window_budget, config, record_round)
            state = yield from window_controller.run()
            assert state.estimate
            estimate, trained = state.estimate, state.model.windows[-1]
            if trained.t1 < problem.t_end:
                point_set = trainer.point_set.advance_state(trained)
            was_shortened = trained.t1 < window.t1
            max_growth = 1 if was_shortened else state.growth_limit
            growth = policy.choose_length_growth(
                trainer.step_count, window_controller.target_residual, max_growth, config
            )
            growth_limit = policy.update_growth_limit(state.growth_limit, was_shortened, config)
            state = replace(state, window_length=growth * trained.length, growth_limit=growth_limit)
            logger.debug("Scale the window length by %.2f, after %d steps", growth, trainer.step_count)
            yield state

    def _choose_window(self, state: AdaptiveState, point_set: CollocationPointSet) -> Window:
        """Return the planned window that begins at t_reached, or else a new one of about `state.window_length`."""
        t0 = state.model.t_reached
        planned = {window.t0: window for window in state.planned_windows}
        if t0 in planned:
            return initialization.restore_nonlinear_window(planned[t0])
        breakpoint_time = min(t for t in (*planned, *get_analysis(state.model.problem).window_breakpoints) if t > t0)
        window_count = math.ceil((breakpoint_time - t0) / state.window_length - self.config.length_slack)
        t1 = t0 + (breakpoint_time - t0) / window_count if window_count > 1 else breakpoint_time
        return self._create_window(point_set, termination.limit_window_end(point_set, t1, self.scales.half_ranges[0]))

    def _create_window(self, point_set: CollocationPointSet, t1: float) -> Window:
        """Return a warm start from the previous window. The first window with its inputs has no parameters yet."""
        windows = point_set.model.windows
        if point_set.state is None or (windows[-1].front_profile and windows[-1].uses_initial_feature):
            return architecture.create_window(point_set.model, self.recipe, self.scales, t1, self.run.seed)
        previous = initialization.restore_nonlinear_window(windows[-1])
        window = initialization.warm_start_window(previous, t1, point_set.state[0], self.scales.half_ranges)
        return restarts.restart_window(point_set.model.problem, window) if self.recipe.lift else window

    def _create_point_set(self, state: AdaptiveState, is_coarse: bool) -> CollocationPointSet:
        model, field_units = state.model, state.budget.field_units
        seed = int(torch.randint(2**30, (), generator=self.run.create_generator()))
        encodings = model.windows[0].encodings if model.windows else architecture.choose_encodings(model.problem)
        return CollocationPointSet.from_model(model, field_units, encodings, seed, self.run.device, is_coarse)

    def _create_trainer(
        self,
        point_set: CollocationPointSet,
        window: Window,
        target_error: float,
        pass_index: int,
        amplification: float = 1,
    ) -> WindowTrainer:
        generator = self.run.create_generator(pass_index, len(point_set.model.windows))
        point_set, window = point_set.prepare_window(
            window, compute_series_error(target_error, amplification), self.smoothed_copy_count
        )
        return WindowTrainer(point_set, window, self.recipe, target_error, generator, amplification)

    def _record_round(self, trainer: WindowTrainer, pass_index: int) -> None:
        model, window = trainer.point_set.model, trainer.window
        entry = {
            "sweep": pass_index,
            "window": len(model.windows),
            "t1": window.t1,
            "parameters": len(window.theta),
            "step": trainer.step_count,
            "loss": trainer.residual_norm**2,
        }
        self.history.record(entry, window.t0 / model.problem.t_end)
