"""The acceptance check: an error estimate for any function, from its jets and the problem's formulas alone.

It uses no result of the solver's own analysis. It measures the initial mismatch and the discontinuities between
segments, searches the formulas for narrow features, and verifies its mesh at independent points.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise, product

import numpy as np
import torch
from torch import Tensor

from ..analysis.breakpoints import add_feature_edges, find_discontinuity_times, merge_close_edges
from ..analysis.narrow_features import find_narrow_features
from ..analysis.problem_analysis import get_analysis
from ..analysis.residual_weights import compute_auxiliary_weights
from ..pde.front_profile import FrontProfile
from ..pde.problem import Problem
from ..spectral.mesh import Mesh
from ..spectral.segment import Segment
from ..spectral.state_features import require_resolved_crossings
from ..symbolic.expression import differentiate
from ..symbolic.jets import JetLayout
from ..util.arrays import Array
from ..util.exceptions import FailureReason, NotConverged
from .initial_mismatch import InitialMismatch, measure_initial_mismatch
from .propagation import MAX_TIME_NODE_COUNT, JumpFunction, PropagatedError, compute_amplification
from .segment_estimator import MAX_NODE_COUNTS, MAX_NODE_FACTOR, MIN_DIVISOR, SegmentErrorEstimator
from .smoothness import find_discontinuity

SCATTERED_POINT_COUNTS = (2048, 4096, 4096)  # Sobol points per segment that verify the mesh, in 1D, 2D and 3D
CROSSING_CANDIDATE_COUNT = 128  # scattered points at which u is tested for crossing a narrow feature of rhs in u
MAX_INTERPOLATION_ERROR = 1.0  # of the residual at the scattered points, relative to its rms on the mesh
SAMPLING_NOISE_FACTOR = 1.3  # by which two estimates of the same rms residual may differ
NEGLIGIBLE_MISMATCH_FRACTION = 0.15  # of the expected error: a smaller initial mismatch is not measured more precisely
MAX_AMPLIFICATION_RATIO = 100.0  # measured over expected; above it, the check is repeated with the measured values
MIN_POINT_SOURCE_FRACTION = 0.3  # of the rms residual: a derivative jump equivalent to a smaller source is ignored
JUMP_LENGTH_FRACTION = 0.01  # of an axis without diffusion: converts a jump of one derivative to one of the next lower


@dataclass(frozen=True)
class CheckResult:
    """The result of the acceptance check.

    Attributes:
        error: The estimated error from all sources.
        initial_contribution: The approximate rms error over space and time that the initial mismatch alone causes,
            in the units of u.
        mismatch: The initial mismatch.
        estimators: The estimator of each segment, if `keep_estimators` was set. They hold all samples.
    """

    error: PropagatedError
    initial_contribution: float
    mismatch: InitialMismatch
    estimators: tuple[SegmentErrorEstimator, ...]


def check_function(
    problem: Problem,
    segments: Sequence[Segment],
    expected_error: float,
    margin: float,
    get_amplification: Callable[[float], float] = lambda t: 1.0,
    field_units: Sequence[float] | None = None,
    keep_estimators: bool = False,
) -> CheckResult:
    """Estimate the error of the piecewise function `segments` as a solution of `problem`.

    Args:
        problem: A problem without parameter ranges.
        segments: Consecutive segments, from t = 0.
        expected_error: The approximate rms error, in the units of u. It only sets the precision to which small
            contributions are measured: a wrong value can raise the estimate, but cannot lower it.
        margin: The margin of `regularize_operator`, in the units of u.
        get_amplification: Returns the expected amplification of an error at a given time. It controls the refinement.
        field_units: As in `Scales`, and by default the a priori ones. They too only control the refinement.
        keep_estimators: Whether the result includes the estimators.

    Raises:
        NotConverged: If the function or its gradient has a discontinuity that its jets do not show, if the function
            does not resolve a narrow feature of rhs in u, or if the formulas require a mesh above the size limit.
    """
    units = get_analysis(problem).scales.field_units if field_units is None else field_units
    zero_error = PropagatedError.create_initial(problem, units)
    subsegments = list(_split_segments(problem, segments))
    negligible_errors = [NEGLIGIBLE_MISMATCH_FRACTION * expected_error * unit for unit in units]
    expected_amplification = max(get_amplification(0.0), 1.0)
    mismatch = measure_initial_mismatch(
        problem, subsegments[0], zero_error.mesh, negligible_errors, expected_amplification
    )
    error = replace(zero_error, mesh=mismatch.mesh, final_error=mismatch.values)

    sobol = torch.quasirandom.SobolEngine(problem.dim + 1, scramble=True, seed=len(subsegments))
    unit_points = sobol.draw(SCATTERED_POINT_COUNTS[problem.dim - 1], dtype=torch.float64)
    x = problem.geometry.map_from_unit_cube(unit_points[:, :-1])
    estimators = []
    for index, segment in enumerate(subsegments):
        compute_jump = cache(partial(_compute_jump, problem, subsegments[index - 1], segment)) if index else None
        z = (unit_points[:, -1] + index * math.sqrt(2)) % 1  # an irrational shift gives each segment other times
        estimator, unresolved_ratio = _resolve_and_verify_segment(
            error, segment, compute_jump, margin, get_amplification(segment.t1), x, z
        )
        error = error.add_segment(estimator, unresolved_ratio)
        if keep_estimators:
            estimators.append(estimator)
        candidates, get_means = x[:CROSSING_CANDIDATE_COUNT], estimator.samples.interpolate_means
        require_resolved_crossings(problem, segment, error.solution_range, candidates, expected_error, units, get_means)
    _require_smoothness(estimator, x[0])

    times, amplifications = compute_amplification(error.contributions)
    initial_amplification = amplifications[0]
    if math.isfinite(error.absolute_error) and initial_amplification > MAX_AMPLIFICATION_RATIO * expected_amplification:
        get_amplification = partial(np.interp, xp=times, fp=amplifications)
        return check_function(problem, segments, expected_error, margin, get_amplification, units, keep_estimators)
    remainders, totals = (
        np.array([field_norms.estimate_error(initial_amplification) for field_norms in norms])
        for norms in (mismatch.remainder_norms, mismatch.total_norms)
    )
    error = replace(error, initial_remainder=remainders)
    return CheckResult(error, estimator.compute_norm(totals), mismatch, tuple(estimators))


def _split_segments(problem: Problem, segments: Sequence[Segment]) -> Iterator[Segment]:
    """Split `segments` at each discontinuity of the formulas in t, and around each narrow feature in t."""
    discontinuity_times = find_discontinuity_times(problem)
    features = find_narrow_features(problem, "t")
    for segment in segments:
        interior_times = [t for t in discontinuity_times if segment.t0 < t < segment.t1]
        edges = merge_close_edges([segment.t0, *interior_times, segment.t1])
        for t0, t1 in pairwise(add_feature_edges(np.array(edges), features, "t").tolist()):
            yield replace(segment, t0=t0, t1=t1)


def _compute_jump(problem: Problem, previous_segment: Segment, segment: Segment, mesh: Mesh) -> Array:
    """Return the fields of `previous_segment` minus those of `segment` at `segment.t0`, at the nodes of `mesh`."""
    before, after = (
        item.sample_values(mesh, segment.t0, problem.equation.layout) for item in (previous_segment, segment)
    )
    return (before - after)[: problem.operator.field_count]


def _resolve_and_verify_segment(
    error: PropagatedError,
    segment: Segment,
    compute_jump: JumpFunction | None,
    regularization_margin: float,
    amplification: float,
    x: Tensor,
    z: Tensor,
) -> tuple[SegmentErrorEstimator, float]:
    """Refine until the residual at the scattered points (`x`, `z`) agrees with its interpolant from the samples.

    Returns:
        The estimator, and the `unresolved_ratio` for `PropagatedError.add_segment`. The ratio is 0 unless a size limit
        stops the refinement. It is then the relative excess of the scattered rms residual over the estimator's.
    """
    resolve_segment = partial(error.resolve_segment, segment, compute_jump, regularization_margin, amplification)
    estimator = resolve_segment()
    while True:
        samples = estimator.samples
        mesh, time_nodes = samples.mesh, samples.time_nodes
        mesh_residual_rms = estimator.residual_rms + estimator.residual_rounding_error
        z = z.clamp(min=time_nodes[0])  # the interpolant is invalid earlier, in the initial layer of non-smooth data
        residuals = samples.sample_scattered_residuals(x, z)
        residual_rms = _compute_scattered_rms(residuals)
        interpolants_at_time_nodes = samples.interpolate_residuals(x)
        interpolants = (interpolants_at_time_nodes * samples.compute_time_interpolation_weights(z.numpy())).sum(1)
        interpolation_error_rms = _compute_scattered_rms(residuals - interpolants)
        if not interpolation_error_rms > MAX_INTERPOLATION_ERROR * mesh_residual_rms:
            return estimator, 0.0

        # At the time nodes, all of the interpolation error is spatial.
        nearest_indices = np.abs(z.numpy() - time_nodes[:, None]).argmin(0)
        residuals_at_time_nodes = samples.sample_scattered_residuals(x, torch.from_numpy(time_nodes[nearest_indices]))
        spatial_errors = residuals_at_time_nodes - interpolants_at_time_nodes[:, nearest_indices, np.arange(len(x))]
        spatial_error_rms = _compute_scattered_rms(spatial_errors)
        time_node_count = len(time_nodes)
        if spatial_error_rms > interpolation_error_rms / 2:
            max_node_count = MAX_NODE_COUNTS[error.problem.dim - 1]
            if residual_rms > SAMPLING_NOISE_FACTOR * mesh_residual_rms:  # the mesh underestimates it
                max_node_count *= MAX_NODE_FACTOR
            indicators = mesh.sum_by_element(x.numpy(), (spatial_errors**2).sum(0) / len(x))
            mesh = mesh.refine_elements(indicators, spatial_error_rms / 2, max_node_count)
        elif time_node_count < MAX_TIME_NODE_COUNT:
            time_node_count = 3 * time_node_count // 2
        if mesh is estimator.mesh and time_node_count == len(time_nodes):
            return estimator, max(residual_rms / (SAMPLING_NOISE_FACTOR * mesh_residual_rms) - 1, 0.0)
        estimator = resolve_segment(initial_resolution=(mesh, time_node_count))


def _compute_scattered_rms(values: Array) -> float:
    """Return the rms over the points of `values` [unknowns, points]. Mean squares are summed over the unknowns."""
    return math.sqrt((values * values).mean(1).sum())


def _require_smoothness(estimator: SegmentErrorEstimator, point: Tensor) -> None:
    """Raise NotConverged if an unknown is not smooth enough inside an element, at the end of the estimator's segment.

    The error equation includes only discontinuities at element edges. The search follows one line through `point`
    along each axis, and covers each derivative below the highest that the operator has of the unknown on that axis.
    """
    problem, segment = estimator.samples.problem, estimator.samples.segment

    def sample_derivatives(unknown: int, axis: int, lowest_order: int, coordinates: Array) -> Array:
        layout = JetLayout(problem.dim, problem.dim, extra_derivatives=((axis,) * 3,) if lowest_order else ())
        x = point.repeat(len(coordinates), 1)
        x[:, axis] = torch.from_numpy(coordinates)
        jet = segment.bind(x, layout)(torch.full_like(x[:, 0], segment.t1))[:, unknown].cpu()
        if profile := get_analysis(problem).front_profile:
            # The flux is the gradient of the power p + 1 of u. The power 2p has a bounded curvature at a front too.
            width = float(problem.equation.initial_samples["u"].max()) - profile.floor
            power = max(1 + 1 / profile.exponent, 2 / profile.exponent)
            jet = FrontProfile(profile.floor, power).apply(jet, width, layout)
        derivatives = [
            jet[channel] for index, channel in layout.channels_by_multi_index.items() if set(index) <= {axis}
        ]
        return torch.stack([*derivatives, torch.zeros_like(jet[0])][lowest_order : lowest_order + 3]).numpy()

    for unknown, axis in product(range(problem.operator.unknown_count), range(problem.dim)):
        edges = estimator.mesh.axis_meshes[axis].edges
        min_jumps = _compute_min_jumps(estimator, unknown, axis)
        for order in range(0, len(min_jumps), 2):  # each search covers two consecutive derivatives
            first, second, *_ = *min_jumps[order:], math.inf
            coordinate = find_discontinuity(partial(sample_derivatives, unknown, axis, order), edges, (first, second))
            if coordinate is not None:
                raise NotConverged(
                    f"The solution or a derivative jumps at {problem.axes[axis]} = {coordinate:.4g}, so the PDE "
                    "residual does not determine its error. Use only smooth functions in the recipe's features, and "
                    "do not disable its lift.",
                    FailureReason.UNRESOLVED,
                    segment.t1,
                )


def _compute_min_jumps(estimator: SegmentErrorEstimator, unknown: int, axis: int) -> list[float]:
    """Return the smallest significant jump of `unknown` and of each derivative below the highest along `axis`.

    A jump of the last of these is a point source in each equation that has the highest derivative.
    """
    samples = estimator.samples
    problem, operator, units = samples.problem, samples.problem.operator, samples.field_units
    name = problem.axes[axis]
    variables = [variable for variable in operator.variables if variable.unknown == unknown]
    order = max((variable.axes.count(name) for variable in variables), default=0)
    if not order:
        return []
    auxiliary_weights = compute_auxiliary_weights(problem, samples.segment.length, units).numpy()
    weights = np.r_[1 / np.array(units), auxiliary_weights] / (estimator.residual_scales + MIN_DIVISOR)
    sensitivity = 0.0  # the size of the point source of a unit jump, relative to the residual of its equation
    for (formula, weight), variable in product(zip(operator.formulas, weights, strict=True), variables):
        if variable.axes.count(name) == order:
            coefficient = differentiate(formula, variable.name)(problem.equation.initial_samples)
            sensitivity += weight * float(coefficient.nan_to_num(0, 0, 0).abs().mean())
    if not sensitivity:
        return []
    axis_length = float(np.ptp(problem.geometry.bounds[axis]))
    diffusivity = problem.components[unknown].equation.mean_diffusivities[axis] if unknown < len(units) else 0
    length = math.sqrt(diffusivity * problem.t_end) or JUMP_LENGTH_FRACTION * axis_length
    min_jump = MIN_POINT_SOURCE_FRACTION * axis_length / sensitivity
    return [min_jump * length**power for power in reversed(range(order))]
