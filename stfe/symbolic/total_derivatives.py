"""Total derivatives of formulas in which the unknowns depend on space and time, and the mixed form."""

from dataclasses import dataclass, field
from typing import NamedTuple

from .expression import DISCONTINUOUS_OPERATIONS, ONE, Expression, apply_chain_rule, make_variable
from .variables import MAX_DERIVATIVE_ORDER, UnknownVariable, select_unknown_variables

AUXILIARY_ORDER = 2  # of the derivatives in the definition of an auxiliary unknown


@dataclass(frozen=True)
class MixedForm:
    """The reduction of fourth derivatives to second ones, by auxiliary unknowns such as a chemical potential.

    Attributes:
        field_count: The number of fields. The auxiliary unknowns are numbered after them.
        auxiliaries: The definition of each auxiliary unknown, in the fields and their first two derivatives.
    """

    field_count: int
    auxiliaries: list[Expression] = field(default_factory=list)

    def get_order(self, variable: UnknownVariable) -> int:
        """Return the order of the derivative of a field that `variable` contains."""
        return len(variable.axes) + (AUXILIARY_ORDER if variable.unknown >= self.field_count else 0)

    def reduce_order(self, expression: Expression) -> Expression:
        """Return an auxiliary unknown for `expression` if it is of second order in the fields; else `expression`."""
        variables = select_unknown_variables(expression.variables)
        has_auxiliary = any(variable.unknown >= self.field_count for variable in variables)
        if has_auxiliary or all(len(variable.axes) < AUXILIARY_ORDER for variable in variables):
            return expression
        if expression not in self.auxiliaries:
            self.auxiliaries.append(expression)
        return make_variable(UnknownVariable(self.field_count + self.auxiliaries.index(expression)).name)


class FluxTerm(NamedTuple):
    """The derivative of `argument` along `axis`. The variable `symbol` stands for its Dirac deltas."""

    axis: str
    argument: Expression
    symbol: str


def is_flux(expression: Expression, axis: str) -> bool:
    """Return whether `expression` has a first derivative of a field along `axis`, and no higher derivative."""
    variables = select_unknown_variables(expression.variables)
    return any(variable.axes == axis for variable in variables) and all(len(v.axes) < 2 for v in variables)


def has_aligned_jump(expression: Expression, axis: str) -> bool:
    """Return whether `expression` has a discontinuous operation of the coordinate `axis` alone."""
    return any(node.op in DISCONTINUOUS_OPERATIONS and node.variables == {axis} for node in expression.nodes)


def differentiate_along_axis(expression: Expression, axis: str, mixed_form: MixedForm | None = None) -> Expression:
    """Return the total derivative of `expression` along the spatial `axis`, in `mixed_form` if that is not None.

    The coefficients of a flux may jump at fixed values of `axis`. The flux itself is taken to be continuous there.

    Raises:
        ValueError: If the result is above the fourth order, or `expression` has any other discontinuity.
    """
    _require_continuous(expression, axis, allows_aligned_jumps=is_flux(expression, axis))
    if mixed_form:
        expression = mixed_form.reduce_order(expression)
    for variable in select_unknown_variables(expression.variables):
        if "t" in variable.axes:
            raise ValueError("a spatial derivative of d_dt(...) is not supported.")
        if (mixed_form.get_order(variable) if mixed_form else len(variable.axes)) >= MAX_DERIVATIVE_ORDER:
            raise ValueError(
                "it has a derivative of a field above the fourth order, which is the limit. Nest fewer derivatives."
            )
    return apply_total_chain_rule(expression, axis)


def differentiate_in_time(expression: Expression) -> Expression:
    """Return the total derivative of `expression` in t. Raise ValueError if `expression` has a discontinuity."""
    _require_continuous(expression, "t")
    return apply_total_chain_rule(expression, "t")


def differentiate_by_field(expression: Expression, field: int) -> Expression:
    """Return the partial derivative of `expression` with respect to the value of `field`.

    Raises:
        ValueError: If `expression` has a discontinuity.
    """
    name = UnknownVariable(field).name
    _require_continuous(expression, name)
    return apply_chain_rule(expression, {name: ONE})


def apply_total_chain_rule(expression: Expression, axis: str) -> Expression:
    """Return the total derivative of `expression` along `axis`, which may be "t", without any check of its order."""
    variables = select_unknown_variables(expression.variables)
    derivatives = {variable.name: make_variable(variable.differentiate(axis).name) for variable in variables}
    return apply_chain_rule(expression, derivatives | {axis: ONE})


def _require_continuous(expression: Expression, axis: str, allows_aligned_jumps: bool = False) -> None:
    for node in expression.nodes:
        if allows_aligned_jumps and node.variables == {axis}:
            continue
        if node.op in DISCONTINUOUS_OPERATIONS and (axis in node.variables or select_unknown_variables(node.variables)):
            raise ValueError(
                "it has a jump under a derivative (heaviside, sign, mod, a comparison, or the derivative of abs, min "
                "or max). Smooth it, for example with tanh. Only a coefficient within a flux may jump, at fixed "
                "values of the coordinate of that derivative, as in d_dx(where(x < 1, 2, 3)*(d_dx(u) - u))."
            )
