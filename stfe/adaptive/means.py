"""The means over the domain that an equation contains, as differentiable functions of a window's parameters."""

import math
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from numpy.polynomial import chebyshev, legendre
from torch import Tensor

from ..analysis.breakpoints import compute_element_edges
from ..pde.operator import Operator
from ..pde.problem import Problem
from ..pinn.network import Network
from ..pinn.window import Window
from ..symbolic.expression import Expression
from ..symbolic.jets import JetLayout

NODES_PER_ELEMENT = 8  # of the Gauss–Legendre rule on each axis
ELEMENT_COUNTS = (64, 12, 3)  # on each axis, by dimension; a coarse rule has two thirds of them
TIME_NODE_COUNTS = (12, 6, 5)  # in a window, by dimension


def build_quadrature_rule(problem: Problem, is_coarse: bool) -> tuple[Tensor, Tensor]:
    """Return the nodes [points, dim] of a composite Gauss–Legendre rule, and their weights, which sum to 1."""
    element_count = ELEMENT_COUNTS[problem.dim - 1] * (2 if is_coarse else 3) // 3
    reference_nodes, reference_weights = legendre.leggauss(NODES_PER_ELEMENT)
    nodes, weights = [], []
    for axis in range(problem.dim):
        edges = compute_element_edges(problem, axis, element_count)
        half_widths = np.diff(edges)[:, None] / 2
        nodes.append(torch.from_numpy(edges[:-1, None] + half_widths * (reference_nodes + 1)).ravel())
        weights.append((half_widths * reference_weights).ravel() / np.ptp(edges))
    points = torch.cartesian_prod(*nodes).view(-1, problem.dim)
    return points, torch.as_tensor(math.prod(np.ix_(*weights))).ravel()


def compute_time_nodes(problem: Problem, window: Window) -> Tensor:
    """Return the times at which the means are computed: Chebyshev points of the network's time input."""
    fractions = torch.from_numpy(chebyshev.chebpts1(TIME_NODE_COUNTS[problem.dim - 1]) + 1) / 2
    return window.t0 + window.length * (fractions if window.time_exponent == 1 else fractions**2)


@dataclass(frozen=True, eq=False)
class MeanQuadrature:
    """The means of one window, by quadrature in space at a few times and polynomial interpolation between them.

    Attributes:
        problem: The problem.
        operator: Its regularized operator.
        window: Supplies the inputs and the ansatz. The methods take the network and its parameters as arguments.
        x: The quadrature nodes, repeated for each time node [times · points, dim].
        t: Their times [times · points].
        input_jets: The result of `Model.compute_input_jets` at these points, in the layout of the equation.
        weights: The quadrature weights [points].
    """

    problem: Problem
    operator: Operator
    window: Window
    x: Tensor
    t: Tensor
    input_jets: Tensor
    weights: Tensor

    @cached_property
    def _layout(self) -> JetLayout:
        has_derivatives = JetLayout.from_expressions(self.operator.means, self.problem.dim).channel_count > 1
        return self.problem.equation.layout if has_derivatives else JetLayout(self.problem.dim, 0)

    @cached_property
    @torch.inference_mode(False)  # autograd may need the result later
    def _network_inputs(self) -> Tensor:
        return self.window.assemble_inputs(self.x, self.t, self.input_jets[: self._layout.channel_count], self._layout)

    def compute_means(self, network: Network, theta: Tensor) -> Tensor:
        """Return the means [means, times] at the time nodes."""
        output = network(theta, self._network_inputs, self._layout)
        return torch.stack([self._integrate(argument, slice(None), output) for argument in self.operator.means])

    def linearize(self, network: Network, theta: Tensor) -> tuple[Tensor, Tensor]:
        """Return the means [means, times] at the time nodes, and their gradients [means, times, parameters]."""
        point_count = len(self.weights)
        means = theta.new_empty(len(self.operator.means), len(self.t) // point_count)
        gradients = theta.new_empty(*means.shape, len(theta))
        for index, node in np.ndindex(*means.shape):
            rows = slice(node * point_count, (node + 1) * point_count)
            integrate = partial(self._integrate, self.operator.means[index], rows)
            batches = [(self._network_inputs[..., rows], self._layout)]
            means[index, node], _ = network.differentiate(theta, batches, integrate, gradients[index, node])
        return means, gradients

    def compute_interpolation_weights(self, t: Tensor) -> Tensor:
        """Return the Lagrange weights [times, points] that interpolate from the time nodes to `t` [points]."""
        node_count = len(self.t) // len(self.weights)
        tau = (t.cpu().numpy() - self.window.t0) / self.window.length
        z = 2 * (tau if self.window.time_exponent == 1 else np.sqrt(tau)) - 1
        coefficients = np.linalg.inv(chebyshev.chebvander(chebyshev.chebpts1(node_count), node_count - 1))
        return torch.from_numpy(chebyshev.chebval(z, coefficients)).to(t)

    def _integrate(self, argument: Expression, rows: slice, output: Tensor) -> Tensor:
        """Return the mean of `argument` at each time node within `rows`, from the network's `output` on those rows."""
        u = self.window.apply_ansatz(output, self.t[rows], self.input_jets[: len(output), :, rows], self._layout)
        variables = self.problem.geometry.name_coordinates(self.x[rows], self.t[rows])
        variables |= self._layout.to_variable_dict(u)
        values = argument(variables) + 0 * u[0, 0]  # depends on the output even if `argument` has no unknown
        return values.view(-1, len(self.weights)) @ self.weights
