"""The terms of an equation and of its boundary conditions that several analyses extract."""

from collections.abc import Mapping

from torch import Tensor

from ..pde.domain import BoundaryCondition
from ..pde.problem import Problem
from ..symbolic.expression import ZERO, Expression, substitute
from ..symbolic.variables import is_derivative

type Variables = Mapping[str, Tensor]  # the coordinates, t, the unknowns and their derivatives; they broadcast to u


def extract_reaction(formula: Expression) -> Expression:
    """Return `formula` with every derivative of u set to zero. For rhs, this is the reaction term with any source."""
    return substitute(formula, {name: ZERO for name in formula.variables if is_derivative(name)})


def zero_derivatives(variables: Variables, zero: Tensor | None = None) -> dict[str, Tensor]:
    """Return `variables` with every derivative of u set to zero, so that rhs evaluates to the reaction term.

    Args:
        variables: The values by name. They must include u.
        zero: The tensor that replaces each derivative; a scalar by default.
    """
    if zero is None:
        zero = variables["u"].new_zeros(())
    return {name: zero if is_derivative(name) else values for name, values in variables.items()}


def get_rhs_and_boundary_formulas(problem: Problem) -> tuple[Expression, ...]:
    """Return `Operator.formulas_and_means`, followed by the formula of each flux and of each boundary condition."""
    operator, conditions = problem.operator, problem.geometry.boundary_conditions
    fluxes = (flux.formula for flux in operator.fluxes)
    return *operator.formulas_and_means, *fluxes, *(condition.formula for condition in conditions)


def get_face_position(problem: Problem, condition: BoundaryCondition) -> float:
    """Return the coordinate, along its own axis, of the face on which `condition` holds."""
    return problem.geometry.bounds[condition.axis][condition.side]
