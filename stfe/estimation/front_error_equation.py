"""The error equation under degenerate diffusion, with its diffusion term in conservation form.

The expanded form has the derivatives of u as coefficients. They are discontinuous or infinite at a front, and cannot be
interpolated in time. The conservation form needs only the values of u, and keeps the mass of the error, which
determines the position of the front.
"""

import numpy as np

from ..analysis.degeneracy import remove_diffusion
from ..pde.front_profile import FrontProfile
from ..spectral.integrator import Resolvent
from ..spectral.semidiscrete import Variables
from ..symbolic.variables import UnknownVariable
from ..util.arrays import Array
from .error_equation import ErrorEquation
from .segment_samples import SegmentSamples

PEAK_EXPONENT = 2  # of p in the safety factor; without it, the true error at p = 2 has been 3.2 times the estimate
GAUSS_FRACTIONS = 0.5 + np.array([-1, 1]) / np.sqrt(12)  # the two-point rule on [0, 1]


class FrontErrorEquation(ErrorEquation):
    """e_t = Σ_i ∂_i² ∫ D_i du + g(u + e) − g(u) − r, with the integral from u to u + e. g is the rest of rhs."""

    def __init__(self, samples: SegmentSamples, profile: FrontProfile) -> None:
        super().__init__(samples)
        self._profile = profile
        self._other_terms = remove_diffusion(samples.problem)

    def compute_time_derivative(self, z: float, w: Array) -> Array:
        """Return dw/dz."""
        samples, system, t = self.samples, self.system, self.samples.map_to_time(z)
        snapshot = self.get_terms(z).snapshot
        approximate, exact = self._clamp(snapshot.variables), self._clamp(self._add_error(z, w))
        change = system.evaluate(self._other_terms, t, exact) - system.evaluate(self._other_terms, t, approximate)
        error = exact["u"] - approximate["u"]
        for axis, diffusivity in zip(samples.problem.axes, samples.problem.equation.diffusivities, strict=True):
            values = (system.evaluate(diffusivity, t, {"u": approximate["u"] + f * error}) for f in GAUSS_FRACTIONS)
            potential = system.mesh.make_continuous(error * sum(values) / len(GAUSS_FRACTIONS))
            change = change + system.differentiate(potential, lambda condition: 0.0)[UnknownVariable(0, 2 * axis).name]
        return samples.segment.length * (samples.compute_time_map_derivative(z) * change - snapshot.residuals)

    def build_resolvent(self, z: float, w: Array) -> Resolvent:
        """Return the resolvent at a uniform state, whose diffusivity is the largest of u + e."""
        samples, variables = self.samples, self._clamp(self._add_error(z, w))
        uniform = {name: np.zeros_like(values) for name, values in variables.items()}
        t = samples.map_to_time(z)
        diffusivity = sum(self.system.evaluate(item, t, variables) for item in samples.problem.equation.diffusivities)
        uniform["u"] += variables["u"].flat[np.argmax(diffusivity)]
        resolvent_in_t = self.system.build_resolvent_at(t, uniform)
        return lambda step: resolvent_in_t(step * samples.segment.length * samples.compute_time_map_derivative(z))

    def _clamp(self, variables: Variables) -> Variables:
        return variables | {"u": np.maximum(variables["u"], self._profile.floor)}

    def _compute_rms_errors(self, errors: Array) -> Array:
        """Return the rms error, with a safety factor if p > 1: the mesh then averages a peak of e at each front."""
        return super()._compute_rms_errors(errors) * max(1 / self._profile.exponent, 1) ** PEAK_EXPONENT
