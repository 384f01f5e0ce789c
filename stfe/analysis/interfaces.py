"""The interfaces of a layered medium: the planes on which a coefficient in a `Flux` may jump."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..pde.fluxes import Flux
from ..pde.problem import Problem
from .breakpoints import find_breakpoints, merge_close_edges

MAX_INTERFACE_COUNT = 64  # along one axis
SIDE_OFFSET_ULPS = 32  # one-sided limits are taken at this distance, in units in the last place of a coordinate


@dataclass(frozen=True)
class Interfaces:
    """The planes across which `flux` must be continuous, although its coefficients are not.

    Attributes:
        flux: The flux, whose axis is normal to the planes.
        positions: The coordinate of each plane. The two faces of a periodic axis form one, at the lower bound.
        bounds: The interval of the axis.
    """

    flux: Flux
    positions: tuple[float, ...]
    bounds: tuple[float, float]

    def compute_side_positions(self, side: int) -> Tensor:
        """Return the coordinates [interfaces] just below (0) or just above (1) the planes."""
        lower, upper = self.bounds
        offset = SIDE_OFFSET_ULPS * np.spacing(max(abs(lower), abs(upper)))
        positions = torch.tensor(self.positions, dtype=torch.float64)
        return positions + offset if side else positions.where(positions > lower, upper) - offset


def find_interfaces(problem: Problem) -> tuple[Interfaces, ...]:
    """Return the interfaces of each flux of `problem` that has any within the domain.

    Raises:
        ValueError: If there are more than `MAX_INTERFACE_COUNT` along an axis.
    """
    results = []
    for flux in problem.operator.fluxes:
        lower, upper = bounds = problem.geometry.bounds[flux.axis]
        breakpoints = find_breakpoints([flux.formula], problem.axes[flux.axis], lower, upper)
        edges = merge_close_edges([lower, *breakpoints, upper])
        if len(edges) - 2 > MAX_INTERFACE_COUNT:
            raise ValueError(
                f"A coefficient under a derivative has {len(edges) - 2} breakpoints along {problem.axes[flux.axis]}; "
                f"the limit is {MAX_INTERFACE_COUNT}. Use fewer layers."
            )
        if positions := tuple(edges[0 if problem.geometry.is_periodic(flux.axis) else 1 : -1]):
            results.append(Interfaces(flux, positions, bounds))
    return tuple(results)
