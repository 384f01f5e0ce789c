"""Scattered observations of fields, validated against the domain and the time interval of a problem."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import xarray

from ..pde.problem import Problem
from ..spectral.field import Field
from ..tabulated.rounding import compute_rounding_tolerance
from ..tabulated.tables import read_table
from ..util.arrays import Array, compute_error_scale, compute_rms
from ..util.deadline import check_deadline

MAX_ROW_COUNT = 1_000_000  # of a table of observations
ROWS_PER_BLOCK = 2**15  # rows that are evaluated between two checks of the deadline


@dataclass(frozen=True)
class Observations:
    """Observed values of one or more fields at scattered points.

    An *observation* is one value of one field. Arrays [observation_count] list all observations of the first observed
    field, then those of the next. Arrays [fields] have one entry for each observed field.

    Attributes:
        coordinates: One array [row_count] for each spatial axis and for t, by name.
        values: One array [row_count] for each observed field, by name, with NaN where it was not observed.
    """

    coordinates: dict[str, Array]
    values: dict[str, Array]

    @classmethod
    def from_table(cls, samples: Any, problem: Problem) -> Observations:
        """Read a mapping of columns, a data frame or an image sequence. Other columns and empty rows are ignored.

        Coordinates that lie outside their interval by no more than their rounding error are clipped to it.

        Raises:
            ValueError: If a column is missing or invalid, or a point is outside the domain or `[0, problem.t_end]`.
        """
        intervals = dict(zip(problem.axes, problem.geometry.bounds, strict=True)) | {"t": (0.0, problem.t_end)}
        if isinstance(samples, np.ndarray) and samples.dtype.names is None:
            raise ValueError(
                f"samples must have the coordinates {', '.join(intervals)}; got a plain array. Pass a dict or a data "
                "frame of columns, or an xarray DataArray of images."
            )
        is_sequence = is_image_sequence(samples)
        if is_sequence:
            samples = _tabulate_images(samples, list(intervals), problem.field_names)
        if len(problem.field_names) == 1 and not is_sequence:
            table = read_table(samples, [*intervals, *problem.field_names], MAX_ROW_COUNT)
        else:
            table = read_table(samples, list(intervals), MAX_ROW_COUNT, nullable=problem.field_names)
        for name, (lower, upper) in intervals.items():
            column = table.columns[name]
            lower_tolerance = compute_rounding_tolerance(column, lower, upper - lower)
            upper_tolerance = compute_rounding_tolerance(column, upper, upper - lower)
            table.require_rows(
                (lower - lower_tolerance <= column) & (column <= upper + upper_tolerance),
                name,
                f"lies outside [{lower:.9g}, {upper:.9g}]",
                "Remove these rows, convert them to the problem's units, or extend its domain or t_end.",
            )
        coordinates = {name: table.columns[name].clip(*interval) for name, interval in intervals.items()}
        values = {name: table.columns[name] for name in problem.field_names if name in table.columns}
        return cls(coordinates, _remove_unobserved_fields(values))

    def __len__(self) -> int:
        return len(self.u)

    @cached_property
    def u(self) -> Array:
        """The observed values [observation_count]."""
        return self.gather(self.values)

    @cached_property
    def counts(self) -> NDArray[np.intp]:
        """The number of observations of each field [fields]."""
        return np.array([np.count_nonzero(~np.isnan(column)) for column in self.values.values()])

    @cached_property
    def error_scales(self) -> Array:
        """The scales [fields] that a tolerance is relative to, computed from the observed values alone."""
        return np.array([compute_error_scale(compute_rms(u), float(np.ptp(u))) for u in self.split(self.u)])

    @property
    def t_end(self) -> float:
        """The time of the last observation."""
        return float(self.coordinates["t"].max())

    def arrange_as_images(self) -> tuple[dict[str, Array], dict[str, Array]]:
        """Return the distinct values of t and of each axis, and each field on their grid, with NaN where unobserved.

        There are no fields if that grid has more than `MAX_ROW_COUNT` points.
        """
        pairs = {name: np.unique(self.coordinates[name], return_inverse=True) for name in ("t", *self.coordinates)}
        grid = {name: nodes for name, (nodes, _) in pairs.items()}
        shape = tuple(map(len, grid.values()))
        images = {name: np.full(shape, np.nan) for name in self.values if math.prod(shape) <= MAX_ROW_COUNT}
        for name, frames in images.items():
            frames[tuple(indices for _, indices in pairs.values())] = self.values[name]
        return grid, images

    def omit_initial_values(self, field_names: Sequence[str]) -> Observations:
        """Return the observations without those of `field_names` at t = 0."""
        is_later = self.coordinates["t"] > 0
        values = self.values | {name: np.where(is_later, self.values[name], np.nan) for name in field_names}
        is_observed = np.logical_or.reduce([~np.isnan(column) for column in values.values()])
        return Observations(self.coordinates, values)._select_rows(is_observed)

    def gather(self, columns: Mapping[str, Array]) -> Array:
        """Return the entries [observation_count] of `columns`, which has an array [row_count] for each field."""
        return np.concatenate([columns[name][~np.isnan(column)] for name, column in self.values.items()])

    def split(self, array: Array) -> list[Array]:
        """Return the part of `array` [observation_count, ...] that belongs to each field."""
        return np.split(array, self.counts.cumsum()[:-1])

    def compute_norms(self, array: Array) -> Array:
        """Return the Euclidean norm [fields, ...] of each field's part of `array` [observation_count, ...]."""
        return np.array([np.linalg.norm(part, axis=0) for part in self.split(array)])

    def select_field(self, name: str) -> Observations:
        """Return the observations of the field `name`."""
        return Observations(self.coordinates, {name: self.values[name]})._select_rows(~np.isnan(self.values[name]))

    def select_until(self, t: float) -> Observations:
        """Return the observations at times up to and including `t`."""
        return self._select_rows(self.coordinates["t"] <= t)

    def compute_residual(self, field: Field) -> Array:
        """Return `field` minus the observed values."""
        return self.evaluate(field) - self.u

    def evaluate(self, field: Field) -> Array:
        """Return `field` at each observation, and check the deadline before each `ROWS_PER_BLOCK` rows."""
        blocks = []
        for start in range(0, len(self.coordinates["t"]), ROWS_PER_BLOCK):
            check_deadline()
            rows = slice(start, start + ROWS_PER_BLOCK)
            blocks.append(evaluate_fields(field, {name: column[rows] for name, column in self.coordinates.items()}))
        return self.gather({name: np.concatenate([block[name] for block in blocks]) for name in self.values})

    def _select_rows(self, is_selected: NDArray[np.bool_]) -> Observations:
        coordinates = {name: column[is_selected] for name, column in self.coordinates.items()}
        values = {name: column[is_selected] for name, column in self.values.items()}
        return Observations(coordinates, _remove_unobserved_fields(values))


def is_image_sequence(samples: Any) -> bool:
    """Return whether `samples` is an xarray DataArray, or a Dataset other than a table with the columns x and t."""
    return hasattr(samples, "dims") and not {"x", "t"} <= {
        str(name).lower() for name in getattr(samples, "data_vars", ())
    }


def _tabulate_images(images: Any, coordinate_names: Sequence[str], field_names: Sequence[str]) -> dict[str, Any]:
    """Return the coordinates and the fields of a DataArray or a Dataset, as columns of equal shape."""
    if isinstance(images, xarray.DataArray):
        if len(field_names) > 1 and images.name not in field_names:
            raise ValueError(
                f"samples is a DataArray named {images.name!r}, and the fields are {', '.join(field_names)}. "
                f"Name it after its field, as in samples.rename({field_names[0]!r}), or pass a Dataset."
            )
        images = images.to_dataset(name=images.name if len(field_names) > 1 else field_names[0])
    observed_names = [name for name in field_names if name in images.data_vars]
    if not observed_names:
        raise ValueError(
            f"samples has none of the variables {', '.join(field_names)}; it has "
            f"{', '.join(map(str, images.data_vars)) or 'none'}. Rename them after the fields."
        )
    if missing_names := [name for name in coordinate_names if name not in images.variables]:
        raise ValueError(
            f"samples has no coordinate {missing_names[0]!r}. It requires {', '.join(coordinate_names)}, and has "
            f"{', '.join(map(str, images.coords)) or 'none'}. Set them with rename or assign_coords."
        )
    spanned_dims = {dim for name in coordinate_names for dim in images[name].dims}
    for dim, size in images[observed_names].sizes.items():
        if dim not in spanned_dims and size > 1:
            raise ValueError(
                f"samples has the dimension {dim!r}, and the problem has only {', '.join(coordinate_names)}. "
                "Select one index of it with isel, or average over it."
            )
    names = [*observed_names, *coordinate_names]
    return {
        name: array.values
        for name, array in zip(names, xarray.broadcast(*(images[name] for name in names)), strict=True)
    }


def evaluate_fields(field: Field, coordinates: Mapping[str, Array]) -> dict[str, Array]:
    """Return the values at `coordinates` by field name, also if there is only one field."""
    names, values = field.problem.field_names, field(**coordinates)
    return values if len(names) > 1 else {names[0]: values}


def _remove_unobserved_fields(values: Mapping[str, Array]) -> dict[str, Array]:
    return {name: column for name, column in values.items() if not np.isnan(column).all()}
