"""The weak form of a segment on a mesh, in which discontinuities and boundary residuals are sources at the nodes."""

from itertools import combinations, product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..pde.domain import BoundaryCondition
from ..pde.operator import Operator
from ..spectral.mesh import apply_along_axis
from ..spectral.segment import Segment
from ..spectral.semidiscrete import SemidiscreteSystem, Variables, get_face_index
from ..symbolic.variables import UnknownVariable
from ..util.arrays import Array


class WeakForm:
    """The variables and the residuals of `segment` at the nodes of the mesh of `system`, at each of `times`.

    Attributes:
        values: The unknowns, [unknowns, times, *mesh.shape].
        pointwise_variables: The coordinates, t, the means, and the unknowns with their pointwise derivatives. They
            broadcast to [times, *mesh.shape].
        variables: The unknowns and their weak derivatives, each [times, *mesh.shape].
        means: The means of the operator, [times], by symbol.
        residuals: The residual of each unknown with the weak derivatives, in the shape of `values`.
    """

    def __init__(self, system: SemidiscreteSystem, segment: Segment, times: Array) -> None:
        self.system = system
        self.times = times
        layout = system.problem.equation.layout
        jets = segment.sample_jets(system.mesh, times, layout)
        self.values = jets[0].numpy()
        column_shape = -1, *[1] * system.problem.dim
        coordinates = {"t": times.reshape(column_shape)} | system.coordinates
        self.pointwise_variables = to_tensors(coordinates) | layout.to_variable_dict(jets)
        self.variables = self._compute_weak_variables()
        self.means = self._compute_means()
        self.pointwise_variables |= to_tensors({name: mean.reshape(column_shape) for name, mean in self.means.items()})
        self.residuals = compute_residuals(system.operator, self.pointwise_variables | to_tensors(self.variables))

    def _compute_weak_variables(self) -> Variables:
        """Return the unknowns and their spatial derivatives in weak form, each [times, *mesh.shape].

        Second and third derivatives then include the jumps of the lower derivatives at the element edges, and second
        derivatives the prescribed boundary fluxes. A jump of the value is part of the constraint defect instead.
        """
        system, axes = self.system, self.system.problem.axes

        def get_pointwise(variable: UnknownVariable) -> Array:
            return np.broadcast_to(self.pointwise_variables[variable.name].numpy(), self.values.shape[1:])

        def compute_jumps(variable: UnknownVariable, axis: int) -> Array:
            matrix = system.mesh.axis_meshes[axis].interface_jump_matrix
            return apply_along_axis(matrix, get_pointwise(variable), 1 + axis)

        required = {*map(UnknownVariable, range(system.operator.unknown_count)), *system.operator.variables}
        required |= {UnknownVariable(c.unknown, n * axes[c.axis]) for c in system.flux_conditions for n in (1, 2)}
        variables = {variable.name: get_pointwise(variable).copy() for variable in required}
        for variable, (axis, name) in product(required, enumerate(axes)):
            if variable.axes.count(name) < 2:
                continue
            jumps = compute_jumps(UnknownVariable(variable.unknown, name), axis)
            if outer_name := variable.axes.replace(name, "", 2):
                outer_axis = axes.index(outer_name)
                jumps = apply_along_axis(
                    system.mesh.axis_meshes[outer_axis].differentiation_matrix, jumps, 1 + outer_axis
                )
                if outer_axis == axis:
                    jumps += compute_jumps(UnknownVariable(variable.unknown, 2 * name), axis)
            variables[variable.name] += jumps

        def compute_flux(condition: BoundaryCondition) -> Array:
            return np.moveaxis(self._evaluate_condition(condition), 0, -1)

        views = {name: np.moveaxis(values, 0, -1) for name, values in variables.items()}  # spatial axes first
        for unknown in range(system.operator.unknown_count):
            system.impose_fluxes(views, compute_flux, unknown)
        system.impose_flux_continuity(self.pointwise_variables["t"].numpy(), variables)
        return variables

    def _compute_means(self) -> dict[str, Array]:
        """Return the means [times] of the operator, by symbol."""
        means = {symbol: np.empty(len(self.times)) for symbol in self.system.operator.mean_symbols}
        for index, t in enumerate(self.times if means else ()):
            at_time = {name: values[index] for name, values in self.variables.items()}
            self.system.add_means(t, at_time)
            for symbol, values in means.items():
                values[index] = at_time[symbol].item()
        return means

    def compute_constraint_defects(self) -> Array:
        """Return the corrections that make `values` continuous, and make them satisfy the Dirichlet conditions."""
        conditions = self.system.dirichlet_conditions
        constrained = self.system.mesh.make_continuous(self.values)
        for condition in conditions:
            constrained[condition.unknown][:, *get_face_index(condition)] = self._evaluate_condition(condition)
        defects = constrained - self.values
        for first, second in combinations(conditions, 2):
            # A field is undefined where two faces with different Dirichlet values meet.
            if first.unknown == second.unknown and first.axis != second.axis:
                defects[first.unknown][:, *get_face_index(first)][:, *get_face_index(second)] = 0
        return defects

    def _evaluate_condition(self, condition: BoundaryCondition) -> Array:
        """Return the data of `condition` on its face. The result broadcasts to [times, *face shape]."""
        dim, formula = self.system.problem.dim, condition.formula
        face: tuple[Any, ...] = (..., *get_face_index(condition), *[slice(None)] * (dim - 1 - condition.axis))
        values = formula({name: self.pointwise_variables[name][face] for name in ("t", *formula.variables)}).numpy()
        return values.reshape((1,) * (dim + 1 - values.ndim) + values.shape)


def compute_residuals(operator: Operator, variables: dict[str, Tensor]) -> Array:
    """Return the residual of each unknown, [unknowns, *points]."""
    return np.stack([operator.compute_residual(index, variables).numpy() for index in range(operator.unknown_count)])


def to_tensors(arrays: Variables) -> dict[str, Tensor]:
    """Return `arrays` as tensors that share their memory."""
    return {name: torch.from_numpy(values) for name, values in arrays.items()}
