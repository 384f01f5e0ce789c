"""The penalty on unknown functions: a roughness penalty, whose weight is chosen by the marginal likelihood.

The penalty is the logarithm of a Gaussian prior, so the standard errors are those of the posterior. They include the
bias of the smoothing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import scipy
from numpy.typing import NDArray

from ..pde.problem import Problem
from ..util.arrays import Array
from .linearization import LinearizedFit, Penalty
from .unknowns import Unknowns

PRIOR_STD = 3.0  # of a knot about its initial guess, relative to its scale: it only bounds the knots without data
WEIGHT_EXPONENTS = np.arange(-8, 4.01, 0.05)  # the candidate weights, as powers of 10 times a natural weight
DEVIANCE_MARGIN = 1.0  # the smallest weight within this of the best is used: one standard error less smoothing
SWEEP_COUNT = 3  # of the coordinate search, if several functions are unknown
MAX_NULL_EFFECT = 1e-3  # of a polynomial on the residual, relative to that of its knots if they did not cancel
RELATIVE_ROUNDING_ERROR = 1e-12


@dataclass(frozen=True)
class FunctionSmoother:
    """Adds the penalty to the linearized fit at `problem`.

    Attributes:
        is_reached: For each unknown function, the result of `KnotGrid.find_reached_knots`.
    """

    unknowns: Unknowns
    problem: Problem
    is_reached: Mapping[str, NDArray[np.bool_]]

    def build_linearization(self, residual: Array, jacobian: Array, min_noise: float = 0.0) -> LinearizedFit:
        """Return the penalized problem for the weighted `residual` and its `jacobian` in the scaled parameters.

        `min_noise` is the norm of the solver's error, which does not average out and would make a function rough.
        """
        unknowns = self.unknowns
        scales = unknowns.compute_scales(self.problem)
        values = unknowns.get_values(self.problem) / scales
        offsets = values - unknowns.get_values(unknowns.initial_problem) / scales
        identity = np.eye(len(values))
        factor = np.linalg.qr(np.column_stack([jacobian, residual]), mode="r")  # the same problem in few rows
        compressed = LinearizedFit(factor[:, -1], factor[:, :-1])
        max_norm = np.linalg.norm(jacobian, axis=0).max() or 1.0
        degrees_of_freedom = len(residual) - compressed.identifiable_basis.shape[1]
        noise = float(np.linalg.norm(compressed.remaining_residual) / np.sqrt(degrees_of_freedom))
        noise = max(noise, min_noise, RELATIVE_ROUNDING_ERROR * max_norm)

        groups, null_rows = _find_confounded_unknowns(compressed, list(unknowns.slices.values()))
        prior_rows = noise / PRIOR_STD * identity[unknowns.constant_count :]
        gauge_rows = [
            max_norm * self._find_null_polynomials(name, compressed.jacobian) @ identity[unknowns.slices[name]]
            for name in unknowns.grids
        ]
        guess_rows = np.vstack([prior_rows, *gauge_rows])
        fixed = Penalty(
            np.r_[guess_rows @ offsets, np.zeros(len(null_rows))], np.vstack([guess_rows, null_rows]), groups
        )
        differences = [
            grid.difference_matrix @ identity[unknowns.slices[name]] for name, grid in unknowns.grids.items()
        ]
        rows = np.vstack(_weight_differences(compressed, fixed, differences, values, noise))
        penalty = Penalty(np.r_[fixed.residual, rows @ values], np.vstack([fixed.jacobian, rows]), groups)
        return LinearizedFit(residual, jacobian, penalty)

    def _find_null_polynomials(self, name: str, jacobian: Array) -> Array:
        """Return the polynomials without an effect, as orthonormal rows [count, knots] over the reached knots.

        An example is the additive constant of a potential. The penalty does not determine these either.
        """
        columns = jacobian[:, self.unknowns.slices[name]]
        norms = np.linalg.norm(columns, axis=0)
        if not norms.any():
            return np.zeros((0, len(norms)))
        polynomials = scipy.linalg.null_space(self.unknowns.grids[name].difference_matrix)
        polynomials = polynomials @ np.linalg.pinv(np.linalg.qr(norms[:, None] * polynomials, mode="r"))
        _, effects, combinations = np.linalg.svd(columns @ polynomials, full_matrices=False)
        null_polynomials = polynomials @ combinations[effects < MAX_NULL_EFFECT].T
        return np.asarray(scipy.linalg.orth(self.is_reached[name][:, None] * null_polynomials).T)


def _find_confounded_unknowns(fit: LinearizedFit, slices: Sequence[slice]) -> tuple[list[list[int]], Array]:
    """Return the groups of unknowns that can compensate each other, and penalty rows against steps that do so.

    Each unknown has the columns `slices[i]`, and is represented by an orthonormal basis of their span.
    """
    blocks, coordinates = [], []
    for columns in (fit.jacobian[:, item] for item in slices):
        is_constant_or_zero = columns.shape[1] == 1 or not columns.any()
        block = (
            columns[:, :1] if is_constant_or_zero else columns @ LinearizedFit(fit.residual, columns).identifiable_basis
        )
        blocks.append(block)
        coordinates.append((block / (np.linalg.norm(block[:, 0]) or 1)).T @ columns)
    joint_fit = LinearizedFit(fit.residual, np.hstack(blocks))
    owners = np.arange(len(blocks)).repeat([block.shape[1] for block in blocks])
    groups: list[list[int]] = []
    for group in (set(owners[indices].tolist()) for indices in joint_fit.non_identifiable_groups):
        overlapping = [other for other in groups if group & set(other)]
        groups = [*(other for other in groups if other not in overlapping), sorted(group.union(*overlapping))]
    return groups, joint_fit.null_space_projector @ scipy.linalg.block_diag(*coordinates)


def _weight_differences(
    fit: LinearizedFit, fixed: Penalty, differences: Sequence[Array], values: Array, noise: float
) -> list[Array]:
    """Return each matrix of `differences` times its weight, which a coordinate search finds.

    Args:
        fit: The problem without a penalty.
        fixed: The part of the penalty that has no weight to choose.
        differences: For each function, the matrix [differences, parameters] of its roughness.
        values: The current parameters.
        noise: The standard deviation of an entry of the residual.
    """
    base = np.column_stack([np.vstack([fit.jacobian, fixed.jacobian]), np.r_[fit.residual, fixed.residual]])
    spectra = [scipy.linalg.svdvals(matrix) for matrix in differences]
    blocks = [np.column_stack([matrix, matrix @ values]) for matrix in differences]
    # At the natural weight, the smoothest function that is penalized has the standard deviation 1.
    natural_weights = [noise / spectrum[spectrum > RELATIVE_ROUNDING_ERROR * spectrum[0]].min() for spectrum in spectra]

    def compute_deviance(weights: Sequence[float]) -> float:
        """Return -2 times the logarithm of the marginal likelihood, up to a constant."""
        matrix = np.vstack([base, *(weight * block for weight, block in zip(weights, blocks, strict=True))])
        *diagonal, residual_norm = np.abs(np.linalg.qr(matrix / noise, mode="r").diagonal())
        prior_terms = (
            np.log((weight * spectrum / noise) ** 2 + PRIOR_STD**-2).sum()
            for weight, spectrum in zip(weights, spectra, strict=True)
        )
        return float(residual_norm**2 + 2 * np.log(np.maximum(diagonal, 1e-6)).sum() - sum(prior_terms))

    weights = list(natural_weights)
    for _ in range(SWEEP_COUNT if len(weights) > 1 else 1):
        for index, natural_weight in enumerate(natural_weights):
            candidates = natural_weight * 10**WEIGHT_EXPONENTS
            deviances = np.array(
                [compute_deviance([*weights[:index], item, *weights[index + 1 :]]) for item in candidates]
            )
            weights[index] = candidates[np.argmax(deviances < deviances.min() + DEVIANCE_MARGIN)]
    return [weight * matrix for weight, matrix in zip(weights, differences, strict=True)]
