"""The analysis of one problem: the results of this package that depend on nothing else, each computed once."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from ..pde.front_profile import FrontProfile
from ..pde.problem import Problem
from ..symbolic.expression import Expression
from ..util.arrays import Array
from .admissible_range import find_admissible_range
from .breakpoints import compute_window_breakpoints, find_discontinuity_times
from .corner_singularities import Corner, build_corner_decay_rate, find_incompatible_corners
from .coupling import compute_scan_wavenumbers, tabulate_response, tabulate_transport_rates
from .degeneracy import find_front_profile
from .feature_sampling import FeatureCentres, find_feature_centres
from .interfaces import Interfaces, find_interfaces
from .nonpolynomial_formulas import StateFormula, list_nonpolynomial_formulas
from .scales import Scales, estimate_scales
from .time_scales import compute_max_step_sizes, find_pole_time, find_pulses


@dataclass(frozen=True, eq=False)
class ProblemAnalysis:
    """The properties of `problem`, each computed on first use. Obtain it from `get_analysis`.

    The corners are defined only for an entry of `Problem.components`, which has an analysis of its own.
    """

    problem: Problem

    @cached_property
    def scales(self) -> Scales:
        """The a priori scales of the solution. Raises ValueError if they are outside the floating-point range."""
        return estimate_scales(self.problem)

    @cached_property
    def admissible_ranges(self) -> tuple[tuple[float, float], ...]:
        """For each field, the interval on which the right-hand sides are defined."""
        return tuple(find_admissible_range(self.problem, field) for field in range(len(self.problem.field_names)))

    @cached_property
    def nonpolynomial_formulas(self) -> list[StateFormula]:
        """Each formula of the operator or of a boundary condition, with each field that it is nonpolynomial in."""
        return list_nonpolynomial_formulas(self.problem)

    @cached_property
    def feature_centres(self) -> FeatureCentres:
        """The stationary narrow features along each axis."""
        return find_feature_centres(self.problem)

    @cached_property
    def interfaces(self) -> tuple[Interfaces, ...]:
        """The planes on which each flux of the operator is continuous, although a coefficient in it may jump."""
        return find_interfaces(self.problem)

    @cached_property
    def front_profile(self) -> FrontProfile | None:
        """The profile of the fronts under degenerate diffusion, or None if the problem has none."""
        return find_front_profile(self.problem)

    @cached_property
    def incompatible_corners(self) -> tuple[Corner, ...]:
        """The corners at which two boundary conditions are incompatible."""
        return find_incompatible_corners(self.problem)

    @cached_property
    def corner_decay_rate(self) -> Expression:
        """The rate at which diffusion damps an error near `incompatible_corners`."""
        return build_corner_decay_rate(self.problem, self.incompatible_corners)

    @cached_property
    def max_step_sizes(self) -> tuple[Array, Array]:
        """Ascending times, and the maximum size of a step that starts at each."""
        return compute_max_step_sizes(self.problem)

    @cached_property
    def discontinuity_times(self) -> tuple[float, ...]:
        """The time just before each breakpoint in t of rhs or a boundary condition."""
        return tuple(find_discontinuity_times(self.problem)[:-1])

    @cached_property
    def window_breakpoints(self) -> tuple[float, ...]:
        """The times at which a window must end, unsorted."""
        return tuple(compute_window_breakpoints(self.problem, find_pulses(self.problem, *self.max_step_sizes)))

    @cached_property
    def pole_time(self) -> float | None:
        """The first time at which a formula diverges by a division by zero, or None."""
        return find_pole_time(self.problem)

    @cached_property
    def response_tables(self) -> tuple[Tensor, Tensor]:
        """The rates and the coefficients of `tabulate_response`."""
        return tabulate_response(self.problem)

    @cached_property
    def homogeneous_problem(self) -> Problem:
        """A trivial problem on the same domain, with homogeneous Neumann conditions on the non-periodic axes."""
        geometry = self.problem.geometry
        boundary = {
            name: "periodic" if geometry.is_periodic(axis) else "neumann" for axis, name in enumerate(geometry.axes)
        }
        return Problem("0", self.problem.domain, boundary, 0, 1)

    @cached_property
    def _transport_rates(self) -> Tensor:
        return tabulate_transport_rates(self.problem)

    def estimate_diffusivities(self, field: int, duration: float) -> tuple[float, ...]:
        """Return for each axis a diffusivity D such that `field` is influenced over a distance √(D · duration).

        It is the field's own diffusivity, if it has one. Otherwise the distance is the reciprocal of the wavenumber at
        which the derivative terms of the operator act within `duration`.
        """
        diffusivities = self.problem.components[field].equation.mean_diffusivities
        if any(diffusivities):
            return diffusivities
        pairs = zip(self._transport_rates.numpy(), compute_scan_wavenumbers(self.problem).numpy(), strict=True)
        return tuple(
            float(np.interp(1 / duration, rates, wavenumbers)) ** -2 / duration if rates.any() else 0.0
            for rates, wavenumbers in pairs
        )


def get_analysis(problem: Problem) -> ProblemAnalysis:
    """Return the analysis of `problem`. It is stored on that object, so that both have the same lifetime.

    It cannot be a cached property of `Problem`, whose package must not import this one.
    """
    return vars(problem).setdefault("_analysis", ProblemAnalysis(problem))
