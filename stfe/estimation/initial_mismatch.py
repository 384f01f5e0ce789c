"""The mismatch between a function and the initial condition u₀ as t → 0+, in the weak sense.

At t = 0, a truncated series for non-smooth data has Gibbs oscillations on scales that no mesh resolves, and that
diffusion removes immediately. The limit is therefore extrapolated from a short delay δ, as 2 u(δ) − u(2δ). For a mode
with the decay rate λ, this has a relative extrapolation error of (λδ)², which adds to the true mismatch. δ is reduced
until the total is negligible or minimal. A transient that is present at t = 0+ and decays within δ is bounded from
the mismatch at the minimum delay, and added. Each field is measured separately, with its own delay.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch

from ..pde.problem import Problem
from ..pde.symbol import HIGH_WAVENUMBER, compute_symbol
from ..spectral.jumps import find_unaligned_jumps, sample_cell_averages
from ..spectral.mesh import Mesh
from ..spectral.segment import Segment
from ..spectral.semidiscrete import SemidiscreteSystem
from ..symbolic.jets import JetLayout
from ..symbolic.variables import UnknownVariable, select_unknown_variables
from ..util.arrays import Array
from .segment_estimator import ERROR_RESOLUTION_TOL, MAX_NODE_COUNTS, RELATIVE_ROUNDING_ERROR

MIN_DELAY_FRACTION, MAX_DELAY_FRACTION = 1e-13, 1e-3  # of the length of the first segment
DELAY_RATIOS = (16, 4)  # between successive delays: initially, and once the best delay is bracketed
MIN_SMOOTH_REDUCTION = 30.0  # of the error between two delays: it is 256 for smooth data, and 8 at a discontinuity
MIN_EXPENSIVE_REDUCTION = 2  # of the error between two delays, to continue on a mesh above half of the size limit
MAX_QUADRATURE_NODE_COUNTS = (20_000, 300_000, 400_000)  # in 1D, 2D and 3D
QUADRATURE_RESOLUTION_TOL = 1e-4  # for the modal error indicators, relative to the rms of the mismatch
CONVERGENCE_TOL = 0.1  # for the relative change of the error over two successive refinements
TRANSIENT_FACTOR = 0.6  # bounds √((1 − c²)/(2s)), where a mode with s = λδ retains c = 2 exp(−s) − exp(−2s)
DIFFUSIVITY_QUANTILE = 0.05  # represents a variable diffusivity; a low quantile overestimates the error
PERSISTENCE_TIME_FRACTION = 0.05  # of t_end: a mode that diffusion removes sooner is not amplified
MAX_TRANSFER_GAIN = 1e3  # by which a high mode of one field may cause a larger relative error in another


class MismatchNorms(NamedTuple):
    """Two norms of an initial mismatch.

    Attributes:
        diffused_rms: Its rms over space and time, if it evolves by diffusion alone.
        persistent_rms: The rms over the domain of the modes that persist long enough to be amplified.
    """

    diffused_rms: float
    persistent_rms: float

    def estimate_error(self, amplification: float) -> float:
        """Return the rms error over space and time that the mismatch causes, if errors grow by `amplification`."""
        error = max(self.diffused_rms, amplification * self.persistent_rms)
        return error if math.isfinite(error) else math.inf


@dataclass(frozen=True)
class InitialMismatch:
    """The mismatch u₀ − u(0+).

    Attributes:
        values: Its projection [fields, *mesh.shape] on `mesh`, which is the initial value of the error equation.
        remainder_norms: For each field, the norms of the part that `mesh` cannot represent.
        total_norms: For each field, the norms of the whole mismatch.
    """

    mesh: Mesh
    values: Array
    remainder_norms: tuple[MismatchNorms, ...]
    total_norms: tuple[MismatchNorms, ...]


def measure_initial_mismatch(
    problem: Problem, segment: Segment, mesh: Mesh, negligible_errors: Sequence[float], amplification: float
) -> InitialMismatch:
    """Measure the initial mismatch of `segment`, and project it on `mesh` or on a refinement of `mesh`.

    Args:
        problem: Defines the initial condition.
        segment: The segment that begins at t = 0.
        mesh: The initial mesh of the error equation.
        negligible_errors: For each field, a mismatch that causes a smaller rms error over space and time is not
            measured more precisely. It is still counted in full.
        amplification: The expected amplification of an error at t = 0.
    """
    mismatches = []
    for field, negligible_error in enumerate(negligible_errors):
        if _transfers_high_modes(problem, field):
            magnitude = float(problem.equation.initial_samples[UnknownVariable(field).name].abs().max())
            negligible_error = max(negligible_error / MAX_TRANSFER_GAIN, RELATIVE_ROUNDING_ERROR * magnitude)
        mismatch = _minimize_over_delay(problem, field, segment, mesh, negligible_error, amplification)
        mismatches.append(mismatch)
        # No coarse mesh resolves the layer along an oblique discontinuity, so it stays in the remainder if it decays.
        is_oblique = bool(find_unaligned_jumps(problem.equation.initial_fields[field]))
        if (amplification * mismatch.norms.persistent_rms if is_oblique else mismatch.error) > negligible_error:
            sample_values = partial(mismatch.mesh.interpolate_to, values=mismatch.values)
            mesh, _ = mesh.refine_until_resolved(sample_values, ERROR_RESOLUTION_TOL, MAX_NODE_COUNTS[problem.dim - 1])
    projections = [mismatch.mesh.project_onto(mesh, mismatch.values) for mismatch in mismatches]
    values = mesh.make_continuous(np.stack(projections))
    remainder_norms = tuple(
        replace(mismatch, values=mismatch.values - mesh.interpolate_to(mismatch.mesh, projection)).norms
        for mismatch, projection in zip(mismatches, values, strict=True)
    )
    return InitialMismatch(mesh, values, remainder_norms, tuple(mismatch.norms for mismatch in mismatches))


def _transfers_high_modes(problem: Problem, field: int) -> bool:
    """Return whether `field` does not diffuse, and another equation differentiates it, as for a wave's displacement."""
    is_differentiated = any(
        variable.unknown == field and variable.axes
        for unknown, rate in enumerate(problem.operator.rates)
        if unknown != field
        for variable in select_unknown_variables(rate.variables)
    )
    return is_differentiated and not all(problem.components[field].equation.mean_diffusivities)


class _Diffusion(NamedTuple):
    """The decay of the high modes of one field, with constant coefficients and homogeneous boundary conditions.

    Attributes:
        heat_problem: A heat equation. For a field of the fourth order, its diffusivities are the square roots of the
            coefficients of the fourth derivatives.
        is_fourth_order: Whether a mode decays at the square of its rate in `heat_problem`.
    """

    heat_problem: Problem
    is_fourth_order: bool

    def build_step(self, mesh: Mesh) -> Callable[[float, Array], Array]:
        """Return the function of (step size, values [*mesh.shape]) that takes one implicit Euler step.

        At the fourth order, the factor 1/(1 + hλ²) is approximated by 1/(1 + λ√(h/2))², which is better conditioned.
        """
        resolvent = SemidiscreteSystem(self.heat_problem, mesh).build_resolvent(0.0, np.zeros((1, *mesh.shape)))
        factorize = cache(resolvent)

        def take_step(step_size: float, values: Array) -> Array:
            if not self.is_fourth_order:
                return factorize(step_size)(values[None])[0]
            solve_linear = factorize(math.sqrt(step_size / 2))
            return solve_linear(solve_linear(values[None]))[0]

        return take_step


@dataclass(frozen=True)
class _SampledMismatch:
    """The mismatch of one field, extrapolated from one delay, at the nodes of a quadrature mesh."""

    diffusion: _Diffusion
    mesh: Mesh
    values: Array
    amplification: float
    transient_rms: float = 0.0  # bounds the rms over space and time of the part that decays within the delay

    @cached_property
    def norms(self) -> MismatchNorms:
        """The norms of `values`, with diffusion approximated by implicit Euler steps.

        Averaged over time, a mode with the decay rate λ retains about 1/(1 + 2 λ t_end) of its mean square, which is
        the factor of one step of length 2 t_end.
        """
        mesh, t_end = self.mesh, self.diffusion.heat_problem.t_end
        take_step = self.diffusion.build_step(mesh)
        mean_square = mesh.compute_mean(self.values * take_step(2 * t_end, self.values))
        diffused_rms = math.sqrt(abs(mean_square) + self.transient_rms**2)
        apply_diffusion = partial(take_step, PERSISTENCE_TIME_FRACTION * t_end)
        persistent_rms = mesh.compute_rms(apply_diffusion(apply_diffusion(self.values)))
        return MismatchNorms(diffused_rms, persistent_rms)

    @property
    def error(self) -> float:
        """The rms error over space and time that the mismatch causes."""
        return self.norms.estimate_error(self.amplification)


def _minimize_over_delay(
    problem: Problem, field: int, segment: Segment, mesh: Mesh, negligible_error: float, amplification: float
) -> _SampledMismatch:
    """Reduce the delay until the mismatch is negligible, or until Gibbs oscillations make it increase again."""
    diffusion = _build_diffusion(problem, field)
    layout = JetLayout(problem.dim, 0)
    max_node_count = MAX_QUADRATURE_NODE_COUNTS[problem.dim - 1]
    min_delay = MIN_DELAY_FRACTION * segment.length

    @lru_cache(maxsize=1)
    def sample_initial_state(mesh: Mesh) -> Array:
        return sample_cell_averages(problem, mesh, problem.equation.initial_fields[field])

    @lru_cache(maxsize=3)
    def sample_mismatch(mesh: Mesh, delay: float) -> Array:
        return sample_initial_state(mesh) - segment.sample_values(mesh, delay, layout)[field]

    def measure_at_delay(mesh: Mesh, delay: float, best_error: float) -> _SampledMismatch:
        """Refine `mesh` until the error has converged, is negligible, or is unlikely to fall below `best_error`."""
        errors = []
        while True:
            values = 2 * sample_mismatch(mesh, delay) - sample_mismatch(mesh, 2 * delay)
            mismatch = _SampledMismatch(diffusion, mesh, values, amplification)
            errors.append(mismatch.error)
            has_converged = len(errors) > 2 and max(errors[-3:]) < (1 + CONVERGENCE_TOL) * min(errors[-3:])
            remains_above_best = len(errors) > 1 and errors[-1] > max(best_error, errors[-2] / 2)
            needs_precision = negligible_error < mismatch.error < math.inf and not best_error <= negligible_error
            if has_converged or remains_above_best or not needs_precision:
                break
            refined_mesh = mesh.refine_elements(
                mesh.compute_error_indicators(values),
                QUADRATURE_RESOLUTION_TOL * mesh.compute_rms(values),
                max_node_count,
            )
            if refined_mesh is mesh:
                break
            mesh = refined_mesh
        # The end nodes of the elements lie on the discontinuities of u₀, and would overweight them.
        earliest_rms = mesh.compute_rms(sample_mismatch(mesh, min_delay) * _build_interior_node_mask(mesh))
        return replace(mismatch, transient_rms=TRANSIENT_FACTOR * earliest_rms * math.sqrt(delay / problem.t_end))

    best_delay = MAX_DELAY_FRACTION * segment.length
    best = measure_at_delay(mesh, best_delay, math.inf)
    for delay_ratio in DELAY_RATIOS:
        delay = best_delay / delay_ratio
        reduction = math.inf
        # For smooth data, each shorter delay removes nearly all of the extrapolation error at little cost.
        while (negligible_error < best.error or reduction > MIN_SMOOTH_REDUCTION) and delay >= min_delay:
            mismatch = measure_at_delay(best.mesh, delay, best.error)
            reduction = best.error / (mismatch.error + 1e-300)
            if reduction > 1:
                best, best_delay = mismatch, delay
            is_expensive = math.prod(mismatch.mesh.shape) > max_node_count / 2
            min_reduction = MIN_EXPENSIVE_REDUCTION if is_expensive else 1 - CONVERGENCE_TOL
            if negligible_error < best.error and not reduction >= min_reduction:
                break  # the best delay is bracketed; continue from it with the next ratio
            delay /= delay_ratio
        else:
            return best
    return best


def _build_interior_node_mask(mesh: Mesh) -> Array:
    """Return 1 at the nodes inside the elements of `mesh`, and 0 at those on element edges."""
    axis_masks = [
        np.tile(np.r_[0.0, np.ones(axis_mesh.degree - 1), 0.0], len(axis_mesh.widths)) for axis_mesh in mesh.axis_meshes
    ]
    return np.asarray(math.prod(np.ix_(*axis_masks)))


def _build_diffusion(problem: Problem, field: int) -> _Diffusion:
    """Return the diffusion of `field` by its own highest derivatives of even order. It may be zero."""
    operator, component = problem.operator, problem.components[field]
    samples = component.equation.initial_samples
    times = {"t": torch.linspace(0, problem.t_end, len(samples["u"]), dtype=torch.float64)}
    is_high_order = operator.is_high_order(field)
    terms = []
    for axis, (name, (lower, upper)) in enumerate(problem.domain.items()):
        if is_high_order:
            wavenumber = HIGH_WAVENUMBER / (upper - lower)
            wavevector = wavenumber * torch.eye(problem.dim, dtype=torch.float64)[axis : axis + 1]
            symbol = compute_symbol(operator, problem.equation.initial_samples | times, wavevector)
            diffusivity = (-symbol[0, :, field, field].real).clamp(min=0).sqrt() / wavenumber**2
        else:
            diffusivity = component.equation.diffusivities[axis](samples | times).nan_to_num(0, 0, 0).clamp(min=0)
        terms.append(f"{float(diffusivity.quantile(DIFFUSIVITY_QUANTILE))!r}*d_d{name}(d_d{name}(u))")
    boundary: dict[str, object] = {
        name: "periodic" for axis, name in enumerate(problem.axes) if problem.geometry.is_periodic(axis)
    }
    for condition in component.geometry.boundary_conditions:
        boundary[condition.name] = "dirichlet" if condition.is_dirichlet else "neumann"
    return _Diffusion(Problem(" + ".join(terms), problem.domain, boundary, 0, problem.t_end), is_high_order)
