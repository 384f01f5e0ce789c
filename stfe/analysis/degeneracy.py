"""Degenerate diffusion, as in the porous-medium equation: the solution has fronts at which it is not smooth.

Near the *floor*, which is the minimum of u₀, the diffusivity is proportional to (u − floor)^p.
"""

import math

import torch

from ..pde.front_profile import FrontProfile
from ..pde.problem import Problem
from ..symbolic.expression import ZERO, Expression, differentiate, make_variable, substitute
from ..symbolic.variables import UnknownVariable
from .equation_terms import zero_derivatives

MIN_FLOOR_FRACTION = 0.01  # of the domain, on which u₀ must equal its minimum
FLOOR_OFFSET = 1e-7  # from the floor, relative to the range of u₀: p is measured between it and its double
MIN_POWER, MAX_POWER = 0.25, 3.0  # above the maximum, a mesh misses most of the error at a front
POWER_DIGITS = 3  # to which the measured p is rounded
DIVERGENCE_FORM_TOLERANCE = 1e-9  # on the coefficient of a squared gradient, relative to the slope of the diffusivity


def remove_diffusion(problem: Problem) -> Expression:
    """Return the scalar rhs minus Σ_i ∂_i (D_i(u) ∂_i u), where D_i is its diffusivity along axis i."""
    terms = problem.equation.rhs
    for axis, diffusivity in zip(problem.axes, problem.equation.diffusivities, strict=True):
        first, second = UnknownVariable(0, axis).name, UnknownVariable(0, 2 * axis).name
        terms = substitute(terms, {second: ZERO}) - differentiate(diffusivity, "u") * make_variable(first) ** 2
    return terms


def find_front_profile(problem: Problem) -> FrontProfile | None:
    """Return the profile of the fronts, if u₀ is at its minimum on a region, and diffusion and reaction vanish there.

    The result is also None unless `_has_divergence_form` holds.
    """
    if not _has_divergence_form(problem):
        return None
    equation = problem.equation
    u = equation.initial_samples["u"]
    floor, maximum = map(float, u.aminmax())
    if floor == maximum or (u == floor).double().mean() < MIN_FLOOR_FRACTION:
        return None
    variables = zero_derivatives(equation.initial_samples) | {"t": torch.linspace(0, problem.t_end, len(u)).to(u)}

    def compute_diffusivity(distance: float) -> float:
        values = variables | {"u": torch.full_like(u, floor + distance * (maximum - floor))}
        return sum(float(diffusivity(values).mean()) for diffusivity in equation.diffusivities)

    near, far = compute_diffusivity(FLOOR_OFFSET), compute_diffusivity(2 * FLOOR_OFFSET)
    has_source = equation.rhs(variables | {"u": torch.full_like(u, floor)}).any()
    if has_source or compute_diffusivity(0) != 0 or not 0 < near < far:
        return None
    power = round(math.log2(far / near), POWER_DIGITS)
    return FrontProfile(floor, 1 / power) if MIN_POWER <= power <= MAX_POWER else None


def _has_divergence_form(problem: Problem) -> bool:
    """Return whether one instance of a scalar equation diffuses by ∂_i (D_i(u) ∂_i u), and prescribes no flux but 0."""
    if not problem.operator.is_scalar or problem.parameter_ranges or problem.operator.fluxes:
        return False
    equation, conditions = problem.equation, problem.geometry.boundary_conditions
    if any(diffusivity.variables - {"t"} != {"u"} for diffusivity in equation.diffusivities):
        return False
    samples, other_terms = equation.initial_samples, remove_diffusion(problem)
    for axis, diffusivity in zip(problem.axes, equation.diffusivities, strict=True):
        name = UnknownVariable(0, axis).name
        excess = differentiate(differentiate(other_terms, name), name)(samples).abs().max()
        if not excess <= DIVERGENCE_FORM_TOLERANCE * differentiate(diffusivity, "u")(samples).abs().max():
            return False
    return all(condition.is_dirichlet or condition.formula is ZERO for condition in conditions)
