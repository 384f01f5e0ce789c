"""One iterate of a fit: a solution, its residual at the observations, and the standard errors of its unknowns."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..pde.problem import Problem
from ..solution import Solution
from ..util.arrays import Array, compute_error_scale, compute_rms
from .discrepancy import Discrepancy
from .linearization import LinearizedFit
from .observations import Observations, evaluate_fields

SCALE_POINT_COUNT = 2048  # random points from which the error scales of a solution are estimated
RELATIVE_ROUNDING_ERROR = 1e-16  # of a field's error scale: keeps the weight of a field with zero residual finite
MAX_REWEIGHTING_COUNT = 10  # linear fits that alternate with estimates of the noise
WEIGHT_TOLERANCE = 0.01  # relative: they stop once no weight changes by more
INITIAL_ERROR_MARGIN = (
    2.0  # a systematic residual within this multiple of the rms of `InitialErrors` may be due to them
)


class InitialErrors(NamedTuple):
    """The errors of a solution at the observations that are due to the noise of its first frame.

    Their covariance is `modes @ modes.T + draws @ draws.T`.

    Attributes:
        problem: The problem for which they were computed.
        modes: The effects [observation_count, mode_count] of the smoothest modes of the frame.
        draws: Random effects [observation_count, draw_count] of the other modes, over the square root of their number.
    """

    problem: Problem
    modes: Array
    draws: Array


class Whitening(NamedTuple):
    """A linear map of the observations, after which their errors are independent, with the variance of the first field.

    Attributes:
        row_weights: The weight [observation_count] of each observation's field.
        directions: Orthonormal directions [observation_count, count] in which the weighted errors are larger.
        factors: The factors [count] by which those directions are scaled.
    """

    row_weights: Array
    directions: Array
    factors: Array

    @classmethod
    def from_weights(cls, evaluation: Evaluation, weights: Array, noise: float) -> Whitening:
        """Return the map for the `weights` [fields], the `noise` of the first field, and the modes of a first frame."""
        row_weights = weights.repeat(evaluation.observations.counts)
        modes = evaluation.initial_errors.modes if evaluation.initial_errors else np.zeros((len(row_weights), 0))
        directions, stds, _ = np.linalg.svd(row_weights[:, None] * modes, full_matrices=False)
        return cls(row_weights, directions, noise / np.hypot(noise, stds))

    def apply_to(self, array: Array) -> Array:
        """Return the image of `array` [observation_count] or [observation_count, columns]."""
        rows = self.row_weights * array.T
        return (rows + (rows @ self.directions * (self.factors - 1)) @ self.directions.T).T


@dataclass(frozen=True)
class Evaluation:
    """A solution compared with the observations. Each quantity is in the units of its field.

    Attributes:
        residual: The solution minus the observed values, [observation_count].
        error_scales: The scales [fields] that the solution's `tol` is relative to. They can far exceed those of the
            observations.
        solver_error_norms: The estimated Euclidean norms [fields] of the solution's error at the observation points.
        initial_errors: None unless the initial condition is a noisy frame.
    """

    solution: Solution
    observations: Observations
    residual: Array
    error_scales: Array
    solver_error_norms: Array
    initial_errors: InitialErrors | None = None

    @classmethod
    def from_solution(cls, solution: Solution, observations: Observations) -> Evaluation:
        """Evaluate `solution`, and take its error from its own error estimate."""
        generator = np.random.default_rng(0)
        intervals = {**solution.problem.domain, "t": (0, solution.t_reached)}
        points = {
            name: generator.uniform(lower, upper, SCALE_POINT_COUNT) for name, (lower, upper) in intervals.items()
        }
        values = evaluate_fields(solution, points)
        error_scales = np.array(
            [compute_error_scale(compute_rms(values[name]), np.ptp(values[name])) for name in observations.values]
        )
        row_errors = np.maximum(solution.estimate_at(observations.coordinates["t"]), solution.error_estimate)
        relative_norms = observations.compute_norms(observations.gather(dict.fromkeys(observations.values, row_errors)))
        residual = observations.compute_residual(solution)
        return cls(solution, observations, residual, error_scales, error_scales * relative_norms)

    @cached_property
    def residual_norms(self) -> Array:
        """The Euclidean norm [fields] of each field's residual."""
        return self.observations.compute_norms(self.residual)

    @property
    def mean_residual_norm(self) -> float:
        """The geometric mean of `residual_norms`. The smaller it is, the larger the likelihood of the constants."""
        return self.compute_geometric_mean(self.residual_norms)

    @property
    def solver_error_rms(self) -> Array:
        """The estimated rms [fields] of the solution's error at the observation points."""
        return self.solver_error_norms / np.sqrt(self.observations.counts)

    @property
    def initial_error_rms(self) -> Array:
        """The expected rms [fields] of the error at the observation points that `initial_errors` describes."""
        if not self.initial_errors:
            return np.zeros_like(self.error_scales)
        row_stds = np.linalg.norm(np.hstack(self.initial_errors[1:]), axis=1)
        return np.array(list(map(compute_rms, self.observations.split(row_stds))))

    @cached_property
    def discrepancies(self) -> dict[str, Discrepancy]:
        """The lack-of-fit statistics of each observed field, by name."""
        observations = self.observations
        error_rms = np.hypot(self.solver_error_rms, self.initial_error_rms)
        parts = zip(observations.values, observations.split(self.residual), error_rms, strict=True)
        return {
            name: Discrepancy.measure(observations.select_field(name), residual, float(solver_error_rms))
            for name, residual, solver_error_rms in parts
        }

    @property
    def is_misfit(self) -> bool:
        """Whether `Discrepancy.is_misfit` holds for any field."""
        return any(discrepancy.is_misfit for discrepancy in self.discrepancies.values())

    @property
    def suggests_local_minimum(self) -> bool:
        """Whether `Discrepancy.suggests_local_minimum` holds for any field."""
        return any(discrepancy.suggests_local_minimum for discrepancy in self.discrepancies.values())

    def describe_misfit(self) -> str:
        """Describe each field that is a misfit, as a clause of an error message."""
        is_system = len(self.solution.problem.field_names) > 1
        return "; ".join(
            f"for {name}, {discrepancy}" if is_system else str(discrepancy)
            for name, discrepancy in self.discrepancies.items()
            if discrepancy.is_misfit
        )

    def compute_geometric_mean(self, values: Array) -> float:
        """Return the geometric mean of `values` [fields] over the observations. Its ratios do not depend on units."""
        exponents = self.observations.counts / len(self.observations)
        return float(np.prod(np.maximum(values, RELATIVE_ROUNDING_ERROR * self.error_scales) ** exponents))

    def compute_total_stds(self, noises: Array) -> Array:
        """Return the uncertainty [fields] of an observation from `noises` [fields] and from the solver's error."""
        return np.maximum(np.hypot(noises, self.solver_error_norms), RELATIVE_ROUNDING_ERROR * self.error_scales)


@dataclass(frozen=True)
class Iterate:
    """An evaluation with its linearization in the parameters of the unknowns.

    Attributes:
        linearization: Its rows are mapped by `whitening`, and its steps are relative to `scales`.
        scales: The scale of each parameter, as in `Unknowns.compute_scales`.
        noises: The standard deviation [fields] of the observations about the solution.
        weights: The factors [fields] that give each field the uncertainty of the first.
        jacobian: The Jacobian of `linearization` before the whitening.
        min_standard_errors: Lower bounds, for constants whose standard errors the linearization underestimates.
    """

    evaluation: Evaluation
    linearization: LinearizedFit
    scales: Array
    noises: Array
    weights: Array
    whitening: Whitening
    jacobian: Array
    min_standard_errors: Array | float = 0.0

    @classmethod
    def from_jacobian(
        cls,
        evaluation: Evaluation,
        jacobian: Array,
        scales: Array,
        linearize: Callable[[Array, Array, float], LinearizedFit],
    ) -> Iterate:
        """Estimate the noise and the weight of each field by iteratively reweighted linear least squares.

        Args:
            evaluation: The residual to minimize.
            jacobian: Its derivatives [observation_count, parameter_count] with respect to the parameters over `scales`.
            scales: The scale of each parameter.
            linearize: Builds the problem from the weighted residual, Jacobian and norm of the solver's error.
        """
        observations = evaluation.observations
        noises = evaluation.residual_norms / np.sqrt(observations.counts)
        stds = evaluation.compute_total_stds(noises)
        for _ in range(MAX_REWEIGHTING_COUNT):
            weights = stds[0] / stds
            whitening = Whitening.from_weights(evaluation, weights, noises[0])
            error_norm = math.hypot(*weights * evaluation.solver_error_norms)
            linearization = linearize(whitening.apply_to(evaluation.residual), whitening.apply_to(jacobian), error_norm)
            degrees_of_freedom = [np.sum(1 - leverages) for leverages in observations.split(linearization.leverages)]
            remaining_norms = observations.compute_norms(linearization.remaining_residual) / weights
            noises = remaining_norms / np.sqrt(degrees_of_freedom)
            stds = evaluation.compute_total_stds(noises)
            if np.allclose(stds[0] / stds, weights, rtol=WEIGHT_TOLERANCE, atol=0):
                break
        return cls(evaluation, linearization, scales, noises, weights, whitening, jacobian)

    @property
    def solution(self) -> Solution:
        """The solution at this iterate's constants."""
        return self.evaluation.solution

    @property
    def solver_error_norm(self) -> float:
        """The weighted norm of the solution's estimated error at all observations."""
        return self.compute_weighted_norm(self.evaluation.solver_error_norms)

    @property
    def mean_noise(self) -> float:
        """The geometric mean of `noises`."""
        return self.evaluation.compute_geometric_mean(self.noises)

    @cached_property
    def unit_standard_errors(self) -> Array:
        """The standard errors [fields, parameter_count] over `scales`, for noise of variance 1 in one field alone."""
        return self.weights[:, None] * self.evaluation.observations.compute_norms(self.linearization.influence)

    def compute_weighted_norm(self, norms: Array) -> float:
        """Return the norm over all observations from the `norms` [fields], each in the units of its field."""
        return math.hypot(*self.weights * norms)

    def compute_objective(self, evaluation: Evaluation, step: Array) -> float:
        """Return the norm of the whitened residual and of the penalty, for the `evaluation` that `step` leads to."""
        residual_norm = np.linalg.norm(self.whitening.apply_to(evaluation.residual))
        return math.hypot(residual_norm, self.linearization.compute_penalty_norm(step))

    def compute_standard_errors(self) -> Array:
        """Add in quadrature the effects of noise, of smoothing, of systematic errors, and of the remaining step.

        A systematic error, of the solver or of the equation, does not average out over the observations. It counts
        with its whole norm, as if it were parallel to the constant's sensitivity.
        """
        evaluation, linearization = self.evaluation, self.linearization
        systematic_rms = np.array([discrepancy.systematic_rms for discrepancy in evaluation.discrepancies.values()])
        unexplained_squares = systematic_rms**2 - (INITIAL_ERROR_MARGIN * evaluation.initial_error_rms) ** 2
        discrepancy_norms = np.sqrt(unexplained_squares.clip(0) * evaluation.observations.counts)
        biases = np.maximum(evaluation.solver_error_norms, discrepancy_norms) @ self.unit_standard_errors
        smoothing_errors = max(self.noises[0], self.solver_error_norm) * linearization.unit_penalty_errors
        effects = [
            *self.noises[:, None] * self.unit_standard_errors,
            smoothing_errors,
            biases,
            linearization.compute_step(),
        ]
        if evaluation.initial_errors:
            effects += list(self.whitening.apply_to(evaluation.initial_errors.draws).T @ linearization.influence)
        relative_errors = np.linalg.norm(effects, axis=0)
        return np.maximum(self.scales * relative_errors, self.min_standard_errors)


@dataclass
class BestSolutionTracker:
    """The best accepted solution so far, which a fit reports if it fails or is interrupted.

    Attributes:
        build_iterate: Returns the iterate of that solution, or None if there is none or it has no standard errors.
    """

    solution: Solution | None = None
    build_iterate: Callable[[], Iterate | None] = lambda: None
    _sort_key: tuple[float, float] = (0, math.inf)

    def record_iterate(self, iterate: Iterate) -> None:
        """Call `record_evaluation` for an iterate that is complete."""
        self.record_evaluation(iterate.evaluation, lambda: iterate)

    def record_evaluation(self, evaluation: Evaluation, build_iterate: Callable[[], Iterate | None]) -> None:
        """Keep the solution that reaches the later time, and among those the lower upper bound on the residual norm."""
        upper_bound = evaluation.compute_geometric_mean(evaluation.residual_norms + evaluation.solver_error_norms)
        sort_key = -evaluation.solution.t_reached, upper_bound
        if sort_key < self._sort_key:
            self.solution, self.build_iterate, self._sort_key = evaluation.solution, build_iterate, sort_key
