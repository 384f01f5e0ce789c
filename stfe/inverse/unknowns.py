"""The unknown constants and functions of a fit as one vector of parameters, and steps that keep the problem valid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ..pde.problem import Problem
from ..util.arrays import Array
from ..util.deadline import check_deadline
from .knots import KnotGrid

VALIDITY_MARGIN = 1.4  # this multiple of a step must also be valid, so that a diffusivity falls at most 3.5-fold
BACKTRACKING_FACTOR = 0.8
MAX_BACKTRACKING_STEPS = 90


@dataclass(frozen=True)
class Unknowns:
    """The constants and functions that `fit` estimates.

    Arrays of values, scales and steps have an entry for each constant, followed by the parameters of each function.

    Attributes:
        names: The constants, followed by the functions.
        initial_problem: The problem whose constants and functions are the initial guess.
    """

    names: Sequence[str]
    initial_problem: Problem

    @classmethod
    def from_problem(cls, names: Sequence[str], problem: Problem) -> Unknowns:
        """Return the unknowns of `problem`, with the guess of each function as the spline that its parameters define.

        Raises:
            ValueError: If the problem is invalid with those splines, which have no slope limiter.
        """
        grids = cls(names, problem).grids
        functions = {name: grid.build_samples(grid.get_parameters(problem)) for name, grid in grids.items()}
        try:
            return cls(names, problem.at(**functions))
        except ValueError as error:
            raise ValueError(
                f"The spline of an unknown function may overshoot. Use a smoother guess. {error}"
            ) from None

    @cached_property
    def grids(self) -> dict[str, KnotGrid]:
        """The parametrization of each unknown function."""
        problem = self.initial_problem
        return {name: KnotGrid.from_problem(problem, name) for name in self.names if name in problem.functions}

    @property
    def constant_count(self) -> int:
        """The number of unknown constants."""
        return len(self.names) - len(self.grids)

    @cached_property
    def sizes(self) -> list[int]:
        """The number of parameters of each of `names`."""
        return [math.prod(self.grids[name].shape) if name in self.grids else 1 for name in self.names]

    @cached_property
    def slices(self) -> dict[str, slice]:
        """The indices of the parameters of each of `names`."""
        bounds = pairwise(accumulate(self.sizes, initial=0))
        return {name: slice(*pair) for name, pair in zip(self.names, bounds, strict=True)}

    def get_values(self, problem: Problem) -> Array:
        """Return the values of the parameters in `problem`."""
        constants = [problem.constants[name] for name in self.names[: self.constant_count]]
        return np.concatenate([constants, *(grid.get_parameters(problem) for grid in self.grids.values())])

    def compute_magnitudes(self, problem: Problem) -> Array:
        """Return the absolute value of each constant; for a knot, the largest of its function, or 1 for a logarithm."""
        magnitudes = np.abs(self.get_values(problem))
        for name, grid in self.grids.items():
            magnitudes[self.slices[name]] = 1 if grid.is_logarithmic else magnitudes[self.slices[name]].max()
        return magnitudes

    def compute_scales(self, problem: Problem) -> Array:
        """Return the scales that steps from `problem` are relative to.

        The scale of a parameter is its magnitude, but at least a tenth of that of its initial guess, or at least 1 if
        the guess is 0.
        """
        guess_magnitudes = self.compute_magnitudes(self.initial_problem)
        min_scales = np.where(guess_magnitudes > 0, guess_magnitudes / 10, 1)
        return np.maximum(self.compute_magnitudes(problem), min_scales)

    def build_problem(self, problem: Problem, values: Array) -> Problem | None:
        """Return `problem` with these `values`, or None if they are invalid, as a negative diffusivity is."""
        check_deadline()
        changes: dict[str, Any] = dict(zip(self.names, values[: self.constant_count].tolist(), strict=False))
        try:
            changes |= {name: grid.build_samples(values[self.slices[name]]) for name, grid in self.grids.items()}
            return problem.at(**changes)
        except ValueError:
            return None

    def apply_step(self, problem: Problem, step: Array) -> Problem | None:
        """Return `problem` after `step`, which is relative to the scales, or None if the result is invalid."""
        return self.build_problem(problem, self.get_values(problem) + step * self.compute_scales(problem))

    def shorten_step(self, problem: Problem, step: Array) -> Array:
        """Backtrack until `step` and `VALIDITY_MARGIN * step` give valid problems. Return zeros if they never do."""
        for _ in range(MAX_BACKTRACKING_STEPS):
            if self.apply_step(problem, VALIDITY_MARGIN * step) and self.apply_step(problem, step):
                return step
            step = BACKTRACKING_FACTOR * step
        return np.zeros_like(step)

    def format_values(self, problem: Problem) -> str:
        """Format the unknowns of `problem` for a message, as in "d=0.1, f from -1 to 1"."""
        ranges = {
            name: (problem.functions[name].values.min(), problem.functions[name].values.max()) for name in self.grids
        }
        constants = (f"{name}={problem.constants[name]:.7g}" for name in self.names[: self.constant_count])
        return ", ".join(
            [*constants, *(f"{name} from {low:.3g} to {high:.3g}" for name, (low, high) in ranges.items())]
        )
