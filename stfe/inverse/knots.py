"""An unknown tabulated function as a vector of parameters, and the knots that a solution reaches."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from ..pde.problem import Problem
from ..pde.residuals import name_variables
from ..solution import Solution
from ..symbolic.expression import Expression, find_function_calls
from ..tabulated.samples import LIMITED, UNLIMITED, Samples
from ..util.arrays import Array

DIFFERENCE_ORDER = 3  # of the roughness penalty, which therefore leaves a quadratic unchanged
ARGUMENT_POINT_COUNT = 4096  # Sobol points in space and time at which the arguments of a function are evaluated


@dataclass(frozen=True, eq=False)
class KnotGrid:
    """The parametrization of an unknown function: its values, or their logarithms, at the independent knots.

    Attributes:
        name: The name of the function.
        guess: Its initial guess.
        periods: The period of each periodic coordinate, by name. A knot at the end of it repeats the first.
        is_logarithmic: Whether the parameters are logarithms.
    """

    name: str
    guess: Samples
    periods: dict[str, float]
    is_logarithmic: bool

    @classmethod
    def from_problem(cls, problem: Problem, name: str) -> KnotGrid:
        """Return the grid of a function of `problem`. It is logarithmic if the function must be positive."""
        guess = problem.functions[name]
        axes = problem.spline_functions[name].axes
        periods = {axis.name: float(np.ptp(axis.nodes[axis.period])) for axis in axes if axis.period}
        try:
            problem.at(**{name: Samples(-guess.values, interpolant=guess.interpolant, **guess.coordinates)})
        except ValueError:
            return cls(name, guess, periods, is_logarithmic=bool(guess.values.min() > 0))
        return cls(name, guess, periods, is_logarithmic=False)

    @cached_property
    def nodes(self) -> dict[str, Array]:
        """The coordinates of the independent knots."""
        return {
            name: nodes[:-1] if np.ptp(nodes) > self.periods.get(name, math.inf) - np.diff(nodes).min() / 2 else nodes
            for name, nodes in self.guess.coordinates.items()
        }

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The number of independent knots along each coordinate."""
        return tuple(map(len, self.nodes.values()))

    @cached_property
    def difference_matrix(self) -> Array:
        """The matrix [differences, parameters] of the roughness penalty: divided differences along each coordinate."""
        identity = np.eye(math.prod(self.shape)).reshape(*self.shape, -1)
        blocks = [
            np.tensordot(build_difference_matrix(nodes, DIFFERENCE_ORDER, self.periods.get(name)), identity, (1, axis))
            for axis, (name, nodes) in enumerate(self.nodes.items())
        ]
        return np.concatenate([block.reshape(-1, identity.shape[-1]) for block in blocks])

    def get_parameters(self, problem: Problem) -> Array:
        """Return the parameters of the function in `problem`."""
        values = problem.functions[self.name].values[tuple(map(slice, self.shape))].ravel()
        return np.log(values) if self.is_logarithmic else values

    def expand_to_knots(self, array: NDArray[np.generic]) -> NDArray[np.generic]:
        """Return `array` [parameters] in the shape of the function's values."""
        indices = [np.arange(count) % size for count, size in zip(self.guess.values.shape, self.shape, strict=True)]
        return array.reshape(self.shape)[np.ix_(*indices)]

    def build_samples(self, parameters: Array) -> Samples:
        """Return the function with these `parameters`. It has no slope limiter, so it is smooth in them."""
        values = self.expand_to_knots(np.exp(parameters) if self.is_logarithmic else parameters)
        interpolant = UNLIMITED if self.guess.interpolant == LIMITED else self.guess.interpolant
        return Samples(values, interpolant=interpolant, **self.guess.coordinates)

    def find_reached_knots(self, solution: Solution, t_end: float) -> NDArray[np.bool_]:
        """Return whether each independent knot is the nearest to some arguments of the function, up to `t_end`."""
        is_reached = np.zeros(self.shape, bool)
        argument_names = solution.problem.spline_functions[self.name].argument_names
        for formula, variables in _sample_formula_variables(solution, t_end):
            for arguments in (arguments for name, arguments in find_function_calls(formula) if name == self.name):
                if not all(argument.variables <= variables.keys() for argument in arguments):  # they contain a mean
                    return np.ones(is_reached.size, bool)
                pairs = dict(zip(argument_names, arguments, strict=True))
                indices = (self._find_nearest(name, pairs[name](variables).cpu().numpy()) for name in self.nodes)
                is_reached[tuple(indices)] = True
        return is_reached.ravel()

    def _find_nearest(self, name: str, arguments: Array) -> NDArray[np.intp]:
        """Return the index of the knot that is nearest to each of `arguments` along the coordinate `name`."""
        nodes = self.nodes[name]
        if period := self.periods.get(name):
            nodes, arguments = np.r_[nodes, nodes[0] + period], nodes[0] + (arguments - nodes[0]) % period
        return np.searchsorted((nodes[:-1] + nodes[1:]) / 2, arguments) % len(self.nodes[name])


def build_difference_matrix(nodes: Array, order: int, period: float | None = None) -> Array:
    """Return the matrix [differences, nodes] of divided differences, with the length of the axis as the unit.

    Their sum of squares approximates the integral of the squared derivative of `order`, or of the highest that the
    `nodes` determine.
    """
    order, matrix = min(order, len(nodes) - 1), np.eye(len(nodes))
    if period:
        matrix, nodes = np.r_[matrix, matrix[:order]], np.r_[nodes, nodes[:order] + period]
    nodes = nodes / np.ptp(nodes)
    for count in range(1, order + 1):
        widths = (nodes[count:] - nodes[:-count])[:, None] / count
        matrix = np.diff(matrix, axis=0) / widths
    return np.asarray(matrix * np.sqrt(widths))


def _sample_formula_variables(solution: Solution, t_end: float) -> Iterator[tuple[Expression, dict[str, torch.Tensor]]]:
    """Yield each formula of the problem, with its variables at points where it applies up to `t_end`."""
    problem = solution.problem
    sobol = torch.quasirandom.SobolEngine(problem.dim + 1, scramble=True, seed=0)
    unit_points = sobol.draw(ARGUMENT_POINT_COUNT, dtype=torch.float64).to(solution.device)
    x, t = problem.geometry.map_from_unit_cube(unit_points[:, :-1]), t_end * unit_points[:, -1]

    def evaluate_variables(x: torch.Tensor) -> dict[str, torch.Tensor]:
        return name_variables(problem, x, t, solution.model.evaluate_jet(x, t, problem.equation.layout))

    variables = evaluate_variables(x)
    yield from ((formula, variables) for formula in problem.operator.formulas_and_means)
    yield from ((formula, variables | {"t": 0 * t}) for formula in problem.equation.initial_fields)
    for condition in problem.geometry.boundary_conditions:
        if find_function_calls(condition.formula):
            face_x = x.clone()
            face_x[:, condition.axis] = problem.geometry.bounds[condition.axis][condition.side]
            yield condition.formula, evaluate_variables(face_x)
