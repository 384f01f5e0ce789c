"""The linearized least-squares problem of a fit: the Gauss–Newton step, standard errors and identifiability."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.csgraph import connected_components

from ..util.arrays import Array

SINGULAR_VALUE_CUTOFF = 3e-3  # of the Jacobian with unit columns: directions at or below it are non-identifiable
PENALIZED_CUTOFF = 1e-12  # the same with a penalty, which determines every direction that has an effect
MIN_RELATIVE_COLUMN_NORM = 1e-9  # of the largest norm: a smaller column of the Jacobian is treated as zero
MIN_PROJECTOR_ENTRY = 1e-3  # a larger entry of the null-space projector puts two constants in the same group


class _Subspaces(NamedTuple):
    """The identifiable and the non-identifiable directions in the space of the parameters."""

    identifiable_basis: Array
    null_space_projector: Array


class Penalty(NamedTuple):
    """Further rows of a least-squares problem, which express prior knowledge with the variance of the other rows.

    Attributes:
        residual: [penalty_row_count].
        jacobian: [penalty_row_count, parameter_count].
        non_identifiable_groups: Groups of indices of unknowns that only the penalty tells apart.
    """

    residual: Array
    jacobian: Array
    non_identifiable_groups: list[list[int]]


@dataclass(frozen=True)
class LinearizedFit:
    """The problem of minimizing `‖residual + jacobian @ step‖`, solved by a truncated singular value decomposition.

    Attributes:
        residual: [row_count].
        jacobian: The derivatives of `residual` with respect to the parameters, [row_count, parameter_count].
        penalty: Further rows of both, if functions are unknown.
    """

    residual: Array
    jacobian: Array
    penalty: Penalty | None = None

    @cached_property
    def _penalty(self) -> Penalty:
        return self.penalty or Penalty(self.residual[:0], self.jacobian[:0], [])

    @cached_property
    def _subspaces(self) -> _Subspaces:
        matrix = np.vstack([self.jacobian, self._penalty.jacobian])
        column_norms = np.linalg.norm(matrix, axis=0)
        min_norm = MIN_RELATIVE_COLUMN_NORM * np.linalg.norm(self.jacobian, axis=0).max()
        column_norms[column_norms <= min_norm] = np.inf
        _, singular_values, right_vectors = np.linalg.svd(matrix / column_norms, full_matrices=False)
        is_identifiable = singular_values > (PENALIZED_CUTOFF if self.penalty else SINGULAR_VALUE_CUTOFF)
        basis = right_vectors[is_identifiable].T / singular_values[is_identifiable] / column_norms[:, None]
        projector = right_vectors[~is_identifiable].T @ right_vectors[~is_identifiable]
        return _Subspaces(basis, projector)

    @property
    def identifiable_basis(self) -> Array:
        """Directions [parameter_count, rank] that the Jacobian, with the penalty, maps to orthonormal vectors."""
        return self._subspaces.identifiable_basis

    @property
    def null_space_projector(self) -> Array:
        """The projector on the other directions, for the Jacobian with unit columns."""
        return self._subspaces.null_space_projector

    def compute_step(self, ridge: float = 0.0) -> Array:
        """Return the Gauss–Newton step in the identifiable subspace, with the Tikhonov penalty `‖ridge * step‖²`.

        The penalty damps the directions in which a unit step changes the residual by less than `ridge`.
        """
        basis, penalty = self.identifiable_basis, self._penalty
        matrix = np.vstack([self.jacobian @ basis, penalty.jacobian @ basis, ridge * basis])
        target = np.r_[-self.residual, -penalty.residual, np.zeros(len(basis))]
        return basis @ np.linalg.lstsq(matrix, target)[0]

    def compute_residual_change(self, step: Array) -> float:
        """Return the norm of the predicted change of the residual and of the penalty under `step`."""
        return float(np.linalg.norm(np.r_[self.jacobian @ step, self._penalty.jacobian @ step]))

    def compute_penalty_norm(self, step: Array) -> float:
        """Return the norm of the penalty after `step`."""
        return float(np.linalg.norm(self._penalty.residual + self._penalty.jacobian @ step))

    def fix_parameters(self, is_fixed: NDArray[np.bool_], step: Array) -> LinearizedFit:
        """Return the problem in the other parameters, after those with `is_fixed` have taken their part of `step`."""

        def eliminate_columns(residual: Array, jacobian: Array) -> tuple[Array, Array]:
            return residual + jacobian[:, is_fixed] @ step[is_fixed], jacobian[:, ~is_fixed]

        penalty = self.penalty and Penalty(*eliminate_columns(*self.penalty[:2]), [])
        return LinearizedFit(*eliminate_columns(self.residual, self.jacobian), penalty)

    @property
    def remaining_residual(self) -> Array:
        """The predicted residual [row_count] after the Gauss–Newton step."""
        return self.residual + self.jacobian @ self.compute_step()

    @property
    def leverages(self) -> Array:
        """The degrees of freedom [row_count] that the fit takes from each row: the diagonal of the hat matrix."""
        return np.square(self.jacobian @ self.identifiable_basis).sum(axis=1)

    @property
    def influence(self) -> Array:
        """The derivatives [row_count, parameter_count] of the Gauss–Newton step with respect to `-residual`."""
        return self.jacobian @ self.identifiable_basis @ self.identifiable_basis.T

    @property
    def unit_penalty_errors(self) -> Array:
        """The part [parameter_count] of the posterior standard deviations that is due to the prior, for unit noise."""
        return np.linalg.norm(self._penalty.jacobian @ self.identifiable_basis @ self.identifiable_basis.T, axis=0)

    @property
    def non_identifiable_groups(self) -> list[list[int]]:
        """Groups of indices of unknowns that can change together without changing the residual."""
        if self.penalty:
            return self.penalty.non_identifiable_groups
        is_coupled = np.abs(self.null_space_projector) > MIN_PROJECTOR_ENTRY
        is_non_identifiable = is_coupled.diagonal()
        component_count, labels = connected_components(is_coupled)
        groups = (np.flatnonzero((labels == label) & is_non_identifiable).tolist() for label in range(component_count))
        return [group for group in groups if group]
