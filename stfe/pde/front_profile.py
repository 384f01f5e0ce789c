"""The shape of a solution at a front of degenerate diffusion.

The *pressure* (u − floor)^p is smooth up to a front, where p is the power of u − floor in the diffusivity.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..symbolic.jets import JetLayout, compose
from ..symbolic.variables import MAX_DERIVATIVE_ORDER

MIN_BASE = 1e-30  # keeps negative powers finite


class FrontProfile(NamedTuple):
    """The behaviour u − floor ∝ distance^exponent behind a front, ahead of which u equals `floor`.

    The exponent is 1/p. The argument `width` of the methods is a typical value of u − floor.
    """

    floor: float
    exponent: float

    def apply(self, w: Tensor, width: float, layout: JetLayout) -> Tensor:
        """Return the jets of floor + width · max((w − floor) / width, 0)^exponent, for the jets `w`."""
        z = torch.cat([w[:1] - self.floor, w[1:]]) / width
        base, is_behind = z[0].clamp(min=MIN_BASE), z[0] > 0
        if self.exponent != 1:
            factors = (math.prod(self.exponent - k for k in range(order)) for order in range(MAX_DERIVATIVE_ORDER + 1))
            z = compose(z, [factor * base ** (self.exponent - order) for order, factor in enumerate(factors)], layout)
        u = torch.where(is_behind, width * z, 0)
        return torch.cat([u[:1] + self.floor, u[1:]])

    def compute_pressure_factor(self, u: Tensor, width: float) -> Tensor:
        """Return the ratio of the pressure to u − floor, or 1 if p ≤ 1. It bounds a residual near a steep front."""
        return ((u - self.floor) / width).clamp(min=MIN_BASE) ** max(1 / self.exponent - 1, 0)
