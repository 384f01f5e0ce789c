"""Which fields can depend on which constants and functions, according to the formulas of a problem."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ..analysis.equation_terms import get_rhs_and_boundary_formulas
from ..pde.domain import get_parameter_symbol
from ..pde.problem import Problem
from ..symbolic.expression import ONE, ZERO, Expression, apply_chain_rule, find_function_calls
from ..symbolic.variables import UnknownVariable, select_unknown_variables


def find_dependencies(problem: Problem, names: Sequence[str]) -> dict[str, NDArray[np.bool_]]:
    """Return for each field, by name, whether it depends on each of `names`, directly or through other fields."""
    parametric = _keep_constants_symbolic(problem, names)
    operator = parametric.operator
    unknown_symbols = [UnknownVariable(unknown).name for unknown in range(operator.unknown_count)]
    symbols, formulas = (*unknown_symbols, *operator.mean_symbols), operator.formulas_and_means
    direct_variables = {symbol: _list_symbols(formula) for symbol, formula in zip(symbols, formulas, strict=True)}
    for condition in parametric.geometry.boundary_conditions:
        direct_variables[unknown_symbols[condition.unknown]] |= _list_symbols(condition.formula)
    initial_variables = _list_initial_variables(problem, parametric)
    for symbol, field_variables in zip(unknown_symbols, initial_variables, strict=False):
        direct_variables[symbol] |= field_variables
    for variables in direct_variables.values():  # a derivative depends on its unknown
        variables.update([unknown_symbols[variable.unknown] for variable in select_unknown_variables(variables)])

    dependencies = {}
    for field_name, symbol in zip(problem.field_names, unknown_symbols, strict=False):
        reachable = {symbol}
        for _ in symbols:
            reachable = reachable.union(*(direct_variables.get(name, ()) for name in reachable))
        dependencies[field_name] = np.array([get_parameter_symbol(name) in reachable for name in names])
    return dependencies


def require_sensitivity(problem: Problem, names: Sequence[str]) -> None:
    """Raise ValueError if no formula of `problem` has a derivative with respect to one of `names`."""
    parametric = _keep_constants_symbolic(problem, names)
    formulas = get_rhs_and_boundary_formulas(parametric)
    initial_variables = _list_initial_variables(problem, parametric)
    for name in names:
        symbol = get_parameter_symbol(name)
        if any(symbol in variables for variables in initial_variables):
            continue
        if not any(symbol in _list_symbols(formula) for formula in formulas):
            raise ValueError(
                f"No formula depends on {name}, so it cannot be fitted. Use it in a formula, or remove it from unknown."
            )
        if name in problem.constants and all(apply_chain_rule(formula, {symbol: ONE}) is ZERO for formula in formulas):
            raise ValueError(
                f"{name} only moves a jump of rhs or of a boundary condition, so the residual has no derivative with "
                "respect to it. Smooth the discontinuity with tanh, as in (1 + tanh((t - s)/0.01))/2."
            )


def _keep_constants_symbolic(problem: Problem, names: Sequence[str]) -> Problem:
    """Return `problem` without its initial condition, and with ranges that keep the constants in `names` variables."""
    constants = {name: (0, 1) if name in names else value for name, value in problem.constants.items()}
    return replace(problem, initial=None, constants=constants)


def _list_symbols(formula: Expression) -> set[str]:
    """Return the variables of `formula`, and a parameter symbol for each tabulated function that it calls."""
    return {*formula.variables, *(get_parameter_symbol(name) for name, _ in find_function_calls(formula))}


def _list_initial_variables(problem: Problem, parametric: Problem) -> list[set[str]]:
    """Return the variables of each field's initial condition in `problem`, with the constants of `parametric`."""
    initial_states = (problem.initial_by_field[name] for name in problem.field_names)
    return [
        _list_symbols(parametric.parse_expression(state, "initial", allowed=())) if isinstance(state, str) else set()
        for state in initial_states
    ]
