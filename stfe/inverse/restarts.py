"""Multistart search for a fit that may have converged to a minimum that is only local.

Each starting point is screened by one solve at a loose tolerance, and only the best are optimized.
"""

import math
from dataclasses import dataclass, field

import numpy as np
lazy from scipy.stats import qmc

from ..util.arrays import Array
from .iterate import Evaluation
from .reduced_space import INITIAL_TOL, DescentResult, ReducedSpaceOptimizer

# Multiples of a constant's initial guess. With the ratio 1.3, one of them lies in the basin of attraction of a wave
# number of up to about 8.
NARROW_SCAN_FACTORS = 1.3 ** np.arange(-5, 6)
WIDE_SCAN_FACTORS = np.r_[1.3 ** np.arange(-9, 10), 1 / 30, 30, -1 / 3, -1, -3]
SOBOL_POINT_COUNT = 16  # starting points that vary all constants together
MAX_SOBOL_FACTOR = 5.0  # by which those points differ from the initial guess
DESCENTS_PER_STAGE = 3
MAX_SCREENING_TOL = 0.1
SCREENING_ERROR_FRACTION = 0.3  # the solver error in screening, relative to the noise at the best minimum
MAX_NOISE_RATIO = 0.95  # a coarse minimum is refined if its noise is below this multiple of that at the best minimum

type StartingPoint = tuple[float, ...]  # the parameters of the unknowns; only the constants are varied


@dataclass
class MultistartSearch:
    """The state of a search for a better minimum than `best`.

    Attributes:
        best: The descent with the lowest residual norm so far.
        seed: The seed of the Sobol starting points.
        evaluations: The screening result of each starting point; None if the problem is invalid or the solve failed.
        used_points: The starting points from which a descent has been attempted.
    """

    optimizer: ReducedSpaceOptimizer
    best: DescentResult
    seed: int
    evaluations: dict[StartingPoint, Evaluation | None] = field(default_factory=dict)
    used_points: set[StartingPoint] = field(default_factory=set)

    def find_best_minimum(self) -> DescentResult:
        """Return the best minimum found. Distant starting points can be slow to solve, and are tried only on misfit."""
        if self._best_evaluation.suggests_local_minimum:
            self._descend_from_points(self._scan_constants(NARROW_SCAN_FACTORS))
        if self._best_evaluation.is_misfit:
            self._descend_from_points(self._scan_constants(WIDE_SCAN_FACTORS))
        if self._best_evaluation.is_misfit and self.optimizer.unknowns.constant_count > 1:
            self._descend_from_points(self._sample_sobol_points())
        return self.best

    @property
    def _best_evaluation(self) -> Evaluation:
        return self.best.iterate.evaluation

    @property
    def _nonzero_initial_guess(self) -> Array:
        """The initial guess of the constants with 0 replaced by 1, so that its multiples are distinct."""
        unknowns = self.optimizer.unknowns
        values = unknowns.get_values(unknowns.initial_problem)[: unknowns.constant_count]
        return np.where(values == 0, 1.0, values)

    @property
    def _screening_tol(self) -> float:
        iterate = self.best.iterate
        tol = SCREENING_ERROR_FRACTION * float(np.min(iterate.noises / iterate.evaluation.error_scales))
        return max(min(tol, MAX_SCREENING_TOL), self.optimizer.min_tol)

    def _scan_constants(self, factors: Array) -> list[StartingPoint]:
        """Scan each constant over `factors` times its initial guess, with the others fixed at the best minimum.

        Returns:
            The local minima of the residual norm along these scans, except the best minimum itself.
        """
        evaluation = self._best_evaluation
        best_point = tuple(self.optimizer.unknowns.get_values(evaluation.solution.problem).tolist())
        self.evaluations[best_point] = evaluation
        local_minima = []
        for index, guess in enumerate(self._nonzero_initial_guess):
            values = sorted({best_point[index], *(guess * factors).tolist()})
            points = [(*best_point[:index], value, *best_point[index + 1 :]) for value in values]
            padded_norms = [math.inf, *map(self._screen_point, points), math.inf]
            for position, point in enumerate(points):
                previous_norm, norm, next_norm = padded_norms[position : position + 3]
                if norm < min(previous_norm, next_norm):
                    local_minima.append(point)
        return [point for point in local_minima if point != best_point]

    def _sample_sobol_points(self) -> list[StartingPoint]:
        """Return starting points that are log-uniform within `MAX_SOBOL_FACTOR` of the initial guess."""
        guess = self._nonzero_initial_guess
        exponents = 2 * qmc.Sobol(len(guess), rng=self.seed).random(SOBOL_POINT_COUNT) - 1
        unknowns = self.optimizer.unknowns
        knot_values = unknowns.get_values(unknowns.initial_problem)[len(guess) :].tolist()
        return [(*values, *knot_values) for values in (guess * MAX_SOBOL_FACTOR**exponents).tolist()]

    def _screen_point(self, point: StartingPoint) -> float:
        """Return the residual norm at `point`, or infinity if the problem is invalid there or the solve fails."""
        if point not in self.evaluations:
            unknowns = self.optimizer.unknowns
            problem = unknowns.build_problem(unknowns.initial_problem, np.array(point))
            self.evaluations[point] = self.optimizer.try_evaluate(problem, self._screening_tol)
        evaluation = self.evaluations[point]
        return evaluation.mean_residual_norm if evaluation else math.inf

    def _descend_from_points(self, points: list[StartingPoint]) -> None:
        """Descend from the best unused `points` and update `best`, until it no longer suggests a local minimum."""
        optimizer = self.optimizer
        unused_points = [point for point in points if point not in self.used_points]
        for point in sorted(unused_points, key=self._screen_point)[:DESCENTS_PER_STAGE]:
            self.used_points.add(point)
            evaluation = self.evaluations[point]
            if evaluation is None:
                continue
            tol = max(min(self._screening_tol, INITIAL_TOL), optimizer.min_tol)
            initial_iterate = optimizer.try_create_iterate(evaluation.solution.problem, tol)
            if initial_iterate is None:
                continue
            coarse_iterate = optimizer.descend_from(initial_iterate, is_coarse=True).iterate
            if coarse_iterate.mean_noise < MAX_NOISE_RATIO * self.best.iterate.mean_noise:
                refined = optimizer.descend_from(coarse_iterate)
                self.best = min(self.best, refined, key=lambda result: result.iterate.evaluation.mean_residual_norm)
            if not self._best_evaluation.suggests_local_minimum:
                return
