"""The decisions of the window controller, as pure functions of numbers.

Two quantities recur. The *residual norm* of a window is what training lowers. Its *gain* is the ratio of the window's
contribution to the final error to that norm: it converts the local tolerance into a target residual, and is known
only after an error estimate, which costs about as much as three rounds of training.
"""

import math
from dataclasses import dataclass
from enum import Enum, auto

MAX_LENGTH_GROWTH = 2.0  # from one window to the next


@dataclass(frozen=True)
class ControllerConfig:
    """The thresholds of the controller. They were tuned on the paper's experiments and on random problems."""

    # Passes over time. Both are relative to the scale of u.
    initial_pass_tolerance: float = 1e-2  # the first pass only has to measure the amplification of errors
    coarse_sampling_tolerance: float = 2e-3  # a looser pass needs fewer collocation points

    # When to estimate the error. An excess is the ratio of the residual norm to its target.
    estimate_cost_steps: int = 18  # training steps that take as long as one estimate
    max_target_excess: float = 3.0  # further above the target, an estimate is expected to reject the window
    max_initial_target_excess: float = 30.0  # the same for the first windows, whose gain has not been measured
    initial_window_count: int = 2

    # What to conclude from an estimate.
    acceptance_slack: float = 1.2  # over the local tolerance; the following windows absorb the excess
    max_reliable_error: float = 0.03  # relative; the gain of a larger error does not predict that of a small one
    unreliable_residual_reduction: float = 3.0  # the factor by which the residual must then fall
    max_gain_increase: float = 2.0  # of the lower bound on the next window's gain
    min_gain_retention: float = 0.7  # one low measurement must not make the next target too loose
    min_gain: float = 1e-3
    max_gain: float = 10.0
    resampling_threshold: float = 1.3  # estimated over trained residual; above it, the candidates miss a peak
    max_hidden_residual_ratio: float = 5.0  # above it twice, the network has hidden a jump between the candidates
    max_hidden_residual_count: int = 2

    # Training the linearized network, which finishes a window.
    # By dimension. The network itself reaches a larger target residual in a few steps, and is twice as fast to
    # evaluate, which matters on the large meshes of the error estimate.
    max_linearized_targets: tuple[float, float, float] = (3e-4, 1e-4, 3e-5)
    min_linear_gain: float = 3.0  # that the next window expects, so that it measures the gain again

    # Stagnation.
    max_projected_rounds: int = 7  # training stagnates if the target residual needs more rounds
    slow_residual_digits: int = 6  # the step budget doubles between 1 and 2 digits beyond this
    max_parameter_count: int = 3000  # the cost of a step is cubic in the parameter count
    longer_window_ratio: float = 1.1  # to the previous window; a longer window is shortened first
    max_excess_for_widening: float = 1.5  # above it, shortening comes first: widening slows every later step
    # For a smaller target, the limit is the high-frequency error that a window inherits, however short it is.
    max_noise_limited_target: float = 5e-8
    max_noise_limited_excess: float = 30.0  # up to it, widening then comes first
    near_target_excess: float = 100.0  # within it, or below the next residual norm, shortening is mild
    near_convergence_residual: float = 1e-5
    mild_shortening: float = 0.6  # ratios of the new window length to the old
    strong_shortening: float = 0.3

    # The next window.
    usual_step_count: int = 30  # after fewer steps, the next window is longer
    cautious_length_growth: float = 1.1  # the limit on the growth after a window had to be shortened
    growth_limit_exponent: float = 1.2  # applied to that limit after each other window
    length_slack: float = 0.25  # in window lengths; windows are stretched to avoid a shorter remainder


class Action(Enum):
    """What to do next with the window in training."""

    ESTIMATE_ERROR = auto()
    TRAIN = auto()
    SHORTEN_WINDOW = auto()
    RESTART_WINDOW = auto()  # shorten it, and discard its training
    WIDEN_NETWORK = auto()


@dataclass(frozen=True)
class WindowStatus:
    """What the choice of an action depends on.

    Attributes:
        residual_norm: The residual norm of the window, as expected after any training of its linearized network.
        target_residual: The value at which the window is expected to meet its local tolerance.
        is_stagnating: Whether training is not expected to reach the target within its step budget.
        steps_since_estimate: Training steps since the last error estimate, or since the start without one.
        has_estimate: Whether the window has had an error estimate.
        is_estimate_current: Whether an estimate has just rejected the current parameters.
        window_index: The number of accepted windows in this pass.
        gain_ratio: The window's gain over that which the previous windows predicted.
        length_ratio: The window's length over that of the previous window, or 1 for the first.
        widened_parameter_count: The size of the next wider network.
        was_shortened: Whether the last response to stagnation was a shorter window.
        hidden_residual_count: The number of consecutive estimates whose residual was far above that of training.
    """

    residual_norm: float
    target_residual: float
    is_stagnating: bool = False
    steps_since_estimate: int = 0
    has_estimate: bool = False
    is_estimate_current: bool = False
    window_index: int = 0
    gain_ratio: float = 1.0
    length_ratio: float = 1.0
    widened_parameter_count: int = 0
    was_shortened: bool = False
    hidden_residual_count: int = 0


def choose_action(status: WindowStatus, config: ControllerConfig) -> Action:
    """Return the next action. Responses to stagnation alternate, so that neither is exhausted alone."""
    if status.hidden_residual_count >= config.max_hidden_residual_count:
        return Action.RESTART_WINDOW
    if not status.is_estimate_current and _is_estimate_worthwhile(status, config):
        return Action.ESTIMATE_ERROR
    if not status.is_stagnating:
        return Action.TRAIN
    if not status.was_shortened and config.max_reliable_error < status.residual_norm < math.inf:
        return Action.RESTART_WINDOW
    if status.widened_parameter_count > config.max_parameter_count or not math.isfinite(status.residual_norm):
        return Action.SHORTEN_WINDOW
    excess = status.residual_norm / status.target_residual
    if status.target_residual < config.max_noise_limited_target:
        is_too_long = excess > config.max_noise_limited_excess
    else:
        is_too_long = status.length_ratio > config.longer_window_ratio or excess > config.max_excess_for_widening
    return Action.SHORTEN_WINDOW if is_too_long and not status.was_shortened else Action.WIDEN_NETWORK


def _is_estimate_worthwhile(status: WindowStatus, config: ControllerConfig) -> bool:
    """Return whether the residual norm is close enough to its target to justify an error estimate.

    The gain may be too high: it is a default, or was measured on a defect that training has since removed. The error
    is therefore estimated above the target too: on stagnation, or once training has cost more than an estimate.
    """
    relative_cost = status.steps_since_estimate / config.estimate_cost_steps
    cost_threshold = math.inf if status.is_stagnating else 1 + relative_cost**2
    is_gain_unmeasured = not status.has_estimate and status.window_index < config.initial_window_count
    max_excess = config.max_initial_target_excess if is_gain_unmeasured else config.max_target_excess
    gain_threshold = max_excess * max(status.gain_ratio, 1)
    return status.residual_norm <= min(cost_threshold, gain_threshold) * status.target_residual


def is_linearization_worthwhile(target_residual: float, dim: int, config: ControllerConfig) -> bool:
    """Return whether a window with this target is finished by training its linearized network."""
    return target_residual < config.max_linearized_targets[dim - 1]


def compute_retry_gain(
    measured_gain: float, max_admissible_gain: float, is_error_small: bool, config: ControllerConfig
) -> float:
    """Return the gain after a rejection. It exceeds `max_admissible_gain`, so the residual has to fall."""
    if is_error_small and math.isfinite(measured_gain):
        return max(measured_gain, config.acceptance_slack * max_admissible_gain)
    return config.unreliable_residual_reduction * max_admissible_gain


def predict_next_gain(measured_gain: float, gain: float, predicted_gain: float, config: ControllerConfig) -> float:
    """Return the gain for the next window, after one that began with `predicted_gain` and was accepted at `gain`."""
    lower_bound = config.min_gain_retention * min(gain, config.max_gain_increase * predicted_gain)
    return min(max(measured_gain, lower_bound, config.min_gain), config.max_gain)


def choose_shortening_factor(status: WindowStatus, config: ControllerConfig) -> float:
    """Return the ratio of the shortened window's length to the current one."""
    threshold = max(config.near_target_excess * status.target_residual, config.near_convergence_residual)
    return config.mild_shortening if status.residual_norm < threshold else config.strong_shortening


def choose_length_growth(
    step_count: int, target_residual: float, growth_limit: float, config: ControllerConfig
) -> float:
    """Return the ratio of the next window's length to that of one which was accepted without being shortened."""
    usual_step_count = config.usual_step_count * compute_step_budget_factor(target_residual, config)
    return min(max(math.sqrt(usual_step_count / (step_count + 1)), 1), growth_limit)


def update_growth_limit(growth_limit: float, was_shortened: bool, config: ControllerConfig) -> float:
    """Return the next `AdaptiveState.growth_limit`. A window that is too long costs several times the usual steps."""
    if was_shortened:
        return config.cautious_length_growth
    return min(growth_limit**config.growth_limit_exponent, MAX_LENGTH_GROWTH)


def compute_step_budget_factor(residual_norm: float, config: ControllerConfig) -> float:
    """Return a factor from 1 to 2 on the usual steps. Near rounding error, convergence is slow in any window."""
    return min(max(-math.log10(residual_norm + 1e-300) - config.slow_residual_digits, 1), 2)
