"""The parts of an estimated error that are due to the equation, the initial condition and the boundary conditions.

Each part solves the error equation with one kind of source, on the meshes that the acceptance check has chosen.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ..spectral.mesh import Mesh
from ..util.arrays import Array
from .acceptance import CheckResult
from .error_equation import ErrorTrajectory
from .propagation import compute_rms_over_time
from .segment_estimator import SegmentErrorEstimator
from .weak_form import WeakForm, compute_residuals

MAX_FACE_RESIDUAL_RATIO = (
    10.0  # of a pointwise residual on the boundary, where a coefficient may be singular, to others
)


def compute_source_errors(check: CheckResult) -> dict[str, Array]:
    """Return the rms error [fields] over space and time from the "equation", "initial" and "boundary" sources.

    `check` must have kept its estimators. A discontinuity between segments counts as a violation of the equation.
    """
    equation, initial, boundary = zip(*map(_split_estimator, check.estimators), strict=True)
    mesh, mismatch = check.mismatch.mesh, check.mismatch.values

    def compute_rms(estimators: Sequence[SegmentErrorEstimator], initial_error: Array) -> Array:
        times, rms_errors, _ = zip(*propagate_error(estimators, mesh, initial_error), strict=True)
        return compute_rms_over_time(np.concatenate(times).tolist(), np.concatenate(rms_errors))

    return {
        "equation": compute_rms(equation, np.zeros_like(mismatch)),
        "initial": np.hypot(compute_rms(initial, mismatch), check.error.initial_remainder),
        "boundary": compute_rms(boundary, np.zeros_like(mismatch)),
    }


def propagate_error(
    estimators: Sequence[SegmentErrorEstimator],
    mesh: Mesh,
    error: Array,
    record_error: Callable[[Array], None] | None = None,
) -> Iterator[ErrorTrajectory]:
    """Yield the trajectory in each segment, from the initial `error` on `mesh`. See `ErrorEquation.integrate`."""
    for estimator in estimators:
        trajectory = estimator.integrate_error(mesh.interpolate_to(estimator.mesh, error), record_error)
        mesh, error = estimator.mesh, trajectory.final_error
        yield trajectory


def _split_estimator(estimator: SegmentErrorEstimator) -> tuple[SegmentErrorEstimator, ...]:
    """Return estimators with only the sources from the equation, with none, and with only those from the boundary.

    The latter are the terms that the weak form adds to the pointwise residuals in the elements along the boundary, and
    the constraint defects there. They include a mismatch across a periodic boundary.
    """
    samples, mesh = estimator.samples, estimator.mesh
    weak_form = WeakForm(samples.system, samples.segment, samples.times)
    pointwise = compute_residuals(samples.system.operator, weak_form.pointwise_variables)
    for residual in pointwise:
        bound = MAX_FACE_RESIDUAL_RATIO * np.abs(residual[:, *[slice(1, -1)] * len(mesh.shape)]).max()
        np.clip(np.nan_to_num(residual), -bound, bound, out=residual)
    sources = np.stack([weak_form.residuals, weak_form.compute_constraint_defects()])
    boundary_sources = sources - [pointwise, np.zeros_like(pointwise)]
    boundary_sources[:, :, :, *[slice(mesh.degree, -mesh.degree)] * len(mesh.shape)] = 0
    return (
        SegmentErrorEstimator(samples.with_sources(*sources - boundary_sources), estimator.initial_jump),
        SegmentErrorEstimator(samples.with_sources(*np.zeros_like(sources)), 0.0),
        SegmentErrorEstimator(samples.with_sources(*boundary_sources), 0.0),
    )
