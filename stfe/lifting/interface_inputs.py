"""Network inputs with a derivative discontinuity on each interface of a layered medium."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..analysis.interfaces import Interfaces
from ..analysis.problem_analysis import get_analysis
from ..pde.problem import Problem
from ..symbolic.expression import ZERO, Expression, apply_operation, make_variable
from ..symbolic.jets import JetLayout

MAX_GROUP_COUNT = 4  # further interfaces of an axis share these inputs; the coordinate tells them apart
MIN_RELATIVE_DIFFUSIVITY = 1e-6  # of the mean; it limits the width of a layer


@dataclass(frozen=True)
class InterfaceInputs:
    """An `InputFeature`: the distance d from each interface, and the layer erfc(d / √(4Dt)) that spreads from it.

    A smooth function of x and d is continuous, and can have any jumps of its derivatives. D is the diffusivity on
    the side of the point.

    Attributes:
        layers: The formulas of the layers, which are the first inputs. A model without lifting functions has none.
        distances: The formulas of the distances.
        t0: The start of the window. In the first window the layers follow the time, and later they are those of t0.
    """

    layers: tuple[Expression, ...]
    distances: tuple[Expression, ...]
    t0: float

    @property
    def count(self) -> int:
        """The number of inputs."""
        return len(self.layers) + len(self.distances)

    @property
    def vanishing_count(self) -> int:
        """The number of layers."""
        return len(self.layers)

    def evaluate_jets(self, problem: Problem, x: Tensor, t: Tensor, state: Tensor, layout: JetLayout) -> Tensor:
        """Return the jets [channels, count, points]."""
        formulas = *self.layers, *self.distances
        jets = torch.stack([problem.equation.evaluate_formula_jet(f, x, self.t0 or t, layout) for f in formulas], 1)
        if self.t0:
            jets[1:2] = 0
        return jets


def build_interface_inputs(problem: Problem, has_liftings: bool, t0: float) -> list[InterfaceInputs]:
    """Return the inputs of the window that starts at `t0`: one entry for each flux with interfaces."""
    groups = (_build_groups(problem, interfaces) for interfaces in get_analysis(problem).interfaces)
    return [InterfaceInputs(layers if has_liftings else (), distances, t0) for layers, distances in groups]


def _build_groups(problem: Problem, interfaces: Interfaces) -> tuple[tuple[Expression, ...], tuple[Expression, ...]]:
    """Return for each group of interfaces the sum of their layers, and the alternating sum of their distances."""
    axis = interfaces.flux.axis
    equation = problem.components[interfaces.flux.field].equation
    variables = {name: torch.tensor(value, dtype=torch.float64) for name, value in equation.typical_values.items()}
    min_diffusivity = MIN_RELATIVE_DIFFUSIVITY * equation.mean_diffusivities[axis] or 1.0
    sides = torch.stack([interfaces.compute_side_positions(side) for side in (0, 1)], 1)
    diffusivities = equation.diffusivities[axis](variables | {problem.axes[axis]: sides}).expand_as(sides)
    slownesses = diffusivities.nan_to_num(0, 0, 0).clamp(min=min_diffusivity).rsqrt().tolist()

    layers, distances = [], []
    for position, (below, above) in zip(interfaces.positions, slownesses, strict=True):
        offset, distance, max_distance = _build_distance(problem, axis, position)
        scaled_distance = distance * ((above + below) / 4) + offset * ((above - below) / 4)
        layers.append(apply_operation("erfc", scaled_distance / apply_operation("sqrt", make_variable("t"))))
        distances.append(distance * (2 / max_distance) - 1)
    distances = [distance * (-1) ** (index // MAX_GROUP_COUNT) for index, distance in enumerate(distances)]
    groups = [slice(group, None, MAX_GROUP_COUNT) for group in range(min(len(layers), MAX_GROUP_COUNT))]
    return tuple(sum(layers[group], ZERO) for group in groups), tuple(sum(distances[group], ZERO) for group in groups)


def _build_distance(problem: Problem, axis: int, position: float) -> tuple[Expression, Expression, float]:
    """Return functions that are close to x − position and to its magnitude near `position`, and the latter's maximum.

    As the coordinate encodings require, they are periodic on a periodic axis, and even about a Neumann face.
    """
    lower, upper = problem.geometry.bounds[axis]
    x, frequency = make_variable(problem.axes[axis]), math.pi / (upper - lower)
    if problem.geometry.is_periodic(axis):
        angle = (x - position) * frequency
        distance = apply_operation("abs", apply_operation("sin", angle)) / frequency
        return apply_operation("sin", angle * 2) / (2 * frequency), distance, 1 / frequency
    if any(not item.is_dirichlet and item.formula is ZERO for item in problem.geometry.get_axis_conditions(axis)):
        phase = (position - lower) * frequency
        slope = frequency * math.sin(phase)
        offset = (apply_operation("cos", (x - lower) * frequency) - math.cos(phase)) / -slope
        return offset, offset * apply_operation("sign", x - position), (1 + abs(math.cos(phase))) / slope
    return x - position, apply_operation("abs", x - position), max(position - lower, upper - position)
