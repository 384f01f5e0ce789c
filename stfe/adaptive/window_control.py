"""The loop that trains one window until it meets its local tolerance. `policy.py` has the decisions."""

import logging
from collections.abc import Callable, Generator
from dataclasses import dataclass, field, replace

from ..estimation.estimator import ErrorEstimate
from ..estimation.propagation import ErrorContribution
from . import initialization, policy, termination
from .decision_log import log_action
from .error_budget import ErrorBudget
from .policy import Action, ControllerConfig, WindowStatus
from .state import AdaptiveState, Event, WindowInProgress
from .window_trainer import WindowTrainer

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class WindowController:
    """Alternates between training, error estimates, and responses to stagnation, for the window of `trainer`.

    Attributes:
        trainer: The trainer of the window.
        state: The state before the window.
        estimate: The error estimate of `state.model`. Its meshes are refined as the window requires.
        budget: The error budget, with the target error of this window.
        config: The thresholds.
        record_round: Called with a trainer after each of its rounds.
        error_gain: The expected ratio of the window's error contribution to its residual norm.
        linear_gain: The factor by which `WindowTrainer.train_linearized` is expected to lower the residual norm.
    """

    trainer: WindowTrainer
    state: AdaptiveState
    estimate: ErrorEstimate
    budget: ErrorBudget
    config: ControllerConfig
    record_round: Callable[[WindowTrainer], None]
    error_gain: float = field(init=False)
    linear_gain: float = field(init=False)
    _estimate_step: int | None = None
    _was_shortened: bool = False
    _hidden_residual_count: int = 0

    def __post_init__(self) -> None:
        self.error_gain = self.state.error_gain
        self.linear_gain = self.state.linear_gain

    def run(self) -> Generator[Event, None, AdaptiveState]:
        """Train until the window is accepted, and return the state after it, with the window length unchanged."""
        trainer, config = self.trainer, self.config
        failure_hint = self.budget.describe_amplification()
        stagnation_ratios: list[float] = []  # of the residual norm to its target
        while True:
            status = self._get_status()
            action = policy.choose_action(status, config)
            log_action(action, status, trainer)
            if action is Action.ESTIMATE_ERROR:
                if accepted_state := self._try_to_accept(status):
                    return accepted_state
                was_stagnating, status = status.is_stagnating, self._get_status()
                status = replace(
                    status, is_stagnating=was_stagnating and status.is_stagnating, is_estimate_current=True
                )
                action = policy.choose_action(status, config)
                log_action(action, status, trainer)

            if action is Action.TRAIN:
                trainer.train_round(target_residual=status.target_residual * self._expected_linear_gain)
                self.record_round(trainer)
                continue

            stagnation_ratios.append(status.residual_norm / status.target_residual)
            termination.check_well_posedness(trainer)
            termination.check_stagnation(trainer, self.budget, stagnation_ratios)
            failure_hint = failure_hint or termination.find_structural_cause(trainer)
            window = trainer.window
            yield WindowInProgress(window.t0, self.state.pass_index, failure_hint)
            self._was_shortened = action is not Action.WIDEN_NETWORK
            self._hidden_residual_count = 0
            if self._was_shortened:
                t1 = window.t0 + policy.choose_shortening_factor(status, config) * window.length
                trainer.resample(t1, self.budget.interpolate_amplification(t1), action is Action.RESTART_WINDOW)
                # The cause of a high gain may lie in the removed part.
                self.error_gain = min(self.error_gain, self.state.error_gain)
            else:
                trainer.widen_network(initialization.scale_architecture(window.network))

    @property
    def _tolerance(self) -> float:
        """The largest error increment of the window."""
        effort = self.trainer.step_count / self.config.usual_step_count
        return self.budget.compute_local_tolerance(self.estimate, self.trainer.window.t1, effort)

    @property
    def _unit_error(self) -> float:
        """The error increment of the window if its residual norm and its gain are 1."""
        window = self.trainer.window
        contribution = ErrorContribution(window.t0, window.t1, local_rms=1, final_local_rms=1, amplification=1)
        return self.budget.compute_global_error(contribution) * self.trainer.scale

    @property
    def target_residual(self) -> float:
        """The residual norm at which the window is expected to meet its local tolerance."""
        return self._tolerance / (self.error_gain * self._unit_error)

    @property
    def _expected_linear_gain(self) -> float:
        return self.linear_gain if self._should_linearize else 1.0

    @property
    def _should_linearize(self) -> bool:
        return policy.is_linearization_worthwhile(self.target_residual, self.state.model.problem.dim, self.config)

    def _get_status(self) -> WindowStatus:
        trainer, config, earlier_windows = self.trainer, self.config, self.state.model.windows
        target = self.target_residual
        nonlinear_target = target * self._expected_linear_gain
        max_round_count = config.max_projected_rounds * policy.compute_step_budget_factor(nonlinear_target, config)
        is_reachable = trainer.estimate_remaining_rounds(nonlinear_target) <= max_round_count
        return WindowStatus(
            residual_norm=trainer.residual_norm / self._expected_linear_gain,
            target_residual=target,
            is_stagnating=not trainer.residual_norm <= nonlinear_target and not is_reachable,
            steps_since_estimate=trainer.step_count - (self._estimate_step or 0),
            has_estimate=self._estimate_step is not None,
            window_index=len(earlier_windows),
            gain_ratio=self.error_gain / self.state.error_gain,
            length_ratio=trainer.window.length / earlier_windows[-1].length if earlier_windows else 1.0,
            widened_parameter_count=initialization.scale_architecture(trainer.window.network).parameter_count,
            was_shortened=self._was_shortened,
            hidden_residual_count=self._hidden_residual_count,
        )

    def _try_to_accept(self, status: WindowStatus) -> AdaptiveState | None:
        """Finish the window and estimate its error. Return the state after it, or None after updating the gains."""
        config, trainer = self.config, self.trainer
        termination.check_well_posedness(trainer)
        finished = trainer
        if self._should_linearize:
            if trainer.residual_norm > status.target_residual:
                finished = trainer.train_linearized(status.target_residual)
                self.linear_gain = trainer.residual_norm / finished.residual_norm
                self.record_round(finished)
                logger.debug("Train the linearized network: it divides the residual by %.3g", self.linear_gain)
            finished_status = replace(status, residual_norm=finished.residual_norm)
            if policy.choose_action(finished_status, config) is not Action.ESTIMATE_ERROR:
                return None

        tolerance = self._tolerance
        self.estimate, extended, summary = self.estimate.add_window(
            finished.window, finished.residual_rms / 2, trainer.regularization_margin, trainer.amplification
        )
        error = self.budget.compute_error_increment(self.estimate, extended)
        error_at_unit_gain = self._unit_error * finished.residual_norm
        measured_gain = error / error_at_unit_gain
        # If the estimator finds less residual than training does, its error is too low in proportion.
        correction = max(1, finished.residual_rms / (2 * summary.residual_rms + 1e-300))
        is_last = trainer.window.t1 == self.budget.times[-1]  # no later window can absorb an excess
        max_error = tolerance if is_last else config.acceptance_slack * tolerance
        is_accepted = error * correction <= max_error
        verdict = "Accept" if is_accepted else "Reject"
        logger.debug("%s the window: it adds an error of %.2e, of %.2e allowed", verdict, error * correction, max_error)
        if is_accepted:
            return replace(
                self.state,
                model=extended.model,
                estimate=extended,
                error_gain=policy.predict_next_gain(measured_gain, self.error_gain, self.state.error_gain, config),
                linear_gain=max(self.linear_gain, config.min_linear_gain),
            )

        is_error_small = summary.final_local_error < config.max_reliable_error * trainer.scale
        max_admissible_gain = tolerance / error_at_unit_gain
        self.error_gain = policy.compute_retry_gain(measured_gain, max_admissible_gain, is_error_small, config)
        self._estimate_step = trainer.step_count
        is_hidden = summary.residual_rms > config.max_hidden_residual_ratio * finished.residual_rms
        self._hidden_residual_count = self._hidden_residual_count + 1 if is_hidden else 0
        if summary.residual_rms > config.resampling_threshold * finished.residual_rms:
            logger.debug("Resample: the estimate finds a residual of %.2e between the points", summary.residual_rms)
            trainer.resample(trainer.window.t1, trainer.amplification)
        return None
