"""The loss term of a layered medium: the jump of a flux across its interfaces."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..analysis.interfaces import Interfaces
from ..analysis.problem_analysis import get_analysis
from ..pde.domain import BoundaryCondition
from ..pde.problem import Problem
from ..pde.residuals import name_variables
from ..pinn.window import Window
from ..symbolic.expression import ZERO, Expression
from .collocation import get_dimension_index
from .point_set import CollocationPointSet

POINT_COUNTS = (64, 512, 1024)  # on one interface, by dimension
MAX_POINT_COUNT = 2048  # on all interfaces of a flux together


@dataclass(frozen=True, eq=False)
class InterfaceTerm:
    """The weighted jumps of one flux at fixed points of a window, as a least-squares problem.

    Attributes:
        problem: The problem.
        flux: The formula of the flux.
        window: The window. The methods use their argument `theta`, and not that of the window.
        x: The points just below the interfaces, followed by the same points just above them [points, columns].
        t: Their times [points].
        input_jets: The result of `Model.compute_input_jets` at the points.
        network_inputs: The result of `Window.assemble_inputs` at the points.
        weights: The factor of the flux at each point, which is negative below an interface [points].
    """

    problem: Problem
    flux: Expression
    window: Window
    x: Tensor
    t: Tensor
    input_jets: Tensor
    network_inputs: Tensor
    weights: Tensor

    @classmethod
    def from_interfaces(cls, point_set: CollocationPointSet, window: Window, interfaces: Interfaces) -> InterfaceTerm:
        """Return the term for `window`. A jump over the summed conductivities is weighted as a Neumann residual."""
        model, flux = point_set.model, interfaces.flux
        problem, layout = model.problem, model.problem.equation.layout
        x, tau, time_weights = (values.to(point_set.x) for values in _sample_points(problem, window, interfaces))
        t = window.t0 + window.length * tau
        input_jets = model.compute_input_jets(window, x, t, model.compute_final_state(x, layout), layout)

        variables = name_variables(problem, x, t, input_jets[:, : window.network.output_count])
        conductivities = flux.conductivity(variables).expand_as(t).nan_to_num(0, 0, 0).abs()
        conductivities = conductivities.reshape(2, len(interfaces.positions), -1).mean(2, keepdim=True).sum(0)
        term_weight = point_set.compute_term_weight(window, BoundaryCondition(flux.axis, 0, False, ZERO, flux.unknown))
        weights = (term_weight / conductivities).nan_to_num(0, 0, 0) * time_weights
        network_inputs = window.assemble_inputs(x, t, input_jets, layout)
        return cls(
            problem, flux.formula, window, x, t, input_jets, network_inputs, torch.cat([-weights, weights]).ravel()
        )

    def matches_window(self, window: Window) -> bool:
        """Return whether `window` has the end time and the architecture that this term was built for."""
        return (self.window.t1, self.window.network) == (window.t1, window.network)

    def compute_residual(self, theta: Tensor) -> Tensor:
        """Return the weighted jumps [points / 2]."""
        output = self.window.network(theta, self.network_inputs, self.problem.equation.layout)
        return self._compute_weighted_fluxes(output).view(2, -1).sum(0)

    def linearize(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weighted jumps and their Jacobian [parameters, points / 2]."""
        batches = [(self.network_inputs, self.problem.equation.layout)]
        out = theta.new_empty(len(theta), len(self.t))
        fluxes, jacobian = self.window.network.differentiate(theta, batches, self._compute_weighted_fluxes, out)
        return fluxes.view(2, -1).sum(0), jacobian.view(len(theta), 2, -1).sum(1)

    def _compute_weighted_fluxes(self, output: Tensor) -> Tensor:
        u = self.window.apply_ansatz(output, self.t, self.input_jets, self.problem.equation.layout)
        return self.weights * self.flux(name_variables(self.problem, self.x, self.t, u)).nan_to_num(0, 0, 0)


def build_interface_terms(point_set: CollocationPointSet, window: Window) -> list[InterfaceTerm]:
    """Return the term of each flux with interfaces, for the `window` for which `point_set` was prepared."""
    all_interfaces = get_analysis(point_set.model.problem).interfaces
    return [InterfaceTerm.from_interfaces(point_set, window, interfaces) for interfaces in all_interfaces]


def _sample_points(problem: Problem, window: Window, interfaces: Interfaces) -> tuple[Tensor, Tensor, Tensor]:
    """Return x and τ in the order [sides, interfaces, count], flattened, and the quadrature weights [count] of a norm.

    The points are Sobol points on each interface. Their times are uniform in the network's time input.
    """
    interface_count = len(interfaces.positions)
    count = min(POINT_COUNTS[get_dimension_index(problem)], MAX_POINT_COUNT // interface_count)
    sobol = torch.quasirandom.SobolEngine(len(problem.geometry.variable_names), scramble=True, seed=0)
    x = problem.geometry.map_from_unit_cube(sobol.draw(count, dtype=torch.float64)).repeat(2, interface_count, 1, 1)
    for side in (0, 1):
        x[side, :, :, interfaces.flux.axis] = interfaces.compute_side_positions(side)[:, None]
    z = (torch.arange(count, dtype=torch.float64) + 0.5) / count
    exponent = 1 if window.time_exponent == 1 else 2
    weights = (exponent * z ** (exponent - 1) / count).sqrt()
    return x.flatten(0, 2), (z**exponent).repeat(2 * interface_count), weights
