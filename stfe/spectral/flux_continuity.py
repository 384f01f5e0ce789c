"""The weak form of flux continuity at the interfaces of a layered medium.

The weak second derivative includes the jump of the first derivative at each element edge, which makes that derivative
continuous. At an interface, the jump of the flux divided by the conductivity replaces it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..analysis.interfaces import Interfaces
from ..symbolic.expression import Expression, differentiate, make_variable
from ..symbolic.variables import select_unknown_variables
from ..util.arrays import Array
from .banded_resolvent import Term
from .mesh import Mesh

# Returns a formula at the nodes that an index selects. The last dimensions of the result are those of the mesh.
type NodalEvaluator = Callable[[Expression, tuple[Any, ...]], Array]


class FluxContinuity:
    """The terms by which `interfaces` change the weak form on `mesh`, which has an element edge on each."""

    def __init__(self, interfaces: Interfaces, mesh: Mesh) -> None:
        self.flux = flux = interfaces.flux
        axis_mesh = mesh.axis_meshes[flux.axis]
        edge_indices = np.abs(axis_mesh.edges[:, None] - interfaces.positions).argmin(0)
        nodes_above = edge_indices * (axis_mesh.degree + 1)
        later_axis_count = len(mesh.shape) - 1 - flux.axis
        # Each has one entry for the nodes just below the interfaces, and one for those just above.
        self._indices = [(..., nodes, *[slice(None)] * later_axis_count) for nodes in (nodes_above - 1, nodes_above)]
        self._masses = [axis_mesh.mass.reshape(-1, *[1] * later_axis_count)[index] for index in self._indices]

    @np.errstate(all="ignore")  # a conductivity may be zero
    def add_flux_jumps(self, variables: dict[str, Array], evaluate: NodalEvaluator, sign: int = 1) -> None:
        """Add `sign` times the interface terms of the state that `evaluate` reads to the weak second derivative."""
        flux = self.flux
        flux_below, flux_above = (evaluate(flux.formula, index) for index in self._indices)
        slope_below, slope_above = (evaluate(make_variable(flux.first_derivative.name), i) for i in self._indices)
        for index in self._indices:
            jump = (flux_above - flux_below) / evaluate(flux.conductivity, index) - (slope_above - slope_below)
            variables[flux.second_derivative.name][index] += sign * np.nan_to_num(
                jump / sum(self._masses), False, 0, 0, 0
            )

    @np.errstate(all="ignore")
    def add_jacobian_terms(self, coefficients: dict[Term, Array], evaluate: NodalEvaluator) -> None:
        """Add the derivative of the interface terms to the nodal `coefficients` of the Jacobian.

        The two nodes of an interface are averaged by their masses, so each can carry its own part of the jump.
        """
        flux = self.flux
        diffusivities = [coefficients[flux.field, flux.second_derivative][index] for index in self._indices]
        weights = [mass * value / sum(self._masses) for mass, value in zip(self._masses, diffusivities, strict=True)]
        flux_factor = sum(
            np.nan_to_num(weight / evaluate(flux.conductivity, index), False, 0, 0, 0)
            for weight, index in zip(weights, self._indices, strict=True)
        )
        for variable in select_unknown_variables(flux.formula.variables):
            for sign, index, mass in zip((-1, 1), self._indices, self._masses, strict=True):
                slope = flux_factor * evaluate(differentiate(flux.formula, variable.name), index)
                if variable == flux.first_derivative:
                    slope = slope - sum(weights)
                coefficients[flux.field, variable][index] += sign * np.nan_to_num(slope / mass, False, 0, 0, 0)
