"""The state of the precise recipe between windows, and the events that it reports."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..estimation.estimator import ErrorEstimate
from ..pinn.model import Model
from ..pinn.window import Window
from .error_budget import ErrorBudget
from .policy import MAX_LENGTH_GROWTH

INITIAL_ERROR_GAIN = 0.3  # `AdaptiveState.error_gain` before the first error estimate of a pass
INITIAL_LINEAR_GAIN = 10.0  # `AdaptiveState.linear_gain` before it has been measured


@dataclass(frozen=True)
class AdaptiveState:
    """All that training needs to continue after the last window of `model`.

    Attributes:
        model: The accepted windows of the current pass over time.
        budget: The target error of this pass, and the amplification of errors along time.
        window_length: The length to try for the next window.
        growth_limit: The largest ratio of the length of the window after it to that of the next window.
        error_gain: The expected ratio of a window's error contribution to its residual norm.
        linear_gain: The factor by which training the linearized network is expected to lower that norm.
        pass_index: The number of earlier passes.
        planned_windows: Windows of the previous pass, to be trained further.
        estimate: The error estimate of `model`; None before the first window of a pass, and for a fixed budget.
        worst_instances: Parameter values at which an acceptance check has failed.
        failed_check_errors: The relative errors that failed acceptance checks have found.
    """

    model: Model
    budget: ErrorBudget
    window_length: float
    growth_limit: float = MAX_LENGTH_GROWTH
    error_gain: float = INITIAL_ERROR_GAIN
    linear_gain: float = INITIAL_LINEAR_GAIN
    pass_index: int = 0
    planned_windows: tuple[Window, ...] = ()
    estimate: ErrorEstimate | None = None
    worst_instances: tuple[Mapping[str, float], ...] = ()
    failed_check_errors: tuple[float, ...] = ()


class WindowInProgress(NamedTuple):
    """The window in training. `failure_hint` gives the cause of slow convergence and its remedy, if known."""

    t0: float
    pass_index: int
    failure_hint: str = ""


class PassCompleted(NamedTuple):
    """A model has reached t_end. `is_checked` is whether `estimate` comes from the acceptance check."""

    estimate: ErrorEstimate
    is_checked: bool


# A state follows each accepted window. A bare model is an intermediate result of a fixed budget.
type Event = AdaptiveState | WindowInProgress | PassCompleted | Model
