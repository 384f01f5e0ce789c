"""An initial condition or a function from data: values on a grid with named coordinates, and their cubic spline."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import scipy  # loads its slow parts on first use
from numpy.typing import ArrayLike, NDArray

from ..util.arrays import Array
from .interpolation import Axis, build_limited_spline, build_not_a_knot_spline
from .rounding import compute_rounding_tolerance
from .tables import convert_to_floats, read_table

MAX_SAMPLE_COUNT = 2_200_000
LIMITED = "limited"
NOT_A_KNOT = "not-a-knot"
UNLIMITED = "unlimited"
MAX_END_GAP = 1 / 20  # of the spacing: a first or last sample within this distance counts as on the boundary
MAX_PERIODIC_MISMATCH = 1e-3  # of the data range: a larger difference across a periodic boundary is a discontinuity
DUPLICATE_TOLERANCE = 1e-13  # relative to the largest coordinate: closer coordinates differ only by rounding


class Samples:
    """Values on a rectilinear grid, for `Problem.initial` or `Problem.functions`. It may be non-uniform and unsorted.

    An initial condition must reach the boundary of the domain. On a periodic axis it may stop one spacing short.

    Args:
        values: The sample values, or an xarray DataArray, which supplies its own coordinates.
        *unnamed: Not accepted: coordinates must be passed by name.
        interpolant: "limited" is a cubic spline that is periodic on a periodic axis, with a slope limiter that
            prevents overshoot at steps. "unlimited" is that spline without the limiter, and so is linear in the values.
            "not-a-knot" is SciPy's spline, which is never periodic; file formats 1 to 3 used it.
        **coordinates: x, and y and z if the domain has them. Pass one array for each axis of `values`, in the order of
            those axes: `Samples(u, y=ys, x=xs)` has u[i, j] at (xs[j], ys[i]). Or pass one coordinate for each value,
            as from `meshgrid` or the columns of a table. The coordinates of a function may have any names.

    Attributes:
        coordinates: The ascending grid nodes of each axis, in alphabetical order of the axes.
        values: The values, with one dimension for each of `coordinates`.

    Raises:
        ValueError: If the data are not finite real numbers, the shapes do not match, a grid point is missing or
            repeated, or there are more than `MAX_SAMPLE_COUNT` samples.
    """

    def __init__(
        self, values: ArrayLike, *unnamed: object, interpolant: Any = LIMITED, **coordinates: ArrayLike
    ) -> None:
        if not isinstance(interpolant, str) or interpolant not in (LIMITED, UNLIMITED, NOT_A_KNOT):
            raise ValueError(
                f"interpolant must be {LIMITED!r}, {UNLIMITED!r} or {NOT_A_KNOT!r}; got {interpolant!r:.60}."
            )
        self.interpolant = interpolant
        if hasattr(values, "dims"):
            values, coordinates = _unpack_data_array(values, coordinates)
        if unnamed or not coordinates:
            raise ValueError("Pass the coordinates of samples by name, as in Samples(values, x=xs, y=ys).")
        value_array = _validate_finite_array(values, "values")
        if not value_array.size:
            raise ValueError("The samples are empty. Check the file or the selection that they came from.")
        if value_array.size > MAX_SAMPLE_COUNT:
            raise ValueError(
                f"There are {value_array.size:,} samples; the limit is {MAX_SAMPLE_COUNT:,}. Subsample them."
            )
        coordinate_arrays = {name: _validate_finite_array(array, name) for name, array in coordinates.items()}
        value_array, coordinate_arrays = _align_coordinates(value_array, coordinate_arrays)
        self.coordinates = {name: _find_grid_nodes(coordinate_arrays[name]) for name in sorted(coordinate_arrays)}
        shape = tuple(map(len, self.coordinates.values()))
        index = tuple(
            np.searchsorted(nodes, coordinate_arrays[name], "right") - 1 for name, nodes in self.coordinates.items()
        )
        if math.prod(shape) != value_array.size or np.bincount(np.ravel_multi_index(index, shape).ravel()).max() > 1:
            counts = " × ".join(f"{count} of {name}" for name, count in zip(self.coordinates, shape, strict=True))
            raise ValueError(
                f"The {value_array.size} samples do not fill a grid with one value for each point: "
                f"their distinct coordinates are {counts}. Drop repeated points, add missing ones, "
                "or interpolate scattered data onto a grid with scipy.interpolate.griddata."
            )
        self.values = np.empty(shape)
        self.values[index] = value_array

    @classmethod
    def from_table(cls, table: Any) -> Samples:
        """Return the samples of a table with one row for each grid point.

        Args:
            table: A data frame or a dict with the columns x (and y, z) and u. Case and surrounding whitespace in column
                names, other columns, empty rows, and a constant y or z are ignored.

        Raises:
            ValueError: If a column is missing, a cell is not a finite number, or the rows do not form a grid.
        """
        columns = read_table(table, ["x", "u"], MAX_SAMPLE_COUNT, optional=["y", "z"]).columns
        coordinates: dict[str, Any] = {
            name: column for name, column in columns.items() if name == "x" or (name != "u" and np.ptp(column))
        }
        return cls(columns["u"], **coordinates)

    @classmethod
    def from_data(cls, data: Any) -> Samples | None:
        """Convert `Samples`, the result of `to_dict` or an xarray DataArray. Return None for any other `data`."""
        if isinstance(data, Mapping) and "values" in data:
            return cls(data["values"], **{str(name): data[name] for name in data if name != "values"})
        if hasattr(data, "dims"):
            return cls(data)
        if isinstance(data, MaskedSamples):
            return data.unmasked
        return data if isinstance(data, Samples) else None

    def to_dict(self) -> dict[str, Any]:
        """Return the values and coordinates as nested lists, with the interpolant if it is not the default."""
        arrays = {"values": self.values} | self.coordinates
        data: dict[str, Any] = {name: array.tolist() for name, array in arrays.items()}
        return data if self.interpolant == LIMITED else data | {"interpolant": self.interpolant}

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Samples)
            and (self.interpolant, self.coordinates.keys()) == (other.interpolant, other.coordinates.keys())
            and all(np.array_equal(nodes, other.coordinates[name]) for name, nodes in self.coordinates.items())
            and np.array_equal(self.values, other.values, equal_nan=True)
        )

    def __repr__(self) -> str:
        counts = ", ".join(f"{name}: {len(nodes)}" for name, nodes in self.coordinates.items())
        return f"Samples({counts})" if self.interpolant == LIMITED else f"Samples({counts}, {self.interpolant})"

    def build_spline(
        self, domain: Mapping[str, Sequence[float]], periodic_axes: Collection[str]
    ) -> scipy.interpolate.NdBSpline:
        """Return the cubic spline that interpolates the samples.

        Args:
            domain: The interval of each axis.
            periodic_axes: The names of the periodic axes. On these the samples may stop one spacing before the end.

        Raises:
            ValueError: If the samples do not span `domain`, or their spacing would make the spline oscillate.
        """
        if list(self.coordinates) != list(domain):
            raise ValueError(
                f"The samples have the coordinates {', '.join(self.coordinates)}, and the domain has "
                f"{', '.join(domain)}. Name them alike, and select a single value of any other coordinate."
            )
        axes = [self._build_axis(name, domain[name][0], domain[name][1], name in periodic_axes) for name in domain]
        return self.interpolate_on(axes)

    def interpolate_on(self, axes: Sequence[Axis]) -> scipy.interpolate.NdBSpline:
        """Return the spline with the nodes `axes`, which has one entry for each coordinate, in any order."""
        values = self.values.transpose([list(self.coordinates).index(axis.name) for axis in axes])
        if self.interpolant == NOT_A_KNOT:
            return build_not_a_knot_spline(values, axes)
        return build_limited_spline(values, axes, has_limiter=self.interpolant == LIMITED)

    def build_function_axis(self, name: str, period: Sequence[float] | None) -> Axis:
        """Return the nodes of the coordinate `name`. They are periodic if they cover the interval `period`, no more."""
        nodes = self.coordinates[name]
        if period and self.interpolant != NOT_A_KNOT:
            with suppress(ValueError):  # the samples cover less
                axis = self._build_axis(name, period[0], period[1], is_periodic=True)
                if axis.period and len(set(axis.sample_indices)) == len(nodes):
                    return axis
        return Axis(name, nodes, np.arange(len(nodes)))

    def _build_axis(self, name: str, lower: float, upper: float, is_periodic: bool) -> Axis:
        """Return interpolation nodes that span [lower, upper], with the index of the sample at each."""
        nodes = self.coordinates[name]
        length = upper - lower
        indices = np.arange(len(nodes))
        spacings = np.diff(nodes)
        tolerance = MAX_END_GAP * float(spacings[[0, -1]].min()) if len(spacings) else 0.0
        if self.interpolant != NOT_A_KNOT:
            rounding_tolerance = max(compute_rounding_tolerance(nodes, boundary, length) for boundary in (lower, upper))
            tolerance = max(tolerance, min(rounding_tolerance, float(spacings.min(initial=length)) / 3))
        has_lower_gap = nodes[0] > lower + tolerance
        has_upper_gap = nodes[-1] < upper - tolerance
        has_gap = has_lower_gap or has_upper_gap
        is_inside = (lower - tolerance <= nodes) & (nodes <= upper + tolerance)
        can_wrap = is_periodic and len(nodes) > 1 and is_inside.all()
        period_gap = nodes[0] + length - nodes[-1]
        max_period_gap = (1 + MAX_END_GAP) * spacings.max(initial=0)
        if has_gap and not (can_wrap and tolerance < period_gap < max_period_gap):
            raise ValueError(
                f"The samples cover {name} from {nodes[0]:.7g} to {nodes[-1]:.7g}, and so do not span the domain's "
                f"({lower:.7g}, {upper:.7g}). Nothing is extrapolated: shrink the domain, or add samples on its "
                "boundaries (for cell centres, by np.pad with mode='edge')."
            )
        if self.interpolant == NOT_A_KNOT and has_gap:
            return _extend_periodically(name, nodes, indices, length, int(has_lower_gap), int(has_upper_gap))
        if self.interpolant == NOT_A_KNOT or not is_periodic or is_inside.sum() < 2:
            return Axis(name, nodes, indices)

        nodes, indices = nodes[is_inside], indices[is_inside]
        if nodes[0] > lower + tolerance or nodes[-1] < upper - tolerance:
            count_before = 1 if nodes[0] > lower else 0
            count_after = 2 if nodes[0] < lower else 1
            return _extend_periodically(name, nodes, indices, length, count_before, count_after)
        axis_index = list(self.coordinates).index(name)
        first_values, last_values = np.moveaxis(self.values, axis_index, 0)[indices[[0, -1]]]
        mismatch = np.abs(last_values - first_values).max()
        if len(nodes) < 3 or mismatch > MAX_PERIODIC_MISMATCH * np.ptp(self.values):
            return Axis(name, nodes, indices)
        return Axis(name, np.r_[lower, nodes[1:-1], upper], indices, slice(0, len(nodes)))


class MaskedSamples(Samples):
    """Samples whose `values` are NaN where `mask` is true. A `Problem` uses `unmasked` in their place.

    Attributes:
        unmasked: The samples with all their values.
    """

    def __init__(self, unmasked: Samples, mask: NDArray[np.bool_]) -> None:
        self.unmasked = unmasked
        self.interpolant, self.coordinates = unmasked.interpolant, unmasked.coordinates
        self.values = np.where(mask, np.nan, unmasked.values)


def _unpack_data_array(data: Any, coordinates: dict[str, ArrayLike]) -> tuple[ArrayLike, dict[str, ArrayLike]]:
    """Return the values of a DataArray, and its coordinates in the order of its dimensions."""
    if hasattr(data, "data_vars"):
        raise ValueError(f"The samples are a Dataset. Select one of {list(data.data_vars)}, as in data['u'].")
    data = data.squeeze()
    if coordinates and not set(coordinates) & set(data.dims):
        return data.values, coordinates
    known_coordinates = {str(name): data[name].values for name in data.dims if name in data.coords} | coordinates
    if unlabelled_dims := [name for name in data.dims if name not in known_coordinates]:
        raise ValueError(f"The DataArray has no coordinates for {unlabelled_dims[0]!r}. Add them with assign_coords.")
    return data.values, {name: known_coordinates[name] for name in (*data.dims, *coordinates)}


def _find_grid_nodes(coordinates: Array) -> Array:
    """Return the distinct `coordinates` in ascending order, merging those that differ only by rounding."""
    nodes = np.unique(coordinates)
    return nodes[np.diff(nodes, prepend=-np.inf) > DUPLICATE_TOLERANCE * np.abs(nodes).max(initial=0)]


def _validate_finite_array(data: ArrayLike, name: str) -> Array:
    """Return `data` as an array of finite floats. `name` identifies it in error messages."""
    try:
        array: Any = np.ma.asarray(data)
    except ValueError:
        raise ValueError(f"The samples' {name} have rows of unequal length. Pass a rectangular array.") from None
    numbers = convert_to_floats(array, name)
    if array.dtype.kind in "SU":
        raise ValueError(f"The samples' {name} must be real numbers, not {array.dtype}. Convert them first.")
    invalid_indices = np.argwhere(~np.isfinite(numbers))
    if len(invalid_indices):
        first_index = invalid_indices[0]
        position = f"in row {first_index[0]} (counting from 0)" if numbers.ndim == 1 else f"at {first_index.tolist()}"
        raise ValueError(
            f"The samples' {name} has NaN, infinite or masked entries: {len(invalid_indices)}, the first {position}. "
            "Fill them in, or drop them if they are the empty rows of a table, as Samples.from_table does."
        )
    return numbers


def _align_coordinates(values: Array, coordinates: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
    """Return `values` and `coordinates`, reshaped so that the coordinates broadcast to the shape of the values."""
    arrays = list(coordinates.values())
    vectors = [array.squeeze() for array in arrays]  # MATLAB saves a vector as a matrix
    if all(array.ndim == values.ndim for array in arrays) and _compute_broadcast_shape(arrays) == values.shape:
        return values, coordinates
    if all(nodes.shape == values.squeeze().shape == (values.size,) for nodes in vectors):
        return values.squeeze(), dict(zip(coordinates, vectors, strict=True))
    if all(nodes.ndim == 1 for nodes in vectors) and values.squeeze().shape == tuple(map(len, vectors)):
        return values.squeeze(), dict(zip(coordinates, np.ix_(*vectors), strict=True))
    shapes = ", ".join(f"{name} {array.shape}" for name, array in coordinates.items())
    raise ValueError(
        f"The samples' values have shape {values.shape}, which does not match {shapes}. Reshape them to one axis for "
        "each coordinate, and name the coordinates in the order of those axes."
    )


def _compute_broadcast_shape(arrays: list[Array]) -> tuple[int, ...] | None:
    """Return the shape to which `arrays` broadcast, or None if they are incompatible."""
    try:
        return np.broadcast_shapes(*(array.shape for array in arrays))
    except ValueError:
        return None


def _extend_periodically(
    name: str, nodes: Array, indices: NDArray[np.intp], length: float, count_before: int, count_after: int
) -> Axis:
    """Extend `nodes` with the period `length`, by `count_before` nodes below and `count_after` nodes above."""
    shifts, positions = np.divmod(np.arange(-count_before, len(nodes) + count_after), len(nodes))
    period = slice(count_before, count_before + len(nodes) + 1)
    return Axis(name, nodes[positions] + shifts * length, indices[positions], period)
