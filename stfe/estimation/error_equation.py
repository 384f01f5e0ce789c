"""The error equation on one segment, and its integration.

For an approximate solution u with the residual r = u_t − f(u), the error e = u_exact − u satisfies

    e_t = f(u + e) − f(u) − r.

In mixed form, f also depends on auxiliary unknowns a, with the residual s = a − g(u). Their error is

    e_a = g(u + e) − g(u) − s,

and f(u + e) stands for f(u + e, a + e_a). A coarse mesh suffices, because e is needed to a few per cent only. Boundary
residuals, discontinuities at element edges and a discontinuity at the beginning of the segment are also sources of e.
"""

import math
from collections.abc import Callable
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from ..pde.domain import BoundaryCondition
from ..pde.problem import Problem
from ..spectral.field import TEST_GRID_SIZES
from ..spectral.integrator import Resolvent, StepSizeUnderflow, integrate_adaptive
from ..spectral.mesh import Mesh
from ..spectral.semidiscrete import Variables, get_face_index
from ..symbolic.variables import UnknownVariable
from ..util.arrays import Array
from .oscillations import OSCILLATORY_ORDER, PhaseLimiter, is_oscillatory
from .segment_samples import SegmentSamples, Snapshot

INTEGRATOR_ORDER = 3
INTEGRATOR_RTOL = 3e-2
MAX_STEP_COUNT = 3000  # per segment; beyond it the error is reported as infinite


class ErrorTrajectory(NamedTuple):
    """The error as a function of time in one segment.

    Attributes:
        times: The beginning of the segment and the end of each integration step.
        rms_errors: The rms error [times, fields] over the domain. The last row is infinite if the integration failed.
        final_error: The error [fields, *mesh.shape] at the end of the segment.
    """

    times: list[float]
    rms_errors: Array
    final_error: Array


class ErrorEquationTerms(NamedTuple):
    """The terms of the error equation that do not depend on the error, at the mesh nodes at one time."""

    snapshot: Snapshot
    rates: Array  # f(u, a)
    auxiliary_offsets: list[Array]  # g(u) + s


class ErrorEquation:
    """The error equation of one segment in the time variable z, as a system for `integrate_adaptive`.

    Its state is w = e − constraint_defect [fields, *mesh.shape], which is continuous and 0 on Dirichlet boundaries.
    """

    def __init__(self, samples: SegmentSamples) -> None:
        self.samples = samples
        self.system = samples.system
        self.fields = slice(len(samples.fields))
        self.is_oscillatory = is_oscillatory(samples)
        self.get_terms = lru_cache(maxsize=4)(self._compute_terms)  # the substeps of one step share values of z
        self._norm_weights = np.multiply.outer(np.power(samples.field_units, -2.0), samples.mesh.weights)
        self._free_faces = _list_free_faces(samples.problem)
        self._test_grid_weights = _compute_test_grid_weights(samples.mesh)

    @np.errstate(over="ignore")  # an error that diverges is reported as infinite
    def integrate(
        self, initial_error: Array, atol: float, record_error: Callable[[Array], None] | None = None
    ) -> ErrorTrajectory:
        """Integrate over the segment. `atol` is the absolute tolerance of a step, in the units of u.

        `record_error` receives the error [fields, *mesh.shape] at each time of the result that the integration reaches.
        """
        samples, segment = self.samples, self.samples.segment
        max_step = 2 / len(samples.time_nodes)
        order, limit_step = INTEGRATOR_ORDER, None
        if self.is_oscillatory:
            order = OSCILLATORY_ORDER
            limit_step = PhaseLimiter(self.compute_norm, samples.problem.t_end / segment.length, atol).limit_step

        w = self.system.project_to_state(initial_error)
        times = [segment.t0]
        rms_errors = [self._compute_rms_errors(w)]
        if record_error:
            record_error(w + self.get_terms(0.0).snapshot.constraint_defects[self.fields])
        try:
            steps = integrate_adaptive(self, w, (0, 1), order, atol, INTEGRATOR_RTOL, lambda _: max_step, limit_step)
            for z, w in steps:
                times.append(samples.map_to_time(z) if z < 1 else segment.t1)
                defects = self.get_terms(z).snapshot.constraint_defects[self.fields]
                errors = self._extrapolate_free_faces(w) + defects
                rms_errors.append(self._compute_rms_errors(errors))
                if record_error:
                    record_error(errors)
                if len(times) > MAX_STEP_COUNT:
                    raise StepSizeUnderflow(z, w)
        except StepSizeUnderflow:
            rms_errors.append(np.full(len(w), math.inf))
            return ErrorTrajectory([*times, segment.t1], np.array(rms_errors), np.zeros_like(w))
        boundary_error = self.extend_boundary_error(1.0)
        final_error = self._extrapolate_free_faces(w) + boundary_error - self.system.project_to_state(boundary_error)
        return ErrorTrajectory(times, np.array(rms_errors), final_error)

    def extend_boundary_error(self, z: float) -> Array:
        """Return a multilinear extension [fields, *mesh.shape] of the error on the Dirichlet boundaries at `z`.

        An error that omits these values is discontinuous at the boundary, and would emit waves that no mesh resolves.
        Diffusion removes such a discontinuity, so the result is 0 unless the equation is oscillatory.
        """
        mesh, errors = self.samples.mesh, np.zeros_like(self.samples.fields[:, 0])
        for condition in self.system.dirichlet_conditions if self.is_oscillatory else ():
            error, face, x = errors[condition.unknown], get_face_index(condition), mesh.coordinates[condition.axis]
            weights = (x - x.min() if condition.side else x.max() - x) / np.ptp(x)
            error += weights * (self.get_terms(z).snapshot.constraint_defects[condition.unknown] - error)[face]
        return errors

    def compute_norm(self, w: Array) -> float:
        """Return the rms of `w` [fields, *mesh.shape] over the domain, in the units of u."""
        w = self._extrapolate_free_faces(w)
        return math.sqrt((w * w * self._norm_weights).sum())

    def compute_time_derivative(self, z: float, w: Array) -> Array:
        """Return dw/dz."""
        samples = self.samples
        terms = self.get_terms(z)
        rate_changes = self.system.evaluate_rates(samples.map_to_time(z), self._add_error(z, w)) - terms.rates
        residuals = terms.snapshot.residuals[self.fields]
        return samples.segment.length * (samples.compute_time_map_derivative(z) * rate_changes - residuals)

    def build_resolvent(self, z: float, w: Array) -> Resolvent:
        """Return the resolvent of the equation linearized about u + e, for steps in z."""
        samples = self.samples
        resolvent_in_t = self.system.build_resolvent_at(samples.map_to_time(z), self._add_error(z, w))
        return lambda step: resolvent_in_t(step * samples.segment.length * samples.compute_time_map_derivative(z))

    def _compute_terms(self, z: float) -> ErrorEquationTerms:
        system, t = self.system, self.samples.map_to_time(z)
        snapshot = self.samples.interpolate(z)
        variables = dict(snapshot.variables)
        system.add_means(t, variables)
        pairs = zip(system.operator.auxiliaries, snapshot.residuals[self.fields.stop :], strict=True)
        offsets = [system.evaluate(definition, t, variables) + residual for definition, residual in pairs]
        return ErrorEquationTerms(snapshot, system.evaluate_rates(t, variables), offsets)

    def _add_error(self, z: float, w: Array) -> Variables:
        """Return the variables of the operator for u + e, for the state `w`."""
        system, t = self.system, self.samples.map_to_time(z)
        snapshot, _, auxiliary_offsets = self.get_terms(z)
        errors = self._extrapolate_free_faces(w) + snapshot.constraint_defects[self.fields]
        variables: Variables = {}

        def compute_error_flux(condition: BoundaryCondition) -> Array | float:
            if not condition.formula.variables - {"t", *system.coordinates}:
                return 0.0
            exact_flux = system.evaluate_on_boundary(condition.formula, condition, t, snapshot.fields + errors)
            return exact_flux - system.evaluate_on_boundary(condition.formula, condition, t, snapshot.fields)

        def add_unknown(unknown: int, error: Array) -> None:
            for name, values in system.differentiate(error, compute_error_flux, unknown).items():
                if name in snapshot.variables:
                    variables[name] = snapshot.variables[name] + values

        for field, error in enumerate(errors):
            add_unknown(field, error)
        system.impose_flux_continuity(t, variables, snapshot.variables)
        for unknown, offset in enumerate(auxiliary_offsets, len(errors)):
            system.add_means(t, variables)
            error = system.mesh.make_continuous(
                system.evaluate(system.operator.formulas[unknown], t, variables) - offset
            )
            add_unknown(unknown, error + snapshot.constraint_defects[unknown])
        system.add_means(t, variables)
        return variables

    def _extrapolate_free_faces(self, w: Array) -> Array:
        """Return `w` with linear extrapolations from the interior on the faces of `_list_free_faces`."""
        w = w.copy() if self._free_faces else w
        for field, axis, side in self._free_faces:
            inward = slice(None, None, -1 if side else 1)
            values, x = np.moveaxis(w[field], axis, 0)[inward], self.system.mesh.axis_meshes[axis].nodes[inward]
            values[0] = values[1] + (values[1] - values[2]) * ((x[0] - x[1]) / (x[1] - x[2]))
        return w

    def _compute_rms_errors(self, errors: Array) -> Array:
        """Return for each field the larger of the rms over the domain and the rms on the grid of `stfe.error`."""
        squares = errors * errors
        grid_mean_squares = (self._test_grid_weights * squares).reshape(len(errors), -1).sum(1)
        return np.sqrt(np.maximum(self.system.mesh.compute_mean(squares), grid_mean_squares))


def _list_free_faces(problem: Problem) -> list[tuple[int, int, int]]:
    """Return the field, the axis and the side of each face on which no equation controls the error of that field.

    An example is the velocity of a wave on a Dirichlet face. It is the time integral of a one-sided second derivative,
    whose discretization error would accumulate.
    """
    operator = problem.operator
    return [
        (field, condition.axis, condition.side)
        for condition in problem.geometry.boundary_conditions
        if condition.is_dirichlet
        for field, rate in enumerate(operator.rates)
        if UnknownVariable.from_multi_index(condition.unknown, [condition.axis] * 2).name in rate.variables
        and not any(other.unknown == field and condition.axis in other.multi_index for other in operator.variables)
    ]


def _compute_test_grid_weights(mesh: Mesh) -> Array:
    """Return node weights that reproduce a mean over the grid of `stfe.error`, which overweights the boundary."""
    point_count = TEST_GRID_SIZES[len(mesh.shape)][0]
    axis_weights = [axis_mesh.mass * (point_count - 1) / axis_mesh.mass.sum() for axis_mesh in mesh.axis_meshes]
    for weights in axis_weights:
        weights[[0, -1]] += 0.5
    return reduce(np.multiply.outer, [weights / point_count for weights in axis_weights])
