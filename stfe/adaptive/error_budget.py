"""The division of the target error among time windows, by how much later dynamics amplify the error of each."""

import math
from dataclasses import dataclass

import numpy as np

from ..estimation.estimator import ErrorEstimate
from ..estimation.propagation import ErrorContribution, compute_amplification
from ..util.exceptions import FailureReason, NotConverged

ACCEPTANCE_FACTOR = 0.7  # the largest accepted estimate, over tol; the rest allows for the estimator's own error
SAFETY_FACTOR = 0.55  # the target error of a pass, over tol, so that a pass which exceeds it slightly is accepted

# Amplification.
INITIAL_TIME_COUNT = 9  # nodes of the amplification curve before any estimate
# Relative to an error that neither grows nor decays. The equation may damp a high-frequency error, but later windows
# start from it, and their networks retain much of it.
MIN_AMPLIFICATION = 0.4
MAX_IGNORED_AMPLIFICATION = 10  # of the truncation error of a series, which is mostly in modes that decay
MIN_REPORTED_AMPLIFICATION = 300  # from this value on, amplification is reported as the cause of a failure

# Local tolerances. A fraction is of the remaining squared error.
MAX_SQUARED_ERROR_DISCOUNT = 25  # cancellation with earlier errors lowers a window's squared error by at most this
EARLY_WINDOW_COUNT = 4  # early windows are the hardest; their extra weight has halved after this many
EARLY_FRACTION_DIVISOR = 5  # under that weight, window k gets at least 1 / (k + this), however short it is
MAX_EFFORT_FACTOR = 4  # on the fraction of a window that converges slowly
MAX_EFFORT_FRACTION = 0.4  # effort raises no fraction above this, so that later windows keep most of the budget
RESERVE_DIVISOR = 4  # after an overrun, the remaining time still gets its proportional budget divided by this
MAX_OVERRUN = 10  # the largest factor by which an overrun raises that budget


@dataclass(frozen=True)
class ErrorBudget:
    """The target error of a pass, and the sensitivity of the global error to the error at each time.

    The global error is the rms error over the domain and over [0, t_end].

    Attributes:
        target_error: The target for the global error, in the units of u.
        times: Increasing times from 0 to t_end.
        amplifications: The global error that results from a unit rms error at each of `times`.
        field_units: For each field, the error that counts as 1 in the units of u. The errors of fields add in squares.
    """

    target_error: float
    times: list[float]
    amplifications: list[float]
    field_units: tuple[float, ...]

    @classmethod
    def without_amplification(cls, target_error: float, t_end: float, field_units: tuple[float, ...]) -> ErrorBudget:
        """Return the budget for errors that neither grow nor decay, as the first pass assumes."""
        times = np.linspace(0, t_end, INITIAL_TIME_COUNT)
        return cls(target_error, times.tolist(), np.sqrt(1 - times / t_end).tolist(), field_units)

    @classmethod
    def from_estimate(cls, target_error: float, estimate: ErrorEstimate, later_growth: float = 1) -> ErrorBudget:
        """Return the budget for the error growth in `estimate`, and by `later_growth` after its last window.

        The units of the fields are in the proportion of their error scales in `estimate`.
        """
        contributions = list(estimate.contributions)
        t_end = estimate.model.problem.t_end
        if contributions[-1].t1 < t_end:
            contributions.append(
                ErrorContribution(
                    contributions[-1].t1, t_end, local_rms=0, final_local_rms=0, amplification=later_growth
                )
            )
        times, measured = compute_amplification(contributions)
        amplifications = [
            max(amplification, MIN_AMPLIFICATION * math.sqrt(1 - t / t_end))
            for t, amplification in zip(times, measured, strict=True)
        ]
        field_units = tuple(float(scale / estimate.field_scales[0]) for scale in estimate.field_scales)
        return cls(target_error, times, amplifications, field_units)

    def interpolate_amplification(self, t: float) -> float:
        """Return the global error that results from a unit rms error at time `t`."""
        return float(np.interp(t, self.times, self.amplifications))

    def compute_global_error(self, contribution: ErrorContribution) -> float:
        """Return the global error that the local error of one window causes, within it and after it."""
        time_fraction = (contribution.t1 - contribution.t0) / self.times[-1]
        error_within = contribution.local_rms * math.sqrt(time_fraction)
        error_after = contribution.final_local_rms * self.interpolate_amplification(contribution.t1)
        return math.hypot(error_within, error_after)

    def compute_accumulated_error(self, estimate: ErrorEstimate) -> float:
        """Return the global error that the windows in `estimate` cause, including its later amplification."""
        if not estimate.contributions:
            return 0.0
        combined = ErrorContribution(
            t0=0,
            t1=estimate.model.t_reached,
            local_rms=estimate.absolute_error,
            final_local_rms=estimate.weighted_final_error,
            amplification=1,
        )
        return self.compute_global_error(combined)

    def compute_error_increment(self, before: ErrorEstimate, after: ErrorEstimate) -> float:
        """Return the part of the budget that a window uses, from the estimates `before` and `after` it is added.

        The high-frequency error that a window leaves replaces that which it inherits. To count it only once, the
        result is the growth of the accumulated error, if that is smaller than the window's own global error.
        """
        window_error = self.compute_global_error(after.contributions[-1])
        squared_growth = self.compute_accumulated_error(after) ** 2 - self.compute_accumulated_error(before) ** 2
        return min(window_error, math.sqrt(max(window_error**2 / MAX_SQUARED_ERROR_DISCOUNT, squared_growth)))

    def compute_local_tolerance(self, before: ErrorEstimate, t1: float, effort: float) -> float:
        """Return the largest error increment for the next window. Increments add in squares.

        The window receives a part of the remaining squared budget: a weighted mean of `time_fraction`, its part of the
        remaining time, and of `early_fraction`, which favours early windows because they are the hardest.

        Args:
            before: The error estimate of the accepted windows.
            t1: The end time of the window.
            effort: Its training steps so far, over the usual number. A high effort raises the tolerance, at the
                expense of later windows.
        """
        t0, t_end = before.model.t_reached, self.times[-1]
        window_index = len(before.contributions)
        time_fraction = (t1 - t0) / (t_end - t0)
        early_weight = EARLY_WINDOW_COUNT / (window_index + EARLY_WINDOW_COUNT)
        early_fraction = max(time_fraction, 1 / (window_index + EARLY_FRACTION_DIVISOR))
        fraction = (time_fraction + early_weight * early_fraction) / (1 + early_weight)
        fraction = max(fraction, min(fraction * (1 + effort**2), MAX_EFFORT_FACTOR * fraction, MAX_EFFORT_FRACTION))

        accumulated_error = self.compute_accumulated_error(before)
        unused = self.target_error**2 - accumulated_error**2
        # A pass that has exceeded its target gains nothing from windows that are far more accurate than its error.
        reference_error = max(self.target_error, min(accumulated_error, MAX_OVERRUN * self.target_error))
        reserve = reference_error**2 * (1 - t0 / t_end) / RESERVE_DIVISOR
        return math.sqrt(fraction * max(unused, reserve))

    def describe_amplification(self) -> str:
        """Return a diagnosis and a remedy if the amplification can explain a failure, and else an empty string."""
        if max(self.amplifications) < MIN_REPORTED_AMPLIFICATION:
            return ""
        return (
            f"The cause is amplification: an error near t = {self._most_amplified_time:.3g} grows by a factor of "
            f"{max(self.amplifications):.0e} or more. Reduce t_end, or increase tol."
        )

    def build_failure(self, symptom: str, other_cause: str, t: float | None = None) -> NotConverged:
        """Return the exception for training that makes no progress. Its message begins with `symptom`.

        The reason is amplification if that is strong. Otherwise it is stagnation at `t`, explained by `other_cause`.
        """
        if diagnosis := self.describe_amplification():
            return NotConverged(f"{symptom} {diagnosis}", FailureReason.AMPLIFICATION, self._most_amplified_time)
        return NotConverged(f"{symptom} {other_cause}", FailureReason.STAGNATION, t)

    @property
    def _most_amplified_time(self) -> float:
        return self.times[int(np.argmax(self.amplifications))]


def compute_series_error(target_error: float, amplification: float) -> float:
    """Return the error that sets the accuracy of a series: `target_error`, reduced if `amplification` is strong."""
    return target_error / max(amplification / MAX_IGNORED_AMPLIFICATION, 1)
