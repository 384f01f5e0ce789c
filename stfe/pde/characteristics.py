"""Detection of a boundary condition that contradicts what a scalar advection equation carries to its face."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..symbolic.expression import (
    DISCONTINUOUS_OPERATIONS,
    ONE,
    ZERO,
    Expression,
    differentiate,
    make_variable,
    substitute,
)
from ..symbolic.variables import UnknownVariable
from .domain import BoundaryCondition

if TYPE_CHECKING:
    from .problem import Problem

CHARACTERISTIC_COUNT = 256  # from the initial state, and from each Dirichlet face
STEP_COUNT = 96
STEP_FRACTION = 1 / 32  # of each axis and of t_end: the most that one step may cover
MIN_RELATIVE_MISMATCH = 0.02  # of the largest magnitude on the characteristics; it allows for the integration error


def require_consistent_outflow(problem: Problem) -> None:
    """Raise ValueError if a characteristic leaves through a face with a value that its condition does not allow.

    Only a scalar equation of the first order is tested, and only if its velocity is independent of u, so that no
    characteristics cross, and if rhs and the conditions are continuous. The characteristics start on the initial state,
    and on the faces with a Dirichlet condition.
    """
    geometry, operator = problem.geometry, problem.operator
    if not operator.is_scalar or any(diffusivity is not ZERO for diffusivity in problem.equation.diffusivities):
        return
    velocities = [-differentiate(problem.equation.rhs, UnknownVariable(0, axis).name) for axis in problem.axes]
    conditions = [condition for condition in geometry.boundary_conditions if velocities[condition.axis] is not ZERO]
    formulas = problem.equation.rhs, *(condition.formula for condition in conditions)
    can_jump = any(node.op in DISCONTINUOUS_OPERATIONS for formula in formulas for node in formula.nodes)
    if can_jump or not conditions or any(velocity.variables - {"t", *problem.axes} for velocity in velocities):
        return

    rates = _build_characteristic_equations(problem, velocities)
    starts = [_sample_initial_state(problem, list(rates))]
    starts += [_sample_inflow(problem, condition, velocities) for condition in conditions if condition.is_dirichlet]
    states = torch.cat(starts, 1)
    magnitudes = states.nan_to_num(0, 0, 0).abs().amax(1)
    for _ in range(STEP_COUNT):
        previous, states = states, _advance_states(problem, rates, states)
        magnitudes = magnitudes.maximum(states.nan_to_num(0, 0, 0).abs().amax(1))
        for condition in conditions:
            position = geometry.bounds[condition.axis][condition.side]
            before, after = (
                condition.normal_sign * (item[1 + condition.axis] - position) for item in (previous, states)
            )
            has_left = (before < 0) & (after >= 0)
            fractions = (before / (before - after))[has_left]
            on_face = dict(zip(rates, previous[:, has_left].lerp(states[:, has_left], fractions), strict=True))
            _require_condition(problem, condition, on_face, dict(zip(rates, magnitudes, strict=True)))
        states = states[:, (states[0] < problem.t_end) & _is_inside(problem, states)]
        if not states.numel():
            return


def _build_characteristic_equations(problem: Problem, velocities: list[Expression]) -> dict[str, Expression]:
    """Return the rate of change along a characteristic of t, the coordinates, u and its gradient, by name."""
    rhs = problem.equation.rhs
    slopes = [UnknownVariable(0, axis).name for axis in problem.axes]
    rates = {"t": ONE} | dict(zip(problem.axes, velocities, strict=True))
    rates["u"] = substitute(rhs, dict.fromkeys(slopes, ZERO))
    for axis, slope in zip(problem.axes, slopes, strict=True):
        rates[slope] = differentiate(rhs, axis) + differentiate(rhs, "u") * make_variable(slope)
    return rates


def _sample_initial_state(problem: Problem, names: list[str]) -> Tensor:
    """Return the states [variables, characteristics] at t = 0."""
    samples = problem.equation.select_initial_samples(CHARACTERISTIC_COUNT)
    return torch.stack([samples[name].expand(CHARACTERISTIC_COUNT) for name in names])


def _sample_inflow(problem: Problem, condition: BoundaryCondition, velocities: list[Expression]) -> Tensor:
    """Return the states [variables, characteristics] that enter through the face of a Dirichlet `condition`."""
    samples = problem.equation.select_initial_samples(CHARACTERISTIC_COUNT)
    t = torch.linspace(0, problem.t_end, CHARACTERISTIC_COUNT, dtype=torch.float64)
    variables = {"t": t} | {axis: samples[axis] for axis in problem.axes}
    normal = problem.axes[condition.axis]
    variables[normal] = torch.full_like(t, problem.geometry.bounds[condition.axis][condition.side])
    variables["u"] = condition.formula(variables)
    for axis in problem.axes:
        variables[UnknownVariable(0, axis).name] = differentiate(condition.formula, axis)(variables)
    # The equation determines the normal derivative.
    velocity = velocities[condition.axis](variables).expand_as(t)
    excess = problem.equation.rhs(variables) - differentiate(condition.formula, "t")(variables)
    variables[UnknownVariable(0, normal).name] = variables[UnknownVariable(0, normal).name] + excess / velocity
    return torch.stack([values.expand_as(t) for values in variables.values()])[:, condition.normal_sign * velocity < 0]


def _advance_states(problem: Problem, rates: dict[str, Expression], states: Tensor) -> Tensor:
    """Return `states` after one Runge–Kutta step, whose length is chosen for each characteristic."""

    def compute_rates(values: Tensor) -> Tensor:
        variables = dict(zip(rates, values, strict=True))
        return torch.stack([rate(variables).expand_as(values[0]) for rate in rates.values()])

    first = compute_rates(states)
    extents = states.new_tensor([problem.t_end, *(upper - lower for lower, upper in problem.geometry.bounds)])
    step = (STEP_FRACTION * extents[:, None] / first[: len(extents)].abs()).amin(0).minimum(problem.t_end - states[0])
    second = compute_rates(states + step / 2 * first)
    third = compute_rates(states + step / 2 * second)
    return states + step / 6 * (first + 2 * second + 2 * third + compute_rates(states + step * third))


def _is_inside(problem: Problem, states: Tensor) -> Tensor:
    lower, upper = states.new_tensor(problem.geometry.bounds).T[..., None]
    x = states[1 : 1 + problem.dim]
    return ((lower < x) & (x < upper)).all(0)


def _require_condition(
    problem: Problem, condition: BoundaryCondition, on_face: dict[str, Tensor], magnitudes: dict[str, Tensor]
) -> None:
    """Raise ValueError if the variables `on_face` violate `condition`. `magnitudes` holds the scale of each."""
    lower, upper = problem.geometry.bounds[condition.axis]
    name = "u" if condition.is_dirichlet else UnknownVariable(0, problem.axes[condition.axis]).name
    scale = magnitudes[name] + (0 if condition.is_dirichlet else magnitudes["u"] / (upper - lower))
    actual = on_face[name] * (1 if condition.is_dirichlet else condition.normal_sign)
    expected = condition.formula(on_face).expand_as(actual)
    is_violated = (actual - expected).abs() > MIN_RELATIVE_MISMATCH * scale
    if is_violated.any():
        index = (actual - expected).abs().where(is_violated, 0).argmax()
        raise ValueError(
            f"The condition on {condition.name} over-determines the problem: rhs has no diffusion, and the flow leaves "
            f"the domain there. At t = {on_face['t'][index]:.3g} it arrives with the "
            f"{'value' if condition.is_dirichlet else 'derivative'} {actual[index]:.3g}, and the condition is "
            f"{expected[index]:.3g}. Write 'outflow' for that face, or add a diffusion term to rhs."
        )
