"""Propagation of the error of an approximate solution through consecutive segments, by the error equation."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..analysis.regularization import compute_regularization_error
from ..pde.problem import Problem
from ..spectral.jumps import find_unaligned_jumps
from ..spectral.mesh import Mesh
from ..spectral.segment import Segment
from ..spectral.semidiscrete import resolve_diffusivity
from ..util.arrays import Array, compute_error_scale
from .error_equation import ErrorTrajectory
from .segment_estimator import MAX_NODE_COUNTS, MAX_NODE_FACTOR, SegmentErrorEstimator
from .segment_samples import SegmentSamples

DEGREE = 6  # of the polynomials on each element
INITIAL_ELEMENT_COUNTS = (16, 4, 3)  # per axis, in 1D, 2D and 3D
INITIAL_TIME_NODE_COUNTS = (12, 8, 6)  # per segment, in 1D, 2D and 3D
MAX_TIME_NODE_FACTOR = 3  # multiplies INITIAL_TIME_NODE_COUNTS at an amplification of 1000 or more
MAX_TIME_NODE_COUNT = 64  # refinement in time stops once the count has reached this
INTEGRATION_ERROR_FRACTION = 0.02  # of the local error: the difference between two integrations of it
COARSENING_TOL = 0.05  # for the modal error indicators of an error on a coarser mesh, relative to its rms
MAX_AMPLIFICATION = 1e100  # prevents overflow

# Returns the values that the fields of a segment should have at its t0 minus those they have, [fields, *mesh.shape].
type JumpFunction = Callable[[Mesh], Array]


@dataclass(frozen=True)
class ErrorContribution:
    """The contribution of the segment from `t0` to `t1` to the error, in the units of u.

    Attributes:
        local_rms: The rms, over the domain and the segment, of the error that the segment's own residuals cause.
        final_local_rms: The growth-weighted rms of that error over the domain at `t1`.
        amplification: The factor by which the segment multiplies the rms of the error that it inherits.
    """

    t0: float
    t1: float
    local_rms: float
    final_local_rms: float
    amplification: float


@dataclass(frozen=True, eq=False)
class PropagatedError:
    """The estimated error of one problem's solution, from t = 0 to the end of the last segment that was added.

    An array with an entry for each field holds it in that field's own units.

    Attributes:
        field_units: As in `Scales`.
        final_error: The error [fields, *mesh.shape] at the nodes of `mesh` at the end of the last segment.
        solution_square_integral: The time integral of the mean square of each field over the domain, [fields].
        solution_range: The minimum and the maximum of each field, [2, fields].
        regularization_square_integral: The time integral of the mean square of the change in each field that the
            regularization of the operator may have caused, [fields].
        initial_remainder: The rms error over space and time from the part of the initial error that `mesh` cannot
            represent, [fields].
        contributions: One for each segment.
        rms_errors: The rms error [fields] over the domain at each of `times`.
        weighted_final_error: The growth-weighted rms of `final_error`, in the units of u.
    """

    problem: Problem
    field_units: tuple[float, ...]
    mesh: Mesh
    final_error: Array
    solution_square_integral: Array
    solution_range: Array
    regularization_square_integral: Array
    initial_remainder: Array
    contributions: tuple[ErrorContribution, ...] = ()
    times: tuple[float, ...] = ()
    rms_errors: tuple[Array, ...] = ()
    weighted_final_error: float = 0.0

    @classmethod
    def create_initial(cls, problem: Problem, field_units: Sequence[float]) -> PropagatedError:
        """Return a zero error at t = 0, on the mesh of `build_initial_mesh`."""
        mesh = build_initial_mesh(problem)
        zeros = np.zeros(problem.operator.field_count)
        return cls(
            problem,
            tuple(map(float, field_units)),
            mesh,
            final_error=np.zeros((len(zeros), *mesh.shape)),
            solution_square_integral=zeros,
            solution_range=np.stack([zeros + math.inf, zeros - math.inf]),
            regularization_square_integral=zeros,
            initial_remainder=zeros,
        )

    @property
    def field_scales(self) -> Array:
        """The scale of each field that `tol` is relative to."""
        solution_rms = np.sqrt(self.solution_square_integral / self.times[-1])
        minima, maxima = self.solution_range
        return np.array(list(map(compute_error_scale, solution_rms, maxima - minima, strict=True)))

    @property
    def error_scale(self) -> float:
        """The smallest of `field_scales`, in the units of u."""
        return float((self.field_scales / self.field_units).min())

    @property
    def absolute_error(self) -> float:
        """The rms over space and time of the solution of the error equation, in the units of u."""
        return math.hypot(*compute_rms_over_time(self.times, self.rms_errors) / self.field_units)

    @property
    def field_errors(self) -> Array:
        """The relative error of each field, including the initial remainder and the regularization."""
        regularization_rms = np.sqrt(self.regularization_square_integral / self.times[-1])
        errors = np.hypot(compute_rms_over_time(self.times, self.rms_errors), self.initial_remainder)
        return np.hypot(errors, regularization_rms) / self.field_scales

    @property
    def relative_error(self) -> float:
        """The estimate of the error that `tol` bounds: the largest of `field_errors`."""
        return float(self.field_errors.max())

    @property
    def relative_rms_errors(self) -> Array:
        """At each of `times`, the largest of `rms_errors` relative to `field_scales`."""
        return (np.array(self.rms_errors) / self.field_scales).max(1)

    @property
    def max_relative_final_error(self) -> float:
        """The largest pointwise final error of a field, relative to the larger of its range and its scale."""
        if not np.isfinite(np.array(self.rms_errors)).all():
            return math.inf
        minima, maxima = self.solution_range
        return float((np.abs(self.final_error.T) / np.maximum(maxima - minima, self.field_scales)).max())

    def resolve_segment(
        self,
        segment: Segment,
        compute_jump: JumpFunction | None,
        regularization_margin: float,
        amplification: float,
        min_residual_rms: float = 0.0,
        initial_resolution: tuple[Mesh, int] | None = None,
        coarsening_factor: int = 1,
    ) -> SegmentErrorEstimator:
        """Sample the next segment, refining in space and time until its residual and its error are resolved.

        Args:
            segment: Begins where the last added segment ends.
            compute_jump: Gives the discontinuity at `segment.t0`; None if there is none by construction.
            regularization_margin: The margin of `regularize_operator`, in the units of u.
            amplification: The factor by which the segment's error grows later. If it is large, a small part of the
                residual can dominate the error, so more time nodes are used.
            min_residual_rms: A known lower bound on the rms residual. Time nodes are added until the samples reach it.
            initial_resolution: The mesh and the time node count from which the refinement starts.
            coarsening_factor: As in `SegmentErrorEstimator.refine_mesh`.
        """
        node_factor = min(max(math.log10(amplification + 1e-9), 1), MAX_TIME_NODE_FACTOR)
        default_node_count = round(INITIAL_TIME_NODE_COUNTS[self.problem.dim - 1] * node_factor)
        mesh, time_node_count = initial_resolution or (self.mesh, default_node_count)
        while True:
            # The jump needs the previous segment, and `SegmentBuilder` is fastest if segments are sampled in order.
            jump = compute_jump(mesh) if compute_jump else 0.0
            samples = SegmentSamples(
                self.problem, mesh, segment, time_node_count, self.field_units, regularization_margin, amplification
            )
            estimator = SegmentErrorEstimator(samples, jump)
            is_unresolved_in_time = estimator.needs_more_time_nodes() or estimator.residual_rms < min_residual_rms
            should_refine_in_time = is_unresolved_in_time and time_node_count < MAX_TIME_NODE_COUNT
            mesh = estimator.refine_mesh(not should_refine_in_time, coarsening_factor)
            if should_refine_in_time:
                time_node_count = 3 * time_node_count // 2
            elif mesh is estimator.mesh:
                return estimator

    def interpolate_to(self, mesh: Mesh) -> PropagatedError:
        """Return this error with `final_error` interpolated to `mesh`."""
        if mesh is self.mesh:
            return self
        return replace(self, mesh=mesh, final_error=self.mesh.interpolate_to(mesh, self.final_error))

    def add_segment(self, estimator: SegmentErrorEstimator, unresolved_ratio: float = 0.0) -> PropagatedError:
        """Return the error propagated through the segment of `estimator`.

        The segment's local error is multiplied by `1 + unresolved_ratio`, for the residual that the samples miss.
        """
        samples, mesh, local_error = estimator.samples, estimator.mesh, estimator.local_error
        segment = samples.segment
        inherited_error = self.interpolate_to(mesh).final_error
        inherited_rms = estimator.compute_rms(inherited_error)
        if inherited_rms:
            times, rms_errors, final_error = estimator.integrate_error(inherited_error)
            propagated_rms = estimator.compute_rms(final_error - local_error.final_error)
            # The integration error of the local part must not count as growth of the inherited part.
            integration_error = INTEGRATION_ERROR_FRACTION * estimator.compute_norm(local_error.rms_errors[-1])
            amplification = max(min(propagated_rms, inherited_rms), propagated_rms - integration_error) / inherited_rms
        else:
            times, rms_errors, final_error = local_error
            amplification = 1.0
        if unresolved_ratio:
            local_rms_errors = [np.interp(times, local_error.times, curve) for curve in local_error.rms_errors.T]
            rms_errors = rms_errors + unresolved_ratio * np.stack(local_rms_errors, 1)
            final_error = final_error + unresolved_ratio * local_error.final_error

        local_rms = estimator.compute_norm(compute_rms_over_time(local_error.times, local_error.rms_errors))
        final_local_rms = estimator.compute_weighted_final_error(local_error)
        factor = 1 + unresolved_ratio
        contribution = ErrorContribution(
            segment.t0, segment.t1, factor * local_rms, factor * final_local_rms, amplification
        )

        final_fields = samples.interpolate(1).fields + final_error
        regularization_errors = [
            compute_regularization_error(self.problem, field, margin, values)
            for field, (margin, values) in enumerate(zip(samples.regularization_margins, final_fields, strict=True))
        ]
        regularization_integral = segment.length * mesh.compute_mean(np.square(regularization_errors))
        solution_integral = samples.integrate_mean_square(samples.fields)
        (minima, maxima), (new_minima, new_maxima) = self.solution_range, samples.field_ranges
        next_mesh, next_error = (
            _coarsen_mesh(self.problem, mesh, final_error) if not segment.t0 else (mesh, final_error)
        )
        return replace(
            self,
            mesh=next_mesh,
            final_error=next_error,
            contributions=(*self.contributions, contribution),
            times=(*self.times, *times),
            rms_errors=(*self.rms_errors, *rms_errors),
            solution_square_integral=self.solution_square_integral + solution_integral,
            solution_range=np.stack([np.fmin(minima, new_minima), np.fmax(maxima, new_maxima)]),
            regularization_square_integral=self.regularization_square_integral + regularization_integral,
            weighted_final_error=estimator.compute_weighted_final_error(
                ErrorTrajectory(times, rms_errors, final_error)
            ),
        )


def build_initial_mesh(problem: Problem) -> Mesh:
    """Return a coarse mesh that has nodes on every feature of the formulas."""
    max_node_count = MAX_NODE_COUNTS[problem.dim - 1]
    element_count = INITIAL_ELEMENT_COUNTS[problem.dim - 1]
    mesh = Mesh.from_problem(problem, DEGREE, element_count, max_node_count=MAX_NODE_FACTOR * max_node_count)
    return resolve_diffusivity(problem, mesh, max_node_count)


def _coarsen_mesh(problem: Problem, mesh: Mesh, error: Array) -> tuple[Mesh, Array]:
    """Return a mesh for the second segment, and the final `error` of the first on it.

    The layer at an oblique discontinuity of u₀ refines `mesh` throughout, and has become wide by then.
    """
    if not (any(map(find_unaligned_jumps, problem.equation.initial_fields)) and np.isfinite(error).all()):
        return mesh, error
    sample_error = partial(mesh.interpolate_to, values=error)
    coarse, _ = build_initial_mesh(problem).refine_until_resolved(sample_error, COARSENING_TOL, math.prod(mesh.shape))
    return coarse, mesh.project_onto(coarse, error)


def compute_amplification(contributions: Sequence[ErrorContribution]) -> tuple[list[float], list[float]]:
    """Return the segment edges from t = 0, and the rms error over space and time that a unit error at each causes.

    Within a segment, the inherited error is taken to change linearly from 1 to the segment's `amplification`.
    """
    t_end = contributions[-1].t1
    amplifications = [0.0]
    for contribution in reversed(contributions):
        growth = contribution.amplification
        mean_square_in_segment = (contribution.t1 - contribution.t0) / t_end * (1 + growth + growth * growth) / 3
        amplification = math.hypot(math.sqrt(mean_square_in_segment), growth * amplifications[0])
        amplifications.insert(0, min(amplification, MAX_AMPLIFICATION))
    return [0.0, *(contribution.t1 for contribution in contributions)], amplifications


def compute_rms_over_time(times: Sequence[float], rms_errors: Sequence[Array] | Array) -> Array:
    """Return the rms [fields] over time of `rms_errors` [times, fields]. It is infinite if any entry is not finite."""
    errors = np.asarray(rms_errors)
    if not np.isfinite(errors).all():
        return np.full_like(errors[0], math.inf)
    square_integrals = np.asarray(np.trapezoid(np.square(errors), times, axis=0))
    return np.sqrt(square_integrals / (times[-1] - times[0]))
