"""Tabulated functions for formulas: the spline through samples, evaluated by torch so that autograd applies."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy  # loads its slow parts on first use
import torch
from torch import Tensor

from ..symbolic.intervals import Interval
from ..util.arrays import Array
from .interpolation import Axis
from .samples import Samples

MAX_KNOT_COUNTS = (1_000_000, 300_000, 75_000)  # by the number of arguments d: each knot has 4**d coefficients
LEADING_ARGUMENTS = ("x", "y", "z", "t")  # other arguments follow these, in alphabetical order
POWER_COUNT = 4  # of a cubic

type Orders = tuple[int, ...]  # the order of the derivative with respect to each argument


class SplineFunction:
    """The `TabulatedFunction` that interpolates `samples`.

    Beyond the first and the last knot of an argument it continues along its tangent, unless that argument is periodic.

    Args:
        name: The name by which formulas call it.
        samples: Its values. Each coordinate is an argument.
        periodic_intervals: The interval of each periodic axis of the domain, by name. An argument of that name is
            periodic if the samples cover one period, and have equal values where they include both of its ends.

    Attributes:
        axes: The interpolation nodes of each argument.

    Raises:
        ValueError: If the samples have too many coordinates, or too few or too many knots.
    """

    def __init__(self, name: str, samples: Samples, periodic_intervals: Mapping[str, Sequence[float]]) -> None:
        names, shape = list(samples.coordinates), samples.values.shape
        if len(shape) > len(MAX_KNOT_COUNTS) or min(shape) < 2 or math.prod(shape) > MAX_KNOT_COUNTS[len(shape) - 1]:
            raise ValueError(
                f"{samples!r} must have 1, 2 or 3 coordinates, at least 2 knots along each, and at most "
                "{:,}, {:,} or {:,} knots in all.".format(*MAX_KNOT_COUNTS)
            )
        self.name = name
        leading_names = [name for name in LEADING_ARGUMENTS if name in names]
        self.argument_names = (*leading_names, *(name for name in names if name not in leading_names))
        self.axes = [samples.build_function_axis(name, periodic_intervals.get(name)) for name in self.argument_names]
        self._coefficients = _compute_power_coefficients(samples.interpolate_on(self.axes), self.axes)
        self._slope_bounds: dict[tuple[int, Orders], Array] = {}
        self._tensors: dict[tuple[Orders, torch.device, torch.dtype], tuple[Tensor, list[Tensor]]] = {}

    def evaluate(self, arguments: Sequence[Tensor], orders: Orders) -> Tensor:
        """Return the derivative of the given `orders`, in the broadcast shape of `arguments`."""
        arguments = torch.broadcast_tensors(*arguments)
        coefficients, axis_nodes = self._get_tensors(orders, arguments[0])
        cells, offsets = [], []
        for axis, nodes, argument in zip(self.axes, axis_nodes, arguments, strict=True):
            x = _wrap_periodically(argument, axis).reshape(-1)
            cells.append(torch.searchsorted(nodes[1:], x.detach().contiguous(), right=True))
            offsets.append(x - nodes[cells[-1]])
        index: tuple[Any, ...] = ..., *cells
        values = coefficients[index]
        for offset in offsets:  # Horner's method
            *lower_terms, values = values.unbind()
            for term in reversed(lower_terms):
                values = torch.addcmul(term, values, offset)
        return values.reshape(arguments[0].shape)

    def compute_bounds(self, intervals: Sequence[Interval], orders: Orders) -> Interval:
        """Return the value at the centre of each box, minus and plus the total variation from there to its faces."""
        centres = [(lower + upper) / 2 for lower, upper in intervals]
        radius = torch.zeros(())
        for index, (axis, interval, centre) in enumerate(zip(self.axes, intervals, centres, strict=True)):
            lower, upper, middle = (self._accumulate_variation(index, x, orders) for x in (*interval, centre))
            radius = radius + torch.maximum(middle - lower, upper - middle)
            if len(self.axes) > 1 and not axis.period:  # the slopes along other axes are unbounded beyond the knots
                radius = radius.where((interval[0] >= axis.nodes[0]) & (interval[1] <= axis.nodes[-1]), math.inf)
        values = self.evaluate(centres, orders)
        return values - radius, values + radius

    def _accumulate_variation(self, index: int, x: Tensor, orders: Orders) -> Tensor:
        """Return an antiderivative at `x` of an upper bound on the absolute slope along the argument `index`."""
        axis = self.axes[index]
        if (index, orders) not in self._slope_bounds:
            self._slope_bounds[index, orders] = self._bound_slopes(index, orders)
        slopes = self._slope_bounds[index, orders]
        variations = np.r_[0, np.cumsum(slopes[1:-1] * np.diff(axis.nodes))]
        wrapped = _wrap_periodically(x, axis)
        variation = torch.as_tensor(np.interp(wrapped.numpy(), axis.nodes, variations))
        if axis.period:
            return variation + (x - wrapped) * (np.ptp(variations[axis.period]) / np.ptp(axis.nodes[axis.period]))
        return variation + slopes[0] * (x - axis.nodes[0]).clamp(max=0) + slopes[-1] * (x - axis.nodes[-1]).clamp(min=0)

    def _bound_slopes(self, index: int, orders: Orders) -> Array:
        """Return for each cell of the argument `index` a bound on the slope, along it, of the derivative `orders`."""
        bounds = np.abs(self._differentiate((*orders[:index], orders[index] + 1, *orders[index + 1 :])))
        for widths in np.ix_(*(np.r_[0, np.diff(axis.nodes), 0] for axis in self.axes)):
            bounds = sum((term * widths**power for power, term in enumerate(bounds)), np.zeros(()))
        return np.asarray(bounds.max(tuple(other for other in range(bounds.ndim) if other != index)))

    def _differentiate(self, orders: Orders) -> Array:
        """Return the power coefficients of the derivative of the given `orders`."""
        coefficients = self._coefficients
        for index, order in enumerate(orders):
            coefficients = np.polynomial.polynomial.polyder(coefficients, order, axis=index)
        return coefficients

    def _get_tensors(self, orders: Orders, prototype: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the power coefficients and the origin of each cell, with the device and the dtype of `prototype`."""
        key = orders, prototype.device, prototype.dtype
        if key not in self._tensors:
            # The last knot belongs to the cell before it, which has the second derivative of the samples.
            origins = [
                np.r_[axis.nodes[0], axis.nodes[:-1], np.nextafter(axis.nodes[-1], np.inf)] for axis in self.axes
            ]
            coefficients, *nodes = (prototype.new_tensor(array) for array in (self._differentiate(orders), *origins))
            self._tensors[key] = coefficients, nodes
        return self._tensors[key]


def _wrap_periodically(x: Tensor, axis: Axis) -> Tensor:
    """Return `x` reduced to one period of `axis`, or `x` itself if the axis is not periodic."""
    if not axis.period:
        return x
    lower, upper = axis.nodes[axis.period][[0, -1]].tolist()
    return x - (upper - lower) * ((x - lower) / (upper - lower)).floor()


def _compute_power_coefficients(spline: scipy.interpolate.NdBSpline, axes: Sequence[Axis]) -> Array:
    """Return the Taylor coefficients [*powers, *cells] of `spline` at the lower end of each cell.

    An axis has one cell more than nodes. Its first and last cell are unbounded, and hold the tangent at the end node.
    """
    coefficients = spline.c
    for index, (axis, knots, degree) in enumerate(zip(axes, spline.t, spline.k, strict=True)):
        line_spline = scipy.interpolate.BSpline(knots, coefficients, degree, axis=2 * index)
        origins = np.r_[axis.nodes[0], axis.nodes]
        terms = [line_spline(origins, power) / math.factorial(power) for power in range(POWER_COUNT)]
        for term in terms[2:]:
            np.moveaxis(term, 2 * index, 0)[[0, -1]] = 0
        coefficients = np.stack(terms, index)
    return np.asarray(coefficients)
