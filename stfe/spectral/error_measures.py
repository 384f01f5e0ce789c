"""The error of a field against a reference solution, an exact formula or labelled data."""

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike
lazy import xarray

from ..symbolic.parser import format_name_suggestion
from ..util.arrays import Array, compute_error_scale, compute_rms
from ..util.torch_state import use_default_torch_state
from .field import Exact, ExactFormulas, Field, build_evaluation_grid, require_field
from .labelled_arrays import unpack_truth

type Truth = Field | ExactFormulas
type TruthOrData = Truth | xarray.DataArray | xarray.Dataset


def select_fields(solution: Field, field: str | None) -> tuple[str, ...]:
    """Return the name `field`, which must be that of a field or a definition; or for None the names of all fields."""
    problem = solution.problem
    if field is None:
        return problem.field_names
    known_names = (*problem.field_names, *problem.definitions)
    if field not in known_names:
        raise ValueError(
            f"field must name a field or a definition: {', '.join(known_names)}; got field={field!r:.60}."
            + format_name_suggestion(str(field), known_names)
        )
    return (field,)


def to_reference_field(solution: Field, truth: TruthOrData, field: str | None = None) -> Field:
    """Return `truth` as a field: formulas or numbers become an `Exact` solution of the problem of `solution`.

    If `field` names one of the fields, `truth` needs no formula for the others, and they are 0 in the result.
    """
    if isinstance(truth, Field):
        return truth
    if hasattr(truth, "dims") or not isinstance(truth, str | Real | Mapping):
        raise ValueError(
            "truth must be a reference, a solution, an exact formula, or a dict of formulas by field name; "
            f"got {truth!r:.60}. stfe.error also takes an xarray DataArray with coordinates."
        )
    exact = cast(ExactFormulas, truth)  # a Dataset is a Mapping too, but has dims
    field_names = solution.problem.field_names
    if field is None or field not in field_names:
        return Exact(solution.problem, exact)
    formulas = exact if isinstance(exact, Mapping) else {field: exact}
    return Exact(solution.problem, {name: 0 for name in field_names if name != field} | dict(formulas))


def evaluate_truth(
    solution: Field, truth: Field, names: Sequence[str], coordinates: Mapping[str, ArrayLike]
) -> list[Array]:
    """Return the values in `truth` of the fields or definitions of `solution` that have these `names`.

    Single fields correspond to each other, whatever their names.
    """
    own_names, truth_names = solution.problem.field_names, truth.problem.field_names
    if len(truth_names) == len(own_names) == 1 and names[0] in own_names:
        names = truth_names
    for name in names:
        if name not in (*truth_names, *truth.problem.definitions):
            raise ValueError(
                f"truth has no field or definition {name!r}; its fields are {', '.join(truth_names)}. "
                "Use the same names in both problems, or select a common one with field=."
            )
    return truth.evaluate_formulas(names, coordinates)


@use_default_torch_state
def error(
    solution: Field,
    truth: TruthOrData,
    points: int | None = None,
    time_points: int | None = None,
    *,
    field: str | None = None,
) -> float:
    """Measure the relative error that `tol` bounds: the largest of the fields' own relative errors.

    The error of a field is the rms of `solution - truth` over a uniform grid, divided by the rms or the range of
    `truth`, whichever is smaller and not zero. The grid includes the boundary, and spans the times from 0 to
    `solution.t_reached`.

    Args:
        solution: The solution to assess.
        truth: A reference solution or another solution; an exact solution as a formula or a number, or a dict of them
            by field name; or an xarray DataArray or Dataset, whose coordinates replace the uniform grid. A DataArray
            that is named after a field selects it.
        points: The number of grid points on each spatial axis. The default is 201 in 1D, 101 in 2D and 33 in 3D.
        time_points: The number of times. The default is 201 in 1D, 21 in 2D and 13 in 3D.
        field: The name of the only field or definition to assess. `truth` may then omit the other fields.

    Returns:
        The relative rms error over space and time.

    Raises:
        ValueError: If `solution` is not a field or is parametric; if `field` is unknown; if `truth` is invalid, or is
            not defined and finite on the whole grid; if `points` or `time_points` is not an integer of at least 2; or
            if the grid has more than 2**29 points.
    """
    _, curves = _compute_field_error_curves(solution, truth, points, time_points, field)
    return float(np.max(list(map(compute_rms, curves))))


def compute_error_curve(
    solution: Field, truth: TruthOrData, points: int | None = None, time_points: int | None = None
) -> tuple[Array, Array]:
    """Return the times of the test grid, and at each the largest of the fields' relative rms errors over the domain.

    The arguments, the error scales and the exceptions are those of `error`.
    """
    times, curves = _compute_field_error_curves(solution, truth, points, time_points, None)
    return times, curves.max(0)


def _compute_field_error_curves(
    solution: Field, truth: TruthOrData, points: int | None, time_points: int | None, field: str | None
) -> tuple[Array, Array]:
    """Return the times, and the relative rms errors over the domain [fields, times]. See `error` for the arguments."""
    require_field(solution)
    is_data = hasattr(truth, "dims")  # isinstance would import xarray
    truth_name = getattr(truth, "name", None) if is_data else None
    if truth_name in (*solution.problem.field_names, *solution.problem.definitions):
        if field not in (None, truth_name):
            raise ValueError(f"truth is named {truth_name!r}, but field={field!r}. Omit field, or rename truth.")
        field = truth_name
    names = select_fields(solution, field)
    for name, count in (("points", points), ("time_points", time_points)):
        if count is not None and is_data:
            raise ValueError(f"{name} does not apply to labelled data, whose own coordinates are used. Omit it.")
        if count is not None and not (isinstance(count, Integral) and count >= 2):
            raise ValueError(f"{name} must be an integer of 2 or more; got {name}={count!r:.60}.")
    if is_data:
        grid, expected = unpack_truth(solution, cast(Any, truth), names)
    else:
        grid = build_evaluation_grid(solution.problem, points, time_points)
        grid["t"] *= solution.t_reached / solution.problem.t_end
        expected = evaluate_truth(solution, to_reference_field(solution, truth, field), names, grid)
    if not all(np.isfinite(values).all() for values in expected):
        remedy = "Drop or fill those points." if is_data else "Define its value there with where(...)."
        raise ValueError(f"truth is not finite at some grid points. {remedy}")
    curves = []
    for values, true_values in zip(solution.evaluate_formulas(names, grid), expected, strict=True):
        mean_squares = ((values - true_values) ** 2).reshape(len(values), -1).mean(1)
        curves.append(np.sqrt(mean_squares) / compute_error_scale(compute_rms(true_values), float(np.ptp(true_values))))
    return grid["t"].ravel(), np.array(curves)
