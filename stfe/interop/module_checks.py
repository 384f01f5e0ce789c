"""The properties that a module needs for its residual to determine its error, and its discontinuities in time."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..analysis.problem_analysis import get_analysis
from ..estimation.propagation import build_initial_mesh
from ..estimation.smoothness import find_discontinuities, find_discontinuity
from ..spectral.mesh import compute_lobatto_rule
from ..symbolic.total_derivatives import MixedForm
from ..symbolic.variables import UnknownVariable
from ..util.arrays import Array
from .module_field import ModuleField

TEST_POINT_COUNT = 32
LINE_COUNT = 8  # parallel lines through the first test points, on which discontinuities are searched
RELATIVE_NOISE = 1e-10  # of the largest magnitude: rounding explains a smaller difference
SHORT_INTERVAL_FRACTION = 1e-4  # of an axis: the interval on which a derivative is compared with a difference
MAX_TIME_DISCONTINUITY_COUNT = 256
TIME_SEARCH_LEVEL_COUNT = 9
TIME_RESOLUTION = 2e-11  # of t_end: the search locates a discontinuity to within this distance
# Of t_end. They cover an initial layer, and avoid the round numbers at which time windows usually meet.
INITIAL_SEARCH_EDGES = np.geomspace(1e-13, 1e-4, 4)
LATER_SEARCH_EDGES = np.r_[1e-4 * (1 - 1e-3), 1e-2, (np.arange(16) + 0.382) / 16, 1]


def validate_module(field: ModuleField) -> None:
    """Raise ValueError, naming the cause, unless the module is a smooth function of each point, and autograd agrees."""
    points = _draw_test_points(field)
    _require_pointwise(field, points)
    operator = field.problem.operator
    mixed_form = MixedForm(operator.field_count)
    order = max([2, *map(mixed_form.get_order, operator.variables)])
    _require_consistent_derivatives(field, points, "t", 1)
    for name, axis_mesh in zip(field.problem.axes, build_initial_mesh(field.problem).axis_meshes, strict=True):
        _require_consistent_derivatives(field, points, name, order)
        for lower_order in range(0, order, 2):  # each search covers two consecutive derivatives
            sample_derivatives = partial(_sample_lines, field, points[:LINE_COUNT], name, lower_order)
            min_jumps = 0.0, (0.0 if lower_order + 1 < order else math.inf)
            if (coordinate := find_discontinuity(sample_derivatives, axis_mesh.edges, min_jumps)) is not None:
                raise ValueError(
                    f"module is not smooth: it or a derivative below order {order} jumps at {name} = "
                    f"{coordinate:.4g}, as with ReLU, abs or clamp, so its residual does not determine its error. "
                    "Use smooth functions, such as Tanh, SiLU or GELU."
                )


def find_time_discontinuities(field: ModuleField) -> Array:
    """Return the ascending times at which the module or its time derivative jumps, as between time windows."""
    t_end = field.problem.t_end
    sample_derivatives = partial(_sample_lines, field, _draw_test_points(field)[:LINE_COUNT], "t", 0)
    search = partial(
        find_discontinuities,
        sample_derivatives,
        level_count=TIME_SEARCH_LEVEL_COUNT,
        max_candidate_count=2 * MAX_TIME_DISCONTINUITY_COUNT,
    )
    # In an initial layer, rounding errors can dominate the time derivative, so only jumps of the value are searched.
    initial_times = search(t_end * INITIAL_SEARCH_EDGES, (0, math.inf))
    times = np.sort(np.r_[initial_times, search(t_end * LATER_SEARCH_EDGES, (0, 0))])
    if len(times) > MAX_TIME_DISCONTINUITY_COUNT:
        raise ValueError(
            f"module is not smooth in t: it or its time derivative jumps more than {MAX_TIME_DISCONTINUITY_COUNT} "
            "times. Use smooth functions, or fewer time windows."
        )
    return times[np.diff(times, prepend=0) > 4 * TIME_RESOLUTION * t_end]


def _draw_test_points(field: ModuleField) -> Tensor:
    """Return quasi-random points [points, dim + 1] inside the domain and the time interval."""
    problem = field.problem
    sobol = torch.quasirandom.SobolEngine(problem.dim + 1, scramble=True, seed=0)
    unit_points = sobol.draw(TEST_POINT_COUNT, dtype=torch.float64)
    unit_points *= 1 - SHORT_INTERVAL_FRACTION
    return torch.column_stack(
        [problem.geometry.map_from_unit_cube(unit_points[:, :-1]), problem.t_end * unit_points[:, -1]]
    )


def _require_pointwise(field: ModuleField, points: Tensor) -> None:
    """Raise ValueError unless each output row is finite, and is a function of its input row alone."""
    subset = torch.arange(len(points) - 1, 0, -3)
    with torch.random.fork_rng([]):
        output, repeated_output, subset_output = map(field.call_module, (points, points, points[subset]))
    field.require_finite(output.T, points)
    tolerance = RELATIVE_NOISE * output.abs().amax(0)
    if not ((repeated_output - output).abs() <= tolerance).all():
        raise ValueError(
            "module is not deterministic: two calls differ, even in evaluation mode. Disable its dropout or noise."
        )
    if not ((subset_output - output[subset]).abs() <= tolerance).all():
        raise ValueError(
            "module mixes different points: an output row depends on the rest of the batch, even in evaluation mode. "
            "Replace statistics of the batch, as in batch normalization or x / x.max(), by constants."
        )


def _require_consistent_derivatives(field: ModuleField, points: Tensor, name: str, order: int) -> None:
    """Raise ValueError unless each derivative along `name`, up to `order`, integrates to the change of the previous."""
    problem = field.problem
    nodes, weights, _ = compute_lobatto_rule(4)
    length = SHORT_INTERVAL_FRACTION * float(np.ptp({**problem.domain, "t": (0, problem.t_end)}[name]))
    column = (*problem.axes, "t").index(name)
    coordinates = points[:, column] + torch.from_numpy(length * (nodes[:, None] + 1) / 2)
    samples = _sample_derivatives(field, points, name, range(order + 1), coordinates)
    changes = samples[:-1, -1] - samples[:-1, 0]
    integrals = np.einsum("dnpf,n->dpf", samples[1:], length * weights / 2)
    magnitudes = np.abs(samples).max((1, 2))
    tolerances = RELATIVE_NOISE * (magnitudes[:-1] + magnitudes[1:] * length / SHORT_INTERVAL_FRACTION)
    # The median ignores the few intervals that contain a discontinuity or an unresolved feature.
    is_inconsistent = (np.median(np.abs(changes - integrals), 1) > tolerances).any(1)
    if is_inconsistent.any():
        raise ValueError(
            f"module is not differentiable by torch.autograd: its derivative of order {is_inconsistent.argmax() + 1} "
            f"in {name} disagrees with its differences. Remove any detach, no_grad, rounding or NumPy from forward."
        )


def _sample_lines(field: ModuleField, points: Tensor, name: str, lower_order: int, coordinates: Array) -> Array:
    """Return three derivatives [3, coordinates, points, fields] on the lines along `name` through `points`."""
    orders = range(lower_order, lower_order + 3)
    samples = _sample_derivatives(field, points, name, orders, torch.from_numpy(coordinates)[:, None])
    return samples / np.array(get_analysis(field.problem).scales.field_units)


def _sample_derivatives(field: ModuleField, points: Tensor, name: str, orders: range, coordinates: Tensor) -> Array:
    """Return the derivatives [orders, copies, points, fields] along `name`, at copies of `points`.

    `coordinates` broadcasts to [copies, points], and replaces the column `name`.
    """
    copies = points.repeat(len(coordinates), 1, 1)
    copies[..., (*field.problem.axes, "t").index(name)] = coordinates
    fields = range(field.problem.operator.field_count)
    variables = [UnknownVariable(index, order * name) for order in orders for index in fields]
    values = field.evaluate_derivatives(copies.flatten(0, 1), variables)
    field.require_finite(values, copies.flatten(0, 1))
    return values.view(len(orders), len(fields), *copies.shape[:2]).movedim(1, -1).numpy()
