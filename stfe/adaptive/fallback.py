"""The choice of fallback passes, which provide the result of a solve that times out.

The first pass is too loose to serve as that result. If the pass to `tol` may not end in time, passes to intermediate
tolerances precede it. Later passes use nothing from them, so a solve that converges does not depend on the clock.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

MIN_COST_EXPONENT = 0.25  # the duration of a pass is proportional to its tolerance to the power of minus this
MIN_RISK = 0.5  # the projected duration of the pass to tol, over the remaining time; below it, there is no fallback
TIME_FRACTION_PER_RISK = 0.25  # of the remaining time, for one fallback pass
MAX_TIME_FRACTION = 0.5
MIN_TOLERANCE_RATIO = 5  # between a fallback pass and either of its neighbours


class TimedPass(NamedTuple):
    """The tolerance of a completed pass, and its duration."""

    tol: float
    seconds: float


def choose_fallback_tolerance(passes: Sequence[TimedPass], tol: float, remaining_seconds: float) -> float | None:
    """Return the tolerance of the fallback pass after `passes`, or None if the pass to `tol` should follow."""
    first, last = passes[0], passes[-1]
    exponent = MIN_COST_EXPONENT
    if len(passes) > 1:
        exponent = max(exponent, math.log(last.seconds / first.seconds, first.tol / last.tol))
    risk = last.seconds * (last.tol / tol) ** exponent / remaining_seconds
    if risk < MIN_RISK:
        return None
    seconds = remaining_seconds * min(TIME_FRACTION_PER_RISK * risk, MAX_TIME_FRACTION)
    fallback_tol = max(last.tol * (last.seconds / seconds) ** (1 / exponent), MIN_TOLERANCE_RATIO * tol)
    return fallback_tol if MIN_TOLERANCE_RATIO * fallback_tol <= last.tol else None
