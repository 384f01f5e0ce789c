"""The a posteriori error estimator of one segment, and the criteria by which its mesh and time nodes are refined."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from ..analysis.problem_analysis import get_analysis
from ..spectral.mesh import Mesh
from ..util.arrays import Array
from .error_equation import ErrorEquation, ErrorTrajectory
from .front_error_equation import FrontErrorEquation
from .quadrature_check import QuadratureCheck
from .segment_samples import SegmentSamples

MAX_NODE_COUNTS = (6000, 20_000, 45_000)  # of a mesh, in 1D, 2D and 3D
MAX_NODE_FACTOR = 8  # multiplies MAX_NODE_COUNTS where u or the formulas require more nodes
RELATIVE_ROUNDING_ERROR = 1e-13  # of a field, relative to its largest magnitude
UNDAMPED_ROUNDING_FACTOR = 300  # on the rounding noise in an oscillating error, whose high modes do not decay
MIN_DIVISOR = 1e-150  # added to a divisor, so that neither it nor its square is 0

# The largest modal error indicators for which a function counts as resolved:
RESIDUAL_RESOLUTION_TOL = 0.25  # relative to the rms of each residual
SOLUTION_RESOLUTION_TOL = 2e-3  # relative to the range of each field
ERROR_RESOLUTION_TOL = 0.1  # relative to the rms error of each field
MIN_RELATIVE_MAGNITUDE = 0.03  # a lower bound on each of those magnitudes, relative to the largest in the units of u
MEAN_QUADRATURE_TOL = 0.02  # for the residual that the quadrature of the means causes, relative to the rms residual
ALIASING_TOL = 0.2  # for the error that the quadrature of a residual causes, relative to the local error of its field
MAX_RELATIVE_ALIASING = 0.02  # of a resolved residual; a larger tolerance on its quadrature needs no check

# The absolute tolerance of a step of the error equation:
RESIDUAL_ATOL_FACTOR = 4e-3  # of the error that the rms residual causes between two time nodes
ROUNDING_ATOL_FACTOR = 1e-14  # of the largest magnitude of a field


class SegmentErrorEstimator:
    """Estimates the error of one segment from its `samples`. Scalar results are in the units of u.

    Attributes:
        initial_jump: The values that the fields should have at t0, minus those that they have.
    """

    def __init__(self, samples: SegmentSamples, initial_jump: Array | float) -> None:
        self.samples = samples
        self.mesh = samples.mesh
        self.initial_jump = initial_jump
        self._field_units = np.array(samples.field_units)
        self._magnitudes = np.abs(samples.field_ranges).max(0)

    @cached_property
    def residual_rms(self) -> float:
        """The rms of the weighted residuals over the domain and over z. Mean squares are summed over the unknowns."""
        return math.hypot(*self._residual_norms)

    @property
    def residual_scales(self) -> Array:
        """The rms of each weighted residual, but no less than `MIN_RELATIVE_MAGNITUDE` of the largest."""
        return _apply_lower_bound(self._residual_norms)

    @property
    def residual_rounding_error(self) -> float:
        """The rms residual that rounding alone can cause."""
        return RELATIVE_ROUNDING_ERROR * self.compute_norm(self._magnitudes) / self.samples.segment.length + MIN_DIVISOR

    @cached_property
    def local_error(self) -> ErrorTrajectory:
        """The error that this segment causes if it inherits none, apart from that on the Dirichlet boundaries."""
        return self.integrate_error(self._error_equation.extend_boundary_error(0.0))

    def compute_norm(self, values: Array) -> float:
        """Return the norm of `values` [fields], each of which is in the units of its field."""
        return math.hypot(*values / self._field_units)

    def compute_rms(self, errors: Array) -> float:
        """Return the rms over the domain of `errors` [fields, *mesh.shape]."""
        return self._error_equation.compute_norm(errors)

    def needs_more_time_nodes(self) -> bool:
        """Return whether the two highest Legendre coefficients in z show that a residual is unresolved."""
        samples = self.samples
        highest_coefficients = np.einsum("mk,uk...->um...", samples.inverse_vandermonde[-2:], samples.residuals)
        coefficient_norms = np.array(list(map(self.mesh.compute_rms, highest_coefficients)))
        indicators = coefficient_norms / math.sqrt(2 * len(samples.times))
        return bool((indicators > 2 * RESIDUAL_RESOLUTION_TOL * self.residual_scales).any())

    def refine_mesh(self, resolve_error: bool, coarsening_factor: int = 1) -> Mesh:
        """Refine the mesh where a field, a residual, a mean or, if `resolve_error`, the local error is unresolved.

        The result is `self.mesh` itself if they are resolved, or if the size limit allows no refinement. The criteria
        are tried in this order, and the first that refines the mesh decides: the fields and residuals together; the
        fields alone; the quadrature of the means; the local error; and the element integrals of the residuals.
        `coarsening_factor` divides the size limit, and multiplies the tolerance of the fields.
        """
        mesh, samples = self.mesh, self.samples
        max_node_count = MAX_NODE_COUNTS[samples.problem.dim - 1] // coarsening_factor
        rounding_errors = RELATIVE_ROUNDING_ERROR * self._magnitudes + MIN_DIVISOR

        def compute_relative_indicators(values: Array, tolerances: Array) -> list[Array]:
            return mesh.compute_error_indicators((values.T / tolerances).T)

        ranges = _apply_lower_bound(np.ptp(samples.field_ranges, 0), self._field_units)
        solution_indicators = compute_relative_indicators(
            self._apply_quadrature_weights(samples.fields),
            coarsening_factor * SOLUTION_RESOLUTION_TOL * ranges + rounding_errors,
        )
        residual_tols = RESIDUAL_RESOLUTION_TOL * self.residual_scales
        residual_indicators = compute_relative_indicators(
            self._apply_quadrature_weights(samples.residuals),
            residual_tols + self.residual_rounding_error + self.compute_norm(rounding_errors),
        )
        total_indicators = [a + b for a, b in zip(solution_indicators, residual_indicators, strict=True)]
        refined_mesh = mesh.refine_elements(total_indicators, 1, max_node_count)
        if refined_mesh is mesh:  # the size limit is higher for an unresolved u than for an unresolved residual
            refined_mesh = mesh.refine_elements(solution_indicators, 1, MAX_NODE_FACTOR * max_node_count)
        if refined_mesh is mesh and samples.means:
            mean_tol = MEAN_QUADRATURE_TOL * self.residual_rms + self.residual_rounding_error
            refined_mesh = self._quadrature_check.refine_for_means(mean_tol, MAX_NODE_FACTOR * max_node_count)
        if refined_mesh is mesh and resolve_error and np.isfinite(self.local_error.rms_errors[-1]).all():
            error_magnitudes = _apply_lower_bound(self.local_error.rms_errors.max(0), self._field_units)
            error_tols = ERROR_RESOLUTION_TOL * error_magnitudes + self._rounding_factor * rounding_errors
            error_indicators = compute_relative_indicators(self.local_error.final_error, error_tols)
            refined_mesh = mesh.refine_elements(error_indicators, 1, max_node_count)
            if refined_mesh is mesh and not samples.problem.operator.is_scalar:
                aliasing_tols = ALIASING_TOL * error_magnitudes / self._field_units / samples.segment.length
                aliasing_tols += self.residual_rounding_error
                if (aliasing_tols < MAX_RELATIVE_ALIASING * self._residual_norms[: len(aliasing_tols)]).any():
                    refined_mesh = self._quadrature_check.refine_for_residuals(aliasing_tols, max_node_count)
        return refined_mesh

    def integrate_error(
        self, inherited_error: Array, record_error: Callable[[Array], None] | None = None
    ) -> ErrorTrajectory:
        """Integrate the error equation over the segment, from `inherited_error` plus `initial_jump`."""
        samples = self.samples
        residual_atol = RESIDUAL_ATOL_FACTOR * self.residual_rms * samples.segment.length / len(samples.times)
        atol = residual_atol + self._rounding_factor * ROUNDING_ATOL_FACTOR * self.compute_norm(self._magnitudes)
        return self._error_equation.integrate(inherited_error + self.initial_jump, atol, record_error)

    def compute_weighted_final_error(self, trajectory: ErrorTrajectory) -> float:
        """Return the rms of `trajectory.final_error` with growth weights, which emphasize where it will grow."""
        if not np.isfinite(trajectory.rms_errors[-1]).all():
            return math.inf
        samples, system = self.samples, self.samples.system
        variables = samples.interpolate(1).variables
        system.add_means(samples.segment.t1, variables)
        weights = samples.compute_growth_weights(system.to_tensors(samples.segment.t1, variables))
        return self.compute_rms(trajectory.final_error * weights.numpy())

    @cached_property
    def _error_equation(self) -> ErrorEquation:
        profile = get_analysis(self.samples.problem).front_profile
        return FrontErrorEquation(self.samples, profile) if profile else ErrorEquation(self.samples)

    @property
    def _rounding_factor(self) -> float:
        return UNDAMPED_ROUNDING_FACTOR if self._error_equation.is_oscillatory else 1

    @cached_property
    def _quadrature_check(self) -> QuadratureCheck:
        return QuadratureCheck(self.samples)

    @cached_property
    def _residual_norms(self) -> Array:
        """The rms of each weighted residual over the domain and over z."""
        return np.array(list(map(self.mesh.compute_rms, self._apply_quadrature_weights(self.samples.residuals))))

    def _apply_quadrature_weights(self, values: Array) -> Array:
        """Scale `values` [count, times, ...] so that the sum of squares over the second axis is an integral in z."""
        return (values.T * np.sqrt(self.samples.quadrature_weights)[:, None]).T


def _apply_lower_bound(magnitudes: Array, units: Array | float = 1.0) -> Array:
    """Raise `magnitudes` to `MIN_RELATIVE_MAGNITUDE` of the largest, so that negligible noise is not resolved."""
    return np.maximum(magnitudes, MIN_RELATIVE_MAGNITUDE * (magnitudes / units).max() * units)
