"""The options that figures, animations and explorers share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import Colormap

from ..pde.validation import validate_finite_number
from ..spectral.error_measures import select_fields
from ..spectral.field import TEST_GRID_SIZES, Field
from ..spectral.query import check_query_size
from ..util.arrays import Array
from .style import choose_field_colours

type ColourMaps = str | Colormap | Mapping[str, str | Colormap] | None
type Limits = Sequence[float] | Mapping[str, Sequence[float]] | None


@dataclass(frozen=True)
class PlotOptions:
    """What a figure shows, and on which scales. `stfe.plot` describes the attributes."""

    field: str | None = None
    cmap: ColourMaps = None
    limits: Limits = None
    resolution: int | None = None

    def __post_init__(self) -> None:
        if self.resolution is not None and not (isinstance(self.resolution, Integral) and self.resolution >= 2):
            raise ValueError(f"resolution must be an integer of 2 or more; got resolution={self.resolution!r:.60}.")
        for cmap in _list_entries(self.cmap):
            if not (isinstance(cmap, Colormap) or (isinstance(cmap, str) and cmap in matplotlib.colormaps)):
                raise ValueError(f"cmap must be a Matplotlib colour map or its name, such as 'gray'; got {cmap!r:.60}.")
        for limits in _list_entries(self.limits):
            bounds = limits if hasattr(limits, "__iter__") else ()
            numbers = [validate_finite_number(bound, "Each of limits") for bound in bounds]
            if len(numbers) != 2 or numbers[0] >= numbers[1]:
                raise ValueError(f"limits must be a pair (lower, upper) with lower < upper; got {limits!r:.60}.")

    def select_names(self, solution: Field) -> tuple[str, ...]:
        """Return the fields or the definition to show. Raise ValueError if an option has a name that is unknown."""
        known_names = (*solution.problem.field_names, *solution.problem.definitions)
        for label, option in (("cmap", self.cmap), ("limits", self.limits)):
            if isinstance(option, Mapping) and not set(option) <= set(known_names):
                raise ValueError(
                    f"{label} has the keys {', '.join(map(str, option))}. Use names of fields or definitions: "
                    f"{', '.join(known_names)}."
                )
        return select_fields(solution, self.field)

    def build_grid(self, solution: Field) -> dict[str, Array]:
        """Return the one-dimensional coordinates of each spatial axis."""
        problem = solution.problem
        point_count = self.resolution or TEST_GRID_SIZES[problem.dim][0]
        check_query_size((point_count,) * min(problem.dim, 2))  # a panel shows at most one plane
        bounds = zip(problem.axes, problem.geometry.bounds, strict=True)
        return {axis: np.linspace(lower, upper, point_count) for axis, (lower, upper) in bounds}

    def get_limits(self, name: str) -> Sequence[float] | None:
        """Return the limits of the values of `name`, or None if they are to fit those values."""
        return _get_entry(self.limits, name)

    def choose_colours(self, name: str, values: Array) -> dict[str, Any]:
        """Return the `imshow` options for the `values` of `name`."""
        return choose_field_colours(values, _get_entry(self.cmap, name), self.get_limits(name))


def _list_entries(option: Any) -> list[Any]:
    entries = option.values() if isinstance(option, Mapping) else [option]
    return [entry for entry in entries if entry is not None]


def _get_entry(option: Any, name: str) -> Any:
    return option.get(name) if isinstance(option, Mapping) else option


DEFAULT_OPTIONS = PlotOptions()
