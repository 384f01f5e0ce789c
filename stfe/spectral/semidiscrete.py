"""The method of lines: the equations on a spectral-element mesh, as a system of ordinary differential equations."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from scipy import sparse

from ..analysis.data_jumps import TIME_OFFSET
from ..analysis.problem_analysis import get_analysis
from ..analysis.regularization import regularize_operator
from ..pde.domain import BoundaryCondition
from ..pde.problem import Problem
from ..symbolic.expression import ONE, Expression, differentiate, make_number, substitute
from ..symbolic.variables import UnknownVariable, select_unknown_variables
from ..util.arrays import Array
from .banded_resolvent import BandedResolventBuilder, Term
from .flux_continuity import FluxContinuity, NodalEvaluator
from .integrator import Resolvent
from .mesh import Mesh, apply_along_axis, build_face_index
from .modal_resolvent import ModalResolventBuilder

INVERSE_DIFFUSIVITY_TOLERANCE = 1e-3  # on the relative error indicator of 1/diffusivity

type Variables = dict[str, Array]  # nodal values of the unknowns, their derivatives and the means, by variable name
type FaceFunction = Callable[[BoundaryCondition], Array | float]  # returns values on the face of a condition


class SemidiscreteSystem:
    """The system w' = f(t, w) that results from the spatial discretisation. It implements `integrator.System`.

    The state w [fields, *mesh.shape] holds nodal values. It is continuous across elements, and zero on Dirichlet
    boundaries; `compute_field` inserts the boundary values to obtain u, of the same shape. Neumann and Robin conditions
    are imposed weakly. "Flux" means the outward normal derivative that they prescribe. Auxiliary unknowns and means
    are not part of the state, but are computed from it.

    Args:
        problem: The problem.
        mesh: The mesh.
        margins: For each field, the margin with which `regularize_operator` extends the operator beyond the field's
            admissible range. By default they are zero.

    Attributes:
        operator: The regularised operator.
        coordinates: The node coordinates by axis name, as arrays that broadcast to the shape of the mesh.
        dirichlet_conditions: The Dirichlet conditions of all fields.
        flux_conditions: The Neumann and Robin conditions of all unknowns.
    """

    def __init__(self, problem: Problem, mesh: Mesh, margins: Sequence[float] = ()) -> None:
        self.problem = problem
        self.mesh = mesh
        self.operator = regularize_operator(problem, margins if len(margins) else [0.0] * problem.operator.field_count)
        self.coordinates = dict(zip(problem.axes, mesh.coordinates, strict=True))
        conditions = problem.geometry.boundary_conditions
        self.dirichlet_conditions = [condition for condition in conditions if condition.is_dirichlet]
        self.flux_conditions = [condition for condition in conditions if not condition.is_dirichlet]
        self._interfaces = [FluxContinuity(interfaces, mesh) for interfaces in get_analysis(problem).interfaces]

    def compute_time_derivative(self, t: float, w: Array) -> Array:
        """Return rhs [fields, *shape] at the nodes. The resolvent projects it onto the space of states."""
        return self.evaluate_rates(t, self.compute_variables(t, w))

    def compute_norm(self, w: Array) -> Array:
        """Return the rms of each field of `w` over the domain."""
        return np.sqrt(self.mesh.compute_mean(w * w))

    def evaluate_rates(self, t: float, variables: Mapping[str, Array]) -> Array:
        """Return the right-hand sides [fields, *shape] of the fields for `variables`."""
        arrays = {**self.coordinates, **variables}
        rates = np.empty((self.operator.field_count, *self.mesh.shape))
        for field, rate in enumerate(self.operator.rates):
            rates[field] = _evaluate_expression(rate, t, arrays)
        return rates

    def compute_variables(self, t: float, w: Array) -> Variables:
        """Return the variables of the operator for the state `w`, with the boundary conditions of time `t`."""
        u = self.compute_field(t, w)

        def compute_flux(condition: BoundaryCondition) -> Array:
            return self.evaluate_on_boundary(condition.formula, condition, t, u)

        variables: Variables = {}
        for field, values in enumerate(u):
            variables |= self.differentiate(values, compute_flux, field)
        self.impose_flux_continuity(t, variables)
        for unknown, definition in enumerate(self.operator.auxiliaries, len(u)):
            self.add_means(t, variables)  # a definition may use a mean, and a mean may use an auxiliary unknown
            values = self.mesh.make_continuous(self.evaluate(definition, t, variables))
            variables |= self.differentiate(values, lambda condition: 0.0, unknown)
        self.add_means(t, variables)
        return variables

    def add_means(self, t: float, variables: Variables) -> None:
        """Add each mean that `variables` determine to them, as an array of size 1."""
        for symbol, argument in zip(self.operator.mean_symbols, self.operator.means, strict=True):
            if symbol not in variables and argument.variables <= {"t", *self.coordinates, *variables}:
                mean = self.mesh.compute_mean(self.evaluate(argument, t, variables))
                variables[symbol] = np.full((1,) * self.problem.dim, mean)

    def compute_field(self, t: float, w: Array) -> Array:
        """Return u: the state `w` with the Dirichlet values of time `t` inserted."""
        return self.apply_dirichlet_values(
            w, lambda condition: self.evaluate_on_boundary(condition.formula, condition, t, w)
        )

    def project_to_state(self, u: Array) -> Array:
        """Return the state nearest to the nodal values `u`: continuous, and zero on Dirichlet boundaries."""
        return self.apply_dirichlet_values(self.mesh.make_continuous(u), lambda condition: 0.0)

    def apply_dirichlet_values(self, w: Array, get_value: FaceFunction) -> Array:
        """Return a copy of `w` with `get_value(condition)` on each Dirichlet boundary, or `w` if there is none."""
        u = w.copy() if self.dirichlet_conditions else w
        for condition in self.dirichlet_conditions:
            u[condition.unknown][get_face_index(condition)] = get_value(condition)
        return u

    def differentiate(self, values: Array, get_flux: FaceFunction, unknown: int = 0) -> Variables:
        """Return the nodal `values` [*shape] of `unknown` and those of its derivatives that the operator needs.

        They include the first and the weak second derivative along each axis on which it has a derivative or a flux
        condition. See `impose_fluxes` for `get_flux`.
        """
        derivatives = {"": values}
        for axes, source_axes, axis, matrix in self._derivative_recipes[unknown]:
            derivatives[axes] = apply_along_axis(matrix, derivatives[source_axes], axis)
        variables = {UnknownVariable(unknown, axes).name: array for axes, array in derivatives.items()}
        return self.impose_fluxes(variables, get_flux, unknown)

    @cached_property
    def _derivative_recipes(self) -> list[list[tuple[str, str, int, sparse.csr_array]]]:
        """For each unknown, the steps of `differentiate`: a derivative, its source, an axis and the matrix along it."""
        all_recipes = []
        for unknown in range(self.operator.unknown_count):
            derivatives = [variable.axes for variable in self.operator.variables if variable.unknown == unknown]
            derivatives += [self.problem.axes[c.axis] for c in self.flux_conditions if c.unknown == unknown]
            recipes = {}
            for axis, (name, axis_mesh) in enumerate(zip(self.problem.axes, self.mesh.axis_meshes, strict=True)):
                # A mixed derivative is a tensor product: the axes before this one are differentiated already.
                for axes in (axes for axes in derivatives if name in axes):
                    sources = {"", axes[: axes.index(name)]}
                    for source in sorted(sources):
                        recipes[source + name] = source, axis, axis_mesh.differentiation_matrix
                        if not source or 2 * name in axes:
                            recipes[source + 2 * name] = source + name, axis, axis_mesh.weak_derivative_matrix
                    if 3 * name in axes:
                        recipes[3 * name] = "", axis, axis_mesh.third_derivative_matrix
            all_recipes.append([(axes, *recipe) for axes, recipe in recipes.items()])
        return all_recipes

    def impose_fluxes(self, variables: Variables, get_flux: FaceFunction, unknown: int = 0) -> Variables:
        """Add the boundary term of the weak form to the derivatives of `unknown`, in place, and return `variables`.

        Args:
            variables: They include the first and the second derivative normal to each face with a flux condition.
            get_flux: Returns the outward normal derivative on the face of a Neumann or Robin condition.
            unknown: The index of the unknown.
        """
        for condition in self.flux_conditions:
            if condition.unknown != unknown:
                continue
            name = self.problem.axes[condition.axis]
            axis_mesh = self.mesh.axis_meshes[condition.axis]
            face = get_face_index(condition)
            flux = get_flux(condition)
            first_derivative = variables[UnknownVariable(unknown, name).name][face]  # both are views
            second_derivative = variables[UnknownVariable(unknown, name + name).name][face]
            second_derivative += (flux - condition.normal_sign * first_derivative) / axis_mesh.mass[-condition.side]
            # The node lies `endpoint_offset` inside the domain. With this Taylor term, u_x/x takes its limit at x = 0.
            first_derivative[:] = condition.normal_sign * (flux - axis_mesh.endpoint_offset * second_derivative)
        return variables

    def impose_flux_continuity(self, t: float | Array, variables: Variables, base: Variables | None = None) -> None:
        """Add the interface terms of a layered medium to the weak second derivatives among `variables`, in place.

        The arrays may have leading dimensions, against which `t` broadcasts. If `variables` are `base` plus a
        perturbation, and `base` has its terms already, only their change is added.
        """
        for interfaces in self._interfaces:
            interfaces.add_flux_jumps(variables, self._create_nodal_evaluator(t, variables))
            if base:
                interfaces.add_flux_jumps(variables, self._create_nodal_evaluator(t, base), sign=-1)

    def _create_nodal_evaluator(self, t: float | Array, variables: Variables) -> NodalEvaluator:
        arrays = {"t": np.asarray(t, dtype=float), **self.coordinates, **variables}

        def evaluate_at_nodes(formula: Expression, index: tuple[Any, ...]) -> Array:
            selected = {name: np.broadcast_to(arrays[name], variables["u"].shape)[index] for name in formula.variables}
            return _evaluate_expression(formula, 0.0, selected)

        return evaluate_at_nodes

    def evaluate(self, expression: Expression, t: float, variables: Mapping[str, Array]) -> Array:
        """Return `expression` at all nodes at time `t`, as a read-only array of the shape of the mesh."""
        return np.broadcast_to(_evaluate_expression(expression, t, self.coordinates | dict(variables)), self.mesh.shape)

    def to_tensors(self, t: float, variables: Variables) -> dict[str, torch.Tensor]:
        """Return `t`, the node coordinates and `variables` as tensors, by name."""
        return _to_tensors(t, self.coordinates | variables)

    def evaluate_on_boundary(
        self, expression: Expression, condition: BoundaryCondition, t: float, u: Array | Sequence[Array]
    ) -> Array:
        """Return `expression`, a formula in the coordinates, t and the fields `u`, on the face of `condition`.

        At the instant of a jump in time, the earlier data hold.
        """
        if condition.can_jump:
            t *= 1 - TIME_OFFSET / 2
        face = get_face_index(condition)
        arrays = self.coordinates | {UnknownVariable(field).name: values for field, values in enumerate(u)}
        return _evaluate_expression(expression, t, {name: array[face] for name, array in arrays.items()})

    def get_fields(self, variables: Variables) -> list[Array]:
        """Return the values of each field among `variables`."""
        return [variables[UnknownVariable(field).name] for field in range(self.operator.field_count)]

    def compute_coefficient(self, name: str, t: float, variables: Variables, unknown: int = 0) -> Array:
        """Return the derivative of the formula of `unknown` with respect to the variable `name`; 0 if not finite."""
        coefficient = self.evaluate(differentiate(self.operator.formulas[unknown], name), t, variables)
        return np.where(np.isfinite(coefficient), coefficient, 0.0)

    def compute_reactions(self, t: float, variables: Variables) -> Array:
        """Return the derivative [fields, *shape] of each field's right-hand side with respect to that field's value."""
        fields = range(self.operator.field_count)
        return np.stack(
            [self.compute_coefficient(UnknownVariable(field).name, t, variables, field) for field in fields]
        )

    def compute_robin_coefficient(
        self, condition: BoundaryCondition, t: float, u: Array | Sequence[Array], field: int | None = None
    ) -> Array:
        """Return the derivative of the flux of `condition` with respect to `field`, by default its own."""
        name = UnknownVariable(condition.unknown if field is None else field).name
        return self.evaluate_on_boundary(differentiate(condition.formula, name), condition, t, u)

    def build_resolvent(self, t: float, w: Array) -> Resolvent:
        """Return the resolvent h → (I − hJ)⁻¹ at the state `w`. See `build_resolvent_at` for J."""
        return self.build_resolvent_at(t, self.compute_variables(t, w))

    def build_resolvent_at(self, t: float, variables: Variables) -> Resolvent:
        """Return the resolvent h → (I − hJ)⁻¹ of the system linearised at `variables`. It acts on [fields, *shape].

        In 1D, J is the full Jacobian, except that means count as constants. In 2D and 3D, the resolvent is an
        approximate factorisation.
        """
        return self._resolvent_builder.build_resolvent(self._compute_jacobian_coefficients(t, variables))

    @cached_property
    def _resolvent_builder(self) -> BandedResolventBuilder | ModalResolventBuilder:
        if self.problem.dim > 1:
            return ModalResolventBuilder(self.problem, self.mesh)
        return BandedResolventBuilder(self.problem, self.mesh.axis_meshes[0], self._jacobian_terms)

    @cached_property
    def _jacobian_terms(self) -> list[Term]:
        """Each equation with each of its variables, and with those of its fluxes and flux conditions."""
        terms = set()
        for row, formula in enumerate(self.operator.formulas):
            variables = select_unknown_variables(formula.variables)
            for flux in self.operator.fluxes:
                variables += select_unknown_variables(flux.formula.variables) if flux.field == row else []
            for condition in self.flux_conditions:
                first, second = self._get_normal_derivatives(condition)
                if first in variables or second in variables:
                    variables += [first, second, *select_unknown_variables(condition.formula.variables)]
            terms |= {(row, variable) for variable in variables}
        return sorted(terms)

    def _get_normal_derivatives(self, condition: BoundaryCondition) -> tuple[UnknownVariable, UnknownVariable]:
        """Return the first and the second derivative of the unknown of `condition` along the normal of its face."""
        name = self.problem.axes[condition.axis]
        return UnknownVariable(condition.unknown, name), UnknownVariable(condition.unknown, name + name)

    def _compute_jacobian_coefficients(self, t: float, variables: Variables) -> dict[Term, Array]:
        """Return the nodal coefficient of each of `_jacobian_terms`, for derivatives with zero flux."""
        coefficients = {
            (row, variable): self.compute_coefficient(variable.name, t, variables, row)
            for row, variable in self._jacobian_terms
        }
        for condition in self.flux_conditions:
            face = get_face_index(condition)
            axis_mesh = self.mesh.axis_meshes[condition.axis]
            first, second = self._get_normal_derivatives(condition)
            for row in (row for row, variable in self._jacobian_terms if variable == second):
                # On this face, `impose_fluxes` makes the first derivative a function of the second derivative.
                advection, diffusivity = coefficients[row, first][face], coefficients[row, second][face]  # views
                diffusivity -= condition.normal_sign * axis_mesh.endpoint_offset * advection
                advection[:] = 0
                if self.problem.dim == 1:  # an approximate factorisation would misplace this boundary term
                    for field in select_unknown_variables(condition.formula.variables):
                        slope = self.compute_robin_coefficient(condition, t, self.get_fields(variables), field.unknown)
                        coefficients[row, field][face] += diffusivity * slope / axis_mesh.mass[-condition.side]
        for interfaces in self._interfaces if self.problem.dim == 1 else ():
            interfaces.add_jacobian_terms(coefficients, self._create_nodal_evaluator(t, variables))
        # Pivoting would leak rounding errors into a field that stays zero, and whose error scale is then that noise.
        zero_unknowns = self._find_zero_unknowns(t, variables)
        for (row, variable), values in coefficients.items():
            if variable.unknown in zero_unknowns and row not in zero_unknowns:
                values[...] = 0
        return coefficients

    def _find_zero_unknowns(self, t: float, variables: Variables) -> set[int]:
        """Return the unknowns whose values and whose right-hand sides are exactly zero at all nodes."""
        return {
            unknown
            for unknown, formula in enumerate(self.operator.formulas)
            if not np.any(variables.get(UnknownVariable(unknown).name, 1))
            and not self.evaluate(formula, t, variables).any()
        }


def resolve_diffusivity(problem: Problem, mesh: Mesh, max_node_count: int) -> Mesh:
    """Return `mesh`, refined until it resolves the reciprocal of a diffusivity that varies in space.

    That reciprocal determines the flux through a layer of low diffusivity, and its peak is far narrower than the layer.
    All variables other than the coordinates are fixed at typical values.
    """

    def sample_formula(formula: Expression, mesh: Mesh) -> Array:
        coordinates = dict(zip(problem.axes, mesh.coordinates, strict=True))
        return np.broadcast_to(_evaluate_expression(formula, 0, coordinates), mesh.shape)

    for component in problem.components:
        typical_values = {
            name: make_number(float(values.abs().mean()))
            for name, values in component.equation.initial_samples.items()
            if name not in problem.axes
        }
        typical_values["t"] = make_number(problem.t_end / math.e)
        for axis, diffusivity in zip(problem.axes, component.equation.diffusivities, strict=True):
            inverse_diffusivity = ONE / substitute(diffusivity, typical_values)
            if axis in inverse_diffusivity.variables:
                refined, values = mesh.refine_until_resolved(
                    partial(sample_formula, inverse_diffusivity), INVERSE_DIFFUSIVITY_TOLERANCE, max_node_count
                )
                if refined.is_resolved(values, INVERSE_DIFFUSIVITY_TOLERANCE):  # false if the diffusivity has a zero
                    mesh = refined
    return mesh


def get_face_index(condition: BoundaryCondition) -> tuple[slice, ...]:
    """Return the index that selects the nodes on the face of `condition`, from an array of the shape of the mesh."""
    return build_face_index(condition.axis, condition.side)


def _evaluate_expression(expression: Expression, t: float, arrays: Mapping[str, Array]) -> Array:
    """Evaluate `expression` on NumPy arrays, of which only those that it uses are converted."""
    return expression(_to_tensors(t, {name: arrays[name] for name in expression.variables if name in arrays})).numpy()


def _to_tensors(t: float, arrays: Mapping[str, Array]) -> dict[str, torch.Tensor]:
    """Return `t` and `arrays` as tensors by name, without copying the arrays."""
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return {"t": torch.scalar_tensor(t, dtype=torch.float64)} | tensors
