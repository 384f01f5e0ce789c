"""The package's exceptions, and the machine-readable reasons for a missed tolerance."""

from enum import StrEnum
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..inverse.result import Fitted
    from ..spectral.field import Field


class FailureReason(StrEnum):
    """Why `solve`, `reference`, `fit` or `integrate` raised `NotConverged`."""

    TIMEOUT = "timeout"  # max_seconds elapsed
    BLOW_UP = "blow_up"  # the solution becomes infinite in finite time
    ILL_POSED = "ill_posed"  # the coefficient of a second derivative becomes negative
    NON_FINITE = "non_finite"  # a formula, or the training loss, becomes NaN or infinite
    AMPLIFICATION = "amplification"  # the equation amplifies early errors beyond tol
    STAGNATION = "stagnation"  # the iteration stops making progress
    UNRESOLVED = "unresolved"  # the data or the solution need more resolution than a size limit allows
    MISFIT = "misfit"  # no fitted solution explains the samples


class FileMismatchError(ValueError):
    """A valid file does not match the arguments that it is opened with."""


class NotConverged(RuntimeError):
    """The tolerance was not met.

    Attributes:
        reason: The cause, as a `FailureReason`.
        t: The time at which the failure occurs (for a timeout, the time that the work had reached), or None if it
            belongs to no single time.
        solution: The best solution so far, which may end before `t_end`, or None.
        fitted: If `fit` has timed out, its best estimates so far with their standard errors; otherwise None.
    """

    def __init__(
        self,
        message: str,
        reason: FailureReason,
        t: float | None = None,
        solution: Field | None = None,
        fitted: Fitted | None = None,
    ) -> None:
        super().__init__(message)
        self.reason = FailureReason(reason)
        self.t = t
        self.solution = solution
        self.fitted = fitted

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.reason, self.t, self.solution, self.fitted)
