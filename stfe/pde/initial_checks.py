"""Validation of a problem at t = 0: its formulas must be finite, and its equations well-posed."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..symbolic.variables import UnknownVariable
from ..tabulated.samples import Samples
from .boundary import require_inflow_conditions
from .characteristics import require_consistent_outflow
from .symbol import find_unbounded_growth

if TYPE_CHECKING:
    from .problem import Problem

GRID_SIZES = (4001, 201, 41)  # points along each axis, in 1D, 2D and 3D
TIME_FRACTION = 1e-12  # of t_end; rhs is checked just after t = 0, because it may be singular at t = 0
NEGATIVE_DIFFUSIVITY_TOLERANCE = 1e-12  # relative to the largest mean diffusivity; allows for rounding
SYMBOL_SAMPLE_COUNT = 512
FACE_SAMPLE_COUNT = 64


def validate_initial_values(problem: Problem) -> None:
    """Raise ValueError for a non-finite value, an ill-posed equation, or a missing or surplus boundary condition."""
    geometry, equation = problem.geometry, problem.equation
    x = geometry.build_uniform_grid(GRID_SIZES[problem.dim - 1])
    fields = [state(geometry.name_coordinates(x)).expand(len(x)) for state in equation.initial_fields]
    hint = "".join(map(_describe_overshoot, problem.initial_by_field.values(), fields, strict=True))
    _require_finite_values(problem, x, fields, hint)
    _require_well_posedness(problem, hint)
    field_condition_count = sum(condition.unknown < len(fields) for condition in geometry.boundary_conditions)
    if field_condition_count < 2 * (problem.dim - len(geometry.periodic_axes)) * len(fields):
        require_inflow_conditions(
            geometry, equation.operator, _sample_faces(problem), problem.field_names, problem.t_end
        )
    require_consistent_outflow(problem)


def _require_finite_values(problem: Problem, x: Tensor, fields: list[Tensor], hint: str) -> None:
    """Check the initial `fields` on the grid `x`, the boundary data on its faces, and the operator on samples."""
    geometry, equation = problem.geometry, problem.equation
    samples = equation.initial_samples
    interior_points = torch.stack([samples[axis] for axis in problem.axes], 1)
    samples = samples | {"t": samples["t"] + TIME_FRACTION * problem.t_end}
    checks = [
        (f"{problem.format_label('initial', name)} = {initial!r:.200}", x, values)
        for (name, initial), values in zip(problem.initial_by_field.items(), fields, strict=True)
    ]
    for formula in equation.operator.formulas_and_means:
        checks.append((f"For this initial condition, rhs = {problem.rhs!r:.200}", interior_points, formula(samples)))
    for condition in geometry.boundary_conditions:
        is_on_face = x[:, condition.axis] == geometry.bounds[condition.axis][condition.side]
        variables = {UnknownVariable(index).name: values[is_on_face] for index, values in enumerate(fields)}
        boundary_data = condition.formula(geometry.name_coordinates(x[is_on_face]) | variables)
        checks.append((f"The boundary condition on {condition.name}", x[is_on_face], boundary_data))
    for label, points, values in checks:
        is_non_finite = ~values.isfinite().expand(len(points))
        if is_non_finite.any():
            raise ValueError(
                f"{label} is not finite at {geometry.describe_point(points[is_non_finite][0])}. "
                f"Change the formula or the domain, or define its value there with where(...).{hint}"
            )


def _require_well_posedness(problem: Problem, hint: str) -> None:
    equation = problem.equation
    samples = equation.initial_samples
    if equation.operator.is_scalar:  # the symbol's criterion then has a closed form, which names the axis
        for axis, diffusivity in zip(problem.axes, equation.diffusivities, strict=True):
            if (diffusivity(samples) < -NEGATIVE_DIFFUSIVITY_TOLERANCE * max(equation.mean_diffusivities)).any():
                raise ValueError(
                    f"rhs = {problem.rhs!r:.200} has backward diffusion along {axis} at t = 0, so the problem is "
                    f"ill-posed. Make the coefficient of the second derivative positive.{hint}"
                )
        return
    variables = equation.select_initial_samples(SYMBOL_SAMPLE_COUNT)
    if find_unbounded_growth(equation.operator, variables, problem.geometry.bounds).any():
        raise ValueError(
            f"rhs = {problem.rhs!r:.200} is ill-posed at t = 0: the growth rate of its Fourier modes is unbounded, as "
            "under backward diffusion. Check the signs of the highest derivatives: laplace(u) and "
            f"-laplace(laplace(u)) are dissipative.{hint}"
        )


def _sample_faces(problem: Problem) -> Mapping[str, Tensor]:
    """Return the variables at t = 0 on the lower and the upper face of each axis in turn, [faces, points]."""
    geometry, equation = problem.geometry, problem.equation
    samples = equation.select_initial_samples(FACE_SAMPLE_COUNT)
    x = torch.stack([samples[name] for name in geometry.variable_names], 1).repeat(2 * problem.dim, 1, 1)
    for axis, bounds in enumerate(geometry.bounds):
        x[2 * axis : 2 * axis + 2, :, axis] = x.new_tensor(bounds)[:, None]
    unknowns = equation.layout.to_variable_dict(equation.evaluate_initial_jets(x, equation.layout))
    variables = samples | geometry.name_coordinates(x) | unknowns
    return {name: values.expand(x.shape[:2]) for name, values in variables.items()}


def _describe_overshoot(initial: object, u: Tensor) -> str:
    """Return a hint for error messages if the interpolated values `u` exceed the range of the samples, or ""."""
    if isinstance(initial, Samples) and (u.min() < initial.values.min() or u.max() > initial.values.max()):
        return (
            f" The spline through the samples overshoots them, and spans {u.min():.4g} to {u.max():.4g}: "
            "smooth the samples, or bound u in rhs with min and max."
        )
    return ""
